"""Arguments and values at which an operation is easily wrong without a word."""

import itertools
import operator
import warnings

import numpy as np
import pytest

import tapegraph as tg
from tapegraph.opcodes.native.clamping import InclusiveClamp
from tapegraph.tensor import emitted
from tests.support import evaluate

COMPARISONS = [operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne]


@pytest.mark.parametrize(
    ("dtype", "values"),
    [
        ("int32", [-(2**31), -5, 0, 7, 2**24, 2**24 + 1, 2**31 - 1]),
        ("int64", [-(2**63), 7, 2**32 + 7, 2**53 + 1, 2**63 - 1]),
        ("bool", [False, True]),
        ("float32", [-np.inf, 0, 2.0**127, np.inf, np.nan]),
    ],
)
def test_a_number_beyond_the_type_compares_as_in_python(dtype, values):
    numbers = [2**32, 2**32 + 7, -(2**32), 2**31, 2.0**31, 2.0**24, 2**24 + 0.5, 2.0**53, 2**63, 2.0**63, -(2**70)]
    numbers += [np.uint64(2**63), np.int64(2**40), 1e300, -np.inf, np.nan]
    pairs = list(itertools.product(COMPARISONS, numbers))
    result, _ = evaluate(lambda x: tg.stack([compare(x, number) for compare, number in pairs]), np.array(values, dtype))
    assert result.tolist() == [
        [compare(value, np.array(number).item()) for value in values] for compare, number in pairs
    ]


def test_a_bound_beyond_the_type_bounds_nothing():
    x = np.int32([-(2**31), 7, 2**31 - 1])
    for function in (lambda x: x.clamp(-(2**32), 2**32), lambda x: tg.minimum(tg.maximum(x, -(2**70)), 2**70)):
        np.testing.assert_array_equal(evaluate(function, x)[0], x, strict=True)
    with pytest.raises(tg.ShapeError, match="4294967296 is not a value of int32"):
        evaluate(lambda x: x.clamp(min=2**32), x)


def test_arange_does_not_wrap_around():
    assert evaluate(lambda: tg.arange(2**31 - 2, 2**31, dtype="int32"))[0].tolist() == [2**31 - 2, 2**31 - 1]
    with pytest.raises(tg.ShapeError, match="2147483648 is not a value of int32"):
        evaluate(lambda: tg.arange(2**31 - 2, 2**31 + 1, dtype="int32"))


def test_an_infinity_that_prelu_passes_on_leaves_the_gradients_finite():
    assert evaluate(tg.prelu, [np.inf, -2], [0.5])[1][1].tolist() == [-2]
    assert evaluate(tg.prelu, [1.0, 2], [np.inf])[1][0].tolist() == [1, 1]


def test_clamp_at_a_bound(device):
    x = np.float32([-1, 0, 0.5, 1, 2])
    assert evaluate(lambda x: tg.clamp(x, 0, 1), x, device=device)[1][0].tolist() == [0, 0, 1, 0, 0]
    _, (dx, dlow) = evaluate(lambda x, low: tg.clamp(x, min=low), x, 0 * x, device=device)
    assert (dx.tolist(), dlow.tolist()) == ([0, 0.5, 1, 1, 1], [1, 0.5, 0, 0, 0])
    _, (dx, dlow) = evaluate(lambda x, low: tg.clamp(x, low, 1), x, 0 * x, device=device)
    assert (dx.tolist(), dlow.tolist()) == ([0, 0.5, 1, 0, 0], [1, 0.5, 0, 0, 0])


@pytest.mark.parametrize("names", [("min",), ("max",), ("min", "max")], ids=str)
def test_clamp_has_pytorchs_gradient_for_every_order_of_its_operands(torch, names):
    values = [-np.inf, 0.0, 1.0, 2.0, np.inf, np.nan]

    def check(arrays, **numbers):
        def function(module, x, *bounds):
            return module.clamp(x, **dict(zip(names, bounds, strict=False)), **numbers)

        peers = [torch.tensor(array, requires_grad=True) for array in arrays]
        (expected := function(torch, *peers)).sum().backward()
        result, gradients = evaluate(lambda *tensors: function(tg, *tensors), *arrays)
        np.testing.assert_equal([result, *gradients], [expected.detach().numpy(), *(p.grad.numpy() for p in peers)])

    check(np.array(list(itertools.product(values, repeat=1 + len(names)))).T)
    for bounds in itertools.product(values, repeat=len(names)):
        check([np.array(values)], **dict(zip(names, bounds, strict=True)))


def test_the_first_clamp_opcode_keeps_its_slope_when_it_is_differentiated_anew(tape, run):
    with tape.record("released"):
        tape.output("y", emitted(InclusiveClamp, x=tape.input("x", (3,)), low=tg.zeros(()), high=None))
    with tape.record("main"):
        tape.call("released", {"x": tape.input("x", (3,), requires_grad=True)})["y"].backward()
    assert run(x=[-1, 0, 1], keep=["x_grad"]) == {"x_grad": [0, 1, 1]}


@pytest.mark.parametrize(("unbiased", "variance"), [(False, 2), (np.False_, 2), (True, 2.5)])
def test_var_and_std_take_unbiased_in_place_of_the_axis(unbiased, variance):
    x = np.float32([[1, 2, 3, 4, 5]])
    assert evaluate(lambda x: tg.var(x, unbiased), x)[0].tolist() == variance
    assert evaluate(lambda x: x.std(unbiased), x)[0] == pytest.approx(variance**0.5)


WITH_AN_AXIS = "sum mean amax amin argmax argmin max min softmax log_softmax squeeze unsqueeze flatten flip unbind size"


@pytest.mark.parametrize("truth", [False, True, np.True_])
def test_no_function_takes_a_truth_value_for_an_axis(tape, truth):
    with tape.record("main"):
        x, index = tape.input("x", (2, 2)), tape.input("index", (2, 2), "int64")
        calls = [lambda name=name: getattr(x, name)(truth) for name in WITH_AN_AXIS.split()] + [
            lambda: x.var([truth]),
            lambda: x.sum().sum(truth),
            lambda: x.permute(truth, not truth),
            lambda: x.transpose(0, truth),
            lambda: x.split(1, truth),
            lambda: x.chunk(2, truth),
            lambda: x.repeat_interleave(2, truth),
            lambda: x.gather(truth, index),
            lambda: x.index_select(truth, index[0]),
            lambda: tg.cat([x, x], truth),
            lambda: tg.stack([x, x], truth),
            lambda: tg.nn.Softmax(truth)(x),
            lambda: tg.nn.Flatten(truth)(x),
        ]
        for call in calls:
            with pytest.raises(tg.ShapeError, match=r"an axis must be a whole number, not (True|False)"):
                call()


def test_a_masked_class_of_probability_0_adds_nothing(device):
    result, (dx, _) = evaluate(tg.cross_entropy, [[-np.inf, 0, 0]], [[0, 0.25, 0.75]], device=device)
    assert [result, *dx[0]] == pytest.approx([np.log(2), 0, 0.25, -0.25])


@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        (lambda x, y, weight: tg.cross_entropy(x, y, weight), np.log(2)),
        (lambda x, y, weight: tg.cross_entropy(x, y, weight, label_smoothing=0.75), 1.25 * np.log(2)),
        (lambda x, y, weight: tg.nll_loss(tg.log_softmax(x, 1), y, weight), np.log(2)),
        (lambda x, y, weight: tg.cross_entropy(x, 101 * y - 100, reduction="sum"), np.log(2)),
        (lambda x, y, weight: tg.cross_entropy(x, y * 0 - 100, reduction="sum", label_smoothing=0.1), 0),
    ],
)
def test_a_masked_class_of_weight_0_adds_nothing(loss, expected):
    def function(x, y, weight):
        return loss(x, y, weight.detach())

    result, (dx, *_) = evaluate(function, [[-np.inf, 0, 0]] * 2, [0, 1], [0.0, 1, 1])
    assert result == pytest.approx(expected)
    assert np.isfinite(dx).all()


@pytest.mark.parametrize(
    ("loss", "masked"),
    [
        (lambda x, teacher: tg.cross_entropy(x, tg.softmax(teacher, 1), reduction="sum"), -np.inf),
        (lambda x, teacher: tg.binary_cross_entropy_with_logits(x, tg.sigmoid(teacher), reduction="sum"), -np.inf),
        (lambda x, teacher: tg.binary_cross_entropy_with_logits(x, tg.sigmoid(teacher), reduction="sum"), np.inf),
    ],
)
def test_a_class_that_the_teacher_masks_too_is_as_good_as_absent(loss, masked):
    expected, without = evaluate(loss, [[1.0, 2]], [[0.5, -1]])
    result, gradients = evaluate(loss, [[masked, 1, 2]], [[masked, 0.5, -1]])
    assert result == pytest.approx(expected)
    np.testing.assert_allclose(gradients, np.pad(without, [(0, 0), (0, 0), (1, 0)]))


def test_a_masked_class_that_is_expected_and_a_nan_still_show():
    assert evaluate(tg.cross_entropy, [[-np.inf, 0]], [[0.5, 0.5]])[0] == np.inf
    assert np.isnan(evaluate(tg.cross_entropy, [[np.nan, 0]], [[0.0, 1]])[0])


@pytest.mark.parametrize(
    ("ask", "answer"),
    [
        (lambda x: x.shape[0] == 1, False),
        (lambda x: x.shape[0] != 1, True),
        (lambda x: x.shape == (8, 3), False),
        (lambda x: bool(np.int64(4) == x.size(0)), False),
        (lambda x: x.shape[0] == 4.0, False),
        (lambda x: 1 in x.shape, False),
        (lambda x: x.numel() == 6, False),
        (lambda x: 2 * x.shape[0] == x.shape[0] + 5, False),
        (lambda x: bool(x.shape[0] - 1), True),
    ],
)
def test_a_comparison_that_depends_on_the_batch_warns_at_the_users_line(tape, ask, answer):
    with tape.record("main"), pytest.warns(UserWarning, match="depends on the batch size") as caught:
        assert ask(tape.input("x", ("batch", 3))) is answer
    assert [(each.filename, each.lineno) for each in caught] == [(__file__, ask.__code__.co_firstlineno)]


def test_a_comparison_that_holds_for_every_batch_does_not_warn(tape):
    with tape.record("main"), warnings.catch_warnings(action="error"):
        x = tape.input("x", ("batch", 3))
        batch = x.shape[0]
        assert (x + x[:1]).squeeze().shape == x.shape == (batch * 1, 3)
        assert batch
        assert [batch == 0, batch + 1 == batch, 2 * batch == 3, batch == 0.5, batch == "batch"] == [False] * 5
