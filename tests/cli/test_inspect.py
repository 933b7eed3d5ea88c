import json
import shutil
import subprocess
from xml.etree import ElementTree

import pytest

import tapegraph as tg
from tests.tapegraph.reports.models import cnn, named, raw_tape


@pytest.fixture
def tape(cli):
    cnn().save("cnn.tape")
    return "cnn.tape"


def test_the_listing_has_every_program_tensor_and_command(cli, tape):
    text = cli("inspect", tape).stdout
    for expected in ("Program 'train'", "Program 'predict'", "w1.exp_avg_sq", "# backward, in features/first"):
        assert expected in text
    assert "CONV2D x=x weight=w1 bias=b1 y->t_gpu_0[batch,4,10,10]" in text
    assert text.count("ADAM_STEP") == 5
    assert max(map(len, text.splitlines())) <= 80
    assert "\x1b" not in text


def test_json_describes_one_program(cli, tape):
    described = json.loads(cli("inspect", tape, "-p", "predict", "--json").stdout)
    assert {"id": "w2", "dtype": "float32", "shape": [8, 4, 3, 3], "kind": "parameter", "bytes": 1152} in described[
        "tensors"
    ]
    (program,) = described["programs"]
    assert program["inputs"] == [{"id": "x", "dtype": "float32", "shape": ["batch", 1, 12, 12]}]
    assert [(output["name"], output["shape"]) for output in program["outputs"]] == [("logits", ["batch", 10])]
    last = program["commands"][-1]
    assert (last["name"], last["opcode"], last["scope"]) == ("LINEAR", tg.Op.LINEAR, "head")
    assert last["operands"]["weight"] == "w3"


def test_an_infinite_operand_stays_valid_json(cli):
    buffer = tg.CommandBuffer()
    buffer.put_int(tg.Op.FILL)
    buffer.put_string("a")
    buffer.put_float(float("-inf"))
    tg.from_commands({"main": buffer}, {"a": [0.0]}).save("fill.tape")
    described = json.loads(cli("inspect", "fill.tape", "--json").stdout, parse_constant=pytest.fail)
    assert described["programs"][0]["commands"][0]["operands"] == {"y": "a", "value": "-inf"}


def test_an_empty_tape_and_mistakes(cli, tape):
    tg.Tape().save("empty.tape")
    assert "0 programs" in cli("inspect", "empty.tape").stdout
    assert "'train', 'predict'" in cli("inspect", tape, "-p", "test", status=1).stderr
    cli("inspect", tape, "--json", "--dot", status=2)


def test_markup_in_a_name_is_text(cli):
    named("[bold red]a[/] :smile:").save("odd.tape")
    assert cli("inspect", "odd.tape").stdout.count("[bold red]a[/] :smile:") >= 5


def test_an_edge_comes_from_the_latest_writer(cli):
    exp = tg.Op.EXP_ELEMENTWISE
    raw_tape([(exp, "a", "b"), (exp, "b", "a"), (exp, "a", "b")], a=[1.0], b=[1.0]).save("raw.tape")
    edges = [line.split(" [")[0].strip() for line in cli("inspect", "raw.tape", "--dot").stdout.splitlines()]
    assert [edge for edge in edges if "->" in edge] == [
        "p0_tensor0 -> p0_command0",
        "p0_command0 -> p0_command1",
        "p0_command1 -> p0_command2",
    ]


def test_the_costliest_command_has_the_strongest_colour(cli, tape):
    lines = cli("inspect", tape, "-p", "predict", "--dot").stdout.splitlines()
    blue = {line.split()[0]: int(line[-5:-3], 16) for line in lines if "command" in line and "fillcolor" in line}
    assert blue["p0_command2"] < blue["p0_command0"] < blue["p0_command1"] < blue["p0_command5"]


@pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")
def test_graphviz_draws_any_name_as_it_is(cli):
    name = 'a"]; b [URL="x"] <b>&lt;\\N\\'
    named(name).save("odd.tape")
    graph = cli("inspect", "odd.tape", "--dot").stdout
    drawn = subprocess.run(["dot", "-Tsvg"], input=graph, capture_output=True, text=True, check=True)
    assert not drawn.stderr
    assert [element.text for element in ElementTree.fromstring(drawn.stdout).findall(".//{*}text")].count(name) >= 4


def test_the_plan_is_for_the_device_and_the_batch_that_are_named(cli, model):
    on_cpu = cli("inspect", model, "--plan").stdout
    on_cuda = cli("inspect", model, "--plan", "-p", "predict", "--device", "cuda", "--batch", 7).stdout
    assert "program 'train' at batch 1 on cpu" in on_cpu
    assert "program 'predict' at batch 1 on cpu" in on_cpu
    assert on_cuda.startswith("program 'predict' at batch 7 on cuda\n\nafter lowering:\n  input x[7,")
    assert " = matmul(" in on_cuda
    assert "need --plan" in cli("inspect", model, "--batch", 7, status=2).stderr
    assert "neither --json" in cli("inspect", model, "--plan", "--json", status=2).stderr
