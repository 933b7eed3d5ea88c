"""Shapes large enough for the paths that the conformance suite's small cases never take."""

import os
from dataclasses import replace

import numpy as np
import pytest

import tapegraph as tg
from benchmarks.contenders import Work, record
from tapegraph.runtime import devices
from tapegraph.runtime.cpu.machine import Machine, host_machine
from tapegraph.runtime.devices import choose_target
from tapegraph.runtime.plan import make_plan
from tapegraph.tape import data_of
from tests.conformance.case import Run
from tests.conformance.guards import replay_poisoned
from tests.support import relative_error

# The host's tiles, and those of AVX2 and of NEON, which the host's compiler then lays on its own registers.
MACHINES = list(dict.fromkeys([host_machine(), Machine(32, frozenset({"avx2"})), Machine(16, frozenset({"neon"}))]))


@pytest.fixture(params=MACHINES, ids=lambda machine: f"{8 * machine.vector_bytes}-bit")
def machine(request, monkeypatch):
    monkeypatch.setattr(devices, "host_machine", lambda: request.param)


def check(torch, function, shapes, threads=3, dtype="float32"):
    """Holds ``function(library, *tensors)`` and its gradients to PyTorch's in float64. Returns the kernels used."""
    rng = np.random.default_rng(0)
    inputs = {f"x{i}": rng.standard_normal(shape).astype(dtype) for i, shape in enumerate(shapes)}
    theirs = [torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in inputs.values()]
    result = function(torch.nn.functional, *theirs)
    seed = rng.standard_normal(tuple(result.shape)).astype(dtype)
    result.backward(torch.tensor(seed, dtype=torch.float64))
    expected = {"y": result.detach()} | {f"x{i}_grad": tensor.grad for i, tensor in enumerate(theirs)}

    tape = tg.Tape()
    with tape.record("main"):
        y = function(tg, *(tape.input(name, array.shape, dtype, True) for name, array in inputs.items()))
        y.backward(tape.input("seed", seed.shape, dtype))
        tape.output("y", y)
    target = choose_target("cpu", threads)
    for each in (target, replace(target, guard_bytes=256)):
        for _, returned in replay_poisoned(tape, [Run("main", inputs | {"seed": seed}, expected)], each):
            for name, value in expected.items():
                assert relative_error(returned[name], value) < (1e-5 if dtype == "float32" else 1e-11), name
    data = data_of(tape)
    return [step.kernel for step in make_plan(data, data.programs["main"], {"batch": 1}, target, tuple(expected)).steps]


@pytest.mark.usefixtures("machine")
@pytest.mark.parametrize(
    ("image", "filters", "options"),
    [
        ((3, 64, 20, 20), 64, {"padding": 1}),
        ((2, 37, 23, 30), 83, {"padding": 0}),
        ((5, 150, 11, 15), 141, {"padding": (2, 1)}),
        ((2, 48, 30, 47), 40, {"padding": (2, 3), "dilation": (2, 3)}),
        ((400, 64, 2, 2), 96, {"padding": 1}),
        ((50, 40, 40, 36), 48, {"padding": 3}),
    ],
)
def test_winograd_in_all_three_passes(torch, image, filters, options):
    shapes = [image, (filters, image[1], 3, 3), (filters,)]
    assert check(torch, lambda f, x, w, b: f.conv2d(x, w, b, **options) * 2, shapes).count("winograd") == 3


@pytest.mark.usefixtures("machine")
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("left", "right"),
    [((301, 1000), (1000, 139)), ((7, 40000), (40000, 21)), ((6, 5, 33, 65), (5, 65, 47)), ((1, 700), (700, 1031))],
)
def test_products_in_several_blocks_and_parts(torch, left, right, dtype):
    assert "product" in check(torch, lambda f, a, b: a @ b, [left, right], dtype=dtype)


@pytest.mark.usefixtures("machine")
@pytest.mark.parametrize(("stride", "kernel"), [(1, 3), (2, 5)])
def test_depthwise_convolution_has_its_own_tile(torch, stride, kernel):
    shapes = [(3, 83, 31, 29), (83, 1, kernel, kernel)]
    assert "depthwise" in check(torch, lambda f, x, w: f.conv2d(x, w, None, stride, 1, 1, 83), shapes)


@pytest.mark.usefixtures("machine")
@pytest.mark.parametrize(
    ("size", "groups", "kernel", "stride"), [(2, 37, 3, 1), (2, 24, 1, 2), (4, 21, 3, 2), (8, 9, 3, 1)]
)
def test_small_groups_share_a_vector(torch, size, groups, kernel, stride):
    shapes = [(2, size * groups, 9, 11), (size * groups, size, kernel, kernel)]
    kernels = check(torch, lambda f, x, w: f.conv2d(x, w, None, stride, kernel // 2, 1, groups), shapes)
    assert ("depthwise" in kernels) == (size < devices.host_machine().formula_lanes)


def test_a_nan_stays_in_its_group():
    tape, x = tg.Tape(), np.ones((1, 6, 6, 64), np.float32)
    x[..., 5] = np.nan
    with tape.record("main"):
        weight = tape.state("w", np.ones((64, 2, 3, 3), np.float32))
        tape.output("y", tg.conv2d(tape.input("x", x.shape), weight, groups=32, layout="NHWC"))
    with tg.Session(tape, "cpu") as session:
        y = session.run("main", {"x": x})["y"]
    np.testing.assert_array_equal(y, np.broadcast_to(np.where(np.arange(64) // 2 == 2, np.nan, 18), y.shape))


@pytest.mark.usefixtures("machine")
@pytest.mark.parametrize(("channels", "filters", "groups"), [(3, 3, 1), (9, 2, 1), (12, 6, 3)])
def test_few_channels_in_a_wide_image(torch, channels, filters, groups):
    shapes = [(2, channels, 20, 75), (filters, channels // groups, 5, 7)]
    check(torch, lambda f, x, w: f.conv2d(x, w, None, 1, (2, 5), (1, 2), groups), shapes)


@pytest.mark.parametrize("seed", range(int(os.environ.get("TAPEGRAPH_TEST_GEOMETRIES", 24))))
def test_random_convolutions_of_many_channels(torch, monkeypatch, seed):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(devices, "host_machine", lambda: MACHINES[seed % len(MACHINES)])
    groups = int(rng.choice([1, 1, 1, 3, 24]))
    channels, filters = (groups * int(rng.choice([1, 2, 3] if groups > 3 else [1, 3, 8, 19, 70])) for _ in range(2))
    if seed % 5 == 4:
        channels = filters = groups * int(rng.choice([2, 4, 8]))
    kernel, stride, dilation = (rng.choice(each, 2).tolist() for each in ([1, 2, 3, 3, 9], [1, 1, 2, 3], [1, 1, 2]))
    padding = rng.integers(5, size=2).tolist()
    smallest = [
        max(1, (taps - 1) * gap + 1 - 2 * pad) for taps, gap, pad in zip(kernel, dilation, padding, strict=True)
    ]
    image = [int(rng.choice([1, 5])), channels, *(size + int(rng.choice([0, 3, 30])) for size in smallest)]

    def convolve(f, x, w):
        return f.conv2d(x, w, None, stride, padding, dilation, groups)

    dtype = "float64" if seed % 4 == 3 else "float32"
    check(torch, convolve, [image, (filters, channels // groups, *kernel)], int(rng.integers(1, 17)), dtype)


def test_padding_takes_no_copy_of_the_image():
    tape = tg.Tape()
    weight = tape.parameter("w", np.ones((32, 32, 5, 5), np.float32))
    with tape.record("main"):
        tape.output("y", tg.conv2d(tape.input("x", (1, 64, 64, 32)), weight, padding=2, layout="NHWC"))
    assert tg.cost(tape, "main").temporary_bytes == 2 * 64 * 64 * 32 * 4


@pytest.mark.usefixtures("machine")
@pytest.mark.parametrize("axes", [(0,), (2,), (0, 2), (0, 1), (0, 1, 2)])
@pytest.mark.parametrize("shape", [(700, 3, 1300), (3, 40000, 5)])
def test_long_sums(torch, shape, axes):
    assert "reduce" in check(torch, lambda f, x: (x * x).sum(axes), [shape])


def test_a_sum_of_many_equal_numbers_keeps_its_digits():
    tape, count = tg.Tape(), 30_000_000
    with tape.record("main"):
        tape.output("total", tape.input("x", (count,)).sum())
    with tg.Session(tape, "cpu") as session:
        total = session.run("main", {"x": np.full(count, 0.1, np.float32)})["total"]
    assert total == pytest.approx(count * float(np.float32(0.1)), rel=1e-5)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("shape", [(3, 67, 131), (2, 8, 8), (70, 9, 515), (5, 3, 1301), (2, 2, 64), (1, 4, 70001)])
def test_transposing_copies(torch, shape, dtype):
    check(torch, lambda f, x: x.permute(0, 2, 1), [shape], dtype=dtype)


@pytest.mark.usefixtures("machine")
def test_every_convolution_of_a_resnet_at_batch_1_has_work_for_sixteen_cores():
    data = data_of(record(Work("ResNet-18", 1)))
    plan = make_plan(data, data.programs["step"], {"batch": 1}, choose_target("cpu", 16))
    convolutions = [step for step in plan.steps if step.kernel in ("product", "winograd")][:-1]
    assert [step.threads for step in convolutions] == [16] * 20


@pytest.mark.parametrize("seed", range(int(os.environ.get("TAPEGRAPH_TEST_GEOMETRIES", 24))))
def test_random_layouts_of_maps_sums_and_products(torch, monkeypatch, seed):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(devices, "host_machine", lambda: MACHINES[seed % len(MACHINES)])
    shape = rng.choice([1, 2, 7, 8, 17, 33, 70, 131], 4)
    while shape.prod() > 400_000:
        shape[rng.integers(4)] = 3
    depth, step = int(rng.choice([1, 5, 64, 500])), int(rng.integers(1, 3))
    # Two factors and an addend, each broadcast along some axes and stored in an order of its own.
    logical = [[*shape[:2], shape[2], depth], [*shape[:2], depth, shape[3]], list(shape)]
    for sizes, free in zip(logical, (2, 2, 4), strict=True):
        sizes[:free] = [1 if rng.random() < 0.25 else size for size in sizes[:free]]
    orders = [rng.permutation(4).tolist() for _ in range(4)]
    summed = tuple(np.flatnonzero(rng.random(4) < 0.25).tolist())

    def graph(f, *stored):
        a, b, c = (x.permute(*np.argsort(order).tolist()) for x, order in zip(stored, orders, strict=False))
        y = ((a @ b + c) * c)[..., ::step].permute(*orders[3])
        return (y * y).sum(summed) if summed else y

    shapes = [[int(sizes[axis]) for axis in order] for sizes, order in zip(logical, orders, strict=False)]
    check(torch, graph, shapes, int(rng.integers(1, 17)), "float64" if seed % 4 == 3 else "float32")


def test_a_plain_epilogue_with_so_many_operands_that_it_takes_a_pass_of_its_own(monkeypatch):
    monkeypatch.setattr(devices, "host_machine", lambda: Machine(16, frozenset({"neon"})))
    rng, tape = np.random.default_rng(0), tg.Tape()
    shapes = {"a": (300, 64), "b": (64, 17), "c": (300, 17), "d": (300, 17)}
    inputs = {name: np.float32(rng.integers(-3, 4, shape)) for name, shape in shapes.items()}

    def results(a, b, c, d):
        y = a @ b + c
        return {"y": y, "scaled": y * d, "both": y * d + c}

    with tape.record("main"):
        for name, result in results(*map(tape.input, shapes, shapes.values())).items():
            tape.output(name, result)
    data, target = data_of(tape), choose_target("cpu", 2)
    assert make_plan(data, data.programs["main"], {}, target).steps[-1].kernel == "unpack"
    for _, returned in replay_poisoned(tape, [Run("main", inputs, {})], target):
        for name, expected in results(**inputs).items():
            np.testing.assert_array_equal(returned[name], expected)


def test_small_groups_of_one_padded_pixel(torch):
    check(torch, lambda f, x, w: f.conv2d(x, w, None, (1, 3), 4, 1, 3), [(1, 6, 1, 1), (6, 2, 3, 3)])


def test_a_large_product_that_ends_in_a_comparison():
    rng, tape = np.random.default_rng(0), tg.Tape()
    a, b = (np.float32(rng.integers(-3, 4, shape)) for shape in ((100, 8), (8, 96)))
    with tape.record("main"):
        tape.output("y", tape.input("a", a.shape) @ tape.input("b", b.shape) > 0)
    for _, returned in replay_poisoned(tape, [Run("main", {"a": a, "b": b}, {})], choose_target("cpu", 2)):
        np.testing.assert_array_equal(returned["y"], a @ b > 0)


def test_padding_of_a_wide_image_whose_taps_lie_far_apart(torch):
    """A row of taps that lies in the padding is read from a block of zeros, which it must not outgrow."""
    check(torch, lambda f, x, w: f.conv2d(x, w, None, 1, (1, 0), 1, 3000), [(1, 3000, 2, 380), (3000, 1, 3, 1)])
