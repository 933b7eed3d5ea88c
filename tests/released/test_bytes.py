"""A tape whose only free size is the batch is saved as version 0.1.0 saved it, so that version still reads it."""

import hashlib

import numpy as np
import pytest

import tapegraph as tg

# Each with the start of the SHA-256 of the file that version 0.1.0 wrote.
NETWORKS = {
    "convolution": (
        lambda x, w: tg.max_pool2d(tg.conv2d(x, w, padding="same").relu(), 3, 2, ceil_mode=True),
        "83febfcb045327ce",
    ),
    "resizing": (
        lambda x, w: tg.interpolate(tg.conv_transpose2d(x, w, stride=2), scale_factor=1.5),
        "0c46a48bb30d4472",
    ),
    "sizes": (lambda x, w: tg.cat([x, x])[1:, :, ::2].reshape(-1, 8) * w.sum() / x.shape[0], "a3e1bc93ad7f08c1"),
    "variance": (lambda x, w: tg.conv2d(x, w).std((0, 2, 3)), "b91064ee2594145a"),
}


def digest(network, path):
    tape = tg.Tape()
    w = tape.parameter("w", np.ones((2, 2, 3, 3), np.float32))
    with tape.record("train"):
        loss = network(tape.input("x", ("batch", 2, 8, 8)), w).mean()
        loss.backward()
        tg.optim.Adam([w]).step()
        tape.output("loss", loss)
    tape.save(path)
    return hashlib.sha256(path.read_bytes()).hexdigest()[:16]


@pytest.mark.parametrize(("network", "released"), NETWORKS.values(), ids=NETWORKS)
def test_a_tape_with_only_a_batch_keeps_its_bytes(network, released, tmp_path):
    assert digest(network, tmp_path / "net.tape") == released
