"""Numbers and dates as people write them, and the decimal mark that each column uses."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedkin.data.readers.tables.grid import Floats, Mask, Rows, as_mask

LARGEST = 1e100
SPACES = r" \x{a0}\x{202f}\x{2009}'\x{2019}"
USUAL_GAPS = ("", "NA", "N/A", "null", "NULL", "None", "?", ".", "-")
SAMPLE = 1000
CURRENCY = (
    r"USD|EUR|GBP|CHF|JPY|CNY|RMB|INR|CAD|AUD|NZD|SEK|NOK|DKK|PLN|CZK|HUF|BRL|MXN|ZAR|TRY|RUB|KRW"
    r"|(?:Rs|kr|Fr|Rp)\.?|\pL{1,2}\p{Sc}"
)
UNIT = r" ?(?:[\pL°‰][\pL/²³]*(?:/\pL+\d)?\.?|[x\x{d7}*] ?10\S+|\(\pL+\)|\*+)"
AMOUNT = rf"^(?:([+-]?\d[\d.,]*){UNIT}|(?:{CURRENCY}) ?([+-]?\d[\d.,]*))$"
"""A number with a unit, a flag or the name of a currency. One of the two groups is the number."""

MARKS = (".", ",")
LEAST_CELLS, LEAST_SHARE = 3, 0.05

DATE = (
    r"^(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/. ](\d\d?|\pL{3,9})[-/. ]\d{2,4}"
    r"|\pL{3,9} \d\d?,? \d{4}|\d\d?:\d\d)([T :].*)?$"
)
"""What a date or a time looks like, for Arrow's regular expressions."""
SECONDS_A_DAY = 86_400
SPREADSHEET_DAYS = (20_000, 60_000)  # 1954 to 2064
SPREADSHEET_DAY_OF_1970 = 25_569


@dataclass(frozen=True)
class Readings:
    """Some cells' values with each decimal mark, and NaN where that mark does not make a number."""

    point: Floats
    comma: Floats

    @classmethod
    def of(cls, text: Any, currencies: str = r"\p{Sc}", has_lakhs: bool = True) -> Self:
        """Reads an Arrow array of text. 12% is 0.12, and a currency sign is passed over."""
        point, comma = np.full((2, len(text)), np.nan)
        has_no_word = ~matches(text, r"[a-df-zA-DF-Z]")
        text = text.filter(has_no_word)
        scale = np.ones(len(text))
        if matches(text, r"[^0-9.,eE+-]|-$").any():
            scale[matches(text, "%$")] = 100
            text = _bare(text, currencies)
        point[has_no_word] = _parse(text, ".", has_lakhs) / scale
        comma[has_no_word] = _parse(text, ",") / scale
        return cls(point, comma)

    @classmethod
    def of_plain(cls, text: Any) -> Self | None:
        """Does what `of` does, many times faster, if the numbers are as programs write them."""
        try:
            _cast(text[:SAMPLE])  # a cast that fails is slow, so a few cells go first
            point = _cast(text)
        except pa.ArrowInvalid:
            return None
        position = pc.find_substring(text, ".").to_numpy()
        comma = np.where(position < 0, point, np.nan)
        rows = np.flatnonzero(pc.binary_length(text).to_numpy() - position == len(".000"))
        rows = rows[matches(text.take(rows), r"^[+-]?[1-9]\d{0,2}\.\d{3}$")]
        comma[rows] = np.round(point[rows] * 1000)
        return cls(point, comma)

    @property
    def is_number(self) -> Mask:
        return ~(np.isnan(self.point) & np.isnan(self.comma))

    @property
    def is_doubtful(self) -> Mask:
        """Marks the cells such as 1,234, which either mark makes a different number of."""
        return (self.point < self.comma) | (self.point > self.comma)

    def shows(self, mark: str) -> Mask:
        """Marks the cells that are numbers with this decimal mark, and not with the other."""
        own, other = self._by(mark)
        return np.isnan(other) & ~np.isnan(own)

    def values(self, mark: str) -> Floats:
        """Reads each cell with this mark if it can, and otherwise with the other."""
        own, other = self._by(mark)
        return np.where(np.isnan(own), other, own)

    def _by(self, mark: str) -> tuple[Floats, Floats]:
        return (self.point, self.comma) if mark == "." else (self.comma, self.point)


def matches(text: Any, pattern: str) -> Mask:
    if not len(text):  # compiling the pattern takes longer than reading a short column
        return np.zeros(0, dtype=bool)
    if r"\pL" in pattern and pc.all(pc.string_is_ascii(text)).as_py():
        pattern = _with_ascii_letters(pattern)
    return as_mask(pc.match_substring_regex(text, pattern))


def _with_ascii_letters(pattern: str) -> str:
    """Arrow compiles a pattern at every call, and all of Unicode's letters make that slow."""
    return re.sub(
        r"\\pL|\\.|\[(?:\\.|[^]])*]",  # the letters, another escape, or a class
        lambda part: "[A-Za-z]" if part[0] == r"\pL" else part[0].replace(r"\pL", "A-Za-z"),
        pattern,
    )


def is_among(text: Any, words: Any) -> Mask:
    """Marks the cells that are one of some words in lower case, whatever their own case."""
    if not len(text):
        return np.zeros(0, dtype=bool)
    return as_mask(pc.is_in(pc.utf8_lower(text), pa.array(words, text.type)))


def _cast(text: Any) -> Floats:
    is_gap = pc.is_in(text, pa.array(USUAL_GAPS, text.type))
    return _finite(pc.if_else(is_gap, None, text) if is_gap.true_count else text)


def _bare(text: Any, currencies: str) -> Any:
    """Removes currency and percent signs, and spaces between thousands."""
    is_wide = matches(text, r"[\x{ff10}-\x{ff19}]")  # digits typed in an East Asian script
    text = pc.if_else(is_wide, pc.utf8_normalize(text, "NFKC"), text) if is_wide.any() else text
    for pattern, replacement in (
        (r"\x{2212}", "-"),
        (r"^'", ""),
        (r"^\((.*\d.*)\)$", r"-\1"),  # accountants' two ways of writing a minus
        (r"^([\d.,]*\d)-$", r"-\1"),
        (rf"^([+-]?)[{currencies}][{SPACES}]*", r"\1"),
        (rf"[{SPACES}]*[%{currencies}]$", ""),
    ):
        text = pc.replace_substring_regex(text, pattern, replacement)
    is_spaced = matches(text, rf"^[+-]?\d{{1,3}}([{SPACES}]\d{{3}})+([.,]\d+)?$")
    return pc.if_else(is_spaced, pc.replace_substring_regex(text, f"[{SPACES}]", ""), text)


def _parse(text: Any, mark: str, has_lakhs: bool = False) -> Floats:
    other = "," if mark == "." else "."
    lakhs = r"|[1-9]\d?(,\d\d)+,\d{3}" if has_lakhs else ""  # as in India: 12,34,567
    whole = rf"(\d+|[1-9]\d{{0,2}}(\{other}\d{{3}})+{lakhs})"
    exponent = r"([eE][+-]?\d+)"
    pattern = rf"^[+-]?({whole}(\{mark}\d*)?|(\d+(\{mark}\d*)?|\{mark}\d+){exponent}?)$"
    valid = pc.if_else(pc.match_substring_regex(text, pattern), text, None)
    return _finite(pc.replace_substring(pc.replace_substring(valid, other, ""), mark, "."))


def _finite(text: Any) -> Floats:
    values = text.cast(pa.float64()).to_numpy(zero_copy_only=False)
    return np.where(np.abs(values) < LARGEST, values, np.nan)


@dataclass(frozen=True)
class Evidence:
    """How many of a column's cells show each mark, and how many could be read with either."""

    shown: dict[str, int]
    doubtful: int
    has_doubtful_comma: bool

    @classmethod
    def of(cls, readings: Readings, counts: Rows) -> Self:
        shown = {mark: int(counts @ readings.shows(mark)) for mark in MARKS}
        rows = np.flatnonzero(readings.is_doubtful)
        has_comma = np.abs(readings.point[rows]) > np.abs(readings.comma[rows])
        return cls(shown, int(counts[rows].sum()), bool(has_comma.any()))

    @property
    def clear_mark(self) -> str | None:
        """The mark that more cells show than a few slips of the hand could."""
        least = max(LEAST_CELLS, LEAST_SHARE * self.doubtful)
        marks = [mark for mark in MARKS if self.shown[mark] >= least]
        return marks[0] if len(marks) == 1 else None


@dataclass(frozen=True)
class Mark:
    """The decimal mark of a column. ``mark`` is None if nothing tells which it is."""

    mark: str | None
    is_binding: bool
    """Whether a cell with the other mark is an error, since some cell's value rests on this one."""
    is_guess: bool = False
    """Whether values rest on it though neither the user nor the column itself shows it."""


def decimal_marks(
    columns: Mapping[str, Evidence], separator: str | None, stated: str | None
) -> dict[str, Mark]:
    if stated:  # it holds for every site, so a column that is clear in itself may differ
        return {
            key: Mark(stated, is_binding=bool(own.doubtful or own.shown[stated]))
            for key, own in columns.items()
        }
    unclear = {key for key, own in columns.items() if own.clear_mark is None}
    is_needed = any(columns[key].doubtful for key in unclear)
    of_file = _mark_of_file(columns, separator)
    return {
        key: Mark(of_file, is_needed, is_guess=bool(own.doubtful))
        if key in unclear
        else Mark(own.clear_mark, is_binding=bool(own.doubtful))
        for key, own in columns.items()
    }


def _mark_of_file(columns: Mapping[str, Evidence], separator: str | None) -> str | None:
    if clear := {own.clear_mark for own in columns.values()} - {None}:
        return clear.pop() if len(clear) == 1 else None
    if separator != ";" and not any(own.has_doubtful_comma for own in columns.values()):
        return "."
    # A file of a few rows has too few cells to be clear, so most of them must show the mark.
    shown = {mark: sum(own.shown[mark] for own in columns.values()) for mark in MARKS}
    doubtful = sum(own.doubtful for own in columns.values())
    marks = [mark for mark in MARKS if shown[mark]]
    return marks[0] if len(marks) == 1 and shown[marks[0]] >= doubtful else None


def days_since_1970(text: str, date_format: str | None) -> float:
    """Reads a date in ISO 8601, in ``date_format``, or as a spreadsheet counts. NaN if it is none.

    >>> days_since_1970("1970-01-02 12:00", None), days_since_1970("3/1/1970", "%d/%m/%Y")
    (1.5, 2.0)
    """
    readers = [datetime.fromisoformat]
    if date_format:
        readers.insert(0, lambda text: datetime.strptime(text, date_format))
    for read in readers:
        try:
            moment = read(text)
        except ValueError:
            continue
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() / SECONDS_A_DAY
    low, high = SPREADSHEET_DAYS
    if len(text) < 20 and text.replace(".", "", 1).isdecimal() and low < float(text) < high:
        return float(text) - SPREADSHEET_DAY_OF_1970
    return np.nan
