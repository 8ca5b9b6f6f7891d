"""What `corral engine` reports."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import Any

from corral.core.configuration.settings import Settings
from corral.core.errors import EngineError
from corral.engine.builds import background
from corral.engine.builds.binaries import program_of
from corral.engine.builds.engine import Engine
from corral.engine.builds.engines import Engines
from corral.engine.builds.probe import Probe, list_devices, probe_wheel
from corral.engine.builds.wheel import examine_wheel
from corral.engine.kernels.build import cannot_load
from corral.planner.hybrid_cpus import performance_cores
from corral.store.local.files import used_bytes


def report(home: Path, settings: Settings) -> dict[str, Any]:
    engines, native = Engines(home, settings), settings.native
    # A driver may have been installed since the last look.
    cpu_only = examine_wheel(home, again=True).cpu_only
    chain = engines.chain()
    first, probe, problem = chain[0], Probe((), (), (), False), None
    try:
        if first.program:
            first = engines.binaries.current(first)
            probe = Probe(list_devices(program_of(first)), (), (), first.has_llguidance)
        else:
            probe = probe_wheel(first.kernels, first.build)
    except EngineError as error:
        problem = error.cause
    if any(engine.kernels for engine in chain):
        kernels = "native, built for this CPU"
    elif not native:
        kernels = "stock (the setting `native` is off)"
    elif obstacle := cannot_load():
        kernels = f"stock (no native ones: {obstacle})"
    elif update := background.progress_of(engines.kernels.folder):
        kernels = f"stock (native ones are {background.describe(update)})"
    elif not cpu_only:
        kernels = "stock (the installed wheel is a GPU build)"
    elif failure := engines.kernels.failure:
        kernels = f"stock (no native ones: {failure})"
    elif first.program:
        kernels = "stock for the fallback (`corral engine tune` builds native ones)"
    else:
        kernels = "stock (the first run builds native ones, as does `corral engine tune`)"
    sees_gpu = any(device.kind in ("gpu", "igpu") for device in probe.devices)
    return {
        "engine": first.name,
        "version": first.version,
        "program": first.program,
        "problem": problem,
        "chain": [engine.name for engine in chain],
        "kernels": kernels,
        "own_kernels": {
            operation: sorted(kinds)
            for operation in ("attention", "matmul", "convolution", "delta_net")
            for engine in chain
            if (kinds := engine.types_of(operation))
        },
        "hooks": [library.stem for library in first.hooks],
        "hooks_left_out": engines.hooks.failures(first),
        "threads": performance_cores(),
        **asdict(probe),
        "binaries": [
            {
                "name": binary.name,
                "version": binary.version,
                "program": binary.program,
                "disk_bytes": used_bytes(engines.binaries.folder(binary.name)),
            }
            for binary in engines.binaries.all()
        ],
        "disk_bytes": used_bytes(home / "engines"),
        "advice": None if sees_gpu else unused_gpu(engines, first),
        "gpus": [asdict(card) | {"summary": str(card)} for card in engines.gpu.cards],
        "gpu_build": first.build and first.build.name,
    }


def unused_gpu(engines: Engines, engine: Engine) -> str | None:
    """For an engine that lists no GPU: a sentence about one that this machine has."""
    if not engines.gpu.cards:
        return None
    if engine.program:
        cause = f"the chosen engine `{engine.name}` cannot use it. See `corral engine use`"
    elif engine.may_use_gpus:
        cause = "its engine does not find it. `corral engine install` tests that again"
    else:
        cause = engines.gpu.why_none()
    return f"The {engines.gpu.cards[0].model} is not used: {cause}."
