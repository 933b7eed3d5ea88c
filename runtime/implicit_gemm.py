"""A convolution's three passes as implicit matrix products, for any number of spatial axes.

im2col copies every window of an image into a row of a matrix. Here that matrix is only a strided view of the image,
with an axis for the windows and one for their taps along each spatial axis. Padding is not copied either: the view
reaches outside the image, and a bound for each spatial axis tells the kernel which elements to take as zero.

The input's gradient is split by stride phase. Cells that are a stride apart meet the same taps, so each phase is a
convolution of stride 1, and no inserted zeros are multiplied.

Below, "windows" and "taps" in a list of axes each stand for one axis for every spatial axis.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import NamedTuple

from tapegraph.opcodes.dtypes import INT32, sum_dtype
from tapegraph.opcodes.primitives.builder import Builder
from tapegraph.opcodes.primitives.expr import Constant
from tapegraph.opcodes.primitives.formula import Map, flatten
from tapegraph.opcodes.primitives.nodes import Compute, Convolve, ConvPass, Reduce, ReduceOp, channels_last_order
from tapegraph.opcodes.primitives.view import Iota, View
from tapegraph.opcodes.primitives.windows import WindowAxis

# The product kernels check this many bounds: the last spatial axes'. Any axis before those is padded by a copy.
CHECKED_BOUNDS = 2


class Bound(NamedTuple):
    """Where ``coordinate``, a view of an iota, lies outside ``range(limit)``, nothing is read."""

    coordinate: View
    limit: int

    @classmethod
    def always(cls, shape: tuple[int, ...]) -> "Bound":
        """One that holds everywhere, for a kernel that takes a fixed number of bounds."""
        return cls(View(Iota(INT32, 1), 0, shape, (0,) * len(shape)), 1)


@dataclass(frozen=True)
class Gemm:
    """The sum of ``a * b`` over their axes beyond the epilogue's. ``a`` is zero outside its bounds."""

    a: View
    b: View
    epilogue: Map
    bounds: tuple[Bound, ...] = ()

    def as_reduction(self) -> Reduce:
        """The same sum, for a product that reuses nothing."""
        return Reduce(ReduceOp.SUM, flatten([self.a * self.b], self.a.shape))


def window_axes(core: Convolve, shape: Sequence[int]) -> list[WindowAxis]:
    """``shape`` is that of the pass's result."""
    a, b = core.a.shape, core.b.shape
    x, y, w = {ConvPass.OUTPUT: (a, shape, b), ConvPass.INPUT: (shape, a, b), ConvPass.WEIGHT: (a, b, shape)}[core.kind]
    return list(map(WindowAxis, x[2:], y[2:], w[2:], *core.geometry[:3]))


def margins(core: Convolve, shape: Sequence[int]) -> list[tuple[int, int]]:
    """The padding that the first operand needs before and after each spatial axis."""
    dims = window_axes(core, shape)
    return [dim.window_margins() if core.kind is ConvPass.INPUT else (dim.before, dim.after) for dim in dims]


def padded_by_copy(core: Convolve, shape: Sequence[int], axes: int, planar: bool = False) -> tuple[Convolve, list[Map]]:
    """The same pass with real padding along its first spatial axes, and the maps that make the padded copy.

    The copy is channels-last, unless it is to be ``planar``, as NCHW is.
    """
    widths = [margin if axis < axes else (0, 0) for axis, margin in enumerate(margins(core, shape))]
    emit = Builder()
    order = range(core.a.rank) if planar else channels_last_order(core.a.rank)
    padded = emit.pad(core.a, [(0, 0), (0, 0), *widths], order=order)
    padded = emit.dense(padded) if planar else emit.in_memory(padded)
    before = tuple(
        dim.before + (first * dim.stride if core.kind is ConvPass.INPUT else -first)
        for dim, (first, _) in zip(window_axes(core, shape), widths, strict=True)
    )
    copies = [node.map for node in emit.nodes if isinstance(node, Compute)]
    return replace(core, a=padded, geometry=core.geometry._replace(before=before)), copies


def implicit_gemms(core: Convolve, epilogue: Map) -> Iterator[Gemm | Map]:
    """The products that make up the pass. A map stands for the cells of an input's gradient that no tap reaches."""
    dims, groups = window_axes(core, epilogue.shape), core.geometry.groups
    if core.kind is ConvPass.OUTPUT:
        yield _correlation(core.a, dims, core.b.split(0, groups), epilogue)
    elif core.kind is ConvPass.WEIGHT:
        yield _weight_gradient(core.a, dims, core.b.split(1, groups), epilogue)
    else:
        for phases in product(*(dim.phases() for dim in dims)):
            yield _input_phase(core, dims, phases, epilogue)


def _correlation(image: View, dims: Sequence[WindowAxis], weights: View, epilogue: Map) -> Gemm:
    """(image, group, filter, windows), summed over (taps, channel). The weights are (group, filter, channel, taps)."""
    groups, filters = weights.shape[:2]
    a, *coordinates = _windows(image, dims, groups, filters)
    b = weights.permute(0, 1, *range(3, weights.rank), 2).unsqueeze(0, *range(3, 3 + len(dims))).broadcast(a.shape)
    bounds = tuple(map(Bound, coordinates, image.shape[2:]))
    return Gemm(a, b, epilogue.transform(lambda view: view.split(1, groups)), bounds)


def _weight_gradient(image: View, dims: Sequence[WindowAxis], dy: View, epilogue: Map) -> Gemm:
    """(group, filter, channel, taps), summed over (image, windows). ``dy`` is (image, group, filter, windows)."""
    groups, filters = dy.shape[1:3]
    windows, taps = range(3, 3 + len(dims)), range(3 + len(dims), 3 + 2 * len(dims))
    a, *coordinates = (view.permute(1, 2, -1, *taps, 0, *windows) for view in _windows(image, dims, groups, filters))
    b = dy.permute(1, 2, 0, *windows).unsqueeze(*range(2, 3 + len(dims))).broadcast(a.shape)
    bounds = tuple(map(Bound, coordinates, image.shape[2:]))
    return Gemm(a, b, epilogue.transform(lambda view: view.split(0, groups)), bounds)


def _input_phase(core: Convolve, dims: Sequence[WindowAxis], phases: Sequence[int], epilogue: Map) -> Gemm | Map:
    """A correlation of ``dy`` with the taps that lie on this phase's cells, with filters and channels swapped."""
    weights, over_dy = core.b, []
    for axis, (dim, phase) in enumerate(zip(dims, phases, strict=True), 2):
        count = dim.cells_in(phase)
        epilogue = epilogue.transform(partial(View.slice, axis=axis, start=phase, count=count, step=dim.stride))
        if taps := dim.taps_of_phase(phase):
            (tap, shift), (next_tap, next_shift) = taps[0], taps[min(1, len(taps) - 1)]
            weights = weights.slice(axis, tap, len(taps), next_tap - tap)
            over_dy.append(WindowAxis(dim.windows, count, len(taps), 1, next_shift - shift, -shift))
    if len(over_dy) < len(dims):
        return epilogue.with_core(Constant(0, sum_dtype(core.a.dtype)))
    grouped = weights.split(0, core.geometry.groups)
    return _correlation(core.a, over_dy, grouped.permute(0, 2, 1, *range(3, grouped.rank)), epilogue)


def _windows(image: View, dims: Sequence[WindowAxis], groups: int, filters: int) -> list[View]:
    """The image, then its cells' coordinate along each spatial axis, as (image, group, filter, windows, taps, channel).

    The views are not checked: they reach outside the image wherever the bounds say so.
    """
    grouped = image.split(1, groups)
    shape = *grouped.shape[:2], filters, *(dim.windows for dim in dims), *(dim.taps for dim in dims), grouped.shape[2]

    def windowed(view: View) -> View:
        spatial = list(zip(dims, view.strides[3:], strict=True))
        windows, taps = [dim.stride * step for dim, step in spatial], [dim.dilation * step for dim, step in spatial]
        steps = zip(shape, (*view.strides[:2], 0, *windows, *taps, view.strides[2]), strict=True)
        offset = view.offset - sum(dim.before * step for dim, step in spatial)
        return View(view.buffer, offset, shape, tuple(step if size > 1 else 0 for size, step in steps))

    axes = range(grouped.rank)
    units = (View(Iota(INT32, 1), 0, grouped.shape, tuple(int(other == axis) for other in axes)) for axis in axes[3:])
    return [windowed(view) for view in (grouped, *units)]
