"""What the tests of each back end's attention kernels share: cases, the formula in float64 and its derivative."""

import math

import numpy as np

import tapegraph as tg
from tapegraph.runtime.plan import make_plan
from tapegraph.tape import data_of
from tests.support import relative_error

RANDOM = np.random.default_rng(0)


def recorded(shapes, mask=None, dtype="float32", attend=tg.scaled_dot_product_attention, **settings):
    """The operands are (batch, length, heads, features) in memory, as a projection leaves them."""
    tape, random = tg.Tape(seed=3), np.random.default_rng(1)
    values = [random.standard_normal((b, n, h, d)).astype(dtype) for b, h, n, d in shapes]
    operands = [tape.parameter(name, value) for name, value in zip("qkv", values, strict=True)]
    mask = None if mask is None else tape.state("mask", mask)
    with tape.record("main"):
        y = attend(*(each.transpose(1, 2) for each in operands), mask, **settings)
        y.backward(tape.input("dy", y.shape, dtype))
        for name, result in zip(("y", "dq", "dk", "dv"), (y, *(each.grad for each in operands)), strict=True):
            tape.output(name, result)
    return tape, [value.swapaxes(1, 2).astype(np.float64) for value in values], random.standard_normal(y.shape)


def formula(q, k, v, dy, mask=None, is_causal=False, scale=None, enable_gqa=False):
    repeats, scale = q.shape[1] // k.shape[1], scale or q.shape[-1] ** -0.5
    k, v = k.repeat(repeats, 1), v.repeat(repeats, 1)
    logits = q @ k.swapaxes(2, 3) * scale
    if mask is not None:
        logits = np.where(mask, logits, -np.inf) if mask.dtype == bool else logits + mask
    if is_causal:
        logits = np.where(np.tri(*logits.shape[2:], dtype=bool), logits, -np.inf)
    with np.errstate(invalid="ignore"):
        weights = np.exp(logits - logits.max(-1, keepdims=True))
        weights = np.nan_to_num(weights / weights.sum(-1, keepdims=True))
    dweights = dy @ v.swapaxes(2, 3)
    slopes = weights * (dweights - (weights * dweights).sum(-1, keepdims=True)) * scale
    shared = (slopes.swapaxes(2, 3) @ q, weights.swapaxes(2, 3) @ dy)
    dk, dv = (each.reshape(len(q), -1, repeats, *each.shape[2:]).sum(2) for each in shared)
    return {"y": weights @ v, "dq": (slopes @ k).swapaxes(1, 2), "dk": dk.swapaxes(1, 2), "dv": dv.swapaxes(1, 2)}


def plan_of(tape, target):
    return make_plan(data_of(tape), data_of(tape).programs["main"], {"batch": 1}, target)


def padding(keys, *lengths):
    return (np.arange(keys) < np.array(lengths)[:, None])[:, None, None]


SELF, CROSS = [(2, 3, 101, 20)] * 3, [(2, 3, 101, 20), (2, 3, 300, 20), (2, 3, 300, 20)]
CASES = {
    "plain": (SELF, None, {}),
    "causal": (SELF, None, {"is_causal": True, "scale": 0.3}),
    "causal with more keys": (CROSS, None, {"is_causal": True}),
    "padding, and a text with no key": (CROSS, padding(300, 70, 0), {}),
    "scattered mask": (SELF, RANDOM.random((3, 101, 101)) < 0.03, {}),
    "added mask": (SELF, np.where(np.tri(101, k=-50), RANDOM.random((101, 101)), -np.inf).astype("f4"), {}),
    "a finite mask hides a text": (SELF, np.where(padding(101, 9, 0), 0, -3e38).astype("f4"), {}),
    "grouped heads": ([(2, 6, 101, 20), *[(2, 2, 101, 20)] * 2], None, {"enable_gqa": True}),
    "one head of odd sizes": ([(1, 1, 245, 83), (1, 1, 101, 83), (1, 1, 101, 1)], None, {"is_causal": True}),
    "rows too long to save": ([(1, 1, 5, 20), *[(1, 1, 4133, 20)] * 2], None, {}),
}
HIDING = {"causal": {"is_causal": True}, "padding": {"mask": padding(300, 40, 90)}}
LONG = {"plain": {}, "causal with dropout": {"is_causal": True, "dropout_p": 0.1}}


def check_dropout(device):
    def spelled_out(q, k, v, mask, dropout_p):
        kept = tg.dropout(mask, dropout_p)  # First, so that it gets the same stream.
        return (tg.softmax(q @ k.transpose(2, 3) / math.sqrt(20), -1) * kept) @ v

    tape, _, dy = recorded(SELF, dropout_p=0.3)
    ones = np.ones((2, 3, 101, 101), np.float32)
    with tg.Session(recorded(SELF, ones, attend=spelled_out, dropout_p=0.3)[0], "reference") as session:
        expected = [session.run("main", {"dy": dy}) for _ in range(2)]
    with tg.Session(tape, device) as session:
        for wanted in expected:
            found = session.run("main", {"dy": dy})
            assert max(relative_error(found[name], wanted[name]) for name in wanted) < 3e-6
    assert relative_error(expected[0]["y"], expected[1]["y"]) > 0.1


def check_hidden_keys(device, settings):
    tape, _, dy = recorded(CROSS, **settings)
    with tg.Session(tape, device) as session:
        expected, values = session.run("main", {"dy": dy}), session.read("v")
        values[:, 200:] = np.nan
        session.write("v", values)
        for name, found in session.run("main", {"dy": dy}).items():
            np.testing.assert_array_equal(found, expected[name])


def check_memory(target, settings):
    tape = tg.Tape()
    operands = [tape.parameter(name, np.zeros((1, 6, 6000, 64), np.float32)) for name in "qkv"]
    with tape.record("main"):
        y = tg.scaled_dot_product_attention(*operands, **settings)
        y.backward(tape.input("dy", y.shape))
        for number, result in enumerate((y, *(each.grad for each in operands))):
            tape.output(f"result{number}", result)
    assert data_of(tape).tensor_bytes + plan_of(tape, target).own_bytes < 16 * 4 * 6 * 6000 * 64
