"""A header for any of the engine's architectures, with every key that one of them reads.

So each has a window, a state and an indexer on offer, and the planner must know which it takes.
"""

import re

import gguf

from tests.support.gguf_files import add_value, finish

LAYERS = 12
_KEYS = {
    "vocab_size": 32,
    "context_length": 32768,
    "embedding_length": 128,
    "feed_forward_length": 32,
    "leading_dense_block_count": 1,
    "logit_scale": 1.0,
    "residual_scale": 1.0,
    "embedding_scale": 1.0,
    "use_parallel_residual": False,
    "num_loops": 2,
    "attention.head_count": 4,
    "attention.head_count_kv": 2,
    "attention.layer_norm_epsilon": 1e-5,
    "attention.layer_norm_rms_epsilon": 1e-5,
    "attention.clamp_kqv": 1.0,
    "attention.max_alibi_bias": 8.0,
    "attention.relative_buckets_count": 8,
    "attention.sliding_window": 300,
    "attention.shared_kv_layers": 2,
    "attention.q_lora_rank": 32,
    "attention.kv_lora_rank": 64,
    "attention.indexer.head_count": 2,
    "attention.indexer.key_length": 128,
    "attention.indexer.top_k": 64,
    "attention.indexer.block_size": 4,
    "attention.indexer.local_blocks": 1,
    "attention.indexer.kpool": 4,
    "rope.dimension_sections": [4, 4, 4, 4],
    "rope.freq_base_swa": 1e4,
    "expert_count": 2,
    "expert_used_count": 2,
    "expert_shared_count": 1,
    "expert_feed_forward_length": 32,
    "expert_shared_feed_forward_length": 32,
    "expert_gating_func": 2,
    "expert_weights_scale": 1.0,
    "expert_weights_norm": True,
    "expert_group_scale": 1.0,
    "experts_per_group": 1,
    "interleave_moe_layer_step": 2,
    "ssm.conv_kernel": 4,
    "ssm.inner_size": 256,
    "ssm.state_size": 64,
    "ssm.time_step_rank": 4,
    "ssm.group_count": 2,
    "kda.head_dim": 64,
    "kda.gate_lower_bound": -5.0,
    "kda.safe_gate": True,
    "shortconv.l_cache": 33,
    "wkv.head_size": 32,
    "time_mix_extra_dim": 32,
    "time_decay_extra_dim": 32,
    "attention.decay_lora_rank": 8,
    "attention.iclr_lora_rank": 8,
    "attention.value_residual_mix_lora_rank": 8,
    "attention.gate_lora_rank": 8,
    "embedding_length_per_layer_input": 32,
    "swiglu_clamp_exp": 10.0,
}
_LATENT = {
    "attention.head_count_kv": 1,
    "attention.key_length": 96,
    "attention.value_length": 64,
    "attention.key_length_mla": 64,
    "attention.value_length_mla": 32,
    "rope.dimension_count": 32,
}
_HYPER_CONNECTIONS = {
    "hyper_connection.count": 4,
    "hyper_connection.sinkhorn_iterations": 2,
    "hyper_connection.epsilon": 1e-6,
    "hyper_connection.low_rank": 8,
    "hyper_connection.magnitude": 2.0,
}


def _own_keys(layers):
    """For each group of architectures, the keys that only those can take."""

    def cycle(*values):
        return [values[at % len(values)] for at in range(layers)]

    return {
        "deepseek2 deepseek32 glm-dsa dots3note hy_v4 mistral4": _LATENT,
        "kimi-linear kimi-k3 bailingmoe3 glm5-next": _LATENT
        | {"attention.head_count_kv": cycle(1, 0, 0)},
        "jamba plamo2 granitehybrid lfm2 lfm2moe": {"attention.head_count_kv": cycle(2, 0, 0)},
        "nemotron_h nemotron_h_moe": {
            "attention.head_count_kv": cycle(2, 0, 0, 0),
            "feed_forward_length": [*cycle(0, 32, 0, 32)[:LAYERS], 32][:layers],
        },
        "dots3note gemma4 granite_swa maple mimo2 spark2_5 step35": {
            "attention.sliding_window_pattern": cycle(False, True, True)
        },
        "mimo2 openelm": {"attention.head_count_kv": cycle(1, 2, 2)},
        "deepseek4 glm5-next hy_v4 qwen4exp": _HYPER_CONNECTIONS,
        "mamba jamba": {"ssm.group_count": 0},
        "dots3note glm-dsa hy_v4": {"attention.indexer.types": cycle(1, 0)[:LAYERS]},
        "dots3note": {
            "attention.kv_lora_rank_swa": 96,
            "attention.key_length_swa": 128,
            "attention.value_length_swa": 96,
            "attention.key_length_mla_swa": 64,
            "attention.value_length_mla_swa": 32,
        },
        "deepseek4": {
            "attention.head_count_kv": 1,
            "attention.compress_ratios": [*cycle(0, 4, 128)[:LAYERS], 0],
            "attention.compress_rope_freq_base": 1e4,
            "attention.output_group_count": 2,
            "attention.output_lora_rank": 8,
            "expert_gating_func": 4,
            "hash_layer_count": 0,
        },
        "qwen4exp": {
            "attention.compress_ratios": cycle(4),
            "ple.layers": [1],
            "ple.ngram_size": 2,
            "ple.heads_per_ngram": 1,
            "ple.conv_kernel": 4,
            "ple.eos_token_id": 0,
            "ple.layer_multipliers": [1, 3],
            "ple.head_offsets": [0],
            "ple.head_vocab_sizes": [32],
        },
        "gemma4 gemma-embedding2": {
            "attention.key_length_swa": 64,
            "attention.value_length_swa": 64,
        },
        "kimi-k3": {
            "attn_res.block_size": 4,
            "activation.situ_beta": 1.0,
            "activation.situ_linear_beta": 1.0,
        },
        "graniteswitch": {
            "adapters.count": 1,
            "adapters.lora_rank": 8,
            "adapters.token_ids_activate": [1],
            "adapters.token_ids_substitute": [2],
        },
        "hrm_text": {"hrm.layers_per_stack": 2, "hrm.h_cycles": 2, "hrm.l_cycles": 2},
    }


def names(engine_source):
    table = (engine_source / "src" / "llama-arch.cpp").read_text()
    return re.findall(r'\{ LLM_ARCH_(?!UNKNOWN)\w+, +"([^"]+)" +\}', table)


def write_header(path, architecture, *, mtp=False):
    """With `mtp`, a multi-token prediction layer follows the others."""
    layers = {"gemma3n": 25, "exaone4": 64}.get(architecture, LAYERS) + mtp
    keys = _KEYS | {"block_count": layers, "nextn_predict_layers": int(mtp)}
    for group, own in _own_keys(layers).items():
        keys |= own if architecture in group.split() else {}
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in keys.items():
        if key.startswith("ple.") and key.endswith(("multipliers", "offsets", "sizes")):
            kinds = gguf.GGUFValueType
            writer.add_key_value(f"{architecture}.{key}", value, kinds.ARRAY, kinds.UINT64)
        else:
            add_value(writer, f"{architecture}.{key}", value)
    for key in ("alpha_n", "alpha_p", "beta", "eps"):
        writer.add_float32(f"xielu.{key}", 1.0)
    writer.add_token_type_count(2)
    writer.add_tokenizer_model("no_vocab")
    return finish(writer)
