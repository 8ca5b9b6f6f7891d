"""The types of requests' bodies, which honour or name each field."""

from __future__ import annotations

import functools
import json
import typing
from collections.abc import Mapping
from typing import Any, ClassVar, TypeAlias

from pydantic import ConfigDict, Field, model_validator

from corral.core.checks import limits, notices
from corral.core.checks.unknown_fields import pass_over
from corral.core.checks.validation import FailFast, validated
from corral.core.errors import InvalidRequest, Unsupported
from corral.core.types.sampling import Sampling

Neutral: TypeAlias = dict[str, tuple[object, ...]]


def _document(schema: dict[str, Any], shape: type[Body]) -> None:
    for name in sorted(shape.IGNORED):
        schema["properties"][name] = {"description": "Accepted. It cannot change the answer."}
    for name, values in shape.ONLY.items():
        schema["properties"][name] = {
            "description": "Corral cannot honour any other value, and says so.",
            "enum": [*values, None],
        }


class Body(FailFast):
    """An unknown field is named, in a notice or a refusal. A null is an absent field."""

    model_config = ConfigDict(
        extra="forbid", protected_namespaces=(), defer_build=True, json_schema_extra=_document
    )

    IGNORED: ClassVar[frozenset[str]] = frozenset()
    """Fields that cannot change the answer."""
    ONLY: ClassVar[Neutral] = {}
    """Fields that Corral cannot honour, each with the values at which it asks for nothing."""

    @model_validator(mode="before")
    @classmethod
    def _sift(cls, fields: Any) -> Any:
        return _sifted(cls, fields, "")


class Caching(Body):
    """For a route whose prompt may meet a cache. The application applies these itself."""

    cache: bool = True
    cache_salt: str = Field(default="", max_length=limits.CACHE_SALT)


def lifted(fields: Any, group: str, *names: str) -> Any:
    """With those fields of `group` beside it. Some clients can send nothing else of their own."""
    if not (isinstance(fields, dict) and isinstance(inner := fields.get(group), dict)):
        return fields
    outer = {name: inner[name] for name in names if name in inner and fields.get(name) is None}
    return fields | outer | {group: {k: v for k, v in inner.items() if k not in names}}


def _sifted(shape: type[Body], fields: Any, within: str) -> Any:
    """Only the fields that are read. It descends itself, so as to know the path of the others."""
    if not isinstance(fields, dict):
        return fields
    known, kept = _fields_of(shape), {}
    for name, value in fields.items():
        if value is None or name in shape.IGNORED:
            continue
        if name in shape.ONLY:
            if value not in shape.ONLY[name]:
                cause = f"{name} is not supported, except as {json.dumps(shape.ONLY[name][0])}."
                notices.ignore(within + name, Unsupported(cause, name))
        elif inner := known.get(name):
            path = f"{within}{name}."
            if isinstance(value, list):
                kept[name] = [_sifted(inner, item, path) for item in value]
            else:
                kept[name] = _sifted(inner, value, path)
        elif name in known or shape.model_config.get("extra") != "forbid":
            kept[name] = value
        else:
            pass_over(name, value, known, within)
    return kept


@functools.cache
def _fields_of(shape: type[Body]) -> dict[str, type[Body] | None]:
    """Their names in a request, each with the type of the bodies within it."""
    hints = typing.get_type_hints(shape)
    return {f.alias or name: _body_in(hints[name]) for name, f in shape.model_fields.items()}


def _body_in(hint: Any) -> type[Body] | None:
    if isinstance(hint, type) and issubclass(hint, Body):
        return hint
    return next(filter(None, map(_body_in, typing.get_args(hint))), None)


def read_sampling(values: Mapping[str, Any], spellings: Mapping[str, str]) -> Sampling:
    """`values` go by Corral's names. An error uses the caller's, from `spellings`."""
    if isinstance(stops := values.get("stop"), str | list):
        # Apps send a field that the user left blank.
        listed = [stops] if isinstance(stops, str) else stops
        values = {**values, "stop": [stop for stop in listed if stop != ""]}
    reads_only = values.get("max_tokens") == 0
    try:
        sampling = validated(Sampling, {**values, "max_tokens": None} if reads_only else values)
    except InvalidRequest as error:
        ours = (error.parameter or "").partition(".")[0]
        theirs = spellings.get(ours, ours)
        raise InvalidRequest(str(error).replace(ours, theirs, 1), theirs) from None
    return sampling.model_copy(update={"max_tokens": 0}) if reads_only else sampling
