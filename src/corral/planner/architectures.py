"""What the engine knows of each architecture's memory, and its header does not say.

The rows follow `src/models/` and `llama_model::create_memory` in llama.cpp, and
`tests/planner/test_caches.py` checks every one against the engine. An architecture with no row
caches every token's keys and values in every layer, whatever window its header names.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, slots=True)
class Window:
    """Which layers see only the latest tokens, unless the header lists them."""

    period: int = 0
    """One layer in this many sees the whole context. With 0, none does."""
    whole_first: bool = False
    """That layer is the first of its group, and not the last."""
    default: int = 0
    """The window where the header names none."""
    fixed: int = 0
    """The window, whatever size the header names."""
    only_with_layers: int = 0
    """A model of any other depth has no window."""


@dataclass(frozen=True, slots=True)
class Recurrence:
    state: Literal["ssm", "shortconv", "kda", "lightning", "wkv"]
    layers: Literal["all", "beside attention", "no heads", "no heads or feed-forward", "interval"]
    interval: int = 0
    """One layer in this many attends, unless the header says otherwise."""


@dataclass(frozen=True, slots=True)
class Indexer:
    """Sparse attention keeps a second, small cache, by which it picks the tokens to attend to."""

    layers: Literal["all", "listed", "after the dense ones"] = "all"
    keys: int = 1
    """For each token."""
    in_mtp: bool = False


@dataclass(frozen=True, slots=True)
class Architecture:
    window: Window | None = None
    recurrence: Recurrence | None = None
    indexer: Indexer | None = None
    latent: bool = False
    """Its values are read out of the cached keys, if the header gives the lengths for that."""
    compresses: bool = False
    """Each slot has its own window, and its own summaries of the tokens before that."""
    cache_owners: int | None = None
    """Later layers read the caches of this many first ones."""
    shares_caches: bool = False
    """The same, for as many last layers as the header says."""
    loops: bool = False
    """Its layers run several times, with a cache for each pass."""
    has_router: bool = False
    """It adds one layer of one head."""
    caches_mtp: bool = False
    """Its own cache has room for the MTP layers too, though it never uses that."""
    rolls_back: bool = False
    """Beside a draft head, it keeps its state after each drafted token."""


_MAMBA = Architecture(recurrence=Recurrence("ssm", "all"))
_RWKV = Architecture(recurrence=Recurrence("wkv", "all"))
_MAMBA_HYBRID = Architecture(recurrence=Recurrence("ssm", "no heads"))
_NEMOTRON = Architecture(recurrence=Recurrence("ssm", "no heads or feed-forward"), rolls_back=True)
_DELTA_NET = Recurrence("ssm", "interval", 4)
_QWEN_HYBRID = Architecture(recurrence=_DELTA_NET, rolls_back=True)
_KDA = Recurrence("kda", "no heads")
_SHORTCONV = Recurrence("shortconv", "no heads")
_LATENT = Architecture(latent=True)
_LISTED_WINDOW = Architecture(Window())
# Encoders and diffusion models read all of a text at once.
_UNCACHED = (
    *("bert", "eurobert", "jina-bert-v2", "jina-bert-v3", "modern-bert", "neo-bert", "nomic-bert"),
    *("nomic-bert-moe", "gemma-embedding", "gemma-embedding2", "clef"),
    *("dream", "llada", "llada-moe", "rnd1"),
)

ARCHITECTURES = dict.fromkeys(_UNCACHED, Architecture(cache_owners=0)) | {
    # Sliding windows. Llama 4 attends in chunks, for which the engine keeps as much.
    "afmoe": Architecture(Window(4)),
    "cohere2": Architecture(Window(4)),
    "cohere2moe": Architecture(Window(4, whole_first=True)),
    "dflash": _LISTED_WINDOW,
    "exaone-moe": Architecture(Window(4)),
    "exaone4": Architecture(Window(4, default=4096, only_with_layers=64)),
    "gemma2": Architecture(Window(2, default=4096)),
    "gemma3": Architecture(Window(6)),
    "gemma3n": Architecture(Window(5), cache_owners=20),
    "gemma4": Architecture(Window(), shares_caches=True),
    "gemma4-assistant": Architecture(Window(), cache_owners=0),
    "gpt-oss": Architecture(Window(2)),
    "granite_swa": _LISTED_WINDOW,
    "laguna": Architecture(Window(4, whole_first=True)),
    "llama4": Architecture(Window(4, default=8192, fixed=8192)),
    "maple": _LISTED_WINDOW,
    "mellum": Architecture(Window(4)),
    "mimo2": _LISTED_WINDOW,
    "muse-glimmer": Architecture(Window(4)),
    "olmo2": Architecture(Window(4)),
    "plamo3": Architecture(Window(8)),
    "smallthinker": Architecture(Window(4, whole_first=True, fixed=4096)),
    "spark2_5": _LISTED_WINDOW,
    "step35": _LISTED_WINDOW,
    # Latent and sparse attention.
    "deepseek2": _LATENT,
    "deepseek32": Architecture(indexer=Indexer(), latent=True),
    "deepseek4": Architecture(Window(), compresses=True, rolls_back=True),
    "dots3note": Architecture(Window(), indexer=Indexer("listed"), latent=True),
    "glm-dsa": Architecture(indexer=Indexer("listed"), latent=True),
    "hy_v4": Architecture(indexer=Indexer("listed"), latent=True),
    "minimax-m3": Architecture(indexer=Indexer("after the dense ones")),
    "mistral4": _LATENT,
    # Recurrent.
    "arwkv7": _RWKV,
    "mamba": _MAMBA,
    "mamba2": _MAMBA,
    "rwkv6": _RWKV,
    "rwkv6qwen2": _RWKV,
    "rwkv7": _RWKV,
    # Hybrids.
    "bailingmoe3": Architecture(recurrence=_KDA, latent=True, caches_mtp=True, rolls_back=True),
    "falcon-h1": Architecture(recurrence=Recurrence("ssm", "beside attention")),
    "glm5-next": Architecture(
        recurrence=_KDA, indexer=Indexer("listed", 3, in_mtp=True), latent=True, rolls_back=True
    ),
    "granitehybrid": _MAMBA_HYBRID,
    "jamba": _MAMBA_HYBRID,
    "kimi-k3": Architecture(recurrence=_KDA, latent=True, rolls_back=True),
    "kimi-linear": Architecture(recurrence=_KDA, latent=True),
    "lfm2": Architecture(Window(), _SHORTCONV, rolls_back=True),
    "lfm2moe": Architecture(recurrence=_SHORTCONV, rolls_back=True),
    "minimax-01": Architecture(recurrence=Recurrence("lightning", "interval", 8)),
    "nemotron_h": _NEMOTRON,
    "nemotron_h_moe": _NEMOTRON,
    "plamo2": _MAMBA_HYBRID,
    "qwen35": _QWEN_HYBRID,
    "qwen35moe": _QWEN_HYBRID,
    "qwen3next": Architecture(recurrence=_DELTA_NET),
    "qwen4exp": Architecture(
        recurrence=_DELTA_NET, indexer=Indexer(keys=2, in_mtp=True), rolls_back=True
    ),
    # More layers than the file has.
    "graniteswitch": Architecture(has_router=True),
    "nanbeige": Architecture(loops=True),
}
