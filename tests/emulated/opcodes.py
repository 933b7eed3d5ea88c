"""What a PTX opcode with its modifiers means to machine.c. One that is not known here is an error."""

import re
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple


def _enumerations():
    names = {}
    for members in re.findall(r"^enum \w+ \{(.*?)\}", Path(__file__).with_name("machine.c").read_text(), re.S | re.M):
        for position, (name, value) in enumerate(re.findall(r"(\w+)(?: = (\d+))?", members)):
            names[name] = int(value or position)
    return SimpleNamespace(**names)


C = _enumerations()

_KINDS = {"u": C.UNSIGNED, "b": C.UNSIGNED, "s": C.SIGNED, "f": C.FLOAT}
_SPACES = {"global": C.GENERIC, "shared": C.SHARED, "local": C.LOCAL, "param": C.PARAM}
_ORDERED = {"lt": C.LESS, "eq": C.EQUAL, "gt": C.GREATER}
_ORDERED |= {"le": C.LESS | C.EQUAL, "ge": C.GREATER | C.EQUAL, "ne": C.LESS | C.GREATER}
_COMPARISONS = _ORDERED | {name + "u": outcomes | C.UNORDERED for name, outcomes in _ORDERED.items()}
_ROUNDINGS = {"rn": C.RN, "rz": C.RZ, "rm": C.RM, "rp": C.RP}
_FLOAT_FLAGS = _ROUNDINGS | {"ftz": 0, "approx": 0}
_CONVERSION_FLAGS = _ROUNDINGS | {name + "i": mode | C.WHOLE for name, mode in _ROUNDINGS.items()} | {"sat": C.SATURATE}

_ANY_WIDTH = {"mov", "and", "or", "xor", "not", "selp"}
_FLOAT = {"add", "sub", "mul", "div", "fma", "neg", "abs", "rcp", "sqrt", "ex2", "copysign"}
_INTEGER = {"add", "sub", "mul.lo", "mul.hi", "mul.wide", "mad.lo", "mad.hi", "mad.wide", "div", "rem", "neg", "abs"}
_INTEGER |= {"min", "max", "shl", "shr", "bfe", "bfi", "clz"}
_EXACTLY = {
    "bra": C.BRA,
    "bra.uni": C.BRA,
    "ret": C.RET,
    "bar.sync": C.BAR,
    "cvta.to.global.u64": C.MOV,
    "cvta.global.u64": C.MOV,
    "shfl.sync.bfly.b32": C.SHFL,
    "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32": C.MMA_TF32,
    "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32": C.MMA_BF16,
    "cvt.rn.bf16x2.f32": C.CVT_BF16X2,
}


class Meaning(NamedTuple):
    """The leading fields of machine.c's ``Instruction``."""

    operation: int
    kind: int = 0
    bits: int = 64
    source_kind: int = 0
    source_bits: int = 64
    mode: int = 0
    count: int = 1


@cache
def meaning_of(opcode):
    """Raises a LookupError or a ValueError for an opcode that the machine does not have."""
    if opcode in _EXACTLY:
        return Meaning(_EXACTLY[opcode])
    name, *modifiers = opcode.split(".")
    typed = [each for each in modifiers if re.fullmatch(r"[ubs](8|16|32|64)|f32|f64|pred", each)]
    flags = [each for each in modifiers if each not in typed]
    types = [(C.UNSIGNED, 1) if each == "pred" else (_KINDS[each[0]], int(each[1:])) for each in typed]
    if name == "cvt":
        target, source = types
        return Meaning(C.CVT, *target, *source, sum(_CONVERSION_FLAGS[flag] for flag in flags))
    ((kind, bits),) = types
    if name in _ANY_WIDTH and not flags:
        return Meaning(getattr(C, name.upper()), kind, bits)
    if name in ("ld", "st") and bits != 16:
        space, *rest = (flag for flag in flags if flag != "nc")
        count = {(): 1, ("v2",): 2, ("v4",): 4}[tuple(rest)]
        return Meaning(getattr(C, name.upper()), kind, bits, mode=_SPACES[space], count=count)
    if bits < 32:
        raise ValueError(opcode)
    if name == "setp":
        (comparison,) = flags
        return Meaning(C.SETP, kind, bits, mode=_COMPARISONS[comparison])
    if kind == C.FLOAT and name in _FLOAT:
        return Meaning(getattr(C, name.upper()), kind, bits, mode=sum(_FLOAT_FLAGS[flag] for flag in flags))
    carries = C.CARRY_IN * (name in ("addc", "subc", "madc")) | C.CARRY_OUT * ("cc" in flags)
    name = ".".join([name.removesuffix("c"), *(flag for flag in flags if flag != "cc")])
    if kind == C.FLOAT or name not in _INTEGER or (carries and (kind, bits) != (C.UNSIGNED, 32)):
        raise ValueError(opcode)
    return Meaning(getattr(C, name.removesuffix(".lo").replace(".", "_").upper()), kind, bits, mode=carries)
