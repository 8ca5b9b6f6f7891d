"""The tier on trained weights, which `make test-real` runs. It downloads 6 GB."""

import shutil

import platformdirs
import pytest

import corral
from tests.real.tools import MODEL
from tests.support.helpers import serving


@pytest.fixture(scope="session")
def home(home):
    """It is kept between runs, since the conversion takes minutes."""
    kept = platformdirs.user_cache_path("corral-tests") / "real"
    for stale in ("cache", "engines"):
        shutil.rmtree(kept / stale, ignore_errors=True)
    shutil.copytree(home / "engines", kept / "engines", symlinks=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CORRAL_HOME", str(kept))
        corral.pull(MODEL)
        yield kept


@pytest.fixture(scope="module")
def model(home):
    with corral.load(MODEL) as loaded:
        yield loaded


@pytest.fixture(scope="module")
def server(home, tmp_path_factory):
    with serving(tmp_path_factory.mktemp("server"), "--model", MODEL) as running:
        yield running
