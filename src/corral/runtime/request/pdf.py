"""A PDF's pages, read in a process of its own."""

from __future__ import annotations

import asyncio
import contextlib
import json
import sys
import weakref
from dataclasses import dataclass
from pathlib import Path

from corral.core.checks import limits
from corral.core.util.processes import apart
from corral.core.util.records import from_plain
from corral.core.util.text import whole_characters
from corral.core.util.units import format_bytes

_COMMAND = (sys.executable, "-P", str(Path(__file__).with_name("pdf_child.py")))
_PAGE_SECONDS, _FILE_SECONDS = 10, 60
_AT_ONCE = 4
TOO_MUCH_TEXT = f"it has over {format_bytes(limits.PROMPT_BYTES)} of text"

_turns = weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Semaphore]()


@dataclass(frozen=True, slots=True)
class Page:
    text: str
    is_scan: bool = False
    """It is a picture, with little or no text."""
    picture: bytes | None = None


async def read_pages(content: bytes, *, with_pictures: bool) -> list[Page]:
    """Raises `ValueError`, with what is wrong with the file."""
    order = json.dumps([limits.PDF_PAGES, 2 * _FILE_SECONDS, with_pictures])
    async with _turns.setdefault(asyncio.get_running_loop(), asyncio.Semaphore(_AT_ONCE)):
        pipe, nowhere = asyncio.subprocess.PIPE, asyncio.subprocess.DEVNULL
        child = await asyncio.create_subprocess_exec(
            *_COMMAND,
            order,
            stdin=pipe,
            stdout=pipe,
            stderr=nowhere,
            limit=8 * limits.PROMPT_BYTES,
            **apart(),
        )
        assert child.stdin
        assert child.stdout
        try:
            child.stdin.write(content)
            child.stdin.close()
            async with asyncio.timeout(_FILE_SECONDS):
                # A slow start is not the first page's doing.
                await child.stdout.readline()
                pages = await _pages(child.stdout)
                if await child.wait():
                    raise ValueError(f"it is damaged or too intricate, at page {len(pages) + 1}")
                return pages
        except TimeoutError:
            raise ValueError(
                f"it takes too long. The limit is {_PAGE_SECONDS} s for a page, and "
                f"{_FILE_SECONDS} s for all"
            ) from None
        finally:
            with contextlib.suppress(ProcessLookupError):
                child.kill()
            await child.stdout.read()
            await child.wait()


async def _pages(lines: asyncio.StreamReader) -> list[Page]:
    pages: list[Page] = []
    characters = pictures = 0
    while (line := await asyncio.wait_for(lines.readline(), _PAGE_SECONDS)).endswith(b"\n"):
        if fault := (fields := json.loads(line)).get("fault"):
            raise ValueError(fault)
        pages.append(page := from_plain(fields | {"text": whole_characters(fields["text"])}, Page))
        if (characters := characters + len(page.text)) > limits.PROMPT_BYTES:
            raise ValueError(TOO_MUCH_TEXT)
        if (pictures := pictures + bool(page.picture)) > limits.IMAGES:
            raise ValueError(f"it has over {limits.IMAGES} scanned pages, the limit for images")
    return pages
