"""Finds the command that makes a run's first NaN or infinity."""

from collections.abc import Callable, Mapping
from typing import NoReturn

import numpy as np

from tapegraph.opcodes.dtypes import FLOATS, Array
from tapegraph.opcodes.errors import TapeError
from tapegraph.opcodes.tape_data import Phase
from tapegraph.reports.memory import PARAMETER_KINDS
from tapegraph.reports.text import shape_text
from tapegraph.reports.watch import BEFORE_THE_RUN, Seen, Version, WatchedRun, place_of
from tapegraph.runtime.arrays import first_true
from tapegraph.runtime.devices import Target
from tapegraph.session import Session, executor_of

_TESTS: dict[str, Callable[[Array], Array]] = {"NaN": np.isnan, "+inf": np.isposinf, "-inf": np.isneginf}
# Stands in for an infinite operand: no logarithm, root or quotient overflows on it.
_HARMLESS = 0.5


def check_finite(session: Session, program: str, inputs: Mapping[str, object]) -> None:
    """Raise a ``TapeError`` if the session's next run would make a NaN or an infinity. Nothing is changed.

    An infinity that is given, as in a mask, is no fault while commands only pass it on. It becomes one if it
    reaches the loss or a parameter, or leaves the run as +inf.
    """
    executor = executor_of(session)
    run, target = WatchedRun(executor.snapshot(), program, inputs), executor.target
    results = run.replay(target)  # First, so that a bad index is reported as any run reports it.
    used = _used_versions(run)
    # For each infinite version and sign, the report on the command that brought that infinity in.
    origins: dict[tuple[Version, str], str] = {}
    for seen in run.watch(target):
        position = seen.command.position
        for version in run.writes[position]:
            if version not in used or not (kinds := _kinds(seen.writes[version.id])):
                continue
            made = seen.writes[version.id] if "NaN" in kinds else _own_infinities(run, seen, version.id, target)
            if made_kinds := _kinds(made):
                _fail(run, _report(run, seen._replace(writes={version.id: made}), version.id, made_kinds[0]))
            for kind in kinds:
                earlier = (origins[read, kind] for read in run.reads[position] if (read, kind) in origins)
                origins[version, kind] = next(earlier, None) or _report(run, seen, version.id, kind)
    for version, value in results.items():
        for kind in _kinds(value):
            if kind != "-inf" or _must_be_finite(run, version.id):
                writer = place_of(run.commands[version.writer])
                _fail(run, origins.get((version, kind), f"{writer} leaves {kind} in {version.id!r}"))


def _fail(run: WatchedRun, report: str) -> NoReturn:
    raise TapeError(f"program {run.program.name!r}: {report}")


def _kinds(value: Array) -> list[str]:
    if value.dtype not in FLOATS or np.isfinite(value).all():
        return []
    return [kind for kind, test in _TESTS.items() if test(value).any()]


def _used_versions(run: WatchedRun) -> set[Version]:
    """All but the gradients that nothing needs, which a replay does not compute."""
    used = set(run.results)
    for command in reversed(run.commands):
        if command.phase is not Phase.BACKWARD:
            used.update(run.writes[command.position])
        if not used.isdisjoint(run.writes[command.position]):
            used.update(run.reads[command.position])
    return used


def _must_be_finite(run: WatchedRun, tensor_id: str) -> bool:
    tensor = run.program.tensors.get(tensor_id) or run.data.tensors[tensor_id]
    return tensor_id == run.program.loss or tensor.kind in PARAMETER_KINDS


def _own_infinities(run: WatchedRun, seen: Seen, tensor_id: str, target: Target) -> Array:
    """A result with only those infinities that it would also have if the command were given none."""
    instruction, result = seen.command.instruction, seen.writes[tensor_id]
    settings = {name: _HARMLESS for name, value in instruction.settings().items() if value in (np.inf, -np.inf)}
    reads = {
        name: np.where(np.isinf(value), _HARMLESS, value).astype(value.dtype)
        for name, value in seen.reads.items()
        if _kinds(value)
    }
    if not (settings or reads):
        return result
    command = seen.command.with_settings(**settings)
    without = run.run_alone(command, seen.reads | reads, target)[tensor_id]
    return np.where(without == result, result, 0)


def _report(run: WatchedRun, seen: Seen, tensor_id: str, kind: str) -> str:
    command, value = seen.command, seen.writes[tensor_id]
    wrong = _TESTS[kind](value)
    extent = f"{wrong.sum():,} of {wrong.size:,} values, the first at {list(first_true(wrong))}"
    lines = [f"{place_of(command)} makes {kind} in {tensor_id!r}" + (f" ({extent})" if value.ndim else "")]
    for version in dict.fromkeys(run.reads[command.position]):
        operand = seen.reads[version.id]
        source = f"from command {version.writer}"
        if version.writer == BEFORE_THE_RUN:
            source = "an input" if version.id in run.inputs else "as it was before the run"
            if kind in _kinds(operand):
                lines[0] += f"; {version.id!r} already holds {kind} at {list(first_true(_TESTS[kind](operand)))}"
        lines.append(f"  reads {version.id!r} {operand.dtype}{shape_text(operand.shape)}, {source}: {_range(operand)}")
    return "\n".join(lines)


def _range(value: Array) -> str:
    finite = value[np.isfinite(value)]
    parts = [f"{float(finite.min()):.4g} to {float(finite.max()):.4g}"] if finite.size else []
    parts += [f"{_TESTS[kind](value).sum():,} {kind}" for kind in _kinds(value)]
    return ", ".join(parts) or "empty"
