"""Whole models against ONNX Runtime, on the CPU."""

import warnings
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

import tapegraph as tg
from tapegraph.onnx.importer import from_onnx
from tapegraph.tape import data_of
from tapegraph.training_notes import training_notes
from tests.support import instructions, relative_error
from tests.tapegraph.onnx.models import assert_imports_like_peer, assert_same, input_shapes, normal, run_peer, run_tape
from tests.tapegraph.test_named_sizes import MODELS

SHIPPED = Path(onnx.__file__).parent / "backend/test/data/light"
GRAPHS = "bvlc_alexnet densenet121 inception_v1 inception_v2 resnet50 shufflenet squeezenet vgg19 zfnet512"


def with_random_weights(model):
    """As shipped, every weight is one constant, and the result ignores the input. The softmax is cut off."""
    graph, rng = model.graph, np.random.default_rng(0)
    shapes = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    factors = {name for node in graph.node if node.op_type == "BatchNormalization" for name in node.input[1::3]}
    scaled = {name for node in graph.node if node.op_type == "Mul" for name in node.input}
    factors |= {node.input[0] for node in graph.node if node.op_type == "Unsqueeze" and node.output[0] in scaled}
    for node in [node for node in graph.node if node.op_type == "ConstantOfShape"]:
        shape, name = shapes[node.input[0]], node.output[0]
        values = rng.random(shape, np.float32) - 0.5
        values = values * (20 * shape[0] / values.size) ** 0.5 if len(shape) > 1 else values * 0.2 + (name in factors)
        graph.initializer.append(onnx.numpy_helper.from_array(values.astype(np.float32, copy=False), name))
        graph.node.remove(node)
    if graph.node[-1].op_type == "Softmax":
        graph.output[0].name = graph.node.pop().input[0]
    model.ir_version = 7  # From 4 on, an initializer need not be an input.
    return model


@pytest.mark.parametrize("name", GRAPHS.split())
def test_shipped_graph(name):
    model = with_random_weights(onnx.load(SHIPPED / f"light_{name}.onnx"))
    constants = {tensor.name for tensor in model.graph.initializer}
    (image,) = (value.name for value in model.graph.input if value.name not in constants)
    images = normal(2, 3, 224, 224) * np.float32([1, 3]).reshape(2, 1, 1, 1)

    # The batch size of 1 is freed, so the second image also shows that samples stay apart.
    ((output, scores),) = run_tape(from_onnx(model, {image: ("batch", 3, 224, 224)}), {image: images}, "cpu").items()

    assert_same({output: scores[1:]}, run_peer(model, {image: images[1:]}), 1e-4)
    assert relative_error(scores[0], scores[1]) > 0.01


def resnet18(torch):
    nn = torch.nn

    def normed(taken, made, kernel, stride):
        return nn.Sequential(nn.Conv2d(taken, made, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(made))

    class Block(nn.Module):
        def __init__(self, taken, made):
            super().__init__()
            self.first, self.second = normed(taken, made, 3, made // taken), normed(made, made, 3, 1)
            self.shortcut = nn.Identity() if taken == made else normed(taken, made, 1, 2)

        def forward(self, x):
            return (self.second(self.first(x).relu()) + self.shortcut(x)).relu()

    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    stem = normed(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000)
    return nn.Sequential(*stem, *map(Block, widths, widths[1:]), *head)


def exported(torch, module, example, path, **options):
    names = {"input_names": ["x"], "output_names": ["y"], "dynamic_axes": {"x": {0: "n"}}}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # This exporter is the older one, which needs no further package.
        torch.onnx.export(module.eval(), (torch.from_numpy(example),), path, dynamo=False, **names | options)
    return path


def test_resnet18_exported_by_pytorch(torch, tmp_path):
    torch.manual_seed(0)
    network = resnet18(torch)
    with torch.no_grad():
        network(torch.randn(4, 3, 64, 64))  # Moves the running statistics.
    path = exported(torch, network, normal(1, 3, 224, 224), tmp_path / "resnet18.onnx")

    tape = assert_imports_like_peer(path, {"x": normal(3, 3, 224, 224)}, "cpu", tolerance=1e-4)

    assert len(tape.parameters()) == 2 * 21
    assert "do_constant_folding=False" in training_notes(data_of(tape))[0]
    assert "3/first/first.0" in {row["scope"] for row in tg.cost(tape, "predict").to_dict()["ops"]}


@pytest.mark.parametrize("opset", [14, 20])
def test_gradients_of_an_imported_transformer_are_pytorchs(torch, tmp_path, device, opset):
    torch.manual_seed(0)
    nn = torch.nn
    layer = nn.TransformerEncoderLayer(8, 2, 16, 0.0, "gelu", batch_first=True)
    network = nn.Sequential(nn.Conv1d(3, 6, 3), nn.BatchNorm1d(6), nn.GroupNorm(2, 6), layer, nn.Linear(8, 4))
    x, options = normal(3, 3, 10), {"opset_version": opset, "do_constant_folding": False}
    tape = from_onnx(exported(torch, network, x[:2], tmp_path / "model.onnx", **options))
    with tape.record("train"):
        (tape.call("predict", {"x": tape.input("x", ("batch", 3, 10))})["y"] ** 2).sum().backward()
        for parameter in tape.parameters():
            tape.output(parameter.id, parameter.grad)

    gradients = run_tape(tape, {"x": x}, device, "train")

    (network(torch.from_numpy(x)) ** 2).sum().backward()
    expected = {name: parameter.grad.numpy() for name, parameter in network.named_parameters()}
    assert gradients.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(gradients[name], values, rtol=1e-4, atol=1e-5, err_msg=name)


@pytest.mark.parametrize("name", MODELS)
def test_pytorchs_export_takes_any_size(torch, tmp_path, name):
    function, shapes, (declared, _), examples = MODELS[name]

    class Network(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weights = torch.nn.ParameterDict(
                {key: torch.tensor(normal(*each)) / 3 for key, each in shapes.items()}
            )

        def forward(self, x):
            return function(functions, torch.cat, x, self.weights)

    # This exporter has no kernel of a free size, and the loss is no operator of ours.
    functions = SimpleNamespace(**vars(torch.nn.functional))
    functions.avg_pool2d = lambda x, _: x.mean((2, 3), keepdim=True)
    functions.cross_entropy = lambda logits, labels, reduction: -logits.log_softmax(1).gather(1, labels[:, None])
    axes = {"x": {axis: size for axis, size in enumerate(declared) if isinstance(size, str)}}
    path = exported(torch, Network(), examples[0], tmp_path / "model.onnx", dynamic_axes=axes)

    tape = assert_imports_like_peer(path, [{"x": x} for x in examples])

    assert input_shapes(tape) == {"x": declared}


def test_minilm():
    hub = pytest.importorskip("huggingface_hub")
    try:
        path = hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    except OSError as error:
        pytest.skip(f"Xenova/all-MiniLM-L6-v2 cannot be downloaded: {error}")
    tokens = np.random.default_rng(0).integers(1000, 30000, (3, 24))
    mask = (np.arange(24) < np.array([[24], [9], [17]])).astype(np.int64)
    feeds = {"input_ids": tokens, "attention_mask": mask, "token_type_ids": tokens % 2}
    shorter = {name: each[:1, :7] for name, each in feeds.items()}

    tape = assert_imports_like_peer(path, [feeds, shorter], "cpu", tolerance=1e-5)

    assert set(input_shapes(tape).values()) == {("batch", "sequence_length")}
    counts = Counter(command.name for command in instructions(tape, "predict"))
    assert (counts["LAYER_NORM_ND"], counts["GELU_FORWARD"], counts["CAT"]) == (13, 6, 0)
    # Three tables and a norm, and in each of six layers, six linear layers and two norms.
    assert len(tape.parameters()) == 3 + 2 + 6 * 16
