"""Finds the commands that repeat a known mistake of the Dart package flutter_ml."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TypeVar

from tapegraph.opcodes.dart.attention import CausalMaskBackward, RopeBackward
from tapegraph.opcodes.dart.batch_norm import BatchNorm1d, BatchNorm2d, BatchNorm2dBackward
from tapegraph.opcodes.dart.convolution import Conv2dMulti
from tapegraph.opcodes.dart.losses import BceLossBackward, CrossEntropyBackward
from tapegraph.opcodes.dart.markov import Chain
from tapegraph.opcodes.dart.matrices import BroadcastAdd, Matmul
from tapegraph.opcodes.dart.memory import Fill, ZeroGrad
from tapegraph.opcodes.dart.optimizers import AdamUpdate, ClipValue, SgdUpdate
from tapegraph.opcodes.dart.reductions import SumAll, SumColumns, SumRows
from tapegraph.opcodes.dart.row_norms import RmsNormBackward
from tapegraph.opcodes.dart.slices import ConcatenateBackward, SliceColumns, StackBackward
from tapegraph.opcodes.dart.windows import ImageToColumns
from tapegraph.opcodes.instruction import Instruction
from tapegraph.opcodes.operands import Ref, Role
from tapegraph.opcodes.tape_data import GRADIENT_SUFFIX
from tapegraph.runtime.verifier import Command, decoded
from tapegraph.tape import Tape, data_of

Wanted = TypeVar("Wanted", bound=Instruction)


def known_mistakes(tape: Tape) -> list[str]:
    """One line for each kind of mistake in each program. It names the first command, and counts the others."""
    data = data_of(tape)
    programs = {name: decoded(data, program).commands for name, program in data.programs.items()}
    whole = _WholeTape([command.instruction for commands in programs.values() for command in commands])
    lines = []
    for name, commands in programs.items():
        found: defaultdict[str, list[Command]] = defaultdict(list)
        for command in commands:
            for mistake in filter(None, (_by_itself(command.instruction), whole.mistake_of(command.instruction))):
                found[mistake].append(command)
        for command, mistake in _out_of_order(commands):
            found[mistake].append(command)
        for mistake, (first, *others) in found.items():
            lines.append(f"program {name!r}: {first}{f' and {len(others)} more' if others else ''}: {mistake}")
    return lines


def _by_itself(command: Instruction) -> str | None:
    match command:
        case BceLossBackward() if command.p.count > 1:
            return "the loss is a mean over n values, but its gradient is not divided by n"
        case BatchNorm1d(training=True):
            return "the running variance only decays toward zero, and the gradient ignores that the mean contains x"
        case Chain() if command.order > 1 and command.states > 2:
            return "histories are numbered in base 2, so with more than two states different ones share a row"
        case ImageToColumns() if command.x.rank == 3:
            return "the image's first two axes are taken as its rows and columns, so the patches are wrong"
        case AdamUpdate() if command.wd:
            return "the weight decay is no L2 penalty, and unlike AdamW's it acts on the weight after the step"
        case Conv2dMulti() if (command.pt or command.pl) and not (command.kh % 2 and command.kw % 2):
            return "'same' pads an even kernel by one cell too few, so at stride 1 the output is smaller than the input"
        case RmsNormBackward() | CausalMaskBackward() | RopeBackward() | CrossEntropyBackward():
            return "no published engine has this opcode, so it adds the true gradient, which the package may not"
    return None


def _overwritten(command: Instruction) -> list[Ref]:
    return [command.c] if isinstance(command, Matmul) and command.beta == 0 else command.refs(Role.WRITE)


class _WholeTape:
    """Mistakes that show only beside other commands, which may be in another program."""

    def __init__(self, commands: list[Instruction]) -> None:
        self._writers: defaultdict[str, list[Instruction]] = defaultdict(list)
        for command in commands:
            for ref in command.writes:
                self._writers[ref.id].append(command)
        self._read = {ref.id for command in commands for ref in command.refs(Role.READ)}
        self._cleared = {ref.id for command in commands for ref in _overwritten(command)}
        self._trains = any(isinstance(command, SgdUpdate | AdamUpdate) for command in commands)

    def _behind(self, gradient: Ref, kind: type[Wanted]) -> list[Wanted]:
        """The commands of this kind that write the tensor whose gradient this is."""
        owner = gradient.id.removesuffix(GRADIENT_SUFFIX)
        return [each for each in self._writers[owner] if isinstance(each, kind) and owner != gradient.id]

    def _is_dropped(self, output: Ref) -> bool:
        gradient = output.id + GRADIENT_SUFFIX
        filled = any(not isinstance(writer, ZeroGrad) for writer in self._writers[gradient])
        return filled and gradient not in self._read

    def mistake_of(self, command: Instruction) -> str | None:
        match command:
            case BatchNorm2dBackward() if any(each.training for each in self._behind(command.dy, BatchNorm2d)):
                return "the input's gradient takes the mean and the variance as constants, which is wrong in training"
            case SumRows() if any(add.addend_shape[1] > 1 for add in self._behind(command.x, BroadcastAdd)):
                return "the bias was added to each column, but its gradient is summed over each row"
            case SumRows() if not command.y.id.endswith(GRADIENT_SUFFIX) and command.y.id not in self._cleared:
                return "the row sums are added to their output, which nothing clears, so they grow with each run"
            case BroadcastAdd() if command.addend_shape[1] > 1 and self._behind(command.b, SumRows):
                return "the matrix is square, so the gradient of its row sums is added along the wrong axis"
            case BroadcastAdd() if self._is_dropped(command.y):
                return "no command passes its output's gradient on, so its inputs get none from it"
            case ConcatenateBackward() if self._trains and not {command.da.id, command.db.id} <= self._cleared:
                return "no program clears a gradient that it adds to, so that carries over from step to step"
        return None


def _out_of_order(commands: Sequence[Command]) -> Iterator[tuple[Command, str]]:
    """Gradients that are overwritten or clipped at the wrong point of one program."""
    filled: set[str] = set()
    clipped_early: dict[str, Command] = {}
    for command in commands:
        instruction, loses = command.instruction, False
        for ref in instruction.writes:
            if isinstance(instruction, ZeroGrad | Fill):
                filled.discard(ref.id)
                clipped_early.pop(ref.id, None)
            elif isinstance(instruction, ClipValue):
                if ref.id not in filled:
                    clipped_early[ref.id] = command
            elif ref.id.endswith(GRADIENT_SUFFIX):
                loses |= ref.id in filled
                filled.add(ref.id)
                if ref.id in clipped_early:
                    yield clipped_early.pop(ref.id), "the gradient is clipped before it is computed, which does nothing"
        if loses and isinstance(instruction, SumAll | SumColumns | SliceColumns | StackBackward):
            yield command, "it overwrites a gradient that already holds a contribution, where it should add to it"
