"""Stands in for content that a model cannot take, so that it does not end a conversation for good.

What the user has just sent is refused instead: an answer that overlooked it would mislead.
"""

from __future__ import annotations

from collections.abc import Sequence

from corral.core.checks import notices
from corral.core.errors import InvalidRequest


def newest_question(roles: Sequence[object]) -> int | None:
    """The place of the user's last message, unless the assistant has acted on it already.

    One that follows a tool's result is how agents pass on what that tool has opened.
    """
    # A last turn by the assistant is the start of the answer.
    last = len(roles) - 1 - ("assistant" in roles[-1:])
    while last >= 0 and roles[last] in ("system", "developer"):
        last -= 1
    return (
        last
        if last >= 0 and roles[last] == "user" and "tool" not in roles[last - 1 : last]
        else None
    )


def placeholder(kind: str, refusal: InvalidRequest, cause: str) -> str:
    """The text that the model reads in its place."""
    notices.tolerate(refusal, "content", f"Earlier {kind} content became a placeholder: {cause}")
    return f"[{kind} omitted: you cannot see it]"
