"""Lets a model call Python functions until it can answer: python tools.py QUESTION [MODEL]"""

import sys
from typing import Literal

import corral

STOCK = {"chairs": 42, "tables": 7, "lamps": 19}


def count_stock(product: Literal["chairs", "tables", "lamps"]) -> str:
    """How many of a product are in stock."""
    return f"There are {STOCK[product]} {product} in stock."


def main(question: str, name: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    with corral.load(name) as model:
        # So small a model has to be made to look before it answers.
        for chunk in model.stream_act(
            question, tools=[count_stock], tool_choice=count_stock, temperature=0, max_tokens=64
        ):
            if result := chunk.tool_result:
                print(f"{result.call.name}({result.call.raw_arguments}): {result.text}")
            print(chunk.text, end="")
    print()


if __name__ == "__main__":
    main(*sys.argv[1:])
