"""Lets a model call Python functions until it can answer: python tools.py QUESTION [MODEL]"""

import sys
from typing import Literal

import corral

STOCK = {"chairs": 42, "tables": 7, "lamps": 19}
MOST_STEPS = 4


def count_stock(product: Literal["chairs", "tables", "lamps"]) -> str:
    """How many of a product are in stock."""
    return f"There are {STOCK[product]} {product} in stock."


TOOLS = {tool.__name__: tool for tool in (count_stock,)}


def main(question: str, name: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    messages = [{"role": "user", "content": question}]
    with corral.load(name) as model:
        # A small model has to be made to look before it answers, and to stop in the end.
        for choice in ("required", *["auto"] * (MOST_STEPS - 2), "none"):
            reply = model.chat(
                messages,
                tools=list(TOOLS.values()),
                tool_choice=choice,
                parallel_tool_calls=False,
                temperature=0,
                max_tokens=64,
            )
            if reply.finish_reason != "tool_calls":
                break
            messages.append(reply.message)
            for call in reply.tool_calls:
                result = call.invoke(TOOLS[call.name])
                print(f"{call.name}({call.raw_arguments}): {result}")
                messages.append(call.result(result))
    print(reply.text)


if __name__ == "__main__":
    main(*sys.argv[1:])
