"""Plans on disk: they run as fresh ones do, and no other program or setting meets them."""

from dataclasses import replace

import numpy as np
import pytest

import tapegraph as tg
from tapegraph.opcodes.primitives.patterns import pattern_of
from tapegraph.runtime import cache, plan_cache
from tapegraph.runtime.arrays import input_sizes
from tapegraph.runtime.devices import choose_target
from tapegraph.runtime.plan_cache import PlanCache
from tapegraph.tape import data_of
from tests.conformance.test_conformance import CASES
from tests.robustness.support import output_of, start_python


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Every plan counts as slow. An absolute subfolder takes the plans, and leaves the kernels where they are."""
    monkeypatch.setattr(plan_cache, "FOLDER", str(tmp_path / "plans"))
    monkeypatch.setattr(plan_cache, "SLOW_SECONDS", 0)
    return tmp_path / "plans"


def forbid_planning(monkeypatch):
    monkeypatch.setattr(plan_cache, "make_plan", lambda *_: pytest.fail("the plan was made again"))


def model(seed=0, factor=2.0, vocabulary=9):
    """It has packed weights, Winograd, random numbers, an index check and an update."""
    tape, rng = tg.Tape(seed=seed), np.random.default_rng(0)
    table = tape.parameter("table", rng.standard_normal((vocabulary, 32), np.float32))
    weight = tape.state("weight", rng.standard_normal((32, 32, 3, 3), np.float32))
    with tape.record("main"):
        image = tg.embedding(tape.input("ids", ("batch", 12, 12), "int64"), table).permute(0, 3, 1, 2)
        y = tg.dropout(tg.conv2d(image, weight, padding=1), 0.5) * factor
        y.mean().backward()
        tg.optim.SGD([table], lr=0.1).step()
        tape.output("y", y)
    return tape


IDS = {"ids": np.arange(2 * 144).reshape(2, 12, 12) % 9}


def two_steps(tape):
    with tg.Session(tape, "cpu", 2) as session:
        return [session.run("main", IDS)["y"].tobytes() for _ in range(2)], session.read("table").tobytes()


def planned(tape, batch=2, keep=(), **settings):
    data = data_of(tape)
    target = replace(choose_target("cpu", 2), **settings)
    return PlanCache(data, target).plan(data.programs["main"], {"batch": batch}, keep)


def test_a_stored_plan_gives_the_same_bits_and_the_same_errors(folder, monkeypatch):
    fresh = two_steps(model())
    forbid_planning(monkeypatch)
    assert two_steps(model()) == fresh
    with tg.Session(model(), "cpu", 2) as session, pytest.raises(tg.InputError, match=r"command 0 .* 'ids' holds 9 at"):
        session.run("main", {"ids": IDS["ids"] + 1})


def test_every_kind_of_step_comes_back_as_it_was(folder):
    def described(plan):
        graph = plan.graph
        tables = [list(each.items()) for each in (graph.inputs, graph.results, graph.new_values, graph.owners)]
        persistent = [(each, each.tensor_id, each.changes) for each in graph.persistent.values()]
        parts = plan.packing, plan.steps, tables, persistent, graph.checks, list(plan.offsets.items()), plan.arena_bytes
        return pattern_of(*parts)[0]

    for case in CASES:
        tape, (run, *_) = case.make("float32")
        data = data_of(tape)
        plans, program = PlanCache(data, choose_target("cpu", 2)), data.programs[run.program]
        sizes = input_sizes(program, [np.shape(run.inputs[name]) for name in program.inputs])
        first, second = (plans.plan(program, sizes, tuple(run.expected)) for _ in range(2))
        assert described(first) == described(second), case.name
    assert len(list(folder.iterdir())) > len(CASES) / 2


def test_whatever_changes_a_plan_changes_its_key(folder, monkeypatch):
    machine = choose_target("cpu").machine
    variants = [
        lambda: planned(model()),
        lambda: planned(model(seed=1)),
        lambda: planned(model(factor=3.0)),
        lambda: planned(model(vocabulary=10)),
        lambda: planned(model(), batch=3),
        lambda: planned(model(), keep=("table",)),
        lambda: planned(model(), threads=3),
        lambda: planned(model(), allow_winograd=False),
        lambda: planned(model(), machine=machine._replace(features=machine.features ^ {"neon"})),
        lambda: (monkeypatch.setenv("TAPEGRAPH_MAX_STRIDE_PHASES", "99"), planned(model())),
        lambda: (monkeypatch.setenv("TAPEGRAPH_MAX_UNROLLED_STEPS", "99"), planned(model())),
        lambda: (monkeypatch.setattr(cache, "source_digest", lambda _: "edited"), planned(model())),
    ]
    for count, variant in enumerate(variants, 1):
        variant()
        assert len(list(folder.iterdir())) == count


@pytest.mark.parametrize("damage", [lambda _: b"", lambda whole: whole[:-9], lambda whole: whole[:-1] + b"\x7f"])
def test_a_damaged_entry_is_made_again(folder, damage):
    fresh = two_steps(model())
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(whole := entry.read_bytes()))
    assert two_steps(model()) == fresh
    assert entry.read_bytes() == whole


def test_a_folder_that_cannot_be_written_only_costs_time(folder):
    folder.write_text("a file is in the way")
    assert two_steps(model()) == two_steps(model())


def test_quick_plans_are_not_stored(folder, monkeypatch):
    monkeypatch.setattr(plan_cache, "SLOW_SECONDS", 1000)
    planned(model())
    assert not folder.exists()


def test_the_oldest_entries_go_when_the_folder_is_full(folder, monkeypatch):
    planned(model(), 2)
    (first,) = folder.iterdir()
    (notes := folder / "notes").write_text("not ours")
    monkeypatch.setattr(plan_cache, "MAX_FOLDER_BYTES", int(2.5 * first.stat().st_size))
    for batch in (3, 4, 5):
        planned(model(), batch)
    assert (first.exists(), notes.exists(), len(list(folder.iterdir()))) == (False, True, 3)


OTHER_PROCESS = """
import sys
from tapegraph.runtime import plan_cache
from tests.runtime.test_plan_cache import model, planned
plan_cache.FOLDER, plan_cache.make_plan = sys.argv[1], None
print(len(planned(model()).steps))
"""


def test_another_process_finds_the_plan(folder):
    steps = len(planned(model()).steps)
    assert int(output_of(start_python(OTHER_PROCESS, folder))) == steps
