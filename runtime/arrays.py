"""Turns what a user passes into arrays of the declared types and shapes, or says why it cannot."""

import operator
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tapegraph.opcodes.dtypes import BOOL, FLOAT32, FLOAT64, FLOATS, INT32, INT64, Array, DType
from tapegraph.opcodes.errors import InputError, ShapeError
from tapegraph.opcodes.sizes import BATCH_NAME, Shape, Size, evaluate, names_in, solve
from tapegraph.opcodes.tape_data import Declaration, Program, listing


def as_array(value: object, what: str) -> Array:
    try:
        array = value if type(value) is np.ndarray else np.asarray(_detached(value))
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{what} is not an array: {error}") from None
    if array.dtype.kind == "O":
        raise InputError(
            f"{what} must hold real numbers, but it holds Python objects: "
            "make rows of equal length, such as np.stack(rows).astype('float32')"
        )
    if array.dtype.kind not in "biuf":
        raise InputError(f"{what} must hold real numbers, but its type is {array.dtype}")
    return array


def _detached(value: Any) -> object:
    """A PyTorch tensor in a form that NumPy takes: with no gradient, and not bfloat16. PyTorch is never imported."""
    torch: Any = sys.modules.get("torch")
    if not (hasattr(torch, "Tensor") and isinstance(value, torch.Tensor)):
        return value
    return value.detach().float() if value.dtype == torch.bfloat16 else value.detach()


def convert(value: object, dtype: DType, what: str) -> Array:
    """The value as an array of this type, in native byte order. Floats may round; no other value may change."""
    array = as_array(value, what)
    if array.dtype == dtype:
        return array
    with np.errstate(all="ignore"):
        converted = array.astype(dtype)
        changed = np.isinf(converted) & np.isfinite(array) if dtype in FLOATS else converted != array
    if changed.any():
        where = first_true(changed)
        needed = "in range" if dtype in FLOATS else "0 or 1" if dtype == BOOL else "a whole number in range"
        raise InputError(f"{what} holds {array[where]} at {list(where)}, but as {dtype} it must be {needed}")
    return converted


def as_tensor_value(value: object, what: str, trainable: bool = False) -> Array:
    """An array keeps its type, or widens to the nearest that we have. Python's floats become float32."""
    array = as_array(value, what)
    kind, size = array.dtype.kind, array.dtype.itemsize
    if not hasattr(value, "dtype") and (kind == "f" or trainable):
        return convert(array, FLOAT32, what)
    if kind == "f":
        return convert(array, FLOAT32 if size <= 4 else FLOAT64, what)
    return convert(array, BOOL if kind == "b" else INT32 if np.can_cast(array.dtype, INT32) else INT64, what)


def first_true(mask: Array) -> tuple[int, ...]:
    return tuple(int(index) for index in np.unravel_index(np.argmax(mask), mask.shape))


def check_input_names(program: Program, declared: Mapping[str, Declaration], given: Mapping[str, object]) -> None:
    if not isinstance(given, Mapping):
        raise InputError(f"the inputs must be a dict with the keys {listing(declared)}, not {type(given).__name__}")
    if given.keys() != declared.keys():
        problems = [f"{name!r} is missing" for name in declared if name not in given]
        problems += [f"{name!r} is unknown" for name in given if name not in declared]
        raise InputError(f"program {program.name!r} takes the inputs {listing(declared)}: {', '.join(problems)}")


def convert_inputs(
    program: Program,
    declared: Mapping[str, Declaration],
    given: Mapping[str, object],
    adopt: Callable[[object, DType, str], Array] = convert,
) -> list[Array]:
    """The inputs in their declared order."""
    check_input_names(program, declared, given)
    arrays = []
    for name, tensor in declared.items():
        array = given[name]
        if type(array) is not np.ndarray or array.dtype is not tensor.dtype:  # A small model's run takes microseconds.
            array = adopt(array, tensor.dtype, f"the input {name!r}")
        arrays.append(array if len(array.shape) == len(tensor.shape) else _as_declared_column(tensor, array))
    return arrays


def _as_declared_column(tensor: Declaration, array: Array) -> Array:
    """Reshape a vector to a declared column, or the reverse: labels and targets mean the same in both."""
    shapes = tensor.shape[1:], array.shape[1:]
    if isinstance(array, np.ndarray) and tensor.shape and array.ndim and shapes in (((), (1,)), ((1,), ())):
        return array[:, 0] if array.ndim == 2 else array[:, None]
    return array


def input_sizes(program: Program, shapes: Sequence[tuple[int, ...]], fewest_examples: int = 1) -> dict[str, int]:
    """The value of each free size that gives the inputs these shapes. With no batch axis, the batch is 1."""
    declared, sources = program.inputs, program.size_sources
    given = dict(zip(declared, shapes, strict=True))

    def refusal(name: str, detail: str = "") -> InputError:
        needed, shape = declared[name].shape, given[name]
        return InputError(f"the input {name!r} needs the shape {needed}{detail}, not {shape}{_advice(needed, shape)}")

    for name, shape in given.items():
        if len(shape) != len(declared[name].shape):
            raise refusal(name)
    try:
        sizes = {name: operator.index(value) for name, value in solve(sources, given).items()}
        for name, source in sources.items():
            if sizes[name] < (fewest_examples if name == BATCH_NAME else 1):
                raise refusal(source.input, f" with a {name} of at least 1")
        needed = {name: [evaluate(size, sizes) for size in tensor.shape] for name, tensor in declared.items()}
    except ShapeError as error:
        raise InputError(f"program {program.name!r} cannot take inputs of the shapes {given}: {error}") from None
    for name, tensor in declared.items():
        for size, value, found in zip(tensor.shape, needed[name], given[name], strict=True):
            if value != found:
                causes = [f"{sources[each].input!r} makes the {each} {sizes[each]}" for each in sorted(names_in(size))]
                raise refusal(name, f", where {' and '.join(causes)}" if causes else "")
    return sizes


def _advice(declared: Shape, shape: tuple[int, ...]) -> str:
    """The usual causes of a wrong shape, each with its fix."""

    def fits(*sizes: int) -> bool:
        pairs = zip(declared, sizes, strict=False)
        return len(sizes) == len(declared) and all(isinstance(size, Size) or size == found for size, found in pairs)

    if fits(*shape):
        return ""
    if fits(1, *shape):
        return ": the batch axis is missing, so pass array[None]"
    if len(shape) == 3 and fits(shape[0], 1, *shape[1:]):
        return ": the channel axis is missing, so pass array[:, None]"
    if len(shape) == 3 and fits(1, shape[2], *shape[:2]):
        return ": it looks like one HWC image where NCHW is needed, so pass array.transpose(2, 0, 1)[None]"
    for given, needed, axes in (("NHWC", "NCHW", (0, 3, 1, 2)), ("NCHW", "NHWC", (0, 2, 3, 1))):
        if len(shape) == 4 and fits(*(shape[axis] for axis in axes)):
            return f": it looks like {given} where {needed} is needed, so pass array.transpose{axes}"
    return ""
