"""Operators that read images at points which a tensor holds."""

from tapegraph.onnx.node import Node, Results, reads
from tapegraph.ops.spatial.sampling import PADDING_MODES, affine_grid, grid_sample

# Opset 20 dropped the prefix.
_MODES = {"nearest": "nearest", "linear": "bilinear", "bilinear": "bilinear", "cubic": "bicubic", "bicubic": "bicubic"}


@reads("GridSample", mode=_MODES, padding_mode=PADDING_MODES)
def sample(node: Node) -> Results:
    x, grid = node.tensors()
    grid = grid if grid.dtype == x.dtype else grid.to(x.dtype)
    return grid_sample(x, grid, _MODES[node["mode"]], node["padding_mode"], bool(node["align_corners"]))


@reads("AffineGrid")
def moved_grid(node: Node) -> Results:
    theta, (batch, *others) = node.tensor(), node.required("size")
    if theta.ndim and batch == node.as_exported(theta.shape[0]):
        batch = theta.shape[0]
    return affine_grid(theta, (batch, *others), bool(node["align_corners"]))
