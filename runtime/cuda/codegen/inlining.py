"""Makes a whole kernel's PTX: a template whose placeholders (see ``intrinsics.py``) are replaced by generated code.

Numba takes seconds for a template. This way a new formula costs only the assembler's milliseconds.
"""

import re
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain

from tapegraph.opcodes.dtypes import DType
from tapegraph.runtime.cuda.codegen.formula_code import HotVec4Code, Scope, SlotCode, Vec4Code
from tapegraph.runtime.cuda.codegen.operations import KINDS, LIBRARY, immediate
from tapegraph.runtime.cuda.codegen.row_code import RowCode, RowPlace
from tapegraph.runtime.cuda.codegen.totals import merged
from tapegraph.runtime.cuda.specs import VEC4, Kernel

_PLACEHOLDER = re.compile(r"// placeholder (\w+) (\d+):(.*)=(.*)")
_LIBRARY_USE = re.compile(r"// library (\w+) (\S+) = (.*)")
ENTRY = re.compile(r"\.visible \.entry (\w+)\((.*?)\s*\)(.*?)\{", re.DOTALL)
# A module's tables, prototypes and functions, each from the start of a line.
DEFINITION = re.compile(r"^\.global .*?;|^(?:\.visible )?\.func .*?^[;}]", re.DOTALL | re.MULTILINE)


def inline_formulas(kernel: Kernel, template: str, library: Callable[[str, DType], str], in_table: bool) -> str:
    """``library`` gives the PTX module of one maths function. With ``in_table``, it is a member for ``joining``."""
    entry = ENTRY.search(template)
    assert entry is not None
    if not kernel.slots:
        return _without_commons(template).replace(entry[1], kernel.name)
    placeholders = _Placeholders(kernel, in_table)
    terms = [term for slot in kernel.slots for term in slot.formula.terms]
    modules = [library(*call) for call in dict.fromkeys(term[:2] for term in terms if term.operation in LIBRARY)]
    # Sine and cosine bring the same helpers.
    definitions = dict.fromkeys(text for module in modules for text in DEFINITION.findall(module))
    functions = "\n".join(text for text in definitions if text.startswith(".visible"))
    own = "" if in_table else f",\n.param .align 8 .b8 arguments[{sum(slot.nbytes for slot in kernel.slots)}]"
    parts = [
        _without_commons(template[: entry.start()]),
        *(text for text in definitions if not text.startswith(".visible")),
        f".visible .entry {entry[1]}({entry[2]}{own}\n){entry[3]}{{",
        f".reg .s32 %item<{kernel.slots[0].cursors}>;",
        _LIBRARY_USE.sub(partial(_pasted, functions), _PLACEHOLDER.sub(placeholders.expand, template[entry.end() :])),
    ]
    return "\n".join(parts).replace(entry[1], kernel.name)


def _without_commons(ptx: str) -> str:
    return re.sub(r"^\.common .*", "", ptx, flags=re.MULTILINE)


def _pasted(functions: str, use: re.Match[str]) -> str:
    """A function's body on the caller's registers. The assembler would not inline a call."""
    name, result, arguments = use[1], use[2], use[3].split()
    start = functions.index("\n{", functions.index(f" {name}("))
    body = functions[start : functions.index("\n}", start)]
    for index, argument in enumerate(arguments):
        body = re.sub(rf"ld\.param(\S+\s+\S+) \[{name}_param_{index}\]", rf"mov\1 {argument}", body)
    body = re.sub(r"st\.param(\S+)\s+\[func_retval0\+0\]", rf"mov\1 {result}", body)
    return body.replace("ret;", "bra $returned;") + "\n$returned:\n}"


class _Placeholders:
    """Each placeholder reads all of its inputs before it writes an output, as the two may share a register."""

    def __init__(self, kernel: Kernel, in_table: bool) -> None:
        self._kernel, self._in_table = kernel, in_table

    def expand(self, placeholder: re.Match[str]) -> str:
        number = int(placeholder[2])
        slots = self._kernel.slots
        code = SlotCode(slots[number], sum(slot.nbytes for slot in slots[:number]), self._in_table)
        getattr(self, placeholder[1])(code, placeholder[3].split(), *placeholder[4].split())
        return str(code)

    def locate(self, code: SlotCode, outputs: Sequence[str], index: str) -> None:
        cursors = code.starts()[: len(outputs)]
        code.walk(0, index, cursors)
        code.move("s32", outputs, cursors)

    def advance(self, code: SlotCode, outputs: Sequence[str], index: str) -> None:
        cursors = [code.value("s32", "mov.s32", 0) for _ in outputs]
        code.walk(1, index, cursors)
        code.move("s32", outputs, cursors)

    def select_item(self, code: SlotCode, _: Sequence[str], index: str) -> None:
        self.locate(code, [f"%item{cursor}" for cursor in range(code.slot.cursors)], index)

    def evaluate(self, code: SlotCode, outputs: Sequence[str], index: str) -> None:
        cursors = self._item(code)
        code.walk(1, index, cursors)
        self.identity(code, outputs)
        code.skip_outside_bounds(cursors, "$outside")
        vec4 = Vec4Code(code, cursors)
        for cell, (output, value) in enumerate(zip(outputs, chain(*vec4.evaluate()), strict=True)):
            code.emit(f"@{vec4.exists(cell % VEC4)} mov.{KINDS[self._dtype]} {output}, {value};")
        code.emit("$outside:")

    def score(self, code: SlotCode, outputs: Sequence[str], exists: str, row: str, index: str, *core: str) -> None:
        kind, results = KINDS[self._dtype], [code.register(KINDS[self._dtype]) for _ in outputs]
        self.identity(code, results[:VEC4])
        code.move(kind, results[VEC4:], [immediate(0, self._dtype)] * VEC4)
        with code.only_if(code.value("pred", "setp.ne.s32", exists, 0)):
            cursors = self._item(code)
            code.walk(1, row, cursors)
            code.walk(2, index, cursors)
            vec4 = HotVec4Code(code, cursors)
            for number, (result, value) in enumerate(zip(results, chain(*vec4.evaluate(core)), strict=True)):
                code.emit(f"@{vec4.exists(number % VEC4)} mov.{kind} {result}, {value};")
        code.move(kind, outputs, results)

    def apply_epilogue(self, code: SlotCode, _: Sequence[str], index: str, *core: str) -> None:
        cursors = code.starts()
        code.walk(0, index, cursors)
        vec4 = Vec4Code(code, cursors)
        for view, values in zip(code.slot.outputs, vec4.evaluate(core), strict=True):
            vec4.store(view, values)

    def apply_rows(self, code: SlotCode, _: Sequence[str], *place: str) -> None:
        RowCode(code, RowPlace(*place), in_registers=self._kernel.template.name == "rows").emit()

    def identity(self, code: Scope, outputs: Sequence[str]) -> None:
        assert self._kernel.combine is not None
        value = immediate(self._kernel.combine.identity(self._dtype), self._dtype)
        code.move(KINDS[self._dtype], outputs, [value] * len(outputs))

    def combine(self, code: Scope, outputs: Sequence[str], a: str, b: str) -> None:
        code.move(KINDS[self._dtype], outputs, [code.combined(self._kernel.combine, self._dtype, a, b)])

    def merge(self, code: Scope, outputs: Sequence[str], *both: str) -> None:
        a, b = both[: len(outputs)], both[len(outputs) :]
        lanes = [merged(code, self._kernel, a[lane::VEC4], b[lane::VEC4]) for lane in range(VEC4)]
        code.move(KINDS[self._dtype], outputs, list(chain(*zip(*lanes, strict=True))))

    def fold(self, code: Scope, outputs: Sequence[str], *totals: str) -> None:
        halves = [merged(code, self._kernel, totals[lane::VEC4], totals[lane + 1 :: VEC4]) for lane in (0, 2)]
        whole = merged(code, self._kernel, *halves)
        code.move(KINDS[self._dtype], outputs, [total for total in whole for _ in range(VEC4)])

    def _item(self, code: SlotCode) -> list[str]:
        """A copy of the cursors that ``select_item`` left."""
        return [code.value("s32", "mov.s32", f"%item{cursor}") for cursor in range(code.slot.cursors)]

    @property
    def _dtype(self) -> DType:
        assert self._kernel.template.dtype is not None
        return self._kernel.template.dtype
