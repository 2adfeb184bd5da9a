"""From table files to records."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from fedkin.core.text import some
from fedkin.data.findings import Finding
from fedkin.data.names import column_key
from fedkin.data.readers.options import ReadOptions
from fedkin.data.readers.records import Details, Records
from fedkin.data.readers.tables.grid import as_text
from fedkin.data.readers.tables.labels import (
    Names,
    event_key,
    groups_in,
    label_keys,
    labels_in,
    parts_in,
    targets_in,
)
from fedkin.data.readers.tables.sheets import read_sheet
from fedkin.data.readers.tables.table import Table
from fedkin.data.readers.tables.totals import refuse_totals
from fedkin.data.readers.texts import texts_in, with_texts
from fedkin.errors import InputError, suggest


def read_tables(files: Mapping[Path, str | None], settings: ReadOptions) -> Records:
    """Reads one site's files. ``files`` gives each one's part, such as "test", if its name says."""
    keys = label_keys(settings)
    label = keys[0]
    group = column_key(settings.group or "")
    ignored = set(map(column_key, settings.ignore))
    event = event_key(settings)
    text = column_key(settings.text or "")
    named = {*keys, event, group, text, *ignored, *map(column_key, settings.categorical)} - {""}
    sheets = [read_sheet(path, settings, expected=named) for path in files]
    without = {*keys, event, group, *ignored}
    targets = []
    labels: Names = []
    groups: Names = []
    parts: Names = []
    findings = []
    for sheet, part in zip(sheets, files.values(), strict=True):
        if group and group not in sheet.columns:
            hint = suggest(group, list(sheet.names.values())[:100])
            raise InputError(f"{sheet.path} has no column '{settings.group}' (data.group). {hint}")
        if settings.reads_names:
            own, on_labels = labels_in(sheet, label, settings)
        else:
            own, values, on_labels = targets_in(sheet, label, settings)
            targets.append(values)
        labels += own
        groups += groups_in(sheet, group)
        is_taken = settings.infers_layout and "split" in named  # a setting gives it another use
        if stated := [] if is_taken else parts_in(sheet):
            without.add("split")
        parts += stated if stated and part is None else [part] * len(sheet.lines)
        findings += on_labels
        findings += [
            Finding("left out", "column", f"'{name}' is in data.ignore", sheet.path.name)
            for key, name in sheet.names.items()
            if key in ignored
        ]
    texts = texts_in(sheets, settings, without)
    if text:  # a model reads no other column as a feature
        ignored |= {key for sheet in sheets for key in sheet.names} - without - {text}
        without |= {text, *ignored}
    table = Table.of(sheets, without, settings, targets=[*keys, event] if event else keys)
    if settings.infers_layout:
        refuse_totals(table)
    headers = {key: name for sheet in sheets for key, name in sheet.names.items()}
    is_unlabeled = headers.keys().isdisjoint(keys)
    notes = [f"it has no column {some(keys)}, and so no labels."] if is_unlabeled else []
    rows = np.arange(len(table))
    findings = table.findings + findings
    aside = {
        name: pa.concat_arrays([as_text(sheet.columns[key]) for sheet in sheets])
        for key, name in headers.items()
        if key in ignored and all(key in sheet.columns for sheet in sheets)
    }
    details = Details(aside, settings)
    records = Records(
        table, rows, labels, groups, parts, headers=headers, notes=notes, details=details
    )
    records = replace(
        records, findings=findings, targets=np.concatenate(targets) if targets else None
    )
    return with_texts(records, texts, table.about) if text else records


def refuse_unknown_columns(read: Collection[Records], settings: ReadOptions) -> None:
    """Refuses a setting that names a column of no table. One that only some lack is no mistake."""
    headers = {key: name for records in read for key, name in records.headers.items()}
    asked = {
        "label": settings.label_columns or ([settings.label] if settings.label else []),
        "ignore": settings.ignore,
        "categorical": settings.categorical,
        "numeric": settings.numeric or (),
        "dates": settings.dates or (),
        "recode": list(settings.recode or ()),
    }
    for setting, names in asked.items():
        for name in names:
            if headers and column_key(name) not in headers:
                hint = suggest(name, list(headers.values())[:100])
                raise InputError(f"data.{setting}: no table has a column '{name}'. {hint}")
    beside = {column_key(name): name for records in read for name in records.details.text}
    for name in settings.covariates or ():
        if column_key(name) not in beside.keys() | headers.keys():
            hint = suggest(name, list(beside.values())[:100]) if beside else ""
            raise InputError(
                f"data.covariates: no table or labels file has a column '{name}' beside those "
                f"that it is read by. {hint}".rstrip()
            )
    if settings.group and settings.infers_layout and not any(any(each.groups) for each in read):
        raise InputError(
            f"data.group is '{settings.group}', but no example has a group. A table or a labels "
            "file needs a column of that name, and a .npz file an array 'group'."
        )
