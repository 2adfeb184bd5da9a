"""Whether a site can be sure that its column names are names, and not a record's cells.

The reader refuses a first row that looks like values, but settings can steer its search for the
header. This check wants evidence for a header, and takes none from the server's word alone.
"""

import numpy as np
import pyarrow.compute as pc

from fedkin.data.names import name_key
from fedkin.data.readers.records import Records
from fedkin.data.readers.tables.cells import Cells
from fedkin.data.readers.tables.grid import as_mask
from fedkin.data.readers.tables.header import DATE, NO_VALUE, NUMBER
from fedkin.data.readers.tables.table import Table

ROWS = 200


def has_sure_header(records: Records) -> bool:
    table = records.store
    if not isinstance(table, Table) or "label" in records.headers:
        return True
    if records.are_texts:  # whose headings stay at the site
        return True
    if all(path.suffix.lower() == ".parquet" for path in table.paths):
        return True
    found = [cells for key, cells in table.targets.items() if key in records.headers]
    columns = [cells.between(0, ROWS) for cells in (*table.cells.values(), *found)]
    numbered = [cells.name for cells in columns if _is_number_or_date(cells.name)]
    worded = [cells for cells in columns if not _is_number_or_date(cells.name)]

    as_values = sum(map(_holds_its_heading, worded))
    if not (found and _is_a_series(numbered)):
        as_values += len(numbered)
    as_names = sum(map(_is_a_word_over_numbers, worded))
    if as_names or as_values:
        return as_names > as_values
    # In a table of words alone, a record's cells would recur in the columns of categories.
    return bool(found) or sum(map(_holds_categories, worded)) > 1


def _is_number_or_date(text: str) -> bool:
    return bool(NUMBER.fullmatch(text) or DATE.fullmatch(text))


def _is_a_series(headings: list[str]) -> bool:
    """Tells headings that rise or fall, such as wavelengths, years or the numbers of pixels."""
    try:
        steps = np.diff([float(heading.replace(",", ".")) for heading in headings])
    except ValueError:
        return headings == sorted(headings)
    return bool((steps > 0).all() or (steps < 0).all())


def _holds_its_heading(cells: Cells) -> bool:
    return bool(as_mask(pc.equal(pc.utf8_lower(cells.text), cells.name.lower())).any())


def _is_a_word_over_numbers(cells: Cells) -> bool:
    is_word = name_key(cells.name) not in NO_VALUE
    return is_word and np.isfinite(cells.numbers).sum() > (~cells.is_empty).sum() / 2


def _holds_categories(cells: Cells) -> bool:
    filled = np.flatnonzero(~cells.is_empty)
    return 0 < len(cells.categories(filled)[0]) <= len(filled) / 2
