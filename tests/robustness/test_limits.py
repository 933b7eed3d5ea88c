"""Each limit refuses before it allocates, says how to raise it, and can be raised."""

import json
import sys
from dataclasses import replace

import msgpack
import numpy as np
import pytest

import tapegraph as tg
from tapegraph.files.header import pack_header
from tapegraph.opcodes.codec import count_commands
from tapegraph.opcodes.tape_data import Phase, Section
from tapegraph.tape import data_of
from tests.conformance.test_conformance import CASES
from tests.robustness.support import counting_tape, output_of, start_python, tape_of_function
from tests.support import instructions, sealed

CAPPED = """
import json, resource, sys
resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))
import tapegraph as tg
for path in sys.argv[1:]:
    try:
        tg.Session(tg.load(path), "cpu", threads=1).run("main")
    except tg.TapeError as error:
        print(json.dumps([type(error).__name__, str(error)]))
print(json.dumps(next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("VmHWM"))))
"""


def header_of(make, **changes):
    tape = tg.Tape()
    with tape.record("main"):
        tape.output("y", make())
    data = data_of(tape)
    data.programs["main"] = replace(data.programs["main"], **changes)
    return pack_header(data)


def hostile_files():
    """Each with the error that it gets."""

    def file_of(make, **changes):
        return sealed(msgpack.packb(header_of(make, **changes)))

    def ones():
        return tg.ones((2,))

    def transposed():
        return tg.conv_transpose2d(tg.ones((1, 1, 2, 2)), tg.ones((1, 1, 2, 2)), stride=3000)

    flood = (tg.Op.ZERO_GRAD.to_bytes(4, "little") + b"\1\0a") * 1_000_001
    deep_rank = header_of(ones)
    deep_rank["programs"][0]["tensors"][0]["shape"] = [1] * 100_000
    return [
        (sealed(b"")[:16] + b"\xff" * 4 + b"\xce\0\0\0\0", "FormatError", "TAPEGRAPH_MAX_HEADER_BYTES"),
        (sealed(b"\xdd" + (40 << 20).to_bytes(4) + b"\x80" * (40 << 20)), "FormatError", "TAPEGRAPH_MAX_HEADER_BYTES"),
        (sealed(b"\x91" * 100_000 + b"\0"), "FormatError", "nested more than 32 deep"),
        (file_of(ones, commands=flood, sections=(Section(len(flood), Phase.FORWARD, ""),)), "FormatError", "_COMMANDS"),
        (sealed(msgpack.packb(deep_rank)), "FormatError", "TAPEGRAPH_MAX_RANK"),
        (file_of(lambda: tg.ones((2**25, 2**25))), "DeviceError", "TAPEGRAPH_MAX_MEMORY_BYTES"),
        (file_of(lambda: tg.ones((2**30,))), "DeviceError", "out of memory"),
        (file_of(transposed), "ShapeError", "TAPEGRAPH_MAX_STRIDE_PHASES"),
    ]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a cap on the address space")
def test_hostile_files_are_refused_in_little_memory(tmp_path):
    files = hostile_files()
    paths = [tmp_path / f"{index}.tape" for index in range(len(files))]
    for path, (content, _, _) in zip(paths, files, strict=True):
        path.write_bytes(content)

    printed = output_of(start_python(CAPPED, *paths, OPENBLAS_NUM_THREADS=1))

    *refusals, peak_kib = map(json.loads, printed.splitlines())
    for (kind, message), (_, expected_kind, expected) in zip(refusals, files, strict=True):
        assert (kind, expected in message) == (expected_kind, True), message
    assert peak_kib < 400_000


def strided(x):
    return tg.avg_pool2d(x.reshape(1, 1, 12, 12), 2, stride=5)


@pytest.mark.parametrize(
    ("variable", "low", "high"),
    [("HEADER_BYTES", 100, 10_000), ("COMMANDS", 3, 10), ("RANK", 3, 4), ("STRIDE_PHASES", 24, 25)],
)
def test_a_limit_moves_with_its_variable(tmp_path, monkeypatch, variable, low, high):
    variable, path = f"TAPEGRAPH_MAX_{variable}", tmp_path / "model.tape"
    tape_of_function(strided, (144,)).save(path)

    def from_file():
        return tg.Session(tg.load(path), "reference").run("main", {"x": np.ones(144)})["y"].tolist()

    def from_scratch():
        tape_of_function(strided, (144,)).save(path)
        return from_file()

    for attempt in (from_file, from_scratch):
        monkeypatch.setenv(variable, str(low))
        with pytest.raises(tg.TapeError, match=f"the limit is {low}, and the variable {variable} raises it"):
            attempt()
        monkeypatch.setenv(variable, str(high))
        assert attempt() == [[[[1] * 3] * 3]]


def test_the_memory_limit_refuses_a_batch_and_keeps_the_session(monkeypatch, device):
    monkeypatch.setenv("TAPEGRAPH_MAX_MEMORY_BYTES", "10000")
    with tg.Session(counting_tape(), device) as session:
        session.run("add", {"x": np.ones((2, 4))})
        with pytest.raises(tg.DeviceError, match="at a batch of 1000; the limit is 10,000"):
            session.run("add", {"x": np.ones((1000, 4))})
        monkeypatch.setenv("TAPEGRAPH_MAX_MEMORY_BYTES", "100000")
        assert session.run("add", {"x": np.ones((1000, 4))})["total"].tolist() == [1002] * 4


def test_tensors_above_the_memory_limit_are_not_loaded(tmp_path, monkeypatch):
    counting_tape().save(tmp_path / "model.tape")
    monkeypatch.setenv("TAPEGRAPH_MAX_MEMORY_BYTES", "15")
    with pytest.raises(tg.DeviceError, match=r"model\.tape.*TAPEGRAPH_MAX_MEMORY_BYTES"):
        tg.load(tmp_path / "model.tape")


def test_the_highest_rank_runs(monkeypatch, device):
    monkeypatch.setenv("TAPEGRAPH_MAX_RANK", "32")
    x, axes = np.arange(256.0).reshape((2, 1, 1, 1) * 8), range(31, -1, -1)
    tape = tape_of_function(lambda x: (x * x).permute(*axes).sum(3), x.shape)
    with tg.Session(tape, device) as session:
        returned = session.run("main", {"x": x})
    np.testing.assert_array_equal(returned["y"], (x * x).transpose(axes).sum(3))
    np.testing.assert_array_equal(returned["dx"], 2 * x)


@pytest.mark.parametrize("text", ["many", "0", "-1", "33", "1.5"])
def test_a_wrong_setting_is_named(monkeypatch, text):
    monkeypatch.setenv("TAPEGRAPH_MAX_RANK", text)
    with pytest.raises(tg.TapeError, match=f"TAPEGRAPH_MAX_RANK must be a whole number from 1 to 32, not '{text}'"):
        counting_tape()


def test_the_quick_count_agrees_with_the_decoder_on_every_opcode():
    for tape in (case.make("float32")[0] for case in CASES):
        for program in tape.programs:
            assert count_commands(bytes(tape.commands(program)), 10**6) == len(instructions(tape, program))
