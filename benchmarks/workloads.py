"""What is timed. Each workload returns a rate, so higher is always better.

Prompts come from the generator that is passed in. Every product gets the same ones in a round,
and has never seen them.
"""

import asyncio
import statistics
import time
from dataclasses import dataclass

from corral.library.bench import prose

_SYSTEM = {"role": "system", "content": "You are a helpful assistant."}
_NAMES = ("total", "count", "price", "weight", "level", "score", "depth", "speed", "limit", "width")


@dataclass(frozen=True)
class Sizes:
    """In tokens, but for counts. A slower model gets smaller ones, so that a round is short."""

    prompt: int = 1500
    history: int = 1000
    reply: int = 48
    agents: int = 12
    clients: int = 8
    """That start together. Half as many come and go in `traffic`."""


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


async def decode(product, rng, sizes):
    await warm(product)
    return await tokens_per_second(product.chat(story(rng), 2 * sizes.reply))


async def prefill(product, rng, sizes):
    await warm(product)
    messages = [_SYSTEM, user(prose(sizes.prompt - 20, rng))]
    return sizes.prompt / (await product.chat(messages, 1)).first_token_seconds


async def deep(product, rng, sizes):
    """Two rates: of reading 6,000 tokens, and of writing after them."""
    await warm(product)
    messages, start = [_SYSTEM, user(prose(5980, rng))], time.perf_counter()
    answer = await product.chat(messages, 2 * sizes.reply, ignore_eos=True)
    writing = time.perf_counter() - start - answer.first_token_seconds
    return {
        "prefill, deep": 6000 / answer.first_token_seconds,
        "decode, deep": (answer.tokens - 1) / writing,
    }


async def crowd(product, rng, sizes):
    await warm(product)
    stories = [story(rng) for _ in range(sizes.clients)]
    return await tokens_per_second(*(product.chat(each, sizes.reply) for each in stories))


async def traffic(product, rng, sizes):
    """Each client's requests follow one another, so the busy slots keep changing."""

    def request():
        prompt = prose(rng.choice([10, sizes.history // 8, sizes.history // 2]), rng)
        ask = user(f"Write a long story that begins: {prompt}")
        return [_SYSTEM, ask], rng.randrange(sizes.reply // 4, 3 * sizes.reply // 2)

    async def client(delay, requests):
        await asyncio.sleep(delay)
        for messages, max_tokens in requests:
            await product.chat(messages, max_tokens, ignore_eos=True)

    await warm(product)
    scripts = [[request() for _ in range(count)] for count in (3, 2) * (sizes.clients // 4)]
    start = time.perf_counter()
    await asyncio.gather(*(client(at / len(scripts), each) for at, each in enumerate(scripts)))
    written = sum(max_tokens for script in scripts for _, max_tokens in script)
    return written / (time.perf_counter() - start)


async def mixed(product, rng, sizes):
    """Two rates: of the whole, and of the short requests that arrive while the long one is read."""

    async def short(messages, delay=0):
        await asyncio.sleep(delay)
        sent = time.perf_counter()
        await product.chat(messages, 16, ignore_eos=True)
        return time.perf_counter() - sent

    await warm(product)
    long, stories = [_SYSTEM, user(prose(5980, rng))], [story(rng) for _ in range(8)]
    start = time.perf_counter()
    beside = (short(messages, 1 + at / 2) for at, messages in enumerate(stories[:4]))
    _, *waits = await asyncio.gather(product.chat(long, 8, ignore_eos=True), *beside)
    await asyncio.gather(*map(short, stories[4:]))
    return {"mixed": 9 / (time.perf_counter() - start), "mixed, short": 1 / statistics.mean(waits)}


async def fanout(product, rng, sizes):
    await warm(product)
    system, start = {"role": "system", "content": prose(sizes.history, rng)}, time.perf_counter()
    await asyncio.gather(*(product.chat([system, story(rng)[1]], 16) for _ in range(sizes.clients)))
    return sizes.clients / (time.perf_counter() - start)


async def edit(product, rng, sizes):
    await warm(product)
    ask = f"Repeat this code exactly, and change nothing else:\n\n{code(rng)}"
    return await tokens_per_second(product.chat([_SYSTEM, user(ask)], 192, temperature=0))


def code(rng):
    functions = "\n\n".join(_function(rng) for _ in range(5))
    return f"```python\n{functions}\n```"


def _function(rng):
    name, left, right, result = rng.sample(_NAMES, 4)
    return (
        f"def find_{name}_by_{left}({left}, {right}):\n"
        f"    {result} = {left} * {rng.randrange(2, 99)} + {right}\n"
        f"    if {result} > {rng.randrange(100, 999)}:\n"
        f'        raise ValueError("the {result} is too large")\n'
        f"    return {result}"
    )


async def resume(product, rng, sizes):
    messages = [_SYSTEM, user(prose(sizes.prompt - 40, rng))]
    messages += [assistant((await product.chat(messages, 16)).text), user("Go on.")]
    product.stop()
    await warm(product)
    return 1 / (await product.chat(messages, 1)).first_token_seconds


async def agents(product, rng, sizes):
    """One round of turns, with the swap before it. The conversations go on from round to round."""

    async def take_turns():
        for messages in product.conversations:
            messages.append(user(prose(8, rng)))
            messages.append(assistant((await product.chat(messages, 16)).text))

    if not hasattr(product, "conversations"):
        histories = (prose(sizes.history, rng) for _ in range(sizes.agents))
        product.conversations = [[{"role": "system", "content": text}] for text in histories]
        await take_turns()
    await warm(product)
    start = time.perf_counter()
    await product.embed(["Another model's turn."])
    await take_turns()
    return sizes.agents / (time.perf_counter() - start)


async def embed(product, rng, sizes):
    await product.embed(["Hello"])
    passages = [prose(rng.randrange(40, 160), rng) for _ in range(128)]
    start = time.perf_counter()
    await product.embed(passages)
    return 128 / (time.perf_counter() - start)


WORKLOADS = (decode, prefill, deep, crowd, traffic, mixed, edit, embed, fanout, resume, agents)
UNITS = dict.fromkeys(("decode", "prefill", "crowd", "traffic", "edit"), "tokens/s") | {
    "prefill, deep": "tokens/s",
    "decode, deep": "tokens/s",
    "mixed": "replies/s",
    "mixed, short": "replies/s",
    "fanout": "replies/s",
    "resume": "first tokens/s",
    "agents": "turns/s",
    "embed": "passages/s",
}
