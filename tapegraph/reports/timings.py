"""A measurement as tables."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from tapegraph.reports.measure import KernelTime, Measurement
from tapegraph.reports.roofline import UNEXPLAINED
from tapegraph.reports.table import SHORT_TABLE, TOP_ROWS, Table
from tapegraph.reports.text import counted, duration, percent, quantity, ratio

if TYPE_CHECKING:
    from tapegraph.reports.cost import CommandCost, CostReport

_ORDERS: dict[str, Callable[[KernelTime], float]] = {
    "index": lambda kernel: kernel.index,
    "flops": lambda kernel: -kernel.flops,
    "bytes": lambda kernel: -kernel.bytes,
    "intensity": lambda kernel: -ratio(kernel.flops, kernel.bytes),
}


def chosen_kernels(measured: Measurement, sort: str | None, top: int | None) -> list[KernelTime]:
    """The slowest first, unless another order is asked for."""
    return sorted(measured.kernels, key=_ORDERS.get(sort or "", lambda kernel: -kernel.seconds))[:top]


def main_command(report: CostReport, kernel: KernelTime) -> CommandCost | None:
    return max((report.ops[index] for index in kernel.commands), key=lambda op: op.flops, default=None)


def time_table(report: CostReport, measured: Measurement) -> Table:
    roofline = measured.roofline
    rows = [
        ["One replay", duration(measured.replay_seconds)],
        ["Its kernels, timed one by one", duration(measured.kernel_seconds)],
        ["GFLOP/s reached", quantity(ratio(report.flops, measured.replay_seconds) / 1e9)],
        [f"Roofline: GFLOP/s in {roofline.dtype}", quantity(roofline.flops_per_second / 1e9)],
        ["Roofline: GB/s", quantity(roofline.bytes_per_second / 1e9)],
        ["Roofline: one launch", duration(roofline.launch_seconds)],
    ]
    above = sum(kernel.above_roof is not None for kernel in measured.kernels)
    excuse = f"A cache, or fewer FLOPs than are counted, lifts {counted(above, 'kernel')} above the roof" * (above > 0)
    return Table(
        f"Time (the fastest quarter of {measured.runs} runs)", "lr", [], rows, roof_warning(measured) or excuse
    )


def roof_warning(measured: Measurement) -> str:
    if not measured.roofline.contradicted:
        return ""
    worst = max(kernel.roofline_share for kernel in measured.kernels if kernel.above_roof == UNEXPLAINED)
    return (
        f"This roof is too low: a kernel reaches {worst:.0%} of it, which neither Winograd's algorithm nor a cache "
        "explains. Other work may have slowed the device, so Roof and Bound are in doubt. The times stand."
    )


def kernel_table(report: CostReport, measured: Measurement, sort: str | None, top: int | None) -> Table:
    def served(kernel: KernelTime) -> str:
        main, others = main_command(report, kernel), len(kernel.commands) - 1
        return "" if main is None else f"{main.index}{f'+{others}' if others else ''} {main.name}"

    shown = chosen_kernels(measured, sort, TOP_ROWS if top is None and len(measured.kernels) > SHORT_TABLE else top)
    rows = [
        [
            kernel.kernel,
            served(kernel),
            duration(kernel.seconds),
            percent(kernel.share),
            quantity(kernel.flops_per_second / 1e9),
            quantity(kernel.bytes_per_second / 1e9),
            f"{kernel.roofline_share:.0%}",
            kernel.bound,
            getattr(main_command(report, kernel), "scope", ""),
        ]
        for kernel in shown
    ]
    note = ""
    if hidden := len(measured.kernels) - len(shown):
        rest = duration(max(0, measured.kernel_seconds - sum(kernel.seconds for kernel in shown)))
        note = f"... and {hidden:,} more, with {rest}; --top N shows N"
    headings = ["Kernel", "Command + fused", "Time", "Share", "GFLOP/s", "GB/s", "Roof", "Bound", "Layer"]
    return Table("Kernels", "llrrrrrro", headings, rows, note)
