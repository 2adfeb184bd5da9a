"""What one folder or file holds, before the sites have agreed on anything."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from torch import Tensor

from fedkin.data.findings import Finding
from fedkin.data.identities import content_digests
from fedkin.data.label_sets import in_order_of, label_sets, principals
from fedkin.data.masks import Mask
from fedkin.data.names import column_key
from fedkin.data.normal import is_normal
from fedkin.data.readers.options import ReadOptions
from fedkin.data.readers.tables.cells import Cells
from fedkin.data.readers.tables.numbers import Readings
from fedkin.data.readers.tables.table import Table
from fedkin.data.readers.tables.values import empty_words
from fedkin.errors import InputError
from fedkin.tasks import TASKS
from fedkin.tasks.base import Naming, Task
from fedkin.tasks.labels import NO_LABELS, Labels


@dataclass(frozen=True, eq=False)
class Details:
    """The columns that are neither features nor labels: ignored ones, or a labels file's others.

    They may still say which examples belong together, or when each was made.
    """

    text: Mapping[str, Any] = field(default_factory=dict)
    """By heading, an Arrow array of text with one cell an example."""
    settings: ReadOptions = field(default_factory=ReadOptions)

    def take(self, positions: NDArray[np.int64]) -> "Details":
        return replace(self, text={name: own.take(positions) for name, own in self.text.items()})

    def cells(self, name: str) -> Cells:
        text = self.text[name].cast(pa.large_string())
        coded = text.dictionary_encode()
        codes = coded.indices.to_numpy()
        is_empty = empty_words(coded.dictionary, self.settings)
        numbers = Readings.of(coded.dictionary).values(self.settings.decimal or ".")
        numbers[is_empty] = np.nan
        return Cells(name, text, numbers[codes], is_empty[codes], np.zeros(len(text), np.uint8))


@dataclass(frozen=True, eq=False)
class Records:
    """Records are what every reader returns. Each list has one entry an example."""

    store: Tensor | Table
    """Image folders that were read together share one."""
    rows: NDArray[np.int64]
    """Where each example is in the store."""
    labels: list[str | None]
    groups: list[str | None]
    parts: list[str | None]
    """train, validation or test, where the files say."""
    digests: list[str] | None = None
    """Of each image's pixels or each text, by which copies are found."""
    has_colour: NDArray[np.bool_] | None = None
    files: list[str] = field(default_factory=list)
    usual_side: int = 0
    """The median of the images' shorter sides, as they were saved."""
    headers: dict[str, str] = field(default_factory=dict)
    """All of a table's, by key, with those that are not features."""
    skipped: dict[str, str] = field(default_factory=dict)
    """The reason, for each file that could not be read."""
    notes: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    """All else that reading left out, changed or doubted."""
    classes: tuple[str, ...] | None = None
    """The classes in order, where the source numbers them, as arrays do, or `for_task` has."""
    indices: NDArray[np.int64] | None = None
    """Each example's index into ``classes``."""
    targets: NDArray[np.float64] | None = None
    """Each example's number, its time and event, or its row of labels. Its label is a stratum."""
    details: Details = field(default_factory=Details)
    times: NDArray[np.float64] | None = None
    """Each example's value in the column split.time, or NaN."""
    grouped_by: str | None = None
    """For groups that reading found by itself: the data.group that gives them, or else ""."""
    masks: list[Mask | None] | None = None
    kinds: tuple[str, ...] = ()
    """For anomaly: the classes that the files name, before they became its targets."""
    unframed: Tensor | None = None
    """For a file of arrays: the store before any images in it were cropped and scaled."""
    parquet: Path | None = None
    """For image Parquet: the file or the folder, which has the images as they were saved."""

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def are_images(self) -> bool:
        return isinstance(self.store, Tensor) and self.store.ndim == 4

    @property
    def has_label_sets(self) -> bool:
        """Whether ``targets`` has a column for each of the ``classes`` but the first."""
        return self.targets is not None and (self.classes or ())[:1] == (NO_LABELS,)

    @property
    def items(self) -> list[str]:
        """As `predict` names them: by their files, or else by their rows from 1."""
        return self.files or [str(row + 1) for row in self.rows]

    @property
    def are_texts(self) -> bool:
        return isinstance(self.store, Table) and self.store.texts is not None

    def take(self, positions: NDArray[np.int64]) -> "Records":
        """Returns the records at those positions, in the same store."""
        wanted = positions.tolist()
        return replace(
            self,
            rows=self.rows[positions],
            labels=[self.labels[at] for at in wanted],
            groups=[self.groups[at] for at in wanted],
            parts=[self.parts[at] for at in wanted],
            digests=self.digests and [self.digests[at] for at in wanted],
            has_colour=None if self.has_colour is None else self.has_colour[positions],
            files=self.files and [self.files[at] for at in wanted],
            indices=None if self.indices is None else self.indices[positions],
            targets=None if self.targets is None else self.targets[positions],
            times=None if self.times is None else self.times[positions],
            details=self.details.take(positions),
            masks=self.masks and [self.masks[at] for at in wanted],
        )

    def for_task(self, settings: ReadOptions) -> "Records":
        """Returns the records with the task's targets and strata, where they were read as names."""
        task, classes, targets = TASKS[settings.task], self.classes, self.targets
        if task.has_classes or not task.reads_names or (targets is not None and classes):
            return self
        if settings.reads_names:
            naming = Naming(partial(is_normal, normal=settings.normal), label_sets)
            names, targets = task.targets_of(self.labels, naming)
        elif targets is None and any(self.labels):
            raise InputError(
                "data.label names a column for each label, but these labels are names."
            )
        else:
            names = [*task.strata, *settings.label_columns]
            targets = np.full((len(self), len(names) - 1), np.nan) if targets is None else targets
        kinds = sorted({label for label in self.labels if label}) if task.needs_images else ()
        return replace(self, kinds=tuple(kinds)).with_targets(task, names, targets)

    def with_targets(
        self, task: Task, classes: Sequence[str], targets: NDArray[np.float64]
    ) -> "Records":
        """Gives each example that has a label its target, and its stratum as its class."""
        if task.is_multilabel:
            strata = principals(targets, classes, self.contents)
        else:
            strata = task.stratum_of(targets)
        indices = np.where([bool(label) for label in self.labels], strata, -1).astype(np.int64)
        return replace(
            self,
            labels=np.array([*classes, None], dtype=object)[indices].tolist(),
            classes=tuple(classes),
            indices=None if self.indices is None else indices,
            targets=targets,
        )

    def with_classes(self, agreed: Sequence[str]) -> "Records":
        """Keeps the agreed ones of several labels, in their order. Other records stay the same."""
        if self.targets is None or not (self.classes and self.has_label_sets):
            return self
        targets = in_order_of(agreed, self.targets, self.classes)
        return self.with_targets(TASKS[Labels.name], agreed or (NO_LABELS,), targets)

    def never_recorded(self) -> list[str]:
        """Returns those of several labels that are known for none of the labeled examples."""
        if self.targets is None or not (self.classes and self.has_label_sets and any(self.labels)):
            return []
        return [self.classes[1 + at] for at in np.flatnonzero(np.isnan(self.targets).all(0))]

    def contents(self, positions: NDArray[np.int64]) -> list[bytes]:
        """Returns equal names for equal examples, which `digests` does not for brief texts."""
        if self.digests and not self.are_texts:
            return [self.digests[at].encode() for at in positions]
        return content_digests(self.store, self.rows[positions])

    def named(self, positions: NDArray[np.int64]) -> tuple[NDArray[np.int64], list[str | None]]:
        """Returns those examples' classes, each with its position. All of several labels count."""
        if self.targets is None or not (self.classes and self.has_label_sets):
            return positions, np.array(self.labels, dtype=object)[positions].tolist()
        applies = self.targets[positions] == 1
        at, labels = applies.nonzero()
        bare = positions[~applies.any(1)]
        names = [*(self.classes[1 + each] for each in labels), *(self.labels[row] for row in bare)]
        return np.concatenate([positions[at], bare]), names

    def columns(self) -> dict[str, Cells]:
        """The features' cells and the details, by key, with one cell an example."""
        details = {column_key(name): self.details.cells(name) for name in self.details.text}
        if not isinstance(self.store, Table):
            return details
        if np.array_equal(self.rows, np.arange(len(self.store))):
            return self.store.cells | details
        return {key: taken(own, self.rows) for key, own in self.store.cells.items()} | details

    def why_empty(self) -> str:
        """A sentence to add to a message."""
        first = next(iter(self.skipped.items()), None)
        if first:
            return " Every file was skipped, such as '{}': {}.".format(*first)
        return "".join(f" {finding}" for finding in self.findings[:1])


def taken(cells: Cells, rows: NDArray[np.int64]) -> Cells:
    parts = {part: getattr(cells, part)[rows] for part in ("numbers", "is_empty", "faults")}
    return replace(cells, values=cells.values.take(rows), **parts)


def copies_among(read: Mapping[str, Records]) -> list[list[str]]:
    """The sets of files, at one site or at several, that hold the same picture."""
    files = defaultdict(list)
    for name, records in read.items():
        for file, digest in zip(records.files, records.digests or (), strict=False):
            files[digest].append(f"{name}/{file}")
    return sorted(sorted(same) for same in files.values() if len(same) > 1)
