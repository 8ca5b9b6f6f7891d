"""Models through a real registry, and through a mock of Ollama's."""

import json
import select
import socket
import socketserver
import subprocess
import threading
from dataclasses import replace

import pytest
import trustme

import corral
from corral.store.local import creation
from corral.store.local.package import Package
from corral.store.oci.names import Digest
from corral.store.store import Store
from tests.store.mocks import OLLAMA, Library
from tests.support import draft_heads, gguf_files
from tests.support.helpers import failing, greedy, program, rendered, succeeding
from tests.support.registry import PASSWORD, log_in, running_registry
from tests.support.tiny import CHATML, layout_of, tiny_model, tiny_projector, write_model

pytestmark = pytest.mark.usefixtures("empty_home")
DOCKER, MODELPACK = "application/vnd.docker.ai.", "application/vnd.cncf.model."


@pytest.fixture
def library(monkeypatch):
    with Library().serving() as running:
        monkeypatch.setenv("CORRAL_OLLAMA_REGISTRY", running.host)
        yield running


@pytest.mark.parametrize("kind", ["registry", "locked_registry"])
def test_push_remove_pull_and_run(request, kind, docker_config, tiny, stored_files):
    name = f"{request.getfixturevalue(kind).host}/team/tiny:v1"
    succeeding("cp", tiny, name)
    if kind == "locked_registry":
        assert "docker login" in failing("push", name)
        log_in(docker_config, name.partition("/")[0])
    assert PASSWORD not in succeeding("-v", "push", name).stderr
    succeeding("rm", name)
    assert stored_files() == []
    succeeding("pull", name)
    assert greedy(name) == greedy(tiny)


def test_all_that_a_model_has_survives_the_trip(registry, store, tiny, tmp_path):
    shards = gguf_files.split(tiny, tmp_path / "m", 2)
    adapter = gguf_files.adapter(tiny, tmp_path / "lora.gguf", 0)
    package = Package(CHATML, "Be brief.", (("user", "Hi"),), ("MIT", "Ünï"), {"top_k": 3}, 8192)
    made = creation.create(store, "mine", store.get(str(shards[0])), package, [adapter])
    digest = store.push(made, name := f"{registry.host}/whole")
    assert store.push(made, name) == digest
    store.remove(made)
    pulled = store.pull(f"{name}@{digest}")
    assert pulled.package == package
    assert [f.read_bytes() for f in pulled.files] == [f.read_bytes() for f in (*shards, adapter)]


def test_a_draft_head_survives_the_trip_where_the_engine_can_run_it(registry, store, tmp_path):
    (folder := tmp_path / "files").mkdir()
    weights, head = tiny_model(folder, "qwen35"), folder / "mtp-tiny-qwen35.gguf"
    write_model(head, draft_heads.mtp(layout_of("qwen35")))
    plain = store.get(str(weights))
    store.push(plain, plain_name := f"{registry.host}/plain")
    store.push(replace(plain, projector=tiny_projector(tmp_path)), seer := f"{registry.host}/seer")
    assert store.pull(seer).draft_head.read_bytes() == head.read_bytes()
    hookless = Store(tmp_path / "hookless", drafts_with_images=lambda: False)
    assert hookless.pull(seer).draft_head is None
    assert hookless.pull(plain_name).draft_head.read_bytes() == head.read_bytes()


def test_oras_reads_what_was_pushed(registry, store, tiny, tmp_path):
    model = creation.create(
        store, "mine", store.get(str(tiny)), Package(licenses=("MIT",), context=512)
    )
    store.push(model, name := f"{registry.host}/read:1")

    def oras(*arguments):
        command = [program("oras"), *arguments, "--plain-http"]
        return subprocess.run(command, capture_output=True, check=True).stdout

    manifest = json.loads(oras("manifest", "fetch", name))
    weights, licence = manifest["layers"]
    assert (weights["mediaType"], licence["mediaType"]) == (f"{DOCKER}gguf.v3", f"{DOCKER}license")
    blob = oras("blob", "fetch", "--output", "-", f"{registry.host}/read@{weights['digest']}")
    assert blob == tiny.read_bytes()
    config = json.loads(oras("manifest", "fetch-config", name))["config"]
    assert (config["format"], config["architecture"], config["context_size"]) == (
        "gguf",
        "llama",
        512,
    )


def test_https_through_a_proxy_with_a_custom_authority(store, tiny, tmp_path, monkeypatch):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("registry.test").private_key_and_cert_chain_pem.write_to_path(
        tmp_path / "tls.pem"
    )

    class Tunnel(socketserver.BaseRequestHandler):
        def handle(self):
            assert self.request.recv(4096).startswith(b"CONNECT registry.test:443")
            self.request.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            with socket.create_connection(("127.0.0.1", int(secure.host.split(":")[1]))) as far:
                ends = {self.request: far, far: self.request}
                while data := (end := select.select(list(ends), [], [])[0][0]).recv(65536):
                    ends[end].sendall(data)

    with (
        running_registry(tmp_path, tls=tmp_path / "tls.pem") as secure,
        socketserver.ThreadingTCPServer(("127.0.0.1", 0), Tunnel) as proxy,
    ):
        proxy.daemon_threads = True
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        for variable in ("HTTPS_PROXY", "https_proxy", "HTTP_PROXY", "http_proxy"):
            monkeypatch.setenv(variable, f"http://127.0.0.1:{proxy.server_address[1]}")
        assert "SSL_CERT_FILE" in failing("push", tiny, "registry.test/m")
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
        succeeding("push", tiny, "registry.test/m")
        # The worker is reached with the proxy variables still set.
        assert succeeding("run", "registry.test/m", "Hi", "--max-tokens", 4).stdout.strip()
        proxy.shutdown()


def test_a_modelpack_with_its_shards_out_of_order(library, store, tiny, tmp_path):
    shards = gguf_files.split(tiny, tmp_path / "m", 2)
    layers = [(f"{MODELPACK}weight.v1.raw", path.read_bytes(), path.name) for path in shards[::-1]]
    layers += [
        (f"{MODELPACK}weight.v1.raw", tiny.read_bytes(), "mmproj-f16.gguf"),
        (f"{MODELPACK}weight.config.v1.raw", b"\xef\xbb\xbf{% x %}\r\n", "chat_template.jinja"),
        (f"{MODELPACK}doc.v1.raw", b"MIT", "LICENSE"),
        (f"{MODELPACK}doc.v1.raw", b"Read me", "README.md"),
    ]
    library.publish("pack:latest", layers, {"config": {"format": "gguf"}})
    model = store.pull(f"{library.host}/pack")
    assert [f.read_bytes() for f in model.files] == [f.read_bytes() for f in (*shards, tiny)]
    assert model.package == Package(template="{% x %}\n", licenses=("MIT",))


def test_fit_reads_only_the_header(library, tmp_path):
    large = tiny_model(tmp_path, "llama", width=512).read_bytes()
    library.publish("m:latest", [(f"{DOCKER}gguf.v3", large)], {"config": {"context_size": 2048}})
    before = corral.fit(name := f"{library.host}/m", slots=1)
    assert library.sent_bytes < len(large) / 20
    corral.pull(name)
    assert replace(corral.fit(name, slots=1), devices=()) == replace(
        before, devices=(), download_bytes=0
    )


def test_ollamas_layers_all_count(library, tiny, tmp_path):
    adapter = gguf_files.adapter(tiny, tmp_path / "lora.gguf", 0)
    layers = {
        "model": tiny.read_bytes(),
        "adapter": adapter.read_bytes(),
        "template": b"{{ range .Messages }}<|im_start|>{{ .Role }} {{ .Content }}<|im_end|>"
        b"{{ end }}<|im_start|>",
        "system": b"Be brief.",
        "params": {"num_predict": 3, "temperature": 0, "tfs_z": 2, "stop": ["<|im_end|>"]},
        "messages": [{"role": "user", "content": "One"}, {"role": "assistant", "content": "Two"}],
    }
    library.publish(
        "library/tiny:1b", [(OLLAMA + kind, content) for kind, content in layers.items()]
    )
    notes = succeeding("pull", "tiny:1b").stderr
    assert "tfs_z is not supported" in notes
    with corral.load("TINY:1B", slots=1) as model:
        assert model.chat("Hi").usage.completion_tokens == 3
        assert len(model._async._handle.spec.files().adapters) == 1
        turns = rendered(model, "Hi").text.split("<|im_start|>")[1:-1]
        assert [turn.split()[1] for turn in turns] == [
            "Be",
            "One<|im_end|>",
            "Two<|im_end|>",
            "Hi<|im_end|>",
        ]
        assert "brief" not in rendered(model, "Hi", system="Mine.").text


def test_a_namespace_and_an_update(library, tiny, tmp_path, stored_files):
    library.publish("me/mine:latest", [(f"{OLLAMA}model", tiny.read_bytes())])
    assert corral.pull("ollama://me/mine").name == "ollama://me/mine"
    newer = tiny_model(tmp_path, "moe").read_bytes()
    library.publish("me/mine:latest", [(f"{OLLAMA}model", newer)])
    assert corral.pull("me/mine").path.read_bytes() == newer
    assert len(stored_files()) == 2


@pytest.mark.parametrize(
    ("layer", "words"),
    [
        ((f"{DOCKER}gguf.v3", b"<!doctype html>"), "web page"),
        ((f"{DOCKER}safetensors", b"x"), "no GGUF weights"),
        ((f"{DOCKER}gguf.v3", b"x", "../../outside.gguf"), "outside"),
        ((f"{DOCKER}gguf.v3", b"x", "/outside.gguf"), "outside"),
    ],
)
def test_an_artifact_that_holds_no_model(library, stored_files, layer, words):
    library.publish("bad:latest", [layer])
    with pytest.raises(corral.InvalidModel, match=words):
        corral.pull(f"{library.host}/bad")
    assert stored_files() == []


@pytest.mark.parametrize("content", [b"{", b"[1]", b'[{"role": 1}]'])
@pytest.mark.parametrize("kind", ["params", "messages"])
def test_a_damaged_layer_is_named(library, tiny, kind, content):
    library.publish(
        "library/m:latest", [(f"{OLLAMA}model", tiny.read_bytes()), (OLLAMA + kind, content)]
    )
    with pytest.raises(corral.InvalidModel, match=f"{kind} of m is damaged"):
        corral.pull("m")


def test_wrong_content_or_size_harms_nothing(library, tiny, stored_files):
    content = tiny.read_bytes()
    for name in ("a", "b"):
        manifest = library.publish(f"library/{name}:latest", [(f"{OLLAMA}model", content)])
    library.blobs[Digest.of(content)] = content[:-1] + b"!"
    with pytest.raises(corral.DownloadFailed, match="digest"):
        corral.pull("a")
    assert stored_files() == []
    library.blobs[Digest.of(content)] = content
    first = corral.pull("a")
    manifest["layers"][0]["size"] += 1
    manifest["layers"] *= 2
    with pytest.raises(corral.InvalidModel, match="wrong size"):
        corral.pull("b", force=True)
    assert first.path.read_bytes() == content


def test_an_unknown_name_gets_a_suggestion(library, tiny):
    succeeding("cp", tiny, "my-model")
    assert "Did you mean my-model?" in failing("run", "my-modle", "Hi")
    assert "no place to push" in failing("push", "my-model")
