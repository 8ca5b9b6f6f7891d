import asyncio

import pytest

from corral.core.configuration.config import Config
from corral.runtime.runtime import Runtime
from tests.runtime.traffic import LONGEST, Client
from tests.support import gguf_files
from tests.support.tiny import tiny_model


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    def long(folder):
        numbers = {"llama.context_length": LONGEST}
        return gguf_files.edited(tiny_model(folder, "llama"), folder / "m.gguf", numbers=numbers)

    return [long(tmp_path_factory.mktemp("tiny")) for _ in range(2)]


@pytest.fixture
def scene(own_home, paths):
    """Runs a coroutine function with a client of a new runtime. The deadline turns a hang into a
    failure."""

    def run(test, **flags):
        async def main():
            runtime = Runtime(Config(flags=flags), bounded=True)
            try:
                await asyncio.wait_for(test(Client(runtime, paths)), 90)
            finally:
                await runtime.close()

        asyncio.run(main())

    return run
