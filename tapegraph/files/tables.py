"""CSV and Parquet files as named columns. DuckDB, from the ``tables`` extra, finds the dialect and parses them."""

import glob
import os
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NoReturn, Self

import numpy as np

from tapegraph.files.atomic import reading
from tapegraph.files.formats import Format, identify
from tapegraph.opcodes.dtypes import FLOATS, Array, DType
from tapegraph.opcodes.errors import FormatError, InputError, TapeError
from tapegraph.opcodes.tape_data import TapeData, listing

METADATA_KEY = "table"
_TEXT_SUFFIXES = (".csv", ".tsv", ".txt")
_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
_MAYBE_TEXT = (None, Format.EMPTY, Format.PHOTOGRAPH)
# Every row is read as text, as the header may not be the first. An apostrophe is no quote, and # starts no comment.
_CSV = """read_csv(
    ?, header = false, all_varchar = true, null_padding = true, quote = '"', comment = '', sample_size = -1,
    parallel = false
)"""
_ROWS_SEARCHED = 50
_WITH_COMMA = r"[+-]?\d*,\d+([eE][+-]?\d+)?"
_THOUSANDS = r"[+-]?[1-9]\d{0,2},\d{3}"


@dataclass(frozen=True)
class Layout:
    """How a tape was trained on a table. It is kept in the file, so that ``run`` takes the same columns."""

    columns: tuple[str, ...] = ()
    label: str = ""
    classes: tuple[str, ...] = ()

    @classmethod
    def of(cls, data: TapeData) -> Self:
        try:
            stored = data.metadata.get(METADATA_KEY, cls().packed())
            return cls(tuple(map(str, stored["columns"])), str(stored["label"]), tuple(map(str, stored["classes"])))
        except (KeyError, TypeError):
            raise FormatError(f"the tape's metadata {METADATA_KEY!r} is malformed") from None

    def packed(self) -> dict[str, Any]:
        return {"columns": list(self.columns), "label": self.label, "classes": list(self.classes)}


def is_table(path: Path) -> bool:
    """Text has no signature, so its extension counts. A header such as "BMI" begins as a picture does."""
    with reading(path) as file:
        kind = identify(file)
    suffix = path.suffix.lower()
    return kind is Format.PARQUET or (kind in _MAYBE_TEXT and suffix in _TEXT_SUFFIXES) or suffix in _WORKBOOK_SUFFIXES


@contextmanager
def open_table(path: Path, known: Collection[str]) -> Iterator["Table"]:
    """``known`` are names by which to tell the header from any titles above it."""
    if path.suffix.lower() in _WORKBOOK_SUFFIXES:
        raise FormatError(f"{path} is a spreadsheet's workbook: save the sheet as CSV, and give that")
    try:
        import duckdb
        import ftfy
    except ImportError:
        raise TapeError("reading tables needs DuckDB and ftfy: pip install 'tapegraph[tables]'") from None
    with reading(path) as file:
        content = None if identify(file) is Format.PARQUET else file.read()
    with TemporaryDirectory() as folder:
        source = path.absolute() if content is None else Path(folder, "table.csv")
        if content is not None:
            try:
                text, _ = ftfy.guess_bytes(content)
            except UnicodeError as error:
                raise FormatError(f"{path}: the text is damaged: {error}") from None
            # DuckDB refuses a file that mixes line ends.
            source.write_text(text.replace("\r\n", "\n").replace("\r", "\n"), "utf-8", newline="")
        # It would otherwise download extensions, and spill into the working folder.
        with duckdb.connect(config={"autoinstall_known_extensions": False, "temp_directory": folder}) as database:
            try:
                database.execute("SET enable_progress_bar = false")
                reader = "read_parquet(?, hive_partitioning = false)" if content is None else _CSV
                database.execute(f"CREATE TABLE stored AS FROM {reader}", [glob.escape(os.fspath(source))])
                yield Table(path, database, None if content is None else known)
            except duckdb.Error as error:
                reason = str(error).split("\nPossible")[0].replace(os.fspath(source), os.fspath(path)).strip()
                raise FormatError(f"{path}: cannot read the table: {reason}") from None


def _name(cell: str | None) -> str:
    return unicodedata.normalize("NFC", cell or "").strip()


def _known_names(row: Sequence[str], known: Collection[str]) -> int:
    """Among numbers, a cell that equals a name is a value, as the label "y" for yes is."""
    return 0 if any(is_number(cell) and cell not in known for cell in row) else len(set(row) & set(known))


class Table:
    """The rows below the header, without the empty ones. Messages count them from 1."""

    def __init__(self, path: Path, database: Any, known: Collection[str] | None) -> None:
        """``known`` is None where the columns already have their names."""
        self.path, self._database = path, database
        header = [each[0] for each in database.execute("FROM stored LIMIT 0").description]
        cells = [f"nullif(trim(#{at + 1}::VARCHAR, ' \t\u00a0'), '') AS c{at}" for at in range(len(header))]
        filled = f"concat({', '.join(f'c{at}' for at in range(len(header)))}, '') <> ''"
        database.execute(f"CREATE TABLE cells AS FROM (SELECT {', '.join(cells)} FROM stored) WHERE {filled}")
        database.execute("DROP TABLE stored")
        self._first = 0
        if known is not None:
            self._first, header = self._header(known)
        self._count: int = database.execute("SELECT count(*) FROM cells").fetchone()[0] - self._first
        if not self._count:
            raise InputError(f"{path} has no rows below its header")
        self._places: dict[str, int] = {}
        self.notes: list[str] = []
        for place, name in enumerate(map(_name, header)):
            if name and self._places.setdefault(name, place) != place:
                raise InputError(f"{path} has two columns with the name {name!r}")
            if not name and (rows := self._rows_where(f"c{place} IS NOT NULL")):
                if self._places:  # A separator inside a cell has moved the rest of its row along.
                    raise InputError(f"{path}: row {rows[0] + 1} has a value in column {place + 1}, which has no name")
                self.notes.append(f"not used from {path}: column {place + 1}, which has no name")

    def __len__(self) -> int:
        return self._count

    @property
    def names(self) -> list[str]:
        return list(self._places)

    def words(self, name: str) -> tuple[list[str], Array]:
        """A column's different cells, in sorted order, and for each row the position of its own among them."""
        if empty := self._rows_where(f"c{self._places[name]} IS NULL"):
            self.refuse(empty[0], name, "")
        (cells,) = self._selected([f"nfc_normalize(c{self._places[name]})"])
        words, positions = np.unique(cells, return_inverse=True)
        return words.tolist(), positions

    def numbers(self, names: Sequence[str], dtype: DType) -> Array:
        """(rows, names). TRUE and FALSE are 1 and 0."""
        cells = [f"c{self._places[name]}" for name in names]
        written = [f"replace({cell}, ',', '.')" for cell in cells] if self._has_decimal_commas() else cells
        truths = [f"CASE lower({cell}) WHEN 'true' THEN 1 WHEN 'false' THEN 0 ELSE 'nan'::DOUBLE END" for cell in cells]
        parsed = [f"coalesce(try_cast({cell} AS DOUBLE), {truth})" for cell, truth in zip(written, truths, strict=True)]
        values = np.stack(self._selected(parsed), 1)
        with np.errstate(all="ignore"):
            converted = values.astype(dtype)
        good = np.isfinite(converted) if dtype in FLOATS else converted == values
        if not good.all():
            row, column = map(int, np.argwhere(~good)[0])
            rule = f"which {dtype} cannot hold" if np.isfinite(values[row, column]) else "which is not a number"
            self.refuse(row, names[column], rule, int(np.count_nonzero(~good)) - 1)
        return converted

    def refuse(self, row: int, name: str, rule: str, more: int = 0) -> NoReturn:
        cells = self._database.execute("FROM cells WHERE rowid = ?", [self._first + int(row)]).fetchone()
        cell = cells[self._places[name]]
        problem = "is empty" if cell is None else f"holds {cell!r}, {rule}"
        if cell is not None and "," in cell and cell.replace(",", "").replace(".", "").lstrip("+-").isdigit():
            problem += "; write all numbers with a decimal point, and no separator of thousands"
        others = f"; {more:,} more {'cell is' if more == 1 else 'cells are'} bad too" if more else ""
        shown = listing([each or "" for each in cells], 8)
        raise InputError(f"{self.path}: row {row + 1}, column {name!r} {problem}{others}\nthe row is {shown}")

    def _header(self, known: Collection[str]) -> tuple[int, list[str]]:
        """The number of rows up to and with it, and its cells. It has the most known names, and then the most cells."""
        rows = [
            list(map(_name, row)) for row in self._database.execute(f"FROM cells LIMIT {_ROWS_SEARCHED}").fetchall()
        ]
        if not rows:
            raise InputError(f"{self.path} is empty")
        width = max(sum(map(bool, row)) for row in rows)
        # A title fills one cell or two, and a header may leave the first empty.
        ranks = [(_known_names(row, known), sum(map(bool, row)) >= max(min(2, width), width - 1)) for row in rows]
        at = ranks.index(max(ranks))
        if not ranks[at][0] and all(is_number(cell) for cell in rows[at] if cell):
            raise InputError(f"{self.path} needs a header that names its columns, but begins with {listing(rows[at])}")
        return at + 1, rows[at]

    def _has_decimal_commas(self) -> bool:
        """If some comma cannot separate thousands, and no number has a point."""
        cells = [f"c{place}" for place in self._places.values()]
        commas = [
            f"regexp_full_match({each}, '{_WITH_COMMA}') AND NOT regexp_full_match({each}, '{_THOUSANDS}')"
            for each in cells
        ]
        points = [f"contains({each}, '.') AND try_cast({each} AS DOUBLE) IS NOT NULL" for each in cells]
        return bool(
            self._rows_where(f"true IN [{', '.join(commas)}]")
            and not self._rows_where(f"true IN [{', '.join(points)}]")
        )

    def _rows_where(self, condition: str) -> list[int]:
        """The first, or none."""
        query = f"SELECT rowid FROM cells WHERE rowid >= {self._first} AND {condition} ORDER BY rowid LIMIT 1"
        return [row - self._first for (row,) in self._database.execute(query).fetchall()]

    def _selected(self, expressions: Sequence[str]) -> list[Array]:
        named = ", ".join(f"{each} AS v{at}" for at, each in enumerate(expressions))
        return list(
            self._database.execute(f"SELECT {named} FROM cells WHERE rowid >= {self._first}").fetchnumpy().values()
        )


def is_number(cell: str) -> bool:
    try:
        float(cell.replace(",", "."))
    except ValueError:
        return False
    return True
