"""Operators that rearrange, join, cut and pad."""

from collections.abc import Sequence
from dataclasses import replace

from tapegraph.indexing import AxisSlice, axis_slice, resolve_reshape
from tapegraph.onnx.node import Node, Results, checked_axis, fixed, reads
from tapegraph.onnx.pad_modes import PAD_MODES
from tapegraph.opcodes.dtypes import BOOL, FLOATS
from tapegraph.opcodes.errors import FormatError, ShapeError
from tapegraph.opcodes.native.memory import Slice
from tapegraph.opcodes.native.padding import Pad, PadBySizes, PadMode
from tapegraph.opcodes.operands import TensorType
from tapegraph.opcodes.rules import require_rank
from tapegraph.opcodes.sizes import (
    BATCH,
    BATCH_NAME,
    Dim,
    Shape,
    Size,
    broadcast_shapes,
    differ,
    element_count,
    known_below,
    larger,
    names_in,
    smaller,
)
from tapegraph.ops.choices import where
from tapegraph.ops.creation import ones_like
from tapegraph.ops.shapes import cat, split
from tapegraph.tensor import Tensor, emitted

# Exporters write a bound at least this far out to mean the end of an axis.
_OPEN_END = 10**9


def _has_batch(shape: Shape) -> bool:
    return BATCH_NAME in names_in(*shape)


@reads("Reshape")
def reshape(node: Node) -> Results:
    x = node.tensor()
    listed = enumerate(node.required("shape"))
    sizes = tuple(x.shape[axis] if size == 0 and not node["allowzero"] else size for axis, size in listed)
    if node.fixed_batch is not None and _has_batch(x.shape) and not _has_batch(sizes) and sizes[:1] != (-1,):
        sizes = _with_batch_freed(node, x, sizes)
    return x.reshape(sizes)


def _with_batch_freed(node: Node, x: Tensor, sizes: Shape) -> Shape:
    """A constant shape does not say where the batch goes, so only the cases that leave no doubt are taken."""
    shape = resolve_reshape(replace(x._ref, shape=tuple(map(node.as_exported, x.shape))), sizes)
    if shape and not _has_batch(x.shape[1:]):
        if shape[0] == node.fixed_batch:
            return BATCH, *shape[1:]
        if shape[1:] == x.shape[-1:]:
            return -1, shape[1]
    raise FormatError(
        f"the batch size cannot be freed, as it is not clear where it goes from {x.shape} to {sizes}: "
        "export the model with a dynamic batch axis"
    )


@reads("Flatten")
def flatten(node: Node) -> Results:
    x = node.tensor()
    axis = x.ndim if node["axis"] == x.ndim else checked_axis(node["axis"], x.ndim)
    return x.reshape(element_count(x.shape[:axis]), element_count(x.shape[axis:]))


@reads("Transpose")
def transpose(node: Node) -> Results:
    return node.tensor().T if node["perm"] is None else node.tensor().permute(node["perm"])


@reads("Squeeze")
def squeeze(node: Node) -> Results:
    x = node.tensor()
    axes = node.axes(x.ndim)
    if axes is None:
        for size in x.shape:
            fixed(node.as_exported(size), f"without axes, the result's rank would depend on the sizes {x.shape}")
        return x.squeeze()
    if any(differ(x.shape[axis], 1) for axis in axes):
        raise ShapeError(f"the axes {axes} of {x._ref} are not all of size 1")
    return x.reshape([size for axis, size in enumerate(x.shape) if axis not in axes]) if axes else x


@reads("Unsqueeze")
def unsqueeze(node: Node) -> Results:
    x = node.tensor()
    shape = list(x.shape)
    for axis in sorted(node.axes(x.ndim + len(node.required("axes"))) or ()):
        shape.insert(axis, 1)
    return x.reshape(*shape)


@reads("Expand")
def expand(node: Node) -> Results:
    x = node.tensor()
    wanted = node.required("shape")
    shape = list(broadcast_shapes(x.shape, wanted))
    # Of two free sizes either may be 1 in a run, and the other may then be 0.
    for axis in range(-min(x.ndim, len(wanted)), 0):
        own, other = x.shape[axis], wanted[axis]
        if isinstance(own, Size) and isinstance(other, Size) and own != other:
            shape[axis] = larger(own, other) * smaller(smaller(own, other), 1)
    return x.expand(tuple(shape))


@reads("Tile")
def tile(node: Node) -> Results:
    x = node.tensor()
    pairs = list(zip(node.required("repeats"), x.shape, strict=True))
    spread = x.reshape([each for size in x.shape for each in (1, size)])
    return spread.expand([each for pair in pairs for each in pair]).reshape([count * size for count, size in pairs])


@reads("DepthToSpace", "SpaceToDepth", mode=("DCR", "CRD"))
def shuffle_pixels(node: Node) -> Results:
    x, block = node.tensor(), node["blocksize"]
    require_rank("the input", x._ref, 4)
    batch, channels, height, width = x.shape
    # Where (batch, channel, row, row in the block, column, column in the block) lie in the deep form.
    order = (0, 1, 4, 2, 5, 3) if node["mode"] == "CRD" else (0, 3, 4, 1, 5, 2)
    deep_order = [order.index(axis) for axis in range(6)]
    if node.operator == "SpaceToDepth":
        blocks = x.reshape(batch, channels, height // block, block, width // block, block)
        return blocks.permute(deep_order).flatten(1, 3)
    sizes = batch, channels // block**2, height, block, width, block
    blocks = x.reshape([sizes[axis] for axis in deep_order]).permute(order)
    return blocks.reshape(*sizes[:2], height * block, width * block)


@reads("Concat")
def concat(node: Node) -> Results:
    parts = node.tensors()
    axis = checked_axis(node["axis"], parts[0].ndim)
    if node.fixed_batch == 1 and any(_has_batch(part.shape[axis : axis + 1]) for part in parts):
        raise FormatError(f"the batch size cannot be freed, as this joins {parts[0]._ref} along the batch axis")
    if node.fixed_batch == 1 and any(part.shape[:1] == (BATCH,) for part in parts):
        # What a model for one sample joins to that sample, such as a class token, goes to each.
        parts = [part.expand(BATCH, *part.shape[1:]) if part.shape[0] == 1 else part for part in parts]
    return cat(parts, axis)


@reads("Split")
def split_(node: Node) -> Results:
    x, count = node.tensor(), len(node.step.outputs)
    axis, sizes = checked_axis(node["axis"], x.ndim), node.setting("split")
    if not sizes:
        length = x.shape[axis]
        uneven = node.version >= 18
        each = -(-length // count) if uneven else length // count
        sizes = [*[each] * (count - 1), length - each * (count - 1) if uneven else each]
    if len(sizes) != count or node["num_outputs"] not in (None, count):
        raise ShapeError(f"it has {count} outputs, but is to make {node['num_outputs'] or len(sizes)} parts")
    return split(x, sizes, axis)


@reads("Slice")
def slice_(node: Node) -> Results:
    x, starts = node.tensor(), node.required("starts")
    axes, steps = node.axes(x.ndim) or range(len(starts)), node.setting("steps") or [1] * len(starts)
    slices = [AxisSlice(0, 1, size) for size in x.shape]
    for axis, start, end, step in zip(axes, starts, node.required("ends"), steps, strict=True):
        size, exported = x.shape[axis], node.as_exported(x.shape[axis])
        whole_freed_batch = size != exported and (start, step) == (0, 1) and known_below(exported - 1, end)
        if not whole_freed_batch:
            slices[axis] = _axis_slice(node, size, start, end, fixed(step, "a slice's step is part of its command"))
    firsts, strides, lengths = zip(*slices, strict=True)
    return emitted(Slice, x=x, y=TensorType(lengths, x.dtype), starts=firsts, steps=strides)


def _axis_slice(node: Node, size: Dim, start: Dim, end: Dim, step: int) -> AxisSlice:
    def bound(position: Dim, outward: int) -> Dim | None:
        if isinstance(position, Size):
            return larger(position, 0) if position in node.axis_sizes else position
        return None if isinstance(size, Size) and position * outward >= _OPEN_END else position

    direction = 1 if step > 0 else -1
    first, last = None if start == 0 and step > 0 else bound(start, -direction), bound(end, direction)
    # Unlike in Python, going backward from before the axis still takes the first element.
    if step < 0 and first is not None and not known_below(-1, first):
        first = larger(first, -size)
    return axis_slice(slice(first, last, step), size, cuts_batch=True)


def padded(x: Tensor, widths: Sequence[Dim], mode: PadMode = PadMode.CONSTANT, value: float = 0) -> Tensor:
    """The widths are those before and after the first axis, then the second, and so on."""
    return emitted(PadBySizes if names_in(*widths) else Pad, x=x, widths=tuple(widths), mode=mode, value=float(value))


@reads("Pad", mode=PAD_MODES)
def pad(node: Node) -> Results:
    x, pads, mode = node.tensor(), node.required("pads"), PAD_MODES[node["mode"]]
    axes = node.axes(x.ndim)
    axes = list(range(x.ndim)) if axes is None else axes
    widths: list[Dim] = [0] * (2 * x.ndim)
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        widths[2 * axis : 2 * axis + 2] = before, after

    if mode != PadMode.CONSTANT:  # ONNX cuts first, and copies from what is left.
        cuts = [smaller(width, 0) for width in widths]
        return padded(padded(x, cuts) if any(cuts) else x, [larger(width, 0) for width in widths], mode)
    value = (node["value"] or 0) if node.given(2) is None else node.number(2)
    if value is not None and (x.dtype in FLOATS or float(value) == value):
        return padded(x, widths, value=value)
    return where(padded(ones_like(x, dtype=BOOL), widths), padded(x, widths), node.tensor(2).reshape())
