"""A cost report as a few short tables."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, TypeVar

from tapegraph.opcodes.sizes import BATCH_NAME
from tapegraph.reports.layers import enclosing_layers
from tapegraph.reports.memory import LiveTensor
from tapegraph.reports.table import SHORT_TABLE, TOP_ROWS, Table
from tapegraph.reports.text import (
    NO_SCOPE,
    byte_size,
    counted,
    duration,
    percent,
    quantity,
    ratio,
    shape_text,
    sizes_label,
)
from tapegraph.reports.timings import kernel_table, time_table

if TYPE_CHECKING:
    from tapegraph.reports.cost import CommandCost, CostReport, Layer, Total

TOP_TOTALS = 8
TOP_LAYERS = 16
TOP_TENSORS = 5

Row = TypeVar("Row", "CommandCost", "Layer")
_SIZES: dict[str, Callable[[CommandCost | Layer], float]] = {
    "index": lambda row: 0,
    "flops": lambda row: row.flops,
    "bytes": lambda row: row.bytes,
    "intensity": lambda row: ratio(row.flops, row.bytes),
    "parameters": lambda row: row.parameters,
    "time": lambda row: row.seconds or row.estimated_seconds or 0,
}


def cost_tables(report: CostReport, sort: str | None = None, top: int | None = None) -> list[Table]:
    tables = [summary_table(report), memory_table(report), _peak_table(report)]
    tables += [_totals_table("Phase", report.phases), _totals_table("Opcode", report.opcodes)]
    if report.depth is None:
        tables += [_nested_layer_table(report), _command_table(report, sort, top)]
    else:
        tables.append(_folded_layer_table(report, sort, top))
    if report.measured is not None:
        tables.append(time_table(report, report.measured))
        if report.depth is None:
            tables.append(kernel_table(report, report.measured, sort, top))
    return [table for table in tables if table.rows]


def chosen_rows(rows: Sequence[Row], sort: str | None, top: int | None) -> list[Row]:
    """Commands or layers in tape order, or largest first. A selection is by FLOPs unless another order is asked for."""
    sort = sort or ("index" if top is None else "flops")
    return sorted(rows, key=_SIZES[sort], reverse=True)[:top]


def settings_text(report: CostReport) -> str:
    threads = f", {counted(report.threads, 'thread')}" if report.device == "cpu" else ""
    return f"{sizes_label({BATCH_NAME: report.batch, **report.sizes})} on {report.device}{threads}"


def summary_table(report: CostReport) -> Table:
    rows = [
        ["Commands", "", f"{len(report.ops):,}"],
        ["Kernels", "", f"{report.kernels:,}"],
        ["Parameters", quantity(report.parameters), f"{report.parameters:,}"],
        ["FLOPs", quantity(report.flops), f"{report.flops:,}"],
        *([["Recomputed FLOPs", quantity(again), f"{again:,}"]] if (again := report.recomputed_flops) else []),
        ["Bytes moved", byte_size(report.bytes), f"{report.bytes:,}"],
    ]
    if report.estimated_seconds is not None:
        rows.append(["Estimated time", duration(report.estimated_seconds), ""])
    return Table(f"Program {report.program!r}, {settings_text(report)}", "lrr", [], rows)


def memory_table(report: CostReport) -> Table:
    memory = report.memory
    staying = {
        "Parameters": memory.parameter_bytes,
        "Optimizer state": memory.optimizer_bytes,
        "Other state": memory.state_bytes,
        "Packed copies": memory.packed_bytes,
        "Launch tables": memory.launch_bytes,
        "Other programs' tensors": memory.unused_bytes,
    }
    parts = {name: size for name, size in staying.items() if size}
    parts |= {"Temporary (arena)": report.temporary_bytes, "A session allocates": memory.session_bytes}
    return Table("Memory", "lrr", [], [[name, byte_size(size), f"{size:,}"] for name, size in parts.items()])


def _peak_table(report: CostReport) -> Table:
    def row(tensor: LiveTensor) -> list[str]:
        maker = None if tensor.command is None else report.ops[tensor.command]
        source = ["", "", ""] if maker is None else [str(maker.index), maker.name, maker.scope]
        return [tensor.id or f"({tensor.kind})", byte_size(tensor.bytes), *source]

    peak, alive = report.memory.peak, report.memory.alive_at_peak
    place = "" if peak.command is None else f", at command {peak.command} ({report.ops[peak.command].name})"
    rest = alive[TOP_TENSORS:]
    note = f"... and {len(rest):,} more, with {byte_size(sum(each.bytes for each in rest))}" if rest else ""
    headings = ["Tensor", "Bytes", "#", "Made by", "Layer"]
    title = f"Alive at the peak: {byte_size(peak.bytes)}{place}"
    return Table(title, "prrlp", headings, [row(tensor) for tensor in alive[:TOP_TENSORS]], note)


def _nested_layer_table(report: CostReport) -> Table:
    """Each layer under the one that holds it, down to the depth that still makes a short table."""
    sizes = Counter(layer.name.count("/") for layer in report.layers)
    depth = 0
    while depth + 1 in sizes and (sum(map(sizes.__getitem__, range(depth + 2))) <= TOP_LAYERS or sizes[depth] <= 2):
        depth += 1
    layers = [layer for layer in report.layers if layer.name.count("/") <= depth]
    first_seen = {layer.name: position for position, layer in enumerate(layers)}

    def place(layer: Layer) -> list[int]:
        return [first_seen[name] for name in enclosing_layers(layer.name)]

    costliest = {layer.name for layer in chosen_rows(layers, "flops", TOP_LAYERS)}
    shown = sorted((layer for layer in layers if layer.name in costliest), key=place)
    note = f"... and {len(layers) - len(shown):,} more; --depth N shows all" if len(layers) > len(shown) else ""
    named = any(layer.name for layer in layers)
    return _layer_table("By layer", shown if named else [], note)


def _folded_layer_table(report: CostReport, sort: str | None, top: int | None) -> Table:
    """A layer that holds others has a row only for the commands that are in none of those."""
    outer = {name for layer in report.layers for name in enclosing_layers(layer.name)[:-1]}
    shown = [
        replace(layer, name=f"{layer.name} (own)") if layer.name in outer else layer
        for layer in chosen_rows(report.layers, sort, top)
    ]
    return _layer_table(f"By layer, to depth {report.depth}", shown, _rest_note(report, report.layers, shown))


def _layer_table(title: str, layers: Sequence[Layer], note: str) -> Table:
    def row(layer: Layer) -> dict[str, str]:
        cells = {"Layer": layer.name or NO_SCOPE, **_counts(layer), "Memory": byte_size(layer.temporary_bytes)}
        if layer.recomputed_flops is not None:
            cells["Recomputed"] = quantity(layer.recomputed_flops)
        return cells | _times(layer)

    return _named_rows(title, list(map(row, layers)), note)


def _totals_table(heading: str, totals: Sequence[Total]) -> Table:
    rows = [
        {heading: total.name, "Commands": f"{total.commands:,}", **_counts(total), **_times(total)}
        for total in totals[:TOP_TOTALS]
    ]
    note = f"... and {len(totals) - TOP_TOTALS:,} more" if len(totals) > TOP_TOTALS else ""
    return _named_rows(f"By {heading.lower()}", rows, note)


def _counts(total: Total) -> dict[str, str]:
    return {
        "Params": quantity(total.parameters),
        "FLOPs": quantity(total.flops),
        "Bytes": byte_size(total.bytes),
        "Share": percent(total.share),
    }


def _times(total: Total) -> dict[str, str]:
    times = {"Estimate": total.estimated_seconds, "Time": total.seconds}
    return {heading: duration(seconds) for heading, seconds in times.items() if seconds is not None}


def _named_rows(title: str, rows: Sequence[dict[str, str]], note: str) -> Table:
    """A name and then numbers, each under its heading."""
    headings = list(rows[0]) if rows else []
    return Table(title, "p".ljust(len(headings), "r"), headings, [list(row.values()) for row in rows], note)


def _rest_note(report: CostReport, rows: Sequence[Row], shown: Sequence[Row]) -> str:
    if len(shown) == len(rows):
        return ""
    share = percent(ratio(report.flops - sum(row.flops for row in shown), report.flops))
    return f"... and {len(rows) - len(shown):,} more, with {share} of the FLOPs; --top N shows N"


def _command_table(report: CostReport, sort: str | None, top: int | None) -> Table:
    if top is None and len(report.ops) > SHORT_TABLE:
        top = TOP_ROWS
    shown = chosen_rows(report.ops, sort, top)
    rows = [
        [
            str(op.index),
            op.name,
            shape_text(op.shape),
            quantity(op.parameters),
            quantity(op.flops),
            byte_size(op.bytes),
            quantity(round(op.intensity, 2)),
            percent(op.share),
            op.scope,
        ]
        for op in shown
    ]
    order = f" by {sort or 'flops'}" if sort or top else ""
    headings = ["#", "Opcode", "Output", "Params", "FLOPs", "Bytes", "FLOP/B", "Share", "Layer"]
    return Table(f"Commands{order}", "rllrrrrro", headings, rows, _rest_note(report, report.ops, shown))
