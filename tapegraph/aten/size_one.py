"""Tries a graph where a free size is 1.

Models often ask whether the batch or the length is 1, only to save work or to broadcast. The trace took the other
branch, and is allowed for a size of 1 as well if it then computes what the module does.
"""

from collections.abc import Sequence
from typing import Any

import torch

from tapegraph.aten.decomposing import DECOMPOSITION

_TOLERANCE = 1e-4


class Replay(torch.fx.Interpreter):  # type: ignore[misc]
    """Runs a graph with the decompositions that the tape will have, since those branch on sizes too."""

    def run_node(self, node: torch.fx.Node) -> Any:
        if DECOMPOSITION not in node.meta:
            return super().run_node(node)
        return Replay(node.meta[DECOMPOSITION]).run(*(self.env[each] for each in node.all_input_nodes))


def agree(actual: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]) -> bool:
    """Whether they differ by no more than rounding."""
    return len(actual) == len(expected) and all(map(_close, actual, expected))


def _close(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    if not (expected.is_floating_point() and expected.numel()):
        return bool(torch.equal(actual, expected))
    largest = float(expected.detach().nan_to_num(0, 0, 0).abs().max())
    return bool(torch.allclose(actual, expected, rtol=0, atol=_TOLERANCE * largest, equal_nan=True))
