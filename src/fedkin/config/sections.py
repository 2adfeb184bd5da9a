"""The top-level settings, and the sections [data], [split], [checks] and [evaluate]."""

import logging
import os
import re
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import Field, field_validator, model_validator

from fedkin.config.checking import Table, build, choose, dumped, only_for, refuse_unknown
from fedkin.core.devices import Precision
from fedkin.core.settings import Count, NonNegative, Settings
from fedkin.data import IID, Classes, Column, Dirichlet
from fedkin.data.names import name_key
from fedkin.data.readers.options import ReadOptions
from fedkin.data.splits.holdout import HoldOut
from fedkin.data.splits.splitting import Split, usual_folds
from fedkin.errors import InputError

PARTITIONS: dict[str, type[Settings]] = {
    "iid": IID,
    "classes": Classes,
    "dirichlet": Dirichlet,
    "column": Column,
}
Name = Annotated[str, Field(min_length=1)]
log = logging.getLogger("fedkin")


class Runtime(Settings):
    """These settings, at the top of a config, say where and how a run computes."""

    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """Every random draw is derived from it."""
    device: str = "auto"
    """auto, cpu, cuda, cuda:N or mps. "auto" takes a CUDA GPU if there is one."""
    precision: Precision = "auto"
    """With "auto" all is float32, but a long job of embedding with a published encoder takes
    bfloat16 or else int8, as the machine has them. "bfloat16" covers every network's layers, and
    "int8" a frozen transformer's. A machine that lacks the type computes in float32."""
    engine: Literal["batched", "serial", "wire"] = "batched"
    """Many sites at once where the model allows; one at a time; or that with messages as bytes."""
    compile: bool = False
    """Runs the network through torch.compile, which pays in long runs on a GPU."""
    checkpoint_seconds: NonNegative = 30.0
    """The most work that a crash can lose, beyond one round."""
    digest_models: bool = False
    """Whether the ledgers hold a digest of each uploaded model too. It slows the rounds."""

    @field_validator("device")
    @classmethod
    def _known(cls, device: str) -> str:
        if not re.fullmatch(r"auto|cpu|mps|cuda(:\d{1,2})?", device.strip().lower()):
            raise ValueError(f"'{device}' is not one of auto, cpu, cuda, cuda:N, mps")
        return device.strip().lower()

    @property
    def dtype(self) -> torch.dtype:
        return torch.float64 if self.precision == "float64" else torch.float32

    def find_device(self) -> torch.device:
        kind, _, number = self.device.partition(":")
        if kind == "auto":
            kind = "cuda" if torch.cuda.is_available() else "cpu"
        if kind == "cuda":  # under torchrun, each process has a GPU of its own
            if number and int(os.environ.get("LOCAL_WORLD_SIZE", "1")) > 1:
                raise InputError(
                    f'device is "{self.device}", so all of torchrun\'s processes would share one '
                    'GPU. Set device = "cuda", and choose the GPUs with CUDA_VISIBLE_DEVICES.'
                )
            number = number or os.environ.get("LOCAL_RANK", "0")
        if kind == "cpu":
            return torch.device("cpu")
        count = torch.cuda.device_count() if kind == "cuda" else torch.mps.device_count()
        if int(number or 0) >= count:
            raise InputError(
                f'device is "{self.device}", but PyTorch finds {count} {kind} devices here. '
                'Set device = "auto".'
            )
        if kind == "mps" and self.precision == "float64":
            raise InputError('The device "mps" has no float64. Set precision = "float32".')
        return torch.device(kind, int(number or 0))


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
    usual = {"folds": folds} if (folds := usual_folds(data.task)) else {}
    return build(Split, usual | only_for(Split, table) | {"by": partition}, "split")


def split_table(split: HoldOut, stated_only: bool = False) -> Table:
    if not isinstance(split, Split):
        return dumped(split, stated_only)
    by = {kind: name for name, kind in PARTITIONS.items()}[type(split.by)]
    return dumped(split, stated_only, "by") | {"by": by} | dumped(split.by, stated_only)


class Checks(Settings):
    """The section [checks] is for the comparison of the sites. A resumed run may change it."""

    real: dict[str, tuple[Name, ...]] = Field(default_factory=dict)
    """By site, the columns in which it truly differs from the others, as in `real.east =
    ["weight"]`. They do not stop the run. The labels of images are the column "label"."""

    @field_validator("real", mode="before")
    @classmethod
    def _one_or_many(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            raise ValueError('it takes a site, as in checks.real.east = ["weight"]')
        return {site: [own] if isinstance(own, str) else own for site, own in given.items()}

    def real_at(self, site: str) -> list[str]:
        listed = (own for name, own in self.real.items() if name_key(name) == name_key(site))
        return [column for own in listed for column in own]


class Evaluate(Settings):
    """The section [evaluate] says how a run is scored. A resumed run may change it."""

    every: Annotated[int, Field(ge=0)] | None = None
    """Rounds between points of the learning curve; 0 for none. Default: a tenth of the rounds."""
    baselines: bool = True
    """Whether each site also trains by itself, for the scores `alone` and `isolated`."""
    folds_run: Count | None = None
    """How many of `split.folds` to run. Default: as many as score 2,000 examples; but only one
    where personalization trains the encoder."""
    neighbors: Count = 200
    """The k of kNN."""
    shots: Count = 10
    """Labels a class in the few-shot probe."""
    draws: Count = 10
    """Draws of those labels that the few-shot score is averaged over."""
    probe_examples: Count | None = None
    """The most labeled examples that kNN and the probes learn from; default: all."""
    semi_supervised: tuple[Annotated[float, Field(gt=0, le=1)], ...] = ()
    """Shares of the labels, such as [0.01, 0.1], on which to fine-tune under an MLP head."""
    finetune: Literal["whole", "head"] = "whole"
    """What that trains: the whole model as in the FedEMA paper, or the head as in its code."""
    finetune_epochs: Count = 100
    """Its passes over those labels."""
    head_width: Count = 4096
    """The width of that head's hidden layer."""

    def is_due(self, round: int, rounds: int) -> bool:
        every = max(1, rounds // 10) if self.every is None else self.every
        return every > 0 and (round % every == 0 or round == rounds)
