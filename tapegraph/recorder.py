"""Collects one program's commands, and what a backward pass must know about them."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import count, groupby
from typing import NamedTuple, Protocol

import numpy as np

from tapegraph.opcodes.codec import encode
from tapegraph.opcodes.dart.memory import Copy
from tapegraph.opcodes.dtypes import FLOATS, INT64, DType
from tapegraph.opcodes.errors import TapeError
from tapegraph.opcodes.instruction import AnyInstruction, Instruction
from tapegraph.opcodes.limits import COMMANDS
from tapegraph.opcodes.native.memory import Assign, Permute
from tapegraph.opcodes.operands import NEW, Ref, Role
from tapegraph.opcodes.sizes import Dim, Shape, Size
from tapegraph.opcodes.tape_data import Declaration, Kind, Phase, Program, Section
from tapegraph.tape_builder import GENERATED_PREFIX, TapeBuilder

_ACTIVE: ContextVar[Recorder | None] = ContextVar("the innermost recording", default=None)
_GRAD_ENABLED: ContextVar[bool] = ContextVar("whether gradients pass through what is recorded", default=True)

# In a program's metadata: the tensors whose gradients ``zero_grad`` dropped for good, which no command shows.
DISCARDED_KEY = "discarded_gradients"


class Holder(Protocol):
    """Something that stands for an id's value at one line, and can be pointed at a copy."""

    _ref: Ref


@dataclass
class Output:
    _ref: Ref


class Differentiable(NamedTuple):
    """A forward command with something trainable behind it."""

    instruction: Instruction
    wanted: frozenset[str]
    # How often each operand had been written once the command was done.
    versions: dict[str, int]
    scope: str


@dataclass
class GradientState:
    """Tensor ids, by the state of their gradients in this program."""

    present: set[str] = field(default_factory=set)
    # Used up: zeroed before anything is added. Until then ``keep`` can still return them.
    spent: set[str] = field(default_factory=set)
    # Held in a persistent tensor.
    shared: set[str] = field(default_factory=set)
    # Dropped by ``zero_grad`` at some point.
    discarded: set[str] = field(default_factory=set)
    # By a called program's loss: the commands that took over its gradients, by position, while nothing has read those.
    taken_over: dict[str, dict[int, Ref]] = field(default_factory=dict)
    # The same by parameter, for gradients that a called program left unused although it stepped an optimizer.
    left_over: dict[str, dict[int, Ref]] = field(default_factory=dict)


class Recorder:
    def __init__(self, builder: TapeBuilder, name: str) -> None:
        self.builder = builder
        self.name = name
        self.tensors: dict[str, Declaration] = {}
        self.outputs: dict[str, Output] = {}
        self.loss: str | None = None
        self.history: list[Differentiable] = []
        # For each id, the positions in the history of the commands that wrote it.
        self.writers: defaultdict[str, list[int]] = defaultdict(list)
        self.gradients = GradientState()
        self.versions: Counter[str] = Counter()
        # The parameters that each optimizer, by name, has stepped in this program.
        self.optimizers: dict[str | None, set[str]] = {}
        self._requires_grad: dict[str, bool] = {}
        # What was computed under ``no_grad``.
        self.untracked: set[str] = set()
        self._holders: defaultdict[str, list[Holder]] = defaultdict(list)
        self._commands: list[tuple[bytes, Phase, str]] = []
        self._sizes: dict[Size, int] = {}
        self._most_commands = COMMANDS.value
        self._phase = Phase.FORWARD
        self._scope: str | None = None
        self._counts_runs = False

    @property
    def scope(self) -> str:
        return "/".join(self.builder.scopes) if self._scope is None else self._scope

    @contextmanager
    def activated(self) -> Iterator[None]:
        before = _ACTIVE.get()
        _ACTIVE.set(self)
        try:
            yield
        finally:
            _ACTIVE.set(before)

    @contextmanager
    def section(self, phase: Phase, scope: str | None = None) -> Iterator[None]:
        before = self._phase, self._scope
        self._phase, self._scope = phase, scope
        try:
            yield
        finally:
            self._phase, self._scope = before

    def declare(self, tensor_id: str, shape: Sequence[Dim], dtype: DType, kind: Kind = Kind.TEMPORARY) -> Ref:
        self.tensors[tensor_id] = Declaration(tensor_id, tuple(shape), dtype, kind)
        return self.tensors[tensor_id].ref

    def declare_input(self, name: str, shape: Sequence[Dim], dtype: DType, requires_grad: bool) -> Ref:
        ref = self.declare(name, shape, dtype, Kind.INPUT)
        self._requires_grad[name] = requires_grad
        return ref

    def temporary(self, shape: Sequence[Dim], dtype: DType) -> Ref:
        return self.declare(f"{GENERATED_PREFIX}{self.builder.fresh_number()}", shape, dtype)

    def kind(self, tensor_id: str) -> Kind:
        return (self.tensors.get(tensor_id) or self.builder.data.tensors[tensor_id]).kind

    def requires_grad(self, tensor_id: str) -> bool:
        return self._requires_grad.get(tensor_id, False) or self.kind(tensor_id) is Kind.PARAMETER

    def hold_value(self, holder: Holder) -> None:
        """If its id is ever overwritten, a copy is made first and the holder moves to that."""
        self._holders[holder._ref.id].append(holder)

    def complete(self, instruction: AnyInstruction) -> AnyInstruction:
        """Check a command, and give ids to its ``NEW`` outputs. Nothing is recorded yet."""
        try:
            fresh = {
                name: inferred
                for (name, ref), inferred in zip(instruction.named_refs(Role.WRITE), instruction.verify(), strict=True)
                if ref is NEW
            }
            for ref in instruction.writes:
                if ref is not NEW and ref.id in self.tensors and self.kind(ref.id) is Kind.INPUT:
                    raise TapeError(f"the input {ref.id!r} cannot be overwritten")
            return instruction.replace(**{name: self.temporary(*inferred) for name, inferred in fresh.items()})
        except TapeError as error:
            raise type(error)(f"{instruction.name}: {error}") from None

    def emit(self, instruction: AnyInstruction) -> AnyInstruction:
        """Record a command, and return it with ids in place of its ``NEW`` outputs."""
        if len(self._commands) >= self._most_commands:
            raise COMMANDS.refusal(f"program {self.name!r} has too many commands")
        instruction = self.complete(instruction)
        if self.untracked or not _GRAD_ENABLED.get():
            instruction = self._with_detached_operands(instruction)
        encoded = encode(instruction, self._sizes)
        for ref in instruction.writes:
            if holders := self._holders.pop(ref.id, None):
                saved = self.emit(Copy(x=ref, y=self.temporary(ref.shape, ref.dtype))).y
                for holder in holders:
                    holder._ref = saved
        self._commands.append((encoded, self._phase, self.scope))
        self._counts_runs |= instruction.counts_runs
        self._track(instruction)
        return instruction

    def _with_detached_operands(self, instruction: AnyInstruction) -> AnyInstruction:
        """A value is detached where it leaves ``no_grad``, as a program that calls this one sees only its commands."""
        if self._phase is not Phase.FORWARD or instruction.stops_gradient:
            return instruction
        leaving = [ref for ref in instruction.refs(Role.READ) if ref.dtype in FLOATS]
        if _GRAD_ENABLED.get():
            leaving = [ref for ref in leaving if ref.id in self.untracked]
        elif not any(self.kind(ref.id).persistent for ref in instruction.writes):
            return instruction
        detached = {ref: self.emit(Assign(x=ref, y=self.temporary(*ref.type))).y for ref in dict.fromkeys(leaving)}
        renamed = instruction.renamed(lambda ref: detached.get(ref, ref))
        return instruction.replace(**{name: getattr(renamed, name) for name, _ in instruction.named_refs(Role.READ)})

    def with_shape(self, ref: Ref, shape: Shape) -> Ref:
        """The tensor under a shape that may be equal to its own. A run in which the two differ is refused."""
        if ref.shape == shape:
            return ref
        return self.emit(Permute(x=ref, y=self.temporary(shape, ref.dtype), axes=tuple(range(ref.rank)))).y

    @property
    def last_position(self) -> int:
        return len(self._commands) - 1

    def rewrite(self, position: int, instruction: Instruction) -> None:
        """Replace a command outside the forward phase by one that writes the same ids."""
        self._commands[position] = (encode(instruction, self._sizes), *self._commands[position][1:])

    def _track(self, instruction: Instruction) -> None:
        passes_gradient = self._phase is Phase.FORWARD and not instruction.stops_gradient
        if passes_gradient and not _GRAD_ENABLED.get():
            passes_gradient = False
            self.untracked.update(
                ref.id for ref in instruction.writes if ref.id in self.tensors and ref.dtype in FLOATS
            )
        elif self.untracked:
            self.untracked.difference_update(ref.id for ref in instruction.writes)
        wanted = frozenset(ref.id for ref in instruction.reads if passes_gradient and self.requires_grad(ref.id))
        for ref in instruction.writes:
            self.versions[ref.id] += 1
            self._requires_grad[ref.id] = bool(wanted) and ref.dtype in FLOATS
        if wanted:
            versions = {ref.id: self.versions[ref.id] for ref in instruction.refs(*Role)}
            for ref in instruction.writes:
                self.writers[ref.id].append(len(self.history))
            self.history.append(Differentiable(instruction, wanted, versions, self.scope))

    def finish(self) -> Program:
        runs = groupby(self._commands, key=lambda command: command[1:])
        discarded = sorted(self.gradients.discarded - self.gradients.present - self.gradients.shared)
        program = Program(
            self.name,
            b"".join(encoded for encoded, _, _ in self._commands),
            tuple(Section(sum(len(command[0]) for command in run), *label) for label, run in runs),
            # A command that was refused may have left declarations behind.
            {name: tensor for name, tensor in self.tensors.items() if tensor.kind is Kind.INPUT or self.versions[name]},
            {name: output._ref.id for name, output in self.outputs.items()},
            self.loss,
            run_counter(self.builder, self.name) if self._counts_runs else None,
            tuple(self._sizes),
            metadata={DISCARDED_KEY: discarded} if discarded else {},
        )
        program.check_sizes_are_determined()
        return program


@contextmanager
def no_grad() -> Iterator[None]:
    """No gradient passes through the results of this block, or of a function that ``@no_grad()`` decorates."""
    token = _GRAD_ENABLED.set(False)
    try:
        yield
    finally:
        _GRAD_ENABLED.reset(token)


def active_recorder(what: str) -> Recorder:
    """This thread's innermost recording, for functions that have no tensor to find it by."""
    recorder = _ACTIVE.get()
    if recorder is None:
        raise TapeError(f"{what} needs a program to go into: put it inside `with tape.record(name):`")
    return recorder


def run_counter(builder: TapeBuilder, program: str) -> str:
    """The id of a program's run counter, which is created if it has none."""
    replaced = builder.data.programs.get(program)
    if replaced is not None and replaced.counter is not None:
        return replaced.counter
    candidates = (f"{program}.runs" + "_" * attempt for attempt in count())
    tensor_id = next(name for name in candidates if name not in builder.data.tensors)
    return builder.persist(tensor_id, np.zeros((), INT64), Kind.COUNTER).id
