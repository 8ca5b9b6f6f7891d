"""Text as people save and send it."""

from __future__ import annotations

import contextlib
import json
import re

_SURROGATE = re.compile("[\ud800-\udfff]")


def encoding_of(content: bytes) -> str:
    """Decoding with it drops any byte-order mark."""
    import chardet

    era = chardet.EncodingEra.MODERN_WEB
    found = chardet.detect(content, encoding_era=era, max_bytes=len(content) + 1)["encoding"]
    return "utf-8" if found in (None, "ascii") else str(found)


def decode(content: bytes) -> str:
    """Text with plain line ends. Raises `ValueError` if it is not text."""
    with contextlib.suppress(UnicodeError):
        if "\0" not in (text := content.decode(encoding_of(content))):
            return text.replace("\r\n", "\n").replace("\r", "\n")
    raise ValueError("it is not text")


def decode_settings(content: bytes) -> str:
    """TOML is Unicode, which spares every command's start the 0.2 s that `decode` takes."""
    try:
        return (
            content.decode(json.detect_encoding(content)).replace("\r\n", "\n").replace("\r", "\n")
        )
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is not UTF-8 text; save it as UTF-8") from None


def whole_characters(text: str) -> str:
    """With U+FFFD for half a surrogate pair, which is what a cut string leaves of an emoji."""
    if text.isascii() or not _SURROGATE.search(text):
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
