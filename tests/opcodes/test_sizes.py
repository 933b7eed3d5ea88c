"""Arithmetic on free sizes, against the same arithmetic on Python's integers."""

import itertools
import math
import operator

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import tapegraph as tg
from tapegraph.files.size_table import pack_expression, unpack_table
from tapegraph.opcodes.sizes import (
    Size,
    differ,
    evaluate,
    exact_quotient,
    known_below,
    larger,
    named_size,
    scaled,
    smaller,
)
from tapegraph.opcodes.sizes.expressions import may_be_zero

H, W = named_size("h"), named_size("w")
POINTS = [{"h": h, "w": w} for h, w in itertools.product([1, 2, 3, 4, 7, 16, 101], [1, 2, 5, 100])]
# Each on free sizes, and on integers.
OPERATIONS = [
    *((each, each) for each in (operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod)),
    (smaller, min),
    (larger, max),
]
FACTORS = [0.29, 0.5, 0.7, 1.5]

trees = st.recursive(
    st.sampled_from(["h", "w"]) | st.integers(-5, 9),
    lambda inner: (
        st.tuples(st.sampled_from(OPERATIONS), inner, inner)
        | st.tuples(st.just(OPERATIONS[3]), inner, st.integers(2, 8))
        | st.tuples(st.just((scaled, lambda size, factor: math.floor(size * factor))), inner, st.sampled_from(FACTORS))
    ),
    max_leaves=8,
)


def value(tree, names, side):
    if isinstance(tree, tuple):
        return tree[0][side](*(value(each, names, side) for each in tree[1:]))
    return names.get(tree, tree)


@given(trees)
@settings(max_examples=600, deadline=None, derandomize=True, database=None)
def test_simplifying_bounding_and_saving_keep_the_value(tree):
    try:
        expected = [value(tree, point, 1) for point in POINTS]
    except ZeroDivisionError:
        assume(False)
    size = value(tree, {"h": H, "w": W}, 0)
    assert [evaluate(size, point) for point in POINTS] == expected
    assert not known_below(min(expected), size)
    assert not known_below(size, max(expected))
    assert all(may_be_zero(size - each) for each in set(expected))
    if isinstance(size, Size):
        assert unpack_table([pack_expression(size)], "a program") == (size,)
        assert [eval(size.text, {"floor": math.floor}, point) for point in POINTS] == expected


@pytest.mark.parametrize(
    ("size", "text"),
    [
        (((H + 1) // 2 + 1) // 2, "(h+3)//4"),
        (H + -H % 8, "8*((h+7)//8)"),
        (2 * (H // 2) // 2, "h//2"),
        ((6 * H * W + 3 * W) // (2 * H + 1), "3*w"),
        (smaller(H, 2 * (H // 2)), "2*(h//2)"),
        (larger(smaller(H, 512), H), "h"),
        (smaller(H, 1), "1"),
        ((H + 1) ** 2, "h*h+2*h+1"),
    ],
)
def test_normal_forms(size, text):
    assert str(size) == text


def test_only_sizes_that_are_never_equal_differ():
    batch = named_size("batch")
    assert differ(H, H + 1)
    assert differ(2 * H, 7)
    assert differ(H % 4, 4)
    assert differ(batch, 8)
    assert not differ(H, 8)
    assert not differ(H, W)
    assert not differ(2 * (H // 2), H)
    assert exact_quotient(H * W + 1, H) is None


def test_a_size_that_keeps_growing_is_refused():
    def grow(step):
        size = H
        for _ in range(100):
            size = step(size)

    for step in (lambda size: size * (size + W), lambda size: smaller(size * 3 // 7 + 1, W)):
        with pytest.raises(tg.ShapeError, match="too complex"):
            grow(step)
