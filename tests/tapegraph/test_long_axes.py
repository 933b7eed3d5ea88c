"""Sorting, scans and draws at the sizes of a vocabulary or a long signal."""

import math

import numpy as np
import pytest

import tapegraph as tg
from tapegraph.opcodes.primitives.nodes import Scatter
from tapegraph.runtime.graph import lower_program
from tapegraph.tape import data_of
from tests.conformance.cases.maths import order

USES = {
    "sort": (lambda x: x.sort().values, np.sort),
    "topk": (lambda x: x.topk(50).indices, lambda x: np.argsort(-x, kind="stable")[:50]),
    "cumsum": (lambda x: x.cumsum(0), np.cumsum),
}


def recorded(use):
    tape = tg.Tape()
    with tape.record("main"):
        tape.output("y", use(tape.input("x", ("length",), "float64")))
    return tape


@pytest.mark.parametrize("name", USES)
def test_a_long_axis_is_right(name):
    use, formula = USES[name]
    x = np.random.default_rng(0).integers(-9999, 9999, 100_003).astype(float)
    with tg.Session(recorded(use), "cpu") as session:
        np.testing.assert_array_equal(session.run("main", {"x": x})["y"], formula(x))


@pytest.mark.parametrize("largest", [False, True])
@pytest.mark.parametrize(
    "kinds", [[-np.inf, -0.0, 0, 1, np.inf, np.nan], [np.inf, np.nan], [-(2**63), 0, 2**63 - 1]], ids=str
)
def test_topk_of_a_long_axis_is_stable_and_has_nan_as_the_largest(tape, kinds, largest):
    rng = np.random.default_rng(0)
    # Each row has a few other values among many of one.
    x = np.where(rng.random((12, 203, 2)) < 0.03, rng.choice(kinds, (12, 203, 2)), np.resize(kinds, (12, 1, 1)))
    with tape.record("main"):
        tape.output("y", tape.input("x", x.shape, x.dtype).topk(7, 1, largest).indices)
    with tg.Session(tape, "reference") as session:
        np.testing.assert_array_equal(session.run("main", {"x": x})["y"], order(x, 1, largest)[:, :7])


def elements_of(node):
    if isinstance(node, Scatter):
        return node.source.count
    return math.prod((node.core.source if node.core else node.map).shape)


@pytest.mark.parametrize("use", [*(use for use, _ in USES.values()), lambda x: x.multinomial(x.shape[0], True)])
def test_the_work_is_far_from_quadratic(use):
    data = data_of(recorded(use))

    def elements(length):
        graph = lower_program(data, data.programs["main"], {"length": length})
        return sum(map(elements_of, graph.nodes))

    assert elements(100_000) < 10 * elements(20_000)
