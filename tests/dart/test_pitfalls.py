"""Inputs that other libraries got wrong, as raw Dart commands. Some answers differ from PyTorch's on purpose."""

import numpy as np
import pytest

import tapegraph as tg
from tests.dart.case import DartCase
from tests.dart.wire import raw

ZEROS = [[0, 0], [0, 0]]
MAX_POOL = (812, "x", "y", "idx", 2, 2), (813, "dy", "idx", "dx")
PITFALLS = {
    "the first of tied maxima wins": (
        {"x": [[1, 2], [2, 2]], "y idx dy": [[1]], "dx": ZEROS},
        MAX_POOL,
        {"idx": [[1]], "dx": [[0, 1], [0, 0]]},
    ),
    "NaN never wins the package's max pool": (
        {"x": [[1, np.nan], [5, 6]], "y idx dy": [[1]], "dx": ZEROS},
        MAX_POOL,
        {"y": [[6]], "dx": [[0, 0], [0, 1]]},
    ),
    "indices of an odd size count within the plane": (
        {"x": np.arange(25).reshape(5, 5), "y idx": ZEROS},
        MAX_POOL[:1],
        {"idx": [[6, 8], [16, 18]]},
    ),
    "a cell that wins two windows gets both gradients": (
        {"x": [1, 5, 2], "y idx dy": [1, 1], "dx": [0, 0, 0]},
        [(810, "x", "y", "idx", 2, 1), (811, "dy", "idx", "dx")],
        {"y": [5, 5], "dx": [0, 2, 0]},
    ),
    "the package's 'same' with an even kernel is one cell short": (
        {"x": [[1, 2, 3, 4]], "w": [1, 10], "b": [0], "y": (1, 1, 3)},
        [(804, "x", "w", "b", "y", 1, 1, 1, 2, 0, 0, 1, 1)],
        {"y": [[[21, 32, 43]]]},
    ),
    "the package's running variance is the biased one": (
        {"x y": [[[1, 3]]], "gamma rv": [1], "beta rm mean istd": [0]},
        [(822, "x", "gamma", "beta", "rm", "rv", "y", "mean", "istd", 0.9, 1e-5, True)],
        {"rm": [0.2], "rv": [1]},
    ),
    "a tensor used twice gets both gradients": (
        {"dout": [1], "dy dx": [0]},
        [(207, "dout", "dy", 2.0), (207, "dout", "dy", 5.0), (207, "dy", "dx", 3.0)],
        {"dx": [21]},
    ),
    "large logits": (
        {"z": [[1e8, 1e8], [1000, 0]], "t loss dloss": [1, 1], "dz": ZEROS},
        [(2006, "z", "t", "loss"), (2007, "dloss", "z", "t", "dz")],
        {"loss": [0.693147, 1000], "dz": [[0.5, -0.5], [1, -1]]},
    ),
    "an empty batch leaves the weights as they were": (
        {"x dy": (0, 2), "w": [[1, 2], [3, 4]], "dw": ZEROS},
        [(200, "x", "dy", "dw", True, False, 1.0, 1.0, True), (500, "w", "dw", 0.1)],
        {"w": [[1, 2], [3, 4]]},
    ),
    "a saturated probability costs what it does in float64": (
        {"p dloss": [1], "t dp loss": [0]},
        [(402, "p", "t", "loss"), (403, "dloss", "p", "t", "dp")],
        {"loss": [13.815511], "dp": [1e6]},
    ),
}


@pytest.mark.parametrize("name", PITFALLS)
def test_pitfall(device, name):
    tensors, commands, expected = PITFALLS[name]
    with tg.Session(tg.from_commands({"main": raw(*commands)}, DartCase(name, tensors).pool), device) as session:
        for tensor_id, actual in session.run("main", keep=expected).items():
            np.testing.assert_allclose(actual, expected[tensor_id], rtol=1e-6, err_msg=tensor_id)


@pytest.mark.parametrize(
    "arrange",
    [np.asfortranarray, lambda x: x[::-1].copy()[::-1], lambda x: x.astype(">f4")],
    ids=["Fortran order", "reversed", "big-endian"],
)
def test_flat_data_is_in_c_order_whatever_the_pools_memory_order(device, arrange, tmp_path):
    pool = {"x": arrange(np.arange(6, dtype=np.float32).reshape(2, 3)), "y": np.zeros(6, np.float32)}
    tg.from_commands({"main": raw((6, "x", "y"))}, pool).save(tmp_path / "copy.tape")
    with tg.Session(tg.load(tmp_path / "copy.tape"), device) as session:
        assert session.run("main", keep=["y"])["y"].tolist() == [0, 1, 2, 3, 4, 5]


def test_a_replay_is_not_frozen(device):
    pool = DartCase("frozen", {"x y one other": (64,), "w m v": [0], "g": [1]}).pool
    dropouts = (826, "x", "y", "one", 0.5, 7), (826, "x", "y", "other", 0.5, 99_000)
    adam = (502, "w", "g", "m", "v", 0.1, 0.9, 0.999, 1e-7, 0, 0.0)
    with tg.Session(tg.from_commands({"step": raw(*dropouts, adam)}, pool), device) as session:
        first, second = (session.run("step", keep=["one", "other", "w"]) for _ in range(2))
    assert len({run[mask].tobytes() for run in (first, second) for mask in ("one", "other")}) == 4
    # With a constant gradient, Adam moves by exactly its rate only if the step advances.
    np.testing.assert_allclose([first["w"], second["w"]], [[-0.1], [-0.2]], rtol=1e-5)


@pytest.mark.parametrize("rate", [0.5, 0.1])
def test_the_masks_of_later_runs_are_unrelated(rate):
    pool = {name: np.ones(100_000, np.float32) for name in ("x", "y", "mask")}
    with tg.Session(tg.from_commands({"main": raw((826, "x", "y", "mask", rate, 1234))}, pool), "reference") as session:
        masks = [session.run("main", keep=["mask"])["mask"] for _ in range(12)]
    assert np.abs(np.corrcoef(masks) - np.eye(12)).max() < 0.02
