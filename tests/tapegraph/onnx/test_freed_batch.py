"""A batch size that the model fixes is freed only where each sample gets what it gets alone."""

import numpy as np
import pytest

import tapegraph as tg
from tapegraph.onnx.importer import from_onnx
from tests.tapegraph.onnx.models import assert_same, model_of, normal, refusal, run_peer, run_tape


def reshaping(batch, first, second):
    text = f"""(float[{batch}, 4, 6] x) => (float y) {{
        rows = Reshape(x, first)  shares = Softmax(rows)  y = Reshape(shares, second) }}"""
    model = model_of(text, first=first, second=second)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    return model


@pytest.mark.parametrize(("batch", "first"), [(1, [1, -1]), (1, [4, 6]), (1, [-1, 3]), (2, [2, 3, 8]), (2, [8, 6])])
def test_a_fixed_batch_size_can_be_freed(batch, first):
    model, x = reshaping(batch, first, [batch, 24]), normal(3 * batch, 4, 6)
    parts = [run_peer(model, {"x": part})["y"] for part in np.split(x, 3)]
    assert_same(run_tape(from_onnx(model, {"x": ("batch", 4, 6)}), {"x": x}), {"y": np.concatenate(parts)})


def test_each_sample_of_a_freed_batch_gets_the_class_token():
    text = "(float[1, 4] x) => (float[1, 5] y) { y = Concat<axis = 1>(token, x) }"
    tape = from_onnx(model_of(text, token=np.float32([[7]])), {"x": ("batch", 4)})
    assert_same(run_tape(tape, {"x": normal(3, 4)}), {"y": np.insert(normal(3, 4), 0, 7, axis=1)})


def test_a_batch_is_not_freed_where_samples_could_mix():
    assert "cannot be freed" in refusal(reshaping(1, [24], [1, 24]), {"x": ("batch", 4, 6)})
    for node in ("ReduceSum(x)", "Softmax<axis = 0>(x)", "Gather(x, first)", "Concat<axis = 0>(x, x)"):
        model = model_of(f"(float[1, 4] x) => (float[1, 4] y) {{ all = {node}  y = Add(x, all) }}", first=0)
        assert "cannot be freed" in refusal(model, {"x": ("batch", 4)})


@pytest.mark.parametrize("node", ["Reshape(t, fours)", "Reshape(t, pairs)"])
def test_a_batch_of_two_is_held_to_the_same(node):
    text = f"(float[2, 2, 2] x) => (y) {{ t = Transpose<perm = [1, 0, 2]>(x)  y = {node} }}"
    assert "cannot be freed" in refusal(model_of(text, fours=[-1, 4], pairs=[-1, 2, 2]), {"x": ("batch", 2, 2)})


def for_one_sample(nodes):
    lists = {
        "zero": [0],
        "one": [1],
        "last": [-1],
        "far": [2**63 - 1],
        "fours": [-1, 4],
        "twos": [-1, 2],
        "row": [1, -1],
    }
    return model_of(f"(float[1, 2, length] x) => (y) {{ {nodes} }}", first=0, pair=normal(2), **lists)


@pytest.mark.parametrize("length", [2, "length"])
@pytest.mark.parametrize(
    "nodes",
    [
        "t = Transpose<perm = [1, 0, 2]>(x)  y = Reshape(t, fours)",
        "t = Transpose<perm = [1, 0, 2]>(x)  y = Reshape(t, twos)",
        "s = Slice(x, last, far, zero)  y = Add(x, s)",
        "r = Flatten(x)  t = Transpose(r)  g = MatMul(t, r)  y = MatMul(r, g)",
        "r = Flatten(x)  t = Transpose(r)  y = MatMul(r, t)",
        "s = Size(x)  n = Cast<to = 1>(s)  y = Div(x, n)",
        "s = Shape(x)  n = Gather(s, first)  k = Add(n, first)  b = Range(first, k, n)  y = Gather(x, b)",
        "y, m, v = BatchNormalization<training_mode = 1>(x, pair, pair, pair, pair)",
        "p = ReduceSum(x, last)  s = Squeeze(p)  y = Unsqueeze(s, one)",
    ],
)
def test_no_sample_may_depend_on_another_or_on_their_number(nodes, length):
    assert "the batch size cannot be freed" in refusal(for_one_sample(nodes), {"x": ("batch", 2, length)})


@pytest.mark.parametrize(
    "nodes",
    [
        "t = Transpose<perm = [2, 0, 1]>(x)  r = Reshape(t, twos)  e = Softmax(r)  s = Shape(t)  b = Reshape(e, s)"
        "  y = Transpose<perm = [1, 0, 2]>(b)",
        "s = Slice(x, zero, one, zero)  c = Slice(s, one, far, last)  y = Reshape(c, row)",
        "p, i = MaxPool<kernel_shape = [2], strides = [2]>(x)  y = MaxUnpool<kernel_shape = [2], strides = [2]>(p, i)",
        "p = ReduceSum(x, last)  s = Squeeze(p)  e = Softmax(s)  y = Reshape(e, row)",
    ],
)
def test_a_batch_is_freed_beside_other_free_sizes(nodes):
    model = for_one_sample(nodes)
    tape = from_onnx(model, {"x": ("batch", 2, "length")})
    for x in (normal(3, 2, 4), normal(2, 2, 6)):
        alone = [run_peer(model, {"x": sample[None]})["y"] for sample in x]
        assert_same(run_tape(tape, {"x": x}), {"y": np.concatenate(alone)})


def test_a_refused_node_does_not_cast_doubt_on_the_batch():
    text = "(float[1, 4] x) => (float[1, 4] y) { rows = Reshape(x, shape)  y = Shrink(rows) }"

    with pytest.raises(tg.FormatError, match="Shrink") as refusal:
        from_onnx(model_of(text, shape=np.array([1, 4])), {"x": ("batch", 4)})

    assert "batch" not in str(refusal.value)
