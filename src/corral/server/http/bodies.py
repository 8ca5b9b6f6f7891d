"""The types of requests' bodies, which honour or refuse each field."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any, ClassVar, TypeAlias

from pydantic import ConfigDict, model_validator

from corral.core.errors import InvalidRequest, Unsupported
from corral.core.sampling import Sampling
from corral.core.validation import FailFast, validated

Neutral: TypeAlias = dict[str, tuple[object, ...]]


def _document(schema: dict[str, Any], shape: type[Body]) -> None:
    for name in sorted(shape.IGNORED):
        schema["properties"][name] = {"description": "Accepted. It cannot change the answer."}
    for name, values in shape.ONLY.items():
        schema["properties"][name] = {"enum": [*values, None]}


class Body(FailFast):
    """An unknown field is refused by name, and a null is an absent field."""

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
        if not isinstance(fields, dict):
            return fields
        kept = {}
        for name, value in fields.items():
            if value is None or name in cls.IGNORED:
                continue
            if name not in cls.ONLY:
                kept[name] = value
            elif value not in cls.ONLY[name]:
                neutral = json.dumps(cls.ONLY[name][0])
                raise Unsupported(f"{name} is not supported, except as {neutral}.", name)
        return kept


def read_sampling(values: Mapping[str, Any], spellings: Mapping[str, str]) -> Sampling:
    """`values` go by Corral's names. An error uses the caller's, from `spellings`."""
    reads_only = values.get("max_tokens") == 0
    try:
        sampling = validated(Sampling, {**values, "max_tokens": None} if reads_only else values)
    except InvalidRequest as error:
        ours = (error.parameter or "").partition(".")[0]
        theirs = spellings.get(ours, ours)
        raise InvalidRequest(str(error).replace(ours, theirs, 1), theirs) from None
    return sampling.model_copy(update={"max_tokens": 0}) if reads_only else sampling
