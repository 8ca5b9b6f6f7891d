"""An error as a remote caller gets it. Each dialect wraps it in its own shape."""

from __future__ import annotations

import errno
import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass

from corral.core import errors

log = logging.getLogger("corral.server")

# The folders of an absolute path. A URL's have a word character or a slash before them.
_FOLDERS = re.compile(r"(?<![\w/.#~-])(?:[A-Za-z]:)?(?:[/\\][^\s/\\]+)+[/\\]")
_LONGEST_MESSAGE = 4000


class HttpError(errors.CorralError):
    """A fault of the HTTP exchange itself, which the runtime knows nothing of."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


STATUS: dict[type[Exception], int] = {
    errors.InvalidRequest: 400,
    errors.InvalidSetting: 400,
    errors.AccessDenied: 403,
    errors.ModelNotFound: 404,
    errors.InvalidModel: 422,
    errors.InvalidReply: 422,
    errors.DoesNotFit: 422,
    errors.DownloadFailed: 424,
    errors.Unavailable: 503,
    errors.StorageError: 507,
}


@dataclass(frozen=True, slots=True)
class Problem:
    status: int
    message: str
    error: Exception

    @classmethod
    def of(cls, error: Exception, secrets: Mapping[str, str] | None = None) -> Problem:
        """`secrets` maps known paths, which may hold spaces, to what stands for them."""
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            error = errors.StorageError("The server's disk is full. Make room on it.")
        if not isinstance(error, errors.CorralError):
            log.error("A request failed unexpectedly.", exc_info=error)
            return cls(500, "Corral failed unexpectedly. The server's log has the details.", error)
        _forget_frames(error)
        if isinstance(error, HttpError):
            return cls(error.status, str(error), error)
        status = next((STATUS[kind] for kind in type(error).__mro__ if kind in STATUS), 500)
        message = error.cause if isinstance(error, errors.EngineError) else str(error)
        if isinstance(error, errors.EngineError | errors.StorageError | errors.InvalidSetting):
            log.error("%s", error)
        if len(message) > _LONGEST_MESSAGE:
            # It quotes the request. Its start names the field, and its end says what to do.
            message = f"{message[: _LONGEST_MESSAGE // 2]}...{message[-_LONGEST_MESSAGE // 2 :]}"
        for path, stand_in in (secrets or {}).items():
            message = message.replace(path, stand_in)
        # A request's own faults quote only the request, where a slash may be a pattern's.
        quotes_request = isinstance(error, errors.InvalidRequest | errors.InvalidReply)
        return cls(status, message if quotes_request else without_paths(message), error)

    @property
    def headers(self) -> dict[str, str]:
        if self.status == 503:
            return {"retry-after": "1"}
        # The official SDKs would otherwise repeat a failed load twice more.
        headers = {"x-should-retry": "false"}
        return headers | {"www-authenticate": "Bearer"} if self.status == 401 else headers


def _forget_frames(error: BaseException | None) -> None:
    """An error and the frames it came through often hold each other, and with them the whole
    request, until the collector next runs."""
    while error:
        error.__traceback__, error = None, error.__context__


def without_paths(text: str) -> str:
    return _FOLDERS.sub("", text)
