"""`corral batch`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Exit, Option

from corral.cli import flags
from corral.cli.output import ModelArgument


def batch(
    context: Context,
    model: ModelArgument,
    file: Annotated[Path, Argument(help="CSV, JSON Lines, or a batch file of OpenAI's.")],
    output: Annotated[
        Path, Option("--output", "-o", help="JSON Lines, or CSV by its name. A batch resumes it.")
    ],
    prompt: Annotated[
        str | None, Option(help="The message, with columns in braces. [default: {prompt}]")
    ] = None,
    system: Annotated[str | None, Option(help="A system message. It may have columns.")] = None,
    retry_failed: Annotated[
        bool, Option("--retry-failed", help="Run the output's failed rows again.")
    ] = False,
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
    reasoning: Annotated[
        str | None, Option(help="on, off, a budget in tokens, or low, medium or high.")
    ] = None,
) -> None:
    """Answer a prompt for each row of a file. Run again, it does only what is missing."""
    from corral.cli.batch.job import Job

    job = Job(model, file, prompt, flags.reply_options(context.params))
    if job.run(output, retry=retry_failed):
        raise Exit(1)
