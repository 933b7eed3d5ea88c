"""Kernels are given made-up times here, so that nothing depends on a clock."""

from dataclasses import replace

import numpy as np
import pytest

import tapegraph as tg
from tapegraph.reports import measure, roofline
from tapegraph.reports.page import html_page
from tapegraph.reports.roofline import Roofline
from tapegraph.reports.work import Work, step_work
from tapegraph.runtime.devices import choose_target
from tapegraph.runtime.plan import make_plan
from tapegraph.tape import data_of
from tests.tapegraph.reports.models import recomputing

ROOF = Roofline("float32", flops_per_second=1e9, bytes_per_second=1e8, launch_seconds=1e-6, streamed_bytes=10**6)


@pytest.mark.parametrize(
    ("flops", "moved", "seconds", "bound"),
    [
        (1e6, 10**4, 2e-3, "compute"),
        (1e6, 10**6, 2e-2, "memory"),
        (0, 10**6, 2e-2, "memory"),
        (10, 80, 2e-6, "launch"),
        (10, 80, 1e-3, "memory"),
    ],
)
def test_the_bound_is_what_takes_longest(flops, moved, seconds, bound):
    assert ROOF.bound(flops, moved, seconds) == bound


@pytest.mark.parametrize(
    ("work", "excuse"),
    [
        (Work(1.1e6, 1.1e6, 10**5, "float32"), None),
        (Work(3e6, 3e6, 100, "float32"), "unexplained"),
        (Work(3e6, 0.75e6, 100, "float32"), "fewer flops"),
        (Work(8e6, 2e6, 100, "float32"), "unexplained"),
        (Work(3e6, 3e6, 100, None), "fewer flops"),
        (Work(0, 0, 5 * 10**5, None), "cache"),
        (Work(0, 0, 2 * 10**6, None), "unexplained"),
    ],
)
def test_only_winograd_conventional_counts_and_caches_excuse_a_kernel_above_the_roof(work, excuse):
    assert ROOF.excuse(work, 1e-3) == excuse


def product():
    tape = tg.Tape()
    with tape.record("main"):
        tape.output("y", tape.input("a", (100, 100)) @ tape.input("b", (100, 100)))
    return tape


@pytest.mark.parametrize(
    ("rates", "kept", "contradicted"),
    [([2e9], 2e9, False), ([3e8, 2e9], 2e9, False), ([3e8, 5e8, 4e8], 5e8, True)],
)
def test_a_contradicted_roof_is_measured_again_and_then_flagged(
    quick_measurements, monkeypatch, rates, kept, contradicted
):
    roofs = [replace(ROOF, flops_per_second=rate, bytes_per_second=1e9) for rate in rates]
    monkeypatch.setattr(roofline, "measure_roofline", lambda target, dtype: roofs.pop(0))
    monkeypatch.setattr(measure, "_undisturbed", lambda runs: [1e-3])
    report = tg.cost(product(), "main", device="reference", measure=True)
    roof, (kernel,) = report.measured.roofline, report.measured.kernels
    assert (roofs, roof.flops_per_second, roof.contradicted) == ([], kept, contradicted)
    assert (kernel.bound, kernel.roofline_share) == ("compute", pytest.approx(2e9 / kept))
    for text in (str(report), html_page(report)):
        assert ("a kernel reaches 400% of it" in text) == contradicted


def work_of(tape, device, **switches):
    data = data_of(tape)
    plan = make_plan(data, data.programs["main"], {}, choose_target(device, **switches))
    return step_work(plan, [1.0] * len(plan.steps))


@pytest.mark.parametrize(("allow_winograd", "fraction"), [(True, 36 / 144), (False, (94 / 96) ** 2)])
def test_winograd_and_padding_save_flops_that_are_counted(allow_winograd, fraction):
    tape = tg.Tape()
    weight = tape.parameter("w", np.ones((64, 64, 3, 3), "float32"))
    with tape.record("main"):
        tape.output("y", tg.conv2d(tape.input("x", (4, 64, 32, 32)), weight, padding=1))
    (work,) = (each for each in work_of(tape, "cpu", allow_winograd=allow_winograd) if each.flops)
    count = 2 * 4 * 32 * 32 * 64 * 64 * 9
    assert (work.flops, work.fewest_flops, work.product_dtype) == (count, pytest.approx(count * fraction), "float32")


@pytest.mark.parametrize("device", ["reference", "cpu", "cuda"])
def test_a_slice_and_a_look_up_move_only_what_they_take(device):
    tape = tg.Tape()
    table = tape.state("table", np.ones((10_000, 16), "float32"))
    with tape.record("main"):
        tape.output("slice", tg.relu(table[:2]))
        tape.output("rows", tg.embedding(tape.input("ids", (3,), "int64"), table))
    moved = [work.bytes for work in work_of(tape, device)]
    assert 2 * 2 * 64 in moved
    assert max(moved) == 2 * 3 * 64 + 3 * 8


def test_the_steps_that_fill_one_buffer_write_it_once():
    tape = tg.Tape()
    with tape.record("main"):
        tape.output("y", tg.cat([tape.input(name, (100,)) for name in "abcd"]))
    assert [work.bytes for work in work_of(tape, "reference")] == [2 * 400] * 4


def test_recomputed_flops_count_for_their_layers_and_their_kernels(quick_measurements):
    report = recomputing("reference", measure=True)
    product, activation = 2 * 512 * 16 * 16, 512 * 16
    assert {op.recomputed_flops % product for op in report.ops if op.name == "LINEAR"} == {0}
    assert sum(layer.recomputed_flops for layer in report.layers) == report.recomputed_flops >= product + activation
    assert "Recomputed" in str(report).split("By layer\n")[1].splitlines()[0]
    products = [kernel for kernel in report.measured.kernels if report.ops[kernel.commands[0]].name == "LINEAR"]
    assert len(products) > 8
    assert sum(kernel.flops for kernel in products) == pytest.approx(len(products) * product)
