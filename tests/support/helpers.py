"""What tests of every layer share."""

import contextlib
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import filelock
import platformdirs
import psutil
import pytest

import corral
from corral.core.util.progress import silent
from corral.library.options import chat_request
from corral.store.downloads import engine_source as source

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM3 = "HuggingFaceTB/SmolLM3-3B"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
E5 = "intfloat/e5-small-v2"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
FRANCE = "What is the capital of France?"
DATA = Path(__file__).parents[1] / "data"
COMMAND = [sys.executable, "-m", "corral"]
ENDLESS = {"ignore_eos": True, "max_tokens": 3000}


def corral_cli(*arguments, stdin=b"", env=None, cwd=None):
    done = subprocess.run(
        [*COMMAND, *map(str, arguments)],
        input=stdin.encode() if isinstance(stdin, str) else stdin,
        capture_output=True,
        env=os.environ | (env or {}),
        cwd=cwd,
    )
    done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
    assert "Traceback" not in done.stderr, done.stderr
    return done


def succeeding(*arguments, **options):
    done = corral_cli(*arguments, **options)
    assert done.returncode == 0, done.stderr
    return done


def failing(*arguments, **options):
    """The message of a command that must fail."""
    done = corral_cli(*arguments, **options)
    assert done.returncode == 1, done.stderr
    return done.stderr


def program(name):
    return shutil.which(name) or pytest.skip(f"needs the program {name}")


def engine_source():
    """llama.cpp's source as the wheel has it, fetched once per machine."""
    folder = platformdirs.user_cache_path("corral-tests", ensure_exists=True)
    kept = folder / f"source-{source.VERSION}"
    with filelock.FileLock(f"{kept}.lock"):
        if not kept.exists():
            with tempfile.TemporaryDirectory(dir=folder) as work:
                source.fetch_source(Path(work), silent).rename(kept)
    return kept


def compile_library(target, code, *flags):
    target.unlink(missing_ok=True)
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-xnone", "-o", target, *flags]
    subprocess.run(command, input=code.encode(), check=True)


def copy_home(source, target):
    shutil.copytree(source / "engines", target / "engines", symlinks=True)
    shutil.copytree(source / "models", target / "models", symlinks=True, copy_function=os.link)
    return target


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def greedy(reference, prompt="Hello"):
    with corral.load(reference, slots=1, progress=False) as model:
        return model.chat(prompt, temperature=0, max_tokens=12).text


def wait_until(condition, seconds=60):
    """The deadline only turns a hang into a failure."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return result


def workers(parent=None):
    """The live engine processes below a process."""
    found = []
    for child in psutil.Process(parent).children():
        with contextlib.suppress(psutil.Error):
            if any(part.endswith(("child.py", "llama-server")) for part in child.cmdline()):
                found.append(child)
    return found


def loaded_of(model):
    handle = getattr(model, "_async", model)._handle
    return handle.runtime.pool.models[handle.spec.key]


def worker_of(model):
    return loaded_of(model).worker


def ask_engine(model, path, *body):
    """The engine's own view, to check Corral's against."""
    background_loop = getattr(model, "_async", model)._handle.background_loop
    return background_loop.block_on(worker_of(model).call(path, *body))


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@dataclass
class Server:
    process: subprocess.Popen
    url: str
    log: Path


@contextlib.contextmanager
def serving(folder, *arguments, env=None):
    log = folder / f"serve-{time.monotonic_ns()}.log"
    with log.open("wb") as output:
        process = subprocess.Popen(
            [*COMMAND, "serve", "--port", "0", *map(str, arguments)],
            stdin=subprocess.DEVNULL,
            stderr=output,
            env=os.environ | (env or {}),
        )

    def address():
        assert process.poll() is None, log.read_text()
        return re.search(r"Listening on (\S+)", log.read_text())

    try:
        yield Server(process, wait_until(address)[1], log)
    finally:
        process.terminate()
        try:
            process.wait(60)
        finally:
            process.kill()
    assert "Traceback" not in log.read_text(), log.read_text()


def rendered(model, prompt, **options):
    """The prompt that the model reads for a chat."""
    request = chat_request(prompt, options)
    handle = model._async._handle
    return handle.background_loop.block_on(handle.runtime.tokens.render(handle.spec, request))
