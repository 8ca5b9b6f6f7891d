"""The system's own keepers of a user's services: systemd on Linux, and launchd on macOS."""

from __future__ import annotations

import os
import plistlib
import re
import shlex
import shutil
import subprocess
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from corral.core.errors import InvalidRequest, Unavailable, Unsupported
from corral.core.util.atomic import replace_file

_MARK = "Written by `corral service install`, which replaces any change."


@dataclass(frozen=True, slots=True)
class Job:
    command: Sequence[str]
    environment: Mapping[str, str]
    stop_seconds: int


class Manager(ABC):
    file: Path
    """Only its owner can read it, since it may hold keys."""
    log: str
    """A command that shows it."""

    def require_own_file(self) -> None:
        if self.file.exists() and _MARK.encode() not in self.file.read_bytes():
            raise InvalidRequest(f"Corral did not write {self.file}. Move it away first.")

    @abstractmethod
    def install(self, job: Job) -> None:
        """Also starts it, in place of any earlier one."""

    @abstractmethod
    def remove(self) -> None: ...

    @abstractmethod
    def pid(self) -> int | None: ...

    def advice(self) -> str | None:
        return None


class Systemd(Manager):
    _UNIT = "corral.service"

    def __init__(self) -> None:
        folder = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
        self.file = folder / "systemd" / "user" / self._UNIT
        self.log = "journalctl --user -u corral -e"

    def install(self, job: Job) -> None:
        replace_file(self.file, unit_of(job).encode())
        self._control("daemon-reload")
        self._control("enable", self._UNIT)
        self._control("restart", self._UNIT)

    def remove(self) -> None:
        self._control("disable", "--now", self._UNIT)
        self.file.unlink()
        self._control("daemon-reload")

    def pid(self) -> int | None:
        return int(self._control("show", "--property=MainPID", "--value", self._UNIT) or 0) or None

    def advice(self) -> str | None:
        asking = ("loginctl", "show-user", str(os.getuid()), "--property=Linger", "--value")
        if shutil.which("loginctl") and _run(*asking).stdout.strip() == "yes":
            return None
        return "To start it at boot and keep it past logout: sudo loginctl enable-linger $USER"

    def _control(self, *arguments: str) -> str:
        advice = "It needs a login of your own, which `sudo`, `su` and containers do not give."
        done = _run("systemctl", "--user", *arguments)
        return _output(done, advice if "bus" in done.stderr.lower() else "")


class Launchd(Manager):
    _LABEL = "corral.server"

    def __init__(self) -> None:
        library = Path.home() / "Library"
        self.file = library / "LaunchAgents" / f"{self._LABEL}.plist"
        self._log_file = library / "Logs" / "corral.log"
        self.log = f"tail -f {shlex.quote(str(self._log_file))}"
        self._domain = f"gui/{os.getuid()}"
        self._service = f"{self._domain}/{self._LABEL}"

    def install(self, job: Job) -> None:
        agent = {
            "Label": self._LABEL,
            "ProgramArguments": list(job.command),
            "EnvironmentVariables": dict(job.environment),
            "RunAtLoad": True,
            "KeepAlive": {"SuccessfulExit": False},
            "ExitTimeOut": job.stop_seconds,
            # Otherwise launchd throttles its use of the CPU and the disk.
            "ProcessType": "Interactive",
            "StandardErrorPath": str(self._log_file),
        }
        marked = plistlib.dumps(agent).replace(b"<plist", f"<!-- {_MARK} -->\n<plist".encode(), 1)
        self._unload()
        self._log_file.parent.mkdir(parents=True, exist_ok=True)
        replace_file(self.file, marked)
        started = _run("launchctl", "bootstrap", self._domain, str(self.file))
        _output(started, "It needs you to be logged in at this Mac's screen.")

    def remove(self) -> None:
        self._unload()
        self.file.unlink()

    def pid(self) -> int | None:
        found = re.search(r"^\s*pid = (\d+)$", self._described() or "", re.MULTILINE)
        return int(found[1]) if found else None

    def _described(self) -> str | None:
        done = _run("launchctl", "print", self._service)
        return None if done.returncode else done.stdout

    def _unload(self) -> None:
        if self._described() is None:
            return
        _output(_run("launchctl", "bootout", self._service))
        # That returns while the server drains, and launchd kills it after its `ExitTimeOut`.
        while self._described() is not None:
            time.sleep(0.2)


def find_manager() -> Manager:
    if shutil.which("launchctl"):
        return Launchd()
    if shutil.which("systemctl"):
        return Systemd()
    raise Unsupported(
        "This machine has neither systemd nor launchd. Have its own way of starting programs run "
        "`corral serve`."
    )


def unit_of(job: Job) -> str:
    program, *arguments = job.command
    # systemd expands variables in the arguments, but not in the program's own path.
    words = [program, *(argument.replace("$", "$$") for argument in arguments)]
    variables = (f"{name}={value}" for name, value in job.environment.items())
    lines = [
        f"# {_MARK}",
        "[Unit]",
        "Description=Corral, which runs open models",
        "",
        "[Service]",
        "Type=exec",
        f"ExecStart={' '.join(map(_quoted, words))}",
        *(f"Environment={_quoted(variable)}" for variable in variables),
        "Restart=on-failure",
        "RestartSec=3",
        "# The server lets requests finish before it stops its workers, and replaces a dead one.",
        "KillMode=mixed",
        "OOMPolicy=continue",
        f"TimeoutStopSec={job.stop_seconds}",
        "",
        "[Install]",
        "WantedBy=default.target",
    ]
    return "\n".join(lines) + "\n"


def _quoted(word: str) -> str:
    escapes = {"\\": "\\\\", '"': '\\"', "%": "%%", "\n": "\\n", "\r": "\\r"}
    return f'"{word.translate(str.maketrans(escapes))}"'


def _run(*command: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)


def _output(done: subprocess.CompletedProcess[str], advice: str = "") -> str:
    if done.returncode:
        cause = " ".join(done.stderr.split()).rstrip(".") or f"it exited with {done.returncode}"
        raise Unavailable(f"`{shlex.join(done.args)}` failed: {cause}. {advice}".rstrip())
    return done.stdout.strip()
