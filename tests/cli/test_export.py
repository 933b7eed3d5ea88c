from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import tapegraph as tg
from tests.cli.models import REFERENCE, blobs, classifier_logits, values


def test_a_trained_tape_exports_predict_and_its_weights(cli, model):
    cli("train", model, "--data", "data.npz", "--save", "trained.tape", *REFERENCE)

    cli("export", "trained.tape", "-o", "slim.TAPE")
    cli("export", "trained.tape", "-o", "weights.safetensors")

    trained = {each.id: values("trained.tape")[each.id] for each in tg.load(model).parameters()}
    np.testing.assert_equal(load_file("weights.safetensors"), trained)
    np.testing.assert_equal(values("slim.TAPE"), trained)
    assert tg.load("slim.TAPE").programs == ["predict"]
    cli("run", "slim.TAPE", "-i", "data.npz", "-o", "out.npz", *REFERENCE)
    np.testing.assert_allclose(np.load("out.npz")["logits"], classifier_logits(trained, blobs()["x"]), atol=1e-5)


def test_an_onnx_export_is_imported_again_and_predicts_the_same(cli, model):
    pytest.importorskip("onnx", reason="onnx is not installed")
    cli("export", model, "-o", "net.onnx")
    cli("import", "net.onnx", "-o", "back.tape")
    cli("run", "back.tape", "-i", "data.npz", "-o", "out.npz", *REFERENCE)
    np.testing.assert_allclose(np.load("out.npz")["logits"], classifier_logits(values(model), blobs()["x"]), atol=1e-5)


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["-o", "model.tape"], 2, "would overwrite 'model.tape'"),
        (["-o", "out.pt"], 1, "its name must end in"),
        (["-p", "fly", "-o", "out.tape"], 1, "no program 'fly'"),
    ],
)
def test_a_mistake_writes_nothing(cli, model, words, status, message):
    before = {path: path.read_bytes() for path in Path().iterdir()}

    assert message in cli("export", "model.tape", *words, status=status).stderr
    assert {path: path.read_bytes() for path in Path().iterdir()} == before
