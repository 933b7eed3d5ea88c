import os
import zipfile
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import tapegraph as tg
from tests.cli.models import REFERENCE, blobs, classifier_logits, values


@pytest.mark.parametrize(
    "given", ["x=x.npy", "x.npy", "data.npz", "x=data.npz", "x=other name.npz", "X.SAFETENSORS", "é=1.npz", "x=é=1.npz"]
)
def test_inputs_come_from_any_kind_of_file(cli, model, given):
    x = blobs()["x"]
    np.save("x.npy", np.asfortranarray(x.astype(">f8")))
    np.savez_compressed("é=1.npz", x=x)
    np.savez("other name.npz", x)
    save_file({"x": x}, "X.SAFETENSORS")

    result = cli("run", model, "-i", given, "-o", "out.npz", *REFERENCE)

    np.testing.assert_allclose(np.load("out.npz")["logits"], classifier_logits(values(model), x), atol=1e-5)
    assert result.stdout == "logits: float32 (50, 3)\n"


def test_a_mapped_array_feeds_every_device(cli, model, device):
    np.save("x.npy", x := blobs()["x"])

    cli("run", model, "-i", "x.npy", "-o", "out.npz", "--device", device)

    np.testing.assert_allclose(np.load("out.npz")["logits"], classifier_logits(values(model), x), atol=1e-5)


@pytest.fixture
def counter(tmp_path):
    tape = tg.Tape()
    total = tape.state("total", np.float32(0))
    with tape.record("add"):
        total.copy_(total + 1)
    with tape.record("double"):
        total.copy_(total * 2)
    tape.save(tmp_path / "counter.tape")
    return tmp_path / "counter.tape"


def test_programs_run_in_order_and_only_save_changes_a_file(cli, counter):
    before = counter.read_bytes()
    np.save("start.npy", 5)
    words = [
        "-p",
        "add",
        "-p",
        "double",
        "--repeat",
        2,
        "-i",
        "total=start.npy",
        "--keep",
        "total",
        "--check-finite",
        *REFERENCE,
    ]

    assert cli("run", counter, *words).stdout == "total: float32 ()\n26.\n"
    assert counter.read_bytes() == before
    cli("run", counter, *words, "--save", counter)
    assert values(counter)["total"] == 26


def test_with_no_usual_program_the_choices_are_listed(cli, counter):
    assert "the tape has 'add', 'double'" in cli("run", counter, status=2).stderr


def test_keep_returns_a_gradient(cli, model):
    cli(
        "run",
        model,
        "-p",
        "train",
        "-i",
        "data.npz",
        "--keep",
        "fc.bias_grad",
        "--keep",
        "loss",
        "-o",
        "o.npz",
        *REFERENCE,
    )

    data = blobs()
    exponentials = np.exp(classifier_logits(values(model), data["x"]))
    expected = (exponentials / exponentials.sum(1, keepdims=True) - np.eye(3)[data["y"]]).mean(0)
    np.testing.assert_allclose(np.load("o.npz")["fc.bias_grad"], expected, atol=1e-6)


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ([], 1, "missing input 'x' float32 (batch, 4): give -i x=FILE.npy"),
        (["-i", "z=wide.npy"], 1, "unknown name 'z'; the inputs are 'x'"),
        (["-i", "x=absent.npy"], 1, "cannot read 'absent.npy'"),
        (["-i", "x=wide.npy"], 1, "needs the shape (batch, 4), not (2, 5)"),
        (["-i", "data.npz", "-i", "fc.bias=wide.npy"], 1, "needs the shape (3,), not (2, 5)"),
        (["-p", "train", "-i", "wide.npy"], 1, "say what wide.npy is for"),
        (["-p", "train", "-i", "data.npz", "-i", "y=sevens.npy"], 1, "holds 7"),
        (["-i", "nan.npy", "--check-finite"], 1, "makes NaN"),
        (["-p", "fly"], 1, "no program 'fly'"),
        (["-i", "data.npz", "--keep", "nothing"], 1, "no tensor has the id 'nothing'"),
        (["-i", "data.npz", "--device", "abacus"], 1, "unknown device 'abacus'"),
        (["-i", "data.npz", "--save", "absent/out.tape"], 1, f"cannot write {os.path.join('absent', 'out.tape')!r}"),
        (["-i", "data.npz", "-o", "data.npz"], 2, "would overwrite 'data.npz'"),
        (["-i", "data.npz", "--save", "data.npz"], 2, "would overwrite 'data.npz'"),
        (["-i", "data.npz", "--save", "out.npz"], 2, "two outputs"),
        (["-i", "data.npz", "-o", "model.tape"], 2, "must end in .npz"),
        (["-i", "data.npz", "--mean", "0.5"], 2, "apply to photographs"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(cli, model, words, status, message):
    np.save("wide.npy", np.ones((2, 5)))
    np.save("nan.npy", np.full((1, 4), np.nan))
    np.save("sevens.npy", np.full(50, 7))
    before = {path: path.read_bytes() for path in Path().iterdir()}

    result = cli("run", model, *REFERENCE, "-o", "out.npz", "--save", "out.tape", *words, status=status)

    assert message in result.stderr
    assert result.stdout == ""
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


class Tripwire:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


@pytest.mark.parametrize("given", ["data.npz", "x=data.npz"])
def test_what_an_archive_holds_besides_the_inputs_is_never_read(cli, model, given):
    np.savez("data.npz", x=blobs()["x"], meta=Tripwire())
    with zipfile.ZipFile("data.npz", "a") as archive:
        archive.writestr("README.txt", "from the lab")

    result = cli("run", model, "-i", given, *REFERENCE)

    assert result.stderr == "not used from data.npz: 'meta', 'README.txt'\n"
    assert result.stdout.startswith("logits: float32 (50, 3)")
    assert not Path("unpickled").exists()


@pytest.mark.parametrize(
    ("size", "rank"),
    [
        ("PMI_SIZE", "PMI_RANK"),
        ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"),
        ("SLURM_STEP_NUM_TASKS", "SLURM_PROCID"),
    ],
)
@pytest.mark.parametrize("flag", ["--save", "-o"])
def test_one_of_several_processes_writes_only_a_file_of_its_own(cli, model, monkeypatch, size, rank, flag):
    monkeypatch.setenv(size, "4")
    monkeypatch.setenv(rank, "2")
    words = ["run", model, "-i", "data.npz", *REFERENCE]

    for name in ("out.npz", "v2-3.npz"):
        assert (
            f"one of 4 processes, which would each run alone and overwrite '{name}'"
            in cli(*words, flag, name, status=2).stderr
        )
    cli(*words)
    cli(*words, flag, "v3-02.npz")

    assert sorted(path.name for path in Path().iterdir()) == ["data.npz", "model.tape", "v3-02.npz"]
