"""Random-weight models of many architectures, which the engine loads and runs."""

import re
import string

import gguf
import numpy as np

from tests.support import architectures as layouts
from tests.support.gguf_files import add_value, finish

# One for each kind of memory.
_KINDS = {
    "llama": layouts.llama,
    "gemma3": layouts.gemma3,
    "moe": layouts.mixtral,
    "hybrid": layouts.lfm2,
    "mamba": layouts.mamba,
}
# By llama.cpp's own names.
_ARCHITECTURES = {
    "llama": layouts.llama,
    "llama4": layouts.llama4,
    "smallthinker": layouts.smallthinker,
    "qwen3moe": layouts.qwen3moe,
    "deepseek2": layouts.deepseek2,
    "gemma3": layouts.gemma3,
    "gemma4": layouts.gemma4,
    "gpt-oss": layouts.gpt_oss,
    "qwen35": layouts.qwen35,
    "lfm2": layouts.lfm2,
    "granitehybrid": layouts.granitehybrid,
    "nemotron_h": layouts.nemotron_h,
    "mamba2": layouts.mamba2,
}
_LAYOUTS = _KINDS | _ARCHITECTURES
KINDS, ARCHITECTURES = tuple(_KINDS), tuple(_ARCHITECTURES)
CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
_MARKER = r"<\|\w+\|?>|<\w+\|>|</?(?:think|tool_call|tool_response)>"


def tiny_model(folder, kind, *, width=64, layers=6, template=CHATML):
    """`kind` is one of `KINDS` or of `ARCHITECTURES`."""
    layout, seed = layout_of(kind, width=width, layers=layers), list(_LAYOUTS).index(kind)
    return write_model(folder / f"tiny-{kind}.gguf", layout, seed=seed, template=template)


def layout_of(kind, *, width=64, layers=6):
    return _LAYOUTS[kind](layouts.Blocks(width, layers))


def write_model(path, layout, *, seed=0, template=CHATML, letters=string.ascii_lowercase):
    """Each byte and each marker of the template is a token.

    Replies are made of `letters`, and practically never end. With few, drafts are often right."""
    rng = np.random.default_rng(seed)
    writer = gguf.GGUFWriter(path, layout.architecture)
    for key, value in layout.keys.items():
        add_value(writer, f"{layout.architecture}.{key}", value)
    tokens = _add_vocabulary(writer, template)
    if layout.architecture == "dflash":
        writer.add_mask_token_id(0)
    is_letter = np.array([len(token) == 1 and token in letters for token in tokens])
    output = "output" if "output" in layout.shapes else "token_embd"
    for name, shape in layout.shapes.items():
        values = _values(rng, name, [len(tokens) if n == layouts.VOCABULARY else n for n in shape])
        if layout.architecture == "gemma4" and name.endswith(("token_embd", "attn_q_norm")):
            # It scales embeddings up and scores not at all. Left so, the last token would drown
            # all before it, and rounding would decide what is attended to.
            values *= shape[-1] ** -0.5
        if name == output:
            values *= 8 * is_letter[:, None]
            if len(letters) < 16:
                # Other tokens score zero, so one of the letters must always score more.
                values[is_letter] -= values[is_letter].mean(axis=0)
        is_bare = name.endswith((".bias", "ssm_a", "ssm_d"))
        writer.add_tensor(name if is_bare else f"{name}.weight", values)
    return finish(writer)


def tiny_projector(folder, *, width=64):
    """Gemma 3's kind, which turns an image into four tokens for any model of that width."""
    rng, writer = np.random.default_rng(0), gguf.GGUFWriter(folder / "eye.gguf", "clip")
    layout = layouts.gemma3_projector(width)
    for key, value in layout.keys.items():
        add_value(writer, f"clip.{key}", value)
    for name, shape in layout.shapes.items():
        writer.add_tensor(f"{name}.weight", _values(rng, name, shape))
    return finish(writer)


def _values(rng, name, shape):
    values = rng.standard_normal(shape, np.float32)
    if name.endswith(("norm", "norm_2", "rope_freqs", "scale")):
        return np.ones(shape, np.float32)
    if name.endswith("ssm_a"):
        # A state that decays slowly remembers the start of a prompt.
        return -np.abs(values) / 20
    return values if name == "token_embd" else values * shape[-1] ** -0.5


def _add_vocabulary(writer, template):
    # Byte-level BPE spells the bytes that do not print as characters from 256 on.
    printing = [*range(33, 127), *range(161, 173), *range(174, 256)]
    spare = iter(range(256, 512))
    spelled = [chr(byte if byte in printing else next(spare)) for byte in range(256)]
    # The engine wants at least one merge.
    markers = sorted(set(re.findall(_MARKER, template)) - set(_SPECIAL))
    tokens = [*_SPECIAL, *spelled, spelled[0] * 2, *markers]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_merges([f"{spelled[0]} {spelled[0]}"])
    kinds = gguf.TokenType
    types = dict.fromkeys(markers, kinds.USER_DEFINED) | dict.fromkeys(_SPECIAL, kinds.CONTROL)
    writer.add_token_types([types.get(token, kinds.NORMAL) for token in tokens])
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(2)
    writer.add_add_bos_token(False)
    writer.add_chat_template(template)
    return tokens
