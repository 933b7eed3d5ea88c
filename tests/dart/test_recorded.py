"""Tapes that the Dart front end recorded."""

import numpy as np
import pytest

import tapegraph as tg
from tests.conformance.cases.dart import CASES
from tests.conformance.philox import philox
from tests.dart import recordings
from tests.dart.case import converted
from tests.dart.table import TABLE, run_table
from tests.dart.wire import as_tuples, raw
from tests.support import instructions


def step(session, programs, times=1):
    for _ in range(times):
        for program in programs:
            session.run(program)


def test_recordings_and_conformance_cases_each_use_all_101_opcodes():
    tapes = map(recordings.tape, recordings.NAMES)
    recorded = {each.number for tape in tapes for name in tape.programs for each in instructions(tape, name)}
    assert (len(recordings.NAMES), len(recorded)) == (31, 101)
    assert recorded == {op.value for op in tg.Op if op < 4096}
    assert recorded == set(TABLE) == {command[0] for case in CASES for command in case.commands}


@pytest.mark.parametrize("name", recordings.NAMES)
def test_recording_replays(device, name):
    tape, expected = recordings.tape(name), recordings.pool(name, "expected")
    with tg.Session(tape, device) as session:
        step(session, tape.programs)
        recordings.assert_close({tensor_id: session.read(tensor_id) for tensor_id in expected}, expected)


@pytest.mark.parametrize("name", recordings.NAMES)
def test_the_numpy_table_gives_the_recorded_results(name):
    tape, pool = recordings.tape(name), converted(recordings.pool(name), "float64")
    for program in tape.programs:
        run_table(as_tuples(tape, program), pool)
    recordings.assert_close(pool, recordings.pool(name, "expected"))


@pytest.mark.parametrize("name", recordings.NAMES)
def test_bytes_and_pool_survive_save_and_load(name, tmp_path):
    recordings.tape(name).save(tmp_path / "dart.tape")
    loaded = tg.load(tmp_path / "dart.tape")
    assert {program: bytes(loaded.commands(program)) for program in loaded.programs} == recordings.programs(name)
    with tg.Session(loaded, "reference") as session:
        for tensor_id, value in recordings.pool(name).items():
            np.testing.assert_array_equal(session.read(tensor_id), value, strict=True)


def test_adam_model_trains_as_dart_would_with_the_step_patched(device, tmp_path):
    tape, pool = recordings.tape("model_mlp_adam"), converted(recordings.pool("model_mlp_adam"), "float64")
    for run in range(6):
        for program in tape.programs:
            run_table(as_tuples(tape, program), pool, run)
    with tg.Session(tape, device) as session:
        step(session, tape.programs, 2)
        session.save(tmp_path / "halfway.tape")
    with tg.Session(tg.load(tmp_path / "halfway.tape"), device) as session:
        step(session, tape.programs, 4)
        recordings.assert_close({tensor_id: session.read(tensor_id) for tensor_id in pool}, pool)
        assert bytes(session.to_tape().commands("3-update")) == recordings.programs("model_mlp_adam")["3-update"]


def test_dropout_draws_the_next_seeds_mask_after_save_and_load(device, tmp_path):
    def dropout(seed):
        pool = {name: np.ones(200, np.float32) for name in ("x", "y", "mask")}
        return tg.from_commands({"main": raw((826, "x", "y", "mask", 0.5, seed))}, pool)

    def next_mask(tape):
        with tg.Session(tape, device) as session:
            mask = session.run("main", keep=["mask"])["mask"]
            session.save(tmp_path / "dropout.tape")
        return mask

    first, second = next_mask(dropout(41)), next_mask(tg.load(tmp_path / "dropout.tape"))
    assert (first != second).any()
    second_seed = np.uint32(philox((1, 0, 0, 0), (41, 0))[0]).view(np.int32).item()
    np.testing.assert_array_equal(second, next_mask(dropout(second_seed)))


def test_only_programs_that_advance_get_a_counter_and_it_takes_no_id_of_the_pool():
    pool = {name: np.ones(3, np.float32) for name in ("w", "g", "m", "v", "update.runs")}
    adam = (502, "w", "g", "m", "v", 0.1, 0.9, 0.999, 1e-7, 0, 0.0)
    tape = tg.from_commands({"forward": raw((10, "g")), "update": raw(adam)}, pool)
    with tg.Session(tape, "reference") as session:
        step(session, tape.programs, 2)
        assert session.read("update.runs").tolist() == [1, 1, 1]
        assert session.read("update.runs_") == 2
    with pytest.raises(tg.InputError, match="no persistent tensor"):
        tape.tensor("forward.runs")


def test_conv2d_multi_channel_emits_the_recorded_bytes():
    recorded, pool = recordings.programs("conv_valid"), recordings.pool("conv_valid")
    (theirs,) = instructions(recordings.tape("conv_valid"), "1-forward")
    tape = tg.Tape()
    with tape.record("main"):
        x = tape.input("x", pool[theirs.x.id].shape)
        w, b = tape.parameter("w", pool[theirs.w.id]), tape.parameter("b", pool[theirs.b.id])
        y = tg.conv2d_multi_channel(x, w, b, 3, 3)
        y.backward()
    ids = {theirs.x.id: "x", theirs.w.id: "w", theirs.b.id: "b", theirs.y.id: y.id}
    for phase, expected in zip(("forward", "backward"), recorded.values(), strict=True):
        for old, new in ids.items():
            for suffix in ("", "_grad"):
                expected = expected.replace(raw([old + suffix]), raw([new + suffix]))
        assert bytes(tape.commands("main", phase)) == expected
