"""The covariates that `init` names beside a table's text."""

import logging
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from fedkin.agreement.covariates import covariates_of
from fedkin.agreement.site import SiteFiles
from fedkin.core.text import some
from fedkin.data.federation import SiteRows
from fedkin.data.names import column_key
from fedkin.data.readers.covariates import among_details
from fedkin.data.readers.options import ReadOptions
from fedkin.data.readers.records import Records
from fedkin.data.readers.tables.table import BadCell, Table
from fedkin.privacy import Policy

ROWS_FOR_A_TWIN = 5
"""With this many labeled rows for each of its values, a column is no match for them by chance."""
log = logging.getLogger("fedkin")


def with_covariates(read: Mapping[str, Records], settings: ReadOptions) -> dict[str, Records]:
    """Returns the sites as tables of what may be covariates, for the guesses about any table."""
    tables = {}
    for site, records in read.items():
        if keys := set(map(column_key, _candidates(records, settings))):
            table: Table = among_details(records, keys, settings)
            if isinstance(records.store, Table) and not records.files:
                table = replace(records.store, names=table.names, cells=table.cells)
            records = replace(records, store=table)
        tables[site] = records
    return tables


def guess_covariates(read: Mapping[str, Records], settings: ReadOptions) -> list[str]:
    """Returns the columns that most sites which have them can use, and announces them."""
    names = {column_key(n): n for records in read.values() for n in _candidates(records, settings)}
    chosen, twins = [], []
    for key, name in names.items() if settings.covariates is None else ():
        having = [own for own in read.values() if key in map(column_key, own.details.text)]
        if _is_twin_of_the_label(having, key):
            twins.append(name)
        elif _is_usable(having, name, settings):
            chosen.append(name)
    if twins:
        log.info("Left out %s, whose values match the labels one to one.", some(twins, 20))
    if chosen:
        log.info(
            "Took %s as data.covariates, beside the text. Remove any that is not known when "
            "predicting.",
            some(chosen, 20),
        )
    return chosen


def _candidates(records: Records, settings: ReadOptions) -> list[str]:
    """A labels file's columns are used only if the user names them."""
    if settings.covariates is not None or records.files or not records.are_texts:
        return list(settings.covariates or ())
    taken = set(map(column_key, (*settings.ignore, records.grouped_by or "")))
    return [name for name in records.details.text if column_key(name) not in taken]


def _is_usable(sites: list[Records], name: str, settings: ReadOptions) -> bool:
    settings, votes = settings.model_copy(update={"covariates": (name,)}), []
    for records in sites:
        every, none = np.arange(len(records)), np.arange(0)
        site = SiteFiles(records, SiteRows("", every, none, none, none))
        try:
            found = covariates_of(site, Policy(), settings)
        except BadCell as error:
            log.info("Left out '%s'. To use it, name it in --covariates: %s", name, error)
            return False
        votes += [bool(found and found.columns.features)] * len(records)
    return sum(votes) >= len(votes) / 2 > 0


def _is_twin_of_the_label(sites: list[Records], key: str) -> bool:
    """Data sets often hold each class both as a number and as a name."""
    pairs = [
        (cell, label)
        for records in sites
        for cell, label in zip(records.columns()[key].text.to_pylist(), records.labels, strict=True)
        if label
    ]
    cells, labels = (len({pair[at] for pair in pairs}) for at in (0, 1))
    return 1 < cells == labels == len(set(pairs)) <= len(pairs) / ROWS_FOR_A_TWIN
