"""Tool calls in Corral's own notation: for templates with none, and for calls it must force."""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import replace

from corral.core.messages import Message, ToolCall
from corral.core.request import Chat, Tool

# The notation that most open models were trained on.
OPENER = "<tool_call>"
BEFORE_NAME = f'{OPENER}\n{{"name": "'
AFTER_NAME = '",'
BEFORE_ARGUMENTS = ' "arguments":'

_GUIDE = """You can use these tools:
{tools}

To use one, write a call in this form, then wait for its result:
{call}
If no tool is needed, just answer."""


def written(text: str, calls: Iterable[ToolCall]) -> str:
    """An assistant's turn, with its calls spelled out."""
    spelled = (_spelled(call.name, call.raw_arguments) for call in calls)
    return "\n".join(filter(None, [text, *spelled]))


def described(chat: Chat) -> Chat:
    """The same conversation with no tools, calls or results left but as text."""
    messages: list[Message] = []
    follows_result = False
    for message in chat.messages:
        is_result = message.role == "tool"
        if message.tool_calls:
            text = written(message.text, message.tool_calls)
            message = replace(message, parts=(text,), tool_calls=())
        elif is_result:
            message = Message("user", ("<tool_response>\n", *message.parts, "\n</tool_response>"))
        # Many templates insist that the roles alternate.
        if follows_result and message.role == "user":
            message = replace(message, parts=(*messages.pop().parts, "\n", *message.parts))
        messages.append(message)
        follows_result = is_result
    if chat.tools:
        guide = _GUIDE.format(
            tools="\n".join(map(_line, chat.tools)), call=_spelled("TOOL", '{"PARAMETER": VALUE}')
        )
        own = (*messages.pop(0).parts, "\n\n") if messages[0].role == "system" else ()
        messages.insert(0, Message("system", (*own, guide)))
    return replace(chat, messages=tuple(messages), tools=())


def _spelled(name: str, arguments: str) -> str:
    return f"{BEFORE_NAME}{name}{AFTER_NAME}{BEFORE_ARGUMENTS} {arguments}}}\n</tool_call>"


def _line(tool: Tool) -> str:
    fields = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return json.dumps(fields, ensure_ascii=False)
