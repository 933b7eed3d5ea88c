"""Unrolls a recurrent cell over a sequence, forwards and backwards.

A step is a product with the hidden state, and one map. All else is done once for the whole sequence: the product with
the input before the loop, and the gradients of the input and of the weights after it. Operands and gradients go by the
names that the opcodes give them.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, reduce
from operator import add
from typing import ClassVar, NamedTuple, TypeAlias

from tapegraph.opcodes.primitives.builder import Builder
from tapegraph.opcodes.primitives.expr import Expr, where
from tapegraph.opcodes.primitives.view import View, allocate, iota

# Each part is added to the gradient of the operand that it names.
GradientParts: TypeAlias = Iterator[tuple[str, Expr]]


class Stepper:
    """Holds a step's element-wise results back until a product needs one, so that a single map stores them all."""

    def __init__(self, emit: Builder, operands: Mapping[str, View]) -> None:
        self.emit, self.operands, self.time = emit, operands, 0
        self._waiting: defaultdict[tuple[int, ...], dict[View, Expr]] = defaultdict(dict)

    def series(self, width: int) -> View:
        """Room for a value of every step."""
        x = self.operands["x"]
        return allocate((*x.shape[:2], width), x.dtype)

    def record(self, series: View, pieces: Sequence[Expr]) -> None:
        """Store this step's value of a series."""
        self._store(series.select(0, self.time), pieces)

    def keep(self, *pieces: Expr) -> View:
        """The pieces side by side, in a buffer that may be read after the next ``flush``."""
        joined = allocate((pieces[0].shape[0], sum(piece.shape[1] for piece in pieces)), pieces[0].dtype)
        self._store(joined, pieces)
        return joined

    def flush(self) -> None:
        for stores in self._waiting.values():
            self.emit.store_all(list(stores), list(stores.values()))
        self._waiting.clear()

    def _store(self, target: View, pieces: Sequence[Expr]) -> None:
        for part, piece in zip(pieces_of(target, len(pieces)), pieces, strict=True):
            self._waiting[part.shape][part] = piece


def pieces_of(view: View, count: int) -> list[View]:
    """Equal parts of the last axis."""
    width = view.shape[-1] // count
    return [view.slice(-1, number * width, width) for number in range(count)]


class Projection:
    """``x @ weight.T + bias`` at each step, for some rows of the operands ``weight_NAME`` and ``bias_NAME``."""

    def __init__(self, stepper: Stepper, name: str, rows: range | None = None) -> None:
        self._stepper, self._emit, self._name = stepper, stepper.emit, name
        weight, bias = stepper.operands[f"weight_{name}"], stepper.operands.get(f"bias_{name}")
        rows = range(weight.shape[0]) if rows is None else rows
        self._other_rows = rows.start, weight.shape[0] - rows.stop
        self._weight = weight.slice(0, rows.start, len(rows))
        self._bias = None if bias is None else bias.slice(0, rows.start, len(rows))
        # The backward steps fill these in.
        self.x, self.dy = stepper.series(weight.shape[1]), stepper.series(len(rows))

    @cached_property
    def _by_columns(self) -> View:
        """Transposed once, so that no step's product has to pack an operand."""
        return self._emit.dense(self._weight, (1, 0))

    def forward(self, x: View) -> View:
        self._stepper.flush()
        y = self._emit.contract(x.unsqueeze(-2), self._by_columns, [-1])
        return y if self._bias is None else self._emit.compute(y + self._bias)

    def backward(self, x: Expr, dy: Sequence[Expr]) -> View:
        """One step's gradient of ``x``, from that of the result in pieces."""
        self._stepper.record(self.x, [x])
        self._stepper.record(self.dy, dy)
        return self.input_gradient(self._stepper.keep(*dy))

    def input_gradient(self, dy: View) -> View:
        self._stepper.flush()
        return self._emit.contract(dy.unsqueeze(-1), self._weight, [-2])

    def gradients(self) -> GradientParts:
        of_weight = self._emit.contract(self.dy.unsqueeze(-1), self.x.unsqueeze(-2), [0, 1])
        yield f"weight_{self._name}", self._emit.pad(of_weight, [self._other_rows, (0, 0)])
        if self._bias is not None:
            yield (
                f"bias_{self._name}",
                self._emit.pad(self._emit.sum(self.dy, (0, 1)).squeeze(0, 1), [self._other_rows]),
            )


class Step(NamedTuple):
    """What the backward pass needs of one step: the state before it, and what the cell chose to keep."""

    state: Sequence[View]
    kept: Sequence[View]


class Slopes(NamedTuple):
    """The gradients that one step of a cell gives."""

    # Of the input's share in each gate, and of the hidden state's.
    given: Sequence[Expr]
    recalled: Sequence[Expr]
    # Of each part of the state by any other way, as terms to add.
    direct: Sequence[Sequence[Expr]]


class Cell:
    """One step's arithmetic. The state starts with the hidden state, which is also the output."""

    gates: ClassVar[int]
    # If each gate only adds its two shares, they have one gradient.
    adds_shares: ClassVar[bool] = True

    def __init__(self, stepper: Stepper) -> None:
        self.stepper = stepper
        self.hidden = Projection(stepper, "hh")

    def forward(self, given: Sequence[View], state: Sequence[View]) -> tuple[Sequence[Expr], Sequence[View]]:
        """The next state and what to keep, from the input's share in each gate."""
        raise NotImplementedError

    def backward(self, step: Step, dstate: Sequence[Expr]) -> Slopes:
        """From the gradient of the next state."""
        raise NotImplementedError

    def gradients(self) -> GradientParts:
        """Those of its weights, after the last backward step."""
        return self.hidden.gradients()


class Sweep(NamedTuple):
    # The input, with zeros past each sequence's length.
    x: View
    y: View
    last_state: Sequence[View]
    # By time, in the order in which they were taken.
    steps: dict[int, Step]


def sweep_forward(cell: Cell, first_state: Sequence[View], lengths: View | None, reverse: bool) -> Sweep:
    """Past its length a sequence gives zeros, and keeps its state."""
    stepper, x, state = cell.stepper, cell.stepper.operands["x"], first_state
    if lengths is not None:  # A NaN in the padding would otherwise reach the weights' gradients.
        x = stepper.emit.compute(where(iota((x.shape[0], 1, 1), lengths.dtype) < lengths.unsqueeze(1), x, 0))
    shares, y, steps = Projection(stepper, "ih").forward(x), stepper.series(state[0].shape[1]), {}
    for stepper.time in range(x.shape[0])[:: -1 if reverse else 1]:
        new, kept = cell.forward(pieces_of(shares.select(0, stepper.time), cell.gates), state)
        steps[stepper.time], output = Step(state, kept), new[0]
        if lengths is not None:
            active = lengths.unsqueeze(1) > stepper.time
            output, new = where(active, output, 0), [where(active, *pair) for pair in zip(new, state, strict=True)]
        stepper.record(y, [output])
        state = [stepper.keep(part) for part in new]
    stepper.flush()
    return Sweep(x, y, state, steps)


def sweep_backward(
    cell: Cell, sweep: Sweep, lengths: View | None, dy: View, dlast: Sequence[View], state_names: Sequence[str]
) -> GradientParts:
    stepper, inputs = cell.stepper, Projection(cell.stepper, "ih")
    inputs.x, inputs.dy = sweep.x, cell.hidden.dy if cell.adds_shares else inputs.dy
    dstate: list[Expr] = list(dlast)
    for stepper.time, step in reversed(sweep.steps.items()):
        dnew, bypassing = [dstate[0] + dy.select(0, stepper.time), *dstate[1:]], [list[Expr]() for _ in dstate]
        if lengths is not None:
            active = lengths.unsqueeze(1) > stepper.time
            dnew, bypassing = [where(active, part, 0) for part in dnew], [[where(active, 0, part)] for part in dstate]
        given, recalled, direct = cell.backward(step, dnew)
        if not cell.adds_shares:
            stepper.record(inputs.dy, given)
        others = ([*first, *second] for first, second in zip(direct, bypassing, strict=True))
        terms: list[list[Expr]] = [[stepper.keep(reduce(add, each))] if each else [] for each in others]
        terms[0].append(cell.hidden.backward(step.state[0], recalled))
        dstate = [reduce(add, each) for each in terms]
    yield from zip(state_names, dstate, strict=True)
    yield "x", inputs.input_gradient(inputs.dy)
    yield from inputs.gradients()
    yield from cell.gradients()
