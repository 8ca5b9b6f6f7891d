"""Entries for the tests' MCP server, and the processes that it leaves."""

import contextlib
import json
import sys
from pathlib import Path

import psutil

SCRIPT = str(Path(__file__).with_name("mcp_server.py"))


def entry(folder, **more):
    """Its processes have `folder` among their arguments."""
    return {"command": sys.executable, "args": ["-P", SCRIPT, str(folder)], **more}


def config_file(folder, **more):
    (path := folder / "mcp.json").write_text(
        json.dumps({"mcpServers": {"t": entry(folder, **more)}})
    )
    return path


def processes(folder):
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            found += [process] * ({SCRIPT, str(folder)} <= set(process.cmdline()))
    return found
