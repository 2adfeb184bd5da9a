"""What a site tells the server about its files before round 1."""

from dataclasses import dataclass, field, replace

import numpy as np
from pydantic import NonNegativeInt
from torch import Tensor

from fedkin.agreement.screening import Screening
from fedkin.agreement.site_columns import (
    Limits,
    category_names,
    column_kinds,
    column_names,
    column_totals,
    number_totals,
)
from fedkin.core import on_site
from fedkin.core.releases import NAMES, PUBLIC, SUMMARY, TOTALS, SiteFunction
from fedkin.core.settings import Settings
from fedkin.core.state import Values
from fedkin.data.classes import spelling_counts
from fedkin.data.covariates import Covariates
from fedkin.data.dataset import Rows, numbered
from fedkin.data.federation import PARTS, SiteRows
from fedkin.data.modalities import modality_in
from fedkin.data.readers.records import Records
from fedkin.data.readers.tables.table import Table
from fedkin.data.vectors import are_dense, as_table, wild_features


@dataclass(frozen=True)
class SiteFiles:
    """Site files are what one site has read, with its held-out examples set aside."""

    records: Records
    rows: SiteRows
    """Positions in the records."""
    screening: Screening = field(default_factory=Screening)
    covariates: Covariates | None = None

    @property
    def name(self) -> str:
        return self.rows.name

    @property
    def table(self) -> Table:
        """The columns that the site reads. A site without a table has none."""
        store, none = self.records.store, np.arange(0)
        if isinstance(store, Table):
            return self.screening.readable(store)
        return Table({}, {}, [], none, none)

    @property
    def usable(self) -> Records:
        """The records as the site trains on them."""
        if isinstance(store := self.records.store, Table):
            return replace(self.records, store=self.screening.usable(store))
        return self.records

    @property
    def vectors(self) -> Tensor | None:
        """The store of the site's examples, if they are vectors."""
        store = self.records.store
        return store if isinstance(store, Tensor) and store.ndim == 2 else None

    @property
    def train(self) -> Rows:
        """The training examples' rows in the store."""
        return self.records.rows[self.rows.train]

    @property
    def units(self) -> Rows:
        """For each of those, a number that only the examples of one group share."""
        if not self.screening.counts_groups:
            return self.rows.train
        return numbered(self.records.groups)[self.rows.train]


@on_site(releases={"form": PUBLIC})
def example_form(site: SiteFiles) -> Values:
    """Releases the kind and shape of the examples. It is None for an empty site."""
    deciding = None if site.screening.is_declared else site.rows.train
    return {"form": modality_in(site.records).form_of(site.records, deciding)}


@on_site(releases={"classes": NAMES})
def class_names(site: SiteFiles) -> Values:
    """Releases the names of the site's classes. Each has one vote on how it is spelt."""
    labels = site.records.named(site.rows.labeled)[1]
    counts, unnamed = spelling_counts(labels), site.screening.unnamed_classes
    return {"classes": {name: 1 for name in counts if name not in unnamed}}


@on_site(releases={"counts": PUBLIC})
def example_counts(site: SiteFiles) -> Values:
    counts: Values = {part: len(getattr(site.rows, part)) for part in PARTS}
    counts["skipped"] = len(site.records.skipped)
    return {"counts": counts}


@on_site(releases={"is_dense": PUBLIC})
def density(site: SiteFiles) -> Values:
    """Releases whether the site's vectors are such that a total of them can be a crowd."""
    return {"is_dense": site.vectors is None or are_dense(site.vectors, site.train)}


@on_site(releases={"wild_features": SUMMARY})
def wild_vectors(site: SiteFiles) -> Values:
    """Releases which features of its vectors hold wild values or large offsets."""
    return {
        "wild_features": [] if site.vectors is None else wild_features(site.vectors, site.train)
    }


@on_site(releases={"column_totals": TOTALS})
def feature_totals(site: SiteFiles, limits: Limits, named: object) -> Values:
    """Releases what `column_totals` does, for some features of vectors."""
    table = site.table if site.vectors is None else as_table(site.vectors, dict(limits))
    return {"column_totals": number_totals(table, site.train, limits, site.screening)}


HANDSHAKE: dict[str, SiteFunction] = {
    function.__name__: function
    for function in (
        example_counts,
        class_names,
        example_form,
        density,
        column_names,
        column_kinds,
        category_names,
        column_totals,
        wild_vectors,
        feature_totals,
    )
}
"""All that a site answers before round 1, by name. Each takes the site's `SiteFiles`."""


class ExampleCounts(Settings):
    """Example counts are a site's numbers of examples of each kind."""

    train: NonNegativeInt
    labeled: NonNegativeInt
    validation: NonNegativeInt
    test: NonNegativeInt
    skipped: NonNegativeInt
    wild_features: tuple[NonNegativeInt, ...] = ()
    """Only in the journal of a run that an earlier release began."""
