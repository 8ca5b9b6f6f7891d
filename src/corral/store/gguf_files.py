"""Which GGUF files make up a model, going by the names that publishers give them."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path, PurePosixPath

from corral.core.errors import InvalidModel, ModelNotFound
from corral.store.manifest import Role, fingerprint
from corral.store.model import LocalModel
from corral.store.source import describe_file

_DEFAULT_TAGS = ("Q4_K_M", "Q4_K_S", "Q4_0", "Q5_K_M", "Q6_K", "Q8_0", "F16", "BF16")
_PROJECTOR_TAGS = ("F16", "BF16", "Q8_0")
_SHARD = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_QUANTISATION = re.compile(
    r"(?<![A-Z0-9])(?:UD-)?(?:[IT]?Q\d(?:_[A-Z0-9]{1,3})*|(?:BF|FP?)(?:16|32)|(?:MX|NV)FP4)"
    r"(?![A-Z0-9])"
)
# Calibration data and draft heads are GGUF files too.
_NOT_WEIGHTS = re.compile(r"mmproj|^imatrix|imatrix\.gguf$|^(mtp|dflash|eagle3|dspark)-")


def tag_of(name: str) -> str:
    """A file's quantisation, or else its whole name."""
    stem = _stem(name)
    return next(reversed(_QUANTISATION.findall(stem)), stem)


def shard_names(name: str) -> list[str]:
    """All the parts of the model that `name` is one of, or the whole of."""
    if not (shard := _SHARD.search(name)) or not int(shard[2]):
        return [name]
    numbers = range(1, int(shard[2]) + 1)
    return [_SHARD.sub(f"-{number:05}-of-{shard[2]}", name) for number in numbers]


def parts_of(weights: str, names: Collection[str], where: str) -> list[tuple[Role, str]]:
    """The shards that go with a file, and its projector, among the files of one repository."""
    parts: list[tuple[Role, str]] = [("weights", name) for name in shard_names(weights)]
    for _, name in parts:
        if name not in names:
            raise InvalidModel(
                f"{weights} in {where} is one part of a model, and {name} is missing."
            )
    # One in another quantisation's folder is not this model's.
    folders = PurePosixPath(weights).parents
    near = [name for name in projectors_among(names) if PurePosixPath(name).parent in folders]
    projector = _pick_projector(near, weights)
    return [*parts, ("projector", projector)] if projector else parts


def weights_among(names: Iterable[str]) -> list[str]:
    return [name for name in _ggufs(names) if not _NOT_WEIGHTS.search(_base(name).lower())]


def projectors_among(names: Iterable[str]) -> list[str]:
    return [name for name in _ggufs(names) if "mmproj" in _base(name).lower()]


def pick_weights(names: Sequence[str], tag: str | None) -> str | None:
    """The file that a tag means: its quantisation, or its name with or without `.gguf`."""
    if tag is None:
        return _prefer(names, _DEFAULT_TAGS)
    matches = [name for name in names if tag.removesuffix(".GGUF") in (tag_of(name), _stem(name))]
    return matches[0] if matches else None


def _pick_projector(names: Sequence[str], weights: str) -> str | None:
    own = [name for name in names if _family(name) == _family(weights)]
    return _prefer(own or names, _PROJECTOR_TAGS)


def model_in_place(path: Path) -> LocalModel:
    """A GGUF file as it lies, with the shards and the projector that lie beside it."""
    if not path.exists():
        raise ModelNotFound(f"There is no file {path}.")
    weights, projector = _shards(path), _projector_beside(path)
    files = (*weights, projector) if projector else weights
    return LocalModel(
        name=str(weights[0]),
        weights=weights,
        projector=projector,
        identity=fingerprint([(str(f.resolve()), describe_file(f).version) for f in files]),
        size_bytes=sum(file.stat().st_size for file in files),
        modified=max(file.stat().st_mtime for file in files),
    )


def _shards(path: Path) -> tuple[Path, ...]:
    shards = tuple(map(path.with_name, shard_names(path.name)))
    for shard in shards:
        if not shard.exists():
            raise InvalidModel(f"{path} is one part of a model, and {shard.name} is missing.")
    return shards


def _projector_beside(path: Path) -> Path | None:
    """A folder may hold many models, so a projector must bear this one's name or have no rival."""
    names = [file.name for file in path.parent.glob("*.[gG][gG][uU][fF]") if file.is_file()]
    family = _family(path.name)
    is_alone = {_family(name) for name in weights_among(names)} == {family}
    accepted = (family, "") if is_alone else (family,)
    candidates = [name for name in projectors_among(names) if _family(name) in accepted]
    chosen = _pick_projector([name for name in candidates if name != path.name], path.name)
    return path.with_name(chosen) if chosen else None


def _prefer(names: Sequence[str], tags: Sequence[str]) -> str | None:
    ranks = {tag: rank for rank, tag in enumerate(tags)}
    return min(names, key=lambda name: ranks.get(tag_of(name), len(ranks)), default=None)


def _family(name: str) -> str:
    """What is left of a name without its quantisation and the words that any model might have."""
    return re.sub(r"MMPROJ|MODEL|GGML|[\W_]", "", _QUANTISATION.sub("", _stem(name)))


def _ggufs(names: Iterable[str]) -> list[str]:
    # The shortest name first: publishers mark their special editions with extra words.
    return sorted((n for n in names if n.lower().endswith(".gguf")), key=lambda n: (len(n), n))


def _stem(name: str) -> str:
    return _SHARD.sub("", _base(name)).upper().removesuffix(".GGUF")


def _base(name: str) -> str:
    return PurePosixPath(name).name
