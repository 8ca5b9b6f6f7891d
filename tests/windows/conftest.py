"""What a user does on Windows. `make test-windows` runs it under Wine, apart from the rest."""

import os
import sys

import pytest

import corral
from tests.support.helpers import SMOL, free_port


@pytest.fixture(scope="session", autouse=True)
def home(tmp_path_factory):
    """Its path has a space and another script, and its model was converted here."""
    assert sys.platform == "win32"
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("CORRAL_", "OLLAMA_"))]:
            patch.delenv(name)
        for name in ("PYTHONUTF8", "PYTHONIOENCODING", "PYTHONDONTWRITEBYTECODE"):
            patch.delenv(name, raising=False)
        patch.setenv(
            "CORRAL_HOME", str(path := tmp_path_factory.mktemp("user") / "Мои модели 模型")
        )
        patch.setenv("OLLAMA_MODELS", str(tmp_path_factory.mktemp("ollama")))
        patch.setenv("CORRAL_OLLAMA_REGISTRY", f"127.0.0.1:{free_port()}")
        patch.setenv("CORRAL_GPU_INSTALL", "0")
        corral.pull(SMOL, progress=False)
        yield path


@pytest.fixture
def folder(tmp_path):
    (path := tmp_path / "Мои файлы 文件").mkdir()
    return path
