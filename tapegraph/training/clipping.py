"""``--clip-norm`` for a program that is already recorded."""

from dataclasses import replace

from tapegraph.opcodes.codec import encode
from tapegraph.opcodes.errors import InputError
from tapegraph.opcodes.native.clipping import ClipGradNorm
from tapegraph.opcodes.native.optimizers import CountStep, Update
from tapegraph.opcodes.operands import Ref
from tapegraph.opcodes.tape_data import Declaration, Kind, Phase, Program, TapeData
from tapegraph.runtime.verifier import decoded
from tapegraph.step_counts import edited
from tapegraph.tape_builder import GENERATED_PREFIX, TapeBuilder


def with_clipping(data: TapeData, program: Program, max_norm: float) -> Program:
    """All the gradients that its optimizers use are clipped together, just before the first one's step."""
    commands = decoded(data, program).commands
    grads = tuple(dict.fromkeys(each.instruction.grad for each in commands if isinstance(each.instruction, Update)))
    first = next((each for each in commands if isinstance(each.instruction, CountStep | Update)), None)
    if first is None or not grads:
        raise InputError(f"--clip-norm: program {program.name!r} steps no optimizer of tg.optim")
    if any(each.phase is Phase.BACKWARD for each in commands[first.position :]):
        raise InputError(
            f"--clip-norm: program {program.name!r} has a backward pass after an update, so its gradients have no "
            "joint norm; record tg.clip_grad_norm_ before each step"
        )
    clipping = ClipGradNorm(grads=grads, max_norm=max_norm, norm_type=2.0)
    norm = Ref(f"{GENERATED_PREFIX}{TapeBuilder(data).fresh_number()}", *clipping.infer()[0])
    program = edited(program, {first.offset: (0, encode(clipping.replace(norm=norm)))})
    return replace(program, tensors=program.tensors | {norm.id: Declaration(norm.id, *norm.type, Kind.TEMPORARY)})
