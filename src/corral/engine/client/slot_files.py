"""A slot's state, saved to a file in its worker's private folder."""

from __future__ import annotations

import array
import secrets
import struct
from pathlib import Path

from corral.core.errors import EngineError
from corral.engine.client.worker import Worker


async def save(worker: Worker, slot: int) -> Path:
    """The slot must be idle, and stay so until this returns."""
    path = worker.process.slot_folder / secrets.token_hex(8)
    try:
        await worker.call(f"/slots/{slot}?action=save", {"filename": path.name})
    except BaseException:
        path.unlink(missing_ok=True)
        raise
    return path


async def restore(worker: Worker, slot: int, path: Path) -> None:
    await worker.call(f"/slots/{slot}?action=restore", {"filename": path.name})


def read_tokens(path: Path) -> list[int]:
    """The tokens whose state a file holds. An image's are all -1."""
    with path.open("rb") as file:
        magic, _, count = struct.unpack("=4sII", file.read(12))
        if magic != b"qsgg":
            raise EngineError("The engine saved a slot in a format that Corral does not know.")
        packed = array.array("i", file.read(4 * count))
    # Newer engines write -1, a version, the length, the tokens, and then the images.
    return list(packed[3 : 3 + packed[2]] if packed and packed[0] == -1 else packed)


async def held_tokens(worker: Worker, slot: int) -> list[int]:
    path = await save(worker, slot)
    try:
        return read_tokens(path)
    finally:
        path.unlink()
