"""Work on weights alone is hoisted out of a run, and repeated only when a weight changes."""

import numpy as np
import pytest

import tapegraph as tg
from benchmarks.contenders import Work, record
from tapegraph.runtime.devices import choose_target
from tapegraph.runtime.plan import make_plan
from tapegraph.session import executor_of
from tapegraph.tape import data_of
from tests.runtime.cuda.convolutions import check_fine_tuning, fine_tuned, plan_of
from tests.support import relative_error

rng = np.random.default_rng(0)
WEIGHT, IMAGES = rng.standard_normal((32, 32, 3, 3), np.float32), rng.standard_normal((8, 32, 8, 8), np.float32)


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    return request.getfixturevalue("cuda") if request.param == "cuda" else "cpu"


@pytest.fixture
def tape():
    tape = tg.Tape()
    weight, scale = tape.parameter("w", WEIGHT), tape.state("scale", np.ones((32, 1, 1), np.float32))
    for name, factor in (("predict", 2), ("other", 3)):
        with tape.record(name):
            tape.output("y", tg.conv2d(tape.input("x", ("batch", 32, 8, 8)), weight, padding=1) * (scale * factor))
    with tape.record("halve"):
        weight.copy_(weight / 2)
    return tape


def predict(session, batch=8, program="predict"):
    return session.run(program, {"x": IMAGES[:batch]})["y"]


def test_packed_weights_follow_every_change(tape, device):
    with tg.Session(tape, device) as session:
        first = predict(session)
        predict(session, 5)
        session.run("halve")
        assert relative_error(predict(session), first / 2) < 1e-6
        session.write("scale", np.full((32, 1, 1), 3))
        assert relative_error(predict(session, 5), first[:5] * 1.5) < 1e-5
        session.write("w", -WEIGHT)
        assert relative_error(predict(session), first * -3) < 1e-6


def test_copies_that_differ_only_in_a_constant_are_kept_apart(tape, device):
    with tg.Session(tape, device) as session:
        first, other, again = (predict(session, 2, name) for name in ("predict", "other", "predict"))
    assert relative_error(other, first * 1.5) < 1e-6
    np.testing.assert_array_equal(again, first)


def test_plans_share_their_packed_weights_and_the_last_frees_them(tape, device, monkeypatch):
    # A copy's layout follows the width of the kernel's tile, which at this SIMD width is the same for these batches.
    monkeypatch.setenv("TAPEGRAPH_VECTOR_BITS", "256")
    with tg.Session(tape, device) as session:
        for batch in (7, 6, 5):
            predict(session, batch)
        executor = executor_of(session)
        plan, _ = executor.prepare(data_of(tape).programs["predict"], [IMAGES[:7].shape])
        assert executor.copies.nbytes == plan.packed_bytes > WEIGHT.nbytes
    assert executor.copies.nbytes == 0


def test_a_gpu_packs_once_until_a_weight_changes(tape, stand_in):
    def launches(session):
        stand_in.launched.clear()
        predict(session, 1)
        return len(stand_in.launched)

    with tg.Session(tape, "cuda") as session:
        first, second = launches(session), launches(session)
        session.write("w", WEIGHT)
        # The scale has not changed, so only the weights are packed again.
        assert [first, launches(session), launches(session)] == [second + 2, second + 1, second]


def test_fine_tuning_on_a_gpu_keeps_the_frozen_weights_packed_and_packs_the_rest_in_one_launch(cuda):
    plan = plan_of(fine_tuned(), allow_cudnn=False)
    packs = [sum(plan.steps[position].kernel == "pack_weights" for position in group) for group in plan.launches]
    assert ([step.kernel for step in plan.packing], list(filter(None, packs))) == (["pack_weights"], [2])
    check_fine_tuning(cuda)


def test_half_of_resnet_18_s_inference_steps_are_hoisted_on_cuda():
    data = data_of(record(Work("ResNet-18", 1)))
    plan = make_plan(data, data.programs["step"], {"batch": 1}, choose_target("cuda"))
    # Each of 20 batch norms is folded, and each of 17 convolutions with a window has its weights packed.
    assert [sum(step.kernel == name for step in plan.packing) for name in ("map", "pack_weights")] == [20, 17]
