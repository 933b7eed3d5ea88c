"""Direct convolutions, as implicit matrix products.

The product kernel tracks each term's row and column in the image, and leaves out those in the padding. Few channels
or filters would leave its lanes empty. The image may then be copied with real padding: channels-last, so that a row of
taps is one run, or planar, so that the lanes can run along its width. Small groups can also share a vector.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Literal, TypeAlias, get_args

from tapegraph.opcodes.dtypes import FLOATS
from tapegraph.opcodes.primitives.formula import Map, storing
from tapegraph.opcodes.primitives.nodes import Convolve, ConvPass
from tapegraph.opcodes.primitives.view import Axis, View, allocate
from tapegraph.runtime.cpu.steps.maps import add_map
from tapegraph.runtime.cpu.steps.products import add_grouped_product, add_product
from tapegraph.runtime.cpu.steps.schedule import Schedule
from tapegraph.runtime.implicit_gemm import CHECKED_BOUNDS, Bound, Gemm, implicit_gemms, margins, padded_by_copy

# With fewer channels a row of taps is best read as one run, which needs real padding. Such an image is small.
MIN_CHANNELS = 8
# A group with this many vectors of channels, and of filters, fills the tiles.
FULL_VECTORS = 2

# How an image is copied with real padding. Without either, it is copied only if the kernel cannot do without.
Copies: TypeAlias = Literal["channels-last", "planar"]


def add_convolution(schedule: Schedule, core: Convolve, epilogue: Map) -> None:
    groups, channels = core.geometry.groups, core.a.shape[1]
    filters, lanes = epilogue.shape[0 if core.kind is ConvPass.WEIGHT else 1], schedule.machine.lanes(core.a.dtype)
    ways = [partial(_add_products, core, epilogue)]
    if (channels if channels == filters == groups else min(channels, filters) // groups) < FULL_VECTORS * lanes:
        ways += [partial(_add_products, core, epilogue, copies=layout) for layout in get_args(Copies)]
    if channels == filters and _shares_vectors(core, lanes):
        ways.append(partial(_add_small_groups, core, epilogue))
    schedule.add_cheapest(ways)


def _shares_vectors(core: Convolve, lanes: int) -> bool:
    """Whether a vector of a channels-last image holds several whole groups."""
    image, groups = core.a, core.geometry.groups
    if core.kind is ConvPass.WEIGHT or image.dtype not in FLOATS or groups == 1:
        return False
    pixels = (abs(image.strides[axis]) for axis in (0, *range(2, image.rank)) if image.shape[axis] > 1)
    size, is_channels_last = image.shape[1] // groups, image.strides[1] == 1 and all(each > 1 for each in pixels)
    return is_channels_last and 1 < size < lanes and lanes % size == 0


def _add_products(core: Convolve, epilogue: Map, schedule: Schedule, copies: Copies | None = None) -> None:
    for gemm in _gemms(schedule, core, epilogue, copies):
        add_product(schedule, gemm)


def _add_small_groups(core: Convolve, epilogue: Map, schedule: Schedule) -> None:
    """As a depthwise convolution, whose tiles spread each member of a group over that group's lanes."""
    channels, weights = core.a.shape[1], core.b.split(0, core.geometry.groups)
    taps = range(3, weights.rank)
    source = weights.permute(*((1, 0, 2) if core.kind is ConvPass.INPUT else (2, 0, 1)), *taps)
    by_member = allocate(source.shape, source.dtype, (*taps, 0, 1, 2))
    add_map(schedule, storing(by_member, source), "pack")
    first = by_member.select(0, 0).restride((channels, 1, *source.shape[3:]), (1, 0, *by_member.strides[3:]))
    depthwise = replace(core, b=first, geometry=core.geometry._replace(groups=channels))
    for gemm in _gemms(schedule, depthwise, epilogue):
        add_grouped_product(schedule, gemm, Axis(source.shape[0], (0, channels)))


def _gemms(schedule: Schedule, core: Convolve, epilogue: Map, copies: Copies | None = None) -> Iterator[Gemm]:
    """The pass's products. The maps that it needs besides go into the schedule."""
    is_padded = [max(margin) > 0 for margin in margins(core, epilogue.shape)]
    is_bounded = not copies and any(is_padded[-CHECKED_BOUNDS:]) and _has_columns(core, epilogue.shape)
    axes = len(is_padded) - CHECKED_BOUNDS * is_bounded
    core, maps = padded_by_copy(core, epilogue.shape, axes, copies == "planar")
    for part in (*maps, *implicit_gemms(core, epilogue)):
        if isinstance(part, Map):
            add_map(schedule, part)
            continue
        gemm = _ascending(part)
        # A bound that always holds must not keep the kernel from merging axes.
        pairs = list(zip(gemm.bounds, is_padded, strict=True))[-CHECKED_BOUNDS:]
        bounds = tuple(bound if needed else Bound.always(gemm.a.shape) for bound, needed in pairs if is_bounded)
        yield replace(gemm, bounds=bounds)


def _has_columns(core: Convolve, shape: Sequence[int]) -> bool:
    """Whether a filter or a channel can be the kernel's columns, along which no coordinate may change."""
    groups, channels = core.geometry.groups, core.a.shape[1]
    filters = shape[0 if core.kind is ConvPass.WEIGHT else 1]
    is_broadcast = any(size > 1 and not stride for size, stride in zip(core.b.shape, core.b.strides, strict=True))
    return channels >= MIN_CHANNELS and not is_broadcast and (filters > groups or channels == groups)


def _ascending(gemm: Gemm) -> Gemm:
    """With its taps reversed where they go backwards through the image, as the kernel's runs only go forwards."""
    backwards = {axis for bound in gemm.bounds for axis, step in enumerate(bound.coordinate.strides) if step < 0}
    flip = partial(View.flip, axes=backwards)
    bounds = tuple(Bound(flip(coordinate), limit) for coordinate, limit in gemm.bounds)
    return Gemm(flip(gemm.a), flip(gemm.b), gemm.epilogue, bounds)
