"""`corral run`."""

from __future__ import annotations

import os
import select
import stat
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

import corral
from corral.cli.output import ModelArgument, harmless, tell

if TYPE_CHECKING:
    from corral.core.events import Chunk


def run(
    model: ModelArgument,
    prompt: Annotated[
        list[str] | None, typer.Argument(help="The message. Piped text is added after it.")
    ] = None,
    system: Annotated[str | None, Option(help="A system message.")] = None,
    max_tokens: Annotated[int | None, Option(help="The most tokens to write.")] = None,
    temperature: Annotated[float | None, Option(help="0 takes the likeliest token.")] = None,
    top_k: Annotated[int | None, Option(help="Choose among this many tokens.")] = None,
    top_p: Annotated[float | None, Option(help="Choose within this much probability.")] = None,
    min_p: Annotated[float | None, Option(help="Drop tokens this far below the best.")] = None,
    seed: Annotated[int | None, Option(help="Makes sampling repeatable.")] = None,
    stop: Annotated[list[str] | None, Option(help="End at this text. Repeatable.")] = None,
    ctx: Annotated[int | None, Option(help="Fix the context, in tokens.")] = None,
    template: Annotated[str | None, Option(help="A Jinja chat template, or its file.")] = None,
    stats: Annotated[bool, Option("--stats", help="Show token counts and speed.")] = False,
) -> None:
    """Answer a prompt, pulling the model first if need be."""
    from corral.library.options import chat_request

    text = "\n\n".join(filter(None, [" ".join(prompt or ()), _piped(required=not prompt)]))
    if not text.strip():
        raise corral.InvalidRequest("There is no prompt. Give one as an argument, or pipe it in.")
    request = chat_request(
        text,
        {
            "system": system,
            "max_tokens": max_tokens,
            "temperature": temperature,
            "top_k": top_k,
            "top_p": top_p,
            "min_p": min_p,
            "seed": seed,
            "stop": stop or None,
        },
    )
    with corral.load(model, slots=1, ctx=ctx, template=template) as loaded:
        last = _show(loaded._stream(request))
    if last.finish_reason == "length" and max_tokens is None:
        tell("The reply was cut: it reached the model's limit.")
    if stats:
        tell(describe_speed(last))


def describe_speed(last: Chunk) -> str:
    assert last.usage
    assert last.timings
    usage, timings = last.usage, last.timings
    rate = (usage.completion_tokens - 1) / max(timings.generation_seconds, 1e-6)
    return (
        f"{usage.prompt_tokens} prompt tokens ({usage.cached_tokens} cached) in "
        f"{timings.prompt_seconds:.2f} s; {usage.completion_tokens} written at {rate:.1f} tokens/s"
    )


def _show(chunks: Iterable[Chunk]) -> Chunk:
    on_terminal, line_open = sys.stdout.isatty(), False
    try:
        for chunk in chunks:
            if chunk.text:
                print(harmless(chunk.text) if on_terminal else chunk.text, end="", flush=True)
                line_open = not chunk.text.endswith("\n")
    finally:
        if line_open:
            print(flush=True)
    return chunk


def _piped(*, required: bool) -> str:
    from corral.core import limits, text
    from corral.runtime.checks import check_size

    if sys.stdin is None or sys.stdin.isatty():
        return ""
    kind = os.fstat(sys.stdin.fileno()).st_mode
    if not required and sys.platform != "win32" and not select.select([sys.stdin], [], [], 0)[0]:
        # Process launchers often leave a socket open here that nobody will ever write to.
        if not stat.S_ISFIFO(kind):
            return ""
        if not select.select([sys.stdin], [], [], 3)[0]:
            tell("Waiting for standard input. If none is coming, add </dev/null.")
    content = sys.stdin.buffer.read(4 * limits.PROMPT_BYTES)
    check_size(len(content))
    try:
        return text.decode(content).strip("\n")
    except ValueError as error:
        raise corral.InvalidRequest(f"Standard input cannot be read: {error}.") from None
