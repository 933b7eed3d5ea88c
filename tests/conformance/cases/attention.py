"""Attention. With four or more queries and keys, a case reaches the kernels that store no scores."""

import math
from functools import partial

import numpy as np

import tapegraph as tg
from tests.conformance.case import Formula, Free, Run, Scenario, batched
from tests.conformance.cases.randomness import SEED, streams
from tests.conformance.philox import blocks
from tests.support import instructions

# The second query has no key.
VISIBLE = (np.arange(35).reshape(5, 7) % 3 != 1) & (np.arange(5) != 1)[:, None]
PADDING = (np.arange(7) < np.array([[7], [3]]))[:, None, None]


def exponentials(query, key, mask=None, is_causal=False, scale=None):
    terms = np.exp(np.einsum("...qe,...ke->...qk", query, key) * (scale or 1 / math.sqrt(query.shape[-1])))
    if mask is not None:
        terms = terms * (mask if mask.dtype == bool else np.exp(mask))
    return np.tril(terms) if is_causal else terms


def weights_of(terms):
    return terms / np.maximum(terms.sum(-1, keepdims=True), 1e-300)


def attention(query, key, value, mask=None, enable_gqa=False, **settings):
    if enable_gqa:
        key, value = (each.repeat(query.shape[-3] // each.shape[-3], -3) for each in (key, value))
    return weights_of(exponentials(query, key, mask, **settings)) @ value


def case(name, *inputs, constant=(), **settings):
    functions = (partial(each, **settings) for each in (tg.scaled_dot_product_attention, attention))
    return Formula(f"attention {name}", *functions, inputs, constant)


def dropout_and_statistics(dtype):
    tape, random = tg.Tape(SEED), np.random.default_rng(0)
    shapes = {"q": (2, 5, 3), "k": (1, 7, 3), "v": (1, 7, 3), "dy": (2, 5, 3)}
    inputs = {name: random.standard_normal(shape).astype(dtype) for name, shape in shapes.items()}
    with tape.record("draw"):
        *operands, seed = (tape.input(name, shape, dtype, requires_grad=True) for name, shape in shapes.items())
        y = tg.scaled_dot_product_attention(*operands, tape.state("mask", VISIBLE), 0.3, scale=0.5, enable_gqa=True)
        y.backward(seed)
        tape.output("y", y)
    (stream,), command = streams(tape), instructions(tape, "draw")[1]
    q, k, v, dy = (array.astype(np.float64) for array in inputs.values())
    weights, runs = weights_of(terms := exponentials(q, k, VISIBLE, scale=0.5)), []
    top = np.log(np.where(VISIBLE.any(-1, keepdims=True), terms.max(-1, keepdims=True), 1))
    for run in range(2):
        factor = (blocks(SEED, run, stream, 18).ravel()[:70] >= 0.3 * 2**32).reshape(2, 5, 7) / 0.7
        dweights = dy @ v[0].T * factor
        dproducts = 0.5 * weights * (dweights - (weights * dweights).sum(-1, keepdims=True))
        expected = {
            "y": (weights * factor) @ v,
            "q_grad": dproducts @ k,
            "k_grad": np.einsum("hqk,hqe->ke", dproducts, q)[None],
            "v_grad": np.einsum("hqk,hqe->ke", weights * factor, dy)[None],
            command.top.id: top,
            command.share.id: weights.max(-1, keepdims=True),
        }
        runs.append(Run("draw", inputs, expected))
    return tape, runs


CASES = [
    case("with a masked row", *map(batched, [(2, 5, 4), (2, 7, 4), (2, 7, 5)]), VISIBLE),
    case(
        "that is causal, at free lengths",
        Free((2, 9, 3), queries=1),
        *(Free((2, 7, 3), keys=1) for _ in range(2)),
        is_causal=True,
    ),
    case("over leading axes that broadcast", (2, 1, 4, 3), (3, 5, 3), (2, 1, 1, 5, 2), scale=-0.7),
    case("with a trained mask", (2, 2, 4, 3), (2, 2, 5, 3), (2, 2, 5, 3), (2, 1, 5)),
    case("with grouped heads", (2, 4, 5, 3), *[(2, 2, 7, 3)] * 2, PADDING, is_causal=True, enable_gqa=True),
    case("of one query", (2, 1, 3), (2, 7, 3), (2, 7, 3), np.where(VISIBLE[0], 0.5, -np.inf), constant=(3,)),
    # The one weight is 1 whatever the score, so the other gradients would be rounding errors alone.
    case("to one key", (5, 3), (1, 3), (1, 2), constant=(0, 1)),
    case("to no key", (2, 5, 3), (2, 0, 3), (2, 0, 2)),
    case("of no query", (2, 0, 3), (2, 5, 3), (2, 5, 2), is_causal=True),
    case("with no features to compare", (4, 0), (5, 0), (5, 2), scale=1.0),
    Scenario("attention with dropout", dropout_and_statistics),
]
