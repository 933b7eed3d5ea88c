"""A tensor as a recording sees it: an id with a shape and a type, and no values."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from numbers import Integral, Real
from typing import Any, NoReturn, Self, TypeAlias

import numpy as np

from tapegraph import autograd
from tapegraph.arguments import Axes, SizeLike, as_axes, as_axis, as_dtype, as_float, as_shape, as_size, unpacked
from tapegraph.indexing import resolve_expand, resolve_index, resolve_reshape
from tapegraph.opcodes.dart.functions import Abs
from tapegraph.opcodes.dart.memory import Copy
from tapegraph.opcodes.dtypes import BOOL, FLOAT32, FLOAT64, FLOATS, INT32, INT64, DType
from tapegraph.opcodes.errors import ShapeError, TapeError
from tapegraph.opcodes.instruction import Instruction
from tapegraph.opcodes.native import arithmetic, choices, reductions
from tapegraph.opcodes.native.joining import Cat
from tapegraph.opcodes.native.lookups import IndexSelect
from tapegraph.opcodes.native.memory import Arange, Assign, Cast, Expand, Full, FullSize, Permute, Slice
from tapegraph.opcodes.native.products import Matmul
from tapegraph.opcodes.native.rounding import FloorDivide, Remainder
from tapegraph.opcodes.operands import Ref, TensorType
from tapegraph.opcodes.pointwise import Binary
from tapegraph.opcodes.sizes import Dim, Shape, Size, element_count
from tapegraph.opcodes.tape_data import Kind
from tapegraph.ops.methods import Methods
from tapegraph.recorder import Recorder
from tapegraph.tape_builder import TapeBuilder

Scalar: TypeAlias = float | Size


def _operator(kind: type[Binary], swapped: bool = False) -> Callable[[Tensor, Tensor | Scalar], Tensor]:
    def method(self: Tensor, other: Tensor | Scalar) -> Tensor:
        return binary(kind, other, self) if swapped else binary(kind, self, other)

    return method


class Tensor(Methods):
    """Made by ``Tape.input``, ``Tape.parameter``, ``Tape.state`` and operations. Operators broadcast."""

    # NumPy's scalars then leave arithmetic with a tensor to the tensor.
    __array_ufunc__ = None

    def __init__(self, owner: TapeBuilder | Recorder, ref: Ref) -> None:
        """A persistent tensor belongs to the tape's builder, and any other to one recording."""
        self._ref = ref
        self._builder = owner if isinstance(owner, TapeBuilder) else owner.builder
        self._recorder = None if isinstance(owner, TapeBuilder) else owner

    @property
    def id(self) -> str:
        return self._ref.id

    @property
    def shape(self) -> Shape:
        return self._ref.shape

    @property
    def ndim(self) -> int:
        return self._ref.rank

    @property
    def dtype(self) -> DType:
        return self._ref.dtype

    @property
    def requires_grad(self) -> bool:
        recorder = self._recorder or self._builder.recorder
        if recorder is None:
            return self._builder.data.persistent(self.id).kind is Kind.PARAMETER
        return recorder.requires_grad(self.id)

    @requires_grad.setter
    def requires_grad(self, requires_grad: bool) -> None:
        """While it is false, a parameter is frozen: programs recorded then neither differentiate nor update it."""
        tensors = self._builder.data.tensors
        declared = tensors.get(self.id) if self._recorder is None else None
        if declared is None or declared.kind not in (Kind.PARAMETER, Kind.FROZEN):
            raise TapeError(
                f"only a parameter can be frozen or unfrozen, and {self.id!r} is none. "
                "For an input's gradient write tape.input(..., requires_grad=True), and to stop one, detach()"
            )
        tensors[self.id] = replace(declared, kind=Kind.PARAMETER if requires_grad else Kind.FROZEN)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        self.requires_grad = requires_grad
        return self

    @property
    def grad(self) -> Tensor | None:
        """The gradient as it is at this line, or None if there is none."""
        recorder = recorder_of(self)
        ref = autograd.gradient_of(recorder, self._ref)
        if ref is None:
            return None
        gradient = Tensor(recorder, ref)
        recorder.hold_value(gradient)
        return gradient

    def backward(self, grad: Tensor | None = None, accumulate: bool = False) -> None:
        """Record the backward pass, seeded with ``grad`` or with ones.

        With ``accumulate``, parameters' gradients persist from run to run until an optimizer uses them.
        """
        recorder = recorder_of(self, grad)
        if grad is not None and grad._ref.type.differs_from(self._ref.type):
            raise ShapeError(f"backward: the seed is {grad._ref.type}, but {self.id!r} is {self._ref.type}")
        seed = None if grad is None else recorder.with_shape(grad._ref, self.shape)
        autograd.record_backward(recorder, self._ref, seed, accumulate)

    def detach(self) -> Tensor:
        """The same values, through which no gradient passes."""
        return emitted(Assign, x=self, y=self._ref.type)

    def copy_(self, value: Tensor | Scalar) -> Tensor:
        """Overwrite a persistent tensor, outside autograd. The value is broadcast."""
        if self._recorder is not None:
            raise TapeError(f"copy_ writes only to parameters and state, and {self.id!r} is neither")
        source = promote(self, value)[1]
        recorder_of(self, source).emit(Assign(x=source._ref, y=self._ref))
        return self

    def to(self, dtype: Any) -> Tensor:
        return emitted(Cast, x=self, y=TensorType(self.shape, conversion_type(dtype)))

    def reshape(self, *shape: SizeLike | tuple[SizeLike, ...] | list[SizeLike]) -> Tensor:
        return emitted(Copy, x=self, y=TensorType(resolve_reshape(self._ref, as_shape(unpacked(shape))), self.dtype))

    def expand(self, *sizes: SizeLike | tuple[SizeLike, ...] | list[SizeLike]) -> Tensor:
        """Broadcast to these sizes, of which -1 keeps an axis as it is."""
        return emitted(Expand, x=self, y=TensorType(resolve_expand(self._ref, as_shape(unpacked(sizes))), self.dtype))

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> Tensor:
        first, last = (as_axis(axis, self._ref, max(1, self.ndim)) for axis in (start_dim, end_dim))
        if first > last:
            raise ShapeError(f"flatten: start_dim {start_dim} comes after end_dim {end_dim} in {self._ref}")
        return self.reshape(*self.shape[:first], element_count(self.shape[first : last + 1]), *self.shape[last + 1 :])

    def unsqueeze(self, dim: int) -> Tensor:
        axis = as_axis(dim, self._ref, self.ndim + 1)
        return self.reshape(*self.shape[:axis], 1, *self.shape[axis:])

    def squeeze(self, dim: Axes = None) -> Tensor:
        axes = () if isinstance(dim, list | tuple) and not dim else as_axes(dim, self._ref)
        return self.reshape([size for axis, size in enumerate(self.shape) if axis not in axes or size != 1])

    def permute(self, *dims: int | tuple[int, ...] | list[int]) -> Tensor:
        return emitted(Permute, x=self, axes=tuple(as_axis(axis, self._ref) for axis in unpacked(dims)))

    def transpose(self, dim0: int, dim1: int) -> Tensor:
        first, second = (as_axis(dim, self._ref, max(1, self.ndim)) for dim in (dim0, dim1))
        return self.permute([{first: second, second: first}.get(axis, axis) for axis in range(self.ndim)])

    @property
    def T(self) -> Tensor:  # noqa: N802  NumPy's and PyTorch's name.
        return self.permute(list(reversed(range(self.ndim))))

    def __getitem__(self, index: Any) -> Tensor:
        slices, shape, lookups = resolve_index(self._ref, index, lambda item: isinstance(item, Tensor))
        starts, steps, lengths = (tuple(each[field] for each in slices) for field in range(3))
        sliced = self
        # Lookups that read the tensor itself share one pass over its gradient.
        if not lookups or slices != [(0, 1, size) for size in self.shape]:
            sliced = emitted(Slice, x=self, y=TensorType(lengths, self.dtype), starts=starts, steps=steps)
        sliced = sliced if sliced.shape == shape else sliced.reshape(shape)
        return _looked_up(sliced, lookups) if lookups else sliced

    def __iter__(self) -> Iterator[Tensor]:
        if not self.ndim:
            raise ShapeError(f"cannot iterate over the scalar {self.id!r}")
        return iter([self[row] for row in range(self.shape[0])])

    def __len__(self) -> int:
        return operator.index(self.size(0))

    def sum(self, dim: Axes = None, keepdim: bool = False) -> Tensor:
        source = self.to(INT64) if self.dtype in (BOOL, INT32) else self
        return emitted(reductions.Sum, x=source, axes=as_axes(dim, self._ref), keepdim=keepdim)

    def mean(self, dim: Axes = None, keepdim: bool = False) -> Tensor:
        return emitted(reductions.Mean, x=self, axes=as_axes(dim, self._ref), keepdim=keepdim)

    __add__, __radd__ = _operator(arithmetic.Add), _operator(arithmetic.Add, swapped=True)
    __sub__, __rsub__ = _operator(arithmetic.Subtract), _operator(arithmetic.Subtract, swapped=True)
    __mul__, __rmul__ = _operator(arithmetic.Multiply), _operator(arithmetic.Multiply, swapped=True)
    __truediv__, __rtruediv__ = _operator(arithmetic.Divide), _operator(arithmetic.Divide, swapped=True)
    __mod__, __rmod__ = _operator(Remainder), _operator(Remainder, swapped=True)
    __floordiv__, __rfloordiv__ = _operator(FloorDivide), _operator(FloorDivide, swapped=True)
    __rpow__ = _operator(arithmetic.Power, swapped=True)
    __lt__, __gt__ = _operator(choices.Less), _operator(choices.Less, swapped=True)
    __le__, __ge__ = _operator(choices.LessEqual), _operator(choices.LessEqual, swapped=True)
    __and__ = __rand__ = _operator(choices.And)
    __or__ = __ror__ = _operator(choices.Or)
    __xor__ = __rxor__ = _operator(choices.Xor)
    __hash__ = object.__hash__

    def __eq__(self, other: object) -> Tensor:  # type: ignore[override]
        return NotImplemented if other is None else binary(choices.Equal, self, other)  # type: ignore[arg-type]

    def __ne__(self, other: object) -> Tensor:  # type: ignore[override]
        return NotImplemented if other is None else binary(choices.NotEqual, self, other)  # type: ignore[arg-type]

    def __invert__(self) -> Tensor:
        return self ^ True

    def __pow__(self, exponent: Tensor | Scalar) -> Tensor:
        if not isinstance(exponent, Real):
            return binary(arithmetic.Power, self, exponent)
        (base,) = promote(self, to_float=not isinstance(exponent, Integral))
        return emitted(arithmetic.PowerScalar, x=base, exponent=as_float(exponent, "the exponent"))

    def __neg__(self) -> Tensor:
        return emitted(arithmetic.Negate, x=self)

    def __abs__(self) -> Tensor:
        return (
            emitted(Abs, x=self) if self.dtype in FLOATS else emitted(choices.Maximum, a=self, b=-self, smallest=False)
        )

    def __matmul__(self, other: Tensor) -> Tensor:
        required(other)
        # A vector is a row on the left and a column on the right, and that axis is dropped again.
        a = self.unsqueeze(0) if self.ndim == 1 else self
        b = other.unsqueeze(1) if other.ndim == 1 else other
        product = emitted(Matmul, a=a, b=b)
        added = [axis for axis, side in ((-2, self), (-1, other)) if side.ndim == 1]
        return product.squeeze(added) if added else product

    def _augmented(self, other: object) -> Tensor:
        """Python falls back on the plain operator, which would only rebind the name of a persistent tensor."""
        if self._recorder is None:
            raise TapeError(
                f"+=, -=, *= and the like would not change the persistent tensor {self.id!r}: write t.copy_(t + value)"
            )
        return NotImplemented  # type: ignore[no-any-return]

    __iadd__ = __isub__ = __imul__ = __itruediv__ = __ipow__ = __imatmul__ = __iand__ = __ior__ = __ixor__ = _augmented
    __imod__ = __ifloordiv__ = _augmented

    def __setitem__(self, index: object, value: object) -> NoReturn:
        raise TapeError(f"elements of {self.id!r} cannot be assigned: compute the whole value, and use copy_")

    def _no_value(self, *_: object, **__: object) -> NoReturn:
        raise TapeError(
            f"{self.id!r} has no value yet: recording only emits commands. Make it an output with "
            "tape.output(name, tensor), and read it from the result of Session.run"
        )

    __bool__ = __float__ = __int__ = __array__ = item = numpy = tolist = _no_value

    def __format__(self, spec: str) -> str:
        return self._no_value() if spec else repr(self)

    def __repr__(self) -> str:
        return f"Tensor({self.id!r}, shape={self.shape}, dtype={self.dtype})"


def required(tensor: object) -> Tensor:
    if not isinstance(tensor, Tensor):
        kind = type(tensor)
        # Another library's class may also be called Tensor.
        name = f"{kind.__module__}.{kind.__name__}" if kind.__name__ in ("Tensor", "Parameter") else kind.__name__
        raise TapeError(
            f"expected a tensor, not {name}: put an array on the tape with tape.state, tape.parameter or tape.input"
        )
    return tensor


def conversion_type(dtype: Any) -> DType:
    """What ``to`` was asked for. In PyTorch that may also be a device."""
    if isinstance(dtype, str) and dtype.partition(":")[0] in ("cpu", "cuda"):
        raise TapeError(f"to() takes only a type. Leave it out, and choose the device with tg.Session(tape, {dtype!r})")
    return as_dtype(dtype)


def optional_ref(tensor: Tensor | None) -> Ref | None:
    return None if tensor is None else tensor._ref


def recorder_of(first: Tensor, *others: Tensor | None) -> Recorder:
    """The recording in progress, to which all these tensors must belong."""
    builder = required(first)._builder
    recorder = builder.recording()
    for tensor in (first, *(required(other) for other in others if other is not None)):
        if tensor._builder is not builder:
            raise TapeError(f"{first.id!r} and {tensor.id!r} belong to different tapes")
        if tensor._recorder is None:
            declared = builder.data.tensors.get(tensor.id)
            if declared is None or declared.ref != tensor._ref:
                raise TapeError(f"{tensor.id!r} is no longer on the tape: the block that created it failed")
            if tensor.id in recorder.tensors:
                raise TapeError(f"the persistent {tensor.id!r} is hidden by this program's own gradient of that id")
        elif tensor._recorder is not recorder:
            raise TapeError(
                f"{tensor.id!r} belongs to an earlier recording, of {tensor._recorder.name!r}: "
                "only parameters and state carry over"
            )
    return recorder


def emitted(kind: type[Instruction], **operands: Any) -> Tensor:
    """Record a command on tensors, and return its first output. A ``TensorType`` declares a new output."""
    given = [name for name, value in operands.items() if value is not None or not kind.wires[name].optional]
    tensors = {
        name: required(operands[name])
        for name in given
        if kind.wires[name].role is not None and not isinstance(operands[name], TensorType)
    }
    recorder = recorder_of(*tensors.values())
    refs = {name: tensor._ref for name, tensor in tensors.items()}
    refs |= {name: recorder.temporary(*value) for name, value in operands.items() if isinstance(value, TensorType)}
    return Tensor(recorder, recorder.emit(kind(**operands | refs)).writes[0])


def filled(recorder: Recorder, value: Scalar, dtype: DType, shape: Shape = ()) -> Tensor:
    result = recorder.temporary(shape, dtype)
    if isinstance(value, Size) or (isinstance(value, Integral) and dtype in (INT32, INT64)):
        size: Dim = value if isinstance(value, Size) else int(value)
        return Tensor(recorder, recorder.emit(FullSize(y=result, size=size)).y)
    return Tensor(recorder, recorder.emit(Full(y=result, value=as_float(value, "the value"))).y)


def promote(*operands: Tensor | Scalar, to_float: bool = False) -> list[Tensor]:
    """Tensors of one type. Masks and indices widen as in PyTorch, but float32 and float64 never mix unasked."""
    tensors = [required(each) for each in operands if not isinstance(each, Real | Size | np.bool_)]
    recorder = recorder_of(*tensors or [required(operands[0])])
    dtypes = {tensor.dtype for tensor in tensors}
    for each in operands:
        if isinstance(each, Integral | Size) and not isinstance(each, bool):
            dtypes |= {INT64} if dtypes == {BOOL} else set()
        elif isinstance(each, Real) and not isinstance(each, bool):
            to_float = True
    widest = next(dtype for dtype in (*FLOATS, INT64, INT32, BOOL) if dtype in dtypes)
    dtype = FLOAT32 if to_float and widest not in FLOATS else widest

    def converted(each: Tensor | Scalar) -> Tensor:
        if not isinstance(each, Tensor):
            return filled(recorder, each, dtype)
        return each if each.dtype in (dtype, *FLOATS) else each.to(dtype)

    return [converted(each) for each in operands]


def binary(kind: type[Binary], left: Tensor | Scalar, right: Tensor | Scalar) -> Tensor:
    if issubclass(kind, choices.Comparison):
        left, right = _comparable(left, right)
        right, left = _comparable(right, left)
    a, b = promote(left, right, to_float=kind.accepts == FLOATS)
    return emitted(kind, a=a, b=b)


def _comparable(tensor: Tensor | Scalar, number: Tensor | Scalar) -> tuple[Tensor | Scalar, Tensor | Scalar]:
    """Operands that compare as these do, although the number may be beyond the tensor's type."""
    if not isinstance(tensor, Tensor) or not isinstance(number, Real):
        return tensor, number
    value: Any = number.item() if isinstance(number, np.generic) else number
    if tensor.dtype in FLOATS:
        overflows = tensor.dtype == FLOAT32 and float(np.finfo(FLOAT32).max) < abs(value) < math.inf
        return tensor.to(FLOAT64) if overflows else tensor, value
    limits = np.iinfo(INT32 if tensor.dtype == INT32 else INT64)
    if value < limits.min or value > limits.max:
        return tensor, math.inf if value > 0 else -math.inf
    # A float makes the comparison one of float32 values, which cannot tell such integers from their neighbours.
    if tensor.dtype != BOOL and abs(value) >= 2**24 and not isinstance(value, Integral):
        return (tensor, int(value)) if value % 1 == 0 else (tensor.to(FLOAT64), value)
    return tensor, value


def with_an_axis(tensor: Tensor) -> Tensor:
    """PyTorch lets a scalar stand for a vector of one element."""
    return tensor if required(tensor).ndim else tensor.reshape(1)


def integer_tensor(recorder: Recorder, numbers: Sequence[Any], what: str) -> Tensor:
    """A list of whole numbers or sizes, or of such lists, as int64. Each number takes a command."""
    items = np.array(numbers, object)
    if any(isinstance(item, bool | np.bool_) for item in items.flat):
        raise ShapeError(f"{what} must hold whole numbers, not {numbers!r}: for a mask use tg.where")
    parts = tuple(filled(recorder, as_size(item, what), INT64, (1,))._ref for item in items.flat)
    if not parts:
        return filled(recorder, 0, INT64, items.shape)
    return Tensor(recorder, recorder.emit(Cat(parts=parts, axis=0)).y).reshape(items.shape)


def from_the_start(positions: Tensor, size: Dim) -> Tensor:
    """Negative positions count from the end. One that is too negative stays as it is, so that the error shows it."""
    if positions.dtype not in (INT32, INT64):
        raise ShapeError(f"the index {positions.id!r} is {positions.dtype}, not integers: for a mask use tg.where")
    return positions + ((positions < 0) & (positions >= -size)) * size


def checked_positions(positions: Tensor, size: Dim) -> Tensor:
    """The same positions as int64. One that is not in ``range(size)`` fails the run."""
    recorder = recorder_of(positions)
    numbers = Tensor(recorder, recorder.emit(Arange(y=recorder.temporary((size,), INT64))).y)
    return emitted(IndexSelect, x=numbers, index=positions, axis=0)


def _looked_up(x: Tensor, items: dict[int, Tensor | list[Any]]) -> Tensor:
    """The indices broadcast. Their axes replace those that they index if these are adjacent, and else go first."""
    indices = {
        axis: item if isinstance(item, Tensor) else integer_tensor(recorder_of(x), item, "an index")
        for axis, item in items.items()
    }
    # As in PyTorch, a scalar counts as a number, whose axis is gone before the others are placed.
    if len(indices) == 1 or not all(index.ndim for index in indices.values()):
        axis = min(indices, key=lambda axis: indices[axis].ndim)
        x = emitted(IndexSelect, x=x, index=from_the_start(indices.pop(axis), x.shape[axis]), axis=axis)
        return _looked_up(x, {each - (each > axis): index for each, index in indices.items()}) if indices else x
    sizes = [x.shape[axis] for axis in indices]
    flat, *others = map(checked_positions, map(from_the_start, indices.values(), sizes), sizes)
    for positions, size in zip(others, sizes[1:], strict=True):
        flat = flat * size + positions
    first = min(indices)
    if max(indices) - first >= len(indices):
        x, first = x.permute(*indices, *(axis for axis in range(x.ndim) if axis not in indices)), 0
    return emitted(IndexSelect, x=x.flatten(first, first + len(indices) - 1), index=flat, axis=first)
