import concurrent.futures
import gc
import os
import signal
import stat
import subprocess
import sys
from pathlib import Path

import gguf
import psutil
import pytest

import corral
from corral.engine.client.http_client import HttpClient, Refused
from corral.engine.process import scratch
from tests.support.gguf_files import finish
from tests.support.helpers import ENDLESS, FRANCE, SMOL, is_gone, wait_until, worker_of, workers


@pytest.fixture
def model(own_home):
    with corral.load(SMOL, slots=1) as loaded:
        yield loaded


def test_the_socket_is_private_and_goes_with_the_worker(model):
    process = worker_of(model).process
    socket, child = Path(process.http._address), psutil.Process(process.pid)
    assert stat.S_IMODE(socket.parent.stat().st_mode) == 0o700
    with pytest.raises(Refused, match="API Key"):
        model._wait(HttpClient(str(socket), "guess").call("/props"))
    model.close()
    assert is_gone(child)
    assert not socket.parent.exists()
    with pytest.raises(corral.Unavailable, match="closed"):
        model.chat("Hi")


def test_a_worker_dies_with_its_killed_parent_even_when_stopped(home):
    script = f"import corral; m = corral.load({SMOL!r}, slots=1); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as parent:
        parent.stdout.readline()
        (child,) = workers(parent.pid)
        child.suspend()
        parent.kill()
    wait_until(lambda: is_gone(child))


def test_a_dead_owners_folder_is_swept_and_a_live_ones_is_not(tmp_path):
    live, unused, used = (scratch.Scratch(tmp_path) for _ in range(3))
    (used.path / "log").touch()
    for folder in (unused, used):
        folder._lock.release()
    starting, never_locked = tmp_path / "corral-worker-new", tmp_path / "corral-worker-old"
    for path in (starting, never_locked):
        path.mkdir()
        (path / "owner.lock").touch()
    for path in (live.path, never_locked):
        os.utime(path, (0, 0))
    scratch.sweep(tmp_path)
    assert set(tmp_path.iterdir()) == {live.path, starting}


def test_a_crash_names_its_cause_and_the_next_request_gets_a_new_worker(model):
    stream = model.stream("Tell a story", **ENDLESS)
    next(stream)
    os.kill(worker_of(model).process.pid, signal.SIGSEGV)
    with pytest.raises(corral.EngineError, match="SIGSEGV"):
        list(stream)
    assert "Paris" in model.chat(FRANCE, temperature=0, max_tokens=8).text


def test_a_failed_load_gives_the_cause_and_the_log(own_home, tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "future.gguf", "architecture-of-the-future")
    for key in ("block_count", "context_length", "embedding_length", "attention.head_count"):
        writer.add_uint32(f"{writer.arch}.{key}", 64)
    finish(writer)
    before = workers()
    with pytest.raises(corral.EngineError) as caught:
        corral.load(tmp_path / "future.gguf")
    assert "architecture-of-the-future" in caught.value.cause
    assert "failed to load model" in caught.value.log
    assert workers() == before


def test_a_template_that_does_not_parse_is_refused(own_home):
    with pytest.raises(corral.CorralError, match="template"):
        corral.load(SMOL, slots=1, template="{% for %}")


def test_closing_drains_other_threads(model):
    stream = model.stream("Tell a story", ignore_eos=True, max_tokens=40)
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        thread.submit(next, stream).result()
        model.close()
        assert thread.submit(list, stream).result()[-1].usage.completion_tokens == 40


def test_closing_ends_the_rest_on_a_deadline(own_home, monkeypatch):
    monkeypatch.setenv("CORRAL_DRAIN_TIMEOUT", "50ms")
    model = corral.load(SMOL, slots=1)
    stream = model.stream("Tell a story", **ENDLESS)
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        thread.submit(next, stream).result()
        model.close()
        with pytest.raises(corral.Unavailable, match="closed in mid-reply"):
            thread.submit(list, stream).result()


def test_two_holders_share_a_worker_until_the_last_is_dropped(own_home):
    first, second = corral.load(SMOL, slots=1), corral.load(SMOL, slots=1)
    assert worker_of(first) is worker_of(second)
    child = psutil.Process(worker_of(first).process.pid)
    first.close()
    assert second.tokenize("hi")
    assert not is_gone(child)
    del second
    gc.collect()
    wait_until(lambda: is_gone(child))
