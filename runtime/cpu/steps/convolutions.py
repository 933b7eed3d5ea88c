"""Direct convolutions, as implicit matrix products.

The product kernel tracks each term's row and column in the image, and leaves out those in the padding. Few channels
or filters would leave its lanes empty. The image may then be copied with real padding: channels-last, so that a row of
taps is one run, or planar, so that the lanes can run along its width.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from tapegraph.opcodes.primitives.formula import Map
from tapegraph.opcodes.primitives.nodes import Convolve, ConvPass
from tapegraph.opcodes.primitives.view import View
from tapegraph.runtime.cpu.steps.maps import add_map
from tapegraph.runtime.cpu.steps.products import add_product
from tapegraph.runtime.cpu.steps.schedule import Schedule
from tapegraph.runtime.implicit_gemm import CHECKED_BOUNDS, Bound, Gemm, implicit_gemms, margins, padded_by_copy

# With fewer channels a row of taps is best read as one run, which needs real padding. Such an image is small.
MIN_CHANNELS = 8
# A group with this many vectors of channels, and of filters, fills the tiles.
FULL_VECTORS = 2


def add_convolution(schedule: Schedule, core: Convolve, epilogue: Map) -> None:
    shape, groups = epilogue.shape, core.geometry.groups
    is_padded = [max(margin) > 0 for margin in margins(core, shape)]
    is_bounded = any(is_padded[-CHECKED_BOUNDS:]) and _has_columns(core, shape)
    ways = [(is_bounded, False)]
    channels, filters = core.a.shape[1], shape[0 if core.kind is ConvPass.WEIGHT else 1]
    fewest = channels if channels == filters == groups else min(channels, filters) // groups
    if fewest < FULL_VECTORS * schedule.machine.lanes(core.a.dtype):
        ways += [(False, False)] * is_bounded + [(False, True)]
    schedule.add_cheapest(partial(_add_products, core, epilogue, is_padded, *way) for way in ways)


def _add_products(
    core: Convolve, epilogue: Map, is_padded: Sequence[bool], is_bounded: bool, planar: bool, schedule: Schedule
) -> None:
    core, copies = padded_by_copy(core, epilogue.shape, len(is_padded) - CHECKED_BOUNDS * is_bounded, planar)
    for copy in copies:
        add_map(schedule, copy)
    for part in implicit_gemms(core, epilogue):
        if isinstance(part, Map):
            add_map(schedule, part)
            continue
        gemm = _ascending(part)
        # A bound that always holds must not keep the kernel from merging axes.
        pairs = list(zip(gemm.bounds, is_padded, strict=True))[-CHECKED_BOUNDS:]
        bounds = tuple(bound if needed else Bound.always(gemm.a.shape) for bound, needed in pairs if is_bounded)
        add_product(schedule, replace(gemm, bounds=bounds))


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
