"""The methods that PyTorch's users expect of a tensor, and that need no command of their own."""

# Only a Tensor is ever ``self``, which mypy cannot know of a base class.
# mypy: disable-error-code="misc"

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, cast

import tapegraph as tg
from tapegraph.arguments import SizeLike, as_axis, as_shape, unpacked
from tapegraph.opcodes.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64
from tapegraph.opcodes.errors import ShapeError
from tapegraph.opcodes.sizes import element_count

if TYPE_CHECKING:
    from tapegraph.tensor import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])


class _Deferred:
    def __init__(self, find: Callable[[], Callable[..., Any]]) -> None:
        self._find = find

    def __get__(self, instance: object, owner: type) -> Any:
        return self._find().__get__(instance, owner)


def _method(find: Callable[[], Function]) -> Function:
    """A function of ``tapegraph`` as a method. It is found when used, because the functions import ``Tensor``."""
    return cast(Function, _Deferred(find))


class Methods:
    """The base of ``Tensor``."""

    def size(self: Tensor, dim: int | None = None) -> Any:
        """``shape``, or one of its sizes."""
        return self.shape if dim is None else self.shape[as_axis(dim, self._ref)]

    def dim(self: Tensor) -> int:
        return self.ndim

    def numel(self: Tensor) -> Any:
        return element_count(self.shape)

    def view(self: Tensor, *shape: SizeLike | tuple[SizeLike, ...] | list[SizeLike]) -> Tensor:
        """``reshape``: a value, which shares nothing that could be written."""
        return self.reshape(*shape)

    def view_as(self: Tensor, other: Tensor) -> Tensor:
        return self.reshape(other.shape)

    def expand_as(self: Tensor, other: Tensor) -> Tensor:
        return self.expand(other.shape)

    def type_as(self: Tensor, other: Tensor) -> Tensor:
        return self.to(other.dtype)

    def clone(self: Tensor) -> Tensor:
        """The value at this line, which a later ``copy_`` leaves alone. Gradients pass through it."""
        return self.reshape(self.shape)

    def contiguous(self: Tensor) -> Tensor:
        """The tensor itself: the planner chooses the memory order."""
        return self

    def t(self: Tensor) -> Tensor:
        if self.ndim > 2:
            raise ShapeError(f"t() takes at most 2 axes, not {self._ref}: use transpose")
        return self.T

    def repeat(self: Tensor, *repeats: SizeLike | tuple[SizeLike, ...] | list[SizeLike]) -> Tensor:
        """Tiled that many times along each axis. Further counts add axes in front."""
        counts = as_shape(unpacked(repeats))
        if len(counts) < self.ndim or any(isinstance(count, int) and count < 0 for count in counts):
            raise ShapeError(f"repeat: {self._ref} needs a count of at least 0 for each axis, not {counts}")
        pairs = list(zip(counts, (1,) * (len(counts) - self.ndim) + self.shape, strict=True))
        spaced = self.reshape([each for _, size in pairs for each in (1, size)])
        return spaced.expand([each for pair in pairs for each in pair]).reshape([element_count(pair) for pair in pairs])

    def index_copy_(self: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
        """Overwrite some slices of a persistent tensor, outside autograd. The others are not touched."""
        return self.copy_(tg.index_copy(self, dim, index, source))

    def flip(self: Tensor, *dims: int | Sequence[int]) -> Tensor:
        return tg.flip(self, unpacked(dims))

    def float(self: Tensor) -> Tensor:
        return self.to(FLOAT32)

    def double(self: Tensor) -> Tensor:
        return self.to(FLOAT64)

    def long(self: Tensor) -> Tensor:
        return self.to(INT64)

    def int(self: Tensor) -> Tensor:
        return self.to(INT32)

    def bool(self: Tensor) -> Tensor:
        return self.to(BOOL)

    abs = _method(lambda: tg.abs)
    all = _method(lambda: tg.all)
    amax = _method(lambda: tg.amax)
    amin = _method(lambda: tg.amin)
    any = _method(lambda: tg.any)
    argmax = _method(lambda: tg.argmax)
    argmin = _method(lambda: tg.argmin)
    argsort = _method(lambda: tg.argsort)
    atan2 = _method(lambda: tg.atan2)
    bmm = _method(lambda: tg.bmm)
    ceil = _method(lambda: tg.ceil)
    chunk = _method(lambda: tg.chunk)
    clamp = _method(lambda: tg.clamp)
    cos = _method(lambda: tg.cos)
    cumsum = _method(lambda: tg.cumsum)
    diagonal = _method(lambda: tg.diagonal)
    eq = _method(lambda: tg.eq)
    erf = _method(lambda: tg.erf)
    exp = _method(lambda: tg.exp)
    expm1 = _method(lambda: tg.expm1)
    floor = _method(lambda: tg.floor)
    floor_divide = _method(lambda: tg.floor_divide)
    gather = _method(lambda: tg.gather)
    ge = _method(lambda: tg.ge)
    gt = _method(lambda: tg.gt)
    index_add = _method(lambda: tg.index_add)
    index_copy = _method(lambda: tg.index_copy)
    index_select = _method(lambda: tg.index_select)
    isfinite = _method(lambda: tg.isfinite)
    isnan = _method(lambda: tg.isnan)
    le = _method(lambda: tg.le)
    log = _method(lambda: tg.log)
    log1p = _method(lambda: tg.log1p)
    log2 = _method(lambda: tg.log2)
    log_softmax = _method(lambda: tg.log_softmax)
    logsumexp = _method(lambda: tg.logsumexp)
    lt = _method(lambda: tg.lt)
    masked_fill = _method(lambda: tg.masked_fill)
    matmul = _method(lambda: tg.matmul)
    max = _method(lambda: tg.max)
    min = _method(lambda: tg.min)
    multinomial = _method(lambda: tg.multinomial)
    nan_to_num = _method(lambda: tg.nan_to_num)
    narrow = _method(lambda: tg.narrow)
    ne = _method(lambda: tg.ne)
    norm = _method(lambda: tg.norm)
    outer = _method(lambda: tg.outer)
    pow = _method(lambda: tg.pow)
    prod = _method(lambda: tg.prod)
    reciprocal = _method(lambda: tg.reciprocal)
    relu = _method(lambda: tg.relu)
    remainder = _method(lambda: tg.remainder)
    repeat_interleave = _method(lambda: tg.repeat_interleave)
    roll = _method(lambda: tg.roll)
    round = _method(lambda: tg.round)
    rsqrt = _method(lambda: tg.rsqrt)
    scatter = _method(lambda: tg.scatter)
    scatter_add = _method(lambda: tg.scatter_add)
    sigmoid = _method(lambda: tg.sigmoid)
    sign = _method(lambda: tg.sign)
    sin = _method(lambda: tg.sin)
    softmax = _method(lambda: tg.softmax)
    sort = _method(lambda: tg.sort)
    split = _method(lambda: tg.split)
    sqrt = _method(lambda: tg.sqrt)
    square = _method(lambda: tg.square)
    std = _method(lambda: tg.std)
    take_along_dim = _method(lambda: tg.take_along_dim)
    tan = _method(lambda: tg.tan)
    tanh = _method(lambda: tg.tanh)
    topk = _method(lambda: tg.topk)
    tril = _method(lambda: tg.tril)
    triu = _method(lambda: tg.triu)
    unbind = _method(lambda: tg.unbind)
    var = _method(lambda: tg.var)
