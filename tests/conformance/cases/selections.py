"""Joining, cutting, looking up, and finding extremes."""

import numpy as np

import tapegraph as tg
from tests.conformance.case import Formula, Free, batched

ROWS = np.array([[4, 0, 4], [2, 4, 1]])
TIES = np.array([[1, 7, 7, 2], [3, np.nan, 9, np.nan], [-np.inf] * 4, [0, 0, 0, 5]])


def index_copy(x, index, source):
    result = x.copy()
    for position, values in zip(index, np.moveaxis(source, 1, 0), strict=True):
        result[:, position] = values
    return result


def extreme_case(shape, axis):
    return Formula(
        f"max of {shape} along {axis}",
        lambda x: tuple(tg.max(x, axis)),
        lambda x: (x.max(axis), x.argmax(axis)),
        (batched(shape),),
    )


CASES = [
    Formula(
        "cat",
        lambda a, b, empty: tg.cat([a, empty, b * 2, a], 1),
        lambda a, b, empty: np.concatenate([a, empty, b * 2, a], 1),
        tuple(map(batched, [(2, 3, 5), (2, 9, 5), (2, 0, 5)])),
    ),
    Formula(
        "stack",
        lambda a, b: tg.stack([a, b.T], -1),
        lambda a, b: np.stack([a, b.T], -1),
        (batched((3, 7)), Free((7, 3), batch=1)),
    ),
    Formula("split", lambda x: tg.split(x, 4, 1)[::2], lambda x: (x[:, :4], x[:, 8:]), (batched((3, 11)),)),
    Formula("expand", lambda x: x.expand(2, -1, 9), lambda x: np.broadcast_to(x, (2, len(x), 9)), (batched((3, 1)),)),
    Formula("arange", lambda x: x * tg.arange(3, 30, 3), lambda x: x * np.arange(3, 30, 3), (batched((2, 9)),)),
    Formula("embedding", tg.embedding, lambda rows, weight: weight[rows], (batched(ROWS), (6, 19))),
    Formula(
        "embedding of many rows",
        tg.embedding,
        lambda rows, weight: weight[rows],
        (batched(np.arange(700, dtype=np.int32) ** 2 % 41), (41, 33)),
    ),
    Formula("a tensor as an index", lambda x, i: x[:, i, 1:], lambda x, i: x[:, i, 1:], (batched((2, 5, 4)), ROWS - 3)),
    Formula(
        "gather",
        lambda x, i: tg.gather(x, 1, i),
        lambda x, i: np.take_along_axis(x, i, 1),
        (batched((2, 5)), batched(ROWS)),
    ),
    Formula(
        "index_copy with a repeated position",
        lambda x, i, source: tg.index_copy(x * 2, 1, i, source) + x,
        lambda x, i, source: index_copy(x * 2, i, source) + x,
        (batched((2, 5, 19)), ROWS[0], batched((2, 3, 19))),
    ),
    extreme_case((5, 70), 1),
    extreme_case((300, 9), 0),
    Formula("amin", lambda x: tg.amin(x, (0, 2), True), lambda x: x.min((0, 2), keepdims=True), (batched((4, 9, 5)),)),
    Formula(
        "extremes with ties and NaN",
        lambda x: (*tg.min(x, 1), tg.argmax(x, 1)),
        lambda x: (x.min(1), x.argmin(1), x.argmax(1)),
        (batched(TIES),),
        constant=(0,),
    ),
    Formula("amax of integers", lambda x: tg.amax(x, 0), lambda x: x.max(0), (batched(ROWS - 2**40),)),
]
