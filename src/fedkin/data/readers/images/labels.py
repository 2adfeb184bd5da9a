"""A labels file: which image each row names, and what it says about it."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.json

from fedkin.core.text import some
from fedkin.data.findings import Finding
from fedkin.data.names import PARTS, column_key, name_key, value_key
from fedkin.data.readers.locations import reading
from fedkin.data.readers.options import ReadOptions
from fedkin.data.readers.tables.grid import as_text
from fedkin.data.readers.tables.labels import event_key, label_keys, labels_in, targets_in
from fedkin.data.readers.tables.sheets import Sheet, read_sheet
from fedkin.errors import InputError
from fedkin.tasks import TASKS
from fedkin.tasks.labels import JOINER, NO_LABELS

IMAGE_FILES = (".jpg", ".jpeg", ".png", ".tif", ".tiff", ".bmp", ".webp", ".gif", ".dcm", ".ima")
FILE_HEADING = re.compile(
    r"(image|img|picture|photo|scan|dicom|file)s?(file)?(name|path|id|index|no|number)?|path|fname"
)
SAMPLE_ROWS = 500
LONGEST_HEADER = 1 << 16

USUAL_FILE_COLUMNS = (
    *("file", "filename", "file name", "path", "filepath", "file path"),
    *("image", "image id", "id"),
)

LABEL_COLUMNS = ("label", "labels", "class")
LABEL_HEADING = re.compile(r"(.+ )?labels?( ?(name|id))?|class ?(name|id|label)")
LIKE_A_LABEL = re.compile(r"\b(label|class|target|diagnosis|dx|category|outcome|defect|finding)")
MOST_CLASSES = 100  # in a column that might be the label

FOLDER = "folder"
"""The data.group that stands for the folder that holds each image."""
ONE_HOT, METADATA = "_classes.csv", ("metadata.csv", "metadata.jsonl")
"""The labels files of Roboflow and of Hugging Face."""
NAMES_FILES = re.compile(rb"(?i)\b(file|image)([ _]?(name|path|id))?\b")


class Finder:
    """Finds the images that a cell means, by its path as written and then by looser forms."""

    def __init__(self, files: Collection[str]) -> None:
        self.files = set(files)

    def find(self, written: str) -> list[str]:
        path = written.replace("\\", "/")
        if path in self.files:
            return [path]
        steps = [step for step in _folded(path).split("/") if step not in ("", ".")]
        if not steps:
            return []
        # A path from further up, or from another machine, ends with the file's own.
        for start in range(len(steps)):
            if found := self._whole.get("/".join(steps[start:])):
                return found
        return self._endings.get("/".join(steps)) or self._numbers.get(
            _unpadded("/".join(steps)), []
        )

    @cached_property
    def _whole(self) -> dict[str, list[str]]:
        return self._index(lambda path: [path])

    @cached_property
    def _endings(self) -> dict[str, list[str]]:
        """The files by their paths without the first folders, with or without the extension."""

        def endings(path: str) -> list[str]:
            steps = path.split("/")
            own = ["/".join(steps[start:]) for start in range(len(steps))]
            return own + [ending.rpartition(".")[0] for ending in own if "." in steps[-1]]

        return self._index(endings)

    @cached_property
    def _numbers(self) -> dict[str, list[str]]:
        """The files by their numbers, since a spreadsheet turns the id 007 into 7."""
        return self._index(lambda path: [_unpadded(path.rpartition("/")[2].rpartition(".")[0])])

    def _index(self, forms: Callable[[str], list[str]]) -> dict[str, list[str]]:
        index = defaultdict(list)
        for file in sorted(self.files):
            for form in filter(None, forms(_folded(file))):
                index[form].append(file)
        return index


def _folded(path: str) -> str:
    return unicodedata.normalize("NFC", path).casefold()


def _unpadded(text: str) -> str:
    text = name_key(text)
    return text.lstrip("0") or "0" if text.isdecimal() else ""


def file_column(sheet: Sheet, keys: Collection[str], finder: Finder) -> str | None:
    """Chooses the column that names the images, by its cells before its heading.

    Numbers are the weakest evidence, since any running number matches files named 1.png, 2.png.
    """
    if "file" in keys:
        return "file"
    evidence = {key: _evidence(key, sheet.text(key), finder) for key in keys}
    best = max(evidence.values(), default=())
    if not any(best):
        return "id" if "id" in keys else None
    chosen, *rivals = (key for key in keys if evidence[key] == best)
    for rival in rivals:
        for line, *cells in zip(sheet.lines, sheet.text(chosen), sheet.text(rival), strict=True):
            if finder.find(cells[0]) != finder.find(cells[1]):
                raise InputError(
                    f"{sheet.path}: either of the columns '{sheet.names[chosen]}' and "
                    f"'{sheet.names[rival]}' could name the images, and row {line} has "
                    f"{some(cells)} in them. Change the right one's heading to 'file'."
                )
    return chosen


def _evidence(key: str, column: Sequence[str], finder: Finder) -> tuple[bool, ...]:
    """The signs that a column names the images, strongest first."""
    filled = [cell for cell in column if cell]
    cells = filled[:: len(filled) // SAMPLE_ROWS + 1]

    def holds_for_most(test: Callable[[str], object]) -> bool:
        return sum(bool(test(cell)) for cell in cells) > len(cells) / 2

    has_heading = bool(FILE_HEADING.fullmatch(re.sub(r"\W", "", key)))
    is_distinct = len(set(filled)) >= 0.9 * len(filled)
    are_found = (has_heading or is_distinct or key == "id") and holds_for_most(finder.find)
    are_names = not holds_for_most(_unpadded)
    have_extension = holds_for_most(lambda cell: cell.lower().endswith(IMAGE_FILES))
    return are_found and are_names, has_heading, have_extension, are_found


class Annotation(NamedTuple):
    """What is known about one image."""

    label: str | None = None
    group: str | None = None
    part: str | None = None
    target: Any = None
    """A number, or a list of a time and an event."""
    details: dict[str, str] | None = None
    """The row's other cells, by heading."""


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
    findings: list[Finding]


def is_exported(path: Path) -> bool:
    """Whether a file is another tool's labels file. Metadata is, if its header speaks of files."""
    if path.name.lower() not in METADATA:
        return path.name.lower() == ONE_HOT
    with reading(path, "a table"), path.open("rb") as file:
        return bool(NAMES_FILES.search(file.readline(LONGEST_HEADER)))


def read_labels(
    path: Path,
    files: Collection[str],
    settings: ReadOptions,
    masks: Collection[str] = (),
    has_class_folders: bool = False,
) -> LabelsFile:
    """Reads a labels file. ``files`` are the paths, from its folder, of the images below it."""
    sheet = read_labels_sheet(path, settings)
    finder, mask_finder = Finder(files), Finder(masks)
    columns = _columns(sheet, finder, settings, has_class_folders)
    if settings.reads_names:
        labels, on_labels = labels_in(sheet, columns.label, settings)
        targets = [None] * len(labels)
    else:
        labels, values, on_labels = targets_in(sheet, columns.label, settings)
        targets = [v if own else None for own, v in zip(labels, values.tolist(), strict=True)]

    annotations: dict[str, Annotation] = {}
    first_lines: dict[str, int] = {}
    repeats = []
    texts = map(sheet.text, (columns.file, columns.group, "split"))
    others = {sheet.names[key]: sheet.text(key) for key in _unused(sheet, columns, settings)}
    if columns.group:  # as it is written
        others[sheet.names[columns.group]] = sheet.text(columns.group)
    rows = zip(sheet.lines.tolist(), labels, targets, *texts, strict=True)
    # Metadata without labels often describes a larger collection.
    may_list_more = path.name.lower() in METADATA and not columns.label
    for at, (line, label, target, written, group, part) in enumerate(rows):
        where = f"{path}, row {line}"
        found = finder.find(written)
        if not found and (may_list_more or mask_finder.find(written)):
            continue
        if len(found) != 1:
            raise InputError(f"{where}: {_why_unmatched(written, finder, sheet, columns.file)}")
        if part and name_key(part) not in PARTS:
            raise InputError(f"{where}: split '{part}' is not train, validation or test.")
        [file] = found
        details = {heading: cells[at] for heading, cells in others.items()}
        annotation = Annotation(
            label, name_key(group) or None, PARTS.get(name_key(part)), target, details
        )
        if file in annotations:
            repeats.append(line)
            about = f"{where}: '{written}'"
            annotation = _merged(annotations[file], annotation, about, first_lines[file])
        annotations[file] = annotation
        first_lines.setdefault(file, line)

    findings = sheet.findings + on_labels
    findings += _about_columns(sheet, columns, settings) + (
        [] if TASKS[settings.task].is_multilabel else _about_labels(path, labels)
    )
    if repeats:
        reason = "an earlier row names the same image, and the two are read as one"
        place = f"{path.name}, row {repeats[0]}" + (" and others" if repeats[1:] else "")
        findings.append(Finding("changed", "row", reason, place, len(repeats)))
    return LabelsFile(annotations, bool(columns.label), findings)


def read_labels_sheet(path: Path, settings: ReadOptions) -> Sheet:
    if path.suffix.lower() == ".jsonl":
        return _from_json_lines(path)
    expected = list(USUAL_FILE_COLUMNS)
    if settings.infers_layout:
        expected += [*label_keys(settings), "image name", "imageid", "image index"]
    sheet = read_sheet(path, settings, expected=expected, may_be_ragged=True)
    is_one_hot = path.name.lower() == ONE_HOT and not settings.label_columns
    return _from_one_hot(sheet, settings) if is_one_hot else sheet


def _from_json_lines(path: Path) -> Sheet:
    """Lists and objects, such as boxes, are passed over."""
    with reading(path, "a table"):
        table = pyarrow.json.read_json(path)
    plain = [field.name for field in table.schema if not pa.types.is_nested(field.type)]
    names = {column_key(name): name for name in plain}
    columns = {key: as_text(table[name].combine_chunks()) for key, name in names.items()}
    return Sheet(path, names, columns, {}, np.arange(len(table)) + 1, None, [])


def _from_one_hot(sheet: Sheet, settings: ReadOptions) -> Sheet:
    """Puts a column of labels in place of the classes' columns of 0 and 1."""
    file, *classes = sheet.names
    marked: list[list[str]] = [[] for _ in sheet.lines]
    for key in classes:
        for line, own, cell in zip(sheet.lines, marked, sheet.text(key), strict=True):
            if value_key(cell) not in ("", "0", "1"):
                raise InputError(
                    f"{sheet.path}, row {line}: '{cell}' in column '{sheet.names[key]}' is not 0 "
                    "or 1. Correct it, or if the file has a column of labels, name it labels.csv."
                )
            own += [sheet.names[key]] * (value_key(cell) == "1")
    unmarked = NO_LABELS if TASKS[settings.task].is_multilabel else ""
    labels = pa.array((JOINER.join(own) or unmarked for own in marked), pa.large_string())
    columns = {"file": sheet.columns[file], "label": labels}
    return replace(sheet, names={key: key for key in columns}, columns=columns, stored={})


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


def _columns(
    sheet: Sheet, finder: Finder, settings: ReadOptions, has_class_folders: bool
) -> Columns:
    label = _named(sheet, None, label_keys(settings) if settings.label else LABEL_COLUMNS)
    if not label and not settings.label and settings.infers_layout:
        likely = [key for key in sheet.names if LABEL_HEADING.fullmatch(key)]
        label = likely[0] if len(likely) == 1 else ""
    group = _named(sheet, settings.group, ["group"])
    taken = (label, *_taken(settings), *map(column_key, settings.covariates or ()))
    others = [key for key in sheet.names if key not in taken]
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
    unused = [key for key in others if key not in (file, group)]
    if sheet.path.name.lower() in METADATA:  # which may hold only captions, or ages
        unused = [key for key in unused if _may_be_labels(sheet, key, has_class_folders)]
    if not label and settings.expects_labels and (settings.label or unused):
        flags = [key for key in others if set(map(value_key, sheet.text(key))) <= {"0", "1"}]
        one_hot = " If each class has a column, list them there, as in a,b,c."
        raise InputError(
            f"{sheet.path} has no column '{settings.label or 'label'}': {has}. "
            f"Name the column of labels in data.label.{one_hot if len(flags) > 1 else ''}"
        )
    if settings.group and not group and name_key(settings.group) != FOLDER:
        raise InputError(
            f"{sheet.path} has no column '{settings.group}': {has}. Correct data.group."
        )
    return Columns(file, label, group)


def _may_be_labels(sheet: Sheet, key: str, has_class_folders: bool) -> bool:
    has_few = 1 < len(set(sheet.text(key))) <= min(MOST_CLASSES, len(sheet.lines) / 2)
    return bool(LIKE_A_LABEL.search(key)) or (has_few and not has_class_folders)


def _named(sheet: Sheet, asked: str | None, usual: Iterable[str]) -> str:
    keys = [column_key(asked)] if asked else usual
    return next((key for key in keys if key in sheet.names), "")


def _merged(first: Annotation, second: Annotation, about: str, first_line: int) -> Annotation:
    """Joins two rows about one image, which may complete but not contradict each other."""
    for what, old, new in zip(
        ("labels", "groups", "splits", "values"), first, second, strict=False
    ):
        if None not in (old, new) and name_key(str(old)) != name_key(str(new)):
            raise InputError(
                f"{about} has two {what}, '{new}' here and '{old}' in row {first_line}. Keep one."
            )
    pairs = zip(first, second, strict=True)
    return Annotation._make(new if old is None else old for old, new in pairs)


def _unused(sheet: Sheet, columns: Columns, settings: ReadOptions) -> list[str]:
    return [key for key in sheet.names if key not in (*columns, *_taken(settings))]


def _taken(settings: ReadOptions) -> list[str]:
    return ["split", event_key(settings), *map(column_key, settings.label_columns)]


def _about_columns(sheet: Sheet, columns: Columns, settings: ReadOptions) -> list[Finding]:
    findings = []
    used = set(map(column_key, settings.covariates or ()))
    if unused := [sheet.names[key] for key in _unused(sheet, columns, settings) if key not in used]:
        reason = f"the images are found by '{sheet.names[columns.file]}'. Another column is read"
        reason += " only as one of data.covariates, as data.group or as split.time"
        place = f"{sheet.path.name}: {some(unused)}"
        findings.append(Finding("left out", "column", reason, place, len(unused)))
    if not settings.label and columns.label not in ("", *LABEL_COLUMNS):
        reason = f"'{sheet.names[columns.label]}' is taken for the label. data.label names another"
        findings.append(Finding("warning", "column", reason, sheet.path.name))
    return findings


def _about_labels(path: Path, labels: list[str | None]) -> list[Finding]:
    """Warns of labels such as "Edema|Mass", by which a file gives an image several."""
    distinct = {label for label in labels if label}
    joined = {
        label for label in distinct if (set(re.split(r" ?[|;] ?", label)) - {label}) & distinct
    }
    if not joined:
        return []
    reason = 'they join several labels, so each combination is a class. Set data.task = "labels"'
    count = sum(label in joined for label in labels)
    return [Finding("warning", "cell", reason, f"{path.name}: {some(sorted(joined))}", count)]
