"""What a removed model leaves in the Hugging Face cache, which is not Corral's to clear."""

from __future__ import annotations

import re

from corral.core.util.units import MIB, format_bytes
from corral.store.local.files import used_bytes
from corral.store.model import LocalModel


def leftovers_of(model: LocalModel) -> str:
    """Sentences for the user, each after a space. Empty if nothing much stays."""
    source = model.manifest.source if model.manifest else ""
    if not (found := re.fullmatch(r"hf://([\w.-]+/[\w.-]+)@\w+", source)):
        return ""
    from corral.store.sources.hub import cache_folder

    if (size := used_bytes(cache_folder(found[1]))) < MIB:
        return ""
    return (
        f" Its download, {format_bytes(size)}, stays in the Hugging Face cache, which other "
        f"programs share. To free that, run: hf cache rm model/{found[1]}"
    )
