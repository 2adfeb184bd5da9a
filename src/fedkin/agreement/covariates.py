"""How a site encodes its covariates: by the handshake about columns, with itself alone."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fedkin.agreement.screening import Screening
from fedkin.agreement.server_columns import NoColumns, agree_on_columns
from fedkin.agreement.site import SiteFiles
from fedkin.core.releases import SiteFunction
from fedkin.core.state import Values
from fedkin.core.text import some
from fedkin.data.covariates import Covariates
from fedkin.data.modalities import modality_in
from fedkin.data.modalities.tables import Tables
from fedkin.data.names import column_key
from fedkin.data.readers.covariates import among_details
from fedkin.data.readers.options import ReadOptions
from fedkin.data.readers.records import Records
from fedkin.data.readers.tables.columns import Columns
from fedkin.errors import InputError
from fedkin.privacy import Policy


@dataclass(frozen=True)
class _Itself:
    """A site that asks itself. Its replies pass no gate, and never leave."""

    site: SiteFiles
    is_secure = False

    def ask(self, function: SiteFunction, /, **payload: Any) -> dict[str, Values]:
        return {self.site.name: dict(function(self.site, **payload))}

    def sum(self, function: SiteFunction, /, **payload: Any) -> dict[str, list[int]]:
        return dict(function(self.site, **payload))


def covariates_of(site: SiteFiles, policy: Policy, settings: ReadOptions) -> Covariates | None:
    """Returns None if the settings name none. The rows are positions in the site's records."""
    records = site.records
    if not (settings.covariates and len(records)):
        return None
    if isinstance(modality_in(records), Tables):
        raise InputError(
            "data.covariates is for columns beside images or text. A plain table's columns are "
            "all used already, so remove it."
        )
    named = {column_key(name): name for name in settings.covariates}
    if group := named.get(column_key(records.grouped_by or "")):
        raise InputError(
            f"data.covariates lists '{group}', which recurs like an id and so is taken for the "
            'group. Remove it there, or if it is no id, set data.group to another column or to "".'
        )
    allowed = named.keys() if policy.columns is None else set(map(column_key, policy.columns))
    keys = (named.keys() & allowed) - set(map(column_key, settings.ignore))
    table, rows = among_details(records, keys, settings), np.arange(len(records))

    own = Records(table, rows, [None] * len(rows), records.groups, records.parts)
    listing = Policy(columns=tuple(table.names), not_ids=policy.not_ids, min_count=1)
    screening = Screening.of(own, site.rows, listing, ReadOptions())
    itself = _Itself(SiteFiles(own, site.rows, replace(screening, counts_groups=False)))
    try:
        columns, notes, _ = agree_on_columns(itself, settings, len(site.rows.train), False)
    except NoColumns as error:
        columns, notes = Columns([]), error.notes
    features = columns.encode(table, site.rows.train)
    varies, spans = (
        (features != features[:1]).any(0),
        zip(columns.names, columns.spans, strict=True),
    )
    if alike := [name for name, span in spans if not varies[span].any()]:
        columns = Columns([own for own in columns.columns if own["name"] not in alike])
        notes.append(f"Left out, since all its training examples have one value: {some(alike)}.")
    if lacking := [named[key] for key in named if key not in table.names]:
        notes.append(f"It has no covariate {some(lacking)}, or may not read it.")
    findings = table.findings + columns.findings(table, rows)
    return Covariates(columns, columns.encode(table, rows), rows, notes, findings)
