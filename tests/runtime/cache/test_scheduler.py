"""The scheduler's decisions, and those that rest on measured costs. No engine runs here."""

import asyncio
import random
from dataclasses import dataclass

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from corral.core.configuration.settings import LoadSettings
from corral.core.util.units import GIB, KIB
from corral.planner.fit import fit
from corral.planner.machine import Gpu, Machine
from corral.planner.plan import StateSize
from corral.runtime.cache.costs import Costs
from corral.runtime.cache.prefixes import State, pack
from corral.runtime.cache.scheduler import Scheduler, Ticket, due_after
from corral.runtime.cache.slots import choose
from tests.planner.headers import parts


def scheduler(slots, tokens):
    return Scheduler(range(1, slots + 1), tokens, lambda idle, prompt: idle[0])


def ticket(prompt, least=10, most=10**6, due=0, **traits):
    return Ticket(State("s", bytes(4 * prompt)), prompt + least, prompt + most, due, **traits)


async def asking(queue, wanted):
    task = asyncio.create_task(queue.take(wanted))
    await asyncio.sleep(0)
    return task


def is_running(queue, wanted):
    return wanted in queue.holders.values()


def run(test):
    return lambda: asyncio.run(test())


@dataclass(eq=False)
class Held:
    length: int
    used: float

    def likely_serves(self, prompt):
        return State("s", pack(range(self.length))).serves(prompt)


def test_a_conversation_is_not_overwritten_for_a_few_tokens():
    talk, empty = Held(500, used=1), Held(0, used=2)
    assert choose([talk, empty], State("s", pack([*range(20), -1])), 8) is empty
    assert choose([talk, empty], State("s", pack([*range(400), -1])), 8) is talk


def test_a_short_request_passes_a_batch_job_but_not_forever():
    batch, short = due_after(2000), due_after(50)
    assert short < batch < short + 60


@pytest.mark.parametrize("pausable", [True, False])
@pytest.mark.parametrize(("vram", "short"), [(24, 7), (140, 32)])
def test_short_requests_run_beside_a_long_prompt_on_a_gpu(vram, short, pausable):
    plan = fit(parts(), LoadSettings(), 0, Machine(64 * GIB, 16, (Gpu("CUDA0", vram * GIB),)))

    async def main():
        queue = scheduler(plan.slots, plan.tokens)
        for prompt in [32000] + [200] * short:
            await asking(queue, ticket(prompt, 512, plan.context - prompt, pausable=pausable))
        return queue.busy

    assert plan.covers(32512)
    assert asyncio.run(main()) == short + 1


@run
async def test_slots_of_a_set_context_each_get_all_of_it():
    queue = scheduler(3, 3000)
    tickets = [ticket(prompt, most=1000 - prompt) for prompt in (5, 900, 300)]
    for each in tickets:
        await asking(queue, each)
    assert [each.granted for each in tickets] == [1000] * 3


@run
async def test_a_stream_pauses_for_a_new_request_that_does_not_fit_but_not_for_a_resumed_one():
    queue, stream = scheduler(2, 1000), ticket(100, pausable=True)
    slot = await queue.take(stream)
    waiting = await asking(queue, ticket(800, resumed=True))
    assert not stream.pause_for
    waiting.cancel()
    waiting = await asking(queue, long := ticket(800))
    assert stream.pause_for is long
    assert not queue.renew(slot, ticket(100))
    queue.release(slot)
    assert await waiting


@run
async def test_a_pause_that_nobody_needs_any_more_is_called_off():
    queue, stream = scheduler(2, 1000), ticket(100, pausable=True)
    await queue.take(stream)
    (await asking(queue, ticket(5, alone=True))).cancel()
    assert stream.pause_for
    await asyncio.sleep(0)
    assert not stream.pause_for


@run
async def test_nobody_waits_for_a_pause_once_a_tool_call_has_begun():
    queue, agent = scheduler(3, 1000), ticket(400, most=10, pausable=True)
    await queue.take(agent)
    await asking(queue, ticket(800, due=1))
    await asking(queue, short := ticket(50, due=2))
    assert not is_running(queue, short)
    queue.run_to_end(agent)
    assert is_running(queue, short)


@run
async def test_others_pass_a_blocked_request_only_if_that_cannot_delay_it():
    queue = scheduler(5, 1000)
    slot = await queue.take(ticket(400, most=10))
    await asking(queue, long := ticket(800, due=1))
    tiny, large, stream = ticket(50, due=2), ticket(300, due=3), ticket(300, due=4, pausable=True)
    for each in (tiny, large, stream):
        await asking(queue, each)
    assert [is_running(queue, each) for each in (tiny, large, stream)] == [True, False, True]
    queue.release(slot)
    assert (stream.pause_for, tiny.pause_for) == (long, None)


@settings(max_examples=150)
@given(st.integers(1, 5), st.integers(0, 10**6))
def test_random_admissions_pauses_and_cancellations_never_overbook_or_hang(count, seed):
    rng, queue, served = random.Random(seed), scheduler(count, 1000), []

    async def client(number):
        prompt, left = rng.choice([5, 100, 700]), rng.choice([1, 20, 200])
        pausable, alone, slot, due = rng.random() < 0.6, rng.random() < 0.1, None, rng.random()
        try:
            while left:
                least = min(left, 8) if pausable else left
                step = ticket(prompt, least, left, due, pausable=pausable, alone=alone)
                step.resumed = slot is not None
                if not (slot and queue.renew(slot, step)):
                    slot = slot and queue.release(slot)
                    slot = await queue.take(step)
                holders = queue.holders.values()
                assert step.least <= step.granted <= step.most
                assert sum(held.granted for held in holders) <= 1000
                assert len(holders) == 1 or not any(held.alone for held in holders)
                while prompt < step.granted and not (step.pause_for and prompt >= step.least):
                    prompt, left = prompt + 1, left - 1
                    await asyncio.sleep(0)
                due = step.pause_for.due + 1 if step.pause_for else due
            served.append(number)
        finally:
            if slot:
                queue.release(slot)

    async def main():
        tasks = []
        for number in range(20):
            tasks.append(asyncio.create_task(client(number)))
            if rng.random() < 0.5:
                await asyncio.sleep(0)
            if rng.random() < 0.3:
                rng.choice(tasks).cancel()
        await asyncio.wait_for(asyncio.wait(tasks), 20)
        return [task.result() for task in tasks if not task.cancelled()]

    assert len(asyncio.run(main())) == len(served)
    assert (len(queue.idle), queue.busy, queue.waiting, queue.unreserved) == (count, 0, 0, 1000)


def measured(tokens_per_second, bytes_per_second, clock=lambda: 0):
    costs = Costs(StateSize(token_bytes=128 * KIB), clock)
    costs.note_prefill(tokens_per_second, 1)
    costs.note_decode(tokens_per_second, 40)
    for pace in (costs.save, costs.restore, costs.verify):
        pace.add(4 * GIB, 4 * GIB / bytes_per_second)
    return costs


def test_a_move_is_made_where_it_measured_faster_than_reading():
    assert measured(9000, 4 * GIB).save_pays(7000, 7000)
    assert measured(9000, 4 * GIB).restore_pays(7000, 7000, from_disk=True)
    assert not measured(9000, 4 * GIB).restore_pays(500, 7000)
    assert not measured(9000, GIB).restore_pays(7000, 7000)
    assert measured(40, GIB).restore_pays(500, 7000)
    assert not measured(9000, 2 * GIB).save_pays(2000, 2000)
    assert measured(9000, 2 * GIB).save_pays(2000, 2000, uses=8)


def test_a_move_that_was_slow_once_is_tried_again():
    now = [0]
    costs = measured(9000, GIB // 100, lambda: now[0])
    assert not costs.restore_pays(7000, 7000)
    now[0] = 1000
    assert costs.restore_pays(7000, 7000)


def test_saves_stop_paying_where_no_conversation_comes_back():
    costs = measured(9000, 4 * GIB)
    states = [State("s", pack([number] * 100)) for number in range(60)]
    for state in states:
        costs.note_loss(state, 0)
    assert not costs.save_pays(7000, 7000, costs.return_chance)
    for state in states:
        costs.note_prompt(state)
    assert costs.save_pays(7000, 7000, costs.return_chance)


async def writing(slots, *tickets):
    """A scheduler whose slots these have had for a turn, and its clock."""
    now = [0]
    queue = Scheduler(range(slots), 10**7, lambda idle, prompt: idle[0], lambda: now[0])
    for each in tickets:
        await queue.take(each)
        queue.must_pause(each, 1)
    now[0] = 3
    return queue, now


@run
async def test_a_batch_job_does_not_take_turns_with_itself_but_a_short_request_has_one():
    queue, _ = await writing(1, held := ticket(5, most=1000, pausable=True))
    for _ in range(30):
        await asking(queue, ticket(5, most=1000, pausable=True))
    assert not queue.must_pause(held, 9)
    await asking(queue, short := ticket(5, 1, 1, due=99))
    assert queue.must_pause(held, 9)
    queue.release(0)
    assert is_running(queue, short)


@run
async def test_the_caller_with_the_most_slots_gives_one_up_and_later_asks_for_it_again():
    held = [ticket(5, most=99, pausable=True, caller=caller) for caller in "baa"]
    queue, now = await writing(3, *held)
    await asking(queue, ticket(5, most=99, caller="c", resumed=True))
    assert [queue.must_pause(each, 9) for each in held] == [False] * 3
    now[0] += 10
    assert [queue.must_pause(each, 9) for each in held] == [False, True, False]


@pytest.mark.parametrize("slots", [1, 2])
def test_callers_alternate_however_many_one_has_queued(slots):
    async def main():
        queue, _ = await writing(slots, *(ticket(5, caller="a") for _ in range(slots)))
        for _ in range(50):
            await asking(queue, ticket(5, caller="a"))
        await asking(queue, late := ticket(5, due=99, caller="b"))
        queue.release(0)
        assert is_running(queue, late)

    asyncio.run(main())


@pytest.mark.parametrize(("has_peers", "busy"), [(False, 3), (True, 2)])
def test_steps_that_cannot_pause_leave_a_slot_to_other_callers(has_peers, busy):
    async def main():
        queue, _ = await writing(3)
        for _ in range(3):
            await asking(queue, ticket(5, most=999, caller="a", has_peers=has_peers))
        return queue.busy

    assert asyncio.run(main()) == busy
