"""Holding out a site's latest examples, so that the scores are those of a forecast.

A cut at a quantile lets one record move another across it. Yet the parts' sizes are public, and
equal times are never parted. So in two sets of files that differ in one record, and have the same
sizes, each part differs by one record at most, which is what a release's bound allows for. One
group can push several others across, so with groups the cut itself is taken as public.
"""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from fedkin.core.text import some
from fedkin.data.dataset import numbered
from fedkin.data.names import column_key
from fedkin.data.readers.records import Records
from fedkin.data.readers.tables.cells import Cells
from fedkin.data.readers.tables.grid import Floats, Mask
from fedkin.data.readers.tables.numbers import DATE, days_since_1970, matches
from fedkin.data.readers.tables.table import Table
from fedkin.data.splits.holdout import HoldOut, Places, apart_from, linked
from fedkin.errors import InputError, suggest


def with_times(records: Records, column: str, site: str) -> Records:
    """Reads each example's time. It is then no feature, unless data.dates or data.numeric lists it.

    The time alone decides what is held out, so any parts that the files state are pooled.
    """
    key, columns, store = column_key(column), records.columns(), records.store
    if key not in columns and not any(records.labels):
        return replace(records, times=np.full(len(records), np.nan))
    if key not in columns:
        names = [cells.name for cells in columns.values()][:100]
        raise InputError(
            f"split.time is '{column}', but no table or labels file at {site} has such a column "
            f"beside its label and its group. {suggest(column, names) if names else ''}".strip()
        )
    settings = store.settings if isinstance(store, Table) else records.details.settings
    times = _times(columns[key], settings.date_format, site)
    asked = map(column_key, (*(settings.dates or ()), *(settings.numeric or ())))
    if isinstance(store, Table) and key not in asked:
        store = store.without(key)
    return replace(records, store=store, times=times, parts=[None] * len(records))


def places_by_time(
    records: Records, hold_out: HoldOut, site: str, was_trained_on: Mask | None = None
) -> Places:
    """Gives the latest examples to the test, and those just before them to validation.

    An example is not used if it is labeled and has no time, if it is unlabeled and as late as those
    held out, or if a later part has its group.

    Args:
        was_trained_on: What a parent run has learnt from, which all held-out examples must follow.
    """
    times = records.times
    assert times is not None
    is_labeled = np.array([label is not None for label in records.labels], dtype=bool)
    places = np.full(len(records), "train", dtype=object)
    if is_labeled.sum() < 2:
        return places
    if np.isnan(times[is_labeled]).mean() > 0.5:
        raise InputError(
            f"At {site}, most labeled examples have no '{hold_out.time}'. Fill it in, or name "
            "another column in split.time."
        )
    # Under noise a picture must not move its copies, which the site then keeps from the scores.
    pictures = None if hold_out.by_record else numbered(records.digests or ())
    units = linked(numbered(records.groups), pictures)
    learnt = np.flatnonzero(False if was_trained_on is None else was_trained_on)
    unseen = apart_from(np.arange(len(records)), learnt, units)
    unseen = unseen[times[unseen] > np.nanmax(times[learnt], initial=-np.inf)]

    left = np.flatnonzero(~(is_labeled & np.isnan(times)))
    for part, share in (("test", hold_out.test_share), ("validation", hold_out.validation)):
        if not share:
            continue
        labeled = left[is_labeled[left]]
        cut = _cut(times[labeled], share, f"split.{part}: at {site}", str(hold_out.time))
        held = np.intersect1d(labeled[times[labeled] >= cut], unseen)
        if not len(held) and part == "test":
            raise InputError(
                f"At {site}, no labeled example is both later than all that the parent run trained "
                "on and of a new group. Add later examples, or start a run without --from."
            )
        places[held] = part
        left = apart_from(left[~(times[left] >= times[held].min(initial=np.inf))], held, units)
        if not is_labeled[left].any():
            raise InputError(
                f"At {site}, every group has an example among the latest by '{hold_out.time}', so "
                "none is left to train on. To score the later examples of known people, set "
                'data.group = "". Otherwise remove split.time.'
            )
    places[np.setdiff1d(np.flatnonzero(places == "train"), left)] = None
    return places


def _cut(times: Floats, share: float, where: str, column: str) -> float:
    """Returns the time from which on the examples come nearest to that share, and leave some."""
    distinct, counts = np.unique(times, return_counts=True)
    if len(distinct) < 2:
        raise InputError(
            f"{where}, all the labeled examples that are left have the same '{column}', so none "
            "is later than another. Name a finer column in split.time, or remove it."
        )
    later = len(times) - counts.cumsum()[:-1]
    return float(distinct[1 + np.abs(later - share * len(times)).argmin()])


def _times(cells: Cells, date_format: str | None, site: str) -> Floats:
    """Reads a column of numbers, or else of dates. NaN stands for an empty cell."""
    coded = cells.text.dictionary_encode()
    is_number = np.isfinite(cells.numbers) & (cells.faults == 0)
    is_dated = date_format or matches(coded.dictionary, DATE).any() or not is_number.any()
    times: NDArray[np.float64] = np.where(is_number, cells.numbers, np.nan)
    if is_dated:
        days = np.array([_days(text, date_format) for text in coded.dictionary.to_pylist()])
        dated = days[coded.indices.to_numpy()]
        times = dated if np.isfinite(dated).any() else times
    if (unread := np.flatnonzero(np.isnan(times) & ~cells.is_empty)).size:
        shown = some(cells.text_in(unread[:3]).to_pylist())
        raise InputError(
            f"split.time: at {site}, '{cells.name}' holds {shown}, and must hold only numbers, or "
            "only dates such as 2024-03-31. Correct those cells, "
            'or set data.date_format, such as "%d/%m/%Y".'
        )
    return np.where(cells.is_empty, np.nan, times)


def _days(text: str, date_format: str | None) -> float:
    """Also reads 2024/03/31 and 2024-03, whose order is beyond doubt."""
    days = days_since_1970(text, date_format)
    if np.isnan(days) and text[:4].isdecimal() and text[4:5] in ("-", "/"):
        text = text.replace("/", "-")
        return days_since_1970(text + "-01" * (text.count("-") == 1), None)
    return days
