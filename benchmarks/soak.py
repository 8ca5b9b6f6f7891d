"""Mixed requests over three models with room for two, while clients leave or retry and workers
are killed or frozen: python -m benchmarks.soak [REQUESTS]"""

import asyncio
import collections
import contextlib
import random
import shutil
import signal
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

import httpx2
import psutil

from corral.core.home import find_home
from corral.core.units import format_bytes
from corral.engine.kernels.build import Kernels
from tests.helpers import corral_cli, is_gone, serving, workers
from tests.store.hub_server import Hub
from tests.tiny import tiny_model

CLIENTS = 8
FAULT_EVERY = 40
# Less than it takes to find that a worker is frozen.
RETRY_SECONDS = 1


@dataclass
class Report:
    outcomes: collections.Counter = field(default_factory=collections.Counter)
    faults: int = 0
    server_bytes: list = field(default_factory=list)
    leftovers: list = field(default_factory=list)


def body_for(rng, models):
    words = rng.choice([2, 20, 200]) if rng.random() > 0.02 else 900
    body = {
        "model": rng.choice(models),
        "messages": [{"role": "user", "content": "word " * words + str(rng.random())}],
        "max_tokens": rng.choice([1, 16, 200]),
        "stream": rng.random() < 0.6,
    }
    return body | rng.choice(
        [
            {},
            {},
            {"ignore_eos": True},
            {"stop": "e"},
            {"temperature": -1},
            {"logprobs": True},
            {"n": 2},
        ]
    )


async def ask(client, body, patience):
    try:
        async with asyncio.timeout(patience or 300):
            response = await client.post("/v1/chat/completions", json=body)
    except TimeoutError:
        return "abandoned" if patience else "HUNG"
    if (response.status_code == 200 and '"usage"' in response.text) or response.text.endswith(
        "[DONE]\n\n"
    ):
        return "answered"
    if "temperature" in response.text:
        return "refused"
    # Killed, frozen in mid-reply, or frozen as it loaded.
    if any(cause in response.text for cause in ("SIGKILL", "hung", "neither computed")):
        return "failed"
    return f"UNEXPLAINED {response.status_code} {response.text[-200:]}"


async def retry(client, body):
    """Gives up early and asks again, as apps with a timeout do. That must not shelter a hang."""
    deadline = time.monotonic() + 300
    while (outcome := await ask(client, body, RETRY_SECONDS)) == "abandoned":
        if time.monotonic() > deadline:
            return "HUNG"
    return outcome


async def drive(server, models, count, seed, report):
    rng, numbers, seen = random.Random(seed), iter(range(count)), set()
    process = psutil.Process(server.process.pid)

    async def client_loop(client, retries):
        for number in numbers:
            seen.update(alive := workers(process.pid))
            if number % FAULT_EVERY == FAULT_EVERY // 2 and alive:
                report.faults += 1
                with contextlib.suppress(psutil.Error):
                    rng.choice(alive).send_signal(
                        (signal.SIGKILL, signal.SIGSTOP)[report.faults % 2]
                    )
            if number % (count // 10) == 0:
                report.server_bytes.append(process.memory_info().rss)
            patience = rng.uniform(0.001, 0.2) if rng.random() < 0.15 else None
            body = body_for(rng, models)
            if retries:
                body["max_tokens"] = min(body["max_tokens"], 16)
            report.outcomes[
                await (retry(client, body) if retries else ask(client, body, patience))
            ] += 1

    async with httpx2.AsyncClient(base_url=server.url, timeout=None) as client:
        await asyncio.gather(*(client_loop(client, at % 3 == 0) for at in range(CLIENTS)))
    return seen


def soak(folder, count, seed=0):
    report, home = Report(), folder / "home"
    with tempfile.TemporaryDirectory() as sockets:
        env = {"CORRAL_HOME": str(home), "CORRAL_NATIVE": "off", "TMPDIR": sockets}
        if Kernels(find_home()).library:
            shutil.copytree(find_home() / "engines", home / "engines", symlinks=True)
            del env["CORRAL_NATIVE"]
        models, hub = ["tiny/llama", "tiny/gemma3", "tiny/hybrid"], Hub()
        source = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(folder / "hub"), "HF_TOKEN": "none"}
        for name in models:
            hub.publish(name, {"model.gguf": tiny_model(folder, Path(name).name).read_bytes()})
            done = corral_cli("pull", name, env=env | source)
            assert done.returncode == 0, done.stderr
        hub.stop()
        limits = {"CORRAL_MAX_MODELS": "2", "CORRAL_STALL_TIMEOUT": "20"}
        with serving(folder, env=env | limits) as server:
            seen = asyncio.run(drive(server, models, count, seed, report))
        report.leftovers = [worker for worker in seen if not is_gone(worker)]
        report.leftovers += [*Path(sockets).iterdir(), *home.glob("run/corral-*")]
    return report


def main():
    with tempfile.TemporaryDirectory() as folder:
        report = soak(Path(folder), int(sys.argv[1]) if sys.argv[1:] else 2000)
    print(f"{report.faults} workers killed or frozen; requests: {dict(report.outcomes)}")
    print("Server memory by tenth:", *map(format_bytes, report.server_bytes), sep="  ")
    print("Left over:", report.leftovers or "nothing")


if __name__ == "__main__":
    main()
