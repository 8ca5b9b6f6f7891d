"""The stored models and the loaded ones, as the console lists them."""

from __future__ import annotations

from dataclasses import asdict, replace
from typing import Any

from corral.core.errors import CorralError, InvalidModel
from corral.runtime.workers import status_files
from corral.server.http.problems import without_paths
from corral.server.service import Service, shown
from corral.store.local.summary import Summary
from corral.store.model import LocalModel

# A file that runs by its path has no stored summary, and its header is megabytes long.
_FILE_SUMMARIES: dict[str, Summary] = {}


def stored(service: Service) -> list[dict[str, Any]]:
    """It reads the disk."""
    entries = service.runtime.store.models(damaged=True)
    damaged = [model for model in entries if not model.weights and shown(model.name) == model.name]
    return [_describe(service, model) for model in (*service.models(), *damaged)]


def loaded(service: Service) -> list[dict[str, Any]]:
    """The server's own, then those that other programs hold under the same home."""
    runtime = service.runtime
    own = [(model.spec.name, model.worker) for model in runtime.status().models]
    pids = {worker.pid for _, worker in own}
    workers = status_files.loaded(runtime.config.home).values()
    others = [(name, each) for each in workers if each.pid not in pids for name in each.names]
    return [
        asdict(worker.measured())
        | {"model": shown(name), "shared_with": (), "own": worker.pid in pids}
        | {"slowdown": worker.slowdown and without_paths(worker.slowdown)}
        for name, worker in own + others
    ]


def _describe(service: Service, model: LocalModel) -> dict[str, Any]:
    stored, problem = model.manifest.summary if model.manifest else Summary(), model.problem
    summary = replace(stored, abilities=())
    try:
        if model.weights:
            summary = _summary(model)
    except InvalidModel as error:
        problem = str(error)
    return asdict(summary) | {
        "name": shown(model.name),
        "size_bytes": model.size_bytes,
        "modified": model.modified,
        "problem": problem and service.problem(CorralError(problem)).message,
        "can_pull": bool(model.manifest and model.manifest.source),
        "can_remove": shown(model.name) == model.name,
    }


def _summary(model: LocalModel) -> Summary:
    if model.manifest:
        return model.summary()
    if model.identity not in _FILE_SUMMARIES:
        _FILE_SUMMARIES[model.identity] = model.summary()
    return _FILE_SUMMARIES[model.identity]
