"""The groups of sites whose settings name none, from a column in which an id recurs."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fedkin.data.dataset import Dataset, names_by_number, numbered
from fedkin.data.findings import Finding
from fedkin.data.names import column_key, name_key
from fedkin.data.readers.options import ReadOptions
from fedkin.data.readers.records import Records, taken
from fedkin.data.readers.recurring_ids import Candidate, Sample, thinned
from fedkin.data.readers.tables.cells import Cells
from fedkin.data.readers.tables.grid import Floats
from fedkin.data.readers.tables.table import Table

AT_EACH_END = 50
"""The columns of numbers that are searched. In the middle of a wide table they are measurements."""


def with_groups(read: Sequence[Records], settings: ReadOptions) -> list[Records]:
    """Groups each site's examples by a recurring id, unless the settings or the files state groups.

    Sites that are read together are searched together, since a small one shows little.
    """
    is_stated = any(any(records.groups) and not records.grouped_by for records in read)
    if settings.group is not None or is_stated or not settings.infers_layout:
        return list(read)
    columns = [records.columns() for records in read]
    key = _id_among(read, columns, settings)
    return [
        _grouped_by(records, own[key]) if key in own else records
        for records, own in zip(read, columns, strict=True)
    ]


def regrouped(data: Dataset, column: str) -> Dataset:
    """Searches a table again, as the sites that a column names. Those may have passed for ids."""
    origin, table = data.origin, data.table
    if not (origin and origin.records and origin.records.grouped_by and table):
        return data
    if (cells := table.cells.get(column_key(column))) is None:
        return data
    read, info = origin.records, origin.load_info
    plain = replace(read, groups=[None] * len(read), grouped_by=None)
    codes = cells.categories(read.rows)[1]
    sites = [plain.take(np.flatnonzero(codes == code)) for code in np.unique(codes)]
    columns = [records.columns() for records in sites]
    key = _id_among(sites, columns, info.reading)
    found = _grouped_by(replace(plain, findings=[]), plain.columns()[key]) if key else None
    stale = _finding(str(read.grouped_by))
    findings = {
        name: [each for each in own if each != stale] + (found.findings if found else [])
        for name, own in info.findings.items()
    }
    read = found or plain
    origin = replace(
        origin,
        records=read,
        group_names=names_by_number(read.groups),
        load_info=replace(info, findings=findings),
    )
    return replace(data, origin=origin, groups=numbered(read.groups) if found else None)


def _id_among(
    read: Sequence[Records], columns: Sequence[dict[str, Cells]], settings: ReadOptions
) -> str | None:
    """Of several ids, such as a visit's, a person's and a household's, gives the outermost."""
    if not any(columns):
        return None
    sample = _sample(read, columns)
    numeric = set(map(column_key, (*(settings.numeric or ()), *(settings.dates or ()))))
    candidates = [Candidate(sample, key) for key in sample.columns if key not in numeric]
    ids = [each for each in candidates if each.is_an_id]
    if not any(isinstance(records.store, Table) for records in read):
        ids = ids or [each for each in candidates if each.is_numbered_like_ids]
    if not ids:
        return None
    chosen = max(ids, key=lambda each: each.strength)
    while outer := [each for each in candidates if each.holds(chosen)]:
        chosen = max(outer, key=lambda each: each.strength)
    return chosen.key


def _sample(read: Sequence[Records], columns: Sequence[dict[str, Cells]]) -> Sample:
    """Draws rows from all sites, in the order of their files."""
    starts = np.cumsum([0, *map(len, read)])
    drawn = thinned(np.arange(starts[-1]))
    sites = np.searchsorted(starts, drawn, side="right") - 1
    rows = [own.rows.argsort()[drawn[sites == at] - starts[at]] for at, own in enumerate(read)]
    names = {key: cells.name for own in columns for key, cells in own.items()}
    if len(names) > 2 * AT_EACH_END:
        keys = list(names)
        kept = {*keys[:AT_EACH_END], *keys[-AT_EACH_END:]}
        kept |= {k for own in columns for k, cells in own.items() if np.isnan(cells.numbers).all()}
        names = {key: name for key, name in names.items() if key in kept}
    joined = {
        key: Cells.joined(
            [
                taken(own[key], at) if key in own else Cells.empty(name, len(at))
                for own, at in zip(columns, rows, strict=True)
            ]
        )
        for key, name in names.items()
    }
    target, has_classes = _target([own.take(at) for own, at in zip(read, rows, strict=True)])
    return Sample(joined, np.arange(len(drawn)), sites, target, has_classes)


def _target(read: Sequence[Records]) -> tuple[Floats, bool]:
    """Returns each example's number or its label's code, and whether they are codes."""
    targets = [own.targets for own in read if own.targets is not None and not own.has_label_sets]
    if len(targets) == len(read):
        return np.concatenate([own if own.ndim == 1 else own[:, 0] for own in targets]), False
    labels = [label for own in read for label in own.labels]
    return np.where([label is None for label in labels], np.nan, numbered(labels)), True


def _grouped_by(records: Records, cells: Cells) -> Records:
    """Names the groups as data.group would, so that stating the column changes no split."""
    coded = cells.text.dictionary_encode()
    names = np.array(list(map(name_key, coded.dictionary.to_pylist())), dtype=object)
    groups = np.where(cells.is_empty, np.array(None), names[coded.indices.to_numpy()]).tolist()
    pairs = {(own, found) for own, found in zip(groups, records.groups, strict=True) if own}
    if all(found for _, found in pairs) and len(pairs) == len(set(groups) - {None}):
        return records  # their folders or headers keep these together, and perhaps more
    findings = [*records.findings, _finding(cells.name)]
    return replace(records, groups=groups, grouped_by=cells.name, findings=findings)


def _finding(heading: str) -> Finding:
    reason = (
        f"'{heading}' recurs like an id, so the examples that share a value are a group. "
        'data.group names another column, or none with ""'
    )
    return Finding("changed", "column", reason, "")
