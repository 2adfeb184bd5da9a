"""The columns that say something about each row: its label or target, its group and its part."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from fedkin.data.findings import Finding
from fedkin.data.names import (
    NO_LABEL,
    PARTS,
    PLAIN_NUMBER,
    column_key,
    name_key,
    special_missing,
    tidy,
    value_key,
)
from fedkin.data.readers.options import ReadOptions
from fedkin.data.readers.tables.grid import Floats, Rows, about_cells, as_text
from fedkin.data.readers.tables.sheets import Sheet
from fedkin.data.readers.tables.table import Table
from fedkin.data.readers.tables.values import empty_words, recoding_of
from fedkin.errors import InputError, suggest
from fedkin.tasks import TASKS
from fedkin.tasks.labels import JOINER

Names = list[str | None]

LARGEST = 1e15  # squares must stay well within float32, in which models compute


def labels_in(sheet: Sheet, key: str, settings: ReadOptions) -> tuple[Names, list[Finding]]:
    """Returns each row's label or None, and the account of the words that were taken for none."""
    words, codes = _distinct(sheet, key)
    if settings.decoder.labels:
        return _spread(list(map(settings.decoder.labels, words)), codes), []
    recoding = recoding_of(key, settings)
    nothing = {*NO_LABEL, *map(value_key, (*(settings.missing or ()), *special_missing(words)))}
    is_nothing = empty_words(pa.array(words, pa.large_string()), settings)
    others = {value_key(word) for word in itertools.compress(words, ~is_nothing)} - nothing
    is_multilabel = TASKS[settings.task].is_multilabel
    if (
        len(others) > 2
        and not is_multilabel
        and all(map(PLAIN_NUMBER.fullmatch, others - {"none"}))
    ):
        nothing.add("none")  # among names, it is often a class
    labels: Names = []
    for at, word in enumerate(words):
        if recoding and value_key(word) in recoding:
            labels.append(tidy(recoding[value_key(word)]) or None)
            is_nothing[at] = False
        elif recoding and is_multilabel and JOINER in word:
            parts = (recoding.get(value_key(part), part) for part in word.split(JOINER))
            labels.append(tidy(JOINER.join(filter(None, parts))) or None)
        else:
            is_nothing[at] |= value_key(word) in nothing
            labels.append(None if is_nothing[at] else tidy(word))
            is_nothing[at] &= bool(word)
    reason = (
        f"in '{sheet.names.get(key)}', a word or sign such as NA counts as no label. "
        "If it is a class, map it to itself in data.recode"
    )
    findings = about_cells("changed", sheet.path, sheet.lines[is_nothing[codes]], reason)
    return _spread(labels, codes), findings


def groups_in(sheet: Sheet, key: str) -> Names:
    return _mapped(sheet, key, lambda word: name_key(word) or None)


def parts_in(sheet: Sheet) -> Names:
    """Reads a column "split". The list is empty if the column is not for that."""
    if "split" not in sheet.columns:
        return []
    words, codes = _distinct(sheet, "split")
    words = list(map(name_key, words))
    if not any(word in PARTS for word in words):
        return []
    for at, word in enumerate(words):
        if word and word not in PARTS:
            line = sheet.lines[(codes == at).argmax()]
            raise InputError(
                f"{sheet.path}, row {line}: split '{word}' is not train, validation or test."
            )
    return _spread([PARTS.get(word) for word in words], codes)


def _mapped(sheet: Sheet, key: str, read: Callable[[str], str | None]) -> Names:
    words, codes = _distinct(sheet, key)
    return _spread(list(map(read, words)), codes)


def _distinct(sheet: Sheet, key: str) -> tuple[list[str], Rows]:
    if key not in sheet.columns:
        return [""], np.zeros(len(sheet.lines), dtype=np.int64)
    coded = as_text(sheet.columns[key]).dictionary_encode()
    return coded.dictionary.to_pylist(), coded.indices.to_numpy()


def _spread(names: list[Any], codes: Rows) -> Names:
    return np.array(names, dtype=object)[codes].tolist()


def label_keys(settings: ReadOptions) -> list[str]:
    """Returns the key of the label column, or those of the labels' own."""
    return list(map(column_key, settings.label_columns or [settings.label or "label"]))


def event_key(settings: ReadOptions) -> str:
    """Returns the key of the event column, or "" if the task has none."""
    return column_key(settings.event or "")


def recode_of_targets(settings: ReadOptions) -> dict[str, dict[str, str]]:
    """Returns the part of data.recode and data.missing without which no target could be read.

    That is the event's coding, and the words and negative numbers that stand for no value.
    """
    if settings.reads_names:
        return {}
    label, event = column_key(settings.label or "label"), event_key(settings)
    missing = dict.fromkeys(settings.missing or (), "")
    if settings.label_columns:
        return {key: missing | recoding_of(key, settings) for key in label_keys(settings)}
    gaps = (old for old, new in (missing | recoding_of(label, settings)).items() if not new)
    recode = {label: {old: "" for old in gaps if old[:1] == "-" or not PLAIN_NUMBER.fullmatch(old)}}
    return recode | ({event: missing | recoding_of(event, settings)} if event else {})


def targets_in(
    sheet: Sheet, label: str, settings: ReadOptions
) -> tuple[Names, Floats, list[Finding]]:
    """Returns each row's stratum or None, its target, and what reading them found."""
    task = TASKS[settings.task]
    keys = {name: column_key(getattr(settings, name) or "") for name in task.columns}
    keys["label"] = label
    if settings.label_columns:
        keys = {name: column_key(name) for name in settings.label_columns}
    for name, key in keys.items():
        if label in sheet.columns and key not in sheet.columns and not task.is_multilabel:
            asked = getattr(settings, name)
            hint = suggest(asked, list(sheet.names.values())[:100])
            raise InputError(f"{sheet.path} has no column '{asked}' (data.{name}). {hint}")
    table = Table.of([sheet], sheet.names.keys(), settings, targets=list(keys.values()))
    targets = task.read(_Columns(table, keys))
    findings = [finding for finding in table.findings if finding not in sheet.findings]
    if task.is_multilabel:  # `Records.for_task` finds their principal labels
        strata = np.where(np.isnan(targets).all(1), np.array(None), task.strata[0])
        return strata.tolist(), targets, findings
    if targets.ndim > 1:
        is_partial = np.isnan(targets).any(1) & ~np.isnan(targets).all(1)
        targets[is_partial] = np.nan
        reason = "a row that lacks a part of its target counts as unlabeled"
        findings += about_cells("changed", sheet.path, sheet.lines[is_partial], reason)
    return task.labels_of(targets), targets, findings


@dataclass(frozen=True)
class _Columns:
    """The `TargetColumns` of a table."""

    table: Table
    keys: dict[str, str]

    @property
    def names(self) -> list[str]:
        return list(self.keys)

    def numbers(self, setting: str) -> Floats:
        table, key = self.table, self.keys[setting]
        cells = table.targets[key]
        self.refuse(
            setting,
            np.isnan(cells.numbers) & ~cells.is_empty & (cells.faults == 0),
            f'is not a number, which the task "{table.settings.task}" needs. Correct the cell, '
            "or list its value in data.missing",
        )
        values = table.numbers(key, np.arange(len(table)))
        self.refuse(setting, np.abs(values) > LARGEST, "is too large. Use a larger unit")
        return values

    def coded(self, setting: str, code_of: Callable[[str], float | None]) -> Floats:
        names, rows = self.table.targets[self.keys[setting]].categories(np.arange(len(self.table)))
        codes = (code_of(value_key(name)) for name in names)
        return np.array([*(np.inf if code is None else code for code in codes), np.nan])[rows]

    def refuse(self, setting: str, is_bad: np.ndarray, problem: str) -> None:
        if is_bad.any():
            raise self.table.bad_cells(self.keys[setting], np.flatnonzero(is_bad), problem)
