"""Recurrent layers on given weights, for ``nn`` and the importers."""

from collections.abc import Mapping, Sequence
from typing import Any

from tapegraph.opcodes.errors import ShapeError
from tapegraph.opcodes.native.recurrent import Gru, Lstm, RecurrentForward, Rnn
from tapegraph.opcodes.primitives.cells import Nonlinearity
from tapegraph.opcodes.rules import require_rank, require_shape
from tapegraph.ops.creation import zeros
from tapegraph.ops.randomness import dropout
from tapegraph.ops.shapes import cat, stack
from tapegraph.tensor import Tensor, recorder_of, required

# By the names of PyTorch's operators.
_KINDS: dict[str, tuple[type[RecurrentForward], tuple[Nonlinearity, ...]]] = {
    "rnn_tanh": (Rnn, (Nonlinearity.TANH,)),
    "rnn_relu": (Rnn, (Nonlinearity.RELU,)),
    "gru": (Gru, Gru.usual_activations),
    "lstm": (Lstm, Lstm.usual_activations),
}


def one_direction(
    opcode: type[RecurrentForward], tensors: Mapping[str, Tensor | None], **settings: Any
) -> list[Tensor]:
    """The output at each step, and the parts of the last state. The names are those of the opcode's operands."""
    given = {name: required(tensor) for name, tensor in tensors.items() if tensor is not None}
    recorder = recorder_of(*given.values())
    operands: dict[str, Any] = settings | {name: tensor._ref for name, tensor in given.items()}
    return [Tensor(recorder, ref) for ref in recorder.emit(opcode(**operands)).writes]


def recurrent(
    kind: str,
    input: Tensor,
    state: Sequence[Tensor] | None,
    weights: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout_p: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> list[Tensor]:
    """PyTorch's operator ``lstm``, ``gru``, ``rnn_tanh`` or ``rnn_relu``: the output, and the parts of the last state.

    ``weights`` are in the order of a module's parameters. Without a ``state`` it starts from zeros.
    """
    (opcode, activations), directions = _KINDS[kind], (False, True)[: 1 + bool(bidirectional)]
    count = layers * len(directions)
    names = ["weight_ih", "weight_hh", *(["bias_ih", "bias_hh"] if has_biases else [])]
    names += ["weight_hr"] if opcode is Lstm and len(weights) > count * len(names) else []
    if len(weights) != count * len(names):
        raise ShapeError(f"{count} layers and directions need {count * len(names)} weights, not {len(weights)}")
    require_rank("the input", required(input)._ref, 2, 3)
    is_single, swaps = input.ndim == 2, batch_first and input.ndim == 3
    x = input.unsqueeze(1) if is_single else input.transpose(0, 1) if swaps else input
    sizes = [weights[1].shape[1], weights[1].shape[0] // opcode.gates][: len(opcode.states)]
    if state is None:
        starts = [[zeros(x.shape[1], size, dtype=x.dtype) for size in sizes]] * count
    else:
        for part, size in zip(state, sizes, strict=True):
            require_shape("the initial state", required(part)._ref, (count, *x.shape[1 : input.ndim - 1], size))
        starts = [[part[index : index + 1] if is_single else part[index] for part in state] for index in range(count)]
    ends: list[Sequence[Tensor]] = []
    for layer in range(layers):
        if layer and training and dropout_p:
            x = dropout(x, dropout_p)
        outputs = []
        for reverse in directions:
            own = weights[len(ends) * len(names) :][: len(names)]
            tensors = dict(zip(["x", *names, *opcode.states], [x, *own, *starts[len(ends)]], strict=True))
            output, *end = one_direction(opcode, tensors, reverse=reverse, activations=activations)
            outputs.append(output)
            ends.append(end)
        x = cat(outputs, -1) if bidirectional else outputs[0]
    last = [(cat if is_single else stack)(parts) for parts in zip(*ends, strict=True)]
    return [x.squeeze(1) if is_single else x.transpose(0, 1) if swaps else x, *last]
