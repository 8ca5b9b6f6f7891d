import collections
import concurrent.futures
import datetime
import json
import re
from typing import Literal

import gguf
import numpy as np
import pytest
from pydantic import BaseModel, Field

import corral
from corral.core.types.request import Choices, JsonSchema, Regex
from corral.engine.chat.tool_schemas import native_parameters
from corral.grammar import bind
from tests.grammar.generators import independent, schema_from
from tests.support.helpers import ENDLESS, FRANCE, worker_of


def in_parallel(work, items):
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        return list(pool.map(work, items))


def test_200_generated_schemas_give_valid_output_a_length_finish_or_a_named_refusal(smol):
    def outcome(seed):
        schema = schema_from(seed, depth=1 + seed % 2)
        try:
            reply = smol.chat("Write JSON.", schema=schema, seed=seed, max_tokens=40)
        except corral.InvalidRequest as error:
            return "refused" if re.search("(contains at|satisfy) #", str(error)) else str(error)
        if reply.finish_reason == "length":
            assert reply.parsed is None
            return "length"
        assert independent(schema).is_valid(json.loads(reply.text)), (schema, reply.text)
        assert reply.parsed == json.loads(reply.text)
        return "valid"

    tally = collections.Counter(in_parallel(outcome, range(200)))
    assert tally.keys() <= {"valid", "length", "refused"}
    assert tally["valid"] >= 140


class Address(BaseModel):
    country: Literal["France", "England"]
    postcode: str = Field(pattern=r"^\d{5}$")


class Person(BaseModel):
    name: str = Field(max_length=20)
    age: int = Field(ge=0, le=120)
    born: datetime.date
    address: Address | None = None


def test_a_class_comes_back_parsed_and_a_cut_reply_does_not(smol):
    prompt = "Ada is 36 and was born on 1815-12-10. Describe her in JSON."
    reply = smol.chat(prompt, schema=Person, temperature=0, max_tokens=100)
    assert (reply.parsed.name, reply.parsed.age) == ("Ada", 36)
    cut = smol.chat(prompt, schema=Person, temperature=0, max_tokens=4)
    assert (cut.finish_reason, cut.parsed) == ("length", None)


@pytest.mark.parametrize(
    ("text", "holds"),
    [
        ({"pattern": r"^\d{3}-\d{2}$"}, lambda text: re.fullmatch("[0-9]{3}-[0-9]{2}", text)),
        ({"pattern": r"^(?=.*\d)\w{4}$"}, lambda text: re.search("[0-9]", text) and len(text) == 4),
        ({"maxLength": 2000, "pattern": "^(yes|no)$"}, lambda text: text in ("yes", "no")),
    ],
)
def test_a_nested_pattern_or_length_is_enforced(smol, text, holds):
    schema = {"type": "array", "items": {"type": "string", **text}, "minItems": 1, "maxItems": 1}
    assert holds(smol.chat(FRANCE, schema=schema, temperature=0, max_tokens=30).parsed[0])


@pytest.mark.parametrize("method", ["chat", "complete"])
@pytest.mark.parametrize(
    ("option", "expected"),
    [
        ({"regex": r"\d{3}"}, "[0-9]{3}"),
        ({"choices": ["Oslo", "Lima"]}, "Oslo|Lima"),
        ({"choices": ["a<|im_end|>b"]}, r"a<\|im_end\|>b"),
        ({"grammar": 'root ::= "x" [0-9]{2}'}, "x[0-9]{2}"),
    ],
)
def test_text_constraints(smol, method, option, expected):
    reply = getattr(smol, method)(FRANCE, temperature=0, max_tokens=20, **option)
    assert re.fullmatch(expected, reply.text)
    assert reply.finish_reason == "stop"


def test_a_model_that_wants_only_whitespace_or_digits_cannot_run_on(smol):
    bias = {token: 100 for text in (" ", "\n", "  ", "1") for token in smol.tokenize(text)}
    schema = {"type": "array", "items": {"type": "number"}, "minItems": 2, "maxItems": 2}
    assert len(smol.chat("Hi", schema=schema, logit_bias=bias, max_tokens=100, seed=0).parsed) == 2


def nested(levels):
    schema = {}
    for _ in range(levels):
        schema = {"type": "array", "items": schema}
    return schema


HOSTILE = [
    ("schema", {"type": "array", "minItems": 5, "maxItems": 2}, "minItems 5 and maxItems 2"),
    ("schema", nested(50_000), "nested more than"),
    ("schema", {"type": "array", "minItems": 10**9}, "minItems"),
    ("schema", {"description": "x" * 20_000_000}, "longer than"),
    ("schema", {"allOf": [{"anyOf": [{}, {}]} for _ in range(40)]}, "too intricate"),
    ("schema", {"properties": {str(n): {} for n in range(1000)}}, "optional properties"),
    (
        "schema",
        {"anyOf": [{"properties": {str(n): {} for n in range(50)}} for _ in range(10)]},
        "to start with",
    ),
    (
        "schema",
        {"pattern": r"^(?=.*[a-z])(?=.*[A-Z])(?=.*\d)(?=.*[@$!])[\w@$!]{8,}$", "maxLength": 40},
        "too intricate",
    ),
    ("regex", "(" * 5000 + ")" * 5000, "nested more than"),
    ("regex", "a{99999999999}", "count above"),
    ("choices", list(map(str, range(100_000))), "10,000"),
    ("grammar", 'root ::= "a"{5,2}', "contradictory"),
    ("grammar", "root ::= " + "(" * 50_000 + '"a"' + ")" * 50_000, "nests groups"),
    ("grammar", 'root ::= "x" root "y" | "x" root "z" | ""', "read one text in more than"),
    (
        "grammar",
        "".join(f'r{n} ::= r{n + 1} "x" | r{n + 1} "y"\n' for n in range(40))
        + 'r40 ::= "z"\nroot ::= r0',
        "can start in more than",
    ),
]


def test_hostile_constraints_are_refused_while_another_request_runs_on(smol):
    stream = smol.stream("Tell a story", **ENDLESS)
    next(stream)
    pid = worker_of(smol).process.pid
    for option, value, words in HOSTILE:
        with pytest.raises(corral.InvalidRequest, match=words):
            smol.chat("Hi", **{option: value})
        assert next(stream).finish_reason is None
    stream.close()
    assert "Paris" in smol.chat(FRANCE, temperature=0, max_tokens=8).text
    assert worker_of(smol).process.pid == pid


def ask(model, path, body):
    return model._wait(worker_of(model).call(path, body))


def load_random_model(path, *, space_prefix):
    """Random weights on a SentencePiece vocabulary, with a template that has tools."""
    letters = [chr(code) for code in range(33, 127)]
    words = ["▁", *letters, *(f"▁{letter}" for letter in letters)]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("llama")
    writer.add_token_list(["<unk>", "<s>", "</s>", *(f"<0x{n:02X}>" for n in range(256)), *words])
    writer.add_token_types([2, 3, 3] + [6] * 256 + [1] * len(words))
    writer.add_add_space_prefix(space_prefix)
    writer.add_block_count(1)
    writer.add_context_length(4096)
    writer.add_embedding_length(64)
    writer.add_feed_forward_length(64)
    writer.add_head_count(2)
    writer.add_layer_norm_rms_eps(1e-5)
    layers = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
    shapes = {"token_embd": (259 + len(words), 64)} | {f"blk.0.{n}": (64, 64) for n in layers}
    shapes |= dict.fromkeys(("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"), (64,))
    chance = np.random.default_rng(0)
    for name, shape in shapes.items():
        writer.add_tensor(f"{name}.weight", chance.normal(0, 0.02, shape).astype("f4"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return corral.load(path, template=TOOL_TEMPLATE, slots=1, threads=1)


TOOL_TEMPLATE = """{% if tools %}{{ tools | tojson }}{% endif %}
{%- for message in messages %}<s>{{ message.role }}:{{ message.content or "" }}
{%- for call in message.tool_calls or [] -%}
<call>{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
{{- "</call>" }}
{%- endfor %}[end]{% endfor %}{% if add_generation_prompt %}<s>assistant:{% endif %}"""


@pytest.fixture
def spaced(home, tmp_path):
    with load_random_model(tmp_path / "spaced.gguf", space_prefix=True) as model:
        yield model


@pytest.fixture
def unspaced(home, tmp_path):
    with load_random_model(tmp_path / "unspaced.gguf", space_prefix=False) as model:
        yield model


def test_portable_grammars_hold_on_a_vocabulary_that_llguidance_misreads(spaced):
    constraints = [Regex(r"(?i)[a-cé]{2}\p{Lu}(\d|)"), Choices(("red", 'a "b"\n', ""))]
    constraints += (JsonSchema(schema_from(seed, depth=1)) for seed in range(100))
    tally = collections.Counter()
    for seed, constraint in enumerate(constraints):
        if "contains" in str(constraint):
            continue
        try:
            binding = bind(constraint)
        except corral.InvalidRequest:
            continue
        body = {"prompt": "a", "grammar": binding.portable(), "n_predict": 120, "seed": seed}
        reply = ask(spaced, "/completion", body)
        if reply["stop_type"] == "eos":
            fault = binding.check(reply["content"])
            # These are the conditions that GBNF leaves to the check.
            assert not fault or re.search("multipleOf|uniqueItems|maxLength", str(constraint))
            tally[fault is None] += 1
    assert tally[True] >= 50


def test_with_the_hook_such_a_vocabulary_gets_llguidance_and_all_of_a_schema(spaced):
    schema = {"type": "array", "items": {"enum": ["a b", " c"]}, "uniqueItems": True, "minItems": 2}
    for seed in range(10):
        assert sorted(spaced.complete("a", schema=schema, seed=seed).parsed) == [" c", "a b"]


def test_the_chat_route_takes_every_native_schema(unspaced):
    arguments = [schema_from(seed, wild=True) for seed in range(60)]
    arguments += [
        {"type": "array", "minItems": 5, "maxItems": 2},
        {"type": "array", "items": {"type": "string", "maxLength": 500}, "maxItems": 500},
        {"type": "array", "items": {"type": "string", "minLength": 5000}},
        {"type": "integer", "minimum": -(2**53) + 1, "maximum": 2**53 - 1},
        {"properties": {"a]": True, "b\\": {"$ref": "#"}}, "additionalProperties": True},
    ]
    for argument in arguments:
        schema = {"properties": {"a": argument}, "$defs": argument.get("$defs", {})}
        function = {"name": "f", "description": "", "parameters": native_parameters(schema)}
        body = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1, "verbose": True}
        body |= {"tools": [{"type": "function", "function": function}], "tool_choice": "required"}
        reply = ask(unspaced, "/v1/chat/completions", body)
        assert "::=" in reply["__verbose"]["generation_settings"]["grammar"]
