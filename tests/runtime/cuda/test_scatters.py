"""The reference combines a cell's entries in order, so a scatter must give its very bits."""

import numpy as np
import pytest

from tapegraph.opcodes.primitives.nodes import ReduceOp
from tapegraph.runtime.cuda.specs import MERGED_RUNS, SORTED_RUN
from tests.emulated.machine import loaded_bytes
from tests.runtime.cuda.harness import Bench


def scattering(combine, index, rows, cells, dtype="float32"):
    """``index`` has a column for each row, or one for all."""
    bench = Bench()
    source = bench.random((len(index), rows), dtype)
    if combine is ReduceOp.LAST:
        bench.overwrite(bench.random((cells, rows), dtype), source, bench.given(index), 0)
    else:
        bench.scatter(combine, source, bench.given(index), 0, cells)
    return bench


def check(bench, sorts):
    assert sum(step.kernel == "sort" for step in bench.steps()) == sorts
    ((actual, expected),) = bench.run()
    assert actual.tobytes() == expected.tobytes()


@pytest.mark.parametrize("combine", ReduceOp)
@pytest.mark.parametrize(
    ("rows", "count", "cells", "sorts"),
    [(1, 50, 7, 0), (33, 20, 5, 0), (3, 10, 2500, 0), (3, 70, 2500, 1), (5, 256, 40, 1), (2, SORTED_RUN + 1, 90, 2)],
)
def test_a_scatter_combines_in_order_and_skips_strays(cuda, combine, rows, count, cells, sorts):
    index = np.random.default_rng(0).integers(-2, cells + 2, (count, rows))
    index[0], index[1] = 2**32, -(2**63)
    check(scattering(combine, index, rows, cells), sorts)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    "index",
    [np.full(301, 7), np.arange(301)[::-1], np.full(301, 301), np.arange(301) // 17],
    ids=["equal", "distinct", "out of range", "runs"],
)
def test_rows_that_share_their_indices_share_one_sort(cuda, index, dtype):
    bench = scattering(ReduceOp.SUM, index[:, None], 37, 301, dtype)
    assert bench.steps()[0].writes[0].count == len(index)
    check(bench, 1)


def test_more_runs_than_one_merge_takes(cuda):
    index = np.random.default_rng(0).integers(50, size=(SORTED_RUN * MERGED_RUNS + 5, 1))
    check(scattering(ReduceOp.SUM, index, 1, 50), 3)


@pytest.mark.parametrize(("count", "cells"), [(500, 1000), (4000, 1000), (500, 8000)])
def test_an_embedding_s_gradient_loads_bytes_in_proportion_to_its_size(stand_in, count, cells):
    width, index = 64, (cells ** np.random.default_rng(0).random((count, 1))).astype(np.int64)
    before = loaded_bytes()
    check(scattering(ReduceOp.SUM, index, width, cells), 1 + (count > SORTED_RUN))
    # Each entry loads its value and a few keys, and each of the cells' threads searches the keys by halves. A scan
    # would load 8 * count bytes for each of those threads.
    threads = min(width * cells, 2**17)
    least, most = width * count * 4, width * count * 40 + threads * 8 * (np.log2(count) + 2)
    assert least < loaded_bytes() - before < most
