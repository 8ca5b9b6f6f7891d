"""A worker in the pool, with what the runtime keeps about it."""

from __future__ import annotations

import asyncio

from corral.engine.prompts import Prompter
from corral.engine.worker import Worker
from corral.planner.plan import Needs
from corral.runtime.slots import Slots
from corral.runtime.spec import Spec


class Resident:
    def __init__(self, spec: Spec, worker: Worker) -> None:
        self.spec = spec
        self.worker = worker
        self.prompter = Prompter(worker)
        self.slots = Slots(worker.plan.slots)
        self.batch_turn = asyncio.Semaphore(2)
        self.leases = 0
        self.retiring = False

    def serves(self, spec: Spec, needs: Needs) -> bool:
        usable = self.worker.process.alive and not self.retiring
        return usable and self.spec.loads_like(spec) and self.worker.plan.covers(needs)
