"""What planning hands to each kernel: blocks of 64-bit words, with strides in bytes.

Planning fills a field with a number, a view, a routine or a nested tuple. The kernel sees a number or an address.
An "axes" field is a table: the rank, then from the innermost axis on, its size and each operand's stride.
"""

from enum import Enum
from typing import Any, NamedTuple, TypeAlias

from tapegraph.opcodes.primitives.formula import Formula

Word: TypeAlias = Any

# Limits that fix the sizes of arrays on a kernel's stack.
MAX_OPERANDS = 64
MAX_BLOCK_ROWS = 256
# The runs in one piece of a product's depth. A row's mask is one word, with a bit for each run.
MAX_RUNS = 63
# The most that one task's block of results may take.
BLOCK_BYTES = 64 * 1024
# The side of the square that is transposed in registers.
SQUARE = 8
# The longest row whose terms a row kernel keeps on its stack.
SAVED_COLUMNS = 4096
# The terms that a lane adds up before a second level takes over.
TERMS_PER_LANE = 64
# What the functions of the C library and the long polynomials cost, in ordinary terms.
HEAVY_TERMS = {"div": 8, "sqrt": 12, "exp": 20, "expm1": 40, "log": 30, "log1p": 40, "tanh": 30, "erf": 40} | (
    dict.fromkeys(("pow", "sin", "cos"), 600) | dict.fromkeys(("quotient", "gather"), 100)
)
# ZEROS stands for an address in the middle of ZEROS_BYTES of zeros, which padding is read from.
ZEROS, ZEROS_BYTES = "zeros", 4 << 20


class Access(Enum):
    """How an operand moves from one lane of a vector to the next."""

    SAME = 0
    NEXT = 1
    STRIDED = 2
    # Strided, but contiguous from row to row, so that whole squares can be transposed.
    ACROSS = 3


class Lanes(Enum):
    """What the lanes of a product's vectors run along."""

    # The right operand's columns, with one value of the left for all.
    COLUMNS = 0
    # The columns of both operands, as in a depthwise convolution.
    BOTH_COLUMNS = 1
    # The depth, for too few columns to fill a vector.
    DEPTH = 2


class Tile(NamedTuple):
    """The part of a product that stays in registers."""

    dtype: str
    lanes: int
    rows: int
    vectors: int
    # Whether the last vector is only partly used.
    ragged: bool
    along: Lanes
    # Whether rows have masks of the runs that lie inside an image.
    padded: bool = False
    # Whether its rows are neighbours in memory, and each step of the depth takes another cache line.
    transposed: bool = False
    # Whether every run is one step.
    single_steps: bool = False
    # With lanes along both operands: each lane sums over so many neighbouring lanes of the left, its group.
    group: int = 1
    # The cache lines of the next panel that each step prefetches. Few tiles must each take more of them.
    prefetches: int = 1
    # A formula to apply to the sums in their registers. Its operands are all matrices of the sums' type.
    epilogue: Formula | None = None


class Grid(NamedTuple):
    """Operands as rows and columns, and the routine that handles a rectangle of them.

    ``body(addresses, layout, rows, columns, block, pitch)`` finds a core's results in ``block``.
    """

    sweep: Word
    body: Word
    operands: int
    addresses: Word
    row_axes: Word
    # Each operand's stride from row to row, then from column to column, then the constants.
    layout: Word


class Blocks(NamedTuple):
    """A task is one block of a rectangle, for one part of the depth."""

    rows: int
    columns: int
    block_rows: int
    block_columns: int
    row_blocks: int
    column_blocks: int
    # Whether consecutive tasks, which tend to stay on one thread, share their columns instead of their rows.
    by_columns: int


class MapArguments(NamedTuple):
    grid: Word
    blocks: Word


class ReduceArguments(NamedTuple):
    """``source.body(addresses, layout, columns, run, block)`` combines a run of the depth into ``block``."""

    source: Word
    depth_axes: Word
    depth: int
    parts: int
    longest_run: int
    identity: int
    itemsize: int
    blocks: Word
    epilogue: Word


class Tiling(NamedTuple):
    """The routines for a whole tile, and for the smaller ones at the last rows and columns."""

    whole: Word
    last_columns: Word
    last_rows: Word
    corner: Word
    rows: int
    columns: int
    itemsize: int
    # The right operand's stride from column to column, or from one member of a group to the next.
    column_stride: int


class Padding(NamedTuple):
    """The image's size. Along the depth's innermost axis, ``first`` to ``end`` never cross its edge."""

    height: int
    width: int
    first: int
    end: int
    zeros: Word


class Depth(NamedTuple):
    """A piece of a product's depth. Its runs follow it in memory."""

    left_step: int
    right_step: int
    runs: int
    zeros: int


class Run(NamedTuple):
    """A stretch of the depth with constant strides: where it starts in both operands and in the image."""

    left: int
    right: int
    image_row: int
    image_column: int
    length: int


class ProductArguments(NamedTuple):
    """A product's axes tables have four operands: left, right, and the row and the column of a padded image."""

    origins: Word
    batch_axes: Word
    batches: int
    row_axes: Word
    depth_axes: Word
    depth: int
    parts: int
    block_depth: int
    # Each operand's stride from one panel, which is a tile's width of columns, to the next.
    left_panel_stride: int
    right_panel_stride: int
    padding: Word
    tiling: Word
    blocks: Word
    # With no epilogue to apply, the tiles may be stored straight into this matrix.
    results: Word
    results_pitch: int
    epilogue: Word
    tiles_apply_epilogue: int


class TiledImage(NamedTuple):
    """A channels-last image as Winograd's tiles meet it. Cells outside it are zero."""

    address: Word
    image_stride: int
    # Each slice of a volume counts as an image.
    slices: int
    slice_stride: int
    row_stride: int
    column_stride: int
    height: int
    width: int
    rows_before: int
    columns_before: int
    # The cells along a tile's side, and the routine that transforms them.
    side: int
    transform: Word


class TileGrid(NamedTuple):
    """Tiles of ``step`` outputs a side. A dilated convolution is one plain convolution for each phase."""

    step: int
    down: int
    across: int
    row_dilation: int
    column_dilation: int


class Planes(NamedTuple):
    """One matrix for each cell of a transformed tile, in a thread's own scratch memory."""

    offset: int
    plane_stride: int
    pitch: int


class WinogradArguments(NamedTuple):
    """The rows of ``blocks`` are tiles, and its columns are filters."""

    scratch: Word
    scratch_stride: int
    grid: Word
    image: Word
    channels: int
    inputs: Word
    filters: Word
    filter_plane_stride: int
    products: Word
    untransform: Word
    height: int
    width: int
    tiling: Word
    blocks: Word
    epilogue: Word


class WinogradWeightArguments(NamedTuple):
    """The rows of ``blocks`` are channels, and its columns are filters."""

    scratch: Word
    scratch_stride: int
    grid: Word
    image: Word
    gradient: Word
    tiles: int
    parts: int
    block_tiles: int
    inputs: Word
    gradients: Word
    products: Word
    untransform: Word
    tiling: Word
    blocks: Word
    # (part, channel, tap row, tap column, filter)
    results: Word
    results_pitch: int


class Factors(NamedTuple):
    """One of attention's products. Its result lies at an offset in the thread's scratch memory, as its left may."""

    multiply: Word
    tiling: Word
    origins: Word
    batch_axes: Word
    left_in_scratch: int
    # How far each operand moves from one query to the next, unless it only holds the block's own.
    left_query_stride: int
    right_query_stride: int
    left_row_stride: int
    left_step: int
    right_step: int
    panel_stride: int
    block_rows: int
    block_depth: int
    # Whether a word holds two terms of the sum.
    in_pairs: int
    result: int
    pitch: int


class Scores(NamedTuple):
    """How attention's queries are cut into blocks, and the row kernel that a block's scores go through."""

    scratch: Word
    scratch_stride: int
    queries: int
    keys: int
    block_queries: int
    blocks: int
    # A table with the address of the first query's reach, or 0 if every query sees all keys.
    reach: Word
    reach_axes: Word
    # Keys are skipped in such multiples, so that the products need no other tiles.
    key_multiple: int
    column_multiple: int
    grid: Word
    # A bit for each of the grid's operands whose address is an offset in the scratch memory.
    in_scratch: int
    # The part of the scratch memory that holds bfloat16. It is cleared for a block with a cell that lacks a partner.
    rounded: int
    rounded_bytes: int


class AttentionArguments(NamedTuple):
    scores: Word
    products: Word
    mixture: Word
    key_features: int
    value_features: int
    output: Word


class AttentionGradientArguments(NamedTuple):
    scores: Word
    batches: int
    parts: int
    key_features: int
    value_features: int
    products: Word
    dweights: Word
    # With bfloat16, a grid in the scratch memory that pairs each query's weights and slopes with the next one's.
    pairing: Word
    query_sums: Word
    key_sums: Word
    value_sums: Word
    dquery: Word
    dkey: Word
    dvalue: Word


class TableRow(NamedTuple):
    """One step, as the thread pool sees it. Threads claim its tasks a chunk at a time."""

    routine: Word
    arguments: Word
    tasks: int
    chunks: int
    threads: int


# The thread pool's shared words, as byte offsets. Those that different threads write lie on different cache lines.
POOL_THREADS, POOL_BUSY, POOL_ROW, POOL_FINISHED, POOL_QUEUES, QUEUE_PITCH = 0, 8, 128, 256, 384, 128
