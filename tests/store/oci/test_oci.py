import contextlib
import json
import os
import tarfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from corral.core.errors import AccessDenied, DownloadFailed, InvalidRequest, ModelNotFound
from corral.store.oci.credentials import Credentials, find_credentials
from corral.store.oci.layers import unpack
from corral.store.oci.manifests import Platform
from corral.store.oci.names import Digest, Reference
from corral.store.oci.repository import MAX_DOCUMENT_BYTES, Repository
from tests.store.mocks import mock
from tests.support.registry import (
    PASSWORD,
    USER,
    describe,
    layer,
    log_in,
    push,
)

CONTENT = bytes(range(256)) * 1000
BLOB = describe(CONTENT)
ARM, AMD = (Platform(os="linux", architecture=name) for name in ("arm64", "amd64"))
SYM, HARD = tarfile.SYMTYPE, tarfile.LNKTYPE


def opened(text):
    return Repository(Reference.parse(text))


@pytest.mark.parametrize(
    ("text", "whole"),
    [
        ("ai/smol", "docker.io/ai/smol:latest"),
        ("smol:Q4_0", "docker.io/library/smol:Q4_0"),
        (" Index.Docker.io/ai/smol\r\n", "docker.io/ai/smol:latest"),
        ("localhost/a", "localhost/a:latest"),
        ("[::1]:5000/a/b/c:1", "[::1]:5000/a/b/c:1"),
        (f"r.example/a:1@{BLOB.digest}", f"r.example/a@{BLOB.digest}"),
    ],
)
def test_references(text, whole):
    assert str(Reference.parse(text)) == whole


@pytest.mark.parametrize(
    "text", ["", "a/../b", "A/b", "a:", "a:b/c", "h:99999/a", "a@sha256:../x", "me:pw@h.example/a"]
)
def test_bad_references(text):
    with pytest.raises(InvalidRequest) as caught:
        Reference.parse(text)
    assert "pw" not in str(caught.value)


@given(st.text("ab1A./:@-_[]\n", max_size=14))
def test_a_reference_is_refused_or_reads_back(text):
    with contextlib.suppress(InvalidRequest):
        reference = Reference.parse(text)
        assert ".." not in reference.repository.split("/")
        assert str(Reference.parse(str(reference))) == str(reference)


def test_push_then_pull_with_ranges(registry, tmp_path):
    pushed = push(f"{registry.host}/a/b:1", [CONTENT], [ARM])
    with opened(f"{registry.host}/a/b:1") as repository:
        digest, manifest = repository.resolve(ARM)
        assert (digest, manifest) == (Digest.of(pushed.encode()), pushed)
        assert repository.read(manifest.config) == b"{}"
        assert repository.remote(BLOB).read(1000, 69_000) == CONTENT[1000:70_000]
        repository.download(BLOB, tmp_path / "blob")
        assert (tmp_path / "blob").read_bytes() == CONTENT
        with pytest.raises(DownloadFailed, match="linux/arm64, not for linux/amd64"):
            repository.resolve(AMD)
    with opened(f"{registry.host}/a/b:2") as repository, pytest.raises(ModelNotFound):
        repository.resolve()


def test_basic_authentication(locked_registry, docker_config):
    name = f"{locked_registry.host}/private"
    with pytest.raises(AccessDenied, match="docker login"):
        push(name, [CONTENT])
    log_in(docker_config, locked_registry.host, "wrong")
    with pytest.raises(AccessDenied):
        push(name, [CONTENT])
    log_in(docker_config, f"https://{locked_registry.host}/v1/")
    pushed = push(name, [CONTENT])
    with opened(name) as repository:
        assert repository.resolve()[1] == pushed


def test_credential_helpers_and_damaged_configs(docker_config, tmp_path, monkeypatch):
    helper = tmp_path / "docker-credential-mine"
    helper.write_text(
        """#!/bin/sh\necho "{\\"Username\\": \\"$(cat)\\", \\"Secret\\": \\"s\\"}"\n"""
    )
    helper.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    config = {"credHelpers": {"r.example": "mine"}, "credsStore": "absent"}
    docker_config.write_text("\ufeff" + json.dumps(config))
    assert find_credentials("r.example") == Credentials("r.example", "s")
    assert find_credentials("other.example") is None
    docker_config.write_text("[1")
    with pytest.raises(AccessDenied, match=r"config\.json"):
        find_credentials("r.example")


def test_a_bearer_token_stays_with_its_registry(docker_config, tmp_path):
    def answer(request):
        if request.path.startswith("/token"):
            return 200, {}, b'{"access_token": "t0ken"}'
        if request.headers.get("Authorization") == "Bearer t0ken":
            return 307, {"Location": f"http://{storage}/blob"}, b""
        return 401, {"WWW-Authenticate": f'Bearer realm="http://{host}/token",service="s"'}, b""

    with mock(lambda _: (200, {}, CONTENT)) as (storage, fetched), mock(answer) as (host, seen):
        log_in(docker_config, host)
        with opened(f"{host}/a") as repository:
            repository.download(BLOB, tmp_path / "blob")
    assert (tmp_path / "blob").read_bytes() == CONTENT
    asked = "/token?service=s&scope=repository%3Aa%3Apull"
    assert seen[1] == (asked, Credentials(USER, PASSWORD).basic)
    assert fetched == [("/blob", None)]


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        ((200, {}, b"<html>"), "no usable manifest"),
        ((200, {}, b" " * (MAX_DOCUMENT_BYTES + 1)), "bytes long"),
        (
            (200, {}, b'{"schemaVersion":2,"layers":[{"mediaType":"","size":1,"digest":"../x"}]}'),
            "not a digest",
        ),
        ((429, {}, b""), "limiting"),
        ((500, {}, b""), "answered 500"),
        ((307, {"Location": "/again"}, b""), "without end"),
        ((401, {"WWW-Authenticate": "Bearer service=s"}, b""), "refused"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_answers(answer, words):
    with (
        mock(lambda _: answer) as (host, _),
        opened(f"{host}/a") as repository,
        pytest.raises(DownloadFailed, match=words),
    ):
        repository.resolve()


def test_wrong_content_is_not_kept(tmp_path):
    with mock(lambda _: (200, {}, CONTENT[::-1])) as (host, _):
        with opened(f"{host}/a") as repository, pytest.raises(DownloadFailed, match="digest"):
            repository.download(BLOB, tmp_path / "blob")
        pinned = opened(f"{host}/a@{BLOB.digest}")
        with pinned, pytest.raises(DownloadFailed, match="wrong digest"):
            pinned.resolve()
    assert not [path for path in tmp_path.iterdir() if path.suffix != ".lock"]


def unpacked(folder, *layers):
    (root := folder / "root").mkdir()
    for entries in layers:
        (folder / "layer").write_bytes(layer(entries))
        unpack(folder / "layer", root)
    return root


def test_layers_apply_in_order(tmp_path):
    lower = {"lib/a": b"old", "gone": b"", "etc/old": b"", "bin/a": (SYM, "/lib/a")}
    upper = {
        "./lib/a": b"new",
        ".wh.gone": b"",
        "etc/new": (HARD, "lib/a"),
        "etc/.wh..wh..opq": b"",
    }
    root = unpacked(tmp_path, lower, upper)
    files = {str(p.relative_to(root)): p.read_bytes() for p in root.rglob("*") if p.is_file()}
    assert files == {"lib/a": b"new", "bin/a": b"new", "etc/new": b"new"}


@pytest.mark.parametrize(
    "entries",
    [
        {"../kept": b"lost"},
        {"up": (SYM, ".."), "up/kept": b"lost"},
        {"here": (SYM, "."), "up": (SYM, "here/..")},
        {"link": (HARD, "../kept")},
        {".wh...": b""},
        {"../.wh.kept": b""},
    ],
    ids=str,
)
def test_a_layer_stays_in_its_folder(tmp_path, entries):
    (tmp_path / "kept").write_text("kept")
    with pytest.raises(DownloadFailed, match="outside"):
        unpacked(tmp_path, entries)
    assert (tmp_path / "kept").read_text() == "kept"
