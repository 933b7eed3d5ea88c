"""Generates the PTX of a slot: walks, loads, the formula on a vec4, and stores.

Only types, operation names and our own literals reach the text. Whatever came from a tape is an argument.
"""

from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager

from tapegraph.opcodes.dtypes import BOOL, INT32, DType
from tapegraph.opcodes.primitives.formula import VIEW_OPERATIONS, Term
from tapegraph.opcodes.primitives.nodes import ReduceOp
from tapegraph.runtime.cuda.codegen.operations import KINDS, LIBRARY, cast_code, immediate, operation_code
from tapegraph.runtime.cuda.specs import VEC4, FormulaSlot

# A longer formula loops over the vec4: four copies would gain little and take long to assemble.
MAX_UNROLLED_TERMS = 16
_LEAVES = ("load", "iota", "core", "constant", "literal")


class Scope:
    """One braced block of PTX. Its registers and labels are its own."""

    def __init__(self) -> None:
        self._declarations = [".reg .b32 %word;"]
        self._code: list[str] = []

    def register(self, kind: str) -> str:
        name = f"%v{len(self._declarations)}_"
        self._declarations.append(f".reg .{kind} {name};")
        return name

    def emit(self, *lines: str) -> None:
        self._code += lines

    def value(self, kind: str, instruction: str, *operands: object) -> str:
        """A new register that the instruction sets."""
        out = self.register(kind)
        self.emit(f"{instruction} {out}, {', '.join(map(str, operands))};")
        return out

    def apply(self, operation: str, dtype: DType, arguments: Sequence[str], source: DType) -> str:
        out = self.register(KINDS[dtype])
        self.emit(*operation_code(operation, dtype, out, arguments, source))
        return out

    def combined(self, combine: ReduceOp | None, dtype: DType, a: str, b: str) -> str:
        if combine is ReduceOp.SUM:
            return self.apply("add", dtype, [a, b], dtype)
        if combine is ReduceOp.LAST:
            return b
        wins = self.apply("lt", BOOL, [b, a] if combine is ReduceOp.MAX else [a, b], dtype)
        wins = self.apply("or", BOOL, [wins, self.apply("ne", BOOL, [a, a], dtype)], BOOL)
        return self.apply("where", dtype, [wins, a, b], dtype)

    def move(self, kind: str, targets: Sequence[str], sources: Sequence[str]) -> None:
        self.emit(*(f"mov.{kind} {target}, {source};" for target, source in zip(targets, sources, strict=True)))

    def loop(self, iterations: object, body: Callable[[], None]) -> None:
        """Emit a loop that runs at least once."""
        left = self.value("s32", "mov.s32", iterations)
        label = f"$again{len(self._code)}"
        self.emit(f"{label}:", '.pragma "nounroll";')
        body()
        self.emit(f"sub.s32 {left}, {left}, 1;")
        self.emit(f"@{self.value('pred', 'setp.gt.s32', left, 0)} bra {label};")

    @contextmanager
    def only_if(self, condition: str) -> Iterator[None]:
        """Threads whose predicate is false skip what is emitted inside."""
        label = f"$skip{len(self._code)}"
        self.emit(f"@!{condition} bra {label};")
        yield
        self.emit(f"{label}:")

    def __str__(self) -> str:
        return "\n".join(["{", *self._declarations, *self._code, "}"])


def _stored_kind(dtype: DType) -> str:
    """The PTX type of a loaded value. Between memory and the formula, a bool is a word."""
    return "s32" if dtype == BOOL else KINDS[dtype]


class SlotCode(Scope):
    """The slot's arguments lie ``offset`` bytes into the kernel's parameter, or into a table in global memory."""

    def __init__(self, slot: FormulaSlot, offset: int, in_table: bool) -> None:
        super().__init__()
        self.slot, self._offset = slot, offset
        self._space, self._base = ("global.nc", "%table") if in_table else ("param", "arguments")

    def argument(self, kind: str, at: int, base: str | None = None) -> str:
        return self.value(kind, f"ld.{self._space}.{kind}", f"[{base or self._base}+{self._offset + at}]")

    def starts(self) -> list[str]:
        return [self.argument("s32", self.slot.cursor_at(cursor)) for cursor in range(self.slot.cursors)]

    def walk(self, walk: int, index: str, cursors: Sequence[str]) -> None:
        """Add the walk's strides to the cursors."""
        at = self.slot.walk_at(walk)
        rest, base = self.value("u32", "mov.u32", index), self.value("u64", "mov.u64", self._base)

        def axis() -> None:
            words = range(at + 4, at + 16 + 4 * len(cursors), 4)
            size, multiplier, shift, *strides = (self.argument("s32", word, base) for word in words)
            high = self.value("u32", "mul.hi.u32", rest, multiplier)
            quotient = self.value("u32", "shr.u32", self.value("u32", "add.u32", high, rest), shift)
            digit = self.value("s32", "sub.s32", rest, self.value("s32", "mul.lo.s32", quotient, size))
            for cursor, stride in zip(cursors, strides, strict=True):
                self.emit(f"mad.lo.s32 {cursor}, {digit}, {stride}, {cursor};")
            self.emit(f"mov.u32 {rest}, {quotient};", f"add.u64 {base}, {base}, {self.slot.axis_bytes};")

        self.loop(self.argument("s32", at), axis)

    def skip_outside_bounds(self, cursors: Sequence[str], label: str) -> None:
        for cursor in range(self.slot.views, self.slot.views + self.slot.bounds):
            limit = self.argument("u32", self.slot.cursor_at(cursor) + 8)
            self.emit(f"@{self.value('pred', 'setp.ge.u32', cursors[cursor], limit)} bra {label};")


class Vec4Code:
    """The formula at the vec4 where the cursors point.

    A vec4 that the row's end cuts short repeats its last cell, so that every lane reads and computes safely.
    ``scalars`` has the registers of terms that are known already, and are the same in every lane.
    """

    def __init__(self, code: SlotCode, cursors: Sequence[str], scalars: Mapping[int, str] | None = None) -> None:
        self._code, self._slot, self._cursors = code, code.slot, cursors
        self._terms, self.scalars = code.slot.formula.terms, dict(scalars or {})
        self._cells = code.value("s32", "min.s32", cursors[-1], VEC4)
        last = code.value("s32", "sub.s32", self._cells, 1)
        self._lanes = [code.value("s32", "min.s32", last, lane) for lane in range(1, VEC4)]

    def exists(self, lane: int) -> str:
        return self._code.value("pred", "setp.gt.s32", self._cells, lane)

    def evaluate(self, core: Sequence[str] = ()) -> list[list[str]]:
        """Emit the formula, and return each result's four registers. ``core`` has four for each core term's slot."""
        return self.compute(self._slot.formula.results, {}, core)

    def compute(
        self, wanted: Sequence[int], held: Mapping[int, Sequence[str]], core: Sequence[str] = ()
    ) -> list[list[str]]:
        """The four registers of each wanted term. ``held`` has those of terms that need not be computed again."""
        code, terms = self._code, self._terms
        needed = self._needed(wanted, held)
        fresh = [index for index in needed if index not in held]
        vec4s = {index: self._copy(index, held[index]) for index in needed if index in held}
        vec4s |= {index: vec4 for index in fresh if (vec4 := self._leaf_vec4(terms[index], core))}
        self.scalars |= {index: value for index in fresh if (value := self._scalar(terms[index]))}

        def lane(number: int) -> list[str]:
            values = dict(self.scalars)
            for index in needed:
                own = vec4s[index][number] if index in vec4s else ""
                if index in held:
                    values[index] = self._unpacked(own, terms[index].dtype)
                elif index not in values:
                    values[index] = self._term(terms[index], own, values)
            return [self._packed(values[index], terms[index].dtype) for index in wanted]

        if self._unrolls([terms[index].operation for index in fresh if terms[index].operation not in _LEAVES]):
            return [list(vec4) for vec4 in zip(*map(lane, range(VEC4)), strict=True)]

        # Registers cannot be indexed, so each iteration takes lane 0 and shifts the others down.
        kinds = [_stored_kind(terms[index].dtype) for index in wanted]
        results = [self._blank(kind) for kind in kinds]

        def iteration() -> None:
            for kind, vec4, value in zip(kinds, results, lane(0), strict=True):
                code.move(kind, vec4, [*vec4[1:], value])
            for index, vec4 in vec4s.items():
                kind = _stored_kind(terms[index].dtype) if index in held else self._vec4_kind(terms[index])
                code.move(kind, vec4[:-1], vec4[1:])

        code.loop(VEC4, iteration)
        return results

    def compute_scalar(self, index: int) -> None:
        """Add a term to ``scalars``, where its arguments are. If it has a view, that must not move inside a vec4."""
        term = self._terms[index]
        own = self._cursors[term.slot] if term.operation in VIEW_OPERATIONS else ""
        own = self._load(term, own) if term.operation == "load" else own
        self.scalars[index] = self._scalar(term) or self._term(term, own, self.scalars)

    def store(self, view: int, vec4: Sequence[str]) -> None:
        dtype = self._terms[self._slot.outputs[view]].dtype
        self._access(view, dtype, vec4, "st.global{kind} [{address}], {value};")

    def store_scalar(self, view: int) -> None:
        index = self._slot.outputs[view]
        dtype = self._terms[index].dtype
        address, value = self._address(view, dtype, self._cursors[view]), self._packed(self.scalars[index], dtype)
        self._code.emit(f"st.global.{_memory_kind(dtype)} [{address}], {value};")

    def _unrolls(self, work: Sequence[str]) -> bool:
        return len(work) <= MAX_UNROLLED_TERMS and not set(work) & {*LIBRARY, "div", "sqrt", "quotient"}

    def _blank(self, kind: str) -> list[str]:
        return [self._code.register(kind) for _ in range(VEC4)]

    def _needed(self, wanted: Sequence[int], held: Container[int]) -> list[int]:
        """The wanted terms in order, with all that they take back to the held ones, but for the scalars."""
        needed = set(wanted)
        for index in reversed(range(len(self._terms))):
            if index in needed and index not in held and index not in self.scalars:
                needed.update(self._terms[index].arguments)
        return sorted(needed - self.scalars.keys())

    def _copy(self, index: int, vec4: Sequence[str]) -> list[str]:
        kind = _stored_kind(self._terms[index].dtype)
        return [self._code.value(kind, f"mov.{kind}", value) for value in vec4]

    def _vec4_kind(self, term: Term) -> str:
        return "s32" if term.operation in ("iota", "gather") else _stored_kind(term.dtype)

    def _leaf_vec4(self, term: Term, core: Sequence[str]) -> list[str]:
        """A leaf's four registers, if it differs between lanes. For a gather they hold its origins."""
        kind = self._vec4_kind(term)
        if term.operation == "load":
            vec4 = self._blank(kind)
            self._access(term.slot, term.dtype, vec4, "ld.global{kind} {value}, [{address}];")
            return vec4
        if term.operation in ("iota", "gather"):
            return [self._code.value(kind, f"mov.{kind}", offset) for offset in self._offsets(term.slot)]
        if term.operation != "core":
            return []
        # A reduction with several totals gives a vec4 of each, and the term's slot says which it takes.
        core = core[VEC4 * term.slot :]
        vec4 = [self._code.value(kind, f"mov.{kind}", core[0])]
        for lane in range(1, VEC4):
            vec4.append(self._code.value(kind, f"selp.{kind}", core[lane], vec4[-1], self.exists(lane)))
        return vec4

    def _scalar(self, term: Term) -> str | None:
        kind = _stored_kind(term.dtype)
        if term.operation == "constant":
            return self._unpacked(self._code.argument(kind, self._slot.constant_at(term.slot)), term.dtype)
        if term.operation == "literal":
            return self._unpacked(
                self._code.value(kind, f"mov.{kind}", immediate(term.literal, term.dtype)), term.dtype
            )
        return None

    def _unpacked(self, stored: str, dtype: DType) -> str:
        return self._code.apply("cast", BOOL, [stored], INT32) if dtype == BOOL else stored

    def _packed(self, value: str, dtype: DType) -> str:
        return self._code.apply("cast", INT32, [value], BOOL) if dtype == BOOL else value

    def _term(self, term: Term, own: str, values: Mapping[int, str]) -> str:
        """One lane's value. ``own`` is that lane of the term's ``_leaf_vec4``, if it has one."""
        code, arguments = self._code, [values[argument] for argument in term.arguments]
        if term.operation == "iota":
            position = code.register(KINDS[term.dtype])
            code.emit(cast_code(position, term.dtype, own, INT32))
            return position
        if term.operation == "gather":
            own = self._load(term, code.value("s32", "add.s32", own, code.value("s32", "cvt.s32.s64", *arguments)))
        if own:
            return self._unpacked(own, term.dtype)
        return code.apply(term.operation, term.dtype, arguments, self._terms[term.arguments[-1]].dtype)

    def _load(self, term: Term, offset: str) -> str:
        address = self._address(term.slot, term.dtype, offset)
        return self._code.value(_stored_kind(term.dtype), f"ld.global.{_memory_kind(term.dtype)}", f"[{address}]")

    def _address(self, view: int, dtype: DType, offset: str) -> str:
        base = self._code.argument("u64", self._slot.address_at(view))
        return self._code.value("u64", "mad.wide.s32", offset, dtype.itemsize, base)

    def _offsets(self, view: int) -> list[str]:
        first, stride = self._cursors[view], self._code.argument("s32", self._slot.cursor_at(view) + 4)
        return [first, *(self._code.value("s32", "mad.lo.s32", lane, stride, first) for lane in self._lanes)]

    def _access(self, view: int, dtype: DType, vec4: Sequence[str], template: str) -> None:
        """Load or store a vec4: 128 bits at a time where the view allows it, else element by element."""
        code, kind, size = self._code, _memory_kind(dtype), dtype.itemsize
        base = code.argument("u64", self._slot.address_at(view))
        vector = code.value("pred", "setp.gt.s32", self._cells, code.argument("s32", self._slot.cursor_at(view) + 8))
        addresses = [code.value("u64", "mad.wide.s32", offset, size, base) for offset in self._offsets(view)]
        width = min(VEC4, 16 // size)
        for lane in range(0, VEC4, width):
            address, values = f"{addresses[0]}+{lane * size}", "{" + ", ".join(vec4[lane : lane + width]) + "}"
            code.emit(f"@{vector} " + template.format(kind=f".v{width}.{kind}", address=address, value=values))
        for address, value in zip(addresses, vec4, strict=True):
            code.emit(f"@!{vector} " + template.format(kind=f".{kind}", address=address, value=value))


class HotVec4Code(Vec4Code):
    """For a kernel that is bound by arithmetic, where a loop over the vec4 would cost as much as an exponential."""

    def _unrolls(self, work: Sequence[str]) -> bool:
        return len(work) <= MAX_UNROLLED_TERMS

    def _blank(self, kind: str) -> list[str]:
        """Zeros: a register that is only set under predicates would stay alive all through the kernel's loop."""
        return [self._code.value(kind, f"mov.b{kind[1:]}", 0) for _ in range(VEC4)]


def _memory_kind(dtype: DType) -> str:
    return "u8" if dtype == BOOL else KINDS[dtype]
