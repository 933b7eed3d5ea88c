"""Random programs of all public operations, on every device and in PyTorch, compared cell by cell.

``RANDOM_PROGRAMS=100`` tries a hundred times as many, from a seed that follows from that number, and shrinks
any that fails.
"""

import inspect
import os
from dataclasses import replace
from itertools import chain

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, reject, seed, settings
from hypothesis import strategies as st

import tapegraph as tg
from tapegraph.runtime.devices import choose_target
from tests.conformance.case import Run
from tests.conformance.guards import replay_poisoned
from tests.tapegraph.random_programs.interpreters import (
    CALLED,
    GROUPS,
    INPUTS,
    PARAMETERS,
    STATE,
    Oracle,
    Recording,
    Statement,
)
from tests.tapegraph.random_programs.operations import OPERATIONS

EFFORT = int(os.environ.get("RANDOM_PROGRAMS", "1"))
# Of a cell, relative to the largest of its tensor.
TOLERANCE = {"float32": 1e-4, "float64": 1e-10}
# A large eps, or the rounding error in a gradient of 0 would become a whole step.
OPTIMIZERS = [
    ("SGD", {"lr": 0.25}),
    ("SGD", {"lr": 0.25, "momentum": 0.5, "dampening": 0.5, "weight_decay": 0.125}),
    ("SGD", {"lr": 0.125, "momentum": 0.5, "nesterov": True, "maximize": True}),
    ("Adam", {"lr": 0.5, "eps": 0.1}),
    ("AdamW", {"lr": 0.5, "eps": 0.1, "amsgrad": True}),
    ("RMSprop", {"lr": 0.125, "eps": 0.1, "momentum": 0.5, "centered": True}),
]
SEEDS = st.integers(0, 2**32)


def statements(actions):
    back = st.sampled_from([0, 0, 0, 1, 1, 2, 3, 4, 5, 6, 7])
    return st.builds(Statement, st.sampled_from(actions), st.tuples(back, back, back), SEEDS)


def bodies(*actions):
    """Stretches of operations, each followed by a backward pass and a few of the actions."""
    parts = (list(OPERATIONS), 3), (["backward"], 1), (actions, 3)
    stretch = st.tuples(*(st.lists(statements(names), min_size=1, max_size=most) for names, most in parts))
    return st.lists(stretch, min_size=1, max_size=2).map(lambda stretches: list(chain(*chain(*stretches))))


ACTIONS = "step", "step", "step", "backward", "overwrite", "overwrite_rows", "zero_grad"
CALLER = bodies(*ACTIONS, "call", "call")
PROGRAMS = st.tuples(bodies(*ACTIONS), CALLER, CALLER).map(
    lambda each: dict(zip((CALLED, "a", "b"), each, strict=True))
)


def cubes(rng, names, side, dtype):
    """Few different values, so that many are equal. Some cubes hold an infinity or two."""
    drawn = {
        name: rng.choice([0, 0, 0, 1, 1, -1, 0.5, -0.5, 2, 3, -3, 0.25], (side,) * 3).astype(dtype) for name in names
    }
    for cube in drawn.values():
        count = rng.choice([0, 0, 0, 0, 1, 2])
        cube.flat[rng.integers(cube.size, size=count)] = rng.choice([np.inf, -np.inf], count)
    return drawn


def assert_cells_agree(actual, expected, dtype, where):
    """A gradient that is NaN in PyTorch has met 0 * inf or the like: it may be anything. An infinite one may be NaN."""
    assert (actual.shape, actual.dtype.kind) == (expected.shape, expected.dtype.kind), where
    is_finite = np.isfinite(expected)
    compared = is_finite if "gradient" in where else np.ones_like(is_finite)
    assert not np.isfinite(actual[np.isinf(expected)]).any(), where
    scale = np.abs(np.float64(expected[is_finite])).max(initial=1)
    tolerance = TOLERANCE[dtype] * scale if expected.dtype.kind == "f" else 0
    np.testing.assert_allclose(
        np.float64(actual[compared]), np.float64(expected[compared]), 0, tolerance, err_msg=where
    )


def check(torch, targets, programs, order, kinds, side, dtype, data_seed):
    rng, optimizers = np.random.default_rng(data_seed), dict(zip(GROUPS, kinds, strict=True))
    start = cubes(rng, (STATE, *PARAMETERS), side, dtype)
    runs = [Run(program, cubes(rng, INPUTS, side, dtype), {}) for program in order]
    try:
        recording = Recording(programs, start, optimizers)
    except tg.TapeError as error:
        if "has since been overwritten" in str(error):
            reject()
        raise
    results = {
        name: [returned for _, returned in replay_poisoned(recording.tape, runs, target)]
        for name, target in targets.items()
    }
    oracle = Oracle(torch, programs, start, optimizers, recording.refused, TOLERANCE[dtype])
    for number, (program, inputs, _) in enumerate(runs):
        expected, complete = oracle.results(program, inputs, results["reference"][number])
        for device, returned in results.items():
            assert not complete or returned[number].keys() == expected.keys()
            for name, value in expected.items():
                assert_cells_agree(returned[number][name], value, dtype, f"{device}, run {number} of {program}, {name}")
        if not complete:
            break


def search(torch, targets, programs, orders, examples, name):
    @seed(f"{name} {EFFORT}")
    @settings(
        max_examples=examples * EFFORT,
        phases=[Phase.generate, Phase.shrink] if EFFORT > 1 else [Phase.generate],
        report_multiple_bugs=False,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(
        programs,
        st.sampled_from(orders),
        st.tuples(*[st.sampled_from(OPTIMIZERS)] * 2),
        st.sampled_from([3, 2, 5, 9]),
        st.sampled_from(["float64", "float32"]),
        SEEDS,
    )
    def agrees(programs, order, kinds, side, dtype, data_seed):
        check(torch, targets, programs, order, kinds, side, dtype, data_seed)

    agrees()


def targets_of(device):
    """The reference first, as PyTorch is given its random numbers."""
    fused = replace(choose_target(device, threads=2), fuse=True)
    return {"reference": choose_target("reference"), f"fused {device}": fused}


@pytest.mark.parametrize("name", OPERATIONS)
def test_each_operation(torch, name):
    body = st.tuples(statements([name]), statements(["backward"]).map(lambda s: s._replace(operands=(0, 1, 1))))
    search(torch, {"reference": choose_target("reference")}, st.fixed_dictionaries({"a": body}), ["a"], 3, name)


def test_whole_programs(torch, device):
    """Most run on the reference device, which goes through the same passes and compiles nothing."""
    examples = {"reference": 16, "cpu": 4, "cuda": 2}[device]
    search(torch, targets_of(device), PROGRAMS, ["aba", "aab", "abb"], examples, device)


def test_no_operation_is_left_out():
    functions = {name for name in tg.__all__ if inspect.isfunction(getattr(tg, name))}
    members = {name for name in dir(tg.Tensor) if not name.startswith("_") or name not in dir(object)}
    members = {name for name in members if not name.startswith("_") or name.startswith("__")} | {"__eq__", "__ne__"}
    members |= {"__lt__", "__le__", "__gt__", "__ge__"}
    of_files = {"cost", "from_commands", "from_onnx", "from_torch", "load"}
    actions = {"backward", "clip_grad_norm_", "clip_grad_value_", "copy_", "grad", "index_copy_", "no_grad"}
    facts = {"dim", "dtype", "id", "ndim", "numel", "requires_grad", "requires_grad_", "shape", "size", "__len__"}
    refusals = {name for name in members if getattr(tg.Tensor, name) in (tg.Tensor._no_value, tg.Tensor._augmented)}
    protocol = {"__array_ufunc__", "__dict__", "__module__", "__setitem__", "__weakref__", "__annotations__"}
    assert (functions | members) - of_files - actions - facts - refusals - protocol == OPERATIONS.keys()
