"""A client of the runtime. Its streams are endless: they run until the test closes them."""

import asyncio
import contextlib

from corral.core.types.events import Chunk
from corral.core.types.reply import collect
from corral.library.options import completion_request

# Never at the edge of its context in the time of a test.
LONGEST = 2**17
X = {3 + ord("x"): 100}


class Client:
    def __init__(self, runtime, paths):
        self.runtime, self.pool, self.paths = runtime, runtime.pool, paths

    def spec(self, number=0, options=None, **settings):
        model = self.runtime.store.get(str(self.paths[number]))
        return self.runtime.models.spec_for(model, settings, apart=False, options=options)

    def loaded(self, spec):
        return self.pool.models[spec.key]

    async def ask(self, spec, prompt="a", events=None, **options):
        events = [] if events is None else events
        options = {"max_tokens": 4, "ignore_eos": True} | options
        await self.runtime.generate(spec, completion_request(prompt, options), events.append)
        return collect(events)[0]

    @contextlib.asynccontextmanager
    async def stream(self, spec, **options):
        """It must still be running at the end, with nothing lost or repeated."""
        events = []
        options = {"max_tokens": None, "logit_bias": X} | options
        task = asyncio.create_task(self.ask(spec, "stream", events, **options))
        await until(lambda: len(events) > 1 or task.done())
        try:
            yield
            count = len(events)
            await until(lambda: len(events) > count + 20 or task.done())
            assert not task.done(), task.result()
            assert {event.text for event in events if isinstance(event, Chunk)} <= {"x", ""}
        finally:
            task.cancel()
            await asyncio.wait([task])


async def until(condition):
    while not condition():
        await asyncio.sleep(0.005)
