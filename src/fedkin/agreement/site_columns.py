"""What a site tells the server about its table's columns, from training rows alone."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np

from fedkin.agreement.screening import Screening
from fedkin.agreement.totals import LOG_STEPS, ColumnTotals, Moments
from fedkin.core import on_site
from fedkin.core.releases import NAMES, PUBLIC, PUBLIC_NAMES, TOTALS
from fedkin.core.state import Values
from fedkin.data.names import column_key, in_order
from fedkin.data.outliers import is_wild
from fedkin.data.readers.tables.grid import MOST_CATEGORIES, Floats, Rows
from fedkin.data.readers.tables.kinds import kind_of
from fedkin.data.readers.tables.table import Table
from fedkin.errors import InputError
from fedkin.privacy.settings import MIN_COUNT

NO_NAMES = ("number", "date", "id", "text")
Limits = Sequence[tuple[str, float | None]]
"""Columns of numbers, each with the largest magnitude at which a site has a say in it."""


class TableSite(Protocol):
    """A site's table, and the rows of it that the site trains on."""

    @property
    def table(self) -> Table: ...

    @property
    def train(self) -> Rows: ...

    @property
    def units(self) -> Rows: ...

    @property
    def screening(self) -> Screening: ...


@on_site(releases={"column_names": PUBLIC_NAMES})
def column_names(site: TableSite) -> Values:
    """Releases the names of the columns that the site offers, and nothing about their cells."""
    settings, screening = site.table.settings, site.screening
    listed = {*settings.categorical, *(settings.numeric or ()), *(settings.dates or ())}
    unused = {key for key, kind in screening.kinds.items() if kind in ("id", "text", "date")}
    unused = (unused - set(map(column_key, listed))) | screening.identifiers
    return {"column_names": in_order(site.table.cells.keys() - unused)}


@on_site(releases={"columns": NAMES})
def column_kinds(site: TableSite, categorical: list[str]) -> Values:
    """Releases each column's name, what the site takes it for, and about how many rows fill it."""
    table, screening, train = site.table, site.screening, np.sort(site.train)
    columns = {}
    for key, cells in table.cells.items():
        filled = train[~cells.is_empty[train]]
        column: Values = {"name": table.names[key]}
        if key in screening.identifiers:
            column["kind"] = "text" if screening.kinds[key] == "text" else "id"
        else:
            column["kind"] = "names" if key in categorical else _kind(site, key, filled)
        is_told = len(filled) >= min(screening.min_count, len(train))
        column["filled"] = _roughly(len(filled)) if is_told else 0
        column |= {"withheld": True} if key in screening.identifiers else {}
        columns[key] = column
    return {"columns": columns}


@on_site(releases={"categories": NAMES, "min_count": PUBLIC})
def category_names(site: TableSite, keys: list[str]) -> Values:
    """Releases the names of the common categories of some columns, without their counts."""
    named = {key: list(common_categories(site, key)) for key in keys if key in site.table.cells}
    return {"categories": named, "min_count": site.screening.min_count}


@on_site(releases={"column_totals": TOTALS})
def column_totals(site: TableSite, limits: Limits, named: list[tuple[str, list[str]]]) -> Values:
    """Releases the `ColumnTotals` of some columns of numbers, and then of some of categories."""
    integers = number_totals(site.table, site.train, limits, site.screening)
    for key, names in named:
        own = common_categories(site, key) if key in site.table.cells else {}
        filled = _filled(site.table, site.train, key, site.screening)
        # What is rare here may have a name from another site. Only the rows beyond need a bucket.
        beyond = filled - sum(own.values()) - (MIN_COUNT - 1) * (len(names) - len(own))
        counts = [own.get(name, 0) for name in names]
        integers += ColumnTotals(filled, beyond=max(0, beyond), counts=counts).as_integers(False)
    return {"column_totals": integers}


def number_totals(table: Table, train: Rows, limits: Limits, screening: Screening) -> list[int]:
    """Wild values are left out, and so is a column whose magnitude is over its limit."""
    integers = []
    for key, limit in limits:
        totals = ColumnTotals(_filled(table, train, key, screening))
        # Even of an identifier, to point out a mistyped number.
        values = table.numbers(key, train) if key in table.cells else np.zeros(0)
        values = values[~np.isnan(values)]
        if key not in screening.identifiers and len(values) >= screening.min_count:
            is_far = is_wild(values)
            totals = replace(totals, wild=int(is_far.any()))
            if _rests_on(values := values[~is_far], screening.min_count):
                own = Moments(len(values), float(values.mean()), float(values.var()))
                if not math.isfinite(own.magnitude):
                    raise InputError(f"The numbers in '{table.names[key]}' are too large to scale.")
                if limit is None or own.magnitude <= limit:
                    sized = own.size * (own.magnitude > 0)
                    logs = sized * round(LOG_STEPS * math.log2(own.magnitude or 1))
                    totals = replace(totals, moments=own, sized=sized, log_magnitude=logs)
        integers += totals.as_integers(True)
    return integers


def common_categories(site: TableSite, key: str) -> dict[str, int]:
    """Counts the categories that the site may name. Numbers and ids are none, unless listed."""
    table, screening = site.table, site.screening
    is_listed = key in map(column_key, table.settings.categorical)
    if key in screening.identifiers or (screening.kinds.get(key) in NO_NAMES and not is_listed):
        return {}
    names, codes = table.cells[key].categories(site.train)
    pairs = np.unique(np.stack([codes, site.units])[:, codes >= 0], axis=1)
    counts = zip(names, np.bincount(codes[codes >= 0]).tolist(), np.bincount(pairs[0]), strict=True)
    common = {name: rows for name, rows, units in sorted(counts) if units >= screening.min_count}
    refuse_too_many(table.names[key], len(common))
    return common


def _filled(table: Table, train: Rows, key: str, screening: Screening) -> int:
    """The rows with a value that the site will use, or 0 if they are too few to tell of."""
    if key not in table.cells or key in screening.identifiers:
        return 0
    filled = int(np.count_nonzero(~table.cells[key].is_empty[train]))
    return filled if filled >= min(screening.min_count, len(train)) else 0


def refuse_too_many(column: str, categories: int) -> None:
    if categories > MOST_CATEGORIES:
        raise InputError(
            f"The column '{column}' has {categories:,} categories, and the limit is "
            f"{MOST_CATEGORIES:,}. List it in data.ignore."
        )


def _roughly(rows: int) -> int:
    """Rounds down to 0, 1, 5, 10, 20, 40 and so on, so that no single empty cell shows."""
    return min(rows, 1) if rows < 5 else 5 << int(math.log2(rows // 5))


def _kind(site: TableSite, key: str, filled: Rows) -> str:
    cells, settings = site.table.cells[key], site.table.settings
    if not len(filled):
        return "empty"
    if key in map(column_key, (*(settings.numeric or ()), *(settings.dates or ()))):
        return "number"
    return site.screening.kinds.get(key) or kind_of(cells, filled)


def _rests_on(values: Floats, records: int) -> bool:
    """Tells whether moments rest on that many records. One value among zeros rests on one."""
    if len(values) < records:
        return False
    # If nearly all have one value, so do most of the first few.
    unusual = np.count_nonzero(values != np.median(values[: 2 * records - 1]))
    return not 0 < unusual < min(records, len(values) / 2)
