"""The HTTP client of every download. It follows the proxy variables, SOCKS among them."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from typing import Any

import httpx2
import socksio

from corral.core.errors import DownloadFailed

# httpx2 lets the last through, from a proxy that hangs up or speaks something else.
CONNECTION_ERRORS = (httpx2.HTTPError, httpx2.InvalidURL, socksio.SOCKSError)

_PROXY_VARIABLES = ("all_proxy", "https_proxy", "http_proxy")
_PROXY_SCHEMES = ("http", "https", "socks5", "socks5h")


def open_client(
    make: Callable[..., httpx2.Client] = httpx2.Client, **options: Any
) -> httpx2.Client:
    """`make` is for a library that keeps a client of its own."""
    if options.get("trust_env", True):
        _check_proxies()
    try:
        return make(**options)
    except (OSError, ValueError, httpx2.InvalidURL) as error:
        # The error's own text may hold a proxy's password.
        raise DownloadFailed(
            f"HTTPS cannot be set up ({type(error).__name__}). "
            "Check SSL_CERT_FILE, SSL_CERT_DIR and the proxy variables."
        ) from None


def _check_proxies() -> None:
    for name in (*_PROXY_VARIABLES, *map(str.upper, _PROXY_VARIABLES)):
        if name != name.lower() and name.lower() in os.environ:
            continue  # The name in lower case outranks it.
        if not (found := re.fullmatch(r"(\w+)(://.*)", os.environ.get(name, ""))):
            continue
        if (scheme := found[1].lower()) == "socks":
            # As GNOME writes it. Clients read the variable themselves, and know no such scheme.
            os.environ[name] = f"socks5{found[2]}"
        elif scheme not in _PROXY_SCHEMES:
            raise DownloadFailed(
                f"{name} names a {scheme} proxy. Corral can use http, https and socks5 ones."
            )
