import httpx2
import openai
import pytest

from tests.conftest import copy_home
from tests.helpers import SMOL, serving


@pytest.fixture(scope="session")
def server(home, tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    env = {"CORRAL_HOME": str(copy_home(home, folder / "home"))}
    with serving(folder, "--model", SMOL, env=env) as running:
        yield running


@pytest.fixture
def http(server):
    with httpx2.Client(base_url=server.url, timeout=120) as client:
        yield client


@pytest.fixture
def gpt(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
        yield client
