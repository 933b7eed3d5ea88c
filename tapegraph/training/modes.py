"""Pairs a predicting program with the one that is the same model in training mode."""

from dataclasses import replace
from typing import NamedTuple

from tapegraph.opcodes.tape_data import Program, TapeData

# In the metadata of both programs, so that recording either anew ends the pairing: the names of the two.
_METADATA_KEY = "modes"


class Modes(NamedTuple):
    predicting: Program
    training: Program


def pair_modes(data: TapeData, predicting: str, training: str) -> None:
    for name in (predicting, training):
        program = data.program(name)
        data.programs[name] = replace(program, metadata=program.metadata | {_METADATA_KEY: [predicting, training]})


def modes_of(data: TapeData, program: Program) -> Modes:
    """The predicting and the training mode of the model that this is one of. An unpaired program is both."""
    names = program.metadata.get(_METADATA_KEY)
    match names:
        case [str(predicting), str(training)] if all(
            name in data.programs and data.programs[name].metadata.get(_METADATA_KEY) == names for name in names
        ):
            return Modes(data.programs[predicting], data.programs[training])
    return Modes(program, program)
