"""What a module's tape holds, and what cannot come in."""

import copy
import random
import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn

import tapegraph as tg
from tests.support import instructions
from tests.zoo.faithfulness import check_faithful

X = {"x": torch.linspace(-1, 1, 6).reshape(2, 3)}


class Function(nn.Module):
    """``compute(module, x)``, with a linear layer at hand."""

    def __init__(self, compute):
        super().__init__()
        self.compute, self.layer = compute, nn.Linear(3, 3)

    def forward(self, x):
        return self.compute(self, x)


def run(tape, program="predict", **inputs):
    with tg.Session(tape, "reference") as session:
        return session.run(program, inputs)


def refusal(module, inputs=X, error=tg.FormatError, **options):
    with pytest.raises(error) as caught:
        tg.from_torch(module, inputs, **options)
    return str(caught.value)


def test_importing_tapegraph_leaves_pytorch_alone_and_names_the_extra():
    script = "import sys, tapegraph; assert 'torch' not in sys.modules; sys.modules['torch'] = None\n"
    script += "tapegraph.from_torch(None, {})"
    assert "tapegraph[torch]" in subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr


def test_layers_arrive_whole_under_their_own_names_and_the_module_is_as_it_was():
    block = nn.Sequential(nn.Conv1d(2, 4, 1), nn.BatchNorm1d(4), nn.Dropout())
    module = nn.Sequential(block, nn.LayerNorm(3)).to(torch.bfloat16)
    block[0].bias.requires_grad_(False)
    block[1].eval()
    before, state = copy.deepcopy(module.state_dict()), torch.get_rng_state()

    tape = tg.from_torch(module, {"input": torch.ones(1, 2, 3, dtype=torch.bfloat16)})

    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert [each.training for each in block] == [True, False, True]
    assert torch.equal(state, torch.get_rng_state())
    assert list(tape.state_dict()) == list(before)
    np.testing.assert_array_equal(tape.state_dict()["0.0.weight"], before["0.0.weight"].float(), strict=True)
    assert [each.id for each in tape.parameters("0.*")] == ["0.0.weight", "0.1.weight", "0.1.bias"]
    predict, forward = ({each.name for each in instructions(tape, name)} for name in tape.programs)
    assert predict - {"COPY"} == {"CONV2D", "BATCH_NORM_INFERENCE", "LAYER_NORM_ND"}
    assert {"BATCH_NORM", "BATCH_NORM_TRACK", "DROPOUT_ND"} <= forward
    assert "0/1" in str(tg.cost(tape, "predict", batch=5).layers)


@dataclass
class Pair:
    first: torch.Tensor
    absent: None
    second: torch.Tensor


@pytest.mark.parametrize(
    ("pack", "names"),
    [
        (lambda y: (y, [None, -y]), ["output_0", "output_1"]),
        (lambda y: {"a": y, "count": 3, "b": [-y]}, ["a", "b_0"]),
        (lambda y: Pair(y, None, -y), ["first", "second"]),
    ],
)
def test_outputs_are_named(pack, names):
    results = run(tg.from_torch(Function(lambda _, x: pack(x)), X), x=np.ones((1, 3)))
    assert {name: value[0, 0] for name, value in results.items()} == dict(zip(names, (1, -1), strict=True))


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(5, 3, padding_idx=0), nn.Linear(3, 5)
        self.head.weight = self.words.weight
        self.unused, self.norm = nn.Linear(1, 1), nn.BatchNorm1d(3)
        self.spectral = nn.utils.parametrizations.spectral_norm(nn.Linear(3, 3))
        self.register_buffer("average", torch.zeros(3))
        self.register_buffer("hidden", torch.rand(3), persistent=False)
        self.plain = torch.rand(3)

    def forward(self, ids, extra, scale=1.0):
        x = self.norm(self.spectral(self.words(ids)) + extra["shift"]) * self.hidden + self.plain
        if self.training:
            self.average.lerp_(x.mean(0).detach(), 0.5)
        return self.head(x - self.average) * scale


def test_ties_buffers_and_nested_inputs():
    def inputs(batch):
        return {"ids": torch.arange(batch) % 5, "extra": {"shift": torch.randn(batch, 3)}, "scale": 0.5}

    torch.manual_seed(0)
    check_faithful(Stateful(), inputs, [(1,), (1,), (7,)], dtype=torch.float64)


def test_a_transformer_with_a_causal_mask():
    def compute(module, x):
        return module.layer(x, nn.Transformer.generate_square_subsequent_mask(len(x), dtype=x.dtype))

    module = Function(compute)
    module.layer = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, 0.0), 1, enable_nested_tensor=False)
    check_faithful(module, lambda length: {"x": torch.randn(length, 2, 4)}, [(3,), (1,), (5,)], dtype=torch.float64)


def test_dropout_and_stochastic_depth_draw_anew_in_training_only():
    def compute(module, x):
        kept = x.new_empty(x.shape[0], 1).bernoulli_(0.75).div_(0.75) if module.training else 1
        return nn.functional.dropout(x, 0.25, module.training), x * kept

    tape, x = tg.from_torch(Function(compute), X), np.ones((2000, 3))
    with tg.Session(tape, "reference") as session:
        first, second, predicted = (session.run(name, {"x": x}) for name in ("forward", "forward", "predict"))
    for name, value in first.items():
        np.testing.assert_allclose(np.unique(value), [0, 4 / 3])
        assert value.mean() == pytest.approx(1, abs=0.05)
        assert (value != second[name]).any()
        assert (predicted[name] == 1).all()


def test_a_branch_on_a_size_limits_the_runs_and_the_programs_that_call_it(tmp_path):
    tg.from_torch(Function(lambda _, x: x if x.shape[0] < 4 else -x), X).save(tmp_path / "a.tape")
    tape = tg.load(tmp_path / "a.tape")
    with tape.record("caller"):
        tape.output("y", tape.call("predict", {"x": tape.input("x", ("batch", 3))})["output"])
    assert run(tape, x=np.ones((3, 3)))["output"].sum() == 9
    for program in ("predict", "caller"):
        with pytest.raises(tg.InputError, match=r"batch of 4.*traced for other sizes.*batch <= 3"):
            run(tape, program, x=np.ones((4, 3)))


def test_a_size_of_one_is_allowed_only_if_the_module_then_computes_alike():
    alike = tg.from_torch(Function(lambda _, x: x[0] if x.shape[0] == 1 else x.mean(0)), X)
    np.testing.assert_array_equal(run(alike, x=[[1, 2, 3]])["output"], [1, 2, 3])
    for compute in (lambda _, x: -x if x.shape[0] == 1 else x, lambda _, x: x.squeeze().softmax(0)):
        with pytest.raises(tg.InputError, match="batch of 1"):
            run(tg.from_torch(Function(compute), X), x=[[1, 2, 3]])


def test_one_error_lists_every_missing_operator_with_its_submodule():
    module = nn.Sequential(Function(lambda _, x: x.lgamma()), nn.ReLU(), Function(lambda _, x: x.i0().lgamma()))
    assert refusal(module, {"input": X["x"]}).splitlines() == [
        "Sequential cannot be imported:",
        "  - aten.lgamma: this operator is not supported (at '0', '2')",
        "  - aten.i0: this operator is not supported (at '2')",
    ]


def test_a_branch_on_data_is_named_by_its_line():
    def compute(_, x):
        return x if x.sum() > 0 else -x

    message = refusal(Function(compute))
    assert "branches on the values" in message
    assert f"{__file__}:{compute.__code__.co_firstlineno + 1}" in message


class Reversal(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x.clone())
    backward = staticmethod(lambda _, gradient: -gradient)


class Doubling(torch.autograd.Function):
    forward = staticmethod(lambda x: 2 * x)
    setup_context = staticmethod(lambda *_: None)
    backward = staticmethod(lambda _, gradient: 2 * gradient)


REVERSED = Reversal.apply


def test_a_function_whose_backward_is_its_derivative_trains():
    module = Function(lambda module, x: Doubling.apply(module.layer(x)))
    check_faithful(module, lambda batch: {"x": torch.randn(batch, 3)}, [(2,), (3,)], dtype=torch.float64)


def hooked(module, x):
    y = module.layer(x)
    y.register_hook(torch.neg)
    return y


@pytest.mark.parametrize(
    ("compute", "message"),
    [
        (lambda module, x: REVERSED(module.layer(x)), "backward of Reversal is not the derivative"),
        (hooked, "a hook on a gradient"),
        (lambda _, x: x * random.random(), "random numbers with Python or NumPy"),
        (lambda _, x: x[x > 0], "a size depends on the values"),
        (lambda _, x: x[:, : x.argmax().item()], "a size depends on the values"),
        (lambda _, x: x.reshape(6), "'batch' cannot be free, as the model needs it to be 2"),
        (lambda _, x: x.index_put(((x > 0).byte(),), x[0, 0]), "a mask must be bool"),
        (lambda _, x: x.to(torch.complex64), "complex64 is not supported"),
    ],
)
def test_what_would_import_as_something_else_is_refused(compute, message):
    assert message in refusal(Function(compute))


@pytest.mark.parametrize(
    ("inputs", "shapes", "message"),
    [
        ((X["x"],), None, "must be a dict"),
        ({"y": X["x"]}, None, "do not fit Function.forward, which takes 'x'"),
        ({"x": [1.0, 2.0]}, None, "hold no tensor"),
        (X, {"y": (2, 3)}, "shapes names 'y'"),
        (X, {"x": ("batch", 4)}, "its example is (2, 3)"),
        (X, {"x": ("side", "side")}, "the side is 2 in the example for 'x', but 3"),
    ],
)
def test_bad_arguments(inputs, shapes, message):
    assert message in refusal(Function(lambda _, x: x), inputs, tg.InputError, shapes=shapes)


class Caching(nn.Linear):
    """Keeps what follows from its weight while it predicts, as LeViT's attention does."""

    cached = None

    def train(self, mode=True):
        self.cached = None if mode else self.cached
        return super().train(mode)

    def forward(self, x):
        if self.cached is None or self.training:
            self.cached = self.weight.exp()
        return x @ self.cached


def test_a_cache_from_an_earlier_prediction_is_not_taken_for_a_constant():
    module = Caching(3, 3).eval()
    with torch.no_grad():
        module(**X)
    tape = tg.from_torch(module, X)
    tape.load_weights({"weight": np.zeros((3, 3)), "bias": np.zeros(3)})
    np.testing.assert_array_equal(run(tape, x=[[1, 2, 3]])["output"], [[6, 6, 6]])
