"""`corral run`."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option
from typer.core import TyperCommand

import corral
from corral.cli import flags, inputs
from corral.cli.opening import opened
from corral.cli.output import MODEL_HELP, stored_names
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
    context: Context,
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
    file: Annotated[list[Path] | None, Option(help="A text file or PDF. Repeatable.")] = None,
    raw: Annotated[bool, Option("--raw", help="Continue the text, with no chat template.")] = False,
    suffix: Annotated[str | None, Option(help="Fill the gap up to this text.")] = None,
    max_tokens: flags.MaxTokens = None,
    temperature: flags.Temperature = None,
    top_k: flags.TopK = None,
    top_p: flags.TopP = None,
    min_p: flags.MinP = None,
    seed: flags.Seed = None,
    stop: flags.Stop = None,
    format: flags.Format = None,
    schema: flags.Schema = None,
    regex: flags.Regex = None,
    choice: flags.Choice = None,
    grammar: flags.Grammar = None,
    mcp: Annotated[
        list[Path] | None, Option(help="Use the tools of this file's mcpServers. Repeatable.")
    ] = None,
    allow: Annotated[
        list[str] | None, Option(help="Run this tool unasked, or SERVER/*. Repeatable.")
    ] = None,
    mcp_timeout: Annotated[float, Option(help="The seconds that a call may take.")] = 60,
    max_steps: Annotated[
        int | None, Option(min=1, help="The most turns with --mcp. [default: 20]")
    ] = None,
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
    from corral.cli import attachments, tool_calls
    from corral.cli.commands.search import choose_model
    from corral.cli.one_shot import Question
    from corral.core.configuration.config import checked
    from corral.core.configuration.settings import ModelSettings
    from corral.library.options import chat_request
    from corral.runtime.request.checks import check_request

    own = {
        "suffix": suffix,
        "tools": tools and _as_list(inputs.read_json(tools)),
        "tool_choice": tool_choice,
        "n": None if n == 1 else n,
        "logprobs": logprobs,
        "prompt_logprobs": prompt_logprobs,
    }
    options: Any = flags.reply_options(context.params)
    options |= {name: value for name, value in own.items() if value is not None}
    attached = attachments.read_all(image or (), file or ())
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
    is_raw, is_chat = raw or suffix is not None, not prompt and sys.stdin and sys.stdin.isatty()
    if is_chat and (as_json or is_raw or tools or n != 1):
        raise corral.InvalidRequest("--json, --raw, --tools, -n and logprobs need a prompt.")
    if mcp and (is_raw or tools or n != 1):
        raise corral.InvalidRequest("--mcp cannot go with --raw, --tools or -n.")
    question = None if is_chat else Question.read(" ".join(prompt or ()), attached, is_raw=is_raw)

    # A mistake should not cost a download.
    with tool_calls.acting(mcp or (), allow or (), mcp_timeout) as acting:
        offered = options | ({"tools": acting["tools"]} if acting else {})
        check_request(question.request(offered) if question else chat_request("Hello", offered))
        if acting:
            acting |= {"max_steps": max_steps, "tool_choice": options.pop("tool_choice", None)}
        with opened(model, min(n, 8), **settings) as loaded:
            if not question:
                from corral.cli.chat.session import Session

                style = {"stats": stats, "hide_reasoning": hide_reasoning, "plain": no_wrap}
                Session(loaded, model, options, acting, attached, **style).run()
            elif "embed" in loaded.info.abilities:
                question.embed(loaded, dimensions, truncate)
            elif dimensions or truncate:
                raise corral.InvalidRequest("--dimensions and --truncate are for embedders.")
            else:
                style = {"stats": stats, "hide_reasoning": hide_reasoning, "as_json": as_json}
                question.answer(loaded, options, acting, **style)


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, dict) else value
