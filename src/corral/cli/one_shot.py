"""`corral run` with a prompt: one question, and its answer."""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

from corral.cli import inputs, replies
from corral.cli.attachments import Attachment, named_in, user_message
from corral.cli.output import tell
from corral.cli.tool_calls import show_steps
from corral.core.errors import InvalidRequest
from corral.core.types.attachments import is_pdf
from corral.core.types.events import Chunk
from corral.core.types.messages import File
from corral.core.types.reply import Reply, collect
from corral.core.types.request import Request
from corral.library.model import Model
from corral.library.options import chat_request, completion_request

_CONSTRAINTS = {"json", "schema", "regex", "choices", "grammar", "tools"}


@dataclass(frozen=True, slots=True)
class Question:
    typed: str
    piped: str
    attached: list[Attachment]
    is_raw: bool

    @classmethod
    def read(cls, typed: str, attached: list[Attachment], *, is_raw: bool) -> Self:
        if is_pdf(piped := inputs.piped_bytes(required=not typed)):
            attached, piped = [*attached, File(piped)], b""
        question = cls(typed, inputs.as_text(piped), attached, is_raw)
        if not question._with_piped(typed).strip():
            how = "" if attached else ", or pipe it in"
            raise InvalidRequest(f"There is no prompt. Give one as an argument{how}.")
        if is_raw and attached:
            raise InvalidRequest("--raw continues text alone, so it takes no images or files.")
        return question

    def request(self, options: Any) -> Request:
        build = completion_request if self.is_raw else chat_request
        return build(self._with_piped(self.typed), options)

    def embed(self, model: Model, dimensions: int | None, truncate: bool) -> None:
        if self.attached:
            raise InvalidRequest(f"{model.name} embeds text alone, so it takes no images or files.")
        vector = model.embed(self._with_piped(self.typed), dimensions=dimensions, truncate=truncate)
        print(json.dumps(vector.tolist()))

    def answer(
        self,
        model: Model,
        options: dict[str, Any],
        acting: dict[str, Any],
        *,
        stats: bool,
        hide_reasoning: bool,
        as_json: bool,
    ) -> None:
        def show(chunks: Iterable[Chunk]) -> Reply:
            reply = collect(chunks)[0] if as_json else replies.print_stream(chunks)
            if not (as_json or acting):
                replies.print_calls(reply)
            return reply

        if self.is_raw:
            stream = model.stream_complete(self._with_piped(self.typed), **options)
        else:
            write = model.stream_act if acting else model.stream
            stream = write([self._message(model)], **options, **acting)
        chunks = replies.without_reasoning(stream) if hide_reasoning else stream
        if acting:
            written = [show_steps(chunks, show)]
        else:
            written = list(map(show, replies.in_turn(chunks, options.get("n", 1))))
        is_cut_asked_for = "max_tokens" in options and not (acting or _CONSTRAINTS & options.keys())
        for reply in written:
            if as_json:
                print(json.dumps(replies.as_json(reply)))
            if reply.finish_reason == "length" and not is_cut_asked_for:
                tell(f"The reply was cut after {reply.usage.completion_tokens} tokens.")
            if stats:
                tell(replies.describe_speed(reply))

    def _message(self, model: Model) -> dict[str, Any]:
        # Piped text is not the user's own, so a path in it opens nothing.
        rest, named = named_in(self.typed, model.name, sees="vision" in model.info.abilities)
        return user_message(self._with_piped(rest if named else self.typed), self.attached + named)

    def _with_piped(self, typed: str) -> str:
        return "\n\n".join(filter(None, [typed, self.piped]))
