"""What becomes of a field that Corral does not know."""

from __future__ import annotations

import difflib
from collections.abc import Collection

from corral.core.checks import notices
from corral.core.checks.validation import suggest
from corral.core.errors import Unsupported

# In some API, each asks for a guarantee about the reply. A notice would be too little for those.
_GUARANTEES = frozenset(
    {
        *("response_format", "format", "output_format", "json_schema", "schema", "grammar"),
        *("regex", "ebnf", "structured_outputs", "tool_choice", "function_call"),
        *("guided_json", "guided_regex", "guided_choice", "guided_grammar"),
    }
)
_ASKS_NOTHING = ("auto", "none", "text", {"type": "text"})
# Any further from a known name, and it is more likely an app's own field than a typing mistake.
_LIKENESS = 0.85


def pass_over(name: str, value: object, known: Collection[str], within: str = "") -> None:
    """Names it in a notice, or refuses it. `within` is the start of its path, such as `options.`"""
    name, lenient = name[:100], notices.lenient()
    is_guarantee = name in _GUARANTEES and value and value not in _ASKS_NOTHING
    if lenient is None or is_guarantee:
        raise Unsupported(f"{within}{name} is not supported.{suggest(name, known)}", within + name)
    if lenient.takes_fields:
        nearest = difflib.get_close_matches(name, known, n=1, cutoff=_LIKENESS)
        lenient.add_field(within + name + (f" (did you mean {nearest[0]}?)" if nearest else ""))
