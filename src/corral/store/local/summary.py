"""The facts that listings show. They are stored, so that no listing reads a header."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from corral.gguf.header import Header
from corral.gguf.traits import infill_tokens, mode_of


@dataclass(frozen=True, slots=True)
class Summary:
    architecture: str = ""
    parameters: int = 0
    quantisation: str = ""
    trained_context: int = 0
    abilities: tuple[str, ...] = ()
    """Of `generate`, `chat`, `reason`, `infill`, `vision`, `embed` and `rerank`."""
    embedding_length: int = 0
    """Absent from the manifests of earlier releases."""

    @property
    def parameter_size(self) -> str:
        scale, unit = (1e9, "B") if self.parameters >= 1e9 else (1e6, "M")
        return f"{self.parameters / scale:.1f}{unit}"


def summarise(weights: Sequence[Header], template: str | None, has_projector: bool) -> Summary:
    first, mode = weights[0], mode_of(weights[0])
    template = template or str(first.metadata.get("tokenizer.chat_template", ""))
    abilities = {
        "chat": bool(template),
        # A guess, until the engine has tried the template: see `abilities.py`.
        "reason": bool(
            re.search(r"<think>|reasoning_content|enable_thinking|\.thinking", template)
        ),
        "infill": infill_tokens(first.metadata) is not None,
        "vision": has_projector,
    }
    context = first.get("context_length")
    return Summary(
        first.architecture,
        sum(math.prod(tensor.shape) for header in weights for tensor in header.tensors),
        _quantisation(weights),
        context if isinstance(context, int) else 0,
        (mode, *(name for name, has in abilities.items() if has and mode == "generate")),
        width if isinstance(width := first.get("embedding_length"), int) else 0,
    )


def _quantisation(weights: Sequence[Header]) -> str:
    from gguf import LlamaFileType

    try:
        name = LlamaFileType(weights[0].metadata.get("general.file_type", -1)).name
    except ValueError:
        sizes: Counter[str] = Counter()
        for tensor in (tensor for header in weights for tensor in header.tensors):
            sizes[tensor.type] += tensor.size_bytes
        return max(sizes, key=sizes.__getitem__, default="")
    return name.removeprefix("MOSTLY_").removeprefix("ALL_")
