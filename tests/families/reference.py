"""Ordinary conversations, and what transformers makes of them with a chat template."""

import json

from jinja2 import TemplateError
from transformers.utils.chat_template_utils import render_jinja_template

from tests.families.matrix import ASK, BRIEF, HELLO, TOOLS, called, said

BOS = "<|bos|>"
_ODD = 'He said "it\'s <b>5 & 6</b>"\\n\n\tcafé, 北京, 🙂'
_NOTE = {
    "type": "function",
    "function": {
        "name": "note",
        "description": "Saves the user's note, as in \"café\".\nIt isn't shown.",
        "parameters": {
            "type": "object",
            "properties": {
                "text": {"type": "string", "description": "<b>Any</b> text, or C:\\a & b"},
                "pinned": {"type": "boolean", "description": "On top?", "default": False},
                "weight": {
                    "type": "number",
                    "description": "How much",
                    "maximum": 2.5,
                },
            },
            "required": ["text"],
        },
    },
}
_PLAN = {
    "type": "function",
    "function": {
        "name": "plan",
        "parameters": {
            "$defs": {"Stop": {"type": "object", "properties": {"town": {"type": "string"}}}},
            "properties": {
                "first": {"$ref": "#/$defs/Stop"},
                "days": {"anyOf": [{"type": "integer"}, {"type": "null"}], "default": None},
            },
            "required": ["first"],
            "type": "object",
        },
    },
}
_NOTED = {"name": "note", "arguments": json.dumps({"text": _ODD, "pinned": True, "weight": 0.5})}
_NOTING = [
    said("assistant", "")
    | {"tool_calls": [{"id": "abcdefghi", "type": "function", "function": _NOTED}]},
    said("tool", '{"saved": true}') | {"tool_call_id": "abcdefghi"},
]
_AGAIN, _THOUGHT = said("user", "And Rome?"), {"reasoning_content": "I ponder."}
_CALL, _RESULT = called("abcdefghi")
# Each is its messages and its tools.
CONVERSATIONS = {
    "question": ([ASK], None),
    "system": ([BRIEF, ASK], None),
    "turns": ([BRIEF, ASK, HELLO, _AGAIN], None),
    "odd text": ([said("user", f" {_ODD}\n"), said("assistant", f"\n{_ODD} "), ASK], None),
    "earlier thought": ([ASK, HELLO | _THOUGHT, _AGAIN], None),
    "tools": ([ASK], TOOLS),
    "tools, system": ([BRIEF, ASK], TOOLS),
    "odd tool": ([ASK], [_NOTE]),
    "pydantic's tool": ([ASK], [_PLAN]),
    "result": ([ASK, _CALL, _RESULT], TOOLS),
    "odd call": ([ASK, *_NOTING], [_NOTE]),
    "thought, call": ([ASK, _CALL | _THOUGHT, _RESULT], TOOLS),
    "two results": ([ASK, *called("abcdefghi", "bcdefghij")], TOOLS),
    "after results": ([BRIEF, ASK, _CALL, _RESULT, HELLO, _AGAIN], TOOLS),
}


def reference_prompt(template, messages, tools, **variables):
    """None where transformers fails, or leaves out a text, a tool or a call."""
    try:
        (prompt,), _ = render_jinja_template(
            [_as_transformers_takes(messages)],
            tools=tools,
            chat_template=template,
            add_generation_prompt=True,
            bos_token=BOS,
            eos_token="<|eos|>",
            **variables,
        )
    except (TemplateError, TypeError):
        return None
    words = [word for message in messages for word in message["content"].split()[-1:]]
    words += [tool["function"].get("description", "town")[:9] for tool in tools or ()]
    calls = [call["function"] for message in messages for call in message.get("tool_calls", ())]
    given = [json.loads(call["arguments"]) for call in calls]
    words += [str(arguments.get("days", "北京")) for arguments in given[:1]]
    if len(calls) > 1 and "Rome" not in prompt:
        return None
    escaped = [(word, json.dumps(word)[1:-1]) for word in words]
    return prompt if all(a in prompt or b in prompt for a, b in escaped) else None


def _as_transformers_takes(messages):
    """Arguments are objects there, and a result has its tool's name."""
    taken, names = [], {}
    for message in messages:
        if calls := message.get("tool_calls"):
            names = {call["id"]: call["function"]["name"] for call in calls}
            message = message | {"tool_calls": list(map(_with_object, calls))}
        elif message["role"] == "tool":
            message = message | {"name": names[message["tool_call_id"]]}
        taken.append(message)
    return taken


def _with_object(call):
    function = call["function"]
    return call | {"function": function | {"arguments": json.loads(function["arguments"])}}


def has_switch(template):
    """Whether `enable_thinking` changes its prompt."""
    on, off = (reference_prompt(template, [ASK], None, enable_thinking=x) for x in (True, False))
    return on != off
