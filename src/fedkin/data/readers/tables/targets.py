"""The columns to predict, where they hold something other than a class."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from fedkin.data.account import Finding
from fedkin.data.names import column_key, value_key
from fedkin.data.readers.options import ReadOptions
from fedkin.data.readers.tables.grid import Floats
from fedkin.data.readers.tables.labels import Names
from fedkin.data.readers.tables.sheets import Sheet
from fedkin.data.readers.tables.table import Table
from fedkin.errors import InputError, suggest
from fedkin.tasks import TASKS

LARGEST = 1e15  # squares must stay well within float32, in which models compute


def event_key(settings: ReadOptions) -> str:
    """Returns the key of the event column, or "" if the task has none."""
    return column_key(settings.event or "")


def targets_in(
    sheet: Sheet, label: str, settings: ReadOptions
) -> tuple[Names, Floats, list[Finding]]:
    """Returns each row's stratum or None, its target, and what reading them found."""
    task = TASKS[settings.task]
    keys = {name: column_key(getattr(settings, name) or "") for name in task.columns}
    keys["label"] = label
    for name, key in keys.items():
        if label in sheet.columns and key not in sheet.columns:
            asked = getattr(settings, name)
            hint = suggest(asked, list(sheet.names.values())[:100])
            raise InputError(f"{sheet.path} has no column '{asked}' (data.{name}). {hint}")
    table = Table.of([sheet], sheet.names.keys(), settings, targets=list(keys.values()))
    targets = task.read(_Columns(table, keys))
    return task.labels_of(targets), targets, [f for f in table.account if f not in sheet.account]


@dataclass(frozen=True)
class _Columns:
    """The `TargetColumns` of a table."""

    table: Table
    keys: dict[str, str]

    def numbers(self, setting: str) -> Floats:
        table, key = self.table, self.keys[setting]
        cells = table.targets[key]
        self.refuse(
            setting,
            np.isnan(cells.numbers) & ~cells.is_empty & (cells.faults == 0),
            f'is not a number, which data.task = "{table.settings.task}" needs. Correct the cell, '
            "or list its value in data.missing",
        )
        values = table.numbers(key, np.arange(len(table)))
        self.refuse(setting, np.abs(values) > LARGEST, "is too large. Use a larger unit")
        return values

    def coded(self, setting: str, codes: Mapping[str, float]) -> Floats:
        names, rows = self.table.targets[self.keys[setting]].categories(np.arange(len(self.table)))
        return np.array([*(codes.get(value_key(name), np.inf) for name in names), np.nan])[rows]

    def refuse(self, setting: str, is_bad: np.ndarray, problem: str) -> None:
        if is_bad.any():
            place = self.table.place(self.keys[setting], int(is_bad.argmax()))
            raise InputError(f"{place} {problem}.")
