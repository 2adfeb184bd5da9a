"""The columns that the sites agreed on, and how a table's rows become numbers by them."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fedkin.core.releases import ColumnLayout
from fedkin.core.state import Values
from fedkin.core.text import some
from fedkin.data.augment import Marginals
from fedkin.data.findings import Finding
from fedkin.data.names import column_key, word_code
from fedkin.data.outliers import sentinel_in
from fedkin.data.readers.options import ReadOptions
from fedkin.data.readers.tables.grid import MOST_VALUES, Floats, Rows
from fedkin.data.readers.tables.sheets import Sheet, read_sheet
from fedkin.data.readers.tables.table import Table
from fedkin.data.readers.tables.totals import refuse_totals
from fedkin.errors import InputError

RARE = "(Rare)"  # no cell's category has a capital letter
FARTHEST = 1e6  # deviations from the mean; keeps a wild value finite in float32
FAR = 50  # deviations; a 1 among 2,500 zeros is about that far


@dataclass(frozen=True)
class Columns:
    """The agreed columns, each as the JSON that a run stores.

    A number gives (value - "mean") / "deviation", or 0 if it is empty, and is then clipped at
    "clip" deviations if the column has that entry. If the share "empty" is above 0, a second
    feature is 1 for an empty cell. A column with "categories" gives one feature for each. If
    the last is `RARE`, it stands for all that have no name, and else those count as empty.
    """

    columns: list[Values]

    @classmethod
    def unscaled(cls, names: Sequence[str]) -> "Columns":
        """Returns columns of which only the names are known."""
        plain = {"at_every_site": False, "mean": 0.0, "deviation": 1.0, "empty": 0.0}
        return cls([{"name": name} | plain for name in names])

    @property
    def names(self) -> list[str]:
        return [column["name"] for column in self.columns]

    @property
    def features(self) -> int:
        return sum(map(_width, self.columns))

    @property
    def spans(self) -> list[range]:
        """The positions of each column's features."""
        edges = np.cumsum([0, *map(_width, self.columns)])
        return [range(start, end) for start, end in itertools.pairwise(edges)]

    def layout(self) -> tuple[ColumnLayout, ...]:
        """Returns what a method is told of the columns."""
        layout = []
        for column, span in zip(self.columns, self.spans, strict=True):
            if "categories" in column:
                names, shares = tuple(column["categories"]), tuple(column["shares"])
                own: Values = {"categories": names, "shares": shares}
                own["has_empty"] = sum(shares) < 1 - 1e-9
                own["codes"] = tuple(map(word_code, names))
            else:
                own = {name: column[name] for name in ("mean", "deviation")}
                own["has_empty"] = bool(column["empty"])
            if span:
                own["key"] = column_key(column["name"])
                layout.append(ColumnLayout(column["name"], span.start, **own))
        return tuple(layout)

    def unclipped(self) -> "Columns":
        """Returns the same columns without clipping, so that their scaling can be undone."""
        return Columns([{k: v for k, v in each.items() if k != "clip"} for each in self.columns])

    def sheet(self, path: Path, settings: ReadOptions) -> Sheet:
        """Reads all the cells of a file of new examples, whose header names these columns."""
        keys = {column_key(column["name"]) for column in self.columns}
        return read_sheet(path, settings, expected=keys)

    def read(self, path: Path, settings: ReadOptions) -> Table:
        """Reads these columns of a file of new examples, which needs no labels."""
        keys = {column_key(column["name"]) for column in self.columns}
        sheet = self.sheet(path, settings)
        table = Table.of([sheet], sheet.names.keys() - keys, settings)
        refuse_totals(table)
        return replace(table, findings=table.findings + self.findings(table, np.arange(len(table))))

    def check(self, table: Table, needs_all: bool) -> str:
        """Returns a note on any columns that the table lacks. Refuses one that lacks too many.

        With ``needs_all``, that is any column that every site had.
        """
        lacking = [each for each in self.columns if column_key(each["name"]) not in table.cells]
        needed = [each for each in lacking if each["at_every_site"] and needs_all]
        names = some(each["name"] for each in needed or lacking)
        if needed or len(lacking) == len(self.columns):
            raise InputError(
                f"{table.paths[0]} has no column {names}, "
                "which the model needs. Add it, even if its cells are empty."
            )
        file = table.paths[0].name
        return names and f"{file} has no column {names}, so its cells count as empty."

    def encode(self, table: Table, rows: Rows) -> Tensor:
        """Returns those rows' features. A missing column counts as empty."""
        features = _zeros(len(rows), self.features)
        for column, span in zip(self.columns, self.spans, strict=True):
            key = column_key(column["name"])
            if "categories" in column:
                if key in table.cells:
                    numbers = _category_numbers(column, table, rows)[0]
                    if column["categories"][-1:] == [RARE]:
                        numbers[numbers == -2] = len(span) - 1
                    known = np.flatnonzero(numbers >= 0)
                    features[known, span.start + numbers[known]] = 1
                continue
            values = table.numbers(key, rows) if key in table.cells else np.full(len(rows), np.nan)
            is_empty = np.isnan(values)
            scaled = (values - column["mean"]) / column["deviation"]
            scaled[is_empty] = 0
            limit = column.get("clip", FARTHEST)
            features[:, span.start] = scaled.clip(-limit, limit)
            if column["empty"]:
                features[:, span.start + 1] = is_empty
        return torch.from_numpy(features)

    def findings(self, table: Table, rows: Rows) -> list[Finding]:
        """Lists the cells that `encode` clips or does not know, and those that look wrong."""
        findings = []
        for column in self.columns:
            if column_key(column["name"]) in table.cells:
                about = _about_categories if "categories" in column else _about_numbers
                findings += about(column, table, rows)
        return findings

    def unused(self, table: Table) -> list[Finding]:
        """Lists the table's other columns, for a site that has not seen the server's notes."""
        used = {column_key(column["name"]) for column in self.columns}
        others = [name for key, name in table.names.items() if key not in used]
        reason = f"the run does not use {some(others, 100)}"
        return [Finding("left out", "column", reason, "", len(others))] if others else []

    def marginals(self) -> Marginals:
        rows = []
        for number, column in enumerate(self.columns):
            if "categories" in column:
                edges = np.cumsum([0, *column["shares"]])
                rows += [(number, low, high, False) for low, high in itertools.pairwise(edges)]
            else:
                rows.append((number, column["empty"], 1, True))
                if column["empty"]:
                    rows.append((number, 0, column["empty"], False))
        return Marginals(*map(np.array, zip(*rows, strict=True)))


def cells_of(table: Table, rows: Rows, keys: Sequence[str]) -> Tensor:
    """Returns `Batch.cells`: each cell by itself, as a number or as the hash of a word."""
    found = np.tile([np.nan, -1.0], (len(rows), len(keys), 1))
    listed = set(map(column_key, table.settings.categorical))
    for at, key in enumerate(keys):
        if (cells := table.cells.get(key)) is None:
            continue
        numbers = cells.numbers[rows]
        is_number = np.isfinite(numbers) & (key not in listed and not cells.are_names)
        names, codes = cells.categories(rows[~is_number])
        found[is_number, at, 0] = numbers[is_number]
        found[~is_number, at, 1] = np.array([*map(word_code, names), -1])[codes]
    return torch.from_numpy(found)


def _width(column: Values) -> int:
    if "categories" in column:
        return len(column["categories"])
    return 2 if column["empty"] else 1


def _zeros(rows: int, features: int) -> np.ndarray:
    size = f"{rows:,} rows of {features:,} features"
    fix = "List the columns with the most categories in data.ignore, or use fewer rows."
    if rows * features > MOST_VALUES:
        raise InputError(f"{size} are over the limit of {MOST_VALUES:,} values. {fix}")
    try:
        return np.zeros((rows, features), dtype=np.float32)
    except MemoryError:
        raise InputError(f"{size} do not fit in memory. {fix}") from None


def _category_numbers(column: Values, table: Table, rows: Rows) -> tuple[Rows, list[str]]:
    """Returns each row's category (-1 if empty, -2 if unknown), and the unknown names."""
    names, codes = table.cells[column_key(column["name"])].categories(rows)
    known = {name: number for number, name in enumerate(column["categories"])}
    numbers = np.array([*(known.get(name, -2) for name in names), -1])
    return numbers[codes], sorted(set(names) - known.keys())


def _about_categories(column: Values, table: Table, rows: Rows) -> list[Finding]:
    numbers, unknown = _category_numbers(column, table, rows)
    fate = f"counts as {RARE}" if RARE in column["categories"] else "counts as empty"
    reason = f"in '{column['name']}', a category that is new, or too rare to name, {fate}"
    findings = table.about("changed", rows[numbers == -2], reason, unknown)
    respelt, spellings = table.cells[column_key(column["name"])].respelt(rows)
    reason = f"in '{column['name']}', the spellings of one number are one category"
    return findings + table.about("changed", respelt, reason, spellings)


def _about_numbers(column: Values, table: Table, rows: Rows) -> list[Finding]:
    name = column["name"]
    values = table.cells[column_key(name)].numbers[rows]
    hint = "If it stands for no value, list it in data.missing or data.recode"
    if "clip" in column:
        reason = f"in '{name}', a far value is clipped, unless data.clip = false. {hint}"
    else:
        reason = f"in '{name}', a value is very far from the rest. {hint}"
    is_far = np.abs(values - column["mean"]) > column.get("clip", FAR) * column["deviation"]
    shown = [f"{value:.15g}" for value in np.unique(values[is_far])[::-1]]
    findings = table.about(
        "changed" if "clip" in column else "warning", rows[is_far], reason, shown
    )
    if (sentinel := sentinel_in(values[~is_far & ~np.isnan(values)])) is not None:
        reason = f"in '{name}', one value recurs, and stands apart from the rest. {hint}"
        findings += table.about("warning", rows[values == sentinel], reason, [f"{sentinel:.15g}"])
    if _counts_up(values):
        reason = f"'{name}' counts up with the rows. If it numbers them, list it in data.ignore"
        findings.append(Finding("warning", "column", reason, table.paths[0].name))
    return findings


def _counts_up(values: Floats) -> bool:
    """Tells a number that a few rows share, as a patient's visits do, before the next one."""
    if len(values) < 2 or not values[-1] - values[0] > max(20, len(values) / 10):
        return False
    return bool(np.isin(np.diff(values), (0, 1)).all())
