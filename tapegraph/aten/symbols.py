"""PyTorch's symbolic sizes, numbers and conditions, in terms of a tape's named sizes."""

import math
import operator
from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any

import sympy

from tapegraph.opcodes.dtypes import FLOAT64
from tapegraph.opcodes.errors import FormatError
from tapegraph.opcodes.native.conditions import Condition, Relation
from tapegraph.opcodes.sizes import Dim, known_below, larger, scaled, smaller
from tapegraph.ops.choices import maximum, minimum
from tapegraph.ops.creation import full
from tapegraph.ops.functions import exp, log, sqrt
from tapegraph.tensor import Tensor

# By the name of the SymPy class.
_ON_SIZES: dict[str, Callable[..., Any]] = {
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: math.prod(factors),
    "Max": lambda *sizes: reduce(larger, sizes),
    "Min": lambda *sizes: reduce(smaller, sizes),
    "Abs": lambda size: larger(size, -size),
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Identity": lambda size: size,
    "ToFloat": lambda size: size,
}
_ON_TENSORS: dict[str, Callable[..., Tensor]] = {
    "Add": lambda *terms: reduce(operator.add, terms),
    "Mul": lambda *factors: reduce(operator.mul, factors),
    "Max": lambda *numbers: reduce(maximum, numbers),
    "Min": lambda *numbers: reduce(minimum, numbers),
    "Abs": abs,
    "ToFloat": lambda number: number,
    "OpaqueUnaryFn_exp": exp,
    "OpaqueUnaryFn_log": log,
    "OpaqueUnaryFn_sqrt": sqrt,
    **dict.fromkeys(("Pow", "FloatPow"), operator.pow),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), operator.truediv),
}


class InexpressibleError(FormatError):
    """No named size has this value in every run."""


class Symbols:
    """``sizes`` has the named size for each symbol of the inputs' shapes."""

    def __init__(self, sizes: Mapping[sympy.Symbol, Dim]) -> None:
        self._sizes = sizes
        # The numbers that the module takes out of tensors with ``item``.
        self.items: dict[sympy.Symbol, Tensor] = {}

    def size(self, value: Any) -> Dim:
        """Of an int, a ``SymInt`` or a SymPy expression."""
        expr = expression_of(value)
        if expr in self._sizes:
            return self._sizes[expr]
        if expr.is_Number and expr.is_finite and expr % 1 == 0:
            return int(expr)
        function, operands = type(expr).__name__, expr.args
        if function in _ON_SIZES:
            result: Dim = _ON_SIZES[function](*map(self.size, operands))
            return result
        if function in ("Pow", "PowByNatural") and operands[1].is_Integer and operands[1] >= 0:
            return self.size(operands[0]) ** int(operands[1])
        if function in ("FloorToInt", "floor"):
            return self._floor(operands[0], 1)
        if function == "TruncToInt":
            floor = self._floor(operands[0], 1)
            return floor if known_below(-1, floor) else larger(floor, 0) - larger(self._floor(operands[0], -1), 0)
        if function in ("CeilToInt", "ceiling"):
            return -self._floor(operands[0], -1)
        raise self._inexpressible(expr)

    def _floor(self, expr: sympy.Expr, sign: int) -> Dim:
        """``floor(sign * expr)``, for a quotient of sizes or a multiple of one."""
        if type(expr).__name__ in ("IntTrueDiv", "FloatTrueDiv"):
            return sign * self.size(expr.args[0]) // self.size(expr.args[1])
        factor, rest = expr.as_coeff_Mul()
        numerator, denominator = (factor.p, factor.q) if factor.is_Rational else float(factor).as_integer_ratio()
        if denominator < 2**20:
            return sign * numerator * self.size(rest) // denominator
        if sign < 0:
            raise self._inexpressible(expr)
        return scaled(self.size(rest), float(factor))

    def _inexpressible(self, expr: sympy.Expr) -> InexpressibleError:
        if expr.free_symbols - self._sizes.keys():
            return InexpressibleError("a size depends on the values in a tensor")
        named = expr.xreplace({symbol: sympy.Symbol(str(size)) for symbol, size in self._sizes.items()})
        return InexpressibleError(f"{named} cannot be computed from free sizes: fix them in shapes")

    def number(self, value: Any) -> Tensor:
        """Of a ``SymFloat``, or another number that is no size, as a float64 scalar."""
        expr = expression_of(value)
        if expr in self.items:
            return self.items[expr].to(FLOAT64)
        if type(expr).__name__ in _ON_TENSORS:
            return _ON_TENSORS[type(expr).__name__](*map(self.number, expr.args))
        return full((), float(expr) if expr.is_Number else self.size(expr), dtype=FLOAT64)

    def condition(self, expr: sympy.Basic) -> Condition:
        if isinstance(expr, sympy.And | sympy.Or):
            shortfalls = [self.condition(each).shortfall for each in expr.args]
            return Condition(reduce(larger if isinstance(expr, sympy.And) else smaller, shortfalls), Relation.EQUAL, 0)
        if not isinstance(expr, sympy.core.relational.Relational):
            raise self._inexpressible(expr)
        left, right = self.size(expr.lhs), self.size(expr.rhs)
        return {
            "==": Condition(left, Relation.EQUAL, right),
            "!=": Condition(left, Relation.UNEQUAL, right),
            "<=": Condition(left, Relation.AT_MOST, right),
            ">=": Condition(right, Relation.AT_MOST, left),
            "<": Condition(left, Relation.AT_MOST, right - 1),
            ">": Condition(right + 1, Relation.AT_MOST, left),
        }[expr.rel_op]


def expression_of(value: Any) -> sympy.Expr:
    return value.node.expr if hasattr(value, "node") else sympy.sympify(value)
