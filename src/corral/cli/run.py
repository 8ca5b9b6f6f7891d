"""`corral run`."""

from __future__ import annotations

import json as jsonlib
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

import corral
from corral.cli import inputs
from corral.cli.output import ModelArgument, tell

_SWITCH = {"on": True, "off": False}


def run(
    model: ModelArgument,
    prompt: Annotated[
        list[str] | None, Argument(help="The message. Piped text is added after it.")
    ] = None,
    system: Annotated[str | None, Option(help="A system message.")] = None,
    image: Annotated[list[Path] | None, Option(help="An image to look at. Repeatable.")] = None,
    raw: Annotated[bool, Option("--raw", help="Continue the text, with no chat template.")] = False,
    suffix: Annotated[str | None, Option(help="Fill the gap up to this text.")] = None,
    max_tokens: Annotated[int | None, Option(help="The most tokens to write.")] = None,
    temperature: Annotated[float | None, Option(help="0 takes the likeliest token.")] = None,
    top_k: Annotated[int | None, Option(help="Choose among this many tokens.")] = None,
    top_p: Annotated[float | None, Option(help="Choose within this much probability.")] = None,
    min_p: Annotated[float | None, Option(help="Drop tokens this far below the best.")] = None,
    seed: Annotated[int | None, Option(help="Makes sampling repeatable.")] = None,
    stop: Annotated[list[str] | None, Option(help="End at this text. Repeatable.")] = None,
    format: Annotated[Literal["json"] | None, Option(help="Answer with a JSON object.")] = None,
    schema: Annotated[
        str | None, Option(help="Answer under this JSON Schema, or its file.")
    ] = None,
    regex: Annotated[str | None, Option(help="Answer with a match of this pattern.")] = None,
    choice: Annotated[list[str] | None, Option(help="A possible answer. Repeatable.")] = None,
    grammar: Annotated[Path | None, Option(help="Answer under the GBNF in this file.")] = None,
    tools: Annotated[
        str | None, Option(help="Tools as JSON, or its file. Calls are printed.")
    ] = None,
    tool_choice: Annotated[str | None, Option(help="auto, none, required or a name.")] = None,
    reasoning: Annotated[str | None, Option(help="on, off, or a budget in tokens.")] = None,
    n: Annotated[int, Option("-n", help="Write this many replies.")] = 1,
    logprobs: Annotated[
        int | None, Option(help="Report tokens, with this many alternatives. Implies --json.")
    ] = None,
    prompt_logprobs: Annotated[int | None, Option(help="The same, for the prompt.")] = None,
    adapter: Annotated[
        list[str] | None, Option(help="A LoRA, as FILE[=SCALE]. Repeatable.")
    ] = None,
    projector: Annotated[Path | None, Option(help="A vision projector's GGUF file.")] = None,
    ctx: Annotated[int | None, Option(help="Fix the context, in tokens.")] = None,
    template: Annotated[str | None, Option(help="A Jinja chat template, or its file.")] = None,
    json: Annotated[
        bool, Option("--json", help="Print each whole reply as a line of JSON.")
    ] = False,
    stats: Annotated[bool, Option("--stats", help="Show token counts and speed.")] = False,
) -> None:
    """Answer a prompt, pulling the model first if need be."""
    from corral.cli import replies
    from corral.core.reply import collect
    from corral.library.options import chat_request, completion_request
    from corral.runtime.checks import check_request

    options: Any = {
        "system": system,
        "images": image or None,
        "suffix": suffix,
        "max_tokens": max_tokens,
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "min_p": min_p,
        "seed": seed,
        "stop": stop or None,
        "json": format == "json",
        "schema": schema and inputs.read_json(schema),
        "regex": regex,
        "choices": choice or None,
        "grammar": grammar and inputs.read_text(grammar),
        "tools": tools and _as_list(inputs.read_json(tools)),
        "tool_choice": tool_choice,
        "reasoning": reasoning and parse_reasoning(reasoning),
        "n": n,
        "logprobs": logprobs,
        "prompt_logprobs": prompt_logprobs,
    }
    text = "\n\n".join(filter(None, [" ".join(prompt or ()), inputs.piped(required=not prompt)]))
    if not text.strip():
        raise corral.InvalidRequest("There is no prompt. Give one as an argument, or pipe it in.")
    build = completion_request if raw or suffix is not None else chat_request
    request = build(text, options)
    check_request(request)

    as_json = json or logprobs is not None or prompt_logprobs is not None
    with corral.load(
        model,
        slots=min(n, 8),
        ctx=ctx,
        template=template,
        projector=projector,
        adapters=adapter or None,
    ) as loaded:
        chunks = loaded._stream(request)
        if as_json:
            written = collect(chunks)
        else:
            written = [replies.print_stream(own) for own in replies.in_turn(chunks, n)]
    for reply in written:
        if as_json:
            print(jsonlib.dumps(replies.as_json(reply)))
        if reply.finish_reason == "length" and (max_tokens is None or request.constraint or tools):
            tell(f"The reply was cut after {reply.usage.completion_tokens} tokens.")
        if stats:
            tell(replies.describe_speed(reply))


def parse_reasoning(text: str) -> bool | int:
    if text.isdecimal():
        return int(text)
    if text.lower() not in _SWITCH:
        raise corral.InvalidRequest("reasoning should be on, off or a number of tokens.")
    return _SWITCH[text.lower()]


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, dict) else value
