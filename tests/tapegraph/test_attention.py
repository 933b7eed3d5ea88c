"""What attention accepts, and how its dropout and its statistics behave among other commands."""

import math
from dataclasses import replace

import numpy as np
import pytest

import tapegraph as tg
from tapegraph.opcodes.codec import encode
from tapegraph.opcodes.operands import Role
from tapegraph.opcodes.tape_data import Phase, Section
from tapegraph.tape import data_of
from tests.conformance.cases.attention import attention
from tests.support import evaluate, instructions, relative_error

KEYS = 32


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape)


def test_the_key_and_the_value_may_be_grouped_differently():
    arrays = normal(6, 2, 3), normal(2, 4, 3), normal(3, 4, 5)
    y, _ = evaluate(lambda *given: tg.scaled_dot_product_attention(*given, None, None, enable_gqa=True), *arrays)
    assert relative_error(y, attention(*arrays, enable_gqa=True)) < 1e-12


@pytest.fixture
def dropping(tape):
    """Its values are the identity, so that it gives the weights."""
    with tape.record("attend"):
        value = tape.input("value", (KEYS, KEYS))
        tape.output("y", tg.scaled_dot_product_attention(tg.zeros(4, 1), tg.zeros(KEYS, 1), value, dropout_p=0.5))
    return tape


def test_each_call_drops_other_weights_and_its_gradient_the_same(dropping):
    with dropping.record("main"):
        for name in "ab":
            value = dropping.input(name, (KEYS, KEYS), requires_grad=True)
            y = dropping.call("attend", {"value": value})["y"]
            y.backward()
            dropping.output(f"weights of {name}", y)
    with tg.Session(dropping, "reference") as session:
        runs = [session.run("main", dict.fromkeys("ab", np.eye(KEYS)), ["a_grad", "b_grad"]) for _ in range(2)]

    assert len({run[f"weights of {name}"].tobytes() for run in runs for name in "ab"}) == 4
    for run in runs:
        for name in "ab":
            np.testing.assert_array_equal(run[f"{name}_grad"][:, 0], run[f"weights of {name}"].sum(0))


@pytest.mark.parametrize("name", ["top", "share"])
def test_the_statistics_have_no_gradient(dropping, name):
    statistic = getattr(instructions(dropping, "attend")[-1], name).id
    with dropping.record("main"):
        value = dropping.input("value", (KEYS, KEYS), requires_grad=True)
        result = dropping.call("attend", {"value": value}, [statistic])[statistic]
        with pytest.raises(tg.TapeError, match="ATTENTION has no gradient for its output"):
            result.backward()


OPERANDS = {"query": (4, 3, 5), "key": (2, 6, 5), "value": (2, 6, 7), "mask": (3, 6)}


def loaded_with(path, opcode, change):
    """Saves and loads a tape whose command of this opcode has the operands that ``change(command, tape)`` gives."""
    tape = tg.Tape()
    with tape.record("main"):
        inputs = [tape.input(name, shape, requires_grad=True) for name, shape in OPERANDS.items()]
        tg.scaled_dot_product_attention(*inputs, dropout_p=0.5, enable_gqa=True).sum().backward()
    commands = [
        each.replace(**change(each, tape)) if each.name == opcode else each for each in instructions(tape, "main")
    ]
    encoded, programs = b"".join(encode(each, {}) for each in commands), data_of(tape).programs
    programs["main"] = replace(programs["main"], commands=encoded, sections=(Section(len(encoded), Phase.FORWARD, ""),))
    tape.save(path)
    return tg.load(path)


DAMAGES = {
    "a longer last axis": lambda ref: np.zeros((*ref.shape[:-1], ref.shape[-1] + 1), ref.dtype),
    "a longer first axis": lambda ref: np.zeros((ref.shape[0] + 3, *ref.shape[1:]), ref.dtype),
    "one more axis": lambda ref: np.zeros((2, 2, *ref.shape), ref.dtype),
    "float64": lambda ref: np.zeros(ref.shape, np.float64),
    "int32": lambda ref: np.zeros(ref.shape, np.int32),
}


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("opcode", ["ATTENTION", "ATTENTION_BACKWARD"])
def test_a_file_in_which_any_tensor_does_not_fit_is_refused(opcode, damage, tmp_path):
    path = tmp_path / "damaged.tape"
    (sound,) = (each for each in instructions(loaded_with(path, opcode, lambda *_: {}), "main") if each.name == opcode)
    for name, ref in sound.named_refs(*Role):
        with pytest.raises(tg.FormatError, match=rf"damaged.tape.*command \d+ \({opcode}\) at byte"):
            loaded_with(
                path, opcode, lambda _, tape, name=name, ref=ref: {name: tape.state("wrong", DAMAGES[damage](ref))._ref}
            )


@pytest.mark.parametrize(
    ("operands", "message"),
    [
        ({"p": 1.5}, "the probability p is 1.5, not between 0 and 1"),
        ({"p": -0.5}, "the probability p is -0.5, not between 0 and 1"),
        ({"p": math.nan}, "the probability p is nan, not between 0 and 1"),
        ({"draw": None}, "the probability p is 0.5, but there is no draw"),
        ({"grouped": False}, "do not broadcast together"),
    ],
)
@pytest.mark.parametrize("opcode", ["ATTENTION", "ATTENTION_BACKWARD"])
def test_a_file_with_a_wrong_setting_is_refused(opcode, operands, message, tmp_path):
    with pytest.raises(tg.FormatError, match=rf"\({opcode}\) at byte .*{message}"):
        loaded_with(tmp_path / "damaged.tape", opcode, lambda *_: operands)


def test_a_file_with_the_gradient_of_no_mask_is_refused(tmp_path):
    with pytest.raises(tg.FormatError, match=r"dmask is .*, but mask is absent"):
        loaded_with(tmp_path / "damaged.tape", "ATTENTION_BACKWARD", lambda *_: {"mask": None})
