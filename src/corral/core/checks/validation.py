"""Turns pydantic's findings into one line that names the field."""

from __future__ import annotations

import difflib
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, GetCoreSchemaHandler, ValidationError
from pydantic_core import CoreSchema

from corral.core.errors import InvalidRequest

M = TypeVar("M", bound=BaseModel)


class FailFast(BaseModel):
    """Stops at the first bad item of any list or mapping in it.

    pydantic would make a finding for each item, and again for each arm of a union.
    """

    model_config = ConfigDict(defer_build=True)

    @classmethod
    def __get_pydantic_core_schema__(
        cls, source: type[BaseModel], handler: GetCoreSchemaHandler, /
    ) -> CoreSchema:
        _fail_fast(schema := handler(source))
        return schema


def _fail_fast(node: object) -> None:
    if isinstance(node, list | tuple):
        for item in node:
            _fail_fast(item)
    elif isinstance(node, dict):
        is_schema = isinstance(node.get("type"), str)
        if node.get("type") in ("list", "tuple", "dict"):
            node["fail_fast"] = True
        _fail_fast([v for k, v in node.items() if not (is_schema and k in ("default", "metadata"))])


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence offering the nearest of `known`, or nothing if none is near."""
    nearest = difflib.get_close_matches(name[:200], list(known), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def explain(error: ValidationError, known: Iterable[str] = ()) -> tuple[str, str]:
    """The field at fault, and what is wrong with it."""
    # Each arm of a union reports its own failure; the one that got furthest is the one meant.
    finding = max(error.errors(), key=lambda found: _progress(found["loc"]))
    path = [str(part) for part in finding["loc"] if not _names_union_arm(part)]
    field = ".".join(path)
    if finding["type"] == "extra_forbidden":
        return field, f"{field} is not supported.{suggest(field, known)}"
    if finding["type"] == "missing":
        return field, f"{field} is required."
    problem = finding["msg"].removeprefix("Value error, ").removeprefix("Input ")
    subject = field or "The value"
    joint = " " if problem.startswith(("should", "must")) else ": "
    return field, f"{subject}{joint}{problem}, but is {reprlib.repr(finding['input'])}."


def _progress(place: tuple[str | int, ...]) -> tuple[int, list[int]]:
    return len(place), [part for part in place if isinstance(part, int)]


def _names_union_arm(part: str | int) -> bool:
    arms = ("str", "int", "bool", "float", "constrained-int", "constrained-str")
    return isinstance(part, str) and (part in arms or "[" in part)


def validated(shape: type[M], values: Mapping[str, Any]) -> M:
    try:
        return shape.model_validate(values)
    except ValidationError as error:
        for finding in error.errors():
            if isinstance(own := finding.get("ctx", {}).get("error"), InvalidRequest):
                raise own from None
        field, message = explain(error, shape.model_fields)
        raise InvalidRequest(message, field or None) from None
