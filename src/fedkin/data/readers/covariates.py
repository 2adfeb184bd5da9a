"""Covariates as a table: from a site's details, or from the files beside new examples."""

import logging
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from torch import Tensor

from fedkin.core.text import printable, some
from fedkin.data.findings import Action, Finding
from fedkin.data.names import column_key
from fedkin.data.readers.images.folders import TABLES, Listing, labels_files_in
from fedkin.data.readers.images.labels import Finder, file_column, read_labels_sheet
from fedkin.data.readers.locations import children
from fedkin.data.readers.options import ReadOptions
from fedkin.data.readers.paths import kind_of
from fedkin.data.readers.records import Records
from fedkin.data.readers.tables.columns import Columns
from fedkin.data.readers.tables.grid import Rows, as_text
from fedkin.data.readers.tables.sheets import Sheet
from fedkin.data.readers.tables.table import Table
from fedkin.errors import InputError

FOLDERS_UP = 2
"""How far above some new files their labels file may stand, as it does above a class's folder."""
log = logging.getLogger("fedkin")


@dataclass(frozen=True, eq=False)
class Gathered(Table):
    """A table whose rows were gathered by example, so that a message names the example."""

    place_of: Callable[[int], str] = str

    @classmethod
    def from_text(
        cls, text: Mapping[str, Any], rows: int, settings: ReadOptions, place: Callable[[int], str]
    ) -> "Gathered":
        """Reads Arrow arrays, by heading, as the cells of any table are."""
        names = {column_key(heading): heading for heading in text}
        columns = {key: as_text(text[heading]) for key, heading in names.items()}
        sheet = Sheet(Path("covariates"), names, columns, {}, np.arange(rows), None, [])
        table = Table.of([sheet], (), settings)
        findings = [replace(finding, place="") for finding in table.findings]
        return cls(**vars(replace(table, findings=findings)), place_of=place)

    def row_place(self, row: int) -> str:
        return self.place_of(row)

    def about(
        self, action: Action, rows: Rows, reason: str, values: Sequence[str] = ()
    ) -> list[Finding]:
        if not len(rows):
            return []
        place = self.row_place(int(rows.min())) + " and others" * (len(rows) > 1)
        shown = f": {some((value[:40] for value in values), 3)}" if values else ""
        return [Finding(action, "cell", reason, place + shown, len(rows))]


def among_details(records: Records, keys: Collection[str], settings: ReadOptions) -> Gathered:
    """Returns those of a site's details that have these keys, with one row an example."""

    def place(at: int) -> str:
        if records.files or not isinstance(records.store, Table):
            return _row_of(records.files[at] if records.files else f"example {at + 1}")
        return records.store.row_place(int(records.rows[at]))

    text = {name: own for name, own in records.details.text.items() if column_key(name) in keys}
    return Gathered.from_text(text, len(records), settings, place)


@dataclass(frozen=True)
class NewCovariates:
    """The features of the covariates of the examples at a path, by item."""

    rows: Mapping[str, int]
    features: Tensor
    """After those rows, any more are empty."""

    @classmethod
    def read(cls, path: Path, columns: Columns, settings: ReadOptions) -> "NewCovariates":
        """A table holds them itself. Images and texts in files have a labels file beside them."""
        if not path.exists():
            raise InputError(f"There is nothing at {path}.")
        if path.is_file() and path.name.lower().endswith(TABLES) and kind_of(path) == "table":
            table = columns.read(path, settings)
            columns.check(table, needs_all=True)
            items, findings = [str(row + 1) for row in range(len(table))], table.findings
        else:
            items, table = _from_labels_files(path, columns, settings)
            findings = table.findings + columns.findings(table, np.arange(len(items)))
        for finding in findings:
            log.warning("%s", printable(str(finding)))
        features = columns.encode(table, np.arange(len(table)))
        return cls({item: row for row, item in enumerate(items)}, features)

    def of(self, items: Sequence[str]) -> Tensor:
        if unlisted := [item for item in items if item not in self.rows]:
            reason = "the labels file omits them, so their covariates count as empty"
            finding = Finding("warning", "file", reason, some(unlisted, 3), len(unlisted))
            log.warning("%s", printable(str(finding)))
        return self.features[[self.rows.get(item, -1) for item in items]]


def from_values(given: Any, columns: Columns, settings: ReadOptions) -> Tensor:
    """Returns the features of a DataFrame, or of a dict with a list for each column."""
    try:
        frame = pa.table(given)
    except (TypeError, ValueError, pa.ArrowException) as error:
        raise InputError(f"The covariates must be columns of equal length: {error}") from error
    headings = {column_key(name): name for name in frame.column_names}
    if lacking := [name for name in columns.names if column_key(name) not in headings]:
        raise InputError(f"The covariates have no column {some(lacking)}, which the model needs.")
    text = {name: frame[headings[column_key(name)]].combine_chunks() for name in columns.names}
    table = Gathered.from_text(text, len(frame), settings, lambda row: f"Row {row + 1}")
    return columns.encode(table, np.arange(len(table)))


def _from_labels_files(
    path: Path, columns: Columns, settings: ReadOptions
) -> tuple[list[str], Gathered]:
    """Returns the items that are listed, and their rows, which an empty one follows."""
    whole, names = Path(os.path.abspath(path)), {column_key(n): n for n in columns.names}  # noqa: PTH100
    folder = whole if path.is_dir() else whole.parent
    if (listing := _with_labels_file(folder, path.is_dir(), settings)) is None:
        raise InputError(
            f"The model also reads {some(names.values())}, and {path} has no labels file to give "
            "them. Put a labels.csv beside the files, with a column 'file' and those."
        )
    cells: dict[Path, dict[str, str]] = defaultdict(dict)
    files, found = labels_files_in(listing, settings), set[str]()
    for prefix, file in files.items():  # an inner one outranks an outer one, as in training
        sheet = read_labels_sheet(file, settings)
        found |= sheet.names.keys()
        every = (*listing.images, *listing.documents)
        finder = Finder([name[len(prefix) :] for name in every if name.startswith(prefix)])
        for name, row in _by_file(sheet, finder, names).items():
            cells[file.parent / name] |= row
    first = next(iter(files.values()))
    if lacking := [name for key, name in names.items() if key not in found]:
        raise InputError(
            f"{first} has no column {some(lacking)}, which the model needs. Add it, even if its "
            "cells are empty."
        )
    rows = {
        file.relative_to(folder).as_posix(): row
        for file, row in cells.items()
        if file.is_relative_to(whole)
    }
    if not rows:
        raise InputError(f"{first} has no row about {path}. Add one for each file.")
    text = {
        name: pa.array([*(row.get(key, "") for row in rows.values()), ""], pa.large_string())
        for key, name in names.items()
    }
    items = list(rows)
    return items, Gathered.from_text(text, len(rows) + 1, settings, lambda at: _row_of(items[at]))


def _with_labels_file(folder: Path, has_inner: bool, settings: ReadOptions) -> Listing | None:
    """Lists the folder, or else the nearest one above it, if it has a labels file."""
    if has_inner and labels_files_in(listing := Listing.of(folder), settings):
        return listing
    for each in (folder, *folder.parents[:FOLDERS_UP]):
        own = [entry.name for entry in children(each) if entry.is_file()]
        if labels_files_in(Listing(each, {}, own, []), settings):
            return Listing.of(each)
    return None


def _by_file(sheet: Sheet, finder: Finder, keys: Collection[str]) -> dict[str, dict[str, str]]:
    """Returns each file's cells in those columns. A row about any other file is passed over."""
    column = file_column(sheet, [key for key in sheet.names if key not in keys], finder)
    if column is None:
        raise InputError(f"{sheet.path} has no column that names the files. Head it 'file'.")
    texts = {key: sheet.text(key) for key in keys if key in sheet.names}
    rows: dict[str, dict[str, str]] = {}
    for at, written in enumerate(sheet.text(column)):
        where, found = f"{sheet.path}, row {sheet.lines[at]}", finder.find(written)
        if found[1:]:
            raise InputError(
                f"{where}: the file '{written}' could be any of {some(found)}. "
                "Write more of its path."
            )
        row = {key: own[at] for key, own in texts.items()}
        if found and rows.setdefault(found[0], row) != row:
            raise InputError(f"{where}: an earlier row gives '{found[0]}' other values. Keep one.")
    return rows


def _row_of(file: str) -> str:
    return f"the labels file's row for {file}"
