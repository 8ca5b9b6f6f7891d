"""Modelfiles, copies, and models adopted from other programs."""

import contextlib
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import corral
from corral.store.local.package import Package
from corral.store.ollama.modelfile import format_modelfile, parse_modelfile, read_modelfile
from tests.store.hub_server import serving_hub
from tests.store.ollama_models import write_model
from tests.store.real_ollama import running_ollama, state_of
from tests.support import draft_heads, gguf_files
from tests.support import tiny as tiny_files
from tests.support.helpers import FRANCE, SMOL, failing, greedy, rendered, succeeding
from tests.support.tiny import tiny_model

CLEAN = '''FROM ./tiny-llama.gguf
PARAMETER temperature 0
PARAMETER num_ctx 2048
PARAMETER stop <a>
PARAMETER stop " b"
SYSTEM """Say "hi".
# Always."""
MESSAGE user Is C# good?
LICENSE MIT
'''
PACKAGE = Package(
    system='Say "hi".\n# Always.',
    messages=(("user", "Is C# good?"),),
    licenses=("MIT",),
    settings={"temperature": 0, "stop": ["<a>", " b"]},
    context=2048,
)
SAVED = {
    "clean": CLEAN.encode(),
    "Windows": CLEAN.replace("\n", "\r\n").replace("./", ".\\").encode("utf-8-sig"),
    "UTF-16": CLEAN.encode("utf-16"),
    "lower case": CLEAN.replace("FROM", "from").replace("PARAMETER t", "Parameter\tT").encode(),
    "comments": f"# Mine\n\n  {CLEAN}\n\n#".replace(" 0\n", " 0  # greedy\n").encode(),
    "quoted path": CLEAN.replace("./tiny-llama.gguf", '"tiny-llama.gguf" ').rstrip().encode(),
}


@pytest.mark.parametrize("way", SAVED)
def test_a_modelfile_reads_alike_however_it_was_saved(tiny, tmp_path, way):
    (tmp_path / "Modelfile").write_bytes(SAVED[way])
    found = read_modelfile(tmp_path / "Modelfile")
    assert (found.bases, found.package) == ((str(tiny),), PACKAGE)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("PARAMETR top_k 1", "Did you mean PARAMETER"),
        ("PARAMETER temperature hot", "temperature"),
        ("PARAMETER repeat_penalty -1", "repeat_penalty should"),
        ("PARAMETER tfs_z 2", "tfs_z is not supported"),
        ("PARAMETER top_k", "lacks its value"),
        ('TEMPLATE "{{ if .Prompt }}"', "neither Jinja nor a valid Go template"),
        ("RENDERER", "lacks its value"),
        ("DRAFT small", "the setting `draft`"),
        ("MESSAGE robot hi", "role"),
        ("ADAPTER ./absent.gguf", "no file ./absent.gguf"),
        ('SYSTEM """open', "never closes"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, words):
    (tmp_path / "Modelfile").write_text(f'FROM base\nSYSTEM """a\nb"""\n\n{line}\n')
    with pytest.raises(corral.InvalidRequest, match=f"line 5: .*{words}"):
        read_modelfile(tmp_path / "Modelfile")


@given(st.text('ab "#\n', min_size=1).filter(lambda text: '"""' not in f'{text}""'[:-2]))
def test_a_written_modelfile_reads_back(tmp_path_factory, text):
    package = Package(system=text, messages=(("user", text),), settings={"stop": [text]})
    assert (
        parse_modelfile(format_modelfile("base", package), tmp_path_factory.getbasetemp()).package
        == package
    )


@given(
    st.lists(st.sampled_from(["FROM", "PARAMETER", "stop", "top_k", "SYSTEM", *'"\n #1\0', '"""']))
)
def test_any_text_is_read_or_refused(tmp_path_factory, words):
    with contextlib.suppress(corral.InvalidRequest):
        assert parse_modelfile(" ".join(words), tmp_path_factory.getbasetemp()).bases


def test_create_applies_and_inherits(empty_home, store, tiny, tmp_path):
    gguf_files.adapter(tiny, tmp_path / "lora.gguf", 0)
    (tmp_path / "Modelfile").write_text(CLEAN + "ADAPTER lora.gguf\n")
    succeeding("create", "first", "-f", tmp_path / "Modelfile")
    (tmp_path / "lora.gguf").unlink()
    template = "{% for m in messages %}[{{ m.content }}]{% endfor %}"
    (tmp_path / "Modelfile").write_text(f"FROM first\nPARAMETER num_predict 2\nTEMPLATE {template}")
    succeeding("create", "second:v2", cwd=tmp_path)
    succeeding("rm", "first")
    with corral.load("second:v2", slots=1) as model:
        assert rendered(model, "Hi").text.startswith('[Say "hi".\n# Always.][Is C# good?][Hi]')
        assert model.chat("Hi").usage.completion_tokens == 2
    assert len(store.get("second:v2").adapters) == 1
    assert "num_predict 2" in succeeding("show", "second:v2", "--modelfile").stdout
    assert json.loads(succeeding("show", "second:v2", "--json").stdout)["licenses"] == ["MIT"]


def test_an_adapter_that_two_models_share_changes_neither(empty_home, store, tiny, tmp_path):
    gguf_files.adapter(tiny, tmp_path / "lora.gguf", 0)
    (tmp_path / "Modelfile").write_text(f"FROM {tiny}\nADAPTER lora.gguf\n")
    for name in ("first", "second"):
        succeeding("create", name, cwd=tmp_path)
    assert [model.problem for model in store.models()] == [None, None]
    (blob,) = store.get("first").adapters
    blob.write_bytes(bytes(blob.stat().st_size))
    succeeding("create", "third", cwd=tmp_path)
    assert blob.read_bytes() == (tmp_path / "lora.gguf").read_bytes()


def test_the_draft_head_beside_a_file_goes_with_it(empty_home, store, tmp_path):
    (folder := tmp_path / "files").mkdir()
    weights, head = tiny_model(folder, "qwen35"), folder / "mtp-tiny-qwen35.gguf"
    tiny_files.write_model(head, draft_heads.mtp(tiny_files.layout_of("qwen35")))
    (tmp_path / "Modelfile").write_text(f"FROM {weights}\n")
    succeeding("cp", weights, "copied")
    succeeding("create", "created", cwd=tmp_path)
    succeeding("import", folder)
    assert [model.draft_head for model in store.models()] == [head] * 3


def test_a_registered_file_is_followed_and_never_harmed(empty_home, store, tiny, tmp_path):
    succeeding("cp", tiny, "mine")
    before = store.get("mine")
    assert before.weights == (tiny,)
    tiny_model(tmp_path, "moe").replace(tiny)
    assert store.get("mine").identity != before.identity
    tiny.rename(moved := tmp_path / "moved.gguf")
    assert "has gone" in succeeding("list").stdout
    assert "has gone" in failing("run", "mine", "Hi")
    moved.rename(tiny)
    succeeding("rm", "mine")
    assert tiny.exists()
    assert "cannot be a model's name" in failing("cp", tiny, "../outside")


GO_MODELFILE = f'''FROM {SMOL}
TEMPLATE """{{{{ if .System }}}}<|im_start|>system
{{{{ .System }}}} Arr.<|im_end|>
{{{{ end }}}}{{{{ if .Prompt }}}}<|im_start|>user
{{{{ .Prompt }}}}<|im_end|>
{{{{ end }}}}<|im_start|>assistant
{{{{ .Response }}}}<|im_end|>
"""
PARAMETER stop "<|im_end|>"
PARAMETER num_predict 16
SYSTEM You are a pirate.
'''


def test_a_modelfile_with_a_go_template_chats_in_its_format(own_home, tmp_path):
    (tmp_path / "Modelfile").write_bytes(GO_MODELFILE.replace("\n", "\r\n").encode("utf-8-sig"))
    succeeding("create", "pirate", cwd=tmp_path)
    # What `show` prints makes the same model again.
    (tmp_path / "Modelfile").write_text(succeeding("show", "pirate", "--modelfile").stdout)
    succeeding("create", "twin", cwd=tmp_path)
    with corral.load("twin", slots=1) as model:
        assert rendered(model, FRANCE).text == (
            "<|im_start|>system\nYou are a pirate. Arr.<|im_end|>\n"
            f"<|im_start|>user\n{FRANCE}<|im_end|>\n<|im_start|>assistant\n"
        )
        assert "Paris" in model.chat(FRANCE, temperature=0).text


def test_what_ollama_shows_as_a_modelfile_can_be_created(empty_home, store, tmp_path):
    blob = write_model(tmp_path / "sha256-0123", "qwen3.5")
    lines = f"FROM {blob}\nTEMPLATE {{{{ .Prompt }}}}\nRENDERER Qwen3.5 # Theirs\nPARSER qwen3.5\n"
    (tmp_path / "Modelfile").write_text(lines)
    assert "rewritten from Ollama's" in succeeding("create", "mine", cwd=tmp_path).stderr
    assert store.get("mine").summary().abilities == ("generate", "chat", "reason", "vision")
    (tmp_path / "Modelfile").write_text(lines.replace("Qwen3.5", "unheard-of"))
    assert "renderer 'unheard-of'" in failing("create", "other", cwd=tmp_path)


def test_a_model_that_ollama_made_is_adopted(own_home, tmp_path):
    (tmp_path / "Modelfile").write_text(f"FROM {corral.pull(SMOL).path}\nSYSTEM Be brief.\n")
    with running_ollama(tmp_path) as ollama:
        ollama.command("create", "me/smol:v1")
    theirs = ollama.models
    succeeding("rm", SMOL)
    for path in own_home.glob("models/blobs/*"):
        path.unlink()
    before = state_of(theirs)
    succeeding("import", theirs)
    assert "here already" in succeeding("import", theirs).stderr
    (model,) = (model for model in corral.models() if "me/smol" in model.name)
    assert any(model.path.samefile(blob) for blob in (theirs / "blobs").iterdir())
    assert "Paris" in greedy("me/smol:v1", "What is the capital of France?")
    succeeding("rm", "me/smol:v1")
    succeeding("prune")
    assert state_of(theirs) == before


def test_lm_studio_and_the_hugging_face_cache(empty_home, store, tiny, tmp_path, monkeypatch):
    from huggingface_hub import hf_hub_download

    repository = tmp_path / ".lmstudio/models/Acme/Tiny-GGUF"
    repository.mkdir(parents=True)
    for tag in ("Q4_K_M", "Q8_0"):
        (repository / f"tiny-{tag}.gguf").write_bytes(tiny.read_bytes())
    (repository / "tiny-F16.gguf").write_bytes(b"<html>")
    with serving_hub(tmp_path, monkeypatch) as hub:
        hub.publish("a/b", {"m-Q8_0.gguf": tiny.read_bytes()})
        cached = hf_hub_download("a/b", "m-Q8_0.gguf")
        hub.requests = 0
        env = {"HOME": str(tmp_path), "OLLAMA_MODELS": str(tmp_path / "absent")}
        found = json.loads(succeeding("import", "--json", env=env).stdout)
        assert hub.requests == 0
    assert sorted(found["imported"]) == ["Acme/Tiny-GGUF", "Acme/Tiny-GGUF:Q8_0", "a/b"]
    assert "web page" in "".join(found["skipped"].values())
    assert store.get("acme/tiny-gguf:q4_k_m").weights == (repository / "tiny-Q4_K_M.gguf",)
    assert store.get("a/b").weights[0].samefile(cached)
    assert "No usable" in failing("import", tmp_path / "home")
