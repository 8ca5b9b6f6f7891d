"""Stands in for `systemctl --user` and `launchctl`, and starts what their files say."""

import json
import os
import plistlib
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

HOME = Path.home()
PID, UNIT = HOME / "pid", HOME / ".config/systemd/user/corral.service"


def pid():
    try:
        number = int(PID.read_text())
        return 0 if ") Z" in Path(f"/proc/{number}/stat").read_text() else number
    except OSError:
        return 0


def start(command, environment):
    with (HOME / "log").open("a") as log:
        streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        process = subprocess.Popen(command, env={"HOME": str(HOME)} | environment, **streams)
    PID.write_text(str(process.pid))


def stop():
    if running := pid():
        os.kill(running, signal.SIGTERM)
    while pid():
        time.sleep(0.02)


def values(key):
    lines = (line.partition("=") for line in UNIT.read_text().replace("%%", "%").splitlines())
    return [word for name, _, value in lines if name == key for word in shlex.split(value)]


with (HOME / "calls").open("a") as calls:
    print(json.dumps(sys.argv[1:]), file=calls)
match sys.argv[1:]:
    case ["--user", "restart", "corral.service"]:
        stop()
        start(values("ExecStart"), dict(each.split("=", 1) for each in values("Environment")))
    case ["--user", "show", "--property=MainPID", "--value", "corral.service"]:
        print(pid())
    case ["--user", "disable", "--now", "corral.service"] | ["bootout", _]:
        stop()
    case ["--user", "daemon-reload"] | ["--user", "enable", "corral.service"]:
        pass
    case ["bootstrap", _, path] if not pid():
        agent = plistlib.loads(Path(path).read_bytes())
        start(agent["ProgramArguments"], agent["EnvironmentVariables"])
    case ["print", _] if pid():
        print(f"{{\n\tstate = running\n\tpid = {pid()}\n}}")
    case _:
        sys.exit(113)
