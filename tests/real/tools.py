"""The tools that the model is offered, and what the tests of every client ask."""

import json

import pydantic

from tests.support.helpers import SMOLLM3

MODEL = f"{SMOLLM3}:Q4_K_M"
TEMPERATURES = {"Rome": 31, "Oslo": 4, "Paris": 17}
ROME, OSLO = "What's the weather in Rome?", "And what is the weather in Oslo?"
BOTH = "Get the current weather in Rome and in Oslo."
SQUARE = "What is 12*12?"
MARKERS = ("<think>", "</think>", "<tool_call>", "<|im_", "assistant\n")


def get_weather(city: str) -> str:
    """Current weather in a city."""
    # The template does not mark a result. After prose, a second call nearly ties with an answer.
    return json.dumps({"city": city, "celsius": TEMPERATURES[city]})


def _function(name, description, **properties):
    described = {
        key: {"type": kind, "description": about} for key, (kind, about) in properties.items()
    }
    parameters = {"type": "object", "properties": described, "required": list(properties)}
    return {"name": name, "description": description, "parameters": parameters}


WEATHER = _function("get_weather", "Current weather in a city.", city=("string", "City name"))
FUNCTIONS = [
    WEATHER,
    _function("get_stock_price", "Latest price of a share.", ticker=("string", "Ticker symbol")),
    _function("set_timer", "Starts a countdown timer.", minutes=("integer", "Its length")),
    _function(
        "send_email", "Sends an email.", to=("string", "Address"), body=("string", "The message")
    ),
]
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]


class Product(pydantic.BaseModel):
    result: int


def is_answer(text, expected):
    return expected in text and not any(marker in text for marker in MARKERS)
