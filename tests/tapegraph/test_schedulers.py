"""Learning-rate schedulers against PyTorch's, step for step, across a save and a load."""

import numpy as np
import pytest

import tapegraph as tg
from tapegraph.optim import lr_scheduler
from tests.support import relative_error

STEPS = 14
SCHEDULES = {
    "step": lambda s, o: [s.StepLR(o, 3, 0.5)],
    "milestones": lambda s, o: [s.MultiStepLR(o, [9, 0, 4.0, 4])],
    "exponential": lambda s, o: [s.ExponentialLR(o, 0.9)],
    "linear": lambda s, o: [s.LinearLR(o)],
    "linear to zero": lambda s, o: [s.LinearLR(o, 1.0, 0.0, 9)],
    "cosine and up again": lambda s, o: [s.CosineAnnealingLR(o, 4, 0.002)],
    "cosine of one step": lambda s, o: [s.CosineAnnealingLR(o, 1)],
    "chained": lambda s, o: [s.ExponentialLR(o, 0.9), s.LinearLR(o, 0.1), s.CosineAnnealingLR(o, 6)],
    "warm-up": lambda s, o: [s.SequentialLR(o, [s.LinearLR(o, 0.01, total_iters=4), s.CosineAnnealingLR(o, 8)], [4])],
    "three in turn": lambda s, o: [
        s.SequentialLR(o, [s.ExponentialLR(o, 0.5), s.LinearLR(o), s.MultiStepLR(o, [0, 2])], [3, 9])
    ],
    "an empty warm-up": lambda s, o: [s.SequentialLR(o, [s.LinearLR(o, total_iters=0), s.StepLR(o, 2)], [0])],
    "one cycle": lambda s, o: [s.OneCycleLR(o, [0.1, 0.3], STEPS)],
    "three phases": lambda s, o: [
        s.OneCycleLR(o, 0.1, None, 2, 7, 0.25, "linear", True, [0.5, 0.6], 0.8, 10, 100, True)
    ],
    "no rise": lambda s, o: [s.OneCycleLR(o, 0.1, STEPS, pct_start=0.0, cycle_momentum=False)],
    "a cycle in a sequence": lambda s, o: [
        s.SequentialLR(o, [s.LinearLR(o), s.OneCycleLR(o, 0.2, 6), s.ExponentialLR(o, 0.8)], [3, 9])
    ],
}


def made(m, weights, schedule, kind="SGD"):
    optimizer = getattr(m.optim, kind)([{"params": weights[:1]}, {"params": weights[1:], "lr": 0.02}], lr=0.1)
    return optimizer, schedule(m.optim.lr_scheduler, optimizer)


def step(weights, optimizer, schedulers):
    (weights[0] ** 2 * weights[1].sin()).sum().backward()
    for each in (optimizer, *schedulers):
        each.step()
    optimizer.zero_grad()


def recorded(schedule, kind="SGD", dtype="float64"):
    tape = tg.Tape()
    weights = [tape.parameter(name, np.array([0.5, -1.0], dtype)) for name in "ab"]
    with tape.record("train"):
        step(weights, *made(tg, weights, schedule, kind))
    return tape


@pytest.mark.parametrize(
    ("name", "kind", "device", "dtype"),
    [
        *((name, "SGD", "reference", "float64") for name in SCHEDULES),
        *(("one cycle", kind, "reference", "float64") for kind in ("AdamW", "RMSprop")),
        ("warm-up", "Adam", "cpu", "float32"),
    ],
)
def test_rates_and_weights_follow_pytorch(torch, tmp_path, name, kind, device, dtype):
    weights = [torch.tensor([0.5, -1.0], dtype=torch.float64, requires_grad=True) for _ in "ab"]
    optimizer, schedulers = made(torch, weights, SCHEDULES[name], kind)
    session = tg.Session(recorded(SCHEDULES[name], kind, dtype), device)
    tolerance = 1e-10 if dtype == "float64" else 1e-5

    for done in range(STEPS):
        if done == 5:
            session.save(tmp_path / "half.tape")
            session = tg.Session(tg.load(tmp_path / "half.tape"), device)
        expected = [group["lr"] for group in optimizer.param_groups]
        np.testing.assert_allclose([session.read("lr"), session.read("lr.1")], expected, tolerance, 1e-16)
        session.run("train")
        step(weights, optimizer, schedulers)

    assert session.read("last_epoch") == STEPS
    assert relative_error([session.read(name) for name in "ab"], torch.stack(weights).detach()) < tolerance


def test_a_slow_schedule_is_not_lost_to_float32():
    session = tg.Session(recorded(lambda s, o: [s.ExponentialLR(o, 1 - 1e-8)], dtype="float32"), "cpu")
    for _ in range(1000):
        session.run("train")
    assert session.read("lr") == np.float32(0.1 * (1 - 1e-8) ** 1000) != np.float32(0.1)


def test_a_program_of_its_own_steps_by_epochs_and_from_a_written_rate(tape):
    w = tape.parameter("w", 1.0)
    optimizer = tg.optim.SGD([w], lr=1, name="main")
    with tape.record("train"):
        (w * 1).backward()
        optimizer.step()
    with tape.record("end of epoch"):
        lr_scheduler.LinearLR(optimizer, 0.25, total_iters=3).step()
    session = tg.Session(tape, "reference")

    for program in ("train", "train", "end of epoch", "train"):
        session.run(program)
    session.write("main.lr", 4)
    session.run("end of epoch")

    assert (session.read("w"), session.read("main.lr")) == (1 - 0.25 - 0.25 - 0.5, 6)


def test_one_cycle_keeps_its_last_rate():
    session = tg.Session(recorded(lambda s, o: [s.OneCycleLR(o, 1, 5, anneal_strategy="linear")]), "reference")
    for _ in range(8):
        session.run("train")
    assert session.read("lr") == pytest.approx(1 / 25 / 1e4)


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        (lambda s, o: s.StepLR([o], 1), "takes an optimizer of tg.optim, not builtins.list"),
        (lambda s, o: s.StepLR(o, 0), "step_size must be at least 1"),
        (lambda s, o: s.StepLR(o, 1, last_epoch=4), "holds its place"),
        (lambda s, o: s.MultiStepLR(o, [2.5]), "a milestone must be"),
        (lambda s, o: s.LinearLR(o, 0), "start_factor must be above 0"),
        (lambda s, o: s.OneCycleLR(o, 0.1, epochs=3), "needs total_steps"),
        (lambda s, o: s.OneCycleLR(o, [0.1], 9), "each of the 2 parameter groups"),
        (lambda s, o: s.OneCycleLR(o, 0.1, 9, anneal_strategy="cosine"), "anneal_strategy"),
        (lambda s, o: s.SequentialLR(o, [s.LinearLR(o)], [3]), "1 schedulers and the milestones"),
    ],
)
def test_bad_arguments_are_refused(schedule, message):
    with pytest.raises(tg.TapeError, match=message):
        recorded(schedule)


def test_a_step_that_is_already_recorded_cannot_cycle_its_momentum(tape):
    optimizer = tg.optim.SGD([w := tape.parameter("w", 1.0)])
    with tape.record("train"):
        (w * 1).backward()
        optimizer.step()
    with pytest.raises(tg.TapeError, match="before the optimizer's step"):
        lr_scheduler.OneCycleLR(optimizer, 0.1, 9)
