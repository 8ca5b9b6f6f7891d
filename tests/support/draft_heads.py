"""Draft heads of each kind that the engine runs, laid out to suit a model of `architectures.py`."""

from tests.support.architectures import HEAD, VOCABULARY, Blocks, Layout


def with_mtp(model):
    """The model with a multi-token prediction layer after its last, which that one resembles."""
    count, width = model.keys["block_count"], model.keys["embedding_length"]
    last = f"blk.{count - 1}."
    block = {k.removeprefix(last): shape for k, shape in model.shapes.items() if k.startswith(last)}
    block |= {"nextn.eh_proj": [width, 2 * width], "nextn.enorm": [width], "nextn.hnorm": [width]}
    return Layout(
        model.architecture,
        model.keys | {"block_count": count + 1, "nextn_predict_layers": 1},
        model.shapes | {f"blk.{count}.{name}": shape for name, shape in block.items()},
    )


def mtp(model):
    """That layer in a file of its own, with copies of the embeddings and the output."""
    whole = with_mtp(model)
    trunk = {name for name in model.shapes if name.startswith("blk.")}
    return whole._replace(shapes={k: shape for k, shape in whole.shapes.items() if k not in trunk})


def assistant(model):
    """Gemma 4's. It is narrower than its model, and attends to that model's own cache."""
    width, heads = model.keys["embedding_length"], model.keys["attention.head_count"]
    b = Blocks(width // 2, 2)

    def block(at):
        length = HEAD * (1 + at)
        attention = {"attn_q": [heads * length, b.width], "attn_output": [b.width, heads * length]}
        attention |= {"attn_q_norm": [length], "layer_output_scale": [1]}
        return attention | b.dense() | b.norms("attn", "ffn", "post_attention", "post_ffw")

    keys = model.keys | {
        "block_count": b.layers,
        "nextn_predict_layers": b.layers,
        "embedding_length": b.width,
        "embedding_length_out": width,
        "feed_forward_length": b.inner,
        "attention.sliding_window_pattern": [True, False],
    }
    shapes = b.norms("output") | {
        "token_embd": [VOCABULARY, b.width],
        "rope_freqs": [HEAD],
        "nextn.pre_projection": [b.width, 2 * width],
        "nextn.post_projection": [width, b.width],
    }
    return Layout("gemma4-assistant", keys, shapes | b.stack(block))


def eagle3(model):
    """One layer, which reads a token beside the hidden states of three of the model's layers."""
    b = Blocks(model.keys["embedding_length"], 1)
    block = b.dense() | b.norms("attn", "ffn") | b.attention() | {"attn_norm_2": [b.width]}
    block |= {name: [block[name][0], 2 * b.width] for name in ("attn_q", "attn_k", "attn_v")}
    keys = b.keys() | {"target_layers": [1, 2, 4], "target_hidden_size": b.width}
    shapes = b.norms("output") | {"fc": [b.width, 3 * b.width], "output": [VOCABULARY, b.width]}
    return Layout("eagle3", keys, shapes | b.stack(lambda _: block))


def dflash(model):
    """It drafts a whole block in one pass, with the model's own embeddings and output."""
    b = Blocks(model.keys["embedding_length"], 2)
    block = b.dense() | b.norms("attn", "ffn") | b.attention(normed=True)
    keys = b.keys() | {"target_layers": [1, 4], "block_size": 8}
    shapes = b.norms("output", "enc.output") | {"fc": [b.width, 2 * b.width]}
    return Layout("dflash", keys, shapes | b.stack(lambda _: block))


def dspark(model):
    """DFlash, with a small table that conditions each drafted token on the one before."""
    head, table = dflash(model), [VOCABULARY, 8]
    return head._replace(shapes=head.shapes | {"markov_w1": table, "markov_w2": table})
