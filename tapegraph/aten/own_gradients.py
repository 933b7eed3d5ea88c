"""Finds each ``torch.autograd.Function`` whose backward is not the derivative of its forward.

Export keeps only the forward, so a straight-through estimator or a reversed gradient would silently train otherwise.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch.autograd.function import BackwardCFunction, FunctionCtx

from tapegraph.aten.examples import named_tensors
from tapegraph.aten.size_one import agree


class FunctionCalls:
    def __init__(self) -> None:
        self._calls: list[tuple[type, tuple[Any, ...], dict[str, Any]]] = []

    @contextmanager
    def noted(self) -> Iterator[None]:
        """``apply`` is built in, and a model may have looked it up long before. But it first makes a context."""
        forwards: dict[Any, Callable[..., Any]] = {}

        def noting(function: Any, *args: Any, **kwargs: Any) -> Any:
            self._calls.append((function, args[_takes_context(function) :], kwargs))
            return forwards[function](*args, **kwargs)

        def on_context(context: Any) -> None:
            function = context._forward_cls
            # A custom operator has such a function too, but stays whole in the graph.
            is_operator = function.__name__.startswith("GeneratedBackwardFor_")
            if torch.is_grad_enabled() and not is_operator and function not in forwards:
                forwards[function] = function.forward
                patches.enter_context(patch.object(function, "forward", staticmethod(partial(noting, function))))

        with ExitStack() as patches, patch.object(BackwardCFunction, "__init__", on_context):
            yield

    def with_own_gradients(self) -> list[str]:
        """Their names. Each call is tried on random arguments."""
        return sorted({call[0].__qualname__ for call in self._calls if not _is_derivative(*call)})


def _takes_context(function: Any) -> bool:
    return function.setup_context is torch.autograd.Function.setup_context


def _is_derivative(function: Any, traced: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    args = [_random_like(each) if isinstance(each, torch.Tensor) else _example(each) for each in traced]
    try:
        own = _gradients(partial(function.apply, **kwargs), args)
        derived = _gradients(partial(function.forward, *[FunctionCtx()] * _takes_context(function), **kwargs), args)
    except Exception:  # Whatever the function's own code raises, it is not shown to be safe.
        return False
    return agree(own, derived)


def _example(value: Any) -> Any:
    return value.node.hint if isinstance(value, torch.SymInt) else value


def _random_like(traced: torch.Tensor) -> torch.Tensor:
    shape = [_example(size) for size in traced.shape]
    if not traced.is_floating_point():
        return torch.zeros(shape, dtype=traced.dtype, device=traced.device)
    return (3 * torch.randn(shape, dtype=traced.dtype, device=traced.device)).requires_grad_()


def _gradients(function: Callable[..., Any], args: Sequence[Any]) -> list[torch.Tensor]:
    leaves = [each for each in args if isinstance(each, torch.Tensor) and each.requires_grad]
    results = function(*(each.clone() if isinstance(each, torch.Tensor) else each for each in args))
    terms = [each.sin().sum() for _, each in named_tensors(results) if each.requires_grad]
    if not (leaves and terms):
        return [torch.zeros_like(leaf) for leaf in leaves]
    return list(torch.autograd.grad(terms, leaves, materialize_grads=True))
