"""Derives a backward pass from recorded commands, and keeps track of the gradients."""

import warnings
from collections.abc import Collection, Sequence
from heapq import heappop, heappush

import numpy as np

from tapegraph.opcodes.dart.memory import AddInto, Copy, Fill, ZeroGrad
from tapegraph.opcodes.dtypes import FLOAT32
from tapegraph.opcodes.errors import TapeError
from tapegraph.opcodes.instruction import AnyInstruction, Instruction
from tapegraph.opcodes.native.memory import Full
from tapegraph.opcodes.operands import Ref, Role
from tapegraph.opcodes.tape_data import GRADIENT_SUFFIX, Kind, Phase, listing
from tapegraph.partial_gradients import PartialGradient, PartialGradients
from tapegraph.recorder import Differentiable, Recorder
from tapegraph.training_notes import training_notes


def _gradient_ref(ref: Ref) -> Ref:
    return Ref(ref.id + GRADIENT_SUFFIX, ref.shape, ref.dtype)


def gradient_of(recorder: Recorder, ref: Ref) -> Ref | None:
    """The gradient as it stands: this program's own, or else one that accumulates across runs."""
    gradient, state = _gradient_ref(ref), recorder.gradients
    if ref.id in state.present:
        state.taken_over.clear()
        state.left_over.pop(ref.id, None)
        return gradient
    accumulated = recorder.builder.data.tensors.get(gradient.id)
    untouched = gradient.id not in recorder.tensors and ref.id not in state.shared
    if accumulated is None or accumulated.ref != gradient or not untouched:
        return None
    state.present.add(ref.id)
    state.shared.add(ref.id)
    return gradient


def discard_gradient(recorder: Recorder, ref: Ref) -> bool:
    """Returns whether there was one."""
    gradient, state = gradient_of(recorder, ref), recorder.gradients
    if gradient is not None:
        state.present.remove(ref.id)
        if ref.id in state.shared:
            recorder.emit(ZeroGrad(y=gradient))
        else:
            state.spent.add(ref.id)
    return gradient is not None


def record_backward(recorder: Recorder, root: Ref, seed: Ref | None, accumulate: bool) -> None:
    if not recorder.requires_grad(root.id):
        raise TapeError(f"{root} depends on no parameter, and on no input with requires_grad=True")
    for note in training_notes(recorder.builder.data):
        warnings.warn(note, stacklevel=3)
    reached = _BackwardPass(recorder, accumulate).run([(root, seed)])
    # To differentiate a called program's loss is to redo that program's backward pass, and not to double it.
    _drop_copies(recorder, recorder.gradients.taken_over, reached)
    # A GAN's generator step leaves such gradients in the critic, and saved programs may not show their zero_grad().
    if replaced := _drop_copies(recorder, recorder.gradients.left_over, reached):
        warnings.warn(
            f"backward() replaces the gradients of {listing(replaced)} that a called program's step() left unused: "
            "to say so, call zero_grad() before it; to add to them, record it before the call",
            stacklevel=3,
        )
    recorder.loss = root.id


def _drop_copies(recorder: Recorder, copies: dict[str, dict[int, Ref]], reached: Collection[str]) -> list[str]:
    """Zero what was taken over from called programs under the ids that were reached, and return those ids."""
    found = [each for each in copies if each in reached]
    for each in found:
        for position, copy in copies.pop(each).items():
            recorder.rewrite(position, ZeroGrad(y=copy))
    return found


def take_over_gradients(
    recorder: Recorder, gradients: Sequence[tuple[Ref, Ref]], loss: Ref | None, stepped: bool
) -> None:
    """Go on with a called program's backward pass, given tensors of this program and what it found for each."""
    seeds, copies = [], {}
    with recorder.section(Phase.BACKWARD):
        for owner, gradient in gradients:
            copy = recorder.emit(Copy(x=gradient, y=recorder.temporary(*gradient.type))).y
            copies[recorder.last_position] = copy
            seeds.append((owner, copy))
            if stepped and recorder.kind(owner.id) is Kind.PARAMETER:
                recorder.gradients.left_over.setdefault(owner.id, {})[recorder.last_position] = copy
    _BackwardPass(recorder, accumulate=False).run(seeds)
    if loss is not None:
        recorder.loss = loss.id
        recorder.gradients.taken_over.setdefault(loss.id, {}).update(copies)


class _BackwardPass:
    """Holds its commands back until all are derived, so that an error leaves the recording as it was."""

    def __init__(self, recorder: Recorder, accumulate: bool) -> None:
        self._recorder = recorder
        self._accumulate = accumulate
        self._state = recorder.gradients
        # What this pass changes in ``self._state.spent``.
        self._spent: dict[str, bool] = {}
        # A heap of negated positions in the history: only those that write an id which has had a gradient.
        self._pending: list[int] = []
        self._reached: set[str] = set()
        self._gradients: dict[str, Ref] = {}
        self._commands: list[tuple[Instruction, str]] = []
        self._partial = PartialGradients(recorder, lambda *command: self._commands.append(command))
        self._forward: Differentiable | None = None

    def run(self, roots: Sequence[tuple[Ref, Ref | None]]) -> Collection[str]:
        """Record the pass from these roots and their seeds. Returns the ids that it gave a gradient."""
        for root, seed in roots:
            self._seed(root, seed)
        self._walk()
        self._partial.flush()
        self._commit()
        return self._gradients.keys()

    def wants(self, operand: Ref) -> bool:
        return self._forward is not None and operand.id in self._forward.wanted

    def reached(self, output: Ref) -> bool:
        return output.id in self._reached

    def of(self, output: Ref) -> Ref:
        if not self.reached(output):  # An unused output of a command that has several.
            return self.emit(ZeroGrad(y=self._recorder.temporary(output.shape, output.dtype))).y
        return _gradient_ref(output)

    def into(self, operand: Ref) -> Ref:
        if operand.id not in self._gradients:
            for position in self._recorder.writers.get(operand.id, ()):
                heappush(self._pending, -position)
        gradient = self._gradients[operand.id] = _gradient_ref(operand)
        if self._spent.get(operand.id):  # A command that waits may still have to read what is about to be zeroed.
            self._partial.flush()
        if self._spent.get(operand.id, operand.id in self._state.spent):
            self._spent[operand.id] = False
            self.emit(ZeroGrad(y=gradient))
        self._reached.add(operand.id)
        return gradient

    def emit(self, instruction: AnyInstruction) -> AnyInstruction:
        instruction = self._recorder.complete(instruction)
        if self._forward is not None:
            for ref in instruction.refs(Role.READ):
                now = self._recorder.versions[ref.id]
                if self._forward.versions.get(ref.id, now) != now:
                    raise TapeError(
                        f"the gradient of {self._forward.instruction.name} needs {ref}, which has since been "
                        "overwritten by copy_, out= or an optimizer's step: call backward() before that"
                    )
        scope = self._recorder.scope if self._forward is None else self._forward.scope
        if isinstance(instruction, PartialGradient):
            self._partial.add(instruction, scope)
        else:
            self._commands.append((instruction, scope))
        return instruction

    def _seed(self, root: Ref, seed: Ref | None) -> None:
        first = root.id not in self._state.present and not self._persists(root.id)
        gradient = self.into(root)
        if seed is None:
            seed = gradient if first else self._recorder.temporary(root.shape, root.dtype)
            self.emit(Fill(y=seed, value=1.0) if root.dtype == FLOAT32 else Full(y=seed, value=1.0))
        if seed is not gradient:
            self.emit(AddInto(src=seed, dst=gradient))

    def _walk(self) -> None:
        """From the last command to the first, past those that the root does not depend on."""
        done = len(self._recorder.history)
        while self._pending:
            if (position := -heappop(self._pending)) < done:
                done = position
                self._differentiate(self._recorder.history[position])

    def _differentiate(self, forward: Differentiable) -> None:
        instruction = forward.instruction
        if not any(map(self.reached, instruction.writes)):
            return
        overwritten = {ref.id for ref in instruction.refs(Role.WRITE)}
        if clash := overwritten.intersection(ref.id for ref in instruction.refs(Role.READ)):
            raise TapeError(f"{instruction.name} has no gradient where it overwrites its own input {min(clash)!r}")
        for ref in instruction.writes:
            self._partial.flush(_gradient_ref(ref).id)
        self._forward = forward
        instruction.gradient(self)
        self._spent |= dict.fromkeys(overwritten & self._reached, True)
        self._reached -= overwritten

    def _commit(self) -> None:
        recorder = self._recorder
        for tensor_id, gradient in self._gradients.items():
            if not self._persists(tensor_id):
                recorder.declare(gradient.id, gradient.shape, gradient.dtype)
                continue
            self._state.shared.add(tensor_id)
            recorder.tensors.pop(gradient.id, None)
            if gradient.id not in recorder.builder.data.tensors:
                recorder.builder.persist(gradient.id, np.zeros(gradient.sizes, gradient.dtype), Kind.OPTIMIZER)
        self._state.present.update(self._gradients)
        self._state.spent.difference_update(self._spent)
        self._state.spent.update(tensor_id for tensor_id, spent in self._spent.items() if spent)
        for instruction, scope in self._commands:
            with recorder.section(Phase.BACKWARD, scope):
                recorder.emit(instruction)

    def _persists(self, tensor_id: str) -> bool:
        is_parameter = self._recorder.kind(tensor_id) is Kind.PARAMETER
        return tensor_id in self._state.shared or (self._accumulate and is_parameter)
