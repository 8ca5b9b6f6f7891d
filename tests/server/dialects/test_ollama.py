import math
import os
import subprocess

import ollama
import pytest

from corral.store.oci.names import Digest
from tests.server.samples import PLACE, QUESTION, SHOWN_HOW, STRICT, TOO_LONG, Place, weather
from tests.store.ollama_models import write_model
from tests.support.helpers import FRANCE, MINILM, SMOL, program, wait_until
from tests.support.tiny import tiny_model

GREEDY = {"temperature": 0, "num_predict": 7}
ROOMY = GREEDY | {"num_predict": 40}


def loaded(llama):
    return {model.model: model for model in llama.ps().models}


def test_chat_plain_and_streamed(llama):
    plain = llama.chat(SMOL, QUESTION, options=GREEDY, logprobs=True, top_logprobs=1)
    *pieces, last = llama.chat(f"{SMOL}:latest", QUESTION, options=GREEDY, stream=True)
    assert "Paris" in plain.message.content == "".join(p.message.content for p in pieces)
    assert "".join(entry.token for entry in plain.logprobs) == plain.message.content
    assert (last.done_reason, last.prompt_eval_count, last.eval_count) == ("length", 37, 7)
    assert (last.model, last.total_duration > last.eval_duration > 0) == (f"{SMOL}:latest", True)


def test_context_carries_a_conversation_as_a_chat_would(llama, http):
    first = llama.generate(SMOL, FRANCE, options=GREEDY)
    second = llama.generate(SMOL, "And of Italy?", context=first.context, options=GREEDY)
    turns = [{"role": "assistant", "content": first.response}]
    turns += [{"role": "user", "content": "And of Italy?"}]
    prompt = http.post("/apply-template", json={"messages": QUESTION + turns}).json()["prompt"]
    spelled = http.post("/detokenize", json={"tokens": second.context}).json()["content"]
    assert spelled == prompt + second.response


def test_raw_has_no_template(llama):
    answer = llama.generate(SMOL, "1, 2, 3,", raw=True, options=GREEDY)
    assert (answer.prompt_eval_count, answer.context) == (8, None)


def test_format(llama):
    assert Place.model_validate_json(
        llama.generate(SMOL, FRANCE, format=PLACE, options=ROOMY).response
    )


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_call_arrives_whole(llama, stream):
    tool = {"type": "function", "function": {"name": "weather", "parameters": PLACE}}
    answer = llama.chat(SMOL, SHOWN_HOW, tools=[tool], options=ROOMY, stream=stream)
    calls = [c for p in (answer if stream else [answer]) for c in p.message.tool_calls or ()]
    assert weather(**calls[0].function.arguments) == "Sunny in Paris"


def test_think(llama, server):
    assert llama.chat("thinker", QUESTION, think=True, options=GREEDY).message.thinking
    assert not llama.chat("thinker", QUESTION, think=False, options=GREEDY).message.thinking
    with pytest.raises(ollama.ResponseError, match="does not support thinking"):
        ollama.Client(server.url, headers=STRICT).chat(SMOL, QUESTION, think=True)


def test_a_long_chat_is_trimmed_only_on_request(http):
    messages = [{"role": "system", "content": "Be brief."}, *TOO_LONG, *QUESTION]
    ask = {"model": SMOL, "messages": messages, "options": GREEDY, "stream": False}
    assert "too long" in http.post("/api/chat", json=ask).json()["error"]
    trimmed = http.post("/api/chat", json=ask | {"truncate": True}).json()
    short = http.post("/api/chat", json=ask | {"messages": messages[::2]}).json()
    assert trimmed["prompt_eval_count"] == short["prompt_eval_count"]


def test_a_small_num_ctx_and_an_absent_gpu_neither_cut_nor_reload(llama):
    llama.generate("tiny")
    before = loaded(llama)["tiny:latest"].context_length
    answer = llama.generate("tiny", "a" * 300, options=GREEDY | {"num_ctx": 64, "num_gpu": 99})
    assert answer.prompt_eval_count > 300
    assert loaded(llama)["tiny:latest"].context_length == before


def test_load_and_unload(llama):
    assert llama.chat("tiny", keep_alive="1h").done_reason == "load"
    assert "tiny:latest" in loaded(llama)
    assert llama.generate("tiny", keep_alive=0).done_reason == "unload"
    assert "tiny:latest" not in loaded(llama)
    assert llama.generate("tiny", "a", keep_alive=0, options=GREEDY).context
    wait_until(lambda: "tiny:latest" not in loaded(llama))


def test_embeddings(llama):
    (unit,) = llama.embed(MINILM, "A cat").embeddings
    plain = llama.embeddings(MINILM, "A cat").embedding
    assert [value / math.hypot(*plain) for value in plain] == pytest.approx(unit, abs=1e-5)
    assert llama.embed(MINILM, ["word " * 600]).prompt_eval_count <= 512
    with pytest.raises(ollama.ResponseError, match="too long"):
        llama.embed(MINILM, ["word " * 600], truncate=False)


def test_show(llama):
    shown = llama.show("thinker")
    assert shown.capabilities == ["completion", "tools", "thinking"]
    assert (shown.modelinfo["llama.context_length"], shown.details.family) == (8192, "llama")
    assert llama.show(MINILM).capabilities == ["embedding"]


def test_a_model_is_uploaded_pushed_removed_and_pulled(llama, http, registry, tmp_path):
    name, path = f"{registry.host}/team/tiny:v1", tiny_model(tmp_path, "gemma3", layers=1)
    wrong = http.post(f"/api/blobs/{Digest.of(b'a')}", content=b"b")
    assert (wrong.status_code, http.head(f"/api/blobs/{Digest.of(b'a')}").status_code) == (400, 404)
    files = {"tiny.gguf": llama.create_blob(path)}
    llama.create("made", files=files, system="Hush", parameters={"num_predict": 2, "stop": ["X"]})
    llama.copy("made", name)
    assert llama.push(name, insecure=True).status == "success"
    for each in ("made", name):
        llama.delete(each)
    assert name not in [model.model for model in llama.list().models]
    steps = list(llama.pull(name, insecure=True, stream=True))
    assert (steps[0].status, steps[-1].status) == ("pulling manifest", "success")
    assert any(s.digest == files["tiny.gguf"] and s.completed == s.total for s in steps)
    assert (llama.generate(name, "a").eval_count, '"X"' in llama.show(name).parameters) == (2, True)
    llama.delete(name)
    with pytest.raises(ollama.ResponseError, match="nothing"):
        list(llama.pull(f"{registry.host}/team/nothing", insecure=True, stream=True))


@pytest.mark.parametrize(
    ("change", "status", "cause"),
    [
        ({"model": "nothing"}, 404, "not found"),
        ({"options": {"temperature": "hot"}}, 400, "temperature"),
        ({"options": {"mirostat": 3}}, 400, "mirostat"),
        ({"keep_alive": "soon"}, 400, "keep_alive"),
        ({"template": "{{ .System }}"}, 400, "template"),
        ({"shift": True}, 400, "shift"),
        ({"raw": True, "system": "a"}, 400, "system"),
        ({"context": [-5]}, 400, "token ids"),
    ],
)
def test_a_mistake(http, change, status, cause):
    response = http.post(
        "/api/generate", json={"model": SMOL, "prompt": "Hi"} | change, headers=STRICT
    )
    assert (response.status_code, cause in response.json()["error"]) == (status, True)


def test_create_takes_ollamas_layouts_templates_and_renderers(llama, http, tmp_path):
    files = {"m.gguf": llama.create_blob(write_model(tmp_path / "m.gguf", "gpt-oss"))}
    llama.create("went", files=files, template="[{{ .Prompt }}]")
    assert http.head(f"/api/blobs/{files['m.gguf']}").status_code == 404
    assert (
        llama.chat("went", [{"role": "user", "content": "ab"}], options=GREEDY).prompt_eval_count
        == 4
    )
    body = {"model": "rendered", "from": "went", "renderer": "qwen3.5", "parser": "qwen3.5"}
    assert http.post("/api/create", json=body | {"stream": False}).status_code == 200
    assert "thinking" in llama.show("rendered").capabilities
    broken = http.post("/api/create", json=body | {"template": "{{ end }}"})
    assert (broken.status_code, "Go template" in broken.json()["error"]) == (400, True)
    for name in ("went", "rendered"):
        llama.delete(name)


def test_the_real_command(server, tmp_path):
    def command(*arguments):
        env = os.environ | {"OLLAMA_HOST": server.url, "HOME": str(tmp_path)}
        done = subprocess.run(
            [program("ollama"), *arguments], env=env, input="", capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    recipe = tmp_path / "Modelfile"
    recipe.write_text(
        f"FROM {SMOL}\nSYSTEM Be exact.\nPARAMETER temperature 0\nPARAMETER num_predict 9"
    )
    command("create", "exact", "-f", recipe)
    command("cp", "exact", "twin")
    assert "Be exact." in command("show", "twin")
    assert "Paris" in command("run", "twin", FRANCE)
    assert "twin:latest" in command("ps")
    command("stop", "twin")
    assert "twin" not in command("ps")
    recipe.write_text(f"FROM {tiny_model(tmp_path, 'mamba', layers=1)}")
    command("create", "uploaded", "-f", recipe)
    assert "uploaded:latest" in command("list")
    command("rm", "exact", "twin", "uploaded")
    assert "twin" not in command("list")
