"""Rewrites a program on a whole batch as one on a slice of it.

A tensor with a batch axis holds this rank's examples. A sum over that axis is only this rank's part of the value,
and whatever needs the whole of it waits for the all-reduce. A mean is such a sum, divided by the global count.
"""

from typing import NamedTuple

from tapegraph.distributed.draft import Draft, Needs
from tapegraph.distributed.independence import Independence, UnsplittableError, has_batch, linear_terms
from tapegraph.opcodes.dart.memory import ZeroGrad
from tapegraph.opcodes.dtypes import INT64, DType
from tapegraph.opcodes.instruction import Backward, Instruction
from tapegraph.opcodes.native import losses
from tapegraph.opcodes.native.arithmetic import Add, Divide, DivideBackward, Multiply
from tapegraph.opcodes.native.attention import Attention
from tapegraph.opcodes.native.batch_norm import BatchNormTrack
from tapegraph.opcodes.native.memory import Assign, Cast, Full, FullSize
from tapegraph.opcodes.native.randomness import Random
from tapegraph.opcodes.native.reductions import Mean, MeanBackward, Sum, SumBackward
from tapegraph.opcodes.operands import Ref, Role
from tapegraph.opcodes.sizes import BATCH, Dim, Size, element_count
from tapegraph.opcodes.tape_data import Phase, Program, TapeData
from tapegraph.runtime.verifier import Command, decoded

# Odd, and near 2**32 over the golden ratio, so that no rank's streams come close to another's.
STREAM_STEP = 0x9E3779B1


class Value(NamedTuple):
    """``whole``, plus the sum of ``part`` over the ranks. Either is zero if it is None."""

    whole: Ref | None = None
    part: Ref | None = None
    # Of a running statistic: what it would be with this rank's examples alone.
    own: Ref | None = None


class Rewriter:
    def __init__(self, data: TapeData, program: Program, draft: Draft, rank: int) -> None:
        self._draft, self._emit, self._rank = draft, draft.emit, rank
        self._independence = Independence(each.ref for each in program.inputs.values())
        visible = {name: each for name, each in data.tensors.items() if name not in program.tensors} | program.inputs
        self._values = {name: Value(each.ref) for name, each in visible.items()}
        self._gradients: set[str] = set()
        # Such a draw has no batch axis itself, and yet each rank needs its own.
        self._draws_for_examples = {
            each.draw
            for each in decoded(data, program).instructions
            if isinstance(each, Attention) and has_batch(each.y)
        }
        self._label_counts: dict[tuple[object, ...], Ref] = {}
        self.global_batch = draft.fresh((), INT64, needs=Needs.COUNTS)
        # Each sum over the ranks, with this rank's part of it.
        self.counts: dict[Ref, Ref] = {}
        self.totals: dict[Ref, Ref] = {}

    def add(self, command: Command) -> None:
        self._draft.origin, instruction = command, command.instruction
        if command.phase is Phase.BACKWARD:
            self._gradients.update(ref.id for ref in instruction.writes)
        else:
            self._independence.check(instruction)
        on_examples = any(map(has_batch, instruction.refs(*Role)))
        match instruction:
            case FullSize(size=Size()):
                self._apply(Assign(x=self._named(self._global(instruction.size, instruction.y.dtype)), y=instruction.y))
            case Random() if on_examples or instruction.writes[0] in self._draws_for_examples:
                self._apply(instruction.replace(stream=(instruction.stream + self._rank * STREAM_STEP) % 2**32))
            case BatchNormTrack() if on_examples:
                self._track(instruction)
            case Sum() if on_examples and not has_batch(instruction.y):
                self._sum(instruction)
            case Mean() if on_examples and not has_batch(instruction.y):
                self._sum(Sum(**vars(instruction)))
                self._divide(instruction.y, self._terms(instruction.x, instruction.axes), instruction.y)
            case MeanBackward() if on_examples and not has_batch(instruction.dy):
                dy = self._divide(instruction.dy, self._terms(instruction.dx, instruction.axes))
                self._apply(SumBackward(**vars(instruction)).replace(dy=dy))
            case losses.Loss(reduction=losses.MEAN) if on_examples:
                self._mean_loss(instruction)
            case DivideBackward() if not on_examples and instruction.da is not None:
                # The numerator may be the loss, and only the denominator's gradient has to wait for it.
                self._apply(instruction.replace(a=self._draft.fresh(*instruction.a.type), db=None))
                if instruction.db is not None:
                    self._apply(instruction.replace(da=None))
            case _:
                self._apply(instruction)

    def whole(self, ref: Ref) -> Ref:
        """The value that one process would have now; with a batch axis, this rank's examples of it."""
        whole, part, _ = self._values.get(ref.id, Value())
        if part is not None:
            total = self._draft.fresh(*ref.type, needs=Needs.TOTALS)
            self.totals[total] = part
            whole = total if whole is None else self._emit(Add(a=whole, b=total)).y
        elif whole is None:
            whole = self._zeros(ref)
        self._values[ref.id] = Value(whole)
        return whole

    def _apply(self, instruction: Instruction) -> None:
        """Emit a command on the program's ids, with a new id for each value that it writes."""
        on_examples = any(map(has_batch, instruction.refs(*Role)))
        parts = {} if on_examples else self._parts_to_pass_on(instruction)
        sources = {ref.id: parts.get(ref.id) or self.whole(ref) for ref in instruction.refs(Role.READ, Role.UPDATE)}
        targets: dict[str, Ref] = {}
        for role in (Role.ACCUMULATE, Role.UPDATE, Role.WRITE):
            for ref in instruction.refs(role):
                if ref.id in targets:
                    continue
                target = targets[ref.id] = self._draft.fresh(*ref.type, ref.id)
                is_part = (on_examples or bool(parts)) and not has_batch(ref)
                before = self._values.get(ref.id, Value()) if role is Role.ACCUMULATE else Value(sources.get(ref.id))
                if role is not Role.WRITE:
                    start = before.part if is_part else before.whole
                    self._emit(ZeroGrad(y=target) if start is None else Assign(x=start, y=target))
                kept = before if role is Role.ACCUMULATE else Value()
                self._values[ref.id] = Value(kept.whole, target) if is_part else Value(target, kept.part)
        reading = instruction.renamed(lambda ref: sources.get(ref.id, ref))
        writing = instruction.renamed(lambda ref: targets.get(ref.id, ref))
        self._emit(writing.replace(**{name: getattr(reading, name) for name, _ in instruction.named_refs(Role.READ)}))

    def _parts_to_pass_on(self, instruction: Instruction) -> dict[str, Ref]:
        """A backward command is linear in the gradients that it reads, so it may as well run before they are summed."""
        if self._draft.origin.phase is not Phase.BACKWARD:
            return {}
        parts = {}
        for ref in instruction.refs(Role.READ):
            whole, part, _ = self._values.get(ref.id, Value())
            if ref.id in self._gradients and whole is None and part is not None:
                parts[ref.id] = part
            elif ref.id in self._gradients or part is not None or (whole and Needs.TOTALS in self._draft.needs(whole)):
                return {}
        return parts

    def _sum(self, instruction: Sum) -> None:
        """A sum of the data alone is known before the step, so a loss may be divided by the number of its terms."""
        self._apply(instruction)
        part = self._values[instruction.y.id].part
        if part is not None and not self._draft.needs(part):
            self._values[instruction.y.id] = Value(self._counted(part))

    def _counted(self, part: Ref) -> Ref:
        total = self._draft.fresh(*part.type, needs=Needs.COUNTS)
        self.counts[total] = part
        return total

    def _mean_loss(self, instruction: losses.Loss) -> None:
        if isinstance(instruction, losses.OverClasses) and instruction.has_labels:
            terms = self._label_count(instruction)
        elif isinstance(instruction, losses.OverClasses):
            terms = self._terms(instruction.logits, (0, *range(2, instruction.logits.rank)))
        else:
            assert isinstance(instruction, losses.ElementLoss)
            terms = self._global(element_count(instruction.x.shape), instruction.x.dtype)
        summed = instruction.replace(reduction=losses.SUM)
        if isinstance(instruction, Backward):
            self._apply(summed.replace(dloss=self._divide(vars(instruction)["dloss"], terms)))
        else:
            self._apply(summed)
            self._divide(instruction.writes[0], terms, instruction.writes[0])

    def _label_count(self, loss: losses.OverClasses) -> Ref:
        """The weights of the labels that are not ignored, summed: the loss of log-probabilities that are all -1."""
        target, weight = self.whole(loss.target), loss.weight and self.whole(loss.weight)
        key = target, weight, loss.ignore_index, loss.logits.type
        if key not in self._label_counts:
            logits = self._emit(Full(y=self._draft.fresh(*loss.logits.type), value=-1)).y
            part = self._emit(
                losses.NllLoss(
                    logits=logits, target=target, weight=weight, reduction=losses.SUM, ignore_index=loss.ignore_index
                )
            ).loss
            if Needs.COUNTS in self._draft.needs(part):
                raise UnsplittableError("its labels or class weights depend on a sum over the batch")
            self._label_counts[key] = self._counted(part)
        return self._label_counts[key]

    def _track(self, instruction: BatchNormTrack) -> None:
        """The running statistics become the average of the ranks' own, weighted by their examples."""
        dtype, own = instruction.x.dtype, {}
        local = self._emit(FullSize(y=self._draft.fresh((), dtype), size=BATCH)).y
        share = self._emit(Divide(a=local, b=self._global(BATCH, dtype))).y
        for name, ref in instruction.named_refs(Role.UPDATE):
            before = self._values[ref.id].own or self.whole(ref)
            own[name] = self._emit(Assign(x=before, y=self._draft.fresh(*ref.type))).y
        self._emit(instruction.replace(x=self.whole(instruction.x), **own))
        for name, ref in instruction.named_refs(Role.UPDATE):
            self._values[ref.id] = Value(None, self._emit(Multiply(a=own[name], b=share)).y, own[name])

    def _divide(self, ref: Ref, terms: Ref, result: Ref | None = None) -> Ref:
        result = result or self._draft.fresh(*ref.type)
        self._values[result.id] = Value(self._emit(Divide(a=self.whole(ref), b=terms)).y)
        return result

    def _terms(self, x: Ref, axes: tuple[int, ...]) -> Ref:
        return self._global(element_count(x.shape[axis] for axis in axes), x.dtype)

    def _global(self, size: Dim, dtype: DType) -> Ref:
        """A size at the global batch size."""
        scale, offset = (self._emit(FullSize(y=self._draft.fresh((), INT64), size=n)).y for n in linear_terms(size))
        total = self._emit(Add(a=self._emit(Multiply(a=self.global_batch, b=scale)).y, b=offset)).y
        return self._emit(Cast(x=total, y=self._draft.fresh((), dtype))).y

    def _named(self, ref: Ref) -> Ref:
        """Lets ``_apply`` read an id of the draft."""
        self._values[ref.id] = Value(ref)
        return ref

    def _zeros(self, ref: Ref) -> Ref:
        return self._emit(Full(y=self._draft.fresh(*ref.type), value=0)).y
