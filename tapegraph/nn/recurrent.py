"""Recurrent layers. Each direction of each layer is one command, so a sequence may have a free length."""

from collections.abc import Sequence
from typing import ClassVar, TypeAlias

from tapegraph.arguments import as_choice
from tapegraph.nn.arguments import as_count, as_probability
from tapegraph.nn.basic import scaled_uniform
from tapegraph.nn.module import Module
from tapegraph.opcodes.errors import ShapeError
from tapegraph.opcodes.rules import require_rank
from tapegraph.opcodes.sizes import BATCH_NAME, names_in
from tapegraph.ops.recurrent import recurrent
from tapegraph.tensor import Tensor, required

# The hidden state, and for an LSTM also the cell's.
State: TypeAlias = Sequence[Tensor]


class _Recurrent(Module):
    _gates: ClassVar[int]
    proj_size = 0

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
    ) -> None:
        self.input_size = as_count(input_size, "input_size")
        self.hidden_size = as_count(hidden_size, "hidden_size")
        self.num_layers = as_count(num_layers, "num_layers")
        self.bias, self.batch_first, self.bidirectional = bias, batch_first, bidirectional
        self.dropout = as_probability(dropout, "dropout")
        gates, width = self._gates * hidden_size, self.proj_size or hidden_size
        directions, self._weight_names = ["", "_reverse"][: 1 + bool(bidirectional)], list[str]()
        for layer in range(num_layers):
            inputs = width * len(directions) if layer else input_size
            shapes: dict[str, tuple[int, ...]] = {"weight_ih": (gates, inputs), "weight_hh": (gates, width)}
            shapes |= {"bias_ih": (gates,), "bias_hh": (gates,)} if bias else {}
            shapes |= {"weight_hr": (width, hidden_size)} if self.proj_size else {}
            for direction in directions:
                for name, shape in shapes.items():
                    self._weight_names.append(f"{name}_l{layer}{direction}")
                    self.register_parameter(self._weight_names[-1], scaled_uniform(hidden_size, *shape))

    def _run(self, kind: str, input: Tensor, initial: State | None) -> list[Tensor]:
        require_rank("the input", required(input)._ref, 2, 3)
        time_axis = int(self.batch_first and input.ndim == 3)
        if BATCH_NAME in names_in(input.shape[time_axis]):
            advice = "give that axis another name" + ", or pass batch_first=True" * (not self.batch_first)
            raise ShapeError(
                f"{type(self).__name__} steps along axis {time_axis} of {input._ref}, which would mix the examples of "
                f"the batch: {advice}"
            )
        weights = [getattr(self, name) for name in self._weight_names]
        settings = self.num_layers, self.dropout, self.training, self.bidirectional, self.batch_first
        return recurrent(kind, input, initial, weights, self.bias, *settings)


class _HiddenStateOnly(_Recurrent):
    def _kind(self) -> str:
        raise NotImplementedError

    def forward(self, input: Tensor, hx: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The last layer's output at each step, and each layer's last state (layers * directions, batch, hidden)."""
        output, hidden = self._run(self._kind(), input, None if hx is None else [hx])
        return output, hidden


class RNN(_HiddenStateOnly):
    """``h = nonlinearity(linear(x) + linear(h))`` along (length, batch, features), or with the batch first."""

    _gates = 1

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
    ) -> None:
        as_choice(nonlinearity, ["tanh", "relu"], "the nonlinearity")
        self.nonlinearity = nonlinearity
        super().__init__(input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional)

    def _kind(self) -> str:
        return f"rnn_{self.nonlinearity}"


class GRU(_HiddenStateOnly):
    """Gated recurrent units. The weights' rows are the reset, update and new gates, in that order."""

    _gates = 3

    def _kind(self) -> str:
        return "gru"


class LSTM(_Recurrent):
    """Long short-term memory. The weights' rows are the input, forget, cell and output gates, in that order."""

    _gates = 4

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
    ) -> None:
        self.proj_size = as_count(proj_size, "proj_size", least=0)
        if proj_size >= as_count(hidden_size, "hidden_size"):
            raise ShapeError(f"proj_size {proj_size} must be smaller than hidden_size {hidden_size}")
        super().__init__(input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional)

    def forward(self, input: Tensor, hx: State | None = None) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        """The last layer's output at each step, and each layer's last hidden and cell state. ``hx`` is such a pair."""
        if hx is not None and not (isinstance(hx, tuple | list) and len(hx) == 2):
            raise ShapeError(f"an LSTM's initial state is a pair (hidden, cell), not {hx!r}")
        output, hidden, cell = self._run("lstm", input, hx)
        return output, (hidden, cell)
