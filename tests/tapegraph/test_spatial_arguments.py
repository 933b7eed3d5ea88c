"""The forms that arguments take, and geometries that are refused when they are recorded."""

import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tapegraph as tg
from tests.support import evaluate, relative_error

X, W, SIGNAL = (2, 4, 5, 6), (6, 4, 3, 3), (2, 4, 5)


def recorded(function, *shapes):
    tape = tg.Tape()
    with tape.record("main"):
        return function(*(tape.input(f"x{i}", shape) for i, shape in enumerate(shapes)))


def unpool(x, indices=None, **settings):
    return tg.max_unpool2d(x, (x if indices is None else indices).to("int64"), 2, **settings)


REFUSED = [
    (lambda x, w: tg.conv2d(x, w, dilation=3), [X, W], "spans 7 rows, but the image (5, 6) has 5"),
    (lambda x, w: tg.conv2d(x, w, stride=(1, 0)), [X, W], "the stride needs 2 values of at least 1, not (1, 0)"),
    (lambda x, w: tg.conv2d(x, w, dilation=0), [X, W], "the dilation needs 2 values of at least 1, not (0, 0)"),
    (lambda x, w: tg.conv2d(x, w, padding=-1), [X, W], "at least 0, not (-1, -1, -1, -1)"),
    (lambda x, w: tg.conv2d(x, w, padding=10**9), [X, W], "1000000000) exceeds 1048576"),
    (lambda x, w: tg.conv2d(x, w, padding="full"), [X, W], "'valid', 'same', not 'full'"),
    (lambda x, w: tg.conv2d(x, w, padding=(1, 2, 3, 4)), [X, W], "one value or two, not (1, 2, 3, 4)"),
    (lambda x, w: tg.conv2d(x, w, stride=1.5), [X, W], "a whole number, not 1.5"),
    (lambda x, w: tg.conv2d(x, w, groups=4), [X, W], "4 groups do not divide both 4 input and 6 output channels"),
    (lambda x, w: tg.conv2d(x, w, groups=2), [X, W], "has 4 channels, but the weight 'x1' (6, 4, 3, 3) takes 8"),
    (lambda x, w: tg.conv2d(x, w, layout="CHWN"), [X, W], "'NCHW', 'NHWC', not 'CHWN'"),
    (lambda x, w: tg.conv2d(x, w.to("float64")), [X, W], "convert one with .to(dtype)"),
    (tg.conv2d, [X, W, (4,)], "the bias 'x2' (4,) needs the shape (6,)"),
    (tg.conv2d, [(5, 6), W], "'x0' (5, 6) has 2 axes, but an image has 3"),
    (lambda x, w: tg.conv2d(x, w, out=x * 2), [X, W], "the result is float32 (2, 6, 3, 4), but out="),
    (tg.conv1d, [SIGNAL, W], "the weight 'x1' (6, 4, 3, 3) has 4 axes, but needs 3"),
    (tg.conv1d, [SIGNAL, (6, 4, 7)], "spans 7 columns, but the image (1, 5) has 5"),
    (lambda x, w: tg.conv1d(x, w, stride=(1, 2)), [SIGNAL, (6, 4, 3)], "one value, not (1, 2)"),
    (tg.conv_transpose2d, [X, W], "has 4 channels, but the weight 'x1' (6, 4, 3, 3) takes 6"),
    (lambda x, w: tg.conv_transpose2d(x, w, groups=3), [X, (4, 2, 3, 3)], "3 groups do not divide 4 input"),
    (lambda x, w: tg.conv_transpose2d(x, w, padding=4), [X, (4, 2, 3, 3)], "leaves a result of (-1, 0) cells"),
    (lambda x, w: tg.conv_transpose2d(x, w, None, 2, "same", 1), [X, (4, 2, 3, 3)], "no output padding (1, 1)"),
    (tg.conv_transpose2d, [(2, 4, 0, 3), (4, 2, 3, 3)], "at least one cell, not (0, 3)"),
    (lambda x: tg.max_pool2d(x, 7), [X], "spans 7 rows, but the image (5, 6) has 5"),
    (lambda x: tg.max_pool2d(x, 0), [X], "the kernel size needs 2 values of at least 1, not (0, 0)"),
    (lambda x: tg.max_pool2d(x, 2, padding=2), [X], "(2, 2, 2, 2) would hold a whole window of the kernel (2, 2)"),
    (lambda x: tg.max_pool1d(x, 2, 1, 1, 2), [(1, 1, 1)], "step over the whole image (1, 1)"),
    (lambda x: tg.max_pool2d(x, 1), [(1, 1, 50000, 50000)], "2500000000 cells, more than an int32 index"),
    (lambda x: tg.avg_pool2d(x, 2, divisor_override=0), [X], "divisor_override cannot be 0"),
    (lambda x: tg.avg_pool2d(x.to("int64"), 2), [X], "is int64, but float32 or float64 is needed"),
    (lambda x: tg.max_unpool2d(x, x, 2), [X], "is float32, but int32 or int64 is needed"),
    (unpool, [X, (2, 4, 5, 5)], "(2, 4, 5, 5) needs the shape (2, 4, 5, 6)"),
    (lambda x: unpool(x, output_size=(12, 12)), [X], "(12, 12) must be less than the stride (2, 2) from (10, 12)"),
    (lambda x: tg.adaptive_avg_pool2d(x, (2, 0)), [X], "at least 1, not (2, 0)"),
    (lambda x: tg.adaptive_max_pool2d(x, 1), [(2, 4, 0, 3)], "at least one cell, not (0, 3)"),
    (lambda x: tg.unfold(x, (2, 4), dilation=2), [X], "spans 7 columns, but the image (5, 6) has 6"),
    (lambda x: tg.fold(x, (4, 4), 2), [(2, 8, 8)], "'x0' (2, 8, 8) need the shape (2, 8, 9)"),
    (lambda x: tg.fold(x, (4, 4), 2), [(2, 7, 9)], "holds 7 values, which the kernel (2, 2) does not divide"),
    (lambda x: tg.pad(x, (1, 2, 3)), [X], "two widths for each of at most 4 axes"),
    (lambda x: tg.pad(x, (-4, -3)), [X], "(-4, -3) cut more than the 6 cells of axis 3"),
    (lambda x: tg.pad(x, (6, 0), "reflect"), [X], "reflect padding of (6, 0) needs 7 cells, but axis 3"),
    (lambda x: tg.pad(x, (5, -2), "circular"), [X], "circular padding of (5, -2) needs 5 cells"),
    (lambda x: tg.pad(x, (1, 1), "replicate"), [(2, 0)], "needs 1 cells, but axis 1 of 'x0' (2, 0) has 0"),
    (lambda x: tg.pad(x, (1, 1), "reflect", 2), [X], "reflect padding takes no value, but got 2.0"),
    (lambda x: tg.pad(x.to("int32"), (1, 1), value=0.5), [X], "0.5 is not a value of int32"),
    (tg.interpolate, [X], "either size or scale_factor"),
    (lambda x: tg.interpolate(x, 3, 2.0), [X], "either size or scale_factor, but got 3 and 2.0"),
    (lambda x: tg.interpolate(x, scale_factor=0.1), [X], "at least 1, not (0, 0)"),
    (lambda x: tg.interpolate(x, scale_factor=float("nan")), [X], "a positive number, not nan"),
    (lambda x: tg.interpolate(x, 3, mode="cubic"), [X], "'area', not 'cubic'"),
    (lambda x: tg.interpolate(x, 3, mode="linear"), [X], "has 4 axes, but the mode 'linear' needs 2 or 3"),
    (lambda x: tg.interpolate(x, 3, align_corners=True), [X], "not with 'nearest'"),
]


@pytest.mark.parametrize(("function", "shapes", "message"), REFUSED, ids=[row[2] for row in REFUSED])
def test_impossible_geometry_fails_when_recorded(function, shapes, message):
    with pytest.raises(tg.ShapeError, match=re.escape(message)):
        recorded(function, *shapes)


SHAPES = [
    (lambda x, w: tg.conv2d(x, w, stride=(2, 4), padding="same"), [X, W], (2, 6, 3, 2)),
    (lambda x, w: tg.conv2d(x, w, stride=[2], padding=(1, (0, 3))), [X, W], (2, 6, 3, 4)),
    (lambda x, w: tg.conv1d(x, w, padding=(2,)), [SIGNAL, (6, 4, 3)], (2, 6, 7)),
    (lambda x, w: tg.conv_transpose2d(x, w, stride=(2, 3), padding="same"), [X, (4, 1, 3, 2)], (2, 1, 10, 18)),
    (lambda x: tg.max_pool2d(x, 2, []), [X], (2, 4, 2, 3)),
    (lambda x: tg.max_pool2d(x, 2, 2, 0, 1, 1, 1)[1], [X], (2, 4, 3, 3)),
    (lambda x: tg.avg_pool2d(x, 3, 2, "same"), [X], (2, 4, 3, 3)),
    (lambda x: tg.adaptive_avg_pool2d(x, (None, 2)), [X], (2, 4, 5, 2)),
    (lambda x: unpool(x, padding="same", stride=3), [X], (2, 4, 15, 18)),
    (lambda x: tg.pad(x, (-6, 0)), [X], (2, 4, 5, 0)),
    (lambda x: tg.pad(x, ()), [()], ()),
    (lambda x: tg.interpolate(x, scale_factor=2), [SIGNAL], (2, 4, 10)),
    (lambda x: tg.interpolate(x, scale_factor=(2, 2)), [SIGNAL], (2, 8, 10)),
    (lambda x: tg.interpolate(x, 7, mode="bilinear", layout="NHWC"), [SIGNAL], (7, 7, 5)),
]


@pytest.mark.parametrize(("function", "shapes", "expected"), SHAPES)
def test_shape_of_the_result(function, shapes, expected):
    assert recorded(function, *shapes).shape == expected


@pytest.mark.parametrize("name", ["conv2d", "conv_transpose2d"])
def test_out_may_be_the_input_and_gradients_accumulate_as_asked(device, torch, name):
    rng = np.random.default_rng(0)
    x, w = (rng.standard_normal(shape).astype(np.float32) for shape in (X, (4, 4, 3, 3)))
    tape = tg.Tape()
    image, weight = tape.state("image", x), tape.parameter("w", w)
    for program, accumulate in (("overwrite", False), ("accumulate", True)):
        with tape.record(program):
            getattr(tg, name)(image, weight, padding=1).backward(accumulate=accumulate)
            tape.output("dw", weight.grad)
    with tape.record("in place"):
        assert getattr(tg, name)(image, weight, padding=1, out=image) is image

    peer = torch.tensor(w, dtype=torch.float64, requires_grad=True)
    y = getattr(torch.nn.functional, name)(torch.tensor(x, dtype=torch.float64), peer, padding=1)
    y.sum().backward()
    with tg.Session(tape, device) as session:
        for program, times in (("overwrite", 1), ("overwrite", 1), ("accumulate", 1), ("accumulate", 2)):
            assert relative_error(session.run(program, {})["dw"], times * peer.grad.numpy()) < 1e-5
        session.run("in place", {})
        assert relative_error(session.read("image"), y.detach().numpy()) < 1e-5


def test_a_signal_may_have_any_length(device, torch):
    def network(library, x, w):
        h = library.conv1d(library.pad(x, (2, 2), "reflect"), w)
        h = library.avg_pool1d(library.interpolate(h, scale_factor=2, mode="linear"), 2)
        return library.adaptive_max_pool1d(library.conv_transpose1d(h, w, stride=2), 3)

    rng, tape = np.random.default_rng(0), tg.Tape()
    w = rng.standard_normal((2, 2, 3))
    with tape.record("main"):
        tape.output("y", network(tg, tape.input("x", (1, 2, "batch"), "float64"), tape.state("w", w)))
    with tg.Session(tape, device) as session:
        for x in (rng.standard_normal((1, 2, length)) for length in (3, 8)):
            expected = network(torch.nn.functional, torch.tensor(x), torch.tensor(w))
            assert relative_error(session.run("main", {"x": x})["y"], expected.numpy()) < 1e-11
        with pytest.raises(tg.InputError, match=r"batch of 2.*reflect padding of \(2, 2\) needs 3 cells"):
            session.run("main", {"x": np.ones((1, 2, 2))})


@pytest.mark.parametrize(
    ("mode", "cells", "amount"),
    [
        ("nearest", 14, {"size": (1, 46)}),
        ("nearest", 2, {"size": (1, 82)}),
        ("nearest", 4, {"scale_factor": (1, 2.2)}),
        ("nearest-exact", 7, {"scale_factor": (1, 1.1)}),
        ("bilinear", 7, {"scale_factor": (1, 1.1)}),
    ],
)
def test_interpolate_follows_the_rounding_and_shortcuts_of_pytorch(device, torch, mode, cells, amount):
    x = np.arange(cells, dtype=np.float32).reshape(1, 1, 1, cells)
    y, _ = evaluate(lambda x: tg.interpolate(x, mode=mode, **amount), x, device=device)
    assert_allclose(y, torch.nn.functional.interpolate(torch.tensor(x), mode=mode, **amount), rtol=1e-6)


def test_pad_takes_masks(device):
    y, _ = evaluate(lambda x: tg.pad(x, (1, 2), value=True), np.array([False, True, False]), device=device)
    assert_array_equal(y, np.array([True, False, True, False, True, True]), strict=True)
