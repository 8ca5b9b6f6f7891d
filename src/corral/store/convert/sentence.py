"""What sentence-transformers' files say is done with a model's last states."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from gguf import PoolingType
from pydantic import BaseModel

from corral.store.convert.checkpoint import Checkpoint, Size, Unconvertible

# By sentence-transformers' names, old and new.
_POOLINGS = {
    "mean_tokens": PoolingType.MEAN,
    "mean": PoolingType.MEAN,
    "cls_token": PoolingType.CLS,
    "cls": PoolingType.CLS,
    "lasttoken": PoolingType.LAST,
}


class _Module(BaseModel):
    type: str
    path: str


class Input(BaseModel):
    max_seq_length: Size | None = None
    do_lower_case: bool = False


class Prompts(BaseModel):
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None

    @property
    def default(self) -> str | None:
        return self.prompts[self.default_prompt_name] if self.default_prompt_name else None


def read_modules(checkpoint: Checkpoint, known: Collection[str]) -> dict[str, str]:
    """The file of settings for each module that follows the transformer. Each must be `known`."""
    listed = (
        checkpoint.read("modules.json", list[_Module]) if checkpoint.has("modules.json") else []
    )
    found = {module.type.rpartition(".")[2]: f"{module.path}/config.json" for module in listed}
    for kind in found:
        if kind not in ("Transformer", "Normalize", *known):
            raise Unconvertible(f"its output passes through a {kind} module")
    return found


def read_pooling(checkpoint: Checkpoint, file: str) -> PoolingType:
    settings = checkpoint.read(file, dict[str, Any])
    flags = [key for key, value in settings.items() if key.startswith("pooling_mode_") and value]
    mode = str(settings.get("pooling_mode") or " and ".join(flags).replace("pooling_mode_", ""))
    if mode not in _POOLINGS:
        raise Unconvertible(f"it pools by {mode or 'nothing'}, which the engine does not")
    skips_prompts = settings.get("include_prompt") is False and _POOLINGS[mode] != PoolingType.LAST
    if skips_prompts and any(read_prompts(checkpoint).prompts.values()):
        raise Unconvertible("it leaves its prompts out of the pooling, which the engine cannot")
    return _POOLINGS[mode]


def read_input(checkpoint: Checkpoint) -> Input:
    return checkpoint.read("sentence_bert_config.json", Input, optional=True)


def read_prompts(checkpoint: Checkpoint) -> Prompts:
    found = checkpoint.read("config_sentence_transformers.json", Prompts, optional=True)
    if (name := found.default_prompt_name) and name not in found.prompts:
        raise Unconvertible(f"its default_prompt_name, {name!r:.80}, is not one of its prompts")
    return found
