"""Forced calls in Python's notation, where tokens span the edges of keys and values."""

import corral
from tests.real.tools import MODEL

TEXT = {"type": "string"}
PROPERTIES = {"city": TEXT, "city_code": TEXT, "degrees": {"type": "number"}, "tag": TEXT}
TOOL = {"name": "report", "parameters": {"type": "object", "properties": PROPERTIES}}
STATED = {
    "Report -12 degrees in Oslo.": {"city": "Oslo", "degrees": -12},
    "Report 31 degrees in Cairo, with the tag #hot.": {"city": "Cairo", "tag": "#hot"},
    "Report -3.5 degrees for the city code HEL.": {"city_code": "HEL", "degrees": -3.5},
    "Report -40 degrees in Yakutsk.": {"city": "Yakutsk", "degrees": -40},
}


def test_a_call_has_what_the_question_states(home, templates):
    """SmolLM3 was not trained on this template, but knows Python."""
    options = {"tools": [TOOL], "tool_choice": "report", "temperature": 0}
    with corral.load(MODEL, template=templates / "LFM2.5-Instruct.jinja") as model:
        for question, stated in STATED.items():
            (call,) = model.chat(question, max_tokens=100, **options).tool_calls
            assert call.arguments.items() >= stated.items(), question
