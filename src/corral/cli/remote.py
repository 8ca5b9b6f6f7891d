"""A model in this home's running server, with the methods of the library's `Model`."""

from __future__ import annotations

import http.client
import json
import ssl
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from typing import Any

from corral.core import errors
from corral.core.events import Chunk
from corral.core.reply import Ranked
from corral.server.chunks import decode_chunk
from corral.server.discovery import ServerRecord


class RemoteModel:
    def __init__(self, record: ServerRecord, name: str) -> None:
        self.name = name
        self._record = record

    def load(self) -> tuple[str, str | None]:
        """Where it runs, and why that is slower than it could be."""
        answer = self._ask("load")
        # A server of an earlier release may still be running.
        fields = answer if isinstance(answer, dict) else {}
        return fields.get("device", "the server"), fields.get("slowdown")

    def stream(self, prompt: object, **options: Any) -> Generator[Chunk, None, None]:
        return self._chunks(prompt=prompt, options=options)

    def stream_complete(self, prompt: str, **options: Any) -> Generator[Chunk, None, None]:
        return self._chunks(prompt=prompt, options=options, raw=True)

    def embed(self, texts: Sequence[str], **options: Any) -> Any:
        return self._ask("embed", texts=texts, **options)

    def rerank(self, query: str, documents: Sequence[str], **options: Any) -> list[Ranked]:
        ranking = self._ask("rerank", query=query, texts=documents, **options)
        return [Ranked(at, score, documents[at]) for at, score in ranking]

    def tokenize(self, text: str) -> Any:
        return self._ask("tokenize", texts=[text])

    def _chunks(self, **body: Any) -> Generator[Chunk, None, None]:
        with closing(self._lines("generate", body)) as lines:
            yield from map(decode_chunk, lines)

    def _ask(self, route: str, **body: Any) -> Any:
        (answer,) = self._lines(route, body)
        return answer

    def _lines(self, route: str, body: dict[str, Any]) -> Generator[Any, None, None]:
        name = None if self.name == self._record.model else self.name
        headers = {"Authorization": f"Bearer {self._record.token}"}
        try:
            with closing(self._connect()) as link:
                link.request(
                    "POST", f"/_corral/{route}", json.dumps(body | {"model": name}), headers
                )
                yield from _answers(link.getresponse())
        except (OSError, http.client.HTTPException):
            raise errors.Unavailable("The server stopped before it had answered.") from None

    def _connect(self) -> http.client.HTTPConnection:
        record = self._record
        if not record.certificate:
            return http.client.HTTPConnection(record.host, record.port)
        # The server's own certificate is trusted, whoever signed it and for whichever name.
        context = ssl.create_default_context(cafile=record.certificate)
        context.check_hostname, context.verify_flags = False, ssl.VERIFY_X509_PARTIAL_CHAIN
        return http.client.HTTPSConnection(record.host, record.port, context=context)


def _answers(response: http.client.HTTPResponse) -> Iterator[Any]:
    # Unlike `readline`, this raises when a stream is cut.
    pending = b""
    while block := response.read1():
        *lines, pending = (pending + block).split(b"\n")
        yield from map(_checked, filter(None, lines))
    if pending:
        yield _checked(pending)


def _checked(line: bytes) -> Any:
    fields = json.loads(line)
    if isinstance(fields, dict) and "error" in fields:
        kind = getattr(errors, fields["kind"], errors.CorralError)
        raise kind(fields["error"], *fields.get("counts", ()))
    return fields
