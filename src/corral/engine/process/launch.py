"""Everything that a worker is started with, and how the engine spells it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from corral.core.configuration.settings import LoadSettings
from corral.core.errors import EngineError
from corral.engine.builds.engine import Engine
from corral.gguf.header import Header
from corral.gguf.traits import mode_of
from corral.planner import defaults
from corral.planner.estimate import sampled_rows
from corral.planner.plan import Plan

# A binary's flags and their values. None is for a flag that takes no value.
Flags: TypeAlias = dict[str, object]

OLDEST_BINARY = "b9222"
# A later release that drops one of these still serves correctly.
_DISPENSABLE = {"--no-ui", "--offline", "--verbosity", "--log-prefix", "--no-warmup"}

_MAX_DEVICES = 128
_ALL_LAYERS = 9999
_EXPERTS = r"\.ffn_(up|down|gate|gate_up)_(ch|)exps"
_NGRAM_KEY, _NGRAM_DRAFT = 4, defaults.DRAFT_TOKENS


@dataclass(frozen=True, slots=True)
class Files:
    """What a worker loads, with the model's own files and the settings already merged."""

    weights: Path
    header: Header
    template: str | None = None
    projector: Path | None = None
    adapters: tuple[tuple[Path, float], ...] = ()
    draft: Path | None = None
    """A draft model, or a draft head."""
    stamps: tuple[tuple[int, ...], ...] = ()
    """They change whenever the projector or an adapter does."""


@dataclass(frozen=True, slots=True)
class Launch:
    files: Files
    settings: LoadSettings
    plan: Plan
    stall_seconds: float = math.inf
    """The setting `stall_timeout`, which also bounds how long a load may do nothing."""

    @property
    def has_draft_cache(self) -> bool:
        """Whether a draft model or head keeps a cache of its own, which no saved slot holds."""
        return self.plan.speculates and bool(self.files.draft or self.plan.draft_head)


@dataclass(frozen=True, slots=True)
class Endpoint:
    """Where one worker listens and keeps its files, and the names of the plan's GPUs."""

    host: str
    key: str
    private_folder: Path
    slot_folder: Path
    gpus: tuple[str, ...] = ()


class Option(NamedTuple):
    """One row of the table: attributes of the wheel's `CommonParams`, and a binary's flags."""

    params: dict[str, Any]
    flags: Flags


def wheel_params(launch: Launch, endpoint: Endpoint) -> dict[str, Any]:
    """As `child.py` takes them."""
    return {k: v for option in _options(launch, endpoint) for k, v in option.params.items()}


def binary_command(engine: Engine, launch: Launch, endpoint: Endpoint) -> list[str]:
    """The command line. Writes the files that it names into the private folder."""
    flags = {k: v for option in _options(launch, endpoint) for k, v in option.flags.items()}
    if "--load-mode" not in engine.flags:
        # The oldest release that Corral supports has these in its place.
        ways = str(flags.pop("--load-mode")).split("+")
        flags |= dict.fromkeys(
            ["--no-mmap"] * ("mmap" not in ways) + ["--mlock"] * ("mlock" in ways)
        )
    check_flags(engine, flags.keys() - _DISPENSABLE)
    command = [str(engine.program)]
    for flag, value in flags.items():
        if flag in engine.flags:
            command += [flag] if value is None else [flag, str(value)]
    # Anyone can read a command line, and an argument's length is limited.
    (endpoint.private_folder / "key").write_text(f"{endpoint.key}\n")
    (endpoint.private_folder / "template").write_bytes((launch.files.template or "").encode())
    for at, (path, _) in enumerate(launch.files.adapters):
        (endpoint.private_folder / f"adapter-{at}").symlink_to(path.absolute())
    return command


def check_flags(engine: Engine, needed: Set[str]) -> None:
    if lacking := ", ".join(sorted(needed - engine.flags)):
        raise EngineError(
            f"The engine `{engine.name}` has no {lacking}. Corral needs a `llama-server` of "
            f"release {OLDEST_BINARY} or later. To do without: corral engine use builtin"
        )


def _options(launch: Launch, endpoint: Endpoint) -> Iterator[Option]:
    yield from _serving(launch.plan, endpoint)
    yield from _files(launch.files, endpoint.private_folder)
    yield from _memory(launch.plan, launch.settings)
    yield from _placement(launch.plan, launch.settings, endpoint.gpus)
    yield from _rope(launch.settings, launch.files.header)
    if launch.plan.speculates:
        yield from _speculation(launch, endpoint.gpus)


def _serving(plan: Plan, endpoint: Endpoint) -> Iterator[Option]:
    yield Option({"hostnames": [endpoint.host]}, {"--host": endpoint.host})
    yield Option({"api_keys": [endpoint.key]}, {"--api-key-file": endpoint.private_folder / "key"})
    folder = f"{endpoint.slot_folder}/"
    yield Option({"slot_save_path": folder}, {"--slot-save-path": folder})
    yield Option({"use_jinja": True}, {"--jinja": None})
    yield Option({"ui": False}, {"--no-ui": None})
    yield Option({"offline": True}, {"--offline": None})
    yield Option({"verbosity": 2}, {"--verbosity": 2, "--log-prefix": None})
    yield Option({"warmup": False}, {"--no-warmup": None})
    yield Option({"fit_params": False}, {"--fit": "off"})
    yield Option({"ctx_shift": False}, {"--no-context-shift": None})
    # Each slot streams, while other calls tokenize and render.
    threads = plan.slots + 4
    yield Option({"n_threads_http": threads}, {"--threads-http": threads})
    # With a cache for each slot, every gap among the busy ones costs a pass over the weights.
    yield Option({"kv_unified": True}, {"--kv-unified": None})
    # The engine's own cache in RAM is outside any plan, and mixes up adapters.
    yield Option({"cache_ram_mib": 0}, {"--cache-ram": 0})
    yield Option({"cache_idle_slots": False}, {"--no-cache-idle-slots": None})


def _files(files: Files, private: Path) -> Iterator[Option]:
    yield Option({"model.path": str(files.weights)}, {"--model": files.weights})
    if (mode := mode_of(files.header)) != "generate":
        yield Option({"embedding": True}, {"--embedding": None})
    if mode == "rerank":
        rank = _enum("llama_pooling_type", "rank")
        yield Option({"pooling_type": rank}, {"--pooling": "rank"})
    if files.template:
        flags: Flags = {"--chat-template-file": private / "template"}
        yield Option({"chat_template": files.template}, flags)
    if projector := files.projector:
        yield Option({"mmproj.path": str(projector)}, {"--mmproj": projector})
    if files.adapters:
        adapters = [{"adapter": str(path), "scale": scale} for path, scale in files.adapters]
        # Through links, since the flag cannot take a path with a colon or a comma.
        links = (f"{private}/adapter-{at}:{s}" for at, (_, s) in enumerate(files.adapters))
        yield Option({"lora_adapters": adapters}, {"--lora-scaled": ",".join(links)})


def _memory(plan: Plan, settings: LoadSettings) -> Iterator[Option]:
    context, batch, threads = plan.tokens, plan.batch, plan.threads
    yield Option({"n_ctx": context}, {"--ctx-size": context})
    yield Option({"n_parallel": plan.slots}, {"--parallel": plan.slots})
    # The engine aborts if the drafts of all slots overflow a batch.
    whole = max(batch, sampled_rows(plan.slots, plan.speculates))
    yield Option({"n_batch": whole}, {"--batch-size": whole})
    yield Option({"n_ubatch": batch}, {"--ubatch-size": batch})
    # A binary's other thread counts follow this one.
    owners = ("cpuparams", "cpuparams_batch")
    counts = {f"{of}{o}.n_threads": threads for of in ("", "speculative.draft.") for o in owners}
    yield Option(counts, {"--threads": threads})
    kept = plan.checkpoints
    yield Option({"n_ctx_checkpoints": kept}, {"--ctx-checkpoints": kept})
    kind = _enum("ggml_type", plan.kv_type)
    yield Option(
        {"cache_type_k": kind, "cache_type_v": kind},
        {"--cache-type-k": plan.kv_type, "--cache-type-v": plan.kv_type},
    )
    flash = plan.flash_attention
    yield Option(
        {"flash_attn_type": _enum("llama_flash_attn_type", "enabled" if flash else "disabled")},
        {"--flash-attn": "on" if flash else "off"},
    )
    ways = ["mmap"] * plan.mmap + ["mlock"] * bool(settings.mlock) or ["none"]
    yield Option(
        {"load_mode": _enum("llama_load_mode", "_".join(ways))},
        {"--load-mode": "+".join(ways)},
    )
    if not plan.repacks:
        yield Option({"no_extra_bufts": True}, {"--no-repack": None})
    if numa := settings.numa:
        yield Option({"numa": _enum("ggml_numa_strategy", numa)}, {"--numa": numa})


def _placement(plan: Plan, settings: LoadSettings, gpus: Sequence[str]) -> Iterator[Option]:
    layers, alone = plan.gpu_layers, _enum("llama_split_mode", "none")
    yield Option({"n_gpu_layers": layers}, {"--gpu-layers": layers})
    if not layers:
        yield Option({"mmproj_use_gpu": False}, {"--no-mmproj-offload": None})
        # Even with no layers, the engine would give a GPU large batches.
        yield Option({"split_mode": alone, "main_gpu": -1}, {"--device": "none"})
        return
    # Named, a GPU that has gone fails the load. Otherwise the CPU would take its place in silence.
    # The wheel has no such parameter, so `child.py` checks the names itself.
    yield Option({"gpus": list(gpus)}, {"--device": ",".join(gpus) or "none"})
    shares = list(plan.tensor_split)
    if sum(map(bool, shares)) > 1:
        padded = shares + [0.0] * (_MAX_DEVICES - len(shares))
        flags: Flags = {"--tensor-split": ",".join(map(str, shares))}
        yield Option({"tensor_split": padded}, flags)
    else:
        # Otherwise the engine opens every GPU, which costs memory on each.
        yield Option({"split_mode": alone}, {"--split-mode": "none"})
    yield Option({"main_gpu": plan.main_gpu}, {"--main-gpu": plan.main_gpu})
    if count := plan.cpu_expert_layers:
        overrides = ",".join(rf"blk\.{layer}{_EXPERTS}=CPU" for layer in range(count))
        yield Option({"tensor_buft_overrides": overrides}, {"--n-cpu-moe": count})
        if cache := (settings.moe_cache_size or 0) >> 20:
            yield Option({"moe_cache_size": cache << 20}, {"--moe-cache-mib": cache})


def _rope(settings: LoadSettings, header: Header) -> Iterator[Option]:
    if base := settings.rope_base:
        yield Option({"rope_freq_base": base}, {"--rope-freq-base": base})
    if scale := settings.rope_scale:
        # Only with YaRN does the engine let a slot grow past the trained length.
        yarn = _enum("llama_rope_scaling_type", "yarn")
        trained = header.get("rope.scaling.original_context_length") or header.get("context_length")
        flags: Flags = {"--rope-scaling": "yarn", "--rope-scale": scale}
        if trained:
            # Older releases must be told the new length.
            length = f"{header.architecture}.context_length=int:{int(trained * scale)}"
            flags |= {"--yarn-orig-ctx": trained, "--override-kv": length}
        yield Option({"rope_scaling_type": yarn, "rope_freq_scale": 1 / scale}, flags)


def _speculation(launch: Launch, gpus: Sequence[str]) -> Iterator[Option]:
    draft, head = launch.files.draft, launch.plan.draft_head
    if draft:
        layers = _ALL_LAYERS if launch.plan.gpu_layers else 0
        yield Option(
            {
                "speculative.draft.mparams.path": str(draft),
                "speculative.draft.n_gpu_layers": layers,
            },
            {
                "--model-draft": draft,
                "--gpu-layers-draft": layers,
                "--device-draft": ",".join(gpus) or "none",
            },
        )
    ngram = {
        "speculative.ngram_simple.size_n": _NGRAM_KEY,
        "speculative.ngram_simple.size_m": _NGRAM_DRAFT,
    }
    ngram_flags: Flags = {
        "--spec-ngram-simple-size-n": _NGRAM_KEY,
        "--spec-ngram-simple-size-m": _NGRAM_DRAFT,
    }
    length = {"speculative.draft.n_max": defaults.HEAD_TOKENS}
    length_flags: Flags = {"--spec-draft-n-max": defaults.HEAD_TOKENS}
    if head:
        # The engine asks the head only where the text does not repeat itself.
        params, flags = _draft_types("ngram-simple", f"draft-{head}")
        yield Option(params | ngram | length, flags | ngram_flags | length_flags)
    elif draft:
        params, flags = _draft_types("draft-simple")
        yield Option(params | length, flags | length_flags)
    else:
        params, flags = _draft_types("ngram-simple")
        yield Option(params | ngram, flags | ngram_flags)


def _draft_types(*names: str) -> tuple[dict[str, Any], Flags]:
    members = [_enum("common_speculative_type", name.replace("-", "_")) for name in names]
    return {"speculative.types": members}, {"--spec-type": ",".join(names)}


def _enum(kind: str, member: str) -> dict[str, str]:
    return {"enum": kind, "member": f"{kind}_{member}".upper()}
