"""Recurrent layers. The formulas take one sequence at a time, and one step."""

import math

import numpy as np

from tapegraph.opcodes.native.recurrent import Gru, Lstm, Rnn
from tapegraph.ops.recurrent import one_direction
from tests.conformance.case import Formula, Free, batched

SIGMOID, TANH, RELU = range(3)
FUNCTIONS = [lambda x: 0.5 + 0.5 * np.tanh(x / 2), np.tanh, lambda x: np.maximum(x, 0)]
LENGTH, BATCH, FEATURES, HIDDEN = 3, 3, 2, 5


def rnn_step(given, recall, f, h, **_):
    return [f(given + recall(h))]


def gru_step(given, recall, f, g, h, reset_first=False, **_):
    reset, update, _ = np.split(f(given + recall(h)), 3)
    recalled = recall(reset * h)[-len(h) :] if reset_first else reset * recall(h)[-len(h) :]
    return [(1 - update) * g(given[-len(h) :] + recalled) + update * h]


def lstm_step(given, recall, f, g, squash, h, c, weight_hr=None, peepholes=None, **_):
    enter, forget, new, leave = np.split(given + recall(h), 4)
    to_enter, to_forget, to_leave = np.zeros(3) if peepholes is None else np.split(peepholes, 3)
    c = f(forget + to_forget * c) * c + f(enter + to_enter * c) * g(new)
    h = f(leave + to_leave * c) * squash(c)
    return [h if weight_hr is None else weight_hr @ h, c]


STEPS = {Rnn: rnn_step, Gru: gru_step, Lstm: lstm_step}


def layer(opcode, x, weight_ih, weight_hh, activations, reverse, bias_ih=0, bias_hh=0, clip=math.inf, **others):
    first = [others[name] for name in ("h0", "c0") if name in others]
    functions = [lambda x, number=each: FUNCTIONS[number](np.clip(x, -clip, clip)) for each in activations[:2]]
    functions += [FUNCTIONS[each] for each in activations[2:]]
    y, last = np.zeros((len(x), *first[0].shape)), []
    for example, length in enumerate(others.get("lengths", [len(x)] * x.shape[1])):
        state = [part[example] for part in first]
        for time in range(length)[:: -1 if reverse else 1]:
            given = weight_ih @ x[time, example] + bias_ih
            state = STEPS[opcode](given, lambda h: weight_hh @ h + bias_hh, *functions, *state, **others)
            y[time, example] = state[0]
        last.append(state)
    return y, *map(np.stack, zip(*last, strict=True))


def case(opcode, name, activations, *optional, reverse=False, length=LENGTH, **settings):
    rows, width = opcode.gates * HIDDEN, 3 if "weight_hr" in optional else HIDDEN
    rng = np.random.default_rng(0)
    # The lengths must fit both of the case's sizes.
    steps = {} if "lengths" in optional else {"length": 0}
    inputs = {
        "x": Free((length, BATCH, FEATURES), batch=1, **steps),
        "weight_ih": rng.uniform(-1, 1, (rows, FEATURES)),
        "weight_hh": rng.uniform(-1, 1, (rows, width)),
        "h0": batched((BATCH, width)),
        **({"c0": batched((BATCH, HIDDEN))} if opcode is Lstm else {}),
    }
    extras = {
        "bias_ih": (rows,),
        "bias_hh": (rows,),
        "weight_hr": rng.uniform(-1, 1, (width, HIDDEN)),
        "peepholes": (3 * HIDDEN,),
        "lengths": batched(np.array([length - 1, 0, length])),
    }
    inputs |= {each: extras[each] for each in optional}
    settings |= {"activations": activations, "reverse": reverse}
    return Formula(
        f"recurrent {opcode.name} {name}",
        lambda *tensors: one_direction(opcode, dict(zip(inputs, tensors, strict=True)), **settings),
        lambda *arrays: layer(opcode, **dict(zip(inputs, arrays, strict=True)), **settings),
        tuple(inputs.values()),
    )


BIASES = "bias_ih", "bias_hh"
CASES = [
    case(Rnn, "relu in reverse, with lengths", (RELU,), "lengths", reverse=True),
    case(Gru, "as in PyTorch", (SIGMOID, TANH), *BIASES),
    case(Gru, "reset first and clipped", (SIGMOID, RELU), "bias_hh", reverse=True, reset_first=True, clip=1.5),
    case(Lstm, "as in PyTorch", (SIGMOID, TANH, TANH), *BIASES),
    case(
        Lstm, "with everything", (SIGMOID, TANH, SIGMOID), "weight_hr", "peepholes", "lengths", reverse=True, clip=2.0
    ),
]
