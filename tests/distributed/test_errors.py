"""What is refused, and how one rank's error reaches the others."""

import subprocess
import sys

import numpy as np
import pytest

import tapegraph as tg
from tapegraph.distributed.stages import split_program
from tapegraph.ops.attention import scaled_dot_product_attention as attend
from tapegraph.ops.recurrent import recurrent
from tapegraph.tape import data_of
from tests.distributed.jobs import DEADLINE, ROOT, on_ranks, started
from tests.distributed.programs import batches, labels, recorded, squares, state


def two_updates(net):
    labels(net).backward()
    net.step()
    return tg.linear(net.x, net.w).mean()


def scrambled(net):
    return (net.logits.reshape(3, -1).T * net.target).mean()


def out_of_step(net):
    return tg.cross_entropy(tg.stack([net.logits] * 2, 1).reshape(-1, 3), tg.cat([net.y] * 2))


def stepping_through_the_batch(net):
    return recurrent("rnn_tanh", net.logits, None, [net.w[:3, :3]] * 2, False, 1, 0, False, False, False)[0].sum()


def a_mask_with_the_examples_as_keys(net):
    keys = net.tape.input("keys", ("length", 6), "float64")
    return attend(net.hidden, keys, keys, net.y > 0).sum()


UNSPLITTABLE = {
    "only one update phase": [two_updates],
    "the loss must be a weighted sum": [
        lambda net: tg.sqrt(squares(net)),
        lambda net: labels(net) * squares(net),
        lambda net: net.logits.sum() / net.hidden.sum(),
    ],
    "all ranks must first add up": [lambda net: ((net.hidden - net.hidden.mean(0)) ** 2).mean()],
    "not by a sum or a mean": [
        lambda net: tg.amax(net.logits),
        lambda net: net.logits[0].sum(),
        stepping_through_the_batch,
    ],
    "pairs each example with every other": [lambda net: (net.hidden @ net.hidden.T).mean()],
    "equally many values": [lambda net: net.logits[1:].mean()],
    "may depend on the others": [
        lambda net: (tg.softmax(net.logits, 0) * net.target).sum(),
        lambda net: attend(net.logits, net.target, net.target).sum(),
        lambda net: attend(net.hidden, net.v, net.v, is_causal=True).sum(),
        a_mask_with_the_examples_as_keys,
        lambda net: (net.logits.cumsum(0) * net.target).sum(),
        lambda net: (net.logits.sort(0).values * net.target).sum(),
        lambda net: (net.logits[::-1] * net.target).sum(),
        lambda net: (tg.index_select(net.logits, 0, net.y) * net.target).sum(),
        lambda net: (net.logits.sum(1) * tg.arange(net.x.shape[0])).sum(),
        lambda net: (tg.layer_norm(net.logits.T, net.x.shape[0]) * net.target.T).sum(),
    ],
    "mixes the examples|cuts through": [scrambled],
    "batch size as a position": [lambda net: (net.hidden * net.v[net.x.shape[0] : net.x.shape[0] + 1]).sum()],
    "different orders": [out_of_step],
    "only some of the examples|cuts through": [lambda net: net.logits.flatten()[: net.x.shape[0]].sum()],
}


@pytest.mark.parametrize(("reason", "body"), [(reason, body) for reason, some in UNSPLITTABLE.items() for body in some])
def test_a_program_that_cannot_be_split_is_refused(reason, body):
    data = data_of(recorded(body))
    with pytest.raises(tg.InputError, match=rf"'train' cannot be split among ranks: command \d+ .*({reason})"):
        split_program(data, data.programs["train"])


def test_a_fixed_batch_is_refused():
    data = data_of(recorded(labels, batch=8))
    with pytest.raises(tg.InputError, match='record or import it with "batch"'):
        split_program(data, data.programs["train"])


def test_comm_must_be_a_communicator():
    with pytest.raises(tg.InputError, match=r"such as MPI\.COMM_WORLD, not 2"):
        tg.Session(recorded(labels), "reference", comm=2)


def test_one_process_does_not_load_mpi():
    script = "import sys, tapegraph, tapegraph.cli.commands.train; sys.exit('mpi4py' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)


def stateful(net):
    """All the kinds of state that a step changes before its update."""
    mean, variance = net.tape.state("mean", np.zeros(6)), net.tape.state("variance", np.ones(6))
    hidden = net.hidden + tg.embedding(net.tape.input("token", ("batch",), "int64"), net.parameter("table", 2, 6))
    hidden = tg.dropout(tg.batch_norm(hidden, mean, variance, training=True))
    return tg.cross_entropy(tg.linear(hidden, net.v), net.y) * net.tape.input("scale", (), "float64")


def outcome(action):
    try:
        action()
    except tg.TapeError as error:
        return f"{type(error).__name__}: {error}"
    return None


def good_inputs(size=3):
    return next(batches([size])) | {"token": np.zeros(size, int), "scale": 1.0}


def mistakes(comm):
    tape, odd = recorded(stateful), comm.rank == 1
    with tape.record("predict"):
        tape.output("noisy", tg.dropout(tape.input("x", ("batch", 4))))
    other = recorded(stateful if not odd else labels)
    changed = recorded(labels)
    changed.load_weights(
        {name: value + odd for name, value in data_of(changed).values.items() if name in "wbv"}
        | {name: value for name, value in data_of(changed).values.items() if name not in "wbv"}
    )
    found = {
        "tape": outcome(lambda: tg.Session(other, "reference", comm=comm)),
        "state": outcome(lambda: tg.Session(changed, "reference", comm=comm)),
        "device": outcome(lambda: tg.Session(tape, "abacus" if odd else "reference", comm=comm)),
        "threads": outcome(lambda: tg.Session(tape, "cpu", 1 + odd, comm=comm)),
        "refusal": outcome(
            lambda: tg.Session(recorded(two_updates), "reference", comm=comm).run("train", *batches([2]))
        ),
    }
    with tg.Session(tape, "reference", comm=comm) as session:
        before = state(session)
        wrong = {"label": {"y": [0, 7, 1]}, "token": {"token": [0, 0, 2]}, "shape": {"x": np.ones((3, 5))}}
        for name, change in (wrong | {"shared": {"scale": 2.0}, "single": good_inputs(1)}).items():
            found[name] = outcome(lambda change=change: session.run("train", good_inputs() | (change if odd else {})))
        found["empty"] = outcome(lambda: session.run("train", good_inputs(0)))
        found["keep"] = outcome(lambda: session.run("train", good_inputs(), ["w"] * odd))
        session.write("lr", 0.1 + odd)
        found["write"] = outcome(lambda: session.run("train", good_inputs()))
        session.write("lr", 0.1)
        found["changed"] = [name for name, value in state(session).items() if not np.array_equal(value, before[name])]
        if odd:
            session.run("predict", {"x": np.ones((2, 4))})
        found["recovered"] = outcome(lambda: session.run("train", good_inputs())), int(session.read("step"))
        if odd:
            session.close()
        found["closed"] = outcome(lambda: session.run("train", good_inputs()))
    return found


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    first, second = on_ranks(2, mistakes, tmp_path_factory.mktemp("ranks"))
    assert first == second
    return first


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("tape", "InputError: ranks 0 and 1 differ in the program 'train'"),
        ("state", "InputError: ranks 0 and 1 differ in the tensor 'w'"),
        ("device", "DeviceError: rank 1: unknown device 'abacus'"),
        ("threads", "InputError: ranks 0 and 1 differ in the device (cpu, threads=1"),
        ("refusal", "InputError: program 'train' cannot be split among ranks"),
        ("shape", "InputError: rank 1: the input 'x' needs the shape (batch, 4), not (3, 5)"),
        ("single", "InputError: rank 1: program 'train' cannot take a batch of 1"),
        ("shared", "InputError: ranks 0 and 1 differ in the input 'scale', which has no batch axis"),
        ("empty", "InputError: program 'train' needs an example on at least one rank"),
        ("keep", "InputError: ranks 0 and 1 differ in the ids to keep"),
        ("write", "InputError: ranks 0 and 1 differ in the tensor 'lr'"),
        ("closed", "TapeError: rank 1: the session is closed"),
    ],
)
def test_all_ranks_raise_the_same_error(found, mistake, message):
    assert found[mistake].startswith(message)


@pytest.mark.parametrize(("mistake", "change"), [("label", {"y": [0, 7, 1]}), ("token", {"token": [0, 0, 2]})])
def test_a_bad_index_is_reported_as_one_process_would(found, mistake, change):
    with tg.Session(recorded(stateful), "reference") as session:
        alone = outcome(lambda: session.run("train", good_inputs() | change))
    assert found[mistake] == alone.replace("InputError: ", "InputError: rank 1: ")


def test_a_failed_step_changes_nothing_and_training_can_go_on(found):
    assert found["changed"] == []
    assert found["recovered"] == (None, 1)


def crash(comm):
    with tg.Session(recorded(labels), "reference", comm=comm) as session:
        if comm.rank == 1:
            raise RuntimeError("the script's own mistake")
        session.run("train", next(batches([3])))


def test_an_uncaught_exception_on_one_rank_ends_the_job(tmp_path):
    with started([2, "-m", "tests.distributed.jobs", __name__, "crash"], cwd=tmp_path) as process:
        _, stderr = process.communicate(timeout=DEADLINE)
    assert process.returncode != 0
    assert "the script's own mistake" in stderr
