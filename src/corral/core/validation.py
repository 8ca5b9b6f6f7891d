"""Turns pydantic's findings into one line that names the field."""

from __future__ import annotations

import difflib
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from corral.core.errors import InvalidRequest

M = TypeVar("M", bound=BaseModel)


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence offering the nearest of `known`, or nothing if none is near."""
    nearest = difflib.get_close_matches(name, list(known), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def explain(error: ValidationError, known: Iterable[str] = ()) -> tuple[str, str]:
    """The field at fault, and what is wrong with it."""
    # Each arm of a union reports its own failure; the one that got furthest is the one meant.
    finding = max(error.errors(), key=lambda found: len(found["loc"]))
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
