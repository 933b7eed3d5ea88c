"""The tools that other tests lean on can fail."""

import numpy as np
import pytest

from tests.conformance.case import Formula, Free, batched
from tests.conformance.test_conformance import test_back_end_matches_the_formula as check_case
from tests.support import norm_error, relative_error


@pytest.mark.parametrize("outlier", [1, 1000])
def test_one_wrong_cell_of_a_million_is_not_averaged_away(outlier):
    expected = np.ones(1_000_000)
    expected[0] = outlier
    actual = expected.copy()
    actual[-1] += 1e-3
    assert norm_error(actual, expected) < 1.1e-6
    assert 1e-4 < relative_error(actual, expected) < 1.1e-3


def test_an_error_in_every_cell_counts_in_full():
    expected = np.random.default_rng(0).standard_normal(1000)
    assert relative_error(expected + 1e-3, expected) == pytest.approx(1e-3, rel=0.05)


@pytest.mark.parametrize(("actual", "expected"), [(np.nan, 1), (1, np.nan), (np.inf, 1), (np.inf, -np.inf)])
def test_what_is_not_finite_must_match(actual, expected):
    """Returning NaN would not do: ``max`` over several errors passes over it."""
    with pytest.raises(AssertionError):
        relative_error([1, actual], [1, expected])


def test_each_free_axis_is_resized_and_no_other():
    assert Free((5, 4, 1), batch=0, length=2).resized() == (3, 4, 2)
    assert Free(np.arange(8).reshape(2, 4), batch=1).resized().tolist() == [[0, 1], [4, 5]]


def test_a_case_with_a_free_axis_exposes_a_size_that_was_fixed_while_recording():
    def mean_of_four(given):
        return Formula("mean", lambda x: x.sum(0) / 4, lambda x: x.mean(0), (given,))

    check_case("reference", mean_of_four((4, 3)), "float64")
    with pytest.raises(AssertionError, match="y0"):
        check_case("reference", mean_of_four(batched((4, 3))), "float64")
