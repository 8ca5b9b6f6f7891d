"""One server that many tests share, and a client for each of its dialects."""

import anthropic
import httpx2
import ollama
import openai
import pytest

import corral
from corral.store.local import creation
from corral.store.local.package import Package
from corral.store.store import Store
from tests.support import gguf_files
from tests.support.helpers import DATA, MARCO, MINILM, SMOL, SMOLVLM, copy_home, serving
from tests.support.tiny import tiny_model


@pytest.fixture(scope="session")
def server_home(home, tmp_path_factory):
    """Besides the real models, it has `thinker`, `seer`, and `tiny`, which writes without end."""
    for name in (MINILM, MARCO, SMOLVLM):
        corral.pull(name, progress=False)
    folder = tmp_path_factory.mktemp("server")
    store = Store(path := copy_home(home, folder / "home"))
    template = (DATA / "thinking.jinja").read_text()
    creation.create(store, "thinker", store.get(SMOL), Package(template=template))
    creation.create(store, "tiny", store.get(str(tiny_model(folder, "llama", layers=1))))
    # As published, SmolVLM cuts every image into 17 tiles.
    vision, one_tile = store.get(SMOLVLM), {"clip.vision.preproc_image_size": 512}
    projector = gguf_files.edited(vision.projector, folder / "one-tile.gguf", numbers=one_tile)
    creation.create(store, "seer", vision, extras=[projector])
    return path


@pytest.fixture(scope="session")
def server(server_home):
    env = {"CORRAL_HOME": str(server_home)}
    with serving(server_home.parent, "--model", SMOL, env=env) as running:
        yield running


@pytest.fixture
def http(server):
    with httpx2.Client(base_url=server.url, timeout=120) as client:
        yield client


@pytest.fixture
def gpt(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
        yield client


@pytest.fixture
def claude(server):
    with anthropic.Anthropic(base_url=server.url, api_key="none") as client:
        yield client


@pytest.fixture
def llama(server):
    return ollama.Client(server.url)
