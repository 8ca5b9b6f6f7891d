"""Embeddings and reranking. Corral builds the tokens, so that it can count and cut them."""

from __future__ import annotations

import base64
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from corral.core.errors import InvalidModel
from corral.engine.client.worker import Worker
from corral.gguf.header import Header
from corral.gguf.traits import mode_of

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

_SEGMENT_OFFSET = "corral.segment_offset"


@dataclass(frozen=True, slots=True)
class Framed:
    """A text's tokens between those that must stay whole if it is cut."""

    before: list[int]
    body: list[int]
    after: list[int]

    def __len__(self) -> int:
        return len(self.before) + len(self.body) + len(self.after)

    def within(self, limit: int) -> list[int]:
        room = max(limit - len(self.before) - len(self.after), 0)
        return [*self.before, *self.body[:room], *self.after]


def check_head(name: str, header: Header) -> None:
    """Refuse the files that the engine would run, but to numbers that mean nothing."""
    mode, shapes = mode_of(header), {tensor.name: tensor.shape for tensor in header.tensors}
    if mode == "embed" and not header.get("pooling_type"):
        raise InvalidModel(f"{name} does not say how to pool its tokens into one vector.")
    if mode != "rerank" or header.architecture != "bert":
        return
    remedy = "Name the model's original safetensors repository, and Corral converts it whole."
    if not {"cls.weight", "cls.output.weight"} <= shapes.keys():
        raise InvalidModel(f"{name} lacks BERT's pooler, so its scores would be wrong. {remedy}")
    segments = shapes.get("token_types.weight", ())[1:]
    if segments > (1,) and _SEGMENT_OFFSET not in header.metadata:
        raise InvalidModel(
            f"{name} cannot tell the query from the document, since the engine ignores BERT's "
            f"segments, so its scores would be wrong. {remedy}"
        )


async def frame_texts(worker: Worker, texts: Sequence[str | Sequence[int]]) -> list[Framed]:
    before, after = await worker.wrapping()
    bodies = iter(await worker.tokenize_each([text for text in texts if isinstance(text, str)]))
    framed = []
    for text in texts:
        if isinstance(text, str):
            framed.append(Framed(before, next(bodies), after))
        else:
            worker.vocabulary.check(text, "input")
            framed.append(Framed([], list(text), []))
    return framed


async def frame_pairs(worker: Worker, query: str, documents: Sequence[str]) -> list[Framed]:
    metadata = worker.launch.files.header.metadata
    asked, *bodies = await worker.tokenize_each([query, *documents])
    if template := metadata.get("tokenizer.chat_template.rerank"):
        sides: list[list[int]] = [[]]
        for piece in re.split(r"(\{query\}|\{document\})", template):
            if piece == "{document}":
                sides.append([])
            else:
                own = piece != "{query}"
                sides[-1] += await worker.tokenize(piece, parse_special=True) if own else asked
        return [Framed(sides[0], body, sides[-1]) for body in bodies]
    before, after = await worker.wrapping()
    # RoBERTa's family doubles the separator.
    doubled = metadata.get("tokenizer.ggml.model") != "bert" and metadata.get(
        "tokenizer.ggml.add_sep_token"
    )
    head = before + asked + after * (2 if doubled else 1)
    # The converter added a copy of the vocabulary that carries BERT's second segment.
    shift = metadata.get(_SEGMENT_OFFSET, 0)
    return [Framed(head, [t + shift for t in body], [t + shift for t in after]) for body in bodies]


async def pool(worker: Worker, inputs: list[list[int]]) -> NDArray[np.float32]:
    """One row for each input, not normalised. A reranker's score is its first column."""
    import numpy as np

    body = {"input": inputs, "embd_normalize": -1, "encoding_format": "base64"}
    rows = (await worker.call("/v1/embeddings", body))["data"]
    packed = b"".join(base64.b64decode(row["embedding"]) for row in rows)
    return np.frombuffer(packed, np.float32).reshape(len(inputs), -1)
