"""A site's table: the columns of its files, each read both as numbers and as names."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from fedkin.core.text import some
from fedkin.data.findings import Action, Finding
from fedkin.data.names import SPECIAL_MISSING
from fedkin.data.readers.options import ReadOptions
from fedkin.data.readers.tables.cells import Cells, Fault
from fedkin.data.readers.tables.grid import Floats, Rows, about_cells
from fedkin.data.readers.tables.numbers import is_among
from fedkin.data.readers.tables.sheets import Sheet
from fedkin.data.readers.tables.values import read_cells
from fedkin.errors import InputError

CAUSES = {
    Fault.NONE: "is not a plain number, in a column of numbers. Correct the cell, list its value "
    "in data.missing, or list the column in data.categorical or data.ignore",
    Fault.DOUBTFUL: "could have a decimal mark or a mark between thousands. "
    'Set data.decimal to "." or ","',
    Fault.OTHER_MARK: "has another decimal mark than the other cells, or than data.decimal. "
    "Correct the cell or the setting",
    Fault.HAS_UNIT: "has a unit or a flag, in a column of numbers. Correct the cell, or list the "
    "column in data.numeric to read its numbers alone, or in data.categorical or data.ignore",
    Fault.OTHER_SIGN: "differs from the other cells in its unit, or its percent or currency sign. "
    "Write the whole column in one way",
    Fault.CENSORED: 'is beyond a limit. Set data.censored to "limit" to read it as that limit, '
    'or to "empty"',
    Fault.NO_DATE: "is not a date such as 2024-03-31. Correct the cell, or set data.date_format, "
    'such as "%d/%m/%Y"',
}


class BadCell(InputError):
    """An error about some values of one column, for which `init` can spell out the settings."""

    def __init__(self, message: str, column: str, values: Sequence[str]) -> None:
        super().__init__(message)
        self.column, self.values = column, values


@dataclass(frozen=True, eq=False)
class Table:
    """The rows of one or more files. Its columns are found by `column_key`."""

    names: dict[str, str]
    cells: dict[str, Cells]
    """The columns that can become features."""
    paths: list[Path]
    ends: Rows
    """The row at which each file ends."""
    lines: Rows
    settings: ReadOptions = field(default_factory=ReadOptions)
    targets: dict[str, Cells] = field(default_factory=dict)
    """The columns to predict, such as the label. `numbers` and `place` find these too."""
    findings: list[Finding] = field(default_factory=list)
    texts: Any = None
    """An Arrow array of each row's text, if the examples are texts. There are then no `cells`."""

    @classmethod
    def of(
        cls,
        sheets: Sequence[Sheet],
        without: Collection[str],
        settings: ReadOptions,
        targets: Collection[str] = (),
    ) -> "Table":
        """Joins some files' rows. The ``targets`` are among the columns ``without``."""
        names = {k: name for sheet in sheets for k, name in sheet.names.items() if k not in without}
        findings: list[Finding] = []
        each = []
        for sheet in sheets:
            if lacking := names.keys() - sheet.names.keys():
                raise InputError(
                    f"{sheet.path} has no column '{names[min(lacking)]}', as the others do."
                )
            cells, changes = (settings.decoder.cells or read_cells)(sheet, names, settings)
            for key in targets:
                cells[key], on_target = _target(sheet, key, settings)
                changes += [] if names else on_target  # beside features, `labels_in` tells them
            each.append(cells)
            findings += sheet.findings + changes
        lines = [sheet.lines for sheet in sheets]
        return cls(
            names,
            {key: Cells.joined([own[key] for own in each]) for key in names},
            [sheet.path for sheet in sheets],
            np.cumsum(list(map(len, lines)), dtype=np.int64),
            np.concatenate([np.arange(0), *lines]),
            settings,
            {key: Cells.joined([own[key] for own in each]) for key in targets},
            findings,
        )

    def __len__(self) -> int:
        return len(self.lines)

    def without(self, key: str) -> "Table":
        names = {other: name for other, name in self.names.items() if other != key}
        return replace(self, names=names, cells={other: self.cells[other] for other in names})

    def row_place(self, row: int) -> str:
        """Names a row, for a message."""
        path = self.paths[int(np.searchsorted(self.ends, row, side="right"))]
        return f"{path}, row {self.lines[row]}"

    def place(self, key: str, row: int) -> str:
        """Names a cell and its value, for a message."""
        cells = self.cells.get(key) or self.targets[key]
        value = cells.text_in(np.array([row]))[0].as_py()
        return f"{self.row_place(row)}: '{value[:40]}' in column '{cells.name}'"

    def numbers(self, key: str, rows: Rows) -> Floats:
        """Returns those rows' values, with NaN for an empty cell. Refuses any that is unclear."""
        cells = self.cells.get(key) or self.targets[key]
        is_bad = (cells.faults > 0) | (np.isnan(cells.numbers) & ~cells.is_empty)
        bad = rows[is_bad[rows]]
        if len(bad):
            bad = bad[~is_among(cells.text_in(bad), ["none"])]  # Python's word for a gap
        if len(bad):
            row = int(bad.min())
            fault = cells.faults[row]
            raise self.bad_cells(
                key, np.sort(bad[cells.faults[bad] == fault]), CAUSES[Fault(fault)]
            )
        return cells.numbers[rows]

    def bad_cells(self, key: str, rows: Rows, problem: str) -> BadCell:
        """Returns the error for some rows, which names the first."""
        cells = self.cells.get(key) or self.targets[key]
        values = cells.text_in(rows).unique().to_pylist()
        return BadCell(f"{self.place(key, int(rows[0]))} {problem}.", cells.name, values)

    def about(
        self, action: Action, rows: Rows, reason: str, values: Sequence[str] = ()
    ) -> list[Finding]:
        """Returns the account of one cell in each of some rows, which hold those ``values``."""
        rows = np.sort(rows)
        by_file = np.split(self.lines[rows], np.searchsorted(rows, self.ends[:-1]))
        shown = f": {some((value[:40] for value in values), 3)}" if values else ""
        return [
            replace(finding, place=finding.place + shown)
            for path, lines in zip(self.paths, by_file, strict=False)
            for finding in about_cells(action, path, lines, reason)
        ]


def _target(sheet: Sheet, key: str, settings: ReadOptions) -> tuple[Cells, list[Finding]]:
    """Reads a column to predict. In a file that lacks it, every cell is empty."""
    if key not in sheet.columns:
        return Cells.empty(key, len(sheet.lines)), []
    special = settings.model_copy(update={"missing": (*(settings.missing or ()), *SPECIAL_MISSING)})
    cells, changes = read_cells(sheet, [key], special, beside=sheet.names)
    return cells[key], changes
