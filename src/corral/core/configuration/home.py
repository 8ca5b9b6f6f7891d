"""Where Corral keeps its state."""

from __future__ import annotations

import os
from pathlib import Path

import platformdirs


def find_home() -> Path:
    if chosen := os.environ.get("CORRAL_HOME"):
        return Path(chosen).expanduser().absolute()
    return platformdirs.user_data_path("corral", appauthor=False)
