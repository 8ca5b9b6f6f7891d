"""A constraint as the engine's grammar, with the check for the finished reply."""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
import reprlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from corral.core.errors import InvalidRequest, Unsupported
from corral.core.types.callers import partitioned_cache
from corral.core.types.request import Choices, Constraint, Gbnf, JsonSchema, Regex
from corral.core.types.syntax import JSON, Syntax
from corral.grammar.budget import Budget
from corral.grammar.document import bounded_text, serialize
from corral.grammar.json_schema import schema
from corral.grammar.json_schema.compiler import compile_schema
from corral.grammar.json_schema.validation import check_json
from corral.grammar.notations import gbnf, lark
from corral.grammar.notations.lark_to_gbnf import as_gbnf
from corral.grammar.regex.patterns import Pattern
from corral.grammar.regex.regex_syntax import ANYTHING

CHOICES = 10_000
_CACHED = 256


@dataclass(frozen=True, slots=True)
class Binding:
    """`grammar` is for the engine. `check` says what is wrong with a finished reply, or None."""

    grammar: str
    check: Callable[[str], str | None]
    _portable: Callable[[], str]

    @property
    def is_lark(self) -> bool:
        return self.grammar.startswith(lark.HEADER)

    def ending_in(self, tokens: Iterable[int]) -> str:
        """`grammar`, followed by one of those tokens."""
        return lark.followed_by(self.grammar, tokens)

    def portable(self, parameter: str = "schema") -> str:
        """GBNF to use in place of `grammar` where llguidance is absent or misreads the vocabulary.

        It may admit a reply that `check` then rejects. Blocks and raises as `bind` does.
        """
        with naming(parameter):
            return self._portable()


def bind(constraint: Constraint, *, parameter: str = "schema") -> Binding:
    """Blocks for up to a second.

    Raises `InvalidRequest`, or `Unsupported` for what is well formed but cannot be enforced.
    """
    with naming(parameter):
        match constraint:
            case JsonSchema(document):
                return _bind_schema(serialize(document))
            case Regex(pattern):
                return _bind_regex(bounded_text(pattern))
            case Choices(options):
                return _bind_choices(_bounded_choices(options))
            case Gbnf(grammar):
                return _bind_gbnf(bounded_text(grammar))


@partitioned_cache(_CACHED)
def bind_start(options: tuple[str, ...]) -> Binding:
    """Text that starts with one of `options`, whose last token may so run on into what follows.
    One that starts another stands alone, or it would admit any misspelling of that one."""
    with naming("tools"):
        ordered = sorted(_bounded_choices(options))
        closed = {one for one, other in itertools.pairwise(ordered) if other.startswith(one)}
        grammar = lark.Lark(Budget())
        starts = (lark.literal(one) + f" /{ANYTHING}*/" * (one not in closed) for one in ordered)
        text = grammar.text(grammar.terminal(" | ".join(starts)))
        return Binding(text, lambda _text: None, functools.cache(lambda: as_gbnf(text)))


def follows_lark(grammar: str, text: str) -> bool:
    """Whether a caller's own Lark grammar accepts `text`."""
    with naming("tools"):
        return lark.matches(lark.accepted_by_engine(bounded_text(grammar)), text)


@contextlib.contextmanager
def naming(parameter: str) -> Iterator[None]:
    try:
        yield
    except InvalidRequest as error:
        kind = Unsupported if isinstance(error, Unsupported) else InvalidRequest
        raise kind(f"{parameter}: {error}", parameter) from None
    except RecursionError:
        message = f"{parameter}: its references are nested too deeply. Flatten it."
        raise InvalidRequest(message, parameter) from None


@partitioned_cache(_CACHED)
def _bind_schema(document: str) -> Binding:
    budget = Budget()
    return bind_nodes((schema.read(json.loads(document), budget),), budget)


def bind_nodes(
    nodes: tuple[schema.Node, ...],
    budget: Budget,
    syntax: Syntax = JSON,
    before: str = "",
    after: tuple[str, ...] = (),
) -> Binding:
    """The value comes between `before` and one of `after`. `check` takes its JSON alone."""

    def compiled(grammar: lark.Lark) -> str:
        return compile_schema(nodes, grammar, syntax, before, after)

    return Binding(
        lark.accepted_by_engine(compiled(lark.Lark(budget))),
        functools.partial(check_json, nodes),
        functools.cache(lambda: as_gbnf(compiled(lark.Lark(Budget(), portable=True)))),
    )


@partitioned_cache(_CACHED)
def _bind_regex(source: str) -> Binding:
    budget = Budget()
    pattern = Pattern(source, "it", budget, whole=True)
    try:
        if not lark.rehearse(pattern.grammar, budget):
            raise InvalidRequest("no text can match it. Correct it.")
    except lark.TooIntricate:
        raise Unsupported("it is too intricate to enforce. Simplify it.") from None

    def check(text: str) -> str | None:
        return None if pattern.matches(text) else f"{reprlib.repr(text)} does not match the regex"

    return Binding(pattern.grammar, check, functools.cache(lambda: as_gbnf(pattern.grammar)))


def _bounded_choices(options: tuple[str, ...]) -> tuple[str, ...]:
    if not 0 < len(options) <= CHOICES:
        raise InvalidRequest(f"there must be 1 to {CHOICES:,} of them, not {len(options):,}.")
    if not all(isinstance(option, str) for option in options):
        raise InvalidRequest("each must be text.")
    bounded_text("".join(options))
    return tuple(dict.fromkeys(options))


@partitioned_cache(_CACHED)
def _bind_choices(options: tuple[str, ...]) -> Binding:
    grammar = lark.Lark(Budget())
    text = grammar.text(grammar.terminal(" | ".join(map(lark.literal, options))))

    def check(reply: str) -> str | None:
        return None if reply in options else f"{reprlib.repr(reply)} is not one of the choices"

    return Binding(lark.accepted_by_engine(text), check, functools.cache(lambda: as_gbnf(text)))


@partitioned_cache(_CACHED)
def _bind_gbnf(grammar: str) -> Binding:
    # The engine's own GBNF sampler never lets go of a grammar, so there is nothing to check.
    vetted = gbnf.vetted(grammar)
    return Binding(vetted, lambda _text: None, lambda: vetted)
