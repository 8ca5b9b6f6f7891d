"""The faults for which `grammar/` exists. If an upgrade mends one, its test here fails, and the
module that the test names may have less to do."""

import asyncio
import json

import pytest

from corral.core.configuration.settings import Settings
from corral.core.errors import EngineError
from corral.engine.builds.engines import Engines
from corral.engine.builds.trial import serving
from corral.engine.builds.trial_models import write_counting_model
from corral.engine.process.process import WorkerDied
from corral.grammar.notations import lark
from corral.planner.plan import Plan

PLAN = Plan(256, 256, tokens=256, slots=1, batch=64, threads=1)
STRING = {"type": "string"}


def by_llguidance(schema):
    return f"{lark.HEADER}start: %json {json.dumps(schema)}"


@pytest.mark.parametrize(
    ("module", "schema"),
    [
        ("variants", {"oneOf": [{"type": "object", "required": [key]} for key in "ab"]}),
        ("variants", {"not": STRING}),
        ("variants", {"if": STRING, "then": {"maxLength": 1}}),
        ("schema", {"type": "object", "dependentRequired": {"a": ["b"]}}),
        ("compiler", {"type": "array", "items": {"enum": [1, 2]}, "uniqueItems": True}),
        ("compiler", {"type": "object", "propertyNames": {"pattern": "^a$"}}),
        ("runs", {"type": "object", "minProperties": 1, "properties": {"a": {}, "b": {}}}),
        ("formats", STRING | {"format": "uri"}),
        ("patterns", STRING | {"pattern": r"^(?=a)\w$"}),
    ],
)
def test_llguidance_refuses(module, schema):
    assert lark.matcher(by_llguidance(schema)).is_error(), module


@pytest.mark.parametrize(
    ("module", "schema", "text", "is_wanted"),
    [
        ("numbers", {"type": "integer"}, "1" * 400, False),
        ("numbers", {"type": "number", "minimum": 0, "maximum": 1}, "0." + "1" * 400, False),
        ("numbers", {"type": "number", "multipleOf": 0.25}, "0.5", True),
        ("formats", STRING | {"format": "date"}, '"2023-02-29"', False),
    ],
    ids=["endless digits", "endless places", "a multiple", "no leap year"],
)
def test_llguidance_misjudges(module, schema, text, is_wanted):
    assert lark.matches(by_llguidance(schema), text) != is_wanted, module


@pytest.mark.parametrize(
    ("grammar", "fault"),
    [
        ('root ::= "a"{5,2}', TimeoutError),
        ("root ::= " + "(" * 50_000 + '"a"' + ")" * 50_000, WorkerDied),
        (
            "".join(f'r{n} ::= r{n + 1} "x" | r{n + 1} "y"\n' for n in range(40))
            + 'r40 ::= "z"\nroot ::= r0',
            TimeoutError,
        ),
        ("root ::= [z-a]", EngineError),
    ],
    ids=["a contradictory count", "deep groups", "many starts", "a backward range"],
)
def test_gbnf_that_is_not_vetted_stalls_or_kills_the_engine(home, tmp_path, grammar, fault):
    async def ask():
        engine, model = Engines(home, Settings()).chain()[0], write_counting_model(tmp_path / "m")
        async with serving(engine, model, PLAN, home) as worker:
            body = {"prompt": [1], "n_predict": 4, "grammar": grammar}
            # A stalled engine takes memory fast.
            async with asyncio.timeout(0.5 if fault is TimeoutError else None):
                await worker.call("/completion", body)

    with pytest.raises(fault):
        asyncio.run(ask())
