"""Bodies that are over a limit, or legal but costly. The tests and a benchmark send them."""

import base64
import io
import json
import struct
import zlib
from collections.abc import Callable
from typing import NamedTuple

import PIL.Image

from corral.core.checks import limits
from corral.core.configuration.settings import Settings
from corral.core.util.units import MIB
from tests.support.helpers import MINILM, SMOLVLM

CHAT, HELLO = "/v1/chat/completions", {"role": "user", "content": "Hi"}
TOOL = {"type": "function", "function": {"name": "tool"}}
PART = {"type": "text", "text": "Hi "}
HERE, SPECIAL = "<here>", "<|im_end|>"


def body(fields, item="", count=0, joint=",", ends="[]"):
    """Blocks of JSON, with `count` of `item` where `fields` say `HERE`. They share their memory."""
    before, _, after = json.dumps(fields).partition(f'"{HERE}"')
    if not count:
        return [before.encode()]
    unit = (item + joint).encode()
    per_block = max(MIB // len(unit), 1)
    blocks, rest = divmod(count - 1, per_block)
    opening, closing = (before + ends[0]).encode(), (item + ends[1] + after).encode()
    return [opening, *[unit * per_block] * blocks, unit * rest + closing]


def text(fields, unit, size_bytes):
    return body(fields, unit, -(-size_bytes // len(unit.encode())), "", '""')


def asking(content, **fields):
    return {"messages": [{"role": "user", "content": content}], **fields}


def picture(url):
    return {"type": "image_url", "image_url": {"url": url}}


def png(side, claimed_pixels=None):
    PIL.Image.new("RGB", (side, side)).save(file := io.BytesIO(), "PNG")
    content = bytearray(file.getvalue())
    if claimed_pixels:
        content[16:24] = struct.pack(">II", 1000, -(-claimed_pixels // 1000))
        content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    return base64.b64encode(content).decode()


def seeing(*parts):
    return asking(list(parts), model=SMOLVLM)


def embedding(inputs):
    return {"model": MINILM, "input": inputs}


def listed(fields, item):
    return lambda count: body(fields, json.dumps(item), count)


class Kind(NamedTuple):
    """`build` makes a body with so many of what is counted. `cause` is part of the answer."""

    count: int
    route: str
    build: Callable[[int], list[bytes]]
    cause: str


def nested(depth):
    return [b'{"messages":' + b"[" * depth + b"]" * depth + b"}"]


def wide_tool(count):
    inner = {"properties": {f"p{at}": {} for at in range(count)}}
    parameters = {"properties": {f"p{at}": inner for at in range(10)}}
    return body(asking("Hi", tools=[{"name": "tool", "parameters": parameters, "strict": True}]))


# `count` is the limit.
OVER_LIMIT = {
    "Bytes": Kind(Settings().max_body, CHAT, lambda n: text(asking(HERE), "a", n), "max_body"),
    "Prompt text": Kind(
        limits.PROMPT_BYTES, CHAT, lambda n: text(asking(HERE), "word ", n), "for any model"
    ),
    "Text with emoji": Kind(
        limits.JSON_TEXT_BYTES,
        "/api/generate",
        lambda n: text({"prompt": HERE}, "a" * 96 + "😀", n),
        "of text, which is the limit",
    ),
    "Messages": Kind(
        limits.MESSAGES, "/v1/messages", listed({"messages": HERE}, HELLO), "messages has 10,001"
    ),
    "Token ids": Kind(
        limits.JSON_VALUES, "/v1/completions", listed({"prompt": HERE}, 1000), "fewer token ids"
    ),
    "Empty objects": Kind(
        limits.JSON_STRUCTURES, "/api/chat", listed({"messages": HERE}, {}), "objects and lists"
    ),
    "Nesting": Kind(limits.JSON_DEPTH, CHAT, nested, "128 levels"),
    "Fields": Kind(
        limits.JSON_WIDTH, CHAT, lambda n: body({f"f{at}": 1 for at in range(n)}), "10,001 fields"
    ),
    "Tools": Kind(limits.TOOLS, CHAT, listed(asking("Hi", tools=HERE), TOOL), "tools has 513"),
    "Stop strings": Kind(limits.STOP_STRINGS, CHAT, listed(asking("Hi", stop=HERE), "end"), "64"),
    "Logit biases": Kind(
        limits.LOGIT_BIASES,
        CHAT,
        lambda n: body(asking("Hi", logit_bias=dict.fromkeys(range(n), 1))),
        "logit_bias",
    ),
    "Texts to embed": Kind(
        limits.TEXTS_TO_EMBED, "/v1/embeddings", listed(embedding(HERE), "a"), "input has 100,001"
    ),
    "Tokens to spell": Kind(
        limits.LISTED_PIECES,
        "/tokenize",
        lambda n: text({"inputs": HERE}, " a", 2 * n),
        "over 131,072 tokens",
    ),
    "Images": Kind(limits.IMAGES, CHAT, lambda n: body(seeing(*[picture(png(64))] * n)), "64"),
    "An image's bytes": Kind(
        limits.IMAGE_BYTES,
        CHAT,
        lambda n: text(seeing(picture(HERE)), "A", n * 4 // 3 + 4),
        "it is over 64 MiB",
    ),
    "An image's pixels": Kind(
        limits.IMAGE_PIXELS, CHAT, lambda n: body(seeing(picture(png(8, n)))), "Scale it down"
    ),
}

_NEARLY_ALL = limits.PROMPT_BYTES - 100
# Within those limits, and refused only later.
COSTLY = {
    "200,000 ids and a `null`": Kind(
        200_000, "/v1/embeddings", lambda n: body(embedding([1] * n + [None])), "input.200000"
    ),
    "A million ids": Kind(10**6, "/v1/completions", listed({"prompt": HERE}, 1000), "too long"),
    "10,000 messages": Kind(limits.MESSAGES, CHAT, listed({"messages": HERE}, HELLO), "too long"),
    "50,000 parts of messages": Kind(
        5000,
        CHAT,
        lambda n: body({"messages": [{"role": "user", "content": [PART] * n}] * 10}),
        "too long",
    ),
    "A strict tool with 90,000 properties": Kind(9000, CHAT, wide_tool, "50,000 values"),
    "8 MiB of words": Kind(_NEARLY_ALL, CHAT, lambda n: text(asking(HERE), "word ", n), "too long"),
    "8 MiB of special tokens": Kind(
        _NEARLY_ALL, CHAT, lambda n: text(asking(HERE), SPECIAL, n), "too long"
    ),
    "8 MiB to embed": Kind(
        _NEARLY_ALL, "/v1/embeddings", lambda n: text(embedding(HERE), "word ", n), "too long"
    ),
}
