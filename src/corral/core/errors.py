"""Every error that Corral raises. A message says what failed and what to do about it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any


class CorralError(Exception):
    """Base of all of Corral's errors."""

    index: int | None = None
    """Which prompt of `chat_many`, or which text of `embed`, it is about."""
    replies: Sequence[Any] = ()
    """From `chat_many`: the reply or the error for each prompt."""
    messages: Sequence[dict[str, Any]] = ()
    """From `act`: the conversation so far, with the result of each call that was run."""


class InvalidRequest(CorralError, ValueError):
    """An argument is malformed or out of range. `parameter` names it, where there is one."""

    def __init__(self, message: str, parameter: str | None = None) -> None:
        super().__init__(message)
        self.parameter = parameter


class Unsupported(InvalidRequest):
    """The request is well formed, but this model or engine cannot honour it."""


class PromptTooLong(InvalidRequest):
    """The prompt does not fit the largest context that the model can have here."""

    def __init__(self, message: str, tokens: int = 0, limit: int = 0) -> None:
        super().__init__(message)
        self.tokens = tokens
        self.limit = limit


class InvalidReply(CorralError):
    """A finished reply broke its constraint after all. `text` holds it."""

    def __init__(self, message: str, text: str = "") -> None:
        super().__init__(message)
        self.text = text


class InvalidSetting(CorralError, ValueError):
    """A flag, a `CORRAL_*` variable or `config.toml` holds something that cannot be used."""


class ModelNotFound(CorralError):
    """No model goes by that reference."""


class AccessDenied(CorralError):
    """The model's source wants credentials, or refuses the ones given."""


class DownloadFailed(CorralError):
    """The model's source cannot be reached, or sent something unusable."""


class InvalidModel(CorralError):
    """A model's files are damaged, or of a kind that Corral cannot run."""


class StorageError(CorralError):
    """Corral's home cannot be read or written: a full disk, say."""


class EngineError(CorralError):
    """The engine failed to load or stopped working. `log` holds its last lines."""

    def __init__(self, message: str, log: str = "") -> None:
        super().__init__(f"{message}\nThe engine's last lines:\n{log}" if log else message)
        self.cause = message
        self.log = log


class DoesNotFit(CorralError):
    """The model needs more memory than this machine has free."""


class Unavailable(CorralError):
    """Corral takes no work now: the queue is full, or it is shutting down."""


class TooManySteps(CorralError):
    """The model still called tools after `max_steps` turns. `messages` has all that it did."""


class McpError(CorralError):
    """An MCP server did not start, or did not answer."""
