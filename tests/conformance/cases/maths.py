"""Rounding, remainders, angles, scans, sorting and scattering."""

import numpy as np

import tapegraph as tg
from tests.conformance.case import Formula, Free, batched

INF, NAN = np.inf, np.nan
WIDE = np.linspace(-7.9, 8.3, 35).reshape(5, 7)
HALVES = np.array([-2.5, -1.5, -0.5, -1e-9, 0, 0.49999997, 0.5, 1.5, 2.5, 2.0**23 + 1, INF, -INF, NAN])
DIVIDENDS = np.array([1, -1, 6, -6, 0, 0.7, 1e9, -3e30, 1e-20])
DIVISORS = np.array([0.1, -0.1, 3, -3, 7e-4])
EXTREMES = np.array([-(2**63), -(2**63) + 1, -(2**53) - 1, -7, -2, 1, 7, 2**62 + 1, 2**63 - 1])
AXES = np.array([-INF, -2, -0.0, 0, 2, INF, NAN])
TIES = np.array([[3, NAN, 1, INF, 3, -INF, NAN, 1, 3, 0, -1], [2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2]])
PLACES = np.array([[4, 0, 4], [2, 4, 1]])


def order(x, axis, descending=False):
    """Stable, with NaN as the largest."""
    ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)
    return np.argsort(-ranks if descending else ranks, axis, kind="stable")


def best(x, count, axis, descending):
    indices = order(x, axis, descending).take(range(count), axis)
    return np.take_along_axis(x, indices, axis), indices


def scattered(x, index, source, adds):
    result = x.copy()
    for (row, column), place in np.ndenumerate(index):
        result[row, place] = source[row, column] + adds * result[row, place]
    return result


CASES = [
    Formula(
        "rounding",
        lambda x: (tg.floor(x) + x, tg.ceil(x), tg.round(x), tg.sign(x)),
        lambda x: (np.floor(x) + x, np.ceil(x), np.round(x), np.sign(x)),
        (batched(WIDE + 0.01),),
    ),
    Formula(
        "rounding of halves",
        lambda x: (tg.floor(x), tg.ceil(x), tg.round(x), tg.sign(x)),
        lambda x: (np.floor(x), np.ceil(x), np.round(x), np.sign(np.nan_to_num(x))),
        (batched(HALVES),),
        constant=(0,),
    ),
    Formula("remainder", tg.remainder, np.remainder, (batched(WIDE), (7,))),
    Formula(
        "remainders of large quotients",
        lambda a, b: (a % b, a[:6] // b),
        lambda a, b: (a % b, a[:6] // b),
        (DIVIDENDS[:, None], DIVISORS),
        constant=(0, 1),
    ),
    Formula(
        "whole quotients",
        lambda a, b: (a // b, a % b),
        lambda a, b: (a // b, a % b),
        (batched(EXTREMES[:, None]), np.append(EXTREMES, 0)),
    ),
    Formula(
        "log1p and expm1",
        lambda x: (tg.log1p(x * 1e-9), tg.expm1(x * 1e-9), tg.log1p(x + 8), tg.expm1(x / 4)),
        lambda x: (np.log1p(x * 1e-9), np.expm1(x * 1e-9), np.log1p(x + 8), np.expm1(x / 4)),
        (batched(WIDE),),
    ),
    Formula("atan2", tg.atan2, np.arctan2, (batched((5, 7)), (7,))),
    Formula("atan2 on the axes", tg.atan2, np.arctan2, (batched(AXES[:, None]), AXES), constant=(0, 1)),
    Formula(
        "cumsum", lambda x: (x.cumsum(1), x.cumsum(0)), lambda x: (x.cumsum(1), x.cumsum(0)), (Free((3, 70), length=1),)
    ),
    Formula("cumsum of a mask", lambda x: x.cumsum(1), lambda x: x.cumsum(1), (batched(WIDE % 1 < 0.5),)),
    Formula("prod with a zero", lambda x: x.prod(1), lambda x: x.prod(1), (batched(np.where(WIDE < -7.8, 0, WIDE)),)),
    Formula("sort", lambda x: tuple(x.sort(1)), lambda x: best(x, x.shape[1], 1, False), (Free((2, 37, 3), length=1),)),
    Formula("topk", lambda x: tuple(x.topk(3)), lambda x: best(x, 3, 1, True), (Free((2, 53), length=1),)),
    Formula(
        "argsort with ties and NaN",
        lambda x: (x.argsort(), x.argsort(descending=True)),
        lambda x: (order(x, 1), order(x, 1, True)),
        (batched(TIES),),
        constant=(0,),
    ),
    Formula(
        "scatter with a repeated position",
        lambda x, i, source: (x.scatter(1, i, source), x.scatter_add(1, i, source)),
        lambda x, i, source: (scattered(x, i, source, False), scattered(x, i, source, True)),
        (batched((2, 5)), batched(PLACES), batched((2, 3))),
    ),
    Formula(
        "index_add",
        lambda x, i, source: x.index_add(1, i, source, alpha=2),
        lambda x, i, source: x + 2 * np.einsum("bic,ij->bjc", source, np.eye(5)[i]),
        (batched((2, 5, 19)), PLACES[0], batched((2, 3, 19))),
    ),
]
