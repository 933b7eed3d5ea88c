"""Works out at import what depends only on constants and on free sizes."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np

from tapegraph.importing.size_arithmetic import calculate
from tapegraph.importing.values import StaticValue, Value, computed
from tapegraph.onnx.node import OPERATORS, Node, Results
from tapegraph.opcodes.sizes import Dim, larger, smaller
from tapegraph.tensor import Tensor

# Operators that only move elements, with the inputs that those come from.
_MOVING = {
    **dict.fromkeys(("Expand", "Flatten", "Gather", "Reshape", "Slice", "Split"), slice(0, 1)),
    **dict.fromkeys(("Squeeze", "Tile", "Transpose", "Unsqueeze"), slice(0, 1)),
    "Concat": slice(None),
    "Where": slice(1, 3),
}
_COMBINING: dict[str, Callable[[Dim, Dim], Dim]] = {
    "ReduceMax": larger,
    "ReduceMin": smaller,
    "ReduceProd": operator.mul,
    "ReduceSum": operator.add,
}


def evaluate(node: Node) -> Sequence[Value | None]:
    """A node's results: known ones where that is possible, and otherwise recorded ones."""
    known = [value for value in node.inputs if isinstance(value, StaticValue) and not value.trainable]
    folded: Sequence[Value | None] | None = None
    if OPERATORS[node.operator].folds and len(known) == sum(value is not None for value in node.inputs):
        if not any(value.symbolic for value in known):
            folded = _computed(node)
        elif node.operator in _MOVING:
            folded = _moved(node, known) or _calculated(node, known)
        else:
            folded = _calculated(node, known)
    return folded or _listed(OPERATORS[node.operator].read(node))


def _listed(results: Results) -> Sequence[Value | None]:
    return [results] if isinstance(results, Tensor | StaticValue) else results


def _computed(node: Node) -> list[StaticValue | None]:
    """Runs the node's own commands, so that a folded operator cannot mean anything else than a recorded one."""
    return computed(lambda constants: _listed(OPERATORS[node.operator].read(replace(node, constants=constants))))


def _moved(node: Node, inputs: list[StaticValue]) -> list[StaticValue | None] | None:
    """Moves numbers that stand for the elements, as a command cannot hold a size that is still open."""
    items: list[Any] = []
    stand_ins, sources = list(inputs), range(len(inputs))[_MOVING[node.operator]]
    for position in sources:
        first = len(items)
        items += inputs[position].items()
        numbers = np.arange(first, len(items), dtype=np.int64).reshape(inputs[position].shape)
        stand_ins[position] = StaticValue(numbers, numbers.dtype, f"positions {position}")
    if len(inputs) < len(node.inputs) or any(value.symbolic for value in stand_ins):
        return None
    dtype = inputs[sources[0]].dtype
    return [
        moved and StaticValue.of_items([items[number] for number in moved.items()], moved.shape, dtype)
        for moved in _computed(replace(node, inputs=stand_ins))
    ]


def _calculated(node: Node, inputs: list[StaticValue]) -> list[StaticValue] | None:
    first, operation = inputs[0], "fmod" if node["fmod"] else node.operator.lower()
    if node.operator in _COMBINING:
        if len(first.shape) != 1 or node.axes(1) not in (None, [0]) or node["noop_with_empty_axes"]:
            return None
        if first.dtype.kind != "i" or not first.symbolic:
            return None
        total = reduce(_COMBINING[node.operator], first.items())
        return [StaticValue.of_items([total], (1,) * bool(node["keepdims"]), first.dtype)]
    if operation == "mod" and first.dtype.kind == "f":
        return None
    result = calculate(operation, inputs, node.axis_sizes)
    return None if result is None else [result]
