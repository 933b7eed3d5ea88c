"""Activations as layers. ``inplace`` is accepted and has no effect: the planner decides what is overwritten."""

from dataclasses import dataclass

from tapegraph.arguments import as_float
from tapegraph.nn.arguments import as_count
from tapegraph.nn.module import Module
from tapegraph.nn.parameter import constant
from tapegraph.ops import activations
from tapegraph.tensor import Tensor


@dataclass(eq=False, repr=False)
class ReLU(Module):
    """``tapegraph.relu``."""

    inplace: bool = False

    def forward(self, input: Tensor) -> Tensor:
        return activations.relu(input)


@dataclass(eq=False, repr=False)
class ReLU6(Module):
    """``tapegraph.relu6``."""

    inplace: bool = False

    def forward(self, input: Tensor) -> Tensor:
        return activations.relu6(input)


@dataclass(eq=False, repr=False)
class LeakyReLU(Module):
    """``tapegraph.leaky_relu``."""

    negative_slope: float = 0.01
    inplace: bool = False

    def forward(self, input: Tensor) -> Tensor:
        return activations.leaky_relu(input, self.negative_slope)


@dataclass(eq=False, repr=False)
class ELU(Module):
    """``tapegraph.elu``."""

    alpha: float = 1.0
    inplace: bool = False

    def forward(self, input: Tensor) -> Tensor:
        return activations.elu(input, self.alpha)


@dataclass(eq=False, repr=False)
class GELU(Module):
    """``tapegraph.gelu``."""

    approximate: str = "none"

    def forward(self, input: Tensor) -> Tensor:
        return activations.gelu(input, self.approximate)


@dataclass(eq=False, repr=False)
class SiLU(Module):
    """``tapegraph.silu``."""

    inplace: bool = False

    def forward(self, input: Tensor) -> Tensor:
        return activations.silu(input)


class Sigmoid(Module):
    """``tapegraph.sigmoid``."""

    def forward(self, input: Tensor) -> Tensor:
        return activations.sigmoid(input)


class Tanh(Module):
    """``tapegraph.tanh``."""

    def forward(self, input: Tensor) -> Tensor:
        return activations.tanh(input)


@dataclass(eq=False, repr=False)
class Hardsigmoid(Module):
    """``tapegraph.hardsigmoid``."""

    inplace: bool = False

    def forward(self, input: Tensor) -> Tensor:
        return activations.hardsigmoid(input)


@dataclass(eq=False, repr=False)
class Hardswish(Module):
    """``tapegraph.hardswish``."""

    inplace: bool = False

    def forward(self, input: Tensor) -> Tensor:
        return activations.hardswish(input)


@dataclass(eq=False, repr=False)
class Softplus(Module):
    """``tapegraph.softplus``."""

    beta: float = 1.0
    threshold: float = 20.0

    def forward(self, input: Tensor) -> Tensor:
        return activations.softplus(input, self.beta, self.threshold)


@dataclass(eq=False, repr=False)
class Softmax(Module):
    """``tapegraph.softmax``."""

    dim: int

    def forward(self, input: Tensor) -> Tensor:
        return activations.softmax(input, self.dim)


@dataclass(eq=False, repr=False)
class LogSoftmax(Module):
    """``tapegraph.log_softmax``."""

    dim: int

    def forward(self, input: Tensor) -> Tensor:
        return activations.log_softmax(input, self.dim)


class PReLU(Module):
    """A leaky ReLU whose slope is trained: one for all, or one for each channel."""

    def __init__(self, num_parameters: int = 1, init: float = 0.25) -> None:
        self.num_parameters = as_count(num_parameters, "num_parameters")
        self.weight = constant(as_float(init, "init"), num_parameters)

    def forward(self, input: Tensor) -> Tensor:
        return activations.prelu(input, self.weight)


@dataclass(eq=False, repr=False)
class Mish(Module):
    """``tapegraph.mish``."""

    inplace: bool = False

    def forward(self, input: Tensor) -> Tensor:
        return activations.mish(input)


class LogSigmoid(Module):
    """``tapegraph.logsigmoid``."""

    def forward(self, input: Tensor) -> Tensor:
        return activations.logsigmoid(input)


@dataclass(eq=False, repr=False)
class GLU(Module):
    """``tapegraph.glu``."""

    dim: int = -1

    def forward(self, input: Tensor) -> Tensor:
        return activations.glu(input, self.dim)
