"""What one folder or file holds, before the sites have agreed on anything."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from fedkin.data.findings import Finding
from fedkin.data.readers.tables.table import Table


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
    """Of each image's pixels, by which copies are found."""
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
    """The classes in order, where the source numbers them, as arrays do."""
    indices: NDArray[np.int64] | None = None
    """Each example's index into ``classes``."""
    targets: NDArray[np.float64] | None = None
    """Each example's number, or its time and event. Its label is then only a stratum."""

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def are_images(self) -> bool:
        return isinstance(self.store, Tensor) and self.store.ndim == 4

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
        )

    def why_empty(self) -> str:
        """A sentence to add to a message."""
        first = next(iter(self.skipped.items()), None)
        if first:
            return " Every file was skipped, such as '{}': {}.".format(*first)
        return "".join(f" {finding}" for finding in self.findings[:1])


def copies_among(read: Mapping[str, Records]) -> list[list[str]]:
    """The sets of files, at one site or at several, that hold the same picture."""
    files = defaultdict(list)
    for name, records in read.items():
        for file, digest in zip(records.files, records.digests or (), strict=False):
            files[digest].append(f"{name}/{file}")
    return sorted(sorted(same) for same in files.values() if len(same) > 1)
