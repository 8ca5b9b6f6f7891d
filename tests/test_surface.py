"""What is public, pinned so that no change goes unnoticed. `make records` rewrites the record.

What leaves it needs an upgrade step in CHANGELOG.md.
"""

import dataclasses
import inspect
import re
import typing

import pydantic
import typer

import corral
from corral import cli
from corral.core.configuration.config import NAMES
from corral.library import options
from corral.library.tools.loop import ActOptions
from corral.server.http.routes import DIALECTS
from tests.support.helpers import DATA

RECORD = DATA / "surface.txt"


def signature(name, function):
    yield name
    for at, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.name != "self" and parameter.kind is not parameter.VAR_KEYWORD:
            place = "*" if parameter.kind is parameter.KEYWORD_ONLY else at
            default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
            yield f"{name} {place}:{parameter.name}{default}"


def library():
    for name in corral.__all__:
        item = getattr(corral, name)
        if not isinstance(item, type):
            yield from signature(name, item)
        elif issubclass(item, Exception):
            yield from (f"{name} is {base.__name__}" for base in item.__mro__[1:-3] or [Exception])
        else:
            fields = dataclasses.fields(item) if dataclasses.is_dataclass(item) else ()
            members = vars(item) | {field.name: None for field in fields}
            for key, member in members.items():
                if not key.startswith("_"):
                    full = f"{name}.{key}"
                    yield from signature(full, member) if callable(member) else [full]
    for shape in (options.LoadOptions, options.ChatOptions, options.CompleteOptions, ActOptions):
        yield from (f"{shape.__name__} {key}" for key in shape.__annotations__)


def commands(command, name):
    yield name
    for parameter in command.params:
        yield from (f"{name} {flag}" for flag in parameter.opts if flag.startswith("-"))
    for key, inner in getattr(command, "commands", {}).items():
        yield from commands(inner, f"{name} {key}")


def fields(annotation, start):
    for inner in typing.get_args(annotation):
        yield from fields(inner, start)
    if isinstance(annotation, type) and issubclass(annotation, pydantic.BaseModel):
        annotation.model_rebuild()
        yield from (f"{start}{key}" for key in (*annotation.IGNORED, *annotation.ONLY))
        for key, field in annotation.model_fields.items():
            yield (name := f"{start}{field.alias or key}")
            yield from fields(field.annotation, f"{name}.")


def routes():
    for dialect in DIALECTS:
        first_paths = {}
        for route in dialect.routes:
            yield (name := f"{dialect.name} {route.method} {route.path}")
            if first_paths.setdefault(route.shape, name) == name:
                yield from fields(route.shape, f"{name} ")


def surface():
    settings = (f"setting {name}" for name in NAMES)
    return {*library(), *commands(typer.main.get_command(cli.app), "corral"), *settings, *routes()}


def test_the_surface_is_as_on_record():
    assert sorted(surface() ^ set(RECORD.read_text().splitlines())) == []


def test_the_manual_names_all_of_the_library_and_every_setting():
    """Commands have their generated page, and routes have /openapi.json."""
    manual = "".join(path.read_text() for path in (DATA.parents[1] / "docs").glob("*.md"))
    code = re.findall(r"```.*?```|`[^`]+`", manual, re.S)
    entries = (re.sub(r"^\w+Options|=.*| is .*", "", entry) for entry in (*library(), *NAMES))
    names = set(re.findall(r"[A-Za-z]\w*", " ".join(entries)))
    # What comes first in a call needs no name.
    names -= {"prompt", "prompts", "documents", "query", "continuations", "function", "value"}
    assert sorted(names - set(re.findall(r"\w+", " ".join(code)))) == []


if __name__ == "__main__":
    RECORD.write_text("\n".join(sorted(surface())) + "\n")
