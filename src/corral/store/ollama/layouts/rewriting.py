"""Applies the table of layouts to a model's files. The originals are only ever read."""

from __future__ import annotations

import hashlib
import re
import struct
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from corral.core.errors import InvalidModel
from corral.core.util.progress import Update
from corral.gguf.header import Header, read_header
from corral.store.local.disk import Disk, Workspace
from corral.store.local.files import require_space, sha256_of
from corral.store.local.manifest import Layer, Manifest, Role, fingerprint
from corral.store.ollama.layouts import tensors, towers
from corral.store.ollama.layouts.families import LAYOUTS
from corral.store.ollama.layouts.plan import Copied, Layout, RewritePlan, Tower, has_tensor

# Raise this when the output changes, so that a pull redoes older rewrites.
VERSION = 1
REWRITTEN = "It was rewritten from Ollama's GGUF layout into llama.cpp's."

_VISION = r"^(v\.(?!clamp_data)|mm\.(?!a\.))"
_LEFT_OUT = {
    r"^(a|mm\.a)\.": "Its audio encoder is left out.",
    r"^mtp\.": "Its multi-token prediction head is left out.",
}
_NO_VISION = "Its vision tower is left out, so it takes no images."
_BUNDLED = r"^(v|a|s|mm|mtp|model\.vision_tower)\."
# The engine adds these or convolves with them, which not every backend can do in another type.
_FULL_PRECISION = r"\.bias$|^v\.(patch|position)_embd\."
_ROPE_SCALINGS = ("none", "linear", "yarn", "longrope")
# What an odd header makes the table's functions raise.
_SURPRISES = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError, struct.error)


class Rewrite:
    """What becomes of a model's files, decided from their headers alone."""

    def __init__(self, name: str, headers: Sequence[tuple[Role, Header]]) -> None:
        self._name, self._headers = name, headers
        self._plans: dict[int, list[tuple[Role, RewritePlan]]] = {}
        self.notes: list[str] = []
        self.problem: str | None = None
        """Why a file that needs rewriting cannot have it, worded to follow the model's name."""
        roles = [role for role, _ in headers]
        for at, (role, header) in enumerate(headers):
            if role not in ("weights", "projector") or roles.count(role) > 1:
                continue
            try:
                if layout := _layout_of(role, header):
                    self._plans[at] = [(role, _plan(layout, header, role))]
                    if role == "weights":
                        self._plans[at] += self._unbundle(layout, header, "projector" in roles)
                elif role == "weights" and has_tensor(_BUNDLED)(header):
                    self.problem = "is in a GGUF layout that only Ollama can load"
            except _SURPRISES as error:
                self.problem = f"is in a GGUF layout that Corral cannot rewrite ({error!s:.200})"
        if self._plans:
            self.notes.insert(0, REWRITTEN)

    @property
    def is_needed(self) -> bool:
        return bool(self._plans)

    @property
    def size_bytes(self) -> int:
        """About what the new files take."""
        return sum(plan.header().file_bytes for made in self._plans.values() for _, plan in made)

    def recipe(self, original: str) -> str:
        return fingerprint(["layout", VERSION, original]) if self._plans else original

    def headers(self) -> list[tuple[Role, Header]]:
        """Those of the files that `apply` gives."""
        found: list[tuple[Role, Header]] = []
        for at, original in enumerate(self._headers):
            found += [(role, plan.header()) for role, plan in self._plans.get(at, ())] or [original]
        return found

    def apply(self, work: Workspace, layers: Sequence[Layer]) -> list[Layer]:
        """`layers` go with the headers. Those that need no change come back as they are."""
        require_space(work.folder, self.size_bytes)
        made: list[Layer] = []
        for at, layer in enumerate(layers):
            if plans := self._plans.get(at):
                source = work.staged.pop(layer, None) or work.disk.path_of(layer)
                self._verify(work, layer)
                made += [self._write(work, source, role, plan) for role, plan in plans]
            else:
                made.append(layer)
        return made

    def _unbundle(
        self, layout: Layout, header: Header, has_projector: bool
    ) -> list[tuple[Role, RewritePlan]]:
        self.notes += [note for names, note in _LEFT_OUT.items() if has_tensor(names)(header)]
        if has_projector or not has_tensor(r"^(v|model\.vision_tower)\.")(header):
            return []
        try:
            if layout.tower:
                return [("projector", _projector(layout.tower, header))]
        except _SURPRISES:
            pass  # The model is still good for text.
        self.notes.append(_NO_VISION)
        return []

    def _verify(self, work: Workspace, layer: Layer) -> None:
        """Damage to somebody else's blob would pass unseen under the new file's digest."""
        if layer.path and layer.digest:
            found = sha256_of(Path(layer.path), f"Verifying {self._name}", work.progress)
            if f"sha256:{found}" != layer.digest:
                raise InvalidModel(f"{layer.path} is damaged: it does not match its digest.")

    def _content(self, plan: RewritePlan, source: BinaryIO) -> Iterator[bytes]:
        try:
            yield from plan.content(source)
        except (*_SURPRISES, NotImplementedError) as error:
            raise InvalidModel(f"{self._name} is damaged ({error!s:.200}).") from None

    def _write(self, work: Workspace, original: Path, role: Role, plan: RewritePlan) -> Layer:
        path, digest = work.folder / f"rewritten-{role}", hashlib.sha256()
        label, total = f"Rewriting the {role} of {self._name}", plan.header().file_bytes
        with original.open("rb") as source, path.open("wb") as file:
            for block in self._content(plan, source):
                digest.update(block)
                file.write(block)
                work.progress(Update(label, min(file.tell(), total), total))
        layer = Layer(role, f"sha256:{digest.hexdigest()}", path.stat().st_size)
        return layer if work.keep(layer) else work.stage(role, path, digest.hexdigest())


def read_any_layout(path: Path, name: str) -> Header:
    return read_header(path, name=name, types=tensors.OLLAMAS_TYPES)


def discard(disk: Disk, originals: Iterable[Layer]) -> None:
    """Removes their blobs as a nameless model's, so those that some model uses stay."""
    if layers := tuple(originals):
        disk.collect(Manifest("", layers).blobs)


def may_need_rewriting(architecture: str) -> bool:
    return any(architecture in layout.architectures for layout in LAYOUTS)


def _layout_of(role: Role, header: Header) -> Layout | None:
    if (role == "projector") != (header.architecture == "clip"):
        return None
    rows = [layout for layout in LAYOUTS if header.architecture in layout.architectures]
    if signed := next((layout for layout in rows if layout.sign(header)), None):
        return signed
    # A row that only mends a tokenizer knows nothing of what is bundled with it.
    knowing = [layout for layout in rows if layout.tower or layout.renames]
    is_bundled = role == "weights" and has_tensor(_BUNDLED)(header)
    return knowing[-1] if knowing and is_bundled else None


def _plan(layout: Layout, header: Header, role: Role) -> RewritePlan:
    plan, start = (
        RewritePlan(header, layout.becomes or header.architecture),
        f"{header.architecture}.",
    )
    is_weights = role == "weights"
    for key in header.metadata:
        own = key.removeprefix(start)
        if own == key and key != "general.alignment":
            plan.values[key] = Copied(key)
        elif own != key and not (is_weights and own.startswith(("vision.", "audio.", "mm."))):
            plan.set(own, Copied(key))
    for tensor in header.tensors:
        if not (is_weights and re.search(_BUNDLED, tensor.name)):
            rows = tensors.copied(tensor)
            is_packed = rows.type == tensors.PACKED_MXFP4
            plan.tensors[tensor.name] = tensors.as_ggml_mxfp4(rows) if is_packed else rows
    if plan.get("rope.scaling.type") not in _ROPE_SCALINGS:
        # Ollama copies any word from the checkpoint, and the engine aborts on one it does not know.
        plan.set("rope.scaling.type", None)
    for key, value in layout.defaults.items():
        if plan.get(key) is None:
            plan.set(key, value)
    for key, value in layout.overrides.items():
        plan.set(key, value)
    plan.rename(layout.renames)
    return _finished(plan, layout)


def _projector(tower: Tower, header: Header) -> RewritePlan:
    plan = RewritePlan(
        header, "clip", {"general.type": "mmproj", "clip.projector_type": tower.kind}
    )
    for key, value in (towers.KEYS | dict(tower.keys)).items():
        plan.set(key, value)
        if not plan.get(key):
            raise KeyError(key)
    plan.tensors = {t.name: tensors.copied(t) for t in header.tensors if re.search(_VISION, t.name)}
    plan.rename(towers.RENAMES | dict(tower.renames))
    return _finished(plan, tower)


def _finished(plan: RewritePlan, row: Layout | Tower) -> RewritePlan:
    for edit in row.edits:
        edit(plan)
    for name, rows in plan.tensors.items():
        if len(rows.shape) == 1 or re.search(_FULL_PRECISION, name):
            plan.tensors[name] = tensors.as_floats(rows)
    return plan
