"""What makes a score too good: columns that give the answer away, and related examples.

None of this leaves a site or changes the unit of a privacy bound, so one record may move others.
"""

from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import islice

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedkin.core import Inputs, Key
from fedkin.data import Federation
from fedkin.data.dataset import Rows, numbered
from fedkin.data.identities import copy_names
from fedkin.data.modalities.signals import Signals
from fedkin.data.readers.records import Records
from fedkin.data.readers.tables.table import Table
from fedkin.metrics.base import Metrics
from fedkin.metrics.temperature import is_lone
from fedkin.models.adapted import last_depth_of
from fedkin.runs.features import Features
from fedkin.scoring.sums import metrics_of
from fedkin.site import likeness
from fedkin.site.stage_data import StageData
from fedkin.tasks import TASKS

FEWEST, MOST = 30, 20_000

COPY, ALIKE, ALIKE_ROWS = 0.4, 0.8, 0.5
"""Ratios for `likeness.near_copies`. Only a `COPY` is taken for one whatever the labels say."""
MOST_PICTURES = 3
"""More images with a like texture are a kind of part, of which new ones will come."""
BYSTANDERS, STRETCHES = 500, 10
LEAST_SHARE_OF_ROWS, FEWEST_ALIKE_ROWS = 0.05, 30
"""Any table has a few rows that are equal or alike. They change no score, and are left apart."""
FEWEST_VALUES = 15
"""A column with fewer is no measurement: it sorts the rows into kinds, and not into people."""


def column_errors(data: StageData, rows: Rows, inputs: Inputs, metrics: Metrics) -> Tensor:
    """Returns the loss of guessing each row's target from its neighbour in each column.

    A last entry is that of guessing from a random row. Too few rows give zeros.
    """
    losses = torch.zeros(len(inputs.columns) + 1, dtype=torch.float64)
    if len(rows) < FEWEST or not inputs.columns:
        return losses
    assert data.labels is not None
    drawn = torch.from_numpy(Key("giveaways").generator().permutation(rows)[:MOST])
    features = data.inputs[drawn].cpu().numpy()
    targets = (data.labels if data.targets is None else data.targets)[drawn].cpu()
    orders = [np.lexsort(features[:, column.span].T) for column in inputs.columns]
    for at, order in enumerate([*orders, np.arange(len(drawn))]):
        ordered = targets[torch.from_numpy(order)]
        losses[at] = metrics.distance(ordered[1:], ordered[:-1])
    return losses


def can_be_cross_validated(labels: Tensor, groups: Tensor, by_class: bool) -> bool:
    """Whether most labels keep another of their class when their group is held out.

    With ``by_class``, most classes must too, since each then counts as much as any other.
    """
    lone = labels[is_lone(labels, groups)]
    are_many = len(lone.unique()) > max(1, len(labels.unique()) / 3)
    return len(lone) <= len(labels) / 3 and not (by_class and are_many)


@dataclass(frozen=True)
class Together:
    """Which examples of a federation belong together, by their groups or by their values."""

    federation: Federation
    """Without the held-out examples that belong with a labeled training example."""
    units: Rows | None
    """Equal numbers, within a site, for examples that belong together. None if none do."""
    counts: Tensor
    """For each site, the examples that are no longer held out, and the labeled ones that belong
    with another by their values: [sites, 2]."""

    @classmethod
    def of(
        cls,
        federation: Federation,
        inputs: Inputs,
        encoder: Features | None,
        is_drawn: bool,
        embeds_unlabeled: bool,
    ) -> "Together":
        """Searches each site by itself.

        Args:
            encoder: Gives features by which images are compared, beside their pixels.
            is_drawn: Whether the test set was drawn even if the files name one. A named one loses
                only what is surely a copy.
            embeds_unlabeled: Whether the run needs the unlabeled images' features anyway.
        """
        info, groups = federation.load_info, federation.groups
        counts = torch.zeros(len(federation), 2, dtype=torch.float64)
        # Sites that were made by hand, or dealt from arrays of pictures, are an experiment's own.
        has_files = any(records.files for records, _ in info.files)
        is_bare = federation.inputs.dtype == torch.uint8 and not has_files
        if not info.files or (info.is_dealt and is_bare):
            return cls(federation, groups, counts)

        sites = list(federation.sites)
        units = np.arange(len(federation.inputs)) if groups is None else groups.copy()
        for at, site in enumerate(federation.sites):
            if groups is None and not len(site.labeled):  # anomalies are then learnt from these
                units[site.train] = np.arange(len(site.train))
            own = _SiteExamples(federation, at, inputs, encoder, embeds_unlabeled)
            if len(own.rows) < 2:
                continue
            stated = likeness.joined(len(own.rows), None if groups is None else groups[own.rows])
            sure = likeness.joined(len(own.rows), stated, *own.copies(_sizes(stated).max() > 1))
            likely = reduce(_joined_unless_chained, own.alike(stated), sure)

            is_named = "test" in info.files[at][0].parts and not is_drawn
            trained, tuning, tested = np.split(
                sure if is_named else likely, np.cumsum([len(site.labeled), len(site.validation)])
            )
            sites[at] = replace(
                site,
                validation=site.validation[~np.isin(tuning, trained)],
                test=site.test[~np.isin(tested, trained)],
            )
            counts[at, 0] = len(site.test) - len(sites[at].test)
            counts[at, 1] = int((_sizes(likely) > _sizes(stated)).sum())
            # Folds are dealt in the order of these numbers, which no other site's finds may change.
            if counts[at, 1] or groups is None:
                units[own.rows] = numbered(likely.tolist())
        federation = replace(federation, sites=tuple(sites))
        return cls(federation, units if counts[:, 1].any() else groups, counts)


@dataclass(frozen=True)
class _SiteExamples:
    """One site's labeled examples: those for training, then for validation, then for testing."""

    federation: Federation
    site: int
    inputs: Inputs
    encoder: Features | None
    embeds_unlabeled: bool

    def copies(self, has_groups: bool) -> list[Rows]:
        """Returns numberings of the examples that surely belong together.

        Where the files name groups, a few false near-copies would chain them all into one.
        """
        store, found = self.federation.inputs, []
        if len(self.inputs.shape) == 1:
            equal = likeness.equal_rows(store[self.rows].cpu().numpy(), self.inputs.columns)
            is_common = (_sizes(equal) > 1).mean() >= LEAST_SHARE_OF_ROWS
            found += [equal] if is_common and self._have_one_label(equal) else []
        else:
            found.append(numbered(copy_names(store, self.rows)))
        if self.are_images and not has_groups:
            found += [self._near(points, COPY) for points in self.image_points]
        if isinstance(self.federation.spec.modality, Signals):
            recordings = likeness.overlapping_signals(store[self.rows].cpu(), self.classes)
            found.append(self._in_stretches(recordings))
        elif not self.records.files and store.is_floating_point():
            found.append(self._in_stretches(likeness.overlapping(self.as_written, self.classes)))
        return found

    def alike(self, groups: Rows) -> list[Rows]:
        """Returns those of examples that are alike, where their labels show that it matters."""
        if self.are_images:
            found = [(points, self._near(points, ALIKE)) for points in self.image_points]
            telling = [
                sets
                for points, sets in found
                if self._tell_labels(
                    points, sets, groups, sets.argsort(kind="stable")[: likeness.BLOCK]
                )
            ]
            if TASKS[self.inputs.task].needs_labels:
                return telling
            # A second picture of a good part lowers the threshold, whatever the labels show.
            _, sets = found[1]
            alone = sets.max() + 1 + np.arange(len(sets))
            return [*telling, np.where(_sizes(sets) <= MOST_PICTURES, sets, alone)]
        if len(self.inputs.shape) > 1 or (points := self.measurements) is None:
            return []
        # Most tables have no such rows, which one block of neighbours shows as well as all.
        for rows in islice(likeness.blocks(points), 1):
            sets = np.arange(len(points))
            in_block = likeness.near_copies(points[rows], self.classes[rows], ALIKE_ROWS, False)
            sets[rows] = rows[in_block]
            is_common = (_sizes(in_block) > 1).sum() >= max(FEWEST_ALIKE_ROWS, len(rows) / 10)
            if is_common and self._tell_labels(points, sets, groups, rows):
                return [likeness.near_copies(points, self.classes, ALIKE_ROWS, False)]
        return []

    def _in_stretches(self, recordings: Rows) -> Rows:
        """Cuts one long series with a number to predict, so that some of it can be held out."""
        longest = recordings == np.bincount(recordings).argmax()
        if self.federation.targets is None or longest.sum() < max(FEWEST, len(longest) / 3):
            return recordings
        stretches = recordings.copy()
        in_order = self.rows[longest].argsort().argsort()
        stretches[longest] = len(recordings) + in_order * STRETCHES // len(in_order)
        return stretches

    def _near(self, points: Tensor, ratio: float) -> Rows:
        classes = np.full(len(points), likeness.NO_CLASS)
        classes[: len(self.rows)] = self.classes
        return likeness.near_copies(points, classes, ratio, True)[: len(self.rows)]

    def _have_one_label(self, sets: Rows) -> bool:
        """Tells copies from different people whose columns go together, and so are often equal."""
        order = sets.argsort(kind="stable")
        is_next = np.diff(sets[order]) == 0
        members, others = order[1:][is_next], order[:-1][is_next]
        anyone = Key("guesses").generator().integers(len(sets), size=len(members))
        return self._loss(members, others) <= self._loss(members, anyone) / 10

    def _loss(self, members: Rows, guesses: Rows) -> float:
        """Returns that of taking some examples' targets for others'."""
        labels, targets = self.federation.labels, self.federation.targets
        targets = (labels if targets is None else targets)[self.rows].cpu()
        return float(metrics_of(self.inputs).distance(targets[members], targets[guesses]))

    def _tell_labels(self, points: Tensor, sets: Rows, groups: Rows, among: Rows) -> bool:
        """Whether an example's set tells its label far better than the nearest outsider does.

        Its own group does not count, since that is held out with it anyway.
        """
        is_in_set, is_in_group = (
            torch.from_numpy(each[among, None] == each[among]) for each in (sets, groups)
        )
        members = (is_in_set & ~is_in_group).any(1)
        if not members.any():
            return False
        apart = torch.cdist(points[among][members], points[among])
        within = apart.masked_fill((~is_in_set | is_in_group)[members], torch.inf).argmin(1)
        outside = apart.masked_fill((is_in_set | is_in_group)[members], torch.inf).argmin(1)
        anyone = Key("guesses").generator().integers(len(among), size=len(apart))
        inner, outer, blind = (
            self._loss(among[members.numpy()], among[guesses])
            for guesses in (within.numpy(), outside.numpy(), anyone)
        )
        if self.are_images:
            return inner < outer / 2
        # In a few columns, any nearer row is the better guide to a smooth target.
        return inner < outer / 4 and outer > blind / 4

    @cached_property
    def rows(self) -> Rows:
        site = self.federation.sites[self.site]
        return np.concatenate([site.labeled, site.validation, site.test])

    @property
    def records(self) -> Records:
        return self.federation.load_info.files[self.site][0]

    @cached_property
    def classes(self) -> Rows:
        if self.federation.targets is not None:
            return np.zeros(len(self.rows), dtype=np.int64)
        return self.federation.labels[self.rows].clamp(min=0).cpu().numpy()

    @property
    def are_images(self) -> bool:
        is_dealt = self.federation.load_info.is_dealt
        return bool(self.federation.spec.size) and bool(self.records.files or not is_dealt)

    @cached_property
    def image_points(self) -> list[Tensor]:
        """Each way of comparing images. Unlabeled ones follow, to show how close is usual."""
        store, site = self.federation.inputs, self.federation.sites[self.site]
        with_others = np.concatenate([self.rows, np.setdiff1d(site.train, self.rows)[:BYSTANDERS]])
        at_once = int(np.clip(likeness.VALUES_AT_ONCE // store[0].numel(), 2, 256))
        chunks = np.array_split(with_others, 1 + len(with_others) // at_once)
        modality = self.federation.spec.modality
        found = [torch.cat([modality.points(store[rows]) for rows in chunks]).cpu()]
        found.append(torch.cat([likeness.texture(store[rows].cpu()) for rows in chunks]))
        if self.encoder:
            rows = with_others if self.embeds_unlabeled else self.rows
            compared = last_depth_of(self.encoder.encoder, self.federation.shape)
            features = self.encoder.of_base(store, rows)[:, compared]
            found[0] = torch.nn.functional.normalize(features - features.mean(0))
        return found

    @property
    def as_written(self) -> NDArray[np.floating]:
        """Each example's numbers before any scaling, in the order of its file."""
        if not isinstance(table := self.records.store, Table):
            return self.federation.inputs[self.rows].flatten(1).cpu().numpy()
        own = self.federation.load_info.files[self.site][1]
        rows = self.records.rows[np.concatenate([own.labeled, own.validation, own.test])]
        return np.stack([cells.numbers[rows] for cells in table.cells.values()], 1)

    @cached_property
    def measurements(self) -> Tensor | None:
        """The columns with many values, each of deviation 1, if there are two or more."""
        values = self.federation.inputs[self.rows].cpu().double()
        distinct = 1 + (values.sort(0).values.diff(dim=0) > 0).sum(0)
        values = values[:, distinct >= FEWEST_VALUES]
        return values / values.std(0) if values.shape[1] > 1 else None


def _joined_unless_chained(units: Rows, sets: Rows) -> Rows:
    """A few false sets can chain many true groups into one, and are then of no use."""
    both = likeness.joined(len(units), units, sets)
    largest = max(_sizes(units).max(), _sizes(sets).max())
    return both if _sizes(both).max() <= max(2 * largest, len(units) / 4) else units


def _sizes(units: Rows) -> Rows:
    """Returns the size of each example's unit."""
    _, unit, sizes = np.unique(units, return_inverse=True, return_counts=True)
    return sizes[unit]
