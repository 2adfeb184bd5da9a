"""Rows of a table, whose columns the sites agree on."""

import logging
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from torch import Tensor

from fedkin.core.state import Values
from fedkin.core.text import printable
from fedkin.data.dataset import Rows
from fedkin.data.modalities.base import Chunk, Form, Modality, Spec, numbered_from_1
from fedkin.data.names import EMPTY, column_key, value_key
from fedkin.data.readers.records import Records
from fedkin.data.readers.tables.columns import FARTHEST
from fedkin.data.readers.tables.table import Table
from fedkin.data.readers.tables.values import recoding_of
from fedkin.errors import InputError

log = logging.getLogger("fedkin")


class Tables(Modality):
    name = "table"
    files = "a table"
    is_scaled = True
    hides_in_crowds = False
    augments = frozenset({"noise", "corruption"})

    def has_form(self, form: Form) -> bool:
        return form == self.name

    def described(self, form: Form) -> str:
        return "a table"

    def usual_views(self, shape: tuple[int, ...]) -> str:
        return "table"

    def holds(self, records: Records) -> bool:
        return isinstance(records.store, Table)

    def form_of(self, records: Records, train: Rows | None) -> Form:
        return self.name

    def prepare(self, spec: Spec, store: Tensor | Table, rows: Rows | None) -> Tensor:
        if not isinstance(store, Table):  # arrays of features that are encoded already
            return super().prepare(spec, store, rows)
        assert spec.columns and rows is not None
        return spec.columns.encode(store, rows)

    def read_new(self, spec: Spec, path: Path) -> Iterator[Chunk]:
        table = self.read_table(spec, path)
        yield numbered_from_1(self.prepare(spec, table, np.arange(len(table))))

    def read_table(self, spec: Spec, path: Path) -> Table:
        """Reads a file of new rows, and says what is odd in it."""
        if not path.exists():
            raise InputError(f"There is nothing at {path}.")
        if not (spec.columns and path.is_file()):
            raise self.misfit(path)
        if path.suffix.lower() == ".npz":
            raise InputError(
                "This run's models find a table's columns by name, and an array's columns have no "
                "names. Give a table or a DataFrame."
            )
        table = spec.columns.read(path, spec.options)
        if note := spec.columns.check(table, needs_all=True):
            log.warning("%s", note)
        for finding in table.findings:
            log.warning("%s", printable(str(finding)))
        if not len(table):
            raise InputError(f"{path} has no rows.")
        return table

    def exported(self, spec: Spec) -> Values:
        """Returns the columns, and the settings by which their cells are read."""
        assert spec.columns
        columns, options = spec.columns.columns, spec.options
        dates = set(map(column_key, options.dates or ()))
        described = []
        for column in columns:
            key = column_key(column["name"])
            kept = ("name", "at_every_site", "mean", "deviation", "categories")
            own = {name: column[name] for name in kept if name in column}
            if "categories" not in column:
                own["marks_empty"] = bool(column["empty"])
                own["clip"] = column.get("clip", FARTHEST)
                own["is_date"] = key in dates
            described.append(own | {"recode": recoding_of(key, options)})
        settings = options.model_dump(include={"censored", "date_format", "decimal"})
        empty = sorted({*EMPTY, *map(value_key, options.missing or ())})
        return {"columns": described, "empty": empty, "decoder": options.decoder.name} | settings
