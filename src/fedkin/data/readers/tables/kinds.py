"""What a column holds, as one site judges it by its name and its values."""

import re
from typing import Any, Literal

import numpy as np
import pyarrow.compute as pc

from fedkin.data.names import column_key
from fedkin.data.readers.tables.cells import Cells, Fault
from fedkin.data.readers.tables.grid import MOST_CATEGORIES, Floats, Rows
from fedkin.data.readers.tables.numbers import AMOUNT, DATE, SPREADSHEET_DAYS, matches
from fedkin.data.readers.tables.values import MOST_WORDS

Kind = Literal["empty", "id", "text", "date", "names", "number", "codes", "amounts"]
""""text" is nearly all distinct. "codes" (a few whole numbers) and "amounts" (a few values such as
10mg) fit both numbers and names, so other sites decide."""

FEW_NUMBERS, FEW_NAMES = 10, 20
LEAST_FOR_A_RUN = 10  # of values; fewer can rise in steps by chance
LEAST_FOR_A_SCORE = 7  # distinct numbers; with fewer, a common word is one more category
LEAST_TIES = 5  # that chance would give; it gives none of 5 about once in 150 times
LEAST_DIGITS = 8
SAMPLE = 20_000
ID_NAME = re.compile(r"^(id|index|row|#|no\.?|nr\.?)$| id$|^id |\b(mrn|ssn|uuid)\b")
LIKE_ID_NAME = re.compile(
    r"\b(no|nr|num|number|key)\.?$|#$|^(pat|patient|subject|record)s?$"
    r"|(\b[a-z]|pat|patient|subj|subject|person|record|case|sample|user|row)id$"
)
PERSON_NAME = re.compile(r"patient|subject|person|name|record|case")
DATE_NAME = re.compile(r"\b(date|day|datetime|timestamp)\b")

PERSON = re.compile(
    r"\b(mrn|ssn|surname|e ?mail)\b|^(patient|person|participant)$"
    r"|\b(pat|patient|subject|person|participant|nhs|record) ?(id|no|nr|num|number|name|key)\b"
    r"|\b(first|last|given|family|full) ?name\b"
)
ROWS_IN_A_CATEGORY = 5  # on average; a machine's number with more rows than this names no record


def kind_of(cells: Cells, rows: Rows) -> Kind:
    """``rows`` are the training rows in which the column has a value, in the file's order."""
    heading = column_key(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", cells.name))
    sample = rows[:: len(rows) // SAMPLE + 1]
    numbers = cells.numbers[sample]
    numbers = numbers[np.isfinite(numbers)]
    is_whole = not (numbers % 1).any()
    if ID_NAME.search(heading) and is_whole:
        distinct = pc.count_distinct(cells.text_in(sample)).as_py()
        return "id" if distinct > min(FEW_NAMES, len(sample) / 2) else "names"
    if cells.are_names:
        return _kind_of_text(cells.text_in(sample), heading)
    if len(numbers) and _are_dates(numbers, heading):
        return "date"

    is_word = np.isnan(cells.numbers[sample]) & (cells.faults[sample] != Fault.CENSORED)
    words = cells.text_in(sample[is_word])
    distinct = len(np.unique(numbers))
    has_stand_ins = len(words.unique()) <= MOST_WORDS and distinct >= LEAST_FOR_A_SCORE
    if is_whole and distinct <= FEW_NUMBERS:
        # A word or two among scores are slips. More make a list such as 1, 2, 3+.
        has_slips = len(words) <= max(2, len(sample) / 10) and len(words) < len(numbers)
        if has_slips or (has_stand_ins and not matches(words, r"\d").any()):
            return "codes"
    elif len(words) < len(sample) / 2 or has_stand_ins:
        return "id" if is_whole and _is_id(cells.numbers[rows], heading) else "number"
    return _kind_of_text(cells.text_in(sample), heading)


def _are_dates(numbers: Floats, heading: str) -> bool:
    """Tells dates that are written as 20240331, or as a spreadsheet counts them."""
    low, high = SPREADSHEET_DAYS
    if DATE_NAME.search(heading) and low < numbers.min() <= numbers.max() < high:
        return True
    if not 1900_00_00 < numbers.min() <= numbers.max() < 2100_00_00:
        return False
    return bool(np.isin(numbers // 100 % 100, range(1, 13)).all() and (numbers % 100 <= 31).all())


def _is_id(numbers: Floats, heading: str) -> bool:
    """Ids count up with the rows, or never repeat where measurements would, or are long."""
    numbers = numbers[np.isfinite(numbers)]
    is_named = bool(LIKE_ID_NAME.search(heading))
    first = numbers[:SAMPLE]
    distinct = np.unique(first)
    is_distinct = len(distinct) >= 0.98 * len(first)
    if len(numbers) < LEAST_FOR_A_RUN or not (is_named or is_distinct):
        return False
    steps = np.diff(numbers)
    if (steps >= 0).all() or (steps <= 0).all():
        return True
    if not is_distinct:
        return False
    ties = len(first) - len(distinct)
    return is_named or _are_long(distinct) or _ties_by_chance(distinct) >= LEAST_TIES * (1 + ties)


def _ties_by_chance(distinct: Floats) -> float:
    """Estimates how many pairs of measurements would be equal, from how many are nearly so."""
    step = np.gcd.reduce(np.diff(distinct).clip(max=2**53).astype(np.int64))
    within_five = np.searchsorted(distinct, distinct + 5.0 * step, side="right")
    pairs = (within_five - np.arange(len(distinct)) - 1).sum()
    return float(pairs / 10)  # ten differences, from -5 to 5, are about as likely as 0


def _are_long(distinct: Floats) -> bool:
    """Tells numbers that all have the same many digits, and differ even in their first ones."""
    low, high = distinct[0], distinct[-1]
    digits = {len(f"{low:.0f}"), len(f"{high:.0f}")}
    is_long = len(digits) == 1 and min(digits) >= LEAST_DIGITS
    return is_long and len(distinct) > FEW_NAMES and high > 1.1 * low > 0


def _kind_of_text(text: Any, heading: str) -> Kind:
    if matches(text, DATE).mean() > 0.5:
        return "date"
    codes = text.dictionary_encode().indices.to_numpy()
    distinct = int(codes.max()) + 1
    if _are_amounts(text):
        return "number" if distinct > FEW_NAMES else "amounts"  # `Table.numbers` names the cell
    if distinct > MOST_CATEGORIES or distinct > max(FEW_NUMBERS, 0.9 * len(text)):
        return "text"
    if distinct > FEW_NAMES and LIKE_ID_NAME.search(heading) and PERSON_NAME.search(heading):
        return "text"
    if distinct > max(FEW_NAMES, len(text) / 2):
        # Each value has a row or two. Codes, as of diagnoses, are short and scattered.
        is_in_runs = np.count_nonzero(np.diff(codes)) < distinct
        is_long = pc.mean(pc.utf8_length(text)).as_py() > 8
        if is_in_runs or is_long or PERSON_NAME.search(heading):
            return "text"
    return "names"


def _are_amounts(text: Any) -> bool:
    """Tells numbers with a few units from ids and codes, whose letters vary."""
    is_amount = matches(text, AMOUNT)
    if is_amount.mean() <= 0.5:
        return False
    units = pc.replace_substring_regex(text.filter(is_amount), r"[\d.,+ -]", "")
    return bool(pc.count_distinct(units).as_py() <= 3)


def is_identifier(heading: str, rows: int, distinct: int, looks_like_ids: bool) -> bool:
    """Judges a column by its heading, and by its numbers of filled rows and distinct values.

    A person's number identifies them however many visits they have.

    Args:
        looks_like_ids: Whether the values alone suggest ids or free text.
    """
    heading = column_key(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", heading))
    if PERSON.search(heading):
        return distinct > 2
    is_suspect = looks_like_ids or (bool(ID_NAME.search(heading)) and distinct > FEW_NAMES)
    return is_suspect and distinct * ROWS_IN_A_CATEGORY > rows
