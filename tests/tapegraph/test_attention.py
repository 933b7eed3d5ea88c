"""What attention accepts, and how its dropout and its statistics behave among other commands."""

import numpy as np
import pytest

import tapegraph as tg
from tests.conformance.cases.attention import attention
from tests.support import evaluate, instructions, relative_error

KEYS = 32


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape)


def test_the_key_and_the_value_may_be_grouped_differently():
    arrays = normal(6, 2, 3), normal(2, 4, 3), normal(3, 4, 5)
    y, _ = evaluate(lambda *given: tg.scaled_dot_product_attention(*given, None, None, enable_gqa=True), *arrays)
    assert relative_error(y, attention(*arrays, enable_gqa=True)) < 1e-12


@pytest.fixture
def dropping(tape):
    """Its values are the identity, so that it gives the weights."""
    with tape.record("attend"):
        value = tape.input("value", (KEYS, KEYS))
        tape.output("y", tg.scaled_dot_product_attention(tg.zeros(4, 1), tg.zeros(KEYS, 1), value, dropout_p=0.5))
    return tape


def test_each_call_drops_other_weights_and_its_gradient_the_same(dropping):
    with dropping.record("main"):
        for name in "ab":
            value = dropping.input(name, (KEYS, KEYS), requires_grad=True)
            y = dropping.call("attend", {"value": value})["y"]
            y.backward()
            dropping.output(f"weights of {name}", y)
    with tg.Session(dropping, "reference") as session:
        runs = [session.run("main", dict.fromkeys("ab", np.eye(KEYS)), ["a_grad", "b_grad"]) for _ in range(2)]

    assert len({run[f"weights of {name}"].tobytes() for run in runs for name in "ab"}) == 4
    for run in runs:
        for name in "ab":
            np.testing.assert_array_equal(run[f"{name}_grad"][:, 0], run[f"weights of {name}"].sum(0))


@pytest.mark.parametrize("name", ["top", "share"])
def test_the_statistics_have_no_gradient(dropping, name):
    statistic = getattr(instructions(dropping, "attend")[-1], name).id
    with pytest.raises(tg.TapeError, match="ATTENTION has no gradient for its output"), dropping.record("main"):
        value = dropping.input("value", (KEYS, KEYS), requires_grad=True)
        dropping.call("attend", {"value": value}, [statistic])[statistic].backward()
