"""Requests shaped like those of real apps, whose users cannot change them."""

import base64
import io
import json
import re

import pytest
from PIL import Image

from tests.server.samples import FUNCTION, QUESTION, STRICT, WEATHER, Place, events, notices
from tests.support import gguf_files
from tests.support.helpers import SMOL, wait_until
from tests.support.tiny import tiny_model

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
ASK = {"model": "tiny", "messages": QUESTION, "max_tokens": 2}
TEXT = {"type": "string"}


def picture():
    Image.new("RGB", (8, 8), "red").save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()


PNG = picture()
IMAGE_BLOCK = {"type": "image", "source": {"type": "base64", "data": PNG}}
IMAGE_PART = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PNG}"}}
AUDIO_PART = {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}}
LATER = [{"role": "assistant", "content": "I see."}, *QUESTION]


def both_modes(http, route, body, named):
    """The lenient answer, once it is clear that both modes name the cause."""
    refusal, answer = http.post(route, json=body, headers=STRICT), http.post(route, json=body)
    assert (refusal.status_code, named in refusal.text) == (400, True), refusal.text
    assert named in notices(answer)
    return answer


def honoured(http, route, body):
    answer = http.post(route, json=body, headers=STRICT)
    assert not notices(answer)
    return answer


def prompt_of(http, **body):
    return http.post("/apply-template", json=ASK | body).json()["prompt"]


def tool(schema, **more):
    parameters = {"type": "object", "properties": {"x": schema}}
    return {"type": "function", "function": {"name": "tag", "parameters": parameters, **more}}


def with_result(*blocks):
    use = {"type": "tool_use", "id": "a", "name": "find", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": list(blocks)}
    turns = [{"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
    tools = [{"name": "find", "input_schema": {"type": "object", "properties": {}}}]
    return ASK | {"messages": QUESTION + turns, "tools": tools}


def tokens_in(http, body):
    return http.post(f"{MESSAGES}/count_tokens", json=body).json()["input_tokens"]


AWKWARD = {
    "uniqueItems": {"type": "array", "items": TEXT, "uniqueItems": True},
    "oneOf": {"oneOf": [{"type": "object", "properties": {name: TEXT}} for name in "ab"]},
    "format": TEXT | {"format": "regex"},
    "pattern": TEXT | {"pattern": r"\bword\b"},
    "enum": TEXT | {"enum": []},
}


@pytest.mark.parametrize("keyword", AWKWARD)
def test_a_tool_with_an_awkward_schema(http, keyword):
    answer = both_modes(http, CHAT, ASK | {"tools": [tool(AWKWARD[keyword])]}, keyword)
    assert f"tag: {keyword} at #/properties/x." in notices(answer)
    promised = http.post(CHAT, json=ASK | {"tools": [tool(AWKWARD[keyword], strict=True)]})
    assert (promised.status_code, keyword in promised.text) == (400, True)


def test_each_dialect_reads_a_tools_schema_generously(http):
    function = tool(AWKWARD["uniqueItems"])["function"]
    anthropic = {"name": "tag", "input_schema": function["parameters"]}
    responses = {"model": "tiny", "input": "Hi", "max_output_tokens": 2}
    ollama = {"model": "tiny", "messages": QUESTION, "options": {"num_predict": 2}}
    for route, body, offered in (
        (MESSAGES, ASK, anthropic),
        (RESPONSES, responses, {"type": "function", **function}),
        ("/api/chat", ollama, {"type": "function", "function": function}),
    ):
        both_modes(http, route, body | {"tools": [offered]}, "uniqueItems")
        promised = http.post(route, json=body | {"tools": [offered | {"strict": True}]})
        assert promised.status_code == 400


@pytest.mark.parametrize("model", [SMOL, "thinker"])
def test_a_forced_call_keeps_to_what_can_be_enforced(http, model):
    days = {"type": "array", "items": {"enum": [1, 2]}, "contains": {"const": 1}, "maxItems": 2}
    mode = {"enum": ["sun", "rain"], "required": True}
    schema = {"properties": {"days": days, "mode": mode}, "required": ["days"]}
    tools = [tool(TEXT, parameters=schema), {"type": "function", "function": FUNCTION}]
    ask = {"model": model, "messages": WEATHER, "tools": tools, "reasoning_effort": "none"}

    def forced(name):
        choice = {"tool_choice": {"function": {"name": name}}, "temperature": 0, "max_tokens": 60}
        answer = http.post(CHAT, json=ask | choice)
        assert "contains at #/properties/days" in notices(answer)
        (call,) = answer.json()["choices"][0]["message"]["tool_calls"]
        return json.loads(call["function"]["arguments"])

    assert Place(**forced("weather"))
    arguments = forced("tag")
    assert (set(arguments["days"]) <= {1, 2}, arguments["mode"] in mode["enum"]) == (True, True)


def test_required_on_a_property_is_no_obstacle(http):
    ask = ASK | {"tools": [tool(TEXT | {"required": True})]}
    assert not notices(http.post(CHAT, json=ask))
    assert http.post(CHAT, json=ask, headers=STRICT).status_code == 400


@pytest.mark.parametrize(
    ("offered", "named"),
    [
        ({"type": "web_search_20250305", "name": "search"}, "web_search_20250305"),
        (tool(TEXT, name="two words"), "two words"),
        (tool(TEXT), "Two tools are named tag"),
        (tool(TEXT, name="list", parameters={"type": "array"}), "should be an object"),
    ],
)
def test_one_unusable_tool_leaves_the_others(http, offered, named):
    both_modes(http, CHAT, ASK | {"tools": [tool(TEXT), offered]}, named)
    assert '"tag"' in prompt_of(http, tools=[tool(TEXT), offered])


def test_a_call_cannot_be_forced_to_a_tool_that_is_left_out(http):
    ask = ASK | {"tools": [{"type": "bash_20250124", "name": "bash"}]}
    for choice in ({"type": "any"}, {"type": "tool", "name": "bash"}):
        assert http.post(MESSAGES, json=ask | {"tool_choice": choice}).status_code == 400


def test_a_text_model_is_told_of_an_image_in_a_tools_result(http):
    both_modes(http, MESSAGES, with_result(IMAGE_BLOCK), "cannot see images")
    told = with_result({"type": "text", "text": "[image omitted: you cannot see it]"})
    assert tokens_in(http, with_result(IMAGE_BLOCK)) == tokens_in(http, told)


def test_a_vision_model_sees_such_an_image_unless_its_template_drops_it(http, llama):
    seen = with_result(IMAGE_BLOCK) | {"model": "seer"}
    honoured(http, f"{MESSAGES}/count_tokens", seen)
    source = (
        "{% for m in messages %}{{ m.role }}: {{ m.content if m.role == 'user' "
        "else m.content.split('<__media')[0] }}\n{% endfor %}"
    )
    llama.create("squinter", from_="seer", template=source)
    shown = [*QUESTION, {"role": "assistant", "content": [IMAGE_PART]}, *QUESTION]
    ask = ASK | {"model": "squinter", "messages": shown}
    assert "image omitted" in both_modes(http, "/apply-template", ask, "drops images").text
    llama.delete("squinter")


def test_a_tool_reference_is_shown_as_text(http):
    ask = with_result({"type": "tool_reference", "tool_name": "find"})
    honoured(http, MESSAGES, ask)
    told = with_result({"type": "text", "text": "The tool find is available."})
    assert tokens_in(http, ask) == tokens_in(http, told)


@pytest.mark.parametrize(
    ("model", "part", "kind"),
    [
        ("tiny", IMAGE_PART, "image"),
        ("tiny", AUDIO_PART, "input_audio"),
        ("seer", {"type": "image_url", "image_url": {"url": "data:;base64,AAAA"}}, "image"),
    ],
)
def test_content_is_refused_when_it_is_new_and_stood_in_for_later(http, model, part, kind):
    sent = [{"role": "user", "content": [part, {"type": "text", "text": "Look."}]}]
    ask = ASK | {"model": model}
    for ending in ([], [{"role": "assistant", "content": "It is"}]):
        assert http.post(CHAT, json=ask | {"messages": sent + ending}).status_code == 400
    both_modes(http, CHAT, ask | {"messages": sent + LATER}, kind)
    prompt = prompt_of(http, model=model, messages=sent + LATER)
    assert f"[{kind} omitted: you cannot see it]Look." in prompt


def test_a_pdf_and_a_providers_own_items_in_the_history(http):
    pdf = {"type": "document", "source": {"type": "base64", "data": "AAAA"}}
    both_modes(http, MESSAGES, with_result(pdf), "neither text nor a PDF")
    searched = [*QUESTION, {"type": "web_search_call", "id": "a"}, *LATER]
    ask = {"model": "tiny", "input": searched, "max_output_tokens": 2}
    both_modes(http, RESPONSES, ask, "web_search_call")


def test_a_call_that_was_cut_short_does_not_end_the_conversation(http):
    call = {"id": "a", "type": "function", "function": {"name": "tag", "arguments": '{"x": "a'}}
    turns = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "Failed."}]
    both_modes(http, CHAT, ASK | {"messages": QUESTION + turns}, "tag")


def test_a_long_session_of_screenshots_loses_the_oldest(http):
    shots = [{"role": "user", "content": [IMAGE_PART] * 65}, *LATER]
    both_modes(http, "/apply-template", ASK | {"model": "seer", "messages": shots}, "limit")
    assert prompt_of(http, model="seer", messages=shots).count("image omitted") == 32


def test_copilots_field_in_a_message(http):
    marked = [QUESTION[0] | {"copilot_cache_control": {"type": "ephemeral"}}]
    both_modes(http, CHAT, ASK | {"messages": marked}, "copilot_cache_control")


def test_open_webuis_option_outside_of_options(http):
    ask = {"model": SMOL, "messages": QUESTION, "stream": False, "num_predict": 1000}
    answer = both_modes(http, "/api/chat", ask | {"options": {"temperature": 0}}, "num_predict")
    assert "Paris" in answer.json()["message"]["content"]


def test_sillytaverns_fields_for_every_backend_at_once(http):
    foreign = {"max_new_tokens": 4, "typical": 1, "rep_pen": 1.2, "rep_pen_range": 0, "tfs": 1}
    foreign |= {"stopping_strings": ["\nUser:"], "banned_strings": [], "custom_token_bans": ""}
    foreign |= {"api_type": "llamacpp", "mirostat_mode": 0, "negative_prompt": "", "num_ctx": 2048}
    foreign |= {"smoothing_factor": 0, "adaptive_target": -0.01, "skip_special_tokens": True}
    order = ["penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc"]
    known = {"samplers": [*order, "temperature"], "n_predict": 4, "max_tokens": 4, "min_keep": 0}
    known |= {"dry_multiplier": 0, "dry_penalty_last_n": 0, "dry_sequence_breakers": '["\\n"]'}
    known |= {"repeat_last_n": 0, "mirostat": 0, "top_n_sigma": 0, "xtc_probability": 0}
    known |= {"logit_bias": [], "grammar": "", "json_schema": {}, "stream": True}
    ask = {"model": "tiny", "prompt": "Once upon"} | known | foreign
    answer = both_modes(http, "/completion", ask, "max_new_tokens")
    assert re.findall(r"[:,] (\w+)", notices(answer)) == list(foreign)
    text = "".join(event["content"] for event in events(answer))
    assert (len(text), text.isalpha()) == (4, True)


def test_llama_vims_request(http, llama, tmp_path):
    marks = {f"tokenizer.ggml.fim_{p}_token_id": at for at, p in enumerate(("pre", "suf", "mid"))}
    path = gguf_files.edited(tiny_model(tmp_path, "llama", layers=1), tmp_path / "f", numbers=marks)
    llama.create("filler", files={"a.gguf": llama.create_blob(path)})
    ask = {"model": "filler", "input_prefix": "def f(", "input_suffix": "\n", "prompt": ""}
    ask |= {"input_extra": [{"text": "x", "time": [1, 2], "filename": "a.py"}], "n_predict": 4}
    ask |= {"top_k": 40, "top_p": 0.9, "samplers": ["top_k", "top_p", "infill"]}
    ask |= {"n_indent": 0, "t_max_predict_ms": 250, "cache_prompt": True}
    answer = both_modes(http, "/infill", ask | {"t_max_prompt_ms": 500}, "t_max_prompt_ms").json()
    assert answer["generation_settings"]["samplers"] == ask["samplers"]
    # It has the context read ahead of the next keystroke.
    ahead = honoured(http, "/infill", ask | {"n_predict": 0, "samplers": [], "temperature": 0})
    assert ahead.json()["content"] == ""
    both_modes(http, "/infill", ask | {"samplers": ["infill"]}, "must come after a top_k")
    llama.delete("filler")


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/api/chat", {"messages": QUESTION, "options": {"keep_alive": 0, "num_predict": 1}}),
        (CHAT, ASK | {"keep_alive": "0s"}),
        (MESSAGES, ASK | {"keep_alive": 0}),
    ],
)
def test_keep_alive_wherever_an_app_puts_it(http, llama, route, body):
    llama.generate("tiny", keep_alive="1h")
    honoured(http, route, {"model": "tiny"} | body)
    wait_until(lambda: "tiny:latest" not in [model.model for model in llama.ps().models])


def test_any_variable_and_a_misplaced_switch_reach_the_template(http, llama):
    source = "{{ reasoning_effort }} {{ enable_thinking }} {{ messages[0].content }}"
    llama.create("echo", from_="tiny", template="{% if messages %}" + source + "{% endif %}")
    ask = ASK | {"model": "echo", "chat_template_kwargs": {"reasoning_effort": "low"}}
    prompt = honoured(http, "/apply-template", ask | {"enable_thinking": False}).json()["prompt"]
    assert prompt.lower().startswith("low false what")
    llama.delete("echo")


@pytest.mark.parametrize(
    ("route", "body", "named"),
    [
        (CHAT, ASK | {"tools": [tool(TEXT)], "logprobs": True}, "logprobs"),
        (CHAT, ASK | {"tools": [tool(TEXT)], "ignore_eos": True}, "ignore_eos"),
        (CHAT, ASK | {"samplers": ["top_k", "tfs_z"]}, "tfs_z"),
        ("/api/generate", {"think": True}, "reasoning"),
        ("/api/generate", {"think": True, "context": [100]}, "think"),
        ("/api/generate", {"raw": True, "system": "a"}, "system"),
        ("/api/generate", {"template": "{{ .System }}"}, "template"),
        ("/api/generate", {"shift": True}, "shift"),
        ("/api/generate", {"options": {"num_predict": 1, "tfs_z": 2}}, "tfs_z"),
    ],
)
def test_what_cannot_be_honoured_gives_way(http, route, body, named):
    if route == "/api/generate":
        body = {"model": "tiny", "prompt": "a", "options": {"num_predict": 1}} | body
    assert named in notices(http.post(route, json=body))
    assert http.post(route, json=body, headers=STRICT).status_code == 400
