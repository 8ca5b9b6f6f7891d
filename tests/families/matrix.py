"""The same requests to Corral and to the bare engine, on a puppet with a real chat template."""

import asyncio
import json
from dataclasses import dataclass, field

import corral
from corral.engine.chat import probing
from corral.engine.chat.call_format import COMMON, probe_calls, unrendered_format
from corral.engine.chat.turn_format import probe_turn
from corral.grammar import read_parameters
from tests.families.puppet import Puppet
from tests.support.bare import bare_engine
from tests.support.helpers import rendered, worker_of

ANSWER, THOUGHT = "Sunny all day.", "Let me see: one, two, three, four, five, six, seven, eight."
WEATHER = {
    "type": "object",
    "properties": {
        "city": {"type": "string"},
        "days": {"type": "integer", "minimum": 1, "maximum": 14},
        "unit": {"type": "string", "enum": ["kelvin", "celsius"]},
    },
    "required": ["city", "days", "unit"],
}
ALARM = {
    "type": "object",
    "properties": {
        "at": {"type": "string", "pattern": "^[0-2][0-9]:[0-5][0-9]$"},
        "label": {"type": "string", "minLength": 2, "maxLength": 8},
        "sound": {
            "type": "object",
            "properties": {
                "tones": {"type": "array", "items": {"enum": ["lo", "hi"]}, "minItems": 1}
            },
            "required": ["tones"],
        },
    },
    "required": ["at", "label", "sound"],
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": about, "parameters": schema}}
    for name, about, schema in (
        ("weather", "The forecast.", WEATHER),
        ("alarm", "Sets one.", ALARM),
    )
]
PARIS = {"city": "Paris", "days": 12, "unit": "celsius"}
ROME = {"city": "Rome", "days": 3, "unit": "kelvin"}
NUMBER = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}


def said(role, text):
    return {"role": role, "content": text}


def called(*ids):
    function = [{"name": "weather", "arguments": json.dumps(given)} for given in (PARIS, ROME)]
    calls = [
        {"id": id, "type": "function", "function": f} for id, f in zip(ids, function, strict=False)
    ]
    results = [said("tool", f"Result {at}") | {"tool_call_id": id} for at, id in enumerate(ids)]
    return [said("assistant", "") | {"tool_calls": calls}, *results]


ASK, AGAIN = said("user", "How is Paris?"), said("user", "And Rome?")
BRIEF, HELLO = said("system", "Be brief."), said("assistant", "Hello there.")


@dataclass(frozen=True)
class Outcome:
    text: str = ""
    reasoning: str = ""
    calls: tuple = ()
    finish: str = "error"
    prompt: str = field(default="", repr=False)


def answers(outcome):
    return (outcome.text.strip(), outcome.calls, outcome.finish) == (ANSWER, (), "stop")


def calls(*expected):
    wanted = tuple(("weather", arguments) for arguments in expected)
    return lambda outcome: (outcome.calls, outcome.text.strip()) == (wanted, "")


def calls_validly(name, **kept):
    def is_right(outcome):
        if outcome.finish != "tool_calls" or outcome.text.strip():
            return False
        (called_name, arguments), *_ = outcome.calls
        schema = {"weather": WEATHER, "alarm": ALARM}[called_name]
        fault = read_parameters(called_name, schema).check(json.dumps(arguments))
        return name in (None, called_name) and not fault and arguments.items() >= kept.items()

    return is_right


def thinks_then(is_right):
    return lambda outcome: outcome.reasoning.strip() == THOUGHT and is_right(outcome)


def writes(text):
    return lambda outcome: (outcome.text.strip(), outcome.finish) == (text, "stop")


@dataclass(frozen=True)
class Cell:
    """The puppet thinks if it is told to or must, and then writes `script`: text, or calls."""

    is_right: object = answers
    script: object = ANSWER
    messages: tuple = (ASK,)
    options: dict = field(default_factory=dict)
    thinks: bool = False
    needs: str = ""


def with_tools(**options):
    return {"tools": TOOLS, **options}


def own_calls(is_right, *script, **options):
    needs = "parallel" if len(script) > 1 else "native"
    return Cell(is_right, script, options=with_tools(**options), needs=needs)


def history(*messages, **options):
    texts = [message["content"] for message in messages]
    return Cell(
        lambda outcome: answers(outcome) and all(text in outcome.prompt for text in texts),
        messages=messages,
        options=options,
    )


ON, ONE = {"reasoning": True}, {"parallel_tool_calls": False}
CELLS = {
    "chat": Cell(),
    "system": history(BRIEF, ASK),
    "prefilled": Cell(
        lambda outcome: outcome.text.endswith(" so warm.") and outcome.finish == "stop",
        " so warm.",
        (ASK, said("assistant", "It is")),
    ),
    "two users": history(ASK, AGAIN),
    "two assistants": history(ASK, HELLO, said("assistant", "One moment."), AGAIN),
    "greeting first": history(BRIEF, HELLO, ASK),
    "two systems": history(BRIEF, said("system", "Use metres."), ASK),
    "late system": history(ASK, HELLO, BRIEF, AGAIN),
    "only a system": history(BRIEF),
    "result": history(ASK, *called("abcdefghi"), tools=TOOLS),
    "result, long id": history(ASK, *called("toolu_01A09q90qw90lq917835lq9"), tools=TOOLS),
    "result, no id": history(ASK, *called(""), tools=TOOLS),
    "two results": history(ASK, *called("call_1", "call_2"), tools=TOOLS),
    "user after a result": history(ASK, *called("abcdefghi"), AGAIN, tools=TOOLS),
    "stray result": history(ASK, HELLO, called("abcdefghi")[1], tools=TOOLS),
    "no call": Cell(options=with_tools()),
    "some call": Cell(calls_validly(None), [PARIS], options=with_tools(**ONE)),
    "call": own_calls(calls(PARIS), PARIS),
    "call, reasoning off": own_calls(calls(PARIS), PARIS, reasoning=False),
    "own call, required": own_calls(calls(PARIS), PARIS, tool_choice="required"),
    "parallel calls": own_calls(calls(PARIS, ROME), PARIS, ROME),
    "one of two calls": own_calls(calls(PARIS), PARIS, ROME, parallel_tool_calls=False),
    "required": Cell(calls_validly(None), options=with_tools(tool_choice="required")),
    "named": Cell(calls_validly("alarm"), [PARIS], options=with_tools(tool_choice="alarm")),
    "wrong type": own_calls(calls_validly("weather"), ROME | {"days": "ten"}, **ONE),
    "wrong value": own_calls(
        calls_validly("weather", city="Rome"), ROME | {"unit": "rankine"}, **ONE
    ),
    "missing argument": own_calls(calls_validly("weather"), {"city": "Rome", "days": 3}, **ONE),
    "json": Cell(writes('{"n": 42}'), '{"n": 42}', options={"json": True}),
    "schema": Cell(writes('{"n": 42}'), '{"n": 42}', options={"schema": NUMBER}),
    "reasoning on": Cell(thinks_then(answers), options=ON, thinks=True),
    "reasoning off": Cell(
        lambda outcome: answers(outcome) and not outcome.reasoning.strip(),
        options={"reasoning": False},
        thinks=True,
    ),
    "reasoning bounded": Cell(
        # A puppet sees only the last token, so after a line break it may think all over again.
        lambda outcome: (
            outcome.finish == "stop"
            and 0 < len(outcome.reasoning.strip()) < len(THOUGHT)
            and " ".join(outcome.text.split()).replace(THOUGHT, "").strip() in (ANSWER, "")
        ),
        options={"reasoning": 3},
        thinks=True,
    ),
    "reasoning, schema": Cell(
        thinks_then(writes('{"n": 42}')), '{"n": 42}', options=ON | {"schema": NUMBER}, thinks=True
    ),
    "reasoning, call": Cell(
        thinks_then(calls(PARIS)), [PARIS], options=with_tools(**ON), thinks=True, needs="native"
    ),
    "reasoning, named": Cell(
        thinks_then(calls_validly("alarm")),
        options=with_tools(**ON, tool_choice="alarm"),
        thinks=True,
    ),
}


def bare_body(cell):
    body = {"messages": cell.messages, "temperature": 0, "max_tokens": 200}
    body |= {"parallel_tool_calls": True} | cell.options
    if (reasoning := body.pop("reasoning", None)) is not None:
        body["chat_template_kwargs"] = {"enable_thinking": bool(reasoning)}
        body["reasoning_budget_tokens"] = -1 if isinstance(reasoning, bool) else reasoning
    if body.pop("json", None) or "schema" in body:
        body["response_format"] = {"type": "json_object", "schema": body.pop("schema", {})}
    if (name := body.get("tool_choice", "required")) != "required":
        body["tool_choice"] = {"type": "function", "function": {"name": name}}
    return body


def bare_prompt(http, body):
    return http.post("/apply-template", json=body).json().get("prompt", "")


def ask_bare(http, cell, bias):
    body = bare_body(cell)
    reply = http.post("/v1/chat/completions", json=body | {"logit_bias": list(bias.items())}).json()
    if "error" in reply:
        return Outcome(reply["error"]["message"])
    (choice,), found = reply["choices"], []
    for call in choice["message"].get("tool_calls", ()):
        try:
            found.append((call["function"]["name"], json.loads(call["function"]["arguments"])))
        except ValueError:
            return Outcome(call["function"]["arguments"])
    text, reasoning = (choice["message"].get(key) or "" for key in ("content", "reasoning_content"))
    return Outcome(text, reasoning, tuple(found), choice["finish_reason"], bare_prompt(http, body))


def ask_corral(model, cell, bias):
    options = cell.options | {"temperature": 0, "max_tokens": 200, "logit_bias": bias}
    try:
        reply = model.chat(cell.messages, **options)
    except corral.CorralError as error:
        return Outcome(f"{error} {getattr(error, 'text', '')}")
    if reply.finish_reason == "length":
        return Outcome(reply.text, reply.reasoning, tuple(reply.tool_calls), "length")
    found = tuple((call.name, call.arguments) for call in reply.tool_calls)
    prompt = rendered(model, cell.messages, **options).text
    return Outcome(reply.text, reply.reasoning, found, reply.finish_reason, prompt)


class Family:
    """A puppet with a script for each cell. That the bare engine reads them right vouches for
    the formats that Corral learned, from which they are written."""

    def __init__(self, template, folder):
        self._puppet = puppet = Puppet(template)
        with bare_engine(puppet.write(folder / "blank.gguf")) as http:

            async def render(turns, **fields):
                return bare_prompt(http, {"messages": turns, **fields})

            self.turn = asyncio.run(probe_turn(render, template))
            listing = asyncio.run(render([probing.ASKED], tools=probing.TOOLS))
            unrendered = unrendered_format(listing) if probing.PURPOSE in listing else None
            self.native = asyncio.run(probe_calls(render, self.turn)) or unrendered
            self.form = self.native or COMMON
        is_parsed = not self.form.openers
        has = {"": True, "native": is_parsed, "parallel": is_parsed and self.form.later_head}
        self.cells = {
            name: cell
            for name, cell in CELLS.items()
            if has[cell.needs] and (self.turn.reasons or not cell.thinks)
        }
        with corral.load(folder / "blank.gguf", slots=1) as model:
            prompts = {
                n: rendered(model, c.messages, **c.options).text for n, c in self.cells.items()
            }
        if self.form.text:
            puppet.closes_with(self.form.text.closing("city"))
        self.biases = {name: self._script(prompts[name], cell) for name, cell in self.cells.items()}
        self.path = puppet.write(folder / "puppet.gguf")

    def _script(self, prompt, cell):
        turn, form = self.turn, self.form
        if cell.messages[-1]["role"] == "assistant":
            return self._puppet.script(prompt, cell.script)
        start, text = turn.answer_start, cell.script
        if not isinstance(text, str):
            made = [("weather", f"abcdefgh{at}", given) for at, given in enumerate(text)]
            closing, is_ended, _ = form.finish.partition(turn.answer_end or "\0")
            start, text = "", form.written(made) + closing * bool(is_ended or len(closing) < 20)
        thought = THOUGHT + turn.reasoning_end.removesuffix(turn.answer_start)
        thought += turn.padding.after_end
        if turn.has_open_reasoning(prompt):
            return self._puppet.script(prompt, thought, start, text)
        if cell.thinks and not turn.has_closed_reasoning(prompt):
            return self._puppet.script(prompt, turn.reasoning_start + thought, start, text)
        return self._puppet.script(prompt, "" if prompt.endswith(start) else start, text)

    def run(self):
        """For each cell: the bare engine's outcome, Corral's, and the prompts of Corral's steps."""
        with bare_engine(self.path) as http, corral.load(self.path, slots=1) as model:
            worker, steps = worker_of(model), []
            call = worker.call

            def spy(route, body=None, *rest, **options):
                if route == "/completion" and body["n_predict"]:
                    steps.append(body["prompt"])
                return call(route, body, *rest, **options)

            worker.call = spy
            for name, cell in self.cells.items():
                steps.clear()
                ours = ask_corral(model, cell, self.biases[name])
                prompts = [model.detokenize(tokens) for tokens in steps]
                yield name, ask_bare(http, cell, self.biases[name]), ours, prompts
