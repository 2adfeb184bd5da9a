"""A file's header and cells, and the account of whatever stands above, between and beside them."""

import itertools
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from fedkin.data.findings import Finding
from fedkin.data.names import column_key, tidy
from fedkin.data.readers.locations import reading
from fedkin.data.readers.options import ReadOptions
from fedkin.data.readers.tables.delimited import Delimited
from fedkin.data.readers.tables.grid import (
    LARGEST_FILE,
    MOST_CHARACTERS,
    Floats,
    Grid,
    Rows,
    as_text,
    require_at_most,
    require_size,
)
from fedkin.data.readers.tables.layout import Layout
from fedkin.data.readers.tables.parquet import read_parquet_table
from fedkin.data.readers.tables.workbook import read_workbook

SUFFIXES = (".csv", ".tsv", ".xlsx", ".xlsm", ".parquet")
OTHER_SPREADSHEETS = (".xls", ".ods", ".numbers")
OTHER_PROGRAMS = {
    ".dta": "Stata",
    **dict.fromkeys((".sav", ".zsav", ".por"), "SPSS"),
    **dict.fromkeys((".sas7bdat", ".xpt"), "SAS"),
    **dict.fromkeys((".rds", ".rda", ".rdata"), "R"),
    ".mat": "MATLAB",
    ".jmp": "JMP",
    ".arff": "Weka",
    **dict.fromkeys((".mdb", ".accdb"), "Access"),
    **dict.fromkeys((".pkl", ".pickle"), "Python"),
    **dict.fromkeys((".feather", ".arrow"), "Arrow"),
}
COMPRESSED = (b"\x1f\x8b", b"\xfd7zX", b"\x28\xb5\x2f\xfd", b"7z\xbc\xaf")  # gzip, xz, zstd, 7z


@dataclass(frozen=True)
class Sheet:
    """The table in one file. Its columns are found by `column_key`."""

    path: Path
    names: dict[str, str]
    columns: dict[str, Any]
    """Arrow arrays of trimmed text, with "" for an empty cell, or of Parquet's own numbers."""
    stored: dict[str, Floats]
    """The cells that the file itself stores as numbers, with NaN for the others."""
    lines: Rows
    """Each row's number, as an editor or a spreadsheet shows it."""
    separator: str | None
    findings: list[Finding]

    def text(self, key: str) -> list[str]:
        if key not in self.columns:
            return [""] * len(self.lines)
        return as_text(self.columns[key]).to_pylist()


def read_sheet(
    path: Path,
    settings: ReadOptions,
    expected: Collection[str] = (),
    may_be_ragged: bool = False,
) -> Sheet:
    """Reads a CSV, TSV, xlsx or Parquet file.

    ``expected`` holds the keys of columns that mark the header, should a title precede it.
    """
    layout = Layout(path, expected, settings.decoder.layout, column_key(settings.text or ""))
    with reading(path, "a table"):
        require_at_most(path.stat().st_size, LARGEST_FILE, "bytes")
        with path.open("rb") as file:
            start = file.read(4)  # what a file is called is no sure sign of what it is
        if start == b"PAR1":
            return _sheet(path, *read_parquet_table(path, settings), separator=None)
        if start == b"\xd0\xcf\x11\xe0" or path.suffix.lower() in OTHER_SPREADSHEETS:
            raise ValueError("this format, or a password, is not supported. Save it as xlsx or CSV")
        if program := OTHER_PROGRAMS.get(path.suffix.lower()):
            raise ValueError(f"it is a file of {program}. Save it as CSV, xlsx or Parquet")
        if start.startswith(COMPRESSED):
            raise ValueError("it is compressed. Unpack it first")
        if start == b"PK\x03\x04":
            return _from_workbook(layout, settings)
        return _from_text(layout, settings, may_be_ragged)


def _from_workbook(layout: Layout, settings: ReadOptions) -> Sheet:
    path = layout.path
    rows, findings = read_workbook(path, settings.sheet)
    names, body, above = layout.split(iter(rows))
    require_size(len(rows), len(names))
    grid = Grid.of_rows(body, len(names), may_be_ragged=True, is_typed=True)
    grid, between = layout.without_filler(grid, names)
    return _sheet(path, names, grid, findings + above + between, separator=None)


def _from_text(layout: Layout, settings: ReadOptions, may_be_ragged: bool) -> Sheet:
    path = layout.path
    text = Delimited.read(path, settings)
    names, body, above = layout.split(text.rows())
    grid, first = None, list(itertools.islice(body, 1))
    if first:
        grid = text.regular_grid(first[0][0], len(names))
    if grid is None:
        grid = Grid.of_rows(itertools.chain(first, body), len(names), may_be_ragged, is_typed=False)
    grid, between = layout.without_filler(grid, names)
    return _sheet(path, names, grid, text.findings + above + between, text.separator)


def _sheet(
    path: Path, names: Sequence[str], grid: Grid, findings: list[Finding], separator: str | None
) -> Sheet:
    keys = [re.sub(r"^unnamed: \d+$", "", column_key(name)) for name in names]
    if twice := [key for key, count in Counter(keys).items() if key and count > 1]:
        raise ValueError(f"it has two columns named '{twice[0]}'. Rename one")
    sheet = Sheet(path, {}, {}, {}, grid.lines, separator, findings)
    for at, (key, name, chunks) in enumerate(zip(keys, names, grid.columns, strict=True)):
        column = chunks.combine_chunks()
        if column.type == pa.large_string():
            # Parquet's text alone is not yet trimmed, and trimming again would take time.
            column = pc.utf8_trim_whitespace(column) if separator is None else column
            _refuse_long_cells(column, grid.lines)
        if key:
            sheet.names[key] = tidy(name)
            sheet.columns[key] = column
            if at in grid.stored:
                sheet.stored[key] = grid.stored[at]
        elif pc.any(pc.not_equal(as_text(column), "")).as_py():
            if sheet.names:
                raise ValueError(f"its column {at + 1} has values but no heading. Name it")
            place = f"{path.name}, column {at + 1}"
            findings.append(Finding("left out", "column", "an index, with no heading", place))
    return sheet


def _refuse_long_cells(column: Any, lines: Rows) -> None:
    if (pc.max(pc.binary_length(column)).as_py() or 0) > MOST_CHARACTERS:
        lengths = pc.utf8_length(column).to_numpy()
        what = f"characters in a cell of row {lines[lengths.argmax()]}"
        require_at_most(int(lengths.max()), MOST_CHARACTERS, what)
