"""Operations take no more passes over their input than they must, once fused."""

import numpy as np
import pytest

import tapegraph as tg
from tapegraph.runtime import plan
from tapegraph.runtime.devices import Target
from tapegraph.runtime.graph import lower_program
from tapegraph.tape import data_of

SHAPE = (6, 4, 5, 7)


def passes(function, backward=False):
    """The kernels that read or write a tensor at least as large as the input."""
    tape = tg.Tape()

    def vector(*shape):
        return tape.parameter(f"v{len(tape.parameters())}", np.ones(shape, np.float32))

    with tape.record("main"):
        x = tape.input("x", SHAPE, requires_grad=True)
        y = function(x, vector)
        tape.output("y", y)
        if backward:
            y.backward(tape.input("dy", y.shape))
            for each in (x, *tape.parameters()):
                tape.output(each.id, each.grad)
    graph = lower_program(data_of(tape), data_of(tape).programs["main"], {"batch": 1})
    for _, rewrite in plan.passes(Target("cpu")):
        rewrite(graph)
    return [node for node in graph.nodes if max(each.count for each in (*node.reads, *node.writes)) >= np.prod(SHAPE)]


def kernels(nodes):
    return " ".join(node.kernel for node in nodes)


def test_batch_norm_for_inference_is_a_scale_and_a_shift_in_the_convolutions_epilogue():
    def block(x, vector):
        convolved = tg.conv2d(x.permute(0, 3, 1, 2), vector(4, 7, 1, 1))
        return tg.relu(tg.batch_norm(convolved, vector(4), vector(4), vector(4), vector(4))).permute(0, 2, 3, 1)

    (node,) = passes(block)
    operations = [term.operation for term in node.map.formula.terms]
    assert node.kernel == "convolve"
    assert [each for each in operations if each not in ("core", "load", "literal")] == ["mul", "add", "lt", "where"]


@pytest.mark.parametrize(
    ("function", "forward", "backward"),
    [
        (
            lambda x, v: tg.relu(tg.batch_norm(x, None, None, v(4), v(4), True)),
            "reduce reduce map",
            "reduce reduce map",
        ),
        (lambda x, v: tg.group_norm(x, 2, v(4), v(4)), "reduce reduce map", "reduce reduce map"),
        (lambda x, v: tg.layer_norm(x, 7, v(7), v(7)), "reduce reduce map", "reduce reduce reduce reduce map"),
        (lambda x, v: tg.rms_norm(x, 7, v(7)), "reduce map", "reduce reduce map"),
        (lambda x, v: tg.softmax(x, 1), "reduce reduce map", "reduce map"),
        # One more counts the ties for the top, so that logarithms near 0 keep their digits.
        (lambda x, v: tg.log_softmax(x, 1), "reduce reduce reduce map", "reduce map"),
    ],
)
def test_norms_and_softmax_take_the_fewest_reductions(function, forward, backward):
    def between_products(x, vector):
        return function(x @ vector(7, 7), vector) @ vector(7, 7)

    planned = [node for node in passes(between_products, backward=True) if node.kernel != "contract"]
    assert kernels(planned) == f"{forward} {backward}"


def test_running_statistics_cost_no_pass_of_their_own():
    def tracked(x, vector):
        return tg.batch_norm(x, vector(4), vector(4), training=True)

    assert kernels(passes(tracked)) == "reduce reduce map"


def test_transposed_operands_and_reshapes_are_not_copied():
    assert kernels(passes(lambda x, v: x.transpose(2, 3) @ x)) == "contract"
    assert kernels(passes(lambda x, v: (x.flatten(1) @ v(140, 140).T).reshape(SHAPE) * x)) == "contract"


@pytest.mark.parametrize("activation", [tg.relu, tg.relu6, tg.leaky_relu, tg.sigmoid, tg.tanh])
def test_an_activation_whose_output_gives_its_slope_stores_no_input(activation):
    first, *_ = passes(lambda x, v: activation(x @ v(7, 7)) @ v(7, 7), backward=True)
    assert (first.kernel, len(first.writes)) == ("contract", 1)
