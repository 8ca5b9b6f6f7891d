"""Compiles a schema to a grammar whose every text is valid under it.

llguidance has a schema compiler, but in the engine's release it lets digits run on without end,
gets the edges of float ranges wrong, writes 29 February in any year, and refuses Pydantic's
discriminated unions, Decimals and URLs.

The grammar may be narrower than the schema: JSON is on one line, properties come in the order
given, and an object that lists properties gets no others unless it asks for them.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, TypeAlias

from corral.core.errors import InvalidRequest, Unsupported
from corral.core.types.syntax import JSON, Syntax
from corral.grammar.budget import Exhausted
from corral.grammar.document import NESTING
from corral.grammar.json_schema.numbers import numbers
from corral.grammar.json_schema.runs import Runs, Slot
from corral.grammar.json_schema.schema import Node
from corral.grammar.json_schema.variants import Distinction, Variant, Variants
from corral.grammar.notations.lark import Lark, TooIntricate, literal
from corral.grammar.regex.patterns import JSON_CHARACTER, Pattern
from corral.grammar.regex.regex_syntax import ANYTHING

# No reply is longer, so a higher maximum is lowered to this and a higher minimum is refused.
LONGEST = 1_000_000
# llguidance gives up, in mid-reply, at 2,000 open possibilities. Each of these takes a few.
BRANCHES = 400
_SET_MEMBERS = 64
_BARE_KEY = "/[A-Za-z_][A-Za-z0-9_]*/"
_COUNTED = {"string": "minLength", "array": "minItems", "object": "minProperties"}

Obstacle: TypeAlias = tuple[tuple[Node, ...], str]
"""Schemas that do not compile, and at what: a type, their `rivals`, or any `value` at all."""


def compile_schema(
    nodes: tuple[Node, ...], grammar: Lark, syntax: Syntax, before: str, after: tuple[str, ...]
) -> str:
    compiler = _Compiler(grammar, syntax)
    rule = compiler.rule(nodes)
    if rule not in (completable := grammar.completable()):
        raise InvalidRequest(f"no value can satisfy {compiler.blame(rule, completable)}.")
    first, last = ([compiler.any_of(texts)] if any(texts) else [] for texts in ([before], after))
    return grammar.text(" ".join([*first, rule, *last]))


def obstacles_in(nodes: tuple[Node, ...], grammar: Lark) -> tuple[str, list[Obstacle]]:
    """The grammar, or else all of the faults that `compile_schema` would raise the first of."""
    obstacles: list[Obstacle] = []
    compiler = _Compiler(grammar, JSON, obstacles)
    rule = compiler.rule(nodes)
    if not obstacles and rule not in (completable := grammar.completable()):
        stuck, _ = compiler.innermost_impossible(rule, completable)
        parts = (part for variant in compiler.variants.of(stuck) for part in variant.parts)
        obstacles.append((tuple(dict.fromkeys(parts)), "value"))
    return "" if obstacles else grammar.text(rule), obstacles


class _Compiler:
    def __init__(
        self, grammar: Lark, syntax: Syntax, obstacles: list[Obstacle] | None = None
    ) -> None:
        self.grammar, self.syntax, self.obstacles = grammar, syntax, obstacles
        self.variants = Variants(grammar.budget)
        self.openings: dict[str, int] = {}
        self.rules: dict[tuple[Node, ...], str] = {}
        self.depth = 0
        # The lexer takes the longest match, so each piece of punctuation stands alone.
        self.comma, self.colon = self.grammar.terminal("/, ?/"), self.grammar.terminal("/: ?/")
        self.runs = Runs(self.grammar, self.comma)

    def blame(self, rule: str, completable: set[str]) -> str:
        nodes, is_endless = self.innermost_impossible(rule, completable)
        if is_endless:
            return f"{nodes[-1].path}, which must contain itself without end. Make a part optional"
        return f"{nodes[-1].path}, whose keywords contradict each other. Loosen one of them"

    def innermost_impossible(
        self, rule: str, completable: set[str]
    ) -> tuple[tuple[Node, ...], bool]:
        """The schemas that make `rule` impossible, and whether they must contain themselves."""
        owners = {name: nodes for nodes, name in self.rules.items() if nodes}
        nodes, seen = owners[rule], {rule}
        while stuck := [name for name in self.grammar.needs(rule) if name not in completable]:
            if (rule := stuck[0]) in seen:
                return nodes, True
            seen.add(rule)
            nodes = owners.get(rule, nodes)
        return nodes, False

    def rule(self, nodes: tuple[Node, ...]) -> str:
        """The rule for the values that all of `nodes` accept."""
        nodes = tuple(dict.fromkeys(nodes))
        if nodes not in self.rules:
            # llguidance recurses as deep, on the stack of one of the engine's threads.
            if self.depth > NESTING:
                raise InvalidRequest(f"it is nested more than {NESTING} levels deep. Flatten it.")
            self.depth += 1
            rule = self.rules[nodes] = self.grammar.rule()
            self.grammar.extend(rule, self.alternatives(nodes))
            self.depth -= 1
        return self.rules[nodes]

    def alternatives(self, nodes: tuple[Node, ...]) -> list[str]:
        found: list[str] = []
        values: list[Any] = []
        for variant in self.variants.of(nodes):
            if (listed := self.variants.listed(variant)) is not None:
                values += listed
                continue
            kinds = variant.types()
            if "boolean" in kinds or "null" in kinds:
                values += self.variants.admitted(variant, [True, False, None])
            for kind in kinds:
                if kind not in ("boolean", "null", "integer" if "number" in kinds else ""):
                    found += self.of_type(variant, kind)
        found += (self.constant(value) for value in values if isinstance(value, list | dict))
        if scalars := [value for value in values if not isinstance(value, list | dict)]:
            found.append(self.any_of(map(self.spelling, scalars)))
        found = list(dict.fromkeys(found))
        if sum(self.openings.get(alternative, 1) for alternative in found) > BRANCHES + 1:
            raise InvalidRequest(
                f"{nodes[0].path} has more than {BRANCHES} alternatives and optional properties"
                " to start with. Use fewer, or put a required property first."
            )
        return found

    def of_type(self, variant: Variant, kind: str) -> list[str]:
        subject, depth = "rivals", self.depth
        try:
            if (distinction := self.variants.distinguish(variant, kind)) is None:
                return []
            subject = kind
            if kind in ("integer", "number"):
                return numbers(self.grammar, variant, whole=kind == "integer")
            if kind == "string":
                return self.strings(variant, [], [], distinction.other_than)
            return self.arrays(variant) if kind == "array" else self.objects(variant, distinction)
        except InvalidRequest as error:
            if self.obstacles is None or isinstance(error, Exhausted):
                raise
            self.obstacles.append((variant.parts, subject))
            self.depth = depth
            return []

    def counts(self, variant: Variant, kind: str) -> tuple[int, float]:
        least, most = variant.counts(kind)
        if least > LONGEST:
            raise InvalidRequest(
                f"{_COUNTED[kind]} at {variant.path} is above {LONGEST:,}, which no reply can"
                " reach. Lower it."
            )
        return least, most if most == math.inf else min(most, LONGEST)

    def spelling(self, value: Any) -> str:
        try:
            return self.syntax.write(value)
        except ValueError:
            raise InvalidRequest(
                f"enum or const holds {value}, which is not JSON. Remove it."
            ) from None

    def key(self, name: str) -> str:
        self.grammar.budget.spend(10)
        return self.any_of([self.syntax.key(name)])

    def any_of(self, texts: Iterable[str]) -> str:
        options = []
        for text in texts:
            self.grammar.budget.spend(2 + len(text) // 8)
            options.append(literal(text))
        return self.grammar.terminal(" | ".join(dict.fromkeys(options)))

    def between(self, brackets: str, inside: str = "") -> str:
        return f"{self.any_of(brackets[0])} {inside} {self.any_of(brackets[1])}"

    def constant(self, value: Any) -> str:
        self.grammar.budget.spend(10)
        comma = f" {self.comma} "
        if isinstance(value, list):
            return self.between("[]", comma.join(map(self.constant, value)))
        if isinstance(value, dict):
            pairs = (f"{self.key(k)} {self.colon} {self.constant(value[k])}" for k in value)
            return self.between("{}", comma.join(pairs))
        return self.any_of([self.spelling(value)])

    def strings(
        self,
        variant: Variant,
        like: list[Pattern],
        unlike: list[Pattern],
        other_than: list[str],
        *,
        is_key: bool = False,
    ) -> list[str]:
        grammar, syntax, quoted = self.grammar, self.syntax, self.syntax.is_json
        least, most = self.counts(variant, "string")
        like = list(dict.fromkeys([*like, *(p for part in variant.parts for p in part.patterns)]))
        if least > most:
            return []
        conditions = [pattern.terminal(grammar, quoted=quoted) for pattern in like]
        if is_key and not quoted:
            conditions.insert(0, _BARE_KEY)
        if least or most < math.inf or not like:
            character = JSON_CHARACTER if quoted else ANYTHING
            conditions.append(f"/{character}{{{least},{'' if most == math.inf else most}}}/")
        conditions += (f"~{pattern.terminal(grammar, quoted=quoted)}" for pattern in unlike)
        if other_than:
            texts = (JSON.write(text)[1:-1] if quoted else text for text in other_than)
            conditions.append(f"~{self.any_of(texts)}")
        is_simple = not like and len(conditions) == 1
        if not quoted:
            anything = f"/{ANYTHING}*/"
            holding = grammar.terminal(f"{anything} {literal(syntax.terminator)} {anything}")
            conditions.append(f"~{holding}")
        string = grammar.terminal(" & ".join(conditions))
        if quoted or not is_key:
            string = grammar.terminal(
                f"{literal(syntax.opening)} {string} {literal(syntax.closing)}"
            )
        try:
            return [string] if is_simple or grammar.has_text(string) else []
        except TooIntricate:
            subjects = [pattern.subject for pattern in like + unlike] or [variant.path]
            raise Unsupported(
                f"{' with '.join(subjects[:3])} is too intricate to enforce."
                " Simplify it, or drop the limits on its length."
            ) from None

    def arrays(self, variant: Variant) -> list[str]:
        least, most = self.counts(variant, "array")
        prefix = int(min(max((len(part.prefix) for part in variant.parts), default=0), most))
        if least > most:
            return []
        found = [] if least else [self.between("[]")]
        if most > 1 and any(part.unique for part in variant.parts) and not self.grammar.portable:
            return found + self.sets(variant, prefix, least, most)
        if prefix > BRANCHES:
            raise InvalidRequest(f"{variant.path} has more than {BRANCHES} prefixItems. Use fewer.")
        heads = [self.rule(variant.at_index(index)) for index in range(prefix)]
        insides = [heads[:count] for count in range(max(least, 1), prefix + 1)]
        if most > prefix:
            item = self.rule(variant.at_index(prefix))
            insides.append([*heads, self.runs.repeat(item, least - prefix, most - prefix)])
        self.grammar.budget.spend(sum(map(len, insides)))
        return found + [self.between("[]", f" {self.comma} ".join(items)) for items in insides]

    def sets(self, variant: Variant, prefix: int, least: int, most: float) -> list[str]:
        """A parametric rule has a bit for each value, set once the value has been written."""
        values = None if prefix else self.variants.finite(variant.at_index(0))
        if values is None or len(values) > _SET_MEMBERS:
            raise Unsupported(
                f"uniqueItems at {variant.path} can be enforced only for an enum of at most"
                f" {_SET_MEMBERS} values. Remove it (in Pydantic, use a list in place of a set)."
            )
        if len(values) < max(least, 1):
            return []
        unused = " | ".join(
            f"{self.constant(value)} @_next::set_bit({bit}) %if bit_clear({bit})"
            for bit, value in enumerate(values)
        )
        rule = self.grammar.verbatim(
            f"@::_: {unused}\n@_next::_: {self.any_of(']')} %if bit_count_ge(_, {least})"
            f" | {self.comma} @::_ %if bit_count_lt(_, {min(most, len(values))})"
        )
        return [f"{self.any_of('[')} {rule}::0x0"]

    def objects(self, variant: Variant, distinction: Distinction) -> list[str]:
        least, most = self.counts(variant, "object")
        names = tuple(part.names for part in variant.parts if part.names)
        required = {*variant.required(), *distinction.present}
        declared = variant.declared()
        listed = self.variants.finite(names) if names else None
        keys = list(dict.fromkeys(declared + [k for k in listed or () if isinstance(k, str)]))
        keys = [
            key
            for key in keys
            if key not in distinction.absent and not self.variants.validator.fault(names, key)
        ]
        if not required.issubset(keys):
            return []
        if len(keys) - len(required) > BRANCHES:
            raise InvalidRequest(
                f"{variant.path} has more than {BRANCHES} optional properties. Use fewer."
            )
        slots = [
            Slot(self.member(self.key(key), variant.at_key(key)), key in required) for key in keys
        ]
        # A grammar cannot stop a name of the model's choosing from recurring, so however many it
        # writes, they count as one towards minProperties.
        short = least > len(slots)
        if listed is None and (
            free := self.free_members(variant, names, declared + distinction.absent, short)
        ):
            if least > len(slots) + 1:
                raise Unsupported(
                    f"minProperties at {variant.path} cannot be enforced, since a model may repeat"
                    " a name. List the properties, or lower it to 1."
                )
            slots.append(Slot(self.grammar.rule(free), required=False, repeats=True))
        found = [] if least or required else [self.between("{}")]
        if slots and (members := self.runs.of(tuple(slots), least, most)):
            found.append(self.between("{}", members))
            first = (at + 1 for at, slot in enumerate(slots) if slot.required)
            self.openings[found[-1]] = next(first, len(slots))
        return found

    def member(self, key: str, value: tuple[Node, ...]) -> str:
        return f"{key} {self.colon} {self.rule(value)}"

    def free_members(
        self, variant: Variant, names: tuple[Node, ...], taken: list[str], needed: bool
    ) -> list[str]:
        """Members whose names the model chooses. Each name matches one pattern at most."""
        parts = variant.parts
        patterns = list(dict.fromkeys(pattern for part in parts for pattern, _ in part.patterned))
        groups: list[Pattern | None] = [*patterns]
        listed = patterns or any(part.properties is not None for part in parts)
        if needed or not listed or any(part.additional for part in parts):
            groups.append(None)
        found: list[str] = []
        for group in groups:
            chosen = (dict(part.patterned).get(group) if group else None for part in parts)
            applying = (own or part.additional for own, part in zip(chosen, parts, strict=True))
            value = tuple(node for node in applying if node)
            if not all(node.types for node in value):
                continue
            unlike = [pattern for pattern in patterns if pattern is not group]
            for name in self.variants.of(names):
                if "string" in name.types() and self.variants.listed(name) is None:
                    if (distinction := self.variants.distinguish(name, "string")) is None:
                        continue
                    other_than = taken + distinction.other_than
                    keys = self.strings(
                        name, [group] if group else [], unlike, other_than, is_key=True
                    )
                    found += (self.member(key, value) for key in keys)
        return found
