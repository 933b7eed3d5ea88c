"""Operators that scan or sort along an axis."""

from tapegraph.onnx.node import Node, Results, checked_axis, reads
from tapegraph.ops.reductions import cumsum
from tapegraph.ops.shapes import flip
from tapegraph.ops.sorting import topk
from tapegraph.ops.spatial import pad


@reads("CumSum")
def running_sums(node: Node) -> Results:
    x, (axis,) = node.tensor(), node.required("axis")
    axis = checked_axis(axis, x.ndim)
    flipped = [axis] * bool(node["reverse"])
    terms = flip(x, flipped)
    if node["exclusive"] and x.shape[axis] != 0:
        terms = pad(terms, [0, 0] * (x.ndim - 1 - axis) + [1, -1])
    return flip(cumsum(terms, axis, dtype=x.dtype), flipped)


@reads("TopK")
def largest(node: Node) -> Results:
    x, (count,) = node.tensor(), node.setting("k") or node.required("K")
    axis = checked_axis(node["axis"], x.ndim)
    return topk(x, count, axis, largest=node["largest"] != 0)
