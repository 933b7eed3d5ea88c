"""Which convolutions are planned for cuDNN, and what the real library makes of their descriptors. No GPU is needed."""

import json
import pickle
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest

import tapegraph as tg
from benchmarks.contenders import Work, record
from tapegraph.runtime import devices
from tapegraph.runtime.cuda import probe
from tapegraph.runtime.cuda.planning import cudnn as planning
from tapegraph.self_test.trials import TRIALS
from tapegraph.tape import tape_of
from tests.emulated.cudnn import STRICT_NAN, TENSOR_CORE
from tests.runtime.cuda.convolutions import CASES, Case, cudnn_steps, plan_of

needs_cudnn = pytest.mark.skipif(
    not probe.has_cudnn() or sys.platform != "linux", reason="cuDNN is not installed: pip install 'tapegraph[cudnn]'"
)
# As a cuda-pathfinder that is too old to know cuDNN would behave.
OLD_PATHFINDER = """
import runpy
from cuda import pathfinder
def load(name):
    raise pathfinder.DynamicLibUnknownError(name)
pathfinder.load_nvidia_dynamic_lib = load
runpy.run_module("tests.runtime.cuda.deviceless", run_name="__main__")
"""


def forward(image, weight, dtype="float32", **settings):
    tape = tg.Tape()
    with tape.record("main"):
        tape.output("y", tg.conv2d(tape.input("x", image, dtype), tape.input("w", weight, dtype), **settings))
    return tape


@pytest.mark.parametrize(
    ("tape", "settings", "suits"),
    [
        pytest.param(forward((8, 64, 64, 64), (64, 64, 1, 1)), {}, True, id="2**27 multiply-adds"),
        pytest.param(forward((8, 64, 64, 63), (64, 64, 1, 1)), {}, False, id="fewer"),
        pytest.param(forward((8, 64, 64, 64), (64, 64, 1, 1)), {"allow_cudnn": False}, False, id="off"),
        pytest.param(forward((8, 64, 64, 64), (64, 64, 1, 1), "float64"), {}, False, id="float64"),
        pytest.param(forward((8, 64, 64, 64), (64, 64, 3, 3), padding="same"), {}, True, id="even padding"),
        pytest.param(forward((8, 64, 64, 64), (64, 64, 3, 2), padding="same"), {}, False, id="uneven padding"),
        pytest.param(forward((64, 64, 64, 64), (64, 2, 5, 5), groups=32), {}, True, id="grouped"),
        pytest.param(forward((64, 64, 64, 64), (64, 1, 5, 5), groups=64), {}, False, id="depthwise"),
        pytest.param(forward((128, 64, 64, 64), (64, 64, 1, 1)), {}, False, id="beyond the workspace"),
        pytest.param(forward((128, 64, 64, 64), (64, 64, 1, 1)), {"allow_tf32": True}, True, id="the same in TF32"),
    ],
)
def test_which_convolutions_suit_it(tape, settings, suits):
    assert len(cudnn_steps(plan_of(tape, **settings))) == suits


def test_an_output_padding_that_makes_another_window_stays_ours(monkeypatch):
    monkeypatch.setattr(planning, "CUDNN_WORK", 1)
    for extra, passes in ((1, 3), (2, 0)):
        case = Case(
            "conv_transpose2d", (1, 2, 4, 4), (2, 2, 2, 2), {"stride": 2, "dilation": 3, "output_padding": extra}
        )
        assert len(cudnn_steps(plan_of(case.record()))) == passes


def test_the_cost_counts_one_capped_workspace_if_it_is_installed(monkeypatch):
    tape = tg.Tape()
    weight = tape.parameter("w", np.zeros((64, 64, 1, 1), np.float32))
    with tape.record("main"):
        x = tape.input("x", (128, 64, 64, 64))
        for _ in range(4):
            x = tg.conv2d(x, weight)
        tape.output("y", x)

    def arena(installed, **settings):
        monkeypatch.setattr(devices, "has_cudnn", lambda: installed)
        return tg.cost(tape, "main", device="cuda", allow_tf32=True, **settings).temporary_bytes

    assert arena(True) - arena(False) == 256 << 20
    assert arena(True, allow_cudnn=False) == arena(True, memory_limit="300MiB") == arena(False)


def test_only_nvidia_s_wheel_counts_as_installed(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "path", [str(tmp_path / "empty")])
    assert not probe.has_cudnn.__wrapped__()
    (tmp_path / "nvidia_cudnn_cu13-9.24.0.dist-info").mkdir()
    sys.path.append(str(tmp_path))
    assert probe.has_cudnn.__wrapped__()


def trial_steps():
    plans = [plan_of(tape_of(trial.make()[0]), allow_tf32=trial.allow_tf32) for trial in TRIALS]
    return [step for plan in plans for step in cudnn_steps(plan)]


def test_the_device_check_reaches_each_pass_in_each_precision():
    assert len({(step.kernel, step.problem.allow_tf32) for step in trial_steps()}) == 6


@needs_cudnn
def test_our_numbers_are_those_of_the_header():
    from tapegraph.runtime.cuda.libraries import cudnn_api as api

    header = Path(metadata.distribution(probe.CUDNN_PACKAGE).locate_file("nvidia/cudnn/include/cudnn_graph.h"))
    declared = re.findall(r"CUDNN_(\w+)(?: CUDNN_DEPRECATED_ENUM)?\s*= (\d+)", header.read_text())
    ours = {f"BACKEND_{each.name}_DESCRIPTOR": each.value for each in api.Kind}
    ours |= {f"TYPE_{each.name}": each.number for each in api.Type}
    ours |= {f"ATTR_{each.name}": each.number for each in api.Attribute}
    ours |= {f"NUMERICAL_NOTE_{each.name}": each.value for each in api.Note}
    ours |= {name: value for name, value in vars(api).items() if type(value) is int and not name.startswith("_")}
    assert {name: int(number) for name, number in declared if name in ours} == ours


def real_outcomes(problems, *launcher):
    command = [sys.executable, *(launcher or ("-m", "tests.runtime.cuda.deviceless"))]
    printed = subprocess.run(command, input=pickle.dumps(problems), stdout=subprocess.PIPE, check=True).stdout
    return json.loads(printed)


@needs_cudnn
def test_the_real_library_has_a_deterministic_engine_for_each_of_our_problems(monkeypatch):
    resnet = record(Work("ResNet-18", 64, "SGD"))
    large = [step for tf32 in (False, True) for step in cudnn_steps(plan_of(resnet, 64, allow_tf32=tf32))]
    large += trial_steps()
    monkeypatch.setattr(planning, "CUDNN_WORK", 1)
    small = [step for case in CASES.values() for step in cudnn_steps(plan_of(case.record()))]
    assert len(small) == 3 * len(CASES)
    assert len({step.problem for step in large}) > 60
    # The trial may take the weights' bytes from the workspace.
    rooms = {step.problem: step.workspace.nbytes - step.tensors[1].nbytes - 1024 for step in large + small}
    outcomes = dict(zip(rooms, real_outcomes(list(rooms.items()))["outcomes"], strict=True))
    for problem, outcome in outcomes.items():
        assert isinstance(outcome, dict), (problem, outcome)
        assert outcome["workspace"] <= rooms[problem]
    for step in large:
        assert outcomes[step.problem]["notes"] == [TENSOR_CORE] * step.problem.allow_tf32
    for step in small:
        assert outcomes[step.problem]["notes"] in ([], [STRICT_NAN])


@needs_cudnn
def test_the_real_library_refuses_a_wrong_size_and_loads_without_pathfinder():
    (step,) = cudnn_steps(plan_of(forward((8, 64, 64, 64), (64, 64, 3, 3))))
    problems = [step.problem, step.problem._replace(padding=(0, 1)), step.problem._replace(w=(64, 48, 3, 3))]
    found = real_outcomes([(problem, 1 << 30) for problem in problems], "-c", OLD_PATHFINDER)
    right, *wrong = found["outcomes"]
    assert right["notes"] == []
    assert all(outcome.startswith("cudnnBackendFinalize gave status 2") for outcome in wrong)
    assert json.loads(found["device"])["multiProcessorCount"] == 132
