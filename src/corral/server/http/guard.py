"""Stands before the application: decides who may call, and gives each request an id and a log line.

Without a key, the danger is the user's own browser. Any page can post to loopback, and can read
the answer by pointing its own domain there. The first shows in `Origin`, the second in `Host`.
"""

from __future__ import annotations

import contextlib
import hmac
import ipaddress
import logging
import re
import secrets
import socket
import time
from collections.abc import Iterable
from dataclasses import replace
from fnmatch import fnmatchcase
from itertools import product

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from corral.core.configuration.settings import Settings
from corral.core.types.callers import Caller, id_of
from corral.server.http import routes
from corral.server.http.problems import HttpError, Problem
from corral.server.rights import require

log = logging.getLogger("corral.server")

_LOCAL_ORIGIN = re.compile(
    r"https?://(?:localhost|127\.0\.0\.1|0\.0\.0\.0|\[::1\])(?::\d+)?"
    r"|(?:app|file|tauri|vscode-webview|vscode-file)://.*"
)
# Nobody can register a name in these.
_LOCAL_DOMAINS = (".localhost", ".local", ".internal")
_REQUEST_ID = re.compile(r"[\w.-]{1,128}", re.ASCII)


class Guard:
    """`token` stands for the owner's key, but does not make the server ask for one."""

    def __init__(self, app: ASGIApp, settings: Settings, token: str | None = None) -> None:
        self._app, self._settings = app, settings
        keys = [key.encode() for key in settings.api_key]
        self._keys = {key: key for key in keys} | (
            {token.encode(): keys[0]} if token and keys else {}
        )
        self._hosts = (socket.gethostname(), *settings.allow_hosts)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        http, started, status = Request(scope), time.perf_counter(), 499
        given = http.headers.get("x-request-id", "")
        own_id = given if _REQUEST_ID.fullmatch(given) else f"req_{secrets.token_hex(8)}"
        scope["request_id"] = own_id
        added = {"x-request-id": own_id, "request-id": own_id, "x-content-type-options": "nosniff"}

        async def stamped(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                extra = [(name.encode(), value.encode("latin-1")) for name, value in added.items()]
                message["headers"] = [*message["headers"], *extra]
            await send(message)

        try:
            await self._admit(http, added)(scope, receive, stamped)
        finally:
            is_poll = http.method in ("GET", "HEAD", "OPTIONS") and status < 400
            log.log(
                logging.DEBUG if is_poll else logging.INFO,
                "%s %s %s %d %.3f s",
                own_id,
                http.method,
                scope["path"][:200].encode("unicode_escape").decode(),
                status,
                time.perf_counter() - started,
            )

    def _admit(self, http: Request, added: dict[str, str]) -> ASGIApp:
        try:
            self._check_host(http)
            if origin := self._checked_origin(http):
                added["access-control-allow-origin"] = origin
                added |= {"access-control-expose-headers": "*", "vary": "Origin"}
            if http.method == "OPTIONS":
                return _preflight(http)
            is_foreign = origin is not None and not self._is_named(http, origin)
            caller = http.scope["caller"] = replace(self._caller(http), is_foreign_page=is_foreign)
            if is_foreign or not caller.is_owner:
                for route in routes.match(http):
                    require(caller, route.right, f"{route.method} {route.path}")
        except HttpError as error:
            return routes.dialect_of(http).refuse(Problem.of(error))
        return self._app

    def _check_host(self, http: Request) -> None:
        host = re.sub(r":\d*$", "", http.headers.get("host", "")).lower().strip("[]")
        with contextlib.suppress(ValueError):
            ipaddress.ip_address(host)
            return
        is_local = "." not in host or host.endswith(_LOCAL_DOMAINS)
        if not (is_local or self._settings.api_key or _is_listed(host, self._hosts)):
            raise HttpError(
                403, f"The host {host[:200]} is not in the setting allow_hosts, and no key is set."
            )

    def _checked_origin(self, http: Request) -> str | None:
        headers = http.headers
        if (origin := headers.get("origin")) is None:
            # An image or a frame on another site sends no Origin. A link to the console is fine.
            if headers.get("sec-fetch-site") == "cross-site" and http.scope["path"] != "/":
                raise HttpError(403, "Another site may not load this address.")
            return None
        if _LOCAL_ORIGIN.fullmatch(origin) or self._is_named(http, origin):
            return origin
        raise HttpError(403, f"The origin {origin[:200]} is not in the setting allow_origins.")

    def _is_named(self, http: Request, origin: str) -> bool:
        is_own = origin.partition("://")[2] == http.headers.get("host")
        return is_own or _is_listed(origin, self._settings.allow_origins)

    def _caller(self, http: Request) -> Caller:
        if not (keys := self._settings.api_key):
            return Caller()
        scheme, _, bearer = http.headers.get("authorization", "").partition(" ")
        offered = [http.headers.get("x-api-key", ""), bearer * (scheme.lower() == "bearer")]
        encoded = [key.strip().encode("latin-1") for key in offered]
        for theirs, (ours, key) in product(encoded, self._keys.items()):
            if hmac.compare_digest(theirs, ours):
                return Caller(id_of(key), key == keys[0].encode(), has_peers=len(set(keys)) > 1)
        with contextlib.suppress(HttpError):
            if routes.match(http)[-1].right == "none":
                return Caller(is_owner=False)
        cause = "The API key is wrong." if any(offered) else "This server needs an API key."
        raise HttpError(401, f"{cause} Send it as Authorization: Bearer KEY, or as X-Api-Key.")


def _is_listed(value: str, patterns: Iterable[str]) -> bool:
    # In an address, a bracket is IPv6 and no class of characters.
    plain = (pattern.lower().rstrip("/").replace("[", "[[]") for pattern in patterns)
    return any(fnmatchcase(value.lower(), pattern) for pattern in plain)


def _preflight(http: Request) -> Response:
    headers = {
        "access-control-allow-methods": "GET, HEAD, POST, DELETE, OPTIONS",
        "access-control-allow-headers": http.headers.get("access-control-request-headers", ""),
        "access-control-allow-private-network": "true",
        "access-control-max-age": "600",
    }
    return Response(status_code=204, headers=headers)
