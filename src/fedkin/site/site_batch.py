"""The `Site` that a site function works with: one site, or several in step."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from fedkin.core import Batch, Key, Weights
from fedkin.core.devices import send
from fedkin.core.state import Values
from fedkin.data.dataset import Rows, numbered
from fedkin.data.splits.holdout import folds_of
from fedkin.site.autograd import AutogradModel, ProximalStep, Seeds
from fedkin.site.batches import NO_LABELS, BatchLoader, RowBatch, SiteGenerators, draw_batches
from fedkin.site.patches import AT_ONCE

# Passes over a site's data take as many examples at a time as hold about this many values.
CHUNK_VALUES = 1 << 18


class PrivateState:
    """Copies of these sites' rows of the private state, fetched on first use."""

    def __init__(self, table: Values, members: Tensor) -> None:
        self._table, self._members = table, members

    def __getattr__(self, name: str) -> Any:
        if name not in self._table:
            raise AttributeError(f"'{name}' is not an entry of the method's site_state().")
        vars(self)[name] = self._table[name][self._members]
        return vars(self)[name]

    def _commit(self) -> None:
        for name, value in vars(self).items():
            if name.startswith("_"):
                continue
            if name not in self._table:
                raise AttributeError(f"'{name}' is not an entry of the method's site_state().")
            self._table[name][self._members] = (
                value.detach() if isinstance(value, Tensor) else value
            )


@dataclass(eq=False)
class SiteBatch:
    """A site batch is sites with the same steps and batch size, so that nothing is padded."""

    state: PrivateState
    round: int
    progress: float
    _members: Sequence[int]
    _site_keys: Sequence[Key]
    _workload: tuple[int, int]
    _loader: BatchLoader
    _network: AutogradModel
    _scoring: bool
    _forward_passes: int = 0
    _part: list[Rows] | None = None
    """Each site's rows, if this is a fold of the sites."""
    _secret: Key | None = None
    """The site's own key, if what it computes is a protected release."""
    _is_in_a_crowd: bool = False

    def in_a_crowd(self) -> "SiteBatch":
        """Returns this site as a crowd total sees it: only the records that may enter."""
        return replace(self, _is_in_a_crowd=True)

    def protected(self, secret: Key) -> "SiteBatch":
        """Returns this site as a protected release sees it: nothing is drawn by position."""
        return replace(self, _secret=secret)

    @property
    def _rows(self) -> list[Rows]:
        return self._part or [self._loader.data.train[member] for member in self._members]

    @cached_property
    def _keys(self) -> list[Key]:
        return [key / self.round for key in self._site_keys]

    @property
    def names(self) -> list[str]:
        return [self._loader.data.names[member] for member in self._members]

    @property
    def sizes(self) -> Tensor:
        return torch.tensor(list(map(len, self._rows)), device=self._loader.device)

    @property
    def can_train(self) -> bool:
        return self._workload[1] > 0

    def batches(self, steps: int | None = None, purpose: str = "batches") -> Iterator[Batch]:
        self._refuse_if_protected("batches")
        usual_steps, size = self._workload
        steps = usual_steps if steps is None else steps
        if not (steps and size):
            return
        plans = [
            draw_batches(rows, steps, size, (key / purpose).generator())
            for rows, key in zip(self._rows, self._keys, strict=True)
        ]
        draws = SiteGenerators(self._keys, purpose)
        for step, rows in enumerate(self._on_device(np.stack(plans, axis=1))):
            yield RowBatch(self._loader, rows, draws, step, training=True)

    def records(self, limit: int | None = None, fresh: bool = True) -> Iterator[Batch]:
        member = self._only_member()
        if self._secret:
            return self._protected_records(member, self._secret, limit, fresh)
        data, [rows] = self._loader.data, self._rows
        if self._is_in_a_crowd:
            assert data.entering is not None
            entering = rows[data.entering[rows] > 0]
            return self._chunks(entering, "records", data.entering[entering] / len(rows))
        groups = data.groups if data.weighs_groups else None
        units = np.arange(len(rows)) if groups is None else numbered(groups[rows])
        sizes = np.bincount(units)
        if limit is not None and limit < len(sizes):
            key = self._keys[0] if fresh else self._site_keys[0]
            drawn = (key / "records").generator().choice(len(sizes), limit, replace=False)
            kept = drawn if groups is None else np.isin(units, drawn)
            rows, units = rows[kept], units[kept]
        shares = 1 / (sizes[units] * min(limit or len(sizes), len(sizes)))
        return self._chunks(rows, "records", shares)

    def unlabeled(self, limit: int | None = None) -> Iterator[Batch]:
        self._refuse_if_protected("unlabeled")
        by_site = self._loader.data.unlabeled
        if by_site is None:
            raise TypeError("A method that reads unlabeled examples must set uses_unlabeled.")
        rows = by_site[self._only_member()]
        if limit is not None and limit < len(rows):
            rows = rows[np.linspace(0, len(rows) - 1, limit).round().astype(int)]
        return self._chunks(rows, "unlabeled", has_labels=False)

    def label_counts(self, classes: int) -> Tensor:
        counts = [np.bincount(self._loader.labels[rows], minlength=classes) for rows in self._rows]
        return send(np.stack(counts), self._loader.standardize.mean)

    def folds(self) -> Tensor:
        self._refuse_if_protected("folds")
        self._only_member()
        return torch.from_numpy(self._folds_of(0))

    def fold(self, number: int, folds: int | None = None) -> tuple["SiteBatch", "SiteBatch"]:
        self._refuse_if_protected("fold")
        rest, held = [], []
        for at, rows in enumerate(self._rows):
            is_held = self._folds_of(at, folds) == number
            rest.append(rows[~is_held])
            held.append(rows[is_held])
        return replace(self, _part=rest), replace(self, _part=held)

    def with_masks(self) -> "SiteBatch":
        self._refuse_if_protected("with_masks")
        masked = list(self._loader.data.masks)
        return replace(self, _part=[rows[np.isin(rows, masked)] for rows in self._rows])

    def only(self, places: Tensor) -> "SiteBatch":
        self._refuse_if_protected("only")
        self._only_member()
        return replace(self, _part=[self._rows[0][places.cpu().numpy()]])

    def with_state(self, state: Values) -> "SiteBatch":
        self._only_member()
        return replace(self, state=PrivateState(state, torch.tensor([0])))

    def in_totals(self) -> Tensor:
        self._refuse_if_protected("in_totals")
        weights, [rows] = self._loader.data.in_totals, self._rows
        found = np.zeros(len(rows)) if weights is None else weights[rows]
        return send(found, self._loader.standardize.mean)

    def groups(self) -> Tensor:
        self._refuse_if_protected("groups")
        self._only_member()
        groups, [rows] = self._loader.data.units, self._rows
        units = np.arange(len(rows)) if groups is None else numbered(groups[rows])
        rng = (self._site_keys[0] / "groups").generator()
        return torch.from_numpy(rng.permutation(units.max(initial=-1) + 1)[units])

    @cached_property
    def cache(self) -> Values:
        # A protected release sees other records, in another order, than the site's own work does.
        view = self._only_member(), bool(self._secret), self._is_in_a_crowd
        return {} if self._part else self._loader.caches.setdefault(view, {})

    def warn(self, message: str) -> None:
        self._loader.warnings.setdefault(message, set()).add(self._only_member())

    def held_out(self, part: str) -> Iterator[Batch]:
        held_out = self._loader.data.held_out
        if not (self._scoring and held_out):
            raise TypeError("Held-out data is open only to scoring functions, after pretraining.")
        return self._chunks(held_out[part][self._only_member()], part)

    def forward(
        self,
        weights: Weights,
        inputs: Tensor,
        *,
        after: str | None = None,
        until: str | None = None,
        training: bool = True,
    ) -> Tensor:
        return self._network.forward(weights, inputs, self._seeds, (after, until), training)

    def gradient(
        self, weights: Weights, batch: Batch, *, precise: bool = False
    ) -> tuple[Tensor, Weights]:
        with self._network.in_full_precision() if precise else nullcontext():
            return self._network.gradient(weights, batch.inputs, batch.labels, _seeds_of(batch))

    def descend(
        self,
        weights: Weights,
        batch: Batch,
        *,
        lr: float,
        steps: int = 1,
        toward: Weights | None = None,
        pull: float = 0.0,
        weight_decay: float = 0.0,
    ) -> Tensor:
        descent = ProximalStep(lr, steps, toward, pull, weight_decay)
        return self._network.descend(weights, batch.inputs, batch.labels, _seeds_of(batch), descent)

    def _folds_of(self, at: int, count: int | None = None) -> Rows:
        data, rows = self._loader.data, self._rows[at]
        if count is not None:
            units = None if data.units is None else data.units[rows]
            return folds_of(self._loader.labels[rows], units, count, self._site_keys[at] / "folds")
        if data.folds is None:
            raise TypeError(NO_LABELS)
        return data.folds[rows]

    def _protected_records(
        self, member: int, secret: Key, limit: int | None, fresh: bool
    ) -> Iterator[Batch]:
        sampling = secret / "records" / self.round if fresh else secret / "records"
        records = self._loader.protected_records(member)
        rows, shares, streams = records.sample(limit, sampling, secret / "views" / self.round)
        start = 0
        for batch in self._chunks(rows, "records", shares):
            end = start + batch.shares.shape[1]
            cast(RowBatch, batch).by_record = streams[start:end]
            start = end
            yield batch

    def _refuse_if_protected(self, name: str) -> None:
        if self._secret or self._is_in_a_crowd:
            raise TypeError(
                f"site.{name}() goes by position, which voids the privacy bound. "
                "A protected release reads its data with site.records()."
            )

    def _seeds(self) -> Iterable[Key]:
        self._forward_passes += 1
        return [key / "forward" / self._forward_passes for key in self._keys]

    def _only_member(self) -> int:
        if len(self._members) > 1:
            raise TypeError(
                "Sites differ in size, so a pass over one needs on_site(batched=False)."
            )
        return self._members[0]

    def _chunks(
        self, rows: Rows, purpose: str, shares: Any = None, has_labels: bool = True
    ) -> Iterator[Batch]:
        size = max(16, CHUNK_VALUES // max(1, math.prod(self._loader.data.inputs.shape[1:])))
        patches = self._loader.data.patches
        size = AT_ONCE if patches else size
        draws, resident = SiteGenerators(self._keys, purpose), self._on_device(rows)
        if shares is not None:
            shares = send(shares, self._loader.standardize.mean)
        loader = self._loader
        if not has_labels:  # a simulation's store also has the labels that were taken away
            loader = replace(loader, data=replace(loader.data, labels=None))
        # A method that also reads features passes over the rows many times for those alone.
        is_slow = patches and self._loader.data.inputs.shape[1] == 0
        with patches.reading(rows) if patches and is_slow else nullcontext(int) as advance:
            for start in range(0, len(rows), size):
                chunk = None, slice(start, start + size)
                batch = RowBatch(loader, resident[chunk], draws, start, training=False)
                if shares is not None:
                    batch.shares = shares[chunk]
                yield batch
                advance(len(rows[start : start + size]))

    def _on_device(self, rows: Rows) -> Tensor:
        return send(rows, self._loader.standardize.mean)


def _seeds_of(batch: Batch) -> Seeds:
    return cast(RowBatch, batch).seeds
