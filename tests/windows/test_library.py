import ctypes
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import corral
from corral.planner.hybrid_cpus import _core_records, on_windows
from tests.support.helpers import FRANCE, MINILM, SMOL, wait_until, worker_of
from tests.support.mcp_servers import config_file

GREEDY = {"temperature": 0, "max_tokens": 9}
PIPES = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
NOTEBOOK = f"""
import asyncio, corral
asyncio.set_event_loop_policy(asyncio.WindowsSelectorEventLoopPolicy())
async def cell():
    async with corral.aload({SMOL!r}) as model:
        print((await model.chat({FRANCE!r}, **{GREEDY})).text)
    print(corral.load({SMOL!r}).chat("Hi", schema={{"const": 7}}).parsed)
asyncio.run(cell())
"""
# It says who its worker is as soon as that exists, and so before it reads its input again.
ORPHANING = f"""
import corral, psutil, time
from corral.engine.process.process import Process
async def stuck(self, *_):
    psutil.Process(self.pid).suspend()
    print(self.pid, flush=True)
    time.sleep(600)
Process._load = stuck
corral.load({SMOL!r})
"""


def test_no_thread_is_refused_as_it_wakes_an_event_loop():
    """If this fails, site/sitecustomize.py is not in use, and any other test may hang."""
    reader, writer = socket.socketpair()
    with reader, writer, ThreadPoolExecutor(4) as threads:
        writer.setblocking(False)
        assert sum(threads.map(writer.send, [b"\0"] * 2000)) == 2000


def test_under_a_notebooks_selector_loop():
    done = subprocess.run([sys.executable, "-c", NOTEBOOK], text=True, **PIPES)
    assert done.stdout.split()[-2:] == ["Paris.", "7"], done.stderr


def test_the_prefix_cache_outlasts_a_restart():
    prompt = "The quick brown fox jumps over the lazy dog. " * 40
    with corral.load(SMOL) as model:
        first = model.chat(prompt, **GREEDY)
    with corral.load(SMOL) as model:
        second = model.chat(prompt, **GREEDY)
    assert (second.text, second.usage.cached_tokens > 400) == (first.text, True)


def test_a_worker_that_is_killed_or_crashes_is_named_and_replaced():
    with corral.load(SMOL) as model:
        for status, words in ((1, "status 1"), (0xC0000005, "an access violation")):
            chunks = model.stream("Count", ignore_eos=True, max_tokens=3000)
            next(chunks)
            system = ctypes.windll.kernel32
            handle = system.OpenProcess(1, False, worker_of(model).process.pid)
            system.TerminateProcess(handle, ctypes.c_uint32(status))
            with pytest.raises(corral.EngineError, match=words):
                list(chunks)
            assert "Paris" in model.chat(FRANCE, **GREEDY).text


def test_a_parent_that_dies_leaves_no_worker():
    with subprocess.Popen([sys.executable, "-c", ORPHANING], **PIPES) as parent:
        worker = psutil.Process(int(parent.stdout.readline()))
        parent.kill()
        wait_until(lambda: not worker.is_running(), 20)


def test_an_embedder_and_a_small_quantisation_are_converted():
    with corral.load(MINILM) as model:
        cat, kitten, tax = model.embed(["A cat", "A kitten", "Income tax"])
    assert cat @ kitten > cat @ tax + 0.3
    with pytest.raises(corral.InvalidModel, match="Q8_0, F16 and Q4_0"):
        corral.pull(f"{SMOL}:Q4_K_M")
    with corral.load(f"{SMOL}:Q4_0") as model:
        assert "Paris" in model.chat(FRANCE, **GREEDY).text


def test_an_mcp_servers_tool(folder):
    with corral.mcp_tools(config_file(folder)) as tools, corral.load(SMOL) as model:
        reply = model.act("Go.", tools=tools[1:2], tool_choice="whoami", **GREEDY)
    pid = int(reply.messages[2]["content"].split()[1])
    wait_until(lambda: not psutil.pid_exists(pid), 20)


def test_windows_own_list_of_cores_is_read():
    assert 0 < on_windows(_core_records()) <= psutil.cpu_count()
