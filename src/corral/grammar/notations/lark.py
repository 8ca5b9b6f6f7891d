"""Writes grammars in llguidance's Lark notation, and runs them as the engine would."""

from __future__ import annotations

import functools
import itertools
import json
import random
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING

from corral.core.errors import InvalidRequest
from corral.grammar.budget import Budget
from corral.grammar.notations.ending import ending

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

# Forcing has the engine tokenize fixed text, which turns `<|im_end|>` in it into the real token.
HEADER = '%llguidance {"no_forcing": true}\n'
EMPTY = '""'

_RULE = re.compile(r"\br\d+\b")
_TERMINAL = re.compile(r"T\d+")
_NAMED_TERMINAL = re.compile(r'"(?:\\.|[^"\\])*"|/[^/]*/|(T\d+)')
# The engine allows 200,000 for each token, but a model's vocabulary is larger than the trial's.
_TRIAL_FUEL = 100_000
_TRIAL_STEPS = 16
_TRIAL_WORDS = 400
_END = 256


class TooIntricate(Exception):
    """llguidance ran into one of its limits."""


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def followed_by(grammar: str, tokens: Iterable[int]) -> str:
    ranges = []
    for _, run in itertools.groupby(enumerate(sorted(tokens)), lambda pair: pair[1] - pair[0]):
        ids = [token for _, token in run]
        ranges.append(f"{ids[0]}-{ids[-1]}")
    return grammar.replace("\nstart: ", f"\nstart: reply <[{','.join(ranges)}]>\nreply: ", 1)


class Lark:
    """A grammar being built. A rule that no finite text completes is left out of the result.

    llguidance would walk into such a rule, find no token allowed, and give up on the grammar.
    A `portable` one is to become GBNF, and so takes no `verbatim` rules.
    """

    def __init__(self, budget: Budget, *, portable: bool = False) -> None:
        self.budget = budget
        self.portable = portable
        self._names: dict[str, str] = {}
        self._terminals: dict[str, str] = {}
        self._rules: dict[str, list[str]] = {}
        self._verbatim: list[str] = []
        self._tried: dict[str, bool] = {}

    def terminal(self, expression: str) -> str:
        if _TERMINAL.fullmatch(expression):
            return expression
        if expression not in self._names:
            self.budget.spend(10 + len(expression) // 2)
            name = self._names[expression] = f"T{len(self._names)}"
            self._terminals[name] = expression
        return self._names[expression]

    def rule(self, alternatives: Iterable[str] = ()) -> str:
        """An alternative holds names only, and needs every rule that it names."""
        self.budget.spend(10)
        name = f"r{len(self._rules)}"
        self._rules[name] = []
        self.extend(name, alternatives)
        return name

    def extend(self, rule: str, alternatives: Iterable[str]) -> None:
        for alternative in alternatives:
            self.budget.spend(10)
            self._rules[rule].append(alternative)

    def verbatim(self, definition: str) -> str:
        """Adds rules that can always be completed. `@` in them stands for the name returned."""
        self.budget.spend(100 + len(definition) // 2)
        name = f"v{len(self._verbatim)}"
        self._verbatim.append(definition.replace("@", name))
        return name

    def needs(self, rule: str) -> list[str]:
        return _RULE.findall(" ".join(self._rules[rule]))

    def completable(self) -> set[str]:
        rules = self._rules
        return ending((rule, _RULE.findall(one)) for rule in rules for one in rules[rule])

    def text(self, start: str) -> str:
        done = self.completable()
        lines = [f"start: {start}"]
        for rule, alternatives in self._rules.items():
            if rule in done:
                kept = [one for one in alternatives if done.issuperset(_RULE.findall(one))]
                lines.append(f"{rule}: {' | '.join(dict.fromkeys(kept))}")
        lines += self._verbatim
        lines += (f"{name}: {expression}" for name, expression in self._terminals.items())
        return HEADER + "\n".join(lines) + "\n"

    def alone(self, terminal: str) -> str:
        """A grammar of one terminal, with only what that needs."""
        needed, pending = {}, [terminal]
        while pending:
            if (name := pending.pop()) and name not in needed:
                needed[name] = f"{name}: {self._terminals[name]}\n"
                pending += _NAMED_TERMINAL.findall(self._terminals[name])
        return f"{HEADER}start: {terminal}\n{''.join(needed.values())}"

    def has_text(self, terminal: str) -> bool:
        """Whether anything matches the terminal. Raises `TooIntricate`."""
        if terminal not in self._tried:
            self._tried[terminal] = rehearse(self.alone(terminal), self.budget)
        return self._tried[terminal]


class _TrialVocabulary:
    """The bytes, an end token, and made-up words: a long token opens many states at once."""

    eos_token_id, bos_token_id = _END, None

    def __init__(self) -> None:
        chance, letters = random.Random(0), bytes(range(32, 127))
        words = {bytes(chance.choices(letters, k=6)) for _ in range(_TRIAL_WORDS)}
        words.update(bytes([letter]) * 4 for letter in letters)
        self.tokens = [*(bytes([byte]) for byte in range(_END)), b"\xff<end>", *sorted(words)]

    def __call__(self, text: bytes) -> list[int]:
        return list(text)


@functools.cache
def _tokenizer() -> LLTokenizer:
    from llguidance import LLTokenizer, TokenizerWrapper

    return LLTokenizer(TokenizerWrapper(_TrialVocabulary()), slices=[])


def matcher(grammar: str, fuel: int | None = None) -> LLMatcher:
    """A matcher that takes bytes as tokens. Without `fuel`, its limits are the engine's."""
    from llguidance import LLMatcher, LLParserLimits

    limits = LLParserLimits(step_lexer_fuel=fuel)
    return LLMatcher(_tokenizer(), grammar, log_level=0, limits=limits)


def next_bytes(state: LLMatcher) -> list[int]:
    mask = state.compute_logit_bias()
    return [byte for byte in range(255) if mask[byte]]


def rehearse(grammar: str, budget: Budget) -> bool:
    """Writes the start of a text under the grammar, to meet its limits before the engine does.

    False if it has no text at all. Raises `TooIntricate`.
    """
    budget.spend(3000 + len(grammar))
    state = matcher(grammar, _TRIAL_FUEL)
    chance = random.Random(0)
    for written in range(_TRIAL_STEPS):
        accepting = state.is_accepting()
        if not (allowed := next_bytes(state)):
            if accepting:
                break
            if written == 0 and _is_dead_end(state):
                return False
            raise TooIntricate
        state.consume_token(chance.choice([byte for byte in allowed if byte < 128] or allowed))
    return True


def _is_dead_end(state: LLMatcher) -> bool:
    return not state.is_error() or "NoExtension" in state.get_error()


def accepted_by_engine(grammar: str) -> str:
    state = matcher(grammar)
    state.compute_bitmask()
    if state.is_error():
        cause = state.get_error().partition("\n")[0][:200]
        raise InvalidRequest(f"it is too large or too intricate to enforce ({cause}). Simplify it.")
    return grammar


def matches(grammar: str, text: str) -> bool:
    """Takes time in proportion to the text, since llguidance never backtracks."""
    content = list(text.encode(errors="replace"))
    state = matcher(grammar, 50 * _TRIAL_FUEL + 100 * len(content))
    return state.try_consume_tokens(content) == len(content) and state.is_accepting()
