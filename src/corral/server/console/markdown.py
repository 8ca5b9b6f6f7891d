"""A reply's Markdown as trees of plain data. The page builds nodes from them, and parses nothing.

The dialect is CommonMark with GitHub's tables and strikethrough. It departs from that only where
the standard would change or drop something that a model wrote.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any, TypeAlias

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock, table
from markdown_it.rules_block.table import escapedSplit, getLine
from markdown_it.rules_inline import StateInline, emphasis
from markdown_it.token import Token

from corral.server.console.highlighting import highlight

# Text, or an element as JsonML has it: [tag, attributes, *children].
Node: TypeAlias = str | list[Any]

# The parser drops what is nested deeper than its limit, so such a block is shown as it was written.
_DEEPEST = 40
_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")
_ADDRESS = re.compile(r"https?://|mailto:", re.IGNORECASE)
_OPERAND = re.compile(r"[A-Za-z0-9)\]]")
_FORMULA = re.compile(r"\\\(.{1,2000}?\\\)|\\\[.{1,2000}?\\\]|\$\$.{1,2000}?\$\$", re.DOTALL)


class _TooDeep(Exception):
    pass


def render(text: str) -> list[Node]:
    """A tree for each block of the text."""
    return [tree for _, tree in _blocks(text)]


class GrowingText:
    """Renders a text as it arrives. A block that can no longer change is not parsed again."""

    def __init__(self) -> None:
        self._settled, self._tail = 0, ""

    def add(self, text: str) -> tuple[int, list[Node]]:
        """How many of the earlier blocks stay, and the blocks that follow those."""
        self._tail += text
        kept, blocks, lines = self._settled, _blocks(self._tail), _LINE.findall(self._tail)
        # Two whole lines tell where a block begins: a table's head needs the rule under it.
        if begun := [start for start, _ in blocks if start + 2 < len(lines)]:
            self._settled += len(begun) - 1
            self._tail = "".join(lines[begun[-1] :])
        return kept, [tree for _, tree in blocks]


def _blocks(text: str) -> list[tuple[int, Node]]:
    """Each with the number of its first line."""
    tokens = _PARSER.parse(text)
    spans = [(at, token.map) for at, token in enumerate(tokens) if token.map and not token.level]
    ends = [at for at, _ in spans[1:]] + [len(tokens)]
    blocks: list[tuple[int, Node]] = []
    for (at, (first, last)), end in zip(spans, ends, strict=False):
        try:
            (tree,) = _trees(tokens[at:end])
        except _TooDeep:
            tree = ["p", {}, "".join(_LINE.findall(text)[first:last]).strip()]
        blocks.append((first, tree))
    return blocks


def _trees(tokens: Sequence[Token]) -> list[Node]:
    stack: list[list[Any]] = [[]]
    for token in tokens:
        if token.nesting > 0:
            stack[-1].append(element := [token.tag, _attributes(token)])
            stack.append(element)
            if len(stack) > _DEEPEST:
                raise _TooDeep
        elif token.nesting < 0:
            stack.pop()
        else:
            stack[-1] += _leaves(token)
    return stack[0]


def _attributes(token: Token) -> dict[str, Any]:
    if style := token.attrs.get("style"):
        return {"align": str(style).removeprefix("text-align:")}
    return {name: token.attrs[name] for name in ("href", "start") if name in token.attrs}


def _leaves(token: Token) -> list[Node]:
    match token.type:
        case "inline":
            return _trees(token.children or ())
        case "fence" | "code_block":
            code, language = token.content.removesuffix("\n"), "".join(token.info.split()[:1])
            return [["pre", {"language": language}, *highlight(code, language)]]
        case "code_inline":
            return [["code", {}, token.content]]
        case "image":
            # Fetching it would tell its host whatever the model put into the address.
            return [["a", {"href": token.attrs["src"]}, token.content or token.attrs["src"]]]
        case "softbreak" | "hardbreak":
            return ["\n"]
        case "hr":
            return [["hr", {}]]
    return [token.content] if token.content else []


def _emphasis(state: StateInline, silent: bool) -> bool:
    """None begins in `a**2 + b**2` or at `__init__`."""
    start, count = state.pos, len(state.delimiters)
    found = emphasis.tokenize(state, silent)
    if state.src.startswith("__", start) or _OPERAND.match(state.src[start - 1 : start]):
        for delimiter in state.delimiters[count:]:
            delimiter.open = False
    return found


def _formula(state: StateInline, silent: bool) -> bool:
    """LaTeX stays as it was written, with its backslashes."""
    if not (found := _FORMULA.match(state.src, state.pos, state.posMax)):
        return False
    if not silent:
        state.pending += found[0]
    state.pos = found.end()
    return True


def _table(state: StateBlock, first: int, last: int, silent: bool) -> bool:
    """A row with more cells than the head has keeps them, in its last."""
    count = len(state.tokens)
    found = table(state, first, last, silent)
    cells: list[Token] = []
    for token in state.tokens[count:]:
        if token.type == "inline":
            cells.append(token)
        elif token.type == "tr_close" and (span := cells[0].map):
            written = escapedSplit(getLine(state, span[0]).strip().removeprefix("|"))
            if any(written[len(cells) :]):
                cells[-1].content = "|".join(written[len(cells) - 1 :]).removesuffix("|").strip()
            cells = []
    return found


class _Parser(MarkdownIt):
    def __init__(self) -> None:
        super().__init__("js-default", {"html": False})
        # A link's definition would vanish from the text, and models list their sources so.
        self.disable("reference")
        self.block.ruler.at("table", _table, {"alt": ["paragraph"]})
        self.inline.ruler.at("emphasis", _emphasis)
        self.inline.ruler.before("escape", "formula", _formula)
        # The rules are compiled at their first use, which threads must not race for.
        self.parse("> a\n- b")

    def validateLink(self, url: str) -> bool:
        return bool(_ADDRESS.match(url))


_PARSER = _Parser()
