"""Where a running Corral is, and how it is asked."""

from __future__ import annotations

import contextlib
import ipaddress
import json
import logging
import ssl
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import aclosing
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from urllib.parse import urlsplit

import httpx2

import corral
from corral.core import errors
from corral.core.configuration.config import Config
from corral.core.configuration.settings import Settings
from corral.core.util.progress import Progress, Update
from corral.core.util.text import whole_characters
from corral.library.remote.discovery import ServerRecord

log = logging.getLogger("corral")

_ANSWER_SECONDS = 10
# For faults of the exchange itself, whose kind is none of the library's.
_BY_STATUS = {400: errors.InvalidRequest, 403: errors.AccessDenied, 413: errors.InvalidRequest}


@dataclass(frozen=True)
class Client:
    """It keeps no connection, so any loop may use it."""

    url: str
    key: str | None = field(default=None, repr=False)
    certificate: str | None = None
    """The server's own, which is trusted whoever signed it and for whichever name."""
    default_model: str | None = None
    is_homes: bool = False

    @classmethod
    def at(cls, address: str, key: str | None, config: Config) -> Client:
        """With no `key`, the first of the setting `api_key`."""
        if key is not None and not (isinstance(key, str) and key.isascii() and key.isprintable()):
            raise errors.InvalidSetting("api_key should be text of plain ASCII characters.")
        return cls(_url(address), (key or "").strip() or next(iter(config.settings.api_key), None))

    @classmethod
    def of(cls, record: ServerRecord) -> Client:
        """Of the server that runs for this home, which needs no key of the user's."""
        return cls(record.url, record.token, record.certificate, record.model, is_homes=True)

    async def greet(self) -> dict[str, Any]:
        """The server's `version` and default `model`, if it is one that this client can use."""
        async with self._response("GET", "/_corral/hello", None, _ANSWER_SECONDS) as response:
            if response.status_code in (401, 403, 502, 503, 504):
                raise self._refusal(response.status_code, await response.aread())
            match _decoded(await response.aread()):
                case {"version": corral.__version__} as fields:
                    return dict(fields)
                case {"version": str(version), "model": _}:
                    raise errors.Unavailable(
                        f"{self.url} runs Corral {version:.40}, and this is {corral.__version__}. "
                        "Use the same release on both."
                    )
        if self.is_homes:
            raise errors.Unavailable("This machine's server is from before an upgrade. Restart it.")
        raise errors.Unavailable(
            f"What answers at {self.url} is not Corral {corral.__version__}. It may be Ollama, "
            "another program or an earlier Corral."
        )

    def plain(self) -> httpx2.Client:
        """For the public routes, as any app would ask them."""
        return httpx2.Client(base_url=self.url, **self._connecting(None))

    async def ask(self, path: str, body: Mapping[str, Any] | None = None) -> Any:
        answers = [answer async for answer in self.lines(path, body)]
        return answers[-1] if answers else None

    async def watch(self, path: str, body: Mapping[str, Any], progress: Progress) -> Any:
        """The last line of an answer whose other lines are steps of its work."""
        result = None
        async with aclosing(self.lines(path, body)) as lines:
            async for fields in lines:
                if "step" in fields:
                    progress(Update(**fields["step"]))
                else:
                    result = fields
        return result

    async def lines(self, path: str, body: Mapping[str, Any] | None) -> AsyncGenerator[Any, None]:
        """An answer's lines of JSON. Closing this stops the server's work."""
        method, content = ("GET", None) if body is None else ("POST", _encoded(body))
        async with self._response(method, path, content, None) as response:
            if response.status_code != 200:
                raise self._refusal(response.status_code, await response.aread())
            _warn_of(_decoded(response.headers.get("x-corral-notices", "").encode()))
            async with aclosing(_lines_of(response)) as lines:
                async for line in lines:
                    match fields := self._checked(line):
                        case {"notices": notices} if len(fields) == 1:
                            _warn_of(notices)
                        case _:
                            yield fields

    @contextlib.asynccontextmanager
    async def _response(
        self, method: str, path: str, content: bytes | None, seconds: float | None
    ) -> AsyncIterator[httpx2.Response]:
        # The library refuses what it cannot honour, wherever the model runs.
        headers = {"Content-Type": "application/json", "X-Corral-Strict": "true"}
        headers["X-Corral-Client"] = corral.__version__
        try:
            async with (
                httpx2.AsyncClient(**self._connecting(seconds)) as http,
                http.stream(method, self.url + path, content=content, headers=headers) as response,
            ):
                yield response
        except (httpx2.ConnectError, httpx2.TimeoutException, httpx2.ProxyError) as error:
            raise errors.Unavailable(self._unreachable(error)) from None
        except (httpx2.HTTPError, ssl.SSLError):
            raise errors.Unavailable(
                f"The server at {self.url} closed the connection before it had answered."
            ) from None

    def _connecting(self, seconds: float | None) -> dict[str, Any]:
        return {
            "headers": {"Authorization": f"Bearer {self.key}"} if self.key else {},
            "verify": self._tls,
            "trust_env": not (self.is_homes or _is_loopback(self.url)),
            "timeout": httpx2.Timeout(seconds, connect=_ANSWER_SECONDS),
        }

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        if self.url.startswith("http:"):
            # It is never used, and loading the system's certificates is slow.
            return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context = ssl.create_default_context(cafile=self.certificate)
        if self.certificate:
            context.check_hostname, context.verify_flags = False, ssl.VERIFY_X509_PARTIAL_CHAIN
        return context

    def _unreachable(self, error: Exception) -> str:
        if self.is_homes:
            return "This machine's server has stopped. Start it, and load the model again."
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            return (
                f"The certificate of {self.url} is not trusted for that name. If it is your own, "
                "name its file in SSL_CERT_FILE."
            )
        cause = str(error) or f"no answer in {_ANSWER_SECONDS} s"
        return (
            f"Cannot reach {self.url} ({cause}). Check the address, and that `corral serve` runs "
            "there with a --host that other machines can reach."
        )

    def _checked(self, line: bytes | bytearray) -> Any:
        try:
            fields = json.loads(line)
        except ValueError:
            raise errors.Unavailable(f"{self.url} sent an answer that is not Corral's.") from None
        if isinstance(fields, dict) and "error" in fields:
            raise self._refusal(200, line)
        return fields

    def _refusal(self, status: int, content: bytes | bytearray) -> errors.CorralError:
        if status == 401:
            cause = "refuses this API key" if self.key else "needs an API key"
            return errors.AccessDenied(f"{self.url} {cause}. Set CORRAL_API_KEY to one of its own.")
        fields = _decoded(content)
        if not isinstance(fields, dict) or not isinstance(fields.get("error"), str):
            return errors.Unavailable(f"{self.url} answered HTTP {status}.")
        kind = getattr(errors, str(fields.get("kind")), None)
        if not (isinstance(kind, type) and issubclass(kind, errors.CorralError)):
            kind = _BY_STATUS.get(status, errors.Unavailable)
        error: errors.CorralError = kind(fields["error"])
        vars(error).update((name, fields[name]) for name in vars(error).keys() & fields)
        return error


async def _lines_of(response: httpx2.Response) -> AsyncGenerator[bytearray, None]:
    """httpx would also break lines at the Unicode separators that a reply may hold."""
    pending = bytearray()
    async for block in response.aiter_bytes():
        pending += block
        if b"\n" in block:
            *whole, pending = pending.split(b"\n")
            for line in filter(None, whole):
                yield line
    if pending:
        yield pending


def _warn_of(notices: list[str] | None) -> None:
    """They go to the log, as those of a model in this process do."""
    for notice in notices or ():
        log.warning("%s", notice)


def _is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")


def _url(address: str) -> str:
    """A bare host means plain HTTP on Corral's port. An address made for OpenAI's SDK will do."""
    text = address.strip()
    try:
        parts = urlsplit(text if "://" in text else f"http://{text}")
        has_port = parts.port is not None or "://" in text
        place = parts.netloc if has_port else f"{parts.netloc}:{Settings().port}"
        url = f"{parts.scheme}://{place}{parts.path.rstrip('/').removesuffix('/v1')}"
        is_plain = not (parts.query or parts.fragment or "@" in place or " " in text)
        if parts.scheme in ("http", "https") and is_plain and httpx2.URL(url).host:
            return url
    except (ValueError, httpx2.InvalidURL):
        pass
    raise errors.InvalidSetting(
        "server should be a host, host:port, or an address such as https://host:port."
    )


def _encoded(body: Mapping[str, Any]) -> bytes:
    try:
        text = json.dumps(body, ensure_ascii=False, allow_nan=False, default=_plain)
        return whole_characters(text).encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise errors.InvalidRequest(f"The request is not valid JSON: {error}.") from None


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    # numpy's arrays and numbers have this.
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"it holds a value of type {type(value).__name__}")


def _decoded(content: bytes | bytearray) -> Any:
    try:
        return json.loads(content)
    except ValueError:
        return None
