"""The arguments that spatial operations share, and signals, images and volumes as opcodes take them."""

from collections.abc import Sequence
from typing import Any, TypeAlias, TypedDict

from tapegraph.arguments import SizeLike, as_choice, as_int, as_size
from tapegraph.opcodes.errors import ShapeError
from tapegraph.opcodes.operands import Ref
from tapegraph.opcodes.sizes import Dim, Shape, known_below
from tapegraph.tensor import Tensor, recorder_of, required

Pair: TypeAlias = int | Sequence[int]
Padding: TypeAlias = str | int | Sequence[int | Sequence[int]]
OutputSize: TypeAlias = SizeLike | Sequence[SizeLike]


class Window(TypedDict):
    """The operands of an opcode that is ``Windowed``."""

    channels_last: bool
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: tuple[int, ...]
    same: bool


def per_axis(value: Any, what: str, dims: int) -> list[Any]:
    """One value stands for all the spatial axes."""
    values = list(value) if isinstance(value, list | tuple) else [value]
    if len(values) not in (1, dims):
        raise ShapeError(f"{what} must be one value{('', ' or two', ' or three')[dims - 1]}, not {value!r}")
    return values * (dims // len(values))


def as_pair(value: Pair, what: str, dims: int = 2, neutral: int = 1) -> tuple[int, ...]:
    """The values for an opcode's spatial axes. A signal is one row, for which ``neutral`` stands."""
    return (neutral, *(as_int(item, what) for item in per_axis(value, what, dims)))[-max(dims, 2) :]


def as_output_size(value: Any, dims: int) -> Shape:
    sizes = tuple(as_size(size, "the output size") for size in per_axis(value, "the output size", dims))
    if any(known_below(size, 1) for size in sizes):
        raise ShapeError(f"the output size must be at least 1, not {sizes}")
    return sizes


def is_channels_last(layout: str) -> bool:
    return as_choice(layout, ("NCHW", "NHWC"), "the layout") == 1


def as_window(stride: Pair, padding: Padding, dilation: Pair, layout: str, dims: int = 2) -> Window:
    same = isinstance(padding, str) and as_choice(padding, ("valid", "same"), "a named padding") == 1
    # For a signal, a pair can only mean (left, right).
    one_pair = dims == 1 and isinstance(padding, list | tuple) and len(padding) == 2
    axes = [padding] if one_pair else per_axis(0 if isinstance(padding, str) else padding, "the padding", dims)
    return Window(
        channels_last=is_channels_last(layout),
        stride=as_pair(stride, "the stride", dims),
        dilation=as_pair(dilation, "the dilation", dims),
        padding=tuple(width for widths in [0, *axes][-max(dims, 2) :] for width in as_pair(widths, "the padding")),
        same=same,
    )


class Images:
    """Opcodes take batches of images or volumes, so a single one gains a batch axis, and a signal becomes one row."""

    def __init__(self, input: Tensor, dims: int, channels_last: bool) -> None:
        if required(input).ndim not in (dims + 1, dims + 2):
            one = ("a signal", "an image", "a volume")[dims - 1]
            raise ShapeError(
                f"{input._ref} has {input.ndim} axes, but {one} has {dims + 1}, and a batch of them {dims + 2}"
            )
        self.recorder = recorder_of(input)
        self.channels_last = channels_last
        self.is_volume = dims == 3
        self._spatial = slice(1, -1) if channels_last else slice(2, None)
        self._added = [0] * (input.ndim == dims + 1) + [self._spatial.start] * (dims == 1)
        self.ref = self.widened(input)

    @property
    def sizes(self) -> Shape:
        """The height and width, after the depth of a volume."""
        return self.ref.shape[self._spatial]

    def widened(self, tensor: Tensor) -> Ref:
        """A tensor that has the input's axes, with the added ones."""
        shape = list(tensor.shape)
        for axis in self._added:
            shape.insert(axis, 1)
        return (tensor.reshape(*shape) if self._added else tensor)._ref

    def resized(self, sizes: Sequence[Dim]) -> Ref:
        """A new id for these images at another size."""
        shape = list(self.ref.shape)
        shape[self._spatial] = (1, *sizes)[-len(self.sizes) :]
        return self.recorder.temporary(shape, self.ref.dtype)

    def result(self, ref: Ref) -> Tensor:
        """An opcode's images, without the added axes."""
        tensor = Tensor(self.recorder, ref)
        return tensor.squeeze(self._added) if self._added else tensor
