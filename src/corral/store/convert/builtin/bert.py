"""BERT and XLM-RoBERTa, which the engine runs alike, as embedders or as cross-encoders."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from gguf import PoolingType
from pydantic import BaseModel, NonNegativeInt

from corral.gguf import keys
from corral.store.convert import sentence
from corral.store.convert.builtin.configs import Gelu
from corral.store.convert.builtin.tokenizer import Vocabulary, read_vocabulary
from corral.store.convert.checkpoint import (
    Checkpoint,
    LayerCount,
    Scale,
    Size,
    Unconvertible,
    VocabularySize,
)
from corral.store.convert.plan import (
    ConversionPlan,
    FilePlan,
    Metadata,
    TensorPlan,
    copy,
    module,
    prefixed,
)
from corral.store.convert.weights import Floats, Weights

_WORDS = "embeddings.word_embeddings.weight"
_SEGMENTS = "embeddings.token_type_embeddings.weight"
_POSITIONS = "embeddings.position_embeddings.weight"
_UNUSED = re.compile(r"^(embeddings\.(position|token_type)_ids$|pooler\.|cls\.|lm_head\.)")


class _Config(BaseModel):
    vocab_size: VocabularySize = 30522
    hidden_size: Size = 768
    intermediate_size: Size = 3072
    num_hidden_layers: LayerCount = 12
    num_attention_heads: Size = 12
    max_position_embeddings: Size = 512
    type_vocab_size: Size = 2
    layer_norm_eps: Scale = 1e-12
    hidden_act: Gelu = "gelu"
    position_embedding_type: Literal["absolute"] = "absolute"
    is_decoder: Literal[False] = False
    id2label: dict[str, Any] = {"0": "LABEL_0", "1": "LABEL_1"}

    @property
    def first_position(self) -> int:
        return 0


class _RobertaConfig(_Config):
    pad_token_id: NonNegativeInt = 1

    @property
    def first_position(self) -> int:
        """The rows up to the padding token's id are for padding."""
        return self.pad_token_id + 1


class Encoder(NamedTuple):
    config: type[_Config]
    pooler: str
    classifier: str


BERT = Encoder(_Config, "pooler.dense", "classifier")
XLM_ROBERTA = Encoder(_RobertaConfig, "classifier.dense", "classifier.out_proj")


def plan_embedder(encoder: Encoder, checkpoint: Checkpoint) -> ConversionPlan:
    config = checkpoint.read("config.json", encoder.config)
    vocabulary = _vocabulary(checkpoint, config)
    # As sentence-transformers would pool, which for a bare encoder is by the mean.
    file = sentence.read_modules(checkpoint, ("Pooling",)).get("Pooling")
    pooling = sentence.read_pooling(checkpoint, file) if file else PoolingType.MEAN
    return _plan(config, pooling, vocabulary.metadata(), [_words(config)])


def plan_reranker(encoder: Encoder, checkpoint: Checkpoint) -> ConversionPlan:
    config = checkpoint.read("config.json", encoder.config)
    if len(config.id2label) != 1:
        raise Unconvertible(f"it gives {len(config.id2label)} scores where a reranker gives one")
    vocabulary, hidden = _vocabulary(checkpoint, config), config.hidden_size
    if vocabulary.pairing not in ((1, True), (1, False), (2, False)):
        raise Unconvertible("its tokenizer joins two texts neither as BERT nor as RoBERTa does")
    separators, has_segments = vocabulary.pairing
    if vocabulary.settings["model"] != "bert":
        vocabulary.settings["add_sep_token"] = separators == 2
    elif separators == 2:
        raise Unconvertible("its WordPiece tokenizer puts two separators between two texts")
    if has_segments:
        vocabulary.extend_to(2 * config.vocab_size)
    tensors = [
        _words_in_both_segments(config) if has_segments else _words(config),
        *module("cls", encoder.pooler, (hidden, hidden), "full"),
        *module("cls.output", encoder.classifier, (1, hidden), "full"),
    ]
    offset = {keys.SEGMENT_OFFSET: config.vocab_size * has_segments}
    return _plan(config, PoolingType.RANK, vocabulary.metadata() | offset, tensors)


def _words(config: _Config) -> TensorPlan:
    return copy("token_embd.weight", _WORDS, (config.vocab_size, config.hidden_size), "high")


def _words_in_both_segments(config: _Config) -> TensorPlan:
    """The engine puts every token in segment 0, and BERT's document belongs in segment 1.

    So the vocabulary gets a second copy, whose embeddings carry the difference between the two.
    Adding the segment's offset to a token's id moves it into segment 1.
    """
    if config.type_vocab_size < 2:
        raise Unconvertible("it has no second segment to put a document in")

    def produce(weights: Weights) -> Iterator[Floats]:
        segments = weights.whole(_SEGMENTS)
        yield from weights.blocks(_WORDS)
        for block in weights.blocks(_WORDS):
            yield block + (segments[1] - segments[0])

    size, hidden = config.vocab_size, config.hidden_size
    inputs = {_WORDS: (size, hidden), _SEGMENTS: (config.type_vocab_size, hidden)}
    return TensorPlan("token_embd.weight", (2 * size, hidden), inputs, produce, "high")


def _plan(
    config: _Config, pooling: PoolingType, metadata: Metadata, own: list[TensorPlan]
) -> ConversionPlan:
    hidden, inner = config.hidden_size, config.intermediate_size
    context = config.max_position_embeddings - config.first_position
    if context < 1:
        raise Unconvertible("pad_token_id in config.json leaves it no positions")
    settings: Metadata = {
        "context_length": context,
        "embedding_length": hidden,
        "feed_forward_length": inner,
        "block_count": config.num_hidden_layers,
        "attention.head_count": config.num_attention_heads,
        "attention.layer_norm_epsilon": config.layer_norm_eps,
        "attention.causal": False,
        "pooling_type": int(pooling),
    }
    positions = TensorPlan(
        "position_embd.weight",
        (context, hidden),
        {_POSITIONS: (config.max_position_embeddings, hidden)},
        lambda weights: weights.blocks(_POSITIONS, first_row=config.first_position),
        "full",
    )
    tensors = [
        *own,
        copy("token_types.weight", _SEGMENTS, (config.type_vocab_size, hidden), "full"),
        positions,
        *module("token_embd_norm", "embeddings.LayerNorm", (hidden,)),
    ]
    for index in range(config.num_hidden_layers):
        for name, source, shape in (
            ("attn_q", "attention.self.query", (hidden, hidden)),
            ("attn_k", "attention.self.key", (hidden, hidden)),
            ("attn_v", "attention.self.value", (hidden, hidden)),
            ("attn_output", "attention.output.dense", (hidden, hidden)),
            ("attn_output_norm", "attention.output.LayerNorm", (hidden,)),
            ("ffn_up", "intermediate.dense", (inner, hidden)),
            ("ffn_down", "output.dense", (hidden, inner)),
            ("layer_output_norm", "output.LayerNorm", (hidden,)),
        ):
            tensors += module(f"blk.{index}.{name}", f"encoder.layer.{index}.{source}", shape)
    file = FilePlan("weights", "bert", prefixed("bert", settings) | metadata, tensors)
    return ConversionPlan([file], _UNUSED, _rename)


def _vocabulary(checkpoint: Checkpoint, config: _Config) -> Vocabulary:
    vocabulary = read_vocabulary(checkpoint, config.vocab_size, ("WordPiece", "Unigram"))
    before, after = vocabulary.frame or ([], [])
    if len(before) != 1 or len(after) != 1 or not {*before, *after} <= vocabulary.ids.keys():
        raise Unconvertible("its tokenizer does not put one token before and after each text")
    vocabulary.settings |= {
        "bos_token_id": vocabulary.ids[before[0]],
        "seperator_token_id": vocabulary.ids[after[0]],  # The format's own spelling.
        "token_type_count": config.type_vocab_size,
    }
    if vocabulary.settings["model"] != "bert":
        # Only for WordPiece does the engine frame each text unasked.
        closing = vocabulary.ids[after[0]]
        vocabulary.settings |= {
            "eos_token_id": closing,
            "add_bos_token": True,
            "add_eos_token": True,
        }
    return vocabulary


def _rename(name: str) -> str:
    """Checkpoints that began in TensorFlow keep its names for a norm's weight and bias."""
    name = name.removeprefix("bert.").removeprefix("roberta.")
    return name.replace(".gamma", ".weight").replace(".beta", ".bias")
