"""Every setting, with its type and range. `config.py` decides where a value comes from."""

from __future__ import annotations

import math
import re
from pathlib import Path
from typing import Annotated, Any, Literal

import durationpy
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from corral.core.types.reasoning import Reasoning, parse_reasoning
from corral.core.types.sampling import Integer, Number, Sampling
from corral.core.util.units import GIB, MIB


def parse_duration(value: Any) -> float:
    """Seconds, from a number or from text such as `90s` or `1h30m`. Negative means forever."""
    text = str(value).strip().lower()
    try:
        seconds = (
            durationpy.from_str(text.replace(" ", "")).total_seconds()
            if text.endswith(tuple("smhd"))
            else float(text.replace("forever", "inf"))
        )
    except ValueError:
        seconds = math.nan
    if math.isnan(seconds):
        raise ValueError("should be seconds, a duration such as 10m or 1h30m, or forever")
    return math.inf if seconds < 0 else seconds


def _size(value: Any) -> Any:
    """Not pydantic's `ByteSize`, which ignores what it cannot read: `1,5GB` is one byte to it."""
    if not isinstance(value, str):
        return value
    found = re.fullmatch(r"(\d+\.?\d*)\s*(?:([kmgt])(i?b)?|b)?", value.strip().lower())
    if not found:
        raise ValueError("should be a size such as 512MiB or 8GB")
    base = 1000 if found[3] == "b" else 1024
    return int(float(found[1]) * base ** " kmgt".index(found[2] or " "))


def _tokens(value: Any) -> Any:
    if isinstance(value, str) and re.fullmatch(r"\d+[kK]", value.strip()):
        return int(value.strip()[:-1]) * 1024
    return value


def _split(value: Any) -> Any:
    if isinstance(value, str):
        return [item.strip() for item in value.split(",") if item.strip()]
    return [value] if isinstance(value, Path) else value


def _lower(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def _address(value: Any) -> Any:
    if isinstance(value, str) and not re.fullmatch(r"https?://\S+", value := value.strip(), re.I):
        raise ValueError("should be an address that starts with http:// or https://")
    return value


def _path_as_text(value: Any) -> Any:
    return str(value) if isinstance(value, Path) else value


def _adapters(value: Any) -> Any:
    """Reads `a.gguf,b.gguf=0.5`, a list of such items, or a mapping from path to scale."""
    if isinstance(value, dict):
        return list(value.items())
    items = _split(value)
    if not isinstance(items, list | tuple):
        return items
    pairs = []
    for item in items:
        scaled = re.fullmatch(r"(.+)=(-?[\d.]+)", item) if isinstance(item, str) else None
        pairs.append(
            scaled.groups() if scaled else (item, 1) if isinstance(item, str | Path) else item
        )
    return pairs


Duration = Annotated[float, BeforeValidator(parse_duration)]
Size = Annotated[Integer, BeforeValidator(_size), Field(ge=0)]
Tokens = Annotated[Integer, BeforeValidator(_tokens)]
Text = Annotated[str, BeforeValidator(_path_as_text), Field(min_length=1)]
Address = Annotated[str, BeforeValidator(_address)]
Key = Annotated[str, Field(pattern=r"^[!-~]+$")]
Words = Annotated[tuple[str, ...], BeforeValidator(_split)]
Shares = Annotated[tuple[Annotated[Number, Field(ge=0)], ...], BeforeValidator(_split)]
Adapters = Annotated[tuple[tuple[Path, Number], ...], BeforeValidator(_adapters)]
KvType = Annotated[
    Literal["f32", "f16", "bf16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0"], BeforeValidator(_lower)
]
Numa = Annotated[Literal["distribute", "isolate", "numactl"], BeforeValidator(_lower)]


class LoadSettings(BaseModel):
    """What shapes a model's worker. A field left at None is planned."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    ctx: Tokens | None = Field(default=None, ge=16, le=2**24)
    slots: Integer | None = Field(default=None, ge=1, le=256)
    batch: Tokens | None = Field(default=None, ge=32, le=2**16)
    threads: Integer | None = Field(default=None, ge=1, le=512)
    gpu_layers: Integer | None = Field(default=None, ge=0)
    main_gpu: Integer | None = Field(default=None, ge=0)
    tensor_split: Shares | None = Field(default=None, min_length=1, max_length=16)
    moe_cache_size: Size | None = None
    kv_type: KvType | None = None
    flash_attention: bool | None = None
    mmap: bool | None = None
    mlock: bool | None = None
    numa: Numa | None = None
    rope_base: Number | None = Field(default=None, gt=0)
    rope_scale: Number | None = Field(default=None, ge=1, le=1024)
    adapters: Adapters = ()
    projector: Path | None = None
    template: Text | None = None
    draft: Text | None = None
    speculate: bool | None = None


class ModelSettings(LoadSettings, Sampling):
    """All that can be set for one model: how it loads, how long it stays, how it samples."""

    keep_alive: Duration = 300.0
    truncate: bool = False
    reasoning: Annotated[Reasoning, BeforeValidator(parse_reasoning)] | None = None

    @property
    def load(self) -> LoadSettings:
        return LoadSettings.model_construct(
            **{name: getattr(self, name) for name in LoadSettings.model_fields}
        )


class Settings(BaseModel):
    """What holds for a whole Corral process."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    native: bool = True
    gpu_install: bool = True
    gpu_mirror: Address = "https://xorbitsai.github.io/xllamacpp/whl"
    host: str = "127.0.0.1"
    port: Integer = Field(default=11434, ge=0, le=65535)
    api_key: Annotated[tuple[Key, ...], BeforeValidator(_split)] = Field(default=(), repr=False)
    no_auth: bool = False
    server: Address | None = None
    tls_cert: Path | None = None
    tls_key: Path | None = None
    allow_origins: Words = ()
    allow_hosts: Words = ()
    max_body: Size = 96 * MIB
    client_timeout: Duration = Field(default=60.0, gt=0, lt=1e6)
    heartbeat: Duration = Field(default=10.0, gt=0, lt=1e6)
    strict: bool = False
    log_prompts: bool = False
    import_ollama: bool = True
    drain_timeout: Duration = 30.0
    stall_timeout: Duration = Field(default=300.0, gt=0)
    memory_limit: Size | None = None
    max_models: Integer | None = Field(default=None, ge=1)
    max_queue: Integer = Field(default=512, ge=1)
    cache_size: Size = 10 * GIB
    cache_ram: Size | None = None
    response_quota: Size = GIB
    download_limit: Size | None = None
    download_timeout: Duration = Field(default=30.0, gt=0, lt=1e6)
    ollama_registry: str = "registry.ollama.ai"
    fetch_images: bool = False
    image_folder: Path | None = None
