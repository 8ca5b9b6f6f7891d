"""Runs a command as the leader of its process group, and ends all of that group with it.

That happens when the command ends, or when the parent does, however it died. It runs as a script.
"""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import time


def main() -> None:
    parent, command = int(sys.argv[1]), sys.argv[2:]
    try:
        server = subprocess.Popen(command)
    except OSError as error:
        sys.exit(f"{command[0]} cannot be run: {error.strerror}.")
    # The command gets that signal too, and may need a moment.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    while server.poll() is None and os.getppid() == parent:
        time.sleep(0.1)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main()
