"""What a conformance case is. Each module in cases/ lists its own as ``CASES``."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

import tapegraph as tg

TOLERANCE = {"float32": 1e-5, "float64": 1e-11}


class Run(NamedTuple):
    """``expected`` is keyed by output name, or by any id that ``keep`` takes."""

    program: str
    inputs: dict
    expected: dict


@dataclass
class Scenario:
    """``make(dtype)`` gives a tape, and the runs to make on it in order."""

    name: str
    make: Callable


class Free:
    """An input with free axes, given by name: ``Free((2, 3, 5), batch=0)``. ``value`` has their first sizes."""

    def __init__(self, value, **axes):
        self.value, self.names = value, {axis: name for name, axis in axes.items()}

    def resized(self):
        """The input at its second sizes: about half the first, as that is cheap and reaches 1, or 2 in place of 1."""
        first = self.value if isinstance(self.value, tuple) else self.value.shape
        second = [n if axis not in self.names else 2 if n == 1 else (n + 1) // 2 for axis, n in enumerate(first)]
        if isinstance(self.value, tuple):
            return tuple(second)
        return self.value[np.ix_(*(np.arange(new) % old for old, new in zip(first, second, strict=True)))]


def batched(value):
    return Free(value, batch=0)


def images(shape):
    """The shape of images, with a free batch unless it is that of a single image or of none."""
    return batched(shape) if len(shape) == 4 and shape[0] else shape


@dataclass
class Formula:
    """A function of tensors, beside the same function of float64 arrays, written independently.

    An input is a shape, for random normal values, or an array, or either of those in a ``Free``.
    With free axes the case is recorded once and run at two sizes. Either function may return a tuple.

    All back ends share one lowering and would agree on a wrong one, hence the formula. Expected gradients
    are the reference device's in float64, which a test of their own holds to the formula's finite differences.
    """

    name: str
    record: Callable
    formula: Callable
    inputs: tuple
    # The positions of float inputs that get no gradient.
    constant: tuple = ()

    def rng(self, purpose):
        return np.random.default_rng(zlib.crc32(f"{self.name} {purpose}".encode()))

    @cached_property
    def instances(self):
        """The case at each of its sizes, with no free axes. Expected gradients thus come from tapes without any."""
        if not any(isinstance(each, Free) for each in self.inputs):
            return [self]
        resized = tuple(each.resized() if isinstance(each, Free) else each for each in self.inputs)
        first = replace(self, inputs=tuple(map(_plain, self.inputs)))
        return [first, replace(self, name=f"{self.name}, resized", inputs=resized)]

    @cached_property
    def arrays(self):
        rng, given = self.rng("inputs"), map(_plain, self.inputs)
        drawn = [rng.standard_normal(each) if isinstance(each, tuple) else np.asarray(each) for each in given]
        return [_representable(array) for array in drawn]

    @property
    def differentiable(self):
        return [i for i, array in enumerate(self.arrays) if array.dtype.kind == "f" and i not in self.constant]

    def evaluate(self, arrays):
        with np.errstate(all="ignore"):
            return [np.asarray(result) for result in _listed(self.formula(*arrays))]

    @cached_property
    def results(self):
        return self.evaluate(self.arrays)

    @cached_property
    def seeds(self):
        """The gradient that flows into each result."""
        rng = self.rng("seeds")
        return [_representable(rng.standard_normal(result.shape)) for result in self.results]

    def declare_inputs(self, tape, dtype, gradients=True):
        """The inputs ``xN`` of the program being recorded, with names in place of their free sizes."""
        tensors = []
        for i, (given, array) in enumerate(zip(self.inputs, self.arrays, strict=True)):
            names = given.names if isinstance(given, Free) else {}
            shape = [names.get(axis, size) for axis, size in enumerate(array.shape)]
            tensors.append(tape.input(f"x{i}", shape, _as(array, dtype).dtype, gradients and i in self.differentiable))
        return tensors

    def feed(self, dtype):
        return {f"x{i}": _as(array, dtype) for i, array in enumerate(self.arrays)}

    def _tape(self, dtype):
        """Also returns the positions of the results that take a seed."""
        tape, seeded = tg.Tape(), []
        with tape.record("main"):
            tensors = self.declare_inputs(tape, dtype)
            for i, (result, _) in enumerate(zip(_listed(self.record(*tensors)), self.results, strict=True)):
                tape.output(f"y{i}", result)
                if result.requires_grad:
                    result.backward(tape.input(f"dy{i}", result.shape, dtype).to(result.dtype))
                    seeded.append(i)
            for i in self.differentiable:
                assert tensors[i].grad is not None, f"input {i} got no gradient: list it as constant"
                tape.output(f"dx{i}", tensors[i].grad)
        return tape, seeded

    def _feed_with_seeds(self, dtype, seeded):
        return self.feed(dtype) | {f"dy{i}": self.seeds[i].astype(dtype) for i in seeded}

    @cached_property
    def gradients(self):
        tape, seeded = self._tape("float64")
        with tg.Session(tape, "reference") as session:
            returned = session.run("main", self._feed_with_seeds("float64", seeded))
        return {f"dx{i}": returned[f"dx{i}"] for i in self.differentiable}

    @property
    def outputs(self):
        return {f"y{i}": result for i, result in enumerate(self.results)}

    def make(self, dtype):
        tape, seeded = self._tape(dtype)
        return tape, [
            Run("main", each._feed_with_seeds(dtype, seeded), each.outputs | each.gradients) for each in self.instances
        ]


def _plain(given):
    return given.value if isinstance(given, Free) else given


def _as(array, dtype):
    return array.astype(dtype) if array.dtype.kind == "f" else array


def _listed(results):
    return results if isinstance(results, tuple | list) else [results]


def _representable(array):
    """Floats that float32 holds exactly, so that both precisions start from the same numbers."""
    return np.asarray(array.astype(np.float32), np.float64) if array.dtype.kind == "f" else array
