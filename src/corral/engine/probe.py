"""Asks an engine what it runs on."""

from __future__ import annotations

import json
import os
import re
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from corral.core.errors import EngineError

CHILD_COMMAND = (sys.executable, "-P", str(Path(__file__).with_name("child.py")))


@dataclass(frozen=True, slots=True)
class Device:
    name: str
    description: str
    kind: str
    """`cpu`, `gpu`, `igpu` (it shares the CPU's memory) or `accel`."""
    free_bytes: int
    total_bytes: int


@dataclass(frozen=True, slots=True)
class Probe:
    devices: tuple[Device, ...]
    backends: tuple[str, ...]
    features: tuple[str, ...]

    @property
    def cpu_only(self) -> bool:
        return self.backends == ("CPU",) and all(d.kind == "cpu" for d in self.devices)


def probe_wheel(kernels: Path | None) -> Probe:
    try:
        child = subprocess.run(
            CHILD_COMMAND,
            input=order(kernels),
            env=child_environment(),
            capture_output=True,
            timeout=120,
        )
    except subprocess.TimeoutExpired:
        raise EngineError("The engine did not list its devices within two minutes.") from None
    if child.returncode:
        log = "\n".join(child.stderr.decode(errors="replace").splitlines()[-10:])
        raise EngineError(f"The engine {describe_exit(child.returncode)} as it started.", log)
    answer = json.loads(child.stdout)
    return Probe(
        tuple(Device(**device) for device in answer["devices"]),
        tuple(re.findall(r"(\w+) : ", answer["system"])),
        tuple(re.findall(r"(\w+) = 1\b", answer["system"].rpartition("CPU : ")[2])),
    )


def order(kernels: Path | None, **fields: Any) -> bytes:
    """The line that tells `child.py` what to do."""
    fields |= {"parent": os.getpid(), "kernels": kernels and str(kernels)}
    return json.dumps(fields).encode() + b"\n"


def child_environment() -> dict[str, str]:
    # LLAMA_* variables would change the engine behind the plan's back, and on an abort ggml
    # would attach a debugger.
    kept = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")}
    # OpenMP's default is to spin for milliseconds at each of a token's hundreds of barriers. That
    # is ruinous as soon as anything else wants a core, another worker included.
    return {"GOMP_SPINCOUNT": "1000"} | kept | {"GGML_NO_BACKTRACE": "1"}


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    names = {member.value: member.name for member in signal.Signals}
    return f"was killed by {names.get(-code, f'signal {-code}')}"
