"""The geometry of a window that slides over an image, shared by convolution and pooling."""

from collections.abc import Sequence
from typing import ClassVar

from tapegraph.opcodes.dtypes import INT32, DType
from tapegraph.opcodes.errors import ShapeError
from tapegraph.opcodes.instruction import Instruction
from tapegraph.opcodes.operands import Bool, I64List, Ref, TensorType
from tapegraph.opcodes.primitives.expr import Expr, extreme
from tapegraph.opcodes.primitives.lowering import Lowering
from tapegraph.opcodes.primitives.nodes import channels_first_order, channels_last_order
from tapegraph.opcodes.primitives.view import View
from tapegraph.opcodes.primitives.windows import WindowAxis
from tapegraph.opcodes.rules import require_at_least, require_rank
from tapegraph.opcodes.sizes import Dim, Shape, concrete, known_below, names_in, shapes_differ, smaller

# The padded image is built in memory, so an absurd width must not reach the planner.
MAX_PADDING = 1 << 20
MAX_INT32 = int(extreme(INT32, 1))


def require_cells(image: Ref, sizes: Sequence[Dim]) -> None:
    if any(known_below(size, 1) for size in sizes):
        raise ShapeError(f"the image {image} must have at least one cell, not {tuple(sizes)}")


class Imaged(Instruction):
    """An opcode on images with ``dims`` spatial axes. Its rules and its lowering see the channels first."""

    dims: ClassVar[int] = 2

    channels_last: Bool

    def image_shape(self, image: Ref) -> Shape:
        require_rank("the image", image, self.dims + 2)
        order = channels_first_order(image.rank) if self.channels_last else range(image.rank)
        return tuple(image.shape[axis] for axis in order)

    def image_sizes(self, image: Ref) -> tuple[int, ...]:
        return concrete(self.image_shape(image))

    def image_type(self, shape: Sequence[Dim], dtype: DType) -> TensorType:
        order = channels_last_order(len(shape)) if self.channels_last else range(len(shape))
        return TensorType(tuple(shape[axis] for axis in order), dtype)

    def read_image(self, emit: Lowering, image: Ref) -> View:
        return emit.read(image).permute(*channels_first_order(image.rank)) if self.channels_last else emit.read(image)

    def laid_out(self, emit: Lowering, image: Expr) -> Expr:
        return emit.compute(image).permute(*channels_last_order(self.dims + 2)) if self.channels_last else image

    def require_same_planes(self, image: Ref, other: Ref) -> None:
        if shapes_differ(self.image_shape(image)[:2], self.image_shape(other)[:2]):
            raise ShapeError(f"{image} and {other} differ in their batch size or channels")


class Windowed(Imaged):
    stride: I64List
    dilation: I64List
    # Before and after each spatial axis. With ``same`` it is all zeros, and the image's size decides.
    padding: I64List
    same: Bool

    def check_window(self, kernel: Sequence[Dim]) -> None:
        if not all(isinstance(size, int) for size in kernel):
            raise ShapeError(f"a kernel's size cannot depend on the {min(names_in(*kernel))} size: {tuple(kernel)}")
        require_at_least("the kernel size", concrete(kernel), 1, self.dims)
        require_at_least("the stride", self.stride, 1, self.dims)
        require_at_least("the dilation", self.dilation, 1, self.dims)
        require_at_least("the padding", self.padding, 0, 2 * self.dims)
        if self.same and any(self.padding):
            raise ShapeError(f"'same' padding cannot be combined with the padding {self.padding}")
        if max(self.padding) > MAX_PADDING:
            raise ShapeError(f"the padding {self.padding} exceeds {MAX_PADDING}")
        if max(*self.stride, *self.dilation) > MAX_INT32:
            raise ShapeError(f"the stride {self.stride} or the dilation {self.dilation} exceeds {MAX_INT32}")

    def span(self, kernel: Sequence[Dim], axis: int) -> int:
        return (concrete(kernel)[axis] - 1) * self.dilation[axis] + 1

    def window_counts(self, image: Sequence[Dim], kernel: Sequence[Dim], ceil_mode: bool = False) -> Shape:
        """How many windows fit along each spatial axis of an image of these sizes."""
        self.check_window(kernel)
        counts = []
        for axis, (size, stride) in enumerate(zip(image, self.stride, strict=True)):
            before, after = self.padding[2 * axis : 2 * axis + 2]
            span = self.span(kernel, axis)
            slack = size - 1 if self.same else size + before + after - span + (stride - 1) * ceil_mode
            if known_below(slack, 0) or size == 0 or known_below(size + 2 * MAX_PADDING, span):
                raise ShapeError(
                    f"the kernel {tuple(kernel)} with dilation {self.dilation} spans {span} "
                    f"{('slices', 'rows', 'columns')[axis - self.dims]}, but the image {tuple(image)} "
                    f"has {size + before + after} with its padding"
                )
            # Rounding up must not add a window that lies wholly in the padding.
            counts.append((smaller(slack, size + before - 1) if ceil_mode else slack) // stride + 1)
        return tuple(counts)

    def covered_sizes(self, windows: Sequence[Dim], kernel: Sequence[Dim]) -> Shape:
        """The reverse of ``window_counts``: the sizes that these windows cover, less the padding."""
        self.check_window(kernel)
        return tuple(
            count * stride
            if self.same
            else (count - 1) * stride + self.span(kernel, axis) - sum(self.padding[2 * axis : 2 * axis + 2])
            for axis, (count, stride) in enumerate(zip(windows, self.stride, strict=True))
        )

    def window_axes(self, image: Sequence[int], windows: Sequence[int], kernel: Sequence[int]) -> list[WindowAxis]:
        dims = [
            WindowAxis(*sizes)
            for sizes in zip(image, windows, kernel, self.stride, self.dilation, self.padding[::2], strict=True)
        ]
        # An odd cell of "same" padding goes at the end.
        return [dim._replace(before=max(0, dim.after) // 2) for dim in dims] if self.same else dims
