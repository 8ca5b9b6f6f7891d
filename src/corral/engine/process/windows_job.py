"""Has Windows end a worker with this process, however that ends. Linux has a signal for it."""

from __future__ import annotations

import ctypes
import functools
import sys
from typing import Any

_EXTENDED_LIMITS, _KILL_ON_CLOSE = 9, 0x2000
_SET_QUOTA_AND_TERMINATE = 0x0101


class _ExtendedLimits(ctypes.Structure):
    _fields_ = (
        ("times", ctypes.c_int64 * 2),
        ("flags", ctypes.c_uint32),
        ("rest", ctypes.c_uint64 * 15),
    )


def end_with_this_process(pid: int) -> None:
    """Where it cannot, the worker still ends once it has loaded and reads its closed input."""
    if sys.platform == "win32":
        system, job = _job()
        if process := system.OpenProcess(_SET_QUOTA_AND_TERMINATE, False, pid):
            system.AssignProcessToJobObject(job, ctypes.c_void_p(process))
            system.CloseHandle(ctypes.c_void_p(process))


if sys.platform == "win32":

    @functools.cache
    def _job() -> tuple[Any, ctypes.c_void_p]:
        system = ctypes.WinDLL("kernel32")
        system.CreateJobObjectW.restype = system.OpenProcess.restype = ctypes.c_void_p
        job = ctypes.c_void_p(system.CreateJobObjectW(None, None))
        limits = _ExtendedLimits(flags=_KILL_ON_CLOSE)
        size = ctypes.sizeof(limits)
        system.SetInformationJobObject(job, _EXTENDED_LIMITS, ctypes.byref(limits), size)
        return system, job
