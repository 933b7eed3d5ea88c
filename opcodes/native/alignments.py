"""The recursion of connectionist temporal classification (CTC): a map for each frame."""

import math
import operator
from collections.abc import Sequence
from functools import reduce

from tapegraph.opcodes.dtypes import BOOL
from tapegraph.opcodes.instruction import Backward, Instruction, opcode
from tapegraph.opcodes.operands import NEW, Acc, In, Out, TensorType
from tapegraph.opcodes.primitives.expr import Expr, equal, exp, log, maximum, where
from tapegraph.opcodes.primitives.lowering import Lowering
from tapegraph.opcodes.primitives.view import View, allocate, iota, splat
from tapegraph.opcodes.rules import common_dtype, require_rank, require_shape


def _at_offset(rows: View, offset: int, fill: float) -> Expr:
    """For each state, the value of the state so many places further on."""
    states = rows.shape[-1]
    places = iota((states,)) + offset
    return where((places >= 0) & (places < states), rows.gather({rows.rank - 1: places}), fill)


def _arrivals(totals: View, skips: View) -> tuple[Expr, list[Expr]]:
    """The probabilities that reach each state by staying, advancing and skipping, and first the log of their scale."""
    logs = [totals, _at_offset(totals, -1, -math.inf), where(skips, _at_offset(totals, -2, -math.inf), -math.inf)]
    top = reduce(maximum, logs)
    scale = where(equal(top, -math.inf), 0, top)
    return scale, [exp(each - scale) for each in logs]


@opcode(5140, "CTC_PATHS")
class CtcPaths(Instruction):
    """The logarithm of the total probability of the paths that are in each state after 0, 1, 2, ... frames.

    ``scores`` (frames, batch, states) are log-probabilities. A path starts in state 0. With each frame it stays,
    advances by one state, or skips one to reach a state where ``skips`` (batch, states) holds.
    """

    scores: In
    skips: In
    y: Out = NEW

    def infer(self) -> Sequence[TensorType]:
        require_rank("the scores", self.scores, 3)
        frames, *states = self.scores.shape
        require_shape("the skips", self.skips, states)
        common_dtype(self.skips, allowed=(BOOL,))
        return [TensorType((frames + 1, *states), common_dtype(self.scores))]

    def lower(self, emit: Lowering) -> None:
        scores, skips, y = emit.read(self.scores), emit.read(self.skips), allocate(self.y.sizes, self.y.dtype)
        if y.count:
            start = where(equal(iota(skips.shape[1:]), 0), splat(0, y.dtype, skips.shape), -math.inf)
            totals = emit.dense(start)
            emit.store(y.select(0, 0), totals)
            for frame in range(scores.shape[0]):
                scale, parts = _arrivals(totals, skips)
                totals = emit.dense(log(reduce(operator.add, parts)) + scale + scores.select(0, frame))
                emit.store(y.select(0, frame + 1), totals)
        emit.write(self.y, y)

    def unrolled_steps(self) -> int:
        return self.scores.sizes[0]

    def flops(self) -> int:
        return 14 * self.scores.count


@opcode(5141, "CTC_PATHS_BACKWARD", gradient_of=CtcPaths)
class CtcPathsBackward(Backward):
    """From the last frame back, passes each state's gradient on to the states that its paths came from."""

    dy: In
    y: In
    skips: In
    dscores: Acc

    def lower(self, emit: Lowering) -> None:
        dy, dscores = emit.read(self.dy), allocate(self.dscores.sizes, self.dscores.dtype)
        if dscores.count:
            frames = dscores.shape[0]
            _, parts = _arrivals(emit.read(self.y).slice(0, 0, frames), emit.read(self.skips))
            # The largest part is 1, unless no path arrives.
            total = maximum(reduce(operator.add, parts), 1)
            shares = emit.compute_all([part / total for part in parts])
            gradient = dy.select(0, frames)
            for frame in reversed(range(frames)):
                emit.store(dscores.select(0, frame), gradient)
                stayed, advanced, skipped = (each.select(0, frame) for each in shares)
                gradient = emit.dense(
                    dy.select(0, frame)
                    + stayed * gradient
                    + _at_offset(advanced, 1, 0) * _at_offset(gradient, 1, 0)
                    + _at_offset(skipped, 2, 0) * _at_offset(gradient, 2, 0)
                )
        emit.accumulate(self.dscores, dscores)

    def unrolled_steps(self) -> int:
        return self.dscores.sizes[0]
