"""Quantized models: pairs of quantizing and dequantizing nodes, and products of integers."""

import numpy as np
import pytest

from tapegraph.onnx.importer import from_onnx
from tapegraph.tape import data_of
from tapegraph.training_notes import training_notes
from tests.tapegraph.onnx.models import (
    assert_imports_like_peer,
    assert_same,
    model_of,
    normal,
    parameter_ids,
    refusal,
    run_peer,
    run_tape,
)


def integers(dtype, *shape):
    limits = np.iinfo(dtype)
    return np.random.default_rng(shape).integers(limits.min, limits.max, shape, dtype, endpoint=True)


def test_quantizing_rounds_ties_to_even_and_saturates(device):
    text = """(float[2, 3] x) => (y) {
        q = QuantizeLinear(x, scale, zero)  t = Transpose(q)  u = Transpose(t)  a = DequantizeLinear(u, scale, zero)
        w = DequantizeLinear<axis = 1>(small, scales)  y = MatMul(a, w) }"""
    weights = {"small": np.int8([[1, -2], [3, 4], [-5, 6]]), "scales": np.float32([0.5, 0.25])}
    tape = from_onnx(model_of(text, 18, scale=np.float32(0.5), zero=np.uint8(10), **weights))
    y = run_tape(tape, {"x": [[0.25, 0.75, -9], [200, 1.1, 0]]}, device)["y"]
    assert (y.tolist(), parameter_ids(tape)) == ([[14, -6.5], [62.75, -60.25]], {"w"})


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16])
@pytest.mark.parametrize(
    ("settings", "shape"), [("axis = 0", (1,)), ("axis = -1", (5,)), ("axis = 1, block_size = 2", (3, 3))]
)
def test_quantizing_by_axis_and_by_block(dtype, settings, shape):
    text = f"""(float[3, 5] x) => (y) {{
        q = QuantizeLinear<{settings}>(x, scale, zero)  y = DequantizeLinear<{settings}>(q, scale, zero) }}"""
    model = model_of(text, 21, scale=np.exp(normal(*shape)) / 90, zero=dtype(abs(normal(*shape, seed=1)) * 20))
    assert_imports_like_peer(model, {"x": normal(3, 5)})


def test_arithmetic_on_quantized_values_is_refused():
    text = "(float[2] x) => (y) { q = QuantizeLinear(x, scale)  y = Add(q, q) }"
    assert "Add: the type uint8 is not supported" in refusal(model_of(text, scale=np.float32(1)))


@pytest.mark.parametrize(
    ("product", "shape", "weight"),
    [("MatMulInteger", "n, length, 4", (4, 3)), ("ConvInteger<pads = [1, 1, 1, 1]>", "n, 5, 4, length", (3, 5, 3, 3))],
)
def test_dynamic_quantization(product, shape, weight):
    text = f"""(float[{shape}] x) => (y) {{
        q, scale, zero = DynamicQuantizeLinear(x)  sums = {product}(q, w, zero, w_zero)
        floats = Cast<to = 1>(sums)  scales = Mul(scale, w_scale)  y = Mul(floats, scales) }}"""
    model = model_of(text, w=integers(np.uint8, *weight), w_zero=np.uint8(131), w_scale=np.float32(0.01))
    x = normal(2, 5, 4, 4)[(..., 0)[: 1 + (len(weight) == 2)]]
    tape = assert_imports_like_peer(model, [{"x": each} for each in (x, abs(x[:1]), -abs(x), x * 0)])
    assert "no gradient passes the quantizing nodes 'q'" in training_notes(data_of(tape))[0]


def test_an_integer_product_is_exact_beyond_the_digits_of_float32(device):
    a, w, zeros = integers(np.uint8, 3, 999) | 192, integers(np.uint8, 999, 2) | 192, np.uint8([1, 2, 3])
    model = model_of(
        "(uint8[3, 999] a) => (y) { y = MatMulInteger(a, w, zeros, centres) }", w=w, zeros=zeros, centres=zeros[:2]
    )
    expected = (np.int32(a) - zeros[:, None]) @ (np.int32(w) - zeros[:2])
    assert expected.min() > 2**25
    assert_same(run_tape(from_onnx(model), {"a": a}, device), {"y": expected})


def test_a_quantized_convolution_with_a_scale_for_each_filter():
    text = """(uint8[n, 4, 5, 5] x) => (y) {
        y = QLinearConv<group = 2, pads = [1, 0, 0, 1]>(x, scale, zero, w, scales, zeros, y_scale, zero, bias) }"""
    numbers = {"scale": np.float32(0.5), "zero": np.uint8(100), "y_scale": np.float32(64), "bias": np.int32([900, -70])}
    weights = {"w": integers(np.uint8, 2, 2, 3, 3), "scales": np.float32([0.5, 0.25]), "zeros": np.uint8([128, 128])}
    model, feeds = model_of(text, **numbers, **weights), {"x": integers(np.uint8, 2, 4, 5, 5)}
    assert_same(run_tape(from_onnx(model), feeds), {"y": np.int32(run_peer(model, feeds)["y"])})


def test_an_image_of_bytes_is_cast_or_refused():
    model = model_of("(uint8[n, 3] x) => (y) { t = Transpose(x)  y = Cast<to = 1>(t) }")
    assert_imports_like_peer(model, {"x": integers(np.uint8, 2, 3)})
    assert "Add: the type uint8 is not supported" in refusal(model_of("(uint8[3] x) => (y) { y = Add(x, x) }"))
