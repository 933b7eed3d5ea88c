"""Every command on a tape whose height and width are free."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import tapegraph as tg
from tests.cli.models import REFERENCE, values

RNG = np.random.default_rng(0)


def save_network(path, height="height", width="width"):
    tape = tg.Tape()
    weight = tape.parameter("w", np.random.default_rng(1).standard_normal((2, 1, 3, 3), np.float32))
    with tape.record("predict"):
        x = tape.input("x", ("batch", 1, height, width))
        tape.output("logits", tg.conv2d(x, weight, stride=2).sum((2, 3)) / x.shape[2])
        tape.output("image", x)
    tape.save(path)


@pytest.fixture(autouse=True)
def _network(cli):
    save_network("free.tape")
    np.savez("data.npz", x=RNG.standard_normal((9, 1, 5, 8), np.float32), y=RNG.integers(2, size=9))


def test_cost_takes_sizes_and_says_which_it_lacks(cli):
    sizes = "--size", "height=5", "--size", "width=8"
    report = json.loads(cli("cost", "free.tape", "--batch", 3, *sizes, "--format", "json").stdout)
    assert (report["batch"], report["sizes"]) == (3, {"height": 5, "width": 8})
    assert report["ops"][0]["flops"] == 2 * (3 * 2 * 2 * 3) * 9
    assert "batch 1, height 5, width 8 on cpu" in cli("cost", "free.tape", *sizes).stdout
    assert "batch 9, height 5, width 8" in cli("cost", "free.tape", "-i", "data.npz", "--measure", *REFERENCE).stdout
    save_network("fixed.tape", 5, 8)
    fitted = (
        cli("cost", *words, "--fit", "1MB", "--format", "json") for words in (["free.tape", *sizes], ["fixed.tape"])
    )
    assert len({json.loads(each.stdout)["batch"] for each in fitted}) == 1
    assert "give --size width=N" in cli("cost", "free.tape", *sizes[:2], status=1).stderr
    assert "no free size 'depth'" in cli("cost", "free.tape", *sizes, "--size", "depth=1", status=1).stderr
    assert "height=2, width=8" in cli("cost", "free.tape", "--size", "height=2", *sizes[2:], status=1).stderr
    for wrong in ("height", "height=0", "height=x", "=3", "height=6"):
        cli("cost", "free.tape", *sizes, "--size", wrong, status=2)


def test_inspect_and_verify_show_the_expressions(cli):
    assert "(height+1)//2-1" in cli("inspect", "free.tape").stdout
    assert '"height"' in cli("inspect", "free.tape", "--json").stdout
    cli("verify", "free.tape")
    for form in ("--plan", "--dot"):
        assert (
            "height 5, width 8" in cli("inspect", "free.tape", form, "--size", "height=5", "--size", "width=8").stdout
        )
        assert "give --size height=N --size width=N" in cli("inspect", "free.tape", form, status=1).stderr


def test_training_on_arrays_gives_the_weights_of_a_tape_with_fixed_sizes(cli):
    save_network("fixed.tape", 5, 8)
    for name in ("free", "fixed"):
        words = "--data", "data.npz", "--loss", "cross-entropy", "--batch-size", 4, "--validation", 0.25, *REFERENCE
        assert "accuracy" in cli("train", f"{name}.tape", *words, "--save", f"{name}-trained.tape").stdout
    np.testing.assert_array_equal(values("free-trained.tape")["w"], values("fixed-trained.tape")["w"])
    assert not np.array_equal(values("free-trained.tape")["w"], values("free.tape")["w"])
    refused = cli("train", "free.tape", *words, "--size", "width=9", "--save", "other.tape", status=1)
    assert "the arrays have 8" in refused.stderr
    cli("diff", "free-trained.tape", "-p", "train", "-i", "data.npz", "--device", "cpu", "--against", "reference")


def test_photographs_keep_their_size_in_run_and_take_the_given_one_in_train(cli):
    for number in range(4):
        Path("photos", str(number % 2)).mkdir(parents=True, exist_ok=True)
        pixels = RNG.integers(256, size=(6 + number, 12), dtype=np.uint8)
        Image.fromarray(pixels).save(last := f"photos/{number % 2}/{number}.png")
    cli("run", "free.tape", "-i", last, "-o", "out.npz", *REFERENCE)
    np.testing.assert_allclose(np.load("out.npz")["image"][0, 0], pixels / 255, atol=1e-6)
    save_network("rows.tape", 3)
    cli("run", "rows.tape", "-i", last, "-o", "out.npz", *REFERENCE)
    assert np.load("out.npz")["image"].shape == (1, 1, 3, 4)

    words = "--data", "photos", "--loss", "cross-entropy", *REFERENCE
    assert "give --size height=N" in cli("train", "free.tape", *words, "--save", "a.tape", status=1).stderr
    cli("train", "free.tape", *words, "--size", "height=4", "--size", "width=6", "--save", "a.tape")
    cli("train", "free.tape", *words, "--epochs", 2, "--resume", "--save", "a.tape")
    save_network("fixed.tape", 4, 6)
    cli("train", "fixed.tape", *words, "--epochs", 2, "--save", "b.tape")
    np.testing.assert_array_equal(values("a.tape")["w"], values("b.tape")["w"])
    cli("run", "a.tape", "-p", "predict", "-i", last, *REFERENCE)
