"""Code as runs of text, each with the class that the page colours it by."""

from __future__ import annotations

import functools
import time
from itertools import groupby
from typing import Any

from pygments.lexer import Lexer
from pygments.lexers import get_all_lexers, get_lexer_by_name
from pygments.token import Token

# A kind of token that is not here takes its parent's class.
_CLASSES = {
    Token: "",
    Token.Comment: "comment",
    Token.Comment.Preproc: "keyword",
    Token.Keyword: "keyword",
    Token.Keyword.Constant: "constant",
    Token.Keyword.Type: "constant",
    Token.Operator.Word: "keyword",
    Token.String: "string",
    Token.Number: "constant",
    Token.Name.Attribute: "constant",
    Token.Name.Builtin: "constant",
    Token.Name.Class: "name",
    Token.Name.Decorator: "name",
    Token.Name.Function: "name",
    Token.Name.Tag: "name",
    Token.Generic.Heading: "name",
    Token.Generic.Subheading: "name",
    Token.Generic.Prompt: "comment",
    Token.Generic.Inserted: "string",
    Token.Generic.Deleted: "keyword",
}
# Lexers are regular expressions, and some are very slow on odd text. What is over stays plain.
_LONGEST_LINE = 1000
_CPU_SECONDS = 0.5


def highlight(code: str, language: str) -> list[str | list[Any]]:
    """The runs always spell `code` exactly."""
    lexer, runs = _lexer(language.lower()), []
    if lexer and max(map(len, code.split("\n"))) <= _LONGEST_LINE:
        runs = _runs(lexer, code)
    runs.append(("", code[sum(len(text) for _, text in runs) :]))
    merged = (
        (kind, "".join(text for _, text in group))
        for kind, group in groupby(runs, lambda run: run[0])
    )
    return [["span", {"class": kind}, text] if kind else text for kind, text in merged if text]


def _runs(lexer: Lexer, code: str) -> list[tuple[str, str]]:
    """Those of the code's start, as far as the lexer is faithful and in time."""
    runs, at, deadline = [], 0, time.thread_time() + _CPU_SECONDS
    # Many lexers know a line only by its end.
    for _, kind, text in lexer.get_tokens_unprocessed(f"{code}\n"):
        text = text[: len(code) - at]
        if not code.startswith(text, at) or time.thread_time() > deadline:
            break
        while kind not in _CLASSES:
            kind = kind.parent
        runs.append((_CLASSES[kind], text))
        at += len(text)
    return runs


def _lexer(language: str) -> Lexer | None:
    # For a name that it does not know, Pygments would search every installed package.
    return get_lexer_by_name(language) if language in _languages() else None


@functools.cache
def _languages() -> frozenset[str]:
    return frozenset(name for _, names, _, _ in get_all_lexers(plugins=False) for name in names)
