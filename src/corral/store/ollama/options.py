"""Ollama's options, as a Modelfile, a registry and a request all spell them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from corral.core.checks import notices
from corral.core.checks.unknown_fields import pass_over
from corral.core.checks.validation import suggest
from corral.core.configuration.config import fault_in
from corral.core.errors import InvalidRequest, Unsupported
from corral.core.types.sampling import UNBOUNDED, llama_name
from corral.store.local.package import Package

_SAMPLING = (
    *("temperature", "top_k", "top_p", "min_p", "typical_p", "seed", "stop"),
    *("repetition_penalty", "frequency_penalty", "presence_penalty", "penalty_window"),
    *("mirostat", "mirostat_tau", "mirostat_eta"),
)
SETTINGS = {
    **{llama_name(name): name for name in _SAMPLING},
    "num_predict": "max_tokens",
    "num_batch": "batch",
    "num_thread": "threads",
    "num_gpu": "gpu_layers",
    "main_gpu": "main_gpu",
    "use_mmap": "mmap",
    "use_mlock": "mlock",
}
# These steer a context shift, which never happens here, or mean nothing even to Ollama.
_IDLE = {
    "num_keep",
    "penalize_newline",
    "f16_kv",
    "low_vram",
    "logits_all",
    "numa",
}
# The value at which each does nothing.
_ONLY = {"tfs_z": 1, "vocab_only": False, "embedding_only": False}
# The least value that does not stand for "choose for me".
_LEAST = {"seed": 0, "num_predict": 1, "num_gpu": 0, "num_thread": 1, "num_batch": 1, "main_gpu": 1}


def read_options(options: Mapping[str, Any]) -> Package:
    """A package that holds their settings and context. What cannot be honoured is refused."""
    settings, context = {}, 0
    for name, value in options.items():
        is_number = type(value) in (int, float)
        if _asks_nothing(name, value):
            continue
        if name == "num_ctx":
            if not is_number or abs(value) > 2**31:
                raise InvalidRequest(f"num_ctx should be a number, but is {value!r:.50}.", name)
            context = max(int(value), 0)
        elif name not in SETTINGS:
            hint = "" if name in _ONLY else suggest(name[:100], [*SETTINGS, "num_ctx"])
            raise Unsupported(f"The option {name[:100]} is not supported.{hint}", name)
        elif not (is_number and name in _LEAST and value < _LEAST[name]):
            if is_number and value < 0 and name in ("repeat_last_n", "top_k"):
                value = UNBOUNDED[SETTINGS[name]]
            value = _as_ollama_takes(name, value)
            if fault := fault_in(SETTINGS[name], value):
                raise InvalidRequest(fault.replace(SETTINGS[name], name, 1), name)
            settings[SETTINGS[name]] = value
    return Package(settings=settings, context=context)


def read_request_options(options: Mapping[str, Any], field: str) -> Package:
    """The same for those in a request's `field`, where a notice may name what is left out."""
    if not notices.lenient():
        return read_options(options)
    known = [*SETTINGS, "num_ctx"]
    for name, value in options.items():
        if name not in known and not _asks_nothing(name, value):
            pass_over(name, value, known, f"{field}.")
    return read_options({name: options[name] for name in known if name in options})


def _as_ollama_takes(name: str, value: Any) -> Any:
    """It checks no range, and its sampler treats a value beyond one as that range's end."""
    if name == "stop":
        return [stop for stop in value if stop != ""] if isinstance(value, list) else value or []
    if type(value) not in (int, float):
        return value
    if name in ("top_p", "min_p", "typical_p"):
        return min(max(value, 0), 1)
    return max(value, 0) if name == "temperature" else value


def _asks_nothing(name: str, value: object) -> bool:
    return value is None or name in _IDLE or (name in _ONLY and value == _ONLY[name])


def read_published_options(options: Mapping[str, Any]) -> Package:
    """The same for options that the user cannot mend: what is left out gets a note."""
    package, notes = Package(), []
    for name, value in options.items():
        try:
            package = read_options({name: value}).over(package)
        except InvalidRequest as error:
            notes.append(f"A parameter is left out: {error}")
    return Package(notes=tuple(notes)).over(package)


def as_options(package: Package) -> dict[str, Any]:
    names = {ours: theirs for theirs, ours in SETTINGS.items()}
    options = {names[name]: value for name, value in package.settings.items() if name in names}
    return options | ({"num_ctx": package.context} if package.context else {})
