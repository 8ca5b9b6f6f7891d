"""What the library, the command line and the server all call. It runs on one event loop."""

from __future__ import annotations

from contextlib import aclosing
from functools import partial

from corral.core.configuration.config import Config
from corral.core.types.events import Emit
from corral.core.types.request import Request
from corral.engine.builds import forecast
from corral.engine.builds.engines import Engines
from corral.engine.process.launch import Files
from corral.planner.plan import Plan
from corral.runtime.cache.prefix_cache import PrefixCache
from corral.runtime.models.models import Models
from corral.runtime.models.sizing import Sizing
from corral.runtime.models.spec import Spec
from corral.runtime.reply.chat_turn import write_turn
from corral.runtime.reply.decode import decode
from corral.runtime.reply.output import Output
from corral.runtime.reply.replies import write_replies
from corral.runtime.reply.slot_holder import SlotHolder
from corral.runtime.reply.step import Step, render
from corral.runtime.reply.turn import Turn
from corral.runtime.request.admission import AdmissionControl
from corral.runtime.request.checks import check_request
from corral.runtime.request.prepare import Job, prepare
from corral.runtime.tokens import Tokens
from corral.runtime.vectors.vectors import Vectors
from corral.runtime.workers.lease import WorkerLease
from corral.runtime.workers.loader import Loader
from corral.runtime.workers.pool import Pool
from corral.runtime.workers.status import PoolStatus
from corral.store.store import Store


class Runtime:
    """With `bounded`, requests beyond `max_queue` are refused, and so are those for a huge
    answer. A program's own just wait."""

    def __init__(self, config: Config, *, bounded: bool = False) -> None:
        self.config, home, settings = config, config.home, config.settings
        self.engines = Engines(home, settings)
        self.store = Store(home, settings, partial(forecast.drafts_with_images, self.engines))
        self.cache = PrefixCache(home, settings.cache_size)
        self.sizing = Sizing(config, self.store, self.engines)
        self._loader = Loader(settings, self.store, self.engines, self.cache)
        self.pool = Pool(self._loader, settings.max_models)
        self.admissions = AdmissionControl(
            self.pool, self.store, settings.max_queue if bounded else None
        )
        self.models = Models(
            config, self.store, self.sizing, self._loader, self.pool, self.admissions
        )
        self.tokens = Tokens(self.pool, self.admissions, settings)
        self.vectors = Vectors(self.pool, self.admissions)

    async def generate(self, spec: Spec, request: Request, emit: Emit) -> None:
        """The main path. It passes each event to `emit`, and cancelling it stops the work."""
        check_request(request)
        with self.admissions.admit(spec, request.n) as admission:
            job = await prepare(spec, await self.pool.files(spec), request, self.config.settings)
            await write_replies(self.pool, job, admission.counting(emit), self._write_reply)

    async def _write_reply(self, job: Job, output: Output) -> None:
        async with (
            WorkerLease(self.pool, job.spec) as lease,
            aclosing(SlotHolder(job, output)) as slots,
        ):

            async def run(step: Step | None) -> None:
                while step:
                    rendered = await render(job, step, lease.model, output)
                    if slot := await slots.take(lease.model, rendered.prompt, rendered.room):
                        await slot.prefill(rendered.prompt)
                        step = await decode(slot, rendered)
                    else:
                        await lease.replace(rendered.context)

            reason = await write_turn(Turn(job, lease, output, run))
        await output.finish(reason, lease.load_seconds)

    def status(self) -> PoolStatus:
        return self.pool.status()

    async def files(self, spec: Spec) -> Files:
        """The model's checked files, with no need to load it."""
        return await self.pool.files(spec)

    async def release(self, spec: Spec) -> None:
        """Like `unload`, for one use of the model."""
        await self.pool.unload(lambda other: other.label == spec.label)

    async def load(self, spec: Spec) -> Plan:
        with self.admissions.admit(spec):
            async with self.pool.lease(spec) as loaded:
                return loaded.worker.plan

    async def unload(self, name: str) -> None:
        """Stop the model's workers, once their requests have finished."""
        await self.pool.unload(lambda spec: spec.name == name)

    async def close(self, drain_seconds: float = 0) -> None:
        """Refuse new work, give what runs `drain_seconds` to finish, then stop the workers."""
        await self.admissions.close(drain_seconds)
        await self.pool.close()
        await self._loader.close()
