"""Which spellings of attention become one command. Each also runs in PyTorch, for its results and gradients."""

import math
from types import SimpleNamespace

import numpy as np
import pytest

import tapegraph as tg
from tapegraph.importing.attention import fuse_attention
from tests.support import instructions, relative_error

INF, LOWEST = math.inf, float(np.finfo(np.float32).min)
SHAPES = {
    "q": ("batch", 2, "queries", 4),
    "k": ("batch", 2, "keys", 4),
    "v": ("batch", 2, "keys", 3),
    "bias": (2, "queries", "keys"),
    "gain": (2, 1, 1),
    "seen": ("queries", "keys"),
    "padding": ("batch", 1, 1, "keys"),
    # Its first row is all false.
    "gappy": ("queries", "keys"),
}


def arrays(**sizes):
    rng = np.random.default_rng(0)
    made = {name: rng.standard_normal([sizes.get(each, each) for each in shape], "f") for name, shape in SHAPES.items()}
    for name in ("seen", "padding", "gappy"):
        made[name] = made[name] > 0
    made["seen"][:, :1], made["padding"][..., :1], made["gappy"][0] = True, False, False
    return made


def scores(x):
    return x.q @ x.k.transpose(-1, -2)


def mixed(x, logits):
    return logits.softmax(-1) @ x.v


def additive(x, visible, value):
    return x.lib.zeros_like(x.bias[0]).masked_fill(~visible, value)


def merged_heads(x):
    """As BART and BLOOM have it."""
    q, k, v = (each.flatten(0, 1) for each in (x.q, x.k, x.v))
    logits = (q @ k.transpose(1, 2) + x.bias[0]).reshape(*x.q.shape[:3], -1).masked_fill(x.padding, -INF)
    return logits.flatten(0, 1).softmax(-1) @ v


def zeroing(x, logits, fill=0.0):
    weights = logits.softmax(-1)
    return x.lib.where(weights != weights, fill, weights) @ x.v


def zeroing_by_maximum(x, logits, axis=-1):
    return x.lib.where(logits.amax(axis, keepdim=True) == -INF, 0.0, logits.softmax(-1)) @ x.v


FUSED = {
    "plain": lambda x: mixed(x, scores(x)),
    "scaled before": lambda x: mixed(x, (x.q * 0.5) @ (x.k.transpose(-1, -2) / 3)),
    "scaled after": lambda x: mixed(x, 0.7 * scores(x) / 2),
    "scaled by tensors": lambda x: mixed(x, x.gain * scores(x) / x.gain[0].exp() + x.bias),
    "scaled after the masks": lambda x: mixed(x, (scores(x) - x.bias).masked_fill(x.padding, -INF) / 2),
    "fill, then bias": lambda x: mixed(x, x.bias + x.lib.where(x.seen, scores(x), -INF)),
    "two fills": lambda x: mixed(x, scores(x).masked_fill(~x.seen, -INF).masked_fill(x.padding, -INF)),
    "two biases": lambda x: mixed(x, scores(x) + x.bias + additive(x, x.seen, -INF)),
    "a row filled with -1e9": lambda x: mixed(x, scores(x).masked_fill(~x.gappy, -1e9)),
    "a row filled twice": lambda x: mixed(x, scores(x).masked_fill(~x.gappy, LOWEST).masked_fill(x.padding, LOWEST)),
    "a row with the lowest bias": lambda x: mixed(x, scores(x) + additive(x, x.gappy, LOWEST)),
    "one condition for all": lambda x: mixed(x, scores(x).masked_fill(x.seen[0, 0], -1e9)),
    "merged heads": merged_heads,
    "shared keys": lambda x: (x.q @ x.k[0, :1].transpose(-1, -2)).softmax(-1) @ x.v[:, :1],
    "shared queries": lambda x: mixed(x, x.q[0, 0] @ x.k.transpose(-1, -2) + x.bias),
    "an added axis": lambda x: (scores(x).unsqueeze(0) + x.bias[None, None]).squeeze(0).softmax(-1) @ x.v,
}
# PyTorch's gradients are NaN here, and so only the results are compared.
WITH_NAN_WEIGHTS = {
    "a row filled with -inf": lambda x: mixed(x, scores(x).masked_fill(~x.gappy, -INF)),
    "a row with a bias of -inf": lambda x: mixed(x, scores(x) + additive(x, x.gappy, -INF)),
    "a hidden row, zeroed": lambda x: zeroing(x, scores(x) + additive(x, x.gappy, -INF)),
    "a NaN row, zeroed": lambda x: zeroing(x, scores(x) + additive(x, x.gappy, math.nan)),
    "a hidden row, zeroed by its maximum": lambda x: zeroing_by_maximum(x, scores(x).masked_fill(~x.gappy, -INF)),
}
KEPT = {
    "the weights are an output": lambda x: ((weights := scores(x).softmax(-1)) @ x.v, weights),
    "the scores are read again": lambda x: mixed(x, logits := scores(x)) + logits.sum(-1, keepdim=True),
    "another axis": lambda x: scores(x).softmax(-2) @ x.v,
    "transposed weights": lambda x: (x.k @ x.q.transpose(-1, -2)).softmax(-1).transpose(-1, -2) @ x.v,
    "reshaped rows": lambda x: scores(x).flatten(-2)[:, :, None].softmax(-1).reshape(*x.q.shape[:3], -1) @ x.v,
    "a mild fill": lambda x: mixed(x, scores(x).masked_fill(~x.seen, -3.0)),
    "a fill that a scale makes mild": lambda x: mixed(x, scores(x).masked_fill(~x.seen, -1e9) / 1e5 / 1e4),
    "two finite fills": lambda x: mixed(x, scores(x).masked_fill(~x.gappy, -1e9).masked_fill(x.padding, -1e10)),
    "a finite fill and a bias": lambda x: mixed(x, scores(x).masked_fill(~x.gappy, -1e9) + additive(x, x.seen, -INF)),
    "a fill that is a tensor": lambda x: mixed(x, x.lib.where(x.seen, scores(x), x.bias)),
    "a negative scale after a fill": lambda x: mixed(x, scores(x).masked_fill(~x.seen, 1e9) * -1),
    "a tensor scales a bias too": lambda x: mixed(x, (scores(x) + x.bias) * x.gain),
    "a factor for each key": lambda x: mixed(x, scores(x) * x.bias),
    "scores that are subtracted": lambda x: mixed(x, x.bias - scores(x)),
    "scores that are doubled": lambda x: mixed(x, (logits := scores(x)) + logits),
    "a mask that adds an axis": lambda x: mixed(x, x.q[0] @ x.k[0].transpose(-1, -2) + x.padding.float()),
    "values that add an axis": lambda x: mixed(x, x.q[0] @ x.k[0].transpose(-1, -2)),
    "capped scores": lambda x: mixed(x, scores(x).tanh()),
    "detached scores": lambda x: mixed(x, scores(x).detach()),
    "a softmax in another type": lambda x: scores(x).double().softmax(-1).float() @ x.v,
    "NaN becomes 1": lambda x: zeroing(x, scores(x), 1.0),
    "columns are zeroed": lambda x: zeroing_by_maximum(x, scores(x), -2),
}


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def recorded(spelling):
    tape, types = tg.Tape(), {name: each.dtype for name, each in arrays(batch=1, queries=1, keys=1).items()}
    with tape.record("attend"):
        inputs = {name: tape.input(name, shape, types[name]) for name, shape in SHAPES.items()}
        for place, result in enumerate(as_tuple(spelling(SimpleNamespace(lib=tg, **inputs)))):
            tape.output(f"y{place}", result)
    return tape


def opcodes(tape):
    return [each.name for each in instructions(tape, "attend")]


def results_and_gradients(tape, given, device):
    with tape.record("main"):
        inputs = {name: tape.input(name, each.shape, each.dtype, each.dtype != bool) for name, each in given.items()}
        results = tape.call("attend", inputs)
        sum(each.sin().sum() for each in results.values()).backward()
        gradients = {f"d{name}": each.grad for name, each in inputs.items() if each.grad is not None}
        for name, each in (results | gradients).items():
            tape.output(name, each)
    with tg.Session(tape, device) as session:
        return session.run("main", given)


def in_pytorch(torch, spelling, given):
    inputs = {name: torch.tensor(each, requires_grad=each.dtype != bool) for name, each in given.items()}
    results = as_tuple(spelling(SimpleNamespace(lib=torch, **inputs)))
    sum(each.sin().sum() for each in results).backward()
    gradients = {f"d{name}": each.grad.numpy() for name, each in inputs.items() if each.grad is not None}
    return {f"y{place}": each.detach().numpy() for place, each in enumerate(results)} | gradients


def assert_agrees(torch, tape, spelling, device="reference", names=None, **sizes):
    given = arrays(**{"batch": 3, "queries": 5, "keys": 7} | sizes)
    actual, expected = results_and_gradients(tape, given, device), in_pytorch(torch, spelling, given)
    assert actual.keys() == expected.keys()
    for name in names or expected:
        assert relative_error(actual[name], expected[name]) < 1e-5, name


def fused(spelling):
    tape = recorded(spelling)
    fuse_attention(tape, "attend")
    assert opcodes(tape).count("ATTENTION") == 1
    assert not {"MATMUL_ND", "SOFTMAX_ND", "DROPOUT_ND"}.intersection(opcodes(tape))
    return tape


@pytest.mark.parametrize("name", FUSED)
def test_a_spelling_becomes_one_command(torch, name):
    assert_agrees(torch, fused(FUSED[name]), FUSED[name])


@pytest.mark.parametrize("name", WITH_NAN_WEIGHTS)
def test_a_row_with_no_weights_gives_what_the_model_says(torch, name):
    assert_agrees(torch, fused(WITH_NAN_WEIGHTS[name]), WITH_NAN_WEIGHTS[name], names=["y0"])


def test_the_lowest_bias_hides_no_row_from_the_fast_kernels(torch):
    spelling = FUSED["a row with the lowest bias"]
    assert_agrees(torch, fused(spelling), spelling, "cpu")


def test_a_free_number_of_keys_may_be_zero(torch):
    def spelling(x):
        return (x.q @ x.k[:, :, 1:].transpose(-1, -2) + x.bias[..., 1:]).softmax(-1) @ x.v[:, :, 1:]

    assert_agrees(torch, fused(spelling), spelling, names=["y0"], keys=1)


@pytest.mark.parametrize("name", KEPT)
def test_a_near_miss_stays_as_it_is(name):
    tape = recorded(KEPT[name])
    before = instructions(tape, "attend")
    fuse_attention(tape, "attend")
    assert instructions(tape, "attend") == before


def test_state_that_changes_between_the_products_is_not_read_later(tape):
    query = tape.state("query", np.ones((2, 2), np.float32))
    with tape.record("attend"):
        x = tape.input("x", (2, 2))
        weights = (query @ x).softmax(-1)
        query.copy_(x)
        tape.output("y", weights @ x)
    fuse_attention(tape, "attend")
    with tg.Session(tape, "reference") as session:
        np.testing.assert_allclose(session.run("attend", {"x": np.eye(2)})["y"], 0.5)


def test_dropout_drops_the_weights_that_it_did_before():
    def spelling(x):
        return tg.dropout(scores(x).masked_fill(x.padding, -INF).softmax(-1).flatten(0, 1), 0.4) @ x.v.flatten(0, 1)

    given, results = arrays(batch=3, queries=5, keys=7), []
    for tape in recorded(spelling), fused(spelling):
        with tg.Session(tape, "reference") as session:
            results.append(np.stack([session.run("attend", given)["y0"] for _ in range(2)]))
    assert relative_error(*results) < 1e-5
