"""The data that sites can reach in one stage."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedkin.core import Key, Method
from fedkin.data import Federation
from fedkin.data.augment import Marginals
from fedkin.data.dataset import Rows
from fedkin.data.masks import Mask
from fedkin.data.splits.holdout import scoring_folds
from fedkin.runs.stage_plan import how_many, learning_rows, marginals_of
from fedkin.site.activations import Activations
from fedkin.site.patches import Patches

POOL = "all sites"
TAUGHT = -1


@dataclass(frozen=True)
class StageData:
    """A store of examples, and each site's rows in it. Without labels, only training rows."""

    names: list[str]
    inputs: Tensor
    labels: Tensor | None
    train: list[Rows]
    held_out: dict[str, list[Rows]]
    marginals: Marginals | None = None
    """A table's, for corrupting its rows."""
    groups: Rows | None = None
    """Equal numbers for the examples of one group that the files name."""
    unlabeled: list[Rows] | None = None
    """Beside labeled training rows, the others, if the method reads them."""
    weighs_groups: bool = False
    """Whether a pass over a site's records samples and weighs whole groups."""
    contents: Tensor | None = None
    """If ``inputs`` are features, the examples themselves, which name the records for privacy."""
    views: Tensor | None = None
    """If ``inputs`` are features, those of fixed augmented views: [examples, views, features]."""
    targets: Tensor | None = None
    """For a number or survival, what a batch gives as its labels. They stay on the CPU."""

    activations: Activations | None = None
    """In tuning, what batches hold in place of the images."""

    patches: Patches | None = None
    masks: Mapping[int, Mask] = field(default_factory=dict)
    """By row, for the images that have one."""

    folds: Rows | None = None
    """For personalization: the fold of each training example, wherever it is in the store. One
    that the encoder has learnt from has `TAUGHT`, and is never held out."""

    cells: Tensor | None = None
    """Each example's `Batch.cells`. They stay on the CPU."""
    entering: NDArray[np.float64] | None = None
    """Each example's weight in the stage's crowd total."""
    in_totals: NDArray[np.float64] | None = None
    """Each example's weight in the common model."""
    units: Rows | None = None
    """Equal numbers for labeled examples that are held out together: a group's, and any that are
    alike. They follow from all of a site's values, so no protected release may depend on them."""
    origins: Rows | None = None
    """Each example's row in the federation, if this store holds only some."""

    @classmethod
    def of(cls, federation: Federation, labeled: bool, unlabeled: bool = False) -> "StageData":
        """What pretraining reads, or what personalization does if ``labeled``."""
        names, inputs, sites = federation.names, federation.inputs, federation.sites
        if not labeled:
            train = [site.train for site in sites]
            return cls(names, inputs, None, train, {}, marginals_of(federation), federation.groups)
        learning, labels, targets = learning_rows(federation), federation.labels, federation.targets
        # A simulation's store also has the labels that were taken away.
        unknown = np.setdiff1d(np.concatenate(learning), federation.rows("labeled"))
        if len(unknown) and targets is not None:
            labels = labels.index_fill(0, torch.from_numpy(unknown), 0)
            targets = targets.index_fill(0, torch.from_numpy(unknown), torch.nan)
        others = [s.train[~np.isin(s.train, own)] for s, own in zip(sites, learning, strict=True)]
        return cls(
            names,
            inputs,
            labels,
            learning,
            {"validation": [s.validation for s in sites], "test": [s.test for s in sites]},
            groups=federation.groups,
            units=federation.groups,
            targets=targets,
            cells=federation.cells,
            contents=federation.cells,
            unlabeled=others if unlabeled else None,
            masks=federation.masks,
        )

    def parts_of(self, site: int) -> list[Rows]:
        """One site's training, held-out and unlabeled rows."""
        parts = [self.train, *self.held_out.values(), *filter(None, [self.unlabeled])]
        return [by_site[site] for by_site in parts]

    @property
    def used(self) -> Rows:
        """All the `parts_of` each site, in order."""
        return np.concatenate([rows for at in range(len(self.names)) for rows in self.parts_of(at)])

    def by_row(self, by_site: Iterable[NDArray[np.float64]]) -> NDArray[np.float64]:
        """Puts a value for each of each site's training examples in the order of the store."""
        values = np.zeros(len(self.inputs))
        for rows, own in zip(self.train, by_site, strict=True):
            values[rows] = own
        return values

    def in_federation(self, rows: Rows) -> Rows:
        return rows if self.origins is None else self.origins[rows]

    def units_of(self, rows: Rows) -> Tensor:
        return torch.from_numpy(rows if self.units is None else self.units[rows])

    def dealt(self, folds: int, key: Key) -> Rows:
        """Deals each site's training examples into folds, and returns them in the sites' order."""
        assert self.labels is not None
        labels, by_site = self.labels.cpu().numpy(), [np.arange(0)]
        for name, rows in zip(self.names, self.train, strict=True):
            units = None if self.units is None else self.units[rows]
            by_site.append(scoring_folds(labels[rows], units, folds, key / "scoring" / name))
        return np.concatenate(by_site)

    def in_folds(self, dealt: Rows) -> "StageData":
        """Returns the data with the folds that `dealt` gave."""
        folds = np.zeros(len(self.inputs), dtype=np.int64)
        folds[np.concatenate(self.train)] = dealt
        return replace(self, folds=folds)

    def never_holding_out(self, is_taught: NDArray[np.bool_]) -> "StageData":
        """Takes some training examples, in the sites' order, and their units out of the folds."""
        assert self.folds is not None
        folds, start = self.folds.copy(), 0
        for rows in self.train:
            units, own = self.units_of(rows).numpy(), is_taught[start : start + len(rows)]
            folds[rows[np.isin(units, units[own])]] = TAUGHT
            start += len(rows)
        return replace(self, folds=folds)

    def without_fold(self, fold: int, least: int) -> "StageData":
        """Makes one fold of each site's training examples its only test examples.

        A site keeps them all if it would have fewer than ``least`` to train on.
        """
        assert self.folds is not None
        train, test = [], []
        for rows in self.train:
            is_held = self.folds[rows] == fold
            is_held &= (~is_held).sum() >= least
            train.append(rows[~is_held])
            test.append(rows[is_held])
        return replace(self, train=train, held_out={"test": test})

    def pooled_for(self, method: Method, participation: float) -> tuple[Method, "StageData"]:
        """Moves all training data to one extra site, which takes the steps of all the others.

        The others keep their held-out data.
        """
        at_work = how_many(sum(1 for rows in self.train if len(rows)), participation)
        nothing = self.train[0][:0]

        def pooled(by_site: list[Rows]) -> list[Rows]:
            return [*[nothing] * len(self.names), np.concatenate(by_site)]

        data = replace(
            self,
            names=[*self.names, POOL],
            train=pooled(self.train),
            held_out={part: [*rows, nothing] for part, rows in self.held_out.items()},
            unlabeled=self.unlabeled and pooled(self.unlabeled),
        )
        return method.model_copy(update={"local_steps": method.local_steps * at_work}), data

    def to(self, device: torch.device, dtype: torch.dtype) -> "StageData":
        """Resident on the device, unless that would crowd out training. Images stay uint8."""

        def move(tensor: Tensor) -> Tensor:
            return tensor.to(device, dtype if tensor.is_floating_point() else tensor.dtype)

        fits = device.type != "cuda" or self.inputs.nbytes < torch.cuda.mem_get_info(device)[0] / 2
        return replace(
            self,
            inputs=move(self.inputs) if fits else self.inputs,
            views=move(self.views) if fits and self.views is not None else self.views,
            labels=None if self.labels is None else move(self.labels),
        )
