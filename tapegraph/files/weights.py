"""A tape's weights, in and out of .safetensors and .npz files."""

import os
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import safetensors.numpy

from tapegraph.files.atomic import PathLike, replacing
from tapegraph.files.checkpoints import prefix_advice, read_checkpoint, without_wrappers
from tapegraph.opcodes.dtypes import Array
from tapegraph.opcodes.errors import FormatError, InputError
from tapegraph.opcodes.tape_data import Declaration, Kind, TapeData, listing
from tapegraph.runtime.arrays import as_array, convert

# Keys of a tensor's metadata: the other names of a tied weight, and False for a buffer that checkpoints leave out.
ALIASES = "aliases"
IN_CHECKPOINTS = "in_checkpoints"
# PyTorch's batch norms count their steps. Old checkpoints lack the count, and so do tapes that only predict.
_STEP_COUNT = "num_batches_tracked"
_MOST_SHOWN = 8


def weights_of(data: TapeData, ids: Collection[str]) -> dict[str, Array]:
    """Of these tensors, the parameters and state, each under all its names."""
    return {
        name: data.values[tensor.id]
        for tensor in data.tensors.values()
        if tensor.id in ids and _is_weight(tensor)
        for name in _names(tensor)
    }


def write_safetensors(path: PathLike, arrays: Mapping[str, Array]) -> None:
    if "__metadata__" in arrays:
        raise FormatError("safetensors reserves the name '__metadata__': export to .npz instead")
    # The library writes an array's memory as it lies.
    packed = safetensors.numpy.save({name: np.asarray(array, order="C") for name, array in arrays.items()})
    with replacing(path) as file:
        file.write(packed)


def matched_weights(data: TapeData, source: PathLike | Mapping[str, Any]) -> dict[str, Array]:
    """New values by id. One error names all that is missing, extra or misshapen."""
    if not isinstance(source, Mapping | str | os.PathLike):
        raise InputError(f"load_weights takes a path or a dict of arrays by id, not {type(source).__name__}")
    owners = {name: tensor for tensor in data.tensors.values() for name in _names(tensor)}
    given = without_wrappers(source if isinstance(source, Mapping) else read_checkpoint(source), owners)
    arrays = {name: _widened(given[name], f"the weight {name!r}") for name in given if name in owners}
    found = {owners[name].id for name in arrays}
    missing = [name for name, tensor in data.tensors.items() if name not in found and _is_required(tensor)]
    extra = [name for name in given if name not in owners and not _is_step_count(name)]
    misshapen = [
        f"{name!r} is {array.shape}, and the tape's is {owners[name].shape}"
        for name, array in arrays.items()
        if array.shape != owners[name].shape
    ]
    if missing or extra or misshapen:
        where = "the weights" if isinstance(source, Mapping) else f"the weights in {os.fspath(source)}"
        raise InputError(f"{where} do not fit the tape, so none is loaded:\n{_mismatches(missing, extra, misshapen)}")
    values: dict[str, Array] = {}
    for name, array in arrays.items():
        owner = owners[name]
        value = np.array(convert(array, owner.dtype, f"the weight {name!r}"), order="C")
        if owner.id in values and not np.array_equal(values[owner.id], value, equal_nan=True):
            raise InputError(f"{listing(_names(owner))} are one tied weight, but are given different values")
        values[owner.id] = value
    return values


def _mismatches(missing: list[str], extra: list[str], misshapen: list[str]) -> str:
    lines = [f"  {label}: {listing(names)}" for label, names in (("missing", missing), ("extra", extra)) if names]
    if advice := prefix_advice(missing, extra):
        lines.append(f"  {advice}")
    lines += [f"  misshapen: {each}" for each in misshapen[:_MOST_SHOWN]]
    if len(misshapen) > _MOST_SHOWN:
        lines.append(f"  misshapen: {len(misshapen) - _MOST_SHOWN} more")
    return "\n".join(lines)


def _names(tensor: Declaration) -> list[str]:
    aliases = tensor.metadata.get(ALIASES, [])
    if not (isinstance(aliases, list) and all(isinstance(alias, str) for alias in aliases)):
        raise FormatError(f"the metadata {ALIASES!r} of {tensor.id!r} is not a list of names")
    return [tensor.id, *aliases]


def _is_weight(tensor: Declaration) -> bool:
    return tensor.kind not in (Kind.OPTIMIZER, Kind.COUNTER) and tensor.metadata.get(IN_CHECKPOINTS) is not False


def _is_required(tensor: Declaration) -> bool:
    return _is_weight(tensor) and not _is_step_count(tensor.id)


def _is_step_count(name: object) -> bool:
    return str(name).rpartition(".")[2] == _STEP_COUNT


def _widened(value: Any, what: str) -> Array:
    """NumPy has no bfloat16. It saves and sees one as two raw bytes, which are the upper half of a float32."""
    if isinstance(value, np.ndarray) and (value.dtype.kind, value.dtype.itemsize, value.dtype.names) == ("V", 2, None):
        value = np.asarray(value.view("<u2").astype(np.uint32) << 16).view(np.float32)
    return as_array(value, what)
