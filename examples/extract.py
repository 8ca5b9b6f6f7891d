"""Turns free text into typed records, one for each line: python extract.py [MODEL] <notes.txt"""

import sys
from typing import Literal

from pydantic import BaseModel, Field

import corral


class Order(BaseModel):
    customer: str = Field(pattern=r"^[A-Z][a-z]{1,20}$")
    quantity: int = Field(ge=1, le=999)
    product: Literal["chairs", "tables", "lamps"]


# Every prompt opens with this, so it is read once, however many notes there are.
EXAMPLE = [
    {"role": "system", "content": "Extract the order from each note, as JSON."},
    {"role": "user", "content": "Maria called. She would like 4 tables by Friday."},
    {"role": "assistant", "content": '{"customer": "Maria", "quantity": 4, "product": "tables"}'},
    {"role": "user", "content": "Send 25 chairs to Tom."},
    {"role": "assistant", "content": '{"customer": "Tom", "quantity": 25, "product": "chairs"}'},
]


def main(name: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    notes = [line.strip() for line in sys.stdin if line.strip()]
    prompts = [[*EXAMPLE, {"role": "user", "content": note}] for note in notes]
    with corral.load(name) as model:
        for reply in model.chat_many(prompts, schema=Order, temperature=0):
            print(reply.parsed.model_dump_json())


if __name__ == "__main__":
    main(*sys.argv[1:])
