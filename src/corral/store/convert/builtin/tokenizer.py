"""Restates tokenizer.json in the engine's terms.

The engine does not interpret that file. It has a few algorithms and a fixed list of ways to split
text, so a definition is either recognised as one of them or refused.
"""

from __future__ import annotations

import base64
import re
from collections import Counter
from dataclasses import dataclass, field

from gguf import TokenType

from corral.gguf.pre_tokenizers import DIGIT, GPT2, PRE_TOKENIZERS, Rule
from corral.gguf.tokenizer import SPACE
from corral.store.convert.checkpoint import Checkpoint, Unconvertible, Unknown
from corral.store.convert.plan import Metadata, prefixed
from corral.store.convert.tokenizer_json import (
    AddedToken,
    Algorithm,
    Definition,
    Frame,
    Pairing,
    Stage,
    flattened,
)


@dataclass(slots=True)
class Vocabulary:
    tokens: list[str]
    types: list[TokenType]
    ids: dict[str, int]
    added: list[AddedToken]
    frame: Frame | None
    pairing: Pairing
    settings: Metadata = field(default_factory=dict)
    scores: list[float] = field(default_factory=list)

    def metadata(self) -> Metadata:
        # The engine aborts on a vocabulary with a repeated entry.
        token, count = Counter(self.tokens).most_common(1)[0]
        if count > 1:
            raise Unconvertible(f"the token {token!r} appears twice in tokenizer.json")
        listed: Metadata = {"tokens": self.tokens, "token_type": [int(t) for t in self.types]}
        if self.scores:
            listed["scores"] = self.scores
        return prefixed("tokenizer.ggml", self.settings | listed)

    def extend_to(self, size: int) -> None:
        """Adds entries that no text can produce."""
        self.types += [TokenType.UNUSED] * (size - len(self.tokens))
        if self.scores:
            self.scores += [0.0] * (size - len(self.scores))
        self.tokens += map(_placeholder, range(len(self.tokens), size))


def read_vocabulary(
    checkpoint: Checkpoint, size: int, algorithms: tuple[Algorithm, ...]
) -> Vocabulary:
    if not checkpoint.has("tokenizer.json"):
        raise Unknown("it has no tokenizer.json")
    definition = checkpoint.read("tokenizer.json", Definition)
    model = definition.model
    if model.type not in algorithms:
        expected = " or ".join(algorithms)
        raise Unknown(f"its tokenizer is {model.type} where {expected} is expected")
    entries, added_tokens = model.entries, definition.added_tokens
    ids = dict(entries) | {token.content: token.id for token in added_tokens}
    vocabulary = Vocabulary([], [], ids, added_tokens, definition.frame, definition.pairing)
    vocabulary.extend_to(size)
    for token, index in entries:
        if index >= size:
            raise Unconvertible(f"its tokenizer has more tokens than the model's {size}")
        vocabulary.tokens[index], vocabulary.types[index] = token, TokenType.NORMAL
    for added in added_tokens:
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
    if model.type == "WordPiece":
        _as_word_piece(definition, vocabulary)
    elif model.type == "Unigram":
        _as_unigram(definition, vocabulary)
    elif model.continuing_subword_prefix:
        raise Unconvertible("its tokenizer marks the pieces that continue a word")
    elif model.byte_fallback:
        _as_sentence_piece(definition, vocabulary)
    else:
        _as_byte_level(definition, vocabulary)
    return vocabulary


def _as_byte_level(definition: Definition, vocabulary: Vocabulary) -> None:
    for stage in flattened(definition.normalizer):
        if stage.type != "NFC":
            raise _unknown("normalizer", [stage])
    stages = list(flattened(definition.pre_tokenizer))
    patterns = tuple(pattern for stage in stages for pattern in _split_patterns(stage))
    name = PRE_TOKENIZERS.get(Rule(patterns, definition.model.ignore_merges))
    if name is None or stages[-1].type != "ByteLevel":
        raise _unknown("pre_tokenizer", stages)
    merges = [m if isinstance(m, str) else " ".join(m) for m in definition.model.merges]
    if not merges:
        raise Unconvertible("its tokenizer has no merges")
    vocabulary.settings |= {"model": "gpt2", "pre": name, "merges": merges}


def _split_patterns(stage: Stage) -> list[str]:
    if stage.type == "ByteLevel" and not stage.add_prefix_space:
        return [GPT2] if stage.use_regex else []
    if stage.type == "Digits" and stage.individual_digits:
        return [DIGIT]
    if stage.type == "Split" and stage.behavior == "Isolated" and "Regex" in stage.pattern:
        return [stage.pattern["Regex"]]
    raise _unknown("pre_tokenizer", [stage])


def _as_sentence_piece(definition: Definition, vocabulary: Vocabulary) -> None:
    for byte in range(256):
        index = vocabulary.ids.get(f"<0x{byte:02X}>")
        if index is None:
            raise Unconvertible(f"its tokenizer has no token for the byte {byte:#04x}")
        vocabulary.types[index] = TokenType.BYTE
    for added in vocabulary.added:
        if added.special or added.content not in vocabulary.ids:
            continue
        if added.normalized:
            # The engine looks for added tokens before it replaces spaces.
            vocabulary.tokens[added.id] = added.content.replace(SPACE, " ")
        elif not added.content.strip(SPACE):
            # Gemma's runs of spaces. Merges make them, and as added tokens they would print as ▁.
            vocabulary.types[added.id] = TokenType.NORMAL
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


def _prepends_space(definition: Definition) -> bool:
    replaces = prepends = False
    for stage in definition.preparation:
        if (stage.type, stage.prepend) == ("Prepend", SPACE):
            prepends = True
        elif (stage.type, stage.pattern, stage.content) == ("Replace", {"String": " "}, SPACE):
            replaces = True
        elif (stage.type, stage.replacement, stage.split) == ("Metaspace", SPACE, False):
            replaces = True
            prepends |= stage.prepends != "never"
        # Gemma splits at spaces once there are none left.
        elif not (replaces and (stage.type, stage.pattern) == ("Split", {"String": " "})):
            raise _unknown("text preparation", [stage])
    if not replaces:
        raise Unconvertible("its tokenizer falls back to bytes but does not write spaces as ▁")
    return prepends


def _as_word_piece(definition: Definition, vocabulary: Vocabulary) -> None:
    """This and Unigram are for other programs. Corral splits an encoder's text itself."""
    # WordPiece marks the pieces that continue a word; the engine marks those that start one.
    continues = re.compile(re.escape(definition.model.continuing_subword_prefix or "##") + "(.+)")
    for index, token in enumerate(vocabulary.tokens):
        if vocabulary.types[index] == TokenType.NORMAL:
            match = continues.fullmatch(token)
            vocabulary.tokens[index] = match[1] if match else SPACE + token
    stages = {stage.type: stage for stage in definition.preparation}
    normalizer = stages.get("BertNormalizer", Stage(type="", lowercase="Lowercase" in stages))
    lowercase, strip_accents = normalizer.lowercase, normalizer.strip_accents
    vocabulary.settings |= {
        "model": "bert",
        "normalizer.lowercase": lowercase,
        "normalizer.strip_accents": lowercase if strip_accents is None else strip_accents,
    }


def _as_unigram(definition: Definition, vocabulary: Vocabulary) -> None:
    model = definition.model
    if model.unk_id is None or model.unk_id >= len(model.pieces):
        raise Unconvertible("its Unigram tokenizer has no token for unknown text")
    vocabulary.types[model.unk_id] = TokenType.UNKNOWN
    vocabulary.scores = [score for _, score in model.pieces]
    vocabulary.extend_to(len(vocabulary.tokens))
    stages = {stage.type: stage for stage in definition.preparation}
    spaces = stages.get("Metaspace")
    vocabulary.settings |= {
        "model": "t5",
        "unknown_token_id": model.unk_id,
        "add_space_prefix": bool(spaces and spaces.prepends != "never"),
        "remove_extra_whitespaces": bool(stages.keys() & {"WhitespaceSplit", "Replace"}),
    }
    if mapping := stages.get("Precompiled"):
        vocabulary.settings["precompiled_charsmap"] = _character_map(mapping)


def _character_map(stage: Stage) -> bytes:
    """The size of a trie, the trie, and the replacements that it points to, each ending in NUL."""
    try:
        data = base64.b64decode(stage.precompiled_charsmap or "", validate=True)
    except ValueError:
        data = b""
    if not 0 < int.from_bytes(data[:4], "little") < len(data) - 4 or data[-1]:
        raise Unconvertible("precompiled_charsmap in its tokenizer.json is damaged")
    return data


def _placeholder(index: int) -> str:
    # Each algorithm splits at a space or rewrites it, so none can arrive at this text.
    return f"<unused {index}>"


def _unknown(part: str, stages: list[Stage]) -> Unknown:
    described = ", ".join(stage.model_dump_json(exclude_defaults=True) for stage in stages)
    return Unknown(f"its tokenizer has a {part} of its own ({described:.300})")
