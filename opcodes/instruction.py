"""How an opcode is declared: one class gives its operands, shapes, cost, lowering and gradient."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, Protocol, Self, TypeVar, dataclass_transform

from tapegraph.opcodes.errors import ShapeError, TapeError
from tapegraph.opcodes.operands import NEW, Ref, Role, TensorType, Wire
from tapegraph.opcodes.primitives.lowering import Lowering
from tapegraph.opcodes.rules import common_dtype

OPCODES: dict[int, type[Instruction]] = {}

AnyInstruction = TypeVar("AnyInstruction", bound="Instruction")


class Gradients(Protocol):
    """What a gradient rule sees of the backward pass that is being recorded."""

    def wants(self, operand: Ref) -> bool:
        """Whether anything trainable lies behind this input."""

    def reached(self, output: Ref) -> bool:
        """Whether a gradient flows into this output."""

    def of(self, output: Ref) -> Ref:
        """The gradient that flows into this output."""

    def into(self, operand: Ref) -> Ref:
        """The tensor in which this input's gradient adds up."""

    def emit(self, instruction: AnyInstruction) -> AnyInstruction:
        """Record a command, and return it with ids in place of its ``NEW`` outputs."""


@dataclass_transform(kw_only_default=True)
class Instruction:
    """One command. Its fields are its operands: on the wire, the ids in order and then the rest in order."""

    number: ClassVar[int]
    name: ClassVar[str]
    wires: ClassVar[dict[str, Wire]]
    backward_opcodes: ClassVar[tuple[type[Backward], ...]] = ()
    # Its outputs count as constants in a backward pass.
    stops_gradient: ClassVar[bool] = False
    # Float inputs for which it has no gradient: asking for one is an error, not a silent zero.
    without_gradient: ClassVar[tuple[str, ...]] = ()
    # Its lowering reads how often the program has run, so the program needs a counter.
    counts_runs: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        declared: Any = dataclasses.dataclass(kw_only=True, eq=False, repr=False, match_args=False)(cls)
        fields: Any = dataclasses.fields(declared)
        wires = {field.name: field.type.__metadata__[0] for field in fields}
        cls.wires = dict(sorted(wires.items(), key=lambda item: item[1].role is None))

    def infer(self) -> Sequence[TensorType]:
        """Check every operand, and give the types of the overwritten ones in order.

        Files are untrusted, so this must refuse whatever ``lower`` cannot take. Sizes may be symbolic.
        """
        raise NotImplementedError

    def lower(self, emit: Lowering) -> None:
        """State the meaning in primitives. Sizes are concrete."""
        raise NotImplementedError

    def flops(self) -> int:
        """By default, one for each element of the largest operand. Sizes are concrete."""
        return max((ref.count for ref in self.refs(*Role)), default=0)

    def unrolled_steps(self) -> int:
        """The steps along a sequence that each take kernels of their own, which are limited. Sizes are concrete."""
        return 0

    def moved_bytes(self) -> int:
        """By default, all that it reads and writes. Sizes are concrete."""
        return sum(ref.nbytes for ref in (*self.reads, *self.writes))

    def gradient(self, grad: Gradients) -> None:
        """Emit the backward commands: by default, those declared with ``gradient_of`` this opcode."""
        covered = {name for backward in self.backward_opcodes for name in backward.wires}
        for name, ref in self.named_refs(Role.WRITE, Role.ACCUMULATE, Role.UPDATE):
            if grad.reached(ref) and "d" + name not in covered:
                raise TapeError(f"{self.name} has no gradient for its output {ref.id!r}")
        for name, ref in self.named_refs(Role.READ):
            if name in self.without_gradient and grad.wants(ref):
                raise TapeError(f"{self.name} has no gradient for its {name} {ref.id!r}: make it state, or detach it")
        for backward in self.backward_opcodes:
            if any(grad.wants(ref) for ref in backward.targets(self)):
                grad.emit(backward.derive(self, grad))

    def reissued(self, fresh_number: Callable[[], int]) -> Self:
        """This command as another program repeats it. One that draws random numbers takes a new stream."""
        return self

    def verify(self) -> Sequence[TensorType]:
        """``infer``, and a check that the outputs which have ids are of the inferred types."""
        results = self.infer()
        for ref, inferred in zip(self.refs(Role.WRITE), results, strict=True):
            if ref is not NEW and ref.type.differs_from(inferred):
                raise ShapeError(f"the result is {inferred}, but {ref.id!r} is {ref.type}")
        return results

    def named_refs(self, *roles: Role) -> Iterator[tuple[str, Ref]]:
        for name, wire in self.wires.items():
            if wire.role in roles and (value := getattr(self, name)) is not None:
                for ref in value if wire.counted else (value,):
                    yield name, ref

    def refs(self, *roles: Role) -> list[Ref]:
        return [ref for _, ref in self.named_refs(*roles)]

    @property
    def reads(self) -> list[Ref]:
        return self.refs(Role.READ, Role.ACCUMULATE, Role.UPDATE)

    @property
    def writes(self) -> list[Ref]:
        return self.refs(Role.WRITE, Role.ACCUMULATE, Role.UPDATE)

    def replace(self, **operands: Any) -> Self:
        return type(self)(**(vars(self) | operands))

    def renamed(self, rename: Callable[[Ref], Ref]) -> Self:
        changed = {}
        for name, wire in self.wires.items():
            if wire.role is not None and (value := getattr(self, name)) is not None:
                changed[name] = tuple(map(rename, value)) if wire.counted else rename(value)
        return self.replace(**changed)

    def settings(self) -> dict[str, Any]:
        """The operands that are not ids."""
        return {name: getattr(self, name) for name, wire in self.wires.items() if wire.role is None}


class Backward(Instruction):
    """A backward opcode whose operands are named after those of its forward opcode.

    ``dNAME`` is the gradient of the forward's ``NAME``, and any other name is the forward's own operand.
    That is enough to emit it, and to check it against the forward's shape rule.
    """

    forward: ClassVar[type[Instruction]]

    @classmethod
    def targets(cls, forward: Instruction) -> list[Ref]:
        return [ref for name, ref in forward.named_refs(Role.READ) if "d" + name in cls.wires]

    @classmethod
    def derive(cls, forward: Instruction, grad: Gradients) -> Self:
        operands: dict[str, Any] = {}
        for name, wire in cls.wires.items():
            if name in forward.wires:
                operands[name] = getattr(forward, name)
                continue
            ref = getattr(forward, name.removeprefix("d"))
            if wire.role is Role.READ:
                operands[name] = grad.of(ref)
            elif wire.optional and (ref is None or not grad.wants(ref)):
                operands[name] = None
            else:
                operands[name] = grad.into(ref)
        return cls(**operands)

    def as_forward(self) -> Instruction:
        """The forward command, with gradients standing in for the operands that this one lacks."""
        operands: dict[str, Any] = {}
        for name, wire in self.forward.wires.items():
            value = getattr(self, name) if name in self.wires else None
            gradient = getattr(self, "d" + name) if wire.role and "d" + name in self.wires else None
            if gradient is not None and name in self.wires and (value is None or value.type != gradient.type):
                found = "absent" if value is None else value.type
                raise ShapeError(f"d{name} is {gradient.type}, but {name} is {found}")
            operands[name] = gradient if value is None else value
            if operands[name] is None and wire.role is Role.WRITE:
                operands[name] = NEW
        return self.forward(**operands)

    def infer(self) -> Sequence[TensorType]:
        for gradient in self.refs(Role.ACCUMULATE):
            common_dtype(gradient)
        self.as_forward().verify()
        return ()

    def flops(self) -> int:
        return self.as_forward().flops()


def opcode(
    number: int, name: str, gradient_of: type[Instruction] | None = None
) -> Callable[[type[AnyInstruction]], type[AnyInstruction]]:
    """Register an opcode. Saved tapes depend on its number and operands: never change or reuse them."""

    def register(cls: type[AnyInstruction]) -> type[AnyInstruction]:
        assert number not in OPCODES, f"opcode {number} is taken"
        cls.number, cls.name = number, name
        OPCODES[number] = cls
        if gradient_of is not None:
            assert issubclass(cls, Backward)
            cls.forward = gradient_of
            gradient_of.backward_opcodes += (cls,)
        return cls

    return register
