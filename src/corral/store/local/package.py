"""What comes with a model besides its files."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any


@dataclass(frozen=True, slots=True)
class Package:
    template: str | None = None
    """Jinja. It replaces the template in the weights."""
    system: str | None = None
    """For a conversation that opens with no system message."""
    messages: tuple[tuple[str, str], ...] = ()
    """Roles and texts that go before every conversation."""
    licenses: tuple[str, ...] = ()
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Defaults, which any setting of the user's outranks."""
    context: int = 0
    """The context to start with. It still grows."""
    notes: tuple[str, ...] = ()
    """What its source had that Corral does not use, or has changed."""

    def over(self, base: Package) -> Package:
        """These values, with the gaps filled from `base`. Licences add up.

        A new template ends the notes on the old one.
        """
        values = {f.name: getattr(self, f.name) or getattr(base, f.name) for f in fields(self)}
        values["settings"] = {**base.settings, **self.settings}
        values["licenses"] = tuple(dict.fromkeys(base.licenses + self.licenses))
        values["system"] = base.system if self.system is None else self.system or None
        if self.template and not self.notes:
            values["notes"] = tuple(note for note in base.notes if "template" not in note)
        return Package(**values)

    def noting(self, notes: Iterable[str]) -> Package:
        return replace(self, notes=tuple(dict.fromkeys((*self.notes, *notes))))
