"""Steps on three ranks against the same steps in one process."""

import numpy as np
import pytest

import tapegraph as tg
from tapegraph.distributed import ranks as ranks_module
from tapegraph.distributed.stages import split_program
from tapegraph.runtime.devices import cuda_problem, usable_cores
from tapegraph.session import executor_of
from tapegraph.tape import data_of
from tests import emulated
from tests.distributed import programs
from tests.distributed.jobs import on_ranks
from tests.distributed.programs import EXACT, batches, recorded, state
from tests.support import relative_error

# Each rank's examples: even, uneven with a rank whose labels are all ignored, and with empty ranks.
SPLITS = [(2, 2, 2), (2, 4, 1), (0, 1, 2), (1, 0, 0)]
NORM_SPLITS = [(2, 5, 0)]


def slices(splits, rank):
    """The whole batches for a rank of None."""
    for split, batch in zip(splits, batches(map(sum, splits)), strict=True):
        start, end = (0, None) if rank is None else (sum(split[:rank]), sum(split[: rank + 1]))
        yield {name: array[start:end] for name, array in batch.items()}


def trained(tape, comm=None, device="reference", splits=SPLITS, keep=()):
    with tg.Session(tape, device, comm=comm) as session:
        results = [session.run("train", inputs, keep) for inputs in slices(splits, comm and comm.rank)]
        return results, state(session)


def accumulated(comm=None):
    tape = recorded(lambda net: (programs.labels(net) + (net.w**2).mean()).backward(accumulate=True))
    with tape.record("apply"):
        tg.clip_grad_norm_(tape.parameters(), 1)
        tg.optim.Adam(tape.parameters()).step()
    with tg.Session(tape, "reference", comm=comm) as session:
        for step, inputs in enumerate(slices(SPLITS, comm and comm.rank)):
            session.run("train", inputs)
            if step == 2:
                session.run("apply")
        return [], state(session)


def called(comm=None):
    """It steps by a called backward pass, and another program parts the parameters' counts."""
    tape = recorded(lambda net: programs.many_parts(net).backward())
    for program, parameters in (("both", "[wb]"), ("one", "w")):
        with tape.record(program):
            x, y = tape.input("x", ("batch", 4), "float64"), tape.input("y", ("batch",), "int64")
            tape.call("train", {"x": x, "y": y})
            tg.optim.Adam(tape.parameters(parameters), lr=0.1).step()
    with tg.Session(tape, "reference", comm=comm) as session:
        for program, inputs in zip(["one", "both"] * 2, slices(SPLITS, comm and comm.rank), strict=True):
            session.run(program, inputs)
        return [], state(session)


def normed(net):
    mean, variance = net.tape.state("mean", np.zeros(4)), net.tape.state("variance", np.ones(4))
    twice = sum(tg.batch_norm(x, mean, variance, training=True) for x in (net.x, 2 * net.x))
    return tg.cross_entropy(tg.linear(twice, net.w), net.y)


def dropped(net):
    net.tape.output("mask", tg.dropout(tg.zeros_like(net.x).unsqueeze(2).expand(-1, -1, 32) + 1, 0.5))
    keys, values = tg.zeros(32, 4, dtype="float64"), tg.one_hot(tg.arange(32), 32).to("float64")
    for name, queries in (("weights", net.x), ("shared weights", net.w)):
        net.tape.output(name, tg.scaled_dot_product_attention(queries, keys, values, dropout_p=0.5))
    return programs.labels(net)


def every_case(comm):
    results = {name: trained(recorded(body), comm) for name, body in EXACT.items()}
    results["accumulated"] = accumulated(comm)
    results["called"] = called(comm)
    results["kept"] = trained(recorded(programs.labels), comm, keep=["w_grad", "w"])
    results["mixed_types"] = trained(recorded(programs.mixed_types), comm)
    results["layers"] = trained(recorded(programs.layers), comm, splits=SPLITS[1:2])
    results["normed"] = trained(recorded(normed), comm, splits=NORM_SPLITS)
    results["dropped"] = trained(recorded(dropped), comm, splits=[(2, 2, 2)] * 2)
    with tg.Session(recorded(programs.labels), "reference", comm=comm) as session:
        session.run("train", next(slices(SPLITS, comm.rank)))
        for name, value in data_of(recorded(programs.labels)).values.items():
            session.write(name, value)
        session.save(f"rank{comm.rank}.tape")
    return results


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def ranks(folder):
    return on_ranks(3, every_case, folder)


def assert_same_state(states):
    for other in states[1:]:
        assert {name: each.tobytes() for name, each in other.items()} == {
            name: each.tobytes() for name, each in states[0].items()
        }


def assert_matches(outcomes, expected, tolerance=1e-12):
    """A result with a batch axis is the ranks' own slices end to end. Any other is the same on all."""
    assert_same_state([values for _, values in outcomes])
    pairs = [(outcomes[0][1], expected[1])]
    for step, wanted in enumerate(expected[0]):
        results = [steps[step] for steps, _ in outcomes]
        sliced = {name for name, value in wanted.items() if any(each[name].shape != value.shape for each in results)}
        assert_same_state([{name: each[name] for name in each.keys() - sliced} for each in results])
        pairs.append((results[0] | {name: np.concatenate([each[name] for each in results]) for name in sliced}, wanted))
    for actual, wanted in pairs:
        assert actual.keys() == wanted.keys()
        for name, value in wanted.items():
            assert actual[name].dtype == value.dtype
            if value.dtype.kind == "f":
                assert relative_error(actual[name], value) < tolerance, name
            else:
                np.testing.assert_array_equal(actual[name], value)


@pytest.mark.parametrize("name", EXACT)
def test_ranks_end_where_one_process_does(ranks, name):
    assert_matches([each[name] for each in ranks], trained(recorded(EXACT[name])))


def test_gradients_accumulate_across_runs(ranks):
    assert_matches([each["accumulated"] for each in ranks], accumulated())


def test_a_called_backward_pass_and_separate_counts(ranks):
    assert_matches([each["called"] for each in ranks], called())


def test_a_kept_gradient_is_the_global_one(ranks):
    assert_matches([each["kept"] for each in ranks], trained(recorded(programs.labels), keep=["w_grad", "w"]))


def test_gradients_of_two_types(ranks):
    assert_matches([each["mixed_types"] for each in ranks], trained(recorded(programs.mixed_types)), 1e-6)


def test_attention_recurrence_and_instance_norm(ranks):
    assert_matches([each["layers"] for each in ranks], trained(recorded(programs.layers), splits=SPLITS[1:2]), 1e-4)


def test_weighted_loss_and_regulariser_match_pytorch(ranks, torch):
    functional, start = torch.nn.functional, data_of(recorded(programs.labels)).values
    losses = {
        "class_weights": lambda logits, y, *_: functional.cross_entropy(
            logits, y, torch.tensor([0.2, 1, 3], dtype=torch.float64), label_smoothing=0.1
        ),
        "regulariser": lambda logits, y, w, v, hidden: (
            0.1 * (w**2).sum() + functional.cross_entropy(logits, y) - v.abs().mean() + 0.01 * hidden.sum()
        ),
    }
    for name, loss in losses.items():
        w, b, v = parameters = [torch.tensor(start[each], requires_grad=True) for each in "wbv"]
        optimizer = torch.optim.SGD(parameters, lr=0.1, momentum=0.5)
        for inputs in slices(SPLITS, None):
            hidden = torch.tanh(torch.from_numpy(inputs["x"]) @ w.T + b)
            optimizer.zero_grad()
            loss(hidden @ v.T, torch.from_numpy(inputs["y"]), w, v, hidden).backward()
            optimizer.step()
        assert relative_error(ranks[2][name][1]["w"], w.detach().numpy()) < 1e-12


def test_running_statistics_are_the_ranks_weighted_average(ranks):
    assert_same_state([each["normed"][1] for each in ranks])
    values, parts = ranks[0]["normed"][1], [next(slices(NORM_SPLITS, rank))["x"] for rank in (0, 1)]
    mean = np.concatenate(parts).mean(0)
    variance = np.average([part.var(0, ddof=1) for part in parts], 0, [len(part) for part in parts])
    assert relative_error(values["mean"], 0.9 * 0.1 * mean + 0.1 * 2 * mean) < 1e-12
    assert relative_error(values["variance"], 0.9 * (0.9 + 0.1 * variance) + 0.1 * 4 * variance) < 1e-12


def test_each_rank_and_step_draws_its_own_dropout_mask(ranks):
    for name, count in (("mask", 6), ("weights", 6), ("shared weights", 2)):
        assert len({step[name].tobytes() for each in ranks for step in each["dropped"][0]}) == count, name
    assert_same_state([each["dropped"][1] for each in ranks])
    assert ranks[0]["dropped"][1]["train.runs"] == 2


def test_the_file_does_not_change(ranks, folder):
    recorded(programs.labels).save(folder / "alone.tape")
    assert (folder / "rank1.tape").read_bytes() == (folder / "alone.tape").read_bytes()


def test_a_weight_used_many_times_is_sent_once():
    def body(net):
        return sum(tg.cross_entropy(net.hidden @ (net.v * scale).T, net.y) for scale in (1, 2, 3)) + (net.v**2).sum()

    data = data_of(recorded(body))
    (buffer,) = split_program(data, data.programs["train"]).buffers
    # The parameters, the three losses, and the count of failures.
    assert buffer.count == 24 + 6 + 18 + 3 + 1


DEVICE_SPLITS = [(5, 5), (0, 5)]


def clipped_on(device, comm):
    return trained(recorded(programs.clipped, "float32"), comm, device, DEVICE_SPLITS)


def on_cpu(comm):
    threads = []
    for wanted in (None, 3):
        with tg.Session(recorded(programs.labels), "cpu", wanted, comm=comm) as session:
            threads.append(executor_of(session).target.threads)
    return clipped_on("cpu", comm), threads


def on_cuda(comm):
    if cuda_problem() is None:
        return clipped_on("cuda", comm)
    with emulated.plugged_in():
        return clipped_on("cuda", comm)


def test_cpu_ranks_share_the_cores(tmp_path):
    outcomes, threads = zip(*on_ranks(2, on_cpu, tmp_path), strict=True)
    assert_matches(outcomes, clipped_on("reference", None), 1e-5)
    assert threads == ([max(1, usable_cores() // 2), 3],) * 2


def test_cuda_ranks(cuda, tmp_path):
    assert_matches(on_ranks(2, on_cuda, tmp_path), clipped_on("reference", None), 1e-5)


def sum_in_messages(comm):
    class Counting:
        Get_rank, Get_size, Ibarrier = comm.Get_rank, comm.Get_size, comm.Ibarrier

        def Allreduce(self, source, target):  # noqa: N802  MPI's name.
            counts.append(target.size)
            comm.Allreduce(source, target)

    ranks_module.MAX_MESSAGE_ELEMENTS, counts, buffer = 4, [], np.arange(10.0) * (comm.Get_rank() + 1)
    ranks_module.Ranks(Counting()).add_up([buffer])
    return counts, buffer.tolist()


def test_a_buffer_too_long_for_one_message_is_summed_in_several(tmp_path):
    assert ranks_module.MAX_MESSAGE_ELEMENTS < 2**31
    assert on_ranks(2, sum_in_messages, tmp_path) == [([4, 4, 2], list(range(0, 30, 3)))] * 2
