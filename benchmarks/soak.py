"""Three keys send mixed requests over more models than there is room for. Meanwhile clients leave
or retry, workers are killed or frozen, the owner unloads and deletes, and the server is restarted:
python -m benchmarks.soak [REQUESTS]"""

import asyncio
import collections
import contextlib
import json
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

import corral
from benchmarks.tools import prepare
from corral.core.configuration.home import find_home
from corral.core.util.units import format_bytes
from corral.engine.kernels.build import Kernels
from corral.store.local import creation
from corral.store.store import Store
from tests.support.helpers import SMOL, is_gone, serving, workers
from tests.support.tiny import tiny_model

CLIENTS = 9
FAULT_EVERY, CHORE_EVERY = 40, 25
# Less than it takes to find that a worker is frozen.
RETRY_SECONDS = 1
# Each key has its replies written in a letter of its own.
LETTERS = {"owner": "x", "second": "y", "third": "z"}
# How the server ends each time. The last one must leave nothing behind.
ENDINGS = (signal.SIGKILL, signal.SIGTERM, signal.SIGTERM)
SPARE = "spare"


@dataclass
class Report:
    outcomes: collections.Counter = field(default_factory=collections.Counter)
    chores: collections.Counter = field(default_factory=collections.Counter)
    faults: int = 0
    crossings: list = field(default_factory=list)
    own_hits: int = 0
    stored: dict = field(default_factory=dict)
    lost: list = field(default_factory=list)
    waits: list = field(default_factory=list)
    server_bytes: list = field(default_factory=list)
    leftovers: list = field(default_factory=list)


def body_for(rng, models, key):
    words = rng.choice([2, 20, 200]) if rng.random() > 0.02 else 900
    body = {
        "model": rng.choice(models),
        "messages": [{"role": "user", "content": "word " * words + str(rng.random())}],
        "max_tokens": rng.choice([1, 16, 200]) if rng.random() > 0.03 else 1500,
        "stream": rng.random() < 0.6,
        "logit_bias": [[LETTERS[key], 100]],
    }
    extras = [{"stop": "e"}, {"temperature": -1}, {"logprobs": True}, {"n": 2}, {"cache": False}]
    return body | rng.choice([{}, {}, {"repeatable": True, "max_tokens": 150}, *extras])


def text_of(response):
    if not response.text.startswith(("data:", ":")):
        return "".join(choice["message"]["content"] for choice in response.json()["choices"])
    events = (json.loads(line[5:]) for line in response.text.splitlines() if line[:7] == "data: {")
    return "".join(c["delta"].get("content") or "" for event in events for c in event["choices"])


@dataclass
class Driver:
    http: httpx2.AsyncClient
    server: psutil.Process
    models: list
    rng: random.Random
    report: Report
    seen: set
    faulted: dict = field(default_factory=dict)

    def send(self, key, path, body=None, method="POST"):
        return self.http.request(method, path, json=body, headers={"x-api-key": key})

    async def ask(self, key, body, patience):
        """Each outcome but an answer needs its own cause."""
        faults_before = self.report.faults - sum(not is_gone(p) for p in self.faulted.values())
        try:
            async with asyncio.timeout(patience or 600):
                response = await self.send(key, "/v1/chat/completions", body)
        except TimeoutError:
            return "abandoned" if patience else "HUNG"
        text = response.text
        if (response.status_code == 200 and '"usage"' in text) or text.endswith("[DONE]\n\n"):
            if set(written := text_of(response)) != {LETTERS[key]}:
                self.report.crossings.append(f"{key} got the reply {written[:40]!r}")
            return "answered" if body.get("temperature") != -1 else "UNEXPLAINED: not refused"
        is_invalid = body.get("temperature") == -1 and "temperature" in text
        if is_invalid or (body["model"] == SPARE and response.status_code == 404):
            return "refused"
        # Killed, frozen in mid-reply, or frozen as it loaded.
        causes = ("SIGKILL", "hung", "neither computed", "was lost")
        if self.report.faults > faults_before and any(cause in text for cause in causes):
            return "failed"
        return f"UNEXPLAINED {response.status_code} {text[-200:]}"

    async def retry(self, key, body):
        """Gives up early and asks again, as apps with a timeout do. That must not hide a hang."""
        deadline = time.monotonic() + 600
        while (outcome := await self.ask(key, body, RETRY_SECONDS)) == "abandoned":
            if time.monotonic() > deadline:
                return "HUNG"
        return outcome

    async def run_client(self, key, numbers, retries):
        rng, report = self.rng, self.report
        for number in numbers:
            self.seen.update(alive := workers(self.server.pid))
            if number % FAULT_EVERY == FAULT_EVERY // 2 and alive:
                report.faults += 1
                victim = rng.choice(alive)
                self.faulted[victim.pid] = victim
                with contextlib.suppress(psutil.Error):
                    victim.send_signal((signal.SIGKILL, signal.SIGSTOP)[report.faults % 2])
            if number % CHORE_EVERY == 0:
                await self.do_chore(number // CHORE_EVERY)
            if number % 10 == 0:
                await self.check_privacy(key)
            patience = rng.uniform(0.001, 0.2) if rng.random() < 0.15 else None
            body = body_for(rng, [self.models[0], *self.models, SPARE], key)
            if retries:
                body["max_tokens"] = min(body["max_tokens"], 4)
            asking = self.retry(key, body) if retries else self.ask(key, body, patience)
            outcome = await asking
            report.outcomes[outcome] += 1

    async def do_chore(self, number):
        name, path, body, method = [
            ("copies", "/api/copy", {"source": self.models[-1], "destination": SPARE}, "POST"),
            ("unloads", "/models/unload", {"model": self.rng.choice(self.models)}, "POST"),
            ("deletes", "/api/delete", {"model": SPARE}, "DELETE"),
        ][number % 3]
        if (await self.send("second", path, body, method)).status_code != 403:
            self.report.crossings.append(f"The second key {name}.")
        self.report.chores[name] += (await self.send("owner", path, body, method)).is_success

    async def check_privacy(self, key):
        """One key sends a secret twice, and then another key sends the same."""
        other, report = self.rng.choice(sorted(LETTERS.keys() - {key})), self.report
        secret = f"{self.rng.getrandbits(64):x} " + "a secret " * 40
        body, counts = {"model": self.models[0], "prompt": secret, "max_tokens": 1}, []
        for sender in (key, key, other):
            usage = (await self.send(sender, "/v1/completions", body)).json().get("usage")
            counts.append(usage["prompt_tokens_details"]["cached_tokens"] if usage else 0)
        report.own_hits += counts[1] > 40
        if counts[2] > 8:
            report.crossings.append(f"{other} found {counts[2]} tokens of {key}'s prompt")
        body = {"model": self.models[0], "input": secret[:16], "max_output_tokens": 1}
        if (made := (await self.send(key, "/v1/responses", body)).json()).get("store"):
            report.stored[made["id"]] = key, made

    async def check_stored(self):
        for own_id, (owner, made) in self.report.stored.items():
            for key in LETTERS:
                found = await self.send(key, f"/v1/responses/{own_id}", method="GET")
                if key == owner and found.json() != made:
                    self.report.lost.append(own_id)
                elif key != owner and found.status_code != 404:
                    self.report.crossings.append(f"{key} found a response of {owner}'s")

    async def time_newcomers(self):
        """A wait counts if one worker of the first model, with no fault, was there throughout."""

        async def worker():
            loaded = (await self.send("owner", "/_corral/status", method="GET")).json()["loaded"]
            return next((each["pid"] for each in loaded if each["model"] == self.models[0]), None)

        while True:
            body = {"model": self.models[0], "prompt": "Hi", "max_tokens": 1}
            before, started = await worker(), time.monotonic()
            await self.send(self.rng.choice([*LETTERS]), "/v1/completions", body)
            seconds = time.monotonic() - started
            if before and before == await worker() and before not in self.faulted:
                self.report.waits.append(seconds)
            await asyncio.sleep(0.5)


async def drive(server, models, numbers, rng, report, seen):
    async with httpx2.AsyncClient(base_url=server.url, timeout=None) as http:
        driver = Driver(http, psutil.Process(server.process.pid), models, rng, report, seen)
        timing, keys = asyncio.create_task(driver.time_newcomers()), [*LETTERS] * CLIENTS
        await asyncio.gather(
            *(driver.run_client(keys[at], numbers, at < 3) for at in range(CLIENTS))
        )
        assert timing.cancel(), timing.exception()
        report.server_bytes.append(driver.server.memory_info().rss)
        await driver.check_stored()


def soak(folder, count, seed=0, trained=()):
    """One-token requests go to the first of the `trained` models, or else to a tiny one."""
    report, home, rng, seen = Report(), folder / "home", random.Random(seed), set()
    with tempfile.TemporaryDirectory() as sockets:
        env = {"CORRAL_HOME": str(home), "CORRAL_NATIVE": "off", "TMPDIR": sockets}
        if Kernels(find_home()).library:
            shutil.copytree(find_home() / "engines", home / "engines", symlinks=True)
            del env["CORRAL_NATIVE"]
        files = {name: corral.pull(name).path for name in trained}
        files |= {kind: tiny_model(folder, kind) for kind in ("llama", "gemma3", "hybrid")}
        store = Store(home)
        for name, path in files.items():
            creation.create(store, name, store.get(str(path)))
        env |= {"CORRAL_MAX_MODELS": str(len(files) - 1), "CORRAL_STALL_TIMEOUT": "20"}
        env["CORRAL_API_KEY"] = ",".join(LETTERS)
        for at, ending in enumerate(ENDINGS):
            numbers = iter(range(count * at // len(ENDINGS), count * (at + 1) // len(ENDINGS)))
            with serving(folder, env=env) as server:
                asyncio.run(drive(server, [*files], numbers, rng, report, seen))
                server.process.send_signal(ending)
                server.process.wait()
        report.leftovers = [worker for worker in seen if not is_gone(worker)]
        report.leftovers += [*Path(sockets).iterdir(), *home.glob("run/corral-*")]
    return report


def main():
    prepare()
    with tempfile.TemporaryDirectory() as folder:
        report = soak(Path(folder), int(sys.argv[1]) if sys.argv[1:] else 2000, trained=[SMOL])
    print(f"{report.faults} workers killed or frozen; the owner's {dict(report.chores)}")
    print(f"Requests: {dict(report.outcomes)}")
    print(f"Crossed keys: {report.crossings or 'nothing'}; own cache hits: {report.own_hits}")
    print(f"Stored responses: {len(report.stored)}, of which {len(set(report.lost))} were lost")
    print(f"Longest wait of {len(report.waits)} one-token requests: {max(report.waits):.1f} s")
    print("Server memory before each end:", *map(format_bytes, report.server_bytes), sep="  ")
    print("Left over:", report.leftovers or "nothing")
    is_explained = report.outcomes.keys() <= {"answered", "abandoned", "refused", "failed"}
    sys.exit(
        not is_explained
        or bool(report.crossings or report.lost or report.leftovers or max(report.waits) > 10)
    )


if __name__ == "__main__":
    main()
