"""Which of a file's rows hold examples, and the account of those that do not."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedkin.data.findings import Finding
from fedkin.data.names import column_key
from fedkin.data.readers.decoder import LiteralLayout
from fedkin.data.readers.tables import header
from fedkin.data.readers.tables.grid import (
    Grid,
    Row,
    Rows,
    as_mask,
    is_blank,
    left_out_rows,
    require_size,
)
from fedkin.data.readers.tables.numbers import matches

HEAD_ROWS = 201


@dataclass(frozen=True)
class Layout:
    """What is known of a file's header before it is found."""

    path: Path
    expected: Collection[str]
    """The keys of some columns that it may have."""
    literal: LiteralLayout | None = None
    text: str = ""
    """The key of a column of texts. A row with one is an example, whatever it looks like."""

    def split(self, rows: Iterator[Row]) -> tuple[list[str], Iterator[Row], list[Finding]]:
        """Returns the header, the rows below it and any units, and the account of the rest."""
        read: list[Row] = []
        filled: list[Row] = []
        for row in rows:
            require_size(len(read), columns=0)
            read.append(row)
            if not is_blank(row[1]):
                require_size(len(filled), len(row[1]))
                filled.append(row)
            if len(filled) == HEAD_ROWS:
                break
        if not filled:
            raise ValueError("it is empty")

        head = [cells for _, cells in filled]
        rules = self.literal or header
        at = header.header_position(head, self.expected, rules.starts_with_comment)
        if not self.literal and header.is_undivided(head[at:]):
            raise ValueError(
                "each row is one cell. Put commas, semicolons or tabs between the cells, "
                "and no quotes around whole rows"
            )
        if not self.literal and header.starts_with_values(head[at:], self.expected):
            raise ValueError(f"row {filled[at][0]} holds values, not names. Add a header row")
        has_units = not self._has_texts(head[at]) and rules.starts_with_units(head[at + 1 :])
        units = [filled[at + 1][0]] if has_units else []
        last = max(filled[at][0], *units, 0)
        blank = [line for line, cells in read if line < last and is_blank(cells)]
        findings = [
            *left_out_rows(self.path, [line for line, _ in filled[:at]], "above the header"),
            *left_out_rows(self.path, units, "units, and no values"),
            *left_out_rows(self.path, blank, "empty"),
        ]
        names = head[at]
        while not names[-1].strip():
            names = names[:-1]
        return names, itertools.chain((row for row in read if row[0] > last), rows), findings

    def _has_texts(self, headings: Sequence[str]) -> bool:
        return bool(self.text) and self.text in map(column_key, headings)

    def without_filler(self, grid: Grid, names: Sequence[str]) -> tuple[Grid, list[Finding]]:
        """Drops empty rows, notes, and repeats of the header in files that were joined."""
        columns = [pc.utf8_trim_whitespace(column) for column in grid.columns]
        headings = [name.strip() for name in names]
        blank = _rows_among(columns, [[""]] * len(names))
        repeats = _rows_among(columns, [[heading] for heading in headings])
        notes = np.arange(0)
        if not self.literal:
            _refuse_another_header(columns, headings, grid.lines, repeats)
            notes = notes if self._has_texts(names[:1]) else _notes(columns, repeats)
        findings = [
            *left_out_rows(self.path, sorted([*grid.blank_lines, *grid.lines[blank]]), "empty"),
            *left_out_rows(self.path, grid.lines[repeats], "a repeat of the header"),
            *left_out_rows(self.path, grid.lines[notes], "a note, and no values"),
        ]
        filler = np.concatenate([blank, repeats, notes])
        if not len(filler):
            return Grid(columns, grid.lines, grid.stored), findings
        kept = np.delete(np.arange(len(grid.lines)), filler)
        stored = {at: numbers[kept] for at, numbers in grid.stored.items()}
        return Grid([column.take(kept) for column in columns], grid.lines[kept], stored), findings


def _refuse_another_header(
    columns: Sequence[Any], headings: Sequence[str], lines: Rows, repeats: Rows
) -> None:
    """Below a header in another order, every value would be read in the wrong column."""
    if all(map(header.NUMBER.fullmatch, headings)):
        return
    for row in np.setdiff1d(_rows_among(columns, [headings] * len(headings)), repeats)[:HEAD_ROWS]:
        if sorted(column[row].as_py() for column in columns) == sorted(headings):
            raise ValueError(
                f"row {lines[row]} repeats the header in another order. "
                "Give all the rows one order of columns"
            )


def _notes(columns: Sequence[Any], repeats: Rows) -> Rows:
    """Finds captions and footnotes: words alone in a row, in a column that has no other spaces."""
    if len(columns) < 3:
        return np.arange(0)
    alone = _rows_among(columns[:0:-1], [[""]] * (len(columns) - 1))
    notes = alone[matches(columns[0].take(alone), r"\pL.* | .*\pL")]
    if not len(notes):
        return notes
    others = np.delete(matches(columns[0], " "), np.concatenate([alone, repeats]))
    return notes if len(others) > len(notes) and not others.any() else notes[:0]


def _rows_among(columns: Sequence[Any], cells: Sequence[Sequence[str]]) -> Rows:
    """Returns the rows in which each column holds one of the cells that are given for it."""
    rows = np.arange(len(columns[0]))
    for column, own in zip(columns, cells, strict=True):
        if len(rows):
            left = column if len(rows) == len(column) else column.take(rows)
            rows = rows[as_mask(pc.is_in(left, pa.array(own, column.type)))]
    return rows
