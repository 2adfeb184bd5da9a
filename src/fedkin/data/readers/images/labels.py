"""A labels file: what each row says about its image."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from fedkin.data.account import Finding
from fedkin.data.names import PARTS, column_key, name_key, some, value_key
from fedkin.data.readers.images.matching import Finder, file_column
from fedkin.data.readers.options import ReadOptions
from fedkin.data.readers.tables.labels import labels_in
from fedkin.data.readers.tables.sheets import Sheet, read_sheet
from fedkin.data.readers.tables.targets import event_key, targets_in
from fedkin.errors import InputError
from fedkin.tasks import TASKS

USUAL_FILE_COLUMNS = (
    *("file", "filename", "file name", "path", "filepath", "file path"),
    *("image", "image id", "id"),
)

LABEL_COLUMNS = ("label", "labels", "class")
LABEL_HEADING = re.compile(r"(.+ )?labels?( ?(name|id))?|class ?(name|id|label)")


class Annotation(NamedTuple):
    """What is known about one image."""

    label: str | None = None
    group: str | None = None
    part: str | None = None
    target: Any = None
    """A number, or a list of a time and an event."""


class Columns(NamedTuple):
    """The keys of the columns that are read, with "" for one that the file lacks."""

    file: str
    label: str
    group: str


@dataclass(frozen=True)
class LabelsFile:
    """What a labels file says of each image that it lists."""

    annotations: dict[str, Annotation]
    has_labels: bool
    """False for a file that only gives groups or splits."""
    account: list[Finding]


def read_labels(path: Path, files: Collection[str], settings: ReadOptions) -> LabelsFile:
    """Reads a labels file. ``files`` are the paths, from its folder, of the images below it."""
    expected = list(USUAL_FILE_COLUMNS)
    if settings.infers_layout:
        expected += [column_key(settings.label or "label"), "image name", "imageid", "image index"]
    sheet = read_sheet(path, settings, expected=expected, may_be_ragged=True)
    finder = Finder(files)
    columns = _columns(sheet, finder, settings)
    if TASKS[settings.task].has_classes:
        labels, on_labels = labels_in(sheet, columns.label, settings)
        targets = [None] * len(labels)
    else:
        labels, values, on_labels = targets_in(sheet, columns.label, settings)
        targets = [v if own else None for own, v in zip(labels, values.tolist(), strict=True)]

    annotations: dict[str, Annotation] = {}
    first_lines: dict[str, int] = {}
    repeats = []
    texts = map(sheet.text, (columns.file, columns.group, "split"))
    rows = zip(sheet.lines.tolist(), labels, targets, *texts, strict=True)
    for line, label, target, written, group, part in rows:
        where = f"{path}, row {line}"
        found = finder.find(written)
        if len(found) != 1:
            raise InputError(f"{where}: {_why_unmatched(written, finder, sheet, columns.file)}")
        if part and name_key(part) not in PARTS:
            raise InputError(f"{where}: split '{part}' is not train, validation or test.")
        [file] = found
        annotation = Annotation(label, name_key(group) or None, PARTS.get(name_key(part)), target)
        if file in annotations:
            repeats.append(line)
            about = f"{where}: '{written}'"
            annotation = _merged(annotations[file], annotation, about, first_lines[file])
        annotations[file] = annotation
        first_lines.setdefault(file, line)

    account = sheet.account + on_labels
    account += _about_columns(sheet, columns, settings) + _about_labels(path, labels)
    if repeats:
        reason = "an earlier row names the same image, and the two are read as one"
        place = f"{path.name}, row {repeats[0]}" + (" and others" if repeats[1:] else "")
        account.append(Finding("changed", "row", reason, place, len(repeats)))
    return LabelsFile(annotations, bool(columns.label), account)


def _why_unmatched(written: str, finder: Finder, sheet: Sheet, key: str) -> str:
    if not written:
        return f"'{sheet.names[key]}' is empty. Name an image there, or delete the row."
    if found := finder.find(written):
        return f"the file '{written}' could be any of {some(found)}. Write more of its path."
    missing = f"the file '{written}' is not among the images in that folder and below it."
    if "." in written and (converted := finder.find(written.rpartition(".")[0])):
        return f"{missing} If it is now {some(converted)}, correct or remove the extensions."
    other = f" If '{sheet.names[key]}' is not the column of files, head that one 'file'."
    return f"{missing} Correct or delete the row.{other if key != 'file' else ''}"


def _columns(sheet: Sheet, finder: Finder, settings: ReadOptions) -> Columns:
    label = _named(sheet, settings.label, LABEL_COLUMNS)
    if not label and not settings.label and settings.infers_layout:
        likely = [key for key in sheet.names if LABEL_HEADING.fullmatch(key)]
        label = likely[0] if len(likely) == 1 else ""
    group = _named(sheet, settings.group, ["group"])
    others = [key for key in sheet.names if key not in (label, "split", event_key(settings))]
    if settings.infers_layout:
        file = file_column(sheet, others, finder)
    else:
        file = next((key for key in USUAL_FILE_COLUMNS if key in others), None)
    has = f"it has {some(sheet.names.values())}"
    if file and file not in USUAL_FILE_COLUMNS and finder.find(sheet.names[file]):
        raise InputError(f"{sheet.path} has no header. Add a first row such as 'file,label'.")
    if not file and len(sheet.names) == 1:
        raise InputError(
            f"{sheet.path} is not a table of files and their labels. Give it a first row "
            "'file,label' and commas between its columns, or else another name."
        )
    if not file:
        raise InputError(
            f"{sheet.path} has no column that names the images beside it: {has}. "
            "Change that column's heading to 'file'."
        )
    if not label and (settings.label or set(others) - {file, group}):
        flags = [key for key in others if set(map(value_key, sheet.text(key))) <= {"0", "1"}]
        one_hot = " If each class has a column, add one that holds the class's name."
        raise InputError(
            f"{sheet.path} has no column '{settings.label or 'label'}': {has}. "
            f"Name the column of labels in data.label.{one_hot if len(flags) > 1 else ''}"
        )
    if settings.group and not group:
        raise InputError(
            f"{sheet.path} has no column '{settings.group}': {has}. Correct data.group."
        )
    return Columns(file, label, group)


def _named(sheet: Sheet, asked: str | None, usual: Iterable[str]) -> str:
    keys = [column_key(asked)] if asked else usual
    return next((key for key in keys if key in sheet.names), "")


def _merged(first: Annotation, second: Annotation, about: str, first_line: int) -> Annotation:
    """Joins two rows about one image, which may complete but not contradict each other."""
    for what, old, new in zip(("labels", "groups", "splits", "values"), first, second, strict=True):
        if None not in (old, new) and name_key(str(old)) != name_key(str(new)):
            raise InputError(
                f"{about} has two {what}, '{new}' here and '{old}' in row {first_line}. Keep one."
            )
    pairs = zip(first, second, strict=True)
    return Annotation._make(new if old is None else old for old, new in pairs)


def _about_columns(sheet: Sheet, columns: Columns, settings: ReadOptions) -> list[Finding]:
    account = []
    used = *columns, "split", event_key(settings)
    if unused := [name for key, name in sheet.names.items() if key not in used]:
        reason = f"the images are found by '{sheet.names[columns.file]}', and nothing else is read"
        reason += " but their label, group and split"
        if not columns.group:
            reason += ". If a column names the patient, set data.group"
        place = f"{sheet.path.name}: {some(unused)}"
        account.append(Finding("left out", "column", reason, place, len(unused)))
    if not settings.label and columns.label not in ("", *LABEL_COLUMNS):
        reason = f"'{sheet.names[columns.label]}' is taken for the label. data.label names another"
        account.append(Finding("warning", "column", reason, sheet.path.name))
    return account


def _about_labels(path: Path, labels: list[str | None]) -> list[Finding]:
    """Warns of labels such as "Edema|Mass", by which a file gives an image several."""
    distinct = {label for label in labels if label}
    joined = {
        label for label in distinct if (set(re.split(r" ?[|;] ?", label)) - {label}) & distinct
    }
    if not joined:
        return []
    reason = "they join several labels. An image has one class, so each combination is a class"
    count = sum(label in joined for label in labels)
    return [Finding("warning", "cell", reason, f"{path.name}: {some(sorted(joined))}", count)]
