"""Compares an imported module with PyTorch: what it predicts, and how it trains."""

import copy
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch.utils import _pytree as pytree

import tapegraph as tg
from tapegraph.aten.examples import named_tensors

STEPS = 2
SGD = {"lr": 0.01, "momentum": 0.9}
# Of a prediction, and of a tensor's change in training. In float32 a ReLU or a maximum now and then falls otherwise.
TOLERANCES = {torch.float32: (1e-4, 2e-2), torch.float64: (1e-10, 1e-8)}
# A gradient that should be 0, such as that of a bias before a norm, is all rounding. So a tensor may also err by this
# many times what PyTorch's own result does, against its result in float64, and by its last digit.
ROUNDINGS = 10


class Errors(NamedTuple):
    """Relative L2 errors: of the worst output, and of the change of all the ``moved`` tensors together."""

    prediction: float
    training: float
    moved: int


def check_faithful(module, make_inputs, sizes, *, shapes=None, device="reference", dtype=torch.float32):
    """Raises AssertionError unless the module's tape, saved and loaded, does what the module does.

    ``make_inputs(*size)`` gives arguments for each of ``sizes``. The first is the example. The tape predicts at the
    others and trains at the last. The module must draw no random numbers, as the two libraries draw different ones.
    """
    module = module.to(dtype)
    example, *batches = (_as_type(make_inputs(*size), dtype) for size in sizes)
    with tempfile.TemporaryDirectory() as folder:
        tg.from_torch(module, example, shapes=shapes).save(Path(folder) / "module.tape")
        tape = tg.load(Path(folder) / "module.tape")
    targets = _record_training(tape, module, batches[-1])
    with tg.Session(tape, device) as session:
        prediction = max(_check_prediction(session, module, batch, dtype) for batch in batches)
        for _ in range(STEPS):
            session.run("train", _arrays(batches[-1]) | _arrays(targets))
        weights = session.to_tape().state_dict()
    loaded = copy.deepcopy(module)
    loaded.load_state_dict({name: torch.from_numpy(array) for name, array in weights.items()}, strict=True)
    return Errors(prediction, *_check_training(module, loaded, batches[-1], targets, dtype))


def _as_type(inputs, dtype):
    return pytree.tree_map_only(torch.Tensor, lambda each: each.to(dtype) if each.is_floating_point() else each, inputs)


def _arrays(tensors):
    return {name: tensor.numpy() for name, tensor in named_tensors(tensors)}


def _outputs(module, inputs):
    return dict(named_tensors(module(**copy.deepcopy(inputs))))


def _distance(a, b):
    """Infinities and NaNs that match count for nothing."""
    a, b = (np.asarray(each, np.float64) for each in (a, b))
    assert a.shape == b.shape
    same = (a == b) | (np.isnan(a) & np.isnan(b))
    return float(np.linalg.norm(a[~same] - b[~same]))


def _check_prediction(session, module, inputs, dtype):
    actual, worst = session.run("predict", _arrays(inputs)), 0.0
    with torch.no_grad():
        expected = _arrays(_outputs(copy.deepcopy(module).eval(), inputs))
    assert list(actual) == list(expected)
    for name, value in expected.items():
        assert actual[name].dtype == value.dtype, f"{name} is {actual[name].dtype}, not {value.dtype}"
        error = _distance(actual[name], value) / (np.linalg.norm(value[np.isfinite(value)].astype(float)) or 1)
        assert error <= TOLERANCES[dtype][0], f"the output {name} {value.shape} errs by {error:.2g}"
        worst = max(worst, error)
    return worst


def _record_training(tape, module, inputs):
    """The loss is the squared distance of each trainable output from a random target. Returns those targets."""
    outputs = _outputs(copy.deepcopy(module).train(), inputs)
    targets = {f"{name}.target": torch.randn_like(each) for name, each in outputs.items() if each.requires_grad}
    with tape.record("train"):
        given = {name: tape.input(name, each.shape, each.dtype) for name, each in (_arrays(inputs | targets)).items()}
        results = tape.call("forward", {name: given[name] for name in given if name not in targets})
        sum(tg.mse_loss(results[name.removesuffix(".target")], given[name]) for name in targets).backward()
        tg.optim.SGD(tape.parameters(), **SGD).step()
    return targets


def _trained(module, inputs, targets, dtype):
    module = copy.deepcopy(module).to(dtype).train()
    optimizer = torch.optim.SGD(module.parameters(), **SGD)
    for _ in range(STEPS):
        optimizer.zero_grad()
        outputs = _outputs(module, _as_type(inputs, dtype))
        errors = (outputs[name.removesuffix(".target")] - target for name, target in targets.items())
        sum(error.square().mean() for error in errors).backward()
        optimizer.step()
    return module.state_dict()


def _check_training(module, loaded, inputs, targets, dtype):
    before, actual = module.state_dict(), loaded.state_dict()
    expected, exact = (_trained(module, inputs, targets, each) for each in (dtype, torch.float64))
    errors, changes = ({name: _distance(other[name], expected[name]) for name in before} for other in (actual, before))
    for name, error in errors.items():
        last_digit = torch.finfo(dtype).eps * max(float(before[name].double().nan_to_num(0, 0, 0).norm()), 0.01)
        allowed = TOLERANCES[dtype][1] * changes[name] + ROUNDINGS * _distance(expected[name], exact[name]) + last_digit
        assert error <= allowed, f"{name} moves by {changes[name]:.3g} in PyTorch, and ends {error:.3g} from there"
    floats = [name for name, tensor in before.items() if tensor.is_floating_point()]
    error, change = (np.linalg.norm([each[name] for name in floats]) for each in (errors, changes))
    assert change > 0
    return error / change, np.count_nonzero(list(changes.values()))
