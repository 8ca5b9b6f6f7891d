"""A Go template as Jinja that gives the same prompts.

Ollama runs a template that names `.Messages` once over the whole chat, and any other once for
each turn. whole_chat.jinja and turn_by_turn.jinja do the same around the macros that are made here.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from importlib import resources
from itertools import count

from corral.store.ollama.templates.expressions import (
    LISTS,
    MAPS,
    ROOT,
    Value,
    as_text,
    quoted,
    translated,
)
from corral.store.ollama.templates.syntax import (
    Access,
    Action,
    Branch,
    Call,
    Expression,
    GoSyntaxError,
    Jump,
    Node,
    Untranslatable,
    parse,
)

_RESPONSE = Action(Access(".", ("Response",)))


@dataclass(frozen=True, slots=True)
class Translation:
    jinja: str
    fields: frozenset[str]
    """All that the Go template reads, such as `Tools` and `Thinking`."""


def translate(source: str) -> Translation:
    """Raises `GoSyntaxError` or `Untranslatable`."""
    nodes = parse(source)
    fields = frozenset(_fields(nodes))
    # The engine takes a template to support whatever it reads, so unused keys go unnamed.
    thinks = "Thinking" in fields
    settings = {
        "can_think": "true" if thinks else "false",
        "think": "enable_thinking is not false" if thinks else "false",
        "think_level": "(reasoning_effort or 'medium') if think else ''" if thinks else "''",
        "thought_key": "'reasoning_content'" if thinks else "''",
        "calls_key": "'tool_calls'" if fields & {"ToolCalls", "ToolName"} else "''",
        # The engine takes this token to mean Ministral, and then gives content in parts.
        "typed_content": "true" if "[ARGS]" in source else "false",
    }
    lines = ["{#- Translated from a Go template of Ollama's. -#}"]
    lines += [_statement(f"set {name} = {code}") for name, code in settings.items()]
    if "Messages" in fields:
        lines += _macro("whole_chat(turns, system, offered, mark, prompt='', response='')", nodes)
        ending = "whole_chat"
    else:
        nodes = nodes if "Response" in fields else (*nodes, _RESPONSE)
        parameters = "(system, prompt, response, offered=[])"
        lines += _macro(f"past_turn{parameters}", nodes)
        lines += _macro(f"last_turn{parameters}", _up_to_response(nodes)[0])
        ending = "turn_by_turn"
    return Translation("\n".join([*lines, packaged("common") + packaged(ending)]), fields)


def packaged(name: str) -> str:
    return (resources.files(__package__) / f"{name}.jinja").read_text("utf-8")


def _macro(signature: str, nodes: Sequence[Node]) -> list[str]:
    # Jinja forgets what a loop assigns, except in a namespace.
    body = [_statement("set go = namespace()"), *_Writer().block(nodes, {"$": ROOT, ".": ROOT}, "")]
    return _enclosed(f"macro {signature}", body)


class _Writer:
    """`loop` names the innermost range. `break` and `continue` become flags that bear that name,
    since the engine's own lose what the enclosing `if` has printed."""

    def __init__(self) -> None:
        self._numbers = count(1)
        self._kinds: dict[str, str] = {}

    def block(self, nodes: Sequence[Node], outer: dict[str, Value], loop: str) -> list[str]:
        scope, lines, may_have_left = dict(outer), [], False
        for node in nodes:
            # An inner block may have given a variable a value of another kind.
            scope = {k: Value(v.code, self._kinds.get(v.code, v.kind)) for k, v in scope.items()}
            written = self._node(node, scope, loop)
            lines += _enclosed(f"if not go.{loop}_left", written) if may_have_left else written
            may_have_left = may_have_left or _jumps(node)
        return lines

    def _node(self, node: Node, scope: dict[str, Value], loop: str) -> list[str]:
        match node:
            case str():
                return [_printed(quoted(node))]
            case Jump(keyword):
                if not loop:
                    raise GoSyntaxError(f"{{{{ {keyword} }}}} is outside any range")
                flags = ("left", "broken") if keyword == "break" else ("left",)
                return [_statement(f"set go.{loop}_{flag} = true") for flag in flags]
            case Action(expression, variables, declares):
                value = translated(expression, scope)
                if not variables:
                    return [_printed(as_text(value))]
                return [self._assign(variables[0], value, scope, declares)]
            case Branch("range"):
                return self._range(node, dict(scope), loop)
            case _:
                return self._condition(node, dict(scope), loop)

    def _condition(self, branch: Branch, scope: dict[str, Value], loop: str) -> list[str]:
        head = branch.head
        value = translated(head.value, scope)
        lines = [self._assign(name, value, scope, head.declares) for name in head.variables]
        value, inner = scope[head.variables[0]] if head.variables else value, dict(scope)
        if branch.keyword == "with":
            lines.append(self._assign(".", value, inner, True))
        body = self.block(branch.body, inner, loop)
        return lines + _enclosed(
            f"if {value.code}", body, self.block(branch.otherwise, scope, loop)
        )

    def _range(self, branch: Branch, scope: dict[str, Value], outer_loop: str) -> list[str]:
        head, loop = branch.head, f"item{next(self._numbers)}"
        code, kind = translated(head.value, scope)
        key, opening = Value("loop.index0", "number"), f"for {loop} in {code}"
        if kind in MAPS:
            key, opening = (
                Value(f"{loop}_key", "text"),
                f"for {loop}_key, {loop} in {code} | dictsort",
            )
        elif kind == "number":
            opening = f"for {loop} in range({code})"
        elif kind not in LISTS:
            raise Untranslatable(f"ranges over a value of the kind {kind!r}")
        item = Value(loop, (LISTS | MAPS).get(kind, kind))
        inner, before = scope | {".": item}, []
        named = zip(reversed(head.variables), (item, key), strict=False)
        body = [self._assign(name, value, inner, head.declares) for name, value in named]
        body += [_printed("mark")] * (kind == "messages")
        body += self.block(branch.body, inner, loop)
        if any(map(_jumps, branch.body)):
            before = [_statement(f"set go.{loop}_broken = false")]
            body = [_statement(f"set go.{loop}_left = false"), *body]
            body = _enclosed(f"if not go.{loop}_broken", body)
        return before + _enclosed(opening, body, self.block(branch.otherwise, scope, outer_loop))

    def _assign(self, name: str, value: Value, scope: dict[str, Value], declares: bool) -> str:
        if declares:
            scope[name] = Value(f"go.v{next(self._numbers)}", value.kind)
        elif name not in scope or name == "$":
            raise GoSyntaxError(f"{name[:80]} is given a value before it is declared")
        elif value.kind != scope[name].kind:
            is_plain = value.kind in ("text", "number", "any")
            self._kinds[scope[name].code] = "any" if is_plain else value.kind
        return _statement(f"set {scope[name].code} = {value.code}")


def _jumps(node: Node) -> bool:
    """Whether it may leave the range that it is in."""
    if isinstance(node, Branch):
        inside = node.otherwise if node.keyword == "range" else node.body + node.otherwise
        return any(map(_jumps, inside))
    return isinstance(node, Jump)


def _fields(nodes: Sequence[Node | Expression]) -> Iterator[str]:
    for node in nodes:
        match node:
            case Branch(_, head, body, otherwise):
                yield from _fields((head, *body, *otherwise))
            case Action(value):
                yield from _fields([value])
            case Call(_, arguments):
                yield from _fields(arguments)
            case Access(start, fields):
                yield from (*_fields([start]), *fields)


def _up_to_response(nodes: Sequence[Node]) -> tuple[tuple[Node, ...], bool]:
    """The last turn stops where the response is first printed. Also returns whether it is."""
    kept: list[Node] = []
    for node in nodes:
        is_found = isinstance(node, Action) and "Response" in _fields([node])
        if isinstance(node, Branch):
            body, is_found = _up_to_response(node.body)
            otherwise, is_found = ((), True) if is_found else _up_to_response(node.otherwise)
            node = replace(node, body=body, otherwise=otherwise)
        kept.append(node)
        if is_found:
            return tuple(kept), True
    return tuple(kept), False


def _enclosed(opening: str, body: list[str], otherwise: Sequence[str] = ()) -> list[str]:
    lines = [_statement(opening), *(f"  {line}" for line in body)]
    if otherwise:
        lines += [_statement("else"), *(f"  {line}" for line in otherwise)]
    return [*lines, _statement(f"end{opening.partition(' ')[0]}")]


def _statement(code: str) -> str:
    return f"{{%- {code} -%}}"


def _printed(code: str) -> str:
    return f"{{{{- {code} -}}}}"
