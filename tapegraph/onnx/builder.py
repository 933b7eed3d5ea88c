"""Collects the nodes of a model that is being exported, and the table of the code that writes each opcode."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import count
from operator import add, mul
from typing import Any, TypeAlias, TypeVar

import numpy as np
import onnx

from tapegraph.opcodes.dtypes import BOOL, FLOAT64, INT64, Array, DType
from tapegraph.opcodes.instruction import Instruction
from tapegraph.opcodes.operands import Ref
from tapegraph.opcodes.sizes import Atom, Dim, Size, element_count, known_below
from tapegraph.opcodes.tape_data import Program

# The oldest that has Col2Im, wrapped padding and dilated average pooling.
OPSET = 19
_COMPARISONS = ("Equal", "Greater", "GreaterOrEqual", "IsNaN", "Less", "LessOrEqual")


def _operator(name: str, swapped: bool = False) -> Callable[[Term, Operand], Term]:
    def method(self: Term, other: Operand) -> Term:
        return self.builder.node(name, *((other, self) if swapped else (self, other)))

    return method


@dataclass(frozen=True, eq=False)
class Term:
    """A value in the graph. Its operators add nodes."""

    builder: Builder
    name: str
    dtype: DType

    def apply(self, operator: str, *others: Operand | None, **attributes: Any) -> Term:
        return self.builder.node(operator, self, *others, **attributes)

    def to(self, dtype: DType) -> Term:
        if dtype == self.dtype:
            return self
        return self.apply("Cast", dtype=dtype, to=onnx.helper.np_dtype_to_tensor_dtype(dtype))

    def reshape(self, *shape: Dim) -> Term:
        # One size that varies can be left to the runtime, which saves working it out.
        if sum(isinstance(size, Size) for size in shape) == 1 and 0 not in shape:
            shape = tuple(-1 if isinstance(size, Size) else size for size in shape)
        may_be_empty = any(isinstance(size, Size) or size == 0 for size in shape)
        return self.apply("Reshape", self.builder.sizes(shape), **{"allowzero": 1} if may_be_empty else {})

    def expand(self, shape: Sequence[Dim]) -> Term:
        return self.apply("Expand", self.builder.sizes(shape)) if shape else self

    def permute(self, *axes: int) -> Term:
        return self if list(axes) == sorted(axes) else self.apply("Transpose", perm=axes)

    def slice(self, axis: int, start: Dim, end: Dim, step: int = 1) -> Term:
        return self.apply("Slice", *(self.builder.sizes([each]) for each in (start, end, axis, step)))

    def gather(self, axis: int, positions: Term | Array) -> Term:
        indices = positions if isinstance(positions, Term) else self.builder.constant(positions, INT64)
        return self.apply("Gather", indices, axis=axis)

    def pad(self, pairs: Sequence[Sequence[Dim]], value: float | None = None, mode: str = "constant") -> Term:
        widths = [pair[side] for side in (0, 1) for pair in pairs]
        return self.apply("Pad", self.builder.sizes(widths), value, mode=mode) if any(widths) else self

    def reduce(self, operator: str, axes: Sequence[int], keepdim: bool = True) -> Term:
        return self.apply(operator, self.builder.sizes(axes), keepdims=keepdim) if axes else self

    def mean(self, shape: Sequence[Dim], axes: Sequence[int], keepdim: bool) -> Term:
        """ONNX leaves the mean of nothing open, and here it is NaN."""
        count = element_count(shape[axis] for axis in axes)
        if known_below(0, count):
            return self.reduce("ReduceMean", axes, keepdim)
        return self.reduce("ReduceSum", axes, keepdim) / self.builder.size(count).to(self.dtype)

    def where(self, chosen: Operand, other: Operand) -> Term:
        dtype = next(each.dtype for each in (chosen, other) if isinstance(each, Term))
        return self.apply("Where", *(self.builder.term(each, dtype) for each in (chosen, other)), dtype=dtype)

    def __neg__(self) -> Term:
        return self.apply("Neg")

    def __invert__(self) -> Term:
        return self.apply("Not")

    __add__, __radd__ = _operator("Add"), _operator("Add", swapped=True)
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", swapped=True)
    __mul__, __rmul__ = _operator("Mul"), _operator("Mul", swapped=True)
    __truediv__, __rtruediv__ = _operator("Div"), _operator("Div", swapped=True)
    __lt__, __le__ = _operator("Less"), _operator("LessOrEqual")
    __gt__, __ge__ = _operator("Greater"), _operator("GreaterOrEqual")
    __and__, __or__, __matmul__ = _operator("And"), _operator("Or"), _operator("MatMul")


Operand: TypeAlias = Term | float
# A term for each tensor that the command writes, in that tensor's shape. None leaves the tensor as it is.
Written: TypeAlias = Term | Sequence[Term | None]
Writer: TypeAlias = Callable[["Builder", Any], Written]
AnyWriter = TypeVar("AnyWriter", bound=Writer)

WRITERS: dict[type[Instruction], Writer] = {}


def writes(*kinds: type[Instruction]) -> Callable[[AnyWriter], AnyWriter]:
    def register(write: AnyWriter) -> AnyWriter:
        WRITERS.update(dict.fromkeys(kinds, write))
        return write

    return register


class Builder:
    def __init__(self, program: Program, persistent: Sequence[str]) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.scope = ""
        self._program = program
        self._taken = {*program.inputs, *program.outputs}
        self._numbers = count()
        # Each persistent id's name as an initializer.
        self.initializers = {name: self._free_name(name) for name in persistent if name not in program.tensors}
        self._names = self.initializers | {name: name for name in program.inputs}
        # Each size and each atom of one that has been worked out, as a vector of one element.
        self._sizes: dict[Size | Atom, Term] = {}

    def read(self, ref: Ref, *shape: Dim) -> Term:
        """A tensor's value at this command. Given a shape, its flat data in that shape."""
        if ref.id in self._names:
            term = Term(self, self._names[ref.id], ref.dtype)
        else:  # A gradient starts at zero.
            term = self.full(ref.shape, 0, ref.dtype)
        return term.reshape(*shape) if shape and shape != ref.shape else term

    def optional(self, ref: Ref | None) -> Term | None:
        return None if ref is None else self.read(ref)

    def write(self, ref: Ref, term: Term) -> None:
        self._names[ref.id] = term.name

    def fresh(self, dtype: DType) -> Term:
        return Term(self, self._free_name(f"value_{next(self._numbers)}"), dtype)

    def node(self, operator: str, *inputs: Operand | None, dtype: DType | None = None, **attributes: Any) -> Term:
        """Numbers take the type of the first term, and by default so does the result."""
        first = next(each.dtype for each in inputs if isinstance(each, Term))
        result = self.fresh(BOOL if operator in _COMPARISONS else first if dtype is None else dtype)
        self.add(
            operator, [each if each is None else self.term(each, first) for each in inputs], [result], **attributes
        )
        return result

    def add(self, operator: str, inputs: Sequence[Term | None], outputs: Sequence[Term], **attributes: Any) -> None:
        names = ["" if each is None else each.name for each in inputs]
        while names and not names[-1]:
            names.pop()
        label = "/".join(filter(None, (self.scope, f"{operator}_{len(self.nodes)}")))
        self.nodes.append(onnx.helper.make_node(operator, names, [each.name for each in outputs], label, **attributes))

    def term(self, operand: Operand, dtype: DType) -> Term:
        return operand if isinstance(operand, Term) else self.constant(operand, dtype)

    def constant(self, value: Any, dtype: DType) -> Term:
        result = self.fresh(dtype)
        with np.errstate(over="ignore"):
            self.add("Constant", [], [result], value=onnx.numpy_helper.from_array(np.asarray(value).astype(dtype)))
        return result

    def full(self, shape: Sequence[Dim], value: float, dtype: DType) -> Term:
        return self.constant(value, dtype).expand(shape)

    def concat(self, parts: Sequence[Term], axis: int) -> Term:
        return parts[0] if len(parts) == 1 else self.node("Concat", *parts, axis=axis)

    def sizes(self, sizes: Sequence[Dim]) -> Term:
        """An int64 vector."""
        if not any(isinstance(size, Size) for size in sizes):
            return self.constant(sizes, INT64)
        return self.concat([self._vector(size) for size in sizes], 0)

    def size(self, size: Dim) -> Term:
        return self.sizes([size]).reshape() if isinstance(size, Size) else self.constant(size, INT64)

    def counting(self, *shape: Dim) -> Term:
        """0, 1, 2, ... in C order."""
        numbers = self.node("Range", 0, self.size(element_count(shape)), 1)
        return numbers if len(shape) == 1 else numbers.reshape(*shape)

    def _vector(self, size: Dim) -> Term:
        if not isinstance(size, Size):
            return self.constant([size], INT64)
        if size not in self._sizes:
            products = (
                reduce(mul, [*map(self._atom, atoms), *([self._vector(factor)] if factor != 1 or not atoms else [])])
                for atoms, factor in size.terms.items()
            )
            self._sizes[size] = reduce(add, products)
        return self._sizes[size]

    def _atom(self, atom: Atom) -> Term:
        if atom not in self._sizes:
            self._sizes[atom] = (
                self._function(atom.function, *atom.operands) if atom.operands else self._named(atom.text)
            )
        return self._sizes[atom]

    def _function(self, function: str, a: Dim, b: Any) -> Term:
        left = self._vector(a)
        if function == "scale":
            return left.to(FLOAT64).apply("Mul", b).apply("Floor").to(INT64)
        right = self._vector(b)
        if function != "//":
            return left.apply(function.capitalize(), right)
        # Div rounds toward zero. Mod has the divisor's sign, so what it leaves is the multiple below.
        return (left if known_below(-1, a) and known_below(0, b) else left - left.apply("Mod", right)) / right

    def _named(self, name: str) -> Term:
        if name not in self._program.size_sources:  # A program with no batch axis runs with a batch of 1.
            return self._vector(1)
        source, axis, scale, offset = self._program.size_sources[name]
        size = Term(self, source, INT64).apply("Shape", start=axis, end=axis + 1)
        return size if (scale, offset) == (1, 0) else (size - self._vector(offset)) / self._vector(scale)

    def _free_name(self, name: str) -> str:
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name
