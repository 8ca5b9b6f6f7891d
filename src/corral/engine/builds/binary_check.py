"""Tests a `llama-server` binary by serving a tiny model, made on the spot, as any other is."""

from __future__ import annotations

import asyncio
import sys
from dataclasses import replace
from pathlib import Path

from corral.core.errors import EngineError, InvalidRequest, Unsupported
from corral.core.settings import LoadSettings
from corral.engine.builds.engine import Engine
from corral.engine.builds.probe import identify, list_devices, read_flags, read_version
from corral.engine.client import slot_files
from corral.engine.client.worker import Worker
from corral.engine.process.launch import Files, Launch
from corral.engine.process.scratch import Scratch
from corral.gguf.header import read_header
from corral.planner.plan import Plan

_WIDTH = 64
_TOKENS = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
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
    scratch = Scratch(home / "run")
    try:
        model = _write_counting_model(scratch.path / "trial.gguf")
        plan = Plan(context=256, context_limit=256, tokens=512, slots=2, batch=64, threads=1)
        launch = Launch(Files(model, read_header(model)), LoadSettings(), plan)
        has_llguidance = asyncio.run(asyncio.wait_for(_serve(engine, launch, home), 300))
    except TimeoutError:
        raise EngineError(f"{program} hung in its self-test.") from None
    except (EngineError, InvalidRequest) as error:
        cause, log = getattr(error, "cause", error), getattr(error, "log", "")
        raise EngineError(f"{program} failed its self-test. {cause}", log) from None
    finally:
        scratch.remove()
    return replace(engine, has_llguidance=has_llguidance)


async def _serve(engine: Engine, launch: Launch, home: Path) -> bool:
    worker = await Worker.start(engine, launch, home)
    try:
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
    finally:
        await worker.process.stop()


def _write_counting_model(path: Path) -> Path:
    """After each token it predicts the next in the vocabulary, by a wide margin."""
    import gguf
    import numpy as np

    random = np.random.default_rng(0)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(256)
    writer.add_embedding_length(_WIDTH)
    writer.add_feed_forward_length(_WIDTH)
    writer.add_block_count(1)
    writer.add_head_count(1)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(_TOKENS)
    writer.add_token_scores([0.0] * len(_TOKENS))
    writer.add_token_types([gguf.TokenType.CONTROL] * 3 + [gguf.TokenType.BYTE] * 256)
    embeddings = random.choice([-1.0, 1.0], (len(_TOKENS), _WIDTH))
    tensors = {"token_embd": embeddings, "output": np.roll(embeddings, 1, axis=0)}
    for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        tensors[name] = np.ones(_WIDTH)
    for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
        tensors[f"blk.0.{name}"] = random.normal(0, 0.02, (_WIDTH, _WIDTH))
    for name, values in tensors.items():
        writer.add_tensor(f"{name}.weight", values.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
