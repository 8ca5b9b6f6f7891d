"""Has the engine build a model from a header alone, and prints what its memory takes.

It reads a JSON list of cases on standard input, and prints a JSON list of results. The declarations
are those of `llama.h` in the pinned release.
"""

import ctypes
import json
import os
import re
import signal
import sys

import xllamacpp

POINTER, INT, BOOL = ctypes.c_void_p, ctypes.c_int32, ctypes.c_bool


class ModelParams(ctypes.Structure):
    _fields_ = (("first", POINTER * 9), ("switches", BOOL * 5), ("load_mtp", BOOL))


class FileParams(ctypes.Structure):
    _fields_ = (("no_alloc", BOOL), ("context", POINTER))


class ContextParams(ctypes.Structure):
    _fields_ = (
        *((name, INT) for name in ("n_ctx", "n_batch", "n_ubatch", "n_seq_max", "n_rs_seq")),
        *((name, INT) for name in ("n_outputs_max", "per_seq", "n_threads", "n_threads_batch")),
        *((name, INT) for name in ("ctx_type", "rope", "pooling", "attention", "flash_attn_type")),
        ("scaling", INT * 8),
        ("callback", POINTER * 2),
        ("type_k", INT),
        ("type_v", INT),
        ("more_callbacks", POINTER * 3),
        *((name, BOOL) for name in ("embeddings", "kqv", "perf", "op", "swa_full", "kv_unified")),
        ("rest", POINTER * 3),
    )


ENGINE = ctypes.CDLL(xllamacpp.xllamacpp.__file__)
KEEP_ZEROS = ctypes.CFUNCTYPE(None, POINTER, POINTER)(lambda tensor, data: None)


def call(name, result, *arguments):
    function = getattr(ENGINE, name)
    function.restype = result
    value = function(*arguments)
    return POINTER(value) if result is POINTER else value


def build(path, params):
    header = call("gguf_init_from_file", POINTER, path.encode(), FileParams(True, None))
    defaults = call("llama_model_default_params", ModelParams)
    defaults.load_mtp = True
    model = call("llama_model_init_from_user", POINTER, header, KEEP_ZEROS, None, defaults)
    context = call("llama_context_default_params", ContextParams)
    for name, value in params.items():
        setattr(context, name, value)
    if model:
        call("llama_init_from_model", POINTER, model, context)


def measure(case):
    """In a process of its own, since the engine aborts over much that it does not expect."""
    reading, writing = os.pipe()
    if not (child := os.fork()):
        os.dup2(writing, 2)
        build(**case)
        os._exit(0)
    os.close(writing)
    text = ""
    with os.fdopen(reading, errors="replace") as log:
        # What follows the memory needs tensors that suit one another.
        while (line := log.readline()) and "enumerating backends" not in line:
            text += line
        os.kill(child, signal.SIGKILL)
    os.waitpid(child, 0)
    if not line:
        return {"error": text[-240:]}
    sizes = re.findall(r"(?:KV|RS|state) buffer size = +([\d.]+) MiB", text)
    return {"mebibytes": [float(size) for size in sizes]}


if __name__ == "__main__":
    os.environ["GGML_NO_BACKTRACE"] = "1"
    json.dump([measure(case) for case in json.load(sys.stdin)], sys.stdout)
