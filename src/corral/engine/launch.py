"""Everything that a worker is started with, and how the engine spells it."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from corral.core.settings import LoadSettings
from corral.gguf.header import Header
from corral.gguf.traits import mode_of
from corral.planner.plan import Plan


@dataclass(frozen=True, slots=True)
class Files:
    """What a worker loads, with the model's own files and the settings already merged."""

    weights: Path
    header: Header
    template: str | None = None
    projector: Path | None = None
    adapters: tuple[tuple[Path, float], ...] = ()


@dataclass(frozen=True, slots=True)
class Launch:
    files: Files
    settings: LoadSettings
    plan: Plan


def wheel_params(launch: Launch, host: str, key: str, slot_folder: Path) -> dict[str, Any]:
    """Attributes of xllamacpp's `CommonParams`, as `child.py` takes them."""
    files, plan = launch.files, launch.plan
    params: dict[str, Any] = {
        "model.path": str(files.weights),
        "hostnames": [host],
        "api_keys": [key],
        "ui": False,
        "offline": True,
        "verbosity": 2,
        "warmup": False,
        "fit_params": False,
        "n_ctx": plan.context * plan.slots,
        "n_parallel": plan.slots,
        "n_batch": plan.batch,
        "n_ubatch": plan.batch,
        "cpuparams.n_threads": plan.threads,
        "cpuparams_batch.n_threads": plan.threads,
        # Each slot owns its share, so requests that each fit cannot overflow together.
        "kv_unified": False,
        # The engine's own cache in RAM is outside any plan, and mixes up adapters.
        "cache_ram_mib": 0,
        "cache_idle_slots": False,
        "slot_save_path": f"{slot_folder}/",
        "embedding": mode_of(files.header) != "generate",
        "lora_adapters": [{"adapter": str(path), "scale": s} for path, s in files.adapters],
    }
    if mode_of(files.header) == "rerank":
        params["pooling_type"] = {"enum": "llama_pooling_type", "member": "LLAMA_POOLING_TYPE_RANK"}
    if files.template:
        params["chat_template"] = files.template
    if files.projector:
        params["mmproj.path"] = str(files.projector)
    return params
