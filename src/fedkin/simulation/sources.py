"""Simulated sites from Python: those that bring their own data, and those dealt from one set."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from fedkin.agreement.site import SiteFiles
from fedkin.agreement.site_files import keeping_to
from fedkin.config import Config
from fedkin.config.text import read_table
from fedkin.core.state import Values
from fedkin.data import Federation
from fedkin.data.dataset import Dataset, records_of
from fedkin.data.load_info import LoadInfo
from fedkin.data.normal import not_images, require_normal
from fedkin.data.readers.arrays import from_torch, in_frame
from fedkin.data.readers.decoder import DEFAULT_DECODER
from fedkin.data.readers.groups import regrouped
from fedkin.data.readers.options import ReadOptions
from fedkin.data.readers.records import Records
from fedkin.data.readers.sources import decoded_by, read_sites
from fedkin.data.readers.tables.files import refuse_unknown_columns
from fedkin.data.splits.holdout import HoldOut
from fedkin.data.splits.partitions import IID, Column, Partition
from fedkin.data.splits.splitting import Split, usual_folds
from fedkin.errors import InputError
from fedkin.local.federating import Terms, federate, gather
from fedkin.privacy import Policy
from fedkin.runs.deciding import FRAMING, framing_for
from fedkin.runs.metadata import ModelMetadata
from fedkin.runs.policies import by_site
from fedkin.tasks import TASKS


def load_sites(
    sites: str | os.PathLike[str] | Mapping[str, Dataset | torch.utils.data.Dataset[Any]],
    *,
    test: float | None = None,
    time: str | None = None,
    folds: int | Literal["auto"] | None = None,
    validation: float = 0.0,
    labels_per_site: int | None = None,
    by_record: bool | None = None,
    seed: int = 0,
    policy: Policy | Mapping[str, Policy] | None = None,
    **reading: Any,
) -> Federation:
    """Loads sites that each have their own data. Classes and columns are matched by name.

    Args:
        sites: A folder with one sub-folder or one table for each site; or, by each site's name, a
            `Dataset` or a torch data set.
        policy: As for `train`. Here it decides which columns and categories the sites use.
        reading: The settings of ``[data]``, such as ``size``, ``label`` and ``group``.

    The other arguments are those of ``[split]``.

    >>> import fedkin
    >>> digits = fedkin.load("digits")
    >>> fedkin.load_sites({"north": digits, "south": digits}, test=0.5).names
    ['north', 'south']
    """
    if isinstance(reading.get("schema"), str | os.PathLike):
        reading["schema"] = read_table(Path(reading["schema"]).expanduser())
    settings = ReadOptions(**reading).anchored()
    stated: Values = {"test": test, "validation": validation, "labels_per_site": labels_per_site}
    stated |= {} if folds is None else {"folds": folds}
    hold_out = HoldOut(**stated, time=time, by_record=bool(by_record))
    given: Path | dict[str, Dataset]
    if isinstance(sites, Mapping):
        given = {
            str(name): data if isinstance(data, Dataset) else from_torch(data, settings)
            for name, data in sites.items()
        }
    else:
        given = Path(sites).expanduser().absolute()
    return Source(given, hold_out, settings, seed, Terms(by_site(policy))).federation()


def split(
    data: Dataset | torch.utils.data.Dataset[Any],
    sites: int = 10,
    by: Partition | Column | None = None,
    *,
    test: float | None = None,
    time: str | None = None,
    folds: int | Literal["auto"] | None = None,
    validation: float = 0.0,
    labels_per_site: int | None = None,
    by_record: bool | None = None,
    examples: int | None = None,
    public: Dataset | None = None,
    seed: int = 0,
    policy: Policy | Mapping[str, Policy] | None = None,
) -> Federation:
    """Divides a data set into simulated sites. The arguments are those of ``[split]``.

    ``public`` is unlabeled data that anyone may see, for FedCA. ``policy`` is as for `load_sites`.

    >>> import fedkin
    >>> len(fedkin.split(fedkin.load("digits"), sites=5, by=fedkin.Classes(3)))
    5
    """
    data = data if isinstance(data, Dataset) else from_torch(data)
    reading = data.origin.load_info.reading if data.origin else ReadOptions()
    settings = Split(
        sites=sites,
        by=by or IID(),
        test=test,
        time=time,
        folds=usual_folds(reading.task) if folds is None else folds,
        by_record=bool(by_record),
        validation=validation,
        labels_per_site=labels_per_site,
        examples=examples,
    )
    return Source(data, settings, reading, seed, Terms(by_site(policy)), public).federation()


@dataclass(frozen=True, eq=False)
class Source:
    """What a federation was made from, so that a run can divide it by its own settings."""

    given: Path | Mapping[str, Dataset] | Dataset
    hold_out: HoldOut
    reading: ReadOptions
    seed: int
    terms: Terms
    public: Dataset | None = None

    def federation(self) -> Federation:
        given, reading, decoder = self.given, self.reading, self.reading.decoder
        if isinstance(given, Dataset):
            assert isinstance(self.hold_out, Split)
            data = decoded_by(given, decoder)
            federation = federation_of(data, self.hold_out, self.seed, self.terms)
        elif isinstance(given, Path):
            read = read_sites(given, reading)
            federation = federate(read, self.hold_out, reading, self.seed, self.terms, given)
        else:
            read = {n: _records(decoded_by(data, decoder), reading) for n, data in given.items()}
            refuse_unknown_columns(
                read.values(), ReadOptions(group=reading.group).decoded_by(decoder)
            )
            require_normal((name for own in read.values() for name in own.kinds), reading.normal)
            reading = _as_first_read(list(given.values()), reading)
            federation = federate(read, self.hold_out, reading, self.seed, self.terms)
        federation = replace(federation, load_info=replace(federation.load_info, source=self))
        if self.public is None:
            return federation
        return federation.with_public(decoded_by(self.public, decoder))

    def for_run(self, config: Config, earlier: ModelMetadata | None) -> "Source":
        """Returns the source under a run's settings, or itself if those change nothing.

        Args:
            earlier: Describes the run whose encoder this one builds on. Its split and its framing
                carry over, so that no example that it trained on is held out now.
        """
        by_record = self.hold_out.by_record or config.noise or (earlier and earlier.split_by_record)
        hold_out: Values = {"by_record": bool(by_record)}
        decoder = earlier.spec.options.decoder if earlier else DEFAULT_DECODER
        framing: Values = {}
        if stored := config.stored:
            stated = self.hold_out.model_fields_set - {"by_record"}
            hold_out |= {n: value for n, value in stored.hold_out.items() if n not in stated}
            framing = stored.agreement["reading"] if stored.agreement else {}
            decoder = config.decoder if stored.decoder else decoder
        elif earlier:
            framing = earlier.reading if earlier.is_published else {}
        elif config.model:
            framing = framing_for(config.model)
        unstated = set(FRAMING) - self.reading.model_fields_set
        framing = {n: framing[n] for n in unstated & framing.keys() if isinstance(self.given, Path)}
        terms = Terms.of(config)
        wanted = replace(
            self,
            hold_out=self.hold_out.model_copy(update=hold_out),
            reading=self.reading.model_copy(update=framing).decoded_by(decoder),
            terms=replace(terms, policies=terms.policies or self.terms.policies),
        )
        return self if wanted._outcome == self._outcome else wanted

    @property
    def _outcome(self) -> tuple[object, ...]:
        """All that can change the federation."""
        settings = self.hold_out.model_dump(), self.reading.model_dump(), self.reading.decoder
        return *settings, self.terms.policies, self.terms.rule


def federation_of(
    data: Dataset, settings: Split, seed: int, terms: Terms | None = None
) -> Federation:
    """Deals a data set's records to sites, which then go on as if the files were theirs."""
    terms = terms or Terms()
    if isinstance(settings.by, Column):
        data = regrouped(data, settings.by.column)
    dealt, records = settings.apply(data, seed)
    if data.origin and data.origin.records:
        records = replace(records, headers=data.origin.records.headers)
    sites = []
    positions = np.zeros(len(data), dtype=np.int64)
    for rows in dealt:
        own = np.concatenate([rows.train, rows.validation, rows.test])
        positions[own] = np.arange(len(own))
        sites.append(SiteFiles(records.take(own), rows.moved(positions)))

    load_info = data.origin.load_info if data.origin else LoadInfo()
    load_info = replace(
        load_info, by_record=bool(settings.by_record), folds=settings.folds, is_dealt=True
    )
    federation = gather(
        keeping_to(terms.split, sites, settings, seed), load_info, terms, data.classes
    )
    # The data set's own numbers for classes and groups stand, in place of each site's.
    used = np.concatenate([site.records.rows for site in sites])
    stored = np.arange(len(data)) if load_info.fingerprint else used
    return replace(
        federation,
        labels=data.labels[torch.from_numpy(stored)],
        targets=None if data.targets is None else data.targets[torch.from_numpy(stored)],
        groups=None if data.groups is None else data.groups[stored],
        augment=data.augment,
    )


def _records(data: Dataset, settings: ReadOptions) -> Records:
    if settings.size and data.inputs.ndim != 4:
        raise InputError("data.size applies to images, and these examples are vectors.")
    if isinstance(settings.masks, str):
        raise InputError("Masks belong to a folder of image files. Pass them to fedkin.load.")
    records = records_of(in_frame(data, settings)).take(np.concatenate(data.parts()))
    if TASKS[settings.task].needs_images and not records.are_images:
        raise not_images("a site's data set")
    return records.for_task(settings)


def _as_first_read(given: Sequence[Dataset], settings: ReadOptions) -> ReadOptions:
    """Adds the options with which all the data sets were loaded, such as a crop, for `predict`."""
    earlier = [data.origin.load_info.reading if data.origin else ReadOptions() for data in given]
    common = {
        name: getattr(first, name)
        for first in earlier[:1]
        for name in first.model_fields_set - settings.model_fields_set
        if all(getattr(other, name) == getattr(first, name) for other in earlier)
    }
    return settings.model_copy(update=common)
