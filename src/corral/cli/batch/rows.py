"""The rows of a CSV or JSON Lines file, one at a time."""

from __future__ import annotations

import csv
import itertools
import json
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from corral.cli import inputs
from corral.cli.batch.template import key_of
from corral.core.checks import limits
from corral.core.checks.validation import suggest
from corral.core.errors import InvalidRequest

_DELIMITERS = (",", ";", "\t", "|")
_TITLE_LINES = 50
_SPREADSHEETS = (".xlsx", ".xls", ".ods", ".numbers", ".parquet")


@dataclass(frozen=True, slots=True)
class Row:
    number: int
    """From 1. Titles, the header and blank rows do not count."""
    values: dict[str, Any]
    fault: str | None = None
    by_key: dict[str, Any] = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "by_key", {key_of(k): v for k, v in self.values.items()})

    @property
    def id(self) -> Any:
        return self.by_key.get("custom_id", self.by_key.get("id"))


class JsonLines:
    delimiter = ","

    def __init__(self, path: Path, fields: Sequence[str]) -> None:
        self._path = path
        with closing(iter(self)) as rows:
            first = [row for row in itertools.islice(rows, _TITLE_LINES) if not row.fault]
        names = {key_of(name): name for row in first for name in row.values}
        self.is_openais = {"custom_id", "body"} <= names.keys()
        if not self.is_openais and (missing := [key for key in fields if key not in names]):
            raise _no_column(path, missing[0], list(names.values()))
        # A later line may have any other fields.
        wanted = dict.fromkeys(("custom_id", "id", *fields))
        self.columns = [names[key] for key in wanted if key in names]

    def __iter__(self) -> Generator[Row, None, None]:
        for number, line in enumerate(filter(str.strip, inputs.lines(self._path)), 1):
            try:
                values = json.loads(line)
            except (ValueError, RecursionError) as error:
                yield Row(number, {}, f"The line is not JSON: {getattr(error, 'msg', error)}.")
            else:
                is_object = isinstance(values, dict)
                yield Row(number, values) if is_object else Row(number, {}, "It is no JSON object.")


class Csv:
    """Its header is the first row with the prompt's fields, which also tells the delimiter."""

    is_openais = False

    def __init__(self, path: Path, fields: Sequence[str]) -> None:
        csv.field_size_limit(limits.PROMPT_BYTES)
        self._path = path
        with closing(inputs.lines(path)) as lines:
            start = list(itertools.islice(lines, _TITLE_LINES))
        candidates = [
            (reader.line_num, delimiter, cells)
            for delimiter in _DELIMITERS
            for reader in [csv.reader(start, delimiter=delimiter, skipinitialspace=True)]
            for cells in reader
        ]
        headers = [each for each in candidates if set(fields) <= set(map(key_of, each[2]))]
        if not headers:
            widest = max(candidates, key=lambda c: (sum(map(bool, c[2])), -c[0]))[2]
            missing = next(key for key in fields if key not in map(key_of, widest))
            raise _no_column(path, missing, widest)
        # A title may be a column's name too, and then the wider row below it is the header.
        best = max(headers, key=lambda c: (sum(map(bool, c[2])), -c[0]))
        self._header_end, self.delimiter, cells = best
        # A lone column is not split: saved for semicolons, its commas have no quotes.
        self._parting = self.delimiter if len(cells) > 1 else "\x1f"
        self._keys = list(map(key_of, cells))
        if twice := [key for key in fields if self._keys.count(key) > 1]:
            raise InvalidRequest(f"{path} has two columns named {twice[0]}. Rename one.")
        self._names = [
            f"{cell.strip()} ({at + 1})" if key and key in self._keys[:at] else cell.strip()
            for at, (cell, key) in enumerate(zip(cells, self._keys, strict=True))
        ]
        self.columns = list(filter(None, self._names))

    def __iter__(self) -> Generator[Row, None, None]:
        lines = itertools.islice(inputs.lines(self._path), self._header_end, None)
        reader = csv.reader(lines, delimiter=self._parting, skipinitialspace=True, strict=True)
        number, width, line = 0, len(self._names), self._header_end
        try:
            for cells in reader:
                line = self._header_end + reader.line_num
                # Files joined with `cat` repeat their header.
                if not "".join(cells).strip() or (width > 1 and self._is_header(cells)):
                    continue
                number += 1
                pairs = zip(self._names, itertools.chain(cells, itertools.repeat("")), strict=False)
                values = {name: cell.strip() for name, cell in pairs if name}
                is_wide = "".join(cells[width:]).strip()
                fault = f"Line {line} has more cells than the header. Put its texts in quotes."
                yield Row(number, values, fault if is_wide else None)
        except csv.Error as error:
            raise InvalidRequest(
                f"{self._path}, line {line + 1}: a cell is too long or its quotes do not pair up "
                f"({error}). Write a quote inside a cell twice."
            ) from None

    def _is_header(self, cells: list[str]) -> bool:
        return list(map(key_of, cells)) == self._keys


def open_rows(path: Path, fields: Sequence[str]) -> Csv | JsonLines:
    if not path.is_file():
        raise InvalidRequest(f"{path} is not a file. A batch needs one, so that it can resume.")
    if path.suffix.lower() in _SPREADSHEETS:
        raise InvalidRequest(f"{path} is neither CSV nor JSON Lines. Save it as CSV.")
    with closing(inputs.lines(path)) as lines:
        if not (first := next(filter(None, map(str.strip, lines)), "")):
            raise InvalidRequest(f"{path} is empty.")
    if first in ("[", "{") or first.startswith("[{"):
        raise InvalidRequest(
            f"{path} is one JSON value. Write one object on each line: jq -c '.[]'"
        )
    is_json = path.suffix.lower() in inputs.JSON_LINES or inputs.is_object(first)
    return (JsonLines if is_json else Csv)(path, fields)


def _no_column(path: Path, key: str, names: list[str]) -> InvalidRequest:
    known = ", ".join(name.strip()[:40] for name in names[:30] if name.strip()) or "none"
    return InvalidRequest(
        f"{path} has no column {key}.{suggest(key, map(key_of, names))} It has: {known}. "
        "Name them in --prompt as {column}, and write other braces twice."
    )
