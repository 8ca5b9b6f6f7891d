"""The runtime as a remote caller may use it."""

from __future__ import annotations

from dataclasses import dataclass

from corral.core.errors import InvalidRequest, ModelNotFound
from corral.runtime.runtime import Runtime
from corral.runtime.spec import Spec


@dataclass(frozen=True, slots=True)
class Service:
    runtime: Runtime
    default_model: str | None = None

    def find(self, name: str | None) -> Spec:
        if not name or name == self.default_model:
            if not self.default_model:
                raise InvalidRequest("model is required.", "model")
            return self.runtime.find(self.default_model)
        # A remote caller can name only what is in the store, never a path.
        if name.lower() not in {model.name.lower() for model in self.runtime.store.models()}:
            raise ModelNotFound(f"Model {name!r} is not here. Run: corral pull {name}")
        return self.runtime.find(name)
