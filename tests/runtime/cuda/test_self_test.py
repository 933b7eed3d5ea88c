"""A GPU's first session, and `tapegraph devices --check`, with faults planted in the emulator."""

import shutil
from functools import cache

import pytest

import tapegraph as tg
from benchmarks.contenders import Work, record
from tapegraph.runtime.cache import cache_folder
from tapegraph.runtime.devices import choose_target
from tapegraph.runtime.plan import make_plan
from tapegraph.self_test import trust
from tapegraph.self_test.trials import SELF_TEST, TRIALS
from tapegraph.tape import data_of
from tests.cli.conftest import cli  # noqa: F401  A fixture.
from tests.conformance.test_conformance import FIXED_CASES
from tests.emulated import Gpu, machine
from tests.emulated.decoder import Program
from tests.emulated.machine import KernelError

# ruff: noqa: F811 - the tests name the imported fixture.


@pytest.fixture
def new_gpu(stand_in, monkeypatch, tmp_path):
    """One that has not passed yet. The compiled kernels stay in the usual cache, and passes go to a new one."""
    cached = trust.cached

    def cached_apart(key, build):
        def build_as_usual():
            with monkeypatch.context() as patch:
                patch.setenv("TAPEGRAPH_CACHE", str(usual))
                return build()

        with monkeypatch.context() as patch:
            patch.setenv("TAPEGRAPH_CACHE", str(tmp_path / "passes"))
            return cached(key, build_as_usual)

    usual = cache_folder()
    monkeypatch.setattr(trust, "cached", cached_apart)
    monkeypatch.setattr(trust, "_passed", set())
    monkeypatch.setattr(trust, "_warned_of", set())
    return stand_in


@pytest.fixture
def plant(monkeypatch):
    """Has the emulator run one kernel with an instruction replaced, or with no replacement, crash in it."""

    def plant(kernel, instruction=None, replacement=None):
        launch = machine.launch
        altered = cache(lambda program: Program(program.ptx.replace(instruction, replacement)))

        def faulty(program, *arguments):
            if program.name == kernel and instruction is None:
                raise KernelError("a planted crash")
            launch(altered(program) if program.name == kernel else program, *arguments)

        monkeypatch.setattr(machine, "launch", faulty)

    return plant


def launches_to_open(driver, device="auto"):
    """As a new process would."""
    trust._passed.clear()
    before = driver.calls["cuGraphLaunch"]
    with tg.Session(tg.Tape(), device) as session:
        assert session.device == "cuda"
    return driver.calls["cuGraphLaunch"] - before


def test_a_pass_is_remembered_for_that_gpu_driver_and_version(new_gpu, monkeypatch, tmp_path):
    assert [launches_to_open(new_gpu), launches_to_open(new_gpu, "cuda")] == [len(SELF_TEST), 0]
    monkeypatch.setattr(new_gpu, "version", 13_010)
    assert [launches_to_open(new_gpu), launches_to_open(new_gpu)] == [len(SELF_TEST), 0]
    new_gpu.gpus = [Gpu("Another card")]
    assert launches_to_open(new_gpu) == len(SELF_TEST)
    monkeypatch.setattr("tapegraph.runtime.cuda.backend.software_versions", lambda: "a later release")
    assert launches_to_open(new_gpu) == len(SELF_TEST)
    shutil.rmtree(tmp_path / "passes")
    assert launches_to_open(new_gpu) == len(SELF_TEST)


@pytest.mark.parametrize(
    ("kernel", "instruction", "replacement", "named"),
    [
        ("copy", "%tid.x", "%ctaid.x", r"copy \(copy\)"),
        ("map", "add.rn.f32", "sub.rn.f32", r"map \(element-wise map\)"),
        ("map", "xor.b64", "or.b64", r"map \(random numbers\)"),
        ("reduce", "add.rn.f32", "sub.rn.f32", r"reduce \(reduction\)"),
        ("rows", "add.rn.f32", "sub.rn.f32", r"rows \(row-wise map\)"),
        ("scatter", "add.rn.f32", "sub.rn.f32", r"reduce or scatter \(scatter\)"),
        ("product", "add.rn.f32", "sub.rn.f32", r"map or conv \(convolution\)"),
        ("joined", "div.rn.f32", "mul.rn.f32", r"map \(maps joined in an update\)"),
        ("product", None, None, r"matmul \(matrix product\).*ILLEGAL_ADDRESS"),
    ],
)
def test_a_faulty_kernel_is_named(new_gpu, plant, kernel, instruction, replacement, named):
    plant(f"tapegraph_{kernel}", instruction, replacement)
    with pytest.raises(tg.DeviceError, match=f"cuda failed its self-test in the kernel {named}"):
        tg.Session(tg.Tape(), "cuda")


@pytest.mark.parametrize("fault", [("add.rn.f32", "sub.rn.f32"), ()], ids=["wrong", "crashing"])
def test_auto_warns_once_and_takes_the_cpu(new_gpu, plant, fault):
    plant("tapegraph_scatter", *fault)
    with pytest.warns(UserWarning, match="the CPU is used, because cuda failed .* scatter") as warned:
        devices = [tg.Session(tg.Tape(), threads=1).device for _ in range(3)]
    assert devices == ["cpu"] * 3
    assert [warning.filename for warning in warned] == [__file__]


def test_a_failure_is_not_held_against_a_gpu_that_is_asked_for(new_gpu, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(new_gpu.failing, "cuMemAlloc", 2)
        with pytest.warns(UserWarning, match="out of memory"):
            assert tg.Session(tg.Tape()).device == "cpu"
    assert launches_to_open(new_gpu, "cuda") == len(SELF_TEST)


def test_the_check_prints_a_line_for_each_trial_and_the_versions(stand_in, cli):
    lines = [line.split() for line in cli("devices", "--check").stdout.splitlines()]
    assert [line[0] for line in lines if line[1:2] == ["ok"]] == ["cpu"] * len(TRIALS) + ["cuda:0"] * len(TRIALS)
    assert {"Emulated", "driver", "13.0", "numba-cuda", "0.30.4"} <= {word for line in lines for word in line}


def test_the_check_fails_on_a_wrong_kernel_and_on_a_wrong_library(stand_in, cli, plant, monkeypatch):
    chosen = [trial for trial in TRIALS if trial.name in ("scatter", "reduction", "large product")]
    monkeypatch.setattr("tapegraph.cli.commands.devices.TRIALS", chosen)
    monkeypatch.setattr(stand_in.cublas, "error", 1)
    plant("tapegraph_scatter", "add.rn.f32", "sub.rn.f32")
    result = cli("devices", "--check", status=1)
    scatter, library = (line for line in result.stdout.splitlines() if "FAILED" in line)
    assert "values of 'result0' differ from the reference" in scatter
    assert "cuBLAS failed" in library
    assert "2 of the trials failed" in result.stderr


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_every_kernel_has_a_trial(device):
    def kernels(data, batch=1):
        target = choose_target(device, 2)
        plans = [make_plan(data, program, {"batch": batch}, target) for program in data.programs.values()]
        # The parts of any split product are added by the same kernel.
        return {step.kernel.removesuffix("_sum") for plan in plans for step in (*plan.packing, *plan.steps)}

    tapes = [*(case.make("float32")[0] for case in FIXED_CASES), record(Work("Mixed CNN", 3, "Adam"))]
    used = set().union(*(kernels(data_of(tape), 3) for tape in tapes))
    assert used - set().union(*(kernels(trial.make()[0]) for trial in TRIALS)) == set()
