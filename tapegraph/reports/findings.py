"""All that ``tapegraph cost`` found out about one program, in each of its formats."""

import json
from dataclasses import asdict, dataclass, replace

from tapegraph.reports.batches import Fit
from tapegraph.reports.cost import CommandCost, CostReport, Layer
from tapegraph.reports.cost_tables import chosen_rows, cost_tables
from tapegraph.reports.measure import KernelTime
from tapegraph.reports.page import html_page
from tapegraph.reports.spreadsheet import csv_text
from tapegraph.reports.table import Table
from tapegraph.reports.timings import chosen_kernels
from tapegraph.reports.trace import trace
from tapegraph.reports.traffic import Traffic


@dataclass(frozen=True)
class Findings:
    report: CostReport
    fit: Fit | None
    sort: str | None
    top: int | None
    traffic: Traffic | None

    def tables(self) -> list[Table]:
        tables = cost_tables(self.report, self.sort, self.top)
        if self.traffic is not None:
            tables.append(self.traffic.table())
        if self.fit is not None:
            tables += self.fit.tables(self.report.program)
        return tables

    def json(self) -> str:
        report = self.report
        if report.depth is None:
            content = replace(report, ops=chosen_rows(report.ops, self.sort, self.top)).to_dict()
        else:
            content = replace(report, layers=chosen_rows(report.layers, self.sort, self.top)).to_dict()
        if self.fit is not None:
            content |= {"fit_bytes": self.fit.bytes, "batch_with_recomputation": self.fit.with_recomputation}
        if self.traffic is not None:
            content |= asdict(self.traffic)
        return json.dumps(content, indent=2)

    def html(self) -> str:
        return html_page(self.report)

    def trace(self) -> str:
        assert self.report.measured is not None
        return json.dumps(trace(self.report, self.report.measured))

    def csv(self) -> str:
        report = self.report
        if report.depth is not None:
            return csv_text(Layer, chosen_rows(report.layers, self.sort, self.top), report.absent_keys)
        if report.measured is not None:
            return csv_text(KernelTime, chosen_kernels(report.measured, self.sort, self.top))
        return csv_text(CommandCost, chosen_rows(report.ops, self.sort, self.top), report.absent_keys)
