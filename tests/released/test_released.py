"""What was released still works. Never edit interface.txt or tapes/: `python -m tests.released` adds to them."""

import numpy as np
import pytest

import tapegraph as tg
from tapegraph.tape import data_of
from tests.conformance.test_conformance import assert_as_expected
from tests.released import cnn
from tests.released.interface import broken, facts, pinned
from tests.released.saved import FOLDER, features, released, runs_of

# Results that were plainly wrong when they were pinned. These masks were nearly the opposite of the run's before.
CORRECTED_AFTER_THE_FIRST_RUN = {"117-dart-dropout-over-three-runs": ("mask", "y", "dx")}


def test_nothing_public_was_removed_or_changed():
    lost = broken(pinned(), facts())
    assert not lost, "users rely on these, so they can never be removed or changed:\n" + "\n".join(lost)


def test_all_that_is_public_is_pinned():
    new = sorted(facts().keys() - set(pinned()))
    assert not new, "if these are to be public for good, run `python -m tests.released`:\n" + "\n".join(new)


@pytest.mark.parametrize(
    ("changed", "is_compatible"),
    [
        (lambda path, strict=False: path, True),
        (lambda path, strict: path, False),
        (lambda renamed: renamed, False),
        (lambda *, path: path, False),
    ],
)
def test_the_pin_tells_an_addition_from_a_change(monkeypatch, changed, is_compatible):
    monkeypatch.setattr(tg, "load", changed)
    assert broken(pinned(), facts()) == ([] if is_compatible else ["tapegraph.load(path)"])


def test_released_tapes_cover_every_opcode():
    covered = set().union(*(features(tg.load(path)) for path in released()))
    assert {op.name for op in tg.Op} - covered == set(), "run `python -m tests.released`"


@pytest.mark.parametrize("device", ["reference", "cpu"])
@pytest.mark.parametrize("path", released(), ids=lambda path: path.stem)
def test_a_released_tape_gives_what_it_always_gave(path, device):
    runs = runs_of(path)
    assert runs
    for run in runs[1:]:
        for name in CORRECTED_AFTER_THE_FIRST_RUN.get(path.stem, ()):
            del run.expected[name]
    with tg.Session(tg.load(path), device, threads=2) as session:
        for run in runs:
            assert_as_expected(session.run(run.program, run.inputs, run.expected), run.expected, device)


def test_a_released_training_run_resumes(cli):
    path = FOLDER / f"{cnn.NAME}.tape"
    np.savez("data.npz", **runs_of(path)[1].inputs)

    cli("train", path, "--data", "data.npz", "--resume", "--epochs", 5, "--device", "reference", "--save", "more.tape")

    assert [data_of(tg.load(each)).values["step"] for each in (path, "more.tape")] == [3 * 3, 5 * 3]
