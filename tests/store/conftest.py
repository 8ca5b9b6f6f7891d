import pytest

from corral.store.store import Store
from tests.store.checkpoints import write_checkpoint
from tests.support.tiny import tiny_model


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "home")


@pytest.fixture
def empty_home(tmp_path, monkeypatch):
    """The home of `store`, for the library and the commands."""
    monkeypatch.setenv("CORRAL_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("CORRAL_NATIVE", "off")
    return tmp_path / "home"


@pytest.fixture
def plain_install(monkeypatch):
    """Without the extra `convert`."""
    monkeypatch.setattr("corral.store.convert.upstream.converter.find_spec", lambda name: None)


@pytest.fixture
def tiny(tmp_path):
    return tiny_model(tmp_path, "llama")


@pytest.fixture
def folder(tmp_path):
    return write_checkpoint(tmp_path / "tiny")


@pytest.fixture
def stored_files(tmp_path):
    """Lists every file in the store but its empty locks."""
    root = tmp_path / "home"
    return lambda: sorted(p for p in root.rglob("*") if p.is_file() and p.suffix != ".lock")


@pytest.fixture(scope="session")
def gguf_bytes(tmp_path_factory):
    """A real GGUF model in each quantisation."""
    root = tmp_path_factory.mktemp("ggufs")
    source, store = write_checkpoint(root / "tiny"), Store(root)
    return {t: store.pull(f"{source}:{t}").weights[0].read_bytes() for t in ("F16", "Q8_0", "Q4_0")}
