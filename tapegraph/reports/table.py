"""A table of text, drawn for a terminal or as HTML. No cell is ever read as markup."""

import io
import os
import shutil
import sys
from collections.abc import Iterable, Sequence
from html import escape
from typing import NamedTuple

from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.text import Text

from tapegraph.reports.text import printable

PLAIN_WIDTH = 80
# A table of more commands or kernels is summarised by the costliest.
SHORT_TABLE, TOP_ROWS = 40, 15
_GAP = 2


class Table(NamedTuple):
    """``alignments`` has a letter a column: ``r`` for numbers, ``l`` for text, ``p`` for a path.

    Where room is short, text loses its middle and a path its start, and a last column ``o`` is left out.
    Numbers are never cut.
    """

    title: str
    alignments: str
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    note: str = ""


def stdout_style() -> tuple[int, bool]:
    """How wide to draw for stdout, and whether in colour."""
    if not sys.stdout.isatty():
        return PLAIN_WIDTH, False
    return shutil.get_terminal_size().columns, not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def terminal_text(tables: Iterable[Table], width: int = PLAIN_WIDTH, styled: bool = False) -> str:
    output = io.StringIO()
    console = Console(file=output, width=width, color_system="standard" if styled else None, force_jupyter=False)
    for table in tables:
        console.print(Text(printable(table.title), "bold"))
        lines = _lines(table, width)
        if table.headings:
            console.print(Text(lines.pop(0), "cyan"), soft_wrap=True)
        output.writelines(line + "\n" for line in lines)
        if table.note:
            console.print(Text(printable(table.note), "dim"))
        console.print()
    return "\n".join(line.rstrip() for line in output.getvalue().splitlines()[:-1])


def _lines(table: Table, width: int) -> list[str]:
    """Rich's own tables take a millisecond a row, and cut numbers when they are squeezed."""
    rows = [[printable(cell) for cell in row] for row in (table.headings, *table.rows) if row]
    widths = [min(width, max(map(cell_len, column))) for column in zip(*rows, strict=True)]
    if table.alignments.endswith("o") and sum(widths[:-1]) + _GAP * len(widths) + min([*widths[-1:], 12]) > width:
        widths = widths[:-1]
    flexible = [column for column, alignment in enumerate(table.alignments[: len(widths)]) if alignment != "r"]
    for _ in range(sum(widths) + _GAP * (len(widths) - 1) - width if rows else 0):
        widest = max(flexible, key=widths.__getitem__)
        widths[widest] = max(widths[widest] - 1, min(widths[widest], 5))
    return [(" " * _GAP).join(map(_fitted, row, widths, table.alignments)) for row in rows]


def _fitted(cell: str, width: int, alignment: str) -> str:
    if alignment == "r":
        return cell.rjust(width)
    if cell_len(cell) <= width:
        return set_cell_size(cell, width)
    head = (width - 2) // 2 if alignment == "l" else 0
    return set_cell_size(cell, head) + ".." + set_cell_size(cell[::-1], width - 2 - head)[::-1]


def html_text(name: str) -> str:
    return escape(printable(name))


def html_table(table: Table) -> str:
    def row(cells: Sequence[str], tag: str) -> str:
        sides = ("right" if alignment == "r" else "left" for alignment in table.alignments)
        pairs = zip(cells, sides, strict=False)
        return "<tr>" + "".join(f'<{tag} style="text-align:{side}">{html_text(cell)}</{tag}>' for cell, side in pairs)

    head = f"<thead>{row(table.headings, 'th')}</tr></thead>" if table.headings else ""
    body = "".join(row(cells, "td") + "</tr>" for cells in table.rows)
    note = f"<p>{html_text(table.note)}</p>" if table.note else ""
    return f"<h3>{html_text(table.title)}</h3><table>{head}<tbody>{body}</tbody></table>{note}"
