"""What the tests of several dialects ask."""

import json
from typing import Literal

import pydantic

from tests.support.helpers import FRANCE

QUESTION = [{"role": "user", "content": FRANCE}]
WEATHER = [{"role": "user", "content": "What is the weather in Paris?"}]
TOO_LONG = [{"role": "user", "content": "word " * 9000}]
STRICT = {"x-corral-strict": "true"}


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


def notices(response):
    """Those of an answer, as one text."""
    assert response.status_code == 200, response.text
    return "\n".join(json.loads(response.headers.get("x-corral-notices", "[]")))


def events(response):
    lines = response.text.splitlines()
    return [json.loads(line[5:]) for line in lines if line.startswith("data: {")]
