"""The process that runs llama.cpp's converter. It runs as a script, and imports none of Corral.

For each role it writes one line of JSON to standard output: an `error`, or the names of the tensors
whose type is `fixed`. In the second case the file's header lies beside the model's folder, named
after the role, and unless this is a preview each tensor's data follows the line, with no padding.
"""

from __future__ import annotations

import importlib
import json
import os
import re
import sys
import traceback
from pathlib import Path
from typing import Any, BinaryIO, NoReturn

_REFUSAL = "it needs its own code or a pickle, and Corral runs neither"
_FLAGS = {"weights": "--sentence-transformers-dense-modules", "projector": "--mmproj"}
_BARE_TOWER = re.compile(
    r"^vision_tower\.(?=embeddings\.|encoder\.layers\.|post_layernorm|pre_layrnorm|head\.)"
)


class _Done(BaseException):
    """Ends the converter's script once its first file is out."""


def main(tools: str, folder: str, task: str, *roles: str) -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    # Its own `gguf` goes first, which knows the newest architectures.
    sys.path[:0] = [f"{tools}/gguf-py", tools]
    try:
        _forbid_code()
        script = importlib.import_module("convert_hf_to_gguf")
    except Exception as error:
        _send(answers, error=f"it did not start ({_cause(error)})")
        return
    _use_published_names(script.ModelBase)
    fixed = _note_fixed_types(script.ModelBase)
    _stream_tensors(script.gguf, answers, fixed, is_preview=task == "preview")
    for role in roles:
        output = str(Path(folder).with_name(role))
        sys.argv = ["convert", folder, "--outtype", "f16", "--outfile", output, _FLAGS[role]]
        fixed.clear()
        try:
            hparams = script.ModelBase.load_hparams(Path(folder), False)
            kind = script.ModelType.MMPROJ if role == "projector" else script.ModelType.TEXT
            name = script.get_model_architecture(hparams, kind)
            # The script would only log that it lacks a class.
            script.get_model_class(name, mmproj=role == "projector")
            script.main()
        except _Done:
            continue
        except (Exception, SystemExit) as error:
            _send(answers, error=_cause(error))


def _forbid_code() -> None:
    """The folder holds only data, but a setting in it can name code in another repository."""
    torch, transformers = map(importlib.import_module, ("torch", "transformers"))
    loader = importlib.import_module("transformers.dynamic_module_utils")

    def refuse(*_: object, **__: object) -> NoReturn:
        raise RuntimeError(_REFUSAL)

    def distrusting(load: Any) -> Any:
        return lambda *given, **options: load(*given, **options | {"trust_remote_code": False})

    vars(torch)["load"] = refuse
    vars(loader).update(get_cached_module_file=refuse, get_class_in_module=refuse)
    for auto in (transformers.AutoTokenizer, transformers.AutoConfig):
        auto.from_pretrained = distrusting(auto.from_pretrained)


def _use_published_names(base: Any) -> None:
    """transformers 5 saves a fine-tune's SigLIP or CLIP tower without `vision_model`."""
    keep = base.filter_tensors.__func__

    def filter_tensors(cls: type, item: tuple[str, object]) -> Any:
        return keep(cls, (_BARE_TOWER.sub("vision_tower.vision_model.", item[0]), item[1]))

    base.filter_tensors = classmethod(filter_tensors)


def _note_fixed_types(base: Any) -> set[str]:
    """An architecture names the tensors that the engine takes in one type only."""
    fixed, prepare = set[str](), base.prepare_tensors

    def prepare_tensors(model: Any) -> None:
        decide = model.tensor_force_quant

        def noting(name: str, new_name: str, *rest: object) -> object:
            if not isinstance(kind := decide(name, new_name, *rest), bool):
                fixed.add(new_name)
            return kind

        model.tensor_force_quant = noting
        prepare(model)

    base.prepare_tensors = prepare_tensors
    return fixed


def _stream_tensors(gguf: Any, answers: BinaryIO, fixed: set[str], *, is_preview: bool) -> None:
    import numpy as np

    def write_tensors(writer: Any, **_: object) -> NoReturn:
        writer.write_ti_data_to_file()
        writer.close()
        _send(answers, fixed=sorted(fixed))
        try:
            for info in () if is_preview else writer.tensors[0].values():
                # A tensor is computed as it is written. numpy wants a file that it can seek in.
                with open(answers.fileno(), "wb", buffering=0, closefd=False) as pipe:
                    info.tensor.tofile(pipe)
                info.tensor = None
        except Exception:
            # A line of JSON would be taken for a tensor's data.
            traceback.print_exc()
            os._exit(1)
        raise _Done

    gguf.GGUFWriter.write_tensors_to_file = write_tensors
    if is_preview:
        # The files hold only their indexes.
        gguf.utility.LocalTensor.mmap_bytes = lambda t: np.zeros(t.data_range.size, np.uint8)


def _send(answers: BinaryIO, **fields: object) -> None:
    answers.write(json.dumps(fields).encode() + b"\n")
    answers.flush()


def _cause(error: BaseException) -> str:
    traceback.print_exception(error)
    if "trust_remote_code" in str(error):
        return _REFUSAL
    return str(error).strip().partition("\n")[0][:300] or type(error).__name__


if __name__ == "__main__":
    main(*sys.argv[1:])
