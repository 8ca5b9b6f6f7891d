"""LaTeX as a tree of MathML, which browsers draw by themselves."""

from __future__ import annotations

import re
from typing import Any
from xml.etree import ElementTree

from math_core import LatexError, LatexToMathML

_CONVERTER = LatexToMathML(fancy_error=False, allow_unreliable_rendering=True)
_DELIMITED = re.compile(r"\s*(?:\$\$(.*)\$\$|\\\[(.*)\\\]|\$(.*)\$|\\\((.*)\\\))\s*", re.DOTALL)
# A few hundred characters of macros expand to megabytes.
_MACRO = re.compile(r"\\(?:(?:new|renew|provide)command|[gex]?def|let)(?![A-Za-z])")
_LONGEST, _DEEPEST = 4000, 60


def formula(source: str) -> list[Any] | None:
    """`source` has its delimiters. None if it is unfinished, or no LaTeX that can be drawn."""
    if len(source) > _LONGEST or not (found := _DELIMITED.fullmatch(source)):
        return None
    assert found.lastindex
    latex, is_display = found[found.lastindex], found.lastindex <= 2
    # The converter recurses, and has little stack on a thread.
    if sum(map(latex.count, "{\\^_")) > 10 * _DEEPEST or _MACRO.search(latex):
        return None
    # Models break lines with no environment, and the converter would run those together.
    if "\\\\" in latex and "\\begin" not in latex and "\\substack" not in latex:
        latex = rf"\begin{{aligned}}{latex}\end{{aligned}}"
    # To LaTeX, this would make a comment of the rest.
    latex = re.sub(r"(?<!\\)%", r"\\%", latex)
    try:
        markup = _CONVERTER.convert_with_local_state(latex, displaystyle=is_display)
        tree = _tree(ElementTree.fromstring(markup), 0)
    except (LatexError, ElementTree.ParseError, ValueError):
        return None
    tree[1]["source"] = source.strip()
    return tree


def _tree(element: ElementTree.Element, depth: int) -> list[Any]:
    if depth > _DEEPEST:
        raise ValueError
    children = [_tree(child, depth + 1) for child in element] or filter(None, [element.text])
    return [element.tag, dict(element.attrib), *children]
