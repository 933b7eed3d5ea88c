"""One suite for every back end."""

import importlib
import pkgutil
from dataclasses import replace

import numpy as np
import pytest

import tapegraph as tg
from tapegraph.runtime.cuda import planning as cuda_planning
from tapegraph.runtime.devices import choose_target
from tests.conformance import cases
from tests.conformance.case import TOLERANCE, Formula
from tests.conformance.guards import replay_poisoned
from tests.support import instructions, relative_error

MODULES = [module.name for module in pkgutil.iter_modules(cases.__path__, cases.__name__ + ".")]
CASES = [case for name in MODULES for case in importlib.import_module(name).CASES]

FORMULAS = [case for case in CASES if isinstance(case, Formula)]
FIXED_CASES = [case.instances[0] if isinstance(case, Formula) else case for case in CASES]


@pytest.fixture(autouse=True)
def _small_tensors_overwrite_each_other(monkeypatch):
    """As large ones do on CUDA. That is the harder case for a kernel."""
    monkeypatch.setattr(cuda_planning, "PLANNER", cuda_planning.PLANNER._replace(smallest_in_place=0))


def case_name(case):
    return case.name


def targets(device):
    """With guards no memory is shared, so sharing needs a run of its own."""
    target = choose_target(device, threads=2)
    unfused = [replace(target, fuse=False)] if device == "cpu" else []
    return [target, replace(target, guard_bytes=256), *unfused]


def assert_as_expected(returned, expected_by_name, where):
    for name, expected in expected_by_name.items():
        actual, expected = returned[name], np.asarray(expected)
        assert actual.dtype.kind == expected.dtype.kind, name
        if expected.dtype.kind == "f":
            assert relative_error(actual, expected) < TOLERANCE[actual.dtype.name], (name, where)
        else:
            np.testing.assert_array_equal(actual, expected.astype(actual.dtype), name, strict=True)


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("case", CASES, ids=case_name)
def test_back_end_matches_the_formula(device, case, dtype):
    tape, runs = case.make(dtype)
    for target in targets(device):
        for run, returned in replay_poisoned(tape, runs, target):
            assert_as_expected(returned, run.expected, target)


@pytest.mark.parametrize(
    "case", [each for case in FORMULAS for each in case.instances if each.differentiable], ids=case_name
)
def test_gradient_matches_finite_differences(case):
    rng, step = case.rng("directions"), 1e-6

    def weighted_results(index, shift):
        arrays = [array + shift if i == index else array for i, array in enumerate(case.arrays)]
        pairs = zip(case.evaluate(arrays), case.seeds, strict=True)
        return np.concatenate([np.ravel(result * seed) for result, seed in pairs if result.dtype.kind == "f"])

    for index in case.differentiable:
        gradient = case.gradients[f"dx{index}"]
        for _ in range(3):
            direction = rng.standard_normal(gradient.shape)
            change = weighted_results(index, step * direction) - weighted_results(index, -step * direction)
            tolerance = 1e-6 * np.linalg.norm(gradient) + 1e-8
            assert np.sum(gradient * direction) == pytest.approx(change.sum() / (2 * step), abs=tolerance), index


def test_case_names_are_unique():
    assert len({case.name for case in CASES}) == len(CASES)


def test_every_opcode_has_a_case():
    tapes = [case.make(dtype)[0] for case in CASES for dtype in TOLERANCE]
    used = {each.name for tape in tapes for program in tape.programs for each in instructions(tape, program)}
    assert {op.name for op in tg.Op} - used == set()
