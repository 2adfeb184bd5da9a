"""A whole run's settings."""

import logging
from dataclasses import dataclass
from typing import Annotated, cast

from pydantic import Field

from fedkin.config.checking import Table, build, choose, only_for, refuse_unknown, section
from fedkin.config.stage import Personalize, Stage, StageName, resolve_stage
from fedkin.core.settings import Count, Settings
from fedkin.data import IID, Augment, Classes, Dirichlet
from fedkin.data.partitions import Partition
from fedkin.data.splitting import Split
from fedkin.engine import Runtime
from fedkin.errors import InputError
from fedkin.evaluate import Evaluate
from fedkin.models import Model
from fedkin.store.files import FORMAT

STAGES: tuple[StageName, ...] = ("pretrain", "personalize")
SECTIONS = ("data", "split", "model", "augment", *STAGES, "evaluate")
PARTITIONS: dict[str, type[Partition]] = {"iid": IID, "classes": Classes, "dirichlet": Dirichlet}
log = logging.getLogger("fedkin")


class Data(Settings):
    """The data set to divide into sites."""

    source: Annotated[str, Field(min_length=1)]
    """digits, digits-shifted, mnist, fashion-mnist, cifar10, cifar100, svhn, or a Parquet path."""
    size: Count | None = None
    """Scale images to this height and width."""
    public: Annotated[str, Field(min_length=1)] | None = None
    """Unlabeled data that anyone may see, named like `source`. FedCA aligns the sites on it."""


@dataclass(frozen=True)
class Config:
    """``data``, ``split`` and ``model`` are None where Python passed the things themselves."""

    runtime: Runtime
    data: Data | None
    split: Split | None
    model: Model | None
    augment: Augment
    pretrain: Stage | None
    personalize: Personalize | None
    evaluate: Evaluate

    @classmethod
    def from_table(cls, table: Table, stage_overrides: dict[str, Table]) -> "Config":
        refuse_unknown(table, [Runtime], "", also=(*SECTIONS, "format", "extends"))
        if table.get("format", FORMAT) != FORMAT:
            raise InputError(
                f"format is {table['format']!r}, and this fedkin reads {FORMAT}. Upgrade it."
            )
        stages = {
            name: resolve_stage(name, section(table, name), stage_overrides.get(name, {}))
            for name in STAGES
            if name in table or name in stage_overrides
        }
        if not stages:
            raise InputError("There is nothing to run. Add [pretrain], [personalize], or both.")
        return cls(
            runtime=build(Runtime, only_for(Runtime, table), ""),
            data=build(Data, section(table, "data"), "data"),
            split=_split(section(table, "split")),
            model=build(Model, section(table, "model"), "model"),
            augment=build(Augment, section(table, "augment"), "augment"),
            pretrain=stages.get("pretrain"),
            personalize=cast(Personalize | None, stages.get("personalize")),
            evaluate=build(Evaluate, section(table, "evaluate"), "evaluate"),
        )

    def as_table(self) -> Table:
        """Every setting, defaults included. Reading it back gives the same run."""
        table = self.runtime.model_dump()
        for name in SECTIONS:
            value = getattr(self, name)
            if value is None or (name == "augment" and self.pretrain is None):
                continue
            if isinstance(value, Stage):
                table[name] = value.as_table()
                continue
            table[name] = value.model_dump(mode="json", exclude_none=True)
            if isinstance(value, Split):
                by = {kind: name for name, kind in PARTITIONS.items()}[type(value.by)]
                table[name] |= {"by": by} | value.by.model_dump(mode="json", exclude_none=True)
        return table

    def identity(self) -> Table:
        """The settings that a resumed run must keep, by dotted name. The data has its digest."""
        free = ("device", "engine", "checkpoint_seconds", "evaluate.", "data.source", "data.public")
        return {k: v for k, v in flatten(self.as_table()).items() if not k.startswith(free)}


def flatten(table: Table, prefix: str = "") -> Table:
    flat: Table = {}
    for key, value in table.items():
        flat |= (
            flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
        )
    return flat


def _split(table: Table) -> Split:
    refuse_unknown(table, [Split, *PARTITIONS.values()], "split")
    kind = choose(table.get("by", "iid"), PARTITIONS, "split.by")
    if unused := sorted(table.keys() - Split.model_fields.keys() - kind.model_fields.keys()):
        if "by" not in table:
            raise InputError(f'split.{unused[0]} needs split.by = "classes" or "dirichlet".')
        log.info("[split] %s: not used by %s, so set aside.", ", ".join(unused), table["by"])
    partition = build(kind, only_for(kind, table), "split")
    return build(Split, only_for(Split, table) | {"by": partition}, "split")
