"""Seeded schemas, and texts that a grammar allows."""

import random

import jsonschema_rs

from corral.grammar.notations import lark

FORMATS = ["date", "date-time", "time", "duration", "uuid", "email", "uri", "ipv4", "ipv6"]
PATTERNS = [
    r"^\d{3}-\d{2}$",
    r"^[A-Z]\w{1,5}$",
    r"^(yes|no|n/a)$",
    r"^#[0-9a-f]{6}$",
    r'^["\\\n]{2}$',
    r"^(?=.*\d)[a-c\d]{2,4}$",
    r"^(?!ab)[ab]{3}$",
    r"^\p{Lu}é?$",
    r"^a|b$",
]
VALUES = ["red", "Grün", 'a"b', "", 0, 1, -2.5, True, None, [1, "x"], {"a": None}]
NAMES = ["id", "name", "tags", "kind", "a/b", "é", 'q"']


def independent(schema):
    """A validator that shares no code with Corral's."""
    return jsonschema_rs.Draft202012Validator(schema, validate_formats=True, offline=True)


def schema_from(seed, depth=2, wild=False):
    """Wild schemas combine keywords freely, so many are contradictory or cannot be enforced."""
    chance = random.Random(seed)
    definitions = {}
    schema = _schema(chance, depth, wild, definitions)
    return schema | ({"$defs": definitions} if definitions else {})


def _some(chance, **keywords):
    return {keyword: value for keyword, value in keywords.items() if chance.random() < 0.5}


def _scalar(chance):
    low = chance.choice([-1000, -7, 0, 1, 18, 99])
    high = low + chance.choice([1, 9, 102, 12345])
    lower, upper = (chance.choice([s.lower(), f"exclusive{s}"]) for s in ("Minimum", "Maximum"))
    return chance.choice(
        [
            {"type": chance.choice(["boolean", "null", ["integer", "null"]])},
            {"type": "integer", **_some(chance, **{lower: low, upper: high}, multipleOf=3)},
            {"type": "number", **_some(chance, **{lower: low / 8, upper: high / 8})},
            {"type": "number", lower: low, upper: high, "multipleOf": chance.choice([0.25, 0.01])},
            {"type": "string", "maxLength": chance.randint(2, 12), **_some(chance, minLength=2)},
            {"type": "string", "pattern": chance.choice(PATTERNS), **_some(chance, maxLength=8)},
            {"type": "string", "format": chance.choice(FORMATS)},
            {"enum": chance.sample(VALUES, 3)},
            {"const": chance.choice(VALUES)},
        ]
    )


def _schema(chance, depth, wild, definitions):
    def inner():
        return _schema(chance, depth - 1, wild, definitions)

    def record(**fixed):
        properties = fixed | {name: inner() for name in chance.sample(NAMES, chance.randint(1, 2))}
        required = [name for name in properties if name in fixed or chance.random() < 0.7]
        return {"type": "object", "properties": properties, "required": required}

    def reference():
        target = inner()
        definitions[name := f"d{len(definitions)}"] = target
        return {"$ref": f"#/$defs/{name}"}

    def counts(noun):
        return _some(chance, **{f"min{noun}": chance.randint(0, 2), f"max{noun}": 2})

    shapes = [
        record,
        lambda: record() | {"additionalProperties": False},
        lambda: {"type": "array", "items": inner(), **counts("Items"), "maxItems": 2},
        lambda: {"type": "array", "prefixItems": [inner(), inner()], "items": False},
        lambda: {"type": "array", "items": {"enum": VALUES[:3]}, "uniqueItems": True},
        lambda: {"anyOf": [inner(), inner()]},
        lambda: {"oneOf": [record(tag={"const": "a"}), record(tag={"const": "b"})]},
        lambda: {"allOf": [record(), {"required": ["id"], "properties": {"id": inner()}}]},
        lambda: {"type": "object", "additionalProperties": inner(), "maxProperties": 1},
        lambda: {"type": "array", "items": inner(), "contains": inner()},
        reference,
    ]
    if wild:
        shapes += [
            lambda: {"oneOf": [inner(), inner()]},
            lambda: {"allOf": [inner(), inner()]},
            lambda: inner() | {"not": inner()},
            lambda: inner() | inner(),
            lambda: record() | counts("Properties") | _some(chance, additionalProperties=inner()),
            lambda: record() | {"patternProperties": {"^i": inner(), "d$": inner()}},
            lambda: {"type": "object", "propertyNames": _scalar(chance), **counts("Properties")},
            lambda: {"prefixItems": [inner()], "items": inner(), **counts("Items")},
            lambda: record() | {"oneOf": [{"required": [n]} for n in chance.sample(NAMES, 2)]},
            lambda: record() | {"dependentRequired": {"id": ["name"]}},
            lambda: record() | {"if": record(), "then": record(), "else": record()},
            lambda: {"type": "object", "properties": {"next": {"$ref": "#"}}},
        ]
    return _scalar(chance) if depth == 0 or chance.random() < 0.15 else chance.choice(shapes)()


def text_from(grammar, seed, longest=400):
    """A whole text of the grammar, or None if this one grew too long."""
    chance, state, written = random.Random(seed), lark.matcher(grammar), bytearray()
    while len(written) < longest:
        may_end = state.is_accepting()
        allowed = lark.next_bytes(state)
        if may_end and (not allowed or chance.random() < 0.3):
            return written.decode()
        assert allowed, f"a dead end after {written!r}: {state.get_error()}"
        closing = [byte for byte in allowed if byte in b'"]},.']
        plain = [byte for byte in allowed if byte < 128]
        byte = chance.choice(chance.choice([closing, plain, plain, allowed]) or allowed)
        state.consume_token(byte)
        written.append(byte)
    return None
