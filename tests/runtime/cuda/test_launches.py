"""How many launches a step takes, and which steps share one."""

import numpy as np
import pytest

import tapegraph as tg
from benchmarks import published
from benchmarks.contenders import Work, record
from examples import char_transformer
from tapegraph.runtime.cuda.planning import scheduling
from tapegraph.runtime.cuda.probe import has_cudnn
from tapegraph.runtime.devices import Target
from tapegraph.runtime.plan import make_plan
from tapegraph.tape import data_of
from tests.conformance.case import Run
from tests.conformance.guards import replay_poisoned
from tests.support import relative_error

# A cuBLAS call counts as one launch. The copies of inputs and results are left out.
BUDGETS = {Work("MLP", 32, "Adam"): 12, Work("ResNet-18", 64, "SGD"): 270, Work("ResNet-18", 1): 40}


def plan_of(tape, batch=1, **settings):
    data = data_of(tape)
    (program,) = data.programs.values()
    return make_plan(data, program, {"batch": batch}, Target("cuda", **settings))


def launches_with(plan, kernel):
    return [group for group in plan.launches if any(plan.steps[position].kernel == kernel for position in group)]


def launches(tape, program, batch, allow_cudnn=False):
    """As the cost report shows them, which must be as the plan has them."""
    data, target = data_of(tape), Target("cuda", allow_cudnn=allow_cudnn and has_cudnn())
    report = tg.cost(tape, program, batch=batch, device="cuda", allow_cudnn=allow_cudnn).to_dict()
    assert report["kernels"] == len(make_plan(data, data.programs[program], {"batch": batch}, target).launches)
    return report["kernels"]


@pytest.mark.parametrize("allow_cudnn", [False, True], ids=["own kernels", "cuDNN"])
@pytest.mark.parametrize("work", BUDGETS, ids=str)
def test_a_step_keeps_to_its_budget(work, allow_cudnn):
    assert launches(record(work), "step", work.batch, allow_cudnn) <= BUDGETS[work]


def test_the_character_transformer_keeps_to_its_budget():
    model = char_transformer.CharTransformer(characters=100, context=64, width=96, layers=2)
    assert launches(char_transformer.record(model, 64, 0), "train", 16) <= 80


def test_gpt_2_keeps_to_its_budget(torch):
    pytest.importorskip("transformers")
    assert launches(published.record(published.Published("GPT-2", 4, "Adam")), "step", 4) <= 170


def test_training_packs_all_weights_in_one_launch_and_joins_the_sums_of_their_gradients():
    plan = plan_of(record(Work("ResNet-18", 64, "SGD")), 64)
    assert len(launches_with(plan, "pack_weights")) == 1
    # The parts of the last layers' gradients are large, and are made while most activations are alive.
    assert len(launches_with(plan, "conv_weight_sum")) <= 2


def clipped(sizes):
    tape, rng = tg.Tape(), np.random.default_rng(0)
    weights = [tape.parameter(f"w{number}", np.zeros(size, np.float32)) for number, size in enumerate(sizes)]
    gradients = {f"g{number}": rng.standard_normal(size, np.float32) for number, size in enumerate(sizes)}
    with tape.record("main"):
        for weight, name in zip(weights, gradients, strict=True):
            weight.backward(tape.input(name, weight.shape))
        tape.output("norm", tg.clip_grad_norm_(weights, 1.0))
        tg.optim.SGD(weights, lr=1.0).step()
    return tape, gradients


def test_clipping_takes_no_launch_for_each_parameter(cuda):
    sizes = [7, 40_000, 300, 50_001]
    assert len(plan_of(clipped(sizes * 10)[0]).launches) == len(plan_of(clipped(sizes)[0]).launches)
    tape, gradients = clipped(sizes)
    norm = np.linalg.norm(np.concatenate(list(gradients.values())).astype(np.float64))
    with tg.Session(tape, cuda) as session:
        assert session.run("main", gradients)["norm"] == pytest.approx(norm, rel=1e-6)
        assert relative_error(session.read("w3"), -gradients["g3"] / norm) < 1e-6


def chain(rows, layers):
    """Nothing but its sum needs a layer's result once the next is made, so their memory could be shared."""
    tape = tg.Tape()
    with tape.record("main"):
        x, turn = tape.input("x", (rows, 8)), tape.input("turn", (8, 8))
        for layer in range(layers):
            x = x @ turn
            tape.output(f"sum{layer}", x.sum(0))
    return tape


def test_steps_that_wait_for_a_launch_keep_their_inputs(cuda):
    tape, x, turn = chain(40, 5), np.arange(320, dtype=np.float32).reshape(40, 8), np.roll(np.eye(8), 1, 1) * 2
    assert list(map(len, launches_with(plan_of(tape), "reduce"))) == [5]
    ((_, returned),) = replay_poisoned(tape, [Run("main", {"x": x, "turn": turn}, {})], Target("cuda"))
    for layer in range(5):
        np.testing.assert_array_equal(returned[f"sum{layer}"], np.roll(x.sum(0), layer + 1) * 2 ** (layer + 1))


def test_steps_do_not_wait_at_the_cost_of_much_memory():
    rows = scheduling.SPARE_BYTES // 4
    assert plan_of(chain(rows, 12)).arena_bytes < 2.2 * rows * 8 * 4
    assert plan_of(chain(1000, 12), memory_limit=80_000).own_bytes <= 80_000 < plan_of(chain(1000, 12)).arena_bytes


def test_scalars_of_different_formulas_and_types_share_a_launch(cuda):
    tape, rng = tg.Tape(), np.random.default_rng(0)
    inputs = {"a": rng.random((40, 50), np.float32), "b": rng.random(700), "c": rng.integers(99, size=900)}
    with tape.record("main"):
        a, b, c = (tape.input(name, value.shape, value.dtype) for name, value in inputs.items())
        for name, value in (("a", a.amax(1)), ("b", tg.sin(b).sum()), ("c", c.amin()), ("d", tg.cos(b[3]))):
            tape.output(name, value)
    assert len(plan_of(tape).launches) == 1
    with tg.Session(tape, cuda) as session:
        found = session.run("main", inputs)
    a, b, c = inputs.values()
    for name, expected in (("a", a.max(1)), ("b", np.sin(b).sum()), ("c", c.min()), ("d", np.cos(b[3]))):
        np.testing.assert_allclose(found[name], expected, rtol=1e-13)
