"""An error as a remote caller gets it. Each dialect wraps it in its own shape."""

from __future__ import annotations

import logging
from dataclasses import dataclass

from corral.core import errors

log = logging.getLogger("corral.server")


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
    def of(cls, error: Exception) -> Problem:
        if isinstance(error, HttpError):
            return cls(error.status, str(error), error)
        if not isinstance(error, errors.CorralError):
            log.error("A request failed unexpectedly.", exc_info=error)
            return cls(500, "Corral failed unexpectedly. The server's log has the details.", error)
        status = next((STATUS[kind] for kind in type(error).__mro__ if kind in STATUS), 500)
        if isinstance(error, errors.EngineError):
            log.error("%s", error)
            return cls(status, error.cause, error)
        return cls(status, str(error), error)
