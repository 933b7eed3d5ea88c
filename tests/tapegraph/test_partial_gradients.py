"""The gradient of many slices or lookups of one tensor: its value, and a cost in proportion to theirs."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tapegraph as tg
from tests.support import evaluate

PARTS = {
    "steps": lambda x, ids, t, n: x[:, t],
    "backwards": lambda x, ids, t, n: x[:, -1 - t],
    "windows": lambda x, ids, t, n: x[:, t : t + 3].sum(1),
    "interleaved": lambda x, ids, t, n: x[:, t::n].sum(1),
    "each with the first": lambda x, ids, t, n: x[:, t] * x[:, 0],
    "two axes": lambda x, ids, t, n: tg.cat([x[:, t, :32], x[:, n - t, 32:]], 1),
    "one example": lambda x, ids, t, n: x[0, t],
    "by a scalar tensor": lambda x, ids, t, n: x[:, ids[0, t]],
    "embedding": lambda x, ids, t, n: tg.embedding(ids[:, t], x),
    "gather": lambda x, ids, t, n: x.gather(1, ids[:, t, None, None].expand(-1, 1, 64))[:, 0],
}


@pytest.mark.parametrize("name", PARTS)
def test_traffic_and_memory_grow_with_the_number_of_parts(name):
    def cost(n):
        tape = tg.Tape()
        w = tape.parameter("w", np.eye(64, dtype=np.float32))
        with tape.record("main"):
            x = tape.input("x", (32 * n, 64) if name == "embedding" else ("batch", 2 * n, 64), requires_grad=True)
            ids, h = tape.input("ids", ("batch", n), "int64"), tg.zeros(1, 64)
            for t in range(n):
                h = tg.tanh(PARTS[name](x, ids, t, n) + h @ w)
            h.backward()
            tape.output("dx", x.grad)
        return tg.cost(tape, "main", batch=16, device="cpu", threads=1).to_dict()

    few, many = cost(12), cost(48)
    assert many["bytes"] < 4.6 * few["bytes"]
    assert many["temporary_bytes"] < 4.6 * few["temporary_bytes"]


BOUNDS = st.none() | st.integers(-7, 7)
SLICES = st.builds(slice, BOUNDS, BOUNDS, st.sampled_from([1, 1, 2, 3, 4, -1, -2])) | st.integers(-5, 4)


@settings(max_examples=80, derandomize=True, database=None, deadline=None)
@given(st.lists(st.tuples(SLICES, SLICES, SLICES), min_size=2, max_size=12))
def test_any_slices_add_up(indices):
    x, expected = np.arange(210.0).reshape(5, 6, 7), np.zeros((5, 6, 7))
    for weight, index in enumerate(indices, 1):
        expected[index] += 2 * weight * x[index]
    _, (dx,) = evaluate(lambda x: sum(weight * (x[index] ** 2).sum() for weight, index in enumerate(indices, 1)), x)
    np.testing.assert_array_equal(dx, expected)


def test_a_slice_that_is_overwritten_keeps_its_two_gradients_apart(host_device):
    def function(x):
        part = x[:, :, :1]
        first = part * 5
        tg.conv1d(x[:, :, 1:2], tg.full((1, 1, 1), 3.0, dtype=x.dtype), out=part)
        return first + part * 7

    assert evaluate(function, np.ones((1, 1, 4)), device=host_device)[1][0].tolist() == [[[5, 21, 0, 0]]]
