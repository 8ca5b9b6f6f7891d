"""Converts with llama.cpp's own converter, whose F16 tensors are quantised as they arrive."""

from __future__ import annotations

import logging
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import PoolingType
from pydantic import BaseModel

from corral.core.errors import InvalidModel
from corral.core.util.progress import Progress, Update
from corral.core.util.units import MIB
from corral.gguf.encoding import encode_header, encode_value, padding
from corral.gguf.header import Header, Tensor, parse_header
from corral.gguf.traits import mode_of
from corral.store.convert import sentence
from corral.store.convert.checkpoint import Checkpoint, Unconvertible
from corral.store.convert.plan import Metadata, Precision
from corral.store.convert.preprocessing import preprocessing_metadata
from corral.store.convert.quantiser import Quantiser
from corral.store.convert.upstream.upstream_process import Child, running
from corral.store.convert.variants import VARIANTS, size_bytes, tensor_types
from corral.store.convert.weights import Floats, Shape
from corral.store.convert.writer import in_range
from corral.store.local.files import require_space
from corral.store.local.manifest import Role

logger = logging.getLogger(__name__)

# Small matrices that `llama-quantize` leaves alone, and heads that a score hangs on.
_UNQUANTISED = re.compile(
    r"^cls|^dense_|altup|laurel|per_layer_model_proj|time_mix_[wvag]\d|indexer|hc_|attn_rel_b"
)
_TABLES = ("token_embd.weight", "per_layer_token_embd.weight", "output.weight")
# The engine's server has no way to run these.
_NOT_SERVED = {
    "t5": "an encoder with a decoder",
    "wavtokenizer-dec": "a model that makes audio",
    **dict.fromkeys(("dream", "llada", "llada-moe", "rnd1"), "a diffusion model"),
}
_BLOCK_BYTES = MIB // 4


def is_installed() -> bool:
    return all(map(find_spec, ("torch", "transformers", "sentencepiece")))


def advice() -> str:
    is_tool = (Path(sys.prefix) / "uv-receipt.toml").exists()
    command = "uv tool install" if is_tool else "pip install"
    return f"install the extra `convert`. In Corral's folder, run: {command} '.[convert]'"


class _Config(BaseModel):
    architectures: list[str] = []
    id2label: dict[str, object] = {"0": "", "1": ""}


class _Matrix(NamedTuple):
    name: str
    shape: Shape
    precision: Precision


@dataclass(frozen=True, slots=True)
class _File:
    """What the converter is about to send."""

    role: Role
    header: Header
    encoded: bytes
    fixed: frozenset[str]
    added: Metadata

    def header_as(self, variant: str) -> Header:
        """Its offsets mean nothing."""
        variant = "F16" if self.role == "projector" else variant
        matrices = [
            _Matrix(t.name, t.shape[::-1], "high" if t.name in _TABLES else "any")
            for t in self.header.tensors
            if t.type == "F16" and t.name not in self.fixed and not _UNQUANTISED.search(t.name)
        ]
        changes = {
            matrix.name: (kind.name, size_bytes(matrix, kind))
            for matrix, kind in zip(matrices, tensor_types(matrices, variant), strict=True)
        }
        tensors = [
            Tensor(t.name, t.shape, *changes.get(t.name, (t.type, t.size_bytes)), 0)
            for t in self.header.tensors
        ]
        metadata = {**self.header.metadata, **self.added}
        metadata["general.file_type"] = int(VARIANTS[variant])
        return Header(metadata, tensors, sum(tensor.size_bytes for tensor in tensors))


class UpstreamConverter:
    """A projector that it cannot make is left out."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        variant: str,
        tools: Path,
        progress: Progress,
        roles: Sequence[Role],
    ) -> None:
        self._checkpoint, self._variant, self._roles = checkpoint, variant, roles
        self._tools, self._progress = tools, progress

    def headers(self) -> dict[Role, Header]:
        return {file.role: file.header_as(self._variant) for file in self._foreseen}

    def variants(self) -> dict[str, int]:
        return {variant: self._foreseen[0].header_as(variant).file_bytes for variant in VARIANTS}

    def write(self, folder: Path, progress: Progress) -> dict[Role, Path]:
        # Weights are not worth downloading without room, or a quantiser, to convert them.
        headers = self.headers()
        require_space(folder, sum(header.file_bytes for header in headers.values()))
        names = {tensor.type for header in headers.values() for tensor in header.tensors}
        kinds = [kind for kind in Type if kind.name in names]
        Quantiser(kinds).check()
        if not (roles := list(headers)):
            return {}
        with (
            running(self._checkpoint, roles, self._tools, progress, folder) as child,
            Quantiser(kinds) as quantiser,
        ):
            for role in roles:
                self._write(child, self._announced(child, role), folder / role, quantiser)
        return {role: folder / role for role in roles}

    @cached_property
    def _foreseen(self) -> list[_File]:
        files = []
        with running(self._checkpoint, self._roles, self._tools, self._progress) as child:
            for role in self._roles:
                try:
                    files.append(self._announced(child, role))
                except Unconvertible as reason:
                    if role == "weights":
                        raise
                    if self._checkpoint.has("preprocessor_config.json"):
                        logger.warning("%s takes no images: %s.", self._checkpoint.name, reason)
        return files

    def _announced(self, child: Child, role: Role) -> _File:
        answer = child.answer()
        if error := answer.get("error"):
            raise Unconvertible(f"llama.cpp's converter says: {error.rstrip('.!')}")
        encoded = (child.folder / role).read_bytes()
        # The tensors' data is not in that file.
        header = parse_header(
            lambda at, length: encoded[at : at + length].ljust(length, b"\0"),
            sys.maxsize,
            f"The converted {role} of {self._checkpoint.name}",
        )
        if role == "projector" and not header.get("has_vision_encoder"):
            raise Unconvertible("its encoder is for audio")
        added = _completion(self._checkpoint, header) if role == "weights" else {}
        return _File(role, header, encoded, frozenset(answer["fixed"]), added)

    def _write(self, child: Child, file: _File, path: Path, quantiser: Quantiser) -> None:
        header, spans = file.header_as(self._variant), file.header.spans
        values = {key: file.encoded[span.start : span.stop] for key, span in spans.items()}
        for key in (*file.added, "general.file_type"):
            values[key] = encode_value(header.metadata[key])
        label = f"Converting to {self._variant}" if file.role == "weights" else "Making a projector"
        done = 0
        with path.open("wb") as output:
            output.write(encode_header(values, header.tensors))
            for sent, stored in zip(file.header.tensors, header.tensors, strict=True):
                for data in _converted(child, sent, stored.type, quantiser):
                    done += output.write(data)
                    self._progress(Update(label, done, header.file_bytes))
                output.write(padding(stored.size_bytes))


def _converted(child: Child, tensor: Tensor, kind: str, quantiser: Quantiser) -> Iterator[bytes]:
    row_bytes = 2 * tensor.shape[0]
    update = max(_BLOCK_BYTES // row_bytes, 1) * row_bytes
    sizes = (min(update, tensor.size_bytes - at) for at in range(0, tensor.size_bytes, update))
    blocks = map(child.read, sizes)
    if tensor.type != "F16":
        return blocks

    def floats(block: bytes) -> Floats:
        rows = np.frombuffer(block, np.float16).reshape(-1, tensor.shape[0])
        return in_range(tensor.name, rows.astype(np.float32), Type[kind])

    return quantiser.quantise(map(floats, blocks), Type[kind])


def _completion(checkpoint: Checkpoint, header: Header) -> Metadata:
    """What its header lacks. The converter passes over much that it cannot carry, so that is
    refused here."""
    if kind := _NOT_SERVED.get(header.architecture):
        raise InvalidModel(f"{checkpoint.name} is {kind}, which the engine's server does not run.")
    config, mode = checkpoint.read("config.json", _Config), mode_of(header)
    if any(name.endswith("Classification") for name in config.architectures[:1]) and (
        mode != "rerank" or len(config.id2label) != 1
    ):
        raise Unconvertible("it is a classifier that the engine cannot run as a reranker")
    has_dense = any(tensor.name.startswith("dense_") for tensor in header.tensors)
    modules = sentence.read_modules(checkpoint, ["Pooling", *["Dense"] * has_dense])
    added = Metadata()
    if mode == "embed":
        # As sentence-transformers would pool, which for a bare encoder is by the mean.
        file = modules.get("Pooling")
        pooling = sentence.read_pooling(checkpoint, file) if file else PoolingType.MEAN
        added[f"{header.architecture}.pooling_type"] = int(pooling)
    return added | preprocessing_metadata(checkpoint, header)
