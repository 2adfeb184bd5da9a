"""Dividing one data set into simulated sites."""

from dataclasses import replace
from typing import Literal

import numpy as np

from fedkin.core import Key
from fedkin.core.settings import Count
from fedkin.data.dataset import UNLABELED, Dataset, Rows, numbered, records_of
from fedkin.data.federation import SiteRows
from fedkin.data.names import column_key, in_order, tidy
from fedkin.data.readers.records import Records
from fedkin.data.readers.tables.table import Table
from fedkin.data.splits.by_time import places_by_time, with_times
from fedkin.data.splits.holdout import (
    Folds,
    HoldOut,
    Places,
    apart_from,
    grouped,
    linked,
    places_of,
    site_rows,
)
from fedkin.data.splits.partitions import IID, Column, Counts, Partition, apportion
from fedkin.errors import InputError, suggest
from fedkin.tasks import TASKS

Shares = dict[str, tuple[Rows, Rows]]
"""Each site's rows of the pool, in random order, and of the test set."""


def usual_folds(task: str) -> Literal["auto", 0]:
    """A test set would take good images from the fit, and leave most defects unscored."""
    return 0 if TASKS[task].needs_labels else "auto"


class Split(HoldOut):
    """These settings say how one data set becomes simulated sites."""

    folds: Folds = 0
    """As for sites with their own data. Default: none, since such experiments have a test set;
    but "auto" for anomaly."""
    sites: Count = 10
    """The number of sites."""
    by: Partition | Column = IID()
    """iid, classes, dirichlet or column."""
    examples: Count | None = None
    """Divide only this many examples, drawn at random; default: all."""

    def apply(self, data: Dataset, seed: int) -> tuple[list[SiteRows], Records]:
        """Returns each site's rows, and the records without any column that named the sites."""
        key = Key(seed, "split")
        labels, records = data.labels.numpy(), records_of(data)
        if self.time:
            records = with_times(records, self.time, "data.source")
        units = linked(data.groups, _pictures(data))
        pool, test_pool = data.parts()
        if self.test is not None or self.time:
            pool, test_pool = np.concatenate([pool, test_pool]), test_pool[:0]
        if not self.by_record:
            pool = apart_from(pool, test_pool, units)
        pool = (key / "examples").generator().permutation(pool)[: self.examples]
        test_pool = (key / "test").generator().permutation(test_pool)
        test_pool = test_pool[labels[test_pool] != UNLABELED]  # the others cannot be scored

        if isinstance(self.by, Column):
            table = data.table
            if table and records.are_texts:  # whose other columns are details
                cells = records.columns()
                table = replace(table, names={k: c.name for k, c in cells.items()}, cells=cells)
            shares = _by_column(table, self.by.column, pool, test_pool)
            assert isinstance(records.store, Table)
            records = replace(records, store=records.store.without(column_key(self.by.column)))
        else:
            shares = self._dealt(self.by, pool, test_pool, labels, len(data.classes), units, key)
        if self.time or self.by_record:
            held_by = {name: np.concatenate(own) for name, own in shares.items()}
            places = self._places(records_of(data), records, held_by, seed)
            sites = [
                site_rows(n, records, own, places, labels, self, seed) for n, own in held_by.items()
            ]
        else:
            sites = [
                self.divide(name, rows, labels, units, key / name, test if len(test_pool) else None)
                for name, (rows, test) in shares.items()
            ]
        # A group may span sites.
        if units is not None and isinstance(self.by, Column) and not self.by_record:
            held = np.concatenate([part for site in sites for part in (site.validation, site.test)])
            sites = [
                replace(
                    s,
                    train=apart_from(s.train, held, units),
                    labeled=apart_from(s.labeled, held, units),
                )
                for s in sites
            ]
        return sites, records

    def _places(
        self, whole: Records, timed: Records, held_by: dict[str, Rows], seed: int
    ) -> Places:
        if not self.time:
            return places_of(whole, self, seed)
        places = np.full(len(timed), None, dtype=object)
        for name, rows in held_by.items():
            places[rows] = places_by_time(timed.take(rows), self, name)
        return places

    def _dealt(
        self,
        by: Partition,
        pool: Rows,
        test_pool: Rows,
        labels: Rows,
        classes: int,
        units: Rows | None,
        key: Key,
    ) -> Shares:
        dealt = pool if units is None else _leaders(pool, labels, units)
        if self.sites > len(dealt):
            what = "examples" if units is None else "groups of examples"
            raise InputError(f"split.sites is {self.sites}, but there are {len(dealt)} {what}.")
        counts = self._counts(by, labels[dealt], classes, key)
        dealt_rows = _deal(dealt, labels, counts)
        if units is not None:
            owner = np.full(units.max() + 1, self.sites)
            for site, rows in enumerate(dealt_rows):
                owner[units[rows]] = site
            dealt_rows = [pool[at] for at in grouped(owner[units[pool]], self.sites + 1)[:-1]]
        tests = _deal(test_pool, labels, apportion(_supply(labels[test_pool], classes), counts))
        digits = max(2, len(str(self.sites - 1)))
        return {
            f"site-{n:0{digits}}": own for n, own in enumerate(zip(dealt_rows, tests, strict=True))
        }

    def _counts(self, by: Partition, labels: Rows, classes: int, key: Key) -> Counts:
        """[sites, classes + 1]. The last column is for unlabeled examples."""
        supply, rng = _supply(labels, classes), (key / "counts").generator()
        if isinstance(by, IID):
            counts = by.counts(supply, self.sites, rng)
        elif not supply[:-1].any():
            raise InputError('The data has no labels to divide it by. Set split.by = "iid".')
        else:
            counts = by.counts(supply[:-1], self.sites, rng)
            counts = np.hstack([counts, apportion(supply[-1:], counts.sum(1, keepdims=True))])
        if empty := int((counts.sum(1) == 0).sum()):
            raise InputError(
                f"{empty} of {self.sites} sites would be empty: their classes have too few "
                "examples to go round. Lower split.sites."
            )
        return counts


def _pictures(data: Dataset) -> Rows | None:
    """Equal numbers for identical images of a folder."""
    records = data.origin.records if data.origin else None
    if not (records and records.digests):
        return None
    return numbered(records.digests)[records.rows.argsort()]


def _supply(labels: Rows, classes: int) -> Counts:
    return np.bincount(labels % (classes + 1), minlength=classes + 1)


def _deal(pool: Rows, labels: Rows, counts: Counts) -> list[Rows]:
    """Hands out the pool's rows in order, so that each site gets its count of each class."""
    sites, columns = counts.shape
    owner = np.full(len(pool), sites)  # one past the last site: nobody
    for column, positions in enumerate(grouped(labels[pool] % columns, columns)):
        takers = np.repeat(np.arange(sites), counts[:, column])
        owner[positions[: len(takers)]] = takers
    return [pool[positions] for positions in grouped(owner, sites + 1)[:-1]]


def _leaders(pool: Rows, labels: Rows, units: Rows) -> Rows:
    """One row for each unit, labeled if any is. The rest go where it goes."""
    labeled_first = pool[(labels[pool] == UNLABELED).argsort(kind="stable")]
    return labeled_first[np.sort(np.unique(units[labeled_first], return_index=True)[1])]


def _by_column(table: Table | None, column: str, pool: Rows, test_pool: Rows) -> Shares:
    if table is None:
        raise InputError('split.by = "column" needs a table as data.source.')
    key = column_key(column)
    if key not in table.cells:
        hint = suggest(column, list(table.names.values())[:100])
        raise InputError(f"split.column: the table has no column '{column}' to spare. {hint}")
    keys, codes = table.cells[key].categories(np.arange(len(table)))
    if (codes < 0).any():
        raise InputError(f"{table.place(key, int(codes.argmin()))} names no site. Fill it in.")
    firsts = np.unique(codes, return_index=True)[1]
    names = map(tidy, table.cells[key].text.take(firsts).to_pylist())
    parts = ([rows[at] for at in grouped(codes[rows], len(keys))] for rows in (pool, test_pool))
    found = dict(zip(keys, zip(names, zip(*parts, strict=True), strict=True), strict=True))
    return dict(found[key] for key in in_order(found))
