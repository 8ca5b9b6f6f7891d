"""Builds Corral's GPU engine and the baseline from one archive of their source, with no network."""

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass

import psutil

from benchmarks import tools
from corral.core.configuration.config import Config
from corral.core.util.progress import silent
from corral.engine.builds import forecast
from corral.engine.builds.engines import Engines
from corral.engine.builds.setup import tune
from corral.engine.gpu.assembly import assemble
from corral.engine.gpu.hardware import find_cards
from corral.engine.gpu.recipes import System, backends_for, recipes_for
from corral.engine.kernels.toolchain import c_compiler
from corral.library.bars import Bars
from corral.store.downloads import engine_source
from tests.engine.gpu import rpc
from tests.store.mocks import mock
from tests.support.helpers import free_port

ARCHIVE = tools.CACHE / f"xllamacpp-{engine_source.VERSION}.tar.gz"


@dataclass(frozen=True)
class Setup:
    name: str
    preload: os.PathLike
    """Makes the baseline load the backend that Corral has."""
    used_bytes: Callable[[], int]
    baseline_flags: Callable[[], list[str]]
    """They name the GPUs, so that the baseline fails rather than run on the CPU."""


def fetch_archive():
    ARCHIVE.parent.mkdir(parents=True, exist_ok=True)
    engine_source.download_archive(ARCHIVE, silent)


@contextlib.contextmanager
def engines_from(archive, *, stand_in):
    """With `stand_in`, ggml's RPC servers on this CPU take the GPU's place."""
    pages = {"/xllamacpp/": f'<a href="/{ARCHIVE.name}">{ARCHIVE.name}</a>'.encode()}

    def answer(request):
        return 200, {"Content-Type": "text/html"}, pages.get(request.path) or archive.read_bytes()

    with mock(answer) as (host, _), contextlib.ExitStack() as stack, Bars() as bars:
        os.environ["PIP_INDEX_URL"] = f"http://{host}"
        tools.native("llama-server")
        config = Config()
        engines = Engines(config.home, config.settings)
        tune(engines, bars)
        yield (_on_rpc(stack, engines, config, bars) if stand_in else _on_gpu(engines, bars))


def _on_gpu(engines, bars):
    cards, system = engines.gpu.cards, System.here(has_compiler=True)
    recipes = (r for each in backends_for(cards) for r in recipes_for(each, cards, system))
    if not (recipe := next((r for r in recipes if r.target and not r.compiler), None)):
        sys.exit("This needs a GPU and its toolkit. --tiny runs without either.")

    def used_bytes():
        return -sum(card.free_bytes or 0 for card in find_cards())

    preload = _loader_of(_installed(engines, recipe, bars))
    flags = ["--device", ",".join(gpu.name for gpu in forecast.expected_gpus(engines))]
    return Setup(str(cards[0]), preload, used_bytes, lambda: flags)


def _on_rpc(stack, engines, config, bars):
    plugin = assemble(rpc.recipe([]), engines.gpu.root, config.settings, bars).plugin

    def start():
        kernels = engines.kernels.library.parent
        return stack.enter_context(rpc.serving(free_port(), kernels, plugin))

    server = start()
    engines.gpu.path.unlink(missing_ok=True)
    _installed(engines, rpc.recipe([server]), bars)
    resident = psutil.Process(server.process.pid).memory_info

    def flags():
        return ["--rpc", start().address, "--device", "RPC0"]

    return Setup("RPC", _loader_of(plugin), lambda: resident().rss, flags)


def _loader_of(plugin):
    """A llama-server that was built for the CPU alone looks for no other backend."""
    code = f"""void *ggml_backend_load(const char *);
    __attribute__((constructor)) static void load(void) {{
        ggml_backend_load({json.dumps(str(plugin), ensure_ascii=False)});
    }}"""
    ggml, path = tools.native("libggml.so"), plugin.with_name("libloader.so")
    command = [*c_compiler(), "-shared", "-fPIC", "-xc", "-", "-xnone", ggml, "-o", path]
    subprocess.run([*command, f"-Wl,-rpath,{ggml.parent}"], input=code.encode(), check=True)
    return path


def _installed(engines, recipe, bars):
    engines.gpu.finish([recipe], bars)
    if not (build := engines.gpu.record.build):
        sys.exit(f"No GPU engine: {engines.gpu.why_none()}.")
    return build.plugin
