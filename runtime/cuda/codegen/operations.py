"""The PTX for one operation of a formula. A bool is a predicate; every other type has a register of its own width."""

from collections.abc import Sequence

from tapegraph.opcodes.dtypes import BOOL, FLOAT32, FLOAT64, FLOATS, INT32, INT64, DType, scalar_bytes

KINDS = {FLOAT32: "f32", FLOAT64: "f64", INT32: "s32", INT64: "s64", BOOL: "pred"}
# The operations that come from NVIDIA's maths library. Their code is inlined where a comment asks for it.
LIBRARY = ("pow", "exp", "expm1", "log", "log1p", "tanh", "erf", "sin", "cos")

# Naming the rounding keeps the assembler from fusing, so a value is the same in every kernel that computes it.
_FLOAT = {"add": "add.rn", "sub": "sub.rn", "mul": "mul.rn", "div": "div.rn", "sqrt": "sqrt.rn"}
_INTEGER = {"mul": "mul.lo", "quotient": "div"}
# NaN is unequal to everything.
_FLOAT_COMPARISONS = {"lt": "lt", "le": "le", "eq": "eq", "ne": "neu"}


def library_name(operation: str, dtype: DType) -> str:
    return f"tapegraph_{operation}_{KINDS[dtype]}"


def immediate(value: float, dtype: DType) -> str:
    raw = scalar_bytes(value, dtype)
    if dtype in FLOATS:
        return ("0f" if dtype == FLOAT32 else "0d") + raw[::-1].hex().upper()
    return str(int.from_bytes(raw, "little", signed=True))


def operation_code(operation: str, dtype: DType, out: str, arguments: Sequence[str], source: DType) -> list[str]:
    """``dtype`` is the result's type, and ``source`` the last argument's."""
    kind, bits, listed = KINDS[source], 8 * source.itemsize, ", ".join(arguments)
    if operation in LIBRARY:
        return [f"// library {library_name(operation, dtype)} {out} = {' '.join(arguments)}"]
    if operation == "cast":
        return [cast_code(out, dtype, arguments[0], source)]
    if source == BOOL:
        return _logic(operation, out, arguments)
    match operation:
        case "where":
            return [f"selp.{kind} {out}, {arguments[1]}, {arguments[2]}, {arguments[0]};"]
        case "lt" | "le" | "eq" | "ne":
            return [f"setp.{_FLOAT_COMPARISONS[operation] if source in FLOATS else operation}.{kind} {out}, {listed};"]
        case "and" | "or" | "xor":
            return [f"{operation}.b{bits} {out}, {listed};"]
        case "quotient" if source == INT64:
            return _wide_quotient(out, *arguments)
        case "floor":
            return [f"cvt.rmi.{kind}.{kind} {out}, {listed};"]
        case "shift_left" | "shift_right":
            shift = f"shl.b{bits}" if operation == "shift_left" else f"shr.{kind}"
            return [f"cvt.u32.u{bits} %word, {arguments[1]};", f"{shift} {out}, {arguments[0]}, %word;"]
    return [f"{(_FLOAT if source in FLOATS else _INTEGER).get(operation, operation)}.{kind} {out}, {listed};"]


def cast_code(out: str, dtype: DType, value: str, source: DType) -> str:
    kind = KINDS[dtype]
    if dtype == source:
        return f"mov.{kind} {out}, {value};"
    if source == BOOL:
        return f"selp.{kind} {out}, {immediate(1, dtype)}, {immediate(0, dtype)}, {value};"
    if dtype == BOOL:
        return operation_code("ne", BOOL, out, [value, immediate(0, source)], source)[0]
    to_float = "" if source == FLOAT32 else ".rn"
    to_integer = ".rzi" if source in FLOATS else ""
    return f"cvt{to_float if dtype in FLOATS else to_integer}.{kind}.{KINDS[source]} {out}, {value};"


def _wide_quotient(out: str, dividend: str, divisor: str) -> list[str]:
    """Divide in 32 bits where the values fit. A 64-bit division is a long subroutine, and indices never need it."""
    return [
        "{ .reg .b32 %dividend, %divisor; .reg .pred %wide;",
        f"or.b64 {out}, {dividend}, {divisor};",
        f"setp.gt.u64 %wide, {out}, {2**32 - 1};",
        f"cvt.u32.u64 %dividend, {dividend};",
        f"cvt.u32.u64 %divisor, {divisor};",
        "div.u32 %dividend, %dividend, %divisor;",
        f"cvt.u64.u32 {out}, %dividend;",
        f"@%wide div.u64 {out}, {dividend}, {divisor};",
        "}",
    ]


def _logic(operation: str, out: str, arguments: Sequence[str]) -> list[str]:
    if operation == "where":
        condition, chosen, otherwise = arguments
        differences = f"xor.pred {out}, {chosen}, {otherwise};"
        return [differences, f"and.pred {out}, {out}, {condition};", f"xor.pred {out}, {out}, {otherwise};"]
    code = [f"{'xor' if operation in ('eq', 'ne') else operation}.pred {out}, {', '.join(arguments)};"]
    return [*code, f"not.pred {out}, {out};"] if operation == "eq" else code
