"""The Numba kernel for every tiled product: matrix products, and a convolution's three passes.

A block computes one tile of the result, with its sums in registers. It stages both operands' tiles in shared memory,
double-buffered, so that one step loads while the last one multiplies. For tensor cores they are rounded on the way,
and in bfloat16 two neighbours along the depth share a cell.

An operand's element lies at the sum of an offset for its row (or column) and one for its depth. A block keeps
both in tables, beside two coordinates whose sums say whether the element exists, so one loop serves any layout.
"""

from collections.abc import Callable
from typing import Any

from numpy import int32, uint32

from tapegraph.runtime.cuda.codegen.intrinsics import (
    Pointer,
    Vec4,
    advance,
    apply_epilogue,
    cuda,
    divmod32,
    in_register,
    inline,
    load_vec4,
    locate,
    mma_bfloat16,
    mma_tf32,
    pair_bfloat16,
    pointer,
    round_tf32,
    store_vec4,
)
from tapegraph.runtime.cuda.specs import PRODUCT_THREADS as THREADS
from tapegraph.runtime.cuda.specs import VEC4, WARP, Rounding, Tile

# Marks a missing entry. Any sum with it stays negative and fits int32.
OUTSIDE = -(2**30)


@inline
def _set_entry(table: Pointer, entry: int, place: Any, exists: bool) -> None:
    store_vec4(table, entry * VEC4, (place[0], place[1] if exists else int32(OUTSIDE), place[2], int32(0)))


@inline
def _find(outer: Pointer, deep: Pointer, position: int, entry: int, height: int, width: int) -> tuple[Any, Any]:
    first, second = load_vec4(outer, position * VEC4), load_vec4(deep, entry * VEC4)
    inside = (uint32(first[1] + second[1]) < uint32(height)) & (uint32(first[2] + second[2]) < uint32(width))
    return int32(first[0] + second[0]), inside


def _pitch(extent: int, tile: Tile) -> int:
    """A shared tile's row length, padded so that the vec4s of a warp, stored along the depth, fall in 32 banks."""
    return extent + WARP * VEC4 // tile.step


# What a cell of shared memory holds, given its first and its last term.
_CELLS: dict[Rounding, Callable[[Any, Any], Any]] = {
    Rounding.NONE: inline(lambda first, last: first),
    Rounding.TF32: inline(lambda first, last: round_tf32(first)),
    Rounding.BFLOAT16: pair_bfloat16,
}


def _make_loader(extent: int, tile: Tile, element: Any) -> tuple[Callable[..., Any], ...]:
    """``fetch`` loads a thread's share of an operand's tile, and ``store_tile`` puts it in shared memory.

    ``first_vec4`` says where that share begins. The rest is at constant offsets, so the loop computes no places.
    """
    share, pitch, zero = extent * tile.step // VEC4 // THREADS, _pitch(extent, tile), element(0)
    deep_vec4s, wide_vec4s = tile.step // VEC4, extent // VEC4
    positions_apart, levels_apart = THREADS // deep_vec4s, THREADS // wide_vec4s
    terms, cell_of = tile.terms_per_cell, _CELLS[tile.rounding]
    vec4_cells, last = VEC4 // terms, terms - 1

    @inline
    def first_vec4(along_depth: int) -> tuple[Any, Any, Any]:
        thread = uint32(cuda.threadIdx.x)
        position = thread // deep_vec4s if along_depth else thread % wide_vec4s * VEC4
        level = thread % deep_vec4s * vec4_cells if along_depth else thread // wide_vec4s
        # The order of a sum's terms is free, and this one spreads a vec4's neighbours over the banks.
        return (
            in_register(position),
            in_register(level * terms),
            in_register((level % vec4_cells * deep_vec4s + level // vec4_cells) * pitch + position),
        )

    @inline
    def place(position: int, level: int, iteration: int, down: int) -> tuple[int, int]:
        """Across the depth, a thread takes all the terms of a cell, in successive iterations."""
        deeper = iteration // terms * terms * levels_apart + iteration % terms
        return position + iteration * positions_apart * down, level + deeper * (1 - down)

    @inline
    def fetch_along(held: Pointer, operand: Any, outer: Pointer, deep: Pointer, entry: int, down: int) -> None:
        source, _, vector, height, width, (position, level, _) = operand
        across = 1 - down
        if vector:
            for iteration in range(share):
                where = place(position, entry + level, iteration, down)
                at, inside = _find(outer, deep, where[0], where[1], height, width)
                vec4 = load_vec4(source, at) if inside else (zero, zero, zero, zero)
                held[iteration, 0], held[iteration, 1], held[iteration, 2], held[iteration, 3] = vec4
        else:
            for iteration in range(share):
                where = place(position, entry + level, iteration, down)
                for lane in range(VEC4):
                    at, inside = _find(outer, deep, where[0] + lane * across, where[1] + lane * down, height, width)
                    held[iteration, lane] = source[at] if inside else zero

    @inline
    def fetch(held: Pointer, operand: Any, outer: Pointer, deep: Pointer, entry: int) -> None:
        if operand[1]:
            fetch_along(held, operand, outer, deep, entry, 1)
        else:
            fetch_along(held, operand, outer, deep, entry, 0)

    @inline
    def store_tile(held: Pointer, operand: Any, tiles: Pointer, start: int) -> None:
        _, along_depth, _, _, _, (_, _, cell) = operand
        if along_depth:
            for iteration in range(share):
                for part in range(vec4_cells):
                    value = cell_of(held[iteration, part * terms], held[iteration, part * terms + last])
                    tiles[start + cell + iteration * positions_apart + part * deep_vec4s * pitch] = value
        else:
            for part in range(share // terms):
                x, y = _vec4(held, part * terms), _vec4(held, part * terms + last)
                vec4 = cell_of(x[0], y[0]), cell_of(x[1], y[1]), cell_of(x[2], y[2]), cell_of(x[3], y[3])
                store_vec4(tiles, start + cell + part * (levels_apart // vec4_cells) * pitch, vec4)

    return first_vec4, fetch, store_tile


def _make_plain_core(tile: Tile) -> tuple[Callable[..., None], Callable[..., None]]:
    """Threads form a grid of 16 by 8. Each has adjacent rows, and vec4s of columns that lie 32 apart."""
    step, height, vec4s = tile.step, tile.rows // 16, tile.columns // 32
    a_pitch, b_pitch, result_pitch = _pitch(tile.rows, tile), _pitch(tile.columns, tile), tile.columns + VEC4

    @inline
    def add_level(sums: Pointer, tiles: Pointer, a_at: int, b_at: int) -> None:
        for j in range(vec4s):
            b = load_vec4(tiles, b_at + j * 32)
            for i in range(height):
                a, cell = tiles[a_at + i], i * vec4s + j
                sums[cell, 0] += a * b[0]
                sums[cell, 1] += a * b[1]
                sums[cell, 2] += a * b[2]
                sums[cell, 3] += a * b[3]

    @inline
    def multiply(sums: Pointer, tiles: Pointer, a_start: int, b_start: int) -> None:
        a_at, b_at = a_start + (cuda.threadIdx.x >> 3) * height, b_start + (cuda.threadIdx.x & 7) * VEC4
        level = 0
        # Unrolled by hand, so that one level loads while another multiplies. The compiler cannot count a ``range``.
        while level < step:
            add_level(sums, tiles, a_at + level * a_pitch, b_at + level * b_pitch)
            add_level(sums, tiles, a_at + (level + 1) * a_pitch, b_at + (level + 1) * b_pitch)
            add_level(sums, tiles, a_at + (level + 2) * a_pitch, b_at + (level + 2) * b_pitch)
            add_level(sums, tiles, a_at + (level + 3) * a_pitch, b_at + (level + 3) * b_pitch)
            level += 4

    @inline
    def store_sums(sums: Pointer, results: Pointer) -> None:
        at = (cuda.threadIdx.x >> 3) * height * result_pitch + (cuda.threadIdx.x & 7) * VEC4
        for i in range(height):
            for j in range(vec4s):
                store_vec4(results, at + i * result_pitch + j * 32, _vec4(sums, i * vec4s + j))

    return multiply, store_sums


def _make_tensor_core(tile: Tile) -> tuple[Callable[..., None], Callable[..., None]]:
    """Each warp has a band of rows, or in a small tile half of one, as fragments of 16 by 8."""
    band = max(16, tile.rows * WARP // THREADS)
    band_warps = band * THREADS // WARP // tile.rows
    levels, down, across = tile.step // tile.terms_per_cell, band // 16, tile.columns // band_warps // 8
    # The distance between the levels of a group's members, and between a member's two: a warp's loads hit 32 banks.
    mma, spread, second = (mma_tf32, 1, 4) if tile.rounding is Rounding.TF32 else (mma_bfloat16, 2, 1)
    a_pitch, b_pitch, result_pitch = _pitch(tile.rows, tile), _pitch(tile.columns, tile), tile.columns + VEC4

    @inline
    def lane_place() -> tuple[Any, Any, Any, Any]:
        """The warp's first row and column, and the lane's group and its place in that."""
        warp, lane = uint32(cuda.threadIdx.x) >> 5, cuda.threadIdx.x & 31
        return int32(warp // band_warps) * band, int32(warp % band_warps) * across * 8, lane >> 2, lane & 3

    @inline
    def multiply(sums: Pointer, tiles: Pointer, a_start: int, b_start: int) -> None:
        row, column, group, member = lane_place()
        for level in range(0, levels, 8):
            for i in range(down):
                at = a_start + (level + member * spread) * a_pitch + row + i * 16 + group
                a = tiles[at], tiles[at + 8], tiles[at + second * a_pitch], tiles[at + second * a_pitch + 8]
                for j in range(across):
                    at, cell = b_start + (level + member * spread) * b_pitch + column + j * 8 + group, i * across + j
                    vec4 = mma(a, (tiles[at], tiles[at + second * b_pitch]), _vec4(sums, cell))
                    sums[cell, 0], sums[cell, 1], sums[cell, 2], sums[cell, 3] = vec4

    @inline
    def store_sums(sums: Pointer, results: Pointer) -> None:
        row, column, group, member = lane_place()
        for i in range(down):
            for j in range(across):
                top = (row + i * 16 + group) * result_pitch + column + j * 8 + member * 2
                bottom = top + 8 * result_pitch
                results[top], results[top + 1], results[bottom], results[bottom + 1] = _vec4(sums, i * across + j)

    return multiply, store_sums


@inline
def _vec4(sums: Pointer, cell: int) -> Vec4:
    return sums[cell, 0], sums[cell, 1], sums[cell, 2], sums[cell, 3]


def make_product(tile: Tile, element: Any) -> Callable[..., None]:
    tile_rows, tile_columns, step, _ = tile
    first_vec4_a, fetch_a, store_tile_a = _make_loader(tile_rows, tile, element)
    first_vec4_b, fetch_b, store_tile_b = _make_loader(tile_columns, tile, element)
    multiply, store_sums = (_make_tensor_core if tile.rounding else _make_plain_core)(tile)
    b_start = step // tile.terms_per_cell * _pitch(tile_rows, tile)
    stage = b_start + step // tile.terms_per_cell * _pitch(tile_columns, tile)
    result_pitch, row_vec4s = tile_columns + VEC4, tile_columns // VEC4
    tile_cells, zero = max(2 * stage, tile_rows * result_pitch), element(0)
    row_cells, column_cells, deep_cells = tile_rows * VEC4, tile_columns * VEC4, THREADS * VEC4
    a_share, b_share, sum_vec4s = (
        cells // VEC4 // THREADS for cells in (tile_rows * step, tile_columns * step, tile_rows * tile_columns)
    )

    def product(
        a: Pointer,
        a_along_depth: int,
        a_vector: int,
        height: int,
        width: int,
        b: Pointer,
        b_along_depth: int,
        b_vector: int,
        batch: int,
        rows: int,
        columns: int,
        depth: int,
        span: int,
    ) -> None:
        """Each row of the grid sums ``span`` of the depth. One step's tiles load while the last step's multiply."""
        tiles = pointer(cuda.shared.array(tile_cells, element, alignment=16))
        a_outer = pointer(cuda.shared.array(row_cells, int32, alignment=16))
        b_outer = pointer(cuda.shared.array(column_cells, int32, alignment=16))
        a_deep = pointer(cuda.shared.array(deep_cells, int32, alignment=16))
        b_deep = pointer(cuda.shared.array(deep_cells, int32, alignment=16))
        a_held, b_held = cuda.local.array((a_share, VEC4), element), cuda.local.array((b_share, VEC4), element)
        sums = cuda.local.array((sum_vec4s, VEC4), element)
        for cell in range(sum_vec4s):
            sums[cell, 0], sums[cell, 1], sums[cell, 2], sums[cell, 3] = zero, zero, zero, zero

        thread = cuda.threadIdx.x
        rest, column_tile = divmod32(cuda.blockIdx.x, uint32(columns - 1) // tile_columns + 1)
        matrix, row_tile = divmod32(rest, uint32(rows - 1) // tile_rows + 1)
        top, left = row_tile * tile_rows, column_tile * tile_columns
        if thread < tile_rows:
            _set_entry(a_outer, thread, locate(0, matrix * rows + top + thread), top + thread < rows)
        if thread < tile_columns:
            _set_entry(b_outer, thread, locate(1, matrix * columns + left + thread), left + thread < columns)

        a_operand = a, a_along_depth, a_vector, height, width, first_vec4_a(a_along_depth)
        b_operand = b, b_along_depth, b_vector, 1, 1, first_vec4_b(b_along_depth)
        begin = cuda.blockIdx.y * span
        length = int32(min(span, depth - begin))
        done = int32(-step)
        while done < length:
            ahead = int32(done + step)
            entry = ahead & (THREADS - 1)
            if (entry == 0) & (ahead < length):
                _set_entry(a_deep, thread, advance(0, begin + ahead + thread), ahead + thread < length)
                _set_entry(b_deep, thread, advance(1, begin + ahead + thread), ahead + thread < length)
                cuda.syncthreads()
            if ahead < length:
                fetch_a(a_held, a_operand, a_outer, a_deep, entry)
                fetch_b(b_held, b_operand, b_outer, b_deep, entry)
            there = stage if ahead & step else 0
            if done >= 0:
                multiply(sums, tiles, stage - there, stage - there + b_start)
            if ahead < length:
                store_tile_a(a_held, a_operand, tiles, there)
                store_tile_b(b_held, b_operand, tiles, there + b_start)
            cuda.syncthreads()
            done = ahead

        # Through shared memory, so that one copy of the epilogue serves all vec4s, with neighbours side by side.
        store_sums(sums, tiles)
        cuda.syncthreads()
        row, column = thread // row_vec4s, thread % row_vec4s * VEC4
        first_row, vec4s = (cuda.blockIdx.y * batch + matrix) * rows + top, (columns + VEC4 - 1) // VEC4
        while (row < min(tile_rows, rows - top)) & (left + column < columns):
            index = (first_row + row) * vec4s + (left + column) // VEC4
            apply_epilogue(2, index, load_vec4(tiles, row * result_pitch + column))
            row += cuda.blockDim.x // row_vec4s  # With a constant, the compiler would unroll the epilogue.

    return product
