"""The base of the methods whose sites fit their heads in a `SiteSpace`."""

from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from fedkin.core import Batch, Site
from fedkin.methods.sums.heads.base import HeadMethod, evenly_spaced
from fedkin.methods.sums.heads.site_head import Examples
from fedkin.methods.sums.heads.site_space import SiteSpace


class Terms(nn.Module):
    """Returns some depths of the encoder's own features, each of length 1 with equal parts."""

    def __init__(self, learnt: int, depths: Sequence[tuple[int, ...]]) -> None:
        super().__init__()
        self.learnt, self.depths = learnt, depths

    def forward(self, features: Tensor) -> Tensor:
        terms, start = [], self.learnt
        for widths in self.depths:
            own = features.flatten(1)[:, start : start + sum(widths)]
            parts = own.where(own.isfinite(), 0).reshape(-1, len(widths), widths[0])
            parts = parts / parts.abs().amax(2, keepdim=True).clamp(min=1e-30)  # no norm overflows
            terms.append(normalize(normalize(parts, dim=2).flatten(1), dim=1))
            start += sum(widths)
        return torch.cat(terms, 1)


class SiteSpaceMethod(HeadMethod):
    """Its sums hold only the encoder's last depth. Each site reads all, through its own map."""

    uses_views: ClassVar[bool] = True

    @property
    def terms(self) -> Terms:
        """Gives what the totals are of. No part that pretraining made is among it."""
        return Terms(sum(self.learnt), self.depths[:1])

    @property
    def whole_terms(self) -> Terms:
        """Gives what a head reads: the `terms`, and then the earlier depths."""
        return Terms(sum(self.learnt), self.depths)

    def _examples(self, site: Site) -> Examples:
        """Reads the site's terms, and numbers the classes that it has labeled from 0."""
        batches = list(site.records())
        labels = torch.cat([batch.strata[0] for batch in batches]).cpu()
        read = torch.cat([self._read(batch) for batch in (*batches, *site.unlabeled())], 1)
        labeled, unlabeled = read[:, : len(labels)], evenly_spaced(read[:, len(labels) :])
        terms, *views = torch.cat([labeled, unlabeled], 1).double()
        space = SiteSpace.of(terms, views[0] if views else None, self.depths, self.inputs.has_words)
        own = labels.unique(return_inverse=True)[1]
        return Examples.of(terms, own, site.folds(), site.groups().cpu(), space)

    def _read(self, batch: Batch) -> Tensor:
        """Returns the terms of the examples, and of any one view: [1 or 2, examples, width]."""
        features = batch.views(2)[0] if self.learnt else batch.inputs
        return torch.stack([self.whole_terms(each) for each in features]).cpu()
