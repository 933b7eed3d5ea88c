"""A tape keeps its decoded programs, and never a stale one."""

import pickle
from dataclasses import replace

import numpy as np
import pytest

import tapegraph as tg
from tapegraph.opcodes.tape_data import Kind
from tapegraph.runtime.verifier import decoded
from tapegraph.tape import data_of


@pytest.fixture
def tape():
    tape = tg.Tape()
    total = tape.state("total", np.zeros(3, np.float32))
    with tape.record("add"):
        total.copy_(total + tape.input("x", ("batch", 3)).sum(0))
    return tape


def add(tape):
    data = data_of(tape)
    return decoded(data, data.programs["add"])


def test_a_program_is_decoded_once(tape):
    assert add(tape) is add(tape)
    assert {"x", "total"} <= add(tape).reads.keys()
    assert list(add(tape).changed) == ["total"]
    assert add(pickle.loads(pickle.dumps(tape))).changed == add(tape).changed


def test_a_changed_declaration_is_noticed(tape):
    tensors = data_of(tape).tensors
    assert add(tape).scope.kind("total") is Kind.STATE
    tensors["total"] = replace(tensors["total"], kind=Kind.FROZEN)
    assert add(tape).scope.kind("total") is Kind.FROZEN
    tensors["total"] = replace(tensors["total"], shape=(4,))
    with pytest.raises(tg.ShapeError):
        add(tape)


def test_a_program_that_is_recorded_again_is_decoded_again(tape):
    assert add(tape).changed
    with tape.record("add"):
        tape.output("total", tape.tensor("total"))
    assert not add(tape).changed
