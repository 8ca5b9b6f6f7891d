"""`corral embed`, `corral rerank` and `corral tokenize`."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import corral
from corral.cli import inputs
from corral.cli.opening import opened
from corral.cli.output import JsonFlag, ModelArgument, print_json, print_table

File = Annotated[
    Path | None, Argument(help="One text a line, or JSON Lines. [default: standard input]")
]
FieldOption = Annotated[str | None, Option(help="The field that holds the text. [default: text]")]
Truncate = Annotated[bool, Option("--truncate", help="Cut a text that is too long for the model.")]

_BATCH = 64


def embed(
    model: ModelArgument,
    file: File = None,
    field: FieldOption = None,
    input_type: Annotated[
        str | None, Option(help="query or document: put the model's own prefix before each text.")
    ] = None,
    prefix: Annotated[str | None, Option(help="Put this before each text instead.")] = None,
    dimensions: Annotated[int | None, Option(help="Keep this many dimensions.")] = None,
    truncate: Truncate = False,
) -> None:
    """Print a vector for each line, as JSON Lines."""
    batches = _batches(inputs.records(file, field))
    # A file that cannot be read should not cost a download.
    first = list(itertools.islice(batches, 1))
    options: dict[str, Any] = {"input_type": input_type, "prefix": prefix}
    options |= {"dimensions": dimensions, "truncate": truncate}
    with opened(model) as loaded:
        for batch in itertools.chain(first, batches):
            _embed_batch(loaded, batch, options)


def rerank(
    model: ModelArgument,
    query: Annotated[str, Argument(help="What the documents should answer.")],
    file: File = None,
    field: FieldOption = None,
    top: Annotated[int | None, Option(min=1, help="Show only this many.")] = None,
    truncate: Truncate = False,
    json: JsonFlag = False,
) -> None:
    """Sort documents by their relevance to a query."""
    records = list(inputs.records(file, field))
    with opened(model) as loaded:
        documents = [record.text for record in records]
        ranked = loaded.rerank(query, documents, top_n=top, truncate=truncate)
    if json:
        print_json(
            [_label(records[r.index]) | {"score": r.score, "text": r.document} for r in ranked]
        )
    else:
        rows = [(f"{r.score:7.3f}", records[r.index].line, r.document) for r in ranked]
        print_table([("  SCORE", "LINE", "TEXT"), *rows])


def tokenize(
    model: ModelArgument,
    text: Annotated[str | None, Argument(help="[default: standard input]")] = None,
    json: JsonFlag = False,
) -> None:
    """Print a text's token ids."""
    content = inputs.piped(required=True) if text is None else text
    with opened(model, slots=1) as loaded:
        tokens = loaded.tokenize(content)
    if json:
        print_json({"count": len(tokens), "tokens": tokens})
    else:
        print(*tokens)


def _batches(records: Iterator[inputs.Record]) -> Iterator[list[inputs.Record]]:
    while batch := list(itertools.islice(records, _BATCH)):
        yield batch


def _embed_batch(model: corral.Model, batch: list[inputs.Record], options: dict[str, Any]) -> None:
    import orjson

    try:
        rows = model.embed([r.text for r in batch], progress=False, **options)
    except corral.PromptTooLong as error:
        if len(batch) == 1:
            raise corral.PromptTooLong(
                f"Line {batch[0].line} has {error.tokens} tokens, where the model's limit is "
                f"{error.limit}. Split it, or add --truncate."
            ) from None
        # One at a time, so that all before the long line is printed and the line is named.
        for record in batch:
            _embed_batch(model, [record], options)
        return
    style = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE
    for record, row in zip(batch, rows, strict=True):
        sys.stdout.buffer.write(orjson.dumps(_label(record) | {"embedding": row}, option=style))
    sys.stdout.buffer.flush()


def _label(record: inputs.Record) -> dict[str, object]:
    return {"line": record.line} | ({} if record.id is None else {"id": record.id})
