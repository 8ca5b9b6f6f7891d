"""Pulls and imports of Ollama's models: what is fetched, kept, refused, and migrated."""

import json
import shutil
from dataclasses import replace

import pytest

import corral
from corral.core.configuration.config import Config
from corral.server import from_ollama
from corral.store.local import creation, imports
from corral.store.local.manifest import Layer, Manifest, fingerprint
from corral.store.local.package import Package
from corral.store.oci.names import Digest
from corral.store.references import parse_name
from tests.store.hub_server import serving_hub
from tests.store.mocks import OLLAMA, Library, mock
from tests.store.ollama_models import FAMILIES, PLAIN_LLAMA, write_model
from tests.store.real_ollama import put_in_store, state_of
from tests.support.helpers import failing, greedy, rendered, succeeding

pytestmark = pytest.mark.usefixtures("empty_home")
TEMPLATE = b"<{{ .Prompt }}>"
# Enough that a header is a small part of the file.
BALLAST = {"blk.0.ballast": [1024, 1024]}


@pytest.fixture
def library(monkeypatch):
    with Library().serving() as running:
        monkeypatch.setenv("CORRAL_OLLAMA_REGISTRY", running.host)
        yield running


@pytest.fixture
def theirs(tmp_path, monkeypatch):
    """Ollama's store, on a disk with room to spare."""
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    monkeypatch.setattr(from_ollama, "_SPARE_BYTES", 0)
    return tmp_path / "ollama"


@pytest.fixture
def content(tmp_path):
    return lambda family, keys=None: write_model(tmp_path / "m.gguf", family, keys).read_bytes()


def publish(library, name, weights, **config):
    layers = [(f"{OLLAMA}model", weights), (f"{OLLAMA}template", TEMPLATE)]
    library.publish(f"{name}:latest" if "/" in name else f"library/{name}:latest", layers, config)


def blobs(store):
    return {path for path in store.disk.root.glob("blobs/*") if path.suffix != ".lock"}


def test_a_pull_rewrites_once_and_keeps_one_copy(library, store, content):
    publish(library, "gemma4", weights := content("gemma4"), renderer="gemma4", parser="gemma4")
    publish(library, "twin", weights, renderer="gemma4")
    planned = corral.fit("gemma4", slots=1)
    told = succeeding("pull", "gemma4").stderr
    assert "rewritten from Ollama's GGUF layout" in told
    assert "audio encoder is left out" in told
    model = store.get("gemma4")
    assert model.summary().abilities == ("generate", "chat", "reason", "vision")
    assert blobs(store) == set(model.files)
    assert corral.fit("gemma4", slots=1).ram_bytes == pytest.approx(planned.ram_bytes, rel=0.01)
    before, library.sent_bytes = state_of(store.disk.root / "blobs"), 0
    assert store.pull("gemma4").files == store.pull("twin").files == model.files
    assert library.sent_bytes < len(weights)
    assert state_of(store.disk.root / "blobs") == before
    with corral.load("gemma4", slots=1) as loaded:
        assert rendered(loaded, "Hi").text.endswith("<|turn>user\nHi<turn|>\n<|turn>model\n")
        assert loaded.chat("Hi", max_tokens=2).usage.completion_tokens == 2


def test_an_abandoned_rewrite_keeps_the_download(library, store, content):
    def interrupt(step):
        if step.label.startswith("Rewriting"):
            raise KeyboardInterrupt

    publish(library, "olmo3", weights := content("olmo3"))
    with pytest.raises(KeyboardInterrupt):
        store.pull("olmo3", progress=interrupt)
    assert store.models(damaged=True) == []
    library.sent_bytes = 0
    assert store.pull("olmo3").summary().architecture == "olmo2"
    assert library.sent_bytes < len(weights) / 20


def test_the_room_for_both_copies_is_checked_first(library, store, content, monkeypatch):
    family = replace(FAMILIES["olmo3"], tensors=FAMILIES["olmo3"].tensors | BALLAST)
    publish(library, "olmo3", weights := content(family))
    usage = shutil.disk_usage(".")._replace(free=len(weights) * 3 // 2)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(corral.StorageError, match="Make room"):
        store.pull("olmo3")
    assert library.sent_bytes < len(weights) / 10


@pytest.mark.parametrize(
    ("architecture", "keys", "tensors", "config", "words"),
    [
        ("mllama", {}, {"v.x": [8]}, {}, "only Ollama can load.*pull ggml-org/gemma-3-12b-it-GGUF"),
        ("deepseekocr", {}, {}, {}, "cannot load.*pull ggml-org/DeepSeek-OCR-GGUF"),
        ("unheard", {}, {}, {}, "'unheard', which llama.cpp cannot load.*\"odd GGUF\""),
        ("llama", {}, {}, {"renderer": "new"}, "renderer 'new'.*no chat template"),
        (
            "qwen35",
            {"ssm.v_head_reordered": False, "rope.dimension_sections": [1, 1, 1]},
            {},
            {},
            "value heads.*pull unsloth/Qwen3.5-4B-GGUF",
        ),
    ],
)
def test_what_cannot_run_is_refused_before_the_download(
    library, theirs, content, architecture, keys, tensors, config, words
):
    family = replace(PLAIN_LLAMA, architecture=architecture, tensors=tensors | BALLAST)
    weights = content(replace(family, keys=family.keys | keys))
    library.publish("library/odd:latest", [(f"{OLLAMA}model", weights)], config)
    with pytest.raises(corral.InvalidModel, match=words):
        corral.pull("odd")
    assert library.sent_bytes < len(weights) / 10
    assert corral.pull("odd", force=True).size_bytes == len(weights)
    put_in_store(theirs, "odd", {"model": weights}, **config)
    with pytest.raises(corral.InvalidModel, match=words):
        next(imports.find_models(theirs)).read()


def test_mlx_and_cloud_tags_name_a_repository(library, store):
    library.publish("library/g:mlx", [(f"{OLLAMA}tensor", b"x")], {"model_family": "gemma4"})
    library.publish("library/g:cloud", [], {"model_family": "gptoss", "remote_host": "elsewhere"})
    with pytest.raises(corral.InvalidModel, match=r"no GGUF weights.*pull ggml-org/gemma-4"):
        store.pull("g:mlx")
    with pytest.raises(corral.InvalidModel, match=r"Ollama's servers.*pull ggml-org/gpt-oss"):
        store.pull("g:cloud")


def test_a_tower_that_is_not_understood_costs_only_the_images(library, store, content):
    publish(library, "blind", content("qwen3.5", {"qwen35.vision.patch_size": None}))
    model = store.pull("blind")
    assert (model.projector, "takes no images" in "".join(model.package.notes)) == (None, True)


def test_a_community_model_needs_no_prefix(library, store, tiny, tmp_path, monkeypatch):
    publish(library, "Ann/poet", tiny.read_bytes())
    publish(library, "both/m", tiny.read_bytes())
    with serving_hub(tmp_path, monkeypatch) as hub:
        assert corral.fit("Ann/poet").model == "ollama://Ann/poet"
        assert "so this is Ollama's ollama://Ann/poet" in succeeding("pull", "Ann/poet").stderr
        assert store.get("ann/poet").name == "ollama://Ann/poet"
        hub.publish("both/m", {"m-Q8_0.gguf": tiny.read_bytes()})
        assert store.pull("both/m").manifest.source.startswith("hf://")
        with pytest.raises(corral.ModelNotFound, match=r"no model no/such.*ollama://no/such"):
            store.pull("no/such")
        with pytest.raises(corral.ModelNotFound, match=r"Hugging Face has no model Ann/poet[^:]*$"):
            store.pull("hf.co/Ann/poet")


REASON = "The model requires a newer version of Ollama."


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (f"\n{REASON}\n\n\x1b[2JSee there.\n", f'It says: "{REASON} [2JSee there."'),
        (json.dumps({"errors": [{"code": "X", "message": REASON}]}), f'It says: "{REASON}"'),
        ("<html>A page</html>", "new:latest. Search"),
        ("x" * 100_000, "new:latest. Search"),
    ],
    ids=["text", "json", "html", "endless"],
)
def test_a_412_gives_its_reason_to_a_client_that_names_itself(store, monkeypatch, body, words):
    agents = []

    def answer(request):
        agents.append(request.headers["User-Agent"])
        return 412, {}, body.encode()

    with mock(answer) as (host, _):
        monkeypatch.setenv("CORRAL_OLLAMA_REGISTRY", host)
        with pytest.raises(corral.DownloadFailed, match=r'412.*"new GGUF"') as failure:
            store.pull("new")
    assert words in str(failure.value)
    assert agents == [f"corral/{corral.__version__}"]


def test_an_import_leaves_ollamas_files_alone_and_checks_them(theirs, store, content):
    for name in ("one", "two"):
        put_in_store(theirs, name, {"model": content("gemma3"), "template": TEMPLATE})
    put_in_store(theirs, "bad", {"model": (weights := content("lfm2")), "template": TEMPLATE})
    (theirs / "blobs" / f"sha256-{Digest.of(weights).hex}").write_bytes(weights[:-1] + b"!")
    before = state_of(theirs)
    found = json.loads(succeeding("import", theirs, "--json").stdout)
    assert found["imported"] == ["one", "two"]
    assert "does not match its digest" in "".join(found["skipped"].values())
    assert blobs(store) == set(store.get("one").files) == set(store.get("two").files)
    assert [creation.adopt(store, f) for f in imports.find_models(theirs) if "one" in f.name] == [
        None
    ]
    assert state_of(theirs) == before


def store_as_version_1(store, name, weights, source):
    """Version 1 took the file as it was, and left out the Go template."""
    note = "Ollama's Go template is not used; chats use the template in the GGUF file."
    with store.disk.workspace(parse_name(name).key, lambda step: None) as work:
        store.disk.blob_path(digest := Digest.of(weights)).write_bytes(weights)
        layers, recipe = (
            (Layer("weights", digest, len(weights)),),
            fingerprint([("weights", digest)]),
        )
        manifest = Manifest(name, layers, Package(notes=(note,)), "", source, recipe)
        return store.disk.commit(work, manifest)


def test_a_model_that_version_1_pulled_is_mended_with_no_download(library, store, content):
    publish(library, "olmo3", weights := content("olmo3"))
    old = store_as_version_1(store, "olmo3", weights, f"{library.host}/library/olmo3@sha256:0")
    creation.create(store, "copy", old)
    assert store.pull("olmo3").package.template
    assert library.sent_bytes < len(weights) / 20
    assert blobs(store) == set(store.get("olmo3").files) == set(store.get("copy").files)
    assert greedy("olmo3")


def test_renewing_needs_no_source_and_a_later_pull_no_weights(library, store, content):
    old = store_as_version_1(store, "lfm2", weights := content("lfm2"), "somewhere")
    renewed = creation.renew(store, old)
    assert blobs(store) == set(renewed.files) != set(old.files)
    assert creation.renew(store, renewed) is renewed
    assert creation.renew(store, old).files == renewed.files
    publish(library, "lfm2", weights)
    assert store.pull("lfm2").files == renewed.files
    assert library.sent_bytes < len(weights)


def test_a_model_that_version_1_stored_is_rewritten_at_its_first_use(store, content):
    store_as_version_1(store, "lfm2", content("lfm2"), "somewhere")
    with corral.load("lfm2", slots=1) as model:
        assert model.complete("Hello", max_tokens=2).usage.completion_tokens
    assert "rewritten" in store.get("lfm2").package.notes[-1]


def test_the_server_migrates_what_version_1_adopted_and_refused(theirs, store, content, empty_home):
    families = {"refused": "gpt-oss", "broken": "olmo3", "removed": "lfm2", "mute": PLAIN_LLAMA}
    sources = {name: f"registry.ollama.ai/library/{name}:latest" for name in families}
    for name, family in families.items():
        put_in_store(theirs, name, {"model": content(family), "template": TEMPLATE})
        if name in ("broken", "mute"):
            store_as_version_1(store, name, content(family), sources[name])
    store_as_version_1(store, "pulled", content("qwen3-next"), "somewhere")
    record = empty_home / "ollama-seen.json"
    record.write_text(json.dumps({"version": 1, "names": list(sources.values())}))
    from_ollama.adopt_ollamas_models(Config(), store).join()
    found = {m.name: (m.summary().architecture, bool(m.package.template)) for m in store.models()}
    assert found == {
        "broken": ("olmo2", True),
        "mute": ("llama", True),
        "pulled": ("qwen3next", False),
        "refused": ("gpt-oss", True),
    }
    assert "rewritten" in store.get("pulled").package.notes[-1]
    store.remove(store.get("refused"))
    from_ollama.adopt_ollamas_models(Config(), store).join()
    assert not store.find("refused")


def test_the_server_does_not_fill_the_disk_unasked(theirs, store, content, monkeypatch, caplog):
    put_in_store(theirs, "olmo3", {"model": content("olmo3")})
    with monkeypatch.context() as patch:
        patch.setattr(from_ollama, "_SPARE_BYTES", 2**60)
        from_ollama.adopt_ollamas_models(Config(), store).join()
    assert (store.models(), "run: corral import" in caplog.text) == ([], True)
    from_ollama.adopt_ollamas_models(Config(), store).join()
    assert store.find("olmo3")


def test_a_damaged_template_layer_is_named(library, tiny):
    layers = [(f"{OLLAMA}model", tiny.read_bytes()), (f"{OLLAMA}template", b"\xff")]
    library.publish("library/m:latest", layers)
    assert "template of m is damaged" in failing("pull", "m")
