"""Attention."""

from tapegraph.arguments import as_float
from tapegraph.opcodes.errors import ShapeError
from tapegraph.opcodes.native.attention import Attention
from tapegraph.opcodes.native.randomness import RandomDraw
from tapegraph.opcodes.sizes import BATCH_NAME, differ, names_in
from tapegraph.tensor import Tensor, emitted, recorder_of, required


def _can_group(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """The opcode groups the key's and the value's heads alike, and ranks cannot split heads that hold the batch."""
    return key.shape[-3] == value.shape[-3] and BATCH_NAME not in names_in(query.shape[-3])


def _repeated_heads(tensor: Tensor, query: Tensor) -> Tensor:
    """With each head repeated for all the query's heads of its group."""
    (*leading, own, length, width), heads = tensor.shape, query.shape[-3]
    if own == 0 or differ(heads % own, 0):
        raise ShapeError(f"the {own} heads of {tensor._ref} do not divide the query's {heads}")
    repeated = tensor.unsqueeze(-3).expand(*leading, own, heads // own, length, width)
    return repeated.reshape(*leading, heads, length, width)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """``softmax(query @ key.T * scale + attn_mask) @ value`` on (..., length, features).

    A bool mask is true where a key takes part. A query with no key at all gives zeros.
    """
    recorder, draw = recorder_of(query, required(key), required(value), attn_mask), None
    if enable_gqa and min(query.ndim, key.ndim, value.ndim) >= 3 and not _can_group(query, key, value):
        key, value, enable_gqa = _repeated_heads(key, query), _repeated_heads(value, query), False
    if p := as_float(dropout_p or 0, "the dropout probability"):
        draw = Tensor(recorder, recorder.emit(RandomDraw(stream=recorder.builder.fresh_number())).y)
    return emitted(
        Attention,
        query=query,
        key=key,
        value=value,
        mask=attn_mask,
        draw=draw,
        scale=1.0 if scale is None else as_float(scale, "the scale"),
        per_root=scale is None,
        causal=bool(is_causal),
        grouped=bool(enable_gqa),
        p=p,
    )
