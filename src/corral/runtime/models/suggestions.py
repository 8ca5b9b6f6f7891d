"""A good model for each job, among those that this machine runs well."""

from __future__ import annotations

from dataclasses import dataclass

from corral.planner.machine import Machine
from corral.runtime.models.sizing import Sizing

# No header is at hand, so these stand in for a plan. A model takes this many times its files, with
# its KV cache and scratch.
_OVERHEAD = 1.2
# The rest of the RAM is for the user's other programs.
_SHARE_OF_RAM = 0.75


@dataclass(frozen=True, slots=True)
class Suggestion:
    job: str
    """One of `chat`, `code`, `quick`, `embed` and `rerank`."""
    reference: str
    about: str
    download_bytes: int
    """Roughly, with its projector and draft head."""


@dataclass(frozen=True, slots=True)
class _Candidate:
    reference: str
    about: str
    gigabytes: float
    needs_gpu: bool = False
    """Each token takes so many of its weights that a CPU writes more slowly than people read."""

    @property
    def download_bytes(self) -> int:
        return round(self.gigabytes * 1e9)


_QWEN_27B = _Candidate(
    "unsloth/Qwen3.8-27B-GGUF", "Very capable; reasons, uses tools, sees images", 18.8, True
)
_QWEN_35B = _Candidate(
    "unsloth/Qwen3.6-35B-A3B-GGUF", "Good with code and tools, and fast for its size", 23.0
)
_GEMMA_26B = _Candidate(
    "unsloth/gemma-4-26B-A4B-it-GGUF", "Writes well, sees images, and is fast for its size", 18.6
)
_GPT_OSS = _Candidate("ggml-org/gpt-oss-20b-GGUF", "Reasons and uses tools; text only", 12.1)
_GEMMA_12B = _Candidate(
    "unsloth/gemma-4-12b-it-GGUF", "Writes well in many languages, and sees images", 7.8, True
)
_QWEN_9B = _Candidate("unsloth/Qwen3.5-9B-GGUF", "Reasons, uses tools and sees images", 6.6, True)
_QWEN_4B = _Candidate("unsloth/Qwen3.5-4B-GGUF", "Small; reasons, uses tools, sees images", 3.4)
_QWEN_2B = _Candidate("unsloth/Qwen3.5-2B-GGUF", "Small and fast, for simple tasks", 1.9)
_QWEN_TINY = _Candidate("unsloth/Qwen3.5-0.8B-GGUF", "Tiny and fast, but often wrong", 0.74)

# For each job, the best comes first.
_BY_JOB = {
    "chat": (_QWEN_27B, _GEMMA_26B, _GEMMA_12B, _QWEN_9B, _QWEN_4B, _QWEN_2B, _QWEN_TINY),
    "code": (_QWEN_27B, _QWEN_35B, _GPT_OSS, _QWEN_9B, _QWEN_4B),
    "quick": (_QWEN_2B, _QWEN_TINY),
    "embed": (
        _Candidate("Qwen/Qwen3-Embedding-0.6B-GGUF", "Vectors for many languages and code", 0.64),
        _Candidate("sentence-transformers/all-MiniLM-L6-v2", "Vectors for short English", 0.09),
    ),
    "rerank": (
        _Candidate("ggml-org/Qwen3-Reranker-0.6B-Q8_0-GGUF", "Sorts results by relevance", 0.64),
        _Candidate("cross-encoder/ms-marco-MiniLM-L6-v2", "Sorts short English results", 0.09),
    ),
}


def suggest(sizing: Sizing) -> list[Suggestion]:
    """One for each job that the machine has the memory for. Blocks, but uses no network."""
    return suggest_for(sizing.whole_machine())


def suggest_for(machine: Machine) -> list[Suggestion]:
    suggestions = []
    for job, candidates in _BY_JOB.items():
        if best := next((each for each in candidates if _runs_well(each, machine)), None):
            suggestions.append(Suggestion(job, best.reference, best.about, best.download_bytes))
    return suggestions


def _runs_well(candidate: _Candidate, machine: Machine) -> bool:
    ram = machine.ram_bytes * _SHARE_OF_RAM
    vram = sum(gpu.free_bytes for gpu in machine.gpus if not gpu.unified)
    unified = min(sum(gpu.free_bytes for gpu in machine.gpus if gpu.unified), ram)
    room = max(vram, unified) if candidate.needs_gpu else vram + ram
    return candidate.download_bytes * _OVERHEAD <= room
