"""A prompt with a row's values in it."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any

# Braces that hold quotes or colons are JSON, and stay as they are.
_FIELD = re.compile(r"""\{\{([^{}"':\n]+)\}\}|\{([^{}"':\n]*[^\W_][^{}"':\n]*)\}""")


def key_of(name: str) -> str:
    """A column goes by its name in any case, and with any blank space."""
    return " ".join(name.split()).casefold()


def fields_of(*templates: str) -> list[str]:
    found = (match[2] for template in templates for match in _FIELD.finditer(template))
    return list(dict.fromkeys(key_of(name) for name in found if name))


def filled(template: str, values: Mapping[str, Any]) -> str:
    """`values` go by `key_of` their names. They stay text, whatever braces they hold."""
    return _FIELD.sub(lambda m: as_text(values[key_of(m[2])]) if m[2] else f"{{{m[1]}}}", template)


def as_text(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(value, ensure_ascii=False)
