"""Restates tokenizer.json in the engine's terms.

The engine does not interpret that file. It has a few algorithms and a fixed list of ways to split
text, so a definition is either recognised as one of them or refused.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from gguf import TokenType
from pydantic import BaseModel, NonNegativeInt

from corral.store.convert.checkpoint import Checkpoint, Unconvertible
from corral.store.convert.plan import Metadata, prefixed

_SPACE = "▁"
_DIGIT = r"\p{N}"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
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
    _DIGIT,
)

# (the patterns that split text, in order; whether a word in the vocabulary skips the merges)
PRE_TOKENIZERS: dict[tuple[tuple[str, ...], bool], str] = {
    ((_GPT2,), False): "gpt-2",
    ((_DIGIT, _GPT2), False): "smollm",
    ((_LLAMA3,), True): "llama-bpe",
    ((_LLAMA3,), False): "smaug-bpe",
    ((_LLAMA3.replace("{1,3}", ""),), False): "qwen2",
    ((_TEKKEN,), True): "tekken",
    (_DEEPSEEK_CODER, False): "deepseek-coder",
}


class _Stage(BaseModel):
    """A normaliser, pre-tokenizer or post-processor: the fields of all the kinds that we read."""

    type: str
    normalizers: list[_Stage] = []
    pretokenizers: list[_Stage] = []
    processors: list[_Stage] = []
    pattern: dict[str, str] = {}
    behavior: str = ""
    invert: bool = False
    individual_digits: bool = False
    use_regex: bool = True
    add_prefix_space: bool = True
    prepend: str = ""
    content: str = ""
    replacement: str = ""
    prepend_scheme: str = "always"
    split: bool = True
    lowercase: bool = True
    strip_accents: bool | None = None
    clean_text: Literal[True] = True
    handle_chinese_chars: Literal[True] = True
    single: list[dict[str, dict[str, Any]]] = []
    cls: tuple[str, int] | None = None
    sep: tuple[str, int] | None = None


class AddedToken(BaseModel):
    id: NonNegativeInt
    content: str
    special: bool = False
    normalized: bool = False
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False


class _Model(BaseModel):
    type: Literal["BPE", "WordPiece"]
    vocab: dict[str, NonNegativeInt]
    merges: list[str | tuple[str, str]] = []
    unk_token: str | None = None
    byte_fallback: bool = False
    ignore_merges: bool = False
    continuing_subword_prefix: str | None = None
    end_of_word_suffix: Literal["", None] = None


class _Definition(BaseModel):
    model: _Model
    added_tokens: list[AddedToken] = []
    normalizer: _Stage | None = None
    pre_tokenizer: _Stage | None = None
    post_processor: _Stage | None = None


# The special tokens put before and after every text.
Frame: TypeAlias = tuple[list[str], list[str]]


@dataclass(slots=True)
class Vocabulary:
    tokens: list[str]
    types: list[TokenType]
    ids: dict[str, int]
    added: list[AddedToken]
    frame: Frame | None
    settings: Metadata

    def metadata(self) -> Metadata:
        # The engine aborts on a vocabulary with a repeated entry.
        token, count = Counter(self.tokens).most_common(1)[0]
        if count > 1:
            raise Unconvertible(f"the token {token!r} appears twice in tokenizer.json")
        listed: Metadata = {"tokens": self.tokens, "token_type": [int(t) for t in self.types]}
        return prefixed("tokenizer.ggml", self.settings | listed)

    def extend_to(self, size: int) -> None:
        """Adds entries that no text can produce."""
        self.types += [TokenType.UNUSED] * (size - len(self.tokens))
        self.tokens += map(_placeholder, range(len(self.tokens), size))


def read_vocabulary(
    checkpoint: Checkpoint, size: int, algorithm: Literal["BPE", "WordPiece"]
) -> Vocabulary:
    definition = checkpoint.read("tokenizer.json", _Definition)
    model = definition.model
    if model.type != algorithm:
        raise Unconvertible(f"its tokenizer is {model.type} where {algorithm} is expected")
    ids = model.vocab | {token.content: token.id for token in definition.added_tokens}
    vocabulary = Vocabulary([], [], ids, definition.added_tokens, _frame(definition), {})
    vocabulary.extend_to(size)
    for token, index in model.vocab.items():
        if index >= size:
            raise Unconvertible(f"its tokenizer has more tokens than the model's {size}")
        vocabulary.tokens[index], vocabulary.types[index] = token, TokenType.NORMAL
    for added in definition.added_tokens:
        if added.id < size:
            vocabulary.tokens[added.id] = added.content
            vocabulary.types[added.id] = (
                TokenType.CONTROL if added.special else TokenType.USER_DEFINED
            )
        else:
            # Training scripts often add a padding token that the model has no row for.
            del ids[added.content]
    if model.unk_token in ids:
        vocabulary.settings["unknown_token_id"] = ids[model.unk_token]
    if algorithm == "WordPiece":
        _as_word_piece(definition, vocabulary)
    elif model.continuing_subword_prefix:
        raise Unconvertible("its tokenizer marks the pieces that continue a word")
    elif model.byte_fallback:
        _as_sentence_piece(definition, vocabulary)
    else:
        _as_byte_level(definition, vocabulary)
    return vocabulary


def _as_byte_level(definition: _Definition, vocabulary: Vocabulary) -> None:
    for stage in _stages(definition.normalizer):
        raise _unknown("normalizer", [stage])
    stages = list(_stages(definition.pre_tokenizer))
    patterns = tuple(pattern for stage in stages for pattern in _split_patterns(stage))
    name = PRE_TOKENIZERS.get((patterns, definition.model.ignore_merges))
    if name is None or stages[-1].type != "ByteLevel":
        raise _unknown("pre_tokenizer", stages)
    merges = [m if isinstance(m, str) else " ".join(m) for m in definition.model.merges]
    if not merges:
        raise Unconvertible("its tokenizer has no merges")
    vocabulary.settings |= {"model": "gpt2", "pre": name, "merges": merges}


def _split_patterns(stage: _Stage) -> list[str]:
    if stage.type == "ByteLevel" and not stage.add_prefix_space:
        return [_GPT2] if stage.use_regex else []
    if stage.type == "Digits" and stage.individual_digits:
        return [_DIGIT]
    if stage.type == "Split" and stage.behavior == "Isolated" and "Regex" in stage.pattern:
        return [stage.pattern["Regex"]]
    raise _unknown("pre_tokenizer", [stage])


def _as_sentence_piece(definition: _Definition, vocabulary: Vocabulary) -> None:
    for byte in range(256):
        index = vocabulary.ids.get(f"<0x{byte:02X}>")
        if index is None:
            raise Unconvertible(f"its tokenizer has no token for the byte {byte:#04x}")
        vocabulary.types[index] = TokenType.BYTE
    for added in vocabulary.added:
        if added.normalized and not added.special and added.content in vocabulary.ids:
            # The engine looks for added tokens before it replaces spaces.
            vocabulary.tokens[added.id] = added.content.replace(_SPACE, " ")
    # The engine joins the pair whose result scores highest, so a score is a merge's rank, negated.
    merges = definition.model.merges
    scores = [-float(len(merges))] * len(vocabulary.tokens)
    for rank, merge in reversed(list(enumerate(merges))):
        joined = merge.replace(" ", "", 1) if isinstance(merge, str) else "".join(merge)
        if joined in vocabulary.ids:
            scores[vocabulary.ids[joined]] = -float(rank)
    vocabulary.settings |= {
        "model": "llama",
        "scores": scores,
        "add_space_prefix": _prepends_space(definition),
    }


def _prepends_space(definition: _Definition) -> bool:
    replaces = prepends = False
    for stage in (*_stages(definition.normalizer), *_stages(definition.pre_tokenizer)):
        if (stage.type, stage.prepend) == ("Prepend", _SPACE):
            prepends = True
        elif (stage.type, stage.pattern, stage.content) == ("Replace", {"String": " "}, _SPACE):
            replaces = True
        elif (stage.type, stage.replacement, stage.split) == ("Metaspace", _SPACE, False):
            replaces = True
            prepends |= stage.add_prefix_space and stage.prepend_scheme != "never"
        else:
            raise _unknown("text preparation", [stage])
    if not replaces:
        raise Unconvertible("its tokenizer falls back to bytes but does not write spaces as ▁")
    return prepends


def _as_word_piece(definition: _Definition, vocabulary: Vocabulary) -> None:
    stages = [*_stages(definition.normalizer), *_stages(definition.pre_tokenizer)]
    if [stage.type for stage in stages] != ["BertNormalizer", "BertPreTokenizer"]:
        raise _unknown("text preparation", stages)
    # WordPiece marks the pieces that continue a word; the engine marks those that start one.
    continues = re.compile(re.escape(definition.model.continuing_subword_prefix or "##") + "(.+)")
    for index, token in enumerate(vocabulary.tokens):
        if vocabulary.types[index] == TokenType.NORMAL:
            match = continues.fullmatch(token)
            vocabulary.tokens[index] = match[1] if match else _SPACE + token
    lowercase, strip_accents = stages[0].lowercase, stages[0].strip_accents
    vocabulary.settings |= {
        "model": "bert",
        "normalizer.lowercase": lowercase,
        "normalizer.strip_accents": lowercase if strip_accents is None else strip_accents,
    }


def _frame(definition: _Definition) -> Frame | None:
    for stage in _stages(definition.post_processor):
        if stage.cls and stage.sep:
            return [stage.cls[0]], [stage.sep[0]]
        if stage.type == "TemplateProcessing":
            before: list[str] = []
            after: list[str] = []
            side = before
            for piece in stage.single:
                if "SpecialToken" in piece:
                    side.append(str(piece["SpecialToken"].get("id")))
                else:
                    side = after
            return before, after
    return None


def _stages(stage: _Stage | None) -> Iterator[_Stage]:
    if stage and stage.type == "Sequence":
        for inner in (*stage.normalizers, *stage.pretokenizers, *stage.processors):
            yield from _stages(inner)
    elif stage:
        yield stage


def _placeholder(index: int) -> str:
    # Each algorithm splits at a space or rewrites it, so none can arrive at this text.
    return f"<unused {index}>"


def _unknown(part: str, stages: list[_Stage]) -> Unconvertible:
    described = ", ".join(stage.model_dump_json(exclude_defaults=True) for stage in stages)
    return Unconvertible(f"the engine has no match for its tokenizer's {part} ({described:.300})")
