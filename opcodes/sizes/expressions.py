"""Arithmetic on free sizes.

A size is a polynomial with whole coefficients. Its variables are atoms: a name, which stands for a whole number of at
least 1, or a floor division, minimum, maximum or scaling of other sizes. Every operation gives a normal form, so most
equal sizes look alike. Those that do not are only compared once a run gives the names their values.
"""

from __future__ import annotations

import math
import operator
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Mapping
from functools import lru_cache
from numbers import Real
from typing import Any, NamedTuple, NoReturn, TypeAlias, cast

from tapegraph.opcodes.errors import ShapeError

BATCH_NAME = "batch"

# Sizes also come from untrusted files. These keep every operation on them quick.
MAX_CHARACTERS = 2000
MAX_DEPTH = 16
_MAX_PRODUCTS = 1024
# Bounding a size may take two cases for each function in it.
_MOST_FUNCTIONS_TO_EXPAND = 8


class Atom(NamedTuple):
    """A name if it has no operands, and otherwise a function of them. Atoms sort by their text."""

    text: str
    function: str = ""
    operands: tuple[Any, ...] = ()


# A product of atoms, in order. The empty one is the constant term's.
Monomial: TypeAlias = tuple[Atom, ...]


class Size:
    """A size that depends on at least one name. A constant is always a plain int."""

    __slots__ = ("depth", "functions", "names", "terms", "text")

    def __init__(self, terms: Mapping[Monomial, int]) -> None:
        # The highest degree first, which is the order that long division needs.
        self.terms = dict(sorted(terms.items(), key=lambda term: (-len(term[0]), term[0])))
        self.text = "".join(_term_text(*term) for term in self.terms.items()).removeprefix("+")
        atoms = {atom for monomial in terms for atom in monomial}
        inner = [operand for atom in atoms for operand in atom.operands if isinstance(operand, Size)]
        self.names: frozenset[str] = names_in(*inner) | {atom.text for atom in atoms if not atom.operands}
        self.depth: int = max((size.depth + 1 for size in inner), default=0)
        self.functions: int = sum(bool(atom.operands) for atom in atoms) + sum(size.functions for size in inner)
        if len(self.text) > MAX_CHARACTERS or self.depth > MAX_DEPTH:
            raise _too_long(self.text)

    def __add__(self, other: Dim) -> Dim:
        if not _is_dim(other):
            return self._with_other(other)
        total = Counter(self.terms)
        total.update(terms(other))
        return _polynomial(total)

    def __mul__(self, other: Dim) -> Dim:
        if not _is_dim(other):
            return self._with_other(other)
        if len(self.terms) * len(terms(other)) > _MAX_PRODUCTS:
            raise _too_long(f"({self})*({other})")
        product: Counter[Monomial] = Counter()
        for left, a in self.terms.items():
            for right, b in terms(other).items():
                product[tuple(sorted(left + right))] += a * b
        return _polynomial(product)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other if _is_dim(other) else self._with_other(other)

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other if _is_dim(other) else self._with_other(other)

    def __floordiv__(self, other: Dim) -> Dim:
        return _floor_quotient(self, _plain(other)) if _is_dim(other) else self._with_other(other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return _floor_quotient(_plain(other), self) if _is_dim(other) else self._with_other(other)

    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other if _is_dim(other) else self._with_other(other)

    def __rmod__(self, other: Dim) -> Dim:
        return other - other // self * self if _is_dim(other) else self._with_other(other)

    def __divmod__(self, other: Dim) -> tuple[Dim, Dim]:
        return self // other, self % other

    def __pow__(self, exponent: int) -> Dim:
        if type(exponent) is not int or not 0 <= exponent <= MAX_CHARACTERS:
            return self._with_other(exponent)
        return math.prod([self] * exponent)

    def __eq__(self, other: object) -> bool:
        """Whether they are the same expression."""
        return True if isinstance(other, Size) and other.text == self.text else self._differs(other, answer=False)

    def __ne__(self, other: object) -> bool:
        return False if isinstance(other, Size) and other.text == self.text else self._differs(other, answer=True)

    def __bool__(self) -> bool:
        return self._differs(0, answer=True)

    def __hash__(self) -> int:
        return hash(self.text)

    def _differs(self, other: Any, answer: bool) -> bool:
        """Gives the answer, with a warning if it is a user's code that asks, and some run could have the other one.

        Shape rules ask on purpose whether sizes are the same expression, so our own modules are not warned.
        """
        if not isinstance(other, int | Size | Real):
            return NotImplemented  # type: ignore[no-any-return]
        if str(sys._getframe(2).f_globals.get("__name__")).startswith("tapegraph."):
            return answer
        if isinstance(other, Size) or other % 1 == 0:
            difference = self - (other if isinstance(other, Size) else int(cast(float, other)))
            if may_be_zero(difference):
                warnings.warn(
                    f"whether {self} equals {other} depends on the {' and '.join(sorted(names_in(difference)))} size, "
                    "which is not known while recording. They count as different, and every run takes the branch "
                    "that is recorded now: give the input a fixed size, or choose with tg.where",
                    stacklevel=3,
                )
        return answer

    def _with_other(self, other: object) -> Dim:
        """A tensor can take a size as its operand. A float cannot, nor can a size be divided inexactly."""
        if isinstance(other, Real | Size):
            self._unknown()
        return NotImplemented  # type: ignore[no-any-return]

    def _unknown(self, *_: object) -> NoReturn:
        raise ShapeError(
            f"the size {self} is not known until the program runs, so it has no Python value. "
            "To compute with it as a tensor, write tg.full((), size, dtype='float32')"
        )

    __index__ = __float__ = __lt__ = __le__ = __gt__ = __ge__ = _unknown
    __truediv__ = __rtruediv__ = __rpow__ = _with_other

    def __repr__(self) -> str:
        return self.text


Dim: TypeAlias = int | Size
# A value for each name.
Sizes: TypeAlias = Mapping[str, int]


def _is_dim(value: object) -> bool:
    return hasattr(value, "__index__")


def _plain(size: Dim) -> Dim:
    return size if isinstance(size, Size) else operator.index(size)


def _too_long(text: str) -> ShapeError:
    return ShapeError(
        f"the size {text[:80]}... is too complex: it may have {MAX_CHARACTERS:,} characters, nested {MAX_DEPTH} deep"
    )


def _term_text(monomial: Monomial, factor: int) -> str:
    alone = factor == 1 and len(monomial) == 1
    atoms = [f"({atom.text})" if atom.function == "//" and not alone else atom.text for atom in monomial]
    return ("-" if factor < 0 else "+") + "*".join([str(abs(factor))] * (abs(factor) != 1 or not atoms) + atoms)


def _grouped(size: Dim) -> str:
    text = str(size)
    return text if text.isidentifier() or text.isdecimal() else f"({text})"


def _polynomial(factors: Mapping[Monomial, int]) -> Dim:
    kept = {monomial: factor for monomial, factor in factors.items() if factor}
    return Size(kept) if any(kept) else kept.get((), 0)


def _of_atom(atom: Atom) -> Size:
    return Size({(atom,): 1})


def terms(size: Dim) -> Mapping[Monomial, int]:
    """Each product of atoms with its coefficient, the highest degree first."""
    return size.terms if isinstance(size, Size) else {(): operator.index(size)}


def names_in(*sizes: Dim) -> frozenset[str]:
    return frozenset(name for size in sizes if isinstance(size, Size) for name in size.names)


def named_size(name: str) -> Size:
    if not name.isidentifier():
        raise ShapeError(f"a size's name must be an identifier, such as {BATCH_NAME!r}, not {name[:80]!r}")
    return _of_atom(Atom(name))


BATCH = named_size(BATCH_NAME)


def linear_in(size: Dim, name: str) -> tuple[Dim, Dim] | None:
    """The scale and offset of ``scale * name + offset``, in neither of which the name occurs, if it has that form."""
    atom, scale, offset = Atom(name), {}, {}
    for monomial, factor in terms(size).items():
        if atom in monomial:
            at = monomial.index(atom)
            scale[monomial[:at] + monomial[at + 1 :]] = factor
        else:
            offset[monomial] = factor
    parts = _polynomial(scale), _polynomial(offset)
    return None if name in names_in(*parts) else parts


def batch_terms(size: Dim) -> tuple[int, int] | None:
    """The whole numbers ``a`` and ``b``, if the size is ``a*batch+b``."""
    if not isinstance(size, Size):
        return 0, operator.index(size)
    (batch,) = BATCH.terms
    return (size.terms[batch], size.terms.get((), 0)) if size.terms.keys() <= {batch, ()} else None


def exact_quotient(dividend: Dim, divisor: Dim) -> Dim | None:
    """The quotient, if long division leaves no remainder."""
    if divisor == 0:
        return None
    (leading, factor), *_ = terms(divisor).items()
    quotient: Dim = 0
    while dividend != 0:
        (monomial, coefficient), *_ = terms(dividend).items()
        left = Counter(monomial) - Counter(leading)
        if coefficient % factor or left.total() != len(monomial) - len(leading):
            return None
        term = _polynomial({tuple(left.elements()): coefficient // factor})
        quotient, dividend = quotient + term, dividend - term * divisor
    return quotient


def _floor_quotient(dividend: Dim, divisor: Dim) -> Dim:
    if divisor == 0:
        raise ShapeError(f"the size {dividend} cannot be divided by 0")
    if isinstance(divisor, int):
        if isinstance(dividend, int):
            return dividend // divisor
        return _floor_quotient(-dividend, -divisor) if divisor < 0 else _quotient_by_number(dividend, divisor)
    exact = exact_quotient(dividend, divisor)
    return _quotient_atom(dividend, divisor) if exact is None else exact


def _quotient_by_number(dividend: Size, divisor: int) -> Dim:
    """Whatever the divisor divides is taken out of the floor, and floors within floors become one."""
    if next(iter(dividend.terms.values())) < 0:
        return -((divisor - 1 - dividend) // divisor)
    whole = _polynomial({monomial: factor // divisor for monomial, factor in dividend.terms.items()})
    rest = dividend - whole * divisor
    if not isinstance(rest, Size):
        return whole
    if (common := math.gcd(divisor, *(factor for monomial, factor in rest.terms.items() if monomial))) > 1:
        return whole + rest // common // (divisor // common)
    for monomial, factor in rest.terms.items():
        match factor, monomial:
            case 1, (Atom(function="//", operands=(inner, int(by))) as atom,):
                return whole + ((rest - _of_atom(atom)) * by + inner) // (divisor * by)  # type: ignore[no-any-return]
    return whole + _quotient_atom(rest, divisor)


def _quotient_atom(dividend: Dim, divisor: Dim) -> Size:
    return _of_atom(Atom(f"{_grouped(dividend)}//{_grouped(divisor)}", "//", (dividend, divisor)))


def _extreme(function: str, a: Dim, b: Dim) -> Dim:
    for low, high in ((a, b), (b, a)):
        if known_below(low, high + 1):
            return low if function == "min" else high
    operands = tuple(sorted((a, b), key=lambda size: (isinstance(size, int), str(size))))
    return _of_atom(Atom(f"{function}({operands[0]},{operands[1]})", function, operands))


def smaller(a: Dim, b: Dim) -> Dim:
    return _extreme("min", a, b)


def larger(a: Dim, b: Dim) -> Dim:
    return _extreme("max", a, b)


def scaled(size: Dim, factor: float) -> Dim:
    """``floor(size * factor)``, with the product rounded to float64 first, as PyTorch's is."""
    if not 0 < factor < 2**63:
        raise ShapeError(f"a size's factor must be a positive number, not {factor}")
    if not isinstance(size, Size):
        if abs(size) >= 2**63:
            raise ShapeError("a size that is scaled must fit in 64 bits")
        return math.floor(size * factor)
    numerator, denominator = factor.as_integer_ratio()
    if numerator < 2**20 and denominator < 2**20:  # Then the product is exact for any axis that fits in memory.
        return size * numerator // denominator
    return _of_atom(Atom(f"floor({_grouped(size)}*{factor!r})", "scale", (size, factor)))


FUNCTIONS: dict[str, Callable[[Any, Any], Dim]] = {
    "//": _floor_quotient,
    "min": smaller,
    "max": larger,
    "scale": scaled,
}


def substitute(size: Dim, values: Mapping[str, Dim]) -> Dim:
    """With these values in place of their names. Other names stay."""
    if not isinstance(size, Size) or size.names.isdisjoint(values):
        return size

    def value_of(atom: Atom) -> Dim:
        if atom.operands:
            return FUNCTIONS[atom.function](*(substitute(operand, values) for operand in atom.operands))
        return values[atom.text] if atom.text in values else _of_atom(atom)

    return sum(math.prod(map(value_of, monomial), start=factor) for monomial, factor in size.terms.items())


def evaluate(size: Dim, values: Sizes) -> int:
    return operator.index(substitute(size, values))


def known_below(size: Dim, bound: Dim) -> bool:
    """Whether ``size < bound`` can be proved for all values of the names. If not, each run's sizes are checked."""
    lowest = _lowest(bound - size)
    return lowest is not None and lowest > 0


def may_be_zero(size: Dim) -> bool:
    """False only if it is proved never to be."""
    if not isinstance(size, Size):
        return size == 0
    step = math.gcd(*(factor for monomial, factor in size.terms.items() if monomial))
    return size.terms.get((), 0) % step == 0 and not known_below(size, 0) and not known_below(0, size)


def _lowest(size: Dim) -> int | None:
    """A lower bound, or None if none is found."""
    return _lowest_of_polynomial(size) if isinstance(size, Size) else size


@lru_cache(maxsize=4096)
def _lowest_of_polynomial(size: Size) -> int | None:
    """Functions are expanded, outermost first, so that terms can cancel: ``h - 2*(h//2)`` is at least 0."""
    lone = [monomial[0] for monomial in size.terms if len(monomial) == 1]
    for atom in sorted(lone, key=lambda atom: -len(atom.text)) if size.functions <= _MOST_FUNCTIONS_TO_EXPAND else ():
        factor = size.terms[atom,]
        rest = size - factor * _of_atom(atom)
        match atom.function, atom.operands:
            case "//", (dividend, int(divisor)):
                multiple = _lowest(rest * divisor + factor * (dividend - (divisor - 1) * (factor > 0)))
                return None if multiple is None else -(-multiple // divisor)
            case (("min" | "max") as function, operands):
                cases = [_lowest(rest + factor * operand) for operand in operands]
                found = [case for case in cases if case is not None]
                if (function == "min") == (factor > 0):
                    return min(found) if found == cases else None
                return max(found, default=None)
    total = 0
    for monomial, factor in size.terms.items():
        if monomial and (factor < 0 or not all(map(_is_natural, monomial))):
            return None
        total += 0 if any(atom.operands for atom in monomial) else factor
    return total


def _is_natural(atom: Atom) -> bool:
    """Whether it is proved to be at least 0."""
    operands = (known_below(-1, operand) for operand in atom.operands if not isinstance(operand, float))
    return any(operands) if atom.function == "max" else all(operands)
