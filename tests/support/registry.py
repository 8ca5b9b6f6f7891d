"""A real OCI registry on loopback."""

import base64
import contextlib
import io
import json
import re
import subprocess
import tarfile
from dataclasses import dataclass
from pathlib import Path

import pytest

from corral.store.oci.manifests import INDEX, MANIFEST, Descriptor, Manifest
from corral.store.oci.names import Digest, Reference
from corral.store.oci.repository import Repository
from tests.support.helpers import program, wait_until

USER, PASSWORD = "corral", "open:sesame"
LAYER = "application/vnd.oci.image.layer.v1.tar+gzip"
_HTPASSWD = "corral:$2y$05$N.tPxAYsIaXpBF3w7uAToeae9SoRGxqm2IBv.HmBj03tTG032j4ty\n"


@dataclass
class Registry:
    host: str
    folder: Path

    def stored(self, digest):
        """The file in which it keeps a blob."""
        blobs = self.folder / "data/docker/registry/v2/blobs/sha256"
        return blobs / digest.hex[:2] / digest.hex / "data"


@contextlib.contextmanager
def running_registry(folder, *, locked=False, tls=None):
    config = {
        "version": 0.1,
        "storage": {"filesystem": {"rootdirectory": str(folder / "data")}},
        "http": {"addr": "127.0.0.1:0"},
    }
    if tls:
        config["http"]["tls"] = {"certificate": str(tls), "key": str(tls)}
    if locked:
        (folder / "htpasswd").write_text(_HTPASSWD)
        config["auth"] = {"htpasswd": {"realm": "tests", "path": str(folder / "htpasswd")}}
    (folder / "config.yml").write_text(json.dumps(config))
    log = folder / "log"
    with log.open("wb") as output:
        command = [program("docker-registry"), "serve", folder / "config.yml"]
        process = subprocess.Popen(command, stdout=output, stderr=output)

    def address():
        assert process.poll() is None, log.read_text()
        return re.search(r"listening on ([\d.:]+)", log.read_text())

    try:
        yield Registry(wait_until(address)[1], folder)
    finally:
        process.kill()
        process.wait()


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    with running_registry(tmp_path_factory.mktemp("registry")) as running:
        yield running


@pytest.fixture(scope="module")
def locked_registry(tmp_path_factory):
    with running_registry(tmp_path_factory.mktemp("registry"), locked=True) as running:
        yield running


@pytest.fixture(autouse=True)
def docker_config(tmp_path, monkeypatch):
    """Docker's config file, not yet written. It hides the developer's own."""
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    return tmp_path / "config.json"


def log_in(config, host, password=PASSWORD):
    auth = base64.b64encode(f"{USER}:{password}".encode()).decode()
    config.write_text(json.dumps({"auths": {host: {"auth": auth}}}))


def layer(entries):
    """A gzipped tar. Bytes are a file; `(tarfile.SYMTYPE, target)` and the like are links."""
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:gz") as tar:
        for name, content in entries.items():
            member = tarfile.TarInfo(name)
            if isinstance(content, bytes):
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))
            else:
                member.type, member.linkname = content
                tar.addfile(member)
    return archive.getvalue()


def describe(content, media_type=LAYER):
    return Descriptor(mediaType=media_type, digest=Digest.of(content), size=len(content))


def push(reference, layers, platforms=()):
    """Push an image, under an index if it is for `platforms`. Returns its manifest."""
    config = describe(b"{}", "application/vnd.oci.image.config.v1+json")
    described = tuple(map(describe, layers))
    manifest = Manifest(schemaVersion=2, mediaType=MANIFEST, config=config, layers=described)
    with Repository(Reference.parse(reference), push=True) as repository:
        for blob, content in zip((config, *described), (b"{}", *layers), strict=True):
            repository.upload(blob, content)
        entry = repository.publish(manifest, tagged=not platforms)
        if platforms:
            entries = tuple(entry.model_copy(update={"platform": each}) for each in platforms)
            repository.publish(Manifest(schemaVersion=2, mediaType=INDEX, manifests=entries))
    return manifest
