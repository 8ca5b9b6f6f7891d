"""One worker's slots, with the parts that schedule, fill and empty them."""

from __future__ import annotations

from collections.abc import Callable

from corral.engine.client.prompts import Prompter
from corral.engine.client.worker import Worker
from corral.runtime.cache.costs import Costs
from corral.runtime.cache.drafts import Drafts
from corral.runtime.cache.prefill import Prefiller
from corral.runtime.cache.prefix_cache import PrefixCache
from corral.runtime.cache.scheduler import Scheduler
from corral.runtime.cache.scoring import Scorer
from corral.runtime.cache.slots import Slot, choose
from corral.runtime.cache.snapshots import Snapshots
from corral.runtime.cache.swapping import Swapping
from corral.runtime.models.spec import Spec


class KvCache:
    """`arriving` counts the requests that have the worker and no ticket yet."""

    def __init__(
        self,
        spec: Spec,
        worker: Worker,
        prompter: Prompter,
        disk: PrefixCache,
        arriving: Callable[[], int],
    ) -> None:
        plan = worker.plan
        self.costs = costs = Costs(plan.state_size)
        drafts = Drafts(worker)
        self.slots = [Slot(number, worker, costs, drafts) for number in range(plan.slots)]
        self.scheduler = Scheduler(
            self.slots, plan.tokens, lambda idle, prompt: choose(idle, prompt, costs.few_tokens)
        )
        self.snapshots = Snapshots(spec, worker, disk, costs)
        self._swapping = Swapping(plan, self.scheduler, self.snapshots, costs)
        self.prefiller = Prefiller(
            worker,
            prompter,
            self.slots,
            self.scheduler,
            self.snapshots,
            self._swapping,
            costs,
            drafts,
            arriving,
        )
        self.scorer = Scorer(self.prefiller)

    async def save_while(self, is_quiet: Callable[[], bool]) -> None:
        await self._swapping.save_idle(is_quiet)
        self.snapshots.write_behind(is_quiet)

    async def save_all(self) -> None:
        """Before the worker stops."""
        await self._swapping.save_idle(lambda: True, closing=True)
        await self.snapshots.settle()
