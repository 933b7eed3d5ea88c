"""Arithmetic on shapes, and the comparisons that shape rules make while sizes are still free."""

import math
import operator
from collections.abc import Iterable, Sequence
from functools import reduce
from itertools import zip_longest
from typing import TypeAlias

from tapegraph.opcodes.errors import ShapeError
from tapegraph.opcodes.sizes.expressions import Dim, batch_terms, larger, may_be_zero, names_in

Shape: TypeAlias = tuple[Dim, ...]


def differ(a: Dim, b: Dim) -> bool:
    """Whether a rule that needs two sizes to be equal refuses these. If not, it may yet refuse a run's values.

    Sizes of the form a*batch+b must be the same, since a program that takes one batch size only is a mistake.
    """
    return a != b and (bool(batch_terms(a) and batch_terms(b)) or not may_be_zero(a - b))


def shapes_differ(a: Sequence[Dim], b: Sequence[Dim]) -> bool:
    return a != b and (len(a) != len(b) or any(map(differ, a, b)))


def simplest(sizes: Iterable[Dim]) -> Dim:
    """Of sizes that must be equal, the one to go on with, so that expressions do not grow from layer to layer."""
    return min(sizes, key=lambda size: 0 if isinstance(size, int) else len(size.text))


def element_count(shape: Iterable[Dim]) -> Dim:
    count: Dim = 1
    for size in shape:
        count = count * size
    return count


def concrete(shape: Iterable[Dim]) -> tuple[int, ...]:
    return tuple(map(operator.index, shape))


def concrete_count(shape: Iterable[Dim]) -> int:
    return math.prod(concrete(shape))


def broadcast_shapes(*shapes: Sequence[Dim]) -> Shape:
    if len(ranked := {tuple(shape) for shape in shapes if shape}) == 1:
        return ranked.pop()
    result: list[Dim] = []
    for sizes in zip_longest(*map(reversed, shapes), fillvalue=1):
        first, *others = distinct = dict.fromkeys(size for size in sizes if size != 1) or [1]
        if any(differ(first, other) for other in others):
            listed = " and ".join(str(tuple(shape)) for shape in shapes)
            raise ShapeError(f"the shapes {listed} do not broadcast together")
        result.append(reduce(_broadcast_size, distinct))
    return tuple(reversed(result))


def _broadcast_size(a: Dim, b: Dim) -> Dim:
    """Of two unrelated sizes either may turn out to be 1. Two forms of the same names are meant to be equal."""
    return larger(a, b) if names_in(a) and names_in(b) and names_in(a) != names_in(b) else simplest((a, b))


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def round_up(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple
