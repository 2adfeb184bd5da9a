"""What a site tells the server about its table's columns, from training rows alone."""

from typing import Protocol

import numpy as np

from fedkin.agreement.screening import Screening
from fedkin.core import on_site
from fedkin.core.releases import NAMES, SUMMARY
from fedkin.core.state import Values
from fedkin.data.names import column_key
from fedkin.data.outliers import is_wild
from fedkin.data.readers.tables.grid import MOST_CATEGORIES, Floats, Rows
from fedkin.data.readers.tables.kinds import kind_of
from fedkin.data.readers.tables.table import Table
from fedkin.errors import InputError

NO_NAMES = ("number", "date", "id", "text")


class TableSite(Protocol):
    """A site's table, and the rows of it that the site trains on."""

    @property
    def table(self) -> Table: ...

    @property
    def train(self) -> Rows: ...

    @property
    def screening(self) -> Screening: ...


@on_site(releases={"columns": NAMES})
def column_kinds(site: TableSite, categorical: list[str]) -> Values:
    """Releases each column's name, what the site takes it for, and how many rows fill it."""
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
        column["filled"] = len(filled) if is_told else 0
        column |= {"withheld": True} if key in screening.identifiers else {}
        columns[key] = column
    return {"columns": columns}


@on_site(releases={"moments": SUMMARY, "categories": NAMES})
def summarize(site: TableSite, numeric: list[str], others: list[str]) -> Values:
    """Releases the moments of the numeric columns, and the common categories of the others."""
    table = site.table
    moments = moments_of(table, site.train, numeric, site.screening)
    categories = {key: common_categories(site, key) for key in others if key in table.cells}
    return {"moments": moments, "categories": categories}


def moments_of(table: Table, train: Rows, keys: list[str], screening: Screening) -> Values:
    """Returns the count, mean and variance of each column that rests on enough records.

    Wild values are left out, and the columns that have any are listed.
    """
    moments, wild = {}, []
    for key in filter(table.cells.__contains__, keys):
        values = table.numbers(key, train)  # even of an identifier, to point out a mistyped number
        values = values[~np.isnan(values)]
        if key in screening.identifiers or len(values) < screening.min_count:
            continue
        if (is_far := is_wild(values)).any():
            wild.append(key)
            values = values[~is_far]
        if _rests_on(values, screening.min_count):
            moments[key] = [len(values), float(values.mean()), float(values.var())]
    return {"rows": len(train), "columns": moments} | ({"wild": wild} if wild else {})


def common_categories(site: TableSite, key: str) -> dict[str, int]:
    """Counts the categories that the site may name. Numbers and ids are none, unless listed."""
    table, screening = site.table, site.screening
    is_listed = key in map(column_key, table.settings.categorical)
    if key in screening.identifiers or (screening.kinds.get(key) in NO_NAMES and not is_listed):
        return {}
    names, codes = table.cells[key].categories(site.train)
    counts = zip(names, np.bincount(codes[codes >= 0]).tolist(), strict=True)
    common = {name: count for name, count in sorted(counts) if count >= screening.min_count}
    refuse_too_many(table.names[key], len(common))
    return common


def refuse_too_many(column: str, categories: int) -> None:
    if categories > MOST_CATEGORIES:
        raise InputError(
            f"The column '{column}' has {categories:,} categories, and the limit is "
            f"{MOST_CATEGORIES:,}. List it in data.ignore."
        )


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
