"""Operators that take many commands: lookups, scatters, Einsum, losses, scikit-learn's and the recurrent ones."""

import numpy as np
import onnx
import pytest

import tapegraph as tg
from tapegraph.onnx.importer import from_onnx
from tests.tapegraph.onnx.models import (
    assert_imports_like_peer,
    assert_same,
    model_of,
    node_model,
    normal,
    parameter_ids,
    refusal,
    run_peer,
    run_tape,
)


def test_gather_nd_counts_from_the_end_and_checks_each_coordinate(device):
    x = normal(2, 3, 2)
    tape = from_onnx(model_of("(int64[n, 2] at) => (y) { y = GatherND(x, at) }", x=x))
    assert_same(run_tape(tape, {"at": [[0, 2], [1, -1], [1, 0]]}, device), {"y": x[[0, 1, 1], [2, 2, 0]]})
    with pytest.raises(tg.InputError, match="3"):
        run_tape(tape, {"at": [[0, 3]]}, device)


def test_gather_nd_within_each_sample():
    model = model_of("(float[n, length, 3] x, int64[n, 4, 1] at) => (y) { y = GatherND<batch_dims = 1>(x, at) }")
    runs = [
        {"x": normal(n, length, 3), "at": np.arange(4 * n).reshape(n, 4, 1) % 3 - 1} for n, length in ((1, 2), (3, 5))
    ]
    assert_imports_like_peer(model, runs)


def scattered(x, at, updates, reduction):
    combine = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}.get(reduction, lambda _, b: b)
    y = x.copy()
    for place in np.ndindex(at.shape[:-1]):
        y[tuple(at[place])] = combine(y[tuple(at[place])], updates[place])
    return y


@pytest.mark.parametrize("reduction", ["none", "add", "mul", "max", "min"])
@pytest.mark.parametrize("dtype", ["float", "int64"])
def test_scatter_nd_with_repeated_and_negative_coordinates(reduction, dtype):
    text = f"""({dtype}[n, 3, 2] x, int64[2, 5, 2] at, {dtype}[2, 5, 2] updates) => (y) {{
        y = ScatterND<reduction = "{reduction}">(x, at, updates) }}"""
    tape, at = from_onnx(model_of(text, 18)), np.random.default_rng(0).integers(-2, 2, (2, 5, 2))
    at[:, 1:4] = 0, 1
    x, updates = (
        np.asarray(each * 3, np.float32 if dtype == "float" else dtype) for each in (normal(4, 3, 2), normal(2, 5, 2))
    )
    if reduction in ("max", "min"):
        updates[0, 1, 0] = np.nan if dtype == "float" else -(2**63)
    assert_same(run_tape(tape, {"x": x, "at": at, "updates": updates}), {"y": scattered(x, at, updates, reduction)})
    with pytest.raises(tg.InputError, match="3"):
        run_tape(tape, {"x": x, "at": at * 0 + [0, 3], "updates": updates})


@pytest.mark.parametrize("operator", ["NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"])
def test_a_loss_ignores_only_the_label_that_it_names(operator):
    def loss(settings):
        return model_of(f"(float[n, 3] x, int64[n] labels) => (y) {{ y = {operator}{settings}(x, labels) }}")

    feeds = {"x": normal(3, 3), "labels": np.array([2, -100, 0])}
    assert_imports_like_peer(loss("<ignore_index = -100>"), feeds)
    with pytest.raises(tg.InputError, match="-100"):
        run_tape(from_onnx(loss("")), feeds)


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bid,bjd->bij", [("n", 2, 4), ("n", "length", 4)]),
        ("bhqd, bkhd -> bqhk", [("n", 2, 3, 4), ("n", 5, 2, 4)]),
        ("...ij,...jk", [("n", 1, 2, 3), (4, 3, 5)]),
        ("i...,i...->...", [(3, 2), (1, 4, 1)]),
        ("ij,jk,kl->li", [(2, 3), (3, 4), (4, 5)]),
        ("iji,k->jk", [("n", 2, "n"), (4,)]),
        ("iii", [(3, 3, 3)]),
        ("bA", [(2, 3)]),
        ("ij,kl->", [(2, 3), (4, 5)]),
        (",i->i", [(), (3,)]),
    ],
)
@pytest.mark.parametrize("dtype", ["float", "int32"])
def test_einsum(equation, shapes, dtype):
    names = "abc"[: len(shapes)]
    inputs = [f"{dtype}{list(shape) or ''} {name}".replace("'", "") for name, shape in zip(names, shapes, strict=True)]
    model = model_of(f'({", ".join(inputs)}) => (y) {{ y = Einsum<equation = "{equation}">({", ".join(names)}) }}')
    arrays = [normal(*(3 if isinstance(size, str) else size for size in each), seed=len(each)) for each in shapes]
    arrays = [np.asarray(each * 4, np.float32 if dtype == "float" else np.int32) for each in arrays]
    expected = np.asarray(np.einsum(equation, *arrays))
    assert_same(run_tape(from_onnx(model), dict(zip(names, arrays, strict=True))), {"y": expected})


@pytest.mark.parametrize("equation", ["ij->k", "ij->ii", "i->i", "ij,jk->ik", "i.j->i", "ii->i", "i...jk->i"])
def test_an_equation_that_does_not_fit(equation):
    assert "Einsum: " in refusal(node_model("Einsum", 12, normal(2, 3), equation=equation)[0])


def test_scikit_learns_classifier():
    text = """(float[n, 2] x) => (output_label, output_probability) {
        scaled = ai.onnx.ml.Scaler<offset = [0.5, -1.0], scale = [2.0, 0.25]>(x)
        product = MatMul(scaled, w)  logits = Add(product, b)  shares = Softmax(logits)  best = ArgMax<axis = 1>(shares)
        row = ai.onnx.ml.ArrayFeatureExtractor(classes, best)  flat = Reshape(row, any)
        output_label = Cast<to = 7>(flat)
        output_probability = ai.onnx.ml.ZipMap<classlabels_int64s = [10, 20, 30]>(shares) }"""
    model = model_of(text, w=normal(2, 3), b=normal(1, 3), classes=np.int32([10, 20, 30]), any=[-1])
    model.opset_import.append(onnx.helper.make_opsetid("ai.onnx.ml", 1))
    feeds = {"x": normal(9, 2)}
    expected = run_peer(model, feeds)
    expected["output_probability"] = np.float32(
        [[row[k] for k in (10, 20, 30)] for row in expected["output_probability"]]
    )
    assert_same(run_tape(from_onnx(model), feeds), expected)


def recurrent_model(operator, direction, extras, steps=4, **attributes):
    gates, count = {"RNN": 1, "GRU": 3, "LSTM": 4}[operator], 1 + (direction == "bidirectional")
    constants = [normal(count, 2 * gates, 3), normal(count, 2 * gates, 2), normal(count, 4 * gates)]
    if extras:
        constants += [np.int32([4, 1, 3, 0]), normal(count, 4, 2, seed=1)]
        constants += [normal(count, 4, 2, seed=2), normal(count, 6, seed=3)] * (operator == "LSTM")
    settings = {"hidden_size": 2, "direction": direction, "outputs": 2 + (operator == "LSTM")} | attributes
    model, _ = node_model(operator, 14, normal(4, 4, 3), *constants, **settings)
    for axis, size in enumerate((steps, 4 if extras else "batch")):
        if isinstance(size, str):
            model.graph.input[0].type.tensor_type.shape.dim[axis].dim_param = size
    return model


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(
    ("operator", "attributes"),
    [("RNN", {}), ("GRU", {}), ("GRU", {"linear_before_reset": 1}), ("LSTM", {})],
    ids=str,
)
def test_recurrent_layers(operator, attributes, direction):
    tape = assert_imports_like_peer(
        recurrent_model(operator, direction, False, **attributes), [{"x": normal(4, batch, 3)} for batch in (1, 3)]
    )
    assert parameter_ids(tape) == {"c0", "c1", "c2"}
    for clip in ({}, {"clip": 0.6}):
        assert_imports_like_peer(
            recurrent_model(operator, direction, True, **attributes | clip), {"x": normal(4, 4, 3)}
        )


def test_a_recurrent_layers_activations_and_length():
    model = recurrent_model("RNN", "bidirectional", False, activations=["Relu", "Sigmoid"])
    assert_imports_like_peer(model, {"x": normal(4, 2, 3)})
    assert "not ['Elu']" in refusal(recurrent_model("RNN", "forward", False, activations=["Elu"]))
    assert_imports_like_peer(
        recurrent_model("LSTM", "forward", False, "time"), [{"x": normal(n, 2, 3)} for n in (1, 5)]
    )
