"""Work on many items: its progress, and which item an error is about."""

from __future__ import annotations

import copy
import re
from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, TypeAlias

from corral.core.errors import CorralError, InvalidReply, InvalidRequest, Unavailable
from corral.core.types.reply import Reply
from corral.core.types.request import Request
from corral.core.util.progress import Progress, Update
from corral.core.util.tasks import run_all
from corral.library.options import ChatOptions, Conversation, chat_request

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

Outcome: TypeAlias = Reply | CorralError

_TEXTS_AT_ONCE = 64


def chat_requests(
    prompts: Sequence[Conversation], options: ChatOptions
) -> list[Request | CorralError]:
    """A fault in `options` is no prompt's own, so that one is raised."""
    from corral.runtime.request.checks import check_request

    check_request(chat_request("Hello", options))
    requests: list[Request | CorralError] = []
    for at, prompt in enumerate(prompts):
        try:
            requests.append(chat_request(prompt, options))
        except CorralError as error:
            requests.append(_of_prompt(at, error))
    return requests


async def answer_each(
    requests: Sequence[Request | CorralError],
    answer: Callable[[Request], Awaitable[Reply]],
    lanes: int,
    put: Callable[[tuple[int, Outcome]], object],
    progress: Progress,
) -> None:
    """Passes each index and outcome to `put` as it comes, with `lanes` requests at work at once.

    Once the model itself keeps failing, the prompts that are left are not tried.
    """
    pending, done = iter(enumerate(requests)), 0
    failures_in_a_row: list[CorralError] = []

    async def outcome_of(at: int, request: Request) -> Outcome:
        # One crash fails all that are running, so only one more shows that the failure lasts.
        if len(failures_in_a_row) > lanes:
            cause = f"It was not tried, since the model kept failing. {failures_in_a_row[-1]}"
            return _of_prompt(at, Unavailable(cause))
        try:
            reply = await answer(request)
        except CorralError as error:
            if not isinstance(error, InvalidRequest | InvalidReply):
                failures_in_a_row.append(error)
            return _of_prompt(at, error)
        failures_in_a_row.clear()
        return reply

    async def lane() -> None:
        nonlocal done
        for at, request in pending:
            put((at, await outcome_of(at, request) if isinstance(request, Request) else request))
            done += 1
            progress(Update(f"Answering {len(requests)} prompts", done, len(requests), "items"))

    await run_all([lane() for _ in range(lanes)])


def raise_first(outcomes: Sequence[Outcome]) -> None:
    """The first error among them is raised, with all of them as its `replies`."""
    if failed := [each for each in outcomes if isinstance(each, CorralError)]:
        error = copy.copy(failed[0])
        error.replies = list(outcomes)
        error.add_note(
            f"{len(failed)} of {len(outcomes)} prompts failed. The error's `replies` has every "
            "outcome, and return_exceptions=True returns them."
        )
        raise error


async def embed_all(
    texts: Sequence[str],
    embed: Callable[[Sequence[str]], Awaitable[NDArray[np.float32]]],
    progress: Progress,
) -> NDArray[np.float32]:
    import numpy as np

    blocks = []
    for start in range(0, len(texts) or 1, _TEXTS_AT_ONCE):
        if len(texts) > _TEXTS_AT_ONCE:
            progress(Update(f"Embedding {len(texts)} texts", start, len(texts), "items"))
        try:
            blocks.append(await embed(texts[start : start + _TEXTS_AT_ONCE]))
        except InvalidRequest as error:
            # The runtime counts from the start of what it was given.
            if found := re.fullmatch(r"Input (\d+)(.*)", str(error), re.DOTALL):
                error.index = start + int(found[1])
                error.args = (f"Input {error.index}{found[2]}",)
            raise
    return np.concatenate(blocks)


def _of_prompt(index: int, error: CorralError) -> CorralError:
    # Requests that fail together may share one error.
    own = copy.copy(error)
    own.index, own.args = index, (f"prompts[{index}]: {error}",)
    return own
