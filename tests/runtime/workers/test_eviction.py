from dataclasses import dataclass

import pytest
from hypothesis import given
from hypothesis import strategies as st

from corral.core.errors import DoesNotFit
from corral.planner.machine import Gpu, Machine
from corral.runtime.workers.eviction import Resident, make_room
from corral.runtime.workers.pool import backoff_seconds
from corral.runtime.workers.watchdog import Watchdog


@dataclass
class Plan:
    context: int = 1
    context_limit: int = 1
    placement: int = 0


def needing(size):
    def fit(machine):
        if machine.ram_bytes < size:
            raise DoesNotFit("too large")
        return Plan(placement=sum(gpu.free_bytes for gpu in machine.gpus))

    return fit


@given(
    st.lists(st.tuples(st.integers(1, 20), st.booleans(), st.integers(0, 99)), max_size=5),
    st.integers(1, 100),
    st.none() | st.integers(1, 4),
)
def test_no_more_go_than_must_and_the_idle_and_stale_go_first(rows, size, most):
    residents = [
        Resident(str(at), ram, (), busy, used) for at, (ram, busy, used) in enumerate(rows)
    ]
    victims, _, _ = make_room(Machine(100, 1), residents, most, needing(size))
    staying = [resident for resident in residents if resident not in victims]

    def suffices(kept):
        return sum(t.ram_bytes for t in kept) + size <= 100 and len(kept) < (most or 99)

    assert suffices(staying)
    assert not victims or not suffices([*staying, victims[-1]])
    assert all((v.busy, v.last_used) <= (s.busy, s.last_used) for v in victims for s in staying)


def test_what_cannot_fit_alone_evicts_nobody():
    with pytest.raises(DoesNotFit):
        make_room(Machine(100, 1), [Resident("a", 1, (), False, 0)], None, needing(101))


@pytest.mark.parametrize(("busy", "layers"), [(False, 10), (True, 4)])
def test_the_gpu_is_taken_from_an_idle_model_but_not_waited_for(busy, layers):
    machine = Machine(100, 1, (Gpu("CUDA0", 10),))
    victims, _, plan = make_room(machine, [Resident("a", 1, (6,), busy, 0)], None, needing(1))
    assert (bool(victims), plan.placement) == (not busy, layers)


@pytest.mark.parametrize(
    ("working", "progress", "cpu", "killed_after"),
    [(True, 0, 0, 20), (True, 0, 1, 300), (True, 1, 0, None), (False, 0, 0, None)],
    ids=["frozen", "spinning", "slow", "idle"],
)
def test_the_watchdog(working, progress, cpu, killed_after):
    watchdog = Watchdog(300)
    verdicts = (
        second
        for second in range(1, 1000)
        if watchdog.tick(1, working=working, progress=progress * second, cpu_seconds=cpu * second)
    )
    assert next(verdicts, None) == killed_after


def test_backoff_doubles_up_to_a_limit():
    assert [backoff_seconds(streak) for streak in (1, 2, 3, 4, 10**6)] == [0, 0.5, 1, 2, 30]
