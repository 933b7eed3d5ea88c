"""The sizes that a report is made for: those given, the smallest batch, or the largest that fits into memory."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import NamedTuple, TypeVar

from tapegraph.opcodes.errors import DeviceError, InputError
from tapegraph.opcodes.sizes import BATCH_NAME, Sizes
from tapegraph.opcodes.tape_data import Program, TapeData, listing
from tapegraph.reports.memory import session_bytes
from tapegraph.reports.table import Table
from tapegraph.reports.text import byte_size
from tapegraph.runtime.devices import Target
from tapegraph.runtime.plan import least_session_bytes, make_plan

# Gaps in the arena and the choice of kernels make memory uneven, so a batch can fit where a smaller one does not.
_LOOK_AHEAD = 4
# Memory is nearly linear in the batch, so a few interpolations save most of the halvings.
_GUESSES = 5
_FIRST_BATCHES = [*range(1, 17), *(1 << power for power in range(5, 17))]
# Of a batch that the program cannot take, and of one that is too large for the device's kernels.
_REFUSALS = InputError, DeviceError

Result = TypeVar("Result")


def has_batch_axis(program: Program) -> bool:
    return BATCH_NAME in program.size_sources


def check_size_names(programs: Sequence[Program], given: Sizes) -> None:
    known = dict.fromkeys(name for program in programs for name in program.size_sources)
    if unknown := [name for name in given if name not in known and name != BATCH_NAME]:
        raise InputError(f"there is no free size {listing(unknown)}; the inputs have {listing(known)}")


def other_sizes(program: Program, given: Sizes) -> dict[str, int]:
    """The values of the program's free sizes but the batch, which must all be given."""
    if missing := [name for name in program.other_sizes if name not in given]:
        flags, items = " ".join(f"--size {name}=N" for name in missing), ", ".join(f"{name!r}: N" for name in missing)
        raise InputError(f"program {program.name!r} has free sizes: give {flags}, or in Python sizes={{{items}}}")
    return {name: given[name] for name in program.other_sizes}


def at_sizes(program: Program, given: Sizes, attempt: Callable[[Sizes], Result]) -> tuple[Sizes, Result]:
    """If no batch is given it is 1, unless the program refuses that, as a batch norm in training may."""
    others = other_sizes(program, given)
    for batch in () if BATCH_NAME in given else _FIRST_BATCHES:
        with suppress(InputError):
            return (sizes := {BATCH_NAME: batch, **others}), attempt(sizes)
    return (sizes := {BATCH_NAME: given.get(BATCH_NAME, 1), **others}), attempt(sizes)


class Fit(NamedTuple):
    """The largest batch that fits into so many bytes: with the given settings, and with those bytes as the limit."""

    bytes: int
    batch: int
    with_recomputation: int

    def tables(self, program: str) -> list[Table]:
        larger = f"With --memory-limit {self.bytes}, which recomputes, the batch can be {self.with_recomputation}"
        largest = f"The largest batch of {program!r} that fits into {byte_size(self.bytes)} is {self.batch}"
        titles = [larger, largest] if self.with_recomputation > self.batch else [largest]
        return [Table(title, "", [], []) for title in titles]


def fit_batch(data: TapeData, program: Program, given: Sizes, target: Target, limit: int) -> Fit:
    if not has_batch_axis(program):
        raise InputError(f"no input of program {program.name!r} has a 'batch' axis, so there is no batch to fit")
    others, unlimited = other_sizes(program, given), replace(target, memory_limit=None)

    @cache
    def usual(batch: int) -> int:
        return session_bytes(data, make_plan(data, program, {BATCH_NAME: batch, **others}, unlimited))

    @cache
    def least(batch: int) -> int:
        return least_session_bytes(data, program, {BATCH_NAME: batch, **others}, unlimited)

    needed = usual
    if target.memory_limit is not None and target.memory_limit <= limit:
        needed, limit = least, target.memory_limit
    first = at_sizes(program, others, lambda sizes: usual(sizes[BATCH_NAME]))[0][BATCH_NAME]
    if needed(first) > limit:
        advice = f"; with --memory-limit it needs {least(first):,}" if least(first) < needed(first) else ""
        raise InputError(
            f"program {program.name!r} does not fit into {byte_size(limit)} on {target.name}: "
            f"a batch of {first} already needs {byte_size(needed(first))} ({needed(first):,} bytes){advice}"
        )
    batch = _largest_batch(program, needed, first, limit)
    return Fit(limit, batch, _largest_batch(program, least, batch, limit))


def _largest_batch(program: Program, needed: Callable[[int], int], low: int, limit: int) -> int:
    """A batch from ``low`` up that needs at most ``limit`` bytes, while the next few need more."""

    def fits(batch: int) -> bool:
        try:
            return needed(batch) <= limit
        except _REFUSALS:
            return False

    high = low * 8
    while fits(high):
        if high > limit:
            raise InputError(f"the memory of program {program.name!r} does not grow with the batch")
        low, high = high, high * 8
    guesses = _GUESSES
    while high - low > 1:
        middle = (low + high) // 2
        if (guesses := guesses - 1) >= 0:
            with suppress(*_REFUSALS):
                step = (high - low) * (limit - needed(low)) // (needed(high) - needed(low))
                middle = low + max(1, step)
        low, high = (middle, high) if fits(middle) else (low, middle)
    while larger := next(filter(fits, range(low + 1, low + 1 + _LOOK_AHEAD)), None):
        low = larger
    return low
