"""The PTX that merges the running totals of each kind of reduction."""

from collections.abc import Sequence

from tapegraph.opcodes.dtypes import FLOAT32, DType
from tapegraph.runtime.cuda.codegen.formula_code import Scope
from tapegraph.runtime.cuda.codegen.operations import KINDS, immediate
from tapegraph.runtime.cuda.specs import Kernel


def merged(code: Scope, kernel: Kernel, a: Sequence[str], b: Sequence[str]) -> list[str]:
    """The totals of two sets of terms, from those of each."""
    dtype = kernel.template.dtype
    assert dtype is not None
    if kernel.template.name == "moments":
        return _merged_moments(code, dtype, a, b)
    return [code.combined(kernel.combine, dtype, *pair) for pair in zip(a, b, strict=True)]


def _merged_moments(code: Scope, dtype: DType, a: Sequence[str], b: Sequence[str]) -> list[str]:
    """Welford's update, in Chan's form for two sets. It adds only squares, so nothing cancels. A set may be empty."""
    kind, one = KINDS[dtype], immediate(1, dtype)

    def apply(operation: str, *operands: str) -> str:
        return code.value(kind, f"{operation}.rn.{kind}", *operands)

    total, squares, count = (apply("add", *pair) for pair in zip(a[:3], b[:3], strict=True))
    (a_count, a_mean), (b_count, b_mean) = a[2:], b[2:]
    divisor = code.value(kind, f"selp.{kind}", one, count, code.value("pred", f"setp.lt.{kind}", count, one))
    # One instruction, which errs by at most a unit in the last place. A division would take longer than the load.
    reciprocal = code.value(kind, "rcp.approx.ftz.f32" if dtype == FLOAT32 else "rcp.rn.f64", divisor)
    gap = apply("sub", b_mean, a_mean)
    step = apply("mul", gap, apply("mul", b_count, reciprocal))
    return [total, apply("fma", step, apply("mul", gap, a_count), squares), count, apply("add", a_mean, step)]
