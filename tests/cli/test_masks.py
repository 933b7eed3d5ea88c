"""Folders of photographs and masks, and what ``--augment`` does to both."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import tapegraph as tg
from tapegraph.files.distortion import Distortion
from tapegraph.training.examples import Examples
from tests.cli.models import REFERENCE, layer, log_rows

SIZE = 24
PAIRS = "--data", "x=images", "--data", "y=masks"
ALL = "--augment", "flip,crop,rotate"


def regions(number, rows=SIZE, columns=SIZE):
    """Three classes in blocks, with no symmetry."""
    labels = np.zeros((rows, columns), np.uint8)
    labels[: rows // 3 + number, columns // 3 :], labels[rows // 2 :, : columns // 2 + number] = 1, 2
    return labels


def write_pairs(count=4, mask=lambda labels: Image.fromarray(labels), **sizes):
    """A pixel's class is its brightest channel."""
    for folder in ("images", "masks"):
        Path(folder).mkdir()
    for number in range(count):
        Image.fromarray(np.eye(3, dtype=np.uint8)[regions(number, **sizes)] * 255).save(f"images/{number}.bmp")
        mask(regions(number, **sizes)).save(f"masks/{number}.png")


@pytest.fixture
def train(cli):
    tape = tg.Tape()
    weights = layer(tape, "head", 3, 3, 1, 1)
    with tape.record("predict"):
        tape.output("logits", tg.conv2d(tape.input("x", ("batch", 3, SIZE, SIZE)), *weights))
    tape.save("net.tape")

    def invoke(*words, data=PAIRS, loss=("--loss", "cross-entropy"), status=0):
        return cli("train", "net.tape", *loss, *data, "--save", "out.tape", *REFERENCE, *words, status=status)

    return invoke


@pytest.fixture
def seen(monkeypatch):
    """Every batch that is read, in the order of its examples."""
    batches, take = [], Examples.take

    def record(self, indices):
        batch = take(self, indices)
        batches.append({name: array[np.argsort(indices)] for name, array in batch.items()})
        return batch

    monkeypatch.setattr(Examples, "fingerprint", lambda _: 0)
    monkeypatch.setattr(Examples, "take", record)
    return batches


def with_palette(labels):
    image = Image.frombytes("P", labels.shape[::-1], labels.tobytes())
    image.putpalette([200, 9, 9, 0, 0, 0, 90, 255, 90])
    return image


@pytest.mark.parametrize(
    "mask",
    [
        Image.fromarray,
        with_palette,
        lambda labels: Image.fromarray(labels.astype(np.uint16)),
        lambda labels: Image.fromarray(labels).convert("RGBA"),
    ],
)
def test_masks_keep_their_numbers_and_share_the_photograph_s_crop(train, seen, mask):
    write_pairs(mask=mask, rows=3 * SIZE, columns=5 * SIZE)

    train()

    expected = [regions(number, 3 * SIZE, 5 * SIZE)[1::3, SIZE + 1 : -SIZE : 3] for number in range(4)]
    np.testing.assert_array_equal(seen[0]["y"], expected)
    assert np.mean(seen[0]["x"].argmax(1) == expected) > 0.99


@pytest.mark.parametrize("source", ["folders", "arrays"])
def test_a_mask_moves_with_its_photograph(train, seen, source):
    write_pairs(columns=2 * SIZE)
    labels = np.stack([regions(number) for number in range(4)])
    np.savez("data.npz", x=np.moveaxis(np.eye(3)[labels], 3, 1), y=labels)
    data = PAIRS if source == "folders" else ("--data", "data.npz")

    train(*ALL, "--epochs", 3, data=data)

    assert len({batch["y"].tobytes() for batch in seen}) == 3
    x, y = (np.concatenate([batch[name] for batch in seen]) for name in "xy")
    assert set(np.unique(y)) == {-100, 0, 1, 2}
    np.testing.assert_array_equal(y == -100, x.sum(1) == 0)
    pure = x.max(1) > 0.9
    assert pure.mean() > 0.7
    np.testing.assert_array_equal(x.argmax(1)[pure], y[pure])


def test_flips_are_mirror_images_and_validation_gets_none(train, seen):
    write_pairs(8)

    train("--augment", "flip", "--validation-data", "x=images", "--validation-data", "y=masks")

    trained, validated = (batch["y"] for batch in seen)
    np.testing.assert_array_equal(validated, [regions(number) for number in range(8)])
    flipped = (trained != validated).any((1, 2))
    assert 0 < flipped.sum() < 8
    np.testing.assert_array_equal(trained[flipped], validated[flipped, :, ::-1])


def test_colours_change_as_in_pillow():
    from PIL import ImageEnhance

    pixels = np.random.default_rng(0).integers(70, 170, (8, 8, 3), dtype=np.uint8)
    image = Image.fromarray(pixels)
    for kind, factor in ((ImageEnhance.Brightness, 1.2), (ImageEnhance.Color, 0.7), (ImageEnhance.Contrast, 1.3)):
        image = kind(image).enhance(factor)

    changed = Distortion(brightness=1.2, saturation=0.7, contrast=1.3).recoloured(pixels / 255)

    np.testing.assert_allclose(changed * 255, image, atol=3)  # Pillow rounds down three times.


def test_the_score_is_mean_iou_without_the_ignored_pixels(train):
    write_pairs(mask=lambda labels: Image.fromarray(np.where(np.eye(SIZE), 255, labels[::-1]).astype(np.uint8)))

    result = train("--validation-data", "x=images", "--validation-data", "y=masks", "--lr", 0.5, "--log", "log.csv")

    shown = np.stack([regions(number) for number in range(4)])
    logits = tg.Session(tg.load("out.tape"), "reference").run("predict", {"x": np.moveaxis(np.eye(3)[shown], 3, 1)})
    predicted, labels = (each[:, ~np.eye(SIZE, dtype=bool)] for each in (logits["logits"].argmax(1), shown[:, ::-1]))
    ratios = [((predicted == n) & (labels == n)).sum() / ((predicted == n) | (labels == n)).sum() for n in range(3)]
    assert 0 < float(log_rows()[0]["validation_mean_iou"]) == pytest.approx(np.mean(ratios))
    assert "validation mean IoU" in result.stdout
    assert "in the masks, 255 is ignored" in result.stderr


@pytest.mark.parametrize("ends_in_sigmoid", [False, True])
def test_one_score_a_pixel_is_scored_by_mean_iou(train, ends_in_sigmoid):
    write_pairs(mask=lambda labels: Image.fromarray(labels == 2))
    tape = tg.Tape()
    # The probabilities of the three regions are 0.38, 0.57 and 0.88.
    weight = tape.parameter("w", np.float32([-0.5, 0.3, 2]).reshape(1, 3, 1, 1))
    with tape.record("predict"):
        logits = tg.conv2d(tape.input("x", ("batch", 3, SIZE, SIZE)), weight)
        tape.output("scores", logits.sigmoid() if ends_in_sigmoid else logits)
    with tape.record("train"):
        logits = tg.conv2d(tape.input("x", ("batch", 3, SIZE, SIZE)), weight)
        tg.binary_cross_entropy_with_logits(logits, tape.input("y", logits.shape)).backward()
        tg.optim.SGD(tape.parameters(), lr=1e-6).step()
    tape.save("net.tape")

    train("--validation-data", "x=images", "--validation-data", "y=masks", "--log", "log.csv", loss=())

    counts = np.bincount(np.ravel([regions(number) for number in range(4)]))
    expected = (counts[0] / counts[:2].sum() + counts[2] / counts[1:].sum()) / 2
    assert float(log_rows()[0]["validation_mean_iou"]) == pytest.approx(expected)


@pytest.mark.parametrize("mode", ["1", "L"])
@pytest.mark.parametrize("binary_loss", [False, True])
def test_black_and_white_are_two_classes(train, seen, mode, binary_loss):
    write_pairs(mask=lambda labels: Image.fromarray(labels == 2).convert(mode))
    if binary_loss:
        tape = tg.load("net.tape")
        with tape.record("train"):
            logits = tape.call("predict", {"x": tape.input("x", ("batch", 3, SIZE, SIZE))})["logits"][:, :1]
            tg.binary_cross_entropy_with_logits(logits, tape.input("y", logits.shape)).backward()
            tg.optim.SGD(tape.parameters()).step()
        tape.save("net.tape")

    assert "255 is class 1" in train(loss=() if binary_loss else ("--loss", "cross-entropy")).stderr
    np.testing.assert_array_equal(seen[0]["y"].squeeze(), [regions(number) == 2 for number in range(4)])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda: Path("masks/2.png").unlink(), "masks has no file for 'images/2.bmp'"),
        (lambda: Path("images/1.bmp").unlink(), "images has no file for 'masks/1.png'"),
        (lambda: Path("masks/2.png").write_bytes(b"\x89PNG"), "or is damaged): '2.png'"),
        (lambda: Image.new("L", (SIZE, SIZE)).save("masks/2.gif"), "differ only in their extensions"),
        (lambda: Image.new("L", (SIZE, 9)).save("masks/2.png"), "but its mask masks/2.png is 24x9"),
        (lambda: Image.new("L", (SIZE, SIZE), 7).save("masks/3.png"), "masks/3.png holds the value 7"),
        (
            lambda: Image.new("RGB", (SIZE, SIZE), "red").save("masks/3.png"),
            "masks/3.png: a mask must hold class numbers",
        ),
    ],
)
def test_a_bad_pair_is_named_before_the_first_step(train, spoil, message):
    write_pairs()
    spoil()

    shown = train(status=1).stderr.replace("\\\\", "/").replace("\\", "/")

    assert message in shown
    assert "training on" not in shown


def test_arrays_have_no_colours_to_change(train):
    np.savez("data.npz", x=np.zeros((2, 3, SIZE, SIZE)), y=np.zeros((2, SIZE, SIZE)))

    assert "color needs photographs" in train("--augment", "color", data=("--data", "data.npz"), status=1).stderr
