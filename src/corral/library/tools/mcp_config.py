"""The `mcpServers` JSON that MCP's clients share."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import pydantic
from pydantic import AliasChoices, Field

from corral.core.checks.validation import explain
from corral.core.errors import InvalidSetting
from corral.core.util.text import decode

_VARIABLE = re.compile(r"\$\{(?:env:)?(\w+)(?::-([^}]*))?\}")


class Entry(pydantic.BaseModel, coerce_numbers_to_str=True):
    """Each client adds keys of its own, which are passed over."""

    command: str = ""
    args: list[str] = Field(default_factory=list)
    env: dict[str, str] = Field(default_factory=dict)
    cwd: str | None = None
    url: str = Field("", validation_alias=AliasChoices("url", "serverUrl", "httpUrl"))
    headers: dict[str, str] = Field(default_factory=dict)
    type: Literal["", "stdio", "http", "streamable-http", "streamableHttp", "sse"] = ""
    allowed: list[str] = Field(
        default_factory=list, validation_alias=AliasChoices("alwaysAllow", "autoApprove")
    )
    disabled_tools: list[str] = Field(default_factory=list, alias="disabledTools")


def read_servers(given: str | os.PathLike[str] | Mapping[str, Any]) -> dict[str, Entry]:
    """Those that are not disabled, by name."""
    where = "The MCP configuration" if isinstance(given, Mapping) else os.fspath(given)
    try:
        if not isinstance(document := given, Mapping):
            document = json.loads(decode(Path(where).expanduser().read_bytes()))
    except OSError as error:
        raise InvalidSetting(f"Cannot read {where[:200]}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise InvalidSetting(f"{where} is not valid JSON: {error}.") from None
    match document:
        # VS Code has the second spelling.
        case {"mcpServers": {**servers}} | {"servers": {**servers}}:
            return {
                str(name): _entry(fields, f"{where}, server {name}")
                for name, fields in servers.items()
                if not (isinstance(fields, Mapping) and fields.get("disabled"))
            }
    raise InvalidSetting(f'{where} should be like {{"mcpServers": {{"NAME": {{"command": …}}}}}}.')


def _entry(fields: object, where: str) -> Entry:
    try:
        entry = Entry.model_validate(_expanded(fields))
    except pydantic.ValidationError as error:
        raise InvalidSetting(f"{where}: {explain(error)[1]}") from None
    except KeyError as error:
        raise InvalidSetting(f"{where}: set the variable {error.args[0]}, which it uses.") from None
    if bool(entry.command) == bool(entry.url):
        raise InvalidSetting(f"{where}: it needs either a command or a url.")
    return entry


def _expanded(value: object) -> object:
    if isinstance(value, Mapping):
        return {key: _expanded(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return list(map(_expanded, value))
    if isinstance(value, str | os.PathLike):
        return _VARIABLE.sub(_variable, os.fspath(value))
    return value


def _variable(found: re.Match[str]) -> str:
    return os.environ[found[1]] if found[2] is None else os.environ.get(found[1]) or found[2]
