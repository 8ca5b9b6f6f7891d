"""CommonMark with GitHub's tables, strikethrough and bare links, and with formulas.

It departs from that only where the standard would change or drop something that a model wrote.
"""

from __future__ import annotations

import re

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock, table
from markdown_it.rules_block.table import escapedSplit, getLine
from markdown_it.rules_inline import StateInline, emphasis
from markdown_it.token import Token

_ADDRESS = re.compile(r"https?://|mailto:", re.IGNORECASE)
_OPERAND = re.compile(r"[A-Za-z0-9)\]]")
# Between single dollars, Pandoc's rule tells a formula from two prices.
_FORMULA = re.compile(
    r"\\\(.{1,2000}?\\\)|\\\[.{1,2000}?\\\]|\$\$.{1,2000}?\$\$|\$(?!\s)[^$`\n]{1,500}(?<!\s)\$(?!\d)",
    re.DOTALL,
)
_DISPLAY_ENDS = {"$$": "$$", r"\[": r"\]"}
_NO_ESCAPE = re.compile(r"\\[A-Za-z]")
_LONGEST_WORD = 200
_SYLLABLES = re.compile(r"(?<=[^\W\d])(\*\*)[^\W\d_]{2,40}\1(?![\d(])")
# Python's special names, or any that is called or is a file's.
_DUNDER = re.compile(r"(__\w{1,40}?__)(\(|\.\w|/)?")
_DUNDERS = {
    *(name for kind in (object, type, int, list, dict, str, property) for name in dir(kind)),
    *(f"__{name}__" for name in ("main", "all", "file", "future", "slots", "version", "pycache")),
    *(f"__{name}__" for name in ("enter", "exit", "next", "del", "getattr", "post_init", "proto")),
}


def _emphasis(state: StateInline, silent: bool) -> bool:
    """None begins in `a**2 + b**2` or at `__init__`, but one does in `Un**believ**able`."""
    text, start, count = state.src, state.pos, len(state.delimiters)
    found = emphasis.tokenize(state, silent)
    is_product = _OPERAND.match(text[start - 1 : start]) and not _SYLLABLES.match(text, start)
    name = _DUNDER.match(text, start)
    if is_product or (name and (name[1] in _DUNDERS or name[2] or text[start - 1 : start] == ".")):
        for delimiter in state.delimiters[count:]:
            delimiter.open = False
    return found


def _formula(state: StateInline, silent: bool) -> bool:
    if not (found := _FORMULA.match(state.src, state.pos, state.posMax)):
        return False
    if not silent:
        state.push("formula", "", 0).content = found[0]
    state.pos = found.end()
    return True


def _display_formula(state: StateBlock, first: int, last: int, silent: bool) -> bool:
    """Its lines would pass for headings and lists. A blank line ends it."""
    closing = _DISPLAY_ENDS.get(getLine(state, first).strip())
    if not closing or state.is_code_block(first):
        return False
    if not silent:
        end = first + 1
        while end < last and not state.isEmpty(end) and state.sCount[end] >= state.blkIndent:
            end += 1
            if closing in getLine(state, end - 1):
                break
        token = state.push("formula_block", "", 0)
        token.map = [first, end]
        token.content = state.getLines(first, end, state.sCount[first], False)
        state.line = end
    return True


def _backslash(state: StateInline, silent: bool) -> bool:
    r"""It escapes nothing in a word such as `C:\Users\.cache`, which has one before a letter."""
    text, at = state.src, state.pos
    if text[at] != "\\":
        return False
    before, after = text[max(at - _LONGEST_WORD, 0) : at + 1], text[at + 1 : at + _LONGEST_WORD]
    if not _NO_ESCAPE.search(before.split()[-1] + re.split(r"\s", after, maxsplit=1)[0]):
        return False
    if not silent:
        state.pending += "\\"
    state.pos += 1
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


class Parser(MarkdownIt):
    def __init__(self) -> None:
        super().__init__("js-default", {"html": False, "linkify": True})
        # Only with a scheme, since `main.py` and `run.sh` are domains too.
        assert self.linkify
        self.linkify.set({"fuzzy_link": False, "fuzzy_email": False})
        # A link's definition would vanish from the text, and models list their sources so.
        self.disable("reference")
        self.block.ruler.at("table", _table, {"alt": ["paragraph"]})
        self.block.ruler.after("fence", "formula", _display_formula, {"alt": ["paragraph"]})
        self.inline.ruler.at("emphasis", _emphasis)
        self.inline.ruler.before("escape", "formula", _formula)
        self.inline.ruler.before("escape", "backslash", _backslash)
        # The rules are compiled at their first use, which threads must not race for.
        self.parse("> a\n- http://b.c")

    def validateLink(self, url: str) -> bool:
        return bool(_ADDRESS.match(url))
