"""A cost report as one web page that needs no network."""

import base64
import hashlib
import json
from pathlib import Path
from string import Template

from tapegraph.reports.cost import CostReport
from tapegraph.reports.cost_tables import memory_table, settings_text
from tapegraph.reports.layers import MAX_LAYER_DEPTH
from tapegraph.reports.table import html_table, html_text
from tapegraph.reports.text import byte_size, counted, duration, percent, quantity, ratio
from tapegraph.reports.timings import roof_warning

# They run as one script, in this order.
_SCRIPTS = ("common", "model", "treemap", "charts", "roofline", "memory", "filter", "listing", "tables")


def html_page(report: CostReport) -> str:
    def source(name: str) -> str:
        return Path(__file__).with_name(name).read_text(encoding="utf-8")

    data = report.to_dict() | {"layer_depth": MAX_LAYER_DEPTH}
    script = "\n".join(source(f"page_{name}.js") for name in _SCRIPTS)
    warning = report.measured and roof_warning(report.measured)
    return Template(source("page.html")).substitute(
        program=html_text(report.program),
        settings=html_text(settings_text(report)),
        cards="".join(card(*each) for each in _cards(report)),
        warning=f'<section class="warning" role="alert">{html_text(warning)}</section>' if warning else "",
        group="layer" if any(op.scope for op in report.ops) else "opcode",
        arena=byte_size(report.temporary_bytes),
        launches=_launches(report),
        memory=html_table(memory_table(report)._replace(title="Memory of the whole program")),
        # No name can end the script element if the data holds no "<".
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
        style=source("page.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _launches(report: CostReport) -> str:
    if (steps := len(report.memory.timeline)) == report.kernels:
        return ""
    return f"Updates are batched, so the {steps:,} kernels take {report.kernels:,} launches."


def card(label: str, value: str, detail: str) -> str:
    return f"<div><dt>{label}</dt><dd>{value}<small>{detail}</small></dd></div>"


def _cards(report: CostReport) -> list[tuple[str, str, str]]:
    unit = ("launch", "launches") if report.device.startswith("cuda") else ("kernel", "kernels")
    cards = [
        (
            "FLOPs",
            quantity(report.flops),
            f"{counted(len(report.ops), 'command')}, {report.kernels:,} {unit[report.kernels != 1]}",
        ),
        ("Parameters", quantity(report.parameters), byte_size(report.memory.parameter_bytes)),
        ("Bytes moved", byte_size(report.bytes), f"{quantity(ratio(report.flops, report.bytes))} FLOPs a byte"),
        ("Memory", byte_size(report.memory.session_bytes), f"{byte_size(report.temporary_bytes)} of it temporary"),
    ]
    if again := report.recomputed_flops:
        cards.append(("Recomputed FLOPs", quantity(again), f"{percent(ratio(again, report.flops))} more, to fit"))
    if report.estimated_seconds is not None:
        cards.append(("Estimate", duration(report.estimated_seconds), "for one replay"))
    if (measured := report.measured) is not None:
        rate = quantity(ratio(report.flops, measured.replay_seconds) / 1e9)
        cards.append(("One replay", duration(measured.replay_seconds), f"{rate} GFLOP/s"))
    return cards
