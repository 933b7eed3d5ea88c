"""The Numba kernels for attention and its gradient. The scores never leave the multiprocessor.

A block owns a tile of rows, which are queries or keys, and streams the *other* kind past them, a tile at a time. Its
threads form a grid of 16 by 8. Each has rows that lie 16 apart, with a vec4 of their scores and two of their results.

Shared memory holds ``tile.step`` features of each operand. Wider heads take several steps for their scores, and a row
of the grid for each step of their results.
"""

from collections.abc import Callable
from typing import Any

from numpy import float32, inf, int32

from tapegraph.runtime.cuda.codegen.intrinsics import (
    Pointer,
    apply_epilogue,
    combine,
    cuda,
    divmod32,
    exchange,
    inline,
    load_vec4,
    locate,
    pointer,
    score,
    select_item,
    store_vec4,
)
from tapegraph.runtime.cuda.specs import ATTENTION_GRADIENT_TILE, ATTENTION_TILE, VEC4, WARP

OTHERS, STEP = ATTENTION_TILE.columns, ATTENTION_TILE.step
# Rows are padded, so that the vec4s of neighbouring rows fall in different banks.
PITCH, WEIGHT_PITCH = STEP + VEC4, OTHERS + VEC4
OTHER_CELLS = OTHERS * PITCH
# Layouts for ``_stage``. A thread takes a vec4 of the other rows, and with those spread, neighbours read neighbours.
IN_ORDER, SPREAD = (0, VEC4 * PITCH, PITCH), (0, PITCH, OTHERS // VEC4 * PITCH)
ZERO, HIDDEN = float32(0), float32(-inf)


@inline
def _stage(tile: Pointer, layout: Any, operand: Any, start: int, length: int, first: int) -> None:
    """Copy 32 rows from ``start`` on, and their features from ``first`` on, with zeros for what does not exist.

    Row ``4 * i + j`` goes to ``layout[0] + i * layout[1] + j * layout[2]``.
    """
    source, origin, step, features = operand
    held = cuda.local.array((VEC4, VEC4), float32)
    i, feature = cuda.threadIdx.x >> 4, (cuda.threadIdx.x & 15) * VEC4
    top, left = int32(start + i * VEC4), int32(features - first - feature)
    for j in range(VEC4):
        exists, at = (int32(top + j) < length) & (left > 0), int32(origin + (top + j) * step + first + feature)
        held[j, 0], held[j, 1], held[j, 2], held[j, 3] = load_vec4(source, at) if exists else (ZERO, ZERO, ZERO, ZERO)
    for j in range(VEC4):
        tail = held[j, 1] if left > 1 else ZERO, held[j, 2] if left > 2 else ZERO, held[j, 3] if left > 3 else ZERO
        store_vec4(tile, layout[0] + i * layout[1] + j * layout[2] + feature, (held[j, 0], tail[0], tail[1], tail[2]))


def _make_products(height: int) -> tuple[Callable[..., None], ...]:
    """For threads that have ``height`` rows each."""

    @inline
    def clear(cells: Pointer, vec4s: int) -> None:
        for i in range(vec4s):
            cells[i, 0], cells[i, 1], cells[i, 2], cells[i, 3] = ZERO, ZERO, ZERO, ZERO

    @inline
    def multiply(scores: Pointer, own: Pointer, other: Pointer, features: int) -> None:
        """``scores += own @ other.T``. Every pass adds a score's terms in this order, and so gets the same bits."""
        own_at, other_at = (cuda.threadIdx.x >> 3) * PITCH, (cuda.threadIdx.x & 7) * PITCH
        feature = int32(0)
        while feature < min(features, STEP):
            for i in range(height):
                a = load_vec4(own, own_at + 16 * i * PITCH + feature)
                for j in range(VEC4):
                    b = load_vec4(other, other_at + 8 * j * PITCH + feature)
                    scores[i, j] = scores[i, j] + a[0] * b[0] + a[1] * b[1] + a[2] * b[2] + a[3] * b[3]
            feature = int32(feature + VEC4)

    @inline
    def mix_half(sums: Pointer, weights: Pointer, other: Pointer, features: int, half: int) -> None:
        level = int32(0 if half * WARP < features else OTHERS)
        while level < OTHERS:
            at = (level >> 2) * PITCH + half * WARP + (cuda.threadIdx.x & 7) * VEC4
            b, c = load_vec4(other, at), load_vec4(other, at + 8 * PITCH)
            d, e = load_vec4(other, at + 16 * PITCH), load_vec4(other, at + 24 * PITCH)
            for i in range(height):
                a, cell = load_vec4(weights, ((cuda.threadIdx.x >> 3) + 16 * i) * WEIGHT_PITCH + level), 2 * i + half
                for j in range(VEC4):
                    sums[cell, j] = sums[cell, j] + a[0] * b[j] + a[1] * c[j] + a[2] * d[j] + a[3] * e[j]
            level = int32(level + VEC4)

    @inline
    def mix(sums: Pointer, weights: Pointer, other: Pointer, features: int) -> None:
        """``sums += weights @ other``. A narrow head skips the second half of the features."""
        # The compiler would not unroll a loop over the two, and so could not keep the sums in registers.
        mix_half(sums, weights, other, features, 0)
        mix_half(sums, weights, other, features, 1)

    return clear, multiply, mix


def _make_store(height: int, slot: int) -> Callable[..., None]:
    @inline
    def store(sums: Pointer, tile: Pointer, matrix: int, top: int, length: int, features: int) -> None:
        """Through a tile that no thread reads any more, so that one copy of the epilogue serves all vec4s."""
        row, column = cuda.threadIdx.x >> 3, (cuda.threadIdx.x & 7) * VEC4
        for cell in range(2 * height):
            at = (row + 16 * (cell >> 1)) * PITCH + (cell & 1) * WARP + column
            store_vec4(tile, at, (sums[cell, 0], sums[cell, 1], sums[cell, 2], sums[cell, 3]))
        cell, first = 0, cuda.blockIdx.y * STEP
        while row < min(16 * height, length - top):
            feature = (cell & 1) * WARP + column
            if first + feature < features:
                index = (matrix * length + top + row) * (features + VEC4 - 1 >> 2) + (first + feature >> 2)
                apply_epilogue(slot, index, load_vec4(tile, row * PITCH + feature))
            row, cell = row + 16 * (cell & 1), cell + 1

    return store


@inline
def _farthest(reach: Pointer, origin: int, step: int, start: int, queries: int) -> Any:
    """How many keys the 32 queries from ``start`` on can see. Each warp finds that for itself."""
    keys = int32(reach[origin + min(start + (cuda.threadIdx.x & WARP - 1), queries - 1) * step])
    for bit in range(5):
        keys = max(keys, exchange((keys,), 1 << bit)[0])
    return keys


def make_attention() -> Callable[..., None]:
    rows = ATTENTION_TILE.rows
    height, own_cells, weight_cells = rows // 16, rows * PITCH, rows * WEIGHT_PITCH
    (clear, multiply, mix), store = _make_products(height), _make_store(height, 3)
    sum_vec4s = 2 * height

    def attention(
        query: Pointer,
        query_step: int,
        key: Pointer,
        key_step: int,
        value: Pointer,
        value_step: int,
        reach: Pointer,
        reach_step: int,
        has_reach: int,
        queries: int,
        keys: int,
        features: int,
        value_features: int,
    ) -> None:
        """A row's weights are taken against its largest logit so far, and its sums fade when that rises."""
        query_tile = pointer(cuda.shared.array(own_cells, float32, alignment=16))
        key_tile = pointer(cuda.shared.array(OTHER_CELLS, float32, alignment=16))
        value_tile = pointer(cuda.shared.array(OTHER_CELLS, float32, alignment=16))
        weights = pointer(cuda.shared.array(weight_cells, float32, alignment=16))
        scores, sums = cuda.local.array((height, VEC4), float32), cuda.local.array((sum_vec4s, VEC4), float32)
        tops, totals = cuda.local.array(height, float32), cuda.local.array(height, float32)
        clear(sums, sum_vec4s)
        for i in range(height):
            tops[i], totals[i] = HIDDEN, ZERO

        matrix, top = divmod32(cuda.blockIdx.x, (queries + rows - 1) // rows)
        top, first_row, member = top * rows, cuda.threadIdx.x >> 3, cuda.threadIdx.x & 7
        select_item(matrix)
        (query_at, key_at, reach_at), value_at = locate(1, matrix), locate(2, matrix)[0]
        seen = 0 if has_reach else keys
        for start in range(top, top + rows if has_reach else top, WARP):
            seen = min(max(seen, _farthest(reach, reach_at, reach_step, start, queries)), keys)

        for start in range(0, seen, OTHERS):
            clear(scores, height)
            first = 0
            while first < features:
                cuda.syncthreads()
                for part in range(0, rows if (start == 0) | (features > STEP) else 0, OTHERS):
                    own = query, query_at, query_step, features
                    _stage(query_tile, (part * PITCH, IN_ORDER[1], IN_ORDER[2]), own, top + part, queries, first)
                _stage(key_tile, SPREAD, (key, key_at, key_step, features), start, seen, first)
                if first == 0:
                    values = value, value_at, value_step, value_features
                    _stage(value_tile, SPREAD, values, start, seen, cuda.blockIdx.y * STEP)
                cuda.syncthreads()
                multiply(scores, query_tile, key_tile, features - first)
                first += STEP

            for i in range(height):
                row, vec4 = first_row + 16 * i, (start >> 2) + member
                products = scores[i, 0], scores[i, 1], scores[i, 2], scores[i, 3]
                cells = score((top + row < queries) & (vec4 * VEC4 < seen), top + row, vec4, products, products)
                highest = combine(combine(combine(cells[0], cells[1]), combine(cells[2], cells[3])), tops[i])
                for bit in range(3):
                    highest = combine(highest, exchange((highest,), 1 << bit)[0])
                base = ZERO if highest == HIDDEN else highest
                fade = cuda.libdevice.expf(tops[i] - base)
                tops[i], totals[i] = highest, totals[i] * fade
                for j in range(VEC4):
                    weight = cuda.libdevice.expf(cells[j] - base)
                    totals[i] += weight
                    weights[row * WEIGHT_PITCH + member * VEC4 + j] = weight * cells[VEC4 + j]
                    sums[2 * i, j] *= fade
                    sums[2 * i + 1, j] *= fade
            cuda.syncthreads()
            mix(sums, weights, value_tile, value_features - cuda.blockIdx.y * STEP)

        for i in range(height):
            total, row = totals[i], top + first_row + 16 * i
            for bit in range(3):
                total += exchange((total,), 1 << bit)[0]
            share = ZERO if total == ZERO else float32(1) / total
            for j in range(VEC4):
                sums[2 * i, j] *= share
                sums[2 * i + 1, j] *= share
            if (row < queries) & (member == 0) & (cuda.blockIdx.y == 0):
                apply_epilogue(4, matrix * queries + row, (tops[i], ZERO, ZERO, ZERO, share, ZERO, ZERO, ZERO))
        store(sums, query_tile, matrix, top, queries, value_features)

    return attention


def make_attention_gradient() -> Callable[..., None]:
    rows = ATTENTION_GRADIENT_TILE.rows
    height, own_cells, weight_cells = rows // 16, rows * PITCH, rows * WEIGHT_PITCH
    clear, multiply, mix = _make_products(height)
    store_a, store_b, sum_vec4s = _make_store(height, 3), _make_store(height, 4), 2 * height

    def attention_gradient(
        own_a: Pointer,
        own_a_step: int,
        other_a: Pointer,
        other_a_step: int,
        own_b: Pointer,
        own_b_step: int,
        other_b: Pointer,
        other_b_step: int,
        reach: Pointer,
        reach_step: int,
        has_reach: int,
        length: int,
        others: int,
        a_features: int,
        b_features: int,
        owns_keys: int,
    ) -> None:
        """The ``a`` are queries and keys. The ``b`` are the output's gradient, beside the queries, and the values.

        A block gives the gradient of its own ``a`` and, if those are keys, of its own ``b``.
        """
        own_a_tile = pointer(cuda.shared.array(own_cells, float32, alignment=16))
        own_b_tile = pointer(cuda.shared.array(own_cells, float32, alignment=16))
        a_tile = pointer(cuda.shared.array(OTHER_CELLS, float32, alignment=16))
        b_tile = pointer(cuda.shared.array(OTHER_CELLS, float32, alignment=16))
        weights = pointer(cuda.shared.array(weight_cells, float32, alignment=16))
        slopes = pointer(cuda.shared.array(weight_cells, float32, alignment=16))
        scores, dweights = cuda.local.array((height, VEC4), float32), cuda.local.array((height, VEC4), float32)
        a_sums, b_sums = cuda.local.array((sum_vec4s, VEC4), float32), cuda.local.array((sum_vec4s, VEC4), float32)
        clear(a_sums, sum_vec4s)
        clear(b_sums, sum_vec4s)

        matrix, top = divmod32(cuda.blockIdx.x, (length + rows - 1) // rows)
        top, first_row, member = top * rows, cuda.threadIdx.x >> 3, cuda.threadIdx.x & 7
        select_item(matrix)
        (own_a_at, a_at, reach_at), (own_b_at, b_at, _) = locate(1, matrix), locate(2, matrix)
        features, own_first, has_own = max(a_features, b_features), cuda.blockIdx.y * STEP, False
        # After the steps of the scores, one more fetches the features of the block's results, unless the last had them.
        end = features if own_first + STEP >= features else features + STEP

        for start in range(0, others, OTHERS):
            query, key, queries = (start, top, others) if owns_keys else (top, start, length)
            if has_reach and _farthest(reach, reach_at, reach_step, query, queries) <= key:
                continue
            clear(scores, height)
            clear(dweights, height)
            first = 0
            while first < end:
                cuda.syncthreads()
                if (first < features) & ((features > STEP) | (not has_own)):
                    _stage(own_a_tile, IN_ORDER, (own_a, own_a_at, own_a_step, a_features), top, length, first)
                    _stage(own_b_tile, IN_ORDER, (own_b, own_b_at, own_b_step, b_features), top, length, first)
                fetched = first if first < features else own_first
                _stage(a_tile, SPREAD, (other_a, a_at, other_a_step, a_features), start, others, fetched)
                _stage(b_tile, SPREAD, (other_b, b_at, other_b_step, b_features), start, others, fetched)
                cuda.syncthreads()
                multiply(scores, own_a_tile, a_tile, a_features - first)
                multiply(dweights, own_b_tile, b_tile, b_features - first)
                first, has_own = first + STEP, True

            for i in range(height):
                row, vec4 = first_row + 16 * i, (start >> 2) + member
                products = scores[i, 0], scores[i, 1], scores[i, 2], scores[i, 3]
                pulls = dweights[i, 0], dweights[i, 1], dweights[i, 2], dweights[i, 3]
                cells = score((top + row < length) & (vec4 * VEC4 < others), top + row, vec4, products, pulls)
                store_vec4(weights, row * WEIGHT_PITCH + member * VEC4, cells[:VEC4])
                store_vec4(slopes, row * WEIGHT_PITCH + member * VEC4, cells[VEC4:])
            cuda.syncthreads()
            mix(a_sums, slopes, a_tile, a_features - own_first)
            mix(b_sums, weights, b_tile, b_features - own_first if owns_keys else 0)

        store_a(a_sums, own_a_tile, matrix, top, length, a_features)
        store_b(b_sums, own_b_tile, matrix, top, length, b_features if owns_keys else 0)

    return attention_gradient
