"""Ollama mends some of its library's GGUF files as it loads them. No other engine does."""

from __future__ import annotations

from corral.gguf.header import Header
from corral.gguf.traits import mode_of
from corral.store.model import Preview

# llama.cpp knows these under other names.
_ARCHITECTURES = {"gptoss", "qwen25vl", "glm4moelite", "glmocr", "deepseekocr", "mllama"}
# Towers and heads that llama.cpp wants in a file of their own, or under other names.
_TENSORS = ("v.", "a.", "mm.", "mtp.", "dense.0.", "model.vision_tower.")
_KEYS = ("rope.global.freq_base", "rope.scaling.beta_fast", "ssm.v_head_reordered")


def fault_of(preview: Preview) -> str | None:
    header = preview.weights[0]
    if is_private_layout(header):
        problem = "is in a GGUF layout that only Ollama can load"
    elif (
        mode_of(header) == "generate"
        and not preview.package.template
        and "tokenizer.chat_template" not in header.metadata
    ):
        problem = "has no chat template in its GGUF file, so it can only continue raw text"
    else:
        return None
    family = preview.name.rpartition("/")[2].partition(":")[0]
    return (
        f"{preview.name} {problem}. Pull a GGUF repository from Hugging Face instead: search it "
        f'for "{family} GGUF", then run: corral pull OWNER/REPO'
    )


def is_private_layout(header: Header) -> bool:
    return (
        header.architecture in _ARCHITECTURES
        or any(header.get(key) is not None for key in _KEYS)
        or any(tensor.name.startswith(_TENSORS) for tensor in header.tensors)
    )
