"""The matrices of Winograd's F(m, 3): ``y = OUTPUT @ ((FILTER @ w) * (INPUT @ x))`` along each axis."""

from collections.abc import Iterable
from functools import cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.polynomial.polynomial import polyfromroots

Matrix: TypeAlias = tuple[tuple[float, ...], ...]

# The interpolation points besides infinity. Those of F(4, 3) round several times less than the usual 1 and 2.
POINTS = {2: (0.0, 1.0, -1.0), 4: (0.0, 0.625, -0.625, 1.5, -1.5)}


class Matrices(NamedTuple):
    input: Matrix
    filter: Matrix
    output: Matrix


def transposed(matrix: Matrix) -> Matrix:
    return tuple(zip(*matrix, strict=True))


def _frozen(rows: Iterable[Iterable[Any]]) -> Matrix:
    return tuple(tuple(map(float, row)) for row in rows)


@cache
def matrices(step: int) -> Matrices:
    points = POINTS[step]
    others = [[other for other in points if other != point] for point in points]
    scales = [np.prod([point - other for other in rest]) for point, rest in zip(points, others, strict=True)]
    inputs: list[list[Any]] = [*([*polyfromroots(rest), 0] for rest in others), list(polyfromroots(points))]
    filters: list[list[Any]] = [
        *([point**tap / scale for tap in range(3)] for point, scale in zip(points, scales, strict=True)),
        [0, 0, 1],
    ]
    outputs: list[list[Any]] = [[*(point**cell for point in points), cell == step - 1] for cell in range(step)]
    return Matrices(_frozen(inputs), _frozen(filters), _frozen(outputs))
