"""What sentence-transformers' files say is done with a model's last states."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from gguf import PoolingType
from pydantic import BaseModel

from corral.store.convert.checkpoint import Checkpoint, Unconvertible
from corral.store.convert.tokenizer import Vocabulary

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


class _Input(BaseModel):
    do_lower_case: bool = False


class _Prompts(BaseModel):
    prompts: dict[str, str] = {}
    default_prompt_name: str | None = None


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
    return _POOLINGS[mode]


def apply_letter_case(checkpoint: Checkpoint, vocabulary: Vocabulary) -> None:
    if checkpoint.read("sentence_bert_config.json", _Input, optional=True).do_lower_case:
        if vocabulary.settings["model"] != "bert":
            raise Unconvertible("it sets do_lower_case, which the engine has only for WordPiece")
        vocabulary.settings["normalizer.lowercase"] = True


def default_prompt(checkpoint: Checkpoint) -> str | None:
    found = checkpoint.read("config_sentence_transformers.json", _Prompts, optional=True)
    name = found.default_prompt_name
    if name and name not in found.prompts:
        raise Unconvertible(f"its default_prompt_name, {name!r:.80}, is not one of its prompts")
    return found.prompts[name] if name else None
