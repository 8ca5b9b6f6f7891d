"""The bytes of images and files, and messages that hold them as plain JSON."""

from __future__ import annotations

import base64
import io
import stat
import string
from pathlib import Path
from typing import Any

from corral.core.checks import limits
from corral.core.errors import InvalidRequest
from corral.core.types.messages import File, Image, Message, Part, call_as_dict
from corral.core.util.units import MIB, format_bytes

_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_NOT_DIGITS = bytes(set(range(128)) - set(f"{string.ascii_letters}{string.digits}+/-_".encode()))


def content_of(part: Image | File, shown: str = "") -> bytes:
    """Blocks. A URL other than a data URL is for the caller to open, who may name it as `shown`."""
    kind, most = (
        ("image", limits.IMAGE_BYTES) if isinstance(part, Image) else ("file", limits.FILE_BYTES)
    )
    source, name = part.source, shown or getattr(part, "name", "")
    try:
        if isinstance(source, Path):
            name = shown or str(source)
            source = _read(source.expanduser(), most + 1)
        elif isinstance(source, str):
            source = _decode(source)
        if len(source) > most:
            raise ValueError(f"it is over {format_bytes(most)}")
    except (OSError, ValueError, RuntimeError) as error:
        subject = f"the {kind} {name[:200]}".rstrip()
        cause = getattr(error, "strerror", error)
        raise InvalidRequest(f"Cannot read {subject}: {cause}.", f"{kind}s") from None
    return source


def is_pdf(content: bytes) -> bool:
    return content[:1024].lstrip(b"\xef\xbb\xbf\0\t\r\n ").startswith(b"%PDF-")


def message_as_dict(message: Message) -> dict[str, Any]:
    """In OpenAI's shape, with no path in it. Blocks."""
    is_plain = not (message.images or message.files)
    optional = {
        "reasoning_content": message.reasoning,
        "tool_calls": [call_as_dict(call) for call in message.tool_calls],
        "tool_call_id": message.tool_call_id,
        "name": message.name,
    }
    content = message.text if is_plain else [part_as_dict(part) for part in message.parts]
    return {"role": message.role, "content": content} | {k: v for k, v in optional.items() if v}


def part_as_dict(part: Part) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if not isinstance(url := part.source, str):
        url = f"data:;base64,{base64.b64encode(content_of(part)).decode()}"
    if isinstance(part, Image):
        return {"type": "image_url", "image_url": {"url": url}}
    return {"type": "file", "file": {"filename": part.name, "file_data": url}}


def _read(path: Path, most: int) -> bytes:
    if not stat.S_ISREG(path.stat().st_mode):
        raise ValueError("it is not a file")
    with path.open("rb") as file:
        return file.read(most)


def _decode(source: str) -> bytes:
    """A slice at a time, since no other thread runs meanwhile."""
    start = source.find(",") + 1 if source[:5].lower() == "data:" else 0
    content, rest = io.BytesIO(), b""
    try:
        if start and not source[: start - 1].lower().endswith("base64"):
            raise ValueError
        for at in range(start, len(source), MIB):
            digits = rest + source[at : at + MIB].encode("ascii").translate(_URL_SAFE, _NOT_DIGITS)
            whole = len(digits) // 4 * 4
            content.write(base64.b64decode(digits[:whole]))
            rest = digits[whole:]
        content.write(base64.b64decode(rest + b"=="))
    except ValueError:
        raise ValueError("it is neither base64 nor a data URL that holds base64") from None
    return content.getvalue()
