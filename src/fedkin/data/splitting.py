"""Dividing one data set into simulated sites."""

import numpy as np
import torch
from numpy.typing import NDArray

from fedkin.core import Key
from fedkin.core.settings import BelowOne, Count, Settings
from fedkin.data.dataset import UNLABELED, Dataset, Rows
from fedkin.data.federation import PARTS, Federation, SiteRows
from fedkin.data.partitions import IID, Counts, Partition, apportion
from fedkin.errors import InputError

DEFAULT_TEST_SHARE = 0.25


class Split(Settings):
    """How one data set becomes simulated sites."""

    sites: Count = 10
    """The number of sites."""
    by: Partition = IID()
    """iid, classes or dirichlet."""
    test: BelowOne | None = None
    """The share of each site held out for testing, after pooling any test set that the data has.
    Default: each site gets the part of that test set that matches its classes, or else 0.25."""
    validation: BelowOne = 0.0
    """The share of each site's training data held out for tuning."""
    labels_per_site: Count | None = None
    """Training labels kept at each site, in proportion to its classes; default: all."""
    examples: Count | None = None
    """Divide only this many examples, drawn at random; default: all."""

    def apply(self, data: Dataset, seed: int) -> Federation:
        key = Key(seed, "split")
        labels = data.labels.numpy()
        own_test = data.test_size if self.test is None else 0
        pool, test_pool = np.split(np.arange(len(data)), [len(data) - own_test])
        pool = (key / "examples").generator().permutation(pool)[: self.examples]
        if self.sites > len(pool):
            raise InputError(f"split.sites is {self.sites}, but there are {len(pool)} examples.")

        counts = self._counts(labels[pool], len(data.classes), key)
        holdings = _deal(pool, labels, counts)
        test_pool = (key / "test").generator().permutation(test_pool)
        test_counts = apportion(_supply(labels[test_pool], len(data.classes)), counts)
        test_counts[:, -1] = 0  # an unlabeled example cannot be scored
        tests = _deal(test_pool, labels, test_counts)

        test_share = DEFAULT_TEST_SHARE if self.test is None else self.test
        digits = max(2, len(str(self.sites - 1)))
        sites = []
        for number, (train, test) in enumerate(zip(holdings, tests, strict=True)):
            if not own_test:
                train, test = _hold_out(train, labels, test_share)
            train, validation = _hold_out(train, labels, self.validation)
            labeled = _stratified(train, labels)[: self.labels_per_site]
            sites.append(SiteRows(f"site-{number:0{digits}}", train, labeled, validation, test))
        return _without_unused_rows(data, sites)

    def _counts(self, labels: Rows, classes: int, key: Key) -> Counts:
        """[sites, classes + 1]. The last column is for unlabeled examples."""
        supply, rng = _supply(labels, classes), (key / "counts").generator()
        if isinstance(self.by, IID):
            counts = self.by.counts(supply, self.sites, rng)
        elif not supply[:-1].any():
            raise InputError('The data has no labels to divide it by. Set split.by = "iid".')
        else:
            counts = self.by.counts(supply[:-1], self.sites, rng)
            counts = np.hstack([counts, apportion(supply[-1:], counts.sum(1, keepdims=True))])
        if empty := int((counts.sum(1) == 0).sum()):
            raise InputError(
                f"{empty} of {self.sites} sites would be empty: their classes have too few "
                "examples to go round. Lower split.sites."
            )
        return counts


def split(
    data: Dataset,
    sites: int = 10,
    by: Partition | None = None,
    *,
    test: float | None = None,
    validation: float = 0.0,
    labels_per_site: int | None = None,
    examples: int | None = None,
    seed: int = 0,
) -> Federation:
    """Divides a data set into simulated sites. The arguments are those of ``[split]``.

    >>> import fedkin
    >>> len(fedkin.split(fedkin.load("digits"), sites=5, by=fedkin.Classes(3)))
    5
    """
    settings = Split(
        sites=sites,
        by=by or IID(),
        test=test,
        validation=validation,
        labels_per_site=labels_per_site,
        examples=examples,
    )
    return settings.apply(data, seed)


def _supply(labels: Rows, classes: int) -> Counts:
    return np.bincount(labels % (classes + 1), minlength=classes + 1)


def _deal(pool: Rows, labels: Rows, counts: Counts) -> list[Rows]:
    """Hands out the pool's rows in order, so that each site gets its count of each class."""
    sites, columns = counts.shape
    owner = np.full(len(pool), sites)  # one past the last site: nobody
    for column, positions in enumerate(_grouped(labels[pool] % columns, columns)):
        takers = np.repeat(np.arange(sites), counts[:, column])
        owner[positions[: len(takers)]] = takers
    return [pool[positions] for positions in _grouped(owner, sites + 1)[:-1]]


def _grouped(groups: NDArray[np.int64], count: int) -> list[Rows]:
    """The positions of each group's members, in their original order."""
    ends = np.bincount(groups, minlength=count).cumsum()
    return np.split(groups.argsort(kind="stable"), ends[:-1])


def _stratified(rows: Rows, labels: Rows) -> Rows:
    """The labeled rows, ordered so that any first or last few mirror the mix of classes."""
    rows = rows[labels[rows] != UNLABELED]
    classes, group = np.unique(labels[rows], return_inverse=True)
    due = np.empty(len(rows))
    for positions in _grouped(group, len(classes)):
        due[positions] = (np.arange(len(positions)) + 0.5) / len(positions)
    return rows[due.argsort(kind="stable")]


def _hold_out(rows: Rows, labels: Rows, share: float) -> tuple[Rows, Rows]:
    """Holds out that share of the labeled rows, class by class, leaving at least one."""
    if not share:
        return rows, rows[:0]
    ordered = _stratified(rows, labels)
    held = ordered[max(1, round(len(ordered) * (1 - share))) :]
    return rows[~np.isin(rows, held)], held


def _without_unused_rows(data: Dataset, sites: list[SiteRows]) -> Federation:
    used = np.concatenate([rows for s in sites for rows in (s.train, s.validation, s.test)])
    renumbered = np.zeros(len(data), dtype=np.int64)
    renumbered[used] = np.arange(len(used))
    moved = (SiteRows(s.name, *(renumbered[getattr(s, part)] for part in PARTS)) for s in sites)
    rows = torch.from_numpy(used)
    return Federation(
        data.inputs[rows], data.labels[rows], data.classes, tuple(moved), data.augment
    )
