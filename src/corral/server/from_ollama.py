"""Takes over from Ollama: its variables become defaults, and its models are adopted."""

from __future__ import annotations

import contextlib
import logging
import os
import shutil
import sys
import threading
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from corral.core.configuration.config import Config
from corral.core.configuration.settings import Settings, parse_duration
from corral.core.errors import CorralError, InvalidSetting, StorageError
from corral.core.util.progress import Progress, Update
from corral.core.util.records import read_record, write_record
from corral.core.util.units import GIB, format_bytes
from corral.store.local import creation, imports
from corral.store.ollama.layouts.plan import has_tensor
from corral.store.ollama.layouts.rewriting import read_any_layout
from corral.store.store import Store

log = logging.getLogger("corral.server")

_PORTS = {"http": 80, "https": 443}
_SEEN_VERSION = 2
# Nobody asked for these copies, so they leave this much of the disk free.
_SPARE_BYTES = 10 * GIB
# Version 1 of the record also lists the models that were refused for these signs of their layout.
_ONCE_REFUSED_ARCHITECTURES = ("gptoss", "qwen25vl", "glm4moelite")
_ONCE_REFUSED_TENSORS = r"^(v|a|mm|mtp|dense\.0|model\.vision_tower)\."
_ONCE_REFUSED_KEYS = ("rope.global.freq_base", "rope.scaling.beta_fast", "ssm.v_head_reordered")


@dataclass(frozen=True, slots=True)
class _Seen:
    names: list[str]
    version: int = _SEEN_VERSION


class _TakesLong(Exception):
    pass


def with_ollamas_defaults(settings: Settings) -> Settings:
    defaults: dict[str, Any] = {}
    given = settings.model_fields_set
    if (address := _variable("OLLAMA_HOST")) and not {"host", "port"} <= given:
        try:
            bare = f"[{address}]" if address.count(":") > 1 and "[" not in address else address
            url = urlsplit(address if "://" in address else f"//{bare}")
            defaults["port"] = url.port or _PORTS.get(url.scheme, settings.port)
            defaults["host"] = url.hostname or "0.0.0.0"
        except ValueError:
            raise InvalidSetting(f"OLLAMA_HOST should be host[:port], not {address!r}.") from None
        log.info("Taking the address from OLLAMA_HOST, except where --host or --port is set.")
    if origins := _variable("OLLAMA_ORIGINS"):
        defaults["allow_origins"] = tuple(origin.strip() for origin in origins.split(","))
    return settings.model_copy(update={k: v for k, v in defaults.items() if k not in given})


def ollamas_keep_alive() -> float | None:
    try:
        return parse_duration(text) if (text := _variable("OLLAMA_KEEP_ALIVE")) else None
    except ValueError as error:
        raise InvalidSetting(f"OLLAMA_KEEP_ALIVE {error}.") from None


def adopt_ollamas_models(config: Config, store: Store) -> threading.Thread:
    """Each is offered once, so one that the user removes here stays removed.

    Rewriting takes minutes, so the thread that is returned does it while the server runs.
    """
    record, slow = config.home / "ollama-seen.json", []
    try:
        seen = _read_seen(record, store)
        for found in _ollamas_models():
            try:
                if found.name not in seen:
                    _adopt(store, found, _refuse_to_wait, record, seen)
            except _TakesLong:
                slow.append(found)
    except (OSError, CorralError) as error:
        log.warning("Ollama's models could not be adopted: %s", error)

    def rewrite() -> None:
        try:
            for found in slow:
                log.info("Rewriting Ollama's %s for llama.cpp, in the background.", found.name)
                _adopt(store, found, partial(_leave_room, store, set()), record, seen)
            _renew_stored(store)
        except (OSError, CorralError) as error:
            log.warning("Ollama's models could not be rewritten: %s", error)

    (thread := threading.Thread(target=rewrite, name="rewrite", daemon=True)).start()
    return thread


def _ollamas_models() -> list[imports.Found]:
    return [found for place in imports.ollamas_places() for found in imports.find_models(place)]


def _adopt(
    store: Store, found: imports.Found, progress: Progress, record: Path, seen: set[str]
) -> None:
    try:
        if adopted := creation.adopt(store, found, progress):
            log.info("Adopted %s from Ollama.", adopted.name)
    except CorralError as error:
        log.warning("Left out Ollama's %s: %s", found.name, error)
        if isinstance(error, StorageError):
            return  # There may be room next time.
    seen.add(found.name)
    write_record(record, _Seen(sorted(seen)))


def _renew_stored(store: Store) -> None:
    for model in store.models():
        try:
            if creation.renew(store, model, partial(_leave_room, store, set())) is not model:
                log.info("Rewrote %s from Ollama's layout.", model.name)
        except CorralError as error:
            log.warning("%s could not be rewritten from Ollama's layout: %s", model.name, error)


def _refuse_to_wait(update: Update) -> None:
    raise _TakesLong


def _leave_room(store: Store, begun: set[str], update: Update) -> None:
    if update.unit == "bytes" and update.total and update.label not in begun:
        begun.add(update.label)
        if shutil.disk_usage(store.disk.root).free - update.total < _SPARE_BYTES:
            raise StorageError(
                f"A copy of {format_bytes(update.total)} would leave under "
                f"{format_bytes(_SPARE_BYTES)} free. To make it anyway, run: corral import"
            )


def _read_seen(record: Path, store: Store) -> set[str]:
    stored = read_record(record, _Seen, version=sys.maxsize) or _Seen([])
    seen = set(stored.names)
    if stored.version >= _SEEN_VERSION:
        return seen
    # What version 1 adopted may gain a template or a rewrite, and what it refused may now run.
    return seen - {found.name for found in _ollamas_models() if not _was_removed(found, store)}


def _was_removed(found: imports.Found, store: Store) -> bool:
    """Whether version 1 would have adopted it, and yet it is not here."""
    with contextlib.suppress(CorralError, OSError):
        if not store.find(found.name, paths=False):
            header = read_any_layout(store.disk.path_of(found.read().layers[0]), found.name)
            return not (
                header.architecture in _ONCE_REFUSED_ARCHITECTURES
                or has_tensor(_ONCE_REFUSED_TENSORS)(header)
                or any(header.get(key) is not None for key in _ONCE_REFUSED_KEYS)
            )
    return False


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip().strip("\"'")
