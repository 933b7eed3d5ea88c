"""Notes what a module does while it is traced, and the graph would not show."""

import random
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from traceback import walk_stack
from types import FrameType
from typing import Any
from unittest.mock import patch

import numpy as np
import sympy
import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from tapegraph.aten.own_gradients import FunctionCalls
from tapegraph.aten.whole_layers import whole_layer
from tapegraph.importing.problems import Problems

_LIBRARIES = (Path(torch.__file__).parent, Path(__file__).parent)
# These ask for sizes only to find out whether memory is contiguous, which is no matter to a tape.
_ABOUT_LAYOUT = ("contiguous", "is_contiguous")


def model_line(frames: Iterable[tuple[FrameType, int]]) -> str | None:
    """The first of these lines that is the model's own code. The search ends where the tracing began."""
    for frame, number in frames:
        path = Path(frame.f_code.co_filename)
        if frame.f_globals.get("__name__") == "tapegraph.aten.exporting":
            break
        if not any(map(path.is_relative_to, _LIBRARIES)) and frame.f_globals.get("__name__") != "contextlib":
            return f"{path}:{number}"
    return None


def _places() -> list[str]:
    return list(filter(None, [model_line(walk_stack(sys._getframe()))]))


class Watch(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """``branches`` has each condition on sizes that chose what was traced, with the line that asked, if it is known.

    Export's own guards would not do. They lack all that follows from sizes of 2 or more, and most of them only say how
    an operator would lay out its result.
    """

    def __init__(self, problems: Problems) -> None:
        super().__init__()
        self.branches: dict[sympy.Basic, list[str]] = {}
        self._problems = problems
        self._running = ""
        # By id. Holding the tensors keeps their ids from being used again.
        self._uniform: dict[int, torch.Tensor] = {}
        self._never: dict[int, torch.Tensor] = {}

    @contextmanager
    def on_branches(self) -> Iterator[None]:
        evaluate = ShapeEnv.evaluate_sym_node

        def noting(environment: ShapeEnv, node: Any, *args: Any, **kwargs: Any) -> Any:
            expr, answer = node.expr, evaluate(environment, node, *args, **kwargs)
            if expr.free_symbols and node.has_hint():
                fixes_a_size = not node.expr.free_symbols
                if fixes_a_size or not (self._running in _ABOUT_LAYOUT or _in_operator()):
                    held = (expr if answer else sympy.Not(expr)) if node.is_bool() else sympy.Eq(expr, answer)
                    self.branches.setdefault(held, _places())
            return answer

        with patch.object(ShapeEnv, "evaluate_sym_node", noting):
            yield

    @contextmanager
    def on_module(self, calls: FunctionCalls) -> Iterator[None]:
        before = _random_states()
        with self, self.on_branches(), calls.noted(), _without_needless_values():
            yield
        if _random_states() != before:
            self._problems.add("it draws random numbers with Python or NumPy, and every run would repeat them")

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        # Export loses track of ``data``.
        if getattr(func, "__self__", None) is torch.Tensor.data:
            return args[0].detach() if name == "__get__" else args[0].detach().copy_(args[1].detach())
        if (result := whole_layer(func, args, kwargs or {})) is not None:
            return result
        if name == "register_hook":
            self._problems.add("a hook on a gradient cannot be recorded", *_places())
        # LayerDrop is written ``if torch.rand([]) < p``, which is no branch when it is turned off.
        if name == "__bool__" and id(args[0]) in self._never:
            return False
        self._running = name
        try:
            result = func(*args, **kwargs or {})
        finally:
            self._running = ""
        if name == "rand" and not result.ndim:
            self._uniform[id(result)] = result
        elif name in ("lt", "__lt__") and args[1:] and self._is_never_below(*args):
            self._never[id(result)] = result
        return result

    def _is_never_below(self, tensor: torch.Tensor, bound: Any) -> bool:
        return id(tensor) in self._uniform and not tensor._version and isinstance(bound, int | float) and bound <= 0


@contextmanager
def _without_needless_values() -> Iterator[None]:
    """``len`` would fix a free size. And a transformer reads its mask only to learn whether a faster kernel will do."""

    def length(value: Any, builtin: Callable[[Any], int] = len) -> Any:
        return value.shape[0] if isinstance(value, torch.Tensor) and value.ndim else builtin(value)

    def is_causal(mask: Any, is_causal: bool | None = None, size: Any = None) -> bool:
        return is_causal is True

    with patch("builtins.len", length), patch("torch.nn.modules.transformer._detect_is_causal_mask", is_causal):
        yield


def _in_operator() -> bool:
    """An operator's questions change at most the shape of its result, and that is checked for itself."""
    return any(frame.f_code.co_name == "__torch_dispatch__" for frame, _ in walk_stack(sys._getframe()))


def _random_states() -> tuple[Any, ...]:
    _, key, *rest = np.random.get_state()
    return random.getstate(), bytes(np.asarray(key)), *rest
