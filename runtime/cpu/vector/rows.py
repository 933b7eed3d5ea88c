"""A row-wise formula as a loop over rows. Each row takes a few passes, of which only the first leaves the cache.

A pass computes the reductions whose arguments are known by then, and the last also stores the outputs. A costly term
that two passes need, such as a softmax's exponential, waits on the stack between them.
"""

import math
from collections.abc import Iterable, Mapping
from functools import partial

from llvmlite import ir

from tapegraph.opcodes.dtypes import BOOL
from tapegraph.opcodes.primitives.expr import ROW_OPERATIONS
from tapegraph.opcodes.primitives.formula import Formula
from tapegraph.opcodes.primitives.nodes import ReduceOp, row_combine
from tapegraph.runtime.cpu.arguments import HEAVY_TERMS, SAVED_COLUMNS, TERMS_PER_LANE, Access
from tapegraph.runtime.cpu.vector.emitter import FLAG, POINTER, WORD, Emitter, Value, stored_type
from tapegraph.runtime.cpu.vector.evaluator import BETWEEN_LANES, BETWEEN_VECTORS, Evaluator

# A term is saved if computing it again would take more than this, and there is room for so many.
RECOMPUTED_COST, MAX_SAVED = 3, 4


def store(emit: Emitter, formula: Formula, access: tuple[Access, ...], lanes: int, saves: bool) -> None:
    """The body of a ``Grid`` that is given whole rows. If it ``saves`` terms, a row has at most ``SAVED_COLUMNS``."""
    addresses, layout, rows, columns = emit.begin(POINTER, POINTER, WORD, WORD)
    evaluator = Evaluator(emit, formula, access, lanes, layout)
    passes = _Passes(evaluator, columns, MAX_SAVED * saves)
    with emit.loop(rows, carried=[addresses.word(slot) for slot in range(len(access))]) as row:
        evaluator.starts = row.carried
        passes.emit_row()
        row.carried = evaluator.following_starts()


class _Passes:
    def __init__(self, evaluator: Evaluator, columns: Value, room: int) -> None:
        self._evaluator, self._columns, formula = evaluator, columns, evaluator.formula
        self._terms, self._before = formula.terms, formula.passes_before()
        outputs = evaluator.outputs
        self._per_row = {slot: term for slot, term in outputs.items() if evaluator.access[slot] is Access.SAME}
        self._whole = {slot: term for slot, term in outputs.items() if slot not in self._per_row}
        count = max(*self._before, *(self._before[term] + 1 for term in self._whole.values()), 1)
        reductions = [index for index, term in enumerate(self._terms) if term.operation in ROW_OPERATIONS]
        self._reductions = [
            [each for each in reductions if self._before[each] == number + 1] for number in range(count)
        ]
        # For each pass the terms that it computes, and those that it takes from the stack.
        self._computed: list[set[int]] = []
        self._restored: list[set[int]] = []
        self._saved: dict[int, Value] = {}
        for number, own in enumerate(self._reductions):
            wanted = [self._terms[each].arguments[0] for each in own]
            self._plan([*wanted, *self._whole.values()] if number == count - 1 else wanted, room)

    def _plan(self, wanted: list[int], room: int) -> None:
        earlier, computed, restored = set[int]().union(*self._computed), set(), set()
        while wanted:
            index = wanted.pop()
            if self._evaluator.changes[index] != BETWEEN_LANES or index in computed:
                continue
            term, has_room = self._terms[index], index in self._saved or len(self._saved) < room
            if index in earlier and has_room and term.dtype != BOOL and self._cost(index) > RECOMPUTED_COST:
                restored.add(index)
                if index not in self._saved:
                    slot = ir.ArrayType(self._evaluator.vector_type(term.dtype), SAVED_COLUMNS // self._evaluator.lanes)
                    self._saved[index] = self._evaluator.emit.stack(slot)
            else:
                computed.add(index)
                wanted += term.arguments
        self._computed.append(computed)
        self._restored.append(restored)

    def _cost(self, index: int) -> int:
        cone = {index}
        for each in range(index, -1, -1):
            if each in cone:
                cone.update(one for one in self._terms[each].arguments if self._evaluator.changes[one] == BETWEEN_LANES)
        return sum(HEAVY_TERMS.get(self._terms[each].operation, 1) for each in cone)

    def emit_row(self) -> None:
        evaluator = self._evaluator
        for number in range(len(self._reductions) + 1):
            known = [index for index, term in enumerate(self._terms) if term.operation not in ROW_OPERATIONS]
            evaluator.evaluate(BETWEEN_VECTORS, {index for index in known if self._before[index] == number})
            if number < len(self._reductions):
                self._emit_pass(number)
        for slot, index in self._per_row.items():
            value = evaluator.values[index].lane(0)
            value = value.convert("zext", stored_type(BOOL)) if value.type == FLAG else value
            evaluator.starts[slot].as_pointer().store(value)

    def _emit_pass(self, number: int) -> None:
        """Sums are taken in two levels, which keeps the rounding errors of a long row small."""
        evaluator, emit, span = self._evaluator, self._evaluator.emit, TERMS_PER_LANE * self._evaluator.lanes
        totals = {index: _Total(evaluator, index) for index in self._reductions[number]}
        empty = [value for total in totals.values() for value in total.empty]
        with emit.loop(self._columns, span, empty) as piece:
            stop = (piece.index + span).at_most(self._columns)
            with emit.loop(stop - piece.index, evaluator.lanes, empty) as column:
                evaluator.move_to(piece.index + column.index, stop)
                self._emit_vector(number)
                arguments = [evaluator.values[total.argument] for total in totals.values()]
                if totals:
                    masked = partial(self._masked, totals.values(), arguments)
                    arguments = emit.either(evaluator.is_full, arguments.copy, masked)
                added = [
                    value for total, each in zip(totals.values(), arguments, strict=True) for value in total.of(each)
                ]
                column.carried = _joined(totals, column.carried, added)
            piece.carried = _joined(totals, piece.carried, column.carried)
        for place, (index, total) in enumerate(totals.items()):
            evaluator.values[index] = total.finished(*piece.carried[2 * place : 2 * place + 2])

    def _masked(self, totals: Iterable["_Total"], arguments: list[Value]) -> list[Value]:
        used = self._evaluator.emit.first_lanes(self._evaluator.left, self._evaluator.lanes)
        return [used.choose(value, total.empty[0]) for total, value in zip(totals, arguments, strict=True)]

    def _emit_vector(self, number: int) -> None:
        evaluator = self._evaluator

        def on_stack(index: int) -> Value:
            return self._saved[index].shifted(evaluator.first_lane * self._terms[index].dtype.itemsize)

        for index in sorted(self._restored[number]):
            evaluator.values[index] = on_stack(index).load(evaluator.vector_type(self._terms[index].dtype))
        evaluator.evaluate(BETWEEN_LANES, self._computed[number])
        for index in sorted(self._computed[number] & self._saved.keys()):
            on_stack(index).store(evaluator.values[index])
        if number == len(self._reductions) - 1:
            evaluator.store(self._whole)


class _Total:
    """A reduction's state: a vector, and for an extreme of floats the lanes that met a NaN.

    With NaN kept apart, each step is one instruction with a short latency.
    """

    def __init__(self, evaluator: Evaluator, index: int) -> None:
        term, emit = evaluator.formula.terms[index], evaluator.emit
        self.combine, (self.argument,) = row_combine(term.operation), term.arguments
        identity = emit.constant(evaluator.vector_type(term.dtype), self.combine.identity(term.dtype))
        self.empty = [identity, emit.constant(ir.VectorType(FLAG, evaluator.lanes), 0)]
        self._tracks_nan = identity.is_float and self.combine is not ReduceOp.SUM

    def of(self, value: Value) -> list[Value]:
        return [value, value.differs(value) if self._tracks_nan else self.empty[1]]

    def joined(self, total: Value, value: Value) -> Value:
        if self.combine is ReduceOp.SUM:
            return total + value
        return (value > total if self.combine is ReduceOp.MAX else value < total).choose(value, total)

    def finished(self, total: Value, is_nan: Value) -> Value:
        lanes = total.type.count
        while half := total.type.count // 2:
            total = self.joined(total.shuffle(total, range(half)), total.shuffle(total, range(half, 2 * half)))
        result = total.lane(0)
        if self._tracks_nan:
            flags = Value(total.emit, total.emit.builder.bitcast(is_nan.raw, ir.IntType(lanes)))
            result = flags.equals(0).choose(result, math.nan)
        return result.splat(lanes)


def _joined(totals: Mapping[int, _Total], states: list[Value], others: list[Value]) -> list[Value]:
    joined = []
    for place, total in enumerate(totals.values()):
        (value, is_nan), (other, other_is_nan) = (each[2 * place : 2 * place + 2] for each in (states, others))
        joined += [total.joined(value, other), is_nan | other_is_nan]
    return joined
