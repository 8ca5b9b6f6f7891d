"""What goes with a message: the files that flags or its own words name, and a piped PDF."""

from __future__ import annotations

import contextlib
import dataclasses
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from corral.cli.output import tell
from corral.core.checks import limits
from corral.core.types.attachments import content_of, is_pdf, part_as_dict
from corral.core.types.messages import File, Image
from corral.core.util.text import decode

Attachment = Image | File

_IMAGES = {".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff"}
# A terminal writes a file that is dropped on it in quotes, or with its spaces escaped.
_PATH = re.compile(
    r"""(?<!\w)(["'`])([^"'`\n]{1,4096}\.\w{1,10})\1"""
    r"""|(?<![^\s(])((?:\\ |[^\s(]){1,4096}\.\w{1,10})(?!\w)"""
)


def read_all(images: Iterable[Path], files: Iterable[Path]) -> list[Attachment]:
    parts = [*map(_at, files), *map(Image, images)]
    return [dataclasses.replace(part, source=content_of(part)) for part in parts]


def named_in(text: str, model: str, *, sees: bool) -> tuple[str, list[Attachment]]:
    """`text` without the paths of images, and the files that it names.

    A prompt may hold pasted words, so those that lead to keys and settings open nothing: a name
    with no extension, and one that is hidden or in a hidden folder.
    """
    attached: dict[Path, Attachment] = {}

    def take(found: re.Match[str]) -> str:
        name = found[2] or found[3].replace("\\ ", " ")
        if not (path := _file_at(name)):
            return found[0]
        if path.suffix.lower() in _IMAGES:
            if sees:
                attached[path] = Image(content_of(Image(path)))
                return ""
            tell(f"{model} cannot see images. It gets the path as text.")
        elif any(part.startswith(".") and part != ".." for part in Path(name).parts):
            tell(f"{name} is hidden, so it is attached only by --file.")
        elif path not in attached:
            try:
                if not is_pdf(content := content_of(File(path))):
                    decode(content[: limits.PROMPT_BYTES + 1])
            except ValueError:
                tell(
                    f"{name} cannot be attached as text or as a PDF. The model gets only its name."
                )
            else:
                attached[path] = File(content, path.name)
                tell(f"Attached {name}.")
        return found[0]

    return _PATH.sub(take, text).strip(), list(attached.values())


def user_message(text: str, attachments: Iterable[Attachment]) -> dict[str, Any]:
    """It holds no path, so a server or a saved chat can take it."""
    parts = [part_as_dict(part) for part in attachments]
    return {"role": "user", "content": [*parts, part_as_dict(text)] if parts else text}


def _at(path: Path) -> Attachment:
    return Image(path) if path.suffix.lower() in _IMAGES else File(path, path.name)


def _file_at(name: str) -> Path | None:
    with contextlib.suppress(OSError, RuntimeError, ValueError):
        if (path := Path(name).expanduser()).is_file():
            return path
    return None
