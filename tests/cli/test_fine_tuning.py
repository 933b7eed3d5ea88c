from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import tapegraph as tg
from tests.cli.models import REFERENCE, blobs, classifier, classifier_logits, layer, values
from tests.support import instructions


@pytest.fixture
def tune(cli, model):
    classifier(None).save(model)

    def invoke(*words, data="data.npz", source=model, loss="cross-entropy", status=0):
        return cli(
            "train", source, "--data", data, "--save", "out.tape", "--loss", loss, *REFERENCE, *words, status=status
        )

    return invoke


@pytest.mark.parametrize("loss", ["cross-entropy", "mse"])
@pytest.mark.parametrize("optimizer", ["Adam", "SGD"])
def test_a_derived_program_trains_as_pytorch_does(tune, model, torch, loss, optimizer):
    x = blobs()["x"]
    y = blobs()["y"] if loss == "cross-entropy" else x[:, :3]
    np.savez("data.npz", x=x, y=y)

    tune("--optimizer", optimizer.lower(), "--epochs", 4, "--lr", 0.05, "--freeze", "hidden.b*", loss=loss)

    weights = {name: torch.tensor(value, requires_grad=name != "hidden.bias") for name, value in values(model).items()}
    peer = getattr(torch.optim, optimizer)(weights.values(), lr=0.05)
    criterion = torch.nn.functional.cross_entropy if loss == "cross-entropy" else torch.nn.functional.mse_loss
    for _ in range(4):
        peer.zero_grad()
        hidden = (torch.tensor(x) @ weights["hidden.weight"].T + weights["hidden.bias"]).relu()
        criterion(hidden @ weights["fc.weight"].T + weights["fc.bias"], torch.tensor(y)).backward()
        peer.step()
    for name, expected in weights.items():
        np.testing.assert_allclose(values("out.tape")[name], expected.detach(), atol=1e-5)


def test_frozen_layers_get_no_backward_work_and_can_be_trained_later(tune, model):
    tune("--freeze", "hidden.*")

    names = [each.name for each in instructions(tg.load("out.tape"), "train")]
    assert [name for name in names if name.startswith(("LINEAR_BACK", "RELU_BACK"))] == ["LINEAR_BACKWARD_WEIGHT"]
    assert [name for name in values("out.tape") if name.startswith("hidden")] == ["hidden.weight", "hidden.bias"]
    np.testing.assert_array_equal(values("out.tape")["hidden.weight"], values(model)["hidden.weight"])

    tune("--optimizer", "sgd", source="out.tape")

    assert (values("out.tape")["hidden.weight"] != values(model)["hidden.weight"]).any()
    assert values("out.tape").keys() == {*values(model), "lr", "step"}


def test_predict_uses_the_new_head_which_is_never_frozen(cli, tune, model):
    data = blobs(classes=4)
    np.savez("data.npz", **data)

    tune("--new-head", 4, "--freeze", "*", "--epochs", 30, "--lr", 0.1)
    cli("run", "out.tape", "-i", "data.npz", "-o", "out.npz", *REFERENCE)

    logits = np.load("out.npz")["logits"]
    np.testing.assert_allclose(logits, classifier_logits(values("out.tape"), data["x"]), atol=1e-5)
    assert np.mean(logits.argmax(1) == data["y"]) > 0.9
    np.testing.assert_array_equal(values("out.tape")["hidden.weight"], values(model)["hidden.weight"])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--freeze", "conv*"], "'conv*' matches no parameter; the tape has 'hidden.weight'"),
        (["--freeze", "*"], "nothing to train"),
        (["--new-head", 1], "two or more classes"),
    ],
)
def test_a_mistake_is_named(tune, words, message):
    assert message in tune(*words, status=1).stderr
    assert not Path("out.tape").exists()


COLOURS = {"blue sky": (20, 40, 220), "grass": (30, 200, 40), "rosé": (230, 30, 60)}


@pytest.fixture
def photographs(tune, model):
    """A folder with three classes, and a network that scores two."""
    generator = np.random.default_rng(0)
    for name, colour in COLOURS.items():
        (folder := Path("photos", name)).mkdir(parents=True)
        for index, suffix in enumerate([".JPG", ".png", ".jpeg", ".bmp"]):
            pixels = generator.normal(colour, 10, (10 + index, 14 - index, 3)).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(folder / f"{index}{suffix}")
        (folder / "._0.JPG").write_bytes(b"a resource fork")
        (folder / "notes.txt").write_text("not a photograph")
    tape = tg.Tape()
    conv, last = layer(tape, "conv", 6, 3, 3, 3), layer(tape, "fc", 2, 6)
    with tape.record("predict"):
        features = tg.relu(tg.conv2d(tape.input("image", ("batch", 3, 8, 8)), *conv)).mean((2, 3))
        tape.output("scores", tg.linear(features, *last))
    tape.save(model)


@pytest.mark.usefixtures("photographs")
def test_a_folder_trains_and_run_remembers_its_classes_and_normalisation(cli, tune):
    normalisation = ["--mean", "0.5,0.4,0.3", "--std", 0.25]
    tune("--new-head", 3, "--epochs", 15, "--lr", 0.05, *normalisation, data="photos")

    for number, name in enumerate(COLOURS):
        words = ["run", "out.tape", "-i", Path("photos", name, "0.JPG"), *REFERENCE]
        printed = cli(*words).stdout
        assert printed.splitlines()[1].endswith(f"class {number}  {name}")
        assert printed == cli(*words, *normalisation).stdout != cli(*words, "--std", 1).stdout


@pytest.mark.usefixtures("photographs")
def test_a_folder_with_fewer_classes_keeps_their_numbers(cli, tune):
    tune("--new-head", 3, "--epochs", 15, "--lr", 0.05, data="photos")
    Path("photos/blue sky").rename("sky")

    cli("train", "out.tape", "--data", "photos", "--epochs", 15, "--save", "out.tape", *REFERENCE)

    best = cli("run", "out.tape", "-i", "photos/grass/1.png", *REFERENCE).stdout.splitlines()[1]
    assert best.endswith("class 1  grass")


@pytest.mark.usefixtures("photographs")
def test_a_folder_that_does_not_fit_is_explained(tune):
    assert "has 3 classes, but the network scores 2" in tune(data="photos", status=1).stderr
    assert "has no subfolders" in tune(data="photos/grass", status=1).stderr
    assert "a folder gives images and integer labels" in tune(data="photos", loss="mse", status=1).stderr
    assert "the mean has 2 values" in tune("--new-head", 3, "--mean", "1,2", data="photos", status=1).stderr
