"""Expressions flattened into the straight-line programs that kernels are generated from.

A ``Formula`` is only the arithmetic, and a ``Map`` binds it to views and constants. Two maps with the same formula
therefore share one compiled kernel, whatever their sizes. They also share the work of joining and tidying formulas,
which is cached for all plans.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import count
from operator import attrgetter
from typing import NamedTuple, TypeAlias

from tapegraph.opcodes.dtypes import DType
from tapegraph.opcodes.primitives.expr import ROW_OPERATIONS, Apply, Constant, CoreResult, Expr, Literal
from tapegraph.opcodes.primitives.view import Buffer, Gather, Iota, Splat, View

# How many formulas each cache holds.
CACHED_FORMULAS = 2048
# The terms that have one of the inputs as their slot.
VIEW_OPERATIONS = ("load", "iota", "gather")


class Term(NamedTuple):
    """One of ``expr.OPERATIONS`` or ``expr.ROW_OPERATIONS``, applied to earlier terms, or a leaf:

    ``load``      the element of input ``slot``
    ``iota``      that element's offset in its buffer; nothing is read
    ``gather``    the element that lies as many elements further as its int64 argument says
    ``constant``  the constant ``slot``
    ``literal``   the number ``literal``
    ``core``      the result of the node's core
    """

    operation: str
    dtype: DType
    arguments: tuple[int, ...] = ()
    slot: int = 0
    literal: float = 0


@dataclass(frozen=True)
class Formula:
    """Terms in order, and which are the results. With no size and nothing from a file, it can be a kernel's key."""

    terms: tuple[Term, ...]
    results: tuple[int, ...]
    _hash: int = field(init=False, repr=False, compare=False)
    is_row_wise: bool = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "is_row_wise", any(term.operation in ROW_OPERATIONS for term in self.terms))
        object.__setattr__(self, "_hash", hash((self.terms, self.results)))

    def __hash__(self) -> int:
        return self._hash

    def passes_before(self) -> list[int]:
        """For each term, how many passes along a row must be over before it is known."""
        passes: list[int] = []
        for term in self.terms:
            latest = max((passes[argument] for argument in term.arguments), default=0)
            passes.append(latest + (term.operation in ROW_OPERATIONS))
        return passes


# A term as a plain tuple, which is quicker to make.
_Fields: TypeAlias = tuple[str, DType, tuple[int, ...], int, float]


@lru_cache(CACHED_FORMULAS)
def _interned(terms: tuple[_Fields, ...], results: tuple[int, ...]) -> Formula:
    """Equal formulas are then mostly one object, which compares at once."""
    return Formula(tuple(map(Term._make, terms)), results)


@dataclass(unsafe_hash=True, slots=True)
class Map:
    """A formula applied at every index of ``shape``, which all its views have.

    At each index all inputs are read before any output is written, so an output may alias an input.
    """

    shape: tuple[int, ...]
    formula: Formula
    inputs: tuple[View, ...]
    constants: tuple[float, ...]
    outputs: tuple[View, ...]

    @property
    def result_dtypes(self) -> list[DType]:
        return [self.formula.terms[result].dtype for result in self.formula.results]

    @property
    def reads(self) -> list[Buffer]:
        return [view.buffer for view in self.inputs if view.buffer.is_memory]

    @property
    def writes(self) -> list[Buffer]:
        return [view.buffer for view in self.outputs]

    @property
    def views(self) -> tuple[View, ...]:
        return self.inputs + self.outputs

    @property
    def gathered(self) -> list[Buffer]:
        return [self.inputs[term.slot].buffer for term in self.formula.terms if term.operation == "gather"]

    def transform(self, change: Callable[[View], View]) -> Map:
        """The same map over indices that are permuted, split or sliced alike in all views."""
        inputs, outputs = (tuple(map(change, views)) for views in (self.inputs, self.outputs))
        shape = change(View(Splat(self.result_dtypes[0], 1, 0), 0, self.shape, (0,) * len(self.shape))).shape
        return Map(shape, self.formula, inputs, self.constants, outputs)

    def followed_by(self, second: Map) -> Map:
        """One map with the results of both, in which the second takes this one's outputs without loading them.

        Only the second's terms are walked, so a chain grows in linear time. ``renumbered`` tidies the order.
        """
        produced, inputs = dict(zip(self.outputs, count())), dict(zip(self.inputs, count()))
        sources = [
            ~produced[view] if view in produced else inputs.setdefault(view, len(inputs)) for view in second.inputs
        ]
        formula = _joined(self.formula, second.formula, tuple(sources), len(self.constants))
        return Map(self.shape, formula, tuple(inputs), self.constants + second.constants, self.outputs + second.outputs)

    def keeping(self, positions: Sequence[int]) -> Map:
        """The map with only these results and outputs, and the terms that they need."""
        formula, needs_all = _keeping(self.formula, tuple(positions))
        kept = Map(self.shape, formula, self.inputs, self.constants, tuple([self.outputs[each] for each in positions]))
        return kept if needs_all else kept.renumbered()

    def after_output(self, position: int) -> Map:
        """The map of the other outputs, which loads this one and does not compute it."""
        terms, results, output = list(self.formula.terms), self.formula.results, self.outputs[position]
        terms[results[position]] = Term("load", output.dtype, slot=len(self.inputs))
        loading = Map(self.shape, Formula(tuple(terms), results), (*self.inputs, output), self.constants, self.outputs)
        return loading.keeping([other for other in range(len(results)) if other != position]).renumbered()

    def with_core(self, value: Expr) -> Map:
        """An epilogue as a map of its own, which takes this value for the core's result."""
        return flatten(self.expressions(core=value), self.shape, self.outputs)

    def renumbered(self) -> Map:
        """The map with its terms in the order that ``flatten`` gives, so that equal formulas share a kernel."""
        formula, inputs, constants = _renumbered(self.formula, tuple(map(self.inputs.index, self.inputs)))
        views, values = (
            tuple([self.inputs[each] for each in inputs]),
            tuple([self.constants[each] for each in constants]),
        )
        return Map(self.shape, formula, views, values, self.outputs)

    def expressions(self, core: Expr | None = None) -> list[Expr]:
        """The results as expressions again, with ``core`` in place of the core's result."""
        values: list[Expr] = []
        for term in self.formula.terms:
            arguments = tuple(values[argument] for argument in term.arguments)
            value: Expr
            if term.operation in ("load", "iota"):
                value = self.inputs[term.slot]
            elif term.operation == "gather":
                value = Gather(self.inputs[term.slot], arguments[0], self.shape, term.dtype)
            elif term.operation == "constant":
                value = Constant(self.constants[term.slot], term.dtype)
            elif term.operation == "literal":
                value = Literal(term.literal, term.dtype)
            elif term.operation == "core":
                value = CoreResult(self.shape, term.dtype) if core is None else core
            else:
                value = Apply(term.operation, arguments, self.shape, term.dtype)
            values.append(value)
        return [values[result] for result in self.formula.results]


@lru_cache(CACHED_FORMULAS)
def _joined(first: Formula, second: Formula, sources: tuple[int, ...], constants: int) -> Formula:
    """``sources`` has the new slot of each of the second's inputs, or ``~n`` for the first's result ``n``."""
    terms, numbers = dict(zip(first.terms, count())), list[int]()
    for operation, dtype, arguments, slot, literal in second.terms:
        if operation in VIEW_OPERATIONS:
            if (slot := sources[slot]) < 0:
                assert operation == "load"
                numbers.append(first.results[~slot])
                continue
        elif operation == "constant":
            slot += constants
        term = Term(operation, dtype, tuple([numbers[argument] for argument in arguments]), slot, literal)
        numbers.append(terms.setdefault(term, len(terms)))
    return _interned(tuple(terms), (*first.results, *(numbers[result] for result in second.results)))


@lru_cache(CACHED_FORMULAS)
def _keeping(formula: Formula, positions: tuple[int, ...]) -> tuple[Formula, bool]:
    """Also tells whether every term is still used."""
    results = tuple(formula.results[position] for position in positions)
    used = set(results).union(*map(attrgetter("arguments"), formula.terms))
    return _interned(formula.terms, results), len(used) == len(formula.terms)


@lru_cache(CACHED_FORMULAS)
def _renumbered(formula: Formula, first_equal: tuple[int, ...]) -> tuple[Formula, tuple[int, ...], tuple[int, ...]]:
    """Also gives the old slots of its inputs and its constants. Equal inputs become the first of them."""
    inputs: dict[int, int] = {}
    constants: dict[int, int] = {}
    terms: dict[Term, int] = {}
    numbers: dict[int, int] = {}
    pending = list(reversed(formula.results))
    while pending:
        operation, dtype, arguments, slot, literal = formula.terms[pending[-1]]
        if missing := [argument for argument in arguments if argument not in numbers]:
            pending += reversed(missing)
            continue
        if operation in VIEW_OPERATIONS:
            slot = inputs.setdefault(first_equal[slot], len(inputs))
        elif operation == "constant":
            slot = constants.setdefault(slot, len(constants))
        term = Term(operation, dtype, tuple([numbers[argument] for argument in arguments]), slot, literal)
        numbers[pending.pop()] = terms.setdefault(term, len(terms))
    return _interned(tuple(terms), tuple(numbers[each] for each in formula.results)), tuple(inputs), tuple(constants)


def flatten(results: Sequence[Expr], shape: Sequence[int], outputs: Sequence[View] = ()) -> Map:
    """A map that computes the results, with each distinct term once."""
    shape = tuple(shape)
    inputs: dict[View, int] = {}
    constants: list[float] = []
    terms: dict[_Fields, int] = {}
    numbered: dict[int, int] = {}

    def leaf(expr: Expr) -> _Fields:
        if isinstance(expr, View) and not isinstance(expr.buffer, Splat):
            slot = inputs.setdefault(expr.broadcast(shape), len(inputs))
            return "iota" if isinstance(expr.buffer, Iota) else "load", expr.dtype, (), slot, 0
        if isinstance(number := expr.buffer if isinstance(expr, View) else expr, Constant | Splat):
            # Equal values are not merged: the formula would then change with the values.
            constants.append(number.value)
            return "constant", expr.dtype, (), len(constants) - 1, 0
        return (
            ("literal", expr.dtype, (), 0, expr.value) if isinstance(expr, Literal) else ("core", expr.dtype, (), 0, 0)
        )

    term: _Fields
    # Each comes up twice: to put its arguments on top, and once they have their numbers.
    pending = [(expr, False) for expr in reversed(results)]
    while pending:
        expr, is_ready = pending.pop()
        if id(expr) in numbered:
            continue
        if isinstance(expr, Apply):
            if not is_ready:
                pending.append((expr, True))
                pending += [(argument, False) for argument in reversed(expr.arguments)]
                continue
            term = expr.operation, expr.dtype, tuple([numbered[id(argument)] for argument in expr.arguments]), 0, 0
        elif isinstance(expr, Gather):
            if not is_ready:
                pending += (expr, True), (expr.shift, False)
                continue
            slot = inputs.setdefault(expr.origin.broadcast(shape), len(inputs))
            term = "gather", expr.dtype, (numbered[id(expr.shift)],), slot, 0
        else:
            term = leaf(expr)
        numbered[id(expr)] = terms.setdefault(term, len(terms))
    formula = _interned(tuple(terms), tuple([numbered[id(result)] for result in results]))
    return Map(shape, formula, tuple(inputs), tuple(constants), tuple(outputs))


def storing(target: View, value: Expr | None = None) -> Map:
    """The map that stores a value, or by default the result of its node's core."""
    return flatten([CoreResult(target.shape, target.dtype) if value is None else value], target.shape, [target])
