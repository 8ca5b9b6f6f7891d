"""Chooses a model's chat template from what Ollama knows about it and what its file holds."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass

from corral.core.errors import InvalidRequest
from corral.gguf.header import Header
from corral.gguf.traits import mode_of
from corral.store.local.package import Package
from corral.store.ollama.templates.renderers import find_renderer
from corral.store.ollama.templates.syntax import GoSyntaxError, Untranslatable
from corral.store.ollama.templates.translation import translate

# Ollama's stand-in where a model has no template, or a renderer.
_BARE = "{{ .Prompt }}"
_IS_BARE = re.compile(r"\s*(\{\{-?\s*\.Prompt\s*-?\}\}\s*)?")
_SPECIAL_TOKEN = re.compile(r"<[|｜][^<>\s]{1,40}>|\[/?[A-Z_]{4,40}\]|<start_of_turn>")
# What a Go template reads to do a thing, and what a Jinja template holds to do it.
_ABILITIES = {"Tools": r"\btools\b", "Thinking": r"<think>|reasoning_content|\.thinking"}
_OWN = "Chats use the template in the GGUF file"


@dataclass(frozen=True, slots=True)
class Prompting:
    """How Ollama would write a model's prompts, and read its replies."""

    template: str = ""
    """In Go."""
    renderer: str = ""
    parser: str = ""

    def __bool__(self) -> bool:
        return bool(self.template or self.renderer or self.parser)


class NoTemplate(Exception):
    """Why a model could not chat, worded to follow its name."""


def is_jinja(template: str) -> bool:
    """For a template that a user wrote. Raises if it is neither Jinja nor Go."""
    try:
        translate(template)
    except GoSyntaxError as error:
        if _looks_like_jinja(template):
            return True
        raise InvalidRequest(
            f"TEMPLATE is neither Jinja nor a valid Go template: {error}.", "template"
        ) from None
    except Untranslatable:
        return _looks_like_jinja(template)
    return "{{" not in template and "{%" in template


def choose(prompting: Prompting, header: Header, *, is_published: bool) -> Package:
    """A package with the template, unless the file's own is to be used, and notes on the choice.

    What a user asks for is followed. What a publisher chose gives way to the file's own template
    where that does as much, since the engine parses replies best with the original.
    """
    if mode_of(header) != "generate":
        return Package()
    own = str(header.metadata.get("tokenizer.chat_template", ""))
    parameters = sum(math.prod(tensor.shape) for tensor in header.tensors)
    if renderer := find_renderer(prompting.renderer, parameters):
        is_same_format = all(mark in own for mark in renderer.marks)
        return Package(template=None if is_same_format else renderer.jinja())
    is_bare = bool(_IS_BARE.fullmatch(prompting.template))
    if prompting.renderer and (own or is_bare):
        lack = f"needs Ollama's renderer {prompting.renderer[:80]!r}, which Corral lacks"
        return _falling_back(own, lack)
    notes = []
    if prompting.renderer:
        notes.append(f"Corral lacks Ollama's renderer {prompting.renderer[:80]!r}.")
    if prompting.parser:
        parser = prompting.parser[:80]
        notes.append(f"Replies are parsed by their template, not by Ollama's parser {parser!r}.")
    if is_bare and not is_published and not prompting.template:
        return Package(notes=tuple(notes))
    if is_bare and is_published:
        if own:
            return Package(notes=tuple(notes))
        notes.append("It has no chat template, so it continues the text of a message.")
    try:
        translation = translate(_BARE if is_bare else prompting.template)
    except GoSyntaxError as error:
        return _falling_back(own, f"has a Go template that is not valid: {error}")
    except Untranslatable as error:
        return _falling_back(own, f"has a Go template that cannot be translated: it {error}")
    if is_published and _does_as_much(own, prompting.template, translation.fields):
        return Package(notes=(*notes, f"{_OWN}, which does all that Ollama's Go template does."))
    return Package(template=translation.jinja, notes=tuple(notes))


def _looks_like_jinja(template: str) -> bool:
    return "{%" in template or bool(re.search(r"\{\{-?\s*messages", template))


def _falling_back(own: str, cause: str) -> Package:
    if not own:
        raise NoTemplate(f"{cause}, and its GGUF file has no chat template")
    return Package(notes=(f"It {cause}. {_OWN}.",))


def _does_as_much(own: str, go: str, fields: frozenset[str]) -> bool:
    """Whether it has tools or reasoning to parse, all that `go` has, in the same format."""
    abilities = {name for name, pattern in _ABILITIES.items() if re.search(pattern, own)}
    is_same_format = any(token in own for token in _SPECIAL_TOKEN.findall(go))
    return bool(abilities) and abilities >= fields & _ABILITIES.keys() and is_same_format
