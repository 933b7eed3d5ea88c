"""The operations of ``expr.py``, on vectors. A bool is a vector of bits."""

import operator
from collections.abc import Callable
from functools import partial

from tapegraph.opcodes.dtypes import BFLOAT16, BOOL, FLOATS, DType
from tapegraph.opcodes.primitives.formula import Term
from tapegraph.opcodes.primitives.nodes import ReduceOp
from tapegraph.runtime.cpu.vector.emitter import BFLOAT, FLAG, FLOAT, INT, Value, bytes_of, stored_type
from tapegraph.runtime.cpu.vector.functions import FLOAT32_FUNCTIONS

_INSTRUCTIONS: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": operator.neg,
    "abs": operator.abs,
    "sqrt": lambda x: x.intrinsic("sqrt"),
    "floor": lambda x: x.intrinsic("floor"),
    "shift_left": operator.lshift,
    "shift_right": operator.rshift,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "lt": operator.lt,
    "le": operator.le,
    "eq": Value.equals,
    "ne": Value.differs,
    "where": Value.choose,
    "pair": lambda low, high: low.convert("zext", INT) | high.convert("zext", INT) << 16,
}


def operate(term: Term, arguments: list[Value], active: Value | None) -> Value:
    """Emit one operation. Only the first ``active`` lanes have a meaning. With None, all lanes hold the same."""
    first, emit = arguments[0], arguments[0].emit

    def on_scalars(function: Callable[..., Value]) -> Value:
        if active is None:
            return function(*(argument.lane(0) for argument in arguments)).splat(first.type.count)
        return emit.lane_by_lane(active, first.type, lambda _, *scalars: function(*scalars), *arguments)

    if term.operation in _INSTRUCTIONS:
        return _INSTRUCTIONS[term.operation](*arguments)
    if term.operation == "cast":
        return cast(first, term.dtype)
    if term.operation == "quotient":
        return on_scalars(lambda a, b: a / b.at_least(1))  # A divisor of 0 would kill the process.
    scalar = first.type.element
    if scalar == FLOAT and term.operation in FLOAT32_FUNCTIONS:
        return FLOAT32_FUNCTIONS[term.operation](first)
    in_libm = term.operation + ("f" if scalar == FLOAT else "")
    return on_scalars(partial(emit.call, in_libm, scalar))


def fixed_value(term: Term, constants: Value, lanes: int) -> Value:
    """A constant, from the table of words, or a literal."""
    scalar = stored_type(term.dtype)
    if term.operation == "constant":
        return constants.word(term.slot, scalar).splat(lanes)
    number = int(term.literal) if term.dtype == BOOL else term.dtype.type(term.literal).item()
    return constants.emit.constant(scalar, number).splat(lanes)


def cast(value: Value, dtype: DType) -> Value:
    source, target = value.type.element, stored_type(dtype)
    if dtype == BOOL:
        return value.differs(0)
    if dtype == BFLOAT16:
        return value.convert("fptrunc", BFLOAT).convert("bitcast", target)
    if source == FLAG:
        return value.convert("uitofp" if dtype in FLOATS else "zext", target)
    if value.is_float != (dtype in FLOATS):
        return value.convert("fptosi" if value.is_float else "sitofp", target)
    widen, narrow = ("fpext", "fptrunc") if value.is_float else ("sext", "trunc")
    return value.convert(widen if bytes_of(source) < dtype.itemsize else narrow, target)


def combined(combine: ReduceOp, total: Value, value: Value) -> Value:
    if combine is ReduceOp.SUM:
        return total + value
    if combine is ReduceOp.LAST:
        return value
    wins = value > total if combine is ReduceOp.MAX else value < total
    return (wins | value.differs(value)).choose(value, total)


def combined_lanes(combine: ReduceOp, total: Value) -> Value:
    """Combine all lanes, into a vector of one."""
    while half := total.type.count // 2:
        total = combined(combine, total.shuffle(total, range(half)), total.shuffle(total, range(half, 2 * half)))
    return total
