"""Draws a reply as Markdown while it streams."""

from __future__ import annotations

import time
from typing import Self

from markdown_it import MarkdownIt
from rich.console import Console
from rich.live import Live
from rich.markdown import Markdown
from rich.segment import SegmentLines
from rich.text import Text

from corral.cli.output import harmless
from corral.core.types.events import Chunk

# Drawing competes with the engine for the cores.
_FRAME_SECONDS = 0.08
# Rich would drop whatever looks like HTML.
_PARSER = MarkdownIt("commonmark", {"html": False}).enable(["strikethrough", "table"])


class ReplyView:
    """Finished blocks are printed once and scroll away. Only the last one is drawn again."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._live = Live(console=console, auto_refresh=False, transient=True)
        self._pending = ""
        self._is_reasoning = False
        self._drawn = 0.0

    def __enter__(self) -> Self:
        self._live.start()
        self._live.update(Text("…", "dim"), refresh=True)
        return self

    def __exit__(self, *_: object) -> None:
        self._live.update("")
        self._live.stop()
        self._settle(len(self._pending))

    def add(self, chunk: Chunk) -> None:
        for text, is_reasoning in ((chunk.reasoning, True), (chunk.text, False)):
            if text and is_reasoning != self._is_reasoning:
                self._settle(len(self._pending))
                self._is_reasoning = is_reasoning
            self._pending += harmless(text)
        if time.monotonic() - self._drawn >= _FRAME_SECONDS:
            self._settle(self._finished())
            lines = self._console.render_lines(self._rendered(self._pending), pad=False)
            self._live.update(SegmentLines(lines[2 - self._console.height :], True), refresh=True)
            self._drawn = time.monotonic()

    def _finished(self) -> int:
        """The length of the blocks that no more text can change."""
        *lines, _ = self._pending.split("\n")
        blocks = _PARSER.parse("\n".join(lines))
        start = max((block.map[0] for block in blocks if block.map and not block.level), default=0)
        return sum(len(line) + 1 for line in lines[:start])

    def _settle(self, length: int) -> None:
        text, self._pending = self._pending[:length], self._pending[length:]
        if text.strip():
            self._live.update("")
            lines = self._console.render_lines(self._rendered(text), pad=False)
            # Rich puts blank lines of its own around some blocks.
            inked = [at for at, line in enumerate(lines) if any(s.text.strip() for s in line)] or [
                0
            ]
            self._console.print(SegmentLines([*lines[inked[0] : inked[-1] + 1], []], True))

    def _rendered(self, text: str) -> Markdown | Text:
        if self._is_reasoning:
            return Text(text.strip(), "dim")
        markdown = Markdown("", code_theme="ansi_dark", hyperlinks=False)
        markdown.parsed = _PARSER.parse(text)
        for token in (child for block in markdown.parsed for child in block.children or ()):
            # A model's line breaks are meant, as in a poem.
            token.type = "hardbreak" if token.type == "softbreak" else token.type
        return markdown
