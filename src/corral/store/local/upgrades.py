"""Gives a model that an earlier Corral converted the metadata that a conversion has today.

That comes from the small files of its source, where they still are. Without them, the model runs
as a third party's GGUF file does.
"""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from corral.core.errors import CorralError
from corral.core.util.progress import Progress, Update
from corral.core.util.units import MIB
from corral.gguf import keys
from corral.gguf.encoding import encode_header, encode_value
from corral.gguf.header import Header, read_header
from corral.store.local.disk import Workspace
from corral.store.local.files import require_space
from corral.store.local.manifest import Layer, Manifest
from corral.store.model import LocalModel
from corral.store.sources.file_sets import Folder, conversion_recipes
from corral.store.store import Store, key_of

logger = logging.getLogger(__name__)


def upgrade_all(store: Store, progress: Progress) -> None:
    for model in store.models():
        if model.manifest and _may_be_converted(model.manifest):
            upgraded(store, model, progress)


def upgraded(store: Store, model: LocalModel, progress: Progress) -> LocalModel:
    """Every name that shares its weights moves to the new file. Uses no network."""
    try:
        if not model.manifest or not (header := _outdated_header(model.manifest, model.weights[0])):
            return model
        old = model.manifest.layers[0]
        sharing = [
            (m, m.manifest) for m in store.models() if m.manifest and old in m.manifest.layers
        ]
        found = (_missing_metadata(manifest, header) for _, manifest in sharing)
        if not (added := next(filter(None, found), None)):
            return model
        store.require_intact(model)
        new = None
        # The names that know the source go last, so that a kill leaves the way to it.
        for each, manifest in sorted(sharing, key=lambda pair: bool(pair[1].source)):
            with store.explaining(), store.disk.workspace(key_of(each), progress) as work:
                # Another process may have got there first.
                now = store.disk.read(work.key)
                if now and now.manifest == manifest and all(map(work.keep, manifest.layers)):
                    if not (new and work.keep(new)):
                        new = _rewritten(work, old, header, added)
                    layers = tuple(new if layer == old else layer for layer in manifest.layers)
                    store.disk.commit(work, replace(manifest, layers=layers))
    except CorralError as error:
        logger.warning("The tokenizer of %s could not be updated. %s", model.name, error)
    return store.get(model.name)


def _may_be_converted(manifest: Manifest) -> bool:
    return manifest.source.startswith("hf://") or Path(manifest.source).is_absolute()


def _outdated_header(manifest: Manifest, weights: Path) -> Header | None:
    """Corral's own conversions have no name inside. Of generators, few have anything to gain."""
    is_generator = "generate" in manifest.summary.abilities
    if is_generator and manifest.summary.architecture != "llama":
        return None
    metadata = (header := read_header(weights)).metadata
    if metadata.keys() & {"general.name", keys.TOKENIZER_JSON, keys.PREPEND_SCHEME}:
        return None
    return None if is_generator and not metadata.get("tokenizer.ggml.add_space_prefix") else header


def _missing_metadata(manifest: Manifest, header: Header) -> Mapping[str, object]:
    if not _may_be_converted(manifest):
        return {}
    from corral.store.convert.checkpoint import Checkpoint, Unconvertible
    from corral.store.convert.preprocessing import preprocessing_metadata
    from corral.store.sources import hub

    with contextlib.suppress(CorralError, Unconvertible, OSError):
        if manifest.source.startswith("hf://"):
            name, _, commit = manifest.source.removeprefix("hf://").partition("@")
            source = Folder(hub.cache_folder(name) / "snapshots" / commit)
            source.name = name
        else:
            source = Folder(Path(manifest.source))
            if manifest.recipe not in conversion_recipes(source, manifest.variant):
                return {}
        if "tokenizer.json" in source.files:
            found = preprocessing_metadata(Checkpoint(source), header)
            return {key: x for key, x in found.items() if header.metadata.get(key) != x}
    return {}


def _rewritten(work: Workspace, old: Layer, header: Header, added: Mapping[str, object]) -> Layer:
    require_space(work.folder, header.file_bytes)
    path = work.folder / old.role
    with work.disk.path_of(old).open("rb") as source, path.open("wb") as target:
        start = source.read(header.tensors[0].offset)
        values = {key: start[span.start : span.stop] for key, span in header.spans.items()}
        values |= {key: encode_value(value) for key, value in added.items()}
        target.write(encode_header(values, header.tensors))
        while block := source.read(16 * MIB):
            target.write(block)
            work.progress(
                Update("Updating the model's tokenizer", source.tell(), header.file_bytes)
            )
    return work.stage(old.role, path)
