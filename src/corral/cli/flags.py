"""The flags that shape a reply, which `run` and `batch` share."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Option

from corral.cli import inputs

MaxTokens = Annotated[int | None, Option(help="The most tokens to write.")]
Temperature = Annotated[float | None, Option(help="0 takes the likeliest token.")]
TopK = Annotated[int | None, Option(help="Choose among this many tokens.")]
TopP = Annotated[float | None, Option(help="Choose within this much probability.")]
MinP = Annotated[float | None, Option(help="Drop tokens this far below the best.")]
Seed = Annotated[int | None, Option(help="Makes sampling repeatable.")]
Stop = Annotated[list[str] | None, Option(help="End at this text. Repeatable.")]
Format = Annotated[Literal["json"] | None, Option(help="Answer with a JSON object.")]
Schema = Annotated[str | None, Option(help="Answer under this JSON Schema, or its file.")]
Regex = Annotated[str | None, Option(help="Answer with a match of this pattern.")]
Choice = Annotated[list[str] | None, Option(help="A possible answer. Repeatable.")]
Grammar = Annotated[Path | None, Option(help="Answer under the GBNF in this file.")]

_AS_THEY_ARE = (
    *("system", "max_tokens", "temperature", "top_k", "top_p", "min_p", "seed"),
    *("regex", "reasoning"),
)


def reply_options(flags: Mapping[str, Any]) -> dict[str, Any]:
    """The library's keyword arguments for those of a command's flags that were given."""
    options = {name: flags[name] for name in _AS_THEY_ARE} | {
        "stop": list(flags["stop"] or ()) or None,
        "json": flags["format"] == "json" or None,
        "schema": flags["schema"] and inputs.read_json(flags["schema"]),
        "choices": list(flags["choice"] or ()) or None,
        "grammar": flags["grammar"] and inputs.read_text(Path(flags["grammar"])),
    }
    return {name: value for name, value in options.items() if value is not None}
