"""Guessing a table's label, and its codes for missing values."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from fedkin.core.text import some
from fedkin.data.names import column_key, in_order, special_missing, value_key
from fedkin.data.outliers import CODE, codes_among_classes, missing_codes
from fedkin.data.readers.options import ReadOptions
from fedkin.data.readers.records import Records
from fedkin.data.readers.tables.cells import Cells
from fedkin.data.readers.tables.numbers import matches
from fedkin.data.readers.tables.table import Table
from fedkin.data.readers.tables.values import recoding_of
from fedkin.errors import InputError
from fedkin.planning.survival import is_named_like_a_time

LABEL_NAMES = (
    "label",
    "labels",
    "class",
    "target",
    "diagnosis",
    "outcome",
    "fault",
    "defect",
    "result",
    "y",
)
OUTCOME = re.compile(
    r"\b(label|class|target|diagnosis|outcome|fault|defect|result|disease|died|death|survived"
    r"|response|failure|fraud|churn|malignant|readmitted)"
)
COUNT_OR_FLAG = re.compile(r"^(n|nr|is|has|num|number)\b.|\b(flag|ind|indicator)$")
NEVER_ZERO = re.compile(
    r"\b(chol|cholesterol|hdl|ldl|glucose|creatinine|albumin|ha?emoglobin|sodium|potassium|bmi"
    r"|height|weight|pulse|heart ?rate|blood ?pressure|[sd]?bp|systolic|diastolic|trestbps)\b"
)
"""Measurements of a body."""
RELATIVE = re.compile(r"\b(change|delta|diff|difference|gain|loss|high|low|z|score|code|group)\b")
MOST_GUESSED_CLASSES = 30
SAMPLE = 5000
LEAST_ALIKE = 10
log = logging.getLogger("fedkin")


def guess_label(read: Mapping[str, Records]) -> str | None:
    """Returns data.label for tables, and announces it."""
    tables = [records for records in read.values() if records.headers]
    if not tables:
        return None
    label = _guess_label(tables, {key: n for own in tables for key, n in own.headers.items()})
    log.info("Took the column '%s' as data.label. --label names another.", label)
    return label


def guess_missing(
    read: Mapping[str, Records], settings: ReadOptions, event: str | None, is_alone: bool
) -> dict[str, dict[str, str]]:
    """Returns data.recode for the numbers that seem to stand for no value, and announces each.

    All sites' values count together, since a site may have nothing but the code. A site that
    ``is_alone`` must judge such a column by itself.
    """
    recode, features = {}, _features(read.values())
    throughout = _codes_throughout(features) if is_alone else {}
    for key, at_sites in features.items():
        if key == column_key(event or ""):
            each = (cells.categories(np.arange(len(cells.numbers)))[0] for cells in at_sites)
            codes = in_order(codes_among_classes({name for names in each for name in names}))
        else:
            numbers = np.concatenate([cells.numbers for cells in at_sites])
            codes = [f"{code:.15g}" for code in missing_codes(numbers[~np.isnan(numbers)])]
            codes = throughout.get(key, codes)
            if is_alone and COUNT_OR_FLAG.search(key):  # other sites may fill the gap above its 0
                codes = [code for code in codes if code != "0"]
        vouched = set(map(value_key, recoding_of(key, settings).values()))
        if codes := [code for code in codes if code not in vouched]:
            recode[at_sites[0].name] = dict.fromkeys(codes, "")
            log.info("Took %s in '%s' for no value, in data.recode.", some(codes), at_sites[0].name)
    return recode


def is_never_zero(heading: str) -> bool:
    """Whether a heading names a measurement in which a 0 can only be a code.

    >>> [is_never_zero(name) for name in ("Blood_Pressure", "weight loss", "has_bp", "basement")]
    [True, False, False, False]
    """
    key = column_key(heading)
    return bool(NEVER_ZERO.search(key) and not (RELATIVE.search(key) or COUNT_OR_FLAG.search(key)))


def _codes_throughout(features: Mapping[str, list[Cells]]) -> dict[str, list[str]]:
    """Finds the columns that hold nothing but a number such as 0 or 999.

    Such a column teaches its own site nothing, so little is lost if the number was real. If it was
    a code, it would pull the model that all share. But among flags, a 0 throughout is a rare flag.
    """
    distinct = {}
    for key, at_sites in features.items():
        numbers = np.concatenate([cells.numbers for cells in at_sites])
        if np.isfinite(numbers).sum() >= LEAST_ALIKE:
            distinct[key] = np.unique(numbers[np.isfinite(numbers)]).tolist()
    are_flags = sum(set(own) <= {0, 1} for own in distinct.values()) > len(distinct) / 2
    return {
        key: [code]
        for key, (first, *others) in distinct.items()
        if not others and CODE.fullmatch(code := f"{first:.15g}") and (first or not are_flags)
    }


def guess_missing_words(read: Mapping[str, Records]) -> list[str]:
    """Returns what data.missing needs for the likes of Stata's .a, and announces it."""
    found: set[str] = set()
    for at_sites in _features(read.values()).values():
        for cells in at_sites:
            if len(rows := np.flatnonzero(np.isnan(cells.numbers) & ~cells.is_empty)):
                words = cells.text_in(rows).unique()
                found |= special_missing(words.filter(matches(words, r"^[.\[]")).to_pylist())
    if found:
        log.info("Took %s for no value, in data.missing.", some(sorted(found)))
    return sorted(found)


def _features(read: Iterable[Records], beside_text: bool = False) -> dict[str, list[Cells]]:
    columns = defaultdict(list)
    for records in read:
        if isinstance(records.store, Table):
            own = records.columns() if beside_text and records.are_texts else records.store.cells
            for key, cells in own.items():
                columns[key].append(cells)
    return columns


def merged_recodes(*recodes: Mapping[str, Mapping[str, str]]) -> dict[str, dict[str, str]]:
    """Joins some values of data.recode, of which the later outrank. Spellings do not count."""
    names: dict[str, str] = {}
    pairs: dict[str, dict[str, tuple[str, str]]] = defaultdict(dict)
    for recode in recodes:
        for name, own in recode.items():
            names.setdefault(column_key(name), name)
            pairs[column_key(name)] |= {value_key(old): (old, new) for old, new in own.items()}
    return {names[key]: dict(own.values()) for key, own in pairs.items()}


def _guess_label(tables: list[Records], headers: Mapping[str, str]) -> str:
    """Returns the one column that is like a label, or asks, with the likeliest first.

    A label has a few values. It is named for an outcome, or is scarce, or else stands last.
    """
    named = ["label"] if "label" in headers else [key for key in LABEL_NAMES if key in headers]
    few = _with_few_values(tables)
    sparse = [key for key, own in few.items() if own.gaps > 0.2]
    # Measurements are often scarce too, so among several such columns only words count.
    scarce = [key for key in sparse if few[key].are_words or len(sparse) == 1]
    likely = [key for key in few if OUTCOME.search(key)] or scarce
    last = [key for key in few if any(key in list(own.headers)[-1:] for own in tables)]
    if len(candidates := named or likely or last) == 1:
        return headers[candidates[0]]
    in_words = [key for key, own in few.items() if own.are_words]
    times = filter(is_named_like_a_time, headers)
    likeliest = dict.fromkeys([*candidates, *times, *last, *in_words, *few, *headers])
    found = some((headers[key] for key in likeliest), 30)
    raise InputError(f"Which column holds the labels? Name it with --label: {found}.")


class _FewValues(NamedTuple):
    """What is known of a column that could hold classes."""

    gaps: float
    are_words: bool


def _with_few_values(tables: list[Records]) -> dict[str, _FewValues]:
    rows, found = sum(map(len, tables)), {}
    for key, at_sites in _features(tables, beside_text=True).items():
        numbers: set[float] = set()
        words: set[str] = set()
        for cells in at_sites:
            filled = np.flatnonzero(~cells.is_empty)
            filled = filled[:: len(filled) // SAMPLE + 1]
            is_word = np.isnan(cells.numbers[filled])
            numbers.update(cells.numbers[filled[~is_word]].tolist())
            words.update(cells.categories(filled[is_word])[0])
        if 1 < len(numbers) + len(words) <= min(MOST_GUESSED_CLASSES, rows / 2):
            gaps = sum(int(cells.is_empty.sum()) for cells in at_sites)
            found[key] = _FewValues(gaps / rows, bool(words))
    return found
