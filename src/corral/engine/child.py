"""The process that loads llama.cpp. It runs as a script, so it imports nothing of Corral's.

It reads one line of JSON from standard input and answers with one on standard output. Whatever
the engine prints goes to standard error.
"""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import signal
import sys
from typing import Any

_PR_SET_PDEATHSIG = 1


def main() -> None:
    order = json.loads(sys.stdin.buffer.readline())
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    if sys.platform == "linux":
        # Standard input closing says the same, but a stopped or loading process does not read it.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != order["parent"]:
            return
    if order.get("kernels"):
        ctypes.CDLL(order["kernels"], mode=ctypes.RTLD_GLOBAL)

    server = _serve(order["params"]) if "params" in order else None
    answer = {"address": server.listening_address} if server else _describe()
    print(json.dumps(answer), file=answers, flush=True)
    if server:
        with contextlib.suppress(OSError):
            sys.stdin.buffer.read()
    # The server's destructor would wait for its clients.
    os._exit(0)


def _describe() -> dict[str, Any]:
    import xllamacpp

    devices = [
        {
            "name": device["name"],
            "description": device["description"],
            "kind": device["type"].name.rpartition("_")[2].lower(),
            "free_bytes": device["memory_free"],
            "total_bytes": device["memory_total"],
        }
        for device in xllamacpp.get_device_info()
    ]
    return {"devices": devices, "system": xllamacpp.get_system_info()}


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

    params = xllamacpp.CommonParams()
    for dotted, value in values.items():
        *owners, name = dotted.split(".")
        target = params
        for owner in owners:
            target = getattr(target, owner)
        setattr(target, name, native(value))
    try:
        return xllamacpp.Server(params)
    except RuntimeError:
        # Always the same message; the cause is in the log, which the engine writes from a thread.
        import time

        time.sleep(0.1)
        os._exit(1)


if __name__ == "__main__":
    main()
