"""How examples become a model's inputs, in training and ever after."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from fedkin.core.releases import Common, unnamed
from fedkin.core.state import Values
from fedkin.data.dataset import Rows
from fedkin.data.modalities import modality_of
from fedkin.data.modalities.base import Chunk, Form, Modality
from fedkin.data.modalities.images import Images
from fedkin.data.modalities.tables import Tables
from fedkin.data.readers.options import ReadOptions
from fedkin.data.readers.tables.columns import Columns
from fedkin.data.readers.tables.table import Table
from fedkin.errors import InputError
from fedkin.tasks import TASKS


@dataclass(frozen=True)
class InputSpec:
    """An input spec is what the sites agreed on about their examples, and it prepares them.

    Training, `predict`, `join`, real sites and exports all take their inputs from it. Readers crop
    and scale images by its ``options`` and ``size``, and `prepare` does the rest.
    """

    classes: tuple[str, ...]
    shape: tuple[int, ...]
    """The shape of one prepared example."""
    options: ReadOptions
    columns: Columns | None = None
    """For tables."""
    ranges: list[Values] | None = None
    """For the features of vectors that hold wild values or large offsets."""
    common: Common | None = None
    """Where nothing exact leaves, all of this that the server knows. The rest is a site's own."""

    @property
    def form(self) -> Form:
        return Tables.name if self.columns else self.shape

    @property
    def modality(self) -> Modality:
        return modality_of(self.form)

    @property
    def size(self) -> tuple[int, int] | None:
        """The height and the width of images, or None for other examples."""
        return (self.shape[1], self.shape[2]) if isinstance(self.modality, Images) else None

    @property
    def is_grey(self) -> bool:
        """Whether images lose their colour. They may then be repeated into three channels."""
        return self.size is not None and 1 in (self.shape[0], self.options.channels)

    @property
    def answers(self) -> tuple[str, ...]:
        """The classes as a user knows them: good images keep the name that they came with."""
        normal, names = self.options.normal, TASKS[self.options.task].output_names(self.classes)
        return (normal, *names[1:]) if normal else names

    def as_the_server_knows(self) -> "InputSpec":
        """Returns the spec without what only its sites know."""
        if self.common is None or self.options.schema:
            return self
        # A network needs an output, even if no class is common.
        task = TASKS[self.options.task]
        named = task.output_names(self.common.classes) or (unnamed(0),)
        classes = task.with_strata(named) if task.names_classes else self.classes
        if self.columns is None:
            return replace(self, classes=classes, ranges=None)
        columns = Columns.unscaled(self.common.columns)
        return replace(self, classes=classes, shape=(columns.features,), columns=columns)

    def prepare(self, store: Tensor | Table, rows: Rows | None = None) -> Tensor:
        """Returns the inputs for those rows of what a reader gave. Arrays default to all rows."""
        return self.modality.prepare(self, store, rows)

    def read_new(self, path: Path) -> Iterator[Chunk]:
        """Yields the names and the inputs of the examples at a path, which need no labels."""
        if not path.exists():
            raise InputError(f"There is nothing at {path}.")
        yield from self.modality.read_new(self, path)

    def briefing(self) -> Values:
        """Returns what real sites are told. Their settings already hold the options."""
        told: Values = {
            "classes": list(self.classes),
            "shape": list(self.shape),
            "columns": self.columns.columns if self.columns else None,
        }
        if self.is_grey and self.shape[0] != 1:
            told["channels"] = 1
        if self.ranges:
            told["ranges"] = self.ranges
        if self.common:
            told["common"] = self.common.as_json()
        return told

    @classmethod
    def from_briefing(cls, told: Mapping[str, Any], options: ReadOptions) -> "InputSpec":
        """Reads what `briefing` gave."""
        if told.get("channels") == 1:
            options = options.model_copy(update={"channels": 1})
        columns = Columns(told["columns"]) if told["columns"] else None
        common = Common.from_json(told["common"]) if told.get("common") else None
        classes, shape = tuple(told["classes"]), tuple(told["shape"])
        return cls(classes, shape, options, columns, told.get("ranges"), common)
