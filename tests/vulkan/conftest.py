"""The Vulkan path on lavapipe, a real driver that runs on the CPU. `make test-vulkan` runs it."""

import shutil
from pathlib import Path

import platformdirs
import pytest

from tests.support.helpers import copy_home, succeeding


@pytest.fixture(scope="session")
def home(home, tmp_path_factory):
    """The backend takes minutes to compile, so that is kept between runs, and tested in each."""
    kept = platformdirs.user_cache_path("corral-tests") / "vulkan" / "engines" / "gpu" / "builds"
    path = copy_home(home, tmp_path_factory.mktemp("vulkan") / "home")
    if kept.exists():
        shutil.copytree(kept, path / "engines" / "gpu" / "builds", symlinks=True)
    (driver,) = Path("/usr/share/vulkan/icd.d").glob("lvp_icd*.json")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CORRAL_HOME", str(path))
        patch.delenv("GGML_DISABLE_VULKAN")
        patch.setenv("VK_ICD_FILENAMES", str(driver))
        # Only when it is named does ggml take a software driver.
        patch.setenv("GGML_VK_VISIBLE_DEVICES", "0")
        assert "with vulkan-source" in succeeding("engine", "install", "vulkan").stderr
        if not kept.exists():
            shutil.copytree(path / "engines" / "gpu" / "builds", kept, symlinks=True)
        yield path
