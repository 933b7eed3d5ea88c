"""Each rule, and some of the decompositions, against PyTorch: values and gradients, in float64 and at other sizes."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.zoo.faithfulness import check_faithful


class Expressions(nn.Module):
    """Each works on the input times a weight of its own, so that a wrong gradient shows under its name."""

    def __init__(self, expressions, width):
        super().__init__()
        self.expressions = expressions
        self.weights = nn.ParameterDict({f"of {name}": torch.rand(width) + 0.5 for name in expressions})

    def forward(self, x):
        return {name: compute(x * self.weights[f"of {name}"]) for name, compute in self.expressions.items()}


def ids(x, count):
    return (x.abs() * 100).long() % count


def assigned(x):
    y = x.clone()
    row = y[:, 0]
    y[:, 1:, ::2] = x[:, :-1, 1::2]
    y[:, 0] *= 2
    y.transpose(1, 2)[:, 1].add_(1)
    y[..., -1] = 3
    y.permute(2, 0, 1)[0].sub_(x[..., 1])
    y.flatten(1)[:, 2:5].tanh_()
    return y, row


def assigned_by_tensors(x):
    y = x.clone()
    y[y < 0] = 0.5
    y[:, :, torch.tensor([3, 0])] = x[..., :2]
    y[torch.arange(x.shape[0]), ids(x[:, 0, 0], 2)] += 1
    return y, x.flatten().index_put((ids(x, 3).flatten(),), x.flatten().sin(), accumulate=True)


def without_gradient(x):
    y = x * 2
    with torch.no_grad():
        scale = x.abs().mean()
        y.clamp_(-1, 1)
    return y * scale + x.data * x.detach()


ACTIVATIONS = "celu elu gelu glu hardswish hardtanh logsigmoid mish selu softplus softsign tanhshrink"
# On (batch, length, 4).
ELEMENTS = {
    "arithmetic": lambda x: (1 - x).add(x, alpha=3) / (x * x + 1) + 2 / (x.abs() + 1) - 2**x,
    "division": lambda x: (x.detach() // 0.3, x % 0.3, x.fmod(-0.3), x.div(0.3, rounding_mode="trunc")),
    "integers": lambda x: [(x * 9).long().div(-4, rounding_mode=mode) for mode in ("trunc", "floor", None)],
    "bits": lambda x: ((x * 99).long() & (x * 9).long(), (x * 99).int() | 5, ~(x * 9).long() ^ (x > 0)),
    "bytes": lambda x: ((ids(x, 200).byte() + 200).long(), (ids(x, 200).to(torch.int8) * 3).long()),
    "powers": lambda x: (3 ** (ids(x, 5) + 20), ids(x, 5) ** 2, x.abs() ** x),
    "logarithms": lambda x: (x.abs().log2() + x.abs().log10() + x.abs().log1p(), x.tanh().expm1() + x.tanh().exp2()),
    "angles": lambda x: (x.atan() + x.sin().asin() / 9, (x.tanh() / 2).acos(), x.tanh().tan(), x.atan2(x.cos())),
    "hyperbolic": lambda x: (x.tanh().sinh(), x.tanh().cosh(), (x.tanh() / 2).atanh(), x.asinh(), (x * x + 2).acosh()),
    "rounding": lambda x: x.floor() + 2 * x.ceil() + 4 * x.round(decimals=1) + x.trunc() + x.sign() * x.frac(),
    "activations": lambda x: [getattr(functional, name)(x) for name in ACTIVATIONS.split()],
    "choices": lambda x: x.where(x > 0, -x).clamp(max=1).masked_fill((x < -1) | (x > 2), 0).maximum(x.sin()).tril(1),
    "special": lambda x: ((x / x.relu()).detach().nan_to_num(1, 2, 3), (x / x.relu()).isinf(), x.log().isnan()),
    "mixtures": lambda x: x.lerp(x.cos(), 0.3).addcmul(x, x.sin(), value=0.5) + torch.ones(4, dtype=torch.float32),
    "sizes": lambda x: x / x.shape[1] ** 0.5 + len(x) * torch.arange(x.shape[1], 0, -1)[:, None],
    "new": lambda x: (torch.eye(x.shape[1], 3), torch.linspace(-1, 2, 5, dtype=x.dtype), x.new_full((2,), 7)),
    "no gradient": without_gradient,
}
SHAPES = {
    "reshaping": lambda x: x.view(x.shape[0], -1, 2).unflatten(-1, (1, 2)).squeeze(2).movedim(0, 2).flatten(1).T,
    "slices": lambda x: (x[:, 1:, ::3], x[:, -2:], x[:1], x[..., -1], x.narrow(2, 1, 2), x[:, None, :40]),
    "joining": lambda x: torch.cat([torch.stack(x.chunk(2, -1)).flip(0, 2), x[None, ..., :2]]).repeat(1, 2, 1, 1),
    "moving": lambda x: (x.roll((1, -1), (1, 2)), x.diagonal(0, 1, 2), x.repeat_interleave(2, 1), x.unfold(2, 3, 1)),
    "lookups": lambda x: (x.gather(2, ids(x, 4)), x[:, :, [2, -1]], x[torch.arange(x.shape[0]), ids(x[:, 0, 0], 2)]),
    "scattering": lambda x: (x.scatter_add(2, ids(x, 4), x.sin()), x.scatter(2, ids(x, 4)[..., :1], 2.0)),
    "segments": lambda x: [
        x.scatter_reduce(2, ids(x, 3), x.sin().relu(), kind, include_self=kind == "amin") for kind in ("mean", "amin")
    ],
    "masks": lambda x: (
        x.masked_scatter(x > 0, x.cos()),
        torch.bucketize(x, torch.tensor([-1.0, 0, 2], dtype=x.dtype)),
    ),
    "bags": lambda x: functional.embedding_bag(ids(x[:, 0], 2), x[0, :2], padding_idx=1),
    "one hot": lambda x: functional.one_hot(ids(x, 3), 3),
    "assigned": assigned,
    "assigned by tensors": assigned_by_tensors,
}
REDUCTIONS = {
    "sums": lambda x: (x.sum(), x.mean((0, 2), keepdim=True), x.tanh().prod(2), x.cumsum(1), x.logsumexp(1)),
    "spreads": lambda x: (x.var(1), x.std((0, 2), correction=0), *torch.var_mean(x, 2), x.norm(dim=1), x.norm(p=1)),
    "extremes": lambda x: (x.max(), *x.min(1), x.amax((1, 2)), x.argmax(-1), (x > 0).any(1), (x > -2).all()),
    "counts": lambda x: x.detach().histc(5, -1, 1.5),
    "running": lambda x: (*x.relu().cummax(1), *x.cummin(2)),
    "orders": lambda x: (*x.sort(1, descending=True), *x.topk(2), x.argsort(stable=True)),
    "products": lambda x: (x @ x.mT, torch.einsum("bid,bjd->ij", x, x) / 9, x[0, 0].outer(x[0, 1])),
    "directions": lambda x: (functional.normalize(x, dim=-1), functional.cosine_similarity(x, x.cos(), -1)),
    "softmax": lambda x: (x.softmax(1), x.log_softmax(-1), functional.rms_norm(x, [4], eps=1e-3)),
    "attention": lambda x: functional.scaled_dot_product_attention(x, x.sin(), x, is_causal=True),
    "distances": lambda x: [getattr(functional, f"{name}_loss")(x, x.cos()) for name in ("mse", "huber", "smooth_l1")],
    "likelihoods": lambda x: (
        functional.cross_entropy(x.mT, ids(x[..., 0], 4), ignore_index=1, label_smoothing=0.1),
        functional.binary_cross_entropy_with_logits(x, x.sigmoid().detach()),
        functional.kl_div(x.log_softmax(-1), x.sin().softmax(-1), reduction="batchmean"),
    ),
}
# On (batch, 4, height, 8).
IMAGES = {
    "pooling": lambda x: (functional.avg_pool2d(x, 3, 2, 1), functional.adaptive_avg_pool2d(x, (2, 3))),
    "unpooling": lambda x: functional.max_unpool2d(*functional.max_pool2d(x, 2, 1, return_indices=True), 2, 1),
    "volumes": lambda x: (functional.max_pool3d(x[:, None], 2), functional.avg_pool3d(x[:, None], (2, 1, 2))),
    "padding": lambda x: [functional.pad(x, (1, 2, 2, 0), mode) for mode in ("constant", "reflect", "circular")],
    "resizing": lambda x: [functional.interpolate(x, (5, 11), mode=mode) for mode in ("nearest", "bicubic", "area")],
    "scaling": lambda x: functional.interpolate(x, scale_factor=2, mode="bilinear", align_corners=True),
    "shrinking": lambda x: functional.interpolate(x, (3, 3), mode="bilinear", antialias=True),
    "sampling": lambda x: functional.grid_sample(
        x, functional.affine_grid(x[:, 0, :2, :3], [x.shape[0], 4, 3, 5], False), "bilinear", "border", False
    ),
    "alignment": lambda x: functional.ctc_loss(
        x[:, :, 0].transpose(0, 1).log_softmax(-1),
        1 + ids(x[:, 0, 0, :2], 7),
        3 + ids(x[:, 0, 0, 2], 2),
        ids(x[:, 0, 0, 3], 3),
    ),
    "shuffling": lambda x: (functional.pixel_shuffle(x, 2), functional.unfold(x, 3, padding=1)),
    "norms": lambda x: (functional.group_norm(x, 2), functional.instance_norm(x), functional.local_response_norm(x, 3)),
}


@pytest.mark.parametrize("expressions", [ELEMENTS, SHAPES, REDUCTIONS], ids=["elements", "shapes", "reductions"])
def test_operators_on_sequences(expressions):
    torch.manual_seed(0)
    check_faithful(
        Expressions(expressions, 4),
        lambda batch, length: {"x": torch.randn(batch, length, 4)},
        [(3, 5), (1, 6), (4, 3)],
        shapes={"x": ("batch", "length", 4)},
        dtype=torch.float64,
    )


def test_operators_on_images():
    torch.manual_seed(0)
    check_faithful(
        Expressions(IMAGES, 8),
        lambda batch, height: {"x": torch.randn(batch, 4, height, 8)},
        [(2, 6), (1, 9), (3, 4)],
        shapes={"x": ("batch", 4, "height", 8)},
        dtype=torch.float64,
    )
