"""Drops the persistent tensors that no program needs."""

from collections.abc import Iterable
from dataclasses import replace

from tapegraph.opcodes.tape_data import Program, TapeData
from tapegraph.runtime.verifier import decoded


def tensors_used(data: TapeData, programs: Iterable[Program]) -> set[str]:
    used = set()
    for program in programs:
        source = decoded(data, program)
        named = {
            *source.reads,
            *source.writes,
            *program.outputs.values(),
            *filter(None, [program.counter, program.loss]),
        }
        used |= named - program.tensors.keys()
    return used


def without_tensors(data: TapeData, dropped: set[str]) -> TapeData:
    tensors = {name: tensor for name, tensor in data.tensors.items() if name not in dropped}
    return replace(data.copy(), tensors=tensors, values={name: data.values[name] for name in tensors})
