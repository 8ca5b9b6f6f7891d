"""Chooses the converter for a checkpoint: Corral's own where it will do, and else the engine's."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from corral.core.errors import InvalidModel, ModelNotFound
from corral.core.util.progress import Progress
from corral.gguf.header import Header
from corral.store.convert.builtin.converter import ARCHITECTURES, BuiltinConverter
from corral.store.convert.checkpoint import Checkpoint, Unconvertible, Unknown
from corral.store.convert.upstream import converter as upstream
from corral.store.convert.upstream.converter import UpstreamConverter
from corral.store.convert.variants import VARIANTS
from corral.store.local.manifest import Role
from corral.store.sources.file_sets import Source, conversion_recipes

logger = logging.getLogger(__name__)

# Corral's converter writes only the language model of these.
_WITH_OTHER_TOWERS = ("Gemma3ForConditionalGeneration",)


class _Config(BaseModel):
    architectures: list[str] | None = None
    quantization_config: dict[str, Any] | None = None


class Conversion:
    """`tools` is the folder that keeps the engine's converter."""

    def __init__(self, source: Source, tag: str | None, tools: Path, progress: Progress) -> None:
        self._checkpoint = checkpoint = Checkpoint(source)
        with self._refusals():
            self._config = checkpoint.read("config.json", _Config)
        self._architecture = next(iter(self._config.architectures or ()), "not stated")
        # Encoders are small, and their vectors should not depend on a quantisation.
        self.variant = tag or ("F16" if re.search("[Bb]ert", self._architecture) else "Q8_0")
        if self.variant not in VARIANTS:
            raise ModelNotFound(
                f"{source.name} has no {tag} file, and Corral converts only to "
                f"{', '.join(VARIANTS)}. Choose one of those, or use a GGUF repository."
            )
        self._upstream = partial(UpstreamConverter, checkpoint, self.variant, tools, progress)
        self._adds_tower = self._architecture in _WITH_OTHER_TOWERS and upstream.is_installed()
        is_builtin = self._architecture in ARCHITECTURES and not self._adds_tower
        recipes = conversion_recipes(source, self.variant)
        self.recipe = recipes.builtin if is_builtin else recipes.engine

    def headers(self) -> dict[Role, Header]:
        with self._refusals():
            return {role: x for each in self._converters for role, x in each.headers().items()}

    def variants(self) -> dict[str, int]:
        with self._refusals():
            return self._converters[0].variants()

    def write(self, folder: Path, progress: Progress) -> dict[Role, Path]:
        written: dict[Role, Path] = {}
        with self._refusals():
            for converter in self._converters:
                written |= converter.write(folder, progress)
        if self._architecture in _WITH_OTHER_TOWERS and not self._adds_tower:
            name = self._checkpoint.name
            logger.warning("%s takes no images here. To have them, %s", name, upstream.advice())
        return written

    @cached_property
    def _converters(self) -> list[BuiltinConverter | UpstreamConverter]:
        try:
            if self._architecture not in ARCHITECTURES:
                raise Unknown(f"its architecture is {self._architecture}")
            if quantisation := self._config.quantization_config:
                method = quantisation.get("quant_method", "another tool")
                raise Unknown(f"its weights are already quantised, by {method}")
            builtin = BuiltinConverter(self._checkpoint, self._architecture, self.variant)
        except Unknown as reason:
            if upstream.is_installed():
                return [self._upstream(("weights", "projector"))]
            raise InvalidModel(
                f"Converting {self._checkpoint.name} takes llama.cpp's converter, since {reason}. "
                f"Use a GGUF repository of this model, or {upstream.advice()}"
            ) from None
        return [builtin, self._upstream(("projector",))] if self._adds_tower else [builtin]

    @contextmanager
    def _refusals(self) -> Iterator[None]:
        try:
            yield
        except Unconvertible as reason:
            raise InvalidModel(
                f"Corral cannot convert {self._checkpoint.name}: {reason}. "
                "Use a GGUF repository of this model."
            ) from None
