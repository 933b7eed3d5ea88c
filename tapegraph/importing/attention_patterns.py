"""Finds attention that a model spells out: a product, scales and masks, a softmax, dropout and another product.

The search goes backwards from the last product, through tensors that nothing else reads.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from tapegraph.importing.dataflow import Dataflow, is_identity
from tapegraph.opcodes.dart.memory import Copy
from tapegraph.opcodes.instruction import Instruction
from tapegraph.opcodes.native.arithmetic import Add, Divide, Multiply, Subtract
from tapegraph.opcodes.native.choices import Equal, NotEqual, Where
from tapegraph.opcodes.native.memory import Cast, Expand, Permute
from tapegraph.opcodes.native.products import Matmul
from tapegraph.opcodes.native.randomness import Dropout
from tapegraph.opcodes.native.reductions import Amax
from tapegraph.opcodes.native.softmax import Softmax
from tapegraph.opcodes.operands import Ref
from tapegraph.opcodes.sizes import Shape

# A fill as low as this hides a key as -inf does, unless the scores are so large that rounding decides the softmax.
_HIGHEST_FILL = -1e9
# A constant factor beyond this or its inverse stays where it is, as the scores could overflow without it.
_LARGEST_SCALE = 2.0**20
_MOST_STEPS = 16


class Factor(NamedTuple):
    """A tensor that scales each row of the scores as a whole. In all steps, ``leading`` is the scores' other axes."""

    leading: Shape
    ref: Ref
    divides: bool


class Bias(NamedTuple):
    """Adds ``ref * value``."""

    leading: Shape
    ref: Ref
    value: float


class Fill(NamedTuple):
    """Puts ``value`` in the place of the scores where ``ref`` holds if ``inverted``, and else where it does not."""

    leading: Shape
    ref: Ref
    inverted: bool
    value: float


@dataclass(frozen=True)
class Logits:
    """``query @ transposed_key * scale``, and then the steps in order. No factor follows a mask."""

    query: Ref
    transposed_key: Ref
    leading: Shape
    scale: float
    steps: tuple[Factor | Bias | Fill, ...] = ()

    @property
    def masks(self) -> list[Bias | Fill]:
        return [step for step in self.steps if not isinstance(step, Factor)]

    @property
    def has_finite_fill(self) -> bool:
        return any(isinstance(step, Fill) and step.value != -math.inf for step in self.steps)

    def then(self, step: Factor | Bias | Fill) -> "Logits":
        return replace(self, steps=(*self.steps, step))

    def scaled(self, by: float) -> "Logits":
        steps = (step if isinstance(step, Factor) else step._replace(value=step.value * by) for step in self.steps)
        return replace(self, scale=self.scale * by, steps=tuple(steps))


class Zeroed(Enum):
    """The rows of the softmax that the model replaces by zeros."""

    NO_ROWS = auto()
    HIDDEN_ROWS = auto()
    NAN_ROWS = auto()


class SpelledOut(NamedTuple):
    logits: Logits
    zeroed: Zeroed
    dropout: Dropout | None
    # It multiplies the weights by the values.
    product: Matmul


class Finder:
    def __init__(self, flow: Dataflow) -> None:
        self._flow = flow

    def attention(self, product: Instruction) -> SpelledOut | None:
        """The one that ends in this command."""
        if not (isinstance(product, Matmul) and self._is_between_activations(product)) or product.a == product.b:
            return None
        if 0 in product.a.shape or product.y.shape[:-1] != product.a.shape[:-1]:
            return None
        command, dropout = self._source(product.a, product), None
        if isinstance(command, Dropout) and self._flow.is_read_only_by(command.mask):
            dropout = command
            command = self._source(dropout.x, dropout)
        if (softmax := self._softmax(command)) is None:
            return None
        scores, zeroed = softmax
        for logits in self._logits(scores, _MOST_STEPS):
            if logits.transposed_key.shape[-1] == product.b.shape[-2] and _can_hide(logits):
                return SpelledOut(logits, zeroed, dropout, product)
        return None

    def _is_between_activations(self, product: Matmul) -> bool:
        """A product with a weight is a layer, which fine-tuning may have to find."""
        return self._flow.is_movable(product) and not self._flow.is_persistent(product.b)

    def _source(self, ref: Ref, *readers: Instruction) -> Instruction | None:
        """The command that computes it, before any that only regroup its matrices. None if others read it too."""
        while self._flow.is_read_only_by(ref, *readers):
            command = self._flow.writer(ref)
            if not isinstance(command, Expand | Copy | Cast | Permute):
                return command
            if not (is_identity(command) or (isinstance(command, Copy) and command.x.shape[-2:] == ref.shape[-2:])):
                break
            ref, readers = command.x, (command,)
        return None

    def _softmax(self, command: Instruction | None) -> tuple[Instruction | None, Zeroed] | None:
        """If the command gives a softmax of rows: the command that gives its logits, and the rows that it zeroes."""
        zeroed, other_readers = Zeroed.NO_ROWS, []
        if isinstance(command, Where) and (test := self._zeroing_test(command)):
            # Exporters find the rows with no key in two ways: PyTorch's by their NaNs, and ours by their maximum.
            if isinstance(test, NotEqual) and test.a == test.b == command.b:
                command, zeroed = self._source(command.b, command, test), Zeroed.NAN_ROWS
            elif isinstance(test, Equal) and (top := self._maximum_of_logits(test, command.b)):
                command, zeroed, other_readers = self._source(command.b, command), Zeroed.HIDDEN_ROWS, [top]
        if not isinstance(command, Softmax) or command.axis != command.x.rank - 1 or command.masked_rows:
            return None
        return self._source(command.x, command, *other_readers), zeroed

    def _zeroing_test(self, guard: Where) -> Instruction | None:
        """The command that says where this one puts zeros in the place of its ``b``."""
        if self._flow.number(guard.a) != 0 or guard.y.shape != guard.b.shape:
            return None
        return self._flow.writer(guard.condition) if self._flow.is_read_only_by(guard.condition, guard) else None

    def _maximum_of_logits(self, test: Equal, weights: Ref) -> Amax | None:
        """The command that gives each row's largest logit, if the test compares that with -inf."""
        top, softmax = self._flow.writer(test.a), self._flow.writer(weights)
        if not (isinstance(top, Amax) and isinstance(softmax, Softmax) and self._flow.number(test.b) == -math.inf):
            return None
        is_of_rows = top.x == softmax.x and top.axes == (softmax.axis,) and top.keepdim and not top.smallest
        return top if is_of_rows and self._flow.is_read_only_by(top.y, test) else None

    def _logits(self, command: Instruction | None, steps_left: int) -> Iterator[Logits]:
        """Each way to read the command's result as logits."""
        if isinstance(command, Matmul) and self._is_between_activations(command):
            (query, first), (key, second) = self._unscaled(command.a), self._unscaled(command.b)
            yield Logits(query, key, command.y.shape[:-2], first * second)
        if not (steps_left and isinstance(command, Add | Subtract | Multiply | Divide | Where)):
            return
        for swapped in (False, True)[: 1 + isinstance(command, Add | Multiply | Where)]:
            scores, other = (command.b, command.a) if swapped else (command.a, command.b)
            # With a free length, the mask may have its own name for the number of keys.
            if scores == other or scores.shape[:-1] != command.y.shape[:-1]:
                continue
            for logits in self._logits(self._source(scores, command), steps_left - 1):
                if (longer := self._extended(logits, command, other, swapped)) is not None:
                    yield longer

    def _extended(
        self, logits: Logits, command: Add | Subtract | Multiply | Divide | Where, other: Ref, swapped: bool
    ) -> Logits | None:
        leading, unexpanded = command.y.shape[:-2], self._flow.unexpanded
        if isinstance(command, Where):
            value = self._flow.number(other)
            return None if value is None else logits.then(Fill(leading, unexpanded(command.condition), swapped, value))
        if isinstance(command, Add | Subtract):
            return logits.then(Bias(leading, unexpanded(other), 1 if isinstance(command, Add) else -1))
        if scale := self._scale(command, other):
            return logits.scaled(scale)
        if logits.masks or unexpanded(other).shape[-1:] not in ((), (1,)):
            return None
        return logits.then(Factor(leading, unexpanded(other), isinstance(command, Divide)))

    def _scale(self, command: Multiply | Divide, other: Ref) -> float | None:
        value = self._flow.literal(other)
        if value is None or not 1 / _LARGEST_SCALE <= value <= _LARGEST_SCALE:
            return None
        return 1 / value if isinstance(command, Divide) else value

    def _unscaled(self, ref: Ref) -> tuple[Ref, float]:
        """An operand of the first product before a constant scales it, and that constant."""
        command = self._flow.writer(ref)
        if not isinstance(command, Multiply | Divide) or command.a.shape != ref.shape:
            return ref, 1.0
        scale = self._scale(command, command.b)
        return (ref, 1.0) if scale is None else (command.a, scale)


def _can_hide(logits: Logits) -> bool:
    """Whether a mask can stand for its fills. Beside another kind of mask, a finite one may get some of the weight."""
    if not logits.has_finite_fill:
        return True
    values = {step.value if isinstance(step, Fill) else math.inf for step in logits.masks}
    return len(values) == 1 and float(np.finfo(logits.query.dtype).min) <= values.pop() <= _HIGHEST_FILL
