"""The features that a frozen encoder gives a site's examples."""

from collections import ChainMap
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from fedkin.core.devices import Precision
from fedkin.core.text import printable
from fedkin.data import Augment
from fedkin.data.dataset import Rows
from fedkin.models.trained import Trained
from fedkin.models.tuned import Tuned
from fedkin.runs.features import Features
from fedkin.runs.processes import ProcessGroup
from fedkin.runs.stage_plan import StagePlan
from fedkin.site.activations import Activations
from fedkin.site.patches import Patches
from fedkin.site.stage_data import StageData


class SiteEmbedding:
    """Embeds each site's examples with that site's encoder, in the process that runs the site."""

    def __init__(self, encoders: Trained, precision: Precision, show_progress: bool = False):
        self._encoders = encoders
        self._precision = precision
        self._show_progress = show_progress

    def for_personalization(self, data: StageData) -> StageData:
        """Returns only the examples that the stage reads, with features as their inputs."""
        parts = [data.parts_of(site) for site in range(len(data.names))]
        features = self._at_each_site(data, lambda own, site: own.of(data.inputs, *parts[site]))
        return replace(_only(data, data.used), inputs=features)

    def patches(self, images: Tensor, stage: StagePlan) -> Patches:
        return Patches(self.showing(), images, stage.method.patch_spans, stage.inputs.grid)

    def showing(self) -> Features:
        """What embeds with a shared encoder, under a progress bar if that is worth one."""
        features = self._features(0)
        features.title = "embedding" if self._show_progress and features.is_cached else None
        return features

    def with_views(self, features: StageData, data: StageData, augment: Augment) -> StageData:
        """Adds to what `for_personalization` made of ``data`` one view of each training image."""

        def training(of: StageData, site: int) -> Rows:
            return np.concatenate([of.train[site], *(of.unlabeled or [])[site : site + 1]])

        def views(own: Features, site: int) -> Tensor:
            return own.views(data.inputs, training(data, site), augment, 1).transpose(0, 1)

        found = self._at_each_site(data, views)
        rows = np.concatenate([training(features, site) for site in range(len(data.names))])
        by_row = found.new_zeros(len(features.inputs), *found.shape[1:])
        by_row[torch.from_numpy(rows)] = found
        return replace(features, views=by_row)

    def for_pretraining(self, data: StageData, augment: Augment, count: int) -> StageData:
        """Returns the data with the features of its training images, and of views of each."""

        def with_views(own: Features, site: int) -> Tensor:
            plain = own.of(data.inputs, data.train[site])
            views = own.views(data.inputs, data.train[site], augment, count)
            return torch.stack([plain, *views], 1)

        found = self._at_each_site(data, with_views)
        by_row = found.new_zeros(len(data.inputs), *found.shape[1:])
        by_row[torch.from_numpy(np.concatenate(data.train))] = found
        return replace(data, inputs=by_row[:, 0], views=by_row[:, 1:], contents=data.inputs)

    def for_tuning(self, data: StageData, augment: Augment, count: int, patches: int) -> StageData:
        """Returns the data with the activations of its training images, and of views of each."""
        encoder = self._encoders.architecture
        assert isinstance(encoder, Tuned)

        def activations(own: Features, site: int) -> Tensor:
            return own.activations(data.inputs, data.train[site], augment, count)

        rows = torch.from_numpy(np.concatenate(data.train))
        places = torch.zeros(len(data.inputs), dtype=torch.long)
        places[rows] = torch.arange(len(rows))
        tokens = self._at_each_site(data, activations)
        found = Activations(tokens, places, encoder.tuned.leading, patches)
        return replace(data, activations=found)

    def _at_each_site(self, data: StageData, work: Callable[[Features, int], Tensor]) -> Tensor:
        """Joins what ``work`` gives for each site, in the sites' order."""
        processes = ProcessGroup.current()
        sizes = [sum(map(len, data.parts_of(site))) for site in range(len(data.names))]
        shared = self._features(0) if self._encoders.is_shared else None
        own = {}
        for site, owner in enumerate(processes.assign(sizes)):
            if sizes[site] and owner == processes.rank:
                features = shared or self._features(site)
                if self._show_progress and features.is_cached:
                    features.title = f"embedding {printable(data.names[site])}"
                own[str(site)] = work(features, site)
        by_site = ChainMap(*processes.exchange(own, torch.device("cpu")))
        if not by_site:  # a real site that has nothing for this stage
            return work(shared or self._features(0), 0)
        return torch.cat([by_site[site] for site in sorted(by_site, key=int)])

    def _features(self, site: int) -> Features:
        return Features(self._encoders.module(site), self._precision)


def _only(data: StageData, used: Rows) -> StageData:
    """The data with its rows numbered as they come in ``used``."""
    assert data.labels is not None
    numbers = np.zeros(len(data.inputs), dtype=np.int64)
    numbers[used] = np.arange(len(used))

    def moved(by_site: list[Rows]) -> list[Rows]:
        return [numbers[rows] for rows in by_site]

    return replace(
        data,
        labels=data.labels[torch.from_numpy(used)],
        targets=None if data.targets is None else data.targets[torch.from_numpy(used)],
        train=moved(data.train),
        held_out={part: moved(rows) for part, rows in data.held_out.items()},
        unlabeled=data.unlabeled and moved(data.unlabeled),
        groups=None if data.groups is None else data.groups[used],
        units=None if data.units is None else data.units[used],
        masks={at: data.masks[row] for at, row in enumerate(used.tolist()) if row in data.masks},
        origins=data.in_federation(used),
        cells=None,
        contents=None,
    )
