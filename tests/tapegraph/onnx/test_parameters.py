"""Which constants of other frameworks' models train, under what names, and where their softmax is."""

import numpy as np
import onnx
import pytest

from tapegraph.tape import data_of
from tapegraph.training_notes import training_notes
from tests.tapegraph.onnx.models import assert_imports_like_peer, model_of, normal, opcodes, parameter_ids, torch_export


@pytest.mark.parametrize(
    ("nodes", "commands"),
    [
        ("m = ReduceMax(x, one)  z = Sub(x, m)  e = Exp(z)  s = ReduceSum(e, one)  y = Div(e, s)", ["SOFTMAX_ND"]),
        (
            "e = Exp(x)  t = ReduceSum<keepdims = 0>(e, one)  s = Unsqueeze(t, one)  r = Reciprocal(s)  y = Mul(r, e)",
            ["SOFTMAX_ND"],
        ),
        (
            "m = ReduceMax(x, one)  z = Sub(x, m)  e = Exp(z)  s = ReduceSum(e, one)  l = Log(s)  y = Sub(z, l)",
            ["LOG_SOFTMAX"],
        ),
        (
            "m = ReduceMax(x, last)  z = Sub(x, m)  e = Exp(z)  s = ReduceSum(e, one)  y = Div(e, s)",
            ["AMAX", "SUBTRACT_ND", "SOFTMAX_ND"],
        ),
        ("l = LogSoftmax<axis = 1>(x)  y = Exp(l)", ["SOFTMAX_ND"]),
        ("e = Exp(x)  s = ReduceSum(e, one)  l = Log(s)  d = Sub(x, l)  y = Exp(d)", ["SOFTMAX_ND"]),
        (
            "t = ReduceMax<keepdims = 0>(x, one)  m = Reshape(t, kept)  z = Sub(x, m)  e = Exp(z)"
            "  u = ReduceSum<keepdims = 0>(e, one)  r = Reshape(u, kept)  s = Expand(r, whole)  y = Div(e, s)",
            ["SOFTMAX_ND"],
        ),
        ("e = Exp(x)  t = ReduceSum<keepdims = 0>(e, last)  s = Reshape(t, kept)  y = Div(e, s)", None),
        ("e = Exp(x)  t = ReduceSum<keepdims = 0>(e, one)  s = Expand(t, whole)  y = Div(e, s)", None),
        ("e = Exp(x)  s = ReduceSum<keepdims = 0>(e, one)  y = Div(e, s)", None),
        ("e = Exp(x)  t = ReduceSum<keepdims = 0>(e, one)  s = Unsqueeze(t, last)  y = Div(e, s)", None),
    ],
)
def test_a_spelled_out_softmax_is_recognised_only_if_exact(nodes, commands):
    model = model_of(
        f"(float[3, 3, 3] x) => (y) {{ {nodes} }}", 18, one=[1], last=[-1], kept=[3, 1, 3], whole=[3, 3, 3]
    )
    found = opcodes(assert_imports_like_peer(model, {"x": normal(3, 3, 3)}))
    assert found == commands if commands else "SOFTMAX_ND" not in found


@pytest.mark.parametrize(
    "nodes",
    [
        "r = Sqrt(safe)  i = Reciprocal(r)  g = Mul(i, scale)  s = Mul(centred, g)  h = Add(s, bias)",
        "r = Sqrt(safe)  g = Div(scale, r)  s = Mul(g, centred)  h = Add(bias, s)",
        "i = Pow(safe, root)  g = Mul(scale, i)  s = Mul(x, g)  t = Mul(mean, g)  b = Sub(bias, t)  h = Add(s, b)",
    ],
)
def test_a_norm_that_scales_its_inverse_deviation(nodes):
    text = f"""(float[n, 4] x) => (y) {{
        mean = ReduceMean<axes = [-1]>(x)  centred = Sub(x, mean)  squares = Mul(centred, centred)
        variance = ReduceMean<axes = [-1]>(squares)  safe = Add(variance, eps)  {nodes}  y = MatMul(h, w) }}"""
    numbers = {"eps": np.float32([1e-5]), "root": np.float32(-0.5)}
    model = model_of(text, scale=normal(4), bias=normal(4, seed=1), w=normal(4, 2), **numbers)
    assert parameter_ids(assert_imports_like_peer(model, {"x": normal(3, 4)})) == {"scale", "bias", "w"}


def test_pytorchs_export_keeps_its_parameters_and_their_names():
    tape = assert_imports_like_peer(torch_export(), {"x": normal(3, 4)})
    with tape.record("train"), pytest.warns(UserWarning, match="optimize=False") as warned:
        tape.call("predict", {"x": tape.input("x", ("batch", 4))})["y"].sum().backward()

    assert parameter_ids(tape) == {"token", "blocks.0.norm.weight", "blocks.0.fc.weight", "blocks.1.qkv.val_2"}
    np.testing.assert_array_equal(data_of(tape).values["blocks.0.fc.weight"], normal(4, 4).T)
    folded, merged = (str(each.message) for each in warned)
    assert "folded the batch norms 'bn' " in folded
    assert "parameters 'blocks.1.norm.weight' were merged" in merged
    assert warned[0].filename.endswith("test_parameters.py")


def test_a_weight_that_was_tied_before_it_was_folded_is_tied_again():
    text = "(int64[n] ids) => (y) { rows = Gather(table, ids)  y = MatMul(rows, val_1) }"
    model = model_of(text, table=normal(5, 3), val_1=normal(5, 3).T)
    value = model.graph.value_info.add(name="val_1")
    onnx.helper.set_metadata_props(value, {"pkg.onnxscript.optimizer.folded_from": "['table']"})
    assert parameter_ids(assert_imports_like_peer(model, {"ids": np.array([4, 0])})) == {"table"}


def test_a_folded_constant_of_one_value_trains_only_if_it_is_a_view():
    text = "(float[n, 2] x) => (y) { a = Mul(x, view_1)  b = Mul(a, exp)  c = Add(b, ones_like)  y = Mul(c, gain) }"
    ones = np.ones((1, 2), np.float32)
    model = model_of(text, view_1=ones / 9, exp=np.float32(2), ones_like=ones, gain=normal(2))
    sources = {"view_1": "gamma", "exp": "temperature", "ones_like": "gain"}
    signature = "\n".join(f"p: PARAMETER target='{name}'" for name in sources.values())
    onnx.helper.set_metadata_props(model.graph, {"pkg.torch.export.ExportedProgram.graph_signature": signature})
    for name, source in sources.items():
        value = model.graph.value_info.add(name=name)
        onnx.helper.set_metadata_props(value, {"pkg.onnxscript.optimizer.folded_from": str([source, "val_3"])})

    tape = assert_imports_like_peer(model, {"x": normal(3, 2)})

    assert parameter_ids(tape) == {"gamma.view_1", "gain"}
    (note,) = training_notes(data_of(tape))
    assert note.startswith("the parameters 'temperature' were folded into constants")
