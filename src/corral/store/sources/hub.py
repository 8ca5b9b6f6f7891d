"""A Hugging Face repository at one commit, read through `huggingface_hub` and its cache."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import httpx2
from huggingface_hub import (
    HfApi,
    constants,
    errors,
    get_session,
    get_token,
    hf_hub_download,
    hf_hub_url,
    hf_raise_for_status,
    try_to_load_from_cache,
)
from huggingface_hub.file_download import are_symlinks_supported
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]
from huggingface_hub.utils.tqdm import tqdm

from corral.core.errors import AccessDenied, CorralError, DownloadFailed, ModelNotFound
from corral.core.util.progress import Progress, Update, silent
from corral.core.util.units import MIB
from corral.store.downloads.network import CONNECTION_ERRORS, open_client
from corral.store.downloads.retries import Pauses, Transient, retrying, run_interruptible
from corral.store.downloads.transfer import Remote, Transfers, bytes_to_come
from corral.store.local.files import is_one_disk, link_or_copy, require_space, sha256_of
from corral.store.references import HubReference
from corral.store.sources.file_sets import Snapshot, SourceFile, if_sha256, read_part

T = TypeVar("T")

_ANSWER_SECONDS = 20
# Smaller transfers are over before a bar could be read.
_SHOWN_BYTES = 4 * MIB
_LOG_IN = "log in with `hf auth login` or set HF_TOKEN"


class _NoBar(tqdm):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **{**options, "disable": True})  # type: ignore[no-untyped-call]


class Repository:
    def __init__(
        self,
        name: str,
        commit: str,
        files: Mapping[str, SourceFile],
        transfers: Transfers,
        progress: Progress,
        *,
        branch: str | None = None,
        unreachable: DownloadFailed | None = None,
    ) -> None:
        self.name = name
        self.location = f"hf://{name}@{commit}"
        self.files = files
        self._commit, self._branch = commit, branch or commit
        self._transfers = transfers
        self._progress = progress
        self._unreachable = unreachable

    def fetch(self, names: Sequence[str]) -> list[Path]:
        missing = [self.files[name] for name in names if not self._cached(name)]
        blobs = cache_folder(self.name) / "blobs"
        require_space(blobs, sum(bytes_to_come(blobs / f.version, f.size_bytes) for f in missing))
        return [self._fetch(name) for name in names]

    def deliver(self, targets: Mapping[str, Path]) -> None:
        """Puts each file at its target, taking no more space than the cache does if it can."""
        fresh = {name for name in targets if not self._cached(name)}
        folders = {target.parent for target in targets.values()}
        apart = {folder for folder in folders if not is_one_disk(folder, cache_folder(self.name))}
        for folder in apart:
            require_space(folder, sum(self.files[name].size_bytes for name in targets))
        for (name, target), path in zip(targets.items(), self.fetch(list(targets)), strict=True):
            # With no hard links, a file that came only for this pull leaves the cache again.
            link_or_copy(path, target, may_move=name in fresh and not apart)

    def read(self, name: str, offset: int, length: int) -> bytes:
        cached = self._cached(name)
        if cached and (self._unreachable or cached.stat().st_size == self.files[name].size_bytes):
            return read_part(cached, offset, length)
        label = f"Reading the header of {name}"
        reading = partial(self._remote(name).read, offset, length)
        data = run_interruptible(reading, self._progress, Update(label, 0, 1, "items"))
        self._progress(Update(label, 1, 1, "items"))
        return data

    def _remote(self, name: str) -> Remote:
        @contextmanager
        def get(headers: dict[str, str]) -> Iterator[httpx2.Response]:
            sent = build_hf_headers() | {"Accept-Encoding": "identity"} | headers
            with _explained(self.name, self._commit), ExitStack() as stack:

                def ask(revision: str) -> httpx2.Response:
                    # The client drops the token at a redirect to another origin.
                    asking = get_session().stream(
                        "GET",
                        hf_hub_url(self.name, name, revision=revision),
                        headers=sent,
                        follow_redirects=True,
                        timeout=self._transfers.stall_seconds,
                    )
                    hf_raise_for_status(response := stack.enter_context(asking))
                    return response

                yield _pinned(ask, self._commit, self._branch)

        return Remote(name, self.files[name].size_bytes, get)

    def _fetch(self, name: str) -> Path:
        cached = self._cached(name)
        if cached and self._is_intact(name, cached):
            return cached
        if self._unreachable:
            raise DownloadFailed(f"The cached copy of {name} is damaged. {self._unreachable}")
        file, has_symlinks = self.files[name], _has_symlinks(cache_folder(self.name))
        if file.sha256:
            # The library can neither resume after a kill, nor verify, nor limit its speed. So the
            # blob is put in its place first, and the library then only links it.
            blob = cache_folder(self.name) / "blobs" / file.sha256
            if blob.exists() and (cached or not self._is_intact(name, blob)):
                blob.unlink()
            if cached:
                cached.unlink(missing_ok=True)
            # With no symbolic links it would copy the blob, so that goes straight to its name.
            target = blob if has_symlinks else self._snapshot_path(name)
            if target != blob and blob.exists():
                target.parent.mkdir(parents=True, exist_ok=True)
                blob.replace(target)
            progress = self._progress_for(name)
            self._transfers.download(self._remote(name), file.sha256, target, progress, via=blob)
            if target != blob:
                return target

        def download(revision: str) -> str:
            replace = bool(cached and not file.sha256)
            return hf_hub_download(
                self.name, name, revision=revision, force_download=replace, tqdm_class=_NoBar
            )

        def link(_: Pauses) -> str:
            with _explained(self.name, self._commit):
                return _pinned(download, self._commit, self._branch)

        done = Update(f"Downloading {name}", file.size_bytes if file.sha256 else 0, file.size_bytes)
        return Path(run_interruptible(link, self._progress_for(name), done))

    def _snapshot_path(self, name: str) -> Path:
        # `_cached` has had the library refuse any name that would lead elsewhere.
        return cache_folder(self.name) / "snapshots" / self._commit / name

    def _cached(self, name: str) -> Path | None:
        path = try_to_load_from_cache(self.name, name, revision=self._commit)
        return Path(path) if isinstance(path, str) else None

    def _is_intact(self, name: str, path: Path) -> bool:
        file = self.files[name]
        if path.stat().st_size != file.size_bytes:
            return False
        progress = self._progress_for(name)
        return not file.sha256 or file.sha256 == sha256_of(path, f"Verifying {name}", progress)

    def _progress_for(self, name: str) -> Progress:
        return self._progress if self.files[name].size_bytes >= _SHOWN_BYTES else silent


def is_offline() -> bool:
    return constants.is_offline_mode()


def _has_symlinks(folder: Path) -> bool:
    # The first time, the library warns of the space that it would waste.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return are_symlinks_supported(folder)


def cache_folder(repository: str) -> Path:
    return Path(constants.HF_HUB_CACHE, f"models/{repository}".replace("/", "--"))


def open_repository(
    reference: HubReference, transfers: Transfers, progress: Progress
) -> Repository:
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
            entries = _pinned(
                lambda at: list(api.list_repo_tree(name, revision=at, recursive=True)),
                commit,
                revision,
            )
            files = {e.path: _describe_entry(e) for e in entries if isinstance(e, RepoFile)}
        return Repository(name, commit, files, transfers, progress, branch=revision)

    label = f"Looking up {reference.repository}"
    repository = run_interruptible(
        lambda pauses: look_up() if is_offline() else retrying(look_up, pauses=pauses),
        progress,
        Update(label, 0, 1, "items"),
    )
    progress(Update(label, 1, 1, "items"))
    return repository


def open_cached(reference: HubReference, progress: Progress, why: DownloadFailed) -> Repository:
    """The part of the repository that the Hugging Face cache holds. Raises `why` if none."""
    wanted = cache_folder(reference.repository).name.lower()
    for folder in Path(constants.HF_HUB_CACHE).glob("models--*"):
        if folder.name.lower() == wanted and (found := Snapshot(folder, reference.revision)).files:
            arguments = (found.name, found.commit, found.files, Transfers(), progress)
            return Repository(*arguments, unreachable=why)
    raise why


def _pinned(work: Callable[[str], T], commit: str, branch: str) -> T:
    """By the commit, so that a push cannot mix two versions. Some mirrors know only branches."""
    try:
        return work(commit)
    except errors.HfHubHTTPError as error:
        if error.response.status_code != 404 or branch == commit:
            raise
    return work(branch)


def _describe_entry(entry: RepoFile) -> SourceFile:
    sha256 = entry.lfs.sha256 if entry.lfs else None
    return SourceFile(entry.size, sha256 or entry.blob_id, if_sha256(sha256 or ""))


@contextmanager
def _explained(name: str, revision: str) -> Iterator[None]:
    open_client(get_session)
    try:
        yield
    except errors.HfHubHTTPError as error:
        raise _explain_refusal(error, name, revision) from error
    except errors.OfflineModeIsEnabled as error:
        raise Transient(f"HF_HUB_OFFLINE is set, so {name} cannot be downloaded.") from error
    except (*CONNECTION_ERRORS, errors.LocalEntryNotFoundError) as error:
        cause = error.__cause__ if isinstance(error, OSError) else error
        if isinstance(cause, errors.HfHubHTTPError):
            raise _explain_refusal(cause, name, revision) from error
        raise Transient(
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
    if status == 429:
        advice = "" if get_token() else f" To raise the limit, {_LOG_IN}."
        return Transient(f"Hugging Face is limiting requests (HTTP 429).{advice}", error.response)
    message = f"Hugging Face answered HTTP {status} for {name}. Try again later."
    return Transient(message, error.response) if status >= 500 else DownloadFailed(message)


def _first_line(error: BaseException) -> str:
    return str(error).partition("\n")[0][:200] or type(error).__name__
