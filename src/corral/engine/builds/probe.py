"""Asks an engine what it runs on."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
import subprocess
import sys
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from corral.core.errors import EngineError
from corral.engine.builds.engine import GpuBuild
from corral.engine.process.exits import describe_exit

CHILD_COMMAND = (sys.executable, "-P", str(Path(__file__).parents[1] / "process" / "child.py"))


@dataclass(frozen=True, slots=True)
class Device:
    name: str
    description: str
    kind: str
    """`cpu`, `gpu`, `igpu` (it shares the CPU's memory) or `accel`."""
    free_bytes: int
    total_bytes: int
    pci_address: str = ""


@dataclass(frozen=True, slots=True)
class Probe:
    devices: tuple[Device, ...]
    backends: tuple[str, ...]
    features: tuple[str, ...]
    has_llguidance: bool

    @property
    def cpu_only(self) -> bool:
        return self.backends == ("CPU",) and all(d.kind == "cpu" for d in self.devices)


def usable_gpus(devices: Sequence[Device]) -> list[Device]:
    """Like llama.cpp, use an integrated GPU only where there is no other."""
    return [d for d in devices if d.kind == "gpu"] or [d for d in devices if d.kind == "igpu"]


def probe_wheel(kernels: Path | None, build: GpuBuild | None = None) -> Probe:
    answer = json.loads(_ask("The engine", CHILD_COMMAND, order(kernels, build)).stdout)
    return Probe(
        tuple(Device(**device) for device in answer["devices"]),
        tuple(re.findall(r"(\w+) : ", answer["system"])),
        tuple(re.findall(r"(\w+) = 1\b", answer["system"].rpartition("CPU : ")[2])),
        answer["llguidance"],
    )


def list_devices(program: Path) -> tuple[Device, ...]:
    """A binary's devices, other than the CPU. It does not say which GPUs are integrated."""
    listing = _say(program, "--list-devices").rpartition("Available devices:")[2]
    rows = re.findall(r"^ +(\S+): (.*) \((\d+) MiB, (\d+) MiB free\)", listing, re.M)
    return tuple(
        # Libraries such as BLAS are listed too, with no memory.
        Device(name, text, "gpu" if int(total) else "accel", int(free) << 20, int(total) << 20)
        for name, text, total, free in rows
    )


def read_version(program: Path) -> str:
    found = re.search(r"^version: (.+)", _say(program, "--version"), re.M)
    if not found:
        raise EngineError(f"{program} is not llama.cpp's `llama-server`: it gives no version.")
    return found[1].strip()


def read_flags(program: Path) -> frozenset[str]:
    lines = _say(program, "--help").splitlines()
    heads = (
        re.match(r"(?:--?[\w.-]+,? *)*", line) for line in lines if "has been removed" not in line
    )
    return frozenset(flag for head in heads if head for flag in re.findall(r"--[\w.-]+", head[0]))


def identify(program: Path) -> str:
    """Changes with a binary, and with the libraries beside it, which hold most of its code."""
    real = Path(os.path.realpath(program))
    folders = (real.parent, real.parent.parent / "lib")
    names = ("libllama*", "libggml*", "libmtmd*")
    libraries = sorted(path for folder in folders for name in names for path in folder.glob(name))
    return f"binary-{stamp([real, *libraries])}"


def stamp(paths: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for path in paths:
        with contextlib.suppress(OSError):
            status = path.stat()
            digest.update(f"{path.name!a} {status.st_size} {status.st_mtime_ns}\n".encode())
    return digest.hexdigest()[:16]


def _say(program: Path, flag: str) -> str:
    done = _ask(str(program), (str(program), flag), b"")
    return (done.stderr + b"\n" + done.stdout).decode(errors="replace")


def _ask(who: str, command: Sequence[str], question: bytes) -> subprocess.CompletedProcess[bytes]:
    try:
        child = subprocess.run(
            command, input=question, env=child_environment(), capture_output=True, timeout=120
        )
    except subprocess.TimeoutExpired:
        raise EngineError(f"{who} did not describe itself within two minutes.") from None
    except OSError as error:
        raise EngineError(f"{who} cannot be run: {error.strerror}.") from None
    if child.returncode:
        log = "\n".join(child.stderr.decode(errors="replace").splitlines()[-10:])
        if said := re.search(r"^E start: (.*)", log, re.M):
            raise EngineError(f"{who} cannot start: {said[1]}")
        raise EngineError(f"{who} {describe_exit(child.returncode)} as it started.", log)
    return child


def order(kernels: Path | None, build: GpuBuild | None = None, **fields: Any) -> bytes:
    """The line that tells `child.py` what to do."""
    fields |= {"parent": os.getpid(), "kernels": kernels, "build": asdict(build) if build else {}}
    return json.dumps(fields, default=os.fspath).encode() + b"\n"


def child_environment(*, gpus: bool = True) -> dict[str, str]:
    # LLAMA_* variables would change the engine behind the plan's back, and on an abort ggml
    # would attach a debugger.
    kept = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")}
    if not gpus:
        # Merely starting a GPU's driver takes its memory, and crashes if the driver is broken.
        kept |= {"CUDA_VISIBLE_DEVICES": "-1", "HIP_VISIBLE_DEVICES": "-1"}
        kept |= {"GGML_DISABLE_VULKAN": "1"}
    # OpenMP's default is to spin for milliseconds at each of a token's hundreds of barriers. That
    # is ruinous as soon as anything else wants a core, another worker included.
    return {"GOMP_SPINCOUNT": "1000"} | kept | {"GGML_NO_BACKTRACE": "1"}
