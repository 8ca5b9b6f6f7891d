"""Each decoder family's config.json. A type admits only the values that the engine can run.

The defaults are those of transformers, which leaves them out of a nested config.
"""

from __future__ import annotations

from typing import Any, Literal

from pydantic import BaseModel, Field, model_validator

from corral.store.convert.builtin.generation import TokenIds
from corral.store.convert.builtin.rope import Rope, settled
from corral.store.convert.checkpoint import LayerCount, Scale, Size, Unconvertible, VocabularySize
from corral.store.convert.plan import Metadata

Gelu = Literal["gelu", "gelu_new", "gelu_pytorch_tanh"]


class DecoderConfig(TokenIds):
    vocab_size: VocabularySize = 32000
    hidden_size: Size = 4096
    num_hidden_layers: LayerCount = 32
    num_attention_heads: Size = 32
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    max_position_embeddings: Size = 2048
    tie_word_embeddings: bool = False
    is_causal: Literal[True] = True

    @property
    def key_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def queries(self) -> int:
        return self.num_attention_heads * self.head_size

    @property
    def keys(self) -> int:
        return self.key_heads * self.head_size

    @property
    def inner_size(self) -> int:
        raise NotImplementedError

    @property
    def context(self) -> int:
        return self.max_position_embeddings

    @property
    def rope(self) -> Rope | None:
        return None

    def settings(self) -> Metadata:
        """The metadata that not every family has."""
        raise NotImplementedError


class RotaryConfig(DecoderConfig):
    intermediate_size: Size = 11008
    rms_norm_eps: Scale = 1e-6
    partial_rotary_factor: Literal[1] = 1
    rope_theta: Scale = 10000.0
    rope_scaling: Rope | None = None

    @property
    def inner_size(self) -> int:
        return self.intermediate_size

    def settings(self) -> Metadata:
        return {"attention.layer_norm_rms_epsilon": self.rms_norm_eps}


class LlamaConfig(RotaryConfig):
    hidden_act: Literal["silu", "swish"] = "silu"
    attention_bias: bool = False
    mlp_bias: bool = False
    rope_parameters: Rope | None = None

    @property
    def window(self) -> int | None:
        return None

    @property
    def context(self) -> int:
        # The engine attends to everything in these families, which is the same within one window.
        return min(self.max_position_embeddings, self.window or self.max_position_embeddings)

    @property
    def rope(self) -> Rope:
        return settled(self.rope_scaling, self.rope_parameters, self.rope_theta)


class MistralConfig(LlamaConfig):
    sliding_window: Size | None = 4096

    @property
    def window(self) -> int | None:
        return self.sliding_window


class Qwen2Config(LlamaConfig):
    vocab_size: VocabularySize = 151936
    intermediate_size: Size = 22016
    num_key_value_heads: Size | None = 32
    max_position_embeddings: Size = 32768
    use_sliding_window: bool = False
    sliding_window: Size | None = 4096

    @property
    def window(self) -> int | None:
        return self.sliding_window if self.use_sliding_window else None


class Qwen3Config(Qwen2Config):
    head_dim: Size | None = 128
    attention_bias: Literal[False] = False


class _RopeByLayer(BaseModel, extra="forbid"):
    full_attention: Rope | None = None
    sliding_attention: Rope | None = None


class Gemma3Config(RotaryConfig):
    vocab_size: VocabularySize = 262208
    hidden_size: Size = 2304
    intermediate_size: Size = 9216
    num_hidden_layers: LayerCount = 26
    num_attention_heads: Size = 8
    num_key_value_heads: Size | None = 4
    head_dim: Size | None = 256
    max_position_embeddings: Size = 131072
    tie_word_embeddings: bool = True
    bos_token_id: int | None = 2
    eos_token_id: int | list[int] | None = 1
    hidden_activation: Gelu = "gelu_pytorch_tanh"
    attention_bias: Literal[False] = False
    query_pre_attn_scalar: Scale = 256
    sliding_window: Size | None = 4096
    sliding_window_pattern: Size = 6
    layer_types: list[Literal["sliding_attention", "full_attention"]] | None = None
    rope_theta: Scale = 1e6
    rope_local_base_freq: Scale = 1e4
    rope_parameters: _RopeByLayer | None = None
    final_logit_softcapping: Scale | None = None
    attn_logit_softcapping: None = None
    use_bidirectional_attention: Literal[False] | None = False

    @model_validator(mode="before")
    @classmethod
    def _take_the_text_half(cls, fields: Any) -> Any:
        if isinstance(fields, dict) and isinstance(fields.get("text_config"), dict):
            shared = ("eos_token_id", "tie_word_embeddings")
            outer = {key: fields[key] for key in shared if fields.get(key) is not None}
            return fields["text_config"] | outer
        return fields

    @property
    def rope(self) -> Rope:
        """That of the layers which see the whole context."""
        by_layer = self.rope_parameters or _RopeByLayer()
        return settled(self.rope_scaling, by_layer.full_attention, self.rope_theta)

    def settings(self) -> Metadata:
        settings = super().settings()
        if self.final_logit_softcapping:
            settings["final_logit_softcapping"] = self.final_logit_softcapping
        slides = self._sliding_layers()
        if not any(slides):
            return settings
        if not self.sliding_window:
            raise Unconvertible("config.json has sliding layers and no sliding_window")
        by_layer = self.rope_parameters or _RopeByLayer()
        local = settled(None, by_layer.sliding_attention, self.rope_local_base_freq)
        if local.rope_type != "default" or not local.rope_theta:
            raise Unconvertible(f"its sliding layers have the rotary scaling {local.rope_type}")
        # Older engines ignore a list of layers, and would then give wrong answers.
        period = [*slides, False].index(False) + 1
        if slides != _periodic(period, len(slides)):
            raise Unconvertible("its full-attention layers do not come at regular intervals")
        return settings | {
            "attention.sliding_window": self.sliding_window,
            "attention.sliding_window_pattern": period,
            "rope.freq_base_swa": local.rope_theta,
        }

    def _sliding_layers(self) -> list[bool]:
        if self.layer_types is None:
            return _periodic(self.sliding_window_pattern, self.num_hidden_layers)
        if len(self.layer_types) != self.num_hidden_layers:
            raise Unconvertible("layer_types in config.json does not have one entry for each layer")
        return [kind == "sliding_attention" for kind in self.layer_types]


def _periodic(period: int, layers: int) -> list[bool]:
    return [(layer + 1) % period != 0 for layer in range(layers)]


class Gpt2Config(DecoderConfig):
    vocab_size: VocabularySize = 50257
    hidden_size: Size = Field(768, alias="n_embd")
    num_hidden_layers: LayerCount = Field(12, alias="n_layer")
    num_attention_heads: Size = Field(12, alias="n_head")
    max_position_embeddings: Size = Field(1024, alias="n_positions")
    n_inner: Size | None = None
    tie_word_embeddings: bool = True
    bos_token_id: int | None = 50256
    eos_token_id: int | list[int] | None = 50256
    activation_function: Gelu = "gelu_new"
    layer_norm_epsilon: Scale = 1e-5
    scale_attn_weights: Literal[True] = True
    scale_attn_by_inverse_layer_idx: Literal[False] = False
    add_cross_attention: Literal[False] = False

    @property
    def inner_size(self) -> int:
        return self.n_inner or 4 * self.hidden_size

    @property
    def queries_keys_values(self) -> int:
        return 3 * self.hidden_size

    def settings(self) -> Metadata:
        return {"attention.layer_norm_epsilon": self.layer_norm_epsilon}
