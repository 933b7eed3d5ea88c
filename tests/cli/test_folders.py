"""What ``train`` takes from a folder of photographs, and what it says of the rest."""

import os
import re
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import tapegraph as tg
from tapegraph.files.tape_file import read_tape
from tapegraph.training.examples import BATCHES_AHEAD, FileColumn
from tests.cli.models import REFERENCE, layer, values

pytestmark = pytest.mark.skipif(os.name != "posix", reason="these folders hold links and any name")
# Version 0.1.0 saved it on SIGTERM, in `train net.tape --data photos --batch-size 2 --epochs 2` on `mixed_folder`.
INTERRUPTED = Path(__file__).with_name("interrupted-0.1.0.tape")


def photographs(*names, kind="JPEG", size=16):
    for name in names:
        (path := Path("photos", name)).parent.mkdir(parents=True, exist_ok=True)
        generator = np.random.default_rng(list(os.fsencode(name)))
        Image.fromarray(generator.integers(256, size=(size, size), dtype=np.uint8)).save(path, kind)


def network():
    tape = tg.Tape()
    weights = layer(tape, "fc", 3, 16)
    with tape.record("predict"):
        tape.output("logits", tg.linear(tape.input("x", ("batch", 1, 4, 4)).flatten(1), *weights))
    with tape.record("train"):
        logits = tape.call("predict", {"x": tape.input("x", ("batch", 1, 4, 4))})["logits"]
        tg.cross_entropy(logits, tape.input("y", ("batch",), "int64")).backward()
        tg.optim.SGD(tape.parameters(), lr=0.1).step()
    return tape


@pytest.fixture
def train(cli):
    network().save("net.tape")

    def invoke(*words, source="net.tape", status=0):
        return cli("train", source, "--data", "photos", "--save", "out.tape", *REFERENCE, *words, status=status).stderr

    return invoke


def classes():
    return read_tape("out.tape").metadata["photographs"]["classes"]


@pytest.fixture
def trained_on(monkeypatch):
    """The files of the last batch that was read."""
    names, take = [], FileColumn.take

    def record(self, indices):
        names[:] = sorted(self.paths[index].relative_to("photos").as_posix() for index in indices)
        return take(self, indices)

    monkeypatch.setattr(FileColumn, "take", record)
    return names


def test_files_are_known_by_content_and_links_are_followed(train, trained_on):
    names = ["elm/1.jpg", "elm/2.jfif", "elm/3.jpe", "elm/scan", "oak/1.jpg"]
    photographs(*names, "../elsewhere/4.jpg")
    Path("photos/oak/extra").symlink_to("../../elsewhere")

    assert "left out" not in train()
    assert trained_on == [*names, "oak/extra/4.jpg"]


def test_no_link_makes_a_loop_or_gives_a_photograph_twice(train, trained_on):
    photographs("elm/1.jpg", "oak/1.jpg", "oak/old/2.jpg", "../elsewhere/3.jpg")
    links = {"elm/self": ".", "elm/up": "..", "elm/top": "../..", "again": ".", "elm/round": "round"}
    links |= {"elm/a": "../../elsewhere", "elm/b": "a", "elm/oaks": "../oak/old", "../elsewhere/back": "../photos/elm"}
    for name, target in links.items():
        Path("photos", name).symlink_to(target)

    notes = train()

    assert trained_on == ["elm/1.jpg", "elm/a/3.jpg", "oak/1.jpg", "oak/old/2.jpg"]
    assert sum(int(line.split()[2]) for line in notes.splitlines() if line.startswith("left out")) == len(links) - 1


def test_all_that_is_left_out_is_counted_with_its_reason(train, trained_on):
    photographs("elm/1.jpg", "oak/1.jpg", "loose.jpg", "__MACOSX/oak/1.jpg", "oak/@eaDir/1.jpg", "oak/.thumb.jpg")
    photographs("oak/cut.jpg", size=64)
    os.truncate("photos/oak/cut.jpg", os.path.getsize("photos/oak/cut.jpg") // 2)
    for number in range(7):
        Path(f"photos/elm/{number}.txt").write_text("BMW")
    os.mkfifo("photos/elm/pipe.jpg")
    Path("photos/elm/gone.jpg").symlink_to("nowhere")

    notes = train().splitlines()

    assert (trained_on, classes()) == (["elm/1.jpg", "oak/1.jpg"], ["elm", "oak"])
    assert notes[:-1] == [
        "left out 3 in photos (it is hidden, or made by the system): '__MACOSX', 'oak/.thumb.jpg', 'oak/@eaDir'",
        "left out 7 in photos (it is not JPEG, PNG, BMP, GIF, TIFF or WebP, or is damaged): "
        "'elm/0.txt', 'elm/1.txt', 'elm/2.txt', 'elm/3.txt', 'elm/4.txt' and 2 more",
        "left out 2 in photos (it is a broken link, or neither a file nor a folder): 'elm/gone.jpg', 'elm/pipe.jpg'",
        "left out 1 in photos (it is in no class's subfolder): 'loose.jpg'",
        "left out 1 in photos (image file is truncated): 'oak/cut.jpg'",
    ]


def test_a_class_with_nothing_readable_is_refused_with_the_reason(train):
    photographs("elm/1.jpg", "oak/1.jpg")
    Path("photos/oak/1.jpg").write_bytes(b"")

    message = train(status=1)

    assert "photos/oak holds no photographs" in message
    assert "or is damaged): 'oak/1.jpg'" in message


def test_an_unknown_range_is_refused_before_the_first_step(train):
    photographs(*(f"{name}/{number}.jpg" for name in ("elm", "oak") for number in range(20)))
    Image.fromarray(np.int32([[300, 9000]])).save("photos/elm/0b.tif")

    message = train(status=1)

    assert "0b.tif: its pixels are int32" in message
    assert "training on" not in message


@pytest.mark.parametrize(
    ("folders", "advice"),
    [
        ("train/cat train/dog valid/cat valid/dog test/cat test/dog", "train"),
        ("train/cat train/dog val/cat val/dog", "train"),
        ("Training/cat Training/dog Test extra", "Training"),
        ("seg_train/cat seg_train/dog seg_pred", "seg_train"),
        ("train2017 val2017", "train2017"),
        ("train/cat train/dog", "train"),
        ("PetImages/cat PetImages/dog", "PetImages"),
    ],
)
def test_splits_are_not_taken_for_classes(train, folders, advice):
    photographs(*(f"{folder}/1.jpg" for folder in folders.split()))

    assert f"give --data photos/{advice}" in train(status=1)
    assert not Path("out.tape").exists()


@pytest.mark.parametrize(
    "folders", ["bus car train", "car/day car/night train/day train/night", "control test", "freight_train toy_train"]
)
def test_a_class_may_have_a_split_s_name(train, folders):
    photographs(*(f"{folder}/1.jpg" for folder in folders.split()))

    train()

    assert classes() == sorted({folder.split("/")[0] for folder in folders.split()})


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        *((name, name) for name in ("polar\xa0bear", "白\u3000熊", "می\u200cرود")),
        ("red\x1b[31m\nline", r"red\x1b[31m\nline"),
        ("back\u202ewards", r"back\u202ewards"),
        ("ros\udce9", r"ros\xe9"),
    ],
)
def test_any_class_name_trains_and_only_control_codes_are_escaped(cli, train, name, shown):
    photographs("a/1.jpg", f"{name}/1.jpg")

    train()

    assert f"class 1  {shown}\n" in cli("run", "out.tape", "-i", "photos/a/1.jpg", *REFERENCE).stdout


def test_a_class_keeps_its_number_however_its_accent_is_stored(train):
    photographs("a/1.jpg", "b/1.jpg", "ros\xe9/1.jpg")
    train()
    shutil.rmtree("photos/a")
    Path("photos/ros\xe9").rename("photos/rose\u0301")

    train(source="out.tape")

    assert classes() == ["a", "b", "ros\xe9"]


def test_a_photograph_that_goes_bad_during_an_epoch_costs_no_step(train, after_step):
    photographs(*(f"{name}/{number}.jpg" for name in ("elm", "oak") for number in range(8)))
    train("--batch-size", 2)
    unbroken = Path("out.tape").read_bytes()
    Path("out.tape").unlink()

    after_step(3, lambda: Path("photos").rename("away"))
    message = train("--batch-size", 2, status=1)
    Path("away").rename("photos")

    # The batches that were read ahead are still trained on.
    failed = int(re.search(r"step (\d): cannot read 'photos/", message)[1])
    assert 4 <= failed <= 4 + BATCHES_AHEAD
    assert f"the last good save is 'out.tape', after step {failed - 1} of epoch 1" in message
    train("--resume")
    assert Path("out.tape").read_bytes() == unbroken


def mixed_folder():
    """Version 0.1.0 took 8 of these files, and read the last two with other values."""
    photographs(*(f"{name}/{number}.png" for name in ("elm", "oak") for number in range(3)), kind="PNG", size=4)
    photographs("elm/more.jfif", "../elsewhere/linked.jpg")
    Path("photos/oak/extra").symlink_to("../../elsewhere")
    Image.new("RGBA", (4, 4), (9, 9, 9, 0)).save("photos/oak/clear.png")
    Image.new("I;16", (4, 4), 700).save("photos/elm/deep.tif")


def test_a_run_of_the_first_release_resumes_on_the_files_it_began_with(train, after_step):
    mixed_folder()
    shutil.copy(INTERRUPTED, "out.tape")
    assert values("out.tape")["step"] == 3

    after_step(2, lambda: signal.raise_signal(signal.SIGTERM))
    notes = train("--resume", source="out.tape", status=1)
    train("--resume", source="out.tape")

    assert "left out 2 in photos (the run began without it): 'elm/more.jfif', 'oak/extra/linked.jpg'" in notes
    assert "8 examples" in notes
    assert values("out.tape")["step"] == 8
    assert "10 examples" in train()


def test_other_photographs_do_not_resume_a_run_of_the_first_release(train):
    mixed_folder()
    shutil.copy(INTERRUPTED, "out.tape")
    Image.new("L", (4, 4)).save("photos/elm/1.png")

    assert "trained on other data" in train("--resume", source="out.tape", status=1)
