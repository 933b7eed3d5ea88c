"""LSTM, GRU and RNN. Each direction becomes one command."""

import math
from collections.abc import Sequence

from tapegraph.onnx.node import Node, Results, fixed, reads
from tapegraph.onnx.recurrent_forms import GATE_ORDER, OPCODES, PEEPHOLE_ORDER
from tapegraph.opcodes.errors import FormatError
from tapegraph.opcodes.primitives.cells import Nonlinearity
from tapegraph.opcodes.rules import require_rank, require_shape
from tapegraph.opcodes.sizes import Dim
from tapegraph.ops.choices import where
from tapegraph.ops.creation import zeros
from tapegraph.ops.recurrent import one_direction
from tapegraph.ops.shapes import cat, chunk, stack, unbind
from tapegraph.tensor import Tensor

_REVERSES = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


@reads(*OPCODES, direction=_REVERSES, layout=(0, 1), input_forget=(0,))
def recurrent(node: Node) -> Results:
    opcode, x, lengths, reverses = OPCODES[node.operator], node.tensor(), node.optional(4), _REVERSES[node["direction"]]
    require_rank("X", x._ref, 3)
    x, count = x.transpose(0, 1) if node["layout"] else x, len(reverses)
    size = fixed(node["hidden_size"] or node.tensor(2).shape[-1], "the weights are cut into gates")
    operands = _weights(node, count, size, x.shape[2])
    operands |= {name: _first_state(node, 5 + i, (count, x.shape[1], size)) for i, name in enumerate(opcode.states)}
    settings = {"clip": math.inf if node["clip"] is None else node["clip"]}
    settings |= {"reset_first": not node["linear_before_reset"]} if node.operator == "GRU" else {}
    results = []
    for number, reverse in enumerate(reverses):
        own = {"x": x, "lengths": lengths, **{name: each[number] for name, each in operands.items()}}
        results.append(one_direction(opcode, own, reverse=reverse, activations=_activations(node, number), **settings))

    def output(position: int) -> Tensor:
        parts = [each[position] for each in results]
        if not position:
            return stack(parts, 2).transpose(0, 1) if node["layout"] else stack(parts, 1)
        if lengths is not None:  # As in ONNX Runtime, an empty sequence has a last state of zeros.
            parts = [where(lengths.unsqueeze(1) > 0, part, 0) for part in parts]
        return stack(parts, node["layout"] or 0)

    return [output(position) if node.wants(position) else None for position in range(len(results[0]))]


def _weights(node: Node, directions: int, size: int, features: Dim) -> dict[str, Sequence[Tensor]]:
    """By the opcode's names and in its order of gates, for each direction."""

    def checked(position: int, *shape: Dim) -> Tensor:
        require_shape(node.schema.inputs[position].name, node.tensor(position)._ref, (directions, *shape))
        return node.tensor(position)

    order = GATE_ORDER[node.operator]
    rows = len(order) * size
    stacked = {"weight_ih": checked(1, rows, features), "weight_hh": checked(2, rows, size)}
    if node.given(3) is not None:
        stacked["bias_ih"], stacked["bias_hh"] = chunk(checked(3, 2 * rows), 2, 1)
    weights = {name: _reordered(each, order) for name, each in stacked.items()}
    if node.given(7) is not None:
        weights["peepholes"] = _reordered(checked(7, 3 * size), PEEPHOLE_ORDER)
    return weights


def _reordered(stacked: Tensor, order: Sequence[int]) -> Sequence[Tensor]:
    parts = dict(zip(order, chunk(stacked, len(order), 1), strict=True))
    return unbind(cat([parts[position] for position in sorted(parts)], 1))


def _activations(node: Node, direction: int) -> tuple[Nonlinearity, ...]:
    usual = OPCODES[node.operator].usual_activations
    if not node["activations"]:
        return usual
    names = node["activations"][direction * len(usual) : (direction + 1) * len(usual)]
    names = [name.decode(errors="replace") if isinstance(name, bytes) else name for name in names]
    if len(names) < len(usual) or not all(name.upper() in Nonlinearity.__members__ for name in names):
        raise FormatError(f"a direction needs {len(usual)} activations out of Relu, Sigmoid and Tanh, not {names}")
    return tuple(Nonlinearity[name.upper()] for name in names)


def _first_state(node: Node, position: int, shape: tuple[Dim, ...]) -> Sequence[Tensor]:
    """For each direction. That of a model for one sample serves every sample of a freed batch."""
    if (state := node.optional(position)) is None:
        return unbind(zeros(shape, dtype=node.value(0).dtype))
    require_rank(node.schema.inputs[position].name, state._ref, 3)
    state = state.transpose(0, 1) if node["layout"] else state
    return unbind(state if state.shape == shape else state.expand(shape))
