"""What one site's examples say of the features, with no label: which directions matter."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from fedkin.methods.pretrain.fedsc_linear import spectral_optimum
from fedkin.methods.sums.heads.base import with_one

DIRECTIONS = 256
"""The most that a site's map keeps, of all parts together."""
RIDGE, POWER = 0.4, 3.0
"""As in `LinearFedSC`."""
RIDGE_WITHOUT_VIEWS, POWER_WITHOUT_VIEWS = 0.02, 0.6
"""This ridge is a share of a part's whole variance. Directions with less than that fade."""
LEAST_VARIANCE = 1e-8


@dataclass(frozen=True)
class SiteSpace:
    """Two linear readings of a term's distance from the site's mean, each of mean square 1.

    One only gives each part the same variance. The other is the optimum of FedSC's loss on the
    site's own examples. An example without a view is its own, and that map then whitens the
    directions of most variance and drops the rest.
    """

    centre: Tensor
    centred: Tensor
    """The site's terms, less their `centre`: [examples, width]."""
    scales: Tensor
    """[width]."""
    map: Tensor
    """[width, directions]."""

    @classmethod
    def of(cls, terms: Tensor, views: Tensor | None, parts: int) -> "SiteSpace":
        def by_part(rows: Tensor) -> Tensor:
            return rows.unflatten(1, (parts, -1)).transpose(0, 1)

        def to_unit(rows: Tensor) -> Tensor:
            return (parts * rows.square().sum(2).mean(1)).clamp(min=LEAST_VARIANCE).rsqrt()

        centre, width = terms.mean(0), terms.shape[1] // parts
        own = by_part(terms - centre)
        if views is None:
            maps = _spectral_maps(own, own, RIDGE_WITHOUT_VIEWS * width, POWER_WITHOUT_VIEWS)
        else:
            maps = _spectral_maps(own, by_part(views - centre), RIDGE, POWER)
        maps = maps * to_unit(own @ maps)[:, None, None]
        return cls(
            centre, terms - centre, to_unit(own).repeat_interleave(width), torch.block_diag(*maps)
        )

    def mapped(self, features: Tensor) -> Tensor:
        """Maps rows that end with a 1. Unit length keeps a few odd ones from ruling a fit."""
        return with_one(normalize((features[:, :-1] - self.centre) @ self.map))

    @cached_property
    def scatter(self) -> Tensor:
        """The mean product of the site's `mapped` examples, with zeros for the intercept."""
        mapped = pad(normalize(self.centred @ self.map), (0, 1))
        return mapped.T @ mapped / len(mapped)

    @cached_property
    def principal(self) -> tuple[Tensor, Tensor]:
        """The variance along each principal axis, and those axes as rows."""
        _, lengths, axes = torch.linalg.svd(self.centred, full_matrices=False)
        return lengths.square() / len(self.centred), axes


def _spectral_maps(plain: Tensor, viewed: Tensor, ridge: float, power: float) -> Tensor:
    """Returns each part's map, without its constant: [parts, width, directions]."""
    a, b = with_one(plain), with_one(viewed)
    cross, size = a.mT @ b, 2 * a.shape[1]
    correlation, agreement = (a.mT @ a + b.mT @ b) / size, (cross + cross.mT) / size
    values, vectors = spectral_optimum(correlation, agreement, ridge)
    kept = slice(1, 1 + max(1, DIRECTIONS // len(plain)))
    relative = values[:, kept] / values[:, 1:2].clamp(min=1e-12)
    return vectors[:, :-1, kept] * relative[:, None] ** power
