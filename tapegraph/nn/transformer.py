"""The transformer's encoder and decoder."""

import copy
from collections.abc import Callable
from typing import Any, ClassVar

from tapegraph.arguments import as_choice
from tapegraph.nn.arguments import as_count
from tapegraph.nn.attention import MultiheadAttention
from tapegraph.nn.basic import Dropout, Linear
from tapegraph.nn.containers import ModuleList
from tapegraph.nn.module import Module
from tapegraph.nn.normalization import LayerNorm
from tapegraph.ops.activations import gelu, relu
from tapegraph.tensor import Tensor


class _Layer(Module):
    """Attention and then a feed-forward network. Each block has a residual, and a norm after it or first."""

    _attends_to_memory: ClassVar[bool] = False

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Callable[[Tensor], Tensor] = "relu",
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
    ) -> None:
        self.self_attn = MultiheadAttention(d_model, nhead, dropout, bias, batch_first=batch_first)
        if self._attends_to_memory:
            self.multihead_attn = MultiheadAttention(d_model, nhead, dropout, bias, batch_first=batch_first)
        self.linear1 = Linear(d_model, dim_feedforward, bias)
        self.dropout = Dropout(dropout)
        self.linear2 = Linear(dim_feedforward, d_model, bias)
        self.norm_first = norm_first
        self.norm1, self.norm2 = (LayerNorm(d_model, layer_norm_eps, bias=bias) for _ in range(2))
        self.dropout1, self.dropout2 = Dropout(dropout), Dropout(dropout)
        if self._attends_to_memory:
            self.norm3, self.dropout3 = LayerNorm(d_model, layer_norm_eps, bias=bias), Dropout(dropout)
        self.activation: Callable[[Tensor], Tensor] = (
            activation if callable(activation) else (relu, gelu)[as_choice(activation, ("relu", "gelu"), "activation")]
        )

    def _feed_forward(self, x: Tensor) -> Any:
        return self.linear2(self.dropout(self.activation(self.linear1(x))))

    def _residual(self, x: Tensor, block: Callable[[Tensor], Any], dropout: Module, norm: Module) -> Tensor:
        result: Tensor = x + dropout(block(norm(x))) if self.norm_first else norm(x + dropout(block(x)))
        return result


class TransformerEncoderLayer(_Layer):
    """Self-attention and then a feed-forward network, each with a residual, and a norm after it or first."""

    def forward(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        """The masks and ``is_causal`` are those of ``MultiheadAttention``."""

        def attend(x: Tensor) -> Any:
            return self.self_attn(x, x, x, src_key_padding_mask, False, src_mask, is_causal=is_causal)[0]

        src = self._residual(src, attend, self.dropout1, self.norm1)
        return self._residual(src, self._feed_forward, self.dropout2, self.norm2)


class TransformerDecoderLayer(_Layer):
    """As ``TransformerEncoderLayer``, with attention to ``memory`` between its two blocks."""

    _attends_to_memory = True

    def forward(
        self,
        tgt: Tensor,
        memory: Tensor,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        tgt_is_causal: bool = False,
        memory_is_causal: bool = False,
    ) -> Tensor:
        """The masks and the two flags are those of ``MultiheadAttention``."""

        def attend(x: Tensor) -> Any:
            return self.self_attn(x, x, x, tgt_key_padding_mask, False, tgt_mask, is_causal=tgt_is_causal)[0]

        def attend_to_memory(x: Tensor) -> Any:
            padding = memory_key_padding_mask
            return self.multihead_attn(x, memory, memory, padding, False, memory_mask, is_causal=memory_is_causal)[0]

        tgt = self._residual(tgt, attend, self.dropout1, self.norm1)
        tgt = self._residual(tgt, attend_to_memory, self.dropout2, self.norm2)
        return self._residual(tgt, self._feed_forward, self.dropout3, self.norm3)


class TransformerEncoder(Module):
    """``num_layers`` copies of a layer, each of which draws its own first values, and then ``norm``.

    ``enable_nested_tensor`` and ``mask_check`` steer a fast path of PyTorch's, and have no effect.
    """

    def __init__(
        self,
        encoder_layer: Module,
        num_layers: int,
        norm: Module | None = None,
        enable_nested_tensor: bool = True,
        mask_check: bool = True,
    ) -> None:
        self.num_layers = as_count(num_layers, "num_layers")
        self.layers = ModuleList(copy.deepcopy(encoder_layer) for _ in range(num_layers))
        self.norm = norm

    def forward(
        self,
        src: Tensor,
        mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool | None = None,
    ) -> Tensor:
        for layer in self.layers:
            src = layer(src, mask, src_key_padding_mask, is_causal=bool(is_causal))
        return src if self.norm is None else self.norm(src)


class TransformerDecoder(Module):
    """``num_layers`` copies of a layer, each of which draws its own first values, and then ``norm``."""

    def __init__(self, decoder_layer: Module, num_layers: int, norm: Module | None = None) -> None:
        self.num_layers = as_count(num_layers, "num_layers")
        self.layers = ModuleList(copy.deepcopy(decoder_layer) for _ in range(num_layers))
        self.norm = norm

    def forward(
        self,
        tgt: Tensor,
        memory: Tensor,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Tensor:
        masks = tgt_mask, memory_mask, tgt_key_padding_mask, memory_key_padding_mask
        for layer in self.layers:
            tgt = layer(tgt, memory, *masks, tgt_is_causal=bool(tgt_is_causal), memory_is_causal=memory_is_causal)
        return tgt if self.norm is None else self.norm(tgt)
