"""The logic of benchmarks/gpu.py. The times that it finds on the emulator mean nothing."""

import json
import os
import subprocess
import sys
import weakref
from unittest.mock import MagicMock

import numpy as np
import pytest

import tapegraph as tg
from benchmarks import contenders, gpu
from benchmarks.jobs import Part
from benchmarks.on_gpu import checks, host, races
from tapegraph.runtime.cache import cache_folder

BARE_HOST = """
import runpy, sys
sys.modules["platformdirs"] = None
runpy.run_module("tests.emulated", run_name="__main__")
"""
JOBS = """
import json, multiprocessing, os, signal, sys
from pathlib import Path
from benchmarks import gpu
from benchmarks.jobs import Part

def after_a_finding(then):
    def job():
        yield {"found": 1}
        then()
    return job

def starts_a_process():
    child = multiprocessing.Process(target=int)
    child.start()
    child.join()

def hangs_once():
    if not Path(sys.argv[1], "tried").exists():
        Path(sys.argv[1], "tried").touch()
        signal.pause()

def wrong_kernel(working):
    def job():
        yield {"working": working}
        raise ValueError
    return job

parts = eval(sys.argv[2])
gpu.run({title: Part(1, jobs) for title, jobs in parts.items()}, float(sys.argv[3]), Path(sys.argv[1], "gpu.json"))
"""

forks = pytest.mark.skipif(sys.platform != "linux", reason="it forks")


@pytest.fixture
def pytorch(torch):
    from benchmarks.on_gpu import pytorch

    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # Its threads spin, which takes minutes if other tests hold the cores.
    yield pytorch
    torch.set_num_threads(threads)


def benchmark(tmp_path, *options, launcher=()):
    output, environment = tmp_path / "new" / "gpu.json", os.environ | {"TAPEGRAPH_CACHE": str(cache_folder())}
    command = [sys.executable, *launcher, "benchmarks/gpu.py", "--tiny", "-o", output, *options]
    return subprocess.run(command, env=environment, check=False).returncode, json.loads(output.read_text())


def outcomes_of(tmp_path, parts, seconds=600):
    subprocess.run([sys.executable, "-c", JOBS, tmp_path, parts, str(seconds)], check=True)
    report = json.loads((tmp_path / "gpu.json").read_text())
    return {name: outcome for part in report.values() for name, outcome in part.items()}


def statuses(outcomes):
    return [outcome["status"] for outcome in outcomes.values()]


def test_on_a_bare_host_it_checks_the_device_and_times_equal_work(stand_in, torch, tmp_path):
    status, report = benchmark(tmp_path, launcher=("-c", BARE_HOST))
    assert list(report) == ["device", "races", "kernels", "conformance"]
    assert [each for part in report.values() for each in statuses(part)] == ["passed"] * 8
    assert status == 0

    device = report["device"]["self-test"]
    assert device["working"] == {"copy": "copy", "element-wise map": "map"}
    assert device["versions"]["numpy"] == np.__version__

    race, chain = report["races"].values()
    assert chain["share"] == pytest.approx(chain["bytes_per_second"]["chain"] / chain["bytes_per_second"]["copy"])
    for peer in ("eager", "graphs"):
        assert race["speed_up"][peer] == pytest.approx(race["seconds"][peer] / race["seconds"]["tapegraph"])
        assert race["losses"]["tapegraph"] == pytest.approx(race["losses"][peer], rel=1e-5)

    assert any("ADAM_STEP" in launch["opcodes"] for launch in race["launches"])
    for launch in race["launches"]:
        resident_threads = launch["threads"] * launch["blocks_per_multiprocessor"]
        assert launch["seconds"] > 0
        assert 0 < resident_threads <= 2048
        assert 0 < resident_threads * launch["registers"] <= 65_536
        assert launch["shared_bytes"] > 0 or launch["kernel"] != "matmul"


@pytest.mark.parametrize("work", dict.fromkeys(race.work._replace(batch=2) for race in races.RACES), ids=str)
def test_pytorch_trains_alike_in_each_layout_and_after_the_warm_up(pytorch, work, tmp_path):
    weights = contenders.save_weights(work, tmp_path)
    (batch, _), steps = pytorch.place(contenders.feed(work), "cpu"), {}
    if work.model == "ResNet-18":  # It takes images of any size.
        batch["x"] = batch["x"][..., :64, :64]
    for peer in races.PEERS:
        steps |= pytorch.steps(work, weights, batch, "cpu", peer)
    losses = {name: [step() for _ in range(races.COMPARED_STEPS)] for name, step in steps.items()}
    assert len(losses) == (4 if batch["x"].ndim == 4 else 2)
    races.require_alike(losses, rounds=False)
    for name, found in losses.items():
        assert found == losses[name.replace("graphs", "eager")]


def test_in_a_race_in_bfloat16_both_sides_round(stand_in, pytorch, monkeypatch, tmp_path):
    work, found = contenders.Work("MLP", 2, "Adam"), {}
    monkeypatch.setattr(races, "median_seconds", lambda steps, seconds: dict.fromkeys(steps, 1.0))
    for finding in races.race(races.Race(work, {}, precision="bfloat16"), "cpu", 0, 1):
        found |= finding
    exact = contenders.pytorch_step(work, contenders.save_weights(work, tmp_path), 1)()
    assert list(found["losses"]) == ["tapegraph", *races.PEERS]
    for first, *_ in found["losses"].values():
        assert 1e-6 < abs(first / exact - 1) < 1e-2


@pytest.mark.parametrize("model", ["Transformer", "Embedding"])
def test_the_models_of_tokens_train_as_in_pytorch(pytorch, model, tmp_path):
    work = contenders.Work(model, 2, "Adam")
    weights = contenders.save_weights(work, tmp_path)
    theirs = contenders.pytorch_step(work, weights, 1)
    with tg.Session(contenders.record(work, weights), "reference") as session:
        for _ in range(3):
            assert session.run("step", contenders.feed(work))["result"] == pytest.approx(theirs(), rel=1e-5)


@pytest.mark.parametrize("theirs", [[2.31, 2.309, 2.308], [2.3, 2.3, 2.3], [2.3, 2.299, float("nan")]])
def test_a_race_fails_on_another_loss_or_another_update(theirs):
    with pytest.raises(AssertionError, match="for eager, but"):
        races.require_alike({"tapegraph": [2.3, 2.299, 2.298], "eager": theirs}, rounds=False)


def test_a_captured_step_keeps_alive_what_its_graph_addresses(pytorch, torch, monkeypatch):
    monkeypatch.setattr(torch, "cuda", MagicMock())
    module = torch.nn.Linear(2, 2)
    weight, replay = weakref.ref(module.weight), pytorch._captured(module.reset_parameters, None)
    del module
    assert weight() is not None
    del replay
    assert weight() is None


def test_the_first_job_fails_if_no_kernel_compiles(stand_in, monkeypatch):
    from tapegraph.runtime.cuda.driver import context

    monkeypatch.setattr(context, "_contexts", {})
    monkeypatch.setattr(context, "cubin", MagicMock(side_effect=tg.DeviceError("no libnvvm")))
    found = []
    with pytest.raises(AssertionError, match=r"2 of the trials failed.*no libnvvm"):
        found.extend(checks.self_test(tiny=True))
    assert [each["working"] for each in found if "working" in each] == [{}, {}]


def test_without_a_gpu_it_says_so_and_stops(stand_in, tmp_path):
    status, report = benchmark(tmp_path)
    assert "no NVIDIA driver" in report.pop("device")["self-test"]["error"]
    assert (status, {each for part in report.values() for each in statuses(part)}) == (1, {"not run"})


def test_without_a_gpu_the_kernel_tests_do_not_pass_on_the_emulator(stand_in, tmp_path):
    status, report = benchmark(tmp_path, "--only", "kernels")
    ((outcome,),) = (part.values() for part in report.values())
    assert status == 1
    assert "no NVIDIA driver" in outcome["error"]


def test_jobs_and_parts_are_chosen_by_name():
    parts = {"a": Part(1, {"x": int, "y": float}), "b": Part(2, {"z": str}), "c": Part(3, {"w": bool})}
    assert gpu.chosen(parts, ["b", "y"]) == {"a": Part(1, {"y": float}), "b": Part(2, {"z": str})}
    with pytest.raises(LookupError, match="no part or job is called 'v'"):
        gpu.chosen(parts, ["a", "v"])


def test_every_listed_name_is_of_one_job(monkeypatch, capsys):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(sys, "argv", ["gpu.py", "--list"])
    assert gpu.main() == 0
    names = [line.strip() for line in capsys.readouterr().out.splitlines()]
    assert names[:4] == ["device", "self-test", "races", "MNIST CNN"]
    assert len(set(names)) == len(names)


@forks
def test_the_cache_and_the_toolkit_are_set_unless_the_user_has(tmp_path, monkeypatch):
    nvcc = tmp_path / "nvcc"
    nvcc.write_text(f"#!/bin/sh\necho '#$ _HERE_=here\n#$ TOP={tmp_path}/cuda 13/bin/..' >&2\n")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(os, "environ", {"PATH": str(tmp_path)})
    host.prepare()
    assert os.environ == {"PATH": str(tmp_path), "TAPEGRAPH_CACHE": str(host.CHECKOUT / "build" / "kernels")}
    nvcc.chmod(0o700)
    host.prepare()
    assert os.environ["CUDA_HOME"] == str(tmp_path / "cuda 13")
    os.environ.update(CUDA_HOME="mine", TAPEGRAPH_CACHE="mine")
    host.prepare()
    assert os.environ["CUDA_HOME"] == os.environ["TAPEGRAPH_CACHE"] == "mine"


@forks
def test_a_job_that_fails_keeps_its_findings_and_stops_no_other(tmp_path):
    jobs = "'raises': after_a_finding(lambda: 1 / 0), 'dies': after_a_finding(lambda: os._exit(1)), 'last': dict"
    outcomes = outcomes_of(tmp_path, "{'part': {'starts': starts_a_process, " + jobs + "}}")
    assert statuses(outcomes) == ["passed", "failed", "failed", "passed"]
    assert outcomes["raises"]["found"] == outcomes["dies"]["found"] == 1
    assert "ZeroDivisionError" in outcomes["raises"]["error"]
    assert outcomes["dies"]["error"] == "its process died"


@forks
def test_a_slow_job_starves_no_other_and_gets_the_time_that_is_left(tmp_path):
    parts = "{'a': {'hangs': after_a_finding(signal.pause), 'next': dict}, 'b': {'slow': hangs_once}, 'c': {'z': dict}}"
    outcomes = outcomes_of(tmp_path, parts, seconds=9)
    assert statuses(outcomes) == ["timed out", "passed", "passed", "passed"]
    assert outcomes["hangs"]["found"] == 1


@forks
@pytest.mark.parametrize(("working", "then"), [([], "not run"), (["map"], "passed")])
def test_it_goes_on_only_if_some_kernel_works(tmp_path, working, then):
    parts = f"{{'device': {{'self-test': wrong_kernel({working})}}, 'races': {{'first': dict}}}}"
    assert statuses(outcomes_of(tmp_path, parts)) == ["failed", then]
