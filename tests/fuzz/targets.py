"""What is fuzzed. Each target takes any bytes, and raises only if it has found a fault."""

import tempfile
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

import msgpack
import numpy as np

import tapegraph as tg
from tapegraph.files.header import pack_header
from tapegraph.runtime.devices import choose_target
from tapegraph.runtime.plan import make_plan
from tapegraph.runtime.verifier import Scope, verify_tape
from tapegraph.tape import data_of, tape_of
from tests.conformance.case import Run
from tests.conformance.guards import replay_poisoned
from tests.fuzz.choices import REAL, WHOLE, Choices
from tests.fuzz.mutants import Mutant
from tests.support import sealed

BATCH = 3
# A tape may take as long as it likes, so larger ones are only planned.
MOST_FLOPS_RUN, MOST_BYTES_RUN, MOST_STEPS_RUN = 10**7, 1 << 24, 100
ODD_VALUES = (
    *(*WHOLE, 2**64 - 1, *REAL, None, True, b"", b"\xff", [], {}, [[]], {"a": {}}, {b"": 0}, msgpack.ExtType(1, b"")),
    *("", "x", "w", "w_grad", "../../x", "\0", "\x1b[2J", "a" * 70_000, "input", "temporary", "bool", "backward"),
    *(["batch", 1, 0], ["batch", -1, 2], ["batch", 2**62, 0], [0], [2**40, 2**40], [1] * 17, ["metadata"]),
    *(["size", 0], ["size", 99], ["sizes"], "width", "other", ["//", "width", 0], ["//", 7, ["+", "width", -3]]),
    *(["*", "width", "width", 2**62], ["max", "width", "batch"], ["scale", "width", 1e18], ["+", "width", -(2**63)]),
)


@cache
def small_tape():
    tape = tg.Tape()
    weight = tape.parameter("w", np.ones((2, 1, 2, 2), np.float32))
    with tape.record("main"):
        x = tape.input("x", ("batch", 1, 3, "width"))[..., -4:]
        features = tg.dropout(tg.conv2d(x, weight, stride=(1, 2)), 0.5).mean((2, 3))
        loss = tg.cross_entropy(features, tape.input("y", ("batch",), "int64"))
        loss.backward()
        tg.optim.SGD([weight]).step()
        tape.output("loss", loss)
    return data_of(tape)


def open_header(header):
    """Returns whether it loads. What loads must save, and plan or be refused."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "fuzzed.tape")
        path.write_bytes(sealed(header, [value.tobytes() for value in small_tape().values.values()]))
        try:
            tape = tg.load(path)
        except tg.FormatError:
            return False
        tape.save(path)
    for program in data_of(tape).programs.values():
        with suppress(tg.TapeError):
            sizes = dict.fromkeys(["batch", *program.size_sources], BATCH)
            make_plan(data_of(tape), program, sizes, choose_target("cpu", 2))
    return True


def header_bytes(data):
    """The reader, on a header with a few bytes changed."""
    choices, header = Choices(data), bytearray(msgpack.packb(pack_header(small_tape())))
    for _ in range(1 + choices.below(3)):
        header[choices.below(len(header))] = choices.below(256)
    return open_header(bytes(header))


def header_values(data):
    """The reader, on a header with a few values replaced, added or removed."""
    choices, header = Choices(data), msgpack.unpackb(msgpack.packb(pack_header(small_tape())))
    for _ in range(1 + choices.below(2)):
        levels = [header]
        for level in levels:
            levels += [item for item in (level.values() if isinstance(level, dict) else level) if _nests(item)]
        level = choices.pick(levels)
        key = choices.pick([*level, "metadata", "required"] if isinstance(level, dict) else range(len(level)))
        level[key] = msgpack.unpackb(msgpack.packb(choices.pick(ODD_VALUES)))
        if choices.one_in(8):
            del level[key]
    return open_header(msgpack.packb(header))


def _nests(value):
    return isinstance(value, dict | list) and value


def commands(data):
    """The decoder and the verifier, on any opcode's bytes with a few changed, or cut short."""
    choices = Choices(data)
    tape = Mutant(choices).tape_data()
    program = tape.programs["main"]
    raw = bytearray(program.commands or b"\0")
    for _ in range(1 + choices.below(3)):
        raw[choices.below(len(raw))] = choices.pick([0, 1, 0x7F, 0x80, 0xFF, choices.below(256)])
    if choices.one_in(8):
        del raw[choices.below(len(raw)) :]
    sections = (program.sections[0]._replace(length=len(raw)),)
    tape.programs["main"] = replace(program, commands=bytes(raw), sections=sections)
    return bool(_plans(tape))


def plans(data):
    """The verifier and each device's planner, on tapes that were mended to pass."""
    return any(plan.steps for plan in _plans(Mutant(Choices(data)).tape_data()))


def _plans(tape):
    try:
        verify_tape(tape)
        targets = (choose_target(device, 2) for device in ("cpu", "cuda"))
        return [make_plan(tape, tape.programs["main"], {"batch": BATCH}, target) for target in targets]
    except tg.TapeError:
        return []


def runs(data):
    """The CPU's kernels, between guard bytes. Returns whether any ran."""
    mutant = Mutant(Choices(data))
    tape = mutant.tape_data()
    if not (made := _plans(tape)) or not 0 < len(made[0].steps) <= MOST_STEPS_RUN:
        return False
    flops = sum(command.instruction.flops() for command in made[0].graph.commands)
    if flops > MOST_FLOPS_RUN or made[0].arena_bytes + made[0].packed_bytes > MOST_BYTES_RUN:
        return False
    scope = Scope(tape, tape.programs["main"], {"batch": BATCH})
    run = Run("main", {name: mutant.value(scope.resolve(name)) for name in tape.programs["main"].inputs}, {})
    with suppress(tg.InputError):
        return any(replay_poisoned(tape_of(tape), [run], replace(choose_target("cpu", 2), guard_bytes=256)))
    return False


TARGETS = {target.__name__: target for target in (header_bytes, header_values, commands, plans, runs)}
