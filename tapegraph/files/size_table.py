"""A program's table of sizes, whose expressions are nested lists in the header. docs/format.md is the specification."""

from functools import partial, reduce
from typing import Any

from tapegraph.opcodes.errors import FormatError, ShapeError
from tapegraph.opcodes.sizes import Atom, Dim, Size, named_size
from tapegraph.opcodes.sizes.expressions import FUNCTIONS, MAX_CHARACTERS, MAX_DEPTH


def pack_expression(size: Dim | float) -> Any:
    if isinstance(size, int) and not -(2**63) <= size < 2**63:
        raise FormatError(f"the number {size} in a size does not fit in 64 bits")
    if not isinstance(size, Size):
        return size
    products = (
        _chain("*", [*([pack_expression(factor)] if factor != 1 or not atoms else []), *map(_pack_atom, atoms)])
        for atoms, factor in size.terms.items()
    )
    return _chain("+", list(products))


def _pack_atom(atom: Atom) -> Any:
    return [atom.function, *map(pack_expression, atom.operands)] if atom.operands else atom.text


def _chain(symbol: str, operands: list[Any]) -> Any:
    return [symbol, *operands] if len(operands) > 1 else operands[0]


def unpack_table(entries: list[Any], owner: str) -> tuple[Size, ...]:
    table: dict[Size, None] = {}
    for position, entry in enumerate(entries):
        try:
            size = _unpack_expression(entry)
            if not isinstance(size, Size) or size in table:
                raise FormatError(f"{size} is a constant, or occurs twice")
        except (FormatError, ShapeError) as error:
            raise FormatError(f"size number {position} of {owner}: {error}") from None
        table[size] = None
    return tuple(table)


def _unpack_expression(entry: Any) -> Dim:
    items_left = MAX_CHARACTERS

    def unpack(item: Any, depth: int) -> Dim:
        nonlocal items_left
        # Each level of a size is a sum of products of functions.
        if (items_left := items_left - 1) < 0 or depth > 3 * (MAX_DEPTH + 1):
            raise FormatError(f"it has more than {MAX_CHARACTERS:,} items, or functions nested over {MAX_DEPTH} deep")
        match item:
            case int() if type(item) is int:
                return item
            case str():
                return named_size(item)
            case ["scale", size, float(factor)]:
                return FUNCTIONS["scale"](unpack(size, depth + 1), factor)
            case ["//" | "min" | "max" as function, a, b]:
                return FUNCTIONS[function](unpack(a, depth + 1), unpack(b, depth + 1))
            case ["+" | "*" as symbol, _, _, *_]:
                return reduce(partial(_combined, symbol), (unpack(each, depth + 1) for each in item[1:]))
        raise FormatError("it is not a number, a name, or a known operator with its operands")

    return unpack(entry, 0)


def _combined(symbol: str, a: Dim, b: Dim) -> Dim:
    result = a + b if symbol == "+" else a * b
    if isinstance(result, int) and abs(result) > 2**63:
        raise FormatError("a number in it does not fit in 64 bits")
    return result
