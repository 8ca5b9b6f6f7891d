"""HTTP to one registry: authentication, redirects and errors. Secrets stay with their origin."""

from __future__ import annotations

import contextlib
import ipaddress
import json
import re
from collections.abc import Callable, Iterable, Iterator
from typing import TypeAlias

import httpx2

import corral
from corral.core.errors import AccessDenied, DownloadFailed, ModelNotFound
from corral.store.downloads.network import CONNECTION_ERRORS, open_client
from corral.store.downloads.retries import Transient
from corral.store.oci.credentials import IDENTITY_TOKEN, Credentials, find_credentials
from corral.store.oci.names import DOCKER_HUB, Reference

# A function, since a challenge or a redirect has it sent again.
Body: TypeAlias = Callable[[], bytes | Iterable[bytes]]

_MAX_HOPS = 8
_MAX_TOKEN_BYTES = 1 << 20
_MAX_REASON_BYTES, _MAX_REASON_CHARACTERS = 1 << 16, 400


class UnfitClient(DownloadFailed):
    """A 412, which Ollama's registry gives for a model that it keeps for newer Ollamas."""


class Session:
    def __init__(
        self, reference: Reference, actions: str, plain_http: bool, stall_seconds: float
    ) -> None:
        self._reference = reference
        self._scope = f"repository:{reference.repository}:{actions}"
        self._plain_http = plain_http
        host = "registry-1.docker.io" if reference.host == DOCKER_HUB else reference.host
        try:
            self._local = _is_loopback(httpx2.URL(f"https://{host}").host)
        except httpx2.InvalidURL:
            raise DownloadFailed(f"{host} is not a registry's address.") from None
        scheme = "http" if plain_http or self._local else "https"
        self.base = httpx2.URL(f"{scheme}://{host}/v2/{reference.repository}/")
        self._authorization: str | None = None
        self._agent = {"User-Agent": f"corral/{corral.__version__}"}
        # A proxy's loopback is not this machine's.
        self._client = open_client(
            headers=self._agent, timeout=stall_seconds, trust_env=not self._local
        )

    def close(self) -> None:
        self._client.close()

    @contextlib.contextmanager
    def request(
        self,
        method: str,
        target: str | httpx2.URL,
        headers: dict[str, str] | None = None,
        body: Body | None = None,
    ) -> Iterator[httpx2.Response]:
        """A successful response, not yet read. Every failure is one of Corral's errors."""
        try:
            response = self._send(method, self.base.join(target), headers or {}, body)
            with contextlib.closing(response):
                self._check(response)
                yield response
        except CONNECTION_ERRORS as error:
            # The error's own text may hold a signed address.
            failed = f"The connection to {self._reference.host} failed ({type(error).__name__})."
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                hint = "Its certificate is not trusted: name its authority's in SSL_CERT_FILE."
                raise DownloadFailed(f"{failed} {hint}") from None
            if "WRONG_VERSION_NUMBER" in str(error) or "RECORD_LAYER" in str(error):
                raise DownloadFailed(f"{failed} If it has no TLS, add --plain-http.") from None
            raise Transient(f"{failed} Check the network and any proxy.") from None

    def _send(
        self, method: str, url: httpx2.URL, headers: dict[str, str], body: Body | None
    ) -> httpx2.Response:
        challenged = False
        for _ in range(_MAX_HOPS):
            self._check_address(url)
            at_home = url.scheme == self.base.scheme and url.netloc == self.base.netloc
            sent = {"Accept-Encoding": "identity"} | self._agent | headers
            if at_home and self._authorization:
                sent["Authorization"] = self._authorization
            request = httpx2.Request(method, url, headers=sent, content=body() if body else None)
            request.extensions["timeout"] = self._client.timeout.as_dict()
            response = self._client.send(request, stream=True)
            if response.has_redirect_location:
                response.close()
                url = url.join(response.headers["Location"])
            elif response.status_code == 401 and at_home and not challenged:
                response.close()
                challenged = True
                self._authorization = self._answer(response.headers.get("WWW-Authenticate", ""))
            else:
                return response
        raise DownloadFailed(f"{self._reference.host} redirects without end.")

    def _answer(self, challenge: str) -> str | None:
        credentials = find_credentials(self._reference.host)
        if not challenge.lower().startswith("bearer"):
            return credentials.basic if credentials else None
        pairs = re.findall(r'(\w+)=(?:"([^"]*)"|([^\s,]*))', challenge)
        fields = {name.lower(): quoted or bare for name, quoted, bare in pairs}
        realm = httpx2.URL(fields.get("realm", ""))
        self._check_address(realm)
        return f"Bearer {self._fetch_token(realm, fields.get('service', ''), credentials)}"

    def _fetch_token(self, realm: httpx2.URL, service: str, credentials: Credentials | None) -> str:
        query = {"service": service, "scope": self._scope}
        if credentials and credentials.username == IDENTITY_TOKEN:
            grant = {"grant_type": "refresh_token", "refresh_token": credentials.secret}
            asking = self._client.stream(
                "POST", realm, data=query | grant | {"client_id": "corral"}
            )
        else:
            headers = {"Authorization": credentials.basic} if credentials else {}
            asking = self._client.stream("GET", realm.copy_merge_params(query), headers=headers)
        with asking as response:
            self._check(response)
            content = read_bounded(response, _MAX_TOKEN_BYTES, "A token")
        with contextlib.suppress(ValueError, AttributeError, TypeError):
            answer = json.loads(content)
            if token := re.fullmatch(r"[!-~]+", answer.get("token") or answer.get("access_token")):
                return str(token[0])
        raise DownloadFailed(f"The token service of {self._reference.host} sent no token.")

    def _check_address(self, url: httpx2.URL) -> None:
        loopback = _is_loopback(url.host)
        plain = url.scheme == "http" and (self._plain_http or loopback)
        if not (plain or url.scheme == "https") or (loopback and not self._local):
            raise DownloadFailed(
                f"{self._reference.host} points to {url.scheme}://{url.host}, which is refused: "
                "a registry must stay on HTTPS, and off this machine."
            )

    def _check(self, response: httpx2.Response) -> None:
        status, host = response.status_code, self._reference.host
        if response.is_success:
            return
        if status == 404:
            raise ModelNotFound(f"{self._reference} was not found. Check the name and the tag.")
        reason = self._reason(response)
        if status in (401, 403):
            raise AccessDenied(
                f"{host} refuses access to {self._reference.repository}.{reason} "
                f"Check the name, or run: docker login {host}"
            )
        if status == 429:
            raise Transient(
                f"{host} is limiting requests.{reason} Try later, or log in to it.", response
            )
        message = f"{host} answered {status} for {self._reference}.{reason}"
        if status >= 500:
            raise Transient(message, response)
        raise UnfitClient(message) if status == 412 else DownloadFailed(message)

    def _reason(self, response: httpx2.Response) -> str:
        """The server's own words for a failure, as one harmless line after a space."""
        try:
            text = read_bounded(response, _MAX_REASON_BYTES, "A reason").decode(errors="replace")
        except (DownloadFailed, httpx2.HTTPError):
            return ""
        with contextlib.suppress(
            ValueError, LookupError, TypeError, AttributeError, RecursionError
        ):
            answer = json.loads(text)
            text = str(answer.get("error") or answer["errors"][0]["message"])
        words = "".join(c if c.isprintable() else " " for c in text).split()
        # A page of markup says little, and an echo of the request may hold a secret.
        secret = response.request.headers.get("Authorization", "").rpartition(" ")[2]
        if not words or words[0].startswith(("<", "{")) or (secret and secret in text):
            return ""
        return f' It says: "{" ".join(words)[:_MAX_REASON_CHARACTERS]}"'


def read_bounded(response: httpx2.Response, limit: int, what: str) -> bytes:
    content = bytearray()
    for block in response.iter_bytes():
        content += block
        if len(content) > limit:
            raise DownloadFailed(f"{what} from {response.url.host} is over {limit:,} bytes long.")
    return bytes(content)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
