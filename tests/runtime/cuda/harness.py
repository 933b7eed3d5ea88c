"""Runs primitives on CUDA and on the reference device, with no tape in between."""

from contextlib import ExitStack

import numpy as np

import tapegraph as tg
from tapegraph.opcodes.primitives.builder import Builder
from tapegraph.opcodes.primitives.view import allocate
from tapegraph.runtime.cuda.planning.pairs import pair_reductions
from tapegraph.runtime.cuda.planning.selection import select_steps
from tapegraph.runtime.devices import Target
from tapegraph.runtime.reference.primitives import run_node
from tests.conformance.case import TOLERANCE
from tests.support import relative_error


class Bench(Builder):
    """Every buffer is an allocation of its own, so the emulator reports the first byte beyond it."""

    def __init__(self):
        super().__init__()
        self._given, self._rng = {}, np.random.default_rng(0)

    def given(self, array):
        view = allocate(array.shape, array.dtype)
        self._given[view.buffer] = np.ascontiguousarray(array).ravel()
        return view

    def random(self, shape, dtype="float32", order=None):
        view = allocate(shape, np.dtype(dtype), order)
        self._given[view.buffer] = (self._rng.standard_normal(view.count) * 4).astype(dtype)
        return view

    def steps(self, **settings):
        return select_steps(pair_reductions(self.nodes, {}), Target("cuda", **settings))

    def run(self, **settings):
        """What CUDA and the reference device made of each buffer that the nodes write."""
        expected = dict(self._given)
        written = dict.fromkeys(buffer for node in self.nodes for buffer in node.writes)
        expected |= {buffer: np.empty(buffer.count, buffer.dtype) for buffer in written}
        with np.errstate(all="ignore"):
            for node in self.nodes:
                run_node(node, expected.__getitem__)
        actual = self._on_cuda(self.steps(**settings), written)
        return [(actual[buffer], expected[buffer]) for buffer in written]

    def check(self):
        for actual, expected in self.run():
            if expected.dtype.kind == "f":
                assert relative_error(actual, expected) < TOLERANCE[expected.dtype.name]
            else:
                np.testing.assert_array_equal(actual, expected)

    def _on_cuda(self, steps, wanted):
        from tapegraph.runtime.cuda.driver.context import context_of
        from tapegraph.runtime.cuda.driver.stream import Stream

        with ExitStack() as stack:
            stream, blocks = Stream(context_of(0)), {}
            stack.callback(stream.close)
            for buffer in dict.fromkeys(buffer for step in steps for buffer in (*step.reads, *step.writes)):
                blocks[buffer] = stream.allocate(buffer.nbytes)
                stack.callback(blocks[buffer].free)
                blocks[buffer].write(self._given.get(buffer, np.full(buffer.nbytes, 0xFF, np.uint8)))
            with stream.context:
                stream.run_once([stream.bind(step, lambda buffer: blocks[buffer].address) for step in steps])
            results = {buffer: np.empty(buffer.count, buffer.dtype) for buffer in wanted}
            for buffer, result in results.items():
                blocks[buffer].read(result)
            return results


def classifier():
    """A small CNN with six parameters, Adam, and labels that are checked."""
    tape = tg.Tape()
    nn = tg.nn
    layers = nn.Conv2d(1, 4, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(16, 8), nn.ReLU(), nn.Linear(8, 3)
    model = tape.add(nn.Sequential(*layers))
    with tape.record("train"):
        loss = tg.cross_entropy(model(tape.input("x", ("batch", 1, 6, 6))), tape.input("y", ("batch",), "int64"))
        loss.backward()
        tg.optim.Adam(tape.parameters(), lr=0.01).step()
        tape.output("loss", loss)
    return tape


def examples(batch, seed=0):
    rng = np.random.default_rng(seed)
    return {"x": rng.standard_normal((batch, 1, 6, 6), np.float32), "y": rng.integers(3, size=batch)}
