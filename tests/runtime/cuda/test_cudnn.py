"""Convolutions through cuDNN. The threshold is lowered, so that small ones go there."""

import json

import numpy as np
import pytest

import tapegraph as tg
from benchmarks.on_gpu import checks, races
from tapegraph.runtime import devices
from tapegraph.runtime.cuda.planning import cudnn as planning
from tapegraph.self_test.trials import TRIALS
from tapegraph.session import executor_of
from tests.cli.conftest import cli  # noqa: F401  A fixture.
from tests.emulated import cudnn
from tests.emulated.cudnn import Engine
from tests.runtime.cuda.convolutions import CASES, Case, check_fine_tuning, cudnn_steps, fine_tuned, plan_of
from tests.runtime.cuda.harness import classifier, examples
from tests.support import relative_error

# ruff: noqa: F811 - the tests name the imported fixture.

pytestmark = pytest.mark.filterwarnings("error:cuDNN")
PLAIN = CASES["plain"]
THEIRS, OURS = ["cudnn_conv", "cudnn_conv_input", "cudnn_conv_weight"], ["conv", "conv_input", "conv_weight"]


@pytest.fixture(autouse=True)
def _low_threshold(monkeypatch):
    monkeypatch.setattr(planning, "CUDNN_WORK", 1)


@pytest.fixture
def library(stand_in, monkeypatch):
    monkeypatch.setattr(devices, "has_cudnn", lambda: True)
    for name, value in (("engines", [Engine()]), ("failing", {}), ("ran", [])):
        monkeypatch.setattr(stand_in.cudnn, name, value)
    return stand_in.cudnn


@pytest.fixture
def gpu_with_cudnn(request):
    """The real ones if there is a GPU, else the stand-ins."""
    if devices.cuda_problem() is not None:
        request.getfixturevalue("library")
    elif not devices.has_cudnn():
        pytest.skip("cuDNN is not installed")
    return "cuda"


def convolution_kernels(session, program="main", shapes=()):
    executor = executor_of(session)
    _, replay = executor.prepare(executor.snapshot().program(program), shapes)
    return sorted(name for name in replay.kernel_names() if name in THEIRS + OURS)


def run(case=PLAIN, **settings):
    """Checks two runs against the reference device, and returns the names of the convolutions' kernels."""
    with tg.Session(case.record(), "reference") as reference, tg.Session(case.record(), "cuda", **settings) as session:
        expected = reference.run("main")
        for _ in range(2):
            for name, found in session.run("main").items():
                assert relative_error(found, expected[name]) < 1e-6
        return convolution_kernels(session)


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_all_three_passes_agree_with_pytorch(gpu_with_cudnn, torch, case):
    x, w = (torch.from_numpy(each).double().requires_grad_() for each in case.operands())
    y = getattr(torch.nn.functional, case.function)(x, w, **case.settings)
    y.backward(y.detach())
    with tg.Session(case.record(), gpu_with_cudnn) as session:
        found = session.run("main")
        assert convolution_kernels(session) == THEIRS
    for name, expected in (("y", y.detach()), ("dx", x.grad), ("dw", w.grad)):
        assert relative_error(found[name], expected.numpy()) < 1e-6


def test_training_follows_the_reference_and_repeats_bit_for_bit(gpu_with_cudnn):
    def losses(device):
        with tg.Session(classifier(), device) as session:
            batches = [examples(batch, seed) for seed, batch in enumerate([8, 8, 3, 20, 8])]
            return [float(results["loss"]) for results in executor_of(session).run_each("train", batches)]

    first, second = losses(gpu_with_cudnn), losses(gpu_with_cudnn)
    np.testing.assert_allclose(first, losses("reference"), rtol=1e-5)
    assert first == second


@pytest.mark.parametrize("taps", [1, 3], ids=["read in place", "packed once"])
def test_the_trial_spares_the_weights_and_a_written_one_shows(gpu_with_cudnn, torch, taps):
    """The image is a slice, which needs a dense copy, and the result has an epilogue."""
    x, w = Case("conv2d", (2, 6, 7, 4), (8, 4, taps, taps), {}).operands()
    tape = tg.Tape()
    weight = tape.parameter("w", w)
    with tape.record("main"):
        image = tape.input("x", ("batch", *x.shape[1:])).permute(0, 3, 1, 2)
        tape.output("y", tg.relu(tg.conv2d(image[..., 1:6], weight)))
    with tg.Session(tape, gpu_with_cudnn) as session:
        for batch, scale in ((2, 1), (1, 1), (2, -2)):
            if scale != 1:
                session.write("w", scale * w)
            image = torch.from_numpy(x[:batch]).permute(0, 3, 1, 2)[..., 1:6]
            expected = torch.conv2d(image, torch.from_numpy(scale * w)).relu().numpy()
            assert relative_error(session.run("main", {"x": x[:batch]})["y"], expected) < 1e-6
        assert convolution_kernels(session, shapes=[x.shape]) == ["cudnn_conv"]


def test_a_tensor_may_be_convolved_with_itself(gpu_with_cudnn):
    x = np.random.default_rng(0).standard_normal((5, 3, 4, 4), np.float32)
    tape = tg.Tape()
    with tape.record("main"):
        image = tape.input("x", x.shape).permute(0, 3, 1, 2)
        tape.output("y", tg.conv2d(image, image))
    with tg.Session(tape, gpu_with_cudnn) as session:
        assert relative_error(session.run("main", {"x": x})["y"][..., 0, 0], np.einsum("nhwc,khwc->nk", x, x)) < 1e-6
        assert convolution_kernels(session, shapes=[x.shape]) == ["cudnn_conv"]


def test_a_plan_is_tried_once_a_session_and_then_runs_in_the_graph(library, stand_in):
    with tg.Session(PLAIN.record(), "cuda") as session:
        session.run("main")
        # Outside a capture, in the trial's graph, and in the run's.
        assert sorted(role for role, _ in library.ran) == sorted("xwy" * 3)
        executor_of(session).release_arena()
        session.run("main")
        assert len(library.ran) == 9 + 6
        library.failing["cudnnBackendExecute"] = cudnn.INTERNAL_ERROR
        stand_in.calls.clear()
        session.run("main")
        assert (len(library.ran), stand_in.calls["cuGraphLaunch"]) == (9 + 6 + 3, 1)


@pytest.mark.parametrize(
    ("settings", "chosen"), [({}, 1002), ({"allow_tf32": True}, 1001), ({"precision": "bfloat16"}, 1001)]
)
def test_the_first_engine_that_is_deterministic_and_precise_enough_is_taken(library, settings, chosen):
    barred = cudnn.NONDETERMINISTIC, cudnn.DOWN_CONVERTS, cudnn.REDUCED_PRECISION, cudnn.FFT, cudnn.WINOGRAD, 31
    library.engines = [Engine((*others, note)) for note in barred for others in ((), (cudnn.TENSOR_CORE,))]
    library.engines += [Engine(status=cudnn.NOT_SUPPORTED), Engine(status=cudnn.INTERNAL_ERROR)]
    library.engines += [Engine((cudnn.TENSOR_CORE,), 1001), Engine((cudnn.STRICT_NAN,), 1002), Engine((), 1003)]
    assert run(**settings) == THEIRS
    assert {engine.workspace for _, engine in library.ran} == {chosen}


def test_an_engine_that_lacks_room_gives_way_only_to_its_like(library):
    library.engines = [Engine(workspace=5 << 20), Engine((cudnn.STRICT_NAN,))]
    assert (run(), library.ran) == (OURS, [])
    library.engines.append(Engine(workspace=4 << 20))
    assert run() == THEIRS
    assert {engine for _, engine in library.ran} == {library.engines[-1]}


def test_an_engine_that_takes_all_its_room_overwrites_nothing(library):
    """A weight that is read in place has its stand-in for the trial in the workspace too."""
    library.engines = [Engine(workspace=(4 << 20) + extra) for extra in range(4096, -1024, -64)]
    assert run(CASES["pointwise"]) == THEIRS
    assert library.engines[0] not in {engine for _, engine in library.ran}


def test_the_workspace_overlaps_nothing_that_steps_keep_alive_to_share_a_launch(library):
    plan = plan_of(fine_tuned())
    passes = [group[0] for group in plan.launches if plan.steps[group[0]] in cudnn_steps(plan) and len(group) == 1]
    assert len(passes) == len(cudnn_steps(plan)) == 6
    assert any(len(group) > 1 and group[0] > passes[-1] for group in plan.launches)
    library.engines = [Engine(workspace=4 << 20)]
    check_fine_tuning("cuda")
    assert {role for role, _ in library.ran} == set("xwy")


def test_our_kernels_take_its_packed_weights_as_they_are(library):
    kernels = {launch.kernel for step in cudnn_steps(plan_of(fine_tuned())) for launch in step.fallback}
    assert kernels == {*OURS, "conv_weight_sum"}
    library.engines = []
    check_fine_tuning("cuda")


def test_every_window_may_lie_in_the_padding(gpu_with_cudnn):
    """Our own kernel for the image's gradient then reads nothing."""
    tape, x = tg.Tape(), np.ones((2, 4, 1, 1), np.float32)
    with tape.record("main"):
        image = tape.input("x", x.shape, requires_grad=True)
        y = tg.conv2d(image, tape.input("w", x.shape), stride=2, padding=1)
        y.backward(y.detach() + 1)
        tape.output("dx", image.grad)
    assert "cudnn_conv_input" in [step.kernel for step in plan_of(tape).steps]
    with tg.Session(tape, gpu_with_cudnn) as session:
        np.testing.assert_array_equal(session.run("main", {"x": x, "w": x})["dx"], 0 * x)


def test_without_an_engine_our_kernels_run_and_nothing_is_said(library):
    library.engines = []
    assert run() == OURS
    library.engines, library.failing["cudnnBackendFinalize"] = [Engine()], cudnn.NOT_SUPPORTED + 2
    assert run() == OURS


@pytest.mark.parametrize(
    ("engine", "reason"),
    [
        (Engine(error=1), "cudnn_conv differs from ours in 672 of 672 cells"),
        (Engine(error=np.nan), "differs from ours"),
        (Engine(rounds=True), "differs from ours"),
    ],
    ids=["wrong", "NaN", "TF32 unasked"],
)
def test_a_differing_library_is_dropped_with_one_warning(library, engine, reason):
    library.engines = [engine]
    with pytest.warns(UserWarning, match=f"cuDNN failed.*{reason}") as warned:
        assert run() == OURS
    assert (len(warned), len(library.ran)) == (1, 2)


def test_tf32_s_rounding_passes_the_trial_where_it_is_allowed(library):
    library.engines = [Engine((cudnn.TENSOR_CORE,), rounds=True)]
    with tg.Session(PLAIN.record(), "cuda", allow_tf32=True) as session:
        assert convolution_kernels(session) == THEIRS


def test_a_library_that_leaves_the_captured_result_unwritten_is_dropped(library, stand_in, monkeypatch):
    """As one would that put its work on another stream. The call before the capture has left the right result."""
    invoke = library.invoke

    def skip_in_captures(method, arguments):
        capturing = any(getattr(value, "captured", None) is not None for value, _ in stand_in.objects.values())
        return 0 if capturing else invoke(method, arguments)

    monkeypatch.setattr(library, "invoke", skip_in_captures)
    with pytest.warns(UserWarning, match="cuDNN failed.*differs from ours"):
        assert run() == OURS


@pytest.mark.parametrize(
    "function",
    ["Create", "SetStream"]
    + [f"Backend{name}" for name in ("CreateDescriptor", "SetAttribute", "Finalize", "GetAttribute", "Execute")],
)
def test_a_failing_library_is_dropped_with_one_warning(library, monkeypatch, function):
    from tapegraph.runtime.cuda.driver.context import context_of

    monkeypatch.setitem(context_of(0).idle_handles, "cuDNN", [])
    library.failing[f"cudnn{function}"] = cudnn.INTERNAL_ERROR
    with pytest.warns(UserWarning, match=f"cuDNN failed.*cudnn{function} gave status 4000 the test asked") as warned:
        assert run() == OURS
    assert (len(warned), library.ran, library.descriptors) == (1, [], {})


def test_failing_in_later_captures_costs_one_warning_and_no_step(library):
    """Two runs in flight need a second graph. Both plans have passed their trials by then."""
    batches = [examples(batch, seed) for seed, batch in enumerate([8, 3, 8, 8, 3, 3, 5])]
    with tg.Session(classifier(), "reference") as session:
        expected = [session.run("train", inputs)["loss"] for inputs in batches]
    with tg.Session(classifier(), "cuda") as session:
        losses = [session.run("train", inputs)["loss"] for inputs in batches[:2]]
        library.failing["cudnnBackendExecute"] = cudnn.EXECUTION_FAILED
        with pytest.warns(UserWarning, match="cuDNN failed.*status 5000") as warned:
            losses += [results["loss"] for results in executor_of(session).run_each("train", batches[2:])]
    assert len(warned) == 1
    np.testing.assert_allclose(losses, expected, rtol=1e-5)


def test_falling_back_in_a_later_capture_allocates_nothing(library, stand_in):
    with tg.Session(classifier(), "cuda") as session:
        session.run("train", examples(8))
        library.failing["cudnnBackendExecute"], before = cudnn.EXECUTION_FAILED, stand_in.calls["cuMemAlloc"]
        with pytest.warns(UserWarning, match="cuDNN failed"):
            list(executor_of(session).run_each("train", [examples(8)] * 2))
        assert stand_in.calls["cuMemAlloc"] == before


def test_an_installed_library_that_does_not_load_costs_one_warning(library, monkeypatch):
    from cuda import pathfinder

    def load(name, load=pathfinder.load_nvidia_dynamic_lib):
        if name == "cudnn":
            raise pathfinder.DynamicLibNotFoundError("no libcudnn.so.9")
        return load(name)

    monkeypatch.setattr(pathfinder, "load_nvidia_dynamic_lib", load)
    with pytest.warns(UserWarning, match="cuDNN failed.*no libcudnn.so.9") as warned:
        assert run() == OURS
    assert len(warned) == 1


def test_when_it_is_off_or_not_installed_it_is_not_called_and_nothing_is_said(library, monkeypatch):
    library.failing["cudnnSetStream"] = cudnn.INTERNAL_ERROR
    assert run(allow_cudnn=False) == OURS
    monkeypatch.setattr(devices, "has_cudnn", lambda: False)
    assert run() == OURS


def test_sessions_pass_their_handles_on_and_keep_no_descriptor(library, stand_in):
    run()
    before = set(stand_in.objects)
    assert run() == THEIRS
    assert (set(stand_in.objects), library.descriptors) == (before, {})


def test_a_session_allocates_what_the_report_says_even_during_the_trial(library, stand_in, monkeypatch):
    tape, invoke, held = PLAIN.record(), stand_in.invoke, []

    def invoke_and_count(method, arguments):
        status = invoke(method, arguments)
        held.append(sum(region.array.nbytes for region in stand_in.regions(0)))
        return status

    report = tg.cost(tape, "main", device="cuda")
    before = sum(region.array.nbytes for region in stand_in.regions(0))
    monkeypatch.setattr(stand_in, "invoke", invoke_and_count)
    assert run(memory_limit=report.memory.session_bytes) == THEIRS
    assert max(held) - before == report.memory.session_bytes
    assert run(memory_limit=report.memory.session_bytes // 2) == OURS


@pytest.mark.parametrize(("engines", "names"), [([Engine()], THEIRS), ([], OURS)])
def test_a_measurement_names_what_ran_and_counts_no_workspace_as_traffic(library, quick_measurements, engines, names):
    library.engines = engines
    kernels = tg.cost(PLAIN.record(), "main", device="cuda", measure=True).measured.kernels
    passes = [kernel for kernel in kernels if "conv" in kernel.kernel]
    assert sorted(kernel.kernel for kernel in passes) == names
    assert [kernel.bytes for kernel in passes] == [4 * (2 * 4 * 7 * 6 + 8 * 4 * 3 * 3 + 2 * 8 * 7 * 6)] * 3


def test_the_check_reports_the_version_and_fails_on_a_wrong_library(library, cli, monkeypatch):
    monkeypatch.setattr(
        "tapegraph.cli.commands.devices.TRIALS", [each for each in TRIALS if each.name == "convolution"]
    )
    lines = cli("devices", "--check").stdout.splitlines()
    assert lines[-1].split()[:2] == ["cuda:0", "ok"]
    assert "cudnn_conv" in lines[-1]
    assert any(line.startswith("nvidia-cudnn-cu13 ") for line in lines)
    library.engines = [Engine(error=1)]
    assert "cuDNN failed" in cli("devices", "--check", status=1).stdout.splitlines()[-1]


def test_the_benchmark_saves_the_device_s_description(library):
    *_, last = checks.self_test(tiny=True)
    assert json.loads(last["cudnn_device"]) == {"deviceName": "Emulated GPU"}


def test_the_benchmark_races_with_and_without_it(library, torch):
    found = {}
    for finding in races.race(races.Race(races.Work("LeNet-5", 1, "Adam"), {}), "cpu", 0, 1):
        found |= finding
        if "launches_without_cudnn" in found:
            break
    seconds, losses = found["seconds"], found["losses"]
    assert found["speed_up"] == {races.WITHOUT_CUDNN: seconds[races.WITHOUT_CUDNN] / seconds["tapegraph"]}
    assert losses["tapegraph"] == pytest.approx(losses[races.WITHOUT_CUDNN], rel=1e-5)
    assert set(THEIRS) < {launch["kernel"] for launch in found["launches"]}
    assert set(OURS) < {name for launch in found["launches_without_cudnn"] for name in launch["kernel"].split()}
