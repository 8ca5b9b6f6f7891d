"""What is timed. Each workload returns a rate, so higher is always better.

Prompts come from the generator that is passed in. Every product gets the same ones in a round,
and has never seen them.
"""

import asyncio
import time

from corral.library.bench import prose

_SYSTEM = {"role": "system", "content": "You are a helpful assistant."}
_NAMES = ("total", "count", "price", "weight", "level", "score", "depth", "speed", "limit", "width")


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def story(rng):
    return [_SYSTEM, user(f"Write a long story that begins: {prose(8, rng)}")]


async def warm(product):
    """Loads the model, and leaves no trace of any timed prompt."""
    await product.chat([_SYSTEM, user("Hello")], 4)


async def tokens_per_second(*replies):
    start = time.perf_counter()
    answers = await asyncio.gather(*replies)
    return sum(answer.tokens for answer in answers) / (time.perf_counter() - start)


async def decode(product, rng):
    await warm(product)
    return await tokens_per_second(product.chat(story(rng), 96))


async def prefill(product, rng):
    await warm(product)
    return 1500 / (await product.chat([_SYSTEM, user(prose(1480, rng))], 1)).first_token_seconds


async def crowd(product, rng):
    await warm(product)
    return await tokens_per_second(*(product.chat(story(rng), 48) for _ in range(8)))


async def fanout(product, rng):
    await warm(product)
    system, start = {"role": "system", "content": prose(1000, rng)}, time.perf_counter()
    await asyncio.gather(*(product.chat([system, story(rng)[1]], 16) for _ in range(8)))
    return 8 / (time.perf_counter() - start)


async def edit(product, rng):
    await warm(product)
    code = "\n\n".join(_function(rng) for _ in range(5))
    ask = f"Repeat this code exactly, and change nothing else:\n\n```python\n{code}\n```"
    return await tokens_per_second(product.chat([_SYSTEM, user(ask)], 192, temperature=0))


def _function(rng):
    name, left, right, result = rng.sample(_NAMES, 4)
    return (
        f"def find_{name}_by_{left}({left}, {right}):\n"
        f"    {result} = {left} * {rng.randrange(2, 99)} + {right}\n"
        f"    if {result} > {rng.randrange(100, 999)}:\n"
        f'        raise ValueError("the {result} is too large")\n'
        f"    return {result}"
    )


async def resume(product, rng):
    messages = [_SYSTEM, user(prose(1460, rng))]
    messages += [assistant((await product.chat(messages, 16)).text), user("Go on.")]
    product.stop()
    await warm(product)
    return 1 / (await product.chat(messages, 1)).first_token_seconds


async def agents(product, rng):
    """One round of turns, with the swap before it. The conversations go on from round to round."""

    async def take_turns():
        for messages in product.conversations:
            messages.append(user(prose(8, rng)))
            messages.append(assistant((await product.chat(messages, 16)).text))

    if not hasattr(product, "conversations"):
        histories = (prose(1000, rng) for _ in range(12))
        product.conversations = [[{"role": "system", "content": text}] for text in histories]
        await take_turns()
    await warm(product)
    start = time.perf_counter()
    await product.embed(["Another model's turn."])
    await take_turns()
    return 12 / (time.perf_counter() - start)


async def embed(product, rng):
    await product.embed(["Hello"])
    passages = [prose(rng.randrange(40, 160), rng) for _ in range(128)]
    start = time.perf_counter()
    await product.embed(passages)
    return 128 / (time.perf_counter() - start)


# Each with its unit.
WORKLOADS = {
    decode: "tokens/s",
    prefill: "tokens/s",
    crowd: "tokens/s",
    fanout: "replies/s",
    edit: "tokens/s",
    resume: "first tokens/s",
    agents: "turns/s",
    embed: "passages/s",
}
