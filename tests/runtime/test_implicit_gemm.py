"""The shared rewrite of convolutions, in one to three spatial axes, evaluated with NumPy and held to PyTorch."""

import numpy as np
import pytest

from tapegraph.opcodes.dtypes import FLOAT64
from tapegraph.opcodes.primitives.expr import CoreResult
from tapegraph.opcodes.primitives.formula import flatten
from tapegraph.opcodes.primitives.nodes import ConvGeometry, Convolve, ConvPass
from tapegraph.opcodes.primitives.view import allocate
from tapegraph.runtime.implicit_gemm import Gemm, implicit_gemms


def offsets(view):
    return view.offset + np.tensordot(view.strides, np.indices(view.shape), 1)


def convolve(kind, a, b, shape, geometry):
    left, right, output = (allocate(each, FLOAT64) for each in (a.shape, b.shape, shape))
    result = np.full(output.count, np.nan)
    for part in implicit_gemms(
        Convolve(left, right, kind, geometry), flatten([CoreResult(shape, FLOAT64)], shape, [output])
    ):
        if not isinstance(part, Gemm):
            result[offsets(part.outputs[0])] = part.constants[0]
            continue
        inside = np.all([(offsets(view) >= 0) & (offsets(view) < limit) for view, limit in part.bounds], axis=0)
        terms = inside * a.ravel()[np.where(inside, offsets(part.a), 0)] * b.ravel()[offsets(part.b)]
        result[offsets(part.epilogue.outputs[0])] = terms.reshape(*part.epilogue.shape, -1).sum(-1)
    return result.reshape(shape)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_all_three_passes_agree_with_pytorch(torch, rank, seed):
    rng = np.random.default_rng([rank, seed])
    taps, stride, dilation, padding = (tuple(map(int, rng.integers(low, 4, rank))) for low in (1, 1, 1, 0))
    groups = int(rng.integers(1, 3))
    x, w = (
        torch.tensor(rng.standard_normal(shape), requires_grad=True)
        for shape in ((2, 2 * groups, *rng.integers(7, 10, rank)), (3 * groups, 2, *taps))
    )
    y = getattr(torch.nn.functional, f"conv{rank}d")(x, w, None, stride, padding, dilation, groups)
    dy = torch.tensor(rng.standard_normal(tuple(y.shape)))
    y.backward(dy)
    passes = (ConvPass.OUTPUT, x, w, y), (ConvPass.INPUT, dy, w, x.grad), (ConvPass.WEIGHT, x, dy, w.grad)
    for kind, *tensors in passes:
        a, b, expected = (tensor.detach().numpy() for tensor in tensors)
        found = convolve(kind, a, b, expected.shape, ConvGeometry(stride, dilation, padding, groups))
        np.testing.assert_allclose(found, expected, atol=1e-12)
