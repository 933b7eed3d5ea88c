"""Small ONNX models, and ONNX Runtime as the peer."""

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest

import tapegraph as tg
from tapegraph.onnx.importer import from_onnx
from tapegraph.tape import data_of
from tests.support import instructions


def model_of(text, opset=17, **initializers):
    """From ONNX's text syntax: ``(inputs) => (outputs) { nodes }``. An output may have no type."""
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : {opset}, "other" : 1]> graph {text}')
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(a), name) for name, a in initializers.items()
    )
    return model


def input_shapes(tape):
    """With each free size as text."""
    inputs = data_of(tape).program("predict").inputs.items()
    return {name: tuple(size if isinstance(size, int) else str(size) for size in each.shape) for name, each in inputs}


def opcodes(tape):
    return [each.name for each in instructions(tape, "predict")]


def parameter_ids(tape):
    return {each.id for each in tape.parameters()}


def refusal(model, shapes=None):
    with pytest.raises(tg.FormatError) as raised:
        from_onnx(model, shapes)
    return str(raised.value)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def peer_of(model):
    """A function from inputs to outputs."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda feeds: dict(zip(names, session.run(None, feeds), strict=True))


def run_peer(model, feeds):
    return peer_of(model)(feeds)


def run_tape(tape, feeds, device="reference", program="predict"):
    with tg.Session(tape, device) as session:
        return session.run(program, feeds)


def assert_same(actual, expected, tolerance=1e-5):
    """Every element is within the tolerance, relative to the largest one."""
    assert actual.keys() == expected.keys()
    for name, values in expected.items():
        if values.dtype.kind == "f":
            scale = np.abs(values[np.isfinite(values)]).max(initial=0)
            np.testing.assert_allclose(actual[name], values, rtol=0, atol=tolerance * scale, err_msg=name, strict=True)
        else:
            np.testing.assert_array_equal(actual[name], values, name, strict=True)


def assert_imports_like_peer(model, feeds, device="reference", shapes=None, tolerance=1e-5):
    """``feeds`` may be a list of several runs' inputs."""
    tape, peer = from_onnx(model, shapes), peer_of(model)
    with tg.Session(tape, device) as session:
        for each in feeds if isinstance(feeds, list) else [feeds]:
            assert_same(session.run("predict", each), peer(each), tolerance)
    return tape


def node_model(operator, opset, x, *constants, outputs=1, **attributes):
    """One node with the input ``x`` and then constants, of which None is left out."""
    names = ["" if value is None else f"c{place}" for place, value in enumerate(constants)]
    arrays = [np.float32(each) if np.asarray(each).dtype == np.float64 else np.asarray(each) for each in constants]
    results = [f"y{place}" for place in range(outputs)]
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node(operator, ["x", *names], results, **attributes)],
        operator,
        [onnx.helper.make_tensor_value_info("x", onnx.helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)],
        [onnx.ValueInfoProto(name=name) for name in results],
        [
            onnx.numpy_helper.from_array(np.asarray(each), name)
            for name, each in zip(names, arrays, strict=True)
            if name
        ],
    )
    return onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", opset)], ir_version=8), {"x": x}


def torch_export():
    """With the metadata that PyTorch's exporter leaves once it has folded weights and merged two norms."""
    text = """(float[n, 4] x) => (float[n, 4] y) {
        a = Add(x, token)  b = MatMul(a, projection)  c = LayerNormalization(b, norm)  d = MatMul(c, val_1)
        e = LayerNormalization(d, norm)  y = MatMul(e, val_2) }"""
    matrices = {name: normal(4, 4, seed=seed) for seed, name in enumerate(("val_1", "val_2", "projection"))}
    model = model_of(text, token=normal(4), norm=np.ones(4, np.float32), **matrices)
    graph = model.graph
    graph.initializer[1].name = graph.node[2].input[1] = graph.node[4].input[1] = "blocks.0.norm.weight"
    parameters = [
        "token",
        "bn.weight",
        "blocks.0.norm.weight",
        "blocks.0.fc.weight",
        "blocks.1.norm.weight",
        "blocks.1.qkv",
    ]
    lines = [f"p: PARAMETER target='{name}'" for name in parameters]
    lines += [f"b: BUFFER target='{name}' persistent=True" for name in ("projection", "bn.running_mean")]
    graph.metadata_props.add(key="pkg.torch.export.ExportedProgram.graph_signature", value="\n".join(lines))
    graph.node[3].metadata_props.add(key="pkg.torch.onnx.name_scopes", value="['', 'blocks.0.fc', 'linear_1']")
    for name, sources in (("val_1", ["blocks.0.fc.weight"]), ("val_2", ["blocks.1.qkv", "val_0"])):
        graph.value_info.add(name=name).metadata_props.add(
            key="pkg.onnxscript.optimizer.folded_from", value=str(sources)
        )
    return model
