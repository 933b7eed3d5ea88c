"""Reading at the points of a grid."""

import itertools
import math

import numpy as np

import tapegraph as tg
from tests.conformance.case import Formula, Free, batched


def keys_filter(distance, a=-0.75):
    if distance <= 1:
        return (a + 2) * distance**3 - (a + 3) * distance**2 + 1
    return a * (distance**3 - 5 * distance**2 + 8 * distance - 4)


def bounced(position, size, padding, corners):
    low, high = (0, size - 1) if corners else (-0.5, size - 0.5)
    while padding == "reflection" and low < high and not low <= position <= high:
        position = 2 * (low if position < low else high) - position
    return position if padding == "zeros" else min(max(position, 0), size - 1)


def taps(coordinate, size, mode, padding, corners):
    position = (coordinate + 1) / 2 * (size - corners) - 0.5 * (not corners)
    if mode == "bicubic":
        cells = range(math.floor(position) - 1, math.floor(position) + 3)
        return [(int(bounced(cell, size, padding, corners)), keys_filter(abs(cell - position))) for cell in cells]
    position = bounced(position, size, padding, corners)
    if mode == "nearest":
        return [(round(position), 1)]
    return [(cell, 1 - abs(cell - position)) for cell in (math.floor(position), math.floor(position) + 1)]


def sampled(x, grid, *settings):
    result, sizes = np.zeros((*x.shape[:2], *grid.shape[1:-1])), x.shape[2:]
    for example, *point in np.ndindex(grid.shape[:-1]):
        axes = [taps(each, size, *settings) for each, size in zip(grid[example, *point][::-1], sizes, strict=True)]
        for corner in itertools.product(*axes):
            cells, weights = zip(*corner, strict=True)
            if all(0 <= cell < size for cell, size in zip(cells, sizes, strict=True)):
                result[example, :, *point] += math.prod(weights) * x[example, :, *cells]
    return result


def sampling(name, x, grid, *settings):
    return Formula(
        f"grid_sample {name}",
        lambda x, grid: tg.grid_sample(x, grid, *settings),
        lambda x, grid: sampled(x, grid, *settings),
        (x, grid),
    )


def moved(theta, sizes, corners):
    lines = [np.linspace(-1, 1, size) * (size - 1) / max(size - corners, 1) for size in sizes]
    points = np.stack([*np.meshgrid(*lines, indexing="ij")[::-1], np.ones(sizes)], -1)
    return np.einsum("...j,nij->n...i", points, theta)


CASES = [
    sampling("bilinear", Free((2, 3, 5, 4), batch=0, height=2), batched((2, 3, 6, 2)), "bilinear", "zeros", False),
    sampling("bicubic", Free((2, 2, 4, 2), width=3), (2, 3, 3, 2), "bicubic", "reflection", True),
    sampling("nearest in a volume", batched((2, 2, 3, 4, 5)), batched((2, 2, 3, 2, 3)), "nearest", "border", False),
    Formula(
        "affine_grid",
        lambda theta: tg.affine_grid(theta, (theta.shape[0], 1, 4, 1, 3), True),
        lambda theta: moved(theta, (4, 1, 3), True),
        (batched((2, 3, 4)),),
    ),
]
