"""Has the engine write a step's tokens, and works out what is left of the step if it paused."""

from __future__ import annotations

from dataclasses import replace

from corral.core.checks import limits
from corral.core.errors import Unsupported
from corral.engine.client.generation import Controls, Generation
from corral.engine.client.prompts import Prompt, Prompter, RenderPrompt
from corral.runtime.reply.held_slot import HeldSlot
from corral.runtime.reply.logprobs import LogprobRecorder
from corral.runtime.reply.step import OutOfTokens, RenderedStep, Step

# A repeatable reply comes in steps of this length, so that a pause between two changes nothing.
_REPEATABLE_STEP = 64


async def decode(slot: HeldSlot, rendered: RenderedStep) -> Step | None:
    """Returns the rest of the step, if it has paused or used up the tokens that it was granted."""
    request, output, step = slot.job.request, slot.output, rendered.step
    sampling, space = request.sampling, slot.ticket.granted - len(slot.ticket.prompt)
    # With the same seed, a resumed step would draw the same numbers again.
    shift = output.index + limits.REPLIES * output.generated_tokens * step.is_resumed
    if sampling.seed is not None and shift:
        sampling = sampling.model_copy(update={"seed": sampling.seed + shift})
    if request.repeatable and rendered.room.pausable:
        space = min(space, _REPEATABLE_STEP)
    controls = Controls(sampling, space, grammar=rendered.grammar, markers=rendered.markers)
    if step.logprobs is None:
        return await _decode_text(slot, step, rendered.prompt, controls)
    return await _decode_with_logprobs(slot, step, rendered.prompt, controls, step.logprobs)


async def _decode_text(
    slot: HeldSlot, step: Step, prompt: Prompt, controls: Controls
) -> Step | None:
    state, paused, streamed, has_text = Generation(), False, 0, False

    def listen(state: Generation) -> bool:
        nonlocal paused, streamed, has_text
        streamed, has_text = state.generated_tokens, has_text or bool(state.text)
        if not step.listen(state):
            return False
        if step.resumable and step.resumable() and slot.ticket.pausable:
            paused = slot.must_pause(state)
        else:
            slot.run_to_end()
        return not paused

    most = min(controls.max_tokens, step.cap() or controls.max_tokens)
    is_capped = most < controls.max_tokens
    await slot.decode(prompt, replace(controls, end_at=step.end_at, max_tokens=most), state, listen)
    if state.ended != "limit" and not paused:
        return None
    if not (step.resumable and step.resumable()):
        if is_capped:
            return None
        raise OutOfTokens
    outgrown = 0 if paused or is_capped else len(prompt.tokens)
    rest = replace(step, is_resumed=True, outgrown_tokens=outgrown)
    if not has_text or prompt.parsed or prompt.images or slot.output.tokens_left <= 0:
        return rest
    # A step goes on from its last whole character.
    slot.output.generated_tokens -= state.generated_tokens - streamed
    written = state.ids
    if len(written) != streamed:
        # The engine streams only the last token of a split character, and its slot never holds
        # the very last that was sampled.
        held = (await slot.slot.held_tokens())[len(prompt.tokens) :]
        written = [*held[: streamed - 1], written[-1]]
    return replace(rest, render=_going_on(prompt, written))


async def _decode_with_logprobs(
    slot: HeldSlot, step: Step, prompt: Prompt, controls: Controls, alternatives: int
) -> Step | None:
    output, worker, cap = slot.output, slot.model.worker, controls.max_tokens
    if prompt.images and worker.plan.speculates and not worker.engine.has_hook("drafts"):
        raise Unsupported("On this engine, logprobs with images need speculate off.", "logprobs")
    recorder, state = LogprobRecorder(worker, prompt, alternatives), Generation()
    resumable, paused = bool(step.resumable), False
    has_more = resumable and cap < output.tokens_left

    def listen(state: Generation) -> bool:
        nonlocal paused
        if state.generated_tokens > cap or not output.add_text(state.text, recorder.record(state)):
            return False
        if not slot.ticket.pausable:
            slot.run_to_end()
        ends = state.ids[-1] in worker.vocabulary.special
        paused = resumable and not ends and (recorder.is_behind or slot.must_pause(state))
        return not paused

    # One token more puts the last one into the slot, where the recorder can find it.
    controls = replace(controls, max_tokens=cap + 1, logprobs=alternatives)
    await slot.decode(prompt, controls, state, listen)
    is_over = state.generated_tokens > cap or state.ended == "limit"
    is_cut = is_over and not (output.stop or output.is_cut)
    # A step goes on from its last whole character.
    goes_on = paused or (is_cut and has_more and recorder.count > 0)
    total = recorder.count if goes_on else min(state.generated_tokens, cap)
    output.generated_tokens -= state.generated_tokens - total
    output.add_text("", await recorder.rest(slot, total))
    if goes_on:
        return replace(step, render=_going_on(prompt, recorder.ids), is_resumed=True)
    if is_cut:
        raise OutOfTokens
    return None


def _going_on(prompt: Prompt, written: list[int]) -> RenderPrompt:
    """By ids: their text might split into other tokens, and has lost any invalid UTF-8."""

    async def render(_: Prompter) -> Prompt:
        return replace(prompt, tokens=prompt.tokens + written, body=None)

    return render
