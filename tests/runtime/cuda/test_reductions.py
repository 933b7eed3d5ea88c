import numpy as np
import pytest

from tapegraph.opcodes.primitives.nodes import ReduceOp
from tests.runtime.cuda.harness import Bench


@pytest.mark.parametrize(
    ("shape", "axes", "passes"),
    [
        ((5, 3), [1], 1),
        ((70, 33), [1], 1),
        ((3, 1001), [1], 1),
        ((2, 40001), [1], 2),
        ((50000,), [0], 2),
        ((3, 70), [0], 1),
        ((300, 5), [0], 1),
        ((100, 130), [0], 1),
        ((9001, 6), [0], 2),
        ((1100, 64), [0], 2),
        ((4, 5, 6, 7), [0, 2], 1),
        ((4, 5, 6, 7), [1, 3], 1),
    ],
    ids=str,
)
@pytest.mark.parametrize(("combine", "dtype"), [(ReduceOp.SUM, "float32"), (ReduceOp.MIN, "int64")])
def test_every_way_of_sharing_a_reduction(cuda, shape, axes, passes, combine, dtype):
    bench = Bench()
    bench.reduce(combine, bench.random(shape, dtype), axes)
    assert len(bench.steps()) == passes
    bench.check()


@pytest.mark.parametrize("combine", [ReduceOp.MAX, ReduceOp.MIN])
@pytest.mark.parametrize("axis", [0, 1])
def test_nan_wins_wherever_it_lies(cuda, combine, axis):
    values = np.random.default_rng(0).standard_normal((150, 150))
    values[range(1, 150), range(149)] = np.nan
    bench = Bench()
    bench.reduce(combine, bench.given(values), [axis])
    ((actual, expected),) = bench.run()
    assert np.isnan(expected).sum() == 149
    np.testing.assert_array_equal(actual, expected)
