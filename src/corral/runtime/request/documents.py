"""Turns a request's files into text, and their scanned pages into images."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeAlias

from cachetools import LRUCache

from corral.core.checks import limits, notices
from corral.core.checks.placeholders import newest_question, placeholder
from corral.core.errors import InvalidRequest, Unsupported
from corral.core.types.attachments import content_of, is_pdf
from corral.core.types.messages import File, Image, Part
from corral.core.types.request import Chat
from corral.core.util.tasks import in_named_thread
from corral.core.util.text import decode
from corral.core.util.units import MIB
from corral.runtime.request.checks import check_size
from corral.runtime.request.pdf import TOO_MUCH_TEXT, Page, read_pages

_END = "</document>\n\n"
# A file's pages, or what is wrong with it.
_Reading: TypeAlias = list[Page] | str


def _size_bytes(reading: _Reading) -> int:
    pages = [] if isinstance(reading, str) else reading
    return 1000 + sum(200 + 2 * len(page.text) + len(page.picture or b"") for page in pages)


# Each turn of a chat brings all of its files again.
_readings = LRUCache[tuple[str, bytes, bool], _Reading](128 * MIB, _size_bytes)


@dataclass(frozen=True, slots=True)
class Reader:
    model: str
    sees: bool
    partition: str | None
    """Whose earlier readings it may use and add to. None for nobody's."""

    async def without_files(self, chat: Chat) -> Chat:
        newest = newest_question([message.role for message in chat.messages])
        messages, characters = [], 0
        for at, message in enumerate(chat.messages):
            parts: list[Part] = []
            for part in message.parts:
                shown = await self._shown(part, at == newest) if isinstance(part, File) else [part]
                is_run_on = isinstance(part, File) and parts and parts[-1] != _END
                parts += ["\n\n", *shown] if is_run_on else shown
                characters += sum(len(each) for each in shown if isinstance(each, str))
                check_size(characters)
            messages.append(replace(message, parts=tuple(parts)))
        return replace(chat, messages=tuple(messages))

    async def _shown(self, file: File, is_newest: bool) -> list[Part]:
        try:
            content = await in_named_thread("files", partial(content_of, file))
            subject = f"the file {file.name[:200]}".rstrip()
            if isinstance(pages := await self._read(content), str):
                raise InvalidRequest(f"Cannot read {subject}: {pages}.", "files")
            parts = self._of_pages(pages, subject) if is_pdf(content) else [f"{pages[0].text}\n"]
            name = f" name={json.dumps(file.name[:200], ensure_ascii=False)}" if file.name else ""
            return [f"<document{name}>\n", *parts, _END]
        except InvalidRequest as refusal:
            if is_newest:
                raise
            return [placeholder("document", refusal, str(refusal))]

    def _of_pages(self, pages: list[Page], subject: str) -> Iterator[Part]:
        only_scans = all(page.is_scan or not page.text for page in pages)
        if only_scans and not any(page.is_scan for page in pages):
            raise InvalidRequest(f"Cannot read {subject}: it has no text.", "files")
        for number, page in enumerate(pages, 1):
            yield f"[Page {number}]\n{page.text}\n"
            if page.picture:
                yield from (Image(page.picture), "\n")
            elif page.is_scan and (only_scans or not page.text):
                raise Unsupported(
                    f"Page {number} of {subject} is a scan, and {self.model} cannot see images. "
                    "Choose a model with vision, or give the file a text layer with OCR.",
                    "files",
                )
            elif page.is_scan:
                notices.notify("content", f"{self.model} cannot see the pictures in {subject}.")
                yield "[picture omitted: you cannot see it]\n"

    async def _read(self, content: bytes) -> _Reading:
        digest = await in_named_thread("files", lambda: hashlib.sha256(content).digest())
        key = (self.partition or "", digest, self.sees)
        if self.partition is not None and key in _readings:
            return _readings[key]
        reading: _Reading
        try:
            if is_pdf(content):
                reading = await read_pages(content, with_pictures=self.sees)
            else:
                reading = [Page(await in_named_thread("files", partial(_text, content)))]
        except ValueError as error:
            reading = str(error)
        if self.partition is not None and _size_bytes(reading) < _readings.maxsize:
            _readings[key] = reading
        return reading


def _text(content: bytes) -> str:
    # UTF-16 takes two bytes for each character.
    if len(content) > 2 * limits.PROMPT_BYTES:
        raise ValueError(TOO_MUCH_TEXT)
    try:
        return decode(content).strip("\n")
    except ValueError:
        raise ValueError("it is neither text nor a PDF") from None
