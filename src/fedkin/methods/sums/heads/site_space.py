"""What one site's examples say of the features, with no label: which directions matter."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from fedkin.methods.pretrain.fedsc_linear import spectral_optimum
from fedkin.methods.sums.heads.base import with_one

DIRECTIONS = 256
"""The most that a site's map keeps of the last depth, and again of all earlier ones together."""
RIDGE, POWER = 0.4, 3.0
"""As in `LinearFedSC`."""
RIDGE_WITHOUT_VIEWS, POWER_WITHOUT_VIEWS = 0.02, 0.6
"""This ridge is a share of a part's whole variance. Directions with less than that fade."""
MOST_TEXTS = 1024
"""The map of the words is learnt from an evenly spaced sample of at most this many."""
LEAST_VARIANCE = 1e-8
COMPLETION_PENALTY = 0.3
"""That of the ridge from the last depth to the earlier ones, against rows of mean square 1."""


@dataclass(frozen=True)
class LastDepth:
    """The site's examples at the encoder's last depth, which is all that a total holds."""

    centred: Tensor
    scales: Tensor
    """Those that give the rows a mean square of 1."""
    earlier: Tensor
    """The same examples at the earlier depths, less their mean."""

    def completed(self, rows: Tensor) -> Tensor:
        """Appends to centred rows what the site's examples suggest for their earlier depths."""
        if not self.earlier.shape[1]:
            return rows
        return torch.cat([rows, (rows * self.scales) @ self._to_examples @ self.earlier], 1)

    @cached_property
    def principal(self) -> tuple[Tensor, Tensor]:
        """The variance along each principal axis, and those axes as rows."""
        _, lengths, axes = torch.linalg.svd(self.centred, full_matrices=False)
        return lengths.square() / len(self.centred), axes

    @cached_property
    def _to_examples(self) -> Tensor:
        """Turns a row into the mix of examples that gives a ridge's prediction for it."""

        def solved(rows: Tensor) -> Tensor:
            products = rows @ rows.T + COMPLETION_PENALTY * torch.eye(len(rows)).to(rows)
            return torch.cholesky_solve(rows, torch.linalg.cholesky(products))

        rows = self.centred * self.scales
        return solved(rows).T if len(rows) < rows.shape[1] else solved(rows.T)


@dataclass(frozen=True)
class SiteSpace:
    """Two linear readings of a term's distance from the site's mean.

    One only gives each part the same variance. The other is the optimum of FedSC's loss on the
    site's own examples. An example without a view is its own, and that map then whitens the
    directions of most variance and drops the rest. Each depth has a mean square of 1 in both,
    until the space is `weighed`.
    """

    centre: Tensor
    centred: Tensor
    """The site's terms, less their `centre`: [examples, width]."""
    scales: Tensor
    """[width]."""
    maps: tuple[Tensor, ...]
    """For each depth: [parts, a part's width, directions]."""
    projected: Tensor
    """What `project` makes of `centred`."""
    last: LastDepth
    has_words: bool = False

    @classmethod
    def of(
        cls,
        terms: Tensor,
        views: Tensor | None,
        depths: Sequence[tuple[int, ...]],
        has_words: bool = False,
    ) -> "SiteSpace":
        """``depths`` has the widths of each depth's parts, which are equal within it.

        With ``has_words``, the second depth is a text's hashed words.
        """

        def to_unit(rows: Tensor) -> Tensor:
            return (len(rows) * rows.square().sum(2).mean(1)).clamp(min=LEAST_VARIANCE).rsqrt()

        centre, ends = terms.mean(0), [sum(depth) for depth in depths]
        centred, maps, scales, projected = terms - centre, [], [], []
        viewed = (centred if views is None else views - centre).split(ends, 1)
        for at, (depth, plain) in enumerate(zip(depths, centred.split(ends, 1), strict=True)):
            own, parts = _by_part(plain, len(depth)), len(depth) * (len(depths) - 1 if at else 1)
            settings = RIDGE, POWER
            if views is None:
                settings = RIDGE_WITHOUT_VIEWS * depth[0], POWER_WITHOUT_VIEWS
            directions = max(1, DIRECTIONS // parts)
            if has_words and at:
                found = _map_of_words(plain, directions)[None]
            else:
                found = _spectral_maps(own, _by_part(viewed[at], len(depth)), *settings, directions)
            mapped = own @ found
            factors = to_unit(mapped)[:, None, None]
            maps.append(found * factors)
            projected.append((mapped * factors).transpose(0, 1).flatten(1))
            scales.append(to_unit(own).repeat_interleave(depth[0]))
        last = LastDepth(centred[:, : ends[0]], scales[0], centred[:, ends[0] :])
        scale, on_map = torch.cat(scales), torch.cat(projected, 1)
        return cls(centre, centred, scale, tuple(maps), on_map, last, has_words)

    def weighed(self, shares: Tensor) -> "SiteSpace":
        """Returns the space in which each depth has a row of ``shares`` as its mean square.

        A row's first share is for the whole image, and its second for the centre, which is the
        depth's last part. A depth of one part has one share.
        """
        factors = [_factors(len(own), pair) for own, pair in zip(self.maps, shares, strict=True)]
        pairs = list(zip(factors, self.maps, strict=True))
        by_value, by_direction = (
            torch.cat([each.repeat_interleave(own.shape[axis]) for each, own in pairs])
            for axis in (1, 2)
        )
        return replace(
            self,
            scales=self.scales * by_value,
            maps=tuple(each[:, None, None] * own for each, own in pairs),
            projected=self.projected * by_direction,
        )

    def kernels(self, examples: Tensor) -> Tensor:
        """Returns the products of the scaled terms at those positions, for each of the shares."""
        by_depth, found = (self.centred[examples] * self.scales).split(self._widths, 1), []
        for rows, own in zip(by_depth, self.maps, strict=True):
            parts = _by_part(rows, len(own))
            products = len(own) * parts @ parts.mT
            if len(own) > 1:
                products = torch.stack([products[:-1].mean(0), products[-1]])
            found.append(products)
        return torch.stack(found)

    def project(self, centred: Tensor) -> Tensor:
        """Puts rows through the map: [rows, directions]."""
        pairs = zip(centred.split(self._widths, 1), self.maps, strict=True)
        by_depth = (_by_part(rows, len(own)) @ own for rows, own in pairs)
        return torch.cat([each.transpose(0, 1).flatten(1) for each in by_depth], 1)

    def on_terms(self, weights: Tensor) -> Tensor:
        """Turns weights on the map's directions into those on centred terms: [width, columns]."""
        pairs = zip(weights.split(self._directions), self.maps, strict=True)
        return torch.cat([(own @ w.unflatten(0, (len(own), -1))).flatten(0, 1) for w, own in pairs])

    @cached_property
    def mapped(self) -> Tensor:
        """The examples on the map, with a 1. Unit length keeps a few odd ones from ruling a fit."""
        return with_one(normalize(self.projected))

    @cached_property
    def scatter(self) -> Tensor:
        """The mean product of the `mapped` examples, with zeros for the intercept."""
        mapped = pad(self.mapped[:, :-1], (0, 1))
        return mapped.T @ mapped / len(mapped)

    @property
    def _widths(self) -> list[int]:
        return [own.shape[0] * own.shape[1] for own in self.maps]

    @property
    def _directions(self) -> list[int]:
        return [own.shape[0] * own.shape[2] for own in self.maps]


def _factors(parts: int, shares: Tensor) -> Tensor:
    if parts == 1:
        return shares.sqrt()
    whole, centre = shares[:1] / (parts - 1), shares[1:]
    return (parts * torch.cat([whole.expand(parts - 1), centre])).sqrt()


def _by_part(rows: Tensor, parts: int) -> Tensor:
    return rows.unflatten(1, (parts, -1)).transpose(0, 1)


def _spectral_maps(
    plain: Tensor, viewed: Tensor, ridge: float, power: float, directions: int
) -> Tensor:
    """Returns each part's map, without its constant: [parts, width, directions]."""
    alike, unlike = with_one((plain + viewed) / 2), pad((plain - viewed) / 2, (0, 1))
    alike, unlike = (rows.mT @ rows / rows.shape[1] for rows in (alike, unlike))
    values, vectors = spectral_optimum(alike + unlike, alike - unlike, ridge)
    kept = slice(1, 1 + directions)
    relative = values[:, kept] / values[:, 1:2].clamp(min=1e-12)
    return vectors[:, :-1, kept] * relative[:, None] ** power


def _map_of_words(centred: Tensor, directions: int) -> Tensor:
    """Returns what `_spectral_maps` makes of one part without views: [width, directions].

    Words have far more columns than a site has texts, so it is solved in the span of the texts.
    """
    rows = centred[:: 1 + len(centred) // (MOST_TEXTS + 1)]
    variances, mixes = torch.linalg.eigh(rows @ rows.T / len(rows))
    ridge = RIDGE_WITHOUT_VIEWS * variances.sum().clamp(min=LEAST_VARIANCE)
    variances, mixes = variances.flip(0)[:directions].clamp(min=0), mixes.flip(1)[:, :directions]
    values = variances / (variances + ridge)
    kept = (values / values[0].clamp(min=1e-12)) ** POWER_WITHOUT_VIEWS
    return normalize(rows.T @ mixes, dim=0, eps=1e-6) * kept / (variances + ridge).sqrt()
