"""BERT, as an embedder or as a cross-encoder."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any, Literal

from gguf import PoolingType
from pydantic import BaseModel

from corral.store.convert.checkpoint import (
    Checkpoint,
    LayerCount,
    Scale,
    Size,
    Unconvertible,
    VocabularySize,
)
from corral.store.convert.plan import FilePlan, Metadata, Plan, TensorPlan, copy, module, prefixed
from corral.store.convert.tokenizer import Vocabulary, read_vocabulary
from corral.store.convert.weights import Floats, Weights

_WORDS = "embeddings.word_embeddings.weight"
_SEGMENTS = "embeddings.token_type_embeddings.weight"
_UNUSED = re.compile(r"^(embeddings\.(position|token_type)_ids$|pooler\.|cls\.)")
# By sentence-transformers' names, old and new.
_POOLINGS = {
    "mean_tokens": PoolingType.MEAN,
    "mean": PoolingType.MEAN,
    "cls_token": PoolingType.CLS,
    "cls": PoolingType.CLS,
    "lasttoken": PoolingType.LAST,
}


class _Config(BaseModel):
    vocab_size: VocabularySize = 30522
    hidden_size: Size = 768
    intermediate_size: Size = 3072
    num_hidden_layers: LayerCount = 12
    num_attention_heads: Size = 12
    max_position_embeddings: Size = 512
    type_vocab_size: Size = 2
    layer_norm_eps: Scale = 1e-12
    hidden_act: Literal["gelu", "gelu_new", "gelu_pytorch_tanh"] = "gelu"
    position_embedding_type: Literal["absolute"] = "absolute"
    is_decoder: Literal[False] = False
    id2label: dict[str, Any] = {"0": "LABEL_0", "1": "LABEL_1"}


class _Module(BaseModel):
    type: str
    path: str


class _SentenceConfig(BaseModel):
    do_lower_case: bool = False


def plan_embedder(checkpoint: Checkpoint) -> Plan:
    config = checkpoint.read("config.json", _Config)
    vocabulary = _vocabulary(checkpoint, config)
    if checkpoint.read("sentence_bert_config.json", _SentenceConfig, optional=True).do_lower_case:
        vocabulary.settings["normalizer.lowercase"] = True
    words = copy("token_embd.weight", _WORDS, (config.vocab_size, config.hidden_size), "high")
    return _plan(config, _pooling(checkpoint), vocabulary.metadata(), [words])


def plan_cross_encoder(checkpoint: Checkpoint) -> Plan:
    """The engine puts every token in segment 0, and a document belongs in segment 1.

    So the vocabulary gets a second copy, whose embeddings carry the difference between the two.
    Adding `corral.segment_offset` to a token's id moves it into segment 1.
    """
    config = checkpoint.read("config.json", _Config)
    if len(config.id2label) != 1:
        raise Unconvertible(f"it gives {len(config.id2label)} scores where a reranker gives one")
    if config.type_vocab_size < 2:
        raise Unconvertible("it has no second segment to put a document in")
    size, hidden = config.vocab_size, config.hidden_size
    vocabulary = _vocabulary(checkpoint, config)
    vocabulary.extend_to(2 * size)

    def both_segments(weights: Weights) -> Iterator[Floats]:
        segments = weights.whole(_SEGMENTS)
        yield from weights.blocks(_WORDS)
        for block in weights.blocks(_WORDS):
            yield block + (segments[1] - segments[0])

    inputs = {_WORDS: (size, hidden), _SEGMENTS: (config.type_vocab_size, hidden)}
    tensors = [
        TensorPlan("token_embd.weight", (2 * size, hidden), inputs, both_segments, "high"),
        *module("cls", "pooler.dense", (hidden, hidden), "full"),
        *module("cls.output", "classifier", (1, hidden), "full"),
    ]
    metadata = vocabulary.metadata() | {"corral.segment_offset": size}
    return _plan(config, PoolingType.RANK, metadata, tensors)


def _plan(config: _Config, pooling: PoolingType, metadata: Metadata, own: list[TensorPlan]) -> Plan:
    hidden, inner = config.hidden_size, config.intermediate_size
    settings: Metadata = {
        "context_length": config.max_position_embeddings,
        "embedding_length": hidden,
        "feed_forward_length": inner,
        "block_count": config.num_hidden_layers,
        "attention.head_count": config.num_attention_heads,
        "attention.layer_norm_epsilon": config.layer_norm_eps,
        "attention.causal": False,
        "pooling_type": int(pooling),
    }
    positions = (config.max_position_embeddings, hidden)
    tensors = [
        *own,
        copy("token_types.weight", _SEGMENTS, (config.type_vocab_size, hidden), "full"),
        copy("position_embd.weight", "embeddings.position_embeddings.weight", positions, "full"),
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
    return Plan([file], _UNUSED, _rename)


def _vocabulary(checkpoint: Checkpoint, config: _Config) -> Vocabulary:
    vocabulary = read_vocabulary(checkpoint, config.vocab_size, "WordPiece")
    before, after = vocabulary.frame or ([], [])
    if len(before) != 1 or len(after) != 1 or not {*before, *after} <= vocabulary.ids.keys():
        raise Unconvertible("its tokenizer does not put one token before and after each text")
    vocabulary.settings |= {
        "bos_token_id": vocabulary.ids[before[0]],
        "seperator_token_id": vocabulary.ids[after[0]],  # The format's own spelling.
        "token_type_count": config.type_vocab_size,
    }
    return vocabulary


def _pooling(checkpoint: Checkpoint) -> PoolingType:
    """As sentence-transformers would pool, which for a bare encoder is by the mean."""
    pooling = PoolingType.MEAN
    has_modules = checkpoint.has("modules.json")
    for step in checkpoint.read("modules.json", list[_Module]) if has_modules else []:
        kind = step.type.rpartition(".")[2]
        if kind == "Pooling":
            pooling = _pooling_mode(checkpoint.read(f"{step.path}/config.json", dict[str, Any]))
        elif kind not in ("Transformer", "Normalize"):
            raise Unconvertible(f"its embeddings pass through a {kind} module")
    return pooling


def _pooling_mode(settings: dict[str, Any]) -> PoolingType:
    flags = [key for key, value in settings.items() if key.startswith("pooling_mode_") and value]
    mode = str(settings.get("pooling_mode") or " and ".join(flags).replace("pooling_mode_", ""))
    if mode not in _POOLINGS:
        raise Unconvertible(f"it pools by {mode or 'nothing'}, which the engine does not")
    return _POOLINGS[mode]


def _rename(name: str) -> str:
    """Checkpoints that began in TensorFlow keep its names for a norm's weight and bias."""
    return name.removeprefix("bert.").replace(".gamma", ".weight").replace(".beta", ".bias")
