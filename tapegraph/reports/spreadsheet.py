"""Rows as CSV that a spreadsheet can open safely."""

import csv
import io
from collections.abc import Container, Iterable
from dataclasses import fields
from typing import Any

from tapegraph.reports.text import printable, shape_text


def csv_text(row_type: type[Any], rows: Iterable[Any], without: Container[str] = ()) -> str:
    """A column for each field of a dataclass."""
    names = [field.name for field in fields(row_type) if field.name not in without]
    output = io.StringIO()
    writer = csv.writer(output, lineterminator="\n")
    writer.writerow(names)
    writer.writerows([cell(getattr(row, name)) for name in names] for row in rows)
    return output.getvalue().removesuffix("\n")


def cell(value: object) -> object:
    if isinstance(value, list):
        return shape_text(value)
    if not isinstance(value, str):
        return value
    # A spreadsheet runs a cell that begins so as a formula. In some locales it also splits cells at semicolons.
    parts = printable(value).split(";")
    return ";".join("'" + part if part.lstrip(' "').startswith(("=", "+", "-", "@")) else part for part in parts)
