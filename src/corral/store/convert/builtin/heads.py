"""What a decoder's last states become: text, an embedding, or a yes or a no."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from gguf import PoolingType
from pydantic import BaseModel, NonNegativeInt

from corral.gguf import yes_no
from corral.store.convert import sentence
from corral.store.convert.builtin.configs import DecoderConfig
from corral.store.convert.builtin.generation import (
    chat_templates,
    generation_metadata,
    text_vocabulary,
)
from corral.store.convert.builtin.tokenizer import Vocabulary
from corral.store.convert.checkpoint import Checkpoint, Unconvertible
from corral.store.convert.plan import Metadata, TensorPlan, copy, prefixed
from corral.store.convert.weights import Floats, Weights

_OUTPUT, _SCORE = "lm_head.weight", "score.weight"
_GENERATORS = ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel")


class Head(NamedTuple):
    metadata: Metadata
    tensors: list[TensorPlan]
    unused: tuple[str, ...] = ()
    """Patterns for the tensors that it does without."""


class _Class(BaseModel):
    architectures: list[str]
    id2label: dict[str, object] | None = None


class _Answers(BaseModel):
    """Rows of a matrix. With no row for "no", its logit is zero."""

    true_token_id: NonNegativeInt
    false_token_id: NonNegativeInt | None = None


def plan_head(
    checkpoint: Checkpoint, config: DecoderConfig, architecture: str, embeddings: str
) -> Head:
    """`embeddings` names the tensor that a tied model uses as its output layer."""
    modules = sentence.read_modules(checkpoint, ("Pooling", "LogitScore"))
    stated = checkpoint.read("config.json", _Class)
    if "Pooling" in modules:
        return _embedder(checkpoint, config, architecture, modules["Pooling"])
    if stated.architectures[0].endswith("ForSequenceClassification"):
        labels = len(stated.id2label) if stated.id2label else 2
        if labels not in (1, 2):
            raise Unconvertible(f"it gives {labels} scores where a reranker gives one or two")
        answers = _Answers(true_token_id=labels - 1, false_token_id=0 if labels == 2 else None)
        return _reranker(checkpoint, config, architecture, _SCORE, labels, answers)
    if "LogitScore" in modules or yes_no.is_named_reranker(architecture, checkpoint.name):
        file = modules.get("LogitScore")
        matrix = embeddings if config.tie_word_embeddings else _OUTPUT
        stated_answers = checkpoint.read(file, _Answers) if file else None
        return _reranker(
            checkpoint, config, architecture, matrix, config.vocab_size, stated_answers
        )
    if not stated.architectures[0].endswith(_GENERATORS):
        raise Unconvertible("it has no output layer, and no modules.json that says how to pool")
    table = (config.vocab_size, config.hidden_size)
    # Without this tensor the engine uses the embeddings.
    output = copy("output.weight", _OUTPUT, table, "high", optional=config.tie_word_embeddings)
    return Head(generation_metadata(checkpoint, config, config.vocab_size), [output])


def _embedder(checkpoint: Checkpoint, config: DecoderConfig, architecture: str, file: str) -> Head:
    pooling = sentence.read_pooling(checkpoint, file)
    if pooling != PoolingType.LAST:
        # A decoder that pools in another way nearly always has code of its own to see ahead.
        raise Unconvertible("it is a decoder that does not pool by its last token")
    vocabulary = text_vocabulary(checkpoint, config, config.vocab_size)
    metadata = {f"{architecture}.pooling_type": int(pooling), **vocabulary.metadata()}
    return Head(metadata, [], (re.escape(_OUTPUT),))


def _reranker(
    checkpoint: Checkpoint,
    config: DecoderConfig,
    architecture: str,
    matrix: str,
    rows: int,
    answers: _Answers | None,
) -> Head:
    """The engine takes the softmax of two logits, so it needs only two rows of `matrix`."""
    if architecture != yes_no.ARCHITECTURE:
        raise Unconvertible(f"it is a yes/no reranker, which the engine's {architecture} cannot be")
    vocabulary = text_vocabulary(checkpoint, config, config.vocab_size)
    answers = answers or _spelled_answers(vocabulary)
    yes, no, width = answers.true_token_id, answers.false_token_id, config.hidden_size
    if max(yes, no or 0) >= rows:
        raise Unconvertible(f"it answers with token {max(yes, no or 0)}, which the model lacks")

    def produce(weights: Weights) -> Iterator[Floats]:
        yield weights.row(matrix, yes)
        yield np.zeros((1, width), np.float32) if no is None else weights.row(matrix, no)

    settings: Metadata = {
        "pooling_type": int(PoolingType.RANK),
        "classifier.output_labels": list(yes_no.ANSWERS),
    }
    return Head(
        prefixed(architecture, settings) | vocabulary.metadata() | _pair_prompt(checkpoint),
        [TensorPlan("cls.output.weight", (2, width), {matrix: (rows, width)}, produce, "full")],
        (re.escape(_OUTPUT),),
    )


def _spelled_answers(vocabulary: Vocabulary) -> _Answers:
    yes, no = map(vocabulary.ids.get, yes_no.ANSWERS)
    if yes is None or no is None:
        raise Unconvertible('its tokenizer has no tokens for "yes" and "no"')
    return _Answers(true_token_id=yes, false_token_id=no)


def _pair_prompt(checkpoint: Checkpoint) -> Metadata:
    """Qwen3-Reranker's own revisions without a template for pairs give the prompt only in prose."""
    template = chat_templates(checkpoint).get("default", "")
    instruction = sentence.read_prompts(checkpoint).default
    if yes_no.takes_pairs(template):
        stated: Metadata = {yes_no.INSTRUCTION_KEY: instruction} if instruction else {}
        return {"tokenizer.chat_template": template, **stated}
    if yes_no.is_named_reranker(yes_no.ARCHITECTURE, checkpoint.name):
        return {yes_no.PROMPT_KEY: yes_no.qwen3_prompt(instruction)}
    raise Unconvertible(
        "it is a yes/no reranker whose chat template has no place for a query and a document"
    )
