"""When drafts from the prompt pay: python -m benchmarks.drafting"""

import collections
import random
import time

import corral
from benchmarks import report
from benchmarks.models import smol_1_7b
from benchmarks.random_models import hybrid_2b
from benchmarks.tools import prepare
from benchmarks.workloads import code

TOKENS, ROUNDS = 128, 3
ASKS = {
    "a story": "Write a long story about a lighthouse keeper.",
    "new code": "Write a Python class for a bank account, with five methods.",
    "an explanation": "Explain each function:\n\n{}",
    "an edit": "Add type hints to this code:\n\n{}",
}
_WORDS = "red green blue black white cat dog horse bird fish one two three four five sun moon star"
# Any model goes round the first words, and draws on the others at random.
STEERED = {
    "right drafts": (
        _WORDS.split(),
        {"temperature": 0, "repetition_penalty": 2, "penalty_window": 17},
    ),
    "wrong drafts": (_WORDS.split()[:3], {"temperature": 100, "top_k": 3, "top_p": 1}),
}


def rate(model, ask, **options):
    stream = iter(model.stream(ask, max_tokens=TOKENS, **options))
    next(stream)
    start = time.perf_counter()
    *_, last = stream
    return (last.usage.completion_tokens - 1) / (time.perf_counter() - start)


def requests(model, asks, rng):
    for name, ask in asks.items():
        yield name, ask.format(code(rng)), {"temperature": 0}
    for name, (words, options) in STEERED.items():
        bias = {model.tokenize(f" {word}")[0]: 100 for word in words}
        yield name, " ".join(rng.choices(words, k=150)), {"logit_bias": bias, **options}


def main():
    prepare()
    gains, rng = collections.defaultdict(list), random.Random(0)
    for label, path, asks in (("1.7B", smol_1_7b(), ASKS), ("2B hybrid", hybrid_2b("Q4_K_M"), {})):
        with corral.load(path) as drafting, corral.load(path, speculate=False) as plain:
            for _ in range(ROUNDS):
                for name, ask, options in requests(plain, asks, rng):
                    gain = rate(drafting, ask, **options) / rate(plain, ask, **options)
                    gains[f"{label}, {name}"].append(gain)
    rows = [f"| {name} | {report.spread(found)} |" for name, found in gains.items()]
    print(table := "\n".join(["| Reply | With drafts |", "|---|--:|", *rows]))
    report.publish("drafting", table)


if __name__ == "__main__":
    main()
