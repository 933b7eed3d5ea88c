"""Rules for products, convolutions, pooling, norms, attention and losses, all of which stay whole."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tapegraph.aten.rules_elementwise import converted, only_gradient, same_names, times
from tapegraph.opcodes.errors import FormatError
from tapegraph.opcodes.operands import TensorType
from tapegraph.opcodes.sizes import Dim, element_count
from tapegraph.ops import activations, choices, creation, lookups, losses, normalization, products, scattering, spatial
from tapegraph.ops.attention import scaled_dot_product_attention
from tapegraph.ops.ctc import ctc_loss
from tapegraph.ops.einsum import einsum
from tapegraph.ops.recurrent import recurrent
from tapegraph.tensor import Tensor

# By ATen's numbers for them.
_REDUCTIONS = ("none", "mean", "sum")
_SAMPLINGS = ("bilinear", "nearest", "bicubic")
_PADDINGS = ("zeros", "border", "reflection")
_RANKS = (1, 2, 3)


def _add_product(x: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Any:
    """With a ``beta`` of 0, not even a NaN of ``x`` gets through."""
    product = times(a @ b, alpha)
    return product + times(x, beta) if beta else product


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if weight.ndim == 2 and (bias is None or bias.shape == weight.shape[:1]):
        return products.linear(x, weight, bias)
    return x @ weight.T if bias is None else x @ weight.T + bias


def _bilinear(a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    product = einsum("...i,oij,...j->...o", a, weight, b)
    return product if bias is None else product + bias


def _grouped_product(x: Tensor, weights: Tensor, ends: Tensor | None, bias: Tensor | None = None, *_: Any) -> Tensor:
    """A mixture of experts: ``ends`` says which rows meet which matrix. Sizes cannot follow data, so all meet all."""
    if x.ndim != 2 or weights.ndim != 3 or ends is None or bias is not None:
        raise FormatError("only the rows of a matrix can be grouped, with no bias")
    groups = (creation.arange(x.shape[0])[:, None] >= ends).sum(1)
    chosen = groups == creation.arange(weights.shape[0])[:, None]
    return choices.where(chosen.unsqueeze(-1), x @ weights, 0).sum(0)


def _convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Any:
    stride, padding, dilation, transposed, output_padding, groups = settings
    if transposed:
        function = getattr(spatial, f"conv_transpose{weight.ndim - 2}d")
        return function(x, weight, bias, stride, padding, output_padding, groups, dilation)
    return getattr(spatial, f"conv{weight.ndim - 2}d")(x, weight, bias, stride, padding, dilation, groups)


def _embedding(weight: Tensor, ids: Tensor, padding_idx: int, scale_grad_by_freq: bool, sparse: bool) -> Tensor:
    if scale_grad_by_freq:
        raise FormatError("scale_grad_by_freq is not supported")
    return lookups.embedding(ids, weight, None if padding_idx < 0 else padding_idx)


def _nearest(mode: str) -> Callable[..., Tensor]:
    return lambda x, size, factors: spatial.interpolate(x, size, factors, mode)


def _interpolating(mode: str, antialias: bool = False) -> Callable[..., Tensor]:
    return lambda x, size, corners, factors: spatial.interpolate(x, size, factors, mode, corners, antialias=antialias)


def _unpooled(x: Tensor, indices: Tensor, size: Sequence[Dim], *_: Any) -> Tensor:
    """Overlapping windows may name a position twice. It takes one value, but as in PyTorch both get its gradient."""
    leading, (values, places) = x.shape[: -len(size)], (each.flatten(-len(size)) for each in (x, indices))
    result = scattering.scatter(
        creation.zeros(*leading, element_count(size), dtype=x.dtype), -1, places, values.detach()
    )
    return scattering.scatter_add(result, -1, places, only_gradient(values)).reshape(*leading, *size)


def _over_axis(function: Callable[[Tensor, int], Tensor]) -> Callable[..., Tensor]:
    def rule(x: Tensor, dim: int, *_: Any, traced: TensorType) -> Tensor:
        return function(converted(x, traced.dtype), dim)

    return rule


def _distance(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, target, reduction: function(x, target, reduction=_REDUCTIONS[reduction])


def _cross_entropy(x: Tensor, target: Tensor, weight: Tensor | None, *settings: Any) -> Tensor:
    reduction, ignored, smoothing = settings
    return losses.cross_entropy(
        x, target, weight, reduction=_REDUCTIONS[reduction], ignore_index=ignored, label_smoothing=smoothing
    )


RULES: dict[str, Callable[..., Any]] = {
    "linear": _linear,
    "matmul mm bmm mv dot": products.matmul,
    "addmm baddbmm addmv": _add_product,
    "_grouped_mm transformers.grouped_mm_fallback": _grouped_product,
    "bilinear": _bilinear,
    "outer": products.outer,
    "einsum": lambda equation, operands, path=None: einsum(equation, *operands),
    "embedding": _embedding,
    "convolution": _convolution,
    **{f"conv{n}d conv{n}d.padding": getattr(spatial, f"conv{n}d") for n in _RANKS},
    "conv_transpose1d": spatial.conv_transpose1d,
    "conv_transpose2d.input": spatial.conv_transpose2d,
    "conv_transpose3d.input": spatial.conv_transpose3d,
    **{
        name: getattr(spatial, name)
        for n in _RANKS
        for name in (f"max_pool{n}d", f"avg_pool{n}d", f"adaptive_avg_pool{n}d")
    },
    **{f"max_pool{n}d_with_indices": partial(getattr(spatial, f"max_pool{n}d"), return_indices=True) for n in _RANKS},
    **{
        f"adaptive_max_pool{n}d": partial(getattr(spatial, f"adaptive_max_pool{n}d"), return_indices=True)
        for n in _RANKS
    },
    "im2col": spatial.unfold,
    "col2im": spatial.fold,
    "pad": spatial.pad,
    "constant_pad_nd": lambda x, widths, value: spatial.pad(x, widths, value=value),
    " ".join(f"upsample_nearest{n}d.vec" for n in _RANKS): _nearest("nearest"),
    " ".join(f"_upsample_nearest_exact{n}d.vec" for n in _RANKS): _nearest("nearest-exact"),
    "upsample_linear1d.vec": _interpolating("linear"),
    "upsample_bilinear2d.vec": _interpolating("bilinear"),
    "upsample_trilinear3d.vec": _interpolating("trilinear"),
    "upsample_bicubic2d.vec": _interpolating("bicubic"),
    "_upsample_bilinear2d_aa.vec": _interpolating("bilinear", antialias=True),
    "_upsample_bicubic2d_aa.vec": _interpolating("bicubic", antialias=True),
    **same_names(spatial, "pixel_shuffle pixel_unshuffle"),
    "grid_sampler grid_sampler_2d grid_sampler_3d": lambda x, grid, mode, padding, corners: spatial.grid_sample(
        x, grid, _SAMPLINGS[mode], _PADDINGS[padding], corners
    ),
    "affine_grid_generator": spatial.affine_grid,
    "max_unpool2d max_unpool3d": _unpooled,
    # The last argument of these says whether cuDNN may be used.
    "batch_norm": lambda x, weight, bias, mean, var, *rest: normalization.batch_norm(
        x, mean, var, weight, bias, *rest[:-1]
    ),
    "instance_norm": lambda x, weight, bias, mean, var, *rest: normalization.instance_norm(
        x, mean, var, weight, bias, *rest[:-1]
    ),
    "layer_norm": lambda *args: normalization.layer_norm(*args[:-1]),
    "group_norm": lambda *args: normalization.group_norm(*args[:-1]),
    "rms_norm": normalization.rms_norm,
    "softmax.int _softmax": _over_axis(activations.softmax),
    "log_softmax.int _log_softmax": _over_axis(activations.log_softmax),
    "scaled_dot_product_attention": scaled_dot_product_attention,
    "tapegraph.recurrent": lambda *args: recurrent(args[-1], *args[:-1]),
    "mse_loss": _distance(losses.mse_loss),
    "l1_loss": _distance(losses.l1_loss),
    "huber_loss": lambda x, target, reduction, delta: losses.huber_loss(x, target, _REDUCTIONS[reduction], delta),
    "smooth_l1_loss": lambda x, target, reduction, beta: losses.smooth_l1_loss(
        x, target, reduction=_REDUCTIONS[reduction], beta=beta
    ),
    "kl_div": lambda x, target, reduction, log_target=False: losses.kl_div(
        x, target, reduction=_REDUCTIONS[reduction], log_target=log_target
    ),
    "tapegraph.ctc_loss": ctc_loss,
    "cross_entropy_loss": _cross_entropy,
    "nll_loss nll_loss_nd nll_loss2d": lambda x, target, weight, reduction, ignored: losses.nll_loss(
        x, target, weight, reduction=_REDUCTIONS[reduction], ignore_index=ignored
    ),
    "binary_cross_entropy": lambda x, target, weight, reduction: losses.binary_cross_entropy(
        x, target, weight, reduction=_REDUCTIONS[reduction]
    ),
    "binary_cross_entropy_with_logits": lambda x, target, weight, positive, reduction: (
        losses.binary_cross_entropy_with_logits(
            x, target, weight, reduction=_REDUCTIONS[reduction], pos_weight=positive
        )
    ),
}
