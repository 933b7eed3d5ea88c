import threading
import tracemalloc

import numpy as np
import pytest

import tapegraph as tg
from tapegraph.files.arrays import read_arrays
from tapegraph.opcodes.sizes import BATCH
from tapegraph.tape import data_of
from tapegraph.training.examples import BATCHES_AHEAD, Examples, FileColumn


def examples(shapes, **arrays):
    tape = tg.Tape()
    with tape.record("train"):
        for name, shape in zip(arrays, shapes, strict=True):
            tape.input(name, shape)
    return Examples.from_arrays(data_of(tape).programs["train"], arrays)


def test_each_input_is_sliced_on_its_own_batch_axes():
    grid = np.arange(12).reshape(3, 4)
    shapes = [(3, "batch"), ("batch", "batch"), (3 * BATCH,), (3, 4), ("batch", 1)]

    found = examples(shapes, steps=grid, pairs=np.diag([1, 2, 3, 4]), rows=grid.ravel(), mask=grid, y=grid[0])

    assert len(found) == 4
    assert {name: array.tolist() for name, array in found.take(np.array([3, 1])).items()} == {
        "steps": [[3, 1], [7, 5], [11, 9]],
        "pairs": [[4, 0], [0, 2]],
        "rows": [9, 10, 11, 3, 4, 5],
        "mask": grid.tolist(),
        "y": [[3], [1]],
    }


def test_arrays_of_just_the_fixed_shapes_are_one_example_and_stay_in_order():
    found = examples([(3,)], sequence=np.arange(3))

    assert len(found) == 1
    assert found.take(np.array([0]))["sequence"].tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(BATCH + 1,), ("batch",)], "cannot be split"),
        ([(4 * BATCH,), ("batch",)], r"needs the shape \(4\*batch,\), not \(6,\)"),
        ([(2,), (2,)], "other arrays hold more examples"),
    ],
)
def test_data_that_cannot_be_split_is_refused(shapes, message):
    with pytest.raises(tg.InputError, match=message):
        examples(shapes, x=np.zeros(6), y=np.zeros(2))


@pytest.mark.parametrize("fortran_order", [False, True])
def test_a_npy_file_is_read_a_batch_at_a_time(tmp_path, fortran_order):
    written = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.float64, (1_000_000, 4, 4), fortran_order)
    written[765_432] = 1
    written.flush()

    tracemalloc.start()
    found = examples([("batch", 1, 4, 4)], x=read_arrays(tmp_path / "x.npy"))
    found.fingerprint()
    batch = found.take(np.array([765_432, 5]))["x"]
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    assert batch.sum((1, 2, 3)).tolist() == [16, 0]
    assert peak < written.nbytes / 100


def test_files_are_read_ahead_but_only_so_far():
    read, last_ahead = [], threading.Event()

    def reader(path):
        read.append(path)
        if path == BATCHES_AHEAD:
            last_ahead.set()
        return np.array(path)

    batches = Examples({"x": FileColumn(list(range(50)), reader)}, {}).each(np.arange(50)[:, None])

    assert next(batches)["x"] == [0]
    assert last_ahead.wait(timeout=300)
    batches.close()
    assert read == list(range(1 + BATCHES_AHEAD))
