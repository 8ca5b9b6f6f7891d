"""What the tests of several dialects ask."""

import json
from typing import Literal

import pydantic

from tests.helpers import FRANCE

QUESTION = [{"role": "user", "content": FRANCE}]
WEATHER = [{"role": "user", "content": "What is the weather in Paris?"}]
TOO_LONG = [{"role": "user", "content": "word " * 9000}]


class Place(pydantic.BaseModel):
    city: Literal["Paris", "Rome"]


def weather(city: Literal["Paris", "Rome"]) -> str:
    """The weather in a city."""
    return f"Sunny in {city}"


PLACE = Place.model_json_schema()
FUNCTION = {"name": "weather", "description": "The weather in a city.", "parameters": PLACE}
# A small model calls a tool unforced only once it has seen how.
_CALL = {"id": "a", "type": "function"}
_CALL["function"] = {"name": "weather", "arguments": {"city": "Rome"}}
SHOWN_HOW = [
    {"role": "user", "content": "What is the weather in Rome?"},
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    *WEATHER,
]


def events(response):
    lines = response.text.splitlines()
    return [json.loads(line[5:]) for line in lines if line.startswith("data: {")]
