"""What PyTorch's users type from habit gives PyTorch's results, or an error that says what to type."""

import numpy as np
import pytest

import tapegraph as tg
from tapegraph import nn
from tests.tapegraph.peer import compare

BATCH = 5
UNARY = (
    "abs amax amin argmax argmin clone contiguous cos double erf exp max min relu sigmoid sin std tanh tril triu var"
)
HABITS = {name: lambda x, name=name: getattr(x, name)() for name in UNARY.split()} | {
    "sizes": lambda x: x.view(x.size(0), x.size()[1], -1, 2) * x.dim() * len(x[0]) / x.numel(),
    "as another": lambda x: (x.flatten().view_as(x), x[:1].expand_as(x), (x > 0).type_as(x)),
    "t": lambda x: (x[:, 0].t(), x[0, 0].t()),
    "repeat": lambda x: (x.repeat(2, 1, 3), x[0].repeat((x.size(0), 2, 1, 2)), x.repeat(1, 0, 1)),
    "flip": lambda x: (x.flip(1), x.flip(0, -1), x.flip([1, 2])),
    "types": lambda x: ((x * 3).long(), (x * 3).int(), x.relu().bool(), (x > 0).float()),
    "roots": lambda x: (x.abs().sqrt(), x.abs().rsqrt(), x.abs().log(), x.pow(3)),
    "comparisons": lambda x: tuple(getattr(x.relu(), name)(0) for name in ("eq", "ne", "lt", "le", "gt", "ge")),
    "along an axis": lambda x: (x.softmax(-1), x.log_softmax(dim=1), *x.max(1), x.min(dim=2, keepdim=True).values),
    "choices": lambda x: (x.masked_fill(x > 0, 2.0), x.clamp(min=0.1)),
    "pieces": lambda x: (*x.split(3, dim=2), *x.chunk(2, -1), *x.unbind(1), *x[:, :1].unbind(-2), *x[:, :0].unbind(1)),
    "lookups": lambda x: (x.gather(2, x.argmax(2, True)), x.index_select(1, x[0].argmin(0))),
    "products": lambda x: (x.bmm(x.transpose(1, 2)), x.matmul(x[0].t())),
    "spread": lambda x: (x.var(-1, keepdim=True, unbiased=False), x.std(1), x.std((0, 2), correction=0)),
    "no spread": lambda x: x[:, :1].expand(-1, 2, -1).std(1),
    "spread of all pairs": lambda x: (x[:, 0] @ x[:, 1].t()).var(),
}


@pytest.mark.parametrize("habit", HABITS.values(), ids=HABITS)
def test_methods_agree_with_pytorch(torch, habit):
    compare(torch, lambda m, x: habit(x), [(BATCH, 3, 4)], batch=BATCH)


def test_the_spread_of_equal_values_has_no_gradient_on_any_device(torch, device):
    compare(torch, lambda m, x: m.std(x, 1), [[[2.0, 2.0], [1.0, 4.0]]], device)


def test_a_clone_keeps_the_value_of_its_line(tape):
    count = tape.state("count", 1.0)
    with tape.record("main"):
        before = count.clone()
        count.copy_(count + 1)
        tape.output("before", before)

    assert tg.Session(tape, "reference").run("main")["before"] == 1


PROBABILITIES, LABELS, WEIGHTS = np.linspace(0.1, 0.9, 12).reshape(4, 3), [2, 0, 1, 2], [0.5, 1.0, 2.0]
LOSSES = {
    "MSELoss": (PROBABILITIES[::-1], (), {}),
    "L1Loss": (PROBABILITIES[::-1], (), {}),
    "HuberLoss": (PROBABILITIES[::-1], (), {"delta": 0.3}),
    "SmoothL1Loss": (PROBABILITIES[::-1], (), {"beta": 0.3}),
    "KLDivLoss": (PROBABILITIES[::-1], (), {"log_target": True}),
    "BCELoss": (PROBABILITIES[::-1], ("weight",), {}),
    "BCEWithLogitsLoss": (PROBABILITIES[::-1], ("weight", "pos_weight"), {}),
    "NLLLoss": (LABELS, ("weight",), {"ignore_index": 1}),
    "CrossEntropyLoss": (LABELS, ("weight",), {"ignore_index": 1, "label_smoothing": 0.2}),
}


@pytest.mark.filterwarnings("ignore:reduction. .mean. divides")
@pytest.mark.parametrize("plain", [True, False], ids=["defaults", "settings"])
@pytest.mark.parametrize("name", LOSSES)
def test_loss_layers_agree_with_pytorch(torch, name, plain):
    target, weights, settings = LOSSES[name]

    def loss(m, x, y, weight):
        chosen = {} if plain else dict.fromkeys(weights, weight.detach()) | settings | {"reduction": "sum"}
        return getattr(nn if m is tg else torch.nn, name)(**chosen)(x, y)

    compare(torch, loss, [PROBABILITIES, target, WEIGHTS])


def test_an_encoder_takes_the_arguments_of_pytorchs_fast_path():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2), 3, enable_nested_tensor=False, mask_check=False)

    assert len(encoder.layers) == 3


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: x.sum().item(), "has no value yet"),
        (lambda x: x.numpy(), "has no value yet"),
        (lambda x: x.tolist(), "has no value yet"),
        (lambda x: f"{x.sum():.3f}", "has no value yet"),
        (lambda x: x.requires_grad_(), r"tape\.input\(\.\.\., requires_grad=True\)"),
        (len, "batch is not known until"),
        (lambda x: x.to("cuda:0"), r"Session\(tape, 'cuda:0'\)"),
        (lambda x: nn.ReLU().to("cpu"), r"Session\(tape, 'cpu'\)"),
        (lambda x: x.size(3), "axis 3 is out of range"),
        (lambda x: x.t(), "use transpose"),
        (lambda x: x.repeat(2, 2), r"for each axis, not \(2, 2\)"),
        (lambda x: x.repeat(1, -1, 1), "at least 0"),
        (lambda x: x.unbind(0), "fixed number of pieces"),
        (lambda x: x.bmm(x[:1]), "first are equal"),
        (lambda x: x.var(correction=2, unbiased=False), "not both"),
    ],
)
def test_a_habit_that_cannot_work_is_explained(tape, mistake, message):
    with pytest.raises(tg.TapeError, match=message), tape.record("main"):
        mistake(tape.input("x", ("batch", 4, 4)))


@pytest.mark.parametrize("make", [tg.zeros, tg.randn, tg.arange])
def test_a_parameter_made_as_in_pytorch_is_pointed_to_numpy(make):
    with pytest.raises(tg.TapeError, match="first values, use a float32 NumPy array"):
        nn.Parameter(make(3))


def test_a_pytorch_tensor_is_told_from_ours(torch, tape):
    with pytest.raises(tg.TapeError, match=r"not torch\.Tensor"), tape.record("main"):
        tape.input("x", (3,)) * torch.ones(3)


def test_a_loaded_tapes_parameters_freeze_and_thaw(tape, tmp_path):
    model = tape.add(nn.Linear(1, 1))
    model.bias.requires_grad = False
    with tape.record("predict"):
        tape.output("y", model(tape.input("x", (1,))))
    tape.save(tmp_path / "model.tape")
    loaded = tg.load(tmp_path / "model.tape")

    weight, bias = loaded.tensor("weight").requires_grad_(False), loaded.tensor("bias").requires_grad_()
    with loaded.record("train"):
        loaded.call("predict", {"x": tg.ones(1)})["y"].backward()
        assert weight.grad is None
        tg.optim.SGD([weight, bias], lr=1).step()

    session = tg.Session(loaded, "reference")
    before = [session.read(each.id).item() for each in (weight, bias)]
    session.run("train")
    assert [session.read(each.id).item() for each in (weight, bias)] == pytest.approx([before[0], before[1] - 1])
