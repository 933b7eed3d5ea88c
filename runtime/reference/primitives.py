"""What each primitive means, in NumPy."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from tapegraph.opcodes.dtypes import BFLOAT16, Array
from tapegraph.opcodes.primitives.formula import Map
from tapegraph.opcodes.primitives.nodes import (
    Compute,
    Contract,
    Convolve,
    ConvPass,
    Core,
    Node,
    Reduce,
    ReduceOp,
    Scatter,
)
from tapegraph.opcodes.primitives.view import Buffer, View

# Gives a buffer's elements as a flat array.
Memory: TypeAlias = Callable[[Buffer], Array]

_OPERATIONS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "neg": np.negative,
    "abs": np.abs,
    "div": np.divide,
    "pow": np.power,
    "sqrt": np.sqrt,
    "floor": np.floor,
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "tanh": np.tanh,
    "erf": np.vectorize(math.erf, otypes=[np.float64]),
    "sin": np.sin,
    "cos": np.cos,
    "quotient": np.floor_divide,
    "shift_left": np.left_shift,
    "shift_right": np.right_shift,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "where": np.where,
    "cast": np.asarray,
}
_UFUNCS: dict[ReduceOp, np.ufunc] = {ReduceOp.SUM: np.add, ReduceOp.MAX: np.maximum, ReduceOp.MIN: np.minimum}


def run_node(node: Node, memory: Memory) -> None:
    if isinstance(node, Scatter):
        _scatter(node, memory)
        return
    assert isinstance(node, Compute)
    core = None if node.core is None else _core(node.core, node.map.shape, memory)
    for output, value in zip(node.map.outputs, _evaluate(node.map, memory, core), strict=True):
        _array(output, memory)[...] = value


def _array(view: View, memory: Memory) -> Array:
    size = view.dtype.itemsize
    strides = [stride * size for stride in view.strides]
    return np.ndarray(view.shape, view.dtype, memory(view.buffer), view.offset * size, strides)


def _offsets(view: View) -> Array:
    grids = np.indices(view.shape, sparse=True)
    return np.asarray(view.offset + sum(grid * stride for grid, stride in zip(grids, view.strides, strict=True)))


def _evaluate(source: Map, memory: Memory, core: Array | None = None) -> list[Array]:
    values: list[Array] = []
    for term in source.formula.terms:
        arguments = [values[argument] for argument in term.arguments]
        value: Any
        if term.operation == "load":
            value = _array(source.inputs[term.slot], memory)
        elif term.operation == "iota":
            value = _offsets(source.inputs[term.slot])
        elif term.operation == "gather":
            origin = source.inputs[term.slot]
            value = memory(origin.buffer)[_offsets(origin) + arguments[0]]
        elif term.operation == "constant":
            value = source.constants[term.slot]
        elif term.operation == "literal":
            value = term.literal
        elif term.operation == "core":
            value = core
        elif term.dtype == BFLOAT16:
            value = _rounded(arguments[0])
        else:
            value = _OPERATIONS[term.operation](*arguments)
        values.append(np.asarray(value).astype(term.dtype))  # A copy: an output may alias what was loaded.
    return [np.broadcast_to(values[result], source.shape) for result in source.formula.results]


def _rounded(values: Array) -> Array:
    """The upper half of each float32, rounded to nearest even."""
    bits = values.view(np.uint32)
    return np.where(np.isnan(values), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)


def _factor(view: View, memory: Memory) -> Array:
    if view.dtype != BFLOAT16:
        return _array(view, memory)
    return np.broadcast_to((_array(view.unbroadcast(), memory).astype(np.uint32) << 16).view(np.float32), view.shape)


def _core(core: Core, shape: tuple[int, ...], memory: Memory) -> Array:
    if isinstance(core, Reduce):
        (values,) = _evaluate(core.source, memory)
        # One contiguous axis, along which NumPy adds pairwise.
        return np.asarray(_UFUNCS[core.combine].reduce(np.ascontiguousarray(values).reshape(*shape, -1), axis=-1))
    a, b = _factor(core.a, memory), _factor(core.b, memory)
    if isinstance(core, Contract):
        return np.broadcast_to(_contract(a, b, len(shape)), shape)
    return _convolve(core, a, b, shape)


def _contract(a: Array, b: Array, rank: int) -> Array:
    """Broadcast axes are left out of each operand, so that einsum can use a matrix product."""
    operands: list[Any] = []
    kept = {axis for axis in range(rank) if a.strides[axis] or b.strides[axis]}
    for array in (a, b):
        axes = [axis for axis in range(array.ndim) if axis >= rank or array.strides[axis]]
        operands += [array[tuple(slice(None) if axis in axes else 0 for axis in range(array.ndim))], axes]
    result = np.asarray(np.einsum(*operands, sorted(kept), optimize=True))
    return result.reshape([a.shape[axis] if axis in kept else 1 for axis in range(rank)])


def _convolve(core: Convolve, a: Array, b: Array, shape: tuple[int, ...]) -> Array:
    result = np.zeros(shape, a.dtype)
    passes = {
        ConvPass.OUTPUT: (a, b, result),
        ConvPass.INPUT: (result, b, a),
        ConvPass.WEIGHT: (a, result, b),
    }
    x, w, y = passes[core.kind]
    stride, dilation, before, groups = core.geometry
    x, y = (image.reshape(len(image), groups, -1, *image.shape[2:]) for image in (x, y))
    w, space = w.reshape(groups, -1, *w.shape[1:]), "dhw"[-len(stride) :]
    for tap in np.ndindex(w.shape[3:]):
        cells = [np.arange(size) * stride[i] + tap[i] * dilation[i] - before[i] for i, size in enumerate(y.shape[3:])]
        inside = [np.flatnonzero((cells[i] >= 0) & (cells[i] < size)) for i, size in enumerate(x.shape[3:])]
        at_y: Any = (..., *np.ix_(*inside))
        at_x: Any = (..., *np.ix_(*map(np.take, cells, inside)))
        at_w = (..., *tap)
        if core.kind is ConvPass.OUTPUT:
            y[at_y] += np.einsum(f"ngc{space},gkc->ngk{space}", x[at_x], w[at_w], optimize=True)
        elif core.kind is ConvPass.INPUT:
            x[at_x] += np.einsum(f"ngk{space},gkc->ngc{space}", y[at_y], w[at_w], optimize=True)
        else:
            w[at_w] = np.einsum(f"ngk{space},ngc{space}->gkc", y[at_y], x[at_x], optimize=True)
    return result


def _scatter(node: Scatter, memory: Memory) -> None:
    source, index, output = (_array(view, memory) for view in (node.source, node.index, node.output))
    inside = (index >= 0) & (index < output.shape[-1])
    cells = (*np.nonzero(inside)[:-1], index[inside])
    if node.combine is ReduceOp.LAST:
        output[cells] = source[inside]
    else:
        output[...] = node.combine.identity(output.dtype)
        _UFUNCS[node.combine].at(output, cells, source[inside])
