"""A model together with the settings that it runs under."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from corral.core.configuration.settings import LoadSettings, ModelSettings
from corral.core.errors import InvalidModel, InvalidSetting
from corral.core.types.callers import Caller
from corral.core.util import text
from corral.engine.client.vectors import check_head
from corral.engine.process.launch import Files
from corral.gguf.header import read_header
from corral.planner.fit import Parts
from corral.runtime.models.drafting import with_drafter
from corral.store.local.files import Hold
from corral.store.local.manifest import fingerprint
from corral.store.model import LocalModel

_ONESELF = Caller()


@dataclass(frozen=True, slots=True)
class Spec:
    label: str
    """Names one use of a worker. A later spec with the same label takes this one's place."""
    model: LocalModel
    settings: ModelSettings
    load: LoadSettings
    draft: LocalModel | None = None
    context: int = 0
    """A wish for the context at a load, beyond what any request needs."""
    preferences: Mapping[str, Any] = field(default_factory=dict)
    """Load settings that one request would like. They change its speed, and never its reply."""
    gpu_hints: frozenset[str] = frozenset()
    """Those of `load` and `preferences` that give way where this machine cannot meet them."""
    caller: Caller = _ONESELF
    key: str = field(init=False)
    """Specs with one key share a worker."""

    def __post_init__(self) -> None:
        shaping = (self.model.identity, self.model.package.template, vars(self.load))
        object.__setattr__(
            self, "key", fingerprint([repr(shaping), self.draft and self.draft.identity])
        )

    @property
    def name(self) -> str:
        return self.model.name

    @property
    def adapters(self) -> tuple[tuple[Path, float], ...]:
        return (*((path, 1.0) for path in self.model.adapters), *self.load.adapters)

    def hold(self) -> Hold:
        """Until it is closed, no removal takes these files."""
        return Hold((*self.model.files, *(self.draft.files if self.draft else ())))

    def files(self) -> Files:
        """Reads and checks them, since the engine's only answer to a bad one is to fail."""
        weights, packaged = self.model.weights[0], self.model.package.template
        template = _template(self.load.template) if self.load.template else packaged
        header = read_header(weights, name=self.name)
        check_head(self.name, header)
        if projector := self.load.projector or self.model.projector:
            _check_part(projector, "a projector", "clip")
        adapters = self.adapters
        for path, _ in adapters:
            _check_part(
                path, f"a LoRA adapter for {header.architecture}", header.architecture, "adapter"
            )
        if len({path.stem for path, _ in adapters}) < len(adapters):
            raise InvalidSetting("Adapters go by their files' names, and two of those are alike.")
        extras = [path for path in (projector, *(path for path, _ in adapters)) if path]
        stamps = tuple((s.st_ino, s.st_size, s.st_mtime_ns) for s in map(Path.stat, extras))
        draft = self.draft.weights[0] if self.draft else self.model.draft_head
        return Files(weights, header, template, projector, adapters, draft=draft, stamps=stamps)

    def parts(self, files: Files) -> Parts:
        """The headers of all that the worker will hold."""
        parts = Parts(
            (files.header, *map(read_header, self.model.weights[1:])),
            read_header(files.projector) if files.projector else None,
            tuple(read_header(path) for path, _ in files.adapters),
        )
        drafter = read_header(self.draft.weights[0]) if self.draft else self.model.head_header()
        return with_drafter(self.name, parts, self.load, drafter)


def _check_part(path: Path, role: str, architecture: str, kind: str | None = None) -> None:
    header = read_header(path)
    if header.architecture != architecture or kind not in (
        None,
        header.metadata.get("general.type"),
    ):
        raise InvalidModel(f"{path} is not {role}.")


def _template(setting: str) -> str:
    """A template has Jinja's braces; anything else is the path of one."""
    if "{{" in setting or "{%" in setting:
        return setting
    try:
        return text.decode(Path(setting).expanduser().read_bytes())
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise InvalidSetting(
            f"template is neither Jinja text nor a readable file: {setting}: {cause}."
        ) from None
