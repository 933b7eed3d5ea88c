import json
import math

import numpy as np
import pytest

import tapegraph as tg
from tapegraph.reports.layers import command_seconds
from tapegraph.session import executor_of
from tests.tapegraph.reports.models import chain, cnn, digits, named, resnet18


def passes(operation, x_shape, weight_shape, **settings):
    """The FLOPs of a product's forward pass and of its two gradients, at a batch of 3."""
    tape = tg.Tape()
    with tape.record("main"):
        x = tape.input("x", ("batch", *x_shape), requires_grad=True)
        y = getattr(tg, operation)(x, tape.parameter("w", np.ones(weight_shape, "float32")), **settings)
        tape.output("y", y)
        y.backward()
    ops = tg.cost(tape, "main", batch=3, device="reference").to_dict()["ops"]
    return [op["flops"] for op in ops if op["flops"]]


PRODUCTS = [
    ("conv2d", (4, 9, 11), (6, 4, 3, 2), {}, 2 * 7 * 10 * 6 * 4 * 3 * 2),
    ("conv2d", (4, 9, 11), (6, 2, 3, 3), {"groups": 2, "stride": 2, "padding": 1}, 2 * 5 * 6 * 6 * 2 * 3 * 3),
    ("conv2d", (4, 9, 9), (4, 1, 3, 3), {"groups": 4, "dilation": 2}, 2 * 5 * 5 * 4 * 1 * 3 * 3),
    ("conv_transpose2d", (4, 5, 6), (4, 3, 3, 2), {"stride": 2, "output_padding": 1}, 2 * 5 * 6 * 3 * 4 * 3 * 2),
    ("conv_transpose2d", (4, 5, 6), (4, 3, 3, 3), {"groups": 2, "stride": 3}, 2 * 5 * 6 * 6 * 2 * 3 * 3),
    ("linear", (5, 7), (11, 7), {}, 2 * 5 * 7 * 11),
    ("matmul", (2, 5, 7), (2, 7, 11), {}, 2 * 2 * 5 * 7 * 11),
]


@pytest.mark.parametrize(("operation", "x_shape", "weight_shape", "settings", "each"), PRODUCTS)
def test_each_pass_of_a_product_costs_what_the_formula_says(operation, x_shape, weight_shape, settings, each):
    assert passes(operation, x_shape, weight_shape, **settings) == [3 * each] * 3


@pytest.mark.parametrize(("operation", "x_shape", "weight_shape", "settings"), [case[:4] for case in PRODUCTS])
def test_products_count_as_in_pytorch(torch, operation, x_shape, weight_shape, settings):
    from torch.utils.flop_counter import FlopCounterMode

    # PyTorch overcounts the weight gradient of a grouped convolution.
    grouped = "groups" in settings
    x, weight = torch.ones(3, *x_shape, requires_grad=True), torch.ones(weight_shape, requires_grad=not grouped)
    function = getattr(torch.nn.functional, operation, torch.matmul)
    with FlopCounterMode(display=False) as counter:
        function(x, weight, **settings).sum().backward()
    assert sum(passes(operation, x_shape, weight_shape, **settings)[: 2 if grouped else 3]) == counter.get_total_flops()


def test_darts_convolution_counts_as_dart_does():
    tape = tg.Tape()
    weight, bias = tape.parameter("w", np.ones((5, 3, 2, 4), "float32")), tape.parameter("b", [0.0] * 5)
    with tape.record("main"):
        tape.output("y", tg.conv2d_multi_channel(tape.input("x", (3, 8, 9)), weight, bias, 2, 4))
    assert tg.cost(tape, "main").flops == 2 * 7 * 6 * 5 * 3 * 2 * 4


def test_a_row_describes_its_command():
    report = json.loads(json.dumps(tg.cost(cnn(), "train", batch=5, device="reference").to_dict()))
    flops, moved = 2 * 5 * 10 * 10 * 4 * 9, 4 * (5 * 144 + 36 + 4 + 5 * 400)
    assert report["ops"][0] == {
        "index": 0,
        "name": "CONV2D",
        "phase": "forward",
        "scope": "features/first",
        "output": "t_gpu_0",
        "shape": [5, 4, 10, 10],
        "parameters": 40,
        "flops": flops,
        "bytes": moved,
        "intensity": flops / moved,
        "share": flops / report["flops"],
    }
    assert (report["program"], report["batch"], report["device"]) == ("train", 5, "reference")


def test_totals_add_up_and_count_each_parameter_once():
    report = tg.cost(cnn(), "train", batch=5, device="reference")
    outermost = [layer for layer in report.layers if "/" not in layer.name]
    for rows in (report.ops, report.phases, report.opcodes, outermost):
        assert (sum(row.flops for row in rows), sum(row.bytes for row in rows)) == (report.flops, report.bytes)
        assert math.isclose(sum(row.share for row in rows), 1)
    assert [phase.name for phase in report.phases] == ["forward", "backward", "update"]
    parameters = {layer.name: layer.parameters for layer in report.layers if layer.name}
    assert parameters == {"features": 328, "features/first": 40, "features/second": 288, "head": 1290}
    assert report.parameters == 328 + 1290


@pytest.mark.parametrize("program", ["train", "predict"])
def test_the_report_is_what_a_session_allocates(device, program, monkeypatch):
    tape, blocks = cnn(), []
    inputs = digits(7) if program == "train" else {"x": digits(7)["x"]}
    with tg.Session(tape, device) as session:
        executor = executor_of(session)
        block_type = type(executor.arena)
        create = block_type.__init__
        monkeypatch.setattr(block_type, "__init__", lambda block, *rest: blocks.append(block) or create(block, *rest))
        session.run(program, inputs)
        report = tg.cost(tape, program, batch=7, device=device)
        assert report.temporary_bytes == executor.arena.nbytes
        assert report.memory.session_bytes == sum(block.nbytes for block in (*blocks, *executor.pool.blocks.values()))
    assert (report.memory.packed_bytes > 0) == ((device, program) == ("cpu", "predict"))
    memory, moments = report.memory, 2 * 4 * 1618 + 4 + 8
    assert memory.parameter_bytes == 4 * 1618
    assert (memory.optimizer_bytes, memory.unused_bytes) == ((moments, 0) if program == "train" else (0, moments))


def test_the_tensors_at_the_peak_are_named():
    tape = tg.Tape()
    up, down = (tape.state(name, np.ones((rows, 800 // rows), "float32")) for name, rows in (("u", 100), ("d", 8)))
    with tape.record("main"):
        x = tape.input("x", ("batch", 8))
        wide = tg.linear(x, up)
        narrow = tg.linear(wide, down)
        tape.output("y", narrow + x)
    memory = tg.cost(tape, "main", batch=2, device="reference").memory
    alive = {tensor.id: (tensor.bytes, tensor.command) for tensor in memory.alive_at_peak}
    assert alive == {wide.id: (800, 0), narrow.id: (64, 1), "x": (64, None)}
    assert [tensor.shape for tensor in memory.alive_at_peak] == [[2, 100], [2, 8], [2, 8]]
    assert (memory.peak.bytes, memory.peak.command) == (928, 1)
    assert [moment.bytes for moment in memory.timeline] == [864, 928, 128]


def test_a_layer_s_memory_is_the_most_that_its_temporaries_take_at_once():
    tape = tg.Tape()
    with tape.record("main"):
        x = tape.input("x", (1, 8))
        for scope, width in (("a/wide", 100), ("a/narrow", 10), ("a/last", 20), ("b", 3)):
            with tape.scope(scope):
                x = tg.linear(x, tape.state(scope, np.ones((width, x.shape[1]), "float32")))
        tape.output("y", x)
    held = {layer.name: layer.temporary_bytes // 4 for layer in tg.cost(tape, "main", device="reference").layers}
    assert held == {"a": 100 + 10, "a/wide": 100, "a/narrow": 10, "a/last": 20, "b": 3}


def test_fused_commands_share_a_kernel_s_time_by_their_flops():
    kernels = [((), 1.0), ((0, 1), 8.0), ((2, 3), 4.0), ((), 2.0)]
    assert command_seconds([30, 10, 0, 0, 5], kernels) == [1 + 6, 2, 2 + 1, 2 + 1, 0]


def test_kernels_counts_the_launches_of_a_replay(stand_in):
    with tg.Session(cnn(), "cuda") as session:
        stand_in.launched.clear()
        session.run("train", digits(2))
    report = tg.cost(cnn(), "train", batch=2, device="cuda")
    assert report.kernels == sum("copy" not in name for name in stand_in.launched) < len(report.memory.timeline)
    assert tg.cost(chain(3), "main", device="reference").kernels == 3


@pytest.mark.parametrize("planned_for", ["reference", "cpu", "cuda"])
def test_the_arena_of_resnet18_training_is_near_the_peak(planned_for):
    for batch in (4, 32):
        report = tg.cost(resnet18(), "train", batch=batch, device=planned_for, threads=2)
        assert report.parameters == 11_689_512
        assert report.memory.peak.bytes <= report.temporary_bytes <= 1.15 * report.memory.peak.bytes


def test_a_long_tape_is_summarised_at_80_columns():
    lines = str(tg.cost(chain(300), "main", device="reference")).splitlines()
    assert len(lines) < 70
    assert "... and 285 more, with 95.0% of the FLOPs; --top N shows N" in lines


@pytest.mark.parametrize("name", ["w" * 300, "畳" * 100, "a/" * 100])
def test_long_names_keep_to_80_columns(name):
    from rich.cells import cell_len

    text = str(tg.cost(named(name), name, batch=10**9, device="reference"))
    assert max(map(cell_len, text.splitlines())) <= 80
    assert "24.0G" in text


def test_a_notebook_gets_escaped_html():
    html = tg.cost(named("<img src=x>"), "<img src=x>", device="reference")._repr_html_()
    assert "<table>" in html
    assert "&lt;img src=x&gt;" in html
    assert "<img" not in html


def test_a_program_without_commands_costs_nothing():
    tape = tg.Tape()
    with tape.record("main"):
        pass
    report = tg.cost(tape, "main", device="reference")
    assert (report.flops, report.temporary_bytes, report.ops) == (0, 0, [])
    assert "A session allocates" in str(report)


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"batch": 0}, "at least 1"), ({"batch": 1.5}, "batch size"), ({"device": "tpu"}, "unknown device")],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(tg.TapeError, match=message):
        tg.cost(cnn(), "train", **settings)


def test_a_result_with_no_elements_costs_nothing():
    tape = tg.Tape()
    with tape.record("main"):
        tape.output("y", tg.avg_pool2d(tape.input("x", (0, 2, 4, 4)), 2))
    report = tg.cost(tape, "main")
    assert (report.flops, report.memory.peak.bytes, report.memory.alive_at_peak) == (0, 0, [])
