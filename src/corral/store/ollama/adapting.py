"""What one of Ollama's models needs in order to run here: its files rewritten, and a template."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from corral.gguf.header import Header
from corral.store.local.manifest import Role
from corral.store.local.package import Package
from corral.store.ollama.layouts.families import lacks_pre_tokenizer
from corral.store.ollama.layouts.rewriting import Rewrite
from corral.store.ollama.refusals import advice, architecture_problem
from corral.store.ollama.templates.choice import NoTemplate, Prompting, choose

_NO_PRE_TOKENIZER = "Its GGUF file does not say how to split text, which can make replies worse."


def adapt(
    name: str, headers: Sequence[tuple[Role, Header]], package: Package, prompting: Prompting
) -> tuple[Package, str | None]:
    """The package with its template, and why the model cannot run, if it cannot.

    The reason ends in a command, with no full stop.
    """
    rewrite = Rewrite(name, headers)
    weights = rewrite.headers()[0][1]
    problem = rewrite.problem or architecture_problem(weights)
    try:
        chosen = choose(prompting, weights, is_published=True)
    except NoTemplate as error:
        chosen, problem = Package(notes=(f"It {error}.",)), problem or str(error)
    notes = [*chosen.notes, *[_NO_PRE_TOKENIZER] * lacks_pre_tokenizer(weights)]
    package = replace(package, template=chosen.template or package.template).noting(notes)
    return package, problem and f"{name} {problem}. {advice(name, headers[0][1].architecture)}"
