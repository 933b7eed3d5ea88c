"""Generated code: every operation on every type, and maps over awkward views."""

from itertools import product

import numpy as np
import pytest

from tapegraph.opcodes.dtypes import BOOL, DTYPES, FLOATS, INTEGERS
from tapegraph.opcodes.errors import DeviceError
from tapegraph.opcodes.primitives import expr
from tapegraph.opcodes.primitives.view import allocate, iota
from tapegraph.runtime.cuda.planning import arguments, steps
from tests.runtime.cuda.harness import Bench

UNARY = {"neg", "abs", "sqrt", "floor", "exp", "expm1", "log", "log1p", "tanh", "erf", "sin", "cos"}


def awkward(dtype):
    if dtype in FLOATS:
        ordinary = [1e-30, 1e-4, 0.3, 1, 2, 2.5, 3, 30, 1e6, 1e22, np.inf]
        return np.array([0.0, -0.0, np.nan, *ordinary, *np.negative(ordinary)], dtype)
    if dtype == BOOL:
        return np.array([False, True])
    # Cut to half its bits, as a 32-bit shortcut would cut an int64, the last is 3.
    extremes = [np.iinfo(dtype).max, np.iinfo(dtype).min, 2 ** (4 * dtype.itemsize) + 3]
    return np.array([0, 1, -1, 7, -7, 31, 1000, *extremes], dtype)


def operations_on(dtype):
    if dtype == BOOL:
        return (*expr.BITWISE, "eq", "ne")
    own = expr.FLOAT_ONLY if dtype in FLOATS else (*expr.INTEGER_ONLY, *expr.BITWISE)
    return (*expr.ARITHMETIC, *expr.COMPARISONS, *own)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_operation_agrees_with_numpy_on_awkward_values(cuda, dtype):
    bench = Bench()
    a, b = (bench.given(np.array(side)) for side in zip(*product(awkward(dtype), repeat=2), strict=True))
    results = [expr.where(expr.equal(a, b), a, expr.Literal(1, dtype)), *map(a.to, DTYPES)]
    for operation in operations_on(dtype):
        operands = (a,) if operation in UNARY else (a, b)
        if operation in expr.INTEGER_ONLY:
            operands = (expr.maximum(a, 0), expr.maximum(b, 1)) if operation == "quotient" else (a, b & 31)
        results.append(expr.apply(operation, *operands))
    bench.compute_all(results)
    for actual, expected in bench.run():
        np.testing.assert_allclose(
            actual, expected, rtol=4 * np.finfo(expected.dtype).eps if expected.dtype in FLOATS else 0
        )
        assert expected.dtype not in INTEGERS or np.array_equal(actual, expected)


def test_the_operations_above_are_all_that_there_are():
    assert {name for dtype in DTYPES for name in operations_on(dtype)} == set(expr.OPERATIONS) - {"where", "cast"}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("width", [1, 3, 4, 5, 8, 1027])
def test_a_map_reads_shifted_reversed_and_broadcast_views(cuda, width, dtype):
    bench = Bench()
    wide = bench.random((3, width + 4), dtype)
    shifted = [wide.slice(1, start, width) for start in (0, 1, 4)]
    backwards, row = wide.slice(1, width - 1, width, -1), bench.random((width,), dtype)
    bench.compute(shifted[0] * shifted[1] + shifted[2] * backwards + row + iota((3, width)).to(wide.dtype))
    bench.check()


def test_a_map_of_more_axes_than_usual(cuda):
    bench = Bench()
    bench.dense(bench.random((2, 3) * 4 + (2,)).permute(*range(8, -1, -1)))
    assert bench.steps()[0].code.slots[0].rank == 9
    bench.check()


def test_a_map_too_large_for_one_launch_is_sliced(cuda, monkeypatch):
    for module in (arguments, steps):
        monkeypatch.setattr(module, "INDEX_LIMIT", 200)
    bench = Bench()
    bench.dense(bench.random((9, 7, 12)).slice(0, 8, 9, -1).permute(1, 0, 2) * bench.random((12,)))
    assert len(bench.steps()) > 4
    bench.check()


def test_a_reduction_beyond_32_bit_offsets_is_refused():
    bench = Bench()
    bench.sum(allocate((2**16, 2**15), FLOATS[0]), [1])
    with pytest.raises(DeviceError, match=r"2,147,483,648 elements.*smaller batch"):
        bench.steps()


def test_division_by_multiplying_is_exact_up_to_the_limit():
    for divisor in (1, 2, 3, 7, 641, 2**16, 2**16 + 1, 2**30 + 3, 2**31 - 1):
        multiplier, shift = arguments.division_magic(divisor)
        last_multiple = (2**31 - 1) // divisor * divisor
        for n in (0, divisor - 1, divisor, last_multiple - 1, last_multiple, 2**31 - 1):
            assert multiplier < 2**32
            assert ((n * multiplier >> 32) + n) % 2**32 >> shift == n // divisor
