"""Which GGUF files make up a model, going by the names that publishers give them."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path, PurePosixPath

from corral.core.errors import InvalidModel, ModelNotFound
from corral.store.local.manifest import Role, fingerprint
from corral.store.model import LocalModel
from corral.store.sources.file_sets import describe_file

# With no tag, about four bits. Each comes before its `UD-` namesake, and that before the next.
_DEFAULT_TAGS = ("Q4_K_M", "Q4_K_XL", "Q4_K_L", "Q4_K_S", "Q4_0", "MXFP4", "IQ4_NL", "IQ4_XS")
# Failing those, by bits, where 0 stands for a name that does not tell.
_DEFAULT_BITS = (4, 5, 6, 8, 16, 32, 0, 3, 2, 1)
# The better of those with as many bits.
_TIE_BREAKERS = ("Q5_K_M", "Q6_K", "Q8_0", "F16", "Q3_K_XL", "Q3_K_M", "Q2_K_XL", "Q2_K")
_SHARD = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_QUANTISATION = re.compile(
    r"(?<![A-Z0-9])(?:UD-)?(?:[IT]?Q\d(?:_[A-Z0-9]{1,3})*|(?:BF|FP?)(?:16|32)|(?:MX|NV)FP4)"
    r"(?![A-Z0-9])"
)
# Calibration data is a GGUF file too.
_NOT_WEIGHTS = re.compile(r"mmproj|^imatrix|imatrix\.gguf$")
# The kinds of draft head, in llama.cpp's order of preference.
_HEAD_WORDS = ("mtp", "dspark", "dflash", "eagle3")
_HEAD_WORD = re.compile(rf"(?<![a-z0-9])({'|'.join(_HEAD_WORDS)})(?![a-z0-9])", re.IGNORECASE)


def tag_of(name: str) -> str:
    """A file's quantisation, which its folder may give, or else its whole name."""
    stem, folder = _stem(name), PurePosixPath(name).parent.name.upper()
    fallback = folder if _QUANTISATION.fullmatch(folder) else stem
    return next(reversed(_QUANTISATION.findall(stem)), fallback)


def shard_names(name: str) -> list[str]:
    """All the parts of the model that `name` is one of, or the whole of."""
    if not (shard := _SHARD.search(name)) or not int(shard[2]):
        return [name]
    numbers = range(1, int(shard[2]) + 1)
    return [_SHARD.sub(f"-{number:05}-of-{shard[2]}", name) for number in numbers]


def is_head(name: str) -> bool:
    """Whether it surely is a draft head: `mtp-model.gguf`, or any file in a folder `MTP`."""
    starts = _base(name).lower().startswith(tuple(f"{word}-" for word in _HEAD_WORDS))
    return starts or _is_in_head_folder(name)


def may_be_head(name: str) -> bool:
    """`model-MTP.gguf` may be a head, or a whole model that has one. Only its header tells."""
    return is_head(name) or bool(_HEAD_WORD.search(_base(name)))


def parts_of(weights: str, names: Collection[str], where: str) -> list[tuple[Role, str]]:
    """The shards, the projector and the draft head that go with a file of one repository."""
    parts: list[tuple[Role, str]] = [("weights", name) for name in shard_names(weights)]
    for _, name in parts:
        if name not in names:
            raise InvalidModel(
                f"{weights} in {where} is one part of a model, and {name} is missing."
            )
    if is_head(weights):
        return parts
    extras: dict[Role, str | None] = {
        "projector": next(iter(_nearest(projectors_among(names), weights)), None),
        "draft": next(filter(is_head, heads_for(weights, names)), None),
    }
    return parts + [(role, name) for role, name in extras.items() if name]


def weights_among(names: Iterable[str]) -> list[str]:
    return [name for name in _models(names) if not is_head(name)]


def heads_among(names: Iterable[str]) -> list[str]:
    return [name for name in _models(names) if is_head(name)]


def projectors_among(names: Iterable[str]) -> list[str]:
    return [name for name in _ggufs(names) if "mmproj" in _base(name).lower()]


def pick_weights(names: Sequence[str], tag: str | None) -> str | None:
    """The file that a tag means: its quantisation, its name with or without `.gguf`, or else any
    whole words of its name, as `Q4_K_XL` is of `UD-Q4_K_XL`."""
    if tag is None:
        return min(names, key=lambda name: (may_be_head(name), *_as_default(name)), default=None)
    wanted = tag.upper().removesuffix(".GGUF")
    words = re.compile(rf"(?<![A-Z0-9]){re.escape(wanted)}[-./]")

    def is_exact(name: str) -> bool:
        return wanted in (tag_of(name), _stem(name))

    matches = [name for name in names if is_exact(name) or words.search(name.upper())]
    return min(matches, key=lambda name: (not is_exact(name), may_be_head(name)), default=None)


def heads_for(weights: str, names: Iterable[str]) -> list[str]:
    """The files that may be its draft head, from the best on."""
    whole = (name for name in _models(names) if len(shard_names(name)) == 1 and name != weights)
    # Beside a whole model that is marked so, the others with that mark are its quantisations.
    heads = filter(is_head if may_be_head(weights) else may_be_head, whole)

    def kind(name: str) -> int:
        return _HEAD_WORDS.index(_HEAD_WORD.findall(name)[-1].lower())

    return sorted(_nearest(list(heads), weights), key=lambda name: (not is_head(name), kind(name)))


def _as_default(name: str) -> tuple[int, int, bool]:
    tag = tag_of(name)
    plain = tag.removeprefix("UD-")
    named = (*_DEFAULT_TAGS, *_TIE_BREAKERS)
    return _rank(_bits(name), _DEFAULT_BITS), _rank(plain, named), plain != tag


def _nearest(names: Sequence[str], weights: str) -> list[str]:
    """Companions in the order that llama.cpp prefers: from the model's folder up, and then by how
    near their bits are to its own. One in another quantisation's folder is not this model's."""
    folders = list(PurePosixPath(weights).parents)

    def folder(name: str) -> PurePosixPath:
        return PurePosixPath(name).parents[_is_in_head_folder(name)]

    def distance(name: str) -> tuple[int, ...]:
        return (
            _family(name) != _family(weights),
            folders.index(folder(name)),
            _is_in_head_folder(name),
            abs(_bits(name) - (_bits(weights) or 16)),
            tag_of(name) != tag_of(weights),
            _rank(tag_of(name), _TIE_BREAKERS),
        )

    return sorted((name for name in names if folder(name) in folders), key=distance)


def model_in_place(path: Path) -> LocalModel:
    """A GGUF file as it lies, with the shards, the projector and the draft head beside it."""
    if not path.exists():
        raise ModelNotFound(f"There is no file {path}.")
    weights, (projector, draft_head) = _shards(path), _companions_beside(path)
    files = (*weights, *filter(None, [projector, draft_head]))
    return LocalModel(
        name=str(weights[0]),
        weights=weights,
        projector=projector,
        draft_head=draft_head,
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


def _companions_beside(path: Path) -> tuple[Path | None, Path | None]:
    """A folder may hold many models, so its projector and its draft head must bear this one's name
    or have no rival."""
    pattern, folder = "*.[gG][gG][uU][fF]", path.parent
    found = (*folder.glob(pattern), *folder.glob(f"[mM][tT][pP]/{pattern}"))
    names = [file.relative_to(folder).as_posix() for file in found if file.is_file()]
    family = _family(path.name)
    is_alone = {_family(name) for name in weights_among(names)} == {family}
    accepted = (family, "") if is_alone else (family,)
    own = [name for name in names if _family(name) in accepted and name != path.name]
    chosen = dict(parts_of(path.name, [*own, *shard_names(path.name)], str(folder)))
    projector, draft_head = chosen.get("projector"), chosen.get("draft")
    return folder / projector if projector else None, folder / draft_head if draft_head else None


def _rank(item: object, order: Sequence[object]) -> int:
    return order.index(item) if item in order else len(order)


def _bits(name: str) -> int:
    digits = re.search(r"\d+", tag) if _QUANTISATION.fullmatch(tag := tag_of(name)) else None
    return int(digits[0]) if digits else 0


def _family(name: str) -> str:
    """What is left of a name without its quantisation and the words that any model might have."""
    stem = _HEAD_WORD.sub("", _QUANTISATION.sub("", _stem(name)))
    return re.sub(r"MMPROJ|MODEL|GGML|[\W_]", "", stem)


def _is_in_head_folder(name: str) -> bool:
    return PurePosixPath(name).parent.name.lower() in _HEAD_WORDS


def _models(names: Iterable[str]) -> list[str]:
    return [name for name in _ggufs(names) if not _NOT_WEIGHTS.search(_base(name).lower())]


def _ggufs(names: Iterable[str]) -> list[str]:
    # The shortest name first: publishers mark their special editions with extra words.
    found = (n for n in names if n.lower().endswith(".gguf") and not _base(n).startswith("."))
    return sorted(found, key=lambda n: (len(n), n))


def _stem(name: str) -> str:
    return _SHARD.sub("", _base(name)).upper().removesuffix(".GGUF")


def _base(name: str) -> str:
    return PurePosixPath(name).name
