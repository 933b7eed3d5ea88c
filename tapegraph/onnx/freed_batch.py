"""Proves that a model whose fixed batch size is freed gives each sample what it gives it alone."""

from collections.abc import Collection, Sequence

from tapegraph.distributed.independence import Independence, UnsplittableError, has_batch
from tapegraph.onnx.graph import Step
from tapegraph.opcodes.instruction import Instruction
from tapegraph.opcodes.native.batch_norm import BatchNorm
from tapegraph.opcodes.native.memory import FullSize
from tapegraph.opcodes.sizes import BATCH_NAME, names_in
from tapegraph.runtime.verifier import DecodedProgram

# Their indices count over the whole batch, and lead back to the sample that they came from.
_COUNTING = ("MaxPool", "MaxUnpool")
_NAMING_AXES = {"axis", "axes", "perm", "pads", "repeats", "equation", "batch_dims"}


def mixed_samples(program: DecodedProgram, origins: Sequence[Step]) -> tuple[str, str] | None:
    """The first problem and its place. ``origins`` has each command's node."""
    independence = Independence(each.ref for each in program.program.inputs.values())
    for instruction, step in zip(program.instructions, origins, strict=False):
        try:
            if step.operator not in _COUNTING:
                _check(instruction)
                independence.check(instruction)
        except UnsplittableError as error:
            return f"{step.operator}: {_refusal(str(error))}", step.label
    for name, ref in program.outputs.items():
        if not independence.keeps_together(ref):
            return _refusal(f"the output {ref.shape} would interleave the examples"), name
    return None


def _check(instruction: Instruction) -> None:
    """What ranks may do together, and a lone sample may not."""
    batched = [ref for ref in instruction.reads if has_batch(ref)]
    if batched and (isinstance(instruction, BatchNorm) or not all(map(has_batch, instruction.writes))):
        raise UnsplittableError(f"it combines the examples of {batched[0]}")
    if isinstance(instruction, FullSize) and BATCH_NAME in names_in(instruction.size):
        raise UnsplittableError("it calculates with the batch size")


def miscounted_axes(steps: Sequence[Step], batched: Collection[str]) -> tuple[str, str] | None:
    """A Squeeze without axes drops the lone sample's axis but not a batch's, so later nodes would miscount axes."""
    shifted: set[str] = set()
    for step in steps:
        if step.operator == "Squeeze" and not any((*step.inputs[1:], "axes" in step.attributes)):
            shifted.update(name for name in step.outputs if name in batched)
            continue
        if step.schema is None or shifted.isdisjoint(step.inputs) or step.operator == "Reshape":
            continue
        settings = {*step.schema.attributes, *(each.name for each in step.schema.inputs)}
        if step.operator == "Shape" or (settings & _NAMING_AXES and step.attributes.get("axis", 0) >= 0):
            return f"{step.operator}: {_refusal('it counts axes after a Squeeze has dropped that one')}", step.label
        shifted.update(step.outputs)
    return None


def _refusal(reason: str) -> str:
    return f"the batch size cannot be freed, as {reason}: export the model with a dynamic batch axis"
