"""What a session asks of the driver, and what it does when the driver says no."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tapegraph as tg
from tapegraph.runtime.cache import cache_folder
from tapegraph.runtime.cuda import probe
from tapegraph.runtime.cuda.specs import MAX_KERNEL_COPY_BYTES
from tapegraph.runtime.devices import choose_target, cuda_devices, cuda_problem
from tapegraph.session import executor_of
from tapegraph.tape import data_of
from tests.emulated import plugged_in
from tests.emulated.state import LAUNCH_OUT_OF_RESOURCES, OUT_OF_MEMORY, Gpu
from tests.runtime.cuda.harness import classifier, examples


def losses(session, batches):
    return [float(session.run("train", inputs)["loss"]) for inputs in batches]


def holdings(driver):
    """Modules and the libraries' handles stay, for later sessions."""
    objects = [value for value, _ in driver.objects.values() if type(value).__name__ not in ("Module", "Handle")]
    return len(objects), len(driver.device_memory), len(driver.pinned_memory)


def test_training_follows_the_reference_and_repeats_bit_for_bit(cuda):
    batches = [examples(batch, seed) for seed, batch in enumerate([8, 8, 3, 1, 20, 8])]
    expected, first, second = (
        losses(tg.Session(classifier(), device), batches) for device in ("reference", cuda, cuda)
    )
    np.testing.assert_allclose(first, expected, rtol=1e-5)
    assert first == second


def test_a_replay_is_one_graph_launch_and_the_optimizer_one_kernel(stand_in):
    with tg.Session(classifier(), "cuda") as session:
        session.run("train", examples(8))
        stand_in.calls.clear()
        stand_in.launched.clear()
        session.run("train", examples(8))
        calls = {name: count for name, count in stand_in.calls.items() if not name.startswith("cuCtx")}
        plan, _ = executor_of(session).prepare(data_of(classifier()).programs["train"], [(8, 1, 6, 6), (8,)])
    assert calls == {"cuGraphLaunch": 1, "cuEventRecord": 1, "cuEventSynchronize": 1}
    assert (stand_in.launched[-2], len(plan.launches[-1])) == ("tapegraph_joined", 6)
    assert stand_in.launched.count("tapegraph_copy") == 2
    assert len(stand_in.launched) == len(plan.launches) + 2


@pytest.mark.parametrize("count", [1, 15, 16, 17, 4096 + 7, MAX_KERNEL_COPY_BYTES, MAX_KERNEL_COPY_BYTES + 1])
def test_inputs_and_results_of_any_size_cross_whole(cuda, count):
    rng, tape = np.random.default_rng(0), tg.Tape()
    inputs = {name: rng.random(size) < 0.5 for name, size in (("a", 3), ("b", count), ("c", 33))}
    with tape.record("main"):
        for name, value in inputs.items():
            tape.output(f"not {name}", ~tape.input(name, value.shape, "bool"))
    with tg.Session(tape, cuda) as session:
        found = session.run("main", inputs)
    for name, value in inputs.items():
        np.testing.assert_array_equal(found[f"not {name}"], ~value)


def test_updates_that_depend_on_each_other_are_not_joined(cuda):
    tape = tg.Tape()
    a, b, c, d = (tape.state(name, np.full(600, value, np.float32)) for value, name in enumerate("abcd", 1))
    with tape.record("shift"):
        for target, source in ((a, b), (b, c), (d, a)):
            target.copy_(source * 10)
    with tg.Session(tape, cuda) as session:
        session.run("shift")
        assert [set(session.read(name)) for name in "abcd"] == [{20}, {30}, {3}, {200}]


def test_a_session_works_from_any_thread(cuda):
    expected = losses(tg.Session(classifier(), cuda), [examples(4)] * 4)
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(4) as others:
        session = first.submit(tg.Session, classifier(), cuda).result()
        found = [loss for (loss,) in others.map(lambda _: losses(session, [examples(4)]), range(4))]
        assert sorted(found) == sorted(expected)
        others.submit(session.close).result()


def test_the_second_gpu_is_used_and_the_caller_s_context_stays_current(stand_in):
    stand_in.gpus = [Gpu(), Gpu("Other", (8, 6), 2**30)]
    assert cuda_devices()[1] == "cuda:1  Other, 1.0 GiB, compute capability 8.6"
    tape = tg.Tape()
    with tape.record("main"):
        tape.output("y", tape.input("x", (2,)) + 1)
    stand_in.contexts.append(1)
    try:
        with tg.Session(tape, "cuda:1") as session:
            assert list(session.run("main", {"x": [1, 2]})["y"]) == [2, 3]
            assert len(stand_in.regions(1)) == 1
        assert stand_in.contexts == [1]
    finally:
        stand_in.contexts.clear()


def test_closing_gives_everything_back(stand_in):
    before = holdings(stand_in)
    with tg.Session(classifier(), "cuda") as session:
        losses(session, [examples(2), examples(9)])
        list(executor_of(session).run_each("train", [examples(9)] * 3))
        assert holdings(stand_in) > before
    assert holdings(stand_in) == before


def test_a_plan_that_cannot_fit_is_refused_and_the_session_goes_on(stand_in):
    stand_in.gpus = [Gpu(memory_bytes=sum(region.array.nbytes for region in stand_in.regions(0)) + 100_000)]
    with tg.Session(classifier(), "cuda") as session:
        needed = tg.cost(classifier(), "train", batch=1000, device="cuda").to_dict()["temporary_bytes"]
        with pytest.raises(tg.DeviceError, match=rf"{needed:,} bytes are needed.* 9\d,\d+ of .* free.*smaller batch"):
            session.run("train", examples(1000))
        assert session.read("step") == 0
        assert losses(session, [examples(4)]) == losses(tg.Session(classifier(), "cuda"), [examples(4)])


@pytest.mark.parametrize(
    ("function", "status", "message"),
    [
        ("cuMemHostAlloc", OUT_OF_MEMORY, "page-locked"),
        ("cuLaunchKernel", LAUNCH_OUT_OF_RESOURCES, "cuLaunchKernel gave CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES"),
        ("cuGraphInstantiateWithFlags", OUT_OF_MEMORY, "smaller batch"),
    ],
)
def test_a_failure_while_binding_leaks_nothing(stand_in, monkeypatch, function, status, message):
    before = holdings(stand_in)
    with tg.Session(classifier(), "cuda") as session:
        with monkeypatch.context() as patch:
            patch.setitem(stand_in.failing, function, status)
            with pytest.raises(tg.DeviceError, match=message):
                session.run("train", examples(4))
        assert losses(session, [examples(4)])[0] > 0
    assert holdings(stand_in) == before


def test_a_kernel_that_faults_closes_the_session(stand_in):
    session = tg.Session(classifier(), "cuda")
    session.run("train", examples(4))
    del stand_in.device_memory[executor_of(session).pool.blocks["0.weight"].address]
    with pytest.raises(tg.DeviceError, match=r"ILLEGAL_ADDRESS.*Restart the process"):
        session.run("train", examples(4))
    with pytest.raises(tg.TapeError, match="closed"):
        session.read("step")


@pytest.mark.parametrize(
    ("attribute", "value", "message"),
    [
        ("version", 12_040, r"CUDA 12\.4, but 13\.0 is needed: install driver 580"),
        ("gpus", [], "finds no GPU"),
        ("gpus", [Gpu(capability=(7, 0))], r"capability 7\.0 is too old"),
    ],
)
def test_an_unusable_gpu_is_explained_and_auto_passes_it_over(stand_in, monkeypatch, attribute, value, message):
    with monkeypatch.context() as patch:
        patch.setattr(stand_in, attribute, value)
        with pytest.raises(tg.DeviceError, match=message) as error:
            tg.Session(tg.Tape(), "cuda")
        assert cuda_problem() == str(error.value)
        assert choose_target("auto").backend == "cpu"
    assert choose_target("auto").backend == "cuda"


def test_a_missing_ordinal_or_package_is_named(stand_in, monkeypatch):
    with pytest.raises(tg.DeviceError, match="there is no cuda:3: the driver finds 1"):
        tg.Session(tg.Tape(), "cuda:3")
    monkeypatch.setattr(probe, "find_spec", lambda name: None)
    with pytest.raises(tg.DeviceError, match=r"not installed: pip install 'tapegraph\[cuda\]'"):
        tg.Session(tg.Tape(), "cuda")


def test_without_a_driver_auto_imports_nothing_of_cuda(stand_in):
    code = (
        "import sys; from tapegraph.runtime.devices import choose_target, cuda_problem\n"
        "print(choose_target('auto').name, {'cuda', 'numba'} & set(sys.modules), cuda_problem())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).startswith("cpu set() no NVIDIA driver")


def test_the_stand_in_leaves_no_gpu_behind(stand_in):
    stand_in.gpus = []
    with plugged_in():
        assert cuda_problem() is None
    assert cuda_devices() == []


def test_a_driver_too_old_for_the_cuda_packages_is_explained(stand_in, tmp_path):
    source = "int cuDriverGetVersion(int *version) { *version = 11040; return 0; }"
    subprocess.run(["cc", "-xc", "-", "-shared", "-o", tmp_path / "libcuda.so.1"], input=source, text=True, check=True)
    code = "import tapegraph as tg; print(tg.Session(tg.Tape()).device); tg.Session(tg.Tape(), 'cuda')"
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    finished = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert finished.stdout == "cpu\n"
    assert "DeviceError: the NVIDIA driver supports CUDA 11.4, but 13.0 is needed" in finished.stderr


def test_with_a_cache_folder_given_platformdirs_is_not_needed(stand_in):
    code = (
        "import sys; sys.modules['platformdirs'] = None\n"
        "import tapegraph as tg, tests.conftest\n"
        "with tests.emulated.plugged_in(): print(tg.Session(tg.Tape()).device)"
    )
    environment = os.environ | {"TAPEGRAPH_CACHE": str(cache_folder())}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment, text=True) == "cuda\n"
