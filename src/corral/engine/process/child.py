"""The process that loads llama.cpp. It runs as a script, so it imports nothing of Corral's.

It reads one line of JSON from standard input and answers with one on standard output. Whatever
the engine prints goes to standard error. Given a command, it becomes that program instead.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import json
import math
import mmap
import os
import signal
import struct
import sys
from pathlib import Path
from typing import Any

_PR_SET_PDEATHSIG = 1
_WINDOWS_RUNTIME = ("MSVCP140.dll", "VCOMP140.DLL")


def main() -> None:
    order = json.loads(sys.stdin.buffer.readline())
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    if sys.platform == "linux":
        # Standard input closing says the same, but a stopped or loading process does not read it.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != order["parent"]:
            return
    if "command" in order:
        _become(order["command"])
    # The first library to define a function takes all calls to it.
    hooks = [ctypes.CDLL(path, mode=ctypes.RTLD_GLOBAL) for path in order.get("hooks", ())]
    kernels = order["kernels"] and ctypes.CDLL(order["kernels"], mode=ctypes.RTLD_GLOBAL)
    for name in order.get("own_kernels", ()):
        kernels.corral_enable_kernel(name.encode(), True)
    try:
        _load_engine(order["build"])
    except (ImportError, OSError) as error:
        sys.exit(f"E start: {explain(error)}")
    for hook in hooks:
        _attach(hook, order["board"])

    server = _serve(order["params"]) if "params" in order else None
    if order.get("exact_gelu"):
        _make_gelu_exact(kernels)
    answer = {"address": server.listening_address} if server else _describe()
    print(json.dumps(answer), file=answers, flush=True)
    if server:
        with contextlib.suppress(OSError):
            sys.stdin.buffer.read()
    # The server's destructor would wait for its clients.
    os._exit(0)


def _load_engine(build: dict[str, Any]) -> None:
    # Once loaded, a library is found by its name alone.
    for path in build.get("libraries", ()):
        ctypes.CDLL(path)
    if wheel := build.get("wheel"):
        sys.path.insert(0, wheel)
    plugin = build.get("plugin") and ctypes.CDLL(build["plugin"], mode=ctypes.RTLD_GLOBAL)
    import xllamacpp

    for name, *arguments in build.get("registrations", ()):
        function = getattr(plugin, name)
        function.restype = ctypes.c_void_p
        backend = ctypes.c_void_p(function(*map(str.encode, arguments)))
        ctypes.CDLL(xllamacpp.xllamacpp.__file__).ggml_backend_register(backend)


def explain(error: Exception, platform: str = sys.platform) -> str:
    """Why the engine's code did not load. Windows does not say which library it missed."""
    for name in _WINDOWS_RUNTIME if platform == "win32" else ():
        try:
            ctypes.CDLL(name)
        except OSError:
            return (
                f"{name} is missing. Install Microsoft's Visual C++ Redistributable: "
                "winget install Microsoft.VCRedist.2015+.x64"
            )
    library, is_missing, _ = str(error).partition(": cannot open shared object file")
    if not is_missing:
        return f"{error}."
    if library.startswith("libcuda.so"):
        return f"{library}, which is part of NVIDIA's driver, is missing."
    if library.startswith(("libcudart", "libcublas")):
        return (
            f"{library} is missing. Where a GPU build of xllamacpp was installed by hand, "
            "reinstall the plain one: Corral gets its own for the GPU."
        )
    return f"{library} is missing. Install the system's package that has it."


def _attach(hook: ctypes.CDLL, board: str) -> None:
    import xllamacpp

    hook.corral_attach.restype = ctypes.c_char_p
    if missing := hook.corral_attach(*map(os.fsencode, (xllamacpp.xllamacpp.__file__, board))):
        sys.exit(f"E start: a hook cannot find {os.fsdecode(missing)}.")


def _make_gelu_exact(kernels: ctypes.CDLL | None) -> None:
    """The CPU looks GELU up by a value's 16 bits, in a table of its tanh approximation."""
    import xllamacpp

    library = kernels or ctypes.CDLL(xllamacpp.xllamacpp.__file__)
    # Not every system's build exports it.
    with contextlib.suppress(ValueError):
        table = (ctypes.c_uint16 * (1 << 16)).in_dll(library, "ggml_table_gelu_f16")
        # The two differ only from 1/16 to 8 in size.
        for bits in (*range(0x2C00, 0x4800), *range(0xAC00, 0xC800)):
            (x,) = struct.unpack("<e", bits.to_bytes(2, "little"))
            struct.pack_into("e", table, 2 * bits, x * math.erfc(-x / math.sqrt(2)) / 2)


def _become(command: list[str]) -> None:
    try:
        with Path(command[0]).open("rb") as program:
            is_script = program.read(2) == b"#!"
        # Only Linux signals the parent's death, and not to what a script starts.
        if (is_script or sys.platform != "linux") and os.fork() == 0:
            os.closerange(1, 256)
            while os.read(0, 1024):
                pass
            os.killpg(0, signal.SIGKILL)
        os.execv(command[0], command)
    except OSError as error:
        sys.exit(f"E start: {command[0]} cannot be run: {error.strerror}.")


def _describe() -> dict[str, Any]:
    import xllamacpp

    devices = [
        {
            "name": device["name"],
            "description": device["description"],
            "kind": device["type"].name.rpartition("_")[2].lower(),
            "free_bytes": device["memory_free"],
            "total_bytes": device["memory_total"],
            "pci_address": device.get("device_id") or "",
        }
        for device in xllamacpp.get_device_info()
    ]
    # Asking would take a model. The library's own messages are in the code only if it is linked.
    with Path(xllamacpp.xllamacpp.__file__).open("rb") as file:
        code = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    has_llguidance = code.find(b"llg error") >= 0
    return {"devices": devices, "system": xllamacpp.get_system_info(), "llguidance": has_llguidance}


def _serve(values: dict[str, Any]) -> Any:
    import xllamacpp

    def native(value: Any) -> Any:
        match value:
            case {"enum": kind, "member": member}:
                return getattr(xllamacpp, kind)[member]
            case {"adapter": path, "scale": scale}:
                return xllamacpp.CommonAdapterLoraInfo(path, scale)
            case list():
                return [native(item) for item in value]
        return value

    if needed := set(values.pop("gpus", ())):
        found = {device["name"] for device in xllamacpp.get_device_info()}
        if gone := ", ".join(sorted(needed - found)):
            sys.exit(f"E start: the engine no longer finds {gone}.")
    params = xllamacpp.CommonParams()
    for dotted, value in values.items():
        *owners, name = dotted.split(".")
        try:
            setattr(functools.reduce(getattr, owners, params), name, native(value))
        except ValueError as error:
            sys.exit(f"E start: {error}.")
        except (AttributeError, KeyError, TypeError):
            sys.exit(
                f"E start: xllamacpp {xllamacpp.__version__} does not take the parameter {dotted} "
                "as Corral gives it. Reinstall Corral, which names the release that it needs."
            )
    try:
        return xllamacpp.Server(params)
    except RuntimeError:
        # Always the same message; the cause is in the log, which the engine writes from a thread.
        import time

        time.sleep(0.1)
        os._exit(1)


if __name__ == "__main__":
    main()
