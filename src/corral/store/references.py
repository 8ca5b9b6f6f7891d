"""What the text that names a model means."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias
from urllib.parse import parse_qs, unquote

from corral.core.checks import limits
from corral.core.errors import InvalidRequest, ModelNotFound
from corral.store.oci.names import DOCKER_HUB, Reference

OLLAMA_HOST = "registry.ollama.ai"

_PART = r"\w(?:[\w.-]{0,94}\w)?"
_TAG = r"\w[\w.-]{0,127}"
_HUB_PREFIX = re.compile(r"hf://|(?:https?://)?(?:www\.)?(?:hf|huggingface)\.co/", re.IGNORECASE)
_REPOSITORY = re.compile(
    rf"(?P<repository>{_PART}/{_PART})/?"
    rf"(?:@(?P<revision>{_PART}(?:/{_PART})*))?(?::(?P<tag>{_TAG}))?",
    re.ASCII,
)
_REVISION = rf"refs/\w+/\w+|{_PART}"
_HUB_FILE = re.compile(
    rf"(?P<repository>{_PART}/{_PART})(?:@(?P<revision>{_REVISION}))?"
    rf"/(?P<file>[^:?\x00-\x1f]{{1,500}}\.(?i:gguf))(?::(?P<tag>{_TAG}))?",
    re.ASCII,
)
# A repository's pages, as a browser's address bar has them.
_HUB_PAGE = re.compile(
    rf"(?P<repository>{_PART}/{_PART})(?:/(?:discussions|settings)(?:/\w*)*"
    rf"|/(?P<view>tree|blob|resolve|raw|blame|commits?)(?:/(?P<revision>{_REVISION}))?"
    r"(?:/(?P<path>[^:]*))?)?/?",
    re.ASCII,
)
_OLLAMA_PREFIX = re.compile(
    r"ollama://|(?:https?://)?(?:registry\.ollama\.ai|(?:www\.)?ollama\.com)/", re.IGNORECASE
)
_OLLAMA_PAGE = re.compile(r"([^/?#]+/[^/?#]+?|[^/?#]+?)(?:/tags|/blobs/\w+)?/?(?:[?#].*)?")
_DOCKER_PAGE = re.compile(
    r"(?:https?://)?hub\.docker\.com/r/([^/?#]+/[^/?#]+)(?:/tags)?/?(?:[?#].*)?", re.IGNORECASE
)
_OLLAMA = re.compile(rf"(?:(\w[\w-]{{0,79}})/)?(\w[\w.-]{{0,79}})(?::({_TAG}))?", re.ASCII)
_REGISTRY_START = re.compile(r"(?:ai|localhost|[^/]*[.:][^/]*)/", re.IGNORECASE)
# After a colon, a file's name is a repository's tag.
_GGUF_PATH = re.compile(r"(?:.*[/\\])?[^:/\\]*\.gguf", re.IGNORECASE)
_PATH_START = re.compile(r"[./~\\]|[A-Za-z]:[/\\]")


@dataclass(frozen=True, slots=True)
class HubReference:
    repository: str
    revision: str = "main"
    tag: str | None = None
    file: str | None = None

    @property
    def name(self) -> str:
        return self._spell(self.repository)

    @property
    def key(self) -> str:
        """The same for each spelling of one model. Letter case matters in a revision or a file."""
        return self._spell(self.repository.lower())

    def _spell(self, repository: str) -> str:
        start = repository + ("" if self.revision == "main" else f"@{self.revision}")
        if self.file:
            return f"hf://{start}/{self.file}"
        return _tagged(f"hf.co/{start}" if _REGISTRY_START.match(start) else start, self.tag)


@dataclass(frozen=True, slots=True)
class RegistryReference:
    """In any OCI registry, Ollama's included."""

    image: Reference

    @property
    def is_ollamas(self) -> bool:
        return self.image.host == OLLAMA_HOST

    @property
    def name(self) -> str:
        host, path, tag = self.image.host, self.image.repository, self.image.tag
        if self.is_ollamas:
            short = path.removeprefix("library/")
            path = f"ollama://{short}" if "/" in short or _GGUF_PATH.fullmatch(short) else short
        elif host != DOCKER_HUB or not path.startswith("ai/"):
            path = f"{host}/{path}"
        if self.image.digest:
            return f"{path}@{self.image.digest}"
        return _tagged(path, None if tag.lower() == "latest" else tag)

    @property
    def key(self) -> str:
        return self.name.lower()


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


Name: TypeAlias = HubReference | RegistryReference
# A bare path is a GGUF file, which runs where it lies. The other kinds lead to a stored model.
StoredReference: TypeAlias = Name | FolderReference


def parse_reference(text: str) -> StoredReference | Path:
    """Something that exists on disk wins over a name with no prefix."""
    text = text.strip()
    has_prefix = any(start.match(text) for start in (_HUB_PREFIX, _OLLAMA_PREFIX, _DOCKER_PAGE))
    if not text or "\0" in text or has_prefix:
        return parse_name(text)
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
    return parse_name(text)


def parse_name(text: str) -> Name:
    """A reference that is no path, whatever the disk holds."""
    text = text.strip()
    found: Name | None = None
    if len(text) > limits.NAME_LENGTH:
        raise ModelNotFound(f"A model's name has at most {limits.NAME_LENGTH:,} characters.")
    if prefix := _HUB_PREFIX.match(text):
        found = _on_hub(_hub_page(text[prefix.end() :]))
    elif prefix := _OLLAMA_PREFIX.match(text):
        page = _OLLAMA_PAGE.fullmatch(text, prefix.end())
        found = _on_ollama(unquote(page[1])) if page else None
    elif page := _DOCKER_PAGE.fullmatch(text):
        found = _in_registry(f"{DOCKER_HUB}/{page[1]}")
    elif not _PATH_START.match(text) and not _GGUF_PATH.fullmatch(text):
        parse = _in_registry if _REGISTRY_START.match(text) else _on_hub
        found = parse(text) if "/" in text else _on_ollama(text)
    if found is None or ".." in unquote(text):
        # What stands before an @ may be a password.
        shown = re.sub(r"[^/]*:[^/]*@", "", text[:200])
        raise ModelNotFound(
            f"{shown!r} names no model. The forms are owner/repo[:QUANT] on Hugging Face, "
            "name[:tag] from Ollama, host/path[:tag] in a registry, and the path of a GGUF file "
            "or a safetensors folder."
        )
    return found


def as_ollamas(text: str) -> RegistryReference | None:
    """`user/model[:tag]` as Ollama reads it. None for any other form."""
    return _on_ollama(text.strip()) if "/" in text and not _REGISTRY_START.match(text) else None


def _hub_page(text: str) -> str:
    """What the address of a page names, as a reference. Any other text stays as it is."""
    # A quantisation may be typed after a pasted address.
    tagged = re.fullmatch(rf"(.*)(:{_TAG})", text, re.ASCII)
    address, tag = tagged.groups() if tagged else (text, "")
    place, _, query = address.partition("#")[0].partition("?")
    if not (page := _HUB_PAGE.fullmatch(unquote(place))):
        return text
    start = f"{page['repository']}@{page['revision'] or 'main'}"
    path = parse_qs(query).get("show_file_info", [page["path"] or ""])[0].rstrip("/")
    if path.lower().endswith(".gguf"):
        return f"{start}/{path}{tag}"
    if page["view"] == "tree" and page["path"] and not tag:
        # Large quantisations each have a folder, which answers to its name as a tag.
        tag = ":" + page["path"].rstrip("/").rpartition("/")[2]
    return start + tag


def _on_hub(text: str) -> HubReference | None:
    match = _HUB_FILE.fullmatch(text) or _REPOSITORY.fullmatch(text)
    if not match or "--" in match["repository"]:
        return None
    parts = match.groupdict()
    tag = (parts["tag"] or "latest").upper()
    revision = match["revision"] or "main"
    if tag == "LATEST":
        return HubReference(match["repository"], revision, file=parts.get("file"))
    # After a file, a tag asks for another quantisation from the same repository.
    return HubReference(match["repository"], revision, tag)


def _on_ollama(text: str) -> RegistryReference | None:
    if not (match := _OLLAMA.fullmatch(text)):
        return None
    repository = f"{match[1] or 'library'}/{match[2]}"
    return RegistryReference(Reference(OLLAMA_HOST, repository, match[3] or "latest"))


def _in_registry(text: str) -> RegistryReference | None:
    # Only a tag may hold capitals.
    start, slash, last = text.rpartition("/")
    name, colon, tag = last.partition(":")
    try:
        return RegistryReference(Reference.parse(f"{start}{slash}{name}".lower() + colon + tag))
    except InvalidRequest:
        return None


def _tagged(name: str, tag: str | None) -> str:
    return f"{name}:{tag}" if tag else name
