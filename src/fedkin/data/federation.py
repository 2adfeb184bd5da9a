"""Simulated sites: one store of examples, and the rows that each site holds."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from fedkin.core.state import digest
from fedkin.data.dataset import Dataset, Rows, conform
from fedkin.errors import InputError

Part = Literal["train", "labeled", "validation", "test"]
PARTS: tuple[Part, ...] = ("train", "labeled", "validation", "test")


@dataclass(frozen=True, eq=False)
class SiteRows:
    """One site's rows of the federation's examples."""

    name: str
    train: Rows
    labeled: Rows
    """The training rows whose labels the site has."""
    validation: Rows
    test: Rows


@dataclass(frozen=True, eq=False, repr=False)
class Federation:
    """Sites and their data. Made by `fedkin.split`."""

    inputs: Tensor
    labels: Tensor
    """Includes the labels that the split took from the sites. Only probes read those."""
    classes: tuple[str, ...]
    sites: tuple[SiteRows, ...]
    augment: str | None = None
    public: Tensor | None = None
    """Unlabeled examples that anyone may see. FedCA aligns the sites on them."""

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

    def pooled(self) -> "Federation":
        """All the data at a single site."""
        return replace(self, sites=(SiteRows("central", *map(self.rows, PARTS)),))

    def with_public(self, data: Dataset) -> "Federation":
        """With public data, whose images are brought to the sites' size and channels."""
        public = data.inputs[: len(data) - data.test_size]
        if public.ndim == self.inputs.ndim == 4:
            public = conform(public, self.shape)
        if public.shape[1:] != self.shape or len(public) < 2:
            raise InputError(
                f"The public data is {len(public)} examples of shape {list(public.shape[1:])}. "
                f"It needs at least 2, of the sites' shape {list(self.shape)}."
            )
        return replace(self, public=public)

    def digest(self) -> str:
        return self._digest

    @cached_property
    def _digest(self) -> str:
        tensors = {str(part): torch.from_numpy(self.rows(part)) for part in PARTS}
        if self.public is not None:
            tensors["public"] = self.public
        sizes = [[site.name, *(len(getattr(site, part)) for part in PARTS)] for site in self.sites]
        return digest(
            {"inputs": self.inputs, "labels": self.labels} | tensors, [self.classes, sizes]
        )

    def __len__(self) -> int:
        return len(self.sites)

    def __repr__(self) -> str:
        counts = ", ".join(f"{len(self.rows(part))} {part}" for part in PARTS)
        return f"Federation({len(self)} sites; {counts})"
