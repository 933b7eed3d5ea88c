import itertools
import os

import numpy as np
import pytest
from click.testing import CliRunner

from tapegraph.cli.main import main
from tapegraph.training.examples import Examples
from tapegraph.training.state import Progress
from tests.cli.models import blobs, classifier


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Runs ``tapegraph`` in this process, in an empty folder, and checks its exit status.

    Returns Click's result, with ``stdout`` and ``stderr``. An exception that would be a traceback fails the test.
    """
    monkeypatch.chdir(tmp_path)

    def invoke(*arguments, status=0):
        words = [os.fspath(each) if isinstance(each, os.PathLike) else str(each) for each in arguments]
        result = CliRunner().invoke(main, words, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return invoke


@pytest.fixture
def model(tmp_path):
    """``model.tape``, a classifier with ``train`` and ``predict``, and ``data.npz`` for it."""
    classifier().save(tmp_path / "model.tape")
    np.savez(tmp_path / "data.npz", **blobs())
    return tmp_path / "model.tape"


@pytest.fixture
def after_step(monkeypatch):
    """Calls a function once, when that many more steps are done."""
    advance = Progress.after_step

    def arrange(steps, action):
        counter = itertools.count(1)

        def advance_and_act(self, *arguments):
            if next(counter) == steps:
                action()
            return advance(self, *arguments)

        monkeypatch.setattr(Progress, "after_step", advance_and_act)

    return arrange


@pytest.fixture
def taken(monkeypatch):
    """The indices of every batch that is read, but for the sample that fingerprints the data."""
    batches, take = [], Examples.take
    monkeypatch.setattr(Examples, "fingerprint", lambda _: 0)
    monkeypatch.setattr(Examples, "take", lambda self, indices: batches.append(indices) or take(self, indices))
    return batches
