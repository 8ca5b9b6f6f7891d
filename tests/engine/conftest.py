import os
import shutil
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def llama_server():
    if not (found := os.environ.get("TEST_LLAMA_SERVER") or shutil.which("llama-server")):
        pytest.skip("needs llama-server, on PATH or named by TEST_LLAMA_SERVER")
    return Path(found)


@pytest.fixture
def wrapper(llama_server, tmp_path):
    """Writes a script that runs some lines of shell, and then the real server as its child."""

    def write(lines=""):
        path = tmp_path / "llama-server"
        path.write_text(f'#!/bin/sh\nREAL="{llama_server}"\n{lines}\n"$REAL" "$@"\n')
        path.chmod(0o755)
        return path

    return write
