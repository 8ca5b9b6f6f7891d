"""The process that lends llama.cpp's quantiser. It runs as a script, and imports none of Corral.

It writes one byte once it is ready. Then, for each request on standard input, a header and rows
of float32, it writes the quantised rows to standard output, in the order of the requests.
"""

from __future__ import annotations

import ctypes
import os
import struct
import sys
import traceback
from concurrent.futures import Future, ThreadPoolExecutor
from ctypes import c_char_p, c_int, c_int64, c_size_t, c_void_p

# ggml's number for the type, the count of rows, their length, and the bytes of the answer.
REQUEST = struct.Struct("<4q")
UNAVAILABLE_STATUS = 3


def main(threads: int) -> None:
    requests, answers = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    import xllamacpp

    chunk = getattr(ctypes.CDLL(xllamacpp.xllamacpp.__file__), "ggml_quantize_chunk", None)
    if chunk is None:
        sys.exit(UNAVAILABLE_STATUS)
    chunk.argtypes = (c_int, c_char_p, c_void_p, c_int64, c_int64, c_int64, c_void_p)
    chunk.restype = c_size_t

    def quantise(floats: bytes, kind: int, rows: int, length: int, size_bytes: int) -> bytes:
        packed = ctypes.create_string_buffer(size_bytes)
        if chunk(kind, floats, packed, 0, rows, length, None) != size_bytes:
            raise RuntimeError(f"ggml lays out type {kind} in another way than expected.")
        return packed.raw

    def send(job: Future[bytes]) -> None:
        try:
            answers.write(job.result())
            answers.flush()
        except BaseException:
            # The pool would keep this to itself, and the parent would wait for ever.
            traceback.print_exc()
            os._exit(1)

    answers.write(b"\n")
    answers.flush()
    # Reading never waits for writing, so neither process can block the other on a full pipe.
    with ThreadPoolExecutor(1) as sender, ThreadPoolExecutor(threads) as workers:
        while len(header := requests.read(REQUEST.size)) == REQUEST.size:
            kind, rows, length, size_bytes = REQUEST.unpack(header)
            floats = requests.read(4 * rows * length)
            if len(floats) == 4 * rows * length:
                job = workers.submit(quantise, floats, kind, rows, length, size_bytes)
                sender.submit(send, job)


if __name__ == "__main__":
    main(int(sys.argv[1]))
