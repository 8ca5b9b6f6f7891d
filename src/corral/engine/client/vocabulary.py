"""What Corral must know about a model's tokens without asking the engine."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from corral.core.errors import InvalidRequest
from corral.core.util.text import whole_characters
from corral.engine.client.joiners import JOINER, JoinerFilter
from corral.engine.client.special_tokens import SpecialTokens
from corral.gguf import keys
from corral.gguf.header import Header
from corral.gguf.pre_tokenizers import normal_form
from corral.gguf.traits import infill_tokens

_UNKNOWN, _CONTROL, _USER_DEFINED = 2, 3, 4
# Converters label some markup as user-defined, and the engine promotes some to control tokens.
_CONTROL_SHAPE = re.compile(r"<[|｜].+>|<.+[|｜]>|<(?:start|end)_of_\w+>|</?s>|<[be]os>")
# The engine takes the space out of " ." and the like, except for these pre-tokenizers. One that
# is missing here only costs llguidance, where there are no hooks.
_KEEP_SPACES = {
    *("qwen2", "qwen35", "deepseek-r1-qwen", "deepseek-v3", "gpt-4o", "llama4", "tekken"),
    *("smollm", "command-r", "kimi-k2", "minimax-m2", "hunyuan", "bailingmoe2", "seed-coder"),
}


class Vocabulary:
    def __init__(self, header: Header) -> None:
        self._metadata = header.metadata
        self._texts: Sequence[str] = header.metadata.get("tokenizer.ggml.tokens", ())
        self.size = len(self._texts)
        sentencepiece = self._metadata.get("tokenizer.ggml.model") in ("llama", "t5")
        self.adds_space: bool = self._metadata.get("tokenizer.ggml.add_space_prefix", sentencepiece)
        self.prepend_scheme: str | None = self._metadata.get(keys.PREPEND_SCHEME)
        self._composes = normal_form(self._metadata) == "NFC"
        pre = self._metadata.get("tokenizer.ggml.pre")
        self.cleans_spaces = not sentencepiece and pre not in _KEEP_SPACES
        self._parsed: dict[bool, SpecialTokens] = {}

    @cached_property
    def special(self) -> frozenset[int]:
        types = self._metadata.get("tokenizer.ggml.token_type", ())
        return frozenset(
            token
            for token, kind in enumerate(types)
            if kind in (_UNKNOWN, _CONTROL)
            or (kind == _USER_DEFINED and _CONTROL_SHAPE.fullmatch(self._texts[token]))
        )

    @cached_property
    def named_ends(self) -> frozenset[int]:
        names = (f"tokenizer.ggml.{name}_token_id" for name in ("eos", "eot", "eom"))
        return frozenset(self._metadata[key] for key in names if key in self._metadata)

    def special_in(self, markup: str) -> dict[str, int]:
        """The special tokens that it spells."""
        found = (
            self._special_at(markup, first.start()) for first in self._control.finditer(markup)
        )
        return {text: self._by_spelling[text] for text in found}

    def is_printed(self, token: int) -> bool:
        """Whether a special token is text to the engine, in a reply and in llguidance."""
        return bool(self._metadata["tokenizer.ggml.token_type"][token] == _USER_DEFINED)

    def before_control(self, markup: str) -> str:
        """Up to its first token that the engine does not print."""
        hidden = (text for text, id in self.special_in(markup).items() if not self.is_printed(id))
        return markup[: min(map(markup.index, hidden), default=len(markup))]

    def _special_at(self, markup: str, start: int) -> str:
        ends = range(start + 2, len(markup) + 1)
        return next(markup[start:end] for end in ends if markup[start:end] in self._by_spelling)

    @cached_property
    def _by_spelling(self) -> dict[str, int]:
        return {self._texts[token]: token for token in self.special}

    def parsed(self, parse_special: bool) -> SpecialTokens:
        """Those that the engine looks for in a text. It always does for the user-defined."""
        if parse_special not in self._parsed:
            kinds = (_UNKNOWN, _CONTROL, _USER_DEFINED) if parse_special else (_USER_DEFINED,)
            types = self._metadata.get("tokenizer.ggml.token_type", ())
            ids = {self._texts[token]: token for token, kind in enumerate(types) if kind in kinds}
            ids.pop("", None)
            pattern = re.compile(_any_of(list(ids)) if ids else "(?!)")
            self._parsed[parse_special] = SpecialTokens(ids, pattern)
        return self._parsed[parse_special]

    @cached_property
    def infill(self) -> tuple[int, ...] | None:
        return infill_tokens(self._metadata)

    @cached_property
    def space_token(self) -> int:
        return self._texts.index("▁")

    def normalised(self, text: str) -> str:
        text = whole_characters(text)
        return unicodedata.normalize("NFC", text) if self._composes else text

    def spelling(self, token: int) -> str:
        return self._texts[token]

    def check(self, tokens: Sequence[int], parameter: str) -> None:
        if (
            set(map(type, tokens)) == {int}
            and min(ids := set(tokens)) >= 0
            and max(ids) < self.size
        ):
            return
        for token in tokens:
            if isinstance(token, bool) or not isinstance(token, int) or not 0 <= token < self.size:
                raise InvalidRequest(
                    f"{parameter} holds {token!r}, but this model's token ids run from 0 to "
                    f"{self.size - 1}.",
                    parameter,
                )

    def defuse(self, value: Any) -> Any:
        """JSON-like `value`, normalised, and with a joiner in each control token's spelling.

        The engine looks for those spellings in the whole rendered prompt, so this is what keeps
        a user's `<|im_end|>` from ending the turn.
        """
        if isinstance(value, str):
            value = self.normalised(value)
            for first, pattern in self._starts.items():
                # With no group in it, the replacement takes no step of Python's.
                value = pattern.sub(first.replace("\\", r"\\") + JOINER, value)
            return value
        if isinstance(value, dict):
            return {self.defuse(key): self.defuse(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.defuse(item) for item in value]
        return value

    def pieces(self, rendered: str) -> list[str]:
        """A defused prompt without its joiners, cut so that no piece spells a control token."""
        # SentencePiece would put a space at each cut, which changes more than the joiner does.
        if JOINER not in rendered or self.adds_space:
            return [rendered]
        return self._joiners.split(rendered)

    def joiner_filter(self, rendered: str) -> JoinerFilter | None:
        """For the reply to a prompt that holds joiners of ours."""
        if JOINER not in rendered or not (ours := len(self._joiners.findall(rendered))):
            return None
        return JoinerFilter("".join(self._rests) if rendered.count(JOINER) > ours else None)

    @cached_property
    def _control(self) -> re.Pattern[str]:
        """Matches the first character of each control token's spelling."""
        return re.compile("|".join(start.pattern for start in self._starts.values()) or "(?!)")

    @cached_property
    def _starts(self) -> dict[str, re.Pattern[str]]:
        """The same, for each such character."""
        rests = self._rests.items()
        return {first: re.compile(f"{re.escape(first)}(?={rest})") for first, rest in rests}

    @cached_property
    def _joiners(self) -> re.Pattern[str]:
        arms = (f"(?<={re.escape(first)}.)(?={rest})" for first, rest in self._rests.items())
        return re.compile(f"{JOINER}(?:{'|'.join(arms) or '(?!)'})")

    @cached_property
    def _rests(self) -> dict[str, str]:
        spellings = [text for text in self._by_spelling if len(text) > 1]
        return {first: _any_of(rests) for first, rests in _by_first(spellings).items()}


def _by_first(texts: list[str]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for text in texts:
        groups.setdefault(text[0], []).append(text[1:])
    return groups


def _any_of(texts: list[str], depth: int = 0) -> str:
    """A pattern for the longest of `texts` that is there. A trie, as some models have thousands."""
    if "" in texts:
        longer = [text for text in texts if text]
        return f"{_any_of(longer, depth)}?" if longer else ""
    if len(texts) == 1 or depth > 32:
        return f"(?:{'|'.join(map(re.escape, sorted(texts, key=len, reverse=True)))})"
    arms = [
        re.escape(first) + _any_of(rests, depth + 1) for first, rests in _by_first(texts).items()
    ]
    return f"(?:{'|'.join(arms)})"
