"""From a sheet's text to its cells' values, with an account of each guess that changes one."""

from collections.abc import Collection
from itertools import compress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedkin.data.findings import Finding
from fedkin.data.names import EMPTY, ERROR, column_key, value_key
from fedkin.data.readers.options import ReadOptions
from fedkin.data.readers.tables.cells import Cells, Fault
from fedkin.data.readers.tables.grid import Floats, Mask, about_cells, as_text
from fedkin.data.readers.tables.numbers import (
    AMOUNT,
    LARGEST,
    SAMPLE,
    Evidence,
    Mark,
    Readings,
    days_since_1970,
    decimal_marks,
    is_among,
    matches,
)
from fedkin.data.readers.tables.sheets import Sheet

CENSORED = r"^[<>≤≥]=?\s*"
PLAIN_OR_GAP = r"^(-?\d+(\.\d+)?([eE][+-]?\d\d?)?|NA|)$"
NO_WORDS = pa.nulls(0, pa.large_string())  # pa.array would import pandas
FEW = 10
MOST_WORDS = 2  # distinct ones, such as "negative", that may fill most of a column of numbers


def read_cells(
    sheet: Sheet, keys: Collection[str], settings: ReadOptions, beside: Collection[str] = ()
) -> tuple[dict[str, Cells], list[Finding]]:
    """Reads some columns. If they leave the decimal mark in doubt, those ``beside`` may tell."""
    columns = _columns(sheet, keys, settings)
    evidence = {key: own.evidence for key, own in columns.items() if own.is_numeric}
    if not settings.decimal and any(e.doubtful and not e.clear_mark for e in evidence.values()):
        others = _columns(sheet, [key for key in beside if key not in columns], settings)
        evidence |= {key: own.evidence for key, own in others.items() if own.is_numeric}
    marks = decimal_marks(evidence, sheet.separator, settings.decimal)
    of_names = Mark(settings.decimal or ".", is_binding=False)
    cells = {key: own.cells(marks.get(key, of_names)) for key, own in columns.items()}
    return cells, [finding for own in columns.values() for finding in own.findings]


def recoding_of(key: str, settings: ReadOptions) -> dict[str, str]:
    """Returns data.recode for one column, by the `value_key` of what it replaces."""
    tables = (own for name, own in (settings.recode or {}).items() if column_key(name) == key)
    return {value_key(old): new.strip() for own in tables for old, new in own.items()}


def empty_words(words: Any, settings: ReadOptions) -> Mask:
    """Marks the words that stand for nothing. A minus does not, in a column that has a plus."""
    if not len(words):
        return np.zeros(0, dtype=bool)
    nothing = {*EMPTY, *(word.strip().lower() for word in settings.missing or ())}
    if is_among(words, ["+", "++", "+++"]).any():
        nothing -= {"-", "--"}
    return is_among(words, sorted(nothing)) | matches(pc.utf8_lower(words), ERROR)


def _columns(sheet: Sheet, keys: Collection[str], settings: ReadOptions) -> dict[str, "_Column"]:
    """In a short table each call to Arrow costs more than its cells, so all are parsed at once."""
    texts = [key for key in keys if sheet.columns[key].type == pa.large_string()]
    plain = {}
    if texts and 0 < len(sheet.lines) <= SAMPLE:
        text = pa.concat_arrays([sheet.columns[key] for key in texts])
        is_plain = np.asarray(matches(text, PLAIN_OR_GAP).reshape(len(texts), -1).all(1))
        readings = Readings.of_plain(text.filter(np.repeat(is_plain, len(sheet.lines))))
        assert readings
        rows = (each.reshape(-1, len(sheet.lines)) for each in (readings.point, readings.comma))
        plain = dict(zip(compress(texts, is_plain), map(Readings, *rows), strict=True))
    return {key: _Column(sheet, key, settings, plain.get(key)) for key in keys}


class _Column:
    """A column on its way to `Cells`. It works on distinct values, unless most are distinct."""

    def __init__(
        self, sheet: Sheet, key: str, settings: ReadOptions, plain: Readings | None
    ) -> None:
        self.sheet = sheet
        self.name = sheet.names[key]
        self.settings = settings
        self.findings: list[Finding] = []
        self.is_date = key in map(column_key, settings.dates or ())
        self.is_stated = key in map(column_key, settings.numeric or ())
        self.are_names = pa.types.is_dictionary(sheet.columns[key].type)
        self._read(sheet.columns[key], sheet.stored.get(key), recoding_of(key, settings), plain)
        self.is_number = self.readings.is_number
        self.others = np.flatnonzero(~self.is_number)
        self.other_words = as_text(self.words.take(self.others)) if len(self.others) else NO_WORDS
        self.is_empty = self._among_others(empty_words(self.other_words, settings))
        self.is_empty &= ~self.is_recoded
        self.is_censored = self._among_others(matches(self.other_words, CENSORED + r"\S*\d"))
        self.has_unit = self._among_others(matches(self.other_words, AMOUNT))
        if self.is_stated:
            self._read_without_units()
        self.is_numeric = self._holds_numbers(key)
        self.evidence = Evidence.of(self.readings, self.counts)

    def _holds_numbers(self, key: str) -> bool:
        if self.is_stated or key in map(column_key, self.settings.categorical):
            return self.is_stated
        numbers = np.count_nonzero(self.is_number)
        if numbers and not len(self.others):
            return True
        words = len(self.other_words.filter(~self.is_empty[self.others]).unique())
        if numbers > FEW and words <= MOST_WORDS:  # such as "None" or "<0.5" in most rows
            return True
        like_numbers = self.is_number
        if numbers > FEW:  # and so not bands of values, such as <5
            like_numbers = like_numbers | self.is_censored
        return bool(self.counts @ like_numbers > self.counts @ ~self.is_empty / 2)

    def _read_without_units(self) -> None:
        """Reads the cells that have the column's commonest unit. Any other unit is a fault."""
        rows = np.flatnonzero(self.has_unit)
        if not len(rows):
            return
        units = pc.replace_substring_regex(as_text(self.words.take(rows)), r"[\d.,+ -]", "")
        codes = pc.utf8_lower(units).dictionary_encode().indices.to_numpy()
        is_usual = np.zeros(len(self.words), dtype=bool)
        is_usual[rows] = codes == np.bincount(codes, self.counts[rows]).argmax()
        self._read_again(is_usual, lambda text: pc.replace_substring_regex(text, AMOUNT, r"\1\2"))
        self._note(is_usual, "a unit is passed over")
        self.has_unit &= ~is_usual

    def _read(
        self, values: Any, stored: Floats | None, recoding: dict[str, str], plain: Readings | None
    ) -> None:
        self.values = self.words = values
        self.codes: Any = slice(None)
        self.counts = np.ones(len(values), dtype=np.int64)
        self.is_recoded = np.zeros(len(values), dtype=bool)
        self.is_plain = False
        if stored is not None and not recoding:
            stored = np.where(np.abs(stored) < LARGEST, stored, np.nan)
            self.readings = Readings(stored, stored.copy())
            self._read_again(np.isnan(stored), lambda text: text)
            self.is_plain = values.type != pa.large_string()
            return
        if not recoding and not self.are_names:
            if not plain and len(values[:SAMPLE].unique()) > SAMPLE / 2:
                plain = Readings.of_plain(values)
            if plain:
                self.readings, self.is_plain = plain, True
                return

        coded = as_text(values).dictionary_encode()
        self.words, self.codes = coded.dictionary, coded.indices.to_numpy()
        self.counts = np.bincount(self.codes, minlength=len(self.words))
        self.is_recoded = np.zeros(len(self.words), dtype=bool)
        if recoding:
            old = self.words.to_pylist()
            new = [recoding.get(value_key(word), word) for word in old]
            self.is_recoded[:] = [bool(recoding.get(value_key(word))) for word in old]
            self.words = pa.array(new, pa.large_string())
        self.values = pa.DictionaryArray.from_arrays(coded.indices, self.words)
        self.readings = Readings.of(self.words)
        if stored is not None:  # what the file stores as a number has no doubtful mark
            kept = self.codes[np.isfinite(stored)]
            self.readings.comma[kept] = self.readings.point[kept]

    def _read_again(self, which: Mask, change: Any) -> None:
        readings = Readings.of(change(as_text(self.words.filter(which))))
        self.readings.point[which] = readings.point
        self.readings.comma[which] = readings.comma

    def _among_others(self, of_others: Mask) -> Mask:
        marked = np.zeros(len(self.words), dtype=bool)
        marked[self.others] = of_others
        return marked

    def cells(self, mark: Mark) -> Cells:
        faults = np.zeros(len(self.words), dtype=np.uint8)
        if self.is_numeric or self.is_date:  # among names, these are often real ones
            self.is_empty |= self._among_others(is_among(self.other_words, ["none", "nat"]))
        is_word = self._among_others(matches(self.other_words, r"[\s\S]"))
        self._note(self.is_empty & is_word, "a word or sign for no value counts as empty")
        if self.is_date:
            texts = as_text(self.words).to_pylist()
            numbers = np.array([days_since_1970(t, self.settings.date_format) for t in texts])
            faults[np.isnan(numbers)] = Fault.NO_DATE
        else:
            numbers = self._numbers(mark, faults)
        if self.settings.missing:
            is_missing = np.isin(numbers, Readings.of(pa.array(self.settings.missing)).point)
            self._note(is_missing, "a value of data.missing counts as empty")
            self.is_empty |= is_missing
        numbers[self.is_empty] = np.nan
        faults[self.is_empty] = Fault.NONE
        at = self.codes
        parts = numbers[at], self.is_empty[at], faults[at]
        return Cells(self.name, self.values, *parts, are_names=self.are_names)

    def _numbers(self, mark: Mark, faults: Any) -> Floats:
        faults[self.has_unit] = Fault.OTHER_SIGN if self.is_stated else Fault.HAS_UNIT
        if self.is_numeric:
            self._read_censored(faults)
        numbers = self.readings.values(mark.mark or ".")
        for name, number in (("false", 0), ("true", 1)):
            numbers[self._among_others(is_among(self.other_words, [name]))] = number
        other = "," if mark.mark == "." else "."
        if mark.mark is None:
            faults[self.readings.is_doubtful] = Fault.DOUBTFUL
        elif mark.is_binding:
            faults[self.readings.shows(other)] = Fault.OTHER_MARK
        elif self.settings.decimal and self.is_numeric:
            reason = f"a number that has only the decimal mark '{other}' is read with that one"
            self._note(self.readings.shows(other), reason)
        if mark.mark and mark.is_guess and (mark.mark == "," or self.evidence.has_doubtful_comma):
            guess = f"the decimal mark is taken to be '{mark.mark}', as in the other columns"
            self._note(self.readings.is_doubtful, guess)
        if self.is_numeric and not self.is_plain:
            self._check_signs(faults)
        return numbers

    def _read_censored(self, faults: Any) -> None:
        if self.settings.censored is None:
            faults[self.is_censored] = Fault.CENSORED
        elif self.settings.censored == "empty":
            self.is_empty |= self.is_censored
            self._note(self.is_censored, "a value beyond a limit counts as empty")
        else:
            self._read_again(
                self.is_censored, lambda text: pc.replace_substring_regex(text, CENSORED, "")
            )
            self._note(self.is_censored, "a value beyond a limit is read as that limit")

    def _check_signs(self, faults: Any) -> None:
        """75% beside 75, or dollars beside euros, are not on one scale."""
        has_sign = self.is_number & matches(as_text(self.words), r"[%\p{Sc}]")
        if not has_sign.any():
            return
        signs = np.full(len(self.words), "", dtype="U2")
        signs[has_sign] = pc.replace_substring_regex(
            self.words.filter(has_sign), r"[^%\p{Sc}]", ""
        ).to_pylist()
        self._note(has_sign & (signs != "%"), "a currency sign is passed over")
        # A bare amount is in the column's currency, and a bare zero is zero on every scale.
        is_compared = has_sign
        if "%" in signs:
            is_compared = has_sign | (self.is_number & (self.readings.point != 0))
            self._note(signs == "%", "a percentage is read as a share of 1")
        totals = {sign: self.counts @ (is_compared & (signs == sign)) for sign in np.unique(signs)}
        faults[is_compared & (signs != max(totals, key=totals.__getitem__))] = Fault.OTHER_SIGN

    def _note(self, which: Mask, reason: str) -> None:
        if which.any():
            lines = self.sheet.lines[which[self.codes]]
            reason = f"in '{self.name}', {reason}"
            self.findings += about_cells("changed", self.sheet.path, lines, reason)
