"""The runtime as a remote caller may use it."""

from __future__ import annotations

from dataclasses import dataclass

from corral.core.errors import InvalidRequest
from corral.runtime.runtime import Runtime
from corral.runtime.spec import Spec


@dataclass(frozen=True, slots=True)
class Service:
    runtime: Runtime
    default_model: str | None = None

    def find(self, name: str | None) -> Spec:
        if not (reference := name or self.default_model):
            raise InvalidRequest("model is required.", "model")
        # A remote caller can name only what is in the store, never a path.
        paths = reference == self.default_model
        return self.runtime.specify(self.runtime.store.get(reference, paths=paths))
