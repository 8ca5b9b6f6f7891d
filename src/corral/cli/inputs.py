"""What the commands read: pipes, and files as people save them."""

from __future__ import annotations

import contextlib
import io
import json
import os
import select
import stat
import sys
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from corral.cli.output import tell
from corral.core.checks import limits
from corral.core.errors import InvalidRequest
from corral.core.util import text
from corral.core.util.units import format_bytes

JSON_LINES = (".jsonl", ".ndjson")
# How much of a file of records tells its encoding.
_SAMPLE_BYTES = 1 << 22


@dataclass(frozen=True, slots=True)
class Record:
    line: int
    text: str
    id: Any = None


def piped(*, required: bool) -> str:
    return as_text(piped_bytes(required=required))


def as_text(content: bytes) -> str:
    if len(content) > limits.PROMPT_BYTES:
        raise InvalidRequest(f"Standard input is over {format_bytes(limits.PROMPT_BYTES)}.")
    return _decoded(content, "Standard input").strip("\n") if content else ""


def piped_bytes(*, required: bool) -> bytes:
    """At most one more than a file may have."""
    if sys.stdin is None or sys.stdin.isatty():
        return b""
    if not required and sys.platform != "win32" and not select.select([sys.stdin], [], [], 0)[0]:
        # Process launchers often leave a socket open here that nobody will ever write to.
        if not stat.S_ISFIFO(os.fstat(sys.stdin.fileno()).st_mode):
            return b""
        if not select.select([sys.stdin], [], [], 3)[0]:
            tell("Waiting for standard input. If none is coming, add </dev/null.")
    return sys.stdin.buffer.read(limits.FILE_BYTES + 1)


def read_text(path: Path) -> str:
    return _decoded(path.read_bytes(), str(path))


def read_json(given: str) -> Any:
    """JSON written on the command line, or the file that holds it."""
    inline = given.lstrip().startswith(("{", "["))
    try:
        return json.loads(given if inline else read_text(Path(given)))
    except (json.JSONDecodeError, RecursionError) as error:
        where = "The argument" if inline else given
        raise InvalidRequest(f"{where} is not valid JSON: {error}.") from None


def records(path: Path | None, field: str | None) -> Iterator[Record]:
    """The lines of a file or of standard input that are not blank, one at a time.

    They are JSON Lines if `field` is given, the file's name says so, or the first is an object.
    """
    is_json = True if field or (path and path.suffix.lower() in JSON_LINES) else None
    for number, line in enumerate(lines(path), 1):
        if not (line := line.strip()):
            continue
        is_json = is_object(line) if is_json is None else is_json
        try:
            yield _from_json(number, line, field or "text") if is_json else Record(number, line)
        except (ValueError, RecursionError) as error:
            raise InvalidRequest(f"{path or 'Standard input'}, line {number}: {error}.") from None


def lines(path: Path | None) -> Generator[str, None, None]:
    """Those of a file or of standard input, one at a time, each with a plain line end."""
    with (
        path.open("rb", _SAMPLE_BYTES) if path else contextlib.nullcontext(sys.stdin.buffer) as file
    ):
        assert isinstance(file, io.BufferedReader)
        encoding = text.encoding_of(file.peek(_SAMPLE_BYTES))
        # Bad bytes are let through here so that their own line can be named.
        decoded = io.TextIOWrapper(file, encoding, errors="surrogateescape")
        number = 0
        try:
            while line := decoded.readline(limits.PROMPT_BYTES):
                number += 1
                if len(line) == limits.PROMPT_BYTES:
                    raise ValueError(f"it is over {format_bytes(limits.PROMPT_BYTES)}")
                line.encode()
                # Files joined with `cat` have a byte-order mark at each seam.
                yield line.lstrip("\ufeff")
        except ValueError as error:
            is_binary = isinstance(error, UnicodeError)
            cause = f"it is not {encoding} text. Save it as UTF-8" if is_binary else error
            raise InvalidRequest(f"{path or 'Standard input'}, line {number}: {cause}.") from None


def is_object(line: str) -> bool:
    return line.startswith("{") and line[1:].lstrip().startswith('"')


def _from_json(number: int, line: str, field: str) -> Record:
    try:
        value = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not JSON ({error.msg} at column {error.colno})") from None
    if isinstance(value, str):
        return Record(number, value)
    fields = {key.lower(): item for key, item in value.items()} if isinstance(value, dict) else {}
    if not isinstance(found := fields.get(field.lower()), str):
        raise ValueError(f"it has no text in the field {field!r}; name the right one with --field")
    return Record(number, found, fields.get("id"))


def _decoded(content: bytes, name: str) -> str:
    try:
        return text.decode(content)
    except ValueError as error:
        raise InvalidRequest(f"{name} cannot be read: {error}.") from None
