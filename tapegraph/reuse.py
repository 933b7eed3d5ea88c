"""Repeats one program's commands inside the recording of another."""

from collections.abc import Mapping, Sequence

from tapegraph import autograd
from tapegraph.opcodes.dart.memory import Copy, ZeroGrad
from tapegraph.opcodes.errors import InputError, ShapeError, TapeError
from tapegraph.opcodes.native.conditions import Require
from tapegraph.opcodes.native.optimizers import Update
from tapegraph.opcodes.operands import Ref, Role
from tapegraph.opcodes.sizes import Dim, known_below, solve
from tapegraph.opcodes.tape_data import GRADIENT_SUFFIX, Kind, Phase, Program, TapeData
from tapegraph.recorder import DISCARDED_KEY, Recorder
from tapegraph.runtime.arrays import check_input_names
from tapegraph.runtime.verifier import Command, Scope, verify_program


def inline_program(
    recorder: Recorder, program: Program, inputs: Mapping[str, Ref], outputs: Sequence[str] | None
) -> dict[str, Ref]:
    data = recorder.builder.data
    check_input_names(program, program.inputs, inputs)
    sizes = _called_sizes(data, program, inputs)
    scope = Scope(data, program, sizes)
    wanted = program.outputs if outputs is None else {name: program.outputs.get(name, name) for name in outputs}
    for tensor_id in wanted.values():
        if tensor_id not in scope:
            raise InputError(f"program {program.name!r} has no tensor {tensor_id!r}")
    try:
        commands = verify_program(data, program, sizes).commands
    except InputError as error:
        raise ShapeError(str(error)) from None
    left = _gradients_left(recorder, program, commands, inputs, set(wanted.values()))
    loss = [program.loss] if left and program.loss is not None else []
    needed = needed_commands(commands, scope, {*wanted.values(), *left, *loss})
    last_writer = {ref.id: command.position for command in needed for ref in command.instruction.writes}
    hand_over = max(map(last_writer.__getitem__, left), default=None)

    # An input has the value of the call's line, even if the program overwrites the tensor that was passed.
    overwritten = last_writer.keys() - program.tensors.keys()
    overwritten |= {ref.id for ref in inputs.values() if left and ref.id.endswith(GRADIENT_SUFFIX)}
    renamed = {name: _copy(recorder, ref) if ref.id in overwritten else ref for name, ref in inputs.items()}
    renamed = {name: recorder.with_shape(ref, scope.resolve(name).shape) for name, ref in renamed.items()}

    def rename(ref: Ref) -> Ref:
        if scope.kind(ref.id).persistent:
            return _shared(recorder, ref)
        if ref.id not in renamed:
            renamed[ref.id] = recorder.temporary(*ref.type)
            if ref.id.endswith(GRADIENT_SUFFIX):  # Under its new id it no longer starts at zero by itself.
                recorder.emit(ZeroGrad(y=renamed[ref.id]))
        return renamed[ref.id]

    outer_scope = recorder.scope
    for command in needed:
        with recorder.section(command.phase, "/".join(filter(None, (outer_scope, command.scope)))):
            # Number the random stream first: a loaded tape resumes after its highest id, so a later one would recur.
            emitted = recorder.emit(command.instruction.reissued(recorder.builder.fresh_number).renamed(rename))
        if isinstance(emitted, ZeroGrad) and command.phase is Phase.UPDATE:  # An accumulated gradient is used up.
            recorder.gradients.present.discard(_owner(emitted.y.id))
        # Before any update that follows, which could overwrite what the rest of the pass needs.
        if command.position == hand_over:
            gradients = [(owner, renamed[gradient]) for gradient, owner in left.items()]
            stepped = any(isinstance(each.instruction, Update) for each in needed)
            autograd.take_over_gradients(recorder, gradients, rename(scope.resolve(loss[0])) if loss else None, stepped)
    results = {name: rename(scope.resolve(tensor_id)) for name, tensor_id in wanted.items()}
    # A result of its own, as the caller may overwrite what it passed, or step a parameter.
    shared = {ref.id for ref in inputs.values() if recorder.kind(ref.id) is Kind.TEMPORARY}
    shared |= {ref.id for ref in results.values() if recorder.kind(ref.id) is Kind.PARAMETER}
    return {name: _copy(recorder, ref) if ref.id in shared else ref for name, ref in results.items()}


def _copy(recorder: Recorder, ref: Ref) -> Ref:
    """It costs nothing unless the original is overwritten, and gradients pass through it."""
    return recorder.emit(Copy(x=ref, y=recorder.temporary(*ref.type))).y


def _owner(gradient_id: str) -> str:
    return gradient_id.removesuffix(GRADIENT_SUFFIX)


def _gradients_left(
    recorder: Recorder, program: Program, commands: Sequence[Command], inputs: Mapping[str, Ref], returned: set[str]
) -> dict[str, Ref]:
    """The gradients that the program computes and does not use up, each with the caller's tensor that it is for.

    An input's gradient that is returned is left to the caller, who may want to seed a backward pass with it.
    """
    unused: dict[str, None] = {}
    for command in commands:
        if command.phase is Phase.BACKWARD:
            unused |= dict.fromkeys(ref.id for ref in command.instruction.writes if ref.id.endswith(GRADIENT_SUFFIX))
        elif isinstance(command.instruction, Update):
            unused.pop(command.instruction.grad.id, None)
    listed = program.metadata.get(DISCARDED_KEY)
    discarded = set(map(str, listed)) if isinstance(listed, list) else set()
    persistent = recorder.builder.data.tensors
    owners = {
        name: each.ref for name, each in persistent.items() if name not in program.tensors and name not in discarded
    }
    owners |= {name: ref for name, ref in inputs.items() if name + GRADIENT_SUFFIX not in returned}
    found = {each: owners[_owner(each)] for each in unused if each in program.tensors and _owner(each) in owners}
    return {gradient: owner for gradient, owner in found.items() if recorder.requires_grad(owner.id)}


def _called_sizes(data: TapeData, program: Program, inputs: Mapping[str, Ref]) -> dict[str, Dim]:
    """Each free size of the called program, in terms of the caller's."""

    def refusal(name: str) -> ShapeError:
        needed, given = program.inputs[name].ref.type, inputs[name]
        return ShapeError(
            f"the input {name!r} of program {program.name!r} is {needed}, but {given.id!r} is {given.type}"
        )

    for name, declared in program.inputs.items():
        if len(declared.shape) != inputs[name].rank:
            raise refusal(name)
    sizes = solve(program.size_sources, {name: ref.shape for name, ref in inputs.items()})
    for name, source in program.size_sources.items():
        if known_below(sizes[name], 1):
            raise refusal(source.input)
    scope = Scope(data, program, sizes)
    for name, ref in inputs.items():
        if scope.resolve(name).type.differs_from(ref.type):
            raise refusal(name)
    return sizes


def needed_commands(commands: Sequence[Command], scope: Scope, wanted: set[str]) -> list[Command]:
    """Those that lead to a wanted id, write a persistent tensor or check sizes. So a head can be cut off."""
    kept = []
    for command in reversed(commands):
        matters = any(ref.id in wanted or scope.kind(ref.id).persistent for ref in command.instruction.writes)
        if matters or isinstance(command.instruction, Require):
            wanted -= {ref.id for ref in command.instruction.refs(Role.WRITE)}
            wanted |= {ref.id for ref in command.instruction.reads}
            kept.append(command)
    return kept[::-1]


def _shared(recorder: Recorder, ref: Ref) -> Ref:
    if ref.id in recorder.tensors and ref.id.endswith(GRADIENT_SUFFIX):
        raise TapeError(
            f"the called program uses the accumulated gradient of {_owner(ref.id)!r}, and this program has one that "
            "lasts for a run only: record every backward pass before the call with accumulate=True"
        )
    if ref.id in recorder.tensors:
        raise TapeError(f"the called program uses the persistent {ref.id!r}, which this program's own hides")
    if ref.id.endswith(GRADIENT_SUFFIX):
        recorder.gradients.shared.add(_owner(ref.id))
        recorder.gradients.present.add(_owner(ref.id))
    return ref
