"""The Numba kernel for a depthwise convolution's three passes. ``planning/depthwise.py`` explains its arguments.

A thread has a vec4 of channels and a strip of results along a row. Neighbouring threads have neighbouring channels.
"""

from collections.abc import Callable
from typing import Any

from numpy import int32, uint32

from tapegraph.runtime.cuda.codegen.intrinsics import (
    Integer,
    Pointer,
    Vec4,
    advance,
    apply_epilogue,
    cuda,
    divmod32,
    inline,
    load_vec4,
    locate,
)
from tapegraph.runtime.cuda.specs import STRIP, THREADS, VEC4


@inline
def _load_channels(operand: Any, offset: Integer) -> Vec4:
    """A vec4 that the last channel cuts short repeats that channel."""
    source, step, is_vector, last = operand
    at = int32(offset)
    if is_vector:
        return load_vec4(source, at)
    return source[at], source[at + min(last, 1) * step], source[at + min(last, 2) * step], source[at + last * step]


@inline
def _move_down(vec4s: Pointer) -> None:
    """Registers cannot be indexed, so what a loop needs next moves to where it looks."""
    for place in range(STRIP - 1):
        for lane in range(VEC4):
            vec4s[place, lane] = vec4s[place + 1, lane]


def make_depthwise(element: Any) -> Callable[..., None]:
    nothing = (element(0),) * VEC4

    @inline
    def push(window: Pointer, operand: Any, row_at: Integer, column_step: int, column: Integer, width: int) -> None:
        """Slide the window on to this column, which may lie in the padding."""
        _move_down(window)
        vec4 = _load_channels(operand, row_at + column * column_step) if uint32(column) < uint32(width) else nothing
        window[STRIP - 1, 0], window[STRIP - 1, 1], window[STRIP - 1, 2], window[STRIP - 1, 3] = vec4

    def depthwise(
        a: Pointer,
        a_channel_step: int,
        a_vector: int,
        column_step: int,
        height: int,
        width: int,
        b: Pointer,
        b_channel_step: int,
        b_vector: int,
        tap_step: int,
        threads: int,
        channels: int,
        strips: int,
        rows: int,
        depth: int,
        span: int,
        results: int,
        taps: int,
        stride: int,
        dilation: int,
        spacing: int,
        phases: int,
        step: int,
    ) -> None:
        """A result sums over ``depth`` rows of ``a``. A thread takes ``span`` of those, and so may leave a part."""
        thread = cuda.blockIdx.x * THREADS + cuda.threadIdx.x
        if thread >= threads:
            return
        vec4s = uint32(channels - 1) // VEC4 + 1
        rest, vec4 = divmod32(thread, vec4s)
        result_row, strip = divmod32(rest, strips)
        part, row = divmod32(result_row, rows)
        along, result = divmod32(strip, spacing)
        result += along * spacing * STRIP
        channel = vec4 * VEC4
        last = int32(min(channels - channel, VEC4) - 1)
        a_operand, b_operand = (a, a_channel_step, a_vector, last), (b, b_channel_step, b_vector, last)
        a_at, top, left = locate(0, row)
        a_start = int32(a_at + channel * a_channel_step - left * column_step)
        b_start = int32(locate(1, row)[0] + channel * b_channel_step)

        sums, window = cuda.local.array((STRIP, VEC4), element), cuda.local.array((STRIP, VEC4), element)
        for place in range(STRIP):
            for lane in range(VEC4):
                sums[place, lane] = window[place, lane] = nothing[0]
        level, end = int32(part * span), int32(min(depth, (part + 1) * span))
        while level < end:
            a_move, down, _ = advance(0, level)
            row_at, b_at = int32(a_start + a_move), int32(b_start + advance(1, level)[0])
            phase = int32(0 if uint32(top + down) < uint32(height) else phases)
            while phase < phases:
                column = int32(left + result * stride + phase * dilation)
                for _ahead in range(STRIP - 1):
                    push(window, a_operand, row_at, column_step, column, width)
                    column = int32(column + step)
                tap = phase
                while tap < taps:
                    push(window, a_operand, row_at, column_step, column, width)
                    factors = _load_channels(b_operand, b_at + tap * tap_step)
                    for place in range(STRIP):
                        sums[place, 0] += window[place, 0] * factors[0]
                        sums[place, 1] += window[place, 1] * factors[1]
                        sums[place, 2] += window[place, 2] * factors[2]
                        sums[place, 3] += window[place, 3] * factors[3]
                    column, tap = int32(column + step), int32(tap + phases)
                phase = int32(phase + 1)
            level = int32(level + 1)

        stop = min(results, result + STRIP * spacing)
        while result < stop:
            index = (result_row * results + result) * vec4s + vec4
            apply_epilogue(2, index, (sums[0, 0], sums[0, 1], sums[0, 2], sums[0, 3]))
            _move_down(sums)
            result += spacing

    return depthwise
