"""The table of sizes in a file: as docs/format.md gives it, and damaged."""

import struct
from functools import reduce

import msgpack
import numpy as np
import pytest

import tapegraph as tg
from tapegraph.files.header import pack_header
from tapegraph.tape import data_of
from tests.support import sealed


def header(name="length"):
    tape = tg.Tape()
    with tape.record("main"):
        tape.output("y", tg.full((), 3 * tape.input("x", (name,)).shape[0] + 1))
    return pack_header(data_of(tape))


def with_size(tmp_path, expression):
    changed = header()
    changed["programs"][0]["sizes"][0] = expression
    (tmp_path / "a.tape").write_bytes(sealed(msgpack.packb(changed)))
    return tg.load(tmp_path / "a.tape")


def test_the_documented_layout():
    (program,) = header()["programs"]
    assert (program["required"], program["sizes"]) == (["sizes"], [["+", ["*", 3, "length"], 1], "length"])
    assert program["tensors"][0]["shape"] == [["size", 1]]
    assert program["commands"].endswith(struct.pack("<qq", -(2**63), 0))
    assert not {"required", "sizes"} & header("batch")["programs"][0].keys()


@pytest.mark.parametrize(
    "expression",
    [
        5,
        "length",
        "two words",
        "other",
        ["**", "length", 2],
        ["+", "length"],
        ["+", "length", True],
        ["//", "length", 0],
        ["scale", "length", -1.0],
        ["*", *[2**62] * 500, "length"],
        ["*", *[["+", "length", f"n{number}"] for number in range(40)]],
        ["+", *["length"] * 100_000],
        reduce(lambda inner, _: ["//", ["*", inner, 3], 7], range(30), "length"),
    ],
    ids=lambda expression: str(expression)[:30],
)
def test_a_damaged_or_huge_expression_is_refused(tmp_path, expression):
    with pytest.raises(tg.FormatError):
        with_size(tmp_path, expression)


@pytest.mark.parametrize("expression", [["*", *["length"] * 70], ["//", 1, ["+", "length", -2]]])
def test_a_value_that_is_too_large_or_undefined_is_refused_in_the_run(tmp_path, expression):
    with tg.Session(with_size(tmp_path, expression), "reference") as session:
        session.run("main", {"x": np.zeros(1)})
        with pytest.raises(tg.InputError, match="cannot take length=2"):
            session.run("main", {"x": np.zeros(2)})
