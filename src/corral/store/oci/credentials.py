"""What `docker login` has stored, in its config file or with a credential helper."""

from __future__ import annotations

import base64
import json
import os
import re
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

from corral.core.errors import AccessDenied
from corral.store.oci.names import DOCKER_HUB

_HUB_KEY = "https://index.docker.io/v1/"
IDENTITY_TOKEN = "<token>"


@dataclass(frozen=True, slots=True)
class Credentials:
    username: str
    """`IDENTITY_TOKEN` if the secret is an OAuth refresh token."""
    secret: str = field(repr=False)

    @property
    def basic(self) -> str:
        return "Basic " + base64.b64encode(f"{self.username}:{self.secret}".encode()).decode()


def find_credentials(host: str) -> Credentials | None:
    path = Path(os.environ.get("DOCKER_CONFIG") or Path.home() / ".docker") / "config.json"
    key = _HUB_KEY if host == DOCKER_HUB else host
    try:
        config = json.loads(path.read_text("utf-8-sig").strip() or "{}")
        helpers = {_host_of(k): v for k, v in (config.get("credHelpers") or {}).items()}
        helper = helpers.get(host) or config.get("credsStore")
        if helper and (found := _ask_helper(helper, key)):
            return found
        entry = {_host_of(k): v for k, v in (config.get("auths") or {}).items()}.get(host, {})
        if token := entry.get("identitytoken"):
            return Credentials(IDENTITY_TOKEN, token)
        if entry.get("auth"):
            return Credentials(*base64.b64decode(entry["auth"]).decode().split(":", 1))
        return Credentials(entry["username"], entry["password"]) if "password" in entry else None
    except FileNotFoundError:
        return None
    except (OSError, ValueError, TypeError, AttributeError, KeyError):
        raise AccessDenied(f"Cannot read the credentials in {path}. Run: docker login") from None


def _host_of(key: str) -> str:
    host = key.lower().split("://")[-1].partition("/")[0]
    return DOCKER_HUB if host == "index.docker.io" else host


def _ask_helper(helper: str, key: str) -> Credentials | None:
    """None if it is missing or knows nothing: what is public needs no credentials."""
    if not re.fullmatch(r"[\w.-]+", helper):
        raise ValueError(helper)
    command = [f"docker-credential-{helper}", "get"]
    try:
        done = subprocess.run(command, input=key.encode(), capture_output=True, timeout=60)
        answer = json.loads(done.stdout)
        return Credentials(answer["Username"], answer["Secret"]) if answer["Secret"] else None
    except (OSError, ValueError, KeyError, TypeError, subprocess.TimeoutExpired):
        return None
