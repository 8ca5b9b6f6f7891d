"""A Hugging Face repository at one commit, read through `huggingface_hub` and its cache."""

from __future__ import annotations

import re
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, Future, wait
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import httpx2
from huggingface_hub import (
    HfApi,
    constants,
    errors,
    get_session,
    hf_hub_download,
    hf_hub_url,
    hf_raise_for_status,
    try_to_load_from_cache,
)
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]
from huggingface_hub.utils.tqdm import tqdm

from corral.core.errors import AccessDenied, CorralError, DownloadFailed, ModelNotFound
from corral.core.progress import Progress, Step, silent
from corral.core.units import MIB
from corral.store.disk import require_space, sha256_of
from corral.store.references import HubReference
from corral.store.source import SourceFile, describe_file, read_part

T = TypeVar("T")

_ANSWER_SECONDS = 20
_POLL_SECONDS = 0.1
# Smaller transfers are over before a bar could be read.
_SHOWN_BYTES = 4 * MIB
_LOG_IN = "log in with `hf auth login` or set HF_TOKEN"


class HubUnreachable(DownloadFailed):
    """The Hub gave no answer, so what is on this machine is all there is."""


class Repository:
    def __init__(
        self,
        name: str,
        commit: str,
        files: Mapping[str, SourceFile],
        progress: Progress,
        *,
        unreachable: DownloadFailed | None = None,
    ) -> None:
        self.name = name
        self.location = f"hf://{name}@{commit}"
        self.files = files
        self._commit = commit
        self._progress = progress
        self._unreachable = unreachable

    def fetch(self, names: Sequence[str]) -> list[Path]:
        missing = [name for name in names if not self._cached(name)]
        if missing:
            needed = sum(self.files[name].size_bytes for name in missing)
            require_space(Path(constants.HF_HUB_CACHE), needed)
        return [self._fetch(name) for name in names]

    def read(self, name: str, offset: int, length: int) -> bytes:
        cached = self._cached(name)
        if cached and (self._unreachable or cached.stat().st_size == self.files[name].size_bytes):
            return read_part(cached, offset, length)
        label = f"Reading the header of {name}"
        data = _watch(
            lambda: self._download_part(name, offset, length),
            lambda: self._progress(Step(label, 0, 1, "items")),
        )
        self._progress(Step(label, 1, 1, "items"))
        return data

    def _download_part(self, name: str, offset: int, length: int) -> bytes:
        url = hf_hub_url(self.name, name, revision=self._commit)
        span = {"Range": f"bytes={offset}-{offset + length - 1}", "Accept-Encoding": "identity"}
        with (
            _explained(self.name, self._commit),
            get_session().stream(
                "GET",
                url,
                headers=build_hf_headers() | span,
                follow_redirects=True,
                timeout=_ANSWER_SECONDS,
            ) as response,
        ):
            hf_raise_for_status(response)
            # A mirror that ignores the range sends the whole file, of which the start will do.
            start = 0 if response.status_code == httpx2.codes.PARTIAL_CONTENT else offset
            data = bytearray()
            for piece in response.iter_bytes():
                data += piece
                if len(data) >= start + length:
                    return bytes(data[start : start + length])
            raise ValueError(f"{name} ends early")

    def _fetch(self, name: str) -> Path:
        cached = self._cached(name)
        if cached and self._is_intact(name, cached):
            return cached
        if self._unreachable:
            raise DownloadFailed(f"The cached copy of {name} is damaged. {self._unreachable}")
        path = self._download(name, replace=cached is not None)
        if not self._is_intact(name, path):
            raise DownloadFailed(
                f"{name} from {self.name} does not match its published checksum. "
                "Try again, and check any proxy or mirror in between."
            )
        return path

    def _cached(self, name: str) -> Path | None:
        path = try_to_load_from_cache(self.name, name, revision=self._commit)
        return Path(path) if isinstance(path, str) else None

    def _is_intact(self, name: str, path: Path) -> bool:
        file = self.files[name]
        if path.stat().st_size != file.size_bytes:
            return False
        progress = self._progress_for(name)
        return not file.sha256 or file.sha256 == sha256_of(path, f"Verifying {name}", progress)

    def _download(self, name: str, *, replace: bool) -> Path:
        total, progress = self.files[name].size_bytes, self._progress_for(name)
        received = 0
        abandoned = threading.Event()

        class Counter(tqdm):
            def __init__(self, *args: Any, **options: Any) -> None:
                super().__init__(*args, **{**options, "disable": True})  # type: ignore[no-untyped-call]

            def update(self, n: float | None = 1) -> None:
                nonlocal received
                received += int(n or 0)
                if abandoned.is_set():
                    raise CancelledError

            # Having these two makes Xet report through this one bar, and not count bytes twice.
            def update_transfer(self, n: int) -> None: ...
            def set_transfer_postfix_str(self, *args: Any, **options: Any) -> None: ...

        def download() -> str:
            with _explained(self.name, self._commit):
                return hf_hub_download(
                    self.name,
                    name,
                    revision=self._commit,
                    force_download=replace,
                    tqdm_class=Counter,
                )

        label = f"Downloading {name}"
        try:
            path = _watch(download, lambda: progress(Step(label, min(received, total), total)))
        finally:
            abandoned.set()
        progress(Step(label, total, total))
        return Path(path)

    def _progress_for(self, name: str) -> Progress:
        return self._progress if self.files[name].size_bytes >= _SHOWN_BYTES else silent


def is_offline() -> bool:
    return constants.is_offline_mode()


def open_repository(reference: HubReference, progress: Progress) -> Repository:
    """Asks the Hub what the reference points at now."""

    def look_up() -> Repository:
        api, revision = HfApi(), reference.revision
        with _explained(reference.repository, revision):
            # Only this call takes a timeout. It also gives the spelling that the cache goes by.
            name = api.model_info(
                reference.repository, revision=revision, timeout=_ANSWER_SECONDS
            ).id
            # This records the commit in the cache, where offline mode will look for it.
            commit = api.resolve_revision(name, revision=revision).resolved
            entries = api.list_repo_tree(name, revision=commit, recursive=True)
            files = {e.path: _describe_entry(e) for e in entries if isinstance(e, RepoFile)}
        return Repository(name, commit, files, progress)

    label = f"Looking up {reference.repository}"
    repository = _watch(look_up, lambda: progress(Step(label, 0, 1, "items")))
    progress(Step(label, 1, 1, "items"))
    return repository


def open_cached(reference: HubReference, progress: Progress, why: DownloadFailed) -> Repository:
    """The part of the repository that the Hugging Face cache holds. Raises `why` if none."""
    wanted = f"models/{reference.repository}".replace("/", "--").lower()
    for folder in Path(constants.HF_HUB_CACHE).glob("models--*"):
        if folder.name.lower() != wanted:
            continue
        ref = folder / "refs" / reference.revision
        commit = ref.read_text().strip() if ref.is_file() else reference.revision
        snapshot = folder / "snapshots" / commit
        files = {
            path.relative_to(snapshot).as_posix(): _describe_cached(path)
            for path in snapshot.rglob("*")
            if path.is_file()
        }
        if files:
            name = folder.name.removeprefix("models--").replace("--", "/")
            return Repository(name, commit, files, progress, unreachable=why)
    raise why


def _describe_entry(entry: RepoFile) -> SourceFile:
    sha256 = entry.lfs.sha256 if entry.lfs else None
    return SourceFile(entry.size, sha256 or entry.blob_id, _if_sha256(sha256 or ""))


def _describe_cached(path: Path) -> SourceFile:
    if not path.is_symlink():
        return describe_file(path)
    # The cache names a blob by the same hash that the Hub lists for it.
    blob = path.readlink().name
    return SourceFile(path.stat().st_size, blob, _if_sha256(blob))


def _if_sha256(text: str) -> str | None:
    # The Hub masks the hashes of a gated repository with asterisks.
    return text if re.fullmatch(r"[0-9a-f]{64}", text) else None


def _watch(work: Callable[[], T], report: Callable[[], None]) -> T:
    """Runs `work` aside, so that `report` can abandon it even while the network is stalled."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    report()
    threading.Thread(target=run, name="corral-hub", daemon=True).start()
    while not wait([outcome], _POLL_SECONDS).done:
        report()
    return outcome.result()


@contextmanager
def _explained(name: str, revision: str) -> Iterator[None]:
    try:
        yield
    except errors.HfHubHTTPError as error:
        raise _explain_refusal(error, name, revision) from error
    except errors.OfflineModeIsEnabled as error:
        raise HubUnreachable(f"HF_HUB_OFFLINE is set, so {name} cannot be downloaded.") from error
    except (httpx2.HTTPError, errors.LocalEntryNotFoundError) as error:
        cause = error.__cause__ if isinstance(error, OSError) else error
        if isinstance(cause, errors.HfHubHTTPError):
            raise _explain_refusal(cause, name, revision) from error
        raise HubUnreachable(
            f"Cannot reach {constants.ENDPOINT} for {name} ({_first_line(cause or error)}). "
            "Check the network and any proxy, then try again."
        ) from error
    except (OSError, ValueError, KeyError, TypeError, errors.RevisionResolutionError) as error:
        if isinstance(error, OSError) and error.errno:
            raise  # The disk's fault, not the Hub's.
        raise DownloadFailed(
            f"{constants.ENDPOINT} sent an unusable answer for {name} ({_first_line(error)}). "
            "Check HF_ENDPOINT and any proxy or sign-in page in between."
        ) from error


def _explain_refusal(error: errors.HfHubHTTPError, name: str, revision: str) -> CorralError:
    status = error.response.status_code
    if isinstance(error, errors.GatedRepoError):
        return AccessDenied(
            f"{name} is gated. Ask for access at {constants.ENDPOINT}/{name}, then {_LOG_IN}."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return ModelNotFound(f"{name} has no branch, tag or commit called {revision!r}.")
    if isinstance(error, errors.RepositoryNotFoundError) or status == 404:
        return ModelNotFound(
            f"Hugging Face has no model {name}. Check the spelling; if it is private, {_LOG_IN}."
        )
    if status in (401, 403):
        return AccessDenied(
            f"Hugging Face refused access to {name} (HTTP {status}). Check the name, and {_LOG_IN}."
        )
    kind = HubUnreachable if status == 429 or status >= 500 else DownloadFailed
    return kind(f"Hugging Face answered HTTP {status} for {name}. Try again later.")


def _first_line(error: BaseException) -> str:
    return str(error).partition("\n")[0][:200] or type(error).__name__
