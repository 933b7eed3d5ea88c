"""`precision="bfloat16"`. The reference rounds what a CPU does, so the meaning is tested on any machine."""

import copy
import warnings
from dataclasses import replace

import llvmlite.binding as llvm
import numpy as np
import pytest

import tapegraph as tg
from tapegraph.opcodes.dtypes import BFLOAT16_PAIR
from tapegraph.runtime import devices
from tapegraph.runtime.cpu.arguments import Lanes, Tile
from tapegraph.runtime.cpu.machine import Machine
from tapegraph.runtime.cpu.vector.emitter import Emitter
from tapegraph.runtime.cpu.vector.tiles import multiply
from tests.conformance.case import Run
from tests.conformance.guards import replay_poisoned
from tests.support import needs_bfloat16, norm_error, relative_error, to_bfloat16

on_both = pytest.mark.parametrize("device", ["reference", pytest.param("cpu", marks=needs_bfloat16)])

# A function of a library and tensors, and their shapes. Odd sums leave one term without a partner.
ROUNDED = {
    "product": (lambda f, a, b: a @ b, (67, 451), (451, 83)),
    "linear": (lambda f, x, w: f.linear(x, w), (3, 40, 96), (128, 96)),
    "batched": (lambda f, a, b: a @ b.transpose(-1, -2), (2, 3, 17, 33), (3, 19, 33)),
    "long sum": (lambda f, a, b: a @ b, (16, 33000), (33000, 16)),
    "pointwise": (lambda f, x, w: f.conv2d(x, w), (2, 48, 12, 12), (64, 48, 1, 1)),
    "padded": (lambda f, x, w: f.conv2d(x, w, padding=1), (3, 18, 9, 11), (22, 18, 3, 3)),
    "strided": (lambda f, x, w: f.conv2d(x, w, None, 2, 2, (2, 1), 2), (4, 32, 13, 10), (48, 16, 3, 3)),
    "transposed": (lambda f, x, w: f.conv_transpose2d(x, w, stride=2), (2, 16, 7, 7), (16, 24, 4, 4)),
}
NOT_ROUNDED = {
    "depthwise": (lambda f, x, w: f.conv2d(x, w, padding=2, groups=32), (2, 32, 9, 9), (32, 1, 5, 5)),
    "dot product": (lambda f, a, b: a @ b, (1, 300), (300, 1)),
}


def check(torch, device, case, rounded, dtype="float32"):
    """Holds all three passes to PyTorch's in float64, on operands that went through ``rounded``."""
    function, *shapes = case
    rng = np.random.default_rng(0)
    inputs = {name: rng.standard_normal(shape).astype(dtype) for name, shape in zip("ab", shapes, strict=True)}
    a, b = (torch.tensor(rounded(array), requires_grad=True) for array in inputs.values())
    result = function(torch.nn.functional, a, b)
    seed = rng.standard_normal(tuple(result.shape)).astype(dtype)
    result.backward(torch.tensor(rounded(seed)))
    expected = {"y": result.detach(), "a_grad": a.grad, "b_grad": b.grad}

    tape = tg.Tape()
    with tape.record("main"):
        y = function(tg, *(tape.input(name, array.shape, dtype, True) for name, array in inputs.items()))
        y.backward(tape.input("seed", seed.shape, dtype))
        tape.output("y", y)
    target = devices.choose_target(device, 3, precision="bfloat16", allow_winograd=False)
    runs = [Run("main", inputs | {"seed": seed}, expected)]
    for _, returned in replay_poisoned(tape, runs, replace(target, guard_bytes=256)):
        for name, value in expected.items():
            assert returned[name].dtype == dtype
            assert relative_error(returned[name], value) < (1e-5 if dtype == "float32" else 1e-11), name


@on_both
@pytest.mark.parametrize("name", ROUNDED)
def test_operands_are_rounded_and_sums_are_not(torch, device, name):
    check(torch, device, ROUNDED[name], to_bfloat16)


@on_both
@pytest.mark.parametrize("name", NOT_ROUNDED)
def test_what_would_gain_nothing_is_not_rounded(torch, device, name):
    check(torch, device, NOT_ROUNDED[name], np.float64)


@on_both
def test_float64_is_not_rounded(torch, device):
    check(torch, device, ROUNDED["linear"], np.float64, "float64")


@on_both
def test_infinities_nan_and_ties_round_as_ieee_says(device):
    # The third is a NaN with only its last bit set, which adding half a unit would not keep.
    values = np.array([0x7F800000, 0xFF800000, 0x7F800001, 0x7FFFFFFF, 0x3F808000, 0x3F818000, 0x7F7FFFFF], np.uint32)
    x = np.zeros((len(values), 16), np.float32)
    x[:, 3] = values.view(np.float32)
    tape = tg.Tape()
    with tape.record("main"):
        tape.output("y", tape.input("x", x.shape) @ tape.state("ones", np.ones((16, 16), np.float32)))
    with tg.Session(tape, device, precision="bfloat16") as session:
        found = session.run("main", {"x": x})["y"][:, 0]
    np.testing.assert_array_equal(found, [np.inf, -np.inf, np.nan, np.nan, 1, 1 + 2**-6, np.inf])


@on_both
def test_weights_stay_float32_and_a_write_reaches_their_rounded_copy(device):
    x, first, second = np.random.default_rng(0).standard_normal((3, 32, 32), np.float32)
    tape = tg.Tape()
    with tape.record("main"):
        tape.output("y", tg.linear(tape.input("x", x.shape), tape.parameter("w", first)))
    with tg.Session(tape, device, precision="bfloat16") as session:
        for weights in (first, second):
            session.write("w", weights)
            assert relative_error(session.run("main", {"x": x})["y"], to_bfloat16(x) @ to_bfloat16(weights).T) < 1e-5
            np.testing.assert_array_equal(session.read("w"), weights)


def network(nn, name):
    if name == "transformer":
        layer = nn.TransformerEncoderLayer(64, 2, 128, 0.0, "gelu", batch_first=True, norm_first=True)
        return nn.Sequential(layer, copy.deepcopy(layer), nn.Linear(64, 16)), (4, 24, 64)
    block = nn.Conv2d(16, 32, 3, 2, 1), nn.BatchNorm2d(32), nn.SiLU(), nn.Conv2d(32, 32, 1), nn.SiLU()
    return nn.Sequential(*block, nn.Flatten(), nn.Linear(32 * 36, 16)), (16, 16, 12, 12)


@on_both
@pytest.mark.parametrize("name", ["transformer", "CNN"])
def test_a_network_errs_at_most_twice_as_much_as_under_autocast(torch, device, name):
    torch.manual_seed(0)
    module, shape = network(torch.nn, name)
    x = torch.randn(shape)

    def theirs(rounds):
        with torch.autocast("cpu", enabled=rounds):
            y = module(x).float()
        gradients = torch.autograd.grad((y * y).mean(), list(module.parameters()))
        return y.detach().numpy(), torch.cat([each.flatten() for each in gradients]).numpy()

    tape, names = tg.from_torch(module, {"input": x}), [name for name, _ in module.named_parameters()]
    with tape.record("main"):
        y = tape.call("forward", {"input": tape.input("x", shape)})["output"]
        (y * y).mean().backward()
        tape.output("y", y)
        tape.output("gradients", tg.cat([tape.tensor(name).grad.flatten() for name in names]))
    with tg.Session(tape, device, precision="bfloat16") as session:
        ours = session.run("main", {"x": x.numpy()}).values()
    for found, exact, autocast in zip(ours, theirs(False), theirs(True), strict=True):
        assert 1e-4 < norm_error(found, exact) < 2 * norm_error(autocast, exact)


@on_both
def test_attention_to_one_key_passes_no_rounding_errors_as_gradients(torch, device):
    """Each query is its own key, so its weight is nearly 1 and the terms of the logits' gradient nearly cancel."""
    q, v, dy = np.random.default_rng(0).standard_normal((3, 2, 2, 64, 64), np.float32)
    operands = {"q": 1.5 * q, "k": 1.5 * q, "v": v}

    def theirs(dtype, rounds):
        tensors = [torch.tensor(each, dtype=dtype, requires_grad=True) for each in operands.values()]
        with torch.autocast("cpu", enabled=rounds):
            y = torch.nn.functional.scaled_dot_product_attention(*tensors, is_causal=True)
        return [each.numpy() for each in torch.autograd.grad(y, tensors, torch.tensor(dy, dtype=y.dtype))]

    tape = tg.Tape()
    tensors = [tape.parameter(name, value) for name, value in operands.items()]
    with tape.record("main"):
        tg.scaled_dot_product_attention(*tensors, is_causal=True).backward(tape.input("dy", dy.shape))
        for name, tensor in zip(operands, tensors, strict=True):
            tape.output(f"d{name}", tensor.grad)
    with tg.Session(tape, device, precision="bfloat16") as session:
        ours = session.run("main", {"dy": dy}).values()
    for found, exact, autocast in zip(ours, theirs(torch.float64, False), theirs(torch.float32, True), strict=True):
        assert norm_error(found, exact) < 2 * norm_error(autocast, exact)


@pytest.mark.parametrize(("length", "width"), [(6, 64), (40, 8)])
@pytest.mark.parametrize("device", ["reference", pytest.param("cpu", marks=needs_bfloat16), "cuda"], indirect=True)
def test_the_gradient_of_a_trained_mask_has_weights_that_sum_to_one(device, length, width):
    """At these sizes, a kernel runs the forward pass alone, and only one of the passes rounds the queries and keys."""
    rng = np.random.default_rng(0)
    q, v, dy = (rng.standard_normal((2, length, each), np.float32) for each in (64, width, width))
    tape = tg.Tape()
    operands = {"q": q, "k": q, "v": v, "mask": np.zeros((length, length), np.float32)}
    tensors = [tape.parameter(name, value) for name, value in operands.items()]
    with tape.record("main"):
        tg.scaled_dot_product_attention(*tensors, scale=1).backward(tape.input("dy", dy.shape))
        for name, tensor in zip(operands, tensors, strict=True):
            tape.output(f"d{name}", tensor.grad)
    with tg.Session(tape, device, precision="bfloat16") as session:
        found = session.run("main", {"dy": dy})
    # Each query has all its weight on its own key, so the output is the values.
    assert norm_error(found.pop("dv"), dy) < 2**-8
    assert max(np.abs(each).max() for each in found.values()) < 1e-4


def test_a_tile_is_one_bfloat16_instruction_for_each_of_its_sums():
    """On any CPU, as the code is only assembled."""
    emit = Emitter("tile", True)
    multiply(emit, Tile(BFLOAT16_PAIR.name, 16, 6, 4, False, Lanes.COLUMNS))
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()
    compiler = llvm.Target.from_triple("x86_64-unknown-linux-gnu").create_target_machine("znver4", opt=2)
    code = compiler.emit_assembly(llvm.parse_assembly(emit.finish(), llvm.create_context()))
    assert code.count("vdpbf16ps") == 6 * 4
    assert "vfmadd" not in code


def test_a_cpu_without_the_instructions_says_so_once_and_computes_in_float32(monkeypatch):
    monkeypatch.setattr(devices, "host_machine", lambda: Machine(16))
    x = np.random.default_rng(0).standard_normal((32, 32), np.float32)
    tape = tg.Tape()
    with tape.record("main"):
        tape.output("y", tape.input("x", x.shape) @ tape.state("w", x))
    with warnings.catch_warnings(record=True, action="default") as caught:
        for _ in range(2):
            with tg.Session(tape, "cpu", precision="bfloat16") as session:
                assert relative_error(session.run("main", {"x": x})["y"], np.float64(x) @ x) < 1e-5
    assert [str(each.message).partition(":")[0] for each in caught] == ["computing in float32"]


def test_another_precision_is_refused():
    with pytest.raises(tg.DeviceError, match="precision must be 'float32' or 'bfloat16', not 'float16'"):
        tg.Session(tg.Tape(), "cpu", precision="float16")
