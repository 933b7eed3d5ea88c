"""Where Winograd's rounding would change a result in kind, and the switch that turns it off."""

import numpy as np
import pytest

import tapegraph as tg
from tapegraph.session import executor_of
from tapegraph.tape import data_of
from tests.cli.conftest import cli  # noqa: F401  A fixture.
from tests.support import relative_error

# ruff: noqa: F811 - a test names the imported fixture.


def kernels_of(session, tape, inputs):
    plan, _ = executor_of(session).prepare(data_of(tape).programs["main"], [each.shape for each in inputs.values()])
    return [step.kernel for step in plan.steps]


def blotchy(rng, shape):
    """Zeros of both signs, with blocks and single pixels of other values. Some pixels have only their last channel."""
    images, channels, height, width = shape
    kept = np.kron(rng.random((images, 1, height, width)) < 0.3, np.ones((5, 5)))[..., :height, :width] > 0
    values = rng.standard_normal(shape) * (kept | (rng.random(kept.shape) < 0.01))
    values[:, channels - 1 :] += rng.random(kept.shape) < 0.01
    return values.astype(np.float32)


@pytest.mark.parametrize(
    ("shape", "filters", "options"),
    [
        ((1, 32, 20, 20), 32, {"padding": 1}),
        ((2, 37, 23, 30), 83, {"padding": 0}),
        ((3, 150, 11, 15), 141, {"padding": (2, 1)}),
        ((2, 48, 30, 47), 40, {"padding": (2, 3), "dilation": (2, 3)}),
        ((50, 40, 6, 6), 48, {"padding": 3}),
        ((400, 64, 2, 2), 96, {"padding": 1}),
    ],
)
def test_a_window_of_zeros_gives_exactly_zero_in_both_directions(torch, shape, filters, options):
    rng, tape = np.random.default_rng(0), tg.Tape()
    x = torch.tensor(blotchy(rng, shape), dtype=torch.float64, requires_grad=True)
    w = rng.standard_normal((filters, shape[1], 3, 3), np.float32)
    y = torch.nn.functional.conv2d(x, torch.tensor(w).double(), **options)
    inputs = {"x": x.detach().numpy(), "dy": blotchy(rng, tuple(y.shape))}
    y.backward(torch.tensor(inputs["dy"]).double())
    weight = tape.state("w", w)
    with tape.record("main"):
        result = tg.conv2d(image := tape.input("x", shape, requires_grad=True), weight, **options)
        result.backward(tape.input("dy", result.shape))
        tape.output("y", result)
        tape.output("dx", image.grad)
    with tg.Session(tape, "cpu", threads=2) as session:
        found = session.run("main", inputs)
        assert kernels_of(session, tape, inputs).count("winograd") == 2
    for name, expected in (("y", y.detach().numpy()), ("dx", x.grad.numpy())):
        assert 0 < np.mean(expected == 0) < 1
        assert not found[name][expected == 0].any()
        assert relative_error(found[name], expected) < 1e-5


@pytest.mark.parametrize(
    ("shape", "filters", "depth", "options"),
    [
        ((2, 32, 5, 12, 16), 32, 3, {"padding": 1}),
        ((1, 37, 4, 17, 14), 45, 2, {"padding": (3, 2, 3), "dilation": (1, 2, 1)}),
        ((3, 32, 3, 12, 12), 48, 1, {"padding": (0, 1, 1)}),
        ((4, 32, 3, 14, 14), 32, 3, {"padding": 0}),
    ],
)
def test_a_volume_takes_it_in_all_three_passes(torch, shape, filters, depth, options):
    rng, tape = np.random.default_rng(0), tg.Tape()
    shapes = {"x": shape, "w": (filters, shape[1], depth, 3, 3)}
    x, w = (torch.tensor(rng.standard_normal(each), requires_grad=True) for each in shapes.values())
    y = torch.nn.functional.conv3d(x, w, **options)
    inputs = {"x": x.detach().numpy(), "w": w.detach().numpy(), "dy": rng.standard_normal(tuple(y.shape))}
    y.backward(torch.tensor(inputs["dy"]))
    with tape.record("main"):
        volume, weight = (tape.input(*each, requires_grad=True) for each in shapes.items())
        result = tg.conv3d(volume, weight, **options)
        result.backward(tape.input("dy", result.shape))
        for name, tensor in (("y", result), ("dx", volume.grad), ("dw", weight.grad)):
            tape.output(name, tensor)
    with tg.Session(tape, "cpu", threads=2) as session:
        found = session.run("main", inputs)
        assert kernels_of(session, tape, inputs).count("winograd") == 3
    for name, expected in (("y", y.detach()), ("dx", x.grad), ("dw", w.grad)):
        assert relative_error(found[name], expected.numpy()) < 1e-5, name


def test_a_blank_region_spoils_neither_a_root_nor_a_bias_s_gradient(torch):
    rng, tape = np.random.default_rng(0), tg.Tape()
    x, w = rng.random((1, 32, 20, 20), np.float32), rng.standard_normal((32, 32, 3, 3), np.float32)
    x[:, :, 5:] = 0
    weight, bias = tape.state("w", w), tape.parameter("b", np.zeros(32, np.float32))
    with tape.record("main"):
        image = tape.input("x", x.shape)
        tape.output("root", tg.conv2d(image, weight.abs(), padding=1).sqrt())
        tg.relu(tg.conv2d(image, weight, bias, padding=1)).sum().backward()
        tape.output("db", bias.grad)
    with tg.Session(tape, "cpu") as session:
        found = session.run("main", {"x": x})
        assert kernels_of(session, tape, {"x": x}).count("winograd") == 2
    root, y = (
        torch.nn.functional.conv2d(torch.tensor(x).double(), torch.tensor(each).double(), padding=1)
        for each in (abs(w), w)
    )
    assert relative_error(found["root"], root.sqrt()) < 1e-5
    np.testing.assert_array_equal(found["db"], (y > 0).sum((0, 2, 3)))


def test_without_winograd_whole_numbers_add_exactly(torch, cli):
    rng, tape = np.random.default_rng(0), tg.Tape()
    x, w = (rng.integers(-9, 10, shape).astype(np.float32) for shape in ((2, 32, 20, 20), (32, 32, 3, 3)))
    weight = tape.parameter("w", w)
    with tape.record("main"):
        tape.output("y", y := tg.conv2d(tape.input("x", ("batch", 32, 20, 20)), weight))
    with tape.record("train"):
        y = tape.call("main", {"x": tape.input("x", ("batch", 32, 20, 20))})["y"]
        (y - y.detach().to("int32")).abs().sum().backward()
        tg.optim.SGD([weight], lr=0.0).step()
    tape.save("conv.tape")
    np.savez("x.npz", x=x)
    exact = torch.nn.functional.conv2d(torch.tensor(x).double(), torch.tensor(w).double()).numpy()
    for allowed, flags in ((True, []), (False, ["--no-winograd"])):
        with tg.Session(tape, "cpu", allow_winograd=allowed) as session:
            assert np.array_equal(session.run("main", {"x": x})["y"], exact) != allowed
        words = "conv.tape", "--device", "cpu", *flags
        cli("run", *words, "-p", "main", "-i", "x.npz", "-o", "y.npz")
        assert np.array_equal(np.load("y.npz")["y"], exact) != allowed
        assert ("loss 0 " in cli("train", *words, "--data", "x.npz", "--save", "out.tape").stdout) != allowed
        assert (
            "closest" in cli("diff", *words, "-p", "main", "-i", "x.npz", "--against", "reference").stdout
        ) == allowed
        packed = tg.cost(tape, "main", batch=2, allow_winograd=allowed).memory.packed_bytes
        assert (packed > 2 * w.nbytes) == allowed
        assert (
            f'"packed_bytes": {packed},' in cli("cost", *words, "-p", "main", "--batch", 2, "--format", "json").stdout
        )
