"""Grids at the edges that PyTorch's samples leave out, and the distribution of ``multinomial``."""

import numpy as np
import pytest

import tapegraph as tg
from tests.tapegraph.peer import compare

INF, NAN = np.inf, np.nan


@pytest.mark.parametrize("corners", [False, True])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
def test_points_on_cells_and_mirrors_agree_with_pytorch(torch, mode, padding, corners):
    line = np.arange(-28, 29) / 8
    grid = np.stack(np.meshgrid(line, line[::7]), -1)[None]

    def sampled(m, image, row, grid):
        return [m.grid_sample(each, grid, mode, padding, corners) for each in (image, row)]

    compare(torch, sampled, [(1, 2, 5, 4), (1, 1, 1, 3), grid])


@pytest.mark.filterwarnings("ignore:Since version 1.3.0")
@pytest.mark.parametrize("corners", [False, True])
@pytest.mark.parametrize("size", [(2, 1, 3, 5), (2, 1, 1, 2), (2, 3, 2, 4, 3)])
def test_affine_grid_agrees_with_pytorch(torch, size, corners):
    compare(torch, lambda m, theta: m.affine_grid(theta, size, corners), [(2, len(size) - 2, len(size) - 1)])


@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
def test_a_point_far_outside_reads_no_cell_and_nan_shows(tape, mode):
    with tape.record("main"):
        tape.output("y", tg.grid_sample(tg.full((1, 1, 3, 3), INF), tape.input("grid", (1, 1, 4, 2)), mode))
    with tg.Session(tape, "reference") as session:
        y = session.run("main", {"grid": [[[[INF, 0], [0, -1e30], [9, 9], [NAN, 0]]]]})["y"]
    np.testing.assert_array_equal(y.ravel(), [0, 0, 0, NAN])


WEIGHTS = np.array([0, 1, 0, 5, 2, 0])


@pytest.mark.parametrize(("rows", "count", "repeats"), [(4000, 1, 1), (2, 5000, 700)])
def test_multinomial_draws_in_proportion(tape, rows, count, repeats):
    with tape.record("main"):
        tape.output("y", tg.multinomial(tape.input("weights", (6,)).repeat(rows, repeats), count, True))
    with tg.Session(tape, "reference") as session:
        drawn = session.run("main", {"weights": WEIGHTS})["y"] % 6
    for half in np.split(drawn.T.ravel(), 2):
        shares = np.bincount(half, minlength=6) / half.size
        np.testing.assert_allclose(shares, WEIGHTS / 8, atol=0.04)
        assert not shares[WEIGHTS == 0].any()


def test_multinomial_without_replacement_draws_from_what_is_left(tape):
    with tape.record("main"):
        tape.output("y", tg.multinomial(tape.input("weights", (6,)).expand(4000, 6), 2))
    with tg.Session(tape, "reference") as session:
        first, second = session.run("main", {"weights": WEIGHTS})["y"].T
    expected = np.outer(WEIGHTS / 8 / (8 - WEIGHTS), WEIGHTS) * (1 - np.eye(6))
    np.testing.assert_allclose(np.bincount(first * 6 + second, minlength=36) / 4000, expected.ravel(), atol=0.03)
