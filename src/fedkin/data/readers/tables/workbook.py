"""The rows of an xlsx workbook. A cell that is stored as a number keeps that number."""

import itertools
import re
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from fedkin.core.text import some
from fedkin.data.findings import Finding
from fedkin.data.names import name_key
from fedkin.data.readers.tables.grid import LARGEST_FILE, Row, StoredNumber


def read_workbook(path: Path, wanted: str | None) -> tuple[list[Row], list[Finding]]:
    """Returns the rows of the sheet ``wanted``, or of the only one that holds a table."""
    with zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > LARGEST_FILE:
            raise ValueError("it unpacks to over 4 GB. Save it as CSV or Parquet")
    with warnings.catch_warnings(), path.open("rb") as file:
        warnings.simplefilter("ignore")  # about styles and extensions, which do not matter here
        sheets = _sheets(file, with_formulas=False)
        sheet = _chosen(sheets, wanted)
        errors: list[str] = []
        valueless: set[str] = set()
        rows = list(_rows(sheet, errors, valueless))
        merged = _merged_downward(sheet)
        formulas = []
        if valueless:  # only a second reading tells a formula from an empty cell with a style
            again = _sheets(file, with_formulas=True)[sheets.index(sheet)]
            cells = itertools.chain.from_iterable(again.iter_rows())
            formulas = [c.coordinate for c in cells if c.data_type == "f"]
            formulas = [place for place in formulas if place in valueless]

    findings = []
    if others := [other.title for other in sheets if other is not sheet]:
        place = f"{path.name}: '{sheet.title}', and not {some(others)}"
        findings.append(Finding("warning", "file", "only one of its sheets is read", place))
    if merged:
        reason = "of cells that are merged across rows, only the first row has the value"
        findings.append(
            Finding("warning", "cell", reason, f"{path.name}, {some(merged)}", len(merged))
        )
    for places, reason in (
        (errors, "an error such as #DIV/0! counts as empty"),
        (formulas, "a formula with no stored value counts as empty. Save it in a spreadsheet"),
    ):
        if places:
            place = f"{path.name}, {some(places)}"
            findings.append(Finding("changed", "cell", reason, place, len(places)))
    return rows, findings


def _sheets(file: IO[bytes], with_formulas: bool) -> list[Any]:
    import openpyxl  # slow to import, and seldom needed

    book = openpyxl.load_workbook(file, read_only=True, data_only=not with_formulas)
    sheets: list[Any] = book.worksheets
    for sheet in sheets:
        sheet.reset_dimensions()  # writers often state them wrongly
    return sheets


def _chosen(sheets: list[Any], wanted: str | None) -> Any:
    if named := [sheet for sheet in sheets if name_key(sheet.title) == name_key(wanted or "")]:
        return named[0]
    visible = [sheet for sheet in sheets if sheet.sheet_state == "visible"]
    tables = [sheet for sheet in visible if _looks_like_a_table(sheet)] or visible[:1]
    if len(tables) != 1:
        titles = some(sheet.title for sheet in tables)
        raise ValueError(f"its sheets {titles} each hold a table. Name one in data.sheet")
    return tables[0]


def _merged_downward(sheet: Any) -> list[str]:
    """Returns ranges such as E2:E9. openpyxl lists them only if it holds the whole workbook."""
    with sheet._get_source() as source:
        ranges = re.findall(rb'mergeCell ref="([A-Z]+(\d+):[A-Z]+(\d+))"', source.read())
    return [name.decode() for name, top, bottom in ranges if top != bottom]


def _looks_like_a_table(sheet: Any) -> bool:
    first = itertools.islice(_rows(sheet, [], set()), 100)
    return sum(sum(map(bool, cells)) > 1 for _, cells in first) > 1


def _rows(sheet: Any, errors: list[str], valueless: set[str]) -> Iterator[Row]:
    """Also collects the places of errors, and of cells that exist but have no value."""
    for line, cells in enumerate(sheet.iter_rows(), 1):
        for cell in cells:
            if cell.data_type == "e":
                errors.append(cell.coordinate)
            elif cell.value is None and cell.data_type == "n" and hasattr(cell, "coordinate"):
                valueless.add(cell.coordinate)
        yield line, [_text(cell) for cell in cells]


def _text(cell: Any) -> str:
    value = cell.value
    if value is None or cell.data_type == "e":
        return ""
    if type(value) not in (int, float):
        return str(value)
    if value % 1 or abs(value) >= 1e15:
        return StoredNumber(str(value), float(value))
    # An id such as 007 is stored as 7, with a format that shows the zeros.
    digits = len(cell.number_format) if re.fullmatch("0+", cell.number_format) else 1
    return StoredNumber(f"{int(value):0{digits}}", float(value))
