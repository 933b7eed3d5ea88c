"""Opcodes that fill, rearrange, join, cut and pad."""

from tapegraph.onnx.builder import Builder, Term, Written, writes
from tapegraph.onnx.pad_modes import PAD_MODES
from tapegraph.opcodes.dart.memory import AddInto, Copy, Fill, ZeroGrad
from tapegraph.opcodes.dtypes import BOOL, INT32
from tapegraph.opcodes.native.joining import Cat, Split
from tapegraph.opcodes.native.lookups import GatherElements, IndexCopy, IndexSelect
from tapegraph.opcodes.native.memory import Arange, Assign, Expand, Full, FullSize, Permute, Slice
from tapegraph.opcodes.native.padding import Pad, PadBySizes, PadMode
from tapegraph.opcodes.operands import Ref
from tapegraph.opcodes.sizes import known_below, larger, smaller

_FARTHEST = 2**63 - 1


def shaped_like(builder: Builder, ref: Ref, other: Ref) -> Term:
    """One tensor's flat data in another's shape."""
    return builder.read(ref) if ref.shape == other.shape else builder.read(ref).reshape(*other.shape)


@writes(Copy)
def copy(builder: Builder, command: Copy) -> Written:
    return shaped_like(builder, command.x, command.y)


@writes(AddInto)
def add_into(builder: Builder, command: AddInto) -> Written:
    return builder.read(command.dst) + shaped_like(builder, command.src, command.dst)


@writes(Full, Fill, ZeroGrad)
def fill(builder: Builder, command: Full | Fill | ZeroGrad) -> Written:
    return builder.full(command.y.shape, 0 if isinstance(command, ZeroGrad) else command.value, command.y.dtype)


@writes(FullSize)
def fill_with_size(builder: Builder, command: FullSize) -> Written:
    return builder.size(command.size).to(command.y.dtype).expand(command.y.shape)


@writes(Arange)
def count_up(builder: Builder, command: Arange) -> Written:
    return builder.counting(*command.y.shape)


@writes(Assign, Expand)
def broadcast(builder: Builder, command: Assign | Expand) -> Written:
    x = builder.read(command.x)
    return x if command.x.shape == command.y.shape else x.expand(command.y.shape)


@writes(Permute)
def permute(builder: Builder, command: Permute) -> Written:
    return builder.read(command.x).permute(*command.axes)


@writes(Slice)
def slice_(builder: Builder, command: Slice) -> Written:
    x, shape = builder.read(command.x), command.x.shape
    axes = zip(shape, command.starts, command.first_positions(shape), command.steps, command.y.shape, strict=True)
    for axis, (size, start, first, step, count) in enumerate(axes):
        if step > 0 and count == size:
            continue
        if step > 0 and known_below(-1, first):
            x = x.slice(axis, first, first + count * step, step)
        else:  # An end that is worked out could be negative, and would then count from the axis's own.
            x = x.slice(axis, start, _FARTHEST if step > 0 else -_FARTHEST, step)
            x = x if count == size else x.slice(axis, 0, count)
    return x


@writes(Cat)
def concatenate(builder: Builder, command: Cat) -> Written:
    return builder.concat([builder.read(part) for part in command.parts], command.axis)


@writes(Split)
def split(builder: Builder, command: Split) -> Written:
    parts = [builder.fresh(part.dtype) for part in command.parts]
    sizes = builder.sizes([part.shape[command.axis] for part in command.parts])
    builder.add("Split", [builder.read(command.x), sizes], parts, axis=command.axis)
    return parts


@writes(IndexSelect, GatherElements)
def look_up(builder: Builder, command: IndexSelect | GatherElements) -> Written:
    operator = "Gather" if isinstance(command, IndexSelect) else "GatherElements"
    return builder.read(command.x).apply(operator, builder.read(command.index), axis=command.axis)


@writes(IndexCopy)
def index_copy(builder: Builder, command: IndexCopy) -> Written:
    line = [size if axis == command.axis else 1 for axis, size in enumerate(command.source.shape)]
    index = builder.read(command.index).reshape(*line).apply("Expand", builder.sizes(command.source.shape))
    return builder.read(command.x).apply("ScatterElements", index, builder.read(command.source), axis=command.axis)


@writes(Pad, PadBySizes)
def pad(builder: Builder, command: Pad) -> Written:
    x = builder.read(command.x)
    x = x.to(INT32) if x.dtype == BOOL else x
    if command.mode == PadMode.CONSTANT:
        return x.pad(command.pairs, command.value).to(command.y.dtype)
    mode = next(name for name, each in PAD_MODES.items() if each == command.mode)
    cut, added = ([[choose(width, 0) for width in pair] for pair in command.pairs] for choose in (smaller, larger))
    padded = x.pad(cut).pad(added, mode=mode) if mode == "wrap" else x.pad(added, mode=mode).pad(cut)
    return padded.to(command.y.dtype)
