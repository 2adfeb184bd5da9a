"""Drawing batches from resident data, and the records behind a protected release."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedkin.core import Key, Values
from fedkin.core.devices import send
from fedkin.data import Augment
from fedkin.data.augment import Marginals
from fedkin.data.dataset import Rows, numbered
from fedkin.data.identities import content_digests, told_apart, unit_names
from fedkin.data.modalities import modality_of
from fedkin.data.streams import Generator, JoinedGenerator, RecordGenerator
from fedkin.models.trained import Standardize
from fedkin.site.stage_data import StageData

LARGEST_STANDARDIZED = 512 << 20  # bytes
NO_LABELS = "Pretraining has no labels. A method that needs them personalizes."


@dataclass(frozen=True)
class ProtectedRecords:
    """Protected records are one site's training rows, in an order and with names set by content.

    A unit is what the privacy bound is for: a record, or a group. Replacing one changes no other
    unit's name, and so none of its draws. At most one term of a mean over the sample changes.
    """

    rows: Rows
    names: list[bytes]
    """For each row."""
    units: Rows
    """For each row, its index into ``unit_names``."""
    unit_names: list[bytes]

    @classmethod
    def of(cls, data: StageData, rows: Rows) -> "ProtectedRecords":
        groups = data.groups if data.weighs_groups else None
        units = np.arange(len(rows)) if groups is None else numbered(groups[rows])
        contents = content_digests(data.inputs if data.contents is None else data.contents, rows)
        of_units = unit_names(contents, units)
        names = told_apart(of_units[unit] + own for unit, own in zip(units, contents, strict=True))
        order = sorted(range(len(rows)), key=names.__getitem__)
        return cls(rows[order], [names[at] for at in order], units[order], of_units)

    def sample(
        self, limit: int | None, sampling: Key, views: Key
    ) -> tuple[Rows, NDArray[np.float64], RecordGenerator]:
        """Takes the ``limit`` units with the least keyed hashes.

        Returns their rows, each row's share of a mean over the units, and each row's own stream.
        """
        draws = RecordGenerator.of(sampling, self.unit_names).random(len(self.unit_names))
        sampled = draws.argsort()[:limit]
        kept = np.flatnonzero(np.isin(self.units, sampled))
        shares = 1 / (np.bincount(self.units)[self.units[kept]] * len(sampled))
        return self.rows[kept], shares, RecordGenerator.of(views, [self.names[at] for at in kept])


@dataclass
class BatchLoader:
    """A batch loader does everything between a row number and a network's input."""

    data: StageData
    standardize: Standardize
    augment: Augment
    views_trained: int = 0
    standardized: Tensor | None = None
    """All inputs as the network takes them, where that is worth the memory."""
    caches: dict[tuple[int, bool, bool], Values] = field(default_factory=dict)
    """Each site's `Site.cache`."""
    warnings: dict[str, set[int]] = field(default_factory=dict)
    """The sites that gave each `Site.warn`."""
    _protected: dict[int, ProtectedRecords] = field(default_factory=dict)

    @property
    def holds_bytes(self) -> bool:
        return self.data.inputs.dtype == torch.uint8

    @property
    def device(self) -> torch.device:
        return self.standardize.mean.device

    @cached_property
    def labels(self) -> Rows:
        if self.data.labels is None:
            raise TypeError(NO_LABELS)
        return self.data.labels.cpu().numpy()

    def protected_records(self, site: int) -> ProtectedRecords:
        """Names a site's records, once, as that reads them all."""
        if site not in self._protected:
            self._protected[site] = ProtectedRecords.of(self.data, self.data.train[site])
        return self._protected[site]

    def keep_standardized(self) -> None:
        """On the dense path, converting each batch would take as long as training on it."""
        inputs = self.data.inputs
        if inputs.numel() * self.standardize.mean.element_size() <= LARGEST_STANDARDIZED:
            floats = inputs.to(
                self.standardize.mean, copy=True, memory_format=torch.contiguous_format
            )
            self.standardized = self.standardize.in_place(floats, self.holds_bytes)

    def view_of(self, records: Tensor, rng: Generator) -> Tensor:
        """One standardised view of each record."""
        augment, modality = self.augment, modality_of(records.shape[1:])
        records = modality.distorted(records, augment, rng, self.holds_bytes)
        view = self.standardize.in_place(records, were_bytes=False)
        if augment.corruption:
            marginals = self.data.marginals or Marginals.standard(view.shape[1])
            view = marginals.corrupt(view, augment.corruption, rng)
        if augment.noise and not modality.adds_own_noise:
            view += augment.noise * send(rng.standard_normal(view.shape), view)
        return view


class SiteGenerators:
    """Site generators are one random stream for each site, made only if something is drawn."""

    def __init__(self, keys: Sequence[Key], purpose: str) -> None:
        self.keys, self.purpose = keys, purpose

    @cached_property
    def generator(self) -> JoinedGenerator:
        return JoinedGenerator([(key / self.purpose / "views").generator() for key in self.keys])


class RowBatch:
    """A row batch is the `Batch` of the rows [sites, examples]."""

    shares: Tensor
    by_record: RecordGenerator | None = None
    """Behind a protected release, each record's own stream for its views."""

    def __init__(
        self, loader: BatchLoader, rows: Tensor, draws: SiteGenerators, step: int, training: bool
    ) -> None:
        self._loader, self._rows, self._draws = loader, rows, draws
        self._step, self._training = step, training

    def seeds(self) -> list[Key]:
        """Each site's key for dropout on this batch."""
        return [key / self._draws.purpose / self._step for key in self._draws.keys]

    @cached_property
    def inputs(self) -> Tensor:
        if stored := self._loader.data.activations:
            if self._training:
                return self.views(1)[:, 0]
            return self._in_the_runs_type(stored.plain(self._rows))
        if self._loader.standardized is not None:
            return self._gather(self._loader.standardized)
        return self._loader.standardize.in_place(self._floats(), self._loader.holds_bytes)

    @cached_property
    def labels(self) -> Tensor:
        if self._loader.data.labels is None:
            raise TypeError(NO_LABELS)
        targets = self._loader.data.targets
        return self._gather(self._loader.data.labels if targets is None else targets)

    @cached_property
    def strata(self) -> Tensor:
        if self._loader.data.labels is None:
            raise TypeError(NO_LABELS)
        return self._gather(self._loader.data.labels)

    @cached_property
    def cells(self) -> Tensor:
        if self._loader.data.cells is None:
            raise TypeError("Only a run whose Inputs.common has columns has cells.")
        return self._gather(self._loader.data.cells)

    @cached_property
    def patches(self) -> Tensor:
        if self._loader.data.patches is None:
            raise TypeError("A method that reads patches must have patch_spans.")
        grids = self._loader.data.patches.of(self._rows.flatten().cpu().numpy())
        return self._in_the_runs_type(grids.unflatten(0, self._rows.shape))

    @cached_property
    def masks(self) -> Tensor:
        masks, rows = self._loader.data.masks, self._rows.flatten().tolist()
        if any(row not in masks for row in rows):
            raise TypeError("Not every image has a mask. Read those of site.with_masks().")
        shares = torch.stack([masks[row].shares() for row in rows])
        return self._in_the_runs_type(shares.unflatten(0, self._rows.shape))

    def views(self, count: int) -> Tensor:
        loader = self._loader
        if stored := loader.data.activations:
            loader.views_trained += self._training * count * self._rows.numel()
            return self._in_the_runs_type(stored.drawn(self._rows, count, self._draws.generator))
        if loader.data.views is not None:
            return self._fixed_views(loader.data.views, count)
        records = self._floats().div_(255) if loader.holds_bytes else self._floats()
        rng = self.by_record.repeated(count) if self.by_record else self._draws.generator
        views = loader.view_of(torch.cat([records] * count, 1).flatten(0, 1), rng)
        if self._training:
            loader.views_trained += count * self._rows.numel()
        return views.unflatten(0, (len(records), count, -1))

    def _fixed_views(self, views: Tensor, count: int) -> Tensor:
        if count > 1 + views.shape[1]:
            raise TypeError(f"A method that reads {count} views needs feature_views = {count - 1}.")
        scaling = self._loader.standardize
        others = scaling(self._gather(views)[:, :, : count - 1].to(scaling.mean))
        return torch.cat([self.inputs[:, None], others.transpose(1, 2)], 1)

    def _in_the_runs_type(self, stored: Tensor) -> Tensor:
        return send(stored, self._loader.standardize.mean)

    def _floats(self) -> Tensor:
        """A copy of the examples, as stored but in the run's precision."""
        stored, like = self._gather(self._loader.data.inputs), self._loader.standardize.mean
        if like.is_cpu and like.dtype == torch.float32:  # NumPy converts bytes twice as fast
            return torch.from_numpy(stored.numpy().astype(np.float32, copy=False))
        return send(stored, like).to(like.dtype)

    def _gather(self, store: Tensor) -> Tensor:
        rows = self._rows.flatten().to(store.device)
        return store.index_select(0, rows).unflatten(0, self._rows.shape)


def draw_batches(rows: Rows, steps: int, size: int, rng: np.random.Generator) -> Rows:
    """[steps, size]. No example repeats until a pass over the site has no whole batch left."""
    if steps * size <= len(rows):
        return rng.choice(rows, (steps, size), replace=False)
    if len(rows) < size:  # a fold keeps its site's batch size, so that cohorts stay together
        return np.resize(rng.permutation(rows), (steps, size))
    batches_per_pass = len(rows) // size
    passes = rng.permuted(np.tile(rows, (-(-steps // batches_per_pass), 1)), axis=1)
    return passes[:, : batches_per_pass * size].reshape(-1, size)[:steps]
