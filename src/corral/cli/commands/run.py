"""`corral run`."""

from __future__ import annotations

import json as jsonlib
import sys
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option
from typer.core import TyperCommand

import corral
from corral.cli import inputs
from corral.cli.opening import opened
from corral.cli.output import MODEL_HELP, stored_names, tell
from corral.core.types.reasoning import parse_reasoning


class RunCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Ollama's `--think` may stand alone, and no option of Typer's that takes a value can."""
        for at, word in enumerate(args):
            if word == "--":
                break
            if word == "--think":
                try:
                    parse_reasoning("".join(args[at + 1 : at + 2]))
                except ValueError:
                    args[at] = "--think=on"
        return super().parse_args(ctx, args)


def run(
    model: Annotated[
        str | None,
        Argument(help=f"{MODEL_HELP} [default: choose from a list]", autocompletion=stored_names),
    ] = None,
    prompt: Annotated[
        list[str] | None,
        Argument(help="The message. Piped text is added after it. [default: start a chat]"),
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
    reasoning: Annotated[
        str | None,
        Option(
            "--reasoning",
            "--think",
            help="on, off, a budget in tokens, or low, medium or high. --think alone is on.",
        ),
    ] = None,
    hide_reasoning: Annotated[
        bool, Option("--hide-reasoning", "--hidethinking", help="Show only the answer.")
    ] = False,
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
    keep_alive: Annotated[
        str | None,
        Option("--keep-alive", "--keepalive", help="How long a server keeps it, such as 1h."),
    ] = None,
    json: Annotated[
        bool, Option("--json", help="Print each whole reply as a line of JSON.")
    ] = False,
    stats: Annotated[
        bool, Option("--stats", "--verbose", help="Show token counts and speed.")
    ] = False,
    no_wrap: Annotated[
        bool, Option("--nowordwrap", help="In a chat, print replies as plain text.")
    ] = False,
    dimensions: Annotated[int | None, Option(help="Keep this many of an embedder's.")] = None,
    truncate: Annotated[bool, Option("--truncate", help="Cut an embedder's text to fit.")] = False,
) -> None:
    """Answer a prompt, or start a chat. The model is pulled first if need be."""
    from corral.cli import replies
    from corral.cli.commands.search import choose_model
    from corral.core.configuration.config import checked
    from corral.core.configuration.settings import ModelSettings
    from corral.core.types.reply import collect
    from corral.library.options import chat_request, completion_request
    from corral.runtime.request.checks import check_request

    options: Any = {
        "system": system,
        "images": [inputs.read_image(path) for path in image or ()] or None,
        "suffix": suffix,
        "max_tokens": max_tokens,
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "min_p": min_p,
        "seed": seed,
        "stop": stop or None,
        "json": format == "json" or None,
        "schema": schema and inputs.read_json(schema),
        "regex": regex,
        "choices": choice or None,
        "grammar": grammar and inputs.read_text(grammar),
        "tools": tools and _as_list(inputs.read_json(tools)),
        "tool_choice": tool_choice,
        "reasoning": reasoning,
        "n": None if n == 1 else n,
        "logprobs": logprobs,
        "prompt_logprobs": prompt_logprobs,
    }
    options = {name: value for name, value in options.items() if value is not None}
    if keep_alive is not None:
        checked(ModelSettings, {"keep_alive": keep_alive})
    model = model or choose_model("run", ("chat", "code", "quick"))
    settings: dict[str, Any] = {
        "keep_alive": keep_alive,
        "ctx": ctx,
        "template": template,
        "projector": projector,
        "adapters": adapter or None,
    }
    as_json = json or logprobs is not None or prompt_logprobs is not None
    is_raw = raw or suffix is not None
    if not prompt and sys.stdin and sys.stdin.isatty():
        if as_json or is_raw or tools or n != 1:
            raise corral.InvalidRequest("--json, --raw, --tools, -n and logprobs need a prompt.")
        from corral.cli.chat.session import Session

        check_request(chat_request("Hello", options))
        with opened(model, 1, **settings) as loaded:
            Session(
                loaded, model, options, stats=stats, hide_reasoning=hide_reasoning, plain=no_wrap
            ).run()
        return

    typed, piped = " ".join(prompt or ()), inputs.piped(required=not prompt)
    if not (text := _joined(typed, piped)).strip():
        raise corral.InvalidRequest("There is no prompt. Give one as an argument, or pipe it in.")
    # A mistake should not cost a download.
    request = (completion_request if is_raw else chat_request)(text, options)
    check_request(request)
    with opened(model, min(n, 8), **settings) as loaded:
        if "embed" in loaded.info.abilities:
            vector = loaded.embed(text, dimensions=dimensions, truncate=truncate)
            print(jsonlib.dumps(vector.tolist()))
            return
        if dimensions or truncate:
            raise corral.InvalidRequest("--dimensions and --truncate are for embedders.")
        # Piped text is not the user's own, so a path in it opens nothing.
        rest, paths = (typed, []) if is_raw else inputs.split_images(typed)
        if paths and "vision" in loaded.info.abilities:
            options["images"] = [*options.get("images", ()), *map(inputs.read_image, paths)]
            text = _joined(rest, piped)
        elif paths:
            tell(f"{loaded.info.name} cannot see images. It gets the path as text.")
        stream = (loaded.stream_complete if is_raw else loaded.stream)(text, **options)
        chunks = replies.without_reasoning(stream) if hide_reasoning else stream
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


def _joined(typed: str, piped: str) -> str:
    return "\n\n".join(filter(None, [typed, piped]))


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, dict) else value
