"""Optimizers, clipping and running statistics over several steps, against PyTorch."""

import numpy as np
import pytest

import tapegraph as tg
from tests.conformance.case import TOLERANCE
from tests.support import relative_error
from tests.tapegraph.peer import TorchFunctions, draw

OPTIMIZERS = [
    ("SGD", {"momentum": 0.9, "dampening": 0.1, "weight_decay": 0.01}),
    ("SGD", {"lr": 0.1, "momentum": 0.5, "nesterov": True}),
    ("Adam", {}),
    ("Adam", {"lr": 0.1, "amsgrad": True, "weight_decay": 0.1, "maximize": True}),
    ("AdamW", {}),
    ("AdamW", {"lr": 0.1, "betas": (0.5, 0.6), "eps": 0.01, "weight_decay": 0.2, "amsgrad": True, "maximize": True}),
    ("RMSprop", {}),
    ("RMSprop", {"lr": 0.1, "alpha": 0.7, "eps": 0.01, "weight_decay": 0.2, "maximize": True}),
    ("RMSprop", {"momentum": 0.5, "centered": True, "weight_decay": 0.1}),
]


@pytest.mark.parametrize(("kind", "settings"), OPTIMIZERS, ids=str)
def test_optimizer_has_pytorchs_defaults_maths_and_state_names(torch, tape, host_device, kind, settings):
    start, *batches = draw([(3, 2)] * 5)
    w, peer = tape.parameter("layer.w", start), torch.tensor(start, requires_grad=True)
    with tape.record("train"):
        (w**2 * tape.input("x", (3, 2), "float64")).backward()
        getattr(tg.optim, kind)([w], **settings, name="main").step()
    session, optimizer = tg.Session(tape, host_device), getattr(torch.optim, kind)([peer], **settings)
    for batch in batches:
        session.run("train", {"x": batch})
        optimizer.zero_grad()
        (peer**2 * torch.tensor(batch)).sum().backward()
        optimizer.step()
    assert (session.read("main.step"), session.read("main.lr")) == (4, optimizer.defaults["lr"])
    assert relative_error(session.read("layer.w"), peer.detach()) < TOLERANCE["float64"]
    for name in optimizer.state[peer].keys() - {"step"}:
        assert relative_error(session.read(f"main.layer.w.{name}"), optimizer.state[peer][name]) < TOLERANCE["float64"]


def test_the_same_kind_and_name_reuses_its_tensors_and_another_clashes(tape):
    w, other = tape.parameter("w", 1.0), tape.parameter("other", 1.0)

    def record(program, kind, **settings):
        with tape.record(program):
            (w * 2).backward()
            kind([w], **settings).step()

    record("first", tg.optim.Adam)
    record("second", tg.optim.Adam, lr=0.5)
    record("named", tg.optim.SGD, name="plain")
    with pytest.raises(tg.TapeError, match=r"'lr' is taken.*name="):
        record("third", tg.optim.SGD)
    with tape.record("both"):
        with pytest.warns(UserWarning, match="no parameter has a gradient"):
            tg.optim.Adam([w], lr=0.5).step()
        with pytest.raises(tg.TapeError, match="its own name="):
            tg.optim.Adam([other]).step()
    session = tg.Session(tape, "reference")
    for program in ("first", "second", "named"):
        session.run(program)
    assert [session.read(name) for name in ("step", "lr", "plain.step")] == [2, 0.5, 1]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda w, s: tg.optim.SGD([]), "no parameters"),
        (lambda w, s: tg.optim.SGD(w), "list of parameters"),
        (lambda w, s: tg.optim.SGD([w, w]), "twice"),
        (lambda w, s: tg.optim.SGD([s]), "'s' is not one"),
        (lambda w, s: tg.optim.SGD([1.0]), "expected a tensor"),
        (lambda w, s: tg.optim.SGD([w], lr=-1), "lr must be"),
        (lambda w, s: tg.optim.SGD([w], nesterov=True), "needs a momentum"),
        (lambda w, s: tg.optim.Adam([w], betas=(0.9, 1)), "betas"),
        (lambda w, s: tg.optim.RMSprop([w], eps=np.nan), "eps"),
        (lambda w, s: tg.optim.Adam([w]).step(), r"tape\.record"),
    ],
)
def test_bad_optimizer_arguments_are_refused(tape, make, message):
    with pytest.raises(tg.TapeError, match=message):
        make(tape.parameter("w", 1.0), tape.state("s", 1.0))


@pytest.mark.parametrize(("limit", "order"), [(1, 2), (100, 2), (1, 1), (0.5, 3), (0.5, "inf"), (np.inf, 2)])
def test_clip_grad_norm(torch, tape, host_device, limit, order):
    arrays = draw([(3, 4), (5,), ()])
    ours = [tape.parameter(f"p{i}", array) for i, array in enumerate(arrays)]
    theirs = [torch.tensor(array, requires_grad=True) for array in arrays]
    with tape.record("main"):
        for first, second, _ in (ours, theirs):
            ((first**2).sum() + (second**3).sum()).backward()
        tape.output("norm", tg.clip_grad_norm_(iter(ours), limit, order))
    expected = [torch.nn.utils.clip_grad_norm_(theirs, limit, order), theirs[0].grad, theirs[1].grad]
    returned = tg.Session(tape, host_device).run("main", keep=["p0_grad", "p1_grad"])
    assert max(map(relative_error, returned.values(), expected)) < TOLERANCE["float64"]
    assert bytes(tape.commands("main", "update"))[:4] == tg.Op.CLIP_GRAD_NORM.to_bytes(4, "little")


def test_clipping_does_not_hide_nan_and_takes_no_gradients(tape, run):
    a, b = tape.parameter("a", [1.0]), tape.parameter("b", [1.0])
    with tape.record("main"):
        tape.output("of nothing", tg.clip_grad_norm_([a, b], 1))
        (a * np.nan + b).backward()
        tg.clip_grad_value_(a, 1)
        tg.clip_grad_norm_([a, b], 1)
    np.testing.assert_equal(run(keep=["b_grad"]), {"of nothing": 0, "b_grad": [np.nan]})


@pytest.mark.parametrize(("name", "mode"), [("batch_norm", "training"), ("instance_norm", "use_input_stats")])
def test_running_statistics(torch, tape, host_device, name, mode):
    def normalize(m, x, mean, variance):
        return getattr(m, name)(x, mean, variance, momentum=0.3, **{mode: True})

    peers = torch.zeros(3, dtype=torch.float64), torch.ones(3, dtype=torch.float64)
    with tape.record("main"):
        states = tape.state("mean", np.zeros(3)), tape.state("variance", np.ones(3))
        normalize(tg, tape.input("x", ("batch", 3, 4), "float64", requires_grad=True), *states).backward()
        assert not any(state.requires_grad for state in states)
    session = tg.Session(tape, host_device)
    for batch in draw([(5, 3, 4), (1, 3, 4)]):
        returned = session.run("main", {"x": batch}, ["mean", "variance"])
        normalize(TorchFunctions(torch), torch.tensor(batch), *peers)
        assert max(map(relative_error, returned.values(), peers)) < TOLERANCE["float64"]


def gan_step(m, generator, critic, average, optimizers, real, noise):
    def judge(images):
        return m.linear(m.leaky_relu(m.conv2d(images, critic[0]), 0.2).flatten(1), critic[1])

    def loss(images, label):
        verdict = judge(images)
        return m.binary_cross_entropy_with_logits(verdict, m.full_like(verdict, label))

    hidden = m.batch_norm(m.linear(noise, generator[0]), None, None, generator[1], training=True)
    fake = m.tanh(m.linear(m.relu(hidden), generator[2])).reshape(-1, 1, 4, 4)
    losses = []
    # The generator's pass also leaves gradients in the critic, which must not reach its next step.
    for optimizer, make in zip(
        optimizers, (lambda: loss(real, 0.9) + loss(fake.detach(), 0), lambda: loss(fake, 1)), strict=True
    ):
        optimizer.zero_grad()
        losses.append(make())
        losses[-1].backward()
        optimizer.step()
    for mean, weight in zip(average, generator, strict=True):
        mean.copy_(0.9 * mean + 0.1 * weight.detach())
    return losses


@pytest.mark.parametrize("dtype", TOLERANCE)
def test_a_gan_step_matches_pytorch(torch, tape, device, dtype):
    starts = [array / 2 for array in draw([(6, 3), (6,), (16, 6), (2, 1, 3, 3), (1, 8)])]
    ours = [tape.parameter(f"w{i}", array.astype(dtype)) for i, array in enumerate(starts)]
    average = [tape.state(f"average{i}", array.astype(dtype)) for i, array in enumerate(starts[:3])]
    with tape.record("train"):
        inputs = tape.input("real", ("batch", 1, 4, 4), dtype), tape.input("noise", ("batch", 3), dtype)
        pair = tg.optim.RMSprop(ours[3:], name="critic"), tg.optim.Adam(ours[:3], 0.02, (0.5, 0.99), name="generator")
        tape.output("losses", tg.stack(gan_step(tg, ours[:3], ours[3:], average, pair, *inputs)))

    theirs = [torch.tensor(array, requires_grad=True) for array in starts]
    their_average = [torch.tensor(array) for array in starts[:3]]
    pair = torch.optim.RMSprop(theirs[3:]), torch.optim.Adam(theirs[:3], 0.02, (0.5, 0.99))
    with tg.Session(tape, device) as session:
        for step, batch in enumerate((8, 8, 5)):
            real, noise = draw([(batch, 1, 4, 4), (batch, 3)], seed=step + 1)
            returned = session.run("train", {"real": real, "noise": noise}, [each.id for each in ours + average])
            inputs = torch.tensor(real), torch.tensor(noise)
            losses = gan_step(TorchFunctions(torch), theirs[:3], theirs[3:], their_average, pair, *inputs)
            for name, expected in zip(returned, [torch.stack(losses), *theirs, *their_average], strict=True):
                assert relative_error(returned[name], expected.detach()) < TOLERANCE[dtype], (step, name)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (tg.nn.ReLU(), r"model\.parameters\(\), not ReLU"),
        ([{"params": []}], "no parameters"),
        ({"params": []}, "in brackets"),
        ([{"params": []}, {"lr": 1}], "group 1 must be a dict with the key 'params'"),
        ([{"params": [], "weight_dekay": 1}], "group 0 has 'weight_dekay'; the settings are 'lr'"),
        ([{"params": [], "betas": (2, 0)}], "betas must be"),
    ],
)
def test_a_module_or_a_bad_group_is_explained(given, message):
    with pytest.raises(tg.TapeError, match=message):
        tg.optim.Adam(given)


@pytest.mark.parametrize(("kind", "settings"), OPTIMIZERS[1::2], ids=str)
def test_each_group_has_its_own_settings(torch, tape, kind, settings):
    *starts, x = draw([(3,)] * 4)
    ours = [tape.parameter(f"w{number}", start) for number, start in enumerate(starts)]
    theirs = [torch.tensor(start, requires_grad=True) for start in starts]

    def optimizer(m, w):
        groups = [{"params": iter(w[:2]), "name": "trunk"}, {"params": []}, {"params": w[2], **settings}]
        return getattr(m.optim, kind)(groups, lr=0.03, weight_decay=0.5)

    with tape.record("train"):
        (tape.input("x", (3,), "float64") * ours[0] * ours[1] * ours[2]).backward()
        optimizer(tg, ours).step()
    session, peer = tg.Session(tape, "reference"), optimizer(torch, theirs)
    for _ in range(3):
        session.run("train", {"x": x})
        peer.zero_grad()
        (torch.tensor(x) * theirs[0] * theirs[1] * theirs[2]).sum().backward()
        peer.step()
    assert [session.read(name) for name in ("lr", "lr.1", "lr.2")] == [group["lr"] for group in peer.param_groups]
    for number, expected in enumerate(theirs):
        assert relative_error(session.read(f"w{number}"), expected.detach()) < TOLERANCE["float64"]
