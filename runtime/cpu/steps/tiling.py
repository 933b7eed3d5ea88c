"""Chooses the register tile of a product."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from tapegraph.opcodes.dtypes import DType
from tapegraph.opcodes.sizes import ceil_div
from tapegraph.runtime.cpu.arguments import Lanes, Tile, Tiling
from tapegraph.runtime.cpu.calls import Routine
from tapegraph.runtime.cpu.machine import CACHE_LINE, Machine, narrowed

# A tile's rows are limited, as each one's address takes an integer register.
MAX_TILE_ROWS = 8
MAX_TILE_VECTORS = 4
# A number of rows that tiles of every height divide.
_WHOLE_TILES = math.lcm(*range(1, MAX_TILE_ROWS + 1))


class TileChoice(NamedTuple):
    tile: Tile
    # The cycles of one step along the depth, for all rows and columns.
    cycles: float

    @property
    def columns(self) -> int:
        return self.tile.vectors * _columns_per_vector(self.tile.along, self.tile.lanes)


def _columns_per_vector(along: Lanes, lanes: int) -> int:
    return 1 if along is Lanes.DEPTH else lanes


def _step_cycles(rows: int, vectors: int, along: Lanes) -> float:
    """One step of a tile, at two multiply-adds or two loads a cycle, and a latency of four cycles."""
    # A whole vector of the left operand is seldom aligned or in the nearest cache, so it counts as several loads.
    loads = vectors + rows * (3 * vectors if along is Lanes.BOTH_COLUMNS else 1)
    return max(rows * vectors / 2, loads / 2, 4) + loads / 8 + 0.5 if rows and vectors else 0


@lru_cache(maxsize=1024)
def choose_tile(
    machine: Machine,
    dtype: DType,
    rows: int,
    columns: int,
    along: Lanes = Lanes.COLUMNS,
    same_width: bool = False,
    rows_divide: int = _WHOLE_TILES,
) -> TileChoice:
    """With ``same_width``, the tile is as wide for any number of rows, so that all of them read the same panels.

    Its height divides ``rows_divide``.
    """
    lanes = machine.lanes(dtype) if along is Lanes.DEPTH else narrowed(machine.lanes(dtype), columns)
    total_vectors = ceil_div(columns, _columns_per_vector(along, lanes))
    widths: Sequence[int] = range(min(MAX_TILE_VECTORS, total_vectors), 0, -1)
    if same_width:
        widths = _best_shape(machine.registers, _WHOLE_TILES, total_vectors, along, widths, rows_divide)[2:]
    cycles, height, vectors = _best_shape(machine.registers, rows, total_vectors, along, widths, rows_divide)
    return TileChoice(Tile(dtype.name, lanes, height, vectors, False, along), cycles)


def _best_shape(
    registers: int, rows: int, total_vectors: int, along: Lanes, widths: Sequence[int], rows_divide: int
) -> tuple[float, int, int]:
    shapes = []
    for vectors in widths:
        # Besides the sums, registers must hold a row of the right operand, a value of the left, and a mask.
        tallest = min(MAX_TILE_ROWS, rows, (registers - vectors - 2) // vectors)
        for height in [each for each in range(tallest, 0, -1) if not rows_divide % each][:3]:
            cycles = sum(
                down * across * _step_cycles(tile_rows, tile_vectors, along)
                for down, tile_rows in ((rows // height, height), (1, rows % height))
                for across, tile_vectors in ((total_vectors // vectors, vectors), (1, total_vectors % vectors))
            )
            shapes.append((cycles, height, vectors))
    return min(shapes, key=lambda shape: shape[0])


def tiling_of(choice: TileChoice, dtype: DType, rows: int, columns: int, column_stride: int = 1) -> Tiling:
    """The routines for a product whose blocks are whole tiles, except at its last rows and columns."""
    tile, width = choice.tile, choice.columns
    per_vector = width // tile.vectors

    def routine(height: int, used: int) -> Routine | int:
        shape = tile._replace(rows=height, vectors=ceil_div(used, per_vector), ragged=used % per_vector > 0)
        if height == tile.rows and tile.along is Lanes.COLUMNS:
            shape = shape._replace(prefetches=ceil_div(used * dtype.itemsize, CACHE_LINE * max(1, rows // height)))
        return Routine("vector.tiles.multiply", (shape,)) if height and used else 0

    whole, spare = width if columns >= width else 0, columns % width
    return Tiling(
        whole=routine(tile.rows, whole),
        last_columns=routine(tile.rows, spare),
        last_rows=routine(rows % tile.rows, whole),
        corner=routine(rows % tile.rows, spare),
        rows=tile.rows,
        columns=width,
        itemsize=dtype.itemsize,
        column_stride=column_stride * dtype.itemsize,
    )
