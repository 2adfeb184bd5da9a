"""Simulated sites: one store of examples, and the rows that each site holds."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from fedkin.core.releases import Common
from fedkin.core.state import digest
from fedkin.data.dataset import Dataset, Rows
from fedkin.data.inputs import InputSpec
from fedkin.data.load_info import LoadInfo
from fedkin.data.masks import Mask
from fedkin.data.pixels import reframed
from fedkin.errors import InputError

Part = Literal["train", "labeled", "validation", "test"]
PARTS: tuple[Part, ...] = ("train", "labeled", "validation", "test")


@dataclass(frozen=True, eq=False)
class SiteRows:
    """Site rows say which of the federation's examples one site holds, and for what."""

    name: str
    train: Rows
    labeled: Rows
    """The training rows whose labels the site has."""
    validation: Rows
    test: Rows

    def moved(self, places: Rows) -> "SiteRows":
        """Returns the same examples' rows in another store, given each one's place there."""
        return SiteRows(self.name, *(places[getattr(self, part)] for part in PARTS))


@dataclass(frozen=True, eq=False, repr=False)
class Federation:
    """A federation holds sites and their data. `fedkin.split` and `fedkin.load_sites` make one."""

    inputs: Tensor
    labels: Tensor
    """Includes the labels that the split took from the sites. Only probes read those.

    A held-out label that no site trains on is ``len(classes)`` or more, which no model can
    predict.
    """
    classes: tuple[str, ...]
    sites: tuple[SiteRows, ...]
    augment: str | None = None
    public: Tensor | None = None
    """Unlabeled examples that anyone may see. FedCA aligns the sites on them."""
    groups: Rows | None = None
    """Within a site, equal numbers for examples that belong together."""
    load_info: LoadInfo = field(default_factory=LoadInfo)
    targets: Tensor | None = None
    """Each example's number, its time and event, or its 1 for an anomaly, in float64; NaN for none.

    ``labels`` and ``classes`` are then the task's strata, by which examples are held out.
    """

    cells: Tensor | None = None
    """Each example's `Batch.cells`, where the server knows only the names of the columns."""
    masks: Mapping[int, Mask] = field(default_factory=dict)
    """By row, the masks of labeled and held-out images. Most images have none."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "labels", self.labels.long())

    @property
    def spec(self) -> InputSpec:
        """How its examples were prepared, and so how new ones must be."""
        info = self.load_info
        return InputSpec(
            self.classes, self.shape, info.reading, info.columns, info.ranges, info.common
        )

    @property
    def names(self) -> list[str]:
        return [site.name for site in self.sites]

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one example."""
        return tuple(self.inputs.shape[1:])

    def rows(self, part: Part) -> Rows:
        """That part of every site, in site order."""
        return np.concatenate([getattr(site, part) for site in self.sites])

    def with_public(self, data: Dataset) -> "Federation":
        """Adds public data, whose images are brought to the sites' size and channels."""
        spec = self.spec
        store = data.table if data.table and spec.columns else data.inputs
        if isinstance(store, Tensor) and store.ndim == 4 and spec.size:
            # Any crop was taken when the data was read.
            store = reframed(store, spec.size, spec.options.model_copy(update={"crop": None}))
        public = spec.prepare(store, data.parts()[0])
        if public.shape[1:] != self.shape or len(public) < 2:
            raise InputError(
                f"The public data is {len(public)} examples of shape {list(public.shape[1:])}. "
                f"It needs at least 2, of the sites' shape {list(self.shape)}."
            )
        source = self.load_info.source and replace(self.load_info.source, public=data)
        return replace(self, public=public, load_info=replace(self.load_info, source=source))

    def with_common(self, common: Common) -> "Federation":
        return replace(self, load_info=replace(self.load_info, common=common))

    def in_colour(self) -> "Federation":
        """Repeats grey images into three equal channels, as a published encoder takes them."""
        if self.spec.size is None or self.shape[0] != 1:
            return self
        public = None if self.public is None else self.public.expand(-1, 3, -1, -1)
        inputs = self.inputs.expand(-1, 3, -1, -1)
        # So that a new image in colour is also made grey first.
        grey = self.load_info.reading.model_copy(update={"channels": 1})
        load_info = replace(self.load_info, reading=grey)
        augment = self.augment or "grey"
        return replace(self, inputs=inputs, public=public, augment=augment, load_info=load_info)

    def digest(self) -> str:
        return self._digest

    @cached_property
    def _digest(self) -> str:
        tensors = {str(part): torch.from_numpy(self.rows(part)) for part in PARTS}
        if self.public is not None:
            tensors["public"] = self.public
        sizes = [[site.name, *(len(getattr(site, part)) for part in PARTS)] for site in self.sites]
        if self.groups is not None:
            tensors["groups"] = torch.from_numpy(self.groups)
        if self.targets is not None:
            tensors["targets"] = self.targets
        for site, own in self.load_info.covariates.items():
            tensors[f"covariates/{site}"] = own.features
        if self.load_info.fingerprint is None:
            tensors["inputs"] = self.inputs
        about: list[object] = [self.classes, sizes, self.shape, self.load_info.fingerprint]
        if self.load_info.folds:
            about.append(self.load_info.folds)
        if self.masks:
            # Of the pixels, since zlib's bytes may differ between its versions.
            about.append([[row, self.masks[row].digest()] for row in sorted(self.masks)])
        return digest({"labels": self.labels} | tensors, about)

    def __len__(self) -> int:
        return len(self.sites)

    def __repr__(self) -> str:
        counts = ", ".join(f"{len(self.rows(part))} {part}" for part in PARTS)
        return f"Federation({len(self)} sites; {counts})"
