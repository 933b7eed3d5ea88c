from pathlib import Path

import numpy as np
import pytest

import tapegraph as tg
from tests.cli.models import REFERENCE, blobs, classifier_logits, values


def copying(source, target):
    buffer = tg.CommandBuffer()
    buffer.put_int(tg.Op.COPY)
    buffer.put_string(source)
    buffer.put_string(target)
    return bytes(buffer)


@pytest.fixture
def raw(tmp_path):
    (tmp_path / "1-forward.bin").write_bytes(copying("a", "b"))
    (tmp_path / "2-backward.bin").write_bytes(copying("b", "c"))
    np.savez(tmp_path / "pool.npz", a=np.float32([1, 2]), b=np.float32([0, 0]), c=np.float32([0, 0]))


@pytest.mark.usefixtures("raw")
def test_raw_tapes_become_programs_named_by_their_stems(cli):
    cli("import", "1-forward.bin", "2-backward.bin", "--tensors", "pool.npz", "-o", "out.tape")

    assert bytes(tg.load("out.tape").commands("2-backward", "backward")) == copying("b", "c")
    assert "[1. 2.]" in cli("run", "out.tape", "-p", "1-forward", "-p", "2-backward", "--keep", "c", *REFERENCE).stdout


@pytest.mark.usefixtures("raw")
@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["1-forward.bin"], 2, "need --tensors"),
        (["1-forward.bin", "1-forward.bin", "--tensors", "pool.npz"], 2, "both give the program '1-forward'"),
        (["1-forward.bin", "--tensors", "pool.npz", "-o", "pool.npz"], 2, "would overwrite"),
        (["stray.bin", "--tensors", "pool.npz"], 1, "command 0 (COPY) at byte 0: no tensor has the id 'z'"),
    ],
)
def test_a_mistake_writes_no_tape(cli, words, status, message):
    Path("stray.bin").write_bytes(copying("a", "z"))

    assert message in cli("import", "-o", "out.tape", *words, status=status).stderr
    assert not Path("out.tape").exists()


@pytest.fixture
def onnx_model(model):
    """The classifier as ``net.ONNX``, with a fixed batch of 1 and a final softmax."""
    onnx = pytest.importorskip("onnx", reason="onnx is not installed")
    make = onnx.helper
    nodes = [
        make.make_node("Gemm", ["x", "hidden.weight", "hidden.bias"], ["a"], transB=1),
        make.make_node("Relu", ["a"], ["b"]),
        make.make_node("Gemm", ["b", "fc.weight", "fc.bias"], ["c"], transB=1),
        make.make_node("Softmax", ["c"], ["y"]),
    ]
    x, y = (make.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1, size]) for name, size in (("x", 4), ("y", 3)))
    weights = [onnx.numpy_helper.from_array(values(model)[each.id], each.id) for each in tg.load(model).parameters()]
    graph = make.make_graph(nodes, "net", [x], [y], weights)
    serialized = make.make_model(graph, opset_imports=[make.make_opsetid("", 17)]).SerializeToString()
    (model.parent / "net.ONNX").write_bytes(serialized)
    return "net.ONNX"


def test_an_onnx_model_is_imported_with_a_free_batch_and_fine_tuned(cli, onnx_model):
    data = blobs(classes=4)
    np.savez("data.npz", **data)

    cli("import", onnx_model, "--shape", "x=batch,4", "-o", "net.tape")
    tuning = ["--loss", "cross-entropy", "--new-head", 4, "--epochs", 30, "--lr", 0.05]
    cli("train", "net.tape", "--data", "data.npz", *tuning, "--save", "net.tape", *REFERENCE)
    cli("run", "net.tape", "-i", "data.npz", "-o", "out.npz", *REFERENCE)

    exponentials = np.exp(classifier_logits(values("net.tape"), data["x"]))
    np.testing.assert_allclose(np.load("out.npz")["y"], exponentials / exponentials.sum(1, keepdims=True), atol=1e-5)
    assert np.mean(exponentials.argmax(1) == data["y"]) > 0.9


def test_import_notes_what_the_exporter_merged_and_freeze_finds_what_it_renamed(cli):
    models = pytest.importorskip("tests.tapegraph.onnx.models", reason="onnx is not installed")
    Path("net.onnx").write_bytes(models.torch_export().SerializeToString())
    np.savez("data.npz", **blobs())

    imported = cli("import", "net.onnx", "-o", "a.tape")
    tuning = ["--loss", "cross-entropy", "--freeze", "blocks.0.*"]
    trained = cli("train", "a.tape", "--data", "data.npz", *tuning, "--save", "b.tape", *REFERENCE)

    assert "note for training: the parameters 'blocks.1.norm.weight' were merged" in imported.stderr
    assert "warning: the exporter folded the batch norms 'bn' " in trained.stderr
    before, after = values("a.tape"), values("b.tape")
    assert {name for name in before if not np.array_equal(before[name], after[name])} == {"token", "blocks.1.qkv.val_2"}


def test_a_spelled_out_softmax_behind_a_label_is_not_applied_twice(cli):
    models = pytest.importorskip("tests.tapegraph.onnx.models", reason="onnx is not installed")
    text = """(float[n, 2] x) => (label, shares) {
        z = MatMul(x, w)  m = ReduceMax(z, one)  d = Sub(z, m)  e = Exp(d)  s = ReduceSum(e, one)  shares = Div(e, s)
        label = ArgMax<axis = 1>(shares) }"""
    model = models.model_of(text, 18, w=np.float32([[4, 0, 0], [0, 4, 0]]), one=[1])
    Path("net.onnx").write_bytes(model.SerializeToString())
    np.savez("data.npz", x=np.eye(2, dtype=np.float32), y=[0, 1])

    cli("import", "net.onnx", "-o", "a.tape")
    cli(
        "train", "a.tape", "--data", "data.npz", "--loss", "cross-entropy", "--lr", 1e-9, "--save", "a.tape", *REFERENCE
    )
    cli("run", "a.tape", "-p", "train", "-i", "data.npz", "-o", "out.npz", *REFERENCE)

    assert np.load("out.npz")["loss"] == pytest.approx(np.log(1 + 2 * np.exp(-4)), rel=1e-5)


def test_open_axes_stay_free_and_take_new_names(cli, tmp_path):
    onnx = pytest.importorskip("onnx", reason="onnx is not installed")
    text = '<ir_version: 8, opset_import: ["" : 17]> g (float[n, s0] x) => (float[n, s0] y) { y = Neg(x) }'
    onnx.save(onnx.parser.parse_model(text), tmp_path / "net.onnx")
    for words, name in (([], "s0"), (["--shape", "x=batch,length"], "length")):
        cli("import", "net.onnx", *words, "-o", "net.tape")
        assert f"y[batch,{name}]" in cli("inspect", "net.tape").stdout


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["--shape", "x=-1,4"], 2, "not of the form NAME=batch,3,224,224"),
        (["--shape", "1,4"], 2, "not of the form"),
        (["--shape", "image=batch,4"], 1, "the model's inputs are 'x'"),
        (["--tensors", "data.npz"], 2, "imported by itself"),
    ],
)
def test_a_mistake_with_an_onnx_model_writes_no_tape(cli, onnx_model, words, status, message):
    assert message in cli("import", onnx_model, "-o", "out.tape", *words, status=status).stderr
    assert not Path("out.tape").exists()


def test_an_onnx_model_given_where_only_a_tape_will_do_is_named(cli, onnx_model):
    assert "convert it with `tapegraph import" in cli("verify", onnx_model, status=1).stderr


def test_cost_inspect_and_run_take_an_onnx_model_under_any_name(cli, model, onnx_model):
    cli("import", onnx_model, "-o", "net.tape")
    Path(onnx_model).rename("net")
    Path("tape.onnx").write_bytes(Path("net.tape").read_bytes())
    for words in (["inspect", "--json"], ["cost", "--format", "json", *REFERENCE]):
        assert cli(*words, "net").stdout == cli(*words, "net.tape").stdout == cli(*words, "tape.onnx").stdout
    np.save("x.npy", x := blobs()["x"][:1])
    cli("run", "net", "-i", "x.npy", "-o", "out.npz", *REFERENCE)
    exponentials = np.exp(classifier_logits(values(model), x))
    np.testing.assert_allclose(np.load("out.npz")["y"], exponentials / exponentials.sum(), atol=1e-5)


def test_an_onnx_model_is_not_replaced_by_a_tape(cli, onnx_model):
    before = Path(onnx_model).read_bytes()
    np.save("x.npy", blobs()["x"][:1])
    assert "would overwrite" in cli("run", onnx_model, "-i", "x.npy", "--save", onnx_model, status=2).stderr
    assert Path(onnx_model).read_bytes() == before


def test_cost_says_that_a_fixed_batch_stays(cli, onnx_model):
    assert "sizes that the file fixes" in cli("cost", onnx_model, "--batch", 8, *REFERENCE).stderr
