"""Starts and stops each product under test. All are spoken to through OpenAI's API."""

import asyncio
import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from dataclasses import dataclass

import psutil

from benchmarks import tools
from corral.core.configuration.home import find_home
from corral.engine.client.http_client import HttpClient, Refused
from corral.engine.process.usage import cpu_seconds, family_of
from corral.planner.cores import usable_cores
from tests.support.helpers import MINILM


@dataclass
class Answer:
    text: str = ""
    tokens: int = 0
    first_token_seconds: float | None = None


class Product:
    """Holds one model at a time. `files` has the GGUF files of the models `chat` and `embed`."""

    name = ""

    def __init__(self, files, folder):
        self.files, self.folder = files, folder
        self.process = None
        folder.mkdir()

    def command(self):
        raise NotImplementedError

    def environment(self):
        return {}

    def model_name(self, role):
        return role

    async def start(self):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        command = [str(part) for part in self.command()]
        env = os.environ | {name: str(value) for name, value in self.environment().items()}
        with (self.folder / "log").open("wb") as log:
            self.process = subprocess.Popen(command, env=env, stdout=log, stderr=log)
        self.wire = HttpClient(("127.0.0.1", self.port), "none")
        while not await self._is_up():
            assert self.process.poll() is None, (self.folder / "log").read_text()
            await asyncio.sleep(0.02)

    def stop(self):
        if self.process and self.process.poll() is None:
            children = psutil.Process(self.process.pid).children()
            self.process.terminate()
            self.process.wait()
            for child in psutil.wait_procs(children, timeout=5)[1]:
                child.kill()
        self.process = None

    async def prepare(self, role):
        """Be ready for a request to that model, which loads it if need be."""
        if not self.process:
            await self.start()

    async def chat(self, messages, max_tokens, *, temperature=0.8, **options):
        await self.prepare("chat")
        body = {
            "model": self.model_name("chat"),
            "messages": messages,
            "max_tokens": max_tokens,
            "temperature": temperature,
            "top_p": 0.95,
            "stream": True,
            "stream_options": {"include_usage": True},
            **options,
        }
        answer, start = Answer(), time.perf_counter()

        def listen(event):
            for choice in event["choices"]:
                text, ending = choice["delta"].get("content") or "", choice.get("finish_reason")
                if (text or ending) and answer.first_token_seconds is None:
                    answer.first_token_seconds = time.perf_counter() - start
                answer.text += text
                # llama-cpp-python reports no usage in a stream.
                answer.tokens = max_tokens if ending == "length" else answer.tokens + bool(text)
            if usage := event.get("usage"):
                answer.tokens = usage["completion_tokens"]
            return True

        await self.wire.call("/v1/chat/completions", body, listen)
        assert answer.first_token_seconds, f"{self.name} gave no reply"
        return answer

    async def embed(self, texts):
        await self.prepare("embed")
        body = {"model": self.model_name("embed"), "input": texts}
        assert len((await self.wire.call("/v1/embeddings", body))["data"]) == len(texts)

    async def settle(self):
        """Wait until it has done what it does behind a request's back, which must not be timed as
        another product's work."""

    async def _is_up(self):
        with contextlib.suppress(OSError, Refused):
            return await self.wire.call("/v1/models")


class Corral(Product):
    name = "Corral"

    def __init__(self, files, folder):
        super().__init__(files, folder)
        shutil.copytree(find_home() / "engines", folder / "engines", symlinks=True)
        (folder / "models").symlink_to(find_home() / "models")

    def command(self):
        arguments = ["serve", "--port", self.port, "--model", self.files["chat"]]
        return [sys.executable, "-m", "corral", *arguments]

    def environment(self):
        return {"CORRAL_HOME": self.folder, "CORRAL_MAX_MODELS": 1}

    def model_name(self, role):
        return MINILM if role == "embed" else None

    async def settle(self):
        # It saves its slots a second after the last request.
        await asyncio.sleep(1.3)
        before = -1
        while (used := cpu_seconds(family_of(self.process.pid))) > before + 0.05:
            before = used
            await asyncio.sleep(0.4)
        os.sync()


class LlamaServer(Product):
    """A swap replaces its process, as its own router mode would, without that mode's proxy."""

    name = "llama-server"
    role = "chat"
    program = None

    def command(self):
        program = self.program or tools.native("llama-server")
        mode = ["--embedding"] * (self.role == "embed")
        return [program, "--model", self.files[self.role], "--port", self.port, *mode]

    async def prepare(self, role):
        if role != self.role:
            self.stop()
            self.role = role
        await super().prepare(role)


class TunedLlamaServer(LlamaServer):
    name = "llama-server, tuned"

    def command(self):
        flags = "--parallel 8 --no-kv-unified --flash-attn on"
        if self.role == "chat":
            flags += " --ctx-size 32768 --spec-type ngram-simple"
            flags += " --spec-ngram-simple-size-n 4 --spec-ngram-simple-size-m 16"
        return [*super().command(), *flags.split()]


def other_server(name, program):
    """Any other program that takes `llama-server`'s flags, with its own defaults."""
    return type(name, (LlamaServer,), {"name": name, "program": program})


class Ollama(Product):
    name = "Ollama"

    def command(self):
        return [tools.ollama(), "serve"]

    def environment(self):
        return {
            "HOME": str(self.folder),
            "OLLAMA_HOST": f"127.0.0.1:{self.port}",
            "OLLAMA_MODELS": str(self.folder / "models"),
            "OLLAMA_MAX_LOADED_MODELS": "1",
            "OLLAMA_NO_CLOUD": "1",
        }

    async def start(self):
        await super().start()
        for role, path in self.files.items():
            if not (modelfile := self.folder / f"{role}.Modelfile").exists():
                modelfile.write_text(f"FROM {path}\n")
                create = [tools.ollama(), "create", role, "--file", modelfile]
                env = os.environ | self.environment()
                subprocess.run(create, env=env, check=True, capture_output=True)


class Bindings(Product):
    """Its defaults would use half of the cores, keep all logits, and cut a stream whenever another
    request arrives."""

    name = "llama-cpp-python"

    def command(self):
        shared = {"n_threads": usable_cores(), "logits_all": False}
        models = [
            {"model": str(path), "model_alias": role, "embedding": role == "embed", **shared}
            for role, path in self.files.items()
        ]
        server = {"host": "127.0.0.1", "port": self.port, "interrupt_requests": False}
        config = self.folder / "config.json"
        config.write_text(json.dumps(server | {"models": models}))
        return [tools.python_with_bindings(), "-m", "llama_cpp.server", "--config_file", config]


BASELINE = LlamaServer
PRODUCTS = (Corral, LlamaServer, TunedLlamaServer, Ollama, Bindings)
