"""Stored responses, in SQLite. Each caller's are its own, and so is the room that they take.

A response is the end of a chain of links, each of which names an item and the link before. Chains
with the same start share it, and links with the same item share that. So a turn adds only what is
new, whether it names the last response or sends the whole history again.
"""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import logging
import sqlite3
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import orjson

from corral.core.configuration.settings import Settings
from corral.core.errors import InvalidRequest, StorageError
from corral.core.util.tasks import in_named_thread
from corral.core.util.units import MIB, format_bytes

log = logging.getLogger("corral.server")

T = TypeVar("T")
Item: TypeAlias = dict[str, Any]

FORMAT_VERSION = 1
KEPT_DAYS = 30
_QUOTA_IN_RAM = 256 * MIB
_EXPIRY_SECONDS = 3600
# A response repeats these from its request, and an agent's are long and seldom change.
_REPEATED = ("tools", "instructions")
# A row's size counts its indexes too, roughly.
_SIZES = {"items": "length({}.body) + 200", "links": "50", "responses": "length({}.body) + 200"}
_SCHEMA = [
    "TABLE items (key INTEGER PRIMARY KEY, caller TEXT, digest BLOB, id TEXT, body BLOB)",
    "TABLE links (key INTEGER PRIMARY KEY, caller TEXT, parent INTEGER, item INTEGER)",
    "TABLE responses (id TEXT PRIMARY KEY, caller TEXT, created REAL, tip INTEGER,"
    " inputs INTEGER, body BLOB)",
    "TABLE usage (caller TEXT PRIMARY KEY, size INTEGER)",
    "UNIQUE INDEX item_by_digest ON items (caller, digest)",
    "INDEX item_by_id ON items (caller, id)",
    "UNIQUE INDEX link_by_parent ON links (parent, item)",
    "INDEX link_by_item ON links (item)",
    "INDEX response_by_tip ON responses (tip)",
    "INDEX response_by_age ON responses (created)",
    *(
        f"TRIGGER {table}_{row} AFTER {event} ON {table} BEGIN"
        f" INSERT INTO usage VALUES ({row}.caller, {sign}({size.format(row)}))"
        " ON CONFLICT (caller) DO UPDATE SET size = size + excluded.size; END"
        for table, size in _SIZES.items()
        for event, row, sign in (("INSERT", "new", "+"), ("DELETE", "old", "-"))
    ),
]
_CHAIN = """
WITH RECURSIVE chain (parent, item, depth) AS (
    SELECT parent, item, 0 FROM links WHERE key = ?
    UNION ALL SELECT links.parent, links.item, depth + 1 FROM links, chain WHERE key = chain.parent)
SELECT item FROM chain ORDER BY depth DESC
"""
_UNUSED_LINK = """
SELECT parent, item FROM links WHERE key = :key
AND NOT EXISTS (SELECT 1 FROM links WHERE parent = :key)
AND NOT EXISTS (SELECT 1 FROM responses WHERE tip = :key)
"""
_DROP_UNUSED_ITEM = """
DELETE FROM items WHERE key = :key AND NOT EXISTS (SELECT 1 FROM links WHERE item = :key)
"""


@dataclass(frozen=True, slots=True)
class Stored:
    response: Item
    input: list[Item]


class ResponseStore:
    """Its work runs on one thread. A fault of the disk or the file raises `StorageError`."""

    def __init__(
        self, home: Path, settings: Settings, clock: Callable[[], float] = time.time
    ) -> None:
        self._path = home / "responses" / "responses.sqlite"
        self._is_on_disk = settings.cache_size > 0
        self._quota = settings.response_quota
        if not self._is_on_disk:
            self._quota = min(self._quota, _QUOTA_IN_RAM)
        self._most_recalled, self._clock = settings.max_body, clock
        self._database: sqlite3.Connection | None = None

    async def put(self, caller: str, stored: Stored) -> None:
        def put(database: sqlite3.Connection) -> None:
            fields, tip = dict(stored.response), 0
            repeated = {name: fields.pop(name) for name in _REPEATED}
            for item in (*stored.input, *fields.pop("output"), repeated):
                tip = _link(database, caller, tip, _item(database, caller, item))
            row = (
                fields["id"],
                caller,
                self._clock(),
                tip,
                len(stored.input),
                orjson.dumps(fields),
            )
            database.execute("INSERT INTO responses VALUES (?, ?, ?, ?, ?, ?)", row)
            if _value(database, "SELECT size FROM usage WHERE caller = ?", caller) > self._quota:
                raise StorageError(
                    f"The quota of {format_bytes(self._quota)} for stored responses is used up. "
                    "Delete some, or raise the setting response_quota."
                )

        await self._run(put)

    async def get(self, caller: str, response_id: str) -> Stored | None:
        def get(database: sqlite3.Connection) -> Stored | None:
            if not (row := self._find(database, caller, response_id)):
                return None
            tip, inputs, body = row
            *items, repeated = (orjson.loads(_body(database, key)) for key in _chain(database, tip))
            return Stored(
                orjson.loads(body) | repeated | {"output": items[inputs:]}, items[:inputs]
            )

        return await self._run(get)

    async def items(self, caller: str, ids: Sequence[str]) -> list[Item | None]:
        """An item that came with no id goes by its response's, then `_` and its place."""

        def key_of(database: sqlite3.Connection, item_id: str) -> int | None:
            by_id = "SELECT min(key) FROM items WHERE caller = ? AND id = ?"
            response_id, _, place = item_id.rpartition("_")
            if key := _value(database, by_id, caller, item_id):
                return int(key)
            if row := self._find(database, caller, response_id):
                inputs = _chain(database, row[0])[: row[1]]
                return {str(at): key for at, key in enumerate(inputs)}.get(place)
            return None

        def items(database: sqlite3.Connection) -> list[Item | None]:
            found: list[Item | None] = []
            room = self._most_recalled
            for item_id in ids:
                body = _body(database, key) if (key := key_of(database, item_id)) else b"null"
                if (room := room - len(body)) < 0:
                    size = format_bytes(self._most_recalled)
                    message = (
                        f"The items that input refers to are over {size}, the setting max_body."
                    )
                    raise InvalidRequest(message, "input")
                found.append(orjson.loads(body))
            return found

        return await self._run(items)

    async def delete(self, caller: str, response_id: str) -> bool:
        def delete(database: sqlite3.Connection) -> bool:
            if row := self._find(database, caller, response_id):
                _drop(database, response_id, row[0])
            return row is not None

        return await self._run(delete, erases=True)

    async def expire(self) -> None:
        def expire(database: sqlite3.Connection) -> None:
            old = "SELECT id, tip FROM responses WHERE created < ?"
            for response_id, tip in database.execute(old, (self._oldest,)).fetchall():
                _drop(database, response_id, tip)

        def expire_on_disk() -> None:
            with _explained(), contextlib.closing(_open(self._path)) as database:
                _transact(database, expire, erases=True)

        if not self._is_on_disk:
            await self._run(expire)
        # What an earlier server stored there goes in its time too.
        if self._path.exists():
            await in_named_thread("responses", expire_on_disk)

    async def keep_expiring(self) -> None:
        while True:
            try:
                await self.expire()
            except StorageError as error:
                log.warning("%s", error)
            await asyncio.sleep(_EXPIRY_SECONDS)

    @property
    def _oldest(self) -> float:
        return self._clock() - KEPT_DAYS * 86400

    def _find(self, database: sqlite3.Connection, caller: str, response_id: str) -> Any:
        live = (
            "SELECT tip, inputs, body FROM responses WHERE id = ? AND caller = ? AND created >= ?"
        )
        return database.execute(live, (response_id, caller, self._oldest)).fetchone()

    async def _run(self, work: Callable[[sqlite3.Connection], T], *, erases: bool = False) -> T:
        def run() -> T:
            with _explained():
                # What went into a file that has been deleted would be lost with the process.
                if self._database and self._is_on_disk and not self._path.exists():
                    self._database.close()
                    self._database = None
                self._database = self._database or _open(self._path if self._is_on_disk else None)
                return _transact(self._database, work, erases=erases)

        return await in_named_thread("responses", run)


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except (OSError, sqlite3.OperationalError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise StorageError(f"The stored responses cannot be used: {cause}.") from None
    except (sqlite3.DatabaseError, orjson.JSONDecodeError) as error:
        raise StorageError(
            f"The stored responses are damaged: {error}. Move the folder responses out of the "
            "server's home."
        ) from None


def _open(path: Path | None) -> sqlite3.Connection:
    if path:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        # Closing any descriptor of a database would end this process's locks on it.
        if not path.exists():
            path.touch(0o600)
    database = sqlite3.connect(path or ":memory:", timeout=10, isolation_level=None)

    def create(_: sqlite3.Connection) -> None:
        if (version := _value(database, "PRAGMA user_version")) > FORMAT_VERSION:
            raise StorageError("A newer Corral wrote the stored responses. Upgrade this one.")
        if not version:
            for definition in _SCHEMA:
                database.execute(f"CREATE {definition}")
            database.execute(f"PRAGMA user_version = {FORMAT_VERSION}")

    try:
        database.executescript(
            "PRAGMA auto_vacuum = FULL; PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;"
            "PRAGMA secure_delete = ON; PRAGMA temp_store = MEMORY"
        )
        _transact(database, create)
    except BaseException:
        database.close()
        raise
    return database


def _transact(
    database: sqlite3.Connection, work: Callable[[sqlite3.Connection], T], *, erases: bool = False
) -> T:
    with database:
        database.execute("BEGIN IMMEDIATE")
        result = work(database)
    if erases:
        # The log still holds what was deleted.
        database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    return result


def _value(database: sqlite3.Connection, query: str, *parameters: object) -> Any:
    row = database.execute(query, parameters).fetchone()
    return row and row[0]


def _item(database: sqlite3.Connection, caller: str, item: Item) -> int:
    digest = hashlib.sha256(body := orjson.dumps(item)).digest()
    key = _value(database, "SELECT key FROM items WHERE caller = ? AND digest = ?", caller, digest)
    row = (caller, digest, own_id if isinstance(own_id := item.get("id"), str) else None, body)
    return key or _insert(database, "INSERT INTO items VALUES (NULL, ?, ?, ?, ?)", row)


def _link(database: sqlite3.Connection, caller: str, parent: int, item: int) -> int:
    key = _value(database, "SELECT key FROM links WHERE parent = ? AND item = ?", parent, item)
    row = (caller, parent, item)
    return key or _insert(database, "INSERT INTO links VALUES (NULL, ?, ?, ?)", row)


def _insert(database: sqlite3.Connection, statement: str, row: tuple[object, ...]) -> int:
    return database.execute(statement, row).lastrowid or 0


def _chain(database: sqlite3.Connection, tip: int) -> list[int]:
    return [item for (item,) in database.execute(_CHAIN, (tip,))]


def _body(database: sqlite3.Connection, item: int) -> bytes:
    return bytes(_value(database, "SELECT body FROM items WHERE key = ?", item))


def _drop(database: sqlite3.Connection, response_id: str, link: int) -> None:
    """With as much of its chain as no other response needs."""
    database.execute("DELETE FROM responses WHERE id = ?", (response_id,))
    while row := database.execute(_UNUSED_LINK, {"key": link}).fetchone():
        database.execute("DELETE FROM links WHERE key = ?", (link,))
        link, item = row
        database.execute(_DROP_UNUSED_ITEM, {"key": item})
