"""A measurement as a trace for Perfetto."""

from itertools import accumulate, groupby
from typing import Any

from tapegraph.reports.cost import CostReport
from tapegraph.reports.cost_tables import settings_text
from tapegraph.reports.measure import Measurement
from tapegraph.reports.timings import main_command

# A trace counts in microseconds. However a viewer rounds them, neighbours must not overlap.
_GAP_NANOSECONDS = 2


def trace(report: CostReport, measured: Measurement) -> dict[str, Any]:
    """Chrome's trace events: the kernels end to end, under their phases and layers, and the memory in use."""
    kernels = measured.kernels
    edges = [0, *accumulate(max(2 * _GAP_NANOSECONDS, round(kernel.seconds * 1e9)) for kernel in kernels)]
    mains = [main_command(report, kernel) for kernel in kernels]
    title = f"{report.program}, {settings_text(report)}"
    events: list[dict[str, Any]] = [{"ph": "M", "name": "process_name", "args": {"name": title}}]
    for track, name in enumerate(("Phases", "Layers", "Kernels"), 1):
        events.append({"ph": "M", "name": "thread_name", "tid": track, "args": {"name": name}})

    def span(track: int, name: str, first: int, last: int, **args: Any) -> None:
        start, length = edges[first] / 1000, (edges[last + 1] - edges[first] - _GAP_NANOSECONDS) / 1000
        events.append({"ph": "X", "name": name, "tid": track, "ts": start, "dur": length, "args": args})

    for track, field in enumerate(("phase", "scope"), 1):
        for name, run in groupby(enumerate(getattr(main, field, "") for main in mains), key=lambda each: each[1]):
            indices = [index for index, _ in run]
            if name:
                span(track, name, indices[0], indices[-1])
    for kernel, main, moment in zip(kernels, mains, report.memory.timeline, strict=True):
        served = [f"{index} {report.ops[index].name}" for index in kernel.commands]
        name = kernel.kernel if main is None else f"{main.name} ({kernel.kernel})"
        span(3, name, kernel.index, kernel.index, commands=served, flops=kernel.flops, bytes=kernel.bytes)
        events.append(
            {"ph": "C", "name": "Temporary", "ts": edges[kernel.index] / 1000, "args": {"bytes": moment.bytes}}
        )
    return {"displayTimeUnit": "ns", "traceEvents": [{"pid": 1, "tid": 1} | event for event in events]}
