"""An image's windows as the columns of a matrix (im2col), and back (col2im)."""

from tapegraph.opcodes.errors import ShapeError
from tapegraph.opcodes.native.patches import Fold, Unfold
from tapegraph.opcodes.rules import require_at_least, require_rank
from tapegraph.opcodes.sizes import differ
from tapegraph.ops.spatial.images import Images, OutputSize, Padding, Pair, as_output_size, as_pair, as_window
from tapegraph.tensor import Tensor, recorder_of


def unfold(
    input: Tensor,
    kernel_size: Pair,
    dilation: Pair = 1,
    padding: Padding = 0,
    stride: Pair = 1,
    *,
    layout: str = "NCHW",
) -> Tensor:
    """Every window of an image, as (batch, patch, positions).

    A patch is ordered (channel, row, column) in NCHW, and (row, column, channel) in NHWC.
    """
    window = as_window(stride, padding, dilation, layout)
    images = Images(input, 2, window["channels_last"])
    command = Unfold(x=images.ref, kernel=as_pair(kernel_size, "the kernel size"), **window)
    return images.result(images.recorder.emit(command).y)


def fold(
    input: Tensor,
    output_size: OutputSize,
    kernel_size: Pair,
    dilation: Pair = 1,
    padding: Padding = 0,
    stride: Pair = 1,
    *,
    layout: str = "NCHW",
) -> Tensor:
    """An image of ``output_size`` from patches as ``unfold`` gives them. Where windows overlap, they add up."""
    recorder = recorder_of(input)
    window, kernel = as_window(stride, padding, dilation, layout), as_pair(kernel_size, "the kernel size")
    require_rank("the patches", input._ref, 2, 3)
    require_at_least("the kernel size", kernel, 1, 2)
    patches = input.unsqueeze(0) if input.ndim == 2 else input
    batch, patch, _ = patches.shape
    channels, sizes = patch // (kernel[0] * kernel[1]), as_output_size(output_size, 2)
    if differ(channels * kernel[0] * kernel[1], patch):
        raise ShapeError(f"a patch of {input._ref} holds {patch} values, which the kernel {kernel} does not divide")
    shape = (batch, *sizes, channels) if window["channels_last"] else (batch, channels, *sizes)
    command = Fold(x=patches._ref, y=recorder.temporary(shape, input.dtype), kernel=kernel, **window)
    image = Tensor(recorder, recorder.emit(command).y)
    return image.squeeze(0) if input.ndim == 2 else image
