"""Emits a formula for one vector of elements.

Each term is computed in the outermost loop in which it changes, so constants and broadcast operands are loaded once.
"""

from collections.abc import Callable, Container, Mapping, Sequence
from functools import partial

from llvmlite import ir

from tapegraph.opcodes.dtypes import BOOL, DType
from tapegraph.opcodes.primitives.expr import ROW_OPERATIONS
from tapegraph.opcodes.primitives.formula import Formula, Term
from tapegraph.runtime.cpu.arguments import Access
from tapegraph.runtime.cpu.vector.emitter import BYTE, FLAG, WORD, Emitter, Type, Value, stored_type
from tapegraph.runtime.cpu.vector.operations import cast, fixed_value, operate

# How often a term's value changes, which decides the loop that computes it.
NEVER, BETWEEN_VECTORS, BETWEEN_LANES = range(3)


class Evaluator:
    """Lanes run along one axis of the rectangle. ``starts`` says where each operand is on the other."""

    def __init__(self, emit: Emitter, formula: Formula, access: Sequence[Access], lanes: int, layout: Value) -> None:
        self.emit, self.formula, self.access, self.lanes = emit, formula, access, lanes
        count = len(access)
        self.cross_strides = [layout.word(slot) for slot in range(count)]
        self.lane_strides = [layout.word(count + slot) for slot in range(count)]
        self.constants = layout.shifted(16 * count)
        self.values: dict[int, Value] = {}
        self.changes: list[int] = []
        for term in formula.terms:
            change = max([self._own_change(term), *(self.changes[each] for each in term.arguments)])
            self.changes.append(BETWEEN_VECTORS if term.operation in ROW_OPERATIONS else change)
        self.starts: list[Value] = []
        self.core = layout
        self.move_to(emit.constant(WORD, 0), emit.constant(WORD, 1))
        self.evaluate(NEVER)

    def _own_change(self, term: Term) -> int:
        if term.operation in ("load", "iota", "gather"):
            return BETWEEN_VECTORS if self.access[term.slot] is Access.SAME else BETWEEN_LANES
        return BETWEEN_LANES if term.operation == "core" else NEVER

    def move_to(self, first_lane: Value, stop: Value) -> None:
        self.first_lane, self.left = first_lane, stop - first_lane
        self.is_full = self.left >= self.lanes

    @property
    def active(self) -> Value:
        return self.left.at_most(self.lanes)

    def vector_type(self, dtype: DType) -> Type:
        return ir.VectorType(stored_type(dtype), self.lanes)

    def evaluate(self, change: int, among: Container[int] | None = None) -> None:
        terms = {
            index: term
            for index, term in enumerate(self.formula.terms)
            if self.changes[index] == change and (among is None or index in among)
        }
        loads = {
            index: term
            for index, term in terms.items()
            if term.operation in ("load", "core") and change == BETWEEN_LANES
        }

        def load_all(full: bool) -> list[Value]:
            return [self._load_term(term, full) for term in loads.values()]

        loaded = dict(zip(loads, self._branch(load_all) if loads else [], strict=True))
        for index, term in terms.items():
            value = loaded[index] if index in loaded else self._compute(term, change == BETWEEN_LANES)
            self.values[index] = value.differs(0) if value.type.element == BYTE else value

    @property
    def outputs(self) -> dict[int, int]:
        """The term that is stored in each output's slot."""
        return dict(enumerate(self.formula.results, len(self.access) - len(self.formula.results)))

    def store(self, outputs: Mapping[int, int]) -> None:
        def store_all(full: bool) -> list[Value]:
            for slot, result in outputs.items():
                self._store(slot, self.values[result], self.formula.terms[result].dtype, full)
            return []

        self._branch(store_all)

    def _branch(self, emit_access: Callable[[bool], list[Value]]) -> list[Value]:
        """Emit a memory access twice, for a whole vector and for the last few lanes. The arithmetic is shared."""
        return self.emit.either(self.is_full, partial(emit_access, True), partial(emit_access, False))

    def _stride(self, slot: int, dtype: DType) -> Value:
        known = {Access.SAME: 0, Access.NEXT: dtype.itemsize}.get(self.access[slot])
        return self.lane_strides[slot] if known is None else self.first_lane.like(known)

    def _address(self, slot: int, dtype: DType) -> Value:
        start = self.starts[slot].as_pointer()
        return start if self.access[slot] is Access.SAME else start.shifted(self.first_lane * self._stride(slot, dtype))

    def _compute(self, term: Term, by_lane: bool) -> Value:
        vector, arguments = self.vector_type(term.dtype), [self.values[each] for each in term.arguments]
        match term.operation:
            case "constant" | "literal":
                return fixed_value(term, self.constants, self.lanes)
            case "load":
                return self._address(term.slot, term.dtype).load(vector.element).splat(self.lanes)
            case "iota":
                return self._positions(term, by_lane)
            case "gather":
                return self._gather(term, arguments[0], by_lane)
        return operate(term, arguments, self.active if by_lane else None)

    def _positions(self, term: Term, by_lane: bool) -> Value:
        start, stride = self.starts[term.slot], self.lane_strides[term.slot]
        if not by_lane:
            return cast(start.splat(self.lanes), term.dtype)
        steps = stride.splat(self.lanes) * self.emit.constant(ir.VectorType(WORD, self.lanes), list(range(self.lanes)))
        return cast((start + self.first_lane * stride).splat(self.lanes) + steps, term.dtype)

    def _gather(self, term: Term, shift: Value, by_lane: bool) -> Value:
        origin, vector = self._address(term.slot, term.dtype), self.vector_type(term.dtype)
        if self.changes[term.arguments[0]] == BETWEEN_LANES:
            stride = self._stride(term.slot, term.dtype)

            def fetch(lane: Value, distance: Value) -> Value:
                return origin.shifted(lane * stride + distance * term.dtype.itemsize).load(vector.element)

            return self.emit.lane_by_lane(self.active, vector, fetch, shift)
        address = origin.shifted(shift.lane(0) * term.dtype.itemsize)
        if not by_lane:
            return address.load(vector.element).splat(self.lanes)
        return self._branch(lambda full: [self._load(term, address, full)])[0]

    def _load_term(self, term: Term, full: bool) -> Value:
        if term.operation == "load":
            return self._load(term, self._address(term.slot, term.dtype), full)
        mask = None if full else self.emit.first_lanes(self.left, self.lanes)
        return self.core.shifted(self.first_lane * term.dtype.itemsize).load(self.vector_type(term.dtype), mask)

    def _load(self, term: Term, address: Value, full: bool) -> Value:
        vector, stride = self.vector_type(term.dtype), self._stride(term.slot, term.dtype)
        if self.access[term.slot] is Access.NEXT and (full or term.dtype != BOOL):
            return address.load(vector, None if full else self.emit.first_lanes(self.left, self.lanes))

        def fetch(lane: Value | int) -> Value:
            return address.shifted(stride * lane).load(vector.element)

        if full:
            return self.emit.vector([fetch(lane) for lane in range(self.lanes)])
        return self.emit.lane_by_lane(self.left, vector, fetch)

    def _store(self, slot: int, value: Value, dtype: DType, full: bool) -> None:
        address, stride = self._address(slot, dtype), self._stride(slot, dtype)
        value = value.convert("zext", BYTE) if value.type.element == FLAG else value
        if self.access[slot] is Access.NEXT and (full or dtype != BOOL):
            address.store(value, None if full else self.emit.first_lanes(self.left, self.lanes))
        elif full:
            for lane in range(self.lanes):
                address.shifted(stride * lane).store(value.lane(lane))
        else:
            read = self.emit.lane_reader(value)
            with self.emit.loop(self.left) as loop:
                address.shifted(stride * loop.index).store(read(loop.index))

    def following_starts(self) -> list[Value]:
        return [start + stride for start, stride in zip(self.starts, self.cross_strides, strict=True)]
