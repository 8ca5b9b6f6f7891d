"""The server's socket and its TLS."""

from __future__ import annotations

import errno
import ipaddress
import socket
import ssl

from corral.core.configuration.settings import Settings
from corral.core.errors import InvalidSetting


def bind(settings: Settings) -> socket.socket:
    host, port = settings.host.strip("[]"), settings.port
    try:
        family, *_, address = socket.getaddrinfo(
            "127.0.0.1" if host == "localhost" else host or "0.0.0.0", port, type=socket.SOCK_STREAM
        )[0]
        if not ipaddress.ip_address(address[0]).is_loopback:
            require_key(settings)
        both = address[0] == "::" and socket.has_dualstack_ipv6()
        listener = socket.create_server(address, family=family, backlog=2048, dualstack_ipv6=both)
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise InvalidSetting(
                f"Port {port} is taken, perhaps by Ollama or another Corral. "
                "Stop that program, or choose another port with --port."
            ) from None
        cause = getattr(error, "strerror", error)
        raise InvalidSetting(f"Cannot listen on {host}:{port}: {cause}. Check --host.") from None
    # Accepted connections inherit this. Without it, each small event waits for the last one's ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def require_key(settings: Settings) -> None:
    if not (settings.api_key or settings.no_auth):
        raise InvalidSetting(
            f"On {settings.host}, other machines could run, pull and delete models. Set a key with "
            "--api-key or CORRAL_API_KEY, or accept that with --no-auth."
        )


def check_tls(settings: Settings) -> None:
    if not settings.tls_cert:
        if settings.tls_key:
            raise InvalidSetting("tls_key needs tls_cert too.")
        return
    try:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(settings.tls_cert, settings.tls_key, password="")
    except OSError as error:
        files = " and ".join(str(path) for path in (settings.tls_cert, settings.tls_key) if path)
        cause = "" if isinstance(error, ssl.SSLError) else f": {error.strerror}"
        raise InvalidSetting(
            f"Cannot use {files} for TLS{cause}. tls_cert and tls_key should be PEM files of a "
            "certificate and its own key, with no passphrase."
        ) from None
