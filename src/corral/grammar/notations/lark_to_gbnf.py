"""Rewrites Corral's own Lark grammars as GBNF, for where llguidance cannot be used.

That is an engine built without it, or a vocabulary that puts a space before each text: the engine
then shows llguidance each token without its leading space, so spaces slip in anywhere.

GBNF has no intersection. Only the first of several conditions on a terminal is kept, and the
others are left to the check of the finished reply.
"""

from __future__ import annotations

import functools
import itertools
import json
import re

from corral.grammar.budget import Budget
from corral.grammar.notations import gbnf
from corral.grammar.regex.regex_syntax import class_test

_LARK = re.compile(r'"(?:\\.|[^"\\])*"|/[^/]*/|\{\d+,\d*\}|\w+|\S')
_REGEX = re.compile(r"\(\?i:|\(\?:|\\x\{\w+\}|\{\d+(?:,\d*)?\}|\\.|.")
_CODE = re.compile(r"\\x\{(\w+)\}|\\x(\w\w)")
_SURROGATES = range(0xD800, 0xE000)
# Beyond this there are only ideographs and private use, so it is not searched one by one.
_SEARCHED = 0x20000


def as_gbnf(lark: str) -> str:
    writer = _Writer(Budget())
    for line in lark.split("\n")[1:-1]:
        name, _, body = line.partition(": ")
        writer.rules["root" if name == "start" else name] = writer.lark(body)
    return gbnf.vetted("".join(f"{name} ::= {body}\n" for name, body in writer.rules.items()))


class _Writer:
    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self.rules: dict[str, str] = {}
        self.groups: dict[str, str] = {}

    def lark(self, body: str) -> str:
        tokens = itertools.takewhile("&".__ne__, _LARK.findall(body))
        return self.joined([self.lark_token(token) for token in tokens])

    def lark_token(self, token: str) -> str:
        if token.startswith('"'):
            return _literal(json.loads(token))
        return self.group(self.regex(token[1:-1])) if token.startswith("/") else token

    def regex(self, source: str) -> str:
        tokens: list[str] = []
        at, any_case = 0, False
        while found := _REGEX.match(source, at):
            token, at = found[0], found.end()
            if token == "[":
                while source.count("[", found.start(), at) > source.count("]", found.start(), at):
                    at = source.index("]", at) + 1
                members = "(?i)" * any_case + source[found.start() : at]
                self.budget.spend(30 + (20_000 if _is_irregular(members) else 0))
                token = self.group(_class(members))
            elif token.startswith("\\"):
                token = _literal(chr(int(token[3:-1], 16)) if len(token) > 2 else token[1])
            elif token[0] not in "()|{*+?":
                token = _literal(token)
            any_case = token == "(?i:"
            tokens.append("(" if token.startswith("(") else token)
        return self.joined(tokens)

    def joined(self, tokens: list[str]) -> str:
        """Each group gets a rule, since the engine multiplies the counts of nested groups."""
        self.budget.spend(len(tokens))
        levels: list[list[str]] = [[]]
        for token in tokens:
            if token == "(":
                levels.append([])
            elif token == ")":
                name = self.group(" ".join(levels.pop()))
                levels[-1].append(name)
            else:
                levels[-1].append(_count(token) if token.startswith("{") else token)
        return " ".join(levels[0]) or '""'

    def group(self, body: str) -> str:
        if body not in self.groups:
            self.groups[body] = f"g{len(self.groups)}"
            # The engine reads on past a line that ends with a bar.
            self.rules[self.groups[body]] = f'{body} ""'
        return self.groups[body]


def _count(token: str) -> str:
    least, comma, most = token[1:-1].partition(",")
    return f"{{{least},}}" if comma and most and int(most) > gbnf.REPEATS else token


def _code(point: int) -> str:
    if point < 128 and chr(point).isalnum():
        return chr(point)
    return rf"\x{point:02X}" if point < 256 else rf"\U{point:08X}"


def _literal(text: str) -> str:
    return f'"{"".join(_code(ord(character)) for character in text)}"'


def _is_irregular(members: str) -> bool:
    return "\\p" in members.lower()


@functools.lru_cache(maxsize=1024)
def _class(members: str) -> str:
    """Membership changes only next to a character that the class names, so only those are tried."""
    named = [int(long or short, 16) for long, short in _CODE.findall(members)]
    if members.startswith("(?i)"):
        named += (ord(chr(point).swapcase()[0]) for point in list(named))
    tried = {*range(_SEARCHED if _is_irregular(members) else 129), _SURROGATES.stop}
    tried.update(point + step for point in named for step in (0, 1))
    starts = sorted(point for point in tried if point not in _SURROGATES and point <= 0x10FFFF)
    holds = class_test(members).isinstance_python
    ranges, low = [], None
    for point in [*starts, 0x110000]:
        inside = 0 < point <= 0x10FFFF and holds(chr(point))
        if inside and low is None:
            low = point
        elif not inside and low is not None:
            ranges.append(f"{_code(low)}-{_code(point - 1)}")
            low = None
    # No text has this character, so it stands for an empty class, which the engine cannot parse.
    return f"[{''.join(ranges) or _code(0x10FFFF)}]"
