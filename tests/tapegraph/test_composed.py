"""Functions without an opcode of their own, with free sizes and through ONNX, against PyTorch."""

import numpy as np
import pytest

import tapegraph as tg
from tests.tapegraph.onnx.models import assert_same, normal, run_peer, run_tape
from tests.tapegraph.peer import TorchFunctions


def places(x, size):
    return (abs(x) * 9).long() % size


# x is (batch, 4, height, width), and its last two sizes are even.
USES = {
    "products": lambda m, x: (
        m.einsum("bchw,bdhw->bcd", x, x),
        m.einsum("...ij,...kj", x, x),
        m.outer(x[0, 0, 0], x[0, 1, :, 0]),
    ),
    "reductions": lambda m, x: (x.norm(3, 2), x.logsumexp((2, 3)), (x > 1).any(2), (x < 1).all(3)),
    "maths": lambda m, x: (
        x.tan().tanh(),
        abs(x).log2(),
        x.square(),
        x.reciprocal(),
        x.log().nan_to_num(2),
        x.log().isfinite(),
    ),
    "activations": lambda m, x: (m.glu(x, 3), m.mish(x), m.logsigmoid(x), m.normalize(x, 2, 2)),
    "shifts": lambda m, x: (x.roll((3, -7), (2, 3)), x.roll(5), x.narrow(3, -2, 2), x.repeat_interleave(3, 2)),
    "diagonals": lambda m, x: [x.diagonal(offset, 2, 3) for offset in (-3, 0, 1)],
    "lookups": lambda m, x: (
        x.take_along_dim(places(x[:1], x.shape[2]), 2),
        m.one_hot(places(x[:, 0], x.shape[3]), x.shape[3]),
        x[:, :, places(x[0, 0], x.shape[2]), -places(x[0, 1], x.shape[3])],
    ),
    "shuffles": lambda m, x: (m.pixel_shuffle(x, 2), m.pixel_unshuffle(x, 2)),
    "resizing": lambda m, x: (
        m.interpolate(x, (5, 3), mode="area"),
        m.interpolate(x, scale_factor=1.5, mode="bicubic"),
        m.interpolate(x, (3, x.shape[2]), mode="bicubic", antialias=True),
    ),
    "warping": lambda m, x: [
        m.grid_sample(x, m.affine_grid(x[:, :3, 0, :2].transpose(1, 2), x.shape, True), align_corners=True)
    ],
    "losses": lambda m, x: (
        m.huber_loss(x, -x),
        m.smooth_l1_loss(x, -x, beta=0.5),
        m.kl_div(x.log_softmax(3), (-x).softmax(3), reduction="batchmean"),
        m.cosine_similarity(x, x.sin(), 2),
    ),
}


@pytest.mark.parametrize("name", USES)
def test_one_tape_and_its_onnx_file_take_any_size(torch, tape, tmp_path, name):
    with tape.record("predict"):
        for number, result in enumerate(USES[name](tg, tape.input("x", ("batch", 4, "height", "width")))):
            tape.output(f"y{number}", result)
    tape.export(path := tmp_path / "model.onnx")
    imported = tg.from_onnx(path)
    for x in (normal(1, 4, 2, 6), normal(3, 4, 8, 4)):
        results = USES[name](TorchFunctions(torch), torch.tensor(x))
        expected = {f"y{number}": np.asarray(result) for number, result in enumerate(results)}
        for found in (run_tape(tape, {"x": x}), run_peer(path, {"x": x}), run_tape(imported, {"x": x})):
            assert_same(found, expected)
