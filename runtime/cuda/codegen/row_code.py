"""Generates the PTX of a row-wise formula: its passes along a row, and the shuffles between them.

A pass computes the arguments of those row terms that it can, and the row's threads then combine their parts, so that
each has the total. Terms that are the same all along the row are computed once, between the passes.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from typing import NamedTuple

from tapegraph.opcodes.dtypes import DType
from tapegraph.opcodes.primitives.expr import ROW_OPERATIONS
from tapegraph.opcodes.primitives.formula import VIEW_OPERATIONS
from tapegraph.opcodes.primitives.nodes import row_combine
from tapegraph.runtime.cuda.codegen.formula_code import SlotCode, Vec4Code
from tapegraph.runtime.cuda.codegen.operations import KINDS, immediate
from tapegraph.runtime.cuda.specs import THREADS, VEC4, WARP

_WARPS, _WARP_BITS = THREADS // WARP, WARP.bit_length() - 1
# Two sets of an 8-byte cell for each warp. Used in turn, they need one barrier for each total.
EXCHANGED_CELLS = 2 * _WARPS


class RowPlace(NamedTuple):
    """The registers that say which part a thread has."""

    row: str
    # Its number among the row's threads, of which there are ``2**lane_bits``, and at least two.
    lane: str
    lane_bits: str
    # How many vec4s it has. With none, it only takes part in shuffles and barriers.
    vec4s: str
    # The address of ``EXCHANGED_CELLS`` in shared memory.
    exchanged: str


class RowCode:
    """``in_registers`` means that a thread has at most one vec4, whose terms it holds from pass to pass."""

    def __init__(self, code: SlotCode, place: RowPlace, in_registers: bool) -> None:
        self._code, self._place, self._in_registers = code, place, in_registers
        slot = code.slot
        self._terms, self._before = slot.formula.terms, slot.formula.passes_before()
        self._totals = [index for index, term in enumerate(self._terms) if term.operation in ROW_OPERATIONS]
        self._per_row = set(self._totals)
        for index, term in enumerate(self._terms):
            moves = term.operation in VIEW_OPERATIONS and term.slot not in slot.per_row
            if not moves and self._per_row.issuperset(term.arguments):
                self._per_row.add(index)
        self._outputs = {view: index for view, index in slot.outputs.items() if view not in slot.per_row}
        self._held: dict[int, Sequence[str]] = {}

        self._cursors = code.starts()
        code.walk(0, place.row, self._cursors)
        self._row = Vec4Code(code, self._cursors)
        self._has_vec4s = code.value("pred", "setp.gt.s32", place.vec4s, 0)

    def emit(self) -> None:
        code, before = self._code, self._before
        last = max(max(before) - 1, 0, *(before[index] for index in self._outputs.values()))
        for number in range(max(before) + 1):
            for index in sorted(self._per_row.difference(self._totals)):
                if before[index] == number:
                    self._row.compute_scalar(index)
            if number <= last:
                self._emit_pass(number, number == last)
        is_first = code.value("pred", "setp.eq.s32", self._place.lane, 0)
        with code.only_if(code.value("pred", "and.pred", is_first, self._has_vec4s)):
            for view in sorted(code.slot.outputs.keys() - self._outputs.keys()):
                self._row.store_scalar(view)

    def _emit_pass(self, number: int, is_last: bool) -> None:
        """Only the last pass stores, as an output may alias an input that the others read."""
        terms = self._terms
        totals = {index: self._identity(index) for index in self._totals if self._before[index] == number + 1}
        outputs = self._outputs if is_last else {}
        kept = self._needed_later(number) if self._in_registers and not is_last else []
        wanted = list(dict.fromkeys([*(terms[index].arguments[0] for index in totals), *outputs.values(), *kept]))

        def on_vec4(vec4: Vec4Code) -> None:
            values = dict(zip(wanted, vec4.compute(wanted, self._held), strict=True))
            self._held |= {index: values[index] for index in kept}
            self._add_cells(totals, vec4, values)
            for view, index in outputs.items():
                vec4.store(view, values[index])

        with self._code.only_if(self._has_vec4s):
            self._for_each_vec4(on_vec4)
        for index, total in totals.items():
            self._share(index, total)
        self._row.scalars |= totals

    def _needed_later(self, number: int) -> list[int]:
        """The terms along the row that this pass can compute, and that are stored or that a later one takes."""
        later = (term for index, term in enumerate(self._terms) if self._before[index] > number)
        used = {*self._outputs.values(), *(argument for term in later for argument in term.arguments)}
        return [index for index in sorted(used - self._per_row) if self._before[index] == number]

    def _for_each_vec4(self, body: Callable[[Vec4Code], None]) -> None:
        code, place = self._code, self._place
        index = code.value("s32", "mov.s32", place.lane)

        def iteration() -> None:
            cursors = [code.value("s32", "mov.s32", cursor) for cursor in self._cursors]
            code.walk(1, index, cursors)
            body(Vec4Code(code, cursors, self._row.scalars))
            code.emit(f"add.s32 {index}, {index}, {THREADS};")

        if self._in_registers:
            iteration()
        else:
            code.loop(place.vec4s, iteration)

    def _add_cells(self, totals: Mapping[int, str], vec4: Vec4Code, values: Mapping[int, Sequence[str]]) -> None:
        for index, total in totals.items():
            kind, (first, *others) = KINDS[self._terms[index].dtype], values[self._terms[index].arguments[0]]
            cells = [
                self._code.value(kind, f"selp.{kind}", value, self._identity(index), vec4.exists(lane))
                for lane, value in zip(range(1, VEC4), others, strict=True)
            ]
            self._add(index, total, reduce(partial(self._combined, index), cells, first))

    def _share(self, index: int, total: str) -> None:
        """Combine the parts of the row's threads: within each warp, and then those of its warps."""
        code, place, kind = self._code, self._place, KINDS[self._terms[index].dtype]
        self._butterfly(index, total, code.value("s32", "min.s32", place.lane_bits, _WARP_BITS))
        warp_bits = code.value("s32", "sub.s32", place.lane_bits, _WARP_BITS)
        with code.only_if(code.value("pred", "setp.gt.s32", warp_bits, 0)):
            cells = code.value("s32", "add.s32", place.exchanged, 8 * _WARPS * (self._totals_before(index) % 2))
            warp = code.value("s32", "shr.s32", code.value("s32", "mov.u32", "%tid.x"), _WARP_BITS)
            lane = code.value("s32", "and.b32", place.lane, WARP - 1)
            own = code.value("s32", "mad.lo.s32", warp, 8, cells)
            code.emit(
                f"@{code.value('pred', 'setp.eq.s32', lane, 0)} st.shared.{kind} [{own}], {total};", "bar.sync 0;"
            )
            # Neighbouring lanes take the cells of the row's warps, whose numbers differ only in their low bits.
            low_bits = code.value("s32", "sub.s32", code.value("s32", "shl.b32", 1, warp_bits), 1)
            other = code.value("s32", "xor.b32", warp, code.value("s32", "and.b32", lane, low_bits))
            code.emit(f"ld.shared.{kind} {total}, [{code.value('s32', 'mad.lo.s32', other, 8, cells)}];")
            self._butterfly(index, total, warp_bits)

    def _totals_before(self, index: int) -> int:
        return sorted(self._totals, key=self._before.__getitem__).index(index)

    def _butterfly(self, index: int, total: str, rounds: str) -> None:
        code = self._code
        distance = code.value("s32", "mov.s32", 1)

        def exchange() -> None:
            self._add(index, total, self._shuffled(total, self._terms[index].dtype, distance))
            code.emit(f"shl.b32 {distance}, {distance}, 1;")

        code.loop(rounds, exchange)

    def _shuffled(self, value: str, dtype: DType, distance: str) -> str:
        code, kind = self._code, KINDS[dtype]

        def word(own: str, kind: str = "b32") -> str:
            return code.value(kind, "shfl.sync.bfly.b32", own, distance, WARP - 1, -1)

        if dtype.itemsize == 4:
            return word(value, kind)
        low, high = code.register("b32"), code.register("b32")
        code.emit(f"mov.b64 {{{low}, {high}}}, {value};")
        return code.value(kind, "mov.b64", f"{{{word(low)}, {word(high)}}}")

    def _identity(self, index: int) -> str:
        operation, dtype = self._terms[index][:2]
        value = immediate(row_combine(operation).identity(dtype), dtype)
        return self._code.value(KINDS[dtype], f"mov.{KINDS[dtype]}", value)

    def _combined(self, index: int, a: str, b: str) -> str:
        operation, dtype = self._terms[index][:2]
        return self._code.combined(row_combine(operation), dtype, a, b)

    def _add(self, index: int, total: str, value: str) -> None:
        self._code.move(KINDS[self._terms[index].dtype], [total], [self._combined(index, total, value)])
