"""Moves a slot's state: to a file, from a file, or from another slot. The slot must be idle."""

from __future__ import annotations

import array
import contextlib
import secrets
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from corral.core.errors import EngineError, StorageError

if TYPE_CHECKING:
    from corral.engine.client.worker import Worker


def new_path(worker: Worker) -> Path:
    """For a file in the worker's own folder."""
    return worker.process.slot_folder / secrets.token_hex(8)


async def save(worker: Worker, slot: int, path: Path) -> float:
    """Returns the seconds that the engine spent on it."""
    try:
        outcome = await _move(worker, slot, "save", path)
        # The engine does not notice when the last of its writes fails.
        if 0 < outcome["n_written"] <= path.stat().st_size:
            return float(outcome["timings"]["save_ms"]) / 1000
    except EngineError as error:
        if "Unable to save slot" not in error.cause:
            raise
    raise StorageError(
        f"The engine could not write a slot's state in {path.parent}. The disk may be full: "
        "make room on it."
    )


async def restore(worker: Worker, slot: int, path: Path) -> float:
    """Returns the seconds that the engine spent on it."""
    return float((await _move(worker, slot, "restore", path))["timings"]["restore_ms"]) / 1000


async def share(worker: Worker, slot: int, source: int, packed_tokens: bytes) -> None:
    """Give it the KV entries of these tokens, with which `source` starts. This needs the hooks."""
    path = new_path(worker)
    try:
        path.write_bytes(
            struct.pack("=4sii", b"SHRE", source, len(packed_tokens) // 4) + packed_tokens
        )
        await restore(worker, slot, path)
    finally:
        path.unlink(missing_ok=True)


async def erase(worker: Worker, slot: int) -> None:
    await worker.call(f"/slots/{slot}?action=erase", {})


def read_tokens(path: Path) -> list[int]:
    """The tokens whose state a file holds. An image's are all -1."""
    with path.open("rb") as file:
        head = file.read(12)
        if len(head) < 12 or not head.startswith(b"qsgg"):
            raise EngineError("The engine saved a slot in a format that Corral does not know.")
        packed = array.array("i", file.read(4 * struct.unpack_from("=I", head, 8)[0]))
    # Newer engines write -1, a version, the length, the tokens, and then the images.
    return list(packed[3 : 3 + packed[2]] if packed and packed[0] == -1 else packed)


async def held_tokens(worker: Worker, slot: int) -> list[int]:
    path = new_path(worker)
    try:
        await save(worker, slot, path)
        return read_tokens(path)
    finally:
        path.unlink(missing_ok=True)


async def _move(worker: Worker, slot: int, action: str, path: Path) -> Any:
    with _in_reach(worker, path) as name:
        return await worker.call(f"/slots/{slot}?action={action}", {"filename": name})


@contextlib.contextmanager
def _in_reach(worker: Worker, path: Path) -> Iterator[str]:
    """The engine opens only names in its own folder, so a file elsewhere gets a link there."""
    if path.parent == worker.process.slot_folder:
        yield path.name
        return
    link = new_path(worker)
    link.symlink_to(path)
    try:
        yield link.name
    finally:
        link.unlink(missing_ok=True)
