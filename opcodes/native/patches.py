"""An image's windows as the columns of a matrix (im2col), and back (col2im)."""

from collections.abc import Sequence

from tapegraph.opcodes.errors import ShapeError
from tapegraph.opcodes.instruction import Backward, opcode
from tapegraph.opcodes.native.images import Windowed
from tapegraph.opcodes.operands import NEW, Acc, I64List, In, Out, Ref, TensorType
from tapegraph.opcodes.primitives.expr import Expr
from tapegraph.opcodes.primitives.lowering import Lowering
from tapegraph.opcodes.primitives.view import View
from tapegraph.opcodes.primitives.windows import WindowAxis, col2im, window_view
from tapegraph.opcodes.rules import common_dtype
from tapegraph.opcodes.sizes import Shape, concrete, element_count, shapes_differ


class Patching(Windowed):
    """Patches are (batch, patch, positions). A patch is (channel, row, column), or channels-last with its image."""

    kernel: I64List

    def patches_shape(self, image: Ref) -> Shape:
        batch, channels, *sizes = self.image_shape(image)
        count = element_count(self.window_counts(sizes, self.kernel))
        return batch, channels * element_count(self.kernel), count

    def _window_axes(self, image: Ref) -> list[WindowAxis]:
        sizes = self.image_sizes(image)[2:]
        return self.window_axes(sizes, concrete(self.window_counts(sizes, self.kernel)), self.kernel)

    def unfolded(self, emit: Lowering, image: Ref) -> View:
        batch, patch, count = concrete(self.patches_shape(image))
        windows = window_view(emit, self.read_image(emit, image), self._window_axes(image))
        if self.channels_last:
            return emit.reshape(windows.permute(0, 2, 3, 4, 5, 1), (batch, count, patch)).transposed()
        return emit.reshape(windows.permute(0, 1, 4, 5, 2, 3), (batch, patch, count))

    def folded(self, emit: Lowering, patches: Ref, image: Ref) -> Expr:
        batch, channels = self.image_sizes(image)[:2]
        dims = self._window_axes(image)
        patch = (*self.kernel, channels) if self.channels_last else (channels, *self.kernel)
        split = emit.reshape(emit.read(patches), (batch, *patch, *(dim.windows for dim in dims)))
        windows = split.permute(0, 3, 4, 5, 1, 2) if self.channels_last else split.permute(0, 1, 4, 5, 2, 3)
        return self.laid_out(emit, col2im(emit, [windows], dims))


@opcode(4710, "UNFOLD")
class Unfold(Patching):
    """Each window of the image ``x`` as a column of ``y``."""

    x: In
    y: Out = NEW

    def infer(self) -> Sequence[TensorType]:
        return [TensorType(self.patches_shape(self.x), common_dtype(self.x))]

    def lower(self, emit: Lowering) -> None:
        emit.write(self.y, self.unfolded(emit, self.x))

    def flops(self) -> int:
        return 0


@opcode(4711, "UNFOLD_BACKWARD", gradient_of=Unfold)
class UnfoldBackward(Patching, Backward):
    """Adds each column of ``dy`` to its window of ``dx``."""

    dy: In
    dx: Acc

    def lower(self, emit: Lowering) -> None:
        emit.accumulate(self.dx, self.folded(emit, self.dy, self.dx))

    def flops(self) -> int:
        return self.dy.count


@opcode(4712, "FOLD")
class Fold(Patching):
    """An image of the size of ``y``, with each column of ``x`` added to its window."""

    x: In
    y: Out

    def infer(self) -> Sequence[TensorType]:
        if shapes_differ(self.x.shape, wanted := self.patches_shape(self.y)):
            raise ShapeError(
                f"the patches {self.x} need the shape {wanted} to make the image {self.y.shape} with the kernel "
                f"{self.kernel}, stride {self.stride}, dilation {self.dilation} and "
                f"padding {'same' if self.same else self.padding}"
            )
        return [TensorType(self.y.shape, common_dtype(self.x))]

    def lower(self, emit: Lowering) -> None:
        emit.write(self.y, self.folded(emit, self.x, self.y))

    def flops(self) -> int:
        return self.x.count


@opcode(4713, "FOLD_BACKWARD", gradient_of=Fold)
class FoldBackward(Patching, Backward):
    """Adds each window of ``dy`` to its column of ``dx``."""

    dy: In
    dx: Acc

    def lower(self, emit: Lowering) -> None:
        emit.accumulate(self.dx, self.unfolded(emit, self.dy))

    def flops(self) -> int:
        return 0
