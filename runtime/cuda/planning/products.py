"""Plans contractions: as tiled matrix products, as direct sums where nothing is reused, or for cuBLAS.

Each axis is given a role (batch, row, column or depth) by which operands move along it. If that makes too few tiles to
fill the GPU, the depth is split among blocks (split-K), and a reduction adds their parts in a fixed order.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tapegraph.opcodes.dtypes import FLOAT32, DType
from tapegraph.opcodes.primitives.formula import Map, flatten, storing
from tapegraph.opcodes.primitives.nodes import Reduce, ReduceOp
from tapegraph.opcodes.primitives.view import View, allocate
from tapegraph.opcodes.sizes import ceil_div
from tapegraph.runtime.cuda.planning.arguments import (
    Arguments,
    by_stride,
    formula_arguments,
    require_indexable,
    walk_along,
)
from tapegraph.runtime.cuda.planning.reductions import reduce_launches
from tapegraph.runtime.cuda.planning.steps import Launch, LibraryProduct, Matrix, Step, map_launches
from tapegraph.runtime.cuda.specs import (
    LARGE_BFLOAT16_TILE,
    LARGE_TILE,
    NARROW_TILE,
    PRODUCT_BLOCKS,
    SMALL_BFLOAT16_TILE,
    SMALL_TILE,
    VEC4,
    KernelTemplate,
    Rounding,
    Tile,
)
from tapegraph.runtime.implicit_gemm import Bound, Gemm

# Multiply-adds from which a product gets the large tile; a convolution needs only a share of them for each image.
LARGE_WORK = 2**26
LARGE_WORK_PER_IMAGE = 2**22
# Multiply-adds from which a plain matrix product goes to cuBLAS.
LIBRARY_WORK = 2**27
# A batch of matrices that are no larger than this would leave its tiles all but empty.
MAX_DIRECT_CELLS = 32
# A block sums at least this many terms, and a sum is split only if it has several such parts.
SPLIT_DEPTH = 128
MIN_SPLITS = 8
# With more bytes of operands for each result, an epilogue has no registers beside a tile's sums, and runs after them.
MAX_EPILOGUE_BYTES = 96
# Splits are chosen for this many multiprocessors, an H100's, on every GPU, so that all add in the same order.
MULTIPROCESSORS = 132
# Starting a block, and storing and adding its part, take about as long as this many terms.
BLOCK_OVERHEAD = 64


@dataclass(frozen=True)
class Contraction(Gemm):
    """A product, with what bears on the choice of its kernels."""

    name: str = "matmul"
    commands: tuple[int, ...] = ()
    # A convolution's batch size. Its kernels are chosen for one image, so that they suit every batch size.
    images: int | None = None
    always_split: bool = False


class Roles(NamedTuple):
    """The axes of a contraction as those of a batched matrix product, each from outermost to innermost."""

    batch: list[int]
    rows: list[int]
    columns: list[int]
    depth: list[int]

    def sizes(self, view: View) -> list[int]:
        return [math.prod(view.shape[axis] for axis in axes) for axes in self]


def product_steps(product: Contraction, rounding: Rounding) -> Sequence[Step]:
    product = _oriented(product)
    roles = _roles(product)
    batch, rows, columns, depth = roles.sizes(product.a)
    mostly_empty = min(rows, columns) == 1 or (not product.bounds and rows * columns <= MAX_DIRECT_CELLS)
    if rows == columns == 1 or (batch > 1 and mostly_empty):
        return reduce_launches(product.as_reduction(), product.epilogue, product.commands, "dot", product.bounds)
    if not product.bounds and batch * rows * columns * depth >= LIBRARY_WORK:
        return _library_steps(product, roles, rounding) or tiled_launches(product, roles, rounding)
    return tiled_launches(product, roles, rounding)


def _oriented(product: Contraction) -> Contraction:
    """Swap the operands if that puts the output's innermost axis among ``b``'s, so that results are contiguous."""
    output = product.epilogue.outputs[0]
    inner = by_stride(output, range(output.rank))[-1:]
    if not product.bounds and any(product.a.strides[axis] and not product.b.strides[axis] for axis in inner):
        return replace(product, a=product.b, b=product.a)
    return product


def _roles(product: Contraction) -> Roles:
    a, b, epilogue = product.a, product.b, product.epilogue
    left = [a, *(bound.coordinate for bound in product.bounds)]
    kept = [axis for axis, size in enumerate(epilogue.shape) if size > 1]
    rows = [axis for axis in kept if not b.strides[axis]]
    batch = [axis for axis in kept if axis not in rows and any(view.strides[axis] for view in left)]
    columns = by_stride(epilogue.outputs[0], [axis for axis in kept if axis not in (*rows, *batch)])
    # The epilogue takes the columns in vec4s, so they must make one axis.
    while len(walk_along([b, *epilogue.views], columns)) > 1:
        batch.append(columns.pop(0))
    return Roles(batch, by_stride(a, rows), columns, by_stride(a, range(len(epilogue.shape), a.rank)))


def _tile(product: Contraction, roles: Roles, rounding: Rounding) -> Tile:
    _, rows, columns, _ = sizes = roles.sizes(product.a)
    work = math.prod(sizes)
    if product.images:
        large = work >= LARGE_WORK_PER_IMAGE * product.images
    else:
        large = work >= LARGE_WORK and rows > SMALL_TILE.rows * 2
    is_wide = columns > NARROW_TILE.columns
    if rounding is Rounding.BFLOAT16:
        return LARGE_BFLOAT16_TILE if large and is_wide else SMALL_BFLOAT16_TILE
    if not large or product.a.dtype != FLOAT32:
        return SMALL_TILE
    return (LARGE_TILE if is_wide else NARROW_TILE)._replace(rounding=rounding)


def tiled_launches(product: Contraction, roles: Roles, rounding: Rounding) -> list[Launch]:
    """A long sum with few results is split among blocks, and a reduction adds the parts in a fixed order."""
    batch, rows, columns, depth = roles.sizes(product.a)
    tile, epilogue, dtype = _tile(product, roles, rounding), product.epilogue, product.a.dtype
    blocks = require_indexable(batch * ceil_div(rows, tile.rows) * ceil_div(columns, tile.columns))
    splits = _best_splits(blocks, depth)
    would_spill = len(epilogue.views) * dtype.itemsize > MAX_EPILOGUE_BYTES
    in_two = product.always_split or would_spill or (splits > 1 and depth >= MIN_SPLITS * SPLIT_DEPTH)
    span = ceil_div(depth, (splits if in_two else 1) * tile.step) * tile.step
    splits, rank = ceil_div(depth, span), len(epilogue.shape)

    outer, finish = [*roles.batch, *roles.rows], list[Launch]()
    if in_two:
        epilogue, finish = summed_in_parts(product, splits, [*outer, *roles.columns])
        outer = [rank, *outer]
    views = epilogue.views
    results = formula_arguments(epilogue, [walk_along(views, outer) + walk_along(views, roles.columns)], vec4_walk=0)
    a = operand_arguments(product.a, product.bounds, [*roles.batch, *roles.rows], roles.depth)
    b = operand_arguments(product.b, (), [*roles.batch, *roles.columns], roles.depth)
    launch = Launch(
        product.name + tile.rounding,
        product.commands,
        [product.a.buffer, product.b.buffer, *epilogue.reads],
        epilogue.writes,
        KernelTemplate("product", dtype, tile),
        (blocks, splits),
        (
            product.a.buffer,
            *(*_access(a, rows), *(bound.limit for bound in a.bounds)),
            product.b.buffer,
            *_access(b, columns),
            *(batch, rows, columns, depth, span),
        ),
        (a, b, results),
        blocks * splits * tile.rows * tile.columns * span,
    )
    return [launch, *finish]


def summed_in_parts(product: Contraction, splits: int, order: Sequence[int]) -> tuple[Map, list[Launch]]:
    """An epilogue that stores the parts of each sum along a new last axis, and the launches that add them up."""
    shape, rank = product.epilogue.shape, len(product.epilogue.shape)
    parts = allocate((*shape, splits), product.a.dtype, [rank, *order, *(i for i in range(rank) if i not in order)])
    total = Reduce(ReduceOp.SUM, flatten([parts], parts.shape))
    return storing(parts), reduce_launches(total, product.epilogue, product.commands, f"{product.name}_sum")


def _best_splits(blocks: int, depth: int) -> int:
    """Into how many parts to split the depth. A product takes as long as its busiest multiprocessor."""

    def duration(splits: int) -> float:
        return max(ceil_div(blocks * splits, MULTIPROCESSORS), PRODUCT_BLOCKS) * (depth / splits + BLOCK_OVERHEAD)

    most = min(2 * PRODUCT_BLOCKS * MULTIPROCESSORS // blocks, depth // SPLIT_DEPTH)
    return min(range(1, most + 1), key=duration, default=1)


def operand_arguments(view: View, bounds: tuple[Bound, ...], outer: Sequence[int], depth: Sequence[int]) -> Arguments:
    """For ``locate`` and ``advance``, which give an offset and two coordinates."""
    bounds = bounds or (Bound.always(view.shape),) * 2
    cursors = [view, *(bound.coordinate for bound in bounds)]
    return Arguments((view,), (walk_along(cursors, outer), walk_along(cursors, depth)), bounds=bounds)


def _access(operand: Arguments, extent: int) -> tuple[bool, bool]:
    """Whether threads fetch vec4s along the depth rather than across it, and whether each takes one load."""
    across, along = (abs(walk[-1].strides[0]) or math.inf for walk in operand.walks)
    walk = int(along <= across)
    whole_vec4s = operand.walks[walk][-1].size % VEC4 == 0 and (walk == 1 or extent % VEC4 == 0)
    return bool(walk), whole_vec4s and operand.is_vector(0, walk)


def _library_steps(product: Contraction, roles: Roles, rounding: Rounding) -> list[Step]:
    """The steps with cuBLAS, or none unless the operands are plain matrices. An epilogue becomes a separate map."""
    a = _matrix(product.a, roles.batch, roles.rows, roles.depth)
    b = _matrix(product.b, roles.batch, roles.depth, roles.columns)
    if a is None or b is None:
        return []
    epilogue, output = product.epilogue, product.epilogue.outputs[0]
    c, finish = _matrix(output, roles.batch, roles.rows, roles.columns), []
    if c is None or c.transposed or epilogue.formula != storing(output).formula:
        order = [*roles.batch, *roles.rows, *roles.columns]
        output = allocate(epilogue.shape, product.a.dtype, order + [i for i in range(output.rank) if i not in order])
        c = _matrix(output, roles.batch, roles.rows, roles.columns)
        finish = list(map_launches(epilogue.with_core(output), product.commands))
    assert c is not None
    fallback = tiled_launches(replace(product, epilogue=storing(output)), roles, rounding)
    batch, rows, columns, depth = roles.sizes(product.a)
    return [LibraryProduct(a, b, c, batch, rows, columns, depth, rounding, fallback), *finish]


def sample_product(dtype: DType, a_transposed: bool, b_transposed: bool, rounding: Rounding) -> LibraryProduct:
    """A small product whose sizes all differ, to try cuBLAS on."""
    shape = batch, rows, columns, depth = 2, 24, 40, 56
    a = allocate((batch, rows, 1, depth), dtype, (0, 2, 3, 1) if a_transposed else None).broadcast(shape)
    b = allocate((batch, 1, columns, depth), dtype, None if b_transposed else (0, 1, 3, 2)).broadcast(shape)
    product = Contraction(a, b, storing(allocate(shape[:3], dtype)))
    (step,) = _library_steps(product, _roles(product), rounding)
    assert isinstance(step, LibraryProduct)
    return step


def _matrix(view: View, *groups: Sequence[int]) -> Matrix | None:
    walks = [walk_along([view], axes) for axes in groups]
    if any(len(walk) > 1 or walk[0].strides[0] < 0 for walk in walks):
        return None
    (_, (batch_stride,)), (rows, (down,)), (columns, (across,)) = (walk[0] for walk in walks)
    if (across == 1 or columns == 1) and (down >= columns or rows == 1):
        return Matrix(view, False, max(down, columns), batch_stride)
    if (down == 1 or rows == 1) and across >= rows:
        return Matrix(view, True, across, batch_stride)
    return None
