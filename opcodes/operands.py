"""What an opcode's operands can be. Annotating a field with one of these aliases declares it."""

from dataclasses import dataclass
from enum import Enum
from typing import Annotated, NamedTuple

from tapegraph.opcodes.dtypes import FLOAT32, DType
from tapegraph.opcodes.sizes import Dim, Shape, concrete, concrete_count, shapes_differ


class TensorType(NamedTuple):
    shape: Shape
    dtype: DType

    def differs_from(self, other: "TensorType") -> bool:
        """Whether a rule that needs the two to be equal refuses them, as far as their sizes are known."""
        return self.dtype != other.dtype or shapes_differ(self.shape, other.shape)

    def __str__(self) -> str:
        return f"{self.dtype} {self.shape}"


@dataclass(frozen=True, slots=True)
class Ref:
    """A tensor id, with the shape and type declared for it."""

    id: str
    shape: Shape
    dtype: DType

    @property
    def type(self) -> TensorType:
        return TensorType(self.shape, self.dtype)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def sizes(self) -> tuple[int, ...]:
        """The shape once all sizes are known, as it is for lowering and costs."""
        return concrete(self.shape)

    @property
    def count(self) -> int:
        """The number of elements, once all sizes are known."""
        return concrete_count(self.shape)

    @property
    def nbytes(self) -> int:
        return self.count * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{self.id!r} {self.shape}"


# The default of an output: the recorder replaces it with a new id of the inferred type.
NEW = Ref("", (), FLOAT32)


class Role(Enum):
    READ = "r"
    WRITE = "w"
    ACCUMULATE = "+"
    UPDATE = "rw"


@dataclass(frozen=True)
class Wire:
    """How an operand is encoded. Only ids have a role. An absent optional id is the empty string."""

    encoding: str
    role: Role | None = None
    optional: bool = False
    counted: bool = False

    def __str__(self) -> str:
        name = self.role.value if self.role else self.encoding
        return f"list-{name}" if self.counted else name + "?" * self.optional


In = Annotated[Ref, Wire("id", Role.READ)]
Out = Annotated[Ref, Wire("id", Role.WRITE)]
Acc = Annotated[Ref, Wire("id", Role.ACCUMULATE)]
InOut = Annotated[Ref, Wire("id", Role.UPDATE)]
OptionalIn = Annotated[Ref | None, Wire("id", Role.READ, optional=True)]
OptionalAcc = Annotated[Ref | None, Wire("id", Role.ACCUMULATE, optional=True)]
OptionalInOut = Annotated[Ref | None, Wire("id", Role.UPDATE, optional=True)]
InList = Annotated[tuple[Ref, ...], Wire("id", Role.READ, counted=True)]
OutList = Annotated[tuple[Ref, ...], Wire("id", Role.WRITE, counted=True)]
InOutList = Annotated[tuple[Ref, ...], Wire("id", Role.UPDATE, counted=True)]

I32 = Annotated[int, Wire("i32")]
F32 = Annotated[float, Wire("f32")]
I64 = Annotated[int, Wire("i64")]
F64 = Annotated[float, Wire("f64")]
Bool = Annotated[bool, Wire("bool")]
I64List = Annotated[tuple[int, ...], Wire("i64", counted=True)]
F64List = Annotated[tuple[float, ...], Wire("f64", counted=True)]
# Two i64 values: a and b of a*batch+b, or a mark and a position in the program's table of sizes.
SizeOperand = Annotated[Dim, Wire("size")]
SizeList = Annotated[tuple[Dim, ...], Wire("size", counted=True)]
