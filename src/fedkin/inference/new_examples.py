"""What the files say of new examples beside their inputs: labels, groups and other columns."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from fedkin.data.dataset import Rows
from fedkin.data.inputs import InputSpec
from fedkin.data.names import column_key, name_key, tidy
from fedkin.data.readers.images.labels import FOLDER
from fedkin.data.readers.options import ReadOptions
from fedkin.data.readers.paths import kind_of, read_paths
from fedkin.data.readers.records import Records
from fedkin.errors import InputError, suggest

GROUP = "group"
EMPTY = "(empty)"


@dataclass(frozen=True)
class NewExamples:
    """The records of a folder or a file, read as a finished run read its own."""

    path: Path
    records: Records
    spellings: Sequence[str] = ()
    """How the groups' names were written."""

    @classmethod
    def read(
        cls,
        path: Path,
        spec: InputSpec,
        per: str | None = None,
        options: ReadOptions | None = None,
        are_labeled: bool = False,
    ) -> "NewExamples":
        """Only with ``per`` do they need groups: "group" for the run's, or else as data.group.

        Where they ``are_labeled``, a folder may name a class, and is then no group.
        """
        if not path.exists():
            raise InputError(f"There is nothing at {path}.")
        options = options or spec.options
        column = options.group if per in (None, GROUP) else per
        # The run's column of groups is no feature, and ignoring it keeps it as it was written.
        ignore = (*options.ignore, options.group) if options.group else options.ignore
        by_folder = per and name_key(column or "") == FOLDER
        # The reader alone knows which folders are classes, and the groups inside a file of arrays.
        by_reader = are_labeled if by_folder else per and kind_of(path) == "arrays"
        reading = options.model_copy(
            update={"group": column if by_reader else None, "ignore": ignore}
        )
        [records] = read_paths([path], path, reading.for_new_examples(), spec.size)

        written = [step for file in records.files for step in file.split("/")[:-1]]
        if cells := records.columns().get(column_key(column or records.grouped_by or GROUP)):
            pairs = zip(cells.text.to_pylist(), cells.is_empty, strict=True)
            names = ["" if is_empty else name for name, is_empty in pairs]
            written += names
            if column:
                records = replace(records, groups=[name_key(name) or None for name in names])
        elif by_folder and not by_reader and records.files:
            holders = ["/".join(map(name_key, file.split("/")[:-1])) for file in records.files]
            records = replace(records, groups=[holder or None for holder in holders])
        elif per and column and not by_reader:
            raise InputError(f"{path} has no column '{column}', to group its examples by.")
        if per and not any(records.groups):
            raise InputError(
                f"No example in {path} has a group. Give --per a column of the table or of a "
                f"labels file, or {FOLDER} for the folder that holds each file."
            )
        return cls(path, records, list(dict.fromkeys(written)))

    def take(self, positions: Rows) -> "NewExamples":
        return replace(self, records=self.records.take(positions))

    def in_order_of(self, items: Sequence[str]) -> "NewExamples":
        positions = {item: at for at, item in enumerate(self.records.items)}
        return self.take(np.array([positions[item] for item in items], dtype=np.int64))

    def groups(self) -> dict[str, list[int]]:
        """Returns each group's positions, by its name as written. Any other example is its own."""
        spelling = {name_key(name): tidy(name) for name in reversed(self.spellings)}
        taken, found = set(self.records.groups), dict[str, list[int]]()
        each = zip(self.records.items, self.records.groups, strict=True)
        for at, (item, group) in enumerate(each):
            if group is None:
                name = f"item {item}" if name_key(item) in taken or item.isdecimal() else item
            else:
                name = spelling.get(group) or "/".join(spelling.get(s, s) for s in group.split("/"))
            found.setdefault(name, []).append(at)
        return found

    def values(self, column: str) -> list[str]:
        """Returns each example's value in a column, such as its sex."""
        columns = self.records.columns()
        if (cells := columns.get(column_key(column))) is None:
            names = [each.name for each in columns.values()][:100]
            hint = suggest(column, names) if names else "Put it in a table, or in a labels.csv."
            raise InputError(f"{self.path} has no column '{column}' to score by. {hint}")
        codes = cells.categories(np.arange(len(self.records)))[1]
        written, first = cells.text, np.unique(codes, return_index=True)
        shown = {code: tidy(written[at].as_py()) for code, at in zip(*first, strict=True)}
        return [shown[code] if code >= 0 else EMPTY for code in codes]
