"""What the text that names a model means."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from corral.core.errors import ModelNotFound

_PART = r"\w(?:[\w.-]{0,94}\w)?"
_TAG = r"\w[\w.-]{0,127}"
_HUB_PREFIX = re.compile(r"hf://|(?:https?://)?(?:hf\.co|huggingface\.co)/", re.IGNORECASE)
_REPOSITORY = re.compile(
    rf"(?P<repository>{_PART}/{_PART})/?"
    rf"(?:@(?P<revision>{_PART}(?:/{_PART})*))?(?::(?P<tag>{_TAG}))?",
    re.ASCII,
)
# After a colon, a file's name is a repository's tag.
_GGUF_PATH = re.compile(r"(?:.*[/\\])?[^:/\\]*\.gguf", re.IGNORECASE)
_PATH_START = re.compile(r"[./~\\]|[A-Za-z]:[/\\]")


@dataclass(frozen=True, slots=True)
class HubReference:
    repository: str
    revision: str = "main"
    tag: str | None = None

    @property
    def name(self) -> str:
        return self._spell(self.repository)

    @property
    def key(self) -> str:
        """The same for each spelling of one model. Only a revision's letter case matters."""
        return self._spell(self.repository.lower())

    def _spell(self, repository: str) -> str:
        revision = "" if self.revision == "main" else f"@{self.revision}"
        return _tagged(repository + revision, self.tag)


@dataclass(frozen=True, slots=True)
class FolderReference:
    path: Path
    tag: str | None = None

    @property
    def name(self) -> str:
        return _tagged(str(self.path), self.tag)

    @property
    def key(self) -> str:
        return os.path.normcase(self.name)


# A bare path is a GGUF file, which runs where it lies. The other kinds lead to a stored model.
StoredReference: TypeAlias = HubReference | FolderReference
Reference: TypeAlias = StoredReference | Path


def parse_reference(text: str) -> Reference:
    """Something that exists on disk wins over a repository of that name; `hf.co/` overrides."""
    text = text.strip()
    if prefix := _HUB_PREFIX.match(text):
        return _parse_repository(text[prefix.end() :], text)
    if not text or "\0" in text:
        raise _not_a_reference(text)
    whole = os.path.expanduser(text)  # noqa: PTH111 - Path's own raises on an unknown user.
    if os.path.isdir(whole):  # noqa: PTH112 - Path's own raises on an over-long name.
        return FolderReference(Path(whole).resolve())
    if os.path.lexists(whole) or _GGUF_PATH.fullmatch(text):
        # Links are kept, because shards and projectors are found by the names beside them.
        return Path(whole).absolute()
    tagged = re.fullmatch(rf"(.+):({_TAG})", whole, re.ASCII)
    folder, tag = (tagged[1], tagged[2].upper()) if tagged else (whole, None)
    if os.path.lexists(folder) or _PATH_START.match(text):
        return FolderReference(Path(os.path.realpath(folder)), tag)
    return _parse_repository(text, text)


def _parse_repository(text: str, given: str) -> HubReference:
    match = _REPOSITORY.fullmatch(text)
    if not match or ".." in text or "--" in match["repository"]:
        raise _not_a_reference(given)
    tag = (match["tag"] or "latest").upper()
    return HubReference(
        match["repository"], match["revision"] or "main", None if tag == "LATEST" else tag
    )


def _tagged(name: str, tag: str | None) -> str:
    return f"{name}:{tag}" if tag else name


def _not_a_reference(text: str) -> ModelNotFound:
    return ModelNotFound(
        f"There is no model called {text[:200]!r}. Give a Hugging Face repository as "
        "owner/repo[@revision][:QUANT], or the path of a GGUF file or a safetensors folder."
    )
