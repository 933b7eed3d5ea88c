"""Runs trials on a device and on the reference, and says where they differ."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

from tapegraph.opcodes.dtypes import Array
from tapegraph.opcodes.sizes import BATCH_NAME
from tapegraph.opcodes.tape_data import TapeData
from tapegraph.reports.rounding import errors_of, tolerance_of
from tapegraph.runtime.arrays import first_true
from tapegraph.runtime.backend import kernels_run
from tapegraph.runtime.devices import Target, choose_target
from tapegraph.runtime.executor import Executor
from tapegraph.runtime.plan import make_plan
from tapegraph.self_test.trials import PROGRAM, Trial


class Outcome(NamedTuple):
    trial: str
    # By their names in a cost report.
    kernels: list[str]
    # None if it passed.
    fault: str | None


def run_trials(trials: Iterable[Trial], target: Target) -> Iterator[Outcome]:
    for trial in trials:
        data, inputs = trial.make()
        own_target = replace(target, precision=trial.precision, allow_tf32=trial.allow_tf32, memory_limit=None)
        plan = make_plan(data, data.programs[PROGRAM], {BATCH_NAME: 1}, own_target)
        names = [step.kernel for step in plan.steps]
        expected, _ = _results(data, inputs, choose_target("reference"))
        try:
            found, names = _results(data, inputs, own_target)
            fault = _difference(found, expected, data)
        except Exception as error:  # An untried toolchain or driver may fail in any way.
            fault = f"{type(error).__name__}: {error}"
        # Moving inputs and results is no step, and is all that a plan without steps does.
        kernels = list(dict.fromkeys([*(step.kernel for step in plan.packing), *names])) or ["copy"]
        yield Outcome(trial.name, kernels, fault)


def _results(data: TapeData, inputs: Mapping[str, Array], target: Target) -> tuple[dict[str, Array], list[str]]:
    """The outputs and the persistent tensors, and the kernels that made them."""
    with closing(Executor(data, target)) as executor:
        values, program = executor.run(PROGRAM, inputs) | executor.snapshot().values, data.programs[PROGRAM]
        return values, kernels_run(*executor.prepare(program, [inputs[name].shape for name in program.inputs]))


def _difference(found: Mapping[str, Array], expected: Mapping[str, Array], data: TapeData) -> str | None:
    for name, value in expected.items():
        # A persistent tensor is judged by its change, or a wrong small step would pass.
        wrong = errors_of(found[name], value) > tolerance_of(value, data.values.get(name))
        if wrong.any():
            where = first_true(wrong)
            return (
                f"{wrong.sum():,} of the {wrong.size:,} values of {name!r} differ from the reference, "
                f"the first at {list(where)}: {found[name][where]:.9g} for {value[where]:.9g}"
            )
    return None
