"""Gathers all that stands in a model's way, so that one message can list it."""

from tapegraph.opcodes.dtypes import DTYPE_BY_NAME
from tapegraph.opcodes.errors import FormatError
from tapegraph.opcodes.tape_data import listing


def unsupported_type(name: str) -> FormatError:
    return FormatError(f"the type {name} is not supported, only {', '.join(DTYPE_BY_NAME)}")


class Problems:
    def __init__(self) -> None:
        self._places: dict[str, list[str]] = {}

    def __bool__(self) -> bool:
        return bool(self._places)

    def add(self, problem: str, *places: str) -> None:
        known = self._places.setdefault(problem, [])
        known.extend(place for place in dict.fromkeys(places) if place not in known)

    def raise_if_any(self, headline: str) -> None:
        lines = [
            f"\n  - {problem}" + (f" (at {listing(places, most=3)})" if places else "")
            for problem, places in self._places.items()
        ]
        if lines:
            raise FormatError(f"{headline}:{''.join(lines)}")
