"""Tests a `llama-server` binary by serving a tiny model, made on the spot, as any other is."""

from __future__ import annotations

import asyncio
import sys
from dataclasses import replace
from pathlib import Path

from corral.core.errors import EngineError, InvalidRequest, Unsupported
from corral.core.util.processes import run_on_new_loop
from corral.engine.builds.engine import Engine
from corral.engine.builds.probe import identify, list_devices, read_flags, read_version
from corral.engine.builds.trial import serving
from corral.engine.builds.trial_models import write_counting_model
from corral.engine.client import slot_files
from corral.engine.process.launch import check_flags
from corral.engine.process.scratch import Scratch
from corral.planner.plan import Plan

# Not every build knows its own release, but these came with the oldest that Corral supports.
_NEWEST_FLAGS = {"--no-cache-idle-slots", "--spec-ngram-simple-size-n", "--spec-draft-n-max"}
_PROMPT, _REPLY = [1, 10], [11, 12, 13, 14]


def examine(name: str, program: Path, home: Path) -> Engine:
    """What `program` is and can do. Raises EngineError unless it serves correctly."""
    if sys.platform == "win32":
        raise Unsupported("A `llama-server` binary needs Unix sockets, so not Windows.")
    engine = Engine(
        name,
        read_version(program),
        identify(program),
        program=program,
        flags=read_flags(program),
        may_use_gpus=any(device.kind == "gpu" for device in list_devices(program)),
    )
    check_flags(engine, _NEWEST_FLAGS)
    scratch = Scratch(home / "run")
    try:
        model = write_counting_model(scratch.path / "trial.gguf")
        plan = Plan(context=256, context_limit=256, tokens=512, slots=2, batch=64, threads=1)
        has_llguidance = run_on_new_loop(asyncio.wait_for(_serve(engine, model, plan, home), 300))
    except TimeoutError:
        raise EngineError(f"{program} hung in its self-test.") from None
    except (EngineError, InvalidRequest) as error:
        cause, log = getattr(error, "cause", error), getattr(error, "log", "")
        raise EngineError(f"{program} failed its self-test. {cause}", log) from None
    finally:
        scratch.remove()
    return replace(engine, has_llguidance=has_llguidance)


async def _serve(engine: Engine, model: Path, plan: Plan, home: Path) -> bool:
    async with serving(engine, model, plan, home) as worker:
        body = {"prompt": _PROMPT, "n_predict": len(_REPLY), "temperature": 0, "id_slot": 1}
        reply = await worker.call("/completion", body | {"return_tokens": True})
        if reply.get("tokens") != _REPLY:
            raise EngineError(f"It computed {reply.get('tokens')}, not {_REPLY}.")
        if (await slot_files.held_tokens(worker, 1))[: len(_PROMPT)] != _PROMPT:
            raise EngineError("It saves slots in a format that Corral does not know.")
        # Last, since some builds without llguidance abort on this.
        try:
            grammar = '%llguidance {}\nstart: "ok"'
            reply = await worker.call("/completion", body | {"grammar": grammar})
        except (EngineError, InvalidRequest):
            return False
        return bool(reply.get("content") == "ok")
