"""What a process's exit status means."""

from __future__ import annotations

import signal
import sys

# The signals that a program's own faults raise.
_FAULTS = ("SIGSEGV", "SIGILL", "SIGABRT", "SIGBUS", "SIGFPE", "SIGTRAP")
# Windows has no signals. It ends such a program with an NTSTATUS, and C's `abort` with 3.
_WINDOWS_FAULTS = {
    0xC0000005: "an access violation",
    0xC000001D: "an illegal instruction",
    0xC0000006: "a file that could no longer be read",
    0xC00000FD: "a stack overflow",
    0xC0000409: "an abort",
    0xE06D7363: "an uncaught C++ exception",
}
_WINDOWS_ERRORS, _WINDOWS_ABORT = 0x80000000, 3
NO_MEMORY_EXITS = (-9, 0xC0000017, 0xC000012D)


def is_crash(code: int, platform: str = sys.platform) -> bool:
    if platform == "win32":
        return code >= _WINDOWS_ERRORS or code == _WINDOWS_ABORT
    return code < 0 and _signal_name(-code) in _FAULTS


def describe_exit(code: int) -> str:
    if code >= _WINDOWS_ERRORS:
        return f"crashed with {_WINDOWS_FAULTS.get(code, 'an error')} (0x{code:X})"
    return f"exited with status {code}" if code >= 0 else f"was killed by {_signal_name(-code)}"


def _signal_name(number: int) -> str:
    return {member.value: member.name for member in signal.Signals}.get(number, f"signal {number}")
