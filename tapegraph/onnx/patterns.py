"""Recognises the layer norm, the GELU and the softmax that some exporters spell out."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeAlias

import onnx

from tapegraph.onnx.graph import Graph, Step
from tapegraph.opcodes.sizes import Shape

# A variable's name, a number, or an operator followed by the patterns of its inputs.
Pattern: TypeAlias = str | float | tuple[Any, ...]
# Under "axis" is the one axis that all of a pattern's reductions run along.
Bindings: TypeAlias = dict[str, str]

_CENTRED = ("Sub", "x", ("ReduceMean", "x"))
_NORMALIZED = ("Div", _CENTRED, ("Sqrt", ("Add", ("ReduceMean", ("Pow", _CENTRED, 2.0)), "epsilon")))
_LAYER_NORM = ("Add", ("Mul", _NORMALIZED, "scale"), "bias")
_GATE = ("Add", ("Erf", ("Div", "x", math.sqrt(2))), 1.0)
_GELUS = (("Mul", ("Mul", "x", _GATE), 0.5), ("Mul", ("Mul", "x", 0.5), _GATE), ("Mul", ("Mul", _GATE, 0.5), "x"))
_TOTAL = ("ReduceSum", ("Exp", "z"))
_LOG_SOFTMAXES = (("Sub", "z", ("Log", _TOTAL)), ("Sub", "z", ("ReduceLogSumExp", "z")))
_SOFTMAXES = (
    ("Softmax", ("Div", ("Exp", "z"), _TOTAL)),
    ("Softmax", ("Mul", ("Exp", "z"), ("Reciprocal", _TOTAL))),
    ("Softmax", ("Mul", ("Exp", "z"), ("Div", 1.0, _TOTAL))),
    *(("LogSoftmax", each) for each in _LOG_SOFTMAXES),
    *(("Softmax", ("Exp", each)) for each in (*_LOG_SOFTMAXES, ("LogSoftmax", "z"))),
)
_SHIFTED = ("Sub", "x", ("ReduceMax", "x"))
_REDUCTIONS = ("ReduceLogSumExp", "ReduceMax", "ReduceMean", "ReduceSum")


def with_patterns_fused(graph: Graph, shapes: Mapping[str, Shape]) -> Graph:
    """Only a pattern's last node is replaced. The others go if nothing else reads them.

    More is found once the ``shapes`` of the results are known.
    """
    matcher = _Matcher(graph, shapes)
    return replace(graph, steps=[matcher.fused(step) for step in graph.steps]).pruned()


class _Matcher:
    def __init__(self, graph: Graph, shapes: Mapping[str, Shape]) -> None:
        self._graph, self._producers, self._shapes = graph, graph.producers, shapes

    def fused(self, step: Step) -> Step:
        for found in self._matches(_LAYER_NORM, step.outputs[0], {"axis": "-1"}):
            if (epsilon := self._scalar(found["epsilon"])) is not None and epsilon >= 0:
                inputs = found["x"], found["scale"], found["bias"]
                return _replaced(step, "LayerNormalization", 17, inputs, axis=-1, epsilon=epsilon)
        for pattern in _GELUS:
            for found in self._matches(pattern, step.outputs[0], {}):
                return _replaced(step, "Gelu", 20, (found["x"],), approximate="none")
        for operator, softmax in _SOFTMAXES:
            for found in self._matches(softmax, step.outputs[0], {}):
                # Subtracting the maximum first changes nothing.
                scores = next(self._matches(_SHIFTED, found["z"], found), {"x": found["z"]})["x"]
                return _replaced(step, operator, 13, (scores,), axis=int(found["axis"]))
        return step

    def _scalar(self, name: str) -> float | None:
        value = self._graph.literal(name, self._producers)
        return None if value is None or value.ndim or value.dtype.kind != "f" else float(value)

    def _matches(self, pattern: Pattern, name: str, bound: Bindings) -> Iterator[Bindings]:
        if isinstance(pattern, str):
            if bound.get(pattern, name) == name:
                yield bound | {pattern: name}
        elif isinstance(pattern, float):
            value = self._graph.literal(name, self._producers)
            if value is not None and self._scalar(name) is not None and value == value.dtype.type(pattern):
                yield bound
        elif pattern[0] in (*_REDUCTIONS, "LogSoftmax"):
            step, axis = self._reduction(name)
            if step and step.operator == pattern[0] and bound.get("axis", axis) == axis:
                yield from self._matches(pattern[1], step.inputs[0], bound | {"axis": axis})
        elif (step := self._producers.get(name)) and step.operator == pattern[0] and step.schema:
            for inputs in (step.inputs, step.inputs[::-1])[: 1 + (step.operator in ("Add", "Mul"))]:
                yield from self._all_match(list(zip(pattern[1:], inputs, strict=False)), bound)

    def _all_match(self, pairs: list[tuple[Pattern, str]], bound: Bindings) -> Iterator[Bindings]:
        if not pairs:
            yield bound
            return
        for found in self._matches(*pairs[0], bound):
            yield from self._all_match(pairs[1:], found)

    def _reduction(self, name: str) -> tuple[Step | None, str]:
        """The node that works along one axis, and that axis, if its result broadcasts back along it."""
        step, shape = self._producers.get(name), self._shapes.get(name)
        if step and step.operator == "LogSoftmax":
            return (
                (step, str(step.attributes["axis"])) if step.schema and step.schema.since_version >= 13 else (None, "")
            )
        steps: list[Step] = []
        for allowed in (("Expand",), ("Reshape", "Unsqueeze"), _REDUCTIONS):
            if step and step.schema and step.operator in allowed:
                steps.insert(0, step)
                step = self._producers.get(step.inputs[0])
        if not steps or steps[0].operator not in _REDUCTIONS or len(axes := self._axes(steps[0])) != 1:
            return None, ""
        first, after = steps[0], [each.operator for each in steps[1:]]
        if not after or (after == ["Unsqueeze"] and self._axes(steps[1]) == axes):
            fits = bool(first.attributes["keepdims"]) == (not after)
        elif whole := self._shapes.get(first.inputs[0]):
            kept = tuple(1 if axis == axes[0] % len(whole) else size for axis, size in enumerate(whole))
            expanded = after[-1] == "Expand"
            fits = shape in (kept, whole) and (self._shapes.get(steps[-1].inputs[0]) if expanded else shape) == kept
        else:
            fits = False
        return (first, str(axes[0])) if fits else (None, "")

    def _axes(self, step: Step) -> list[int]:
        axes = self._graph.literal(step.inputs[1], self._producers) if step.inputs[1:] else None
        return step.attributes.get("axes", []) if axes is None or axes.dtype.kind != "i" else axes.ravel().tolist()


def _replaced(step: Step, operator: str, opset: int, inputs: tuple[str, ...], **attributes: Any) -> Step:
    schema = onnx.defs.get_schema(operator, opset)
    return replace(step, operator=operator, schema=schema, inputs=inputs, attributes=attributes)
