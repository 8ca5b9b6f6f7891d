"""The Vulkan path on lavapipe, a real driver that runs on the CPU. `make test-vulkan` runs it."""

import shutil
import subprocess

import platformdirs
import pytest

from tests.support.helpers import copy_home, program, succeeding


@pytest.fixture(scope="session")
def sdk():
    """Debian 12's headers are too old. Its lavapipe, Mesa 22, also binds the descriptors that a
    shader does not use, where ggml leaves freed buffers, and so crashes now and then."""
    path = platformdirs.user_cache_path("corral-tests") / "vulkan" / "sdk"
    if not (path / "lib" / "libvulkan_lvp.so").exists():
        create = [program("micromamba"), "create", "--yes", "--quiet", "--channel", "conda-forge"]
        packages = ["mesa-lavapipe>=25", "libvulkan-headers", "spirv-headers"]
        subprocess.run([*create, "--prefix", path, *packages], check=True)
    return path


@pytest.fixture(scope="session")
def home(home, sdk, tmp_path_factory):
    """The backend takes minutes to compile, so that is kept between runs, and tested in each."""
    kept = platformdirs.user_cache_path("corral-tests") / "vulkan" / "engines" / "gpu" / "builds"
    path = copy_home(home, tmp_path_factory.mktemp("vulkan") / "home")
    if kept.exists():
        shutil.copytree(kept, path / "engines" / "gpu" / "builds", symlinks=True)
    (driver,) = sdk.glob("share/vulkan/icd.d/lvp_icd*.json")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CORRAL_HOME", str(path))
        patch.delenv("GGML_DISABLE_VULKAN")
        patch.setenv("VULKAN_SDK", str(sdk))
        patch.setenv("VK_ICD_FILENAMES", str(driver))
        # Only when it is named does ggml take a software driver.
        patch.setenv("GGML_VK_VISIBLE_DEVICES", "0")
        assert "with vulkan-source" in succeeding("engine", "install", "vulkan").stderr
        if not kept.exists():
            shutil.copytree(path / "engines" / "gpu" / "builds", kept, symlinks=True)
        yield path
