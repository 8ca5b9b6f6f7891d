"""Takes over from Ollama: its variables become defaults, and its models are adopted."""

from __future__ import annotations

import contextlib
import json
import logging
import os
from typing import Any
from urllib.parse import urlsplit

from corral.core.config import Config
from corral.core.errors import CorralError, InvalidSetting
from corral.core.home import replace_file
from corral.core.settings import Settings, parse_duration
from corral.store import imports, making
from corral.store.store import Store

log = logging.getLogger("corral.server")

_PORTS = {"http": 80, "https": 443}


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


def adopt_ollamas_models(config: Config, store: Store) -> None:
    """Each is offered once, so one that the user removes here stays removed."""
    try:
        _adopt_unseen(config, store)
    except (OSError, CorralError) as error:
        log.warning("Ollama's models could not be adopted: %s", error)


def _adopt_unseen(config: Config, store: Store) -> None:
    record, seen = config.home / "ollama-seen.json", set[str]()
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        seen = set(json.loads(record.read_bytes())["names"])
    found = (model for place in imports.ollamas_places() for model in imports.find_models(place))
    if not (new := [model for model in found if model.name not in seen]):
        return
    for model in new:
        try:
            if adopted := making.adopt(store, model):
                log.info("Adopted %s from Ollama.", adopted.name)
        except CorralError as error:
            log.warning("Left out Ollama's %s: %s", model.name, error)
    names = sorted(seen | {model.name for model in new})
    replace_file(record, json.dumps({"version": 1, "names": names}).encode())


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip().strip("\"'")
