"""Asks Hugging Face for GGUF models by name, and for the size of what a pull would fetch."""

from __future__ import annotations

import re
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from corral.core.errors import CorralError, DownloadFailed, InvalidRequest
from corral.core.util.progress import Progress, Update
from corral.store.downloads.retries import asked_seconds, run_interruptible
from corral.store.references import HubReference
from corral.store.sources import gguf_files

MOST_RESULTS = 50

_ANSWER_SECONDS = 20
_CONNECTIONS = 8
# GGUF also holds models for pictures and sound, which llama.cpp does not run.
_OTHER_TASKS = re.compile(r".*-to-(image|video|speech|audio|3d)|automatic-speech-recognition")


class _Absent(DownloadFailed):
    pass


@dataclass(frozen=True, slots=True)
class Download:
    tag: str
    size_bytes: int
    """Of all its shards, its projector and its draft head."""


@dataclass(frozen=True, slots=True)
class Listing:
    name: str
    downloads: int
    """In the last 30 days."""
    is_gated: bool
    choices: tuple[Download, ...]
    """What a pull takes, and then the smaller ones that it falls back on, largest first."""


def search_hub(words: str, limit: int, progress: Progress) -> list[Listing]:
    """The most downloaded first. Those that hold no model are left out."""
    if not (words := " ".join(words.split())):
        raise InvalidRequest("Give some words of a model's name.", "words")

    def work(_: object) -> list[Listing]:
        query = {"search": words, "filter": "gguf", "sort": "downloads", "limit": 2 * limit}
        found = _get("", query | {"expand": ["downloads", "gated", "pipeline_tag"]})
        wanted = [each for each in found if not _OTHER_TASKS.match(each.get("pipeline_tag") or "")]
        listings: list[Listing] = []
        with ThreadPoolExecutor(_CONNECTIONS) as pool:
            while wanted and (missing := limit - len(listings)):
                listings += filter(None, pool.map(_listing, wanted[:missing]))
                del wanted[:missing]
        return listings

    try:
        return run_interruptible(work, progress, Update("Searching Hugging Face", 0, None, "items"))
    except CorralError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError):
        raise DownloadFailed(
            "The search got an answer that is not Hugging Face's. Check HF_ENDPOINT, and any proxy "
            "or sign-in page in between."
        ) from None


def _listing(fields: Mapping[str, Any]) -> Listing | None:
    try:
        files = _get(f"/{fields['id']}", {"blobs": True})["siblings"]
    except _Absent:
        return None
    choices = _choices({file["rfilename"]: file["size"] for file in files})
    name, downloads = HubReference(fields["id"]).name, int(fields.get("downloads") or 0)
    return Listing(name, downloads, bool(fields.get("gated")), choices) if choices else None


def _choices(sizes: Mapping[str, int]) -> tuple[Download, ...]:
    def download(weights: str) -> Download:
        parts = gguf_files.parts_of(weights, sizes, "")
        return Download(gguf_files.tag_of(weights), sum(sizes[name] for _, name in parts))

    names = gguf_files.weights_among(sizes)
    whole = [name for name in names if sizes.keys() >= set(gguf_files.shard_names(name))]
    if not (usual := gguf_files.pick_weights(whole, None)):
        return ()
    alike = [
        name for name in whole if gguf_files.may_be_head(name) == gguf_files.may_be_head(usual)
    ]
    picked = (gguf_files.pick_weights(alike, tag) for tag in set(map(gguf_files.tag_of, alike)))
    first, others = download(usual), map(download, filter(None, picked))
    smaller = (each for each in others if each.size_bytes < first.size_bytes)
    return (first, *sorted(smaller, key=lambda each: (-each.size_bytes, each.tag)))


def _get(path: str, query: Mapping[str, Any]) -> Any:
    """The library's own search has no timeout, and retries for half a minute with no network."""
    from huggingface_hub import constants, errors, get_session
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    from corral.store.downloads.network import CONNECTION_ERRORS, open_client

    hub = constants.ENDPOINT
    try:
        response = open_client(get_session).get(
            f"{hub}/api/models{path}",
            params=query,
            headers=build_hf_headers(),
            timeout=_ANSWER_SECONDS,
        )
    except errors.OfflineModeIsEnabled:
        raise DownloadFailed("HF_HUB_OFFLINE is set, so there is no search.") from None
    except CONNECTION_ERRORS as error:
        raise DownloadFailed(
            f"Cannot reach {hub} ({str(error) or type(error).__name__}). Check the network and any "
            "proxy, then try again."
        ) from None
    if (status := response.status_code) == 429:
        seconds = asked_seconds(response)
        when = f"in {seconds:.0f} s" if seconds else "later"
        raise DownloadFailed(f"Hugging Face is limiting requests. Try again {when}.")
    if status in (401, 403, 404):
        raise _Absent(
            f"{hub} refuses to search (HTTP {status}). Check HF_TOKEN. If it is a mirror, it may "
            "have no search."
        )
    if status != 200:
        raise DownloadFailed(f"Hugging Face answered HTTP {status}. Try again later.")
    return response.json()
