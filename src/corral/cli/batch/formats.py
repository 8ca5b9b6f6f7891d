"""A row's result as a record of JSON Lines or CSV, and how a later run knows it again."""

from __future__ import annotations

import codecs
import csv
import io
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO

from corral.cli.batch.template import as_text, key_of
from corral.core.util.text import whole_characters

# What a spreadsheet would run. A plain number is safe.
_FORMULA = re.compile(r"(?![-+]?\d+([.,]\d+)?([eE][-+]?\d+)?\Z)(\s*[-+=@]|[\t\r])")


@dataclass(frozen=True, slots=True)
class Written:
    """What a record in the output says of itself."""

    row: int
    fingerprint: str
    has_failed: bool


class JsonLinesFormat:
    header = b""

    def encode(self, result: dict[str, Any]) -> bytes:
        return f"{whole_characters(json.dumps(result, ensure_ascii=False))}\n".encode()

    def records(self, file: BinaryIO) -> Iterator[bytes]:
        return iter(file)

    def decode(self, record: bytes) -> Written:
        """Raises `ValueError` if it is none of ours."""
        match json.loads(record):
            case {"row": int(row), "fingerprint": str(fingerprint), "error": error}:
                return Written(row, fingerprint, error is not None)
        raise ValueError

    def may_begin(self, torn: bytes) -> bool:
        return b'{"row": '.startswith(torn[:8])


class CsvFormat:
    """The input's `columns`, then the answer, with a column for each of its `properties`."""

    def __init__(self, columns: Sequence[str], properties: Sequence[str], delimiter: str) -> None:
        self._columns, self._properties, self._delimiter = columns, properties, delimiter
        answers = [f"answer.{name}" for name in properties] or ["answer"]
        own = ["row", *answers, "finish_reason", "error", "fingerprint"]
        given = [f"input.{name}" if key_of(name) in own else name for name in columns]
        # Without the mark, Excel reads UTF-8 as the system's old encoding.
        self.header = codecs.BOM_UTF8 + self._line([own[0], *given, *own[1:]])

    def encode(self, result: dict[str, Any]) -> bytes:
        given = {key_of(name): value for name, value in result["input"].items()}
        answers = [result.get("parsed", {}).get(name) for name in self._properties]
        return self._line(
            [
                result["row"],
                *(given.get(key_of(name)) for name in self._columns),
                *(answers or [result.get("text")]),
                *(result.get(name) for name in ("finish_reason", "error", "fingerprint")),
            ]
        )

    def records(self, file: BinaryIO) -> Iterator[bytes]:
        """A record ends at the first line's end at which its quotes pair up."""
        lines, quotes = [], 0
        for line in file:
            lines.append(line)
            if not (quotes := quotes + line.count(b'"')) % 2:
                yield b"".join(lines)
                lines = []
        if lines:
            yield b"".join(lines)

    def decode(self, record: bytes) -> Written:
        """Raises `ValueError` if it is none of ours."""
        try:
            (cells,) = csv.reader([record.decode()], delimiter=self._delimiter, strict=True)
        except csv.Error:
            raise ValueError from None
        row, *_, error, fingerprint = cells
        return Written(int(row), fingerprint, bool(error))

    def may_begin(self, torn: bytes) -> bool:
        return bool(re.match(rb'"(\d|\Z)', torn))

    def _line(self, values: Sequence[Any]) -> bytes:
        texts = (whole_characters(as_text(value)) for value in values)
        line = io.StringIO()
        cells = [f"'{text}" if _FORMULA.match(text) else text for text in texts]
        # All are quoted, so that a spreadsheet that splits at another mark cannot start a cell.
        csv.writer(line, delimiter=self._delimiter, quoting=csv.QUOTE_ALL).writerow(cells)
        return line.getvalue().encode()
