"""Which layers a command belongs to, and its part of the kernels' time."""

from collections.abc import Iterable, Sequence

# Deeper scopes count as one layer.
MAX_LAYER_DEPTH = 16


def enclosing_layers(scope: str) -> list[str]:
    """``a/b`` lies in ``a`` and in ``a/b``."""
    parts = scope.split("/")[:MAX_LAYER_DEPTH]
    return ["/".join(parts[: depth + 1]) for depth in range(len(parts))]


def layers_of(scope: str, depth: int | None) -> list[str]:
    """The layers that a command counts for: all that enclose it, or when folded to a depth only the innermost left."""
    return enclosing_layers(scope) if depth is None else enclosing_layers(scope)[:depth][-1:]


def command_seconds(flops: Sequence[int], kernels: Iterable[tuple[Sequence[int], float]]) -> list[float]:
    """Each command's part of the time, from each kernel's commands and seconds. ``flops`` has each command's count.

    Fused commands share a kernel's time by their FLOPs, or evenly if they have none. A kernel that serves no command,
    such as a run counter's, counts for those of the kernel before it, so that the parts add up to the whole.
    """
    seconds = [0.0] * len(flops)
    served: Sequence[int] = range(len(flops))[:1]
    for commands, took in kernels:
        served = commands or served
        total = sum(flops[index] for index in served)
        for index in served:
            seconds[index] += took * (flops[index] / total if total else 1 / len(served))
    return seconds
