"""What an imported tape is like: its shapes, ids and parameters, and what is refused."""

import subprocess
import sys

import numpy as np
import onnx
import pytest

import tapegraph as tg
from tapegraph.onnx.importer import from_onnx
from tests.support import instructions
from tests.tapegraph.onnx.models import (
    assert_imports_like_peer,
    assert_same,
    model_of,
    normal,
    opcodes,
    parameter_ids,
    refusal,
    run_peer,
    run_tape,
)


def dense_model():
    text = "(float[n, 3] x) => (float[n, 2] y) { product = MatMul(x, w)  hidden = Add(b, product)  y = Relu(hidden) }"
    return model_of(text, w=normal(3, 2), b=normal(2))


def test_shape_arithmetic_with_the_batch_size_is_folded_away():
    model = model_of(
        """(float[n, 4, 6] x) => (float y) {
            shape = Shape(x)
            count = ReduceProd(shape)
            batch = Gather(shape, zero)
            doubled = Mul(batch, two)
            rows = Unsqueeze(doubled, first)
            columns = Div(count, rows)
            wanted = Concat<axis = 0>(rows, open)
            unknown = Equal(wanted, open)
            sizes = Where(unknown, columns, wanted)
            floats = Cast<to = 1>(sizes)
            whole = Floor(floats)
            again = Cast<to = 7>(whole)
            y = Reshape(x, again)
        }""",
        zero=0,
        two=2,
        first=[0],
        open=[-1],
    )
    assert opcodes(assert_imports_like_peer(model, {"x": normal(3, 4, 6)})) == ["COPY"]


def test_the_batch_size_as_a_value(device):
    model = model_of(
        """(float[n, 2] x) => (float scaled, int64 steps, int64 half, float ones, int64 shape, bool single) {
            shape = Shape(x)
            batch = Gather(shape, zero)
            size = Cast<to = 1>(batch)
            root = Sqrt(size)
            scaled = Div(x, root)
            steps = Range(zero, batch, one)
            half = Div(batch, two)
            single = Equal(batch, one)
            ones = ConstantOfShape<value = float[1] {1}>(shape)
        }""",
        zero=0,
        one=1,
        two=2,
    )
    for output in model.graph.output:
        output.type.tensor_type.ClearField("shape")
    for batch in (1, 5):
        assert_imports_like_peer(model, {"x": normal(batch, 2)}, device)


def test_a_named_size_needs_to_be_given_once():
    model = model_of("(float[n, time] a, float[n, time] b) => (float[n, time] y) { y = Add(a, b) }")
    assert_imports_like_peer(model, {"a": normal(3, 5), "b": normal(3, 5)}, shapes={"a": ("batch", 5)})
    assert_imports_like_peer(model, {"a": normal(1, 7), "b": normal(1, 7)}, shapes={"b": [1, "batch"]})


@pytest.mark.parametrize(
    ("shapes", "error", "message"),
    [
        ({"z": (1, 3)}, tg.InputError, "'z', but the model's inputs are 'x'"),
        ({"x": (1, 4)}, tg.ShapeError, r"\('n', 3\), which \(1, 4\) does not fit"),
        ({"x": (3,)}, tg.ShapeError, "does not fit"),
        ({"x": (-1, 3)}, tg.ShapeError, "negative size"),
        ({"x": ("two words", 3)}, tg.ShapeError, "whole number or a name"),
        ({"x": ("n", "m")}, tg.ShapeError, "only 'batch' can replace a fixed size"),
        ([1, 3], tg.InputError, "must be a dict"),
    ],
)
def test_bad_shapes(shapes, error, message):
    with pytest.raises(error, match=message):
        from_onnx(dense_model(), shapes)


def test_onnx_names_are_ids_and_survive_a_file(tmp_path):
    from_onnx(dense_model()).save(tmp_path / "model.tape")
    tape, x = tg.load(tmp_path / "model.tape"), normal(4, 3)
    with tape.record("trunk"):
        tape.output("features", tape.call("predict", {"x": tape.input("x", ("batch", 3))}, ["product"])["product"])
    with tg.Session(tape, "reference") as session:
        hidden = session.run("predict", {"x": x}, keep=["hidden"])["hidden"]
        np.testing.assert_allclose(hidden, x @ normal(3, 2) + session.read("b"), rtol=1e-5)
        np.testing.assert_allclose(session.run("trunk", {"x": x})["features"], x @ normal(3, 2), rtol=1e-5)


def test_names_that_a_tape_reserves():
    text = """(float[2] x) => (float[2] x, float[2] w_grad, float[2] t_gpu_0) {
        t_gpu_1 = Mul(x, w_grad)  t_gpu_0 = Add(t_gpu_1, w_grad_) }"""
    assert_imports_like_peer(model_of(text, w_grad=normal(2), w_grad_=normal(2, seed=1)), {"x": normal(2)})


def test_a_tied_weight_stays_one_parameter(device):
    text = """(int64[n] tokens) => (float[n, 5] y) {
        rows = Gather(table, tokens)  columns = Transpose(table)  scores = MatMul(rows, columns)
        scaled = Mul(scores, gains)  y = Add(scaled, mask) }"""
    table, tokens = normal(5, 3), np.array([4, -1, 0])
    tape = from_onnx(model_of(text, table=table, gains=np.ones(5, np.float32), mask=normal(5)))
    with tape.record("train"):
        tape.call("predict", {"tokens": tape.input("tokens", ("batch",), "int64")})["y"].backward()
        tape.output("slope", tape.tensor("table").grad)

    expected = np.tile(table[tokens].sum(0), (5, 1))
    np.add.at(expected, tokens, table.sum(0))
    assert parameter_ids(tape) == {"table"}
    assert_same(run_tape(tape, {"tokens": tokens}, device, "train"), {"slope": expected})


def test_running_statistics_are_never_trained_even_if_merged_with_a_weight():
    text = """(float[n, 3] x) => (float[n, 3] y) {
        mean = Identity(zeros)  y = BatchNormalization(x, ones, zeros, mean, ones) }"""
    tape = from_onnx(model_of(text, ones=np.ones(3, np.float32), zeros=np.zeros(3, np.float32)))
    (command,) = instructions(tape, "predict")
    assert parameter_ids(tape) == {command.weight.id, command.bias.id} == {"ones", "zeros"}
    assert not parameter_ids(tape) & {command.running_mean.id, command.running_var.id}


def test_a_weight_that_is_computed_or_widened_becomes_a_parameter():
    text = "(float[n, 3] x) => (float[n, 2] y) { wide = Cast<to = 1>(half)  w = Mul(wide, gain)  y = MatMul(x, w) }"
    model = model_of(text, half=np.float16(normal(3, 2)), gain=normal(2))
    tape = assert_imports_like_peer(model, {"x": normal(4, 3)})
    assert (parameter_ids(tape), opcodes(tape)) == ({"w"}, ["MATMUL_ND"])


@pytest.mark.parametrize(
    ("axis", "power", "root", "fused"), [(-1, 2, 2**0.5, 2), (0, 2, 2**0.5, 1), (-1, 4, 2**0.5, 1), (-1, 2, 1.4142, 1)]
)
def test_spelled_out_layer_norm_and_gelu_are_recognised_only_if_exact(axis, power, root, fused):
    text = f"""(float[n, 4] x) => (float[n, 4] y, float[n, 4] centred) {{
        mean = ReduceMean<axes = [{axis}]>(x)  centred = Sub(x, mean)  squares = Pow(centred, power)
        variance = ReduceMean<axes = [-1]>(squares)  safe = Add(variance, epsilon)  deviation = Sqrt(safe)
        normal = Div(centred, deviation)  scaled = Mul(scale, normal)  h = Add(scaled, bias)
        z = Div(h, root)  erf = Erf(z)  gate = Add(erf, one)  gated = Mul(h, gate)  y = Mul(gated, half) }}"""
    numbers = {"power": power, "epsilon": 0.01, "root": root, "one": 1, "half": 0.5}
    constants = {name: np.float32(value) for name, value in numbers.items()}
    model = model_of(text, 11, scale=normal(4), bias=normal(4, seed=1), **constants)
    tape = assert_imports_like_peer(model, {"x": normal(3, 4)})
    assert len({"LAYER_NORM_ND", "GELU_FORWARD"} & set(opcodes(tape))) == fused
    assert parameter_ids(tape) == {"scale", "bias"}


def test_one_message_lists_all_that_is_unsupported():
    text = """(float[n, 1, 4, 4, 4, 4] x, uint32[2] bytes, int64[2] sizes)
    => (float a, float b, float c, float d, float e) {
        first = Shrink(x)
        [second] again = Shrink(first)
        volume = Conv(again, w)
        a = other.Mystery(volume)
        small = Cast<to = 4>(a)
        b = Gelu<approximate = "fast">(small)
        c = Reshape(x, sizes)
        d = Relu<leak = 1>(bytes)
        e = Add(x, sizes)
        unused = Atanh(x)
    }"""
    lines = refusal(model_of(text, 20, w=normal(1, 1, 2, 2, 2, 2))).splitlines()
    assert lines == [
        "the ONNX model cannot be imported:",
        "  - the type uint32 is not supported, only float32, float64, int32, int64, bool (at 'bytes')",
        "  - Shrink: this operator is not supported (at 'first', 'second')",
        "  - Conv: 4 spatial axes are not supported (at 'volume')",
        "  - other.Mystery: this operator is not supported (at 'a')",
        "  - Cast: the type uint16 is not supported, only float32, float64, int32, int64, bool (at 'small')",
        "  - Gelu: approximate='fast' is not supported (at 'b')",
        "  - Reshape: its input 'shape' must be a constant, or follow from shapes alone (at 'c')",
        "  - Relu: it has no attribute 'leak' in this opset (at 'd')",
        "  - Add: its input 'B' is int64, but an earlier one is float32 (at 'e')",
    ]


@pytest.mark.parametrize(
    ("opset", "nodes", "message"),
    [
        (6, "y = Add(x, x)", "differs before opset 9"),
        (1000, "y = Relu(x)", "opset 1000 is newer"),
        (13, "y = Gelu(x)", "opset 13 has no such operator"),
        (13, "y = Relu(nothing)", "'nothing' is read before"),
        (13, "y = Relu(x)  y = Tanh(x)", "'y' is given a value twice"),
        (13, "z = Relu(x)", "nothing gives the output 'y'"),
        (13, "y = Add(x)", "cannot have 1 inputs"),
        (13, "y = Concat(x, x)", "needs the attribute 'axis' as int"),
        (13, "y = Softmax<axis = 2>(x)", "axis 2 is out of range"),
        (13, "y = Squeeze(x)", "rank would depend on the sizes (batch, 3)"),
        (13, "h = Relu(x)  y = MatMul(h, x)", "'h' (batch, 3) has 3 columns"),
        (9, "y = Pad<pads = [1, 1, 1]>(x)", "do not fit together"),
        (13, "i = Constant<value_ints = [3]>()  y = Gather<axis = 1>(x, i)", "index 3 is out of range"),
    ],
)
def test_invalid_models(opset, nodes, message):
    assert message in refusal(model_of(f"(float[n, 3] x) => (float y) {{ {nodes} }}", opset))


def test_local_functions_are_inlined():
    model = model_of("(float[2] x) => (float[2] y) { y = other.Twice(x) }")
    header = '<domain: "other", opset_import: ["" : 17]>'
    model.functions.append(onnx.parser.parse_function(header + "Twice (a) => (b) { b = Add(a, a) }"))
    assert run_tape(from_onnx(model), {"x": [1, 2]})["y"].tolist() == [2, 4]


@pytest.fixture
def split_model(tmp_path):
    (tmp_path / "model").mkdir()
    path = tmp_path / "model/model.onnx"
    onnx.save(dense_model(), path, save_as_external_data=True, location="weights", size_threshold=0)
    return path


def edit_external_data(path, **entries):
    model = onnx.load(path, load_external_data=False)
    for entry in model.graph.initializer[0].external_data:
        entry.value = str(entries.get(entry.key, entry.value))
    path.write_bytes(model.SerializeToString())


def test_external_data_also_through_the_links_of_a_download_cache(split_model, tmp_path):
    feeds = {"x": normal(2, 3)}
    for name in ("model.onnx", "weights"):
        (tmp_path / name).symlink_to(split_model.with_name(name))
    for path in (split_model, str(tmp_path / "model.onnx")):
        assert_same(run_tape(from_onnx(path), feeds), run_peer(dense_model(), feeds))
    assert "pass the path" in refusal(onnx.load(split_model, load_external_data=False))


def test_external_data_must_lie_inside_the_folder_and_the_file(split_model, tmp_path):
    outside = tmp_path / "outside"
    outside.write_bytes(split_model.with_name("weights").read_bytes())
    split_model.with_name("link").symlink_to(outside)
    for entries, message in (
        ({"location": "../outside"}, "inside the model's folder"),
        ({"location": outside}, "inside the model's folder"),
        ({"location": "link"}, "inside the model's folder"),
        ({"location": "missing"}, "'missing' is not a file"),
        ({"location": "weights", "length": 10**12}, "beyond the 32 bytes"),
        ({"length": 8}, "a tensor is damaged"),
        ({"offset": "many"}, "a tensor is damaged"),
    ):
        edit_external_data(split_model, **entries)
        assert message in refusal(split_model)


@pytest.mark.parametrize("shared", [["weights"], ["model.onnx"], ["model.onnx", "weights"]], ids=str)
def test_a_hugging_face_cache_with_a_shared_store(split_model, tmp_path, shared):
    repository, store = tmp_path / "hub/models--a--b", tmp_path / "hub/blobs"
    snapshot, mark = repository / "snapshots/revision/onnx", store / ".huggingface-shared-blobs"
    for folder in (snapshot, repository / "blobs", store / "mo", store / "we"):
        folder.mkdir(parents=True)
    for name in ("model.onnx", "weights"):
        blob = repository / "blobs" / name
        (snapshot / name).symlink_to(split_model.with_name(name).rename(blob))
        if name in shared:
            blob.symlink_to(blob.replace(store / name[:2] / name))
    if "weights" in shared:
        assert "inside the model's folder" in refusal(snapshot / "model.onnx")
    mark.touch()
    feeds = {"x": normal(2, 3)}
    assert_same(run_tape(from_onnx(snapshot / "model.onnx"), feeds), run_peer(dense_model(), feeds))
    data = (snapshot / "weights").resolve()
    data.symlink_to(data.replace(tmp_path / "outside"))
    assert "inside the model's folder" in refusal(snapshot / "model.onnx")


def with_sparse_weight(indices):
    model = model_of("(float[1, 2] x) => (y) { y = MatMul(x, w) }")
    values, places = (
        onnx.numpy_helper.from_array(np.float32([5, 7]), "w"),
        onnx.numpy_helper.from_array(np.array(indices)),
    )
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, places, [2, 3]))
    return model


def test_sparse_initializers():
    for indices in ([1, 5], [[0, 1], [1, 2]]):
        tape = from_onnx(with_sparse_weight(indices))
        assert (run_tape(tape, {"x": [[1, 2]]})["y"].tolist(), parameter_ids(tape)) == ([[0, 5, 14]], {"w"})
    for indices in ([1, 6], [-1, 2], [1], [[0, 3], [1, 2]], [[0], [1]], [0.5, 1]):
        assert "a sparse tensor is damaged" in refusal(with_sparse_weight(indices))


def squeezing(condition="Equal(size, one)"):
    """As older PyTorch exports ``squeeze(1)``. Both branches use the name ``result``."""
    text = f"""(float[n, channels, 3] x) => (y) {{
        size = Shape<start = 1, end = 2>(x)  single = {condition}
        y = If(single) <then_branch = a () => (result) {{ result = Squeeze(x, one) }}, else_branch = b () => (result) {{
            few = Less(size, three)
            result = If(few) <then_branch = c () => (inner) <float[1] k = {{2}}> {{ inner = Mul(x, k) }},
                              else_branch = d () => (inner) {{ inner = Shrink(x) }}> }}> }}"""
    return model_of(text, one=[1], three=[3])


def test_an_if_takes_the_branch_that_shapes_decide():
    for channels in (1, 2):
        assert_imports_like_peer(squeezing(), {"x": normal(4, channels, 3)}, shapes={"x": ("batch", channels, 3)})
    assert "Shrink: this operator is not supported" in refusal(squeezing(), {"x": ("batch", 3, 3)})
    assert "If: the sizes choose its branch: fix channels with --shape" in refusal(squeezing())
    assert "If: its condition must be one constant" in refusal(squeezing("IsNaN(x)"), {"x": (1, 1, 3)})


def test_a_float16_model_is_widened():
    text = """(float16[n, 3] x) => (float16[n, 2] y) {
        h = Gemm(x, w, b)  f = Cast<to = 1>(h)  r = Relu(f)  y = Cast<to = 10>(r) }"""
    model, feeds = model_of(text, w=np.float16(normal(3, 2)), b=np.float16(normal(2))), {"x": np.float16(normal(4, 3))}
    tape = from_onnx(model)
    assert_same(run_tape(tape, feeds), {"y": np.float32(run_peer(model, feeds)["y"])}, 2e-3)
    assert parameter_ids(tape) == {"w", "b"}


@pytest.mark.skipif(onnx.defs.onnx_opset_version() < 27, reason="this onnx package has no bfloat16 Range")
def test_a_bfloat16_range():
    model = model_of("() => (y) { steps = Range(start, limit, delta)  y = Cast<to = 1>(steps) }", 27)
    for name, value in (("start", 1), ("limit", 3), ("delta", 0.5)):
        model.graph.initializer.append(onnx.helper.make_tensor(name, onnx.TensorProto.BFLOAT16, [], [value]))
    assert run_tape(from_onnx(model), {})["y"].tolist() == [1, 1.5, 2, 2.5]


def test_damaged_files_give_only_our_errors(tmp_path):
    path, whole, rng = tmp_path / "model.onnx", dense_model().SerializeToString(), np.random.default_rng(0)
    for content in (b"", b"not a model", whole[: len(whole) // 2]):
        path.write_bytes(content)
        assert "ONNX model" in refusal(path)
    refused = 0
    for position in range(len(whole)):
        for byte in (0, 255, rng.integers(256)):
            path.write_bytes(whole[:position] + bytes([byte]) + whole[position + 1 :])
            try:
                from_onnx(path)
            except tg.TapeError:
                refused += 1
    assert refused > len(whole)
    with pytest.raises(tg.TapeError, match="cannot read"):
        from_onnx(tmp_path / "missing.onnx")
    with pytest.raises(tg.TapeError, match="not int"):
        from_onnx(3)


def test_without_the_onnx_package_the_error_says_what_to_install():
    script = """
import sys
sys.modules["onnx"] = None
import tapegraph as tg
from tapegraph.onnx.exporter import export_onnx
from tapegraph.onnx.importer import from_onnx
for call in (lambda: from_onnx("model.onnx"), lambda: export_onnx(None, "predict", "model.onnx")):
    try:
        call()
    except tg.TapeError as error:
        print(error)
"""
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert printed.count("pip install 'tapegraph[onnx]'") == 2
