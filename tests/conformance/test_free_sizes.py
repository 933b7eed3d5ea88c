"""Every operation again, recorded with its sizes left free and saved, must give what it gives with them fixed."""

from dataclasses import replace

import pytest

import tapegraph as tg
from tests.conformance.case import Free
from tests.conformance.test_conformance import FORMULAS, assert_as_expected, case_name

# Dart's opcodes hold fixed sizes, and a program has a fixed number of tensors.
REFUSALS = {"conv2d_multi_channel": "not known until the program runs", "split": "a fixed number of pieces"}


def freed(case):
    """With a name of its own for each axis of the inputs, unless that is empty or is there to broadcast."""
    # The kernel of a convolution's weight cannot be free. Nor can a recurrent layer's hidden size.
    weights = [1, 3] if "residual" in case.name else [1]
    fixed = weights if "conv" in case.name else [2] if "recurrent" in case.name else []
    positions = set(range(len(case.inputs))).difference(fixed)
    inputs = [
        Free(array, **{f"n{i}_{axis}": axis for axis, size in enumerate(array.shape) if size > 1 and i in positions})
        for i, array in enumerate(case.arrays)
    ]
    return replace(case, inputs=tuple(inputs))


@pytest.mark.parametrize("case", [case.instances[0] for case in FORMULAS], ids=case_name)
def test_free_sizes_give_the_same_results(case, tmp_path):
    _, (run,) = case.make("float64")
    if refusal := REFUSALS.get(case.name.split()[0]):
        with pytest.raises(tg.ShapeError, match=refusal):
            freed(case)._tape("float64")
        return
    tape, _ = freed(case)._tape("float64")
    tape.save(tmp_path / "free.tape")
    with tg.Session(tg.load(tmp_path / "free.tape"), "reference") as session:
        assert_as_expected(session.run("main", run.inputs), run.expected, "free")
