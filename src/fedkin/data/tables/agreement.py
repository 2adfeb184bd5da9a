"""How sites agree on a table's columns, scaling and categories, from training rows alone."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow.compute as pc

from fedkin.core import on_site
from fedkin.core.releases import NAMES, SUMMARY
from fedkin.core.state import Values
from fedkin.data.handshake import Asking
from fedkin.data.names import column_key, in_order, some
from fedkin.data.tables.columns import Columns
from fedkin.data.tables.table import Rows, Table
from fedkin.errors import InputError

MOST_CATEGORIES = 1000
FEW_NUMBERS, FEW_NAMES = 10, 20
ID_NAME = re.compile(r"^(id|index|row|#|no\.?|nr\.?)$| id$|^id ")
DATE_NAME = re.compile(r"\b(date|day|datetime|timestamp)\b")
DATE = (
    r"^(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/. ](\d\d?|\pL{3,9})[-/. ]\d{2,4}"
    r"|\pL{3,9} \d\d?,? \d{4}|\d\d?:\d\d)([T :].*)?$"
)
MEASUREMENT = r"^[+-]?\d+([.,]\d+ ?| )[\pL°][\pL/]*$"
LEFT_OUT = {"id": "ids or free text", "date": "dates", "empty": "nothing"}


@dataclass(frozen=True)
class TableSite:
    name: str
    table: Table
    train: Rows


def agree_on_columns(handshake: Asking, categorical: Collection[str]) -> tuple[Columns, list[str]]:
    """The columns, and notes on them."""
    notes = []
    replies = handshake.ask(column_kinds, categorical=list(map(column_key, categorical)))
    found = {site: reply["columns"] for site, reply in replies.items()}
    names = {key: column["name"] for own in reversed(found.values()) for key, column in own.items()}
    kinds = {key: _agreed_kind(key, names[key], found) for key in in_order(names)}
    for kind, what in LEFT_OUT.items():
        if left_out := [names[key] for key in kinds if kinds[key] == kind]:
            notes.append(f"Left out, as columns of {what}: {some(left_out)}.")
    used = [key for key in kinds if kinds[key] not in LEFT_OUT]
    if not used:
        raise InputError(
            f"No column of numbers or categories is left to learn from. {' '.join(notes)}"
        )
    for site, own in found.items():
        if lacking := [names[key] for key in used if key not in own]:
            notes.append(f"{site} has no column {some(lacking)}, so its cells count as empty.")
        if len(found) > 1 and not any(
            key in own and key in other
            for key in used
            for other in found.values()
            if other is not own
        ):
            raise InputError(
                f"{site} has no column in common with the other sites: it has {some(own)}."
            )

    numeric = [key for key in used if kinds[key] == "number"]
    summaries = list(
        handshake.ask(summarize, numeric=numeric, others=in_order({*used} - {*numeric})).values()
    )
    columns = [
        {"name": names[key], "at_every_site": all(key in own for own in found.values())}
        | (_scaling(key, summaries) if kinds[key] == "number" else _categories(key, summaries))
        for key in used
    ]
    return Columns(columns), notes


@on_site(releases={"columns": NAMES})
def column_kinds(site: TableSite, categorical: list[str]) -> Values:
    table = site.table
    kinds = {key: "names" if key in categorical else _kind(site, key) for key in table.cells}
    return {"columns": {key: {"name": table.names[key], "kind": kinds[key]} for key in kinds}}


@on_site(releases={"moments": SUMMARY, "categories": NAMES})
def summarize(site: TableSite, numeric: list[str], others: list[str]) -> Values:
    table, moments, categories = site.table, {}, {}
    for key in filter(table.cells.__contains__, numeric):
        values = table.numbers(key, site.train)
        if len(values := values[np.isfinite(values)]):
            moments[key] = [len(values), float(values.mean()), float(values.var())]
    for key in filter(table.cells.__contains__, others):
        names, codes = table.cells[key].categories(site.train)
        _refuse_too_many(table.names[key], len(names))
        categories[key] = dict(
            sorted(zip(names, np.bincount(codes[codes >= 0]).tolist(), strict=True))
        )
    return {
        "moments": {"rows": len(site.train), "columns": moments},
        "categories": categories,
    }


def _kind(site: TableSite, key: str) -> str:
    """empty, id, date, names, number; or "codes" for a few whole numbers, which fit both."""
    cells = site.table.cells[key]
    rows = site.train[~cells.is_empty[site.train]]
    if not len(rows):
        return "empty"
    numbers, text = cells.numbers[rows], cells.text.take(rows)
    numbers, distinct = numbers[np.isfinite(numbers)], pc.count_distinct(text).as_py()
    if ID_NAME.search(key):
        return "id" if distinct > min(FEW_NAMES, len(rows) / 2) else "names"
    if DATE_NAME.search(key) and len(numbers) and 20_000 < numbers.min() <= numbers.max() < 60_000:
        return "date"  # as a spreadsheet counts days
    is_few = len(np.unique(numbers)) <= FEW_NUMBERS and not (numbers % 1).any()
    if len(numbers) == len(rows) or (len(numbers) > len(rows) / 2 and not is_few):
        return "codes" if is_few else "number"
    if _are_mostly(text, DATE):
        return "date"
    if distinct > FEW_NUMBERS and _are_mostly(text, MEASUREMENT):
        return "number"  # with a unit in each cell, which `Table.numbers` then points out
    is_unique = distinct == len(rows) > FEW_NUMBERS
    is_many = distinct > max(FEW_NAMES, min(len(rows) / 2, MOST_CATEGORIES))
    return "id" if is_unique or is_many else "names"


def _are_mostly(text: Any, pattern: str) -> bool:
    return pc.sum(pc.match_substring_regex(text, pattern)).as_py() > len(text) / 2


def _agreed_kind(key: str, name: str, found: dict[str, Values]) -> str:
    sites = {own[key]["kind"]: site for site, own in found.items() if key in own}
    if "number" in sites and (other := next((k for k in ("names", "date") if k in sites), None)):
        raise InputError(
            f"The column '{name}' holds numbers at {sites['number']} and {other} at "
            f"{sites[other]}. Correct one, or list the column in data.categorical or data.ignore."
        )
    kind = next(k for k in ("id", "date", "names", "number", "codes", "empty") if k in sites)
    return "number" if kind == "codes" else kind


def _scaling(key: str, summaries: Sequence[Values]) -> Values:
    moments = [each["moments"] for each in summaries]
    sizes, means, variances = np.array(
        [m["columns"][key] for m in moments if key in m["columns"]]
    ).T
    mean = np.average(means, weights=sizes)
    deviation = np.sqrt(np.average(variances + (means - mean) ** 2, weights=sizes))
    return {
        "mean": float(mean),
        "deviation": float(deviation if deviation > 1e-12 * abs(mean) else 1),
        "empty": float(1 - sizes.sum() / sum(each["rows"] for each in moments)),
    }


def _categories(key: str, summaries: Sequence[Values]) -> Values:
    counts = sum((Counter(each["categories"].get(key, {})) for each in summaries), Counter())
    _refuse_too_many(key, len(counts))
    names, rows = in_order(counts), sum(each["moments"]["rows"] for each in summaries)
    return {"categories": names, "shares": [counts[name] / rows for name in names]}


def _refuse_too_many(column: str, categories: int) -> None:
    if categories > MOST_CATEGORIES:
        raise InputError(
            f"The column '{column}' has {categories:,} categories, and the limit is "
            f"{MOST_CATEGORIES:,}. List it in data.ignore."
        )
