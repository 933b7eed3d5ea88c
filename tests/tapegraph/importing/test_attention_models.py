"""Both importers recognise attention as real models and exporters spell it."""

import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention

import tapegraph as tg
from tests.support import instructions, relative_error
from tests.tapegraph.onnx.models import assert_imports_like_peer, model_of, normal
from tests.tapegraph.onnx.test_real_models import exported
from tests.zoo.faithfulness import check_faithful


def assert_fused(tape, program="predict", count=1):
    names = [each.name for each in instructions(tape, program)]
    assert names.count("ATTENTION") == count
    assert "SOFTMAX_ND" not in names


@pytest.fixture
def imported(monkeypatch):
    """The tapes that ``from_torch`` gives, as tracing a model once more would take seconds."""
    tapes, from_torch = [], tg.from_torch
    monkeypatch.setattr(
        tg, "from_torch", lambda *args, **kwargs: tapes.append(from_torch(*args, **kwargs)) or tapes[-1]
    )
    return tapes


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("GPT2", {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0, "use_cache": False}),
        ("Bert", {"attention_probs_dropout_prob": 0, "hidden_dropout_prob": 0, "intermediate_size": 8}),
    ],
    ids=["GPT-2", "BERT"],
)
def test_the_eager_attention_of_transformers(imported, kind, options):
    def sentences(batch, length):
        """The first is all padding."""
        lengths = torch.arange(batch)[:, None] * 3
        return {
            "input_ids": torch.randint(9, (batch, length)),
            "attention_mask": (torch.arange(length) < lengths).long(),
        }

    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"vocab_size": 9, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = getattr(transformers, f"{kind}Config")(
        **sizes, **options, initializer_range=0.5, attn_implementation="eager"
    )
    shapes = dict.fromkeys(("input_ids", "attention_mask"), ("batch", "length"))
    check_faithful(getattr(transformers, f"{kind}Model")(config), sentences, [(2, 5), (1, 2), (3, 7)], shapes=shapes)
    for program in ("predict", "forward"):
        assert_fused(imported[0], program)


class ByHand(nn.Module):
    """As in nanoGPT. Its values are the identity, so that it gives the weights."""

    def __init__(self):
        super().__init__()
        self.register_buffer("earlier", torch.ones(64, 64).tril())
        self.dropout = nn.Dropout(0.25)

    def forward(self, x):
        length = x.shape[1]
        scores = x @ x.transpose(1, 2) * (1 / math.sqrt(x.shape[2]))
        weights = scores.masked_fill(self.earlier[:length, :length] == 0, -math.inf).softmax(-1)
        return self.dropout(weights) @ torch.eye(length)


def test_a_module_drops_weights_in_training_only():
    module, x = ByHand().eval(), normal(4, 40, 2)
    tape = tg.from_torch(module, {"x": x[:, :5]}, shapes={"x": ("batch", "length", 2)})
    with tg.Session(tape, "reference") as session:
        predicted, trained = (session.run(program, {"x": x})["output"] for program in ("predict", "forward"))

    expected = module(torch.from_numpy(x)).numpy()
    assert_fused(tape, "predict")
    assert_fused(tape, "forward")
    assert relative_error(predicted, expected) < 1e-5
    assert relative_error(trained, np.where(trained == 0, 0, expected / 0.75)) < 1e-5
    assert np.mean(trained[expected > 0] == 0) == pytest.approx(0.25, abs=0.03)


def assert_same_gradient(tape, x, expected):
    with tape.record("main"):
        tape.call("predict", {"x": tape.input("x", x.shape, requires_grad=True)})["y"].sin().sum().backward()
    with tg.Session(tape, "reference") as session:
        assert relative_error(session.run("main", {"x": x}, ["x_grad"])["x_grad"], expected) < 1e-5


class Whole(nn.Module):
    """``attend`` for the library, on three parts of one input."""

    def __init__(self, attend):
        super().__init__()
        self.attend = attend

    def forward(self, x):
        return self.attend(scaled_dot_product_attention, x[..., :4], x[..., 4:8], x[..., 8:])


CALLS = {
    "plain": lambda attend, q, k, v: attend(q, k, v),
    "causal": lambda attend, q, k, v: attend(q, k, v, is_causal=True, scale=0.3),
    "bias": lambda attend, q, k, v: attend(q, k, v, v[:, :1, None, :, 0]),
    "hidden rows": lambda attend, q, k, v: attend(q, k, v, (q[..., :1] > 0) & (k[:, :, None, :, 0] > 0)),
}


@pytest.mark.parametrize("exporter", ["PyTorch", "tapegraph"])
@pytest.mark.parametrize("call", CALLS)
def test_an_export_of_scaled_dot_product_attention(exporter, call, tmp_path):
    module, path = Whole(CALLS[call]), tmp_path / "attention.onnx"
    if exporter == "PyTorch":
        exported(torch, module, normal(2, 2, 3, 11), path, dynamic_axes={"x": {0: "batch", 2: "length"}})
    else:
        source = tg.Tape()
        with source.record("predict"):
            x = source.input("x", ("batch", 2, "length", 11))
            source.output("y", CALLS[call](tg.scaled_dot_product_attention, x[..., :4], x[..., 4:8], x[..., 8:]))
        source.export(path)

    x = normal(3, 2, 6, 11)
    tape = assert_imports_like_peer(path, [{"x": x}, {"x": normal(1, 2, 1, 11)}])

    assert_fused(tape)
    tensor = torch.tensor(x, requires_grad=True)
    module(tensor).sin().sum().backward()
    assert_same_gradient(tape, x, tensor.grad.numpy())


@pytest.mark.parametrize("fill", [-math.inf, -1e9])
def test_constants_that_are_initializers_and_a_mask_with_a_length_of_its_own(fill):
    text = """(float[n, length, 4] x, bool[n, 1, known] seen) => (y) {
        k = Transpose<perm = [0, 2, 1]>(x)  products = MatMul(x, k)  scores = Div(products, root)
        logits = Where(seen, scores, fill)  weights = Softmax(logits)  y = MatMul(weights, x) }"""
    seen = np.arange(5) < np.reshape([0, 2, 5], (3, 1, 1))
    model = model_of(text, root=np.float32(2), fill=np.float32(fill))
    assert_fused(assert_imports_like_peer(model, {"x": normal(3, 5, 4), "seen": seen}))
