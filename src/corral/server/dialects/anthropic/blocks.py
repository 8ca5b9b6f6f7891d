"""Anthropic's content blocks, as the messages that Corral reads."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from corral.core.errors import InvalidRequest, Unsupported
from corral.core.types.messages import File, Unreadable

# Claude Code opens its system prompt with this, and changes it on every request.
_BILLING_STAMP = re.compile(r"\A\s*x-anthropic-billing-header:(?:[ \t]*[\w-]+=[^;\s]*;?)*\s*")


def without_stamp(text: str) -> str:
    return _BILLING_STAMP.sub("", text)


def as_messages(system: object, messages: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    opening = [{"role": "system", "content": system}] if system else []
    turns: list[dict[str, Any]] = []
    for at, message in enumerate([*opening, *messages], -len(opening)):
        for turn in _turns(message, f"messages[{at}]" if at >= 0 else "system"):
            # Anthropic joins neighbours of one role, and many templates insist on that.
            if turns and turns[-1]["role"] == turn["role"] != "tool":
                for key in ("content", "reasoning", "tool_calls"):
                    turns[-1][key] += turn[key]
            else:
                turns.append(turn)
    return [turn | {"content": _spaced(turn["content"])} for turn in turns]


def _turns(message: dict[str, Any], where: str) -> list[dict[str, Any]]:
    """The results of tools, each a message of its own, then the rest."""
    role, results = message.get("role"), []
    own: dict[str, Any] = {"role": role, "content": [], "reasoning": "", "tool_calls": []}
    for block in _blocks(message.get("content"), where):
        match block:
            case {"type": "thinking", "thinking": str(text)}:
                own["reasoning"] += text
            case {"type": "redacted_thinking"}:
                pass  # Only Anthropic's models can read it.
            case {"type": "tool_use", "name": str(name)}:
                function = {"name": name, "arguments": block.get("input")}
                own["tool_calls"].append({"id": block.get("id"), "function": function})
            case {"type": "tool_result"}:
                parts = [_part(each, where) for each in _blocks(block.get("content") or [], where)]
                content = ["The tool failed.", *parts] if block.get("is_error") else parts
                results.append(
                    {"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": content}
                )
            case {"type": "text", "text": str(text)} if role == "system":
                own["content"].append(without_stamp(text))
            case _:
                own["content"].append(_part(block, where))
    is_empty = not (any(own["content"]) or own["tool_calls"] or own["reasoning"])
    return results if is_empty and (results or role == "system") else [*results, own]


def _blocks(content: object, where: str) -> list[Any]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    if not isinstance(content, list):
        raise InvalidRequest(f"{where} should hold text or a list of blocks.", where)
    return content


def _part(block: object, where: str) -> object:
    match block:
        case {"type": "text", "text": str(text)}:
            return text
        case {"type": "document", "source": {"type": "base64", "data": str(data)}, **about}:
            return _document(File(data), about)
        case {"type": "document", "source": {"type": "text", "data": str(text)}, **about}:
            return _document(File(text.encode(errors="replace")), about)
        case {"type": "image", "source": {"data": str(source)} | {"url": str(source)}}:
            return {"type": "image", "image": source}
        case {"type": "tool_reference", "tool_name": str(name)}:
            return f"The tool {name} is available."
    kind = block.get("type") if isinstance(block, dict) else None
    cause = f"{where} has a {kind!r:.100} block that is malformed or unsupported."
    return Unreadable.of(kind, Unsupported(cause, where))


def _document(file: File, block: dict[Any, Any]) -> File:
    about = (block.get(key) for key in ("title", "context"))
    return replace(file, name=": ".join(text for text in about if isinstance(text, str) and text))


def _spaced(parts: list[Any]) -> list[Any]:
    """A block is a paragraph, and two must not run together."""
    spaced: list[Any] = []
    for part in filter(None, parts):
        follows_text = spaced and isinstance(spaced[-1], str) and isinstance(part, str)
        spaced += ["\n\n", part] if follows_text else [part]
    return spaced
