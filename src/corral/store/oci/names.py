"""How registries name things. Whatever is built here is safe in a URL and in a path."""

from __future__ import annotations

import hashlib
import re
from dataclasses import dataclass
from typing import Self

from corral.core.errors import InvalidRequest

DOCKER_HUB = "docker.io"

_HUB_ALIASES = ("index.docker.io", "registry-1.docker.io")
_HOST = r"([a-z0-9]([a-z0-9.-]*[a-z0-9])?|\[[0-9a-f:]+\])(:(?P<port>[0-9]{1,5}))?"
_COMPONENT = r"[a-z0-9]+((\.|__?|-+)[a-z0-9]+)*"


class Digest(str):
    """A SHA-256, the only kind that registries must support."""

    __slots__ = ()

    def __new__(cls, text: object) -> Self:
        if not isinstance(text, str) or not re.fullmatch(r"sha256:[0-9a-f]{64}", text):
            raise InvalidRequest(f"{text!r:.100} is not a digest: sha256: and 64 hex digits.")
        return super().__new__(cls, text)

    @classmethod
    def of(cls, content: bytes) -> Self:
        return cls(f"sha256:{hashlib.sha256(content).hexdigest()}")

    @property
    def hex(self) -> str:
        return self.removeprefix("sha256:")


@dataclass(frozen=True, slots=True)
class Reference:
    host: str
    repository: str
    tag: str = "latest"
    digest: Digest | None = None
    """If given, it counts and the tag does not."""

    @classmethod
    def parse(cls, text: str) -> Reference:
        """Reads `[host[:port]/]path[:tag][@digest]` as Docker does."""
        name, pinned, digest = text.strip().partition("@")
        host, slash, path = name.partition("/")
        if not (slash and (re.search("[.:]", host) or host.lower() == "localhost")):
            host, path = DOCKER_HUB, name
        host = DOCKER_HUB if host.lower() in _HUB_ALIASES else host.lower()
        path, tagged, tag = path.partition(":")
        address = re.fullmatch(_HOST, host)
        if not (
            address
            and int(address["port"] or 0) <= 65535
            and len(path) <= 255
            and all(re.fullmatch(_COMPONENT, part) for part in path.split("/"))
            and (not tagged or re.fullmatch(r"\w[\w.-]{0,127}", tag, re.A))
            and (not pinned or digest.startswith("sha256:"))
        ):
            # The text is not repeated, since it may hold a password.
            raise InvalidRequest(
                "That is not a registry reference. The form is [host[:port]/]path[:tag][@digest], "
                "with the path in lower case."
            )
        if host == DOCKER_HUB and "/" not in path:
            path = f"library/{path}"
        return cls(host, path, tag or "latest", Digest(digest) if pinned else None)

    def __str__(self) -> str:
        version = f"@{self.digest}" if self.digest else f":{self.tag}"
        return f"{self.host}/{self.repository}{version}"
