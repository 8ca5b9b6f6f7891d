"""Decides what drafts for a model: what the setting `draft` names, or else the model's own head."""

from __future__ import annotations

import logging
from dataclasses import replace

from corral.core.configuration.settings import LoadSettings
from corral.core.errors import InvalidModel, InvalidSetting
from corral.gguf.draft_heads import as_head, mismatch, own_head, same_vocabulary
from corral.gguf.header import Header
from corral.planner.fit import Parts

log = logging.getLogger("corral")


def with_drafter(name: str, parts: Parts, settings: LoadSettings, drafter: Header | None) -> Parts:
    """`drafter` is the file that the setting names, or else the one that came with the model."""
    model = parts.weights[0]
    if len(parts.weights) == 1 and as_head(model):
        raise InvalidModel(
            f"{name} is a draft head, which cannot run alone. "
            "Run the model that it was made for, with this as its setting `draft`."
        )
    head = as_head(drafter) if drafter else None
    problem = head and mismatch(head, model, has_projector=parts.projector is not None)
    if settings.draft and drafter:
        if problem:
            raise InvalidSetting(f"draft: {settings.draft} cannot draft for {name}: {problem}.")
        if not head and not same_vocabulary(drafter, model):
            raise InvalidSetting(f"draft: {settings.draft} has another vocabulary than {name}.")
        return replace(parts, head=head) if head else replace(parts, draft=drafter)
    if own := own_head(parts.weights):
        return replace(parts, head=own)
    if problem and settings.speculate is not False:
        log.warning("%s runs without its draft head: %s.", name, problem)
    return parts if problem else replace(parts, head=head)
