"""Text as people save and send it."""

from __future__ import annotations

import re

_SURROGATE = re.compile("[\ud800-\udfff]")


def encoding_of(content: bytes) -> str:
    """Raises `ValueError` if it is not text. Decoding with it drops any byte-order mark."""
    import chardet

    found = chardet.detect(content, encoding_era=chardet.EncodingEra.MODERN_WEB)["encoding"]
    if not found:
        raise ValueError("it is not text")
    return found


def decode(content: bytes) -> str:
    """Text with plain line ends. Raises `ValueError` if it is not text."""
    try:
        # Detection would add half a second to every start.
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError:
        text = content.decode(encoding_of(content), "replace")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def whole_characters(text: str) -> str:
    """With U+FFFD for half a surrogate pair, which is what a cut string leaves of an emoji."""
    if text.isascii() or not _SURROGATE.search(text):
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
