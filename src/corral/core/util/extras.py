"""The packages that are installed only on request."""

from __future__ import annotations

from importlib.util import find_spec

from corral.core.errors import Unsupported


def require_extra(extra: str, module: str, feature: str) -> None:
    if not find_spec(module):
        raise Unsupported(
            f"{feature} needs the extra `{extra}`. "
            f"In Corral's folder, run: pip install '.[{extra}]'"
        )
