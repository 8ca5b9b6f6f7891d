"""The chat formats that are compiled into Ollama, which a model names as its `renderer`."""

from __future__ import annotations

from dataclasses import dataclass

from corral.store.ollama.templates.expressions import quoted
from corral.store.ollama.templates.translation import packaged

# Ollama takes a Gemma 4 from this size on to want an empty thought when it is not to think.
_LARGE_GEMMA4_PARAMETERS = 11e9
_OLMO = (
    "You are Olmo, a helpful AI assistant built by Ai2. Your date cutoff is December 2024, and "
    "your model weights are available at https://huggingface.co/allenai."
)


@dataclass(frozen=True, slots=True)
class Renderer:
    marks: tuple[str, ...]
    """What any template of this format holds."""
    files: tuple[str, ...]
    start: str = ""
    """Jinja that tells the files which variant this is."""

    def jinja(self) -> str:
        return self.start + "".join(packaged(f"renderers/{name}") for name in self.files)


def _setting(name: str, code: str) -> str:
    return f"{{%- set {name} = {code} -%}}\n"


def _thought(opening: str = "", closing: str = "") -> str:
    """A model that does not reason must not even name the field, which listings look for."""
    thought = "message['reasoning_content']"
    code = f"({quoted(opening)} ~ {thought} ~ {quoted(closing)}) if {thought} else ''"
    body = f"{{{{- {code} -}}}}" if opening else ""
    return f"{{%- macro thought_of(message) -%}}{body}{{%- endmacro -%}}\n"


def _olmo(file: str, persona: str) -> Renderer:
    return Renderer(("<functions>",), ("common", file), _setting("persona", quoted(persona)))


_QWEN3_VL = ("common", "qwen3_vl", "qwen_turns")
_RENDERERS = {
    "gemma4-small": Renderer(("<|turn>",), ("gemma4",), _setting("is_large", "false")),
    "gemma4-large": Renderer(("<|turn>",), ("gemma4",), _setting("is_large", "true")),
    "qwen3.5": Renderer(
        ("<function=", "<think>"), ("common", "qwen_xml_calls", "qwen35", "qwen_turns")
    ),
    "qwen3-coder": Renderer(
        ("<function=",), ("common", "qwen_xml_calls", "qwen3_coder", "qwen_turns")
    ),
    "qwen3-vl-instruct": Renderer(
        ("<tool_call>", "<|im_start|>"), _QWEN3_VL, _thought() + _setting("opening", "''")
    ),
    "qwen3-vl-thinking": Renderer(
        ("<tool_call>", "<think>"),
        _QWEN3_VL,
        _thought("<think>\n", "\n</think>\n\n") + _setting("opening", quoted("<think>\n")),
    ),
    "olmo3": _olmo("olmo3", "You are a helpful function-calling AI assistant."),
    "olmo3.1": _olmo("olmo3", _OLMO),
    "olmo3-think": _olmo("olmo3_think", _OLMO),
    "olmo3-32b-think": _olmo("olmo3_think", "You are a helpful AI assistant."),
    "lfm2": Renderer(("List of tools",), ("common", "lfm2"), _thought()),
    "lfm2-thinking": Renderer(
        ("List of tools",), ("common", "lfm2"), _thought("<think>", "</think>")
    ),
    "glm-4.7": Renderer(("<arg_key>",), ("common", "glm47")),
}
NAMES = (*_RENDERERS, "gemma4")


def find_renderer(name: str, parameters: int) -> Renderer | None:
    if name == "gemma4":
        name += "-large" if parameters >= _LARGE_GEMMA4_PARAMETERS else "-small"
    return _RENDERERS.get(name)
