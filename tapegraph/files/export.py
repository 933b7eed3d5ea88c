"""Cuts a tape down to what is deployed: its weights, or one program."""

import os
from dataclasses import replace
from pathlib import Path

from tapegraph.files.arrays import write_npz
from tapegraph.files.atomic import PathLike
from tapegraph.files.tape_file import write_tape
from tapegraph.files.weights import weights_of, write_safetensors
from tapegraph.opcodes.dtypes import Array
from tapegraph.opcodes.errors import InputError
from tapegraph.opcodes.tape_data import TapeData, listing
from tapegraph.training.pruning import tensors_used, without_tensors
from tapegraph.training.state import METADATA_KEY as RESUME_KEY

_WEIGHT_WRITERS = {".safetensors": write_safetensors, ".npz": write_npz}
_SUFFIXES = (".onnx", ".tape", *_WEIGHT_WRITERS)


def export_suffix(path: PathLike) -> str:
    suffix = Path(path).suffix.lower()
    if suffix not in _SUFFIXES:
        raise InputError(f"cannot export to {os.fspath(path)!r}: its name must end in one of {', '.join(_SUFFIXES)}")
    return suffix


def exported_program(data: TapeData, program: str | None) -> str:
    """The one that is named, or else the only one, or else ``predict``."""
    if program is not None:
        return data.program(program).name
    if len(data.programs) == 1:
        return next(iter(data.programs))
    if "predict" not in data.programs:
        raise InputError(f"say which program to export: the tape has {listing(data.programs)}")
    return "predict"


def exported_weights(data: TapeData, program: str | None) -> dict[str, Array]:
    return weights_of(data, data.tensors.keys() if program is None else tensors_used(data, [data.program(program)]))


def export_weights(data: TapeData, path: PathLike, program: str | None) -> None:
    _WEIGHT_WRITERS[export_suffix(path)](path, exported_weights(data, program))


def export_slim_tape(data: TapeData, path: PathLike, program: str) -> None:
    kept = data.program(program)
    slim = without_tensors(data, data.tensors.keys() - tensors_used(data, [kept]))
    metadata = {key: value for key, value in data.metadata.items() if key != RESUME_KEY}
    write_tape(path, replace(slim, programs={program: kept}, metadata=metadata))
