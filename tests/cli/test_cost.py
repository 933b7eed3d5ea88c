import csv
import io
import json
import os
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest

import tapegraph as tg
from tapegraph.reports.estimate import ANY_KERNEL, Calibration, MemorySpeed
from tapegraph.tape import data_of
from tests.runtime.test_memory_limit import chain as layered
from tests.tapegraph.reports.models import chain, cnn, digits, named


@pytest.fixture
def cost(cli, quick_measurements):
    cnn().save("cnn.tape")

    def run(*arguments, file="cnn.tape", device="reference", status=0):
        return cli("cost", file, "--device", device, *arguments, status=status)

    return run


def as_json(cost, *arguments, **settings):
    return json.loads(cost("--format", "json", *arguments, **settings).stdout)


def test_the_table_shows_every_program_plainly(cost):
    text = cost("--batch", 4).stdout
    assert text == "\n\n".join(str(tg.cost(cnn(), name, batch=4, device="reference")) for name in cnn().programs) + "\n"
    assert text.isascii()
    assert "\x1b" not in text
    assert max(map(len, text.splitlines())) <= 80


def test_json_is_the_library_s_report(cost, device):
    assert as_json(cost, "-p", "train", device=device) == tg.cost(cnn(), "train", device=device).to_dict()


def test_planning_loads_no_compiler(cost):
    script = """
import sys
from tapegraph.cli.main import main
for arguments in (["inspect"], ["inspect", "--dot"], ["cost"], ["cost", "-p", "train", "--format", "html"]):
    main([*arguments, "cnn.tape"], standalone_mode=False)
main(["cost", "cnn.tape", "--device", "cuda"], standalone_mode=False)
assert not {"numba", "llvmlite", "cuda", "torch"} & sys.modules.keys()
"""
    root = str(Path(tg.__file__).parent.parent)
    subprocess.run(
        [sys.executable, "-c", script], check=True, capture_output=True, env=os.environ | {"PYTHONPATH": root}
    )


def test_rows_are_sorted_and_cut(cost):
    every = as_json(cost, "-p", "train")["ops"]
    rows = csv.DictReader(io.StringIO(cost("-p", "train", "--format", "csv", "--sort", "bytes", "--top", 3).stdout))
    assert [int(row["bytes"]) for row in rows] == sorted((op["bytes"] for op in every), reverse=True)[:3]
    table = cost("-p", "predict", "--top", 1).stdout.split("Commands by flops\n")[1].splitlines()
    assert [line.split()[:2] for line in table[1:]] == [["2", "CONV2D"], ["...", "and"]]


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "a;=1"])
def test_csv_holds_no_formula(cost, name):
    named(name).save("odd.tape")
    rows = list(csv.reader(io.StringIO(cost("--format", "csv", file="odd.tape").stdout)))
    assert rows[1][3].replace("'", "") == name
    assert not any(part.strip().startswith(tuple("=+-@")) for row in rows for cell in row for part in cell.split(";"))


@pytest.mark.parametrize(("size", "limit"), [("2MiB", 2 << 20), ("1.5 MB", 1_500_000), ("300000", 300_000)])
def test_fit_finds_the_largest_batch(cost, device, size, limit):
    report = as_json(cost, "-p", "train", "--fit", size, device=device)
    assert report["memory"]["session_bytes"] <= limit == report["fit_bytes"]
    assert tg.cost(cnn(), "train", batch=report["batch"] + 1, device=device).memory.session_bytes > limit
    assert cost("-p", "train", "--fit", size, device=device).stdout.endswith(f" is {report['batch']}\n")


def test_an_estimate_reads_no_weights_and_orders_the_layers(cost, monkeypatch):
    free = Calibration(0, MemorySpeed([1], [0]), {ANY_KERNEL: [0.5, 0, 0]})
    monkeypatch.setattr("tapegraph.reports.cost.calibration_of", lambda target: free)
    content = bytearray(Path("cnn.tape").read_bytes())
    content[content.index(max(data_of(cnn()).values.values(), key=np.size).tobytes())] ^= 1
    Path("damaged.tape").write_bytes(content)
    cost("-p", "train", "--measure", file="damaged.tape", status=1)
    report = as_json(cost, "-p", "train", "--estimate", "--depth", 1, "--sort", "time", file="damaged.tape")
    assert report["estimated_seconds"] == 0.5 * report["kernels"]
    times = [layer["estimated_seconds"] for layer in report["layers"]]
    assert times == sorted(times, reverse=True)
    assert sum(times) == pytest.approx(report["estimated_seconds"])


def test_fit_stops_at_the_batch_that_cuda_can_index(cost):
    layered(2).save("wide.tape")
    report = as_json(cost, "-p", "train", "--fit", "1TiB", file="wide.tape", device="cuda")
    assert report["batch"] == report["batch_with_recomputation"] == (2**31 - 1) // 16


def test_fit_says_how_large_a_batch_recomputation_allows(cost):
    layered(12).save("deep.tape")
    report = as_json(cost, "-p", "train", "--fit", "1MB", file="deep.tape")
    larger = report["batch_with_recomputation"]
    assert larger > 1.3 * report["batch"]
    limited = ["-p", "train", "--memory-limit", "1MB"]
    assert as_json(cost, *limited, "--fit", "1MB", file="deep.tape")["batch"] == larger
    assert "Recomputed FLOPs" in cost(*limited, "--batch", larger, file="deep.tape").stdout
    assert "the least that would do" in cost(*limited, "--batch", larger + 1, file="deep.tape", status=1).stderr
    assert f"the batch can be {larger}\n" in cost("-p", "train", "--fit", "1MB", file="deep.tape").stdout


@pytest.mark.parametrize(
    "arguments",
    [
        ["run", "-p", "train", "-i"],
        ["diff", "--against", "reference", "-p", "train", "-i"],
        ["train", "--batch-size", 512, "--save", "out.tape", "--data"],
    ],
)
def test_commands_that_run_a_program_heed_the_memory_limit(cli, arguments):
    layered(12).save("deep.tape")
    np.savez("rows.npz", x=np.ones((512, 16), np.float32))
    command = [arguments[0], "deep.tape", *arguments[1:], "rows.npz", "--device", "reference", "--memory-limit"]
    assert "the least that would do" in cli(*command, "100kB", status=1).stderr
    cli(*command, "2MB")


def test_without_a_batch_size_the_smallest_that_works_is_taken(cost):
    tape = tg.Tape()
    with tape.record("main"):
        tape.output("y", tape.input("x", ("batch", 2))[2])
    tape.save("third.tape")
    assert as_json(cost, file="third.tape")["batch"] == 3
    assert "cannot take a batch of 2" in cost("--batch", 2, file="third.tape", status=1).stderr


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--format", "json"], 2, "'train', 'predict'"),
        (["--fit", "1KiB"], 1, "a batch of 1 already needs"),
        (["--fit", "lots"], 2, "such as 2GiB"),
        (["--fit", "1GiB", "--batch", 2], 2, "only one"),
        (["--batch", 0], 2, "--batch"),
        (["--depth", 0], 2, "--depth"),
        (["--sort", "time"], 2, "needs --measure"),
        (["-i", "x.npy"], 2, "needs --measure"),
        (["-o", "cnn.tape"], 2, "would overwrite"),
        (["-p", "train", "--trace", "cnn.tape"], 2, "would overwrite"),
        (["-p", "train", "--trace", "a", "-o", "a"], 2, "same file"),
        (["-o", "missing/report.txt"], 1, "cannot write"),
    ],
)
def test_mistakes_get_a_message(cost, arguments, status, message):
    assert message in cost(*arguments, status=status).stderr


def test_fixed_sizes_have_no_batch_to_fit(cost):
    tape = tg.Tape()
    with tape.record("main"):
        tape.output("y", tg.relu(tape.input("x", (2,))))
    tape.save("fixed.tape")
    assert "no batch to fit" in cost("--fit", "1GiB", file="fixed.tape", status=1).stderr


def test_measuring_times_each_kernel_and_leaves_the_file(cost, device):
    before = Path("cnn.tape").read_bytes()
    report = as_json(cost, "-p", "train", "--measure", "--batch", 2, device=device)
    assert Path("cnn.tape").read_bytes() == before
    measured = report["measured"]
    kernels, roof = measured["kernels"], measured["roofline"]
    served = {index for kernel in kernels for index in kernel["commands"]}
    assert served >= {op["index"] for op in report["ops"] if op["name"].startswith(("CONV", "LINEAR", "ADAM"))}
    assert sum(kernel["flops"] for kernel in kernels) == pytest.approx(sum(report["ops"][i]["flops"] for i in served))
    assert sum(kernel["seconds"] for kernel in kernels) == pytest.approx(measured["kernel_seconds"])
    slowest = max(kernels, key=lambda kernel: kernel["seconds"])
    least = max(slowest["flops"] / roof["flops_per_second"], slowest["bytes"] / roof["bytes_per_second"])
    assert slowest["roofline_share"] == pytest.approx(least / slowest["seconds"])
    assert {kernel["bound"] for kernel in kernels} <= {"compute", "memory", "launch"}
    seconds = {layer["name"]: layer["seconds"] for layer in report["layers"]}
    assert seconds["features"] == pytest.approx(seconds["features/first"] + seconds["features/second"])
    assert seconds["features"] + seconds["head"] + seconds[""] == pytest.approx(measured["kernel_seconds"])


def test_a_depth_folds_every_format_to_layers_that_add_up(cost):
    whole = as_json(cost, "-p", "train")
    assert "seconds" not in whole["layers"][0]
    for depth, names in ((1, ["features", "head", ""]), (2, ["features/first", "features/second", "head", ""])):
        layers = as_json(cost, "-p", "train", "--depth", depth)["layers"]
        assert layers == [layer for layer in whole["layers"] if layer["name"] in names]
        assert sum(layer["flops"] for layer in layers) == whole["flops"]
        rows = csv.DictReader(io.StringIO(cost("-p", "train", "--depth", depth, "--format", "csv").stdout))
        assert list(rows) == [{key: str(value) for key, value in layer.items()} for layer in layers]
    text = cost("-p", "predict", "--depth", 2, "--measure", "--top", 2).stdout
    table = [line.split() for line in text.split("By layer, to depth 2\n")[1].splitlines()]
    assert table[0] == ["Layer", "Params", "FLOPs", "Bytes", "Share", "Memory", "Time"]
    assert [row[:2] for row in table[1:4]] == [["features/second", "288"], ["features/first", "40"], ["...", "and"]]


def test_a_folded_layer_s_own_commands_get_a_row(cost):
    tape = tg.Tape()
    with tape.record("main"), tape.scope("block"):
        with tape.scope("inner"):
            x = tg.relu(tape.input("x", (3,)))
        tape.output("y", x.repeat(2) * 2)
    tape.save("block.tape")
    rows = cost("--depth", 2, file="block.tape").stdout.splitlines()[-2:]
    assert [row.split()[:4] for row in rows] == [["block/inner", "0", "3", "24"], ["block", "(own)", "0", "6"]]


def test_given_inputs_set_the_batch_and_are_checked(cost):
    np.savez("good.npz", **digits(5))
    np.savez("bad.npz", **digits(2) | {"y": [3, 10]})
    text = cost("-p", "train", "--measure", "-i", "good.npz").stdout
    assert "batch 5 on reference" in text
    assert "GFLOP/s" in text
    assert max(map(len, text.splitlines())) <= 80
    assert "out of range" in cost("-p", "train", "--measure", "-i", "bad.npz", status=1).stderr


@pytest.mark.parametrize("labels_of", [lambda y: y[:, 1], lambda y: y[:, 0] + y[:, 1]], ids=["sliced", "computed"])
def test_made_up_indices_are_in_range(cost, labels_of):
    tape = tg.Tape()
    with tape.record("main"):
        labels = labels_of(tape.input("y", ("batch", 2), "int64"))
        tape.output("loss", tg.cross_entropy(tape.input("x", ("batch", 3)), labels))
    tape.save("labels.tape")
    assert as_json(cost, "--measure", "--batch", 50, file="labels.tape")["measured"]["kernels"]


def test_the_trace_has_each_kernel_once_without_overlap(cost):
    chain(3).save("chain.tape")
    cost("--trace", "trace.json", "-o", "report.csv", "--format", "csv", file="chain.tape")
    events = json.loads(Path("trace.json").read_text())["traceEvents"]
    tracks = {event["args"]["name"]: event["tid"] for event in events if event["name"] == "thread_name"}
    spans = {name: [each for each in events if each["ph"] == "X" and each["tid"] == tracks[name]] for name in tracks}
    assert [span["args"]["commands"] for span in spans["Kernels"]] == [["0 RELU_ND"], ["1 RELU_ND"], ["2 RELU_ND"]]
    assert [span["name"] for span in spans["Layers"] + spans["Phases"]] == ["layer0", "layer1", "layer2", "forward"]
    assert all(0 < b["ts"] - a["ts"] - a["dur"] < 0.01 for a, b in pairwise(spans["Kernels"]))
    seconds = [float(row["seconds"]) for row in csv.DictReader(io.StringIO(Path("report.csv").read_text()))]
    assert spans["Phases"][0]["dur"] == pytest.approx(1e6 * sum(seconds), abs=0.01)
