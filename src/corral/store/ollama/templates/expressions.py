"""Go's expressions as Jinja's.

Each value has a kind, known while translating, which says what fields it has and how it prints.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NamedTuple

from corral.store.ollama.templates.syntax import Access, Call, Constant, Expression, Untranslatable


class Value(NamedTuple):
    code: str
    kind: str


ROOT = Value("true", "root")
_NOTHING = Value("''", "text")
# The names in the code are those of common.jinja and of the macros around the translation.
_FIELDS: dict[str, dict[str, tuple[str, str]]] = {
    "root": {
        "System": ("system", "text"),
        "Prompt": ("prompt", "text"),
        "Response": ("response", "text"),
        "Messages": ("turns", "messages"),
        "Tools": ("offered", "tools"),
        "Think": ("think", "any"),
        "IsThinkSet": ("can_think", "any"),
        "ThinkLevel": ("think_level", "text"),
    },
    "message": {
        "Role": ("{}['role']", "text"),
        "Content": ("{}['content']", "text"),
        "Thinking": ("({}['thought'] or '')", "text"),
        "Images": ("[]", "list"),
        "ToolCalls": ("({}['calls'] or [])", "calls"),
        "ToolName": ("({}['tool'] or '')", "text"),
        "ToolCallID": ("({}['id'] or '')", "text"),
    },
    "call": {"ID": ("({}['id'] or '')", "text"), "Function": ("{}['function']", "called")},
    "called": {"Name": ("{}['name']", "text"), "Arguments": ("{}['arguments']", "map")},
    "tool": {"Type": ("{}['type']", "text"), "Function": ("{}['function']", "function")},
    "function": {
        "Name": ("{}['name']", "text"),
        "Description": ("({}['description'] or '')", "text"),
        "Parameters": ("({}['parameters'] or {{}})", "schema"),
    },
    "schema": {
        "Type": ("([{0}['type']] if {0}['type'] is string else ({0}['type'] or []))", "types"),
        "Description": ("({}['description'] or '')", "text"),
        "Properties": ("({}['properties'] or {{}})", "properties"),
        "Required": ("({}['required'] or [])", "list"),
        "Enum": ("({}['enum'] or [])", "list"),
        "AnyOf": ("({}['anyOf'] or [])", "schemas"),
        "Items": ("{}.get('items')", "any"),
        "Defs": ("{}['$defs']", "any"),
    },
}
LISTS = {
    "messages": "message",
    "tools": "tool",
    "calls": "call",
    "schemas": "schema",
    "types": "text",
    "list": "any",
}
MAPS = {"properties": "schema", "map": "any"}
_AS_JSON = {
    "tools": "tools_json({})",
    "tool": "tool_json({})",
    "function": "function_json({})",
    "schema": "schema_json({})",
    "properties": "properties_json({})",
    "types": "to_json({0}[0] if {0} | length == 1 else {0})",
    "called": "call_json({})",
    **dict.fromkeys(("text", "number", "any", "list", "map"), "to_json({})"),
}
_AS_TEXT = _AS_JSON | {
    "text": "{}",
    "types": "to_text({0}[0] if {0} | length == 1 else {0})",
    **dict.fromkeys(("number", "any", "list"), "to_text({})"),
}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_ESCAPES = str.maketrans({"\\": "\\\\", "'": "\\'", "\n": "\\n", "\r": "\\r", "\t": "\\t"})
# Some code repeats its operand, so nesting could make it grow without bound.
_LONGEST_CODE = 1 << 20


def translated(expression: Expression, scope: Mapping[str, Value]) -> Value:
    """`scope` has the variables and the dot."""
    match expression:
        case Constant(str(text)):
            return Value(quoted(text), "text")
        case Constant(bool() | None as constant):
            return Value(str(constant).lower(), "any")
        case Constant(number):
            return Value(f"({number:{'f' if isinstance(number, float) else 'd'}})", "number")
        case Access(start, fields):
            if isinstance(start, str) and start not in scope:
                raise Untranslatable(f"uses {start[:80]} before it has a value")
            value = scope[start] if isinstance(start, str) else translated(start, scope)
            for name in fields:
                value = _field(value, name)
        case Call("printf", (Constant(str(form)), *rest)):
            value = _formatted(form, [translated(argument, scope) for argument in rest])
        case Call(function, arguments):
            value = _called(function, [translated(argument, scope) for argument in arguments])
    if len(value.code) > _LONGEST_CODE:
        raise Untranslatable("has too large an expression")
    return value


def quoted(text: str) -> str:
    if "\0" in text:
        raise Untranslatable("holds a NUL character")
    return f"'{text.translate(_ESCAPES)}'"


def as_text(value: Value) -> str:
    return _shown(value, _AS_TEXT)


def _shown(value: Value, forms: Mapping[str, str]) -> str:
    if value.kind not in forms:
        raise Untranslatable(f"prints a whole value of the kind {value.kind!r}")
    return forms[value.kind].format(value.code)


def _field(value: Value, name: str) -> Value:
    if found := _FIELDS.get(value.kind, {}).get(name):
        return Value(found[0].format(value.code), found[1])
    if value.kind == "root":
        # It is a map, where a missing key is no error. Old templates ask it for `.First`.
        return _NOTHING
    if value.kind in (*MAPS, "any"):
        return _indexed(value, Value(quoted(name), "text"))
    raise Untranslatable(f"reads .{name[:80]} of a value of the kind {value.kind!r}")


def _indexed(value: Value, index: Value) -> Value:
    if value.kind in LISTS or (value.kind == "any" and index.kind == "number"):
        return Value(f"{value.code}[{index.code}]", LISTS.get(value.kind, "any"))
    if value.kind in (*MAPS, "any"):
        return Value(f"({value.code} or {{}}).get({index.code})", MAPS.get(value.kind, "any"))
    raise Untranslatable(f"indexes a value of the kind {value.kind!r}")


def _called(function: str, arguments: list[Value]) -> Value:
    codes = [argument.code for argument in arguments]
    match function, arguments:
        case "and" | "or", [first, *rest]:
            kind = first.kind if all(other.kind == first.kind for other in rest) else "any"
            return Value("(" + f" {function} ".join(codes) + ")", kind)
        case "not", [only]:
            return Value(f"(not {only.code})", "any")
        case "eq", [first, _, _, *_]:
            return Value(f"({first.code} in [{', '.join(codes[1:])}])", "any")
        case "eq" | "ne" | "lt" | "le" | "gt" | "ge", [first, second]:
            return Value(f"({first.code} {_COMPARISONS[function]} {second.code})", "any")
        case "len", [only]:
            return Value(f"({only.code} | length)", "number")
        case "index", [value, *indexes]:
            for index in indexes:
                value = _indexed(value, index)
            return value
        case "slice", [whole, *bounds] if len(bounds) <= 2:
            start, stop, *_ = [*codes[1:], "", ""]
            return Value(f"{whole.code}[{start or 0}:{stop}]", whole.kind)
        case "print", _:
            parts = []
            for before, value in zip([_NOTHING, *arguments], arguments, strict=False):
                parts += ["' '"] * ("text" not in (before.kind, value.kind)) + [as_text(value)]
            return _joined(parts)
        case "println", _:
            return _joined([" ~ ' ' ~ ".join(map(as_text, arguments)) or "''", "'\\n'"])
        case "json", [only]:
            return Value(_shown(only, _AS_JSON), "text")
        case "currentDate", _:
            return Value("strftime_now('%Y-%m-%d')", "text")
        case "yesterdayDate", _:
            return Value("yesterday()", "text")
        case "toTypeScriptType", [only]:
            return Value(f"typescript({only.code})" if only.kind == "schema" else "'any'", "text")
    raise Untranslatable(f"calls {function} in a way that has no equal in Jinja")


def _formatted(form: str, arguments: list[Value]) -> Value:
    parts = []
    for piece in filter(None, re.split(r"(%.?)", form)):
        if piece == "%%" or not piece.startswith("%"):
            parts.append(quoted(piece.removeprefix("%")))
        elif piece in ("%s", "%v", "%d", "%q") and arguments:
            parts.append(_shown(arguments.pop(0), _AS_JSON if piece == "%q" else _AS_TEXT))
        else:
            raise Untranslatable(f"calls printf with {form[:80]!r}")
    return _joined(parts)


def _joined(parts: list[str]) -> Value:
    return Value(f"({' ~ '.join(parts)})", "text") if parts else _NOTHING
