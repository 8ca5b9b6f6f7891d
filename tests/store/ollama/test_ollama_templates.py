"""Go templates and renderers, as the engine runs their Jinja, beside the real Ollama's prompts."""

import contextlib
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import corral
from corral.gguf.header import Header, read_header
from corral.store.local import creation, imports
from corral.store.ollama.templates.choice import NoTemplate, Prompting, choose
from corral.store.ollama.templates.renderers import NAMES
from corral.store.ollama.templates.syntax import GoSyntaxError, Untranslatable
from corral.store.ollama.templates.translation import translate
from tests.store.ollama_models import PLAIN_LLAMA, write_model
from tests.store.real_ollama import put_in_store, running_ollama
from tests.support.helpers import DATA, worker_of

pytestmark = pytest.mark.usefixtures("empty_home")
GO = {path.stem: path.read_text() for path in sorted(DATA.glob("go/*.gotmpl"))}
ARGUMENTS = {"city": 'São "P"', "days": 2, "units": ["c"]}
PROPERTIES = {
    "city": {"type": "string", "description": "Where"},
    "days": {"type": "integer"},
    "units": {"type": "array", "items": {"type": "string"}},
}
SCHEMA = {"type": "object", "required": ["city"], "properties": PROPERTIES}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Tells.", "parameters": SCHEMA}}
    for name in ("weather", "tides")
]


def said(role, content="", **more):
    return {"role": role, "content": content, **more}


def call(name, id_):
    return {"id": id_, "type": "function", "function": {"name": name, "arguments": ARGUMENTS}}


SYSTEM, QUESTION = said("system", "Be brief."), said("user", "And {{ now }}?")
EARLIER = [said("user", "Hi"), said("assistant", "Hello.")]
CALLS = said("assistant", tool_calls=[call("weather", "call00001"), call("tides", "call00002")])
RESULTS = [
    said("tool", "Sunny", tool_call_id="call00001", tool_name="weather"),
    said("tool", "Low", tool_call_id="call00002", tool_name="tides"),
]
CHATS = {
    "one question": [QUESTION],
    "a system message": [SYSTEM, QUESTION],
    "history": [SYSTEM, *EARLIER, QUESTION],
    "two questions in a row": [said("user", "One"), QUESTION],
}
TOOL_CHATS = {
    "tools": [QUESTION],
    "results": [SYSTEM, QUESTION, CALLS, *RESULTS],
    "after results": [QUESTION, CALLS, *RESULTS, said("assistant", "Fine."), QUESTION],
}
_JSON = '{"name": "weather", "arguments": {"city": "Oslo"}}'
_XML = "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n</function>\n"
_PYTHON = '[weather(city="Oslo")]'
# What a model of each format writes to call a tool, and before that to think.
REPLIES = {
    "tools": ("Hm.</think>\n", f"<tool_call>\n{_JSON}\n</tool_call>"),
    "channels": (
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant",
        '<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city":"Oslo"}',
    ),
    "brackets": ("", '[TOOL_CALLS]weather[ARGS]{"city":"Oslo"}'),
    "gemma4": (
        "<|channel>thought\nHm.<channel|>",
        '<|tool_call>call:weather{city:<|"|>Oslo<|"|>}<tool_call|>',
    ),
    "qwen3.5": ("Hm.\n</think>\n\n", f"{_XML}</tool_call>"),
    "qwen3-coder": ("", f"{_XML}</tool_call>"),
    "qwen3-vl-instruct": ("", f"<tool_call>\n{_JSON}\n</tool_call>"),
    "qwen3-vl-thinking": ("Hm.\n</think>\n\n", f"<tool_call>\n{_JSON}\n</tool_call>"),
    "olmo3": ("", ""),
    "olmo3-think": ("Hm.</think>", ""),
    "lfm2": ("", f"<|tool_call_start|>{_PYTHON}<|tool_call_end|>"),
    "lfm2-thinking": ("<think>Hm.</think>", f"<|tool_call_start|>{_PYTHON}<|tool_call_end|>"),
    "glm-4.7": (
        "Hm.</think>",
        "<tool_call>weather<arg_key>city</arg_key><arg_value>Oslo</arg_value></tool_call>",
    ),
}
SCRIPTS = sorted({thought + (calling or "Yes.") for thought, calling in REPLIES.values()})
PARSERS = {"olmo3.1": "olmo3", "olmo3-32b-think": "olmo3-think"}
PARSERS |= {"gemma4-small": "gemma4", "gemma4-large": "gemma4"}
# Ollama writes these formats' first token itself, where the engine writes the model's own.
FIRST_TOKENS = ("<bos>", "<|startoftext|>")


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    with running_ollama(tmp_path_factory.mktemp("ollama")) as running:
        yield running


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    """A model whose last tokens each spell one of the scripts."""
    path = write_model(tmp_path_factory.mktemp("weights") / "m.gguf", PLAIN_LLAMA)
    tokens = list(read_header(path).metadata["tokenizer.ggml.tokens"])
    tokens[-len(SCRIPTS) :] = [text.replace(" ", "Ġ").replace("\n", "Ċ") for text in SCRIPTS]
    return write_model(path, PLAIN_LLAMA, {"tokenizer.ggml.tokens": tokens})


def ask(model, route, messages, **body):
    def as_openai(message):
        calls = [
            each | {"function": each["function"] | {"arguments": json.dumps(ARGUMENTS)}}
            for each in message.get("tool_calls", ())
        ]
        thought = {"reasoning_content": message["thinking"]} if "thinking" in message else {}
        return message | thought | ({"tool_calls": calls} if calls else {})

    request = worker_of(model).call(route, {"messages": list(map(as_openai, messages)), **body})
    return model._async._handle.background_loop.block_on(request)


def without_first(prompt):
    return next((prompt.removeprefix(t) for t in FIRST_TOKENS if prompt.startswith(t)), prompt)


def cases(name, capabilities):
    yield from ((title, chat, {}) for title, chat in CHATS.items())
    if name in ("turns", "no-response", "qwen3-coder", "olmo3"):
        yield "a begun reply", [QUESTION, said("assistant", "It is")], {}
    if "tools" in capabilities and not name.startswith("olmo3"):
        yield from ((title, chat, {"tools": TOOLS}) for title, chat in TOOL_CHATS.items())
    # These cannot stop thinking, whatever Ollama leaves out of their prompt.
    if "thinking" in capabilities and name != "qwen3-vl-thinking":
        yield "no thinking", [SYSTEM, QUESTION], {"think": False}
    if name in ("tools", "channels", "qwen3.5", "glm-4.7"):
        yield "a thought", [QUESTION, CALLS | {"thinking": "Hm."}, *RESULTS], {"tools": TOOLS}
    if name == "channels":
        yield "an effort", [QUESTION], {"think": "high"}


@pytest.mark.parametrize("name", [*GO, *NAMES])
def test_prompts_are_ollamas_and_replies_are_parsed(ollama, store, weights, name):
    config = {"renderer": name, "parser": PARSERS.get(name, name)} if name in NAMES else {}
    config = {"model_family": "gptoss"} if name == "channels" else config
    layers = {"model": weights.read_bytes(), "template": GO.get(name, "{{ .Prompt }}")}
    put_in_store(ollama.models, name, layers, **config)
    creation.adopt(
        store, next(f for f in imports.find_models(ollama.models) if f"/{name}:" in f.name)
    )
    capabilities = ollama.ask("show", model=name)["capabilities"]
    assert ("reason" in store.get(name).summary().abilities) == ("thinking" in capabilities)
    with corral.load(name, slots=1, ctx=4096, threads=1) as model:
        for title, messages, options in cases(name, capabilities):
            answer = ollama.ask(
                "chat", model=name, messages=messages, _debug_render_only=True, **options
            )
            think = options.get("think", "thinking" in capabilities)
            settings = {"enable_thinking": bool(think)}
            settings |= {"reasoning_effort": think} if isinstance(think, str) else {}
            body = {"tools": options.get("tools", []), "chat_template_kwargs": settings}
            ours = ask(model, "/apply-template", messages, **body)["prompt"]
            theirs = answer["_debug_info"]["rendered_template"]
            assert without_first(ours) == without_first(theirs), title
        if name in REPLIES:
            check_parsing(model, weights, *REPLIES[name])


def check_parsing(model, weights, thought, calling):
    count = len(read_header(weights).metadata["tokenizer.ggml.tokens"])
    script = count - len(SCRIPTS) + SCRIPTS.index(thought + (calling or "Yes."))
    # The script is said once, and then the end is likeliest.
    steering = {"logit_bias": [[script, 200], [1, 100]], "presence_penalty": 150, "max_tokens": 3}
    tools = {"tools": TOOLS} if calling else {}
    answer = ask(model, "/v1/chat/completions", [QUESTION], temperature=0, **steering, **tools)
    message = answer["choices"][0]["message"]
    calls = [each["function"] for each in message.get("tool_calls", ())]
    assert [(f["name"], json.loads(f["arguments"])) for f in calls] == [
        ("weather", {"city": "Oslo"})
    ] * bool(calling), message
    assert message.get("reasoning_content", "").strip() == "Hm." * bool(thought)
    assert (message["content"] or "").strip() == ("" if calling else "Yes.")


def header(own):
    metadata = {
        "general.architecture": "llama",
        **({"tokenizer.chat_template": own} if own else {}),
    }
    return Header(metadata, (), 0)


PLAIN = "{{ messages }}<|im_end|>"
ABLE = "{{ tools }}<think><|im_end|>"


@pytest.mark.parametrize(
    ("prompting", "own", "is_published", "source", "note"),
    [
        (Prompting(GO["turns"]), PLAIN, True, "go", ""),
        (Prompting(GO["turns"]), ABLE, True, "own", "does all that Ollama's Go template does"),
        (Prompting(GO["turns"]), ABLE, False, "go", ""),
        (Prompting(GO["tools"]), "{{ tools }}<|im_end|>", True, "go", ""),
        (Prompting(GO["brackets"]), ABLE, True, "go", ""),
        (Prompting("{{ .Prompt }}\n"), PLAIN, True, "own", ""),
        (Prompting(), "", True, "go", "continues the text"),
        (Prompting("{{ html .Prompt }}"), PLAIN, True, "own", "calls html"),
        (Prompting('{{ define "a" }}{{ end }}'), PLAIN, False, "own", "uses {{ define }}"),
        (Prompting("{{ if .System }}"), PLAIN, True, "own", "not valid"),
        (Prompting(GO["turns"], parser="qwen3"), "", True, "go", "parser 'qwen3'"),
        (Prompting("", "qwen3.5", "qwen3.5"), "<function=<think>", True, "own", ""),
        (Prompting("", "qwen3.5", "qwen3.5"), PLAIN, False, "renderer", ""),
        (Prompting("{{ .Prompt }}", "cogito"), PLAIN, True, "own", "renderer 'cogito'"),
        (Prompting(GO["turns"], "cogito"), "", True, "go", "renderer 'cogito'"),
    ],
)
def test_which_template_is_used(prompting, own, is_published, source, note):
    chosen = choose(prompting, header(own), is_published=is_published)
    found = (
        "own" if not chosen.template else "go" if "Go template" in chosen.template else "renderer"
    )
    assert (found, len(chosen.notes)) == (source, bool(note))
    assert note in "".join(chosen.notes)


@pytest.mark.parametrize("prompting", [Prompting(renderer="cogito"), Prompting("{{ js .System }}")])
def test_with_nothing_to_fall_back_on_there_is_no_guess(prompting):
    with pytest.raises(NoTemplate, match="has no chat template"):
        choose(prompting, header(""), is_published=True)


WORDS = ["{{", "}}", "{{- ", " -}}", "if", "else", "end", "range", "with", "break", "(", ")", "|"]
WORDS += [".Messages", ".Role", ".", "$", "$a", ":=", "=", ",", "eq", "index", "slice", "printf"]
WORDS += ['"%s"', '"\\', '"\\ud800"', "'", "`", "1", "1.e", "/*", "*/", " ", "\0", "nil"]


@given(st.lists(st.lists(st.sampled_from(WORDS), max_size=5), max_size=5))
def test_any_text_is_translated_or_refused(actions):
    with contextlib.suppress(GoSyntaxError, Untranslatable):
        source = "".join(f"{{{{ {' '.join(words)} }}}}" for words in actions)
        assert translate(source).jinja.encode()


@pytest.mark.parametrize(
    "source",
    [
        "{{ if 1 }}" * 5000,
        "{{ " + "(" * 5000 + " }}",
        "{{ 1" + " | not" * 5000 + " }}",
        "{{ " + ".a" * 5000 + " }}",
        "{{ range .Tools }}{{ .Function.Parameters.Type" + " | print" * 70 + " }}{{ end }}",
    ],
    ids=range(5),
)
def test_depth_that_would_overflow_the_engines_stack_is_refused(source):
    with pytest.raises(Untranslatable, match="deep"):
        translate(source)
