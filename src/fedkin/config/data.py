"""The sections [data] and [split]."""

import logging
from typing import Annotated, Self

from pydantic import Field, model_validator

from fedkin.config.checking import Table, build, choose, dumped, only_for, refuse_unknown
from fedkin.core.settings import Settings
from fedkin.data import IID, Classes, Column, Dirichlet
from fedkin.data.readers.options import ReadOptions
from fedkin.data.splits.holdout import HoldOut
from fedkin.data.splits.splitting import Split
from fedkin.errors import InputError

PARTITIONS: dict[str, type[Settings]] = {
    "iid": IID,
    "classes": Classes,
    "dirichlet": Dirichlet,
    "column": Column,
}
Name = Annotated[str, Field(min_length=1)]
log = logging.getLogger("fedkin")


class Data(ReadOptions):
    """The section [data] says where the data is, and how to read it."""

    source: Name | None = None
    """One data set, for [split] to divide: a built-in name such as mnist, or a path."""
    sites: Name | None = None
    """Or a folder with one sub-folder or one table for each site."""
    public: Name | None = None
    """Unlabeled data that anyone may see, named like `source`. FedCA aligns the sites on it."""

    @model_validator(mode="after")
    def _one_or_the_other(self) -> Self:
        if self.source is None and self.sites is None:
            raise ValueError("data.source must be set, or else data.sites")
        if self.source and self.sites:
            raise ValueError("set source or sites, not both")
        return self


def resolve_split(table: Table, data: Data) -> HoldOut:
    refuse_unknown(table, [Split, *PARTITIONS.values()], "split")
    if data.sites:
        if dividing := sorted(table.keys() - HoldOut.model_fields.keys()):
            raise InputError(
                f"split.{dividing[0]} divides one data set, but data.sites names sites that exist. "
                "Remove it, or use data.source."
            )
        return build(HoldOut, table, "split")
    kind = choose(table.get("by", "iid"), PARTITIONS, "split.by")
    if unused := sorted(table.keys() - Split.model_fields.keys() - kind.model_fields.keys()):
        if "by" not in table:
            raise InputError(
                f'split.{unused[0]} needs split.by = "classes", "dirichlet" or "column".'
            )
        log.info("[split] %s: not used by %s, so set aside.", ", ".join(unused), table["by"])
    partition = build(kind, only_for(kind, table), "split")
    return build(Split, only_for(Split, table) | {"by": partition}, "split")


def split_table(split: HoldOut, stated_only: bool = False) -> Table:
    if not isinstance(split, Split):
        return dumped(split, stated_only)
    by = {kind: name for name, kind in PARTITIONS.items()}[type(split.by)]
    return dumped(split, stated_only, "by") | {"by": by} | dumped(split.by, stated_only)
