"""What comes out of a response: its items, built from chunks, and the events that announce them."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from typing import Any

from corral.core.errors import InvalidReply
from corral.core.types.events import Chunk, ToolCallDelta
from corral.server.dialects.openai import wire
from corral.server.dialects.openai.items import Offered

_TEXTS = {"reasoning": "reasoning_text", "message": "output_text"}


class Output:
    """`announce` must use its arguments at once, since the items go on changing."""

    def __init__(self, tools: Mapping[str, Offered], announce: Callable[..., None]) -> None:
        self.items: list[dict[str, Any]] = []
        self._tools, self._announce = tools, announce
        self._open: str | None = None
        self._pieces: list[str] = []

    def add(self, chunk: Chunk) -> None:
        if chunk.reasoning:
            self._add_text("reasoning", chunk.reasoning)
        if chunk.text or chunk.tokens:
            logprobs = wire.logprobs_of(chunk.tokens)
            self._add_text("message", chunk.text, logprobs=logprobs)
            self.items[-1]["content"][0]["logprobs"] += logprobs
        if chunk.tool_call:
            self._add_call(chunk.tool_call)
        if chunk.finish_reason:
            self._close("incomplete" if chunk.finish_reason == "length" else "completed")

    def check_grammars(self) -> None:
        """Blocks. A Lark grammar cannot bind text inside a JSON string, so it is checked after."""
        for item in self.items:
            if item["type"] == "custom_tool_call" and item["status"] == "completed":
                from corral.grammar import follows_lark

                lark = self._offered(item).lark
                if lark and not follows_lark(lark, item["input"]):
                    message = f"The model's input for {item['name']} breaks the tool's grammar."
                    raise InvalidReply(message, item["input"])

    def _offered(self, item: dict[str, Any]) -> Offered:
        wanted = (item["name"], item.get("namespace"))
        return next(each for each in self._tools.values() if (each.name, each.namespace) == wanted)

    def _add_text(self, kind: str, text: str, **more: Any) -> None:
        if self._open != kind:
            part: dict[str, Any] = {"type": _TEXTS[kind], "text": ""}
            if kind == "message":
                self._start(kind, "msg_", role="assistant", content=[])
                part |= {"annotations": [], "logprobs": []}
            else:
                self._start(kind, "rs_", summary=[], content=[])
            self.items[-1]["content"].append(part)
            self._tell("content_part.added", content_index=0, part=part)
        self._pieces.append(text)
        self._tell(f"{_TEXTS[kind]}.delta", content_index=0, delta=text, **more)

    def _add_call(self, delta: ToolCallDelta) -> None:
        if delta.name:
            offered = self._tools[delta.name]
            fields = {"call_id": delta.id, "name": offered.name}
            fields |= {"namespace": offered.namespace} if offered.namespace else {}
            if offered.is_custom:
                self._start("custom_tool_call", "ctc_", input="", **fields)
            else:
                self._start("function_call", "fc_", arguments="", **fields)
        self._pieces.append(delta.arguments)
        if delta.arguments and self._open == "function_call":
            self._tell("function_call_arguments.delta", delta=delta.arguments)

    def _start(self, kind: str, prefix: str, **fields: Any) -> None:
        self._close("completed")
        self._open = kind
        self.items.append({"id": wire.new_id(prefix), "type": kind, "status": "in_progress"})
        self.items[-1] |= fields
        self._tell_item("added")

    def _close(self, status: str) -> None:
        if not self._open:
            return
        item, text = self.items[-1], "".join(self._pieces)
        if self._open in _TEXTS:
            (part,) = item["content"]
            part["text"] = text
            logprobs = {"logprobs": part["logprobs"]} if "logprobs" in part else {}
            self._tell(f"{part['type']}.done", content_index=0, text=text, **logprobs)
            self._tell("content_part.done", content_index=0, part=part)
        elif self._open == "function_call":
            item["arguments"] = text
            self._tell("function_call_arguments.done", name=item["name"], arguments=text)
        elif status == "completed":
            item["input"] = json.loads(text)["input"]
            self._tell("custom_tool_call_input.delta", delta=item["input"])
            self._tell("custom_tool_call_input.done", input=item["input"])
        item["status"] = status
        self._open, self._pieces = None, []
        self._tell_item("done")

    def _tell(self, event: str, **fields: Any) -> None:
        place = {"item_id": self.items[-1]["id"], "output_index": len(self.items) - 1}
        self._announce(f"response.{event}", **place, **fields)

    def _tell_item(self, stage: str) -> None:
        at = len(self.items) - 1
        self._announce(f"response.output_item.{stage}", output_index=at, item=self.items[at])
