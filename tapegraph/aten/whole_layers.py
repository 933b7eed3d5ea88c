"""Operators of our own, each of which keeps a layer one node of the graph.

Export would step through a recurrent layer's sequence, which fixes its length, and would need lengths in a CTC loss.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.nn import functional

_KINDS = {getattr(torch, kind): kind for kind in ("lstm", "gru", "rnn_tanh", "rnn_relu")}
_RECURRENT_SCHEMA = (
    "(Tensor input, Tensor[] states, Tensor[] weights, bool has_biases, int layers, float dropout, bool training, "
    "bool bidirectional, bool batch_first, str kind) -> Tensor[]"
)
_CTC_SCHEMA = (
    "(Tensor log_probs, Tensor targets, Tensor input_lengths, Tensor target_lengths, int blank, str reduction, "
    "bool zero_infinity) -> Tensor"
)


def _recurrent(input: torch.Tensor, states: Sequence[torch.Tensor], *settings: Any) -> list[torch.Tensor]:
    *others, kind = settings
    return list(getattr(torch, kind)(input, states if kind == "lstm" else states[0], *others))


def _recurrent_shapes(input: torch.Tensor, states: Sequence[torch.Tensor], *settings: Any) -> list[torch.Tensor]:
    *_, bidirectional, _, _ = settings
    features = states[0].shape[-1] * (1 + bidirectional)
    return [input.new_empty((*input.shape[:-1], features)), *(state.new_empty(state.shape) for state in states)]


def _ctc_shape(log_probs: torch.Tensor, *others: Any) -> torch.Tensor:
    *_, reduction, _ = others
    return log_probs.new_empty(log_probs.shape[1:-1] if reduction == "none" else ())


_RECURRENT = torch.library.custom_op("tapegraph::recurrent", _recurrent, mutates_args=(), schema=_RECURRENT_SCHEMA)
_RECURRENT.register_fake(_recurrent_shapes)
_CTC = torch.library.custom_op("tapegraph::ctc_loss", functional.ctc_loss, mutates_args=(), schema=_CTC_SCHEMA)
_CTC.register_fake(_ctc_shape)


def whole_layer(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """The call's result, or None if it is no such layer. The fourth argument is a list for a packed sequence."""
    if function is functional.ctc_loss:
        log_probs, targets, *lengths = args
        return _CTC(log_probs, targets, *map(torch.as_tensor, lengths), **kwargs)
    if function in _KINDS and not isinstance(args[3], list | tuple):
        input, states, *settings = args
        return tuple(
            _RECURRENT(input, list(states) if function is torch.lstm else [states], *settings, _KINDS[function])
        )
    return None
