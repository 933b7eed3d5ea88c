"""The tools of the primitive graph: the checker, composite nodes, and what a plan depends on."""

from dataclasses import replace

import numpy as np
import pytest

import tapegraph as tg
from tapegraph.opcodes.dtypes import FLOAT64
from tapegraph.opcodes.primitives.formula import Formula
from tapegraph.opcodes.primitives.nodes import Compute
from tapegraph.opcodes.primitives.view import allocate
from tapegraph.runtime import plan
from tapegraph.runtime.checker import check_graph
from tapegraph.runtime.devices import Target, choose_target
from tapegraph.runtime.graph import lower_program
from tapegraph.runtime.printer import planning_text
from tapegraph.tape import data_of


def data_with(function, shape=(4, 6)):
    tape = tg.Tape()
    with tape.record("main"):
        tape.output("y", function(tape.input("x", shape)))
    return data_of(tape), data_of(tape).programs["main"]


def with_map(node, **changes):
    return Compute(node.core, replace(node.map, **changes), node.commands)


def with_last_term(node, **changes):
    *terms, last = node.map.formula.terms
    return with_map(node, formula=Formula((*terms, last._replace(**changes)), node.map.formula.results))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda first, second: [second, first], "node 0 .* reads .* before all of it is written"),
        (lambda first, second: [first], "is not written in full"),
        (lambda first, second: [first, second, first], "node 2 .* writes .* after that was read"),
        (
            lambda first, second: [Compute(None, first.map.transform(lambda view: view.slice(0, 0, 3)), ()), second],
            "before all",
        ),
        (
            lambda first, second: [first, with_map(second, inputs=(replace(second.map.inputs[0], offset=1),))],
            "elements 1 to 24",
        ),
        (
            lambda first, second: [first, with_map(second, inputs=(second.map.inputs[0].transposed(),))],
            r"shape \(6, 4\)",
        ),
        (lambda first, second: [first, with_map(second, outputs=(allocate((4, 6), FLOAT64),))], "it stores"),
        (lambda first, second: [first, with_last_term(second, operation="lt")], r"\(lt\) cannot be float32"),
        (lambda first, second: [first, with_last_term(second, operation="xor")], r"\(xor\) cannot be float32"),
        (lambda first, second: [first, with_last_term(second, operation="core", arguments=())], r"\(core\) cannot be"),
        (lambda first, second: [first, with_last_term(second, arguments=(9,))], "uses a later one"),
    ],
)
def test_the_checker_finds_a_broken_rule(spoil, message):
    graph = lower_program(*data_with(lambda x: x.exp().tanh()), {"batch": 1})
    check_graph(graph)
    graph.nodes = spoil(*graph.nodes)
    with pytest.raises(AssertionError, match=message):
        check_graph(graph)


def test_the_suite_checks_the_graph_after_each_pass(monkeypatch):
    monkeypatch.setattr(plan, "fuse", lambda graph: graph.nodes.reverse())
    with pytest.raises(AssertionError, match="after fusion: node 0"):
        plan.make_plan(*data_with(lambda x: x.exp().tanh()), {"batch": 1}, choose_target("cpu"))


def test_only_a_back_end_with_the_kernel_gets_a_composite_whole():
    data, program = data_with(lambda x: tg.scaled_dot_product_attention(x * 2, x, x) - x)

    def kernels(target):
        return [node.kernel for node in plan.make_plan(data, program, {"batch": 1}, target).graph.nodes]

    assert kernels(choose_target("cpu")) == ["map", "attention", "map"]
    assert kernels(Target("reference")).count("contract") == 2


def test_a_plan_depends_on_its_target_and_not_on_the_host(monkeypatch):
    data, program = data_with(lambda x: x @ x.t(), (100, 300))

    def text(target):
        steps = plan.make_plan(data, program, {"batch": 1}, target).steps
        return repr([step.arguments.layout for step in steps if step.kernel == "product"])

    monkeypatch.setenv("TAPEGRAPH_VECTOR_BITS", "128")
    narrow = choose_target("cpu", 2)
    wide = replace(narrow, machine=narrow.machine._replace(vector_bytes=32))
    before = text(narrow), text(wide)
    monkeypatch.setenv("TAPEGRAPH_VECTOR_BITS", "512")
    assert (text(narrow), text(wide)) == before
    assert before[0] != before[1]


def test_the_printer_shows_every_kind_of_node():
    tape = tg.Tape()
    table = tape.parameter("table", np.ones((5, 3), np.float32))
    with tape.record("main"):
        rows = tg.embedding(tape.input("ids", (4,), "int64"), table)
        (tg.scaled_dot_product_attention(rows, rows, rows) ** 2).sum().backward()
        tg.optim.SGD([table], lr=0.1).step()
    text = planning_text(data_of(tape), data_of(tape).programs["main"], {"batch": 1}, choose_target("reference"))
    for part in (
        "input ids[4]: int64",
        "gather(@table[4,3 strides 0,1], ",
        "core = sum from axis 2 on of t_gpu_0[4,4,3 strides 3,0,1] * t_gpu_0[4,4,3 strides 0,3,1]",
        "\n  attention  # 1 ATTENTION\n    contract",
        "core = max from axis 1 on of %2[4,4]",
        "\n  scatter  # ",
        "update @table = table%1\n",
        "fail if %0\n",
        "table%1 overwrites @table\n",
        " = contract(t_gpu_0)\n",
    ):
        assert part in text
    assert text.count("\n  attention  ") == 1
