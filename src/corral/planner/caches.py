"""What each layer remembers: keys and values for each token, or a state for each slot."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

from corral.gguf.header import Header
from corral.gguf.traits import count_of
from corral.planner.architectures import ARCHITECTURES, Architecture
from corral.planner.keys import damaged, listed, number, per_layer

_MAX_LAYERS = 1024
# States are 32-bit floats.
_FLOAT = 4
# DeepSeek V4 indexes the summaries of this many tokens, and those overlap.
_INDEXED_STRIDE = 4


@dataclass(frozen=True, slots=True)
class Cache:
    values: int
    """In each cell."""
    lengths: tuple[int, ...]
    """Of one head's key, and of its value if that is cached."""
    padding: int = 0
    """Further values without flash attention, when every layer has room for the widest."""
    window: int = 0
    stride: int = 1
    """Tokens for each cell."""
    per_slot: bool = False
    """Otherwise all slots share the cells."""


@dataclass(frozen=True, slots=True)
class Memory:
    caches: tuple[Cache, ...] = ()
    state_bytes: int = 0


class Memories:
    """The layers as the engine counts them: the `trunk`, and then any for a draft head."""

    def __init__(self, header: Header) -> None:
        self._header = header
        self.architecture = ARCHITECTURES.get(header.architecture, Architecture())
        self._stored = count_of(header, "block_count")
        self._passes = number(header, "num_loops", 1) if self.architecture.loops else 1
        if not 0 < self._stored * self._passes <= _MAX_LAYERS:
            raise damaged(header, "block_count")
        self._mtp = number(header, "nextn_predict_layers")
        if self._mtp > self._stored:
            raise damaged(header, "nextn_predict_layers")
        self._trunk = self._stored - self._mtp
        self._width = count_of(header, "embedding_length")
        self.heads = self.each("attention.head_count")
        has_own = header.get("attention.head_count_kv") is not None
        self.kv_heads = self.each("attention.head_count_kv") if has_own else self.heads
        for key, counts in (("head_count", self.heads), ("head_count_kv", self.kv_heads)):
            if not any(counts) and not self.architecture.recurrence:
                raise damaged(header, f"attention.{key}")

    def each(self, key: str, default: int = 0) -> list[int]:
        return per_layer(self._header, key, self._stored, default)

    def trunk(self) -> list[Memory]:
        layers = [self._layer(at) for at in range(self._trunk)] * self._passes
        if self.architecture.caches_mtp and layers:
            unused = tuple(cache for memory in self.mtp() for cache in memory.caches)
            layers[-1] = replace(layers[-1], caches=layers[-1].caches + unused)
        router = Memory((self._keys_and_values(1, self._lengths(0)),))
        return layers + [router] * self.architecture.has_router

    def mtp(self) -> list[Memory]:
        return [self._layer(at) for at in range(self._trunk, self._stored)]

    def _layer(self, at: int) -> Memory:
        if self.architecture.compresses:
            return self._compressed(at)
        recurrence, is_recurrent = self.architecture.recurrence, self._recurrent[at]
        state_bytes = _FLOAT * self._state_values(at) if is_recurrent else 0
        attends = not is_recurrent or (recurrence and recurrence.layers == "beside attention")
        if not (attends and self.kv_heads[at] and at < self._owners):
            return Memory(state_bytes=state_bytes)
        cache = self._keys_and_values(self.kv_heads[at], self._lengths(at))
        return Memory((replace(cache, window=self._windows[at]), *self._index(at)), state_bytes)

    def _keys_and_values(self, heads: int, lengths: tuple[int, ...]) -> Cache:
        if self.architecture.latent and self._number("attention.key_length_mla"):
            return Cache(heads * lengths[0], lengths[:1])
        return Cache(heads * sum(lengths), lengths, self._widest_values - heads * lengths[1])

    def _lengths(self, at: int) -> tuple[int, ...]:
        usual = self._width // max(next(filter(None, self.heads), 1), 1)
        keys = [f"attention.{part}_length" for part in ("key", "value")]
        whole = [self._number(key, usual) for key in keys]
        if not self._windows[at]:
            return tuple(whole)
        return tuple(self._number(f"{key}_swa", n) for key, n in zip(keys, whole, strict=True))

    @cached_property
    def _widest_values(self) -> int:
        return max(heads * self._lengths(at)[1] for at, heads in enumerate(self.kv_heads))

    @cached_property
    def _owners(self) -> int:
        if (owners := self.architecture.cache_owners) is not None:
            return owners
        shared = self._number("attention.shared_kv_layers") * self.architecture.shares_caches
        return self._stored - shared

    @cached_property
    def _windows(self) -> list[int]:
        rule, key = self.architecture.window, "attention.sliding_window_pattern"
        if not rule or rule.only_with_layers not in (0, self._trunk):
            return [0] * self._stored
        size = self._number("attention.sliding_window", rule.default)
        size = size and (rule.fixed or size)
        if not isinstance(self._header.get(key, 0), int):
            slides = [*listed(self._header, key), *[0] * self._stored]
            return [size * bool(each) for each in slides[: self._stored]]
        if not (period := rule.period and self._number(key, rule.period)):
            return [size] * self._stored
        whole = 0 if rule.whole_first else period - 1
        return [size * (at % period != whole and at < self._trunk) for at in range(self._stored)]

    @cached_property
    def _recurrent(self) -> list[bool]:
        layers, recurrence = range(self._stored), self.architecture.recurrence
        if not recurrence:
            return [False] * self._stored
        key = "attention.recurrent_layers"
        match recurrence.layers:
            case "all" | "beside attention":
                marks = [True] * self._stored
            case "no heads":
                marks = [not heads for heads in self.kv_heads]
            case "no heads or feed-forward":
                widths = self.each("feed_forward_length")
                marks = [not (self.kv_heads[at] or widths[at]) for at in layers]
            case "interval" if self._header.get(key) is not None:
                marks = [bool(mark) for mark in self.each(key)]
            case "interval":
                if not (interval := self._number("full_attention_interval", recurrence.interval)):
                    raise damaged(self._header, "full_attention_interval")
                marks = [(at + 1) % interval > 0 for at in layers]
        return [marks[at] and at < self._trunk for at in layers]

    def _state_values(self, at: int) -> int:
        assert self.architecture.recurrence
        n, taps = self._number, max(self._number("ssm.conv_kernel") - 1, 0)
        match self.architecture.recurrence.state:
            case "wkv":
                return self._width * (n("wkv.head_size") + n("token_shift_count", 2))
            case "shortconv":
                return self._width * max(n("shortconv.l_cache") - 1, 0)
            case "kda":
                length = n("kda.head_dim")
                return self.heads[0] * length * (length + 3 * (taps or 3))
            case "lightning":
                return self.heads[0] * self._lengths(at)[0] ** 2
            case "ssm":
                inner, state = n("ssm.inner_size"), n("ssm.state_size")
                convolved = inner + 2 * n("ssm.group_count") * state
                return taps * convolved + state * inner + self._ngram_values(at)

    def _ngram_values(self, at: int) -> int:
        """A layer with n-gram embeddings convolves those too."""
        if at not in listed(self._header, "ple.layers"):
            return 0
        taps = max(self._number("ple.conv_kernel") - 1, 0) * self._number("ple.ngram_size")
        return taps * self._number("hyper_connection.count") * self._width

    def _index(self, at: int) -> tuple[Cache, ...]:
        indexer, length = self.architecture.indexer, self._number("attention.indexer.key_length")
        if not indexer or not length:
            return ()
        if at >= self._trunk:
            is_indexed = indexer.in_mtp
        elif indexer.layers == "listed":
            is_indexed = bool(self._indexed[at])
        else:
            is_indexed = indexer.layers == "all" or at >= self._number("leading_dense_block_count")
        if not is_indexed:
            return ()
        if self.architecture.recurrence:
            return (Cache(length * indexer.keys, (length,)),)
        # The engine makes it as it makes the layer's own, with values if that has them.
        cache = self._keys_and_values(1, (length, self._lengths(at)[1]))
        return (replace(cache, padding=0),)

    @cached_property
    def _indexed(self) -> list[int]:
        """Without a list, every layer counts. That is at worst too much."""
        return per_layer(self._header, "attention.indexer.types", self._trunk, 1)

    def _compressed(self, at: int) -> Memory:
        length, is_trunk = self._lengths(at)[0], at < self._trunk
        window = self._number("attention.sliding_window")
        if not is_trunk:
            return Memory((replace(self._keys_and_values(1, self._lengths(at)), window=window),))
        caches = [Cache(length, (length,), window=window, per_slot=True)]
        stride = per_layer(self._header, "attention.compress_ratios", self._trunk)[at]
        if not stride:
            return Memory(tuple(caches))
        is_indexed = stride == _INDEXED_STRIDE
        lengths = [length, *[self._number("attention.indexer.key_length")] * is_indexed]
        caches += [Cache(n, (n,), stride=stride, per_slot=True) for n in lengths]
        # The tokens that wait to be summarised, each with its scores.
        waiting = 2 * stride * sum(lengths) * (4 if is_indexed else 1)
        return Memory(tuple(caches), _FLOAT * waiting)

    def _number(self, key: str, default: int = 0) -> int:
        return number(self._header, key, default)
