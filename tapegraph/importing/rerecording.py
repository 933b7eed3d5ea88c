"""Records an imported program again, with changes. Such a program has a forward phase only."""

from collections.abc import Callable, Iterable, Mapping

from tapegraph.recorder import Recorder, active_recorder
from tapegraph.runtime.verifier import Command, DecodedProgram
from tapegraph.tape import Tape
from tapegraph.tensor import Tensor


def record_again(
    tape: Tape,
    source: DecodedProgram,
    commands: Iterable[Command],
    ids: Mapping[str, str] = {},
    substitutes: Mapping[int, Callable[[Recorder], None]] = {},
) -> None:
    """With these of its commands. ``ids`` renames tensors, and a substitute records for the command at its position."""
    program = source.program
    with tape.record(program.name):
        recorder = active_recorder("an import")
        renamed = {
            old: recorder.declare(ids.get(old, old), each.shape, each.dtype, each.kind)
            for old, each in program.tensors.items()
        }
        for command in commands:
            with recorder.section(command.phase, command.scope):
                if command.position in substitutes:
                    substitutes[command.position](recorder)
                else:
                    recorder.emit(command.instruction.renamed(lambda ref: renamed.get(ref.id, ref)))
        for name, old in program.outputs.items():
            tape.output(name, Tensor(recorder, renamed[old]) if old in renamed else tape.tensor(old))
