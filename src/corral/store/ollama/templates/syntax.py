"""Parses Go's text/template. Nothing here runs one."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeAlias

# The engine's Jinja recurses as deeply as a template nests.
_MAX_DEPTH = 60
_SPACE = " \t\r\n"
_OPENING = re.compile(r"\{\{(-[ \t\r\n])?")
_COMMENT = re.compile(r"/\*.*?\*/", re.DOTALL)
_CLOSING = re.compile(r"[ \t\r\n]*?([ \t\r\n]-)?\}\}")
_TOKEN = re.compile(
    r"""[ \t\r\n]*("(?:[^"\\\n]|\\.)*"|`[^`]*`|'(?:[^'\\\n]|\\.)+'|:=|[=|,(]"""
    r"|\)(?:\.\w+)*|[-+]?\d[\w.]*|\$\w*(?:\.\w+)*|(?:\.\w+)+|\.|\w+)"
)
_CONSTANTS = {"true": True, "false": False, "nil": None}
_FUNCTIONS = {
    *("and", "or", "not", "eq", "ne", "lt", "le", "gt", "ge", "len", "index", "slice", "call"),
    *("print", "printf", "println", "html", "js", "urlquery"),
    *("json", "currentDate", "yesterdayDate", "toTypeScriptType"),
}


class GoSyntaxError(Exception):
    """Ollama would refuse this template too."""


class Untranslatable(Exception):
    """What a valid template does that has no translation, worded to follow "it"."""


@dataclass(frozen=True, slots=True)
class Constant:
    value: str | int | float | bool | None


@dataclass(frozen=True, slots=True)
class Access:
    start: str | Expression
    """The dot, a variable, or an expression in parentheses."""
    fields: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Call:
    function: str
    arguments: tuple[Expression, ...]


Expression: TypeAlias = Constant | Access | Call


@dataclass(frozen=True, slots=True)
class Action:
    """It prints its value, unless it gives it to a variable."""

    value: Expression
    variables: tuple[str, ...] = ()
    declares: bool = False


@dataclass(frozen=True, slots=True)
class Branch:
    keyword: str
    """`if`, `with` or `range`."""
    head: Action
    body: tuple[Node, ...]
    otherwise: tuple[Node, ...]


@dataclass(frozen=True, slots=True)
class Jump:
    keyword: str
    """`break` or `continue`."""


Node: TypeAlias = str | Action | Branch | Jump


def parse(source: str) -> tuple[Node, ...]:
    nodes, ending = _block(_pieces(source), 0)
    if ending:
        raise GoSyntaxError(f"{{{{ {ending[0]} }}}} has nothing to close")
    return nodes


def _pieces(source: str) -> Iterator[str | list[str]]:
    """Texts, trimmed where the template says so, and the tokens of each action."""
    at, trims = 0, False
    while True:
        opening = _OPENING.search(source, at)
        text = source[at : opening.start() if opening else None]
        text = text.lstrip(_SPACE) if trims else text
        if text := text.rstrip(_SPACE) if opening and opening[1] else text:
            yield text
        if not opening:
            return
        comment, tokens = _COMMENT.match(source, opening.end()), []
        at = (comment or opening).end()
        while not (closing := _CLOSING.match(source, at)):
            if comment or not (token := _TOKEN.match(source, at)):
                shown = source[opening.start() : at + 20]
                raise GoSyntaxError(f"{shown[:80]!r} is no action, or never closes")
            tokens.append(token[1])
            at = token.end()
        at, trims = closing.end(), bool(closing[1])
        if not comment:
            yield tokens


def _block(pieces: Iterator[str | list[str]], depth: int) -> tuple[tuple[Node, ...], list[str]]:
    """The nodes up to an `else` or an `end`, and that action."""
    nodes: list[Node] = []
    for piece in pieces:
        match piece:
            case str():
                nodes.append(piece)
            case ["else" | "end", *_]:
                return tuple(nodes), piece
            case ["if" | "with" | "range", *_]:
                nodes.append(_branch(piece, pieces, depth + 1))
            case ["break" | "continue" as keyword]:
                nodes.append(Jump(keyword))
            case ["define" | "template" | "block" as keyword, *_]:
                raise Untranslatable(f"uses {{{{ {keyword} }}}}")
            case _:
                nodes.append(_action(piece, 1))
    return tuple(nodes), []


def _branch(tokens: list[str], pieces: Iterator[str | list[str]], depth: int) -> Branch:
    _check_depth(depth)
    keyword = tokens[0]
    head = _action(tokens[1:], 2 if keyword == "range" else 1)
    body, ending = _block(pieces, depth)
    otherwise: tuple[Node, ...] = ()
    if ending[:2] in (["else", "if"], ["else", "with"]):
        return Branch(keyword, head, body, (_branch(ending[1:], pieces, depth + 1),))
    if ending == ["else"]:
        otherwise, ending = _block(pieces, depth)
    if ending != ["end"]:
        raise GoSyntaxError(f"an {{{{ end }}}} is missing after {{{{ {keyword} }}}}")
    return Branch(keyword, head, body, otherwise)


def _action(tokens: list[str], most_variables: int) -> Action:
    sign = next((at for at, token in enumerate(tokens) if token in (":=", "=")), -1)
    variables = tuple(tokens[: max(sign, 0) : 2])
    if sign >= 0 and (
        not re.fullmatch(r"\$\w*( , \$\w*)*", " ".join(tokens[:sign]))
        or len(variables) > most_variables
    ):
        raise GoSyntaxError(f"{' '.join(tokens[:sign])[:80]!r} cannot be given a value")
    value, closing = _pipeline(iter(tokens[sign + 1 :]), 0)
    if closing:
        raise GoSyntaxError("a parenthesis has nothing to close")
    return Action(value, variables, sign >= 0 and tokens[sign] == ":=")


def _pipeline(tokens: Iterator[str], depth: int) -> tuple[Expression, str]:
    """Its value, and the parenthesis that ended it. `a | f b` is `f b a`."""
    piped: list[Expression] = []
    words: list[Expression | str] = []
    while (token := next(tokens, "")) and not token.startswith(")"):
        _check_depth(depth := depth + (token == "|"))
        if token == "|":
            piped, words = [_command(words, piped)], []
        elif token == "(":
            _check_depth(depth + 1)
            inner, closing = _pipeline(tokens, depth + 1)
            if not closing:
                raise GoSyntaxError("a parenthesis never closes")
            words.append(Access(inner, tuple(closing.split(".")[1:])))
        else:
            words.append(token if token in _FUNCTIONS else _operand(token))
    return _command(words, piped), token


def _command(words: list[Expression | str], piped: list[Expression]) -> Expression:
    if not words:
        raise GoSyntaxError("an action lacks its value")
    values = [Call(word, ()) if isinstance(word, str) else word for word in words]
    if isinstance(words[0], str):
        return Call(words[0], (*values[1:], *piped))
    if values[1:] or piped:
        raise Untranslatable("calls a method")
    return values[0]


def _operand(token: str) -> Expression:
    if token in _CONSTANTS:
        return Constant(_CONSTANTS[token])
    if token[0] in "$.":
        start, *fields = token.rstrip(".").split(".")
        _check_depth(len(fields))
        return Access(start or ".", tuple(fields))
    try:
        if token[0] == "`":
            return Constant(token[1:-1].replace("\r", ""))
        if token[0] in "\"'":
            text = re.sub(r"\\(x..|u.{4}|U.{8}|[0-7]{3}|.)", _unescaped, token[1:-1])
            return Constant(text if token[0] == '"' else ord(text))
        if token[0] in "+-0123456789":
            return Constant(float(token) if "." in token else int(token, 0))
    except (ValueError, TypeError):
        raise GoSyntaxError(f"{token[:80]} is malformed") from None
    raise GoSyntaxError(f"{token[:80]!r} is not defined")


def _unescaped(escape: re.Match[str]) -> str:
    if escape[1][0] not in "abfnrtv\\'\"xuU01234567":
        raise ValueError(escape[0])
    text = codecs.decode(escape[0], "unicode_escape")
    return text.encode().decode()  # A lone surrogate raises.


def _check_depth(depth: int) -> None:
    if depth > _MAX_DEPTH:
        raise Untranslatable(f"nests over {_MAX_DEPTH} deep")
