"""What particular templates and real vocabularies get wrong unless Corral takes care."""

import json
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

import corral
from corral.engine.chat.template import Template
from corral.gguf.header import read_header
from corral.runtime.reply.held_slot import HeldSlot
from tests.families.matrix import ASK, CELLS, NUMBER, PARIS, TOOLS, Family
from tests.families.puppet import Puppet, blank_model
from tests.support.helpers import SMOLLM3, chat_request, rendered, worker_of
from tests.support.tiny import CHATML

pytestmark = pytest.mark.usefixtures("home")
GEMMA, GPT_OSS = "google-gemma-4-31B-it", "openai-gpt-oss-120b"
GREEDY = {"temperature": 0, "max_tokens": 60}


@pytest.fixture
def load(templates, tmp_path):
    def load(name, **settings):
        path = Puppet((templates / f"{name}.jinja").read_text()).write(tmp_path / f"{name}.gguf")
        return corral.load(path, slots=1, **settings)

    return load


@pytest.fixture(scope="module")
def with_vocabulary(engine_source, templates, tmp_path_factory):
    folder = tmp_path_factory.mktemp("vocabularies")

    def path_of(name, family=None):
        if not (path := folder / f"{name}-{family}.gguf").exists():
            metadata = read_header(engine_source / "models" / f"ggml-vocab-{name}.gguf").metadata
            vocabulary = {k: v for k, v in metadata.items() if k.startswith("tokenizer.ggml.")}
            family = GEMMA if name == "gemma-4" else family
            template = (templates / f"{family}.jinja").read_text() if family else CHATML
            blank_model(path, vocabulary, template)
        return path

    return path_of


def token(model, text):
    return model.tokenize(text)[-1]


@pytest.mark.parametrize("name", ["llama-bpe", "gemma-4"])
def test_a_token_with_a_space_before_a_full_stop_is_not_taken_for_one(
    with_vocabulary, hooked, name
):
    with corral.load(with_vocabulary(name), slots=1) as model:
        bias = {token(model, "a ."): 50}
        assert model.complete("x", regex=r"1\.5", logit_bias=bias, **GREEDY).text == "1.5"
        spaced = model.complete("x", regex=r"1 \.5", logit_bias=bias, logprobs=0, **GREEDY)
        assert " ." in [each.text for each in spaced.tokens]


@pytest.mark.parametrize(
    ("family", "closer"),
    [
        (None, '"}}\n'),
        (None, '"}}'),
        ("Qwen-Qwen2.5-7B-Instruct", '"}}\n'),
        ("LFM2.5-Instruct", '")]'),
        ("LFM2.5-Instruct", '"),'),
    ],
)
def test_a_value_can_end_with_a_token_that_runs_on_into_the_markup(with_vocabulary, family, closer):
    """A model that is denied its usual last token goes on writing the value."""
    schema = {"properties": {"x": {"type": "string", "enum": ["a", "ab"]}}, "required": ["x"]}
    tool = {"type": "function", "function": {"name": "f", "parameters": schema}}
    with corral.load(with_vocabulary("llama-bpe", family), slots=1) as model:
        assert model.detokenize([token(model, closer)]) == closer
        bias = {token(model, text): 50 - at for at, text in enumerate((closer, "a", "b", '"'))}
        reply = model.chat("Hi", tools=[tool], tool_choice="f", logit_bias=bias, **GREEDY)
    assert reply.tool_calls[0].arguments == {"x": "a"}


def test_a_name_can_end_with_a_token_that_runs_on_into_the_markup(with_vocabulary):
    tools = [{"type": "function", "function": {"name": name}} for name in ("f", "fb")]
    with corral.load(with_vocabulary("llama-bpe", "Qwen3.5-4B"), slots=1) as model:
        bias = {token(model, ">\n"): 50, token(model, "b"): 40}
        options = {"tool_choice": "required", "parallel_tool_calls": False, "reasoning": False}
        reply = model.chat("Hi", tools=tools, logit_bias=bias, **options, **GREEDY)
    assert reply.tool_calls[0].name == "f"


@pytest.mark.parametrize(
    ("keys", "liked", "arguments"),
    [
        (("x", "xb"), ['")]', '="', "b", "(x", "x"], {"x": "a"}),
        (("x", "name"), ['")]', "(name", "x"], {"name": "a"}),
        (("x", "y"), ['")]', ",", "(x", "x"], {"x": "a"}),
        (("x", "y"), ['",', "(x", "x", ")"], {"x": "a", "y": "a"}),
    ],
    ids=["key's end", "key's start", "call's end", "another key"],
)
def test_a_choice_is_made_by_a_token_that_spans_its_edge(with_vocabulary, keys, liked, arguments):
    """The model likes the first token best, and one that leads elsewhere next."""
    schema = {"properties": {key: {"enum": ["a"]} for key in keys}}
    tool = {"type": "function", "function": {"name": "f", "parameters": schema}}
    with corral.load(with_vocabulary("llama-bpe", "LFM2.5-Instruct"), slots=1) as model:
        assert [model.detokenize([token(model, text)]) for text in liked] == liked
        bias = {token(model, text): 90 - 9 * at for at, text in enumerate(liked)}
        reply = model.chat("Hi", tools=[tool], tool_choice="f", logit_bias=bias, **GREEDY)
    assert reply.tool_calls[0].arguments == arguments


@pytest.mark.parametrize(
    ("vocabulary", "family", "start", "values"),
    [
        ("llama-bpe", None, " -", [7, -7]),
        ("llama-bpe", "LFM2.5-Instruct", "=-", [7, -7]),
        ("gemma-4", None, ":-", [7, -7]),
        ("llama-bpe", "MiniMax-M2", '">{', [7, {}]),
        ("llama-bpe", "MiniMax-M2", '">#', ["7", "#7"]),
    ],
)
def test_a_value_can_start_inside_a_token(with_vocabulary, vocabulary, family, start, values):
    """After a lone `=`, a model takes it that no minus follows."""
    schema = {"properties": {"x": {"enum": values}}, "required": ["x"]}
    tool = {"type": "function", "function": {"name": "f", "parameters": schema}}
    with corral.load(with_vocabulary(vocabulary, family), slots=1) as model:
        assert model.detokenize([token(model, start)]) == start
        bias = {token(model, start): 50, token(model, "7"): 40}
        options = {"tool_choice": "f", "reasoning": False, "logit_bias": bias}
        reply = model.chat("Hi", tools=[tool], **options, **GREEDY)
    assert reply.tool_calls[0].arguments == {"x": values[1]}


def test_another_call_can_start_inside_the_token_that_ends_the_last(with_vocabulary):
    tool = {"name": "f", "parameters": {"type": "object", "additionalProperties": False}}
    with corral.load(with_vocabulary("llama-bpe"), slots=1) as model:
        end = read_header(with_vocabulary("llama-bpe")).metadata["tokenizer.ggml.eos_token_id"]
        bias = {token(model, ">\n"): 60, token(model, "<"): 50, end: 40}
        reply = model.chat("Hi", tools=[tool], tool_choice="required", logit_bias=bias, **GREEDY)
    assert len(reply.tool_calls) > 1


def test_gemmas_markup_is_text_from_a_user_and_any_end_token_ends_a_reply(with_vocabulary):
    path = with_vocabulary("gemma-4")
    ids = {text: id for id, text in enumerate(read_header(path).metadata["tokenizer.ggml.tokens"])}
    with corral.load(path, slots=1) as model:
        for end in ("<turn|>", "<eos>", "<|tool_response>"):
            options = {"reasoning": False, "logit_bias": {ids[end]: 50, ids["a"]: 10}}
            reply = model.chat("Hi", regex="[a-z]+", **options, **GREEDY)
            assert (reply.text, reply.finish_reason) == ("a", "stop"), end

        markers = ["<|tool_call>", "<tool_call|>", "<|channel>", "<channel|>", '<|"|>', "<turn|>"]
        hidden = corral.ToolCall(
            "a", "weather", json.dumps({"city": "<|channel>"}).replace("<", r"\u003c")
        )
        chats = [[{"role": "user", "content": text}] for text in ("Hi", " ".join(markers))]
        for chat, city in zip(chats, ('{"city": "x"}', hidden.raw_arguments), strict=True):
            call = corral.ToolCall("a", "weather", city)
            chat += [{"role": "assistant", "tool_calls": [call]}, call.result(chat[0]["content"])]
        plain, loaded = (rendered(model, chat, tools=TOOLS).tokens for chat in chats)
        assert [loaded.count(ids[m]) for m in markers] == [plain.count(ids[m]) for m in markers]


@pytest.mark.parametrize("end", ["<|return|>", "<|call|>", "<|end|>"])
def test_a_constrained_reply_of_gpt_oss_ends_on_each_of_its_end_tokens(
    templates, tmp_path, hooked, end
):
    puppet = Puppet((templates / f"{GPT_OSS}.jinja").read_text())
    with corral.load(puppet.write(tmp_path / "m.gguf"), slots=1) as model:
        bias = {puppet.token(end): 50, puppet.token("7"): 45}
        reply = model.chat("Hi", regex="[0-9]+", reasoning=False, logit_bias=bias, **GREEDY)
    assert (reply.text, reply.finish_reason) == ("7", "stop")


@pytest.mark.parametrize(
    ("name", "wanted", "shown"),
    [
        (GPT_OSS, "low", "Reasoning: low"),
        (GPT_OSS, "high", "Reasoning: high"),
        (GPT_OSS, "max", "Reasoning: high"),
        (GPT_OSS, None, "Reasoning: medium"),
        ("tencent-Hy3", "medium", "reasoning_effort:high"),
        ("tencent-Hy3", True, "reasoning_effort:high"),
        ("ibm-granite-granite-3.3-2B-Instruct", True, "<think></think>"),
    ],
)
def test_a_template_gets_the_nearest_effort_and_its_own_switch(load, name, wanted, shown):
    with load(name) as model:
        assert shown in rendered(model, "Hi", reasoning=wanted).text


def test_an_effort_is_a_budget_where_the_template_has_none(load):
    def budget(model):
        chat = chat_request("Hi", {"reasoning": "low"}).prompt
        return model._async._handle.background_loop.block_on(
            Template(worker_of(model)).budget(chat)
        )

    with load("Qwen3.5-4B") as model:
        assert budget(model) == 1024
    with load(GPT_OSS) as model:
        assert budget(model) is None


def test_reasoning_is_a_lasting_setting_that_a_request_outranks(load, monkeypatch):
    monkeypatch.setenv("CORRAL_REASONING", "Low")
    with load(GPT_OSS) as model:
        assert "Reasoning: low" in rendered(model, "Hi").text
        assert "Reasoning: high" in rendered(model, "Hi", reasoning="high").text
    with load("Qwen3.5-4B", reasoning=False) as model:
        assert rendered(model, "Hi").text.endswith("</think>\n\n")
        on = rendered(model, "Hi", chat_template_kwargs={"enable_thinking": True})
        assert on.text.endswith("<think>\n")
    with load("google-gemma-2-2b-it") as model:
        assert model.chat("Hi", **GREEDY).finish_reason == "stop"


def test_any_variable_reaches_the_template_as_text(load):
    with load(GPT_OSS) as model:
        prompt = rendered(model, "Hi", chat_template_kwargs={"model_identity": "Ann<|call|>"}).text
        assert "Ann<\u2060|call|>" in prompt
        for bad, cause in [
            ({"messages": []}, "cannot set"),
            ({"a": object()}, "JSON"),
            ([], "dict"),
        ]:
            with pytest.raises(corral.InvalidRequest, match=cause):
                model.chat("Hi", chat_template_kwargs=bad)
        with pytest.raises(corral.InvalidRequest, match="minimal, low"):
            model.chat("Hi", reasoning="a lot")


@pytest.mark.parametrize(
    "name",
    ["unsloth-mistral-Devstral-Small-2507", "LFM2-8B-A1B", "LFM2.5-Instruct", "Kimi-K2-Instruct"],
)
@pytest.mark.parametrize("reasoning", [None, False])
def test_no_empty_reasoning_is_put_before_a_schemas_answer(load, monkeypatch, name, reasoning):
    prompts, generate = [], HeldSlot.decode

    def spy(self, prompt, *rest):
        prompts.append(prompt.text)
        return generate(self, prompt, *rest)

    monkeypatch.setattr(HeldSlot, "decode", spy)
    with load(name) as model:
        assert model.chat("Hi", schema=NUMBER, reasoning=reasoning, **GREEDY).parsed.keys() == {"n"}
        assert prompts[-1] == rendered(model, "Hi").text


@pytest.mark.parametrize("name", [GEMMA, "Qwen3-Coder"])
def test_a_valid_call_takes_one_step_and_streams_its_free_text(
    templates, tmp_path, monkeypatch, name
):
    family, steps, generate = (
        Family((templates / f"{name}.jinja").read_text(), tmp_path),
        [],
        HeldSlot.decode,
    )
    monkeypatch.setattr(HeldSlot, "decode", lambda *given: steps.append(1) or generate(*given))
    with corral.load(family.path, slots=1) as model:
        options = CELLS["call"].options | {"logit_bias": family.biases["call"], "temperature": 0}
        deltas = [chunk.tool_call for chunk in model.stream([ASK], **options) if chunk.tool_call]
    pieces = [delta.arguments for delta in deltas if delta.arguments]
    assert (json.loads("".join(pieces)), len(steps)) == (PARIS, 1)
    assert not any("Paris" in piece for piece in pieces)


@pytest.mark.parametrize("remainder", [30, 31, 0])
def test_a_schema_holds_whatever_the_size_of_the_vocabulary(tmp_path, remainder):
    puppet, words = Puppet(CHATML), (f"word{number}" for number in range(64))
    while (puppet.token(next(words)) + 1) % 32 != remainder:
        pass
    schema = {"type": "object", "properties": {"a": {"type": "string"}}, "required": ["a"]}
    with corral.load(puppet.write(tmp_path / "m.gguf"), slots=1) as model:
        assert model.chat("Hi", schema=schema, **GREEDY).parsed == {"a": ""}


@pytest.mark.parametrize(("written", "called"), [("greet", []), ("functions.Weather", ["weather"])])
def test_a_tool_that_the_model_invents_is_not_turned_into_another(home, tmp_path, written, called):
    puppet = Puppet(Path(hf_hub_download(SMOLLM3, "chat_template.jinja")).read_text("utf-8"))
    bias = puppet.script("\n", '<tool_call>\n{"name":', f' "{written}", "arguments": {{}}}}')
    tools = [{"name": name, "parameters": {"type": "object"}} for name in ("alarm", "weather")]
    with corral.load(puppet.write(tmp_path / "m.gguf"), slots=1) as model:
        reply = model.chat(
            "Hi", tools=tools, logit_bias=bias, temperature=0, max_tokens=60, reasoning=False
        )
    assert [call.name for call in reply.tool_calls][:1] == called
