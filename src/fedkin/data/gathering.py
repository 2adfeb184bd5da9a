"""Bringing the sites' examples into one form."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedkin.core import on_site
from fedkin.core.releases import SUMMARY
from fedkin.core.state import Values
from fedkin.data.dataset import Rows, conform
from fedkin.data.federation import SiteRows
from fedkin.data.files import fingerprint
from fedkin.data.handshake import Asking, Handshake
from fedkin.data.intake import Intake
from fedkin.data.reading import Reading
from fedkin.data.records import Records
from fedkin.data.sources import with_channels
from fedkin.data.tables.agreement import TableSite, agree_on_columns
from fedkin.data.tables.columns import Columns
from fedkin.data.tables.table import Table
from fedkin.errors import InputError


@dataclass(frozen=True)
class Agreed:
    """What an earlier run's sites settled, which a late site takes over."""

    classes: Sequence[str]
    shape: Sequence[int]
    columns: Columns | None


@dataclass(frozen=True)
class SiteFiles:
    records: Records
    rows: SiteRows
    """Positions in the records."""

    @property
    def name(self) -> str:
        return self.rows.name

    def as_table(self) -> TableSite:
        assert isinstance(self.records.store, Table)
        return TableSite(self.name, self.records.store, self.records.rows[self.rows.train])


def gather(
    sites: Sequence[SiteFiles], handshake: Handshake, intake: Intake, agreed: Agreed | None
) -> tuple[Tensor, list[Rows], Intake]:
    """One store of inputs, and where each site's records are in it."""
    shape = agree_on_shape(handshake, intake.reading, agreed)
    stores = [site.records.store for site in sites]
    ends = np.cumsum([len(site.records) for site in sites])
    in_turn = np.split(np.arange(ends[-1]), ends[:-1])
    if shape is None:
        tables = [site.as_table() for site in sites if isinstance(site.records.store, Table)]
        if agreed and agreed.columns:
            columns, notes = agreed.columns, [agreed.columns.check(t.table, False) for t in tables]
        else:
            asking = Handshake(tables, intake.ledger)
            columns, notes = agree_on_columns(asking, intake.reading.categorical)
        parts = [
            columns.encode(site.records.store, site.records.rows)
            for site in sites
            if isinstance(site.records.store, Table)
        ]
        notes = intake.notes + list(filter(None, notes))
        return torch.cat(parts), in_turn, replace(intake, columns=columns, notes=notes)

    colours = [site.records.has_colour for site in sites]
    if isinstance(stores[0], Tensor) and all(each is not None for each in colours):
        inputs = with_channels(stores[0], shape[0], any(map(np.any, colours)))
        intake = replace(intake, fingerprint=fingerprint({s.name: s.records for s in sites}))
        return inputs, [site.records.rows for site in sites], intake

    parts = [
        store[torch.from_numpy(site.records.rows)]
        for site, store in zip(sites, stores, strict=True)
        if isinstance(store, Tensor) and len(site.records)
    ]
    if len({part.dtype for part in parts}) > 1:
        parts = [part / 255 if part.dtype == torch.uint8 else part.float() for part in parts]
    return torch.cat([conform(p, shape) if p.ndim == 4 else p for p in parts]), in_turn, intake


def agree_on_shape(
    handshake: Asking, settings: Reading, agreed: Agreed | None
) -> tuple[int, ...] | None:
    """None for tables."""
    forms = {name: r["form"] for name, r in handshake.ask(example_form).items() if r["form"]}
    if agreed:
        forms = {"the run": "table" if agreed.columns else list(agreed.shape)} | forms

    def described(form: Any) -> str:
        if form == "table":
            return "a table"
        return f"images of {form[1]} x {form[2]}" if len(form) == 3 else f"vectors of {form[0]}"

    kinds = {described(form): name for name, form in forms.items()}
    if len(kinds) > 1:
        found = ", and ".join(f"{name} has {kind}" for kind, name in kinds.items())
        raise InputError(f"The sites need one kind of data, but {found}.")
    first = next(iter(forms.values()))
    if first == "table" or agreed or len(first) == 1:
        return None if first == "table" else tuple(first)
    return (settings.channels or max(form[0] for form in forms.values()), *first[1:])


@on_site(releases={"form": SUMMARY})
def example_form(site: SiteFiles) -> Values:
    """None if the site has nothing. Images count as grey unless a training one has colour."""
    records = site.records
    if isinstance(records.store, Table):
        return {"form": "table"}
    shape = list(records.store.shape[1:])
    if records.has_colour is not None and not records.has_colour[site.rows.train].any():
        shape[0] = 1
    return {"form": shape if len(records) else None}
