"""Small convolutions with every setting, for the tests of cuDNN."""

from typing import NamedTuple

import numpy as np

import tapegraph as tg
from tapegraph.runtime.cuda.planning.cudnn import LibraryConvolution
from tapegraph.runtime.devices import Target
from tapegraph.runtime.plan import make_plan
from tapegraph.tape import data_of
from tests.support import relative_error


class Case(NamedTuple):
    """``function`` has this name and these settings in PyTorch too."""

    function: str
    image: tuple
    weight: tuple
    settings: dict

    def operands(self):
        rng = np.random.default_rng(0)
        return [rng.standard_normal(shape, np.float32) for shape in (self.image, self.weight)]

    def record(self):
        """The three passes, each of which gives a result. The forward pass is also the gradient that comes back."""
        tape = tg.Tape()
        x, w = map(tape.parameter, "xw", self.operands())
        with tape.record("main"):
            y = getattr(tg, self.function)(x, w, **self.settings)
            y.backward(y.detach())
            for name, value in (("y", y), ("dx", x.grad), ("dw", w.grad)):
                tape.output(name, value)
        return tape


CASES = {
    "plain": Case("conv2d", (2, 4, 7, 6), (8, 4, 3, 3), {"padding": 1}),
    "strided past the last cells": Case("conv2d", (2, 4, 9, 11), (5, 4, 2, 3), {"stride": (2, 3), "padding": (0, 1)}),
    "dilated": Case("conv2d", (1, 3, 9, 8), (4, 3, 3, 2), {"dilation": (2, 3), "padding": (2, 1)}),
    "grouped": Case("conv2d", (2, 12, 5, 6), (6, 4, 3, 3), {"groups": 3, "stride": 2, "padding": 1}),
    "pointwise": Case("conv2d", (3, 8, 5, 4), (4, 8, 1, 1), {"stride": 2}),
    "one channel and one window": Case("conv2d", (3, 1, 3, 4), (4, 1, 3, 4), {}),
    "transposed": Case(
        "conv_transpose2d",
        (2, 6, 4, 3),
        (6, 2, 3, 4),
        {"stride": (2, 3), "padding": 1, "output_padding": (1, 2), "dilation": (2, 1), "groups": 2},
    ),
    "sequence": Case("conv1d", (2, 4, 13), (6, 4, 5), {"stride": 2, "padding": 2}),
    "volume": Case("conv3d", (2, 4, 4, 5, 6), (4, 4, 2, 3, 3), {"stride": (2, 1, 2), "padding": (1, 0, 1)}),
}


def fine_tuned():
    """Three convolutions whose weights are worth packing. "train" changes all but the first, and "predict" none."""
    tape = tg.Tape()
    layers = [tape.add(tg.nn.Conv2d(16, 16, (3, 7), padding=(1, 3)), name) for name in "abc"]

    def forward():
        x = tg.tanh(layers[0](tape.input("x", (2, 16, 3, 4)))).detach()
        return layers[2](tg.tanh(layers[1](x)))

    with tape.record("train"):
        tape.output("y", y := forward())
        (y * y).sum().backward()
        tg.optim.SGD([each for layer in layers[1:] for each in (layer.weight, layer.bias)], lr=0.003).step()
    with tape.record("predict"):
        tape.output("y", forward())
    return tape


def check_fine_tuning(device):
    """Each run must see the weights as the last run or write has left them."""
    tape, inputs = fine_tuned(), {"x": np.random.default_rng(0).standard_normal((2, 16, 3, 4), np.float32)}
    frozen, found = tape.parameters()[0].id, []
    for name in (device, "reference"):
        with tg.Session(tape, name) as session:
            results = [session.run(program, inputs)["y"] for program in ("predict", "train", "train", "predict")]
            session.write(frozen, -session.read(frozen))
            found.append(results + [session.run(program, inputs)["y"] for program in ("train", "predict")])
    for actual, expected in zip(*found, strict=True):
        assert relative_error(actual, expected) < 1e-5


def plan_of(tape, batch=1, **settings):
    """Of the tape's first program, as if cuDNN were installed."""
    data = data_of(tape)
    program, *_ = data.programs.values()
    return make_plan(data, program, {"batch": batch}, Target("cuda", **{"allow_cudnn": True} | settings))


def cudnn_steps(plan):
    return [step for step in plan.steps if isinstance(step, LibraryConvolution)]
