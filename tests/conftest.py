import os
import shutil
import signal

import filelock
import platformdirs
import pytest
from hypothesis import HealthCheck, settings

import corral
from corral.core.configuration.home import find_home
from corral.core.configuration.settings import Settings
from corral.core.util.progress import silent
from corral.engine.builds.engines import Engines
from corral.engine.builds.setup import tune
from corral.engine.hooks.build import Hooks
from corral.planner.cores import usable_cores
from corral.runtime.cache.costs import Costs, Rate
from tests.support import helpers
from tests.support.helpers import DATA, SMOL, copy_home, free_port

pytest_plugins = ["tests.support.registry", "tests.support.served"]
# Each has its own target in the Makefile.
collect_ignore = ["real", "vulkan", "windows"]

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_xdist_auto_num_workers():
    return min(usable_cores(), 4) if hasattr(os, "sched_setaffinity") else 0


def pytest_configure(config):
    """Each process of a parallel run gets cores of its own, since engines that share one crawl."""
    if worker := getattr(config, "workerinput", None):
        cores, count = sorted(os.sched_getaffinity(0)), worker["workercount"]
        own = cores[int(worker["workerid"].removeprefix("gw")) % count :: count]
        os.sched_setaffinity(0, own[: max(usable_cores() // count, 1)] or cores)


@pytest.fixture(scope="session", autouse=True)
def _isolated(tmp_path_factory):
    """No test sees the developer's own settings or models."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("CORRAL_")]:
            patch.delenv(name)
        patch.setenv("CORRAL_HOME", str(tmp_path_factory.mktemp("home")))
        # Nothing listens on this port, so a mistaken name never reaches Ollama's registry.
        patch.setenv("CORRAL_OLLAMA_REGISTRY", f"127.0.0.1:{free_port()}")
        for name in [name for name in os.environ if name.startswith("OLLAMA_")]:
            patch.delenv(name)
        patch.setenv("OLLAMA_MODELS", str(tmp_path_factory.mktemp("ollama")))
        # Nor does any test see this machine's GPUs, or the real index of their engines.
        patch.setenv("CUDA_VISIBLE_DEVICES", "-1")
        patch.setenv("GGML_DISABLE_VULKAN", "1")
        patch.setenv("CORRAL_GPU_MIRROR", f"http://127.0.0.1:{free_port()}")
        # Hundreds of child processes would each compile the package.
        patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
        # A shell ignores Ctrl-C for a job in the background, and children would inherit that.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        yield


@pytest.fixture(scope="session")
def home(_isolated):
    """A home with the test model and native kernels, which are built once per machine."""
    path = find_home()
    kept = platformdirs.user_cache_path("corral-tests")
    engines = Engines(kept, Settings())
    with filelock.FileLock(kept / "kernels.lock"):
        if engines.kernels.library is None:
            shutil.rmtree(engines.kernels.folder, ignore_errors=True)
        tune(engines, silent)
    shutil.copytree(kept / "engines", path / "engines", symlinks=True, dirs_exist_ok=True)
    corral.pull(SMOL, progress=False)
    return path


@pytest.fixture
def own_home(home, tmp_path, monkeypatch):
    """A copy of `home` that one test may change."""
    path = copy_home(home, tmp_path / "home")
    monkeypatch.setenv("CORRAL_HOME", str(path))
    return path


@pytest.fixture(scope="session")
def smol(home):
    with corral.load(SMOL, progress=False) as model:
        yield model


@pytest.fixture(scope="session")
def thinker(home):
    """The same weights under a template that has tools and reasoning."""
    with corral.load(SMOL, template=DATA / "thinking.jinja", slots=2) as model:
        yield model


@pytest.fixture
def free_moves(monkeypatch):
    """A tiny model reads about as fast as its state is moved, so measured choices would vary."""
    monkeypatch.setattr(Rate, "expect", lambda self, amount: 0)
    monkeypatch.setattr(Costs, "few_tokens", 16)


@pytest.fixture(params=["hooks", "no hooks"])
def hooked(request, monkeypatch):
    """Engines come without Corral's hooks on other systems, and as binaries."""
    if request.param == "no hooks":
        monkeypatch.setattr(Hooks, "working", lambda self, engine: ())
    return request.param == "hooks"


@pytest.fixture(scope="session")
def engine_source():
    return helpers.engine_source()


@pytest.fixture(scope="session")
def templates(engine_source):
    """The folder of real chat templates in the engine's source."""
    return engine_source / "models" / "templates"
