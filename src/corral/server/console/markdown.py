"""A reply's Markdown as trees of plain data. The page builds nodes from them, parsing nothing."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any, TypeAlias

from markdown_it.token import Token

from corral.server.console.formulas import formula
from corral.server.console.highlighting import highlight
from corral.server.console.parser import Parser

# Text, or an element as JsonML has it: [tag, attributes, *children].
Node: TypeAlias = str | list[Any]

# The parser drops what is nested deeper than its limit, so such a block is shown as it was written.
_DEEPEST = 40
# Parsing cannot be interrupted, so a longer text stays plain.
_LONGEST_TEXT = 250_000
_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")
_PARSER = Parser()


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


def _blocks(text: str) -> list[tuple[int, Any]]:
    """Each with the number of its first line."""
    if len(text) > _LONGEST_TEXT:
        return [(0, ["p", {}, text])]
    tokens, lines = _PARSER.parse(text), _LINE.findall(text)
    spans = [(at, token.map) for at, token in enumerate(tokens) if token.map and not token.level]
    ends = [at for at, _ in spans[1:]] + [len(tokens)]
    blocks: list[tuple[int, Any]] = []
    for (at, (first, last)), end in zip(spans, ends, strict=False):
        try:
            (tree,) = _trees(tokens[at:end])
        except _TooDeep:
            tree = ["p", {}, "".join(lines[first:last]).strip()]
        # Under "1.", the standard asks for three spaces. Models often write two.
        if blocks and (before := blocks[-1][1])[0] == "ol" and lines[first].startswith("  "):
            before[-1].append(tree)
        else:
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
        case "formula":
            return [formula(token.content) or token.content]
        case "formula_block":
            source = token.content
            return [formula(source) or ["pre", {"language": "latex"}, *highlight(source, "latex")]]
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
