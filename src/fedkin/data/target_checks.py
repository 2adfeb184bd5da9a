"""Targets that can be read, but would give a wrong result: codes, slips and doubtful codings.

A predictor's wild value is clipped. A target's cannot be, so the run stops. `init` finds the same
cells first, and writes its guess about them into the config.
"""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedkin.core.text import some
from fedkin.data.intervals import refuse_intervals
from fedkin.data.names import column_key, in_order, value_key
from fedkin.data.outliers import MOST_CODES, codes_among_classes, is_slip, missing_codes
from fedkin.data.readers.options import ReadOptions
from fedkin.data.readers.records import Records
from fedkin.data.readers.tables.grid import Floats, Mask
from fedkin.data.readers.tables.numbers import AMOUNT, matches
from fedkin.data.readers.tables.table import BadCell, Table
from fedkin.data.readers.tables.values import recoding_of
from fedkin.errors import InputError
from fedkin.tasks import TASKS
from fedkin.tasks.base import FLAGS
from fedkin.tasks.survival import event_in_words

MARKS_CENSORING = re.compile(
    r"cnsr|\bcens(?!us)|cens(or(ed|ing)?)?\b|^c$|\b(alive|living|survived|surviving)\b"
    r"|(event|disease|relapse|recurrence|progression) ?free$"
)
"""Headings under which a 1 may mean that the event was not seen."""
LARGE_SITE = 100  # labels; a smaller site shows too little to be judged by itself
FEWEST_RECODED = 10
MOST_SITES_NAMED = 3


@dataclass(frozen=True)
class Suspects:
    """The cells of a target that seem to be no values of it."""

    values: list[str]
    """As the files spell them."""
    places: str


def refuse_doubtful_targets(
    read: Mapping[str, Records], settings: ReadOptions, is_settled: bool = False
) -> None:
    """Stops at what the settings do not settle. A real site, read alone, is given more leeway.

    Args:
        is_settled: Whether a finished run chose the settings, so that only cells are judged.
    """
    read = {name: records for name, records in read.items() if any(records.labels)}
    if settings.trust_target or not read:
        return
    if TASKS[settings.task].has_classes:
        _refuse_suspects(suspect_classes(read, settings), "a code for no label", settings)
        _refuse_minus_one(read, settings)
    if TASKS[settings.task].reads_names:
        return
    targets = {name: own.targets for name, own in read.items() if own.targets is not None}
    if len(targets) < len(read):
        return  # they were read for another task, which is told where they are put together
    numbers = {name: own if own.ndim == 1 else own[:, 0] for name, own in targets.items()}
    _refuse_mixed_units(read.values(), settings)
    suspects = suspect_numbers(read, numbers, settings)
    _refuse_suspects(suspects, "a slip, or a code for no value", settings)
    if settings.event:
        refuse_intervals(read, settings)
    if not is_settled:
        _refuse_constant(np.concatenate(list(targets.values())), len(read) > 1, settings)
        _refuse_censoring_flag(read.values(), settings)
        _refuse_another_coding(targets, settings)


def suspect_numbers(
    read: Mapping[str, Records], numbers: Mapping[str, Floats], settings: ReadOptions
) -> Suspects | None:
    """Finds codes and slips. A whole site that stands apart is left to the comparison of sites."""
    pooled = np.concatenate(list(numbers.values()))
    is_known = np.isfinite(pooled)
    is_code = np.isin(pooled, missing_codes(pooled[is_known]))
    is_bad = is_slip(np.where(is_code, np.nan, pooled))
    found = {}
    starts = np.cumsum([0, *map(len, numbers.values())])
    for (name, own), start in zip(numbers.items(), starts, strict=False):
        slips, codes = is_bad[start : start + len(own)], is_code[start : start + len(own)]
        others = np.where(codes, np.nan, own)
        count = np.isfinite(others).sum()
        if slips.sum() > max(1, count / 2):
            slips = np.zeros_like(slips)
        if len(numbers) > 1 and count >= LARGE_SITE:
            slips = slips | is_slip(others, tests=len(numbers))
        found[name] = slips | codes
    return _suspects(read, found, numbers, settings)


def suspect_classes(read: Mapping[str, Records], settings: ReadOptions) -> Suspects | None:
    """Finds labels such as -99 beside 0 and 1."""
    labels = {label for records in read.values() for label in set(records.labels) if label}
    codes = codes_among_classes(set(map(value_key, labels)))
    if not all(_has_label_column(records, settings) for records in read.values()):
        codes = {code for code in codes if code.startswith("-")}  # a folder "9" is a class
    return _with_labels(read, {label for label in labels if value_key(label) in codes}, settings)


def _has_label_column(records: Records, settings: ReadOptions) -> bool:
    return isinstance(records.store, Table) or bool(settings.label and records.indices is None)


def _with_labels(
    read: Mapping[str, Records], labels: set[str], settings: ReadOptions
) -> Suspects | None:
    if not labels:
        return None
    each = {name: np.array(records.labels, dtype=object) for name, records in read.items()}
    found = {name: np.array([label in labels for label in own]) for name, own in each.items()}
    return _suspects(read, found, each, settings)


def _suspects(
    read: Mapping[str, Records],
    found: Mapping[str, Mask],
    values: Mapping[str, np.ndarray],
    settings: ReadOptions,
) -> Suspects | None:
    """Names the cells, but for those whose value data.recode vouches for."""
    key = column_key(settings.label or "label")
    vouched = set(map(value_key, recoding_of(key, settings).values()))
    spellings, places = set(), []
    for name, is_found in found.items():
        records, at = read[name], np.flatnonzero(is_found)
        table = records.store if isinstance(records.store, Table) else None
        if table and key in table.targets:
            texts = table.targets[key].text_in(records.rows[at]).to_pylist()
        else:
            texts = [value_key(str(value)) for value in values[name][at]]
        kept = {row: t for row, t in zip(at, texts, strict=True) if value_key(t) not in vouched}
        if not kept:
            continue
        spellings |= set(kept.values())
        if table:
            places += [each.place for each in table.about("warning", records.rows[[*kept]], "")]
        elif records.files:
            places.append(f"{name}, {some((records.files[row] for row in kept), 3)}")
        else:
            places.append(f"{name}, examples {some(kept)}, counted from 0")
    if len(places) > MOST_SITES_NAMED:
        places[MOST_SITES_NAMED:] = [f"and {len(places) - MOST_SITES_NAMED} more files"]
    return Suspects(in_order(spellings), "; ".join(places)) if spellings else None


def _refuse_suspects(suspects: Suspects | None, what: str, settings: ReadOptions) -> None:
    if suspects is None:
        return
    label = settings.label or "label"
    start = (
        f"The target '{label}' holds {some(suspects.values)} ({suspects.places}), which stands "
        f"apart from its other values like {what}."
    )
    if len(suspects.values) > MOST_CODES:
        raise InputError(f"{start} Correct the cells, or set data.trust_target if they are real.")
    raise BadCell(
        f'{start} Correct the cells, or map the value to "" in data.recode to leave them '
        "unlabeled. If it is real, map it to itself, or set data.trust_target.",
        label,
        suspects.values,
    )


def _refuse_minus_one(read: Mapping[str, Records], settings: ReadOptions) -> None:
    """Beside 0 and 1, a -1 is a class if it is about as common as they are, and else in doubt."""
    read = {name: own for name, own in read.items() if _has_label_column(own, settings)}
    counts = Counter(label for own in read.values() for label in own.labels if label)
    if counts.total() >= LARGE_SITE and {"-1", "0", "1"} <= counts.keys() and "-2" not in counts:
        others = [count for label, count in counts.items() if label != "-1"]
        if not np.mean(others) / 4 < counts["-1"] < 1.5 * sum(others):
            _refuse_suspects(_with_labels(read, {"-1"}, settings), "a code for no label", settings)


def _refuse_mixed_units(read: Iterable[Records], settings: ReadOptions) -> None:
    """data.numeric passes over a file's one unit, which must then be every file's."""
    key = column_key(settings.label or "label")
    first_with: dict[str, str] = {}
    for table in (records.store for records in read):
        if isinstance(table, Table) and key in map(column_key, settings.numeric or ()):
            text = table.targets[key].text
            rows = np.flatnonzero(matches(text, AMOUNT) & ~table.targets[key].is_empty)
            units = pc.utf8_lower(pc.replace_substring_regex(text.take(rows), r"[\d.,+ -]", ""))
            for unit in units.unique().to_pylist():
                row = rows[pc.index(units, pa.scalar(unit, units.type)).as_py()]
                first_with.setdefault(unit, table.place(key, row))
    if len(first_with) > 1:
        first, second, *_ = first_with.values()
        raise InputError(f"{first} has another unit than {second}. Write all in one unit.")


def _refuse_constant(targets: Floats, are_several_sites: bool, settings: ReadOptions) -> None:
    targets = targets[np.isfinite(targets).reshape(len(targets), -1).all(1)]
    values = targets[:, 1] if settings.event else targets
    if len(values) < 2 or np.ptp(values):
        return
    is_telling = are_several_sites or len(values) >= LARGE_SITE
    if not settings.event:
        if is_telling:
            raise InputError(
                f"The target '{settings.label or 'label'}' is {values[0]:.15g} in every labeled "
                "row, so there is nothing to predict. Name another column in data.label."
            )
        return
    recoded = recoding_of(column_key(settings.event), settings).values()
    is_merged = {FLAGS.get(value_key(new)) for new in recoded} - {None} == {1}
    if values[0] and (is_telling or (is_merged and len(values) >= FEWEST_RECODED)):
        raise InputError(
            f"By the column '{settings.event}', all {len(values):,} labeled rows had the event, "
            "and none is censored. In data.recode, map the value for censored rows to 0, and that "
            "for events to 1, as in { 1 = 0, 2 = 1 }. If all were followed until the event, "
            "set data.trust_target."
        )
    if not values[0] and are_several_sites:
        raise InputError(
            f"By the column '{settings.event}', none of the {len(values):,} labeled rows had the "
            "event. Map the value for an event to 1 in data.recode, or correct data.event."
        )


def _refuse_another_coding(targets: Mapping[str, Floats], settings: ReadOptions) -> None:
    """A recode of 1 and 2 leaves no event at a site that wrote 0 and 1."""
    if not settings.event or not recoding_of(column_key(settings.event), settings):
        return
    events = {name: own[np.isfinite(own[:, 1]), 1] for name, own in targets.items()}
    pooled = np.concatenate(list(events.values()))
    for name, own in events.items():
        if 0 < len(own) < len(pooled) and not np.ptp(own):
            elsewhere = ((pooled == own[0]).sum() - len(own) + 1) / (len(pooled) - len(own) + 2)
            if len(own) >= LARGE_SITE / 2 and elsewhere ** len(own) < 1e-6:
                raise InputError(
                    f"After the recode of '{settings.event}', {'all' if own[0] else 'none'} of the "
                    f"{len(own):,} rows at {name} had the event, unlike the other sites'. Give its "
                    "file their coding, or set data.trust_target if it has that already."
                )


def _refuse_censoring_flag(read: Iterable[Records], settings: ReadOptions) -> None:
    """CDISC's CNSR is 1 for a censored row, and GBSG2's cens is 1 for an event."""
    key = column_key(settings.event or "")
    if not MARKS_CENSORING.search(key) or any(recoding_of(key, settings).values()):
        return
    tables = [
        own.store for own in read if isinstance(own.store, Table) and key in own.store.targets
    ]
    names = [name for own in tables for name in own.targets[key].categories(np.arange(len(own)))[0]]
    if not names or None in map(event_in_words, names):
        raise InputError(
            f"Under a heading such as '{settings.event}', some files mark the events and others "
            "the censored rows. In data.recode, map each of its values to 1 for an event, or to 0 "
            "for none: { 0 = 1, 1 = 0 } if it marks the censored, or else { 0 = 0, 1 = 1 }."
        )
