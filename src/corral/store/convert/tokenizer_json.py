"""The contents of tokenizer.json, in the terms of the `tokenizers` library."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple, TypeAlias

from pydantic import BaseModel, Field, FiniteFloat, NonNegativeInt, model_validator

Algorithm: TypeAlias = Literal["BPE", "WordPiece", "Unigram"]
# The special tokens put before and after every text.
Frame: TypeAlias = tuple[list[str], list[str]]


class Pairing(NamedTuple):
    """How two texts are joined."""

    separators: int
    second_segment: bool


class Stage(BaseModel):
    """A normaliser, pre-tokenizer or post-processor: the fields of all the kinds that we read."""

    type: str
    normalizers: list[Stage] = []
    pretokenizers: list[Stage] = []
    processors: list[Stage] = []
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
    precompiled_charsmap: str | None = Field(default=None, exclude=True)
    pair: list[dict[str, dict[str, Any]]] = []
    single: list[dict[str, dict[str, Any]]] = []
    cls: tuple[str, int] | None = None
    sep: tuple[str, int] | None = None

    @property
    def prepends(self) -> str:
        """Where a `Metaspace` does: "always", "first" or "never"."""
        return self.prepend_scheme if self.add_prefix_space else "never"


class AddedToken(BaseModel):
    id: NonNegativeInt
    content: str
    special: bool = False
    normalized: bool = False
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False


class Model(BaseModel):
    type: Algorithm
    vocab: dict[str, NonNegativeInt] = {}
    pieces: list[tuple[str, FiniteFloat]] = []
    """Unigram's `vocab`: each token with its log-probability, in the order of their ids."""
    merges: list[str | tuple[str, str]] = []
    unk_token: str | None = None
    unk_id: NonNegativeInt | None = None
    byte_fallback: bool = False
    ignore_merges: bool = False
    continuing_subword_prefix: str | None = None
    end_of_word_suffix: Literal["", None] = None

    @model_validator(mode="before")
    @classmethod
    def _tell_the_algorithm(cls, fields: Any) -> Any:
        """Early files, such as GPT-2's, leave it to be told from their fields."""
        if not isinstance(fields, dict):
            return fields
        if isinstance(fields.get("vocab"), list):
            return {"type": "Unigram", **fields, "vocab": {}, "pieces": fields["vocab"]}
        return {"type": "BPE" if "merges" in fields else "WordPiece", **fields}

    @property
    def entries(self) -> list[tuple[str, int]]:
        """Each token with its id."""
        return [*self.vocab.items(), *((piece, at) for at, (piece, _) in enumerate(self.pieces))]


class Pipeline(BaseModel):
    """The part of the file that is quick to read."""

    normalizer: Stage | None = None
    pre_tokenizer: Stage | None = None

    @property
    def preparation(self) -> list[Stage]:
        """All that is done to a text before the model splits it."""
        return [*flattened(self.normalizer), *flattened(self.pre_tokenizer)]


class Definition(Pipeline):
    model: Model
    added_tokens: list[AddedToken] = []
    post_processor: Stage | None = None

    @property
    def frame(self) -> Frame | None:
        for stage in flattened(self.post_processor):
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

    @property
    def pairing(self) -> Pairing:
        for stage in flattened(self.post_processor):
            if stage.type == "RobertaProcessing":
                return Pairing(2, False)
            texts = [at for at, piece in enumerate(stage.pair) if "Sequence" in piece]
            if len(texts) == 2:
                first, second = texts
                segment = stage.pair[second]["Sequence"].get("type_id")
                return Pairing(second - first - 1, bool(segment))
        return Pairing(1, True)


def flattened(stage: Stage | None) -> Iterator[Stage]:
    if stage and stage.type == "Sequence":
        for inner in (*stage.normalizers, *stage.pretokenizers, *stage.processors):
            yield from flattened(inner)
    elif stage:
        yield stage
