"""One import for any size: the names of open axes, arithmetic on shapes, and each operator against ONNX Runtime."""

import itertools

import numpy as np
import onnx
import pytest

import tapegraph as tg
from tapegraph.onnx.importer import from_onnx
from tests.tapegraph.onnx.models import (
    assert_imports_like_peer,
    assert_same,
    input_shapes,
    model_of,
    node_model,
    normal,
    opcodes,
    refusal,
    run_tape,
)


def with_inputs(*shapes):
    inputs = [onnx.helper.make_tensor_value_info(name, 1, shape) for name, shape in zip("abc", shapes, strict=False)]
    graph = onnx.helper.make_graph([], "inputs", inputs, inputs[:1])
    return onnx.helper.make_model(graph)


@pytest.mark.parametrize(
    ("declared", "expected"),
    [
        ([("N", 3, "height", "width")], [("batch", 3, "height", "width")]),
        ([("n", 2), ("m", 2), (None,)], [("batch", 2), ("batch", 2), ("batch",)]),
        ([("n", "n"), (4, "n")], [("batch", "batch"), (4, "batch")]),
        ([("time", "Batch size"), ("time", "time")], [("time", "batch"), ("time", "time")]),
        ([("length",), ("n", "length")], [("length",), ("batch", "length")]),
        ([(1, "length")], [(1, "length")]),
        ([(None, None), ("?", "?", "None")], [("batch", "a_1"), ("batch", "b_1", "b_2")]),
        ([("unk__11", "unk__12", "a_3", "-1")], [("batch", "unk__12", "a_3", "a_3_")]),
        ([("s0",), ("s0*2",), ("2*s0",)], [("batch",), ("s0_times_2",), ("size_2_times_s0",)]),
        ([("batch", "past"), ("batch", "past + 1")], [("batch", "past"), ("batch", "past_plus_1")]),
        ([(1, "a b", "a.b", "a_b", "a b")], [(1, "a_b_", "a_b__", "a_b", "a_b_")]),
    ],
)
def test_the_names_of_open_axes(declared, expected):
    assert list(input_shapes(from_onnx(with_inputs(*declared))).values()) == expected


def test_given_names_replace_the_models_own():
    model = with_inputs(("s1", "s2", "s3"), ("s4", "s2"), ("s1", "s5"))
    tape = from_onnx(model, {"a": ("batch", "length", 4), "c": ("batch", "length")})
    assert input_shapes(tape) == {"a": ("batch", "length", 4), "b": ("batch", "length"), "c": ("batch", "length")}
    assert "--shape a=batch,N" in refusal(with_inputs(None))


def test_two_names_that_must_be_equal_are_checked_for_each_run():
    text = """(float[n, a, 3] x, float[n, b, 3] mask) => (y) {
        sum = Add(x, mask)  both = Concat<axis = 2>(sum, mask)  columns = Transpose<perm = [0, 2, 1]>(x)
        y = MatMul(columns, both) }"""
    runs = [{"x": normal(2, length, 3), "mask": normal(2, length, 3, seed=1)} for length in (1, 4)]
    tape = assert_imports_like_peer(model_of(text), runs)
    with pytest.raises(tg.InputError, match="a=4, b=5"):
        run_tape(tape, {"x": normal(2, 4, 3), "mask": normal(2, 5, 3)})


def on_sizes(nodes, outputs="y"):
    """A graph in which ``h``, ``w`` and their difference ``d`` are sizes, and ``f`` and ``e`` are h and d as floats."""
    text = f"""(float[1, height, width] x) => ({outputs}) {{
        h = Shape<start = 1, end = 2>(x)  w = Shape<start = 2>(x)  d = Sub(h, w)
        f = Cast<to = 1>(h)  e = Cast<to = 1>(d)  {nodes} }}"""
    whole = {"zero": 0, "one": 1, "two": 2, "three": 3, "minus": -3}
    floats = {"half": 0.5, "fifths": 0.6, "odd": 1.3, "five": 5}
    constants = {name: [value] for name, value in whole.items()} | {n: np.float32([v]) for n, v in floats.items()}
    return model_of(text, 18, **constants)


GRID = [{"x": normal(1, *sizes)} for sizes in itertools.product((1, 2, 5, 10, 90), (1, 2, 9))]
FOLDED = [
    *(
        f"y = {operator}(d, {other})"
        for operator in ("Div", "Mod", "Mod<fmod = 1>")
        for other in ("three", "minus", "w")
    ),
    *(f"y = {operator}(d, w, two)" for operator in ("Min", "Max")),
    *(
        f"c = {each}(h, w)  y = Where(c, d, two)"
        for each in ("Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual")
    ),
    "a = Less(d, two)  b = Cast<to = 9>(d)  c = And(a, b)  n = Not(a)  o = Or(c, n)  y = Cast<to = 7>(o)",
    "y = Abs(d)",
    *(f"s = Concat<axis = 0>(h, d, two)  y = Reduce{each}(s)" for each in ("Sum", "Prod", "Min", "Max")),
    *(f"q = Div(e, five)  r = {rounding}(q)  y = Cast<to = 7>(r)" for rounding in ("Floor", "Ceil", "Identity")),
    "q = Mul(e, half)  s = Add(q, half)  r = Floor(s)  y = Cast<to = 7>(r)",
    "q = Mul(fifths, f)  y = Cast<to = 7>(q)",
    "g = Cast<to = 1>(w)  q = Div(f, g)  r = Ceil(q)  y = Cast<to = 7>(r)",
    "g = Cast<to = 11>(h)  k = Cast<to = 11>(odd)  q = Mul(g, k)  r = Floor(q)  y = Cast<to = 7>(r)",
]


@pytest.mark.parametrize("nodes", FOLDED)
def test_arithmetic_on_shapes_gives_sizes(nodes):
    tape = assert_imports_like_peer(on_sizes(nodes), GRID)
    assert set(opcodes(tape)) <= {"FULL_SIZE", "CAT", "COPY"}


@pytest.mark.parametrize(
    "nodes",
    [
        "q = Mul(f, odd)  y = Floor(q)",  # In float32, 10 gives 13, but 90 gives 116.
        "q = Mul(f, fifths)  y = Ceil(q)",
        "q = Div(e, five)  s = Add(q, fifths)  y = Floor(s)",
        "q = Sqrt(f)  y = Mul(q, e)",
    ],
)
def test_what_no_size_expresses_is_computed_and_cannot_be_a_shape(nodes):
    assert_imports_like_peer(on_sizes(nodes), GRID)
    shaped = on_sizes(nodes + "  count = Cast<to = 7>(y)  z = ConstantOfShape(count)", "z")
    assert "must be a constant, or follow from shapes alone" in refusal(shaped)


@pytest.mark.parametrize(
    "nodes",
    [
        *(
            f"y = Slice(x, {bounds}, one, {step})"
            for bounds in ("d, w", "w, d", "minus, d")
            for step in ("two", "minus")
        ),
        "a = Squeeze(d)  b = Squeeze(w)  c = Squeeze(two)  y = Range(a, b, c)",
        "a = Squeeze(w)  b = Squeeze(h)  c = Squeeze(minus)  y = Range(a, b, c)",
        "a = Squeeze(three)  b = Squeeze(h)  c = Squeeze(w)  y = Range(a, b, c)",
        "a = Squeeze(half)  b = Squeeze(e)  y = Range(a, b, a)",
        "a = Neg(d)  b = Max(a, zero)  p = Concat<axis = 0>(zero, zero, d, one, b, b)  y = Pad(x, p)",
        'b = Min(d, zero)  p = Concat<axis = 0>(zero, w, zero, zero, one, b)  y = Pad<mode = "edge">(x, p)',
        "r = Concat<axis = 0>(w, two, one)  y = Tile(x, r)",
        "s = Concat<axis = 0>(w, h)  y = ConstantOfShape(s)",
        "a = Div(h, two)  b = Sub(h, a)  s = Concat<axis = 0>(a, b)  y, rest = Split<axis = 1>(x, s)",
        "long = Concat<axis = 1>(x, x, x)  first, y = Split<axis = 1, num_outputs = 2>(long)",
        "row = Slice(x, zero, one, one)  m = Sub(w, one)  s = Concat<axis = 0>(m, h, one)  y = Expand(row, s)",
        "m = Min(h, one)  cut = Slice(x, zero, m, one)  y = Squeeze(cut, one)",
    ],
)
def test_sizes_as_settings(nodes):
    assert_imports_like_peer(on_sizes(nodes), GRID)


def test_a_slice_is_cut_short_and_a_range_may_be_empty():
    text = """(float[n] x) => (first, later) {
        first = Slice(x, start, end)  shape = Shape(x)  size = Squeeze(shape)  later = Range(three, size, one) }"""
    model = model_of(text, 18, start=[0], end=[4], three=3, one=1)
    assert_imports_like_peer(model, [{"x": normal(size)} for size in (6, 5, 2, 1)])


def test_a_free_size_of_one_expands():
    text = "(float[1, a] x, float[1, b] like) => (y) { shape = Shape(like)  y = Expand(x, shape) }"
    runs = [{"x": normal(1, a), "like": normal(1, b)} for a, b in ((1, 3), (3, 1), (3, 3))]
    assert_imports_like_peer(model_of(text), runs)


def free_node(operator, opset, *constants, **attributes):
    model, _ = node_model(operator, opset, normal(1, 4, 1, 1), *constants, **attributes)
    for axis, name in ((0, "n"), (2, "height"), (3, "width")):
        model.graph.input[0].type.tensor_type.shape.dim[axis].dim_param = name
    return model


IMAGES = [{"x": normal(*shape)} for shape in [(2, 4, 7, 6), (1, 4, 8, 11), (1, 4, 12, 4)]]


@pytest.mark.parametrize("operator", ["Conv", "ConvTranspose", "MaxPool", "AveragePool"])
@pytest.mark.parametrize(
    "padding", [{"pads": [1, 0, 2, 1]}, {"auto_pad": "SAME_UPPER"}, {"auto_pad": "SAME_LOWER"}], ids=str
)
def test_windows(operator, padding):
    weight = [normal(4, 2, 3, 4)] if "Conv" in operator else []
    options = [{"group": 2}] if weight else [{"ceil_mode": mode} for mode in range(1 + ("pads" in padding))]
    if operator == "AveragePool":
        options += [each | {"count_include_pad": 1} for each in options]
    for strides, settings in itertools.product(([1, 2], [3, 3]), options):
        model = free_node(operator, 19, *weight, kernel_shape=[3, 4], strides=strides, **padding | settings)
        assert_imports_like_peer(model, IMAGES)


def test_the_indices_of_a_max_pool():
    for order in (0, 1):
        model = free_node("MaxPool", 12, kernel_shape=[2, 2], strides=[2, 2], outputs=2, storage_order=order)
        assert_imports_like_peer(model, IMAGES)


@pytest.mark.parametrize("coordinates", ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"])
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_resizing(mode, coordinates):
    settings = {"mode": mode, "coordinate_transformation_mode": coordinates, "axes": [2, 3]}
    for amounts in ([[2.0, 0.75]], [[0.3, 2.4]], [None, [11, 1]]):
        assert_imports_like_peer(free_node("Resize", 19, None, *amounts, **settings), IMAGES)


@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_antialiased_resizing(mode):
    for amounts in ([[0.5, 1.5]], [None, [3, 7]]):
        model = free_node("Resize", 19, None, *amounts, mode=mode, antialias=1, axes=[2, 3])
        for feeds in IMAGES:
            assert_same(run_tape(from_onnx(model), feeds), run_tape(from_onnx(model, {"x": feeds["x"].shape}), feeds))


def test_old_nearest_resizing_rounds_by_its_scale_after_a_valid_window():
    text = "(float[n, 4, h, w] x) => (y) { p = MaxPool<kernel_shape = [4, 4]>(x)  y = Resize(p, scales) }"
    assert_imports_like_peer(model_of(text, 10, scales=np.float32([1, 1, 0.75, 2])), IMAGES)


@pytest.mark.parametrize(
    "model",
    [
        free_node("Resize", 19, None, [1, 1, 1.3, 1]),
        free_node("Resize", 19, None, None, [5], axes=[2], keep_aspect_ratio_policy="not_larger"),
        free_node("ConvTranspose", 11, normal(4, 1, 3, 1), strides=[2, 1], output_shape=[14, 6]),
        free_node("MaxPool", 12, kernel_shape=[3, 3], strides=[2, 2], auto_pad="SAME_LOWER", outputs=2),
    ],
    ids=lambda model: model.graph.name,
)
def test_a_size_that_cannot_be_free_is_named(model):
    assert "fix height with --shape" in refusal(model)
    assert_imports_like_peer(model, IMAGES[0], shapes={"x": ("batch", 4, 7, 6)})
