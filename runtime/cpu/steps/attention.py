"""Attention in memory that is linear in the length.

A task multiplies a block of queries by all the keys that they can see, runs a row kernel on those scores, and
multiplies them by the values. The scores never leave the thread's scratch memory. The backward pass
computes them again.
"""

import math
from collections.abc import Sequence

from tapegraph.opcodes.dtypes import BFLOAT16, BFLOAT16_PAIR, DType
from tapegraph.opcodes.primitives.attention import Attention, AttentionGradient, AttentionPass, finite_top, share_of
from tapegraph.opcodes.primitives.expr import CoreResult, Expr, exp
from tapegraph.opcodes.primitives.formula import flatten, storing
from tapegraph.opcodes.primitives.nodes import Composite, ReduceOp, over_row
from tapegraph.opcodes.primitives.view import Axis, View, allocate
from tapegraph.opcodes.sizes import ceil_div, round_up
from tapegraph.runtime.cpu.arguments import (
    MAX_BLOCK_ROWS,
    AttentionArguments,
    AttentionGradientArguments,
    Factors,
    Grid,
    Scores,
)
from tapegraph.runtime.cpu.calls import Routine, Scratch
from tapegraph.runtime.cpu.machine import CACHE_LINE
from tapegraph.runtime.cpu.steps.axes import axes_of, axes_table, even_block, origins
from tapegraph.runtime.cpu.steps.grids import formula_grid
from tapegraph.runtime.cpu.steps.pairs import pair, paired
from tapegraph.runtime.cpu.steps.panels import pack_panels
from tapegraph.runtime.cpu.steps.reductions import EpiloguePlan
from tapegraph.runtime.cpu.steps.rows import row_cycles, row_grid
from tapegraph.runtime.cpu.steps.schedule import Schedule
from tapegraph.runtime.cpu.steps.tiling import TileChoice, choose_tile, tiling_of
from tapegraph.runtime.devices import Target

# With fewer queries or keys, the scores are no larger than the operands, and ordinary products suit them better.
MIN_LENGTH = 4
# A block is a multiple of every height that its tiles may have.
BLOCK_QUERIES, BLOCK_DEPTH = 48, 256
# Each part of a head has its own gradients of the keys and the values, which take memory.
MAX_PARTS = 4


def has_kernel(node: Composite, target: Target) -> bool:
    if not isinstance(node, AttentionPass) or (isinstance(node, AttentionGradient) and node.dlogits is not None):
        return False
    return min(node.scoring.shape[-2:]) >= MIN_LENGTH and node.query.shape[-1] > 0


class _Blocking:
    """What both passes share: the blocks of queries, each thread's scratch memory, and the cycles so far."""

    def __init__(self, schedule: Schedule, node: AttentionPass) -> None:
        self._schedule, self._node, self._dtype = schedule, node, node.top.dtype
        self.rounds = node.query.dtype == BFLOAT16
        *self.leading, self.queries, self.keys = node.scoring.shape
        self.batches, self.cycles, self._scratch_bytes = math.prod(self.leading), 0.0, 0
        self.block = min(self.queries, BLOCK_QUERIES)
        self.blocks = ceil_div(self.queries, self.block)

    def matrix(self, rows: int, columns: int, dtype: DType | None = None) -> View:
        """Room in the scratch memory."""
        dtype = self._dtype if dtype is None else dtype
        # An odd number of lines apart, rows fall into different cache sets.
        pitch, offset = (ceil_div(columns * dtype.itemsize, CACHE_LINE) | 1) * CACHE_LINE, self._scratch_bytes
        self._scratch_bytes += rows * pitch
        return View(Scratch(dtype, 0), offset // dtype.itemsize, (rows, columns), (pitch // dtype.itemsize, 1))

    def scores(self, count: int) -> tuple[list[View], list[View]]:
        """Matrices for a block's products with the keys, and those in which the row kernel leaves its results."""
        given = [self._for_all_queries(self.matrix(self.block, self.keys)) for _ in range(count)]
        start, rows = self._scratch_bytes, round_up(self.block, 2)
        rounded = [self._for_all_queries(self.matrix(rows, self.keys, BFLOAT16)) for _ in range(count * self.rounds)]
        self._rounded = start, self._scratch_bytes - start
        return given, rounded or given

    def _for_all_queries(self, room: View) -> View:
        return View(room.buffer, room.offset, self._node.scoring.shape, (*[0] * len(self.leading), *room.strides))

    def paired_queries(self, sources: Sequence[View]) -> tuple[list[View], Grid]:
        """Room for the words of matrices whose queries are summed, and the grid that fills it."""
        targets = [self.matrix(ceil_div(self.block, 2), self.keys, BFLOAT16_PAIR) for _ in sources]
        shape, pitch = targets[0].shape, sources[0].strides[-2]
        halves = (
            [View(each.buffer, each.offset + row * pitch, shape, (2 * pitch, 1)) for row in (0, 1)] for each in sources
        )
        pairing = flatten([pair(*each) for each in halves], shape, targets)
        rows, column = axes_of(pairing.views, shape)
        return [self._for_all_queries(each) for each in targets], formula_grid(self._schedule, pairing, [rows], column)

    def product(self, left: View, right: View, result: View, sums_queries: bool = False) -> Factors:
        """``left @ right``. Either the rows are the queries, or the depth is."""
        rows, columns, size = left.shape[-2], right.shape[-1], self._dtype.itemsize
        in_scratch = isinstance(left.buffer, Scratch)
        if self.rounds:
            right = paired(self._schedule, right, right.rank - 2, tuple(range(right.rank)))
            left = _as_words(left) if in_scratch else paired(self._schedule, left, left.rank - 1)
        choice, depth = self._tile(rows, columns), right.shape[-2]
        right, panel_stride = self._panels(right, choice.columns)
        self.cycles += self.batches * choice.cycles * (depth + 2 * (self.blocks if sums_queries else 1))
        return Factors(
            multiply=Routine("loops.attention.multiply"),
            tiling=tiling_of(choice, self._dtype, rows, columns),
            origins=origins((left, right)),
            batch_axes=axes_table(axes_of((left, right), self.leading), (left, right)),
            left_in_scratch=in_scratch,
            left_query_stride=0 if in_scratch else left.strides[-2] * size,
            right_query_stride=right.strides[-2] * size // (1 + self.rounds) if sums_queries else 0,
            left_row_stride=left.strides[-2] * size,
            left_step=left.strides[-1] * size,
            right_step=right.strides[-2] * size,
            panel_stride=panel_stride * size,
            block_rows=MAX_BLOCK_ROWS // choice.tile.rows * choice.tile.rows,
            block_depth=even_block(depth, BLOCK_DEPTH),
            in_pairs=self.rounds,
            result=result.offset * size,
            pitch=result.strides[-2] * size,
        )

    def _tile(self, rows: int, columns: int) -> TileChoice:
        dtype = BFLOAT16_PAIR if self.rounds else self._dtype
        return choose_tile(self._schedule.machine, dtype, rows, columns, rows_divide=BLOCK_QUERIES)

    def _panels(self, right: View, width: int) -> tuple[View, int]:
        """The first panel of a right operand, and the stride to the next. Heads that share it share its copy."""
        if right.strides[-1] == 1 and (right.shape[-2] <= BLOCK_QUERIES or abs(right.strides[-2]) <= width):
            return right, width
        rank = len(self.leading)
        packed = pack_panels(self._schedule, right.unbroadcast(-2, -1), rank, width)
        return packed.select(rank, 0).broadcast((*right.shape[:-1], width)), packed.strides[rank]

    def row_kernel(self, results: Sequence[Expr], outputs: Sequence[View], key_multiple: int = 1) -> Scores:
        """All matrices must have been given their room."""
        scoring, schedule = self._node.scoring, self._schedule
        source = flatten(results, scoring.shape, [view.broadcast(scoring.shape) for view in outputs])
        self.cycles += self.batches * self.queries * row_cycles(schedule, source)
        self.cycles /= 1 + scoring.causal * min(1, self.queries / self.keys) * (1 - 1 / self.blocks)
        self.scratch = allocate((schedule.threads * self._scratch_bytes // self._dtype.itemsize,), self._dtype)
        reach = [] if scoring.reach is None else [scoring.reach]
        return Scores(
            scratch=self.scratch,
            scratch_stride=self._scratch_bytes,
            queries=self.queries,
            keys=self.keys,
            block_queries=self.block,
            blocks=self.blocks,
            reach=origins(reach) or 0,
            reach_axes=axes_table(axes_of(reach, scoring.shape[:-1]), reach),
            key_multiple=math.lcm(key_multiple, 1 + self.rounds),
            column_multiple=self._tile(self.queries, self.keys).columns,
            grid=row_grid(schedule, source, axes_of(source.views, scoring.shape[:-1])),
            in_scratch=sum(isinstance(view.buffer, Scratch) << slot for slot, view in enumerate(source.views)),
            rounded=self._rounded[0],
            rounded_bytes=self._rounded[1],
        )

    def epilogue(self, output: View, factor: Expr | float, parts: int = 1) -> EpiloguePlan:
        scaled = storing(output, CoreResult(output.shape, output.dtype) * factor)
        column = Axis(output.shape[-1], tuple(view.strides[-1] for view in scaled.views))
        rows = axes_of(scaled.views, output.shape[:-1])
        return EpiloguePlan(self._schedule, scaled, [*rows, column], parts, self._dtype)


def _as_words(matrix: View) -> View:
    """A matrix in the scratch memory. If it is not one of words yet, they pair its columns."""
    if matrix.dtype == BFLOAT16_PAIR:
        return matrix
    strides = *(stride // 2 for stride in matrix.strides[:-1]), 1
    return View(Scratch(BFLOAT16_PAIR, 0), matrix.offset // 2, matrix.shape, strides)


def add_attention(schedule: Schedule, node: Attention) -> None:
    blocking, features = _Blocking(schedule, node), node.value.shape[-1]
    (scores,), (weights,) = blocking.scores(1)
    products = blocking.product(node.query, node.key.transposed(), scores)
    mixture = blocking.product(weights, node.value, blocking.matrix(blocking.block, features))
    logits = node.scoring.logits(scores)
    top = finite_top(over_row(ReduceOp.MAX, logits))
    grown = exp(logits - top)
    kept, share = node.scoring.dropped(grown), share_of(over_row(ReduceOp.SUM, grown))
    rows = blocking.row_kernel((kept.to(weights.dtype), top, share), (weights, node.top, node.share))
    # Each row is divided by its total after the second product, where it is shorter.
    output = blocking.epilogue(node.output, node.share)
    arguments = AttentionArguments(rows, products, mixture, node.key.shape[-1], features, output.grid)
    writes = [*output.writes, node.top.buffer, node.share.buffer, blocking.scratch.buffer]
    schedule.add(
        "attention", "attention.attend", arguments, blocking.batches * blocking.blocks, blocking.cycles, writes
    )
    output.finish(ReduceOp.SUM)


def add_attention_gradient(schedule: Schedule, node: AttentionGradient) -> None:
    blocking, scale = _Blocking(schedule, node), node.scoring.scale
    key_features, value_features = node.key.shape[-1], node.value.shape[-1]
    (scores, dscores), results = blocking.scores(2)
    products = blocking.product(node.query, node.key.transposed(), scores)
    dweights = blocking.product(node.doutput, node.value.transposed(), dscores)
    query_sums = blocking.product(results[1], node.key, blocking.matrix(blocking.block, key_features))
    (weights, slopes), pairing = blocking.paired_queries(results) if blocking.rounds else (results, 0)
    key_sums, value_sums = (
        blocking.product(left.transposed(), right, blocking.matrix(blocking.keys, right.shape[-1]), sums_queries=True)
        for left, right in ((slopes, node.query), (weights, node.doutput))
    )
    key_multiple = math.lcm(key_sums.tiling.rows, value_sums.tiling.rows)
    rows = blocking.row_kernel(node.weights_and_slopes(scores, dscores), results, key_multiple)
    threads = schedule.threads_for(blocking.cycles)
    # Where the heads do not go evenly to the threads, each is split.
    is_even = blocking.batches >= 8 * threads
    parts = 1 if is_even else min(blocking.blocks, MAX_PARTS, threads // math.gcd(threads, blocking.batches))
    outputs = (
        blocking.epilogue(node.dquery, scale),
        blocking.epilogue(node.dkey, scale, parts),
        blocking.epilogue(node.dvalue, 1, parts),
    )
    sizes = blocking.batches, parts, key_features, value_features
    arguments = AttentionGradientArguments(
        rows,
        *sizes,
        products,
        dweights,
        pairing,
        query_sums,
        key_sums,
        value_sums,
        *(output.grid for output in outputs),
    )
    writes = [*(buffer for output in outputs for buffer in output.writes), blocking.scratch.buffer]
    schedule.add("attention", "attention.attend_backward", arguments, parts * blocking.batches, blocking.cycles, writes)
    for output in outputs:
        output.finish(ReduceOp.SUM)
