"""One direction of a recurrent layer, over the whole of ``x``: (length, batch, features). ``y`` is the hidden state
``h`` after each step. It starts as ``h0`` and ends as ``hn``, each (batch, hidden). With ``reverse`` the steps go from
the last to the first. Past its entry in ``lengths`` a sequence gives zeros and keeps its state. ``activations`` lists
the functions ``f``, ``g`` and ``s``: 0 is the sigmoid, 1 tanh and 2 ReLU. The arguments of ``f`` and ``g`` are first
clamped to ``-clip`` and ``clip``. ``X`` is ``x @ weight_ih.T + bias_ih`` and ``H`` is ``h @ weight_hh.T + bias_hh``.
Each has an equal part for every gate, in the order below.
"""

import math
from collections.abc import Sequence
from typing import ClassVar

from tapegraph.opcodes.dtypes import INTEGERS
from tapegraph.opcodes.errors import ShapeError
from tapegraph.opcodes.instruction import Backward, Instruction, opcode
from tapegraph.opcodes.operands import F64, NEW, Bool, I64List, In, OptionalAcc, OptionalIn, Out, Ref, Role, TensorType
from tapegraph.opcodes.primitives.cells import Activation, GruCell, LstmCell, Nonlinearity, ResetFirstGruCell, RnnCell
from tapegraph.opcodes.primitives.lowering import Lowering
from tapegraph.opcodes.primitives.recurrence import Cell, Stepper, Sweep, sweep_backward, sweep_forward
from tapegraph.opcodes.primitives.view import View
from tapegraph.opcodes.rules import common_dtype, require_rank, require_shape
from tapegraph.opcodes.sizes import differ, known_below, names_in


class Recurrent(Instruction):
    """What the forward and the backward opcode of one layer agree on."""

    gates: ClassVar[int]
    usual_activations: ClassVar[tuple[Nonlinearity, ...]]
    # The names of the parts of the state, before the first step and after the last.
    states: ClassVar[dict[str, str]] = {"h0": "hn"}

    x: In
    weight_ih: In
    weight_hh: In
    bias_ih: OptionalIn = None
    bias_hh: OptionalIn = None
    lengths: OptionalIn = None
    h0: In
    reverse: Bool
    activations: I64List
    clip: F64 = math.inf

    @property
    def hidden_size(self) -> int:
        return self.weight_hh.sizes[0] // self.gates

    def cell(self, stepper: Stepper, activations: Sequence[Activation]) -> Cell:
        raise NotImplementedError

    def unrolled_steps(self) -> int:
        return self.x.sizes[0]

    def product_flops(self, *weights: Ref | None) -> int:
        return 2 * math.prod(self.x.sizes[:2]) * sum(weight.count for weight in weights if weight is not None)

    def recurrent_weights(self) -> list[Ref | None]:
        """The matrices that every step multiplies by."""
        return [self.weight_hh]

    def swept(self, emit: Lowering, forward: Instruction) -> tuple[Cell, Sweep, View | None]:
        """The cell, the forward command's steps, and the lengths. A backward command finds the steps already taken."""
        operands = {name: emit.read(ref) for name, ref in forward.named_refs(Role.READ)}
        lengths = None if self.lengths is None else emit.checked_indices(self.lengths, self.x.sizes[0] + 1)
        activations = [Activation(Nonlinearity(number), self.clip) for number in self.activations]
        cell, first = self.cell(Stepper(emit, operands), activations), [operands[name] for name in self.states]
        key = forward.number, *operands.items(), *forward.settings().values()
        return cell, emit.shared(key, lambda: sweep_forward(cell, first, lengths, self.reverse)), lengths


class RecurrentForward(Recurrent):
    y: Out = NEW
    hn: Out = NEW

    def infer(self) -> Sequence[TensorType]:
        require_rank("the input", self.x, 3)
        length, batch, features = self.x.shape
        if known_below(length, 1):
            raise ShapeError(f"the input {self.x} needs at least one step")
        self._check_settings()
        width = self._check_weights()
        if differ(features, self.weight_ih.shape[1]):
            taken = self.weight_ih.shape[1]
            raise ShapeError(f"the weight {self.weight_ih} takes {taken} features, but the input is {self.x}")
        if self.lengths is not None:
            require_shape("the lengths", self.lengths, (batch,))
            common_dtype(self.lengths, allowed=INTEGERS)
        dtype = common_dtype(*(ref for name, ref in self.named_refs(Role.READ) if name != "lengths"))
        shapes = [(batch, width), (batch, self.hidden_size)][: len(self.states)]
        for name, shape in zip(self.states, shapes, strict=True):
            require_shape("the initial state", getattr(self, name), shape)
        return [TensorType(shape, dtype) for shape in ((length, batch, width), *shapes)]

    def output_size(self) -> int:
        """Check the weights that only this kind of layer has, and give the size of the hidden state."""
        return self.hidden_size

    def _check_weights(self) -> int:
        require_rank("the weight", self.weight_ih, 2)
        require_rank("the weight", self.weight_hh, 2)
        if names := names_in(*self.weight_hh.shape):
            raise ShapeError(f"the hidden size cannot depend on the {min(names)} size: {self.weight_hh}")
        rows, width = self.gates * self.hidden_size, self.output_size()
        require_shape("the weight", self.weight_hh, (rows, width))
        require_shape("the weight", self.weight_ih, (rows, self.weight_ih.shape[1]))
        require_shape("the bias", self.bias_ih, (rows,))
        require_shape("the bias", self.bias_hh, (rows,))
        return width

    def _check_settings(self) -> None:
        count = len(self.usual_activations)
        if len(self.activations) != count or not set(self.activations) <= set(Nonlinearity):
            raise ShapeError(f"it needs {count} activations from 0 to {max(Nonlinearity)}, not {self.activations}")
        if not self.clip > 0:
            raise ShapeError(f"the clip must be above 0, not {self.clip}")

    def lower(self, emit: Lowering) -> None:
        _, sweep, _ = self.swept(emit, self)
        for ref, value in zip(self.writes, (sweep.y, *sweep.last_state), strict=True):
            emit.write(ref, value)

    def flops(self) -> int:
        return self.product_flops(self.weight_ih, *self.recurrent_weights())


class RecurrentBackward(Recurrent, Backward):
    dy: In
    dhn: In
    dx: OptionalAcc
    dweight_ih: OptionalAcc
    dweight_hh: OptionalAcc
    dbias_ih: OptionalAcc
    dbias_hh: OptionalAcc
    dh0: OptionalAcc

    def lower(self, emit: Lowering) -> None:
        dlast = [emit.read(getattr(self, "d" + name)) for name in self.states.values()]
        parts = sweep_backward(*self.swept(emit, self.as_forward()), emit.read(self.dy), dlast, list(self.states))
        for name, part in parts:
            if (gradient := getattr(self, "d" + name)) is not None:
                emit.accumulate(gradient, part)

    def flops(self) -> int:
        trained = [ref for name, ref in self.named_refs(Role.ACCUMULATE) if name.startswith("dweight")]
        return self.product_flops(self.dx and self.weight_ih, *self.recurrent_weights(), *trained)


class RnnLayer(Recurrent):
    gates = RnnCell.gates
    usual_activations = (Nonlinearity.TANH,)

    def cell(self, stepper: Stepper, activations: Sequence[Activation]) -> Cell:
        return RnnCell(stepper, activations)


@opcode(5200, "RNN")
class Rnn(RecurrentForward, RnnLayer):
    """``h = f(X + H)``."""


@opcode(5201, "RNN_BACKWARD", gradient_of=Rnn)
class RnnBackward(RecurrentBackward, RnnLayer):
    """Adds to the gradients that are present."""


class GruLayer(Recurrent):
    gates = GruCell.gates
    usual_activations = (Nonlinearity.SIGMOID, Nonlinearity.TANH)

    reset_first: Bool = False

    def cell(self, stepper: Stepper, activations: Sequence[Activation]) -> Cell:
        return (ResetFirstGruCell if self.reset_first else GruCell)(stepper, activations)


@opcode(5202, "GRU")
class Gru(RecurrentForward, GruLayer):
    """The gates are ``r = f(Xr + Hr)``, ``z = f(Xz + Hz)`` and ``n = g(Xn + r * Hn)``, and ``h = n + z * (h - n)``.

    With ``reset_first``, ``n = g(Xn + Hn)``, where ``Hn`` is of ``r * h``.
    """


@opcode(5203, "GRU_BACKWARD", gradient_of=Gru)
class GruBackward(RecurrentBackward, GruLayer):
    """Adds to the gradients that are present."""


class LstmLayer(Recurrent):
    gates = LstmCell.gates
    usual_activations = (Nonlinearity.SIGMOID, Nonlinearity.TANH, Nonlinearity.TANH)
    states: ClassVar[dict[str, str]] = {"h0": "hn", "c0": "cn"}

    c0: In
    weight_hr: OptionalIn = None
    peepholes: OptionalIn = None

    def cell(self, stepper: Stepper, activations: Sequence[Activation]) -> Cell:
        return LstmCell(stepper, activations)

    def recurrent_weights(self) -> list[Ref | None]:
        return [self.weight_hh, self.weight_hr]


@opcode(5204, "LSTM")
class Lstm(RecurrentForward, LstmLayer):
    """The gates are ``i``, ``k``, ``n`` and ``o``, each ``f`` of its ``X + H``, but ``g`` for ``n``.

    ``c = k * c + i * n`` goes from ``c0`` to ``cn``, and ``h = o * s(c)``, times ``weight_hr.T`` if that is present.
    The thirds of ``peepholes`` are added to the arguments of ``i`` and ``k`` times the old ``c``, and to that of ``o``
    times the new.
    """

    cn: Out = NEW

    def output_size(self) -> int:
        require_shape("the peepholes", self.peepholes, (3 * self.hidden_size,))
        if self.weight_hr is None:
            return self.hidden_size
        width = self.weight_hh.sizes[1]
        require_shape("the projection", self.weight_hr, (width, self.hidden_size))
        return width


@opcode(5205, "LSTM_BACKWARD", gradient_of=Lstm)
class LstmBackward(RecurrentBackward, LstmLayer):
    """Adds to the gradients that are present."""

    dcn: In
    dc0: OptionalAcc
    dweight_hr: OptionalAcc
    dpeepholes: OptionalAcc
