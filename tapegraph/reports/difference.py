"""Finds the first command whose result differs between two devices.

The second device repeats each command on the very operands that the first had, so no error is inherited.
"""

from bisect import bisect_left
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cache, partial
from itertools import islice

import numpy as np

from tapegraph.opcodes.dtypes import Array
from tapegraph.opcodes.operands import Role
from tapegraph.opcodes.tape_data import Kind
from tapegraph.reports.rounding import errors_of, noise_of, tolerance_of
from tapegraph.reports.watch import Seen, Version, WatchedRun, place_of
from tapegraph.runtime.devices import Target
from tapegraph.runtime.verifier import Command


@dataclass(frozen=True)
class Comparison:
    """The element of a result that uses most of its tolerance."""

    command: Command
    tensor_id: str
    where: tuple[int, ...]
    found: float
    expected: float
    error: float
    tolerance: float
    wrong: int
    count: int
    # The command agrees on given operands, and differs only as part of the real plan.
    only_in_plan: bool = False

    @property
    def severity(self) -> float:
        return self.error / self.tolerance if self.tolerance else np.inf if self.error else 0


def first_difference(run: WatchedRun, device: Target, against: Target) -> Comparison | None:
    """The first result that differs or, if none does, the closest to it. None if nothing is written."""
    results = run.replay(device)  # First, so that a bad index is reported as any run reports it.
    closest = None
    checked: dict[Version, Array] = {}
    for seen in run.watch(device):
        for comparison in _compare_alone(run, seen, device, against):
            if comparison.wrong:
                return comparison
            if closest is None or comparison.severity > closest.severity:
                closest = comparison
        checked |= _versions(seen, results)
    # Keeping every result changes what is fused and which buffers share memory, and that could hide a fault.
    if (final := _compare_runs(run, results, checked, partial(run.replay, device), device)) is None:
        return closest

    @cache
    def compare_until(stop: int) -> Comparison | None:
        alive = _alive(run, stop)
        kept: dict[Version, Array] = {}
        for seen in islice(run.watch(device), stop):
            kept |= _versions(seen, alive)
        repeat = partial(run.run_until, stop, alive, device)
        return _compare_runs(run, repeat(run.start), kept, repeat, device)

    stop = bisect_left(range(len(run.commands)), True, lo=1, key=lambda stop: compare_until(stop) is not None)
    return compare_until(stop) or final


def describe_difference(comparison: Comparison, device: Target, against: Target) -> str:
    where = f" at {list(comparison.where)}" if comparison.where else ""
    other = "when every result is kept" if comparison.only_in_plan else f"on {against.name}"
    lines = [
        f"{place_of(comparison.command)} differs in {comparison.tensor_id!r}",
        f"  error {comparison.error:.3g}, tolerance {comparison.tolerance:.3g}{where}",
        f"  {comparison.found:.9g} on {device.name}, {comparison.expected:.9g} {other}",
        f"  {comparison.wrong:,} of {comparison.count:,} values are beyond the tolerance",
    ]
    if comparison.only_in_plan:
        lines.append(f"  The kept results agree with {against.name}, so suspect fusion or the sharing of memory.")
    return "\n".join(lines)


def _versions(seen: Seen, wanted: Collection[Version]) -> dict[Version, Array]:
    written = {Version(name, seen.command.position): value for name, value in seen.writes.items()}
    return {version: value for version, value in written.items() if version in wanted}


def _alive(run: WatchedRun, stop: int) -> set[Version]:
    later = {version for reads in run.reads[stop:] for version in reads}
    return {version for version in (*later, *run.results) if 0 <= version.writer < stop}


def _compare_alone(run: WatchedRun, seen: Seen, device: Target, against: Target) -> list[Comparison]:
    command = seen.command
    on_device, on_other = (partial(run.run_alone, command, target=target) for target in (device, against))
    expected = on_other(seen.reads)
    # What a command adds to or updates is judged by its change, or a wrong small step would pass.
    bases = {ref.id: seen.reads[ref.id] for ref in command.instruction.refs(Role.ACCUMULATE, Role.UPDATE)}
    allowed = {name: tolerance_of(value, bases.get(name)) for name, value in expected.items() if value.size}

    def compare() -> list[Comparison]:
        return [_compare(command, name, seen.writes[name], expected[name], allowed[name]) for name in allowed]

    comparisons = compare()
    if not any(comparison.wrong for comparison in comparisons):
        return comparisons
    operands = {ref.id for ref in command.instruction.refs(Role.READ)}
    other_noise = noise_of(expected, on_other, seen.reads, operands, device)
    # Where terms cancel whatever the operands are, each device shows only its own rounding.
    own_noise = noise_of(on_device(seen.reads), on_device, seen.reads, operands, device)
    # A kernel that gives new garbage on every run must not pass as a noisy one.
    most = max((tolerance_of(value, None).max() for value in seen.reads.values() if value.size), default=0)
    allowed = {name: allowed[name] + other_noise[name] + np.minimum(own_noise[name], most) for name in allowed}
    return compare()


def _compare_runs(
    run: WatchedRun,
    found: Mapping[Version, Array],
    expected: Mapping[Version, Array],
    repeat: Callable[[Mapping[str, Array]], dict[Version, Array]],
    device: Target,
) -> Comparison | None:
    """The first result that differs by more than the rounding of all earlier commands can explain."""

    def first_wrong(noise: Mapping[Version, Array]) -> Comparison | None:
        for version in sorted(expected, key=lambda version: version.writer):
            if (value := expected[version]).size:
                # One flipped ReLU moves a few values far, and each probe flips others.
                allowed = tolerance_of(value, None) + 4 * np.max(noise.get(version, 0))
                comparison = _compare(run.commands[version.writer], version.id, found[version], value, allowed, True)
                if comparison.wrong:
                    return comparison
        return None

    if first_wrong({}) is None:
        return None
    state = {name for name, tensor in run.data.tensors.items() if tensor.kind is not Kind.OPTIMIZER}
    return first_wrong(noise_of(found, repeat, run.start, state | run.inputs.keys(), device))


def _compare(
    command: Command, tensor_id: str, found: Array, expected: Array, allowed: Array, only_in_plan: bool = False
) -> Comparison:
    errors, allowed = errors_of(found, expected), np.broadcast_to(allowed, expected.shape)
    with np.errstate(all="ignore"):
        worst = np.argmax(np.where(errors > 0, errors / allowed, 0))
    where = tuple(int(index) for index in np.unravel_index(worst, expected.shape))
    return Comparison(
        command,
        tensor_id,
        where,
        found=float(found[where]),
        expected=float(expected[where]),
        error=float(errors[where]),
        tolerance=float(allowed[where]),
        wrong=int((errors > allowed).sum()),
        count=expected.size,
        only_in_plan=only_in_plan,
    )
