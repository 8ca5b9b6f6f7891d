"""Quantises rows of floats: in numpy where the `gguf` package can, and else with llama.cpp's code.

That code runs in a child process, since it ends the process on any fault.
"""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
import tempfile
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Self

import gguf
from gguf import GGMLQuantizationType as Type

from corral.core.errors import EngineError
from corral.core.util.processes import apart
from corral.store.convert import quantiser_child
from corral.store.convert.checkpoint import Unconvertible
from corral.store.convert.weights import Floats

_COMMAND = (sys.executable, "-P", quantiser_child.__file__)
_NATIVE_TYPES = frozenset({Type.Q4_K, Type.Q5_K, Type.Q6_K})
# One process reads the weights, and cannot feed more than this.
_MOST_THREADS = 16


class Quantiser:
    """Starts the child only if one of `kinds` needs it."""

    def __init__(self, kinds: Iterable[Type]) -> None:
        self._is_needed = not _NATIVE_TYPES.isdisjoint(kinds)
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
        self._threads = min(cores or 1, _MOST_THREADS)

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            if self._is_needed:
                self._log = stack.enter_context(tempfile.TemporaryFile())
                self._child = subprocess.Popen(
                    (*_COMMAND, str(self._threads)),
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=self._log,
                    env=os.environ | {"GGML_NO_BACKTRACE": "1"},
                    **apart(),
                )
                stack.callback(self._stop)
                self._receive(1)
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def check(self) -> None:
        """Raises what entering would."""
        with self:
            pass

    def quantise(self, blocks: Iterable[Floats], kind: Type) -> Iterator[bytes]:
        if kind not in _NATIVE_TYPES:
            yield from (gguf.quantize(block, kind).tobytes() for block in blocks)
            return
        # Enough blocks are under way to keep every thread busy.
        awaited: deque[int] = deque()
        for block in blocks:
            awaited.append(self._send(block, kind))
            if len(awaited) > 2 * self._threads:
                yield self._receive(awaited.popleft())
        yield from map(self._receive, awaited)

    def _send(self, block: Floats, kind: Type) -> int:
        """Returns the size of the answer."""
        assert self._child.stdin
        block_elements, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        length, size_bytes = block.shape[-1], block.size // block_elements * block_bytes
        header = quantiser_child.REQUEST.pack(kind, block.size // length, length, size_bytes)
        try:
            self._child.stdin.writelines((header, block.tobytes()))
            self._child.stdin.flush()
        except OSError:
            raise self._failure() from None
        return size_bytes

    def _receive(self, size_bytes: int) -> bytes:
        assert self._child.stdout
        data: bytes = self._child.stdout.read(size_bytes)
        if len(data) < size_bytes:
            raise self._failure()
        return data

    def _failure(self) -> Exception:
        status = self._child.wait()
        if status == quantiser_child.UNAVAILABLE_STATUS:
            return Unconvertible(
                "the engine's build for this system does not export its quantiser, "
                "and only the tags Q8_0, F16 and Q4_0 can do without it"
            )
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").splitlines()
        return EngineError(
            f"The engine's quantiser stopped with status {status}. "
            "Try again, or choose Q8_0 or Q4_0, which do not need it.",
            "\n".join(lines[-10:]),
        )

    def _stop(self) -> None:
        # Closing a pipe flushes it, which fails now that no one reads.
        with contextlib.suppress(OSError), self._child:
            self._child.kill()
