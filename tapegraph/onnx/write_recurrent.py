"""RNN, GRU and LSTM. Each command becomes a node with one direction."""

import math
from collections.abc import Sequence
from typing import Any

from tapegraph.onnx.builder import Builder, Term, Written, writes
from tapegraph.onnx.recurrent_forms import GATE_ORDER, OPCODES, PEEPHOLE_ORDER
from tapegraph.opcodes.dtypes import INT32, INT64
from tapegraph.opcodes.native.recurrent import Gru, Lstm, RecurrentForward
from tapegraph.opcodes.primitives.cells import Nonlinearity


@writes(*OPCODES.values())
def recurrent(builder: Builder, command: RecurrentForward) -> Written:
    size, order, dtype = command.hidden_size, GATE_ORDER[command.name], command.x.dtype
    x, weight_ih, weight_hh = map(builder.read, (command.x, command.weight_ih, command.weight_hh))
    first = [builder.read(getattr(command, name)) for name in command.states]
    lengths, starts = builder.optional(command.lengths), first
    projection, peepholes = None, None
    if isinstance(command, Lstm):
        projection, peepholes = builder.optional(command.weight_hr), builder.optional(command.peepholes)
    if projection is not None:
        # ONNX has no projection, so the node carries the state before it. No such state need give ``h0``, which
        # therefore enters as more features of the first step.
        x = builder.concat([x, _at_first_step(builder, command, lengths).where(first[0], 0)], 2)
        weight_ih, weight_hh = (
            builder.concat([weight_ih, weight_hh], 1),
            (weight_hh @ projection).reshape(4 * size, size),
        )
        starts = [builder.full((command.x.shape[1], size), 0, dtype), first[1]]

    def in_order(stacked: Term, positions: Sequence[int] = order) -> Term:
        return builder.concat([stacked.slice(0, each * size, (each + 1) * size) for each in positions], 0)

    biases = None
    if command.bias_ih or command.bias_hh:
        absent, refs = builder.full((len(order) * size,), 0, dtype), (command.bias_ih, command.bias_hh)
        biases = builder.concat([absent if ref is None else in_order(builder.read(ref)) for ref in refs], 0)
    weights = [
        in_order(weight_ih),
        in_order(weight_hh),
        biases,
        *starts,
        peepholes and in_order(peepholes, PEEPHOLE_ORDER),
    ]
    weights = [each and each.apply("Unsqueeze", builder.sizes([0])) for each in weights]
    results = [builder.fresh(dtype) for _ in command.writes]
    inputs = [x, *weights[:3], lengths and lengths.to(INT32), *weights[3:]]
    builder.add(command.name, inputs, results, **_attributes(command))
    y, *last = (each.apply("Squeeze", builder.sizes([-3])) for each in results)
    if projection is not None:
        y, last[0] = (each @ projection.permute(1, 0) for each in (y, last[0]))
    if lengths is not None:  # ONNX Runtime gives an empty sequence a last state of zeros.
        last = [(lengths.reshape(-1, 1) > 0).where(*pair) for pair in zip(last, first, strict=True)]
    return y, *last


def _at_first_step(builder: Builder, command: RecurrentForward, lengths: Term | None) -> Term:
    """A mask that broadcasts to (length, batch, features)."""
    times = builder.counting(command.x.shape[0], 1, 1)
    if not command.reverse:
        return times.apply("Equal", 0)
    ends = builder.size(command.x.shape[0]) if lengths is None else lengths.to(INT64).reshape(-1, 1)
    return times.apply("Equal", ends - 1)


def _attributes(command: RecurrentForward) -> dict[str, Any]:
    attributes: dict[str, Any] = {"hidden_size": command.hidden_size}
    if command.reverse:
        attributes["direction"] = "reverse"
    if command.activations != command.usual_activations:
        attributes["activations"] = [Nonlinearity(each).name.capitalize() for each in command.activations]
    if command.clip < math.inf:
        attributes["clip"] = command.clip
    if isinstance(command, Gru):
        attributes["linear_before_reset"] = int(not command.reset_first)
    return attributes
