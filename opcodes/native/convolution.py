"""Convolution of batches of images."""

from collections.abc import Sequence
from typing import ClassVar

from tapegraph.opcodes.errors import ShapeError
from tapegraph.opcodes.instruction import Backward, Gradients, opcode
from tapegraph.opcodes.native.images import Imaged, Windowed, require_cells
from tapegraph.opcodes.operands import I64, NEW, Acc, I64List, In, OptionalIn, Out, Ref, TensorType
from tapegraph.opcodes.primitives.expr import Expr
from tapegraph.opcodes.primitives.lowering import Lowering
from tapegraph.opcodes.primitives.nodes import ConvGeometry, ConvPass
from tapegraph.opcodes.rules import common_dtype, require_at_least, require_rank, require_shape
from tapegraph.opcodes.sizes import concrete_count, differ, known_below


class Convolution(Windowed):
    groups: I64

    def run_pass(self, emit: Lowering, kind: ConvPass, x: Ref, weight: Ref, y: Ref) -> Expr:
        """Compute one of the three tensors from the other two. An image comes back with its channels first."""
        dims = self.window_axes(self.image_sizes(x)[2:], self.image_sizes(y)[2:], weight.sizes[2:])
        geometry = ConvGeometry(self.stride, self.dilation, tuple(dim.before for dim in dims), self.groups)
        if kind is ConvPass.WEIGHT:
            return emit.convolve(kind, self.read_image(emit, x), self.read_image(emit, y), weight.sizes, geometry)
        source, result = (x, y) if kind is ConvPass.OUTPUT else (y, x)
        image = self.read_image(emit, source)
        return emit.convolve(kind, image, emit.read(weight), self.image_sizes(result), geometry)


@opcode(4603, "BIAS_BACKWARD")
class BiasBackward(Imaged):
    """Adds to ``dbias`` each channel's sum over the images ``dy``."""

    dy: In
    dbias: Acc

    def infer(self) -> Sequence[TensorType]:
        common_dtype(self.dy, self.dbias)
        require_shape("the bias's gradient", self.dbias, self.image_shape(self.dy)[1:2])
        return ()

    def lower(self, emit: Lowering) -> None:
        axes = (0, *range(2, self.dy.rank))
        emit.accumulate(self.dbias, emit.sum(self.read_image(emit, self.dy), axes).squeeze(*axes))


class ForwardConvolution(Convolution):
    bias_backward: ClassVar[type[BiasBackward]] = BiasBackward

    x: In
    weight: In
    bias: OptionalIn
    y: Out = NEW

    def write_biased(self, emit: Lowering, y: Expr) -> None:
        if self.bias is not None:
            y += emit.read(self.bias).unsqueeze(*range(1, 1 + self.dims))
        emit.write(self.y, self.laid_out(emit, y))

    def gradient(self, grad: Gradients) -> None:
        super().gradient(grad)
        if self.bias is not None and grad.wants(self.bias):
            dy, dbias = grad.of(self.y), grad.into(self.bias)
            grad.emit(self.bias_backward(dy=dy, dbias=dbias, channels_last=self.channels_last))


@opcode(4600, "CONV2D")
class Conv2d(ForwardConvolution):
    """Cross-correlate ``x`` with ``weight`` (out, in / groups, rows, columns), and add ``bias``."""

    def infer(self) -> Sequence[TensorType]:
        batch, channels, *image = self.image_shape(self.x)
        require_rank("the weight", self.weight, self.dims + 2)
        filters, channels_per_group, *kernel = self.weight.shape
        if self.groups < 1 or any(differ(size % self.groups, 0) for size in (channels, filters)):
            raise ShapeError(f"{self.groups} groups do not divide both {channels} input and {filters} output channels")
        if differ(channels, channels_per_group * self.groups):
            raise ShapeError(
                f"the input {self.x} has {channels} channels, but the weight {self.weight} "
                f"takes {channels_per_group * self.groups} with groups={self.groups}"
            )
        require_shape("the bias", self.bias, (filters,))
        dtype = common_dtype(self.x, self.weight, self.bias)
        return [self.image_type((batch, filters, *self.window_counts(image, kernel)), dtype)]

    def lower(self, emit: Lowering) -> None:
        self.write_biased(emit, self.run_pass(emit, ConvPass.OUTPUT, self.x, self.weight, self.y))

    def flops(self) -> int:
        return 2 * self.y.count * concrete_count(self.weight.shape[1:])


@opcode(4601, "CONV2D_BACKWARD_DATA", gradient_of=Conv2d)
class Conv2dBackwardData(Convolution, Backward):
    """Adds the input's gradient to ``dx``."""

    dy: In
    weight: In
    dx: Acc

    def lower(self, emit: Lowering) -> None:
        dx = self.run_pass(emit, ConvPass.INPUT, self.dx, self.weight, self.dy)
        emit.accumulate(self.dx, self.laid_out(emit, dx))


@opcode(4602, "CONV2D_BACKWARD_WEIGHT", gradient_of=Conv2d)
class Conv2dBackwardWeight(Convolution, Backward):
    """Adds the weight's gradient to ``dweight``."""

    dy: In
    x: In
    dweight: Acc

    def lower(self, emit: Lowering) -> None:
        emit.accumulate(self.dweight, self.run_pass(emit, ConvPass.WEIGHT, self.x, self.dweight, self.dy))


class Transposed(Convolution):
    # Cells added at the end of each spatial axis, to choose among the sizes that a strided convolution maps alike.
    output_padding: I64List


@opcode(4604, "CONV_TRANSPOSE2D")
class ConvTranspose2d(ForwardConvolution, Transposed):
    """A convolution's input gradient, with ``weight`` (in, out / groups, rows, columns), plus ``bias``."""

    def infer(self) -> Sequence[TensorType]:
        batch, channels, *image = self.image_shape(self.x)
        require_cells(self.x, image)
        require_rank("the weight", self.weight, self.dims + 2)
        taken, filters_per_group, *kernel = self.weight.shape
        if differ(channels, taken):
            raise ShapeError(f"the input {self.x} has {channels} channels, but the weight {self.weight} takes {taken}")
        if self.groups < 1 or differ(channels % self.groups, 0):
            raise ShapeError(f"{self.groups} groups do not divide {channels} input channels")
        filters = filters_per_group * self.groups
        require_shape("the bias", self.bias, (filters,))
        covered = self.covered_sizes(image, kernel)
        self._check_output_padding()
        sizes = tuple(size + extra for size, extra in zip(covered, self.output_padding, strict=True))
        if any(known_below(size, 1) for size in sizes):
            raise ShapeError(
                f"the padding {self.padding} leaves a result of {sizes} cells from the image {tuple(image)} "
                f"with the kernel {tuple(kernel)}, stride {self.stride} and dilation {self.dilation}"
            )
        # The backward passes slide over the result, so that must be possible too.
        self.window_counts(sizes, kernel)
        return [self.image_type((batch, filters, *sizes), common_dtype(self.x, self.weight, self.bias))]

    def _check_output_padding(self) -> None:
        require_at_least("the output padding", self.output_padding, 0, self.dims)
        limits = map(max, self.stride, self.dilation)
        if any(extra >= limit for extra, limit in zip(self.output_padding, limits, strict=True)):
            raise ShapeError(
                f"the output padding {self.output_padding} must be less than "
                f"the stride {self.stride} or the dilation {self.dilation}"
            )
        if self.same and any(self.output_padding):
            raise ShapeError(f"'same' gives size * stride cells, so it takes no output padding {self.output_padding}")

    def lower(self, emit: Lowering) -> None:
        self.write_biased(emit, self.run_pass(emit, ConvPass.INPUT, self.y, self.weight, self.x))

    def flops(self) -> int:
        return 2 * self.x.count * concrete_count(self.weight.shape[1:])


@opcode(4605, "CONV_TRANSPOSE2D_BACKWARD_DATA", gradient_of=ConvTranspose2d)
class ConvTranspose2dBackwardData(Transposed, Backward):
    """Adds the input's gradient to ``dx``."""

    dy: In
    weight: In
    dx: Acc

    def lower(self, emit: Lowering) -> None:
        dx = self.run_pass(emit, ConvPass.OUTPUT, self.dy, self.weight, self.dx)
        emit.accumulate(self.dx, self.laid_out(emit, dx))


@opcode(4606, "CONV_TRANSPOSE2D_BACKWARD_WEIGHT", gradient_of=ConvTranspose2d)
class ConvTranspose2dBackwardWeight(Transposed, Backward):
    """Adds the weight's gradient to ``dweight``."""

    dy: In
    x: In
    dweight: Acc

    def lower(self, emit: Lowering) -> None:
        emit.accumulate(self.dweight, self.run_pass(emit, ConvPass.WEIGHT, self.dy, self.dweight, self.x))
