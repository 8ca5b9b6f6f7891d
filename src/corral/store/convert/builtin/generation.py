"""All that a text generator needs besides weights: vocabulary, chat template, sampling defaults."""

from __future__ import annotations

from typing import Annotated

from pydantic import BaseModel, Field

from corral.store.convert.builtin.tokenizer import Vocabulary, read_vocabulary
from corral.store.convert.checkpoint import Checkpoint, Unconvertible
from corral.store.convert.plan import Metadata
from corral.store.convert.tokenizer_json import Frame

# The engine stops at these by their text. It has two more places for others.
_KNOWN_ENDINGS = {
    "</s>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<end_of_turn>",
    "<end_of_utterance>",
}
_SPARE_ENDINGS = ("eot_token_id", "eom_token_id")
# Fill-in-the-middle markers, each as (prefix, suffix, middle).
_INFILL_MARKERS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),
    ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),
    ("▁<PRE>", "▁<SUF>", "▁<MID>"),
)
_INFILL_KEYS = ("fim_pre_token_id", "fim_suf_token_id", "fim_mid_token_id")

_Amount = Annotated[float, Field(ge=0, lt=1e30)]


class TokenIds(BaseModel):
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None

    @property
    def endings(self) -> list[int]:
        ids = self.eos_token_id
        return [ids] if isinstance(ids, int) else ids or []


class _Sampling(BaseModel):
    temperature: _Amount | None = Field(None, serialization_alias="temp")
    top_k: Annotated[int, Field(lt=1 << 31)] | None = None
    top_p: _Amount | None = None
    min_p: _Amount | None = None
    repetition_penalty: _Amount | None = Field(None, serialization_alias="penalty_repeat")


class _Token(BaseModel):
    content: str


class _NamedTemplate(BaseModel):
    name: str
    template: str


class _TokenizerConfig(BaseModel):
    bos_token: str | _Token | None = None
    eos_token: str | _Token | None = None
    add_bos_token: bool | None = None
    add_eos_token: bool | None = None
    chat_template: str | list[_NamedTemplate] | None = None


def text_vocabulary(checkpoint: Checkpoint, config: TokenIds, vocab_size: int) -> Vocabulary:
    """A decoder's vocabulary, with the tokens that open and close a text."""
    vocabulary = read_vocabulary(checkpoint, vocab_size, ("BPE",))
    stated = checkpoint.read("generation_config.json", TokenIds, optional=True)
    tokenizer = checkpoint.read("tokenizer_config.json", _TokenizerConfig, optional=True)
    older = checkpoint.read("special_tokens_map.json", _TokenizerConfig, optional=True)
    tokenizer.bos_token = tokenizer.bos_token or older.bos_token
    tokenizer.eos_token = tokenizer.eos_token or older.eos_token
    _check_added_tokens(vocabulary, "".join(chat_templates(checkpoint).values()))
    vocabulary.settings |= _boundaries(
        vocabulary, tokenizer, stated.endings or config.endings, config.bos_token_id
    )
    return vocabulary


def generation_metadata(checkpoint: Checkpoint, config: TokenIds, vocab_size: int) -> Metadata:
    vocabulary = text_vocabulary(checkpoint, config, vocab_size)
    sampling = checkpoint.read("generation_config.json", _Sampling, optional=True)
    templates = chat_templates(checkpoint)
    for markers in _INFILL_MARKERS:
        if all(marker in vocabulary.ids for marker in markers):
            ids = (vocabulary.ids[marker] for marker in markers)
            vocabulary.settings.update(zip(_INFILL_KEYS, ids, strict=True))
    metadata = vocabulary.metadata()
    # These are the two templates that the engine chooses between.
    for name, suffix in (("default", ""), ("tool_use", ".tool_use")):
        if templates.get(name):
            metadata[f"tokenizer.chat_template{suffix}"] = templates[name]
    defaults = sampling.model_dump(by_alias=True, exclude_none=True)
    # A top_k of -1 is another way to write "off".
    return metadata | {f"general.sampling.{key}": max(x, 0) for key, x in defaults.items()}


def chat_templates(checkpoint: Checkpoint) -> dict[str, str]:
    """The chat templates by name, from the newest of their three homes that has any."""
    if checkpoint.has("chat_template.jinja"):
        files = {
            "default": "chat_template.jinja",
            "tool_use": "additional_chat_templates/tool_use.jinja",
        }
        return {name: checkpoint.text(file) for name, file in files.items() if checkpoint.has(file)}
    processor = checkpoint.read("chat_template.json", _TokenizerConfig, optional=True)
    tokenizer = checkpoint.read("tokenizer_config.json", _TokenizerConfig, optional=True)
    found = processor.chat_template or tokenizer.chat_template or []
    return {"default": found} if isinstance(found, str) else {t.name: t.template for t in found}


def _check_added_tokens(vocabulary: Vocabulary, templates: str) -> None:
    """Looks only at tokens that a prompt can hold: many a padding token has such flags too."""
    for token in vocabulary.added:
        if token.special and token.content not in templates:
            continue
        if token.content not in vocabulary.ids:
            raise Unconvertible(f"the model has no embedding for its token {token.content!r}")
        if token.lstrip or token.rstrip or token.single_word:
            raise Unconvertible(
                f"its token {token.content!r} sets lstrip, rstrip or single_word, "
                "which the engine ignores"
            )


def _boundaries(
    vocabulary: Vocabulary, tokenizer: _TokenizerConfig, endings: list[int], bos_id: int | None
) -> Metadata:
    """The tokens that open and close a text, and whether they are added unasked."""
    bos, eos = (
        token.content if isinstance(token, _Token) else token
        for token in (tokenizer.bos_token, tokenizer.eos_token)
    )
    stated: Frame = (
        [bos] if bos and tokenizer.add_bos_token else [],
        [eos] if eos and tokenizer.add_eos_token else [],
    )
    before, after = vocabulary.frame or stated
    if len(before) > 1 or len(after) > 1:
        raise Unconvertible("its tokenizer puts several tokens before or after each text")

    def valid(*ids: int | None) -> list[int]:
        return [i for i in dict.fromkeys(ids) if i is not None and 0 <= i < len(vocabulary.tokens)]

    def ids_of(*tokens: str | None) -> list[int]:
        return [vocabulary.ids[token] for token in tokens if token in vocabulary.ids]

    stops = valid(*ids_of(*after, eos), *endings)
    if not stops:
        raise Unconvertible("it names no token that ends a text")
    spare = [index for index in stops[1:] if vocabulary.tokens[index] not in _KNOWN_ENDINGS]
    if len(spare) > len(_SPARE_ENDINGS):
        raise Unconvertible(f"it has {len(stops)} end tokens, more than the engine can stop at")
    return {
        # Left unset, this would be token 11, whatever that is.
        "bos_token_id": valid(*ids_of(*before, bos), bos_id, stops[0])[0],
        "eos_token_id": stops[0],
        "add_bos_token": bool(before),
        "add_eos_token": bool(after),
        **dict(zip(_SPARE_ENDINGS, spare, strict=False)),
    }
