"""The attention kernels, against the formula in float64 and its derivative."""

from contextlib import closing
from dataclasses import replace

import pytest

from tapegraph.runtime.devices import choose_target
from tapegraph.runtime.executor import Executor
from tapegraph.tape import data_of
from tests.runtime.attention import (
    CASES,
    HIDING,
    LONG,
    check_dropout,
    check_hidden_keys,
    check_memory,
    formula,
    plan_of,
    recorded,
)
from tests.support import needs_bfloat16, norm_error, relative_error, to_bfloat16


def run(tape, dy, **settings):
    target = replace(choose_target("cpu", 2, **settings), guard_bytes=64)
    assert [step.kernel for step in plan_of(tape, target).steps].count("attention") == 2
    with closing(Executor(data_of(tape), target)) as executor:
        return executor.run("main", {"dy": dy})


@pytest.mark.parametrize("name", CASES)
def test_attention_and_its_gradients_follow_the_formula(name):
    shapes, mask, settings = CASES[name]
    tape, operands, dy = recorded(shapes, mask, **settings)
    found = run(tape, dy)
    for result, expected in formula(*operands, dy, mask, **settings).items():
        assert relative_error(found[result], expected) < 3e-6, result


@needs_bfloat16
@pytest.mark.parametrize("name", CASES)
def test_bfloat16_rounds_the_operands_and_the_weights(name):
    shapes, mask, settings = CASES[name]
    tape, operands, dy = recorded([(*shape[:3], max(17, shape[3])) for shape in shapes], mask, **settings)
    found = run(tape, dy, precision="bfloat16")
    for result, expected in formula(*map(to_bfloat16, (*operands, dy)), mask, **settings).items():
        assert norm_error(found[result], expected) < 2**-8, result
        assert 2**-12 < relative_error(found[result], expected) < 2**-6, result


def test_float64_keeps_its_digits():
    tape, operands, dy = recorded([(1, 2, 53, 5)] * 3, dtype="float64", is_causal=True)
    found = run(tape, dy)
    for result, expected in formula(*operands, dy, is_causal=True).items():
        assert relative_error(found[result], expected) < 1e-14, result


def test_dropout_drops_what_the_spelled_out_form_drops():
    check_dropout("cpu")


@pytest.mark.parametrize("name", HIDING)
def test_hidden_keys_are_not_read(name):
    check_hidden_keys("cpu", HIDING[name])


@pytest.mark.parametrize("name", LONG)
def test_memory_is_linear_in_the_length(name):
    check_memory(choose_target("cpu", 2), LONG[name])
