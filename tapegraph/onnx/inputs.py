"""Settles the shapes of a model's inputs, from what it declares and what the user says."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import onnx

from tapegraph.arguments import SizeLike, as_shape
from tapegraph.importing.problems import Problems
from tapegraph.onnx.graph import PRODUCER, constant_names
from tapegraph.onnx.loading import dtype_of
from tapegraph.opcodes.dtypes import INT32, DType
from tapegraph.opcodes.errors import FormatError, InputError, ShapeError, TapeError
from tapegraph.opcodes.operands import TensorType
from tapegraph.opcodes.sizes import BATCH, BATCH_NAME, Dim, Shape, known_below, named_size, names_in
from tapegraph.opcodes.tape_data import listing

# A size, or the name of an open one, which may be empty.
Declared = tuple[int | str, ...]

# Names are repeated in expressions, whose length is limited.
_LONGEST_NAME = 48
_NARROW = (onnx.TensorProto.INT8, onnx.TensorProto.UINT8, onnx.TensorProto.INT16, onnx.TensorProto.UINT16)
_OPERATORS_AS_WORDS = {"+": "_plus_", "-": "_minus_", "*": "_times_", "/": "_over_"}


class Inputs(NamedTuple):
    types: dict[str, TensorType]
    # The batch size that the model's constants were made for, if the user has freed it.
    fixed_batch: int | None
    # The model's own types for the inputs that the tape takes as int32.
    narrow: dict[str, DType]


def declared_shape(value: onnx.ValueInfoProto) -> Declared | None:
    tensor = value.type.tensor_type
    if not tensor.HasField("shape"):
        return None
    return tuple(
        size.dim_value if size.HasField("dim_value") and size.dim_value >= 0 else _label(str(size.dim_param))
        for size in tensor.shape.dim
    )


def _label(dim_param: str) -> str:
    """Some exporters write "?", "-1" or "None" on every open axis, which does not make those equal."""
    return dim_param if any(map(str.isalpha, dim_param)) and dim_param != "None" else ""


def settle_inputs(model: onnx.ModelProto, shapes: Mapping[str, Sequence[SizeLike]], problems: Problems) -> Inputs:
    graph = model.graph
    constants = set(constant_names(graph))
    values = {value.name: value for value in graph.input if value.name not in constants}
    declared = {name: declared_shape(value) for name, value in values.items()}
    given = _given_shapes(declared, shapes)
    symbols, replaced = _compare(declared, given)
    if len(replaced) > 1:
        raise ShapeError(f"{BATCH_NAME!r} cannot stand for all of the model's sizes {sorted(replaced)}")
    settled = _with_default_shapes(declared, given, symbols, exported=model.producer_name == PRODUCER)
    types, narrow = {}, {}
    for name, value in values.items():
        try:
            if not value.type.HasField("tensor_type"):
                raise FormatError("only tensors can be inputs")
            if (code := value.type.tensor_type.elem_type) in _NARROW:
                narrow[name] = onnx.helper.tensor_dtype_to_np_dtype(code)
            dtype = INT32 if name in narrow else dtype_of(code)
            if name not in settled:
                raise FormatError(
                    "the input's shape is not declared: "
                    f"give its sizes with --shape {name}={BATCH_NAME},N,..., or with shapes= in Python"
                )
            types[name] = TensorType(settled[name], dtype)
        except TapeError as error:
            problems.add(str(error), name)
    return Inputs(types, next(iter(replaced), None), narrow)


def _given_shapes(declared: Mapping[str, object], shapes: Mapping[str, Sequence[SizeLike]]) -> dict[str, Shape]:
    if not isinstance(shapes, Mapping):
        raise InputError(f"shapes must be a dict from input names to shapes, not {type(shapes).__name__}")
    given = {}
    for name, sizes in shapes.items():
        if name not in declared:
            raise InputError(f"a shape is given for {name!r}, but the model's inputs are {listing(declared)}")
        given[name] = as_shape(sizes)
        if any(known_below(size, 0) for size in given[name]):
            raise ShapeError(f"the shape {given[name]} of {name!r} has a negative size: write a name for any")
    return given


def _compare(declared: Mapping[str, Declared | None], given: Mapping[str, Shape]) -> tuple[dict[str, Dim], set[int]]:
    """What the given shapes make of named sizes, and the fixed batch sizes that they free."""
    symbols: dict[str, Dim] = {}
    replaced = set()
    for name, shape in given.items():
        if (own := declared[name]) is None:
            continue
        mismatch = ShapeError(
            f"the model's input {name!r} has the shape {own}, which {shape} does not fit: "
            f"only {BATCH_NAME!r} can replace a fixed size"
        )
        if len(own) != len(shape):
            raise mismatch
        for old, new in zip(own, shape, strict=True):
            if isinstance(old, str):
                symbols.setdefault(old, new)
            elif old != new:
                if old == 0 or new != BATCH:
                    raise mismatch
                replaced.add(old)
    symbols.pop("", None)
    return symbols, replaced


def _with_default_shapes(
    declared: Mapping[str, Declared | None], given: Mapping[str, Shape], symbols: Mapping[str, Dim], exported: bool
) -> dict[str, Shape]:
    """An open axis is a free size under its own name, or else under its input's."""
    labels = {size for shape in declared.values() for size in shape or () if isinstance(size, str)}
    others = {name: shape for name, shape in declared.items() if shape is not None and name not in given}
    batch = _batch_labels(list(others.values()), symbols, labels)
    # A model that tapegraph exported has the names that it was recorded with.
    batch -= {label for label in labels if exported and label.isidentifier()}
    sizes: dict[str, Dim] = {**dict.fromkeys(batch, BATCH), **symbols}
    taken = {BATCH_NAME, *labels, *names_in(*(size for shape in given.values() for size in shape))}

    def new_size(text: str) -> Dim:
        name = _as_identifier(text)
        while name in taken:
            name += "_"
        taken.add(name)
        return named_size(name)

    for label in sorted(labels - sizes.keys() - {""}):
        sizes[label] = named_size(label) if _as_identifier(label) == label else new_size(label)
    shapes = dict(given)
    for name, shape in others.items():
        known = [sizes.get(size) if isinstance(size, str) else size for size in shape]
        if known[:1] == [None] and BATCH not in known:
            known[0] = BATCH
        shapes[name] = tuple(new_size(f"{name}_{axis}") if size is None else size for axis, size in enumerate(known))
    return shapes


def _batch_labels(shapes: Sequence[Declared], symbols: Mapping[str, Dim], labels: set[str]) -> set[str]:
    """The labels that say so, and that of an input's first axis, unless some input has it beside another batch axis.

    An expression of other labels, such as "2*batch", is not the batch.
    """
    candidates = {
        label for label in labels - symbols.keys() if labels.isdisjoint(set(re.findall(r"\w+", label)) - {label})
    }
    named = {label for label in candidates if BATCH_NAME in label.lower()}
    named |= {label for label, size in symbols.items() if size == BATCH}
    leading: set[int | str] = set()
    beside: set[int | str] = set()
    for shape in shapes:
        if not named.isdisjoint(shape):
            beside.update(shape)
        elif shape and shape[0] in candidates:
            leading.add(shape[0])
            beside.update(size for size in shape if size != shape[0])
    return named | {label for label in candidates if label and label in leading - beside}


def _as_identifier(text: str) -> str:
    if text.isidentifier():
        return text[:_LONGEST_NAME]
    worded = "".join(_OPERATORS_AS_WORDS.get(letter, letter) for letter in text.replace("//", "/"))
    name = "_".join(re.findall("[A-Za-z0-9]+", worded))[:_LONGEST_NAME]
    return name if name.isidentifier() else f"size_{name}"
