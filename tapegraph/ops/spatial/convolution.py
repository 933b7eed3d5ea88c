"""Convolutions."""

from functools import partial

from tapegraph.arguments import as_choice, as_int
from tapegraph.opcodes.dart.convolution import Conv2dMulti
from tapegraph.opcodes.errors import ShapeError
from tapegraph.opcodes.native.convolution import Conv2d, ConvTranspose2d
from tapegraph.opcodes.native.volumes import Conv3d, ConvTranspose3d
from tapegraph.opcodes.rules import require_at_least, require_rank
from tapegraph.opcodes.sizes import concrete, concrete_count
from tapegraph.ops.spatial.images import Images, Padding, Pair, Window, as_pair, as_window
from tapegraph.ops.writing import deliver
from tapegraph.tensor import Tensor, optional_ref, recorder_of, required


def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Pair = 1,
    padding: Padding = 0,
    dilation: Pair = 1,
    groups: int = 1,
    *,
    layout: str = "NCHW",
    out: Tensor | None = None,
) -> Tensor:
    """Cross-correlate a signal, or a batch, with a weight (out, in / groups, taps).

    ``padding`` is a number, ``(left, right)``, ``"valid"`` or ``"same"``.
    """
    return _convolve(1, input, weight, bias, as_window(stride, padding, dilation, layout, 1), groups, out)


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Pair = 1,
    padding: Padding = 0,
    dilation: Pair = 1,
    groups: int = 1,
    *,
    layout: str = "NCHW",
    out: Tensor | None = None,
) -> Tensor:
    """Cross-correlate an image, or a batch, with a weight (out, in / groups, rows, columns).

    ``padding`` is a number, a pair, ``((top, bottom), (left, right))``, ``"valid"`` or ``"same"``.
    """
    return _convolve(2, input, weight, bias, as_window(stride, padding, dilation, layout), groups, out)


def conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Pair = 1,
    padding: Padding = 0,
    dilation: Pair = 1,
    groups: int = 1,
    *,
    layout: str = "NCHW",
    out: Tensor | None = None,
) -> Tensor:
    """Cross-correlate a volume, or a batch, with a weight (out, in / groups, depth, rows, columns).

    ``padding`` is a number, three numbers or pairs, ``"valid"`` or ``"same"``.
    """
    return _convolve(3, input, weight, bias, as_window(stride, padding, dilation, layout, 3), groups, out)


def conv_transpose1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Pair = 1,
    padding: Padding = 0,
    output_padding: Pair = 0,
    groups: int = 1,
    dilation: Pair = 1,
    *,
    layout: str = "NCHW",
    out: Tensor | None = None,
) -> Tensor:
    """The input gradient of ``conv1d`` as an operation, with a weight (in, out / groups, taps)."""
    extra = as_pair(output_padding, "the output padding", 1, neutral=0)
    return _convolve(1, input, weight, bias, as_window(stride, padding, dilation, layout, 1), groups, out, extra)


def conv_transpose2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Pair = 1,
    padding: Padding = 0,
    output_padding: Pair = 0,
    groups: int = 1,
    dilation: Pair = 1,
    *,
    layout: str = "NCHW",
    out: Tensor | None = None,
) -> Tensor:
    """The input gradient of ``conv2d`` as an operation, with a weight (in, out / groups, rows, columns).

    ``padding`` cuts cells off the result. With ``"same"``, the result has ``size * stride`` cells.
    """
    extra = as_pair(output_padding, "the output padding")
    return _convolve(2, input, weight, bias, as_window(stride, padding, dilation, layout), groups, out, extra)


def conv_transpose3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Pair = 1,
    padding: Padding = 0,
    output_padding: Pair = 0,
    groups: int = 1,
    dilation: Pair = 1,
    *,
    layout: str = "NCHW",
    out: Tensor | None = None,
) -> Tensor:
    """The input gradient of ``conv3d`` as an operation, with a weight (in, out / groups, depth, rows, columns).

    ``padding`` cuts cells off the result. With ``"same"``, the result has ``size * stride`` cells.
    """
    extra = as_pair(output_padding, "the output padding", 3)
    return _convolve(3, input, weight, bias, as_window(stride, padding, dilation, layout, 3), groups, out, extra)


def _convolve(
    dims: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    window: Window,
    groups: int,
    out: Tensor | None,
    output_padding: tuple[int, ...] | None = None,
) -> Tensor:
    """With an ``output_padding``, the transposed convolution."""
    recorder = recorder_of(input, required(weight), bias, out)
    require_rank("the weight", weight._ref, dims + 2)
    images = Images(input, dims, window["channels_last"])
    forward, transposed = (Conv3d, ConvTranspose3d) if images.is_volume else (Conv2d, ConvTranspose2d)
    kind = forward if output_padding is None else partial(transposed, output_padding=output_padding)
    command = kind(
        x=images.ref,
        weight=(weight.unsqueeze(2) if dims == 1 else weight)._ref,
        bias=optional_ref(bias),
        groups=as_int(groups, "groups"),
        **window,
    )
    return deliver(images.result(recorder.emit(command).y), out)


def conv2d_multi_channel(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    kh: int,
    kw: int,
    padding: str = "valid",
    stride_h: int = 1,
    stride_w: int = 1,
    out: Tensor | None = None,
) -> Tensor:
    """flutter_ml's ``conv2dMultiChannelGPU``, command for command, on one image (C, H, W) or (H, W).

    ``"same"`` pads both sides by ``(k - 1) // 2``. The weight is any shape that holds Cout*Cin*kh*kw values.
    """
    recorder = recorder_of(x, required(weight), required(bias), out)
    kernel = as_int(kh, "kh"), as_int(kw, "kw")
    stride = as_int(stride_h, "stride_h"), as_int(stride_w, "stride_w")
    require_rank("the input", x._ref, 2, 3)
    require_at_least("the kernel size", kernel, 1, 2)
    require_at_least("the stride", stride, 1, 2)
    same = as_choice(padding, ("valid", "same"), "the padding") == 1
    pads = [(size - 1) // 2 if same else 0 for size in kernel]
    cin, *image = concrete((1, *x.shape)[-3:])
    slack = [size + 2 * pad - taps for size, pad, taps in zip(image, pads, kernel, strict=True)]
    if min(slack) < 0:
        raise ShapeError(f"the kernel {kernel} is larger than the image {tuple(image)} with the padding {tuple(pads)}")
    cout = concrete_count(bias.shape)
    # Dart writes straight into out. That needs a detour only where out is also read.
    direct = out if out is not None and out.id not in (x.id, weight.id, bias.id) else None
    shape = (cout, slack[0] // stride[0] + 1, slack[1] // stride[1] + 1)
    if direct is not None and direct.shape != shape:
        raise ShapeError(f"the result has the shape {shape}, but out={direct.id!r} has {direct.shape}")
    command = Conv2dMulti(
        x=x._ref,
        w=weight._ref,
        b=bias._ref,
        y=optional_ref(direct) or recorder.temporary(shape, x.dtype),
        cin=cin,
        cout=cout,
        kh=kernel[0],
        kw=kernel[1],
        pt=pads[0],
        pl=pads[1],
        sh=stride[0],
        sw=stride[1],
    )
    result = Tensor(recorder, recorder.emit(command).y)
    return deliver(result, out) if direct is None else direct
