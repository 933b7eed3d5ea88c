"""The estimate's arithmetic, on made-up devices and clocks. Its error against a real clock is a benchmark."""

import numpy as np
import pytest

import tapegraph as tg
from tapegraph.reports import calibration, calibration_programs
from tapegraph.reports.estimate import ANY_KERNEL, Calibration, MemorySpeed, estimate_plan
from tapegraph.runtime.devices import choose_target
from tapegraph.runtime.executor import Executor
from tapegraph.runtime.plan import make_plan
from tapegraph.tape import data_of
from tests.tapegraph.reports.models import cnn

# A byte takes 1 ns from a cache of a megabyte, and 10 ns from beyond it.
MEMORY = MemorySpeed([1 << 20, (1 << 20) + 1], [1e-9, 1e-8])


@pytest.fixture
def quick_calibration(monkeypatch, tmp_path):
    monkeypatch.setattr(calibration, "FOLDER", str(tmp_path / "calibrations"))
    monkeypatch.setattr(calibration, "_SECONDS", 0)
    monkeypatch.setattr(calibration, "_FEWEST_RUNS", 1)
    monkeypatch.setattr(calibration, "_ROUNDS", 1)
    sizes = {"STREAM_ELEMENTS": [16, 256], "PRODUCTS": [(8, 8, 8)], "CONVOLUTIONS": [(1, 4, 2, 2, 3, 1, 1)]}
    for name, value in {**sizes, "GPU_SCALE": 1}.items():
        monkeypatch.setattr(calibration_programs, name, value)
    monkeypatch.setattr(calibration_programs, "FEATURE_MAPS", [])


def plan_of(tape, program="main", batch=1):
    data = data_of(tape)
    return make_plan(data, data.programs[program], {"batch": batch}, choose_target("cpu", 1))


@pytest.mark.parametrize(("layers", "seconds_a_byte"), [(3, 1e-9), (5, 1e-8)])
def test_weights_are_slow_once_they_outgrow_the_cache_together(layers, seconds_a_byte):
    tape = tg.Tape()
    weights = [tape.parameter(f"w{index}", np.ones((256, 256), np.float32)) for index in range(layers)]
    with tape.record("main"):
        x = tape.input("x", (1, 256))
        for weight in weights:
            x = tg.linear(x, weight)
        tape.output("y", x)
    found = estimate_plan(plan_of(tape), Calibration(0, MEMORY, {ANY_KERNEL: [0, 0, 1]}))
    assert found.seconds == pytest.approx(layers * 256 * 256 * 4 * seconds_a_byte, rel=0.02)


def test_a_look_up_counts_only_the_rows_that_it_takes():
    tape = tg.Tape()
    table = tape.parameter("table", np.ones((4096, 256), np.float32))
    with tape.record("main"):
        tape.output("y", tg.embedding(tape.input("ids", (8,), "int64"), table))
    found = estimate_plan(plan_of(tape), Calibration(0, MEMORY, {ANY_KERNEL: [0, 0, 1]}))
    assert found.seconds == pytest.approx(2 * 8 * 256 * 4 * 1e-9, rel=0.05)


def test_a_calibration_on_single_operations_predicts_a_model(monkeypatch):
    """On a made-up device, where each kind of kernel has a speed of its own."""
    speeds = {"product": 1e-10, "winograd": 7e-10, "map": 2e-9, "reduce": 4e-10}

    def seconds(plan):
        return np.array([1e-6 + step.cycles * speeds.get(step.kernel, 1e-9) for step in plan.steps])

    def timed(tape, target):
        plan = plan_of(tape)
        return calibration._Timing(plan, seconds(plan).sum(), seconds(plan))

    monkeypatch.setattr(calibration, "_timed", timed)
    monkeypatch.setattr(calibration, "_ROUNDS", 1)
    plan, fitted = plan_of(cnn(), "train", 256), calibration._calibrate(choose_target("cpu", 1))
    assert estimate_plan(plan, fitted).seconds == pytest.approx(seconds(plan).sum(), rel=0.02)


def test_no_weight_is_negative():
    samples = np.array([[1, cycles, 0, 2 * cycles - 1] for cycles in (1.0, 2, 3, 4)])
    assert min(calibration._fit(samples)) == 0


def test_the_layers_add_up_and_the_calibration_is_made_once(quick_calibration, monkeypatch, device):
    report = tg.cost(cnn(), "train", batch=4, device=device, estimate=True)
    outermost = [layer.estimated_seconds for layer in report.layers if "/" not in layer.name]
    assert sum(outermost) == pytest.approx(report.estimated_seconds)
    assert "Estimated time" in str(report)
    monkeypatch.setattr(Executor, "__init__", lambda *_: pytest.fail("something ran"))
    assert tg.cost(cnn(), "train", batch=4, device=device, estimate=True) == report
    assert tg.cost(cnn(), "train", batch=400, device=device, estimate=True).estimated_seconds > report.estimated_seconds
    assert "estimated_seconds" not in tg.cost(cnn(), "train", device=device).to_dict()
