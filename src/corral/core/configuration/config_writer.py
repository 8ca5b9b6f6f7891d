"""Changes `config.toml`, and keeps the rest of it, comments included, as it was written."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import filelock
import tomlkit

from corral.core.configuration.config import FORMAT_VERSION, Config, checked, fault_in, spelling
from corral.core.configuration.settings import ModelSettings, Settings
from corral.core.errors import InvalidSetting
from corral.core.util import text
from corral.core.util.atomic import replace_file


def store_settings(home: Path, model: str | None, changes: Mapping[str, str]) -> None:
    """Set values as typed on a command line, for one model or for all. An empty one is removed."""
    values = {key: _typed(key, value, model) if value else None for key, value in changes.items()}
    home.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(home / "config.lock"):
        # A file that is already broken is reported by its line, not overwritten.
        path = Config(home, environ={}).path
        document = tomlkit.parse(text.decode_settings(path.read_bytes()) if path.exists() else "")
        document.setdefault(spelling(document, "version"), FORMAT_VERSION)
        table: Any = document
        if model:
            models = document.setdefault(spelling(document, "models"), tomlkit.table(True))
            name = next((name for name in models if name.lower() == model.lower()), model)
            table = models.setdefault(name, tomlkit.table())
        for key, value in values.items():
            if value is None:
                table.pop(spelling(table, key), None)
            else:
                table[spelling(table, key)] = value
        replace_file(path.resolve(), tomlkit.dumps(document).encode())


def _typed(key: str, typed: str, model: str | None) -> Any:
    value: Any = typed
    if key in ("stop", "logit_bias") and typed.startswith(("[", "{")):
        try:
            value = json.loads(typed)
        except ValueError:
            value = typed
    if fault := fault_in(key, value, per_model=model is not None):
        raise InvalidSetting(fault)
    shape: type[Settings | ModelSettings] = (
        Settings if key in Settings.model_fields else ModelSettings
    )
    parsed = getattr(checked(shape, {key: value}), key)
    if key == "adapters":
        return [f"{_existing(key, path)}={scale}" for path, scale in parsed]
    if isinstance(parsed, Path) or (key == "template" and "{" not in typed):
        return _existing(key, Path(parsed))
    if key == "draft" and Path(parsed).exists():
        return _existing(key, Path(parsed))
    if isinstance(parsed, dict):
        return {str(token): bias for token, bias in parsed.items()}
    # Durations and sizes read best as they were typed.
    if isinstance(parsed, int | float) and not isinstance(parsed, bool):
        return parsed if math.isfinite(parsed) and not typed[-1].isalpha() else typed
    return list(parsed) if isinstance(parsed, tuple) else parsed


def _existing(key: str, path: Path) -> str:
    if not path.expanduser().exists():
        raise InvalidSetting(f"{key}: {path} does not exist.")
    return str(path.expanduser().absolute())
