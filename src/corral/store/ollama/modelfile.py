"""Reads and writes Modelfiles."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from corral.core.checks.validation import suggest
from corral.core.errors import InvalidRequest, Unsupported
from corral.core.util import text
from corral.core.util.units import MIB
from corral.store.local.package import Package
from corral.store.ollama.options import as_options, read_options
from corral.store.ollama.templates.choice import Prompting, is_jinja

_INSTRUCTIONS = (
    *("FROM", "PARAMETER", "SYSTEM", "ADAPTER", "MESSAGE", "LICENSE"),
    *("TEMPLATE", "RENDERER", "PARSER"),
)
_FREE_TEXT = ("SYSTEM", "MESSAGE", "LICENSE", "TEMPLATE")
_ROLES = ("system", "user", "assistant")
_MOST_BYTES = 8 * MIB
_GAP = re.compile(r"(?:\s|#.*)*")
_WORD = re.compile(r"(\S*)[^\S\n]*")
# A closing quote is the first that ends a line.
_QUOTED = re.compile(r'("""|"(?!""))(.*?)\1[^\S\n]*(?:\s#[^\n"]*)?$', re.DOTALL | re.MULTILINE)


@dataclass(frozen=True, slots=True)
class Modelfile:
    bases: tuple[str, ...] = ()
    """A reference, and perhaps the path of a projector after it."""
    adapters: tuple[Path, ...] = ()
    package: Package = Package()  # noqa: RUF009 - It is frozen.
    prompting: Prompting = Prompting()  # noqa: RUF009


def read_modelfile(path: Path) -> Modelfile:
    """Paths in it start at its own folder."""
    with path.open("rb") as file:
        content = file.read(_MOST_BYTES + 1)
    if content.startswith(b"GGUF") or len(content) > _MOST_BYTES:
        raise InvalidRequest(f"{path} is no Modelfile. To name a model's file, use: corral cp")
    try:
        return parse_modelfile(text.decode(content), path.absolute().parent)
    except ValueError as error:
        raise InvalidRequest(f"{path}: {error}") from None


def parse_modelfile(source: str, folder: Path) -> Modelfile:
    found = Modelfile()
    for line, instruction, key, value in _statements(source):
        try:
            found = _apply(found, instruction, key, value, folder)
        except InvalidRequest as error:
            raise InvalidRequest(f"line {line}: {error}") from None
    if not found.bases:
        raise InvalidRequest("it has no FROM line, which names the model to start from.")
    return found


def check_role(role: str) -> str:
    if role.lower() not in _ROLES:
        raise InvalidRequest(f"A message's role should be {', '.join(_ROLES)}, not {role[:50]!r}.")
    return role.lower()


def format_modelfile(name: str, package: Package) -> str:
    lines = [f"FROM {name}"]
    lines += [f"TEMPLATE {_quoted(package.template)}"] if package.template else []
    lines += [f"SYSTEM {_quoted(package.system)}"] if package.system else []
    for key, value in parameters(package):
        lines.append(f"PARAMETER {key} {_quoted(value) if key == 'stop' else json.dumps(value)}")
    lines += [f"MESSAGE {role} {_quoted(content)}" for role, content in package.messages]
    lines += [f"LICENSE {_quoted(licence)}" for licence in package.licenses]
    return "\n".join(lines) + "\n"


def parameters(package: Package) -> Iterator[tuple[str, Any]]:
    """As a Modelfile lists them: each stop string alone."""
    for key, value in as_options(package).items():
        yield from ((key, each) for each in (value if isinstance(value, list | tuple) else [value]))


def _quoted(value: str) -> str:
    return f'"""{value}"""'


def _statements(source: str) -> Iterator[tuple[int, str, str, str]]:
    """Each one's line, instruction, key or role, and value."""
    at, counted, line = 0, 0, 1

    def take(pattern: re.Pattern[str]) -> re.Match[str] | None:
        nonlocal at
        found = pattern.match(source, at)
        at = found.end() if found else at
        return found

    while take(_GAP) and at < len(source) and (word := take(_WORD)):
        line, counted = line + source.count("\n", counted, word.start()), word.start()
        instruction = word[1].upper()
        key = found[1] if instruction in ("PARAMETER", "MESSAGE") and (found := take(_WORD)) else ""
        if source.startswith('"', at):
            if not (quoted := take(_QUOTED)):
                raise InvalidRequest(f"line {line}: the quote that opens here never closes.")
            value = quoted[2]
        else:
            rest = take(re.compile(".*"))
            value = rest[0].strip() if rest else ""
            # In free text, a # is a character like any other.
            if instruction not in _FREE_TEXT and key.lower() != "stop":
                value = re.sub(r"\s+#.*", "", value)
            if not value and instruction in _INSTRUCTIONS:
                raise InvalidRequest(
                    f"line {line}: {instruction} {key} lacks its value.".replace("  ", " ")
                )
        yield line, instruction, key.lower(), value


def _apply(found: Modelfile, instruction: str, key: str, value: str, folder: Path) -> Modelfile:
    package, prompting = found.package, found.prompting
    match instruction:
        case "FROM":
            return replace(found, bases=(*found.bases, _located(value, folder)))
        case "ADAPTER":
            if not (path := Path(_located(value, folder))).is_file():
                raise InvalidRequest(f"ADAPTER needs a GGUF file, and {value} is none.")
            return replace(found, adapters=(*found.adapters, path))
        case "PARAMETER":
            typed = [*package.settings.get(key, ()), value] if key == "stop" else _typed(value)
            package = read_options({key: typed}).over(package)
        case "SYSTEM":
            package = replace(package, system=value)
        case "TEMPLATE":
            jinja, go = (value, "") if is_jinja(value) else (None, value)
            package, prompting = replace(package, template=jinja), replace(prompting, template=go)
        case "RENDERER":
            prompting = replace(prompting, renderer=value.lower())
        case "PARSER":
            prompting = replace(prompting, parser=value.lower())
        case "MESSAGE":
            package = replace(package, messages=(*package.messages, (check_role(key), value)))
        case "LICENSE":
            package = replace(package, licenses=(*package.licenses, value))
        case "REQUIRES":
            pass  # A version of Ollama says nothing about the model.
        case "DRAFT":
            raise Unsupported("DRAFT cannot be honoured. Remove it, and use the setting `draft`.")
        case _:
            hint = suggest(instruction[:50], _INSTRUCTIONS)
            raise InvalidRequest(f"{instruction[:50]!r} is no instruction.{hint}")
    return replace(found, package=package, prompting=prompting)


def _located(value: str, folder: Path) -> str:
    """The path that `value` names, if it looks like one or there is one; or else `value`."""
    value = value.strip("'") if value.startswith("'") else value
    for spelling in (value, value.replace("\\", "/")):
        try:
            if (path := folder / Path(spelling).expanduser()).exists():
                return str(path)
        except (OSError, RuntimeError, ValueError):
            break
    if value.startswith((".", "/", "~")) or re.fullmatch(r"[^:]*\.gguf", value, re.IGNORECASE):
        raise InvalidRequest(f"there is no file {value[:300]}. A path starts at {folder}.")
    return value


def _typed(value: str) -> object:
    try:
        return json.loads(value.lower())
    except (ValueError, RecursionError):
        try:
            return float(value)
        except ValueError:
            return value
