"""What the sites of a run of format 1 agreed on. It was not stored, so it is worked out again."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.compute as pc

from fedkin.core.state import Values, from_bytes, under
from fedkin.data.classes import agree_on_classes, spelling_counts
from fedkin.data.dataset import Rows
from fedkin.data.federation import PARTS, SiteRows
from fedkin.data.inputs import InputSpec
from fedkin.data.modalities import modality_in, modality_of
from fedkin.data.names import column_key, in_order, name_key
from fedkin.data.outliers import Floats
from fedkin.data.readers.options import ReadOptions
from fedkin.data.readers.records import Records
from fedkin.data.readers.tables.cells import Cells
from fedkin.data.readers.tables.columns import Columns
from fedkin.data.readers.tables.numbers import DATE, matches
from fedkin.data.readers.tables.table import Table
from fedkin.store.values import read_values

Told = dict[str, Values]
"""All the fields that each site released before round 1."""


def told_to_the_server(journal: Path) -> Told:
    told: Told = {}
    for path in sorted(journal.glob("handshake-*")):
        entry = read_values(path)
        for at, site in enumerate(entry["sites"]):
            reply = from_bytes(entry[f"reply/{at}"].numpy().tobytes(), "cpu")
            told.setdefault(site, {}).update(under("fields/", reply))
    names = {name_key(site): site for site, own in told.items() if "form" in own}
    return {names[key]: told[names[key]] for key in in_order(names)}


def told_by(sites: Sequence[tuple[Records, SiteRows]], options: ReadOptions) -> Told:
    """Returns what simulated sites would have released."""
    told: Told = {}
    tables = {}
    for records, rows in sites:
        told[rows.name] = {
            "counts": {part: len(getattr(rows, part)) for part in PARTS},
            "classes": spelling_counts([records.labels[at] for at in rows.labeled]),
            "form": modality_in(records).form_of(records, rows.train),
        }
        if isinstance(table := records.store, Table):
            tables[rows.name] = table, (train := records.rows[rows.train])
            told[rows.name]["columns"] = {
                key: {"name": table.names[key], "kind": _kind_at_a_site(table, key, train, options)}
                for key in table.cells
            }
    kinds = _kinds(told)
    for site, (table, train) in tables.items():
        moments, categories = {}, {}
        for key in table.cells:
            if kinds[key] == "names":
                names, codes = table.cells[key].categories(train)
                categories[key] = dict(
                    zip(names, np.bincount(codes[codes >= 0]).tolist(), strict=True)
                )
            elif kinds[key] == "number":
                values = table.numbers(key, train)
                if len(values := values[~np.isnan(values)]):
                    moments[key] = [len(values), float(values.mean()), float(values.var())]
        told[site] |= {
            "moments": {"rows": len(train), "columns": moments},
            "categories": categories,
        }
    return told


def agreement_of(told: Told, options: ReadOptions, classes: Sequence[str] | None) -> Values:
    """Returns the agreement as a plan stores it. ``classes`` are those of a divided data set."""
    if classes is None:
        classes = agree_on_classes([own["classes"] for own in told.values()], (), options.decoder)[
            0
        ]
    forms = [own["form"] for own in told.values() if own["form"]]
    columns = _columns(told) if "table" in forms else None
    shape = (columns.features,) if columns else modality_of(forms[0]).common_shape(forms, options)
    return {
        "inputs": InputSpec(tuple(classes), shape, options, columns).briefing(),
        "reading": options.stored(),
        "sites": {site: own["counts"] | {"classes": own["classes"]} for site, own in told.items()},
        "notes": [],
        "warnings": [],
    }


def _kinds(told: Told) -> dict[str, str]:
    found = defaultdict(set)
    for own in told.values():
        for key, column in own.get("columns", {}).items():
            found[key].add(column["kind"])
    in_turn = ("id", "date", "names", "number", "codes", "empty")
    first = {key: next(kind for kind in in_turn if kind in own) for key, own in found.items()}
    return {key: "number" if kind == "codes" else kind for key, kind in first.items()}


def _columns(told: Told) -> Columns:
    sites = [own for own in told.values() if "moments" in own]
    kinds, rows, columns = _kinds(told), sum(own["moments"]["rows"] for own in sites), []
    for key in in_order([key for key, kind in kinds.items() if kind in ("number", "names")]):
        having = [own for own in sites if key in own["columns"]]
        column = {"name": having[0]["columns"][key]["name"], "at_every_site": having == sites}
        if kinds[key] == "names":
            counts = sum(
                (Counter(own["categories"].get(key, {})) for own in having), Counter[str]()
            )
            names = in_order(counts)
            column |= {"categories": names, "shares": [counts[name] / rows for name in names]}
        else:
            moments = filter(None, (own["moments"]["columns"].get(key) for own in having))
            sizes, means, variances = np.array(list(moments)).T
            mean = float(np.average(means, weights=sizes))
            deviation = float(np.sqrt(np.average(variances + (means - mean) ** 2, weights=sizes)))
            column |= {
                "mean": mean,
                "deviation": deviation if deviation > 1e-12 * abs(mean) else 1.0,
            }
            column["empty"] = 1 - int(sizes.sum()) / rows
        columns.append(column)
    return Columns(columns)


def _kind_at_a_site(table: Table, key: str, train: Rows, options: ReadOptions) -> str:
    filled = np.sort(train[~table.cells[key].is_empty[train]])
    if key in map(column_key, options.categorical):
        return "names"
    if not len(filled):
        return "empty"
    if key in map(column_key, (*(options.numeric or ()), *(options.dates or ()))):
        return "number"
    return _kind_of(key, table.cells[key], filled)


def _kind_of(key: str, cells: Cells, rows: Rows) -> str:
    """A column of numbers was an id by its name alone. ``rows`` are the filled training rows."""
    text = cells.text_in(rows)
    numbers = cells.numbers[rows][np.isfinite(cells.numbers[rows])]
    distinct = pc.count_distinct(text).as_py()
    if re.search(r"^(id|index|row|#|no\.?|nr\.?)$| id$|^id ", key):
        return "id" if distinct > min(20, len(rows) / 2) else "names"
    is_named_as_date = re.search(r"\b(date|day|datetime|timestamp)\b", key)
    if is_named_as_date and len(numbers) and 20_000 < numbers.min() <= numbers.max() < 60_000:
        return "date"
    is_few = len(np.unique(numbers)) <= 10 and not (numbers % 1).any()
    if len(numbers) == len(rows) or (len(numbers) > len(rows) / 2 and not is_few):
        return "codes" if is_few else "number"
    if _are_mostly(text, DATE):
        return "date"
    if distinct > 10 and _are_mostly(text, r"^[+-]?\d+([.,]\d+ ?| )[\pL°][\pL/]*$"):
        return "number"
    is_many = distinct > max(20, min(len(rows) / 2, 1000))
    return "id" if distinct == len(rows) > 10 or is_many else "names"


def _are_mostly(text: Any, pattern: str) -> bool:
    return bool(matches(text, pattern).mean() > 0.5)


def scaling_by_site(moments: Sequence[tuple[int, float, float]]) -> tuple[float, float, bool]:
    """Returns a column's mean and variance as format 2 had them, and whether a site was wild.

    It pooled each site's count, mean and variance, without sites that lay 100 times further out.
    """

    def quantile(values: Floats, weights: Floats, share: float) -> float:
        order = np.argsort(values)
        reached = np.cumsum(weights[order])
        return values[order[np.searchsorted(reached, share * reached[-1])]]

    sizes, means, variances = np.array(moments).T
    distances = np.sqrt(variances + (means - quantile(means, sizes, 0.5)) ** 2)
    varies = distances > 0
    kept = distances <= (
        100 * quantile(distances[varies], sizes[varies], 0.75) if varies.any() else 0
    )
    mean = np.average(means[kept], weights=sizes[kept])
    variance = np.average((variances + (means - mean) ** 2)[kept], weights=sizes[kept])
    return float(mean), float(variance), not kept.all()
