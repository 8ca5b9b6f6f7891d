"""What a model's own code does with a text, where the engine's metadata cannot say it."""

from __future__ import annotations

import json
from typing import Any

from pydantic import BaseModel

from corral.gguf import keys
from corral.gguf.embedders import with_known_facts
from corral.gguf.header import Header
from corral.gguf.pre_tokenizers import normal_form
from corral.gguf.tokenizer import read_tokenizer
from corral.gguf.traits import mode_of
from corral.store.convert import sentence
from corral.store.convert.checkpoint import Checkpoint
from corral.store.convert.plan import Metadata
from corral.store.convert.tokenizer_json import Pipeline


class _TokenizerConfig(BaseModel):
    model_max_length: float | None = None


def preprocessing_metadata(checkpoint: Checkpoint, header: Header) -> Metadata:
    """What to add to, or replace in, the metadata of that header."""
    mode, metadata = mode_of(header), Metadata()
    if checkpoint.has("tokenizer.json"):
        metadata |= _preparation(checkpoint.read("tokenizer.json", Pipeline), header)
        if mode != "generate":
            metadata[keys.TOKENIZER_JSON] = _tokenizer_json(checkpoint, header)
            read_tokenizer(metadata)
    if mode != "generate" and (length := _max_seq_length(checkpoint, header)):
        metadata[keys.MAX_SEQ_LENGTH] = length
    if mode == "embed" and any((found := sentence.read_prompts(checkpoint)).prompts.values()):
        metadata[keys.PROMPTS] = json.dumps({k: v or "" for k, v in found.prompts.items()})
        metadata[keys.DEFAULT_PROMPT_NAME] = found.default_prompt_name or ""
    # The name may be lost, as it is in a copy.
    known = with_known_facts(metadata, checkpoint.name) if mode == "embed" else {}
    return metadata | known


def _preparation(pipeline: Pipeline, header: Header) -> Metadata:
    stages, metadata = {stage.type: stage for stage in pipeline.preparation}, Metadata()
    if "NFC" in stages or normal_form(header.metadata):
        metadata[keys.NORMAL_FORM] = "NFC" if "NFC" in stages else "none"
    spaces = stages.get("Metaspace")
    is_byte_fallback = header.metadata.get("tokenizer.ggml.model") == "llama"
    if is_byte_fallback and spaces and spaces.prepends != "never":
        metadata[keys.PREPEND_SCHEME] = spaces.prepends
        # The engine can only prepend everywhere. Corral itself does so at the start.
        metadata["tokenizer.ggml.add_space_prefix"] = spaces.prepends == "always"
    return metadata


def _tokenizer_json(checkpoint: Checkpoint, header: Header) -> str:
    definition = checkpoint.read("tokenizer.json", dict[str, Any])
    # Training scripts often add a padding token that the model has no row for.
    size = len(header.metadata["tokenizer.ggml.tokens"])
    definition["added_tokens"] = [t for t in definition.get("added_tokens", ()) if t["id"] < size]
    if sentence.read_input(checkpoint).do_lower_case:
        stages = filter(None, [{"type": "Lowercase"}, definition.get("normalizer")])
        definition["normalizer"] = {"type": "Sequence", "normalizers": list(stages)}
    return json.dumps(definition, ensure_ascii=False, separators=(",", ":"))


def _max_seq_length(checkpoint: Checkpoint, header: Header) -> int:
    """Where sentence-transformers cuts a text."""
    tokenizer = checkpoint.read("tokenizer_config.json", _TokenizerConfig, optional=True)
    stated = sentence.read_input(checkpoint).max_seq_length or tokenizer.model_max_length
    return int(stated) if stated and 0 < stated <= header.get("context_length", 0) else 0
