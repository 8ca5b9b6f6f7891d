"""vLLM's routes to a model's tokenizer, which lm-evaluation-harness uses."""

from __future__ import annotations

from typing import Any

from corral.server.dialects.openai.chat import ChatBody
from corral.server.dialects.openai.wire import dialect
from corral.server.http.bodies import Body
from corral.server.http.dialect import Call

_NAMED_TOKENS = {"bos": "bos", "eos": "eos", "pad": "padding", "unk": "unknown"}


class PromptBody(Body):
    model: str | None = None
    prompt: str
    add_special_tokens: bool = True


@dialect.route("POST", "/tokenize", right="use", having="prompt")
async def tokenize_prompt(call: Call, body: PromptBody) -> dict[str, Any]:
    """The token ids of `prompt`."""
    runtime, spec = call.service.runtime, call.service.find(body.model)
    ids = await runtime.tokens.tokenize(spec, body.prompt, add_special=body.add_special_tokens)
    return {"count": len(ids), "max_model_len": call.service.context_of(spec.model), "tokens": ids}


@dialect.route("POST", "/tokenize", right="use", having="messages")
async def tokenize_chat(call: Call, body: ChatBody) -> dict[str, Any]:
    """The token ids of the prompt that `messages` become. Those of an image are negative."""
    spec = body.spec(call.service)
    ids = (
        await call.service.runtime.tokens.render(
            spec, await call.work(lambda: body.chat_request(spec))
        )
    ).tokens
    return {"count": len(ids), "max_model_len": call.service.context_of(spec.model), "tokens": ids}


@dialect.route("GET", "/tokenizer_info", right="use")
async def tokenizer_info(call: Call) -> dict[str, Any]:
    """The special tokens and the chat template of the default model, or of `model` in the query."""
    spec = call.service.find(call.http.query_params.get("model"))
    files = await call.service.runtime.files(spec)
    metadata, info = files.header.metadata, dict[str, Any]()
    for name, key in _NAMED_TOKENS.items():
        token = metadata.get(f"tokenizer.ggml.{key}_token_id")
        spellings = metadata.get("tokenizer.ggml.tokens", ())
        info[f"{name}_token"] = spellings[token] if token in range(len(spellings)) else None
    return info | {
        "chat_template": files.template or metadata.get("tokenizer.chat_template"),
        "model_max_length": call.service.context_of(spec.model),
    }
