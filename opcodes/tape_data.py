"""The plain data of a tape: what a file holds, and what a session runs."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cached_property
from typing import Any, NamedTuple

from tapegraph.opcodes.dtypes import Array, DType
from tapegraph.opcodes.errors import InputError, ShapeError
from tapegraph.opcodes.limits import RANK
from tapegraph.opcodes.operands import Ref
from tapegraph.opcodes.sizes import (
    BATCH_NAME,
    Dim,
    Shape,
    Size,
    Sizes,
    Source,
    known_below,
    names_in,
    sources_of,
    substitute,
)

GRADIENT_SUFFIX = "_grad"
# Offsets in bytes then fit in 64 bits, with room for padding.
MAX_ELEMENTS = 2**56


class Kind(StrEnum):
    PARAMETER = "parameter"
    FROZEN = "frozen"
    STATE = "state"
    OPTIMIZER = "optimizer"
    COUNTER = "counter"
    INPUT = "input"
    TEMPORARY = "temporary"

    @property
    def persistent(self) -> bool:
        return self not in (Kind.INPUT, Kind.TEMPORARY)


class Phase(StrEnum):
    FORWARD = "forward"
    BACKWARD = "backward"
    UPDATE = "update"


@dataclass(frozen=True, kw_only=True)
class Extensible:
    """A level of the file. ``unknown`` holds keys from a later release, so that saving keeps them."""

    metadata: dict[str, Any] = field(default_factory=dict)
    unknown: dict[str, Any] = field(default_factory=dict)


def check_element_count(tensor_id: str, shape: Shape) -> None:
    """An empty axis counts as 1, since the other axes still have strides."""
    extents = (sum(map(abs, size.terms.values())) if isinstance(size, Size) else abs(size) for size in shape)
    if math.prod(max(1, extent) for extent in extents) > MAX_ELEMENTS:
        raise ShapeError(f"{tensor_id!r} {shape} has more than 2**56 elements")


@dataclass(frozen=True)
class Declaration(Extensible):
    id: str
    shape: Shape
    dtype: DType
    kind: Kind

    def __post_init__(self) -> None:
        if len(self.shape) > RANK.value:
            raise RANK.refusal(f"{self.id!r} has {len(self.shape)} axes")
        if any(known_below(size, 0) for size in self.shape):
            raise ShapeError(f"{self.id!r} has a negative size in its shape {self.shape}")
        check_element_count(self.id, self.shape)
        if self.kind.persistent and any(isinstance(size, Size) for size in self.shape):
            raise ShapeError(
                f"the persistent tensor {self.id!r} {self.shape} cannot depend on the {min(names_in(*self.shape))} size"
            )

    @property
    def ref(self) -> Ref:
        return Ref(self.id, self.shape, self.dtype)

    def with_sizes(self, sizes: Sizes) -> "Declaration":
        return replace(self, shape=tuple(substitute(size, sizes) for size in self.shape))


class Section(NamedTuple):
    """The next ``length`` bytes of a program's commands."""

    length: int
    phase: Phase
    scope: str


@dataclass(frozen=True)
class Program(Extensible):
    name: str
    commands: bytes
    sections: tuple[Section, ...]
    # Inputs and temporaries. They hide a persistent tensor of the same id.
    tensors: dict[str, Declaration] = field(default_factory=dict)
    outputs: dict[str, str] = field(default_factory=dict)
    # The root of the last backward pass.
    loss: str | None = None
    # A persistent int64 scalar to which every finished run adds one.
    counter: str | None = None
    # The size operands that are not a*batch+b. Commands hold their positions here.
    sizes: tuple[Dim, ...] = ()

    @property
    def inputs(self) -> dict[str, Declaration]:
        return {name: tensor for name, tensor in self.tensors.items() if tensor.kind is Kind.INPUT}

    @cached_property
    def size_sources(self) -> dict[str, Source]:
        """For each free size, the axis of an input that gives it its value."""
        return sources_of({name: tensor.shape for name, tensor in self.inputs.items()})

    @property
    def other_sizes(self) -> list[str]:
        """The names of its free sizes, but for the batch."""
        return [name for name in self.size_sources if name != BATCH_NAME]

    def with_sizes(self, sizes: Sizes) -> "Program":
        """With these free sizes fixed."""
        if not sizes:
            return self
        try:
            tensors = {name: tensor.with_sizes(sizes) for name, tensor in self.tensors.items()}
            return replace(self, tensors=tensors, sizes=tuple(substitute(size, sizes) for size in self.sizes))
        except ShapeError as error:
            raise InputError(f"program {self.name!r} cannot take {self.sizes_text(sizes)}: {error}") from None

    def sizes_text(self, sizes: Mapping[str, Dim]) -> str:
        """For a message: "a batch of 8", or with other sizes, "batch=8, length=128"."""
        if not self.other_sizes:
            return f"a batch of {sizes[BATCH_NAME]}"
        return ", ".join(f"{name}={sizes[name]}" for name in self.size_sources if name in sizes)

    def check_sizes_are_determined(self) -> None:
        given = names_in(*(size for tensor in self.inputs.values() for size in tensor.shape))
        used = names_in(*self.sizes, *(size for tensor in self.tensors.values() for size in tensor.shape))
        # A program with no batch axis in its inputs runs with a batch of 1.
        if unknown := (given | (used - {BATCH_NAME})) - self.size_sources.keys():
            raise ShapeError(
                f"no input tells the size {min(unknown)!r}: one needs an axis of that size, or of a multiple of it"
            )


@dataclass(frozen=True)
class TapeData(Extensible):
    """``values`` is empty when only a file's header was read. Its arrays are replaced, never changed."""

    seed: int
    tensors: dict[str, Declaration] = field(default_factory=dict)
    values: dict[str, Array] = field(default_factory=dict)
    programs: dict[str, Program] = field(default_factory=dict)
    # The verifier's cache, by program. A copy starts without it.
    decoded: dict[str, Any] = field(default_factory=dict, init=False, repr=False, compare=False)

    @property
    def tensor_bytes(self) -> int:
        return sum(tensor.ref.nbytes for tensor in self.tensors.values())

    def copy(self) -> "TapeData":
        return replace(
            self,
            tensors=dict(self.tensors),
            values=dict(self.values),
            programs=dict(self.programs),
            metadata=dict(self.metadata),
        )

    def program(self, name: str) -> Program:
        if not isinstance(name, str):
            raise InputError(
                f"expected a program's name, not {type(name).__name__}; the tape has {listing(self.programs)}"
            )
        if name not in self.programs:
            raise InputError(f"there is no program {name!r}; the tape has {listing(self.programs)}")
        return self.programs[name]

    def persistent(self, tensor_id: str) -> Declaration:
        if tensor_id not in self.tensors:
            raise InputError(f"there is no persistent tensor {tensor_id!r}; the tape has {listing(self.tensors)}")
        return self.tensors[tensor_id]


def listing(names: Collection[str], most: int = 12) -> str:
    """Some names, for an error message."""
    shown = ", ".join(repr(name) for name in list(names)[:most]) or "none"
    return shown + (f" and {len(names) - most} more" if len(names) > most else "")
