"""Runs single operations of a ggml library on numpy arrays. A bad library may crash the process."""

from __future__ import annotations

import ctypes
import math
from ctypes import c_bool, c_float, c_int64, c_size_t, c_void_p
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from corral.gguf.formats import TENSOR_TYPES

_TYPES = {kind.name: number for number, kind in TENSOR_TYPES.items()}


class _InitParams(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("buffer", c_void_p), ("no_alloc", c_bool))


@dataclass(frozen=True, slots=True)
class Tensor:
    pointer: c_void_p
    shape: tuple[int, ...]
    """In numpy's order, which is the reverse of ggml's."""


class Ggml:
    """Its tensors last until it is closed. Memory is taken only as they fill it."""

    def __init__(self, library: Path, size_bytes: int = 1 << 30) -> None:
        self.library = ctypes.CDLL(str(library))
        self._context = self.call("init", _InitParams(size_bytes, None, False))
        self._backend = self.call("backend_cpu_init")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.call("backend_free", self._backend)
        self.call("free", self._context)

    def enable(self, kernel: str, enabled: bool = True) -> None:
        """Switches one of Corral's own kernels, for the whole process."""
        self.library.corral_enable_kernel(kernel.encode(), enabled)

    def empty(self, kind: str, shape: tuple[int, ...]) -> Tensor:
        sizes = (c_int64 * len(shape))(*reversed(shape))
        return Tensor(self.make("new_tensor", _TYPES[kind], len(shape), sizes), shape)

    def tensor(self, kind: str, values: NDArray[Any]) -> Tensor:
        """`values`, rounded to that type by ggml."""
        tensor = self.empty(kind, values.shape)
        if kind == "I32":
            self.bytes_of(tensor).view(np.int32)[:] = values.ravel()
            return tensor
        floats, width = np.ascontiguousarray(values, np.float32), values.shape[-1]
        sizes = map(c_int64, (0, floats.size // width, width))
        target = self.bytes_of(tensor).ctypes
        # Some types must be told how much each column matters.
        importance = np.ones(width, np.float32).ctypes if kind.startswith("IQ2") else None
        self.call("quantize_chunk", _TYPES[kind], floats.ctypes, target, *sizes, importance)
        return tensor

    def bytes_of(self, tensor: Tensor) -> NDArray[np.uint8]:
        start, size = (
            self.call(name, tensor.pointer).value or 0 for name in ("get_data", "nbytes")
        )
        return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(start))

    def view(
        self, tensor: Tensor, shape: tuple[int, ...], start: int = 0, strides: tuple[int, ...] = ()
    ) -> Tensor:
        """Of floats. `strides` leave out the last dimension, and by default leave no gaps."""
        strides = strides or tuple(math.prod(shape[at:]) for at in range(1, len(shape)))
        offsets = (c_size_t(4 * count) for count in (*reversed(strides), start))
        sizes = map(c_int64, reversed(shape))
        return Tensor(self.make(f"view_{len(shape)}d", tensor, *sizes, *offsets), shape)

    def by_head(self, tensor: Tensor) -> Tensor:
        """A view of [stream, token, head, value] with the tokens and heads swapped."""
        streams, tokens, heads, length = tensor.shape
        return Tensor(self.make("permute", tensor, 0, 2, 1, 3), (streams, heads, tokens, length))

    def matmul(self, weights: Tensor, columns: Tensor, experts: Tensor | None = None) -> Tensor:
        rows = weights.shape[-2]
        if experts:
            return Tensor(
                self.make("mul_mat_id", weights, columns, experts), (*experts.shape, rows)
            )
        return Tensor(self.make("mul_mat", weights, columns), (*columns.shape[:-1], rows))

    def attention(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        mask: Tensor | None = None,
        sinks: Tensor | None = None,
        *,
        max_bias: float = 0,
        cap: float = 0,
    ) -> Tensor:
        """Flash attention. As in a model, all but the mask are [stream, token, head, value]."""
        factors = map(c_float, (queries.shape[-1] ** -0.5, max_bias, cap))
        node = self.make(
            "flash_attn_ext", *map(self.by_head, (queries, keys, values)), mask, *factors
        )
        self.call("flash_attn_ext_add_sinks", node, sinks)
        return Tensor(node, (*queries.shape[:-1], values.shape[-1]))

    def graph(self, *results: Tensor) -> c_void_p:
        graph = self.make("new_graph")
        for result in results:
            self.call("build_forward_expand", graph, result)
        return graph

    def run(self, graph: c_void_p, threads: int) -> None:
        self.call("backend_cpu_set_n_threads", self._backend, threads)
        self.call("backend_graph_compute", self._backend, graph)

    def floats_of(self, tensor: Tensor) -> NDArray[np.float32]:
        return self.bytes_of(tensor).view(np.float32).reshape(tensor.shape)

    def compute(self, result: Tensor, threads: int, *before: Tensor) -> NDArray[np.float32]:
        self.floats_of(result)[:] = np.nan
        self.run(self.graph(*before, result), threads)
        return self.floats_of(result).copy()

    def make(self, name: str, *arguments: Any) -> c_void_p:
        return self.call(name, self._context, *arguments)

    def call(self, name: str, *arguments: Any) -> c_void_p:
        function = getattr(self.library, f"ggml_{name}")
        function.restype = c_void_p
        return c_void_p(function(*(x.pointer if isinstance(x, Tensor) else x for x in arguments)))
