"""ONNX's own node tests, and ONNX Runtime for older opsets and for settings that those leave out."""

import itertools

import numpy as np
import onnx
import pytest

from tapegraph.onnx.importer import from_onnx
from tapegraph.onnx.node import OPERATORS
from tests.tapegraph.onnx.models import assert_imports_like_peer, assert_same, model_of, node_model, normal, run_tape
from tests.tapegraph.onnx.node_cases import node_cases, operator_of, outcome, with_constant_settings

REFUSED = (
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",
    "test_col2im_5d",
    "test_training_dropout",
)
# The standard has no tests of these.
TESTED = sorted(set(OPERATORS) - {"ai.onnx.ml.Scaler", "ai.onnx.ml.ZipMap"})
ON_THE_CPU = """
    argmax_keepdims_example_select_last_index averagepool_2d_ceil averagepool_3d_default batchnorm_example_training_mode
    col2im_pads conv_with_autopad_same convtranspose_group_2_image_3 convtranspose_output_shape div_int32_trunc
    gather_negative_indices gemm_all_attributes group_normalization_example layer_normalization_3d_axis1_epsilon lrn
    matmul_bcast maxpool_with_argmax_2d_precomputed_strides maxunpool_export_with_output_shape reflect_pad
    resize_downsample_scales_cubic_antialias resize_upsample_scales_linear slice_neg_steps softmax_large_number
    attention_4d_gqa_causal_nonpad_decode dynamicquantizelinear qlinearconv scatternd_multiply
"""


@pytest.mark.parametrize("operator", TESTED)
def test_node_tests_are_right_or_refused(operator):
    cases = [case for case in node_cases().values() if operator_of(case) == operator]
    outcomes = {case.name: outcome(case, "reference") for case in cases}
    assert "right" in outcomes.values()
    assert {name: why for name, why in outcomes.items() if why != "right" and not name.startswith(REFUSED)} == {}


@pytest.mark.parametrize("name", ON_THE_CPU.split())
def test_node_test_on_the_cpu(name):
    assert outcome(node_cases()[f"test_{name}"], "cpu") == "right"


@pytest.mark.parametrize("operator", sorted(set(TESTED) - {"Constant", "Upsample"}))
def test_node_tests_with_constant_inputs_fold_to_the_same(operator):
    cases = [
        each for name, each in node_cases().items() if operator_of(each) == operator and not name.startswith(REFUSED)
    ]
    model, feeds = with_constant_settings(cases[-1])
    expected = run_tape(from_onnx(model), feeds)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(each), name) for name, each in feeds.items())
    assert_same(run_tape(from_onnx(model), {}), expected)


X = normal(2, 4, 7, 6)
BIG = np.array([2**62 + 1, -(2**62) - 3, 2**53 + 1, 7, -7, 0, 2**63 - 1])
PLACES = np.arange(63).reshape(7, 9) ** 2 % 11 - 5
NONE = np.zeros(0, np.float32)


def case(operator, opsets, *constants, x=X, **attributes):
    return [
        pytest.param(*node_model(operator, each, x, *constants, **attributes), id=f"{operator}-{each}")
        for each in opsets
    ]


BY_OPSET = [
    *case("Softmax", (9, 11, 13)),
    *case("Softmax", (11, 13), axis=-2),
    *case("LogSoftmax", (9, 12, 13), axis=0),
    *case("Clip", (9, 10), min=-0.5),
    *case("Clip", (11, 13), None, 0.25),
    *case("Clip", (13,), 0.5, 0.25),
    *case("Pad", (9, 10), pads=[0, 1, 2, -1, 0, 0, -2, 3], value=1.5),
    *case("Pad", (11, 13), [0, 0, 2, -1, 0, 0, -2, 3], mode="reflect"),
    *case("Pad", (13,), [1, 2], 2**62 + 1, x=BIG),
    *case("Slice", (9,), starts=[1, -3], ends=[1000, -1], axes=[1, 3]),
    *case("Squeeze", (9, 11), x=X[:1, :, :1], axes=[2]),
    *case("Squeeze", (9, 13), x=X[:1, :, :1]),
    *case("Unsqueeze", (11, 12), axes=[-1, 0, 3]),
    *case("Split", (9, 11), outputs=2, axis=2, split=[3, 4]),
    *case("Split", (9, 13), outputs=3, axis=3),
    *case("ReduceSum", (9, 11), axes=[1, 3], keepdims=0),
    *case("ReduceSum", (13,), [0], x=np.int32(X * 9)),
    *case("ReduceL2", (13,), x=np.array([[3 * (2**24 + 1), 4 * (2**24 + 1)]])),
    *case("ReduceMean", (11, 13, 17), axes=[-1]),
    *case("ReduceMax", (9, 13, 18)),
    *case("ArgMax", (9, 11), axis=2),
    *case("Dropout", (9, 10), ratio=0.3),
    *case("Dropout", (10, 12), outputs=2)[1:],
    *case("Gemm", (9, 11), normal(7, 3), normal(6, 1), x=X[0, 0], transA=1, alpha=0.5, beta=2.0),
    *case("BatchNormalization", (9, 14, 15), *normal(3, 4), np.exp(normal(4)), epsilon=0.1),
    *case("GroupNormalization", (21,), *normal(2, 4), num_groups=2),
    *case("LayerNormalization", (17,), normal(7, 6), normal(7, 6), axis=2, outputs=3),
    *case("Upsample", (9,), [1, 1, 2.0, 1.5]),
    *case("Upsample", (9,), [1, 1, 2.0, 1.5], mode="linear"),
    *case("Resize", (10,), [1, 1, 0.6, 1.7]),
    *case("Resize", (10,), [1, 1, 0.6, 1.7], mode="linear"),
    *case("Resize", (11,), NONE, NONE, [2, 4, 5, 9], coordinate_transformation_mode="tf_half_pixel_for_nn"),
    *case("Resize", (13,), None, [1, 1, 0.6, 1 / 3], coordinate_transformation_mode="asymmetric", nearest_mode="floor"),
    *case("ConvTranspose", (9, 11), normal(4, 3, 3, 2), strides=[2, 2], output_shape=[14, 11]),
    *case("ConvTranspose", (9, 11), normal(4, 3, 3, 3), normal(6), strides=[2, 2], group=2, auto_pad="SAME_LOWER"),
    *case("MaxPool", (9, 12), kernel_shape=[3, 2], strides=[2, 1], pads=[1, 0, 2, 1], outputs=2, storage_order=1),
    *case("MaxPool", (12,), x=normal(2, 2, 5, 4, 3), kernel_shape=[3, 2, 2], outputs=2, storage_order=1),
    *case("MaxPool", (10, 12), x=X[0], kernel_shape=[3], strides=[2], ceil_mode=1, outputs=2),
    *case("PRelu", (9, 16), normal(4, 1, 1)),
    *case("Pow", (9, 15), [[[[[2.0]]]]]),
    *case("Div", (9, 14), [[3], [-3], [2**62 + 2], [-(2**53) - 1], [1]], x=BIG),
    *case("Mod", (13,), [[3], [-5]], x=BIG),
    *case("GridSample", (16,), normal(2, 3, 5, 2), mode="bicubic", padding_mode="reflection"),
    *case("GridSample", (16, 20), normal(2, 3, 5, 2), padding_mode="border", align_corners=1),
    *case("GridSample", (20,), normal(2, 3, 5, 2), mode="nearest", padding_mode="reflection"),
    *case("OneHot", (11,), [3], [-1.0, 2.0], x=np.array([[0, -1, 3], [-4, 2, -3]]), axis=1),
    *case("Scatter", (9,), [[2, 0]], normal(1, 2), x=X[0, 0], axis=1),
    *case("ScatterElements", (18,), PLACES, normal(7, 9), x=X[0, 0], axis=1, reduction="min"),
    *case("ScatterElements", (18,), PLACES, normal(7, 9), x=X[0, 0], axis=1, reduction="max"),
    *case("ScatterElements", (18,), PLACES[0] % 2, np.arange(9) % 4 - 2, x=BIG, reduction="min"),
    *case("Floor", (13,), x=np.float32([-1.5, -1, 0.5, 3e20, np.inf, np.nan])),
]


@pytest.mark.parametrize(("model", "feeds"), BY_OPSET)
def test_each_opset_has_its_own_meaning(model, feeds):
    assert_imports_like_peer(model, feeds)


def test_group_normalization_of_opset_18_scales_each_group():
    scale, bias = normal(2, 2, 1)
    groups = X.reshape(2, 2, -1)
    expected = (groups - groups.mean(2, keepdims=True)) / np.sqrt(groups.var(2, keepdims=True) + 1e-5) * scale + bias
    model, feeds = node_model("GroupNormalization", 18, X, scale[:, 0], bias[:, 0], num_groups=2)
    assert_same(run_tape(from_onnx(model), feeds), {"y0": expected.reshape(X.shape)})


def test_lrn_of_even_size_reaches_toward_later_channels():
    squares = np.pad(X**2, [(0, 0), (0, 1), (0, 0), (0, 0)])
    expected = X / (1 + (squares[:, :-1] + squares[:, 1:]) / 2) ** 0.75
    model, feeds = node_model("LRN", 13, X, size=2, alpha=1.0)
    assert_same(run_tape(from_onnx(model), feeds), {"y0": expected})


PADDINGS = [
    {"pads": [1, 0, 0, 1]},
    {"pads": [0, 1, 1, 1]},
    *({"auto_pad": each} for each in ("SAME_UPPER", "SAME_LOWER", "VALID")),
]


@pytest.mark.parametrize("operator", ["Conv", "ConvTranspose", "MaxPool", "AveragePool"])
@pytest.mark.parametrize("padding", PADDINGS, ids=str)
def test_windows(operator, padding):
    weight = [normal(4, 2, 3, 4)] if "Conv" in operator else []
    options = [{"group": 2}] if weight else [{"ceil_mode": mode} for mode in range(1 + ("pads" in padding))]
    if operator == "AveragePool":
        options += [each | {"count_include_pad": 1} for each in options]
    for strides, settings in itertools.product(([1, 2], [2, 3], [3, 1]), options):
        assert_imports_like_peer(
            *node_model(operator, 19, X, *weight, kernel_shape=[3, 4], strides=strides, **padding | settings)
        )


@pytest.mark.parametrize(
    "coordinates", ["half_pixel", "pytorch_half_pixel", "half_pixel_symmetric", "align_corners", "asymmetric"]
)
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_resizing(mode, coordinates):
    settings = {"mode": mode, "coordinate_transformation_mode": coordinates}
    for amounts in ([[1, 1, 2.0, 0.75]], [[1, 1, 0.3, 2.4]], [None, [2, 4, 11, 1]]):
        assert_imports_like_peer(*node_model("Resize", 19, X, None, *amounts, **settings))


@pytest.mark.parametrize("step", [1, 2, -1, -3])
def test_slice_bounds_on_fixed_and_batch_axes(step):
    x, far = np.arange(6.0, dtype=np.float32), 2**63 - 1
    # With a negative step, ONNX Runtime departs from the standard for the largest end.
    for start, end in itertools.product(
        (-far, -9, -2, 0, 3, 9, far), (-far, -9, -1, 0, 4, 9, far)[: 7 if step > 0 else 6]
    ):
        model, feeds = node_model("Slice", 13, x, [start], [end], [0], [step])
        assert_imports_like_peer(model, feeds)
        model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "n"
        assert_imports_like_peer(model, [{"x": x[:length]} for length in (1, 3, 6)])


def test_integer_powers_are_exact(device):
    bases, exponents = [3, 1000001, -7, 2, -1, 5, 2], [39, 3, 21, 62, 1001, 0, -1]
    text = "(int64[7] x, int64[7] e) => (y, cubes, floats) { y = Pow(x, e)  cubes = Pow(x, k)  floats = Pow(x, f) }"
    model = model_of(text, k=3, f=np.float32(3))
    results = run_tape(from_onnx(model), {"x": bases, "e": exponents}, device)
    assert results["y"].tolist() == [int(base**exponent) for base, exponent in zip(bases, exponents, strict=True)]
    assert results["cubes"].tolist() == results["floats"].tolist() == [base**3 for base in bases]


def test_the_length_of_a_zero_vector_has_no_slope():
    tape = from_onnx(model_of("(float[2, 2] x) => (y) { y = ReduceL2<axes = [1]>(x) }"))
    with tape.record("slope"):
        x = tape.input("x", (2, 2), requires_grad=True)
        tape.call("predict", {"x": x})["y"].sum().backward()
        tape.output("dx", x.grad)
    np.testing.assert_allclose(
        run_tape(tape, {"x": [[0, 0], [3, 4]]}, program="slope")["dx"], [[0, 0], [0.6, 0.8]], 1e-6
    )
