"""The steps of the RNN, the GRU and the LSTM. Each keeps its gates' sums, and activates them again for the gradient."""

import math
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from tapegraph.opcodes.primitives.expr import Expr, Literal, apply, clamp, exp, maximum, where
from tapegraph.opcodes.primitives.recurrence import Cell, GradientParts, Projection, Slopes, Step, Stepper, pieces_of
from tapegraph.opcodes.primitives.view import View


class Nonlinearity(IntEnum):
    SIGMOID = 0
    TANH = 1
    RELU = 2


class Activated(NamedTuple):
    """A nonlinearity's result, with the way back through it."""

    function: Nonlinearity
    clip: float
    x: Expr
    y: Expr

    def backward(self, dy: Expr) -> Expr:
        zero, one = Literal(0, dy.dtype), Literal(1, dy.dtype)
        if self.function is Nonlinearity.RELU:
            dx = where(self.y <= zero, zero, dy)
        else:
            dx = dy * ((one - self.y) * (self.y if self.function is Nonlinearity.SIGMOID else one + self.y))
        return dx if self.clip == math.inf else where(abs(self.x) > self.clip, zero, dx)


class Activation(NamedTuple):
    """A nonlinearity whose argument is first clamped to ``-clip`` and ``clip``."""

    function: Nonlinearity
    clip: float

    def __call__(self, x: Expr) -> Activated:
        clipped, one = x if self.clip == math.inf else clamp(x, -self.clip, self.clip), Literal(1, x.dtype)
        if self.function is Nonlinearity.RELU:
            y = maximum(clipped, Literal(0, x.dtype))
        else:
            y = one / (one + exp(-clipped)) if self.function is Nonlinearity.SIGMOID else apply("tanh", clipped)
        return Activated(*self, x, y)


class RnnCell(Cell):
    gates = 1

    def __init__(self, stepper: Stepper, activations: Sequence[Activation]) -> None:
        super().__init__(stepper)
        (self._activate,) = activations

    def forward(self, given: Sequence[View], state: Sequence[View]) -> tuple[Sequence[Expr], Sequence[View]]:
        total = given[0] + self.hidden.forward(state[0])
        return [self._activate(total).y], [self.stepper.keep(total)]

    def backward(self, step: Step, dstate: Sequence[Expr]) -> Slopes:
        dtotal = self._activate(step.kept[0]).backward(dstate[0])
        return Slopes([dtotal], [dtotal], [[]])


class GruCell(Cell):
    """The reset gate scales the hidden state's share in the new gate."""

    gates = 3
    adds_shares = False

    def __init__(self, stepper: Stepper, activations: Sequence[Activation]) -> None:
        super().__init__(stepper)
        self._gate, self._new = activations

    def forward(self, given: Sequence[View], state: Sequence[View]) -> tuple[Sequence[Expr], Sequence[View]]:
        recalled = pieces_of(self.hidden.forward(state[0]), 3)
        reset, update = given[0] + recalled[0], given[1] + recalled[1]
        new = given[2] + self._gate(reset).y * recalled[2]
        kept = [self.stepper.keep(each) for each in (reset, update, new, recalled[2])]
        return [self._blended(state[0], update, new)], kept

    def backward(self, step: Step, dstate: Sequence[Expr]) -> Slopes:
        reset, (dupdate, dnew, dhidden) = self._gate(step.kept[0]), self._blend_backward(step, dstate[0])
        dreset = reset.backward(dnew * step.kept[3])
        return Slopes([dreset, dupdate, dnew], [dreset, dupdate, dnew * reset.y], [[dhidden]])

    def _blended(self, hidden: View, update: Expr, new: Expr) -> Expr:
        candidate = self._new(new).y
        return candidate + self._gate(update).y * (hidden - candidate)

    def _blend_backward(self, step: Step, dy: Expr) -> tuple[Expr, Expr, Expr]:
        """The gradients of the update and the new gate's sums, and of the hidden state."""
        update, new = self._gate(step.kept[1]), self._new(step.kept[2])
        return update.backward(dy * (step.state[0] - new.y)), new.backward(dy * (1 - update.y)), dy * update.y


class ResetFirstGruCell(GruCell):
    """The reset gate scales the hidden state itself, so the new gate takes a second product."""

    def __init__(self, stepper: Stepper, activations: Sequence[Activation]) -> None:
        super().__init__(stepper, activations)
        size = stepper.operands["weight_hh"].shape[1]
        self.hidden, self._to_new = (Projection(stepper, "hh", range(a * size, b * size)) for a, b in ((0, 2), (2, 3)))

    def forward(self, given: Sequence[View], state: Sequence[View]) -> tuple[Sequence[Expr], Sequence[View]]:
        recalled = pieces_of(self.hidden.forward(state[0]), 2)
        reset, update = given[0] + recalled[0], given[1] + recalled[1]
        kept = [self.stepper.keep(each) for each in (reset, update)]
        new = given[2] + self._to_new.forward(self.stepper.keep(self._gate(reset).y * state[0]))
        return [self._blended(state[0], kept[1], new)], [*kept, self.stepper.keep(new)]

    def backward(self, step: Step, dstate: Sequence[Expr]) -> Slopes:
        reset, (dupdate, dnew, dhidden) = self._gate(step.kept[0]), self._blend_backward(step, dstate[0])
        dscaled = self._to_new.backward(reset.y * step.state[0], [dnew])
        dreset = reset.backward(dscaled * step.state[0])
        return Slopes([dreset, dupdate, dnew], [dreset, dupdate], [[dhidden, dscaled * reset.y]])

    def gradients(self) -> GradientParts:
        yield from super().gradients()
        yield from self._to_new.gradients()


class LstmCell(Cell):
    gates = 4

    def __init__(self, stepper: Stepper, activations: Sequence[Activation]) -> None:
        super().__init__(stepper)
        self._gate, self._new, squash = activations
        self._squash = squash._replace(clip=math.inf)
        self._projection = Projection(stepper, "hr") if "weight_hr" in stepper.operands else None
        peepholes = stepper.operands.get("peepholes")
        self._peepholes = [] if peepholes is None else pieces_of(peepholes, 3)
        self._dpeepholes = stepper.series(0 if peepholes is None else peepholes.count)

    def forward(self, given: Sequence[View], state: Sequence[View]) -> tuple[Sequence[Expr], Sequence[View]]:
        recalled = pieces_of(self.hidden.forward(state[0]), 4)
        enter, forget, new, leave = (share + other for share, other in zip(given, recalled, strict=True))
        if self._peepholes:
            enter, forget = enter + self._peepholes[0] * state[1], forget + self._peepholes[1] * state[1]
        memory = self._gate(forget).y * state[1] + self._gate(enter).y * self._new(new).y
        if self._peepholes:
            leave += self._peepholes[2] * memory
        kept = [self.stepper.keep(each) for each in (enter, forget, new, leave)]
        hidden = self._gate(leave).y * self._squash(memory).y
        if self._projection is not None:
            hidden = self._projection.forward(self.stepper.keep(hidden))
        return [hidden, memory], kept

    def backward(self, step: Step, dstate: Sequence[Expr]) -> Slopes:
        activations, before, (dhidden, dmemory) = (self._gate, self._gate, self._new, self._gate), step.state[1], dstate
        enter, forget, new, leave = (activate(total) for activate, total in zip(activations, step.kept, strict=True))
        memory = self._squash(forget.y * before + enter.y * new.y)
        if self._projection is not None:
            dhidden = self._projection.backward(leave.y * memory.y, [dhidden])
        dleave = leave.backward(dhidden * memory.y)
        dmemory += memory.backward(dhidden * leave.y)
        if self._peepholes:
            dmemory += dleave * self._peepholes[2]
        denter, dforget = enter.backward(dmemory * new.y), forget.backward(dmemory * before)
        dbefore = [dmemory * forget.y]
        if self._peepholes:
            dbefore += [denter * self._peepholes[0], dforget * self._peepholes[1]]
            self.stepper.record(self._dpeepholes, [denter * before, dforget * before, dleave * memory.x])
        dgates = [denter, dforget, new.backward(dmemory * enter.y), dleave]
        return Slopes(dgates, dgates, [[], dbefore])

    def gradients(self) -> GradientParts:
        yield from super().gradients()
        if self._projection is not None:
            yield from self._projection.gradients()
        if self._peepholes:
            yield "peepholes", self.stepper.emit.sum(self._dpeepholes, (0, 1)).squeeze(0, 1)
