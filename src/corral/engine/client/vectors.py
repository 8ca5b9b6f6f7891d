"""Embeddings and reranking. Corral builds the tokens, so that it can count and cut them."""

from __future__ import annotations

import base64
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from corral.core.errors import InvalidModel, InvalidRequest
from corral.engine.client import overlong
from corral.engine.client.worker import Worker
from corral.gguf import keys, yes_no
from corral.gguf.header import Header
from corral.gguf.traits import mode_of

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

_QUERY, _DOCUMENT = "{query}", "{document}"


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
    if mode != "rerank":
        return
    remedy = "Name the model's original safetensors repository, and Corral converts it whole."
    if header.architecture == yes_no.ARCHITECTURE:
        # The engine takes the softmax of whatever is there, which for one number is always 1.
        if shapes.get("cls.output.weight", ())[1:] < (2,):
            raise InvalidModel(
                f"{name} lacks the two outputs for yes and no, so its scores would be wrong. "
                + remedy
            )
        chat_template = str(header.metadata.get("tokenizer.chat_template", ""))
        if yes_no.PROMPT_KEY not in header.metadata and not yes_no.takes_pairs(chat_template):
            raise InvalidModel(f"{name} has no prompt for a query and a document. {remedy}")
    if header.architecture != "bert":
        return
    if not {"cls.weight", "cls.output.weight"} <= shapes.keys():
        raise InvalidModel(f"{name} lacks BERT's pooler, so its scores would be wrong. {remedy}")
    segments = shapes.get("token_types.weight", ())[1:]
    if segments > (1,) and keys.SEGMENT_OFFSET not in header.metadata:
        raise InvalidModel(
            f"{name} cannot tell the query from the document, since the engine ignores BERT's "
            f"segments, so its scores would be wrong. {remedy}"
        )


async def overlong_start(worker: Worker, text: str, limit: int) -> overlong.Start | None:
    return await overlong.overlong_start(worker.tokenizer.encode, text, limit)


async def frame_texts(worker: Worker, texts: Sequence[str | Sequence[int]]) -> list[Framed]:
    before, after = await worker.tokenizer.wrapping()
    given = [text for text in texts if isinstance(text, str)]
    bodies = iter(await worker.tokenizer.encode_each(given, parse_special=True))

    def body_of(ids: list[int]) -> list[int]:
        end = len(ids) - len(after)
        if not ids:
            raise InvalidRequest("An input is empty.", "input")
        if end < len(before) or ids[: len(before)] != before or ids[end:] != after:
            raise InvalidRequest(
                f"These token ids are another tokenizer's: this model's inputs have the form "
                f"{' '.join(map(str, (*before, '…', *after)))}. Send text. LangChain's "
                "OpenAIEmbeddings does with check_embedding_ctx_length=False.",
                "input",
            )
        worker.vocabulary.check(ids, "input")
        return ids[len(before) : end]

    found = (next(bodies) if isinstance(text, str) else body_of(list(text)) for text in texts)
    return [Framed(before, body, after) for body in found]


async def frame_pairs(
    worker: Worker, query: str, documents: Sequence[str], cut_at: int | None
) -> list[Framed]:
    """With `cut_at`, a cross-encoder's query gives up its share, as sentence-transformers has it:
    the longer of the two texts is cut first."""
    metadata = worker.launch.files.header.metadata
    if prompt := metadata.get(yes_no.PROMPT_KEY) or await _rendered_prompt(worker):
        return await frame_prompts(worker, prompt, query, documents)
    asked, *bodies = await worker.tokenizer.encode_each([query, *documents], parse_special=True)
    before, after = await worker.tokenizer.wrapping()
    # RoBERTa's family doubles the separator. Early files of XLM-RoBERTa do not say so.
    algorithm = metadata.get("tokenizer.ggml.model")
    doubled = algorithm != "bert" and metadata.get(
        "tokenizer.ggml.add_sep_token", algorithm == "t5"
    )
    between = after * (2 if doubled else 1)
    # The converter added a copy of the vocabulary that carries BERT's second segment.
    shift = metadata.get(keys.SEGMENT_OFFSET, 0)

    def framed(body: list[int]) -> Framed:
        kept = len(asked)
        if cut_at:
            room = cut_at - len(before + between + after)
            kept = room // 2 if kept <= len(body) else room - min(len(body), room // 2)
        second = ([token + shift for token in part] for part in (body, after))
        return Framed(before + asked[:kept] + between, *second)

    return list(map(framed, bodies))


async def frame_prompts(
    worker: Worker, prompt: str, query: str, documents: Sequence[str]
) -> list[Framed]:
    """A token can span the edge of the query or the document, so each is tokenized together with
    the prompt's text around it, as far as the nearest control tokens."""
    if prompt.count(_DOCUMENT) != 1 or _QUERY not in prompt:
        raise InvalidModel("The model's prompt has no place for a query and for one document.")
    vocabulary = worker.vocabulary
    controls = {vocabulary.spelling(token): token for token in vocabulary.special}
    used = sorted((text for text in controls if text and text in prompt), key=len, reverse=True)
    # Text and control tokens alternate.
    pieces = re.split(f"({'|'.join(map(re.escape, used)) or '(?!)'})", prompt)
    middle = next(at for at, piece in enumerate(pieces) if _DOCUMENT in piece)
    lead, trail = (side.replace(_QUERY, query) for side in pieces[middle].split(_DOCUMENT))

    async def fixed(places: range) -> list[int]:
        tokens: list[int] = []
        for at in places:
            if at % 2:
                tokens.append(controls[pieces[at]])
            else:
                tokens += await worker.tokenizer.encode(pieces[at].replace(_QUERY, query))
        return tokens

    opening, closing = await fixed(range(middle)), await fixed(range(middle + 1, len(pieces)))
    texts = [lead, trail, *(lead + document + trail for document in documents)]
    leading, trailing, *wholes = await worker.tokenizer.encode_each(texts)
    framed = []
    for whole in wholes:
        start = _shared_length(leading, whole)
        end = len(whole) - _shared_length(trailing[::-1], whole[start:][::-1])
        framed.append(Framed(opening + whole[:start], whole[start:end], whole[end:] + closing))
    return framed


async def _rendered_prompt(worker: Worker) -> str | None:
    """What a chat template that takes pairs makes of the two places. The engine evaluates it."""
    files = worker.launch.files
    template = files.template or files.header.metadata.get("tokenizer.chat_template", "")
    if not yes_no.takes_pairs(template):
        return None
    instruction = files.header.metadata.get(yes_no.INSTRUCTION_KEY)
    turns = {"system": instruction, "query": _QUERY, "document": _DOCUMENT}
    messages = [{"role": role, "content": text} for role, text in turns.items() if text]
    blame = "The model's template failed on a query and a document"
    answer = await worker.call("/apply-template", {"messages": messages}, blame=blame)
    return str(answer["prompt"])


def _shared_length(left: list[int], right: list[int]) -> int:
    differences = (at for at, (x, y) in enumerate(zip(left, right, strict=False)) if x != y)
    return next(differences, min(len(left), len(right)))


async def pool(worker: Worker, inputs: list[list[int]]) -> NDArray[np.float32]:
    """One row for each input, not normalised. A reranker's score is its first column."""
    import numpy as np

    body = {"input": inputs, "embd_normalize": -1, "encoding_format": "base64"}
    rows = (await worker.call("/v1/embeddings", body))["data"]
    packed = b"".join(base64.b64decode(row["embedding"]) for row in rows)
    return np.frombuffer(packed, np.float32).reshape(len(inputs), -1)
