"""Follows a recipe: unpacks the makers' wheel, or compiles a backend to plug into the usual one."""

from __future__ import annotations

import contextlib
import re
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from corral.core.configuration.settings import Settings
from corral.core.errors import EngineError
from corral.core.util.progress import Progress
from corral.engine.builds.engine import GpuBuild
from corral.engine.builds.probe import probe_wheel
from corral.engine.gpu.recipes import TITLES, Recipe
from corral.engine.kernels.build import compile_target
from corral.engine.kernels.toolchain import c_compiler
from corral.engine.kernels.tools import run_tool
from corral.store.downloads import engine_source
from corral.store.downloads.packages import Packages, package_index

# In the order in which they need each other.
_RUNTIME_LIBRARIES = ("cudart", "cublasLt", "cublas")


def assemble(recipe: Recipe, root: Path, settings: Settings, progress: Progress) -> GpuBuild:
    """Puts its files below `root`. Those that are there already are kept."""
    folder = root / "builds" / f"{engine_source.VERSION}-{recipe.name}"
    build = GpuBuild(recipe.name, recipe.backend)
    with Packages(root, settings) as packages:

        def runtime() -> Path:
            name = "-".join(recipe.runtime.values())
            return _unpacked(packages, recipe.runtime, root / "builds" / f"cuda-{name}", progress)

        if recipe.target:
            libraries = runtime() if recipe.runtime else None
            if not folder.exists():
                _compile(recipe, folder, packages, libraries, progress)
            return replace(
                build,
                libraries=_libraries_in(libraries) if libraries else (),
                plugin=folder / f"lib{recipe.target}.so",
                registrations=tuple(map(tuple, recipe.registrations)),
            )
        index = f"{settings.gpu_mirror.rstrip('/')}/{recipe.name}"
        wheel = _unpacked(packages, {"xllamacpp": engine_source.VERSION}, folder, progress, index)
        build = replace(build, wheel=wheel)
        if recipe.runtime and not _loads(build):
            return replace(build, libraries=_libraries_in(runtime()))
        return build


def _loads(build: GpuBuild) -> bool:
    """Only a try shows whether the system has the libraries, in versions that will do."""
    try:
        probe_wheel(None, build)
    except EngineError:
        return False
    return True


def _unpacked(
    packages: Packages, versions: dict[str, str], folder: Path, progress: Progress, index: str = ""
) -> Path:
    if not folder.exists():
        wheels = [packages.find(index or package_index(), *p) for p in versions.items()]
        with _drafted(folder) as draft:
            for wheel in wheels:
                packages.unpack(wheel, draft, progress)
    return folder


@contextlib.contextmanager
def _drafted(folder: Path) -> Iterator[Path]:
    """The folder appears whole or not at all."""
    draft = folder.with_name(f"{folder.name}.partial")
    shutil.rmtree(draft, ignore_errors=True)
    try:
        draft.mkdir(parents=True)
        yield draft
        draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _libraries_in(folder: Path) -> tuple[Path, ...]:
    files = sorted(folder.rglob("*"))
    return tuple(
        path
        for name in _RUNTIME_LIBRARIES
        for path in files
        if re.fullmatch(rf"lib{name}\.so\.\d+|{name}64_\d+\.dll", path.name)
    )


def _compile(
    recipe: Recipe, folder: Path, packages: Packages, runtime: Path | None, progress: Progress
) -> None:
    """A build that was interrupted goes on from its objects."""
    work = folder.with_name(f"{folder.name}.work")
    work.mkdir(parents=True, exist_ok=True)
    flags = ["-DGGML_NATIVE=OFF", "-DGGML_BACKEND_DL=ON", *recipe.flags]
    try:
        if recipe.compiler and runtime:
            compiler = _unpacked(packages, recipe.compiler, work / "compiler", progress)
            flags += _toolkit_flags(compiler, runtime)
        tree = engine_source.fetch_source(work, progress)
        label = f"Building the {TITLES.get(recipe.backend, recipe.backend)} engine"
        compile_target(tree, work / "build", progress, recipe.target, *flags, label=label).rename(
            folder
        )
    except Exception:
        shutil.rmtree(work, ignore_errors=True)
        raise
    shutil.rmtree(work, ignore_errors=True)


def _toolkit_flags(compiler: Path, runtime: Path) -> list[str]:
    """Makes the packages look like an installed toolkit, and tells CMake of it."""
    toolkit = next(compiler.glob("nvidia/*/bin/nvcc")).parents[1]
    theirs = runtime / toolkit.relative_to(compiler)
    links = {toolkit / "lib64": toolkit / "lib"}
    for path in (*theirs.glob("include/*"), *theirs.glob("lib/*")):
        own = toolkit / path.relative_to(theirs)
        # The linker looks for names that have no version.
        links |= {own: path, own.with_name(re.sub(r"\.so\.\d+$", ".so", own.name)): path}
    (toolkit / "lib/stubs").mkdir(parents=True, exist_ok=True)
    for link, target in links.items():
        if not link.exists():
            link.symlink_to(target)
    # No package has the driver's library to link against, and its name is all that is needed.
    stub = ["-shared", "-Wl,-soname,libcuda.so.1", "-x", "c", "/dev/null"]
    run_tool([*c_compiler(), *stub, "-o", str(toolkit / "lib/stubs/libcuda.so")], "linking failed")
    return [
        f"-DCUDAToolkit_ROOT={toolkit}",
        f"-DCMAKE_CUDA_COMPILER={toolkit}/bin/nvcc",
        # A backend is a module to CMake, and would otherwise lose its link to the empty stub.
        "-DCMAKE_MODULE_LINKER_FLAGS=-Wl,--no-as-needed",
    ]
