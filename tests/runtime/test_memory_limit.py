"""A session under a memory limit allocates no more, and computes what it would without one."""

import re

import numpy as np
import pytest

import tapegraph as tg
from tapegraph import nn
from tapegraph.runtime import plan
from tapegraph.runtime.cpu.backend import CpuBackend
from tapegraph.runtime.recompute import Recomputer
from tapegraph.tape import data_of
from tests.support import relative_error

WIDTH = 8


def training(model, shape):
    tape = tg.Tape(seed=3)
    tape.add(model)
    with tape.record("train"):
        loss = (model(tape.input("x", ("batch", *shape))) ** 2).mean()
        loss.backward()
        tg.optim.SGD(tape.parameters(), lr=0.1, momentum=0.9).step()
        tape.output("loss", loss)
    model.eval()
    with tape.record("predict"):
        tape.output("y", model(tape.input("x", ("batch", *shape))))
    return tape


class Block(nn.Module):
    """With statistics, random numbers, a join that has two writers, and a stream that no gradient reads."""

    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Conv2d(WIDTH, WIDTH // 2, 3, padding=1), nn.Conv2d(WIDTH, WIDTH // 2, 1)
        self.norm, self.dropout = nn.BatchNorm2d(WIDTH), nn.Dropout(0.3)

    def forward(self, x):
        h = tg.tanh(x)
        return x + self.dropout(tg.relu(self.norm(tg.cat([self.left(h), self.right(h)], 1))))


def convolutional(depth=4):
    return training(nn.Sequential(*(Block() for _ in range(depth))), (WIDTH, 6, 6))


def transformer():
    layers = (nn.TransformerEncoderLayer(WIDTH, 2, 16, 0.1, batch_first=True) for _ in range(3))
    return training(nn.Sequential(*layers, nn.Linear(WIDTH, 2)), (12, WIDTH))


def chain(depth=36):
    return training(nn.Sequential(*(each for _ in range(depth) for each in (nn.Linear(16, 16), nn.Tanh()))), (16,))


def needed(tape, program="train", **settings):
    return tg.cost(tape, program, threads=2, **settings).memory.session_bytes


def least(tape, program="train", **settings):
    with pytest.raises(tg.DeviceError, match="does not fit into the memory limit of 1 bytes") as refusal:
        needed(tape, program, memory_limit=1, **settings)
    return int(re.search(r"least that would do is ([\d,]+)", str(refusal.value))[1].replace(",", ""))


def inputs(tape, batch):
    shape = data_of(tape).programs["train"].inputs["x"].shape[1:]
    return {"x": np.random.default_rng(batch).normal(size=(batch, *shape)).astype(np.float32)}


def trained(tape, device, batch, limit):
    with tg.Session(tape, device, 2, memory_limit=limit) as session:
        losses = [session.run("train", inputs(tape, batch))["loss"] for _ in range(2)]
        moves = {name: session.read(name) - value for name, value in data_of(tape).values.items()}
    return {"losses": np.array(losses), **moves}


@pytest.fixture
def allocated(monkeypatch):
    """The bytes that CPU sessions hold after each allocation."""
    blocks, totals, allocate = [], [], CpuBackend.allocate

    def counted(backend, nbytes):
        blocks.append(allocate(backend, nbytes))
        totals.append(sum(block.nbytes for block in blocks if hasattr(block, "bytes")))
        return blocks[-1]

    monkeypatch.setattr(CpuBackend, "allocate", counted)
    return totals


def assert_trains_alike(tape, device, batch, limit):
    expected, actual = trained(tape, device, batch, None), trained(tape, device, batch, limit)
    # A bias before a batch norm has no gradient, so it moves by rounding alone.
    for name in (name for name in expected if np.abs(expected[name]).max() > 1e-5):
        assert relative_error(actual[name], expected[name]) < 1e-4, name


def test_training_in_the_least_memory_moves_every_tensor_as_usual(device):
    tape, settings = convolutional(), {"batch": 16, "device": device}
    limit = least(tape, **settings)
    report = tg.cost(tape, "train", threads=2, memory_limit=limit, **settings)
    assert report.recomputed_flops > 0
    assert report.memory.session_bytes <= limit < 0.8 * needed(tape, **settings)
    assert_trains_alike(tape, device, 16, limit)


@pytest.mark.parametrize(("device", "share"), [("reference", 0.3), ("reference", 0.8), ("cpu", 0)])
def test_a_transformer_with_dropout_trains_as_usual(device, share):
    tape, settings = transformer(), {"batch": 16, "device": device}
    low, high = least(tape, **settings), needed(tape, **settings)
    assert low < high
    assert_trains_alike(tape, device, 16, int(low + share * (high - low)))


@pytest.mark.parametrize("seed", range(8))
def test_any_choice_of_dropped_buffers_gives_the_same_bits(monkeypatch, seed):
    """The program has two forward and two backward passes, and an update between them."""
    tape = tg.Tape(seed=0)
    model = tape.add(nn.Sequential(Block(), Block(), nn.MaxPool2d(2)))
    optimizer = tg.optim.SGD(tape.parameters(), lr=0.1)
    with tape.record("train"):
        x = tape.input("x", ("batch", WIDTH, 6, 6))
        for _ in range(2):
            optimizer.zero_grad()
            loss = (model(x.index_copy(1, tg.arange(2), x[:, 2:4].exp())) ** 2).mean()
            loss.backward()
            optimizer.step()
        tape.output("loss", loss)
    expected, random, chosen = trained(tape, "reference", 3, None), np.random.default_rng(seed), []

    def with_recomputation(target):
        def recompute(graph):
            recomputer = Recomputer(graph, set())
            dropped = frozenset(each for each in recomputer._forward_end if random.random() < (seed + 1) / 8)
            chosen.append(rewritten := recomputer.rewritten(dropped))
            graph.nodes = rewritten.nodes

        *others, last = usual(target)
        return [*others, ("recomputation", recompute), last]

    usual = plan.passes
    monkeypatch.setattr(plan, "passes", with_recomputation)
    np.testing.assert_equal(trained(tape, "reference", 3, None), expected)
    assert chosen[0].recomputed


def test_a_chain_needs_about_the_square_root_of_its_activations():
    """With segments that shrink, 36 layers need 8 activations at once. Gradients and the input add a few."""
    tape, activation = chain(), 4096 * 16 * 4
    assert needed(tape, batch=4096) > 36 * activation
    assert least(tape, batch=4096) < 13 * activation


@pytest.mark.parametrize("missing", [0, 1, 5, 12])
def test_a_chain_recomputes_a_layer_for_each_activation_that_does_not_fit(missing):
    tape, activation, layer = chain(), 4096 * 16 * 4, 4096 * 16 * (2 * 16 + 1)
    limit = needed(tape, batch=4096) - missing * activation
    report = tg.cost(tape, "train", batch=4096, threads=2, memory_limit=limit)
    assert report.memory.session_bytes <= limit
    assert missing - 1 <= report.recomputed_flops / layer <= missing + bool(missing)


def test_cheap_values_are_recomputed_before_products():
    tape = training(nn.Sequential(*(each for _ in range(8) for each in (nn.Linear(256, 256), nn.GELU()))), (256,))
    usual = tg.cost(tape, "train", batch=2048, threads=2)
    limit = usual.memory.session_bytes - usual.temporary_bytes // 5
    assert 0 < tg.cost(tape, "train", batch=2048, threads=2, memory_limit=limit).recomputed_flops < usual.flops / 200


def test_the_least_limit_is_exact_and_a_refusal_leaves_the_session_usable(allocated):
    tape = convolutional()
    limit = least(tape, batch=16)
    with tg.Session(tape, "cpu", 2, memory_limit=limit - 1) as session:
        with pytest.raises(tg.DeviceError, match=f"'train' at a batch of 16 .* would do is {limit:,} bytes"):
            session.run("train", inputs(tape, 16))
        loss = session.run("train", inputs(tape, 8))["loss"]
    assert max(allocated) < limit
    assert loss == pytest.approx(trained(tape, "reference", 8, None)["losses"][0], rel=1e-5)


def test_a_limit_below_the_tape_s_tensors_is_refused_at_once():
    tape = chain(1)
    with pytest.raises(tg.DeviceError, match=f"tensors alone take {data_of(tape).tensor_bytes:,} bytes"):
        tg.Session(tape, "cpu", memory_limit="1kB")


@pytest.mark.parametrize("limit", [-1, 1.5, True, "plenty", "2 GiBs", b"2GiB"])
def test_a_limit_that_is_no_size_is_refused(limit):
    with pytest.raises(tg.DeviceError, match="is not a size such as 2GiB"):
        tg.Session(tg.Tape(), "cpu", memory_limit=limit)


def wide():
    return training(nn.Sequential(*(nn.Conv2d(32, 32, 3, padding=1) for _ in range(6))), (32, 12, 12))


def test_inference_gives_up_only_some_of_its_packed_copies(allocated):
    tape = wide()
    usual = tg.cost(tape, "predict", threads=2).memory
    limit = usual.session_bytes - usual.packed_bytes // 10
    assert usual.packed_bytes / 5 < tg.cost(tape, "predict", threads=2, memory_limit=limit).memory.packed_bytes
    with tg.Session(tape, "cpu", 2, memory_limit=limit) as session:
        actual = session.run("predict", inputs(tape, 1))["y"]
    assert max(allocated) <= limit
    with tg.Session(tape, "reference") as session:
        assert relative_error(actual, session.run("predict", inputs(tape, 1))["y"]) < 1e-4


def test_programs_that_take_turns_stay_within_the_limit_together(allocated):
    """Training needs the larger arena, and predicting the packed copies."""
    tape = wide()
    limit = max(needed(tape, "predict", batch=1), needed(tape, "train", batch=4))
    with tg.Session(tape, "cpu", 2, memory_limit=limit) as session, tg.Session(tape, "reference") as reference:
        for program, batch in [("predict", 1), ("train", 4)] * 2:
            (actual,), (expected,) = (each.run(program, inputs(tape, batch)).values() for each in (session, reference))
            assert relative_error(actual, expected) < 1e-4
    assert limit * 0.9 < max(allocated) <= limit
