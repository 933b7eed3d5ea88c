"""The attention kernels, against the formula in float64 and its derivative."""

import numpy as np
import pytest

import tapegraph as tg
from tapegraph.runtime.devices import Target
from tests.conformance.case import Run
from tests.conformance.guards import replay_poisoned
from tests.emulated.machine import loaded_bytes
from tests.emulated.state import Gpu
from tests.runtime import attention
from tests.runtime.attention import HIDING, LONG, formula, padding, plan_of, recorded
from tests.support import relative_error

KERNELS = ["attention", "attention_query", "attention_key"]
CASES = {name: case for name, case in attention.CASES.items() if name != "rows too long to save"} | {
    "whole tiles": ([(1, 2, 64, 64)] * 3, None, {"is_causal": True}),
    "one query": ([(1, 2, 1, 8), *[(1, 2, 5, 8)] * 2], None, {}),
    "values wider than keys": ([(1, 1, 33, 8), (1, 1, 65, 8), (1, 1, 65, 132)], None, {}),
    "a head of three steps": ([(2, 1, 70, 130), *[(2, 1, 40, 130)] * 2], padding(40, 33, 7), {"is_causal": True}),
}


def kernels(tape):
    return [step.kernel for step in plan_of(tape, Target("cuda")).steps if step.kernel in KERNELS]


@pytest.mark.parametrize("name", CASES)
def test_attention_and_its_gradients_follow_the_formula(cuda, name):
    shapes, mask, settings = CASES[name]
    tape, operands, dy = recorded(shapes, mask, **settings)
    assert kernels(tape) == KERNELS
    ((_, found),) = replay_poisoned(tape, [Run("main", {"dy": dy.astype(np.float32)}, {})], Target("cuda"))
    for result, expected in formula(*operands, dy, mask, **settings).items():
        assert relative_error(found[result], expected) < 3e-6, result


def test_the_gradient_finds_the_same_weights_for_huge_logits(cuda):
    """A score that differed from the forward pass's in its last bit would change its weight many times over."""
    tape, operands, dy = recorded([(1, 1, 70, 83)] * 3, scale=1e7)
    with tg.Session(tape, cuda) as session:
        found, expected = session.run("main", {"dy": dy}), formula(*operands, dy, scale=1e7)
    assert max(relative_error(found[name], expected[name]) for name in ("y", "dv")) < 3e-6


def test_the_oldest_gpu_runs_the_same_kernels(stand_in):
    stand_in.gpus = [Gpu(capability=(7, 5))]
    tape, operands, dy = recorded([(1, 1, 40, 8)] * 3)
    with tg.Session(tape, "cuda") as session:
        found = session.run("main", {"dy": dy})
    assert max(relative_error(found[name], value) for name, value in formula(*operands, dy).items()) < 3e-6


def test_dropout_drops_what_the_spelled_out_form_drops(cuda):
    attention.check_dropout(cuda)


@pytest.mark.parametrize("name", HIDING)
def test_hidden_keys_are_not_read(cuda, name):
    attention.check_hidden_keys(cuda, HIDING[name])


@pytest.mark.parametrize("name", LONG)
def test_memory_is_linear_in_the_length(name):
    attention.check_memory(Target("cuda"), LONG[name])


@pytest.mark.parametrize(
    ("queries", "keys", "features", "stores"),
    [(1, 5000, 64, True), (16, 5000, 64, False), (1024, 1024, 512, True), (3000, 3000, 260, False)],
)
def test_scores_are_stored_only_while_they_are_a_few_times_the_operands(queries, keys, features, stores):
    tape = recorded([(1, 1, queries, features), *[(1, 1, keys, features)] * 2])[0]
    assert kernels(tape) == ([] if stores else KERNELS)


@pytest.mark.parametrize(("is_causal", "visible"), [(False, 1), (True, 0.6)])
def test_a_loaded_operand_serves_a_whole_tile_and_hidden_tiles_are_skipped(stand_in, is_causal, visible):
    length, features = 256, 64
    tape, _, dy = recorded([(1, 1, length, features)] * 3, is_causal=is_causal)
    with tg.Session(tape, "cuda") as session:
        before = loaded_bytes()
        session.run("main", {"dy": dy})
    # Two operands pass each tile of 64 rows forward, and each tile of 32 in both launches of the gradient. The rest
    # is each tile's own operands, the rows' statistics and the copies.
    streamed = visible * 2 * (length / 64 + 2 * length / 32)
    assert streamed < (loaded_bytes() - before) / (4 * length * features) < 2.2 * streamed


def test_dropout_refuses_more_weights_than_it_can_number():
    shapes = [(1, 1, 2**16, 4)] * 3
    assert kernels(recorded(shapes)[0]) == KERNELS
    with pytest.raises(tg.DeviceError, match="would index 4,294,967,296 elements"):
        kernels(recorded(shapes, dropout_p=0.1)[0])
