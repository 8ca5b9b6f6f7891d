"""A model's tokenizer, for the `tokenizers` library: its own, or one built from its vocabulary."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from corral.core.errors import InvalidModel
from corral.gguf import keys
from corral.gguf.pre_tokenizers import PRE_TOKENIZERS, normal_form

if TYPE_CHECKING:
    from tokenizers import Tokenizer

SPACE = "▁"
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4


def read_tokenizer(metadata: Mapping[str, Any]) -> Tokenizer | None:
    """It neither pads nor cuts. None for a vocabulary whose rules only the engine has."""
    from tokenizers import Tokenizer

    try:
        own = metadata.get(keys.TOKENIZER_JSON)
        tokenizer = Tokenizer.from_str(own) if own else _from_vocabulary(metadata)
    except BaseException as error:
        # A panic in the library is no `Exception`.
        if isinstance(error, KeyboardInterrupt | SystemExit):
            raise
        cause = str(error).partition("\n")[0][:200]
        raise InvalidModel(f"The model's tokenizer is damaged: {cause}.") from None
    if tokenizer:
        tokenizer.no_padding()
        tokenizer.no_truncation()
    return tokenizer


def _from_vocabulary(metadata: Mapping[str, Any]) -> Tokenizer | None:
    from tokenizers import AddedToken

    prefix = "tokenizer.ggml."
    vocabulary = {k.removeprefix(prefix): v for k, v in metadata.items() if k.startswith(prefix)}
    build = _BUILDERS.get(vocabulary.get("model", ""))
    if not build or not (tokenizer := build(vocabulary)):
        return None
    if normal_form(metadata) and not tokenizer.normalizer:
        from tokenizers.normalizers import NFC

        tokenizer.normalizer = NFC()
    tokenizer.add_tokens(
        [
            AddedToken(text, special=kind != _USER_DEFINED, normalized=False)
            for text, kind in zip(
                vocabulary["tokens"], vocabulary.get("token_type", ()), strict=False
            )
            if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED)
        ]
    )
    return tokenizer


def _word_piece(vocabulary: Mapping[str, Any]) -> Tokenizer:
    from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

    def spelled(text: str, kind: int) -> str:
        """GGUF marks the pieces that start a word, and WordPiece those that continue one."""
        if kind != _NORMAL or (text.startswith("[") and text.endswith("]")):
            return text
        return text[1:] if text.startswith(SPACE) and text != SPACE else f"##{text}"

    tokens = vocabulary["tokens"]
    pieces = list(map(spelled, tokens, vocabulary.get("token_type", [_NORMAL] * len(tokens))))
    unknown = pieces[vocabulary.get("unknown_token_id", 100)]
    ids = {piece: at for at, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.WordPiece(ids, unk_token=unknown))
    tokenizer.normalizer = normalizers.BertNormalizer(
        lowercase=vocabulary.get("normalizer.lowercase", True),
        strip_accents=vocabulary.get("normalizer.strip_accents"),
    )
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    return tokenizer


def _unigram(vocabulary: Mapping[str, Any]) -> Tokenizer:
    from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

    pieces = list(zip(vocabulary["tokens"], vocabulary["scores"], strict=True))
    tokenizer = Tokenizer(models.Unigram(pieces, vocabulary.get("unknown_token_id", 2), False))
    if character_map := vocabulary.get("precompiled_charsmap"):
        tokenizer.normalizer = normalizers.Precompiled(bytes(b % 256 for b in character_map))
    scheme = "always" if vocabulary.get("add_space_prefix") else "never"
    collapses = [pre_tokenizers.WhitespaceSplit()] * bool(
        vocabulary.get("remove_extra_whitespaces")
    )
    spaces = pre_tokenizers.Metaspace(SPACE, prepend_scheme=scheme)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*collapses, spaces])
    return tokenizer


def _byte_level(vocabulary: Mapping[str, Any]) -> Tokenizer | None:
    from tokenizers import Regex, Tokenizer, models, pre_tokenizers

    rules = {name: rule for rule, name in PRE_TOKENIZERS.items()}
    if not (rule := rules.get(vocabulary.get("pre", ""))):
        return None
    ids = {token: at for at, token in enumerate(vocabulary["tokens"])}
    pairs = (merge.partition(" ")[::2] for merge in vocabulary["merges"])
    merges = [pair for pair in pairs if all(part in ids for part in (*pair, "".join(pair)))]
    tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=rule.ignore_merges))
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in rule.patterns]
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, as_bytes])
    return tokenizer


def _byte_fallback(vocabulary: Mapping[str, Any]) -> Tokenizer:
    from tokenizers import Tokenizer, models, normalizers

    ids, scores = {token: at for at, token in enumerate(vocabulary["tokens"])}, vocabulary["scores"]
    # SentencePiece joins any two pieces that make up a third, the best-scoring result first.
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(ids, key=lambda token: -scores[ids[token]])
        for cut in range(1, len(token))
        if token[:cut] in ids and token[cut:] in ids
    ]
    tokenizer = Tokenizer(models.BPE(ids, merges, byte_fallback=True))
    prepends = [normalizers.Prepend(SPACE)] * vocabulary.get("add_space_prefix", True)
    tokenizer.normalizer = normalizers.Sequence([*prepends, normalizers.Replace(" ", SPACE)])
    return tokenizer


# By the engine's names for the algorithms.
_BUILDERS = {"bert": _word_piece, "t5": _unigram, "gpt2": _byte_level, "llama": _byte_fallback}
