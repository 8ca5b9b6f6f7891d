"""Where settings come from: an argument, then a `CORRAL_*` variable, then `config.toml`."""

from __future__ import annotations

import logging
import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from corral.core.checks.validation import M, explain
from corral.core.configuration.home import find_home
from corral.core.configuration.settings import ModelSettings, Settings
from corral.core.errors import InvalidSetting
from corral.core.util import text

log = logging.getLogger("corral")

FORMAT_VERSION = 1
NAMES = (*Settings.model_fields, *ModelSettings.model_fields)


def normal_key(key: str) -> str:
    return key.strip().lower().replace("-", "_")


def checked(shape: type[M], values: Mapping[str, Any]) -> M:
    try:
        return shape.model_validate(values)
    except ValidationError as error:
        raise InvalidSetting(explain(error, shape.model_fields)[1]) from None


class Config:
    """One home's settings. The file is read again whenever it changes."""

    def __init__(
        self,
        home: Path | None = None,
        flags: Mapping[str, Any] | None = None,
        environ: Mapping[str, str] = os.environ,
    ) -> None:
        self.home = home or find_home()
        self.path = self.home / "config.toml"
        self._above = _read_environment(environ) | _given(flags or {})
        self._stamp: tuple[int, ...] | None = None
        self._shared: dict[str, Any] = {}
        self._by_model: dict[str, dict[str, Any]] = {}
        self._fault: str | None = None
        self._read()
        self.settings = checked(Settings, _only(Settings, self._shared | self._above))

    def for_model(
        self,
        name: str,
        overrides: Mapping[str, Any] | None = None,
        packaged: Mapping[str, Any] | None = None,
    ) -> ModelSettings:
        """`overrides` outrank everything; `packaged` came with the model and outranks nothing."""
        values = dict(packaged or {}) | self.in_force(name) | _given(overrides or {})
        return checked(ModelSettings, values)

    def in_force(self, model: str | None) -> dict[str, Any]:
        """The values that are set, as they were written: for one model, or for all."""
        self._refresh()
        values = self._shared | self._by_model.get((model or "").lower(), {}) | self._above
        return _only(ModelSettings, values) if model is not None else values

    def _refresh(self) -> None:
        """A slip in the file stops a process from starting, but not one that runs."""
        try:
            self._read()
        except InvalidSetting as error:
            if str(error) != self._fault:
                self._fault = str(error)
                log.warning("%s. The last good settings stay in force.", self._fault.rstrip("."))

    def _read(self) -> None:
        try:
            status = self.path.stat()
            stamp = (status.st_mtime_ns, status.st_size, status.st_ino)
            if stamp != self._stamp:
                content = self.path.read_bytes()
                self._stamp, self._fault = stamp, None
                self._shared, self._by_model = _parse(text.decode_settings(content), self.home)
        except (FileNotFoundError, NotADirectoryError):
            self._shared, self._by_model, self._stamp = {}, {}, None
        except OSError as error:
            raise InvalidSetting(f"Cannot read {self.path}: {error.strerror}.") from None
        # The second is for a path under the home of a user who does not exist.
        except (ValueError, RuntimeError) as error:
            raise InvalidSetting(f"{self.path}: {error}") from None


def _given(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def _only(shape: type[M], values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key in shape.model_fields}


def fault_in(key: str, value: Any, *, per_model: bool = False) -> str | None:
    shape = Settings if key in Settings.model_fields else ModelSettings
    if per_model and shape is Settings:
        return f"{key} holds for all models, so it belongs above the first [models] table."
    try:
        shape.model_validate({key: value})
    except ValidationError as error:
        return explain(error, NAMES)[1]
    return None


def _read_environment(environ: Mapping[str, str]) -> dict[str, Any]:
    values = {}
    for key in NAMES:
        variable = f"CORRAL_{key.upper()}"
        value = environ.get(variable, "")
        # Kubernetes sets CORRAL_PORT to such an address beside any service named corral.
        if not value or value.startswith("tcp://"):
            continue
        if fault := fault_in(key, value):
            raise InvalidSetting(f"{variable}: {fault}")
        values[key] = value
    return values


def _parse(source: str, home: Path) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
    document = tomllib.loads(source)
    version = document.pop(spelling(document, "version"), FORMAT_VERSION)
    if version not in (FORMAT_VERSION, str(FORMAT_VERSION)):
        raise ValueError(f"version is {version!r}; this Corral reads version {FORMAT_VERSION}.")
    models = document.pop(spelling(document, "models"), {})
    if not isinstance(models, dict) or not all(isinstance(t, dict) for t in models.values()):
        raise ValueError('each model needs a table of its own, headed [models."NAME"].')

    def table(entries: dict[str, Any], model: str | None) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for written, value in entries.items():
            key = normal_key(written)
            fault = fault_in(key, value, per_model=model is not None)
            if fault or key in values:
                line = _line_of(source, written, model)
                raise ValueError(f"line {line}: {fault or f'{key} is set twice.'}")
            values[key] = _anchored(key, value, home)
        return values

    return table(document, None), {name.lower(): table(t, name) for name, t in models.items()}


def spelling(document: Mapping[str, Any], key: str) -> str:
    return next((written for written in document if normal_key(written) == key), key)


def _anchored(key: str, value: Any, home: Path) -> Any:
    """A relative path in the file starts at the file, not at wherever Corral was started."""
    if key in ("projector", "image_folder", "tls_cert", "tls_key"):
        return home / Path(value).expanduser()
    if key == "adapters":
        adapters = ModelSettings.model_validate({key: value}).adapters
        return [f"{home / path.expanduser()}={scale:f}" for path, scale in adapters]
    if key == "template" and "{" not in value:
        return str(home / Path(value).expanduser())
    return value


def _line_of(source: str, key: str, model: str | None) -> int:
    heading = re.search(rf"^\s*\[.*{re.escape(model)}.*\]", source, re.M) if model else None
    entry = re.compile(rf"""^[ \t\[]*["']?{re.escape(key)}["']?[ \t]*[=.\]]""", re.M)
    found = entry.search(source, heading.end() if heading else 0)
    return source.count("\n", 0, found.start() if found else max(source.find(key), 0)) + 1
