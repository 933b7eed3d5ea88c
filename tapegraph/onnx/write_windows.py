"""Opcodes with a sliding window: convolution, pooling and their reverses."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

from tapegraph.onnx.builder import Builder, Term, Written, writes
from tapegraph.opcodes.dtypes import INT32, INT64
from tapegraph.opcodes.native.convolution import Conv2d, ConvTranspose2d, ForwardConvolution
from tapegraph.opcodes.native.images import Imaged, Windowed
from tapegraph.opcodes.native.patches import Fold, Unfold
from tapegraph.opcodes.native.pooling import AvgPool2d, MaxPool2d, MaxUnpool2d, Pooling
from tapegraph.opcodes.native.volumes import AvgPool3d, Conv3d, ConvTranspose3d, MaxPool3d
from tapegraph.opcodes.operands import Ref
from tapegraph.opcodes.primitives.nodes import channels_first_order, channels_last_order
from tapegraph.opcodes.primitives.windows import flat_cells
from tapegraph.opcodes.sizes import Dim, Size, concrete, element_count, larger, names_in

Pairs: TypeAlias = list[tuple[Dim, Dim]]


def _unpadded(command: Imaged) -> Pairs:
    return [(0, 0)] * command.dims


def _padded(image: Term, pairs: Pairs, value: float | None = None) -> Term:
    """Along its spatial axes."""
    return image.pad([(0, 0), (0, 0), *pairs], value)


def read_image(builder: Builder, command: Imaged, image: Ref) -> Term:
    """With the channels first, the only layout of ONNX."""
    x = builder.read(image)
    return x.permute(*channels_first_order(image.rank)) if command.channels_last else x


def laid_out(command: Imaged, image: Term) -> Term:
    return image.permute(*channels_last_order(command.dims + 2)) if command.channels_last else image


def _reach(command: Windowed, image: Ref, windows: Sequence[Dim], kernel: Sequence[Dim]) -> Pairs:
    """How far the windows reach before and after the image on each axis. They may stop short of its end."""
    axes = enumerate(zip(command.image_shape(image)[2:], windows, command.stride, strict=True))
    totals = [(count - 1) * stride + command.span(kernel, axis) - size for axis, (size, count, stride) in axes]
    befores = [larger(0, total) // 2 for total in totals] if command.same else command.padding[::2]
    return [(before, total - before) for before, total in zip(befores, totals, strict=True)]


def _padding(command: Windowed, image: Ref, windows: Sequence[Dim], kernel: Sequence[Dim]) -> Pairs:
    """Explicit widths that give these windows, as runtimes differ on ``auto_pad`` and ``ceil_mode``."""
    pairs: Pairs = []
    for axis, (before, after) in enumerate(_reach(command, image, windows, kernel)):
        declared = command.padding[2 * axis + 1]
        if isinstance(after, Size) and not command.same:
            # At any size, rounding up is as much more padding as cannot hold a whole window.
            widest = min(declared + command.stride[axis], command.span(kernel, axis)) - 1
            after = widest if isinstance(command, Pooling) and command.ceil_mode else declared
        pairs.append((before, larger(after, declared)))
    return pairs


def _vary(pairs: Pairs) -> bool:
    """Then they cannot be attributes, and a Pad node takes their place."""
    return any(names_in(*pair) for pair in pairs)


def _window(command: Windowed, pairs: Pairs) -> dict[str, Any]:
    pads = [pair[side] for side in (0, 1) for pair in pairs]
    return {"strides": command.stride, "dilations": command.dilation, "pads": pads}


def _convolved(x: Term, operator: str, command: ForwardConvolution, **window: Any) -> Term:
    weight, bias = x.builder.read(command.weight), x.builder.optional(command.bias)
    y = x.apply(operator, weight, bias, group=command.groups, kernel_shape=command.weight.shape[2:], **window)
    return laid_out(command, y)


@writes(Conv2d, Conv3d)
def convolution(builder: Builder, command: Conv2d) -> Written:
    pairs = _padding(command, command.x, command.image_shape(command.y)[2:], command.weight.shape[2:])
    x = read_image(builder, command, command.x)
    if _vary(pairs):
        x, pairs = _padded(x, pairs), _unpadded(command)
    return _convolved(x, "Conv", command, **_window(command, pairs))


@writes(ConvTranspose2d, ConvTranspose3d)
def transposed_convolution(builder: Builder, command: ConvTranspose2d) -> Written:
    reach = _reach(command, command.y, command.image_shape(command.x)[2:], command.weight.shape[2:])
    pairs = list(map(concrete, reach))
    # ONNX Runtime takes less than a stride of output padding. A cell of zeros in the input adds a whole stride.
    extras = [divmod(max(-after, 0), stride) for (_, after), stride in zip(pairs, command.stride, strict=True)]
    x = _padded(read_image(builder, command, command.x), [(0, cells) for cells, _ in extras])
    window = _window(command, [(before, max(after, 0)) for before, after in pairs])
    return _convolved(x, "ConvTranspose", command, output_padding=[rest for _, rest in extras], **window)


def max_pool(x: Term, sizes: Sequence[Dim], **attributes: Any) -> tuple[Term, Term]:
    """The maxima, and their positions within planes of these sizes."""
    y, indices = x.builder.fresh(x.dtype), x.builder.fresh(INT64)
    x.builder.add("MaxPool", [x], [y, indices], **attributes)
    return y, indices.apply("Mod", x.builder.size(element_count(sizes)))


def flat_positions(coordinates: Sequence[Term], sizes: Sequence[Dim]) -> Term:
    """Positions in a plane of these sizes, in C order."""
    positions: Term = flat_cells(coordinates, [coordinates[0].builder.size(size) for size in sizes])
    return positions


def _coordinates(positions: Term, sizes: Sequence[Dim]) -> list[Term]:
    """The reverse of ``flat_positions``."""
    size = positions.builder.size
    return [
        (positions / size(element_count(sizes[axis + 1 :]))).apply("Mod", size(cells))
        for axis, cells in enumerate(sizes)
    ]


@writes(MaxPool2d, MaxPool3d)
def sliding_max_pool(builder: Builder, command: MaxPool2d) -> Written:
    x, sizes = read_image(builder, command, command.x), command.image_shape(command.x)[2:]
    pairs = _padding(command, command.x, command.image_shape(command.y)[2:], command.kernel)
    if not _vary(pairs) and all(max(pair) < taps for pair, taps in zip(pairs, command.kernel, strict=True)):
        y, indices = max_pool(x, sizes, kernel_shape=command.kernel, **_window(command, pairs))
    else:  # A dilated window can also have wider padding than ONNX Runtime takes.
        larger_sizes = [size + before + after for size, (before, after) in zip(sizes, pairs, strict=True)]
        window = _window(command, _unpadded(command))
        y, indices = max_pool(_padded(x, pairs, -math.inf), larger_sizes, kernel_shape=command.kernel, **window)
        places = zip(_coordinates(indices, larger_sizes), pairs, strict=True)
        indices = flat_positions([place - builder.size(before) for place, (before, _) in places], sizes)
    return laid_out(command, y), laid_out(command, indices.to(INT32))


@writes(AvgPool2d, AvgPool3d)
def average_pool(builder: Builder, command: AvgPool2d) -> Written:
    x = read_image(builder, command, command.x)
    pairs = _padding(command, command.x, command.image_shape(command.y)[2:], command.kernel)
    counts_all = command.count_padding or bool(command.divisor)
    declared: Pairs = list(zip(command.padding[::2], command.padding[1::2], strict=True))

    def averaged(image: Term, pads: Pairs, counted: bool) -> Term:
        return image.apply(
            "AveragePool", kernel_shape=command.kernel, count_include_pad=counted, **_window(command, pads)
        )

    if _vary(pairs):
        y = averaged(_padded(x, pairs), _unpadded(command), False)
        if not counts_all:
            ones = builder.full((1, 1, *command.image_shape(command.x)[2:]), 1, x.dtype)
            y = y / averaged(_padded(ones, pairs), _unpadded(command), False)
    elif command.count_padding and not (command.divisor or command.same) and pairs != declared:
        # The padding counts, but not the cells that ceil_mode adds beyond it.
        beyond: Pairs = [(0, after - counted) for (_, after), (_, counted) in zip(pairs, declared, strict=True)]
        y = averaged(_padded(x, declared), beyond, False)
    else:
        y = averaged(x, pairs, counts_all)
    return laid_out(command, y * (math.prod(command.kernel) / command.divisor) if command.divisor else y)


@writes(MaxUnpool2d)
def max_unpool2d(builder: Builder, command: MaxUnpool2d) -> Written:
    batch, channels, *sizes = shape = command.image_shape(command.y)
    # ONNX counts over the whole tensor, and the command within each plane.
    starts = builder.counting(batch, channels, 1, 1) * builder.size(element_count(sizes))
    indices = read_image(builder, command, command.indices).to(INT64) + starts
    y = read_image(builder, command, command.x).apply("MaxUnpool", indices, builder.sizes(shape), kernel_shape=(1, 1))
    return laid_out(command, y)


@writes(Unfold)
def unfold(builder: Builder, command: Unfold) -> Written:
    counts = command.window_counts(command.image_shape(command.x)[2:], command.kernel)
    x = _padded(read_image(builder, command, command.x), _padding(command, command.x, counts, command.kernel))
    for axis in (1, 0):
        taps = builder.counting(command.kernel[axis], 1) * command.dilation[axis]
        x = x.gather(2 + axis, taps + builder.counting(counts[axis]) * command.stride[axis])
    # The axes are now (batch, channel, tap row, window row, tap column, window column).
    return x.permute(0, *((2, 4, 1) if command.channels_last else (1, 2, 4)), 3, 5).reshape(*command.y.shape)


@writes(Fold)
def fold(builder: Builder, command: Fold) -> Written:
    x, (batch, channels, *sizes) = builder.read(command.x), command.image_shape(command.y)
    if command.channels_last:
        taps = x.reshape(batch, math.prod(command.kernel), channels, command.x.shape[2])
        x = taps.permute(0, 2, 1, 3).reshape(*command.x.shape)
    pairs = _padding(command, command.y, command.window_counts(sizes, command.kernel), command.kernel)
    margins, pairs = (pairs, _unpadded(command)) if _vary(pairs) else (_unpadded(command), pairs)
    sizes = [size + before + after for size, (before, after) in zip(sizes, margins, strict=True)]
    image = x.apply("Col2Im", builder.sizes(sizes), builder.sizes(command.kernel), **_window(command, pairs))
    return laid_out(command, _padded(image, [(-before, -after) for before, after in margins]))
