"""The labels that were given on the labeling page, which every reader adds to the files' own.

They lie in a file of their own, so that none of the user's is ever rewritten. An example is known
by its content, and so keeps its label when files are moved or rows are sorted. A label stands only
while the files say what they said when it was given, so the later change always wins.
"""

import hashlib
import itertools
import json
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
from pydantic import TypeAdapter

from fedkin.core.text import some
from fedkin.data.classes import class_indices
from fedkin.data.findings import Action, Finding, Unit
from fedkin.data.identities import content_digests
from fedkin.data.label_sets import label_sets
from fedkin.data.names import EMPTY, column_key, value_key
from fedkin.data.readers.images.parquet import encoded_digests
from fedkin.data.readers.locations import REVIEWED, reading
from fedkin.data.readers.options import ReadOptions
from fedkin.data.readers.records import Records
from fedkin.data.readers.tables.edited_rows import edited_rows, signatures
from fedkin.data.readers.tables.grid import Floats, as_text
from fedkin.data.readers.tables.labels import LARGEST, event_key, label_keys
from fedkin.data.readers.tables.sheets import read_sheet
from fedkin.data.readers.tables.table import Table
from fedkin.data.readers.tables.values import recoding_of
from fedkin.errors import InputError
from fedkin.tasks import TASKS
from fedkin.tasks.labels import JOINER, NO_LABELS

FORMAT = 1
LARGEST_FILE = 256 << 20  # bytes
DATE = re.compile(r"\d{1,4}([-/.])\w{1,3}\1\d{1,4}\b|\d\d?:\d\d")
GROUPED = re.compile(r"(?P<whole>-?\d{1,3}([\s']\d{3}|[.,]\d{3}(?=[.,]))+)(?P<fraction>[.,]\d+)?")
"""A number with marks between its thousands. A lone point or comma may be a decimal mark."""
ROWS_SAMPLED, ROWS_AT_ONCE = 100, 4096
UNPLACED = "the page's label is of an example that has changed or is gone"
FEW_LOST = 5


@dataclass(frozen=True)
class Entry:
    """One thing that a person did. A later entry about an example outranks an earlier one."""

    item: str
    """As `predict` named the example then."""
    label: str | None
    """None if it was skipped."""
    was: str | None
    """What the files said."""
    column: str
    """What the label is of, since one table may serve runs that predict different things."""
    content: str
    is_recoded: bool = False
    """Whether the two labels are already as data.recode makes them."""
    signature: str = ""
    """For a row of a table, by which it is known once a cell has been edited."""


@dataclass(frozen=True)
class Reviewed:
    """The contents of the file."""

    entries: list[Entry] = field(default_factory=list)
    columns: list[str] = field(default_factory=list)
    """For a table, those by which its rows are known. Others may be added later."""

    @classmethod
    def read(cls, file: Path) -> "Reviewed":
        if not file.exists():
            return cls()
        with reading(file, "the labeling page's labels"):
            if file.stat().st_size > LARGEST_FILE:
                raise ValueError(f"it is over the limit of {LARGEST_FILE:,} bytes")
            stored = json.loads(file.read_bytes())
            if stored["format"] != FORMAT:
                raise ValueError(
                    f"it has format {stored['format']!r}, and this fedkin reads {FORMAT}"
                )
            return TypeAdapter(cls).validate_python({n: stored[n] for n in ("entries", "columns")})

    def as_bytes(self) -> bytes:
        """JSON with an entry on each line, so that a person can find one and delete it."""
        head = json.dumps({"format": FORMAT, "columns": self.columns}).removesuffix("}")
        lines = ",\n".join(json.dumps(vars(entry)) for entry in self.entries)
        return f'{head}, "entries": [\n{lines}\n]}}\n'.encode()


def file_for(path: Path) -> Path:
    """It lies inside a site's folder, or beside a site's file or the file that this links to."""
    if path.is_dir():
        return path / REVIEWED
    beside, linked = (own.with_name(f"{own.name}.{REVIEWED}") for own in (path, path.resolve()))
    return linked if linked.exists() and not beside.exists() else beside


def with_reviewed(
    records: Records, path: Path, settings: ReadOptions, given: Reviewed | None
) -> Records:
    """Adds the page's labels, if any, to the records that `read_files` gave for a path."""
    file = file_for(path)
    if not (reviewed := given or Reviewed.read(file)).entries:
        return records
    written = Written(records, path, settings, reviewed.columns)
    latest, unused = dict[int, str](), defaultdict[tuple[Action, str], set[str]](set)
    for entry, at in zip(reviewed.entries, written.places(reviewed.entries), strict=True):
        if entry.label is None:
            continue
        if entry.column != written.column:
            unused["left out", "the page's label is of another column"].add(entry.item)
        elif at is None:
            unused["warning", UNPLACED].add(entry.item)
        elif written.stands(entry, at):
            latest[at] = written.recoded(entry.label, entry)
        elif not written.has(at, written.recoded(entry.label, entry)):
            reason = "the files' label has changed since the page's was given, and outranks it"
            unused["left out", reason].add(entry.item)
    _refuse_to_lose_most(file, written, unused.get(("warning", UNPLACED), set()), len(latest))
    unit: Unit = "file" if records.files else "row"
    findings = [
        Finding(action, unit, reason, f"{file.name}: {some(sorted(items))}", len(items))
        for (action, reason), items in unused.items()
    ]
    if latest:
        reason = "they have their labels from the labeling page"
        findings.append(Finding("changed", unit, reason, file.name, len(latest)))
    with reading(file, "the labeling page's labels"):
        return replace(written.with_labels(latest), findings=records.findings + findings)


def _refuse_to_lose_most(file: Path, written: "Written", unplaced: set[str], kept: int) -> None:
    """Examples get deleted. But if most are still there with other contents, all were rewritten."""
    changed = unplaced.intersection(written.items)
    if len(changed) > max(FEW_LOST, kept):
        raise InputError(
            f"{file} has the labeling page's labels of {len(changed):,} examples that have changed "
            f"since ({some(sorted(changed))}), so they would be lost. Put the examples back as "
            "they were, take the labels from the page's tab Model into your own files, and then "
            "change them. To do without the labels, move that file away."
        )


class Written:
    """A site's examples with the labels that its own files give them, as text.

    Several labels are joined by |, and a time and an event by a comma.

    Args:
        columns: As in `Reviewed`. If there are none yet, they are chosen.
    """

    def __init__(
        self, records: Records, path: Path, settings: ReadOptions, columns: Sequence[str] = ()
    ) -> None:
        self.records, self.path, self.settings = records, path, settings
        self.task, self.items = TASKS[settings.task], records.items
        self._targets = [*label_keys(settings), *filter(None, [event_key(settings)])]
        self.column = ", ".join(self._targets)
        self._recoding = recoding_of(self._targets[0], settings) if settings.reads_names else {}
        self.headings, self._cells = self._read_again()
        self.columns = list(columns) or self._steady_columns()
        if self._cells and (gone := [key for key in self.columns if key not in self._cells]):
            raise InputError(
                f"{path} has lost its column {some(gone)}, by which {file_for(path).name} knows "
                "the rows that were labeled on the page. Put it back, and list it in data.ignore. "
                "To do without those labels, move that file away."
            )

    @cached_property
    def fixed_labels(self) -> Sequence[str] | None:
        """For several labels that each have a column, their names. No other can be added."""
        if not self.task.is_multilabel or self.records.targets is None:
            return None
        return self.settings.label_columns or (self.records.classes or ())[1:]

    @cached_property
    def labels(self) -> list[str | None]:
        if (targets := self.records.targets) is None:
            return self.records.labels
        rows = zip(self.records.labels, targets.reshape(len(targets), -1), strict=True)
        return [label and self._as_text(target) for label, target in rows]

    def cells(self, at: int) -> dict[str, str]:
        """Returns a row of a table as it was written, by heading, without its label."""
        keys = [key for key in self._cells if key not in self._targets]
        row = int(self.records.rows[at])
        return {self.headings[key]: self._cells[key][row].as_py() for key in keys}

    def entry(self, at: int, label: str | None) -> Entry:
        [content] = self._contents([at])
        was, is_recoded = self.labels[at], bool(self._recoding)
        signature = (
            signatures(row, _as_saved).tobytes().hex() if (row := self._known_by([at])) else ""
        )
        return Entry(self.items[at], label, was, self.column, content, is_recoded, signature)

    def places(self, entries: Sequence[Entry]) -> list[int | None]:
        """Finds each entry's example: where it was, or else wherever its content now is."""
        by_item = {item: at for at, item in enumerate(self.items)}
        wanted = dict.fromkeys((entry.item, entry.content) for entry in entries)
        present = list({by_item[item] for item, _ in wanted if item in by_item})
        contents = zip(present, self._contents(present), strict=True)
        found = {
            own: at for at, content in contents if (own := (self.items[at], content)) in wanted
        }
        if moved := [own for own in wanted if own not in found]:
            having = self._having({content for _, content in moved})
            taken = set(found.values())
            for own in moved:  # of equal rows, each entry takes another
                if copies := having.get(own[1]):
                    found[own] = next((at for at in copies if at not in taken), copies[0])
                    taken.add(found[own])
        lost = {e.signature for e in entries if e.signature and (e.item, e.content) not in found}
        edited = self._edited(lost) if lost and self._cells and self.items else {}
        return [found.get((e.item, e.content), edited.get(e.signature)) for e in entries]

    def stands(self, entry: Entry, at: int) -> bool:
        """Whether the files still say of an example what they did when the entry was made."""
        was = entry.was and self.recoded(entry.was, entry)
        return entry.column == self.column and self.has(at, was)

    def has(self, at: int, label: str | None) -> bool:
        return value_key(self.labels[at] or "") == value_key(label or "")

    def recoded(self, label: str, entry: Entry) -> str:
        """Reads a label as the files' own are read now, if data.recode has come since."""
        if entry.is_recoded:
            return label
        parts = label.split(JOINER) if self.task.is_multilabel else [label]
        return JOINER.join(self._recoding.get(value_key(part), part) for part in parts)

    def with_labels(self, given: Mapping[int, str]) -> Records:
        """Returns the records with other labels at some positions."""
        records, labels = self.records, list(self.records.labels)
        classes, indices = records.classes, records.indices
        targets = None if records.targets is None else records.targets.copy()
        for at, label in given.items():
            labels[at] = label or None
            if targets is not None:
                targets[at] = self.target_of(label).reshape(targets.shape[1:])
                labels[at] = self.task.labels_of(targets[at][None])[0]
        records = replace(
            records, labels=labels, targets=targets, notes=[] if given else records.notes
        )
        if classes is None or indices is None:
            return records
        if targets is not None:
            return records.with_targets(self.task, classes, targets)
        known = set(map(value_key, classes))
        classes += tuple(
            {value_key(n): n for n in labels if n and value_key(n) not in known}.values()
        )
        return replace(records, classes=classes, indices=class_indices(labels, classes))

    def target_of(self, label: str) -> Floats:
        """Reads a label that the records hold as numbers."""
        if (names := self.fixed_labels) is not None:
            applying = set(map(value_key, label_sets([label])[0]))
            if not applying <= set(map(value_key, names)):
                raise InputError(f"'{label[:100]}' is not among the labels {some(names)}.")
            return np.array([value_key(name) in applying for name in names], dtype=np.float64)
        try:
            target = np.array([label.split(",")], dtype=np.float64)
        except ValueError:
            target = np.full((1, 1), np.nan)
        target = target[:, 0] if target.size == 1 else target
        if not (self.task.are_targets(target) and (np.abs(target) <= LARGEST).all()):
            raise InputError(f"'{label[:100]}' is not {self.task.target}.")
        return target[0]

    def _as_text(self, target: Floats) -> str:
        if (names := self.fixed_labels) is None:
            return ", ".join(f"{value:.15g}" for value in target)
        return JOINER.join(itertools.compress(names, target == 1)) or NO_LABELS

    def _read_again(self) -> tuple[dict[str, str], dict[str, pa.Array]]:
        """Returns a table's headings and all its cells. The records have only those in use."""
        if self.records.files or not isinstance(table := self.records.store, Table):
            return {}, {}
        sheets = [
            read_sheet(path, self.settings, set(self.records.headers)) for path in table.paths
        ]
        keys = [key for key in sheets[0].names if all(key in own.names for own in sheets)]
        cells = {k: pa.concat_arrays([as_text(own.columns[k]) for own in sheets]) for k in keys}
        return sheets[0].names, cells

    def _steady_columns(self) -> list[str]:
        """All but the label, and dates, which a spreadsheet rewrites when it saves."""
        others = [key for key in self._cells if key not in self._targets]
        samples = ((key, self._cells[key][:ROWS_SAMPLED].to_pylist()) for key in others)
        dates = {key for key, own in samples if any(own) and all(DATE.match(c) for c in own if c)}
        return [key for key in others if key not in dates] or others

    def _contents(self, positions: Sequence[int]) -> list[str]:
        """Names the examples by what they hold, however a run then frames or encodes them."""
        records = self.records
        if records.files:
            return [_content_of(self.path / records.files[at]) for at in positions]
        rows = records.rows[list(positions)]
        if records.parquet:
            return [self._encoded[row] for row in rows]
        if not self._cells:
            store = records.store if records.unframed is None else records.unframed
            return [digest.hex() for digest in content_digests(store, rows)]
        columns = (map(_as_saved, own.to_pylist()) for own in self._known_by(positions))
        return [_digest("\0".join(row).encode()) for row in zip(*columns, strict=True)]

    @cached_property
    def _encoded(self) -> list[str]:
        assert self.records.parquet
        return encoded_digests(self.records.parquet, self.settings)

    def _known_by(self, positions: Sequence[int]) -> list[pa.Array]:
        """The cells by which some rows of a table are known, a column at a time."""
        rows = self.records.rows[list(positions)]
        return [self._cells[key].take(rows) for key in self.columns if self._cells]

    def _edited(self, wanted: set[str]) -> dict[str, int]:
        key = column_key(self.settings.text or "")
        text = self.columns.index(key) if key in self.columns else None
        return edited_rows(wanted, self._known_by(range(len(self.items))), _as_saved, text)

    def _having(self, contents: set[str]) -> dict[str, list[int]]:
        candidates = list(range(len(self.items)))
        if self.records.files:  # reading every file would take long
            sizes = {content.partition("-")[0] for content in contents}
            paths = (self.path / file for file in self.records.files)
            candidates = [at for at, path in enumerate(paths) if str(path.stat().st_size) in sizes]
        having = defaultdict(list)
        for start in range(0, len(candidates), ROWS_AT_ONCE):
            some_of_them = candidates[start : start + ROWS_AT_ONCE]
            for at, content in zip(some_of_them, self._contents(some_of_them), strict=True):
                if content in contents:
                    having[content].append(at)
        return having


def _content_of(file: Path) -> str:
    with reading(file, "an example"):
        raw = file.read_bytes()
    return f"{len(raw)}-{_digest(raw)}"


def _as_saved(cell: str) -> str:
    """The same for every way in which a program may save one value."""
    if number := GROUPED.fullmatch(cell):
        cell = re.sub(r"[^-\d]", "", number["whole"]) + (number["fraction"] or "")
    key = value_key(cell.replace(",", "."))
    return "" if key in EMPTY else key


def _digest(raw: bytes) -> str:
    return hashlib.sha256(raw).hexdigest()[:32]
