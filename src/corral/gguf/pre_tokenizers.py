"""How byte-level BPE prepares and splits text, by the names that GGUF has for the rules."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from corral.gguf import keys

DIGIT = r"\p{N}"
GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_DEEPSEEK_CODER = (
    "[\r\n]",
    r"\s?\p{L}+",
    r"\s?\p{P}+",
    "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+",
    DIGIT,
)

# Their tokenizers compose accents, which only Corral's own files say.
_COMPOSING = ("qwen2", "qwen35", "deepseek-r1-qwen", "mpt")


class Rule(NamedTuple):
    patterns: tuple[str, ...]
    """Those that split a text, in order."""
    ignore_merges: bool = False
    """Whether a word that is in the vocabulary skips the merges."""


PRE_TOKENIZERS = {
    Rule((GPT2,)): "gpt-2",
    Rule((DIGIT, GPT2)): "smollm",
    Rule((_LLAMA3,), True): "llama-bpe",
    Rule((_LLAMA3,)): "smaug-bpe",
    Rule((_LLAMA3.replace("{1,3}", ""),)): "qwen2",
    Rule((_TEKKEN,), True): "tekken",
    Rule(_DEEPSEEK_CODER): "deepseek-coder",
}


def normal_form(metadata: Mapping[str, Any]) -> str:
    """Empty for a tokenizer that takes accents as they come."""
    usual = "NFC" if metadata.get("tokenizer.ggml.pre") in _COMPOSING else ""
    return str(metadata.get(keys.NORMAL_FORM, usual))
