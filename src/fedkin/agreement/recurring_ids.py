"""A person's id that recurs with each visit, told from a column of categories by its values."""

import re

import numpy as np

from fedkin.data.dataset import Rows
from fedkin.data.readers.tables.cells import Cells
from fedkin.data.readers.tables.kinds import FEW_NAMES, SAMPLE
from fedkin.data.readers.tables.table import Table

LEAST_CODES = 8
MOST_VISITS = 50  # of the median person
SERIAL = re.compile(r"\d{4}|[0-9a-f]{8}")
NUMBERED = re.compile(r"\d{2}")
ALIKE = 0.9
"""The share of a column's variation that lies between persons, if it describes them."""


def recurs_like_an_id(table: Table, key: str, filled: Rows) -> bool:
    """Whether a column has many values of a few rows each, and those look like persons.

    They do if they are serial numbers, if they come in runs, or if other columns go with them.
    """
    rows = filled[:SAMPLE]
    names, codes = table.cells[key].categories(rows)
    counts = np.bincount(codes, minlength=1)
    if len(names) < LEAST_CODES or np.median(counts) > MOST_VISITS:
        return False
    if np.mean([len(name) > 5 and bool(SERIAL.search(name)) for name in names]) > 0.9:
        return True
    if len(names) <= FEW_NAMES:
        return False
    is_even = counts.std() < counts.mean() / 4  # categories are seldom as common as each other
    if is_even and all(map(NUMBERED.search, names)):
        return True
    if np.count_nonzero(np.diff(codes)) < len(names):
        return True
    others = (cells for other, cells in table.cells.items() if other != key)
    return sum(_describes(cells, rows, codes) for cells in others) >= 2


def _describes(cells: Cells, rows: Rows, persons: Rows) -> bool:
    """Whether a column hardly changes within a person, as a height or a sex does."""
    values = cells.numbers[rows]
    if np.isnan(values).mean() > 0.5:
        values = cells.categories(rows)[1].astype(float)
    is_known = np.isfinite(values)
    values, persons = values[is_known], persons[is_known]
    counts = np.bincount(persons, minlength=1)
    repeats = len(values) - np.count_nonzero(counts)
    if repeats < FEW_NAMES or not np.ptp(values):
        return False
    values = values / np.abs(values).max()
    means = np.bincount(persons, values) / counts.clip(min=1)
    return bool(np.square(values - means[persons]).sum() / repeats < (1 - ALIKE) * values.var())
