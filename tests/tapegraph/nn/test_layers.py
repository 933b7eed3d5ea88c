import inspect
import typing

import numpy as np
import pytest

import tapegraph as tg
from tapegraph import nn
from tests.tapegraph.nn.peer import assert_agrees, checkpoint, values

# No other axis has the size of the batch.
BATCH = 17
ROWS, SIGNALS, IMAGES = (BATCH, 4), (BATCH, 4, 9), (BATCH, 4, 7, 6)
VOLUMES = (BATCH, 4, 5, 4, 3)
ACTIVATIONS = ["ReLU", "ReLU6", "LeakyReLU", "ELU", "GELU", "SiLU", "Sigmoid", "Tanh", "Hardswish", "Softplus", "PReLU"]


def case(name, shape, *args, **kwargs):
    def build(library):
        return getattr(library, name)(*args, **kwargs)

    return pytest.param(build, shape, id="-".join([name, *map(str, args), *kwargs]).replace(" ", ""))


LAYERS = [
    *(case(name, SIGNALS) for name in ACTIVATIONS),
    case("ReLU", ROWS, inplace=False),
    case("LeakyReLU", ROWS, 0.3),
    case("ELU", ROWS, 0.7),
    case("GELU", ROWS, "tanh"),
    case("Softplus", ROWS, 2.0, 1.0),
    case("PReLU", IMAGES, 4, 0.1),
    case("Mish", ROWS),
    case("LogSigmoid", ROWS),
    case("GLU", SIGNALS, 1),
    case("PixelShuffle", IMAGES, 2),
    case("PixelUnshuffle", (BATCH, 1, 4, 6), 2),
    case("Upsample", IMAGES, (9, 4), mode="bicubic"),
    case("Upsample", IMAGES, (3, 4), mode="area"),
    case("Softmax", SIGNALS, 1),
    case("LogSoftmax", SIGNALS, dim=-1),
    case("Identity", ROWS, 5, unused=True),
    case("Flatten", IMAGES),
    case("Flatten", IMAGES, 1, 2),
    case("Linear", ROWS, 4, 3),
    case("Linear", SIGNALS, 9, 2, False),
    case("Conv1d", SIGNALS, 4, 6, 3, 2, 1, 2, 2),
    case("Conv1d", SIGNALS[1:], 4, 2, 4, padding="same", padding_mode="circular"),
    case("Conv1d", SIGNALS, 4, 2, 3, padding=2, padding_mode="replicate"),
    case("Conv2d", IMAGES, 4, 6, 3),
    case("Conv2d", IMAGES, 4, 6, (3, 2), (2, 1), (1, 2), (1, 2), 2, False),
    case("Conv2d", IMAGES, 4, 2, 3, padding=(1, 2), padding_mode="reflect"),
    case("Conv2d", IMAGES, 4, 2, (2, 3), padding="same", dilation=(1, 2), padding_mode="replicate"),
    case("ConvTranspose1d", SIGNALS, 4, 6, 3, 2, 1, 1, 2),
    case("ConvTranspose2d", IMAGES, 4, 2, 2),
    case("ConvTranspose2d", IMAGES, 4, 6, (3, 2), (2, 3), (1, 0), (1, 2), 2, False, (2, 1)),
    case("MaxPool1d", SIGNALS, 2),
    case("MaxPool2d", IMAGES, 3, 2, 1, 1, False, True),
    case("MaxPool2d", IMAGES, 2, 1, 0, 2, True),
    case("AvgPool1d", SIGNALS, 3, 2, 1, True, False),
    case("AvgPool2d", IMAGES, 2),
    case("AvgPool2d", IMAGES, 3, 2, 1, True, False, 5),
    case("AdaptiveAvgPool1d", SIGNALS, 4),
    case("AdaptiveAvgPool2d", IMAGES, (None, 1)),
    case("AdaptiveMaxPool1d", SIGNALS, 2, True),
    case("AdaptiveMaxPool2d", IMAGES, (3, 2)),
    case("Upsample", IMAGES, scale_factor=2),
    case("Upsample", IMAGES, (9, 10), None, "bilinear", True),
    case("Conv3d", VOLUMES, 4, 6, (3, 2, 1), (2, 1, 2), (1, 2, 0), (1, 2, 1), 2),
    case("Conv3d", VOLUMES[1:], 4, 2, 3, padding=(2, 0, 1), padding_mode="reflect"),
    case("ConvTranspose3d", VOLUMES, 4, 6, (3, 2, 1), (2, 3, 1), (1, 0, 0), (1, 2, 0), 2, False, (2, 1, 1)),
    case("MaxPool3d", VOLUMES, (3, 2, 3), 2, 1, 1, True, True),
    case("AvgPool3d", VOLUMES, 3, 2, 1, True, False),
    case("AvgPool3d", VOLUMES[1:], (1, 2, 2), divisor_override=3),
    case("AdaptiveAvgPool3d", VOLUMES, (2, None, 1)),
    case("AdaptiveMaxPool3d", VOLUMES, (3, 2, 2), True),
    case("Upsample", VOLUMES, scale_factor=(1, 2, 1.5)),
    case("Upsample", VOLUMES, (3, 7, 4), None, "trilinear", True),
    case("GroupNorm", IMAGES, 2, 4),
    case("GroupNorm", SIGNALS, 4, 4, 0.1, False),
    case("LayerNorm", SIGNALS, 9),
    case("LayerNorm", IMAGES, (7, 6), 0.1, True, False),
    case("LayerNorm", ROWS, [4], elementwise_affine=False),
    case("RMSNorm", SIGNALS, 9),
    case("RMSNorm", SIGNALS, (4, 9), 0.1, False),
    case("LocalResponseNorm", IMAGES, 3, 0.5, 0.6, 2.0),
]
CHANNEL_NORMS = [
    case("BatchNorm1d", ROWS, 4),
    case("BatchNorm1d", SIGNALS, 4, 0.1, 0.3, False),
    case("BatchNorm2d", IMAGES, 4),
    case("BatchNorm2d", IMAGES, 4, momentum=None),
    case("BatchNorm2d", IMAGES, 4, track_running_stats=False),
    case("InstanceNorm1d", SIGNALS[1:], 4, affine=True),
    case("InstanceNorm2d", IMAGES, 4),
    case("InstanceNorm2d", IMAGES, 4, 0.1, 0.3, True, True),
    case("BatchNorm3d", VOLUMES, 4),
    case("InstanceNorm3d", VOLUMES[1:], 4, 0.1, 0.3, True, True),
]


@pytest.mark.parametrize(("build", "shape"), LAYERS)
def test_a_layer_agrees_with_pytorch(torch, build, shape):
    assert_agrees(torch, build, [values(*shape)], batch=BATCH)


@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
@pytest.mark.parametrize(("build", "shape"), CHANNEL_NORMS)
def test_a_norm_agrees_with_pytorch_in_each_mode(torch, build, shape, training):
    assert_agrees(torch, build, [values(*shape) + 0.5], training=training, batch=BATCH)


def test_hardsigmoid_agrees_with_pytorch(torch):
    # PyTorch's gradient holds 1/6 as a float32, whatever the type.
    assert_agrees(torch, lambda nn: nn.Hardsigmoid(), [3 * values(*ROWS)], dtype="float32")


@pytest.mark.parametrize("padding_idx", [None, 0, 1, -2])
def test_embedding_agrees_with_pytorch(torch, padding_idx):
    assert_agrees(torch, lambda nn: nn.Embedding(5, 3, padding_idx), [np.array([[0, 1, 1], [3, 4, 0]])])


def test_unpooling_agrees_with_pytorch(torch):
    def build(nn):
        return nn.ModuleList([nn.MaxPool2d(2, return_indices=True), nn.MaxUnpool2d(2)])

    assert_agrees(torch, build, [values(*IMAGES)], lambda pair, x: pair[1](*pair[0](x), output_size=x.shape[2:]))


@pytest.mark.parametrize("size", [(14, 16), (2, 3, 13, 18)])
def test_a_transposed_convolution_takes_an_output_size(torch, size):
    def build(nn):
        return nn.ConvTranspose2d(4, 3, 3, (2, 3), 1)

    assert_agrees(torch, build, [values(2, 4, 7, 6)], lambda layer, x: layer(x, output_size=size))


def test_a_network_agrees_with_pytorch_on_the_cpu(torch):
    def build(nn):
        features = nn.Sequential(nn.Conv2d(4, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(True), nn.MaxPool2d(2))
        return nn.Sequential(features, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3))

    assert_agrees(torch, build, [values(*IMAGES)], device="cpu", dtype="float32", batch=BATCH)


def test_a_small_network_agrees_with_pytorch_on_every_device(torch, device):
    def build(nn):
        return nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3))

    assert_agrees(torch, build, [values(*ROWS)], device=device, dtype="float32")


def test_dropout_drops_only_in_training():
    tape, layer = tg.Tape(), nn.Dropout(0.25)
    with tape.record("main"):
        tape.output("train", layer(tg.ones(10_000)))
        tape.output("eval", layer.eval()(tg.ones(10_000)))
    result = tg.Session(tape, "reference").run("main")
    np.testing.assert_allclose(np.unique(result["train"]), [0, 4 / 3])
    assert np.mean(result["train"] == 0) == pytest.approx(0.25, abs=0.02)
    np.testing.assert_array_equal(result["eval"], 1)


@pytest.mark.parametrize(
    ("name", "channels", "cells"),
    [
        ("Dropout1d", (4000,), (3,)),
        ("Dropout2d", (40, 100), (3, 2)),
        ("Dropout2d", (40, 100), (3,)),
        ("Dropout3d", (40, 100), (2, 3, 2)),
        ("Dropout3d", (4000,), (2, 3, 2)),
    ],
)
def test_channel_dropout_drops_whole_channels(name, channels, cells):
    tape = tg.Tape()
    with tape.record("main"):
        tape.output("y", getattr(nn, name)(0.25)(tg.ones(*channels, *cells)))
    rows = tg.Session(tape, "reference").run("main")["y"].reshape(*channels, -1)
    assert np.all(rows == rows[..., :1])
    np.testing.assert_allclose(np.unique(rows), [0, 4 / 3])
    assert np.mean(rows == 0) == pytest.approx(0.25, abs=0.03)
    assert np.any(rows[1:] != rows[:-1])


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        case("Linear", None, 30, 400),
        case("Conv1d", None, 8, 400, 3),
        case("Conv2d", None, 8, 400, (3, 2), groups=4),
        case("ConvTranspose2d", None, 8, 400, (3, 2), groups=4),
        case("Embedding", None, 4, 400, 1),
        case("PReLU", None, 3),
        case("BatchNorm2d", None, 3),
        case("InstanceNorm2d", None, 3, affine=True, track_running_stats=True),
        case("GroupNorm", None, 1, 3),
        case("RMSNorm", None, 3),
        case("RNN", None, 3, 400),
        case("GRU", None, 3, 150),
        case("LSTM", None, 3, 100, 2, proj_size=20),
        case("MultiheadAttention", None, 400, 4, add_bias_kv=True, kdim=30),
        case("TransformerEncoderLayer", None, 400, 4, 500),
    ],
)
def test_first_values_are_distributed_as_in_pytorch(torch, build, shape):
    from scipy.stats import ks_2samp

    torch.manual_seed(0)
    tape, expected = tg.Tape(), build(torch.nn).state_dict()
    tape.add(build(nn))
    assert list(checkpoint(tape)) == list(expected)
    for name, found in checkpoint(tape).items():
        peer = expected[name].numpy()
        assert found.dtype == peer.dtype
        if peer.min() == peer.max():
            np.testing.assert_array_equal(found, peer)
        else:
            assert ks_2samp(found.ravel(), peer.ravel()).pvalue > 1e-4, name
            assert found.std() == pytest.approx(peer.std(), rel=4 / np.sqrt(peer.size)), name


@pytest.mark.parametrize("name", [name for name in nn.__all__ if name not in ("init", "Module", "Parameter", "Buffer")])
def test_arguments_have_the_names_order_and_defaults_of_pytorch(torch, name):
    ours, theirs = getattr(nn, name), getattr(torch.nn, name)
    if name in ("RNN", "GRU", "LSTM"):  # PyTorch's take *args, and declare their arguments as an overload.
        expected = inspect.signature(typing.get_overloads(theirs.__init__)[0]).parameters
    else:
        expected = inspect.signature(theirs.__init__).parameters
    found = [
        each for each in inspect.signature(ours.__init__).parameters.values() if each.kind is each.POSITIONAL_OR_KEYWORD
    ]
    assert [each.name for each in found[1:]] == list(expected)[1 : max(1, len(found))]
    for each in found[1:]:
        if each.name not in ("dim", "activation"):
            assert each.default == expected[each.name].default, each.name


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: nn.Linear(0, 2), "in_features must be at least 1, not 0"),
        (lambda: nn.Linear(2, 2.5), "out_features must be a whole number"),
        (lambda: nn.Conv2d(3, 4, 3, groups=2), "in_channels is 3, which groups=2 does not divide"),
        (lambda: nn.Conv2d(3, 4, (1, 2, 3)), "kernel_size must be one value or two"),
        (lambda: nn.Conv2d(3, 4, 3, padding="full"), "named padding"),
        (lambda: nn.ConvTranspose2d(3, 4, 3, padding_mode="reflect"), "padding_mode"),
        (lambda: nn.Embedding(3, 4, 3), "padding_idx 3"),
        (lambda: nn.Dropout(1.5), "between 0 and 1"),
        (lambda: nn.GroupNorm(3, 4), "num_groups=3"),
        (lambda: nn.MultiheadAttention(10, 3), "num_heads=3"),
        (lambda: nn.LSTM(3, 4, proj_size=4), "proj_size 4"),
        (lambda: nn.RNN(3, 4, nonlinearity="gelu"), "'tanh', 'relu'"),
        (lambda: nn.TransformerEncoderLayer(4, 2, activation="swish"), "'relu', 'gelu'"),
    ],
)
def test_bad_arguments_fail_when_the_layer_is_built(build, message):
    with pytest.raises(tg.ShapeError, match=message):
        build()


@pytest.mark.parametrize(
    ("layer", "call", "message"),
    [
        (nn.BatchNorm2d(4), lambda layer, x: layer(x), "needs 4 axes"),
        (nn.ConvTranspose1d(4, 2, 3, 2), lambda layer, x: layer(x, 14), r"from \[11\] to \[12\]"),
        (nn.GRU(5, 2), lambda layer, x: layer(x), "pass batch_first=True"),
        (nn.GRU(5, 2, batch_first=True), lambda layer, x: layer(x, x), "the initial state"),
        (nn.LSTM(5, 2, batch_first=True), lambda layer, x: layer(x, x), "is a pair"),
        (nn.MultiheadAttention(4, 2), lambda layer, x: layer(x, x, x), "with 4, 4 and 4 features"),
        (nn.MultiheadAttention(5, 1), lambda layer, x: layer(x, x, x, x[0]), "key_padding_mask"),
        (nn.Sequential(nn.Identity(), nn.Linear(3, 2)), lambda layer, x: layer(x), "in Linear 1"),
    ],
)
def test_bad_inputs_fail_on_the_line_of_the_call(layer, call, message):
    tape = tg.Tape()
    tape.add(layer)
    with pytest.raises(tg.ShapeError, match=message), tape.record("main"):
        call(layer, tape.input("x", ("batch", 4, 5)))
