"""Runs the rows that are missing from the output, as many at once as the model has slots."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, as_completed, wait
from pathlib import Path
from typing import Any

from corral.cli.batch.answers import Answer, OpenAis, Prompted
from corral.cli.batch.formats import CsvFormat, JsonLinesFormat
from corral.cli.batch.ledger import Ledger, fingerprint_of
from corral.cli.batch.rows import Row, open_rows
from corral.cli.opening import opened
from corral.cli.output import tell
from corral.core.errors import CorralError, InvalidReply, InvalidRequest, Unavailable
from corral.core.util.progress import Update
from corral.library.bars import Bars
from corral.library.options import chat_request
from corral.runtime.request.checks import check_request

Outcome = dict[str, Any] | CorralError


class Job:
    def __init__(self, model: str, file: Path, prompt: str | None, options: Any) -> None:
        prompted = Prompted(prompt or "{prompt}", options)
        if not prompted.fields:
            raise InvalidRequest("--prompt names no column. Write one in braces, as in {city}.")
        check_request(request := chat_request("Hello", options))
        if request.constraint:
            from corral.grammar import bind

            bind(request.constraint)
        self._model, self._prompted, self._rows = model, prompted, open_rows(file, prompted.fields)
        if self._rows.is_openais and (prompt or options):
            raise InvalidRequest(
                f"{file} is in OpenAI's batch format, so each line has its own prompt and "
                "settings. Leave out the flags for those."
            )
        self._kind = OpenAis() if self._rows.is_openais else prompted
        # A cap decides only where a reply is cut, and must be free to grow for a second try.
        shaping = {name: value for name, value in options.items() if name != "max_tokens"}
        self._identity = fingerprint_of(_encoded([model.casefold(), prompted.prompt, shaping]))

    def run(self, output: Path, *, retry: bool) -> int:
        """Returns how many rows have failed."""
        ledger = Ledger(output, self._format(output), retry=retry)
        with ledger.locked():
            ledger.read(total := sum(1 for _ in self._rows))
            ledger.check(self._fingerprint(row) for row in self._rows if ledger.has(row.number))
            if ledger.done:
                tell(f"{output} has {ledger.done:,} of the {total:,} rows already.")
            try:
                with ledger.appending() as append:
                    if ledger.done < total:
                        self._fill(ledger, append, total)
            except KeyboardInterrupt:
                tell(f"Stopped with {ledger.done:,} of {total:,} rows. Run it again to go on.")
                raise
        failures = f" {ledger.failed:,} failed: see `error`, and --retry-failed."
        tell(f"{output} has all {total:,} rows.{failures if ledger.failed else ''}")
        return ledger.failed

    def _fill(self, ledger: Ledger, append: Callable[[dict[str, Any]], None], total: int) -> None:
        missing = (row for row in self._rows if not ledger.has(row.number))
        with opened(self._model) as model, Bars() as bars:
            if not self._rows.is_openais:
                # What is wrong with the model or the flags is no row's fault.
                model.count_tokens("Hello", **self._prompted.options)
            for row, outcome in _outcomes(missing, self._kind.on(model), model.info.slots):
                result = outcome if isinstance(outcome, dict) else self._kind.failure(outcome)
                mark = {"fingerprint": self._fingerprint(row)}
                append({"row": row.number} | self._kind.label(row) | result | mark)
                bars(Update(f"Answering {total:,} rows", ledger.done, total, "items"))

    def _format(self, output: Path) -> CsvFormat | JsonLinesFormat:
        if output.exists() and not output.is_file():
            raise InvalidRequest(
                f"{output} is not a file. A batch needs one, so that it can resume."
            )
        if (suffix := output.suffix.lower()) not in (".csv", ".tsv"):
            return JsonLinesFormat()
        if self._rows.is_openais:
            raise InvalidRequest(
                "The results of OpenAI's lines are JSON Lines. Name a .jsonl file."
            )
        # The spreadsheet that saved semicolons expects them.
        delimiter = "\t" if suffix == ".tsv" else ";" if self._rows.delimiter == ";" else ","
        return CsvFormat(self._rows.columns, self._prompted.properties, delimiter)

    def _fingerprint(self, row: Row) -> str:
        return fingerprint_of(_encoded([self._identity, row.number, row.by_key]))


def _outcomes(rows: Iterable[Row], answer: Answer, slots: int) -> Iterator[tuple[Row, Outcome]]:
    """A failure of the model itself counts against a row only once the model answers again."""
    in_doubt: list[tuple[Row, Outcome]] = []
    for row, outcome in _as_completed(rows, answer, slots):
        if isinstance(outcome, dict):
            yield from in_doubt
            in_doubt.clear()
        if isinstance(outcome, dict | InvalidRequest | InvalidReply):
            yield row, outcome
            continue
        in_doubt.append((row, outcome))
        # One crash fails all that are running, so only one more shows that the failure lasts.
        if len(in_doubt) > slots + 1:
            raise Unavailable(f"The model keeps failing. Run the batch again to go on. {outcome}")
    yield from in_doubt


def _as_completed(rows: Iterable[Row], answer: Answer, slots: int) -> Iterator[tuple[Row, Outcome]]:
    def outcome_of(row: Row) -> tuple[Row, Outcome]:
        try:
            return row, InvalidRequest(row.fault) if row.fault else answer(row)
        except CorralError as error:
            return row, error

    threads, running = ThreadPoolExecutor(slots), set[Future[tuple[Row, Outcome]]]()
    try:
        for row in rows:
            running.add(threads.submit(outcome_of, row))
            if len(running) >= 2 * slots:
                done, running = wait(running, return_when=FIRST_COMPLETED)
                yield from (future.result() for future in done)
        yield from (future.result() for future in as_completed(running))
    finally:
        threads.shutdown(wait=False, cancel_futures=True)


def _encoded(value: object) -> bytes:
    return json.dumps(value, sort_keys=True).encode()
