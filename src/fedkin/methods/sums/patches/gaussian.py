"""A Gaussian of good patches, and the distances from it that are a model's heat map and score."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import normalize

from fedkin.models.patches import PatchHead, Span

AT_ONCE = 16  # images
LEAST_VARIANCE = 1e-4
"""Of a patch of length 1. Much less would be lost in the rounding of the products."""
WITHIN_PLACES = 0.01
"""The least share of the variance that is left to the places, for images that are all copies."""


class Distances(PatchHead):
    """Scores a patch by its Mahalanobis distance, and an image by the mean of its worst patches.

    Args:
        mean: The good patch at each place: [rows, columns, width].
        whitening: [width, width]. It is divided by the threshold, which is thus 1.
    """

    mean: Tensor
    whitening: Tensor

    def __init__(self, mean: Tensor, whitening: Tensor, worst: int, spans: Sequence[Span] = ()):
        super().__init__()
        self.spans, self.worst = spans, worst
        self.register_buffer("mean", mean)
        self.register_buffer("whitening", whitening)

    @property
    def has_map(self) -> bool:
        return bool(self.whitening.any())

    def map(self, grid: Tensor) -> Tensor:
        distances: Tensor = ((normalize(grid, dim=3) - self.mean) @ self.whitening).norm(dim=3)
        return distances

    def outputs(self, grid: Tensor, outputs: Tensor) -> Tensor:
        return self.of_worst(self.map(grid))[:, None]

    def of_worst(self, maps: Tensor) -> Tensor:
        return maps.flatten(1).topk(self.worst).values.mean(1)


@dataclass(frozen=True)
class Gaussian:
    """Patches of length 1 lie around a mean for each place, with one covariance for all places."""

    mean: Tensor
    """[rows, columns, width], on the grids' device."""
    covariance: Tensor
    """In double precision, on the CPU."""
    images: float
    """How many it rests on."""

    @classmethod
    def of(cls, grids: Sequence[Tensor], is_used: Tensor) -> "Gaussian":
        """Fits to the patches that ``is_used`` marks, [images, rows, columns].

        A place's mean is shrunk toward that of all patches, as in a one-way analysis of variance
        with random effects. So aligned parts get a mean for each place, and a texture gets one.
        The means lie nearer to these patches than to new ones, so the covariance is scaled to the
        variance that the analysis predicts. Fits to few and to many images then score alike.
        """
        counts = is_used.sum(0).flatten().cpu().double()
        totals, products = torch.zeros(()).double(), torch.zeros(()).double()
        for chunk, is_own in zip(chunks(grids), is_used.split(AT_ONCE), strict=True):
            patches = (normalize(chunk, dim=3) * is_own[..., None]).flatten(1, 2)
            totals = totals + patches.sum(0).cpu().double()
            products = products + (patches.flatten(0, 1).T @ patches.flatten(0, 1)).cpu().double()

        count, places = float(counts.sum()), int(counts.count_nonzero())
        centre = totals.sum(0) / count
        offsets = totals / counts.clamp(min=1)[:, None] - centre
        squares = float(products.trace() - count * centre.square().sum())
        shares, expected = torch.zeros_like(counts), squares / count
        if count > places > 1:
            between = float(counts @ offsets.square().sum(1))
            noise = max((squares - between) / (count - places), LEAST_VARIANCE)
            signal = max(0, between - (places - 1) * noise) / float(count - counts @ counts / count)
            shares = counts * signal / (counts * signal + noise)
            expected = noise + signal * float((1 - shares).mean())
        mean = centre + offsets * shares[:, None]

        cross = totals.T @ mean
        covariance = (products - cross - cross.T + (counts * mean.T) @ mean) / count
        covariance.diagonal().add_(LEAST_VARIANCE / len(covariance))
        expected = max(expected, WITHIN_PLACES * squares / count, LEAST_VARIANCE)
        covariance *= expected / covariance.trace()
        return cls(mean.view(grids[0].shape).to(grids[0]), covariance, len(grids))

    @classmethod
    def from_moments(cls, moments: Tensor, like: Tensor) -> "Gaussian | None":
        """Takes a sum of `image_moments`, and one grid. Less than half an image is rounding."""
        moments = moments.cpu().double()
        images = 2 * float(moments[-1, -1])
        if images < 0.5:
            return None
        moments = (moments + moments.T) / images
        mean = moments[-1, :-1]
        values, vectors = torch.linalg.eigh(moments[:-1, :-1] - mean.outer(mean))
        values = values.clamp(min=LEAST_VARIANCE / len(values))  # noise can make them negative
        return cls(mean.to(like).expand_as(like), values * vectors @ vectors.T, images)

    def helped_by(self, others: "Gaussian | None", weight: float) -> "Gaussian":
        """Takes the others' covariance as a prior that is worth up to ``weight`` images.

        It is scaled to this one's size, since their parts may vary far more, or less.
        """
        if others is None:
            return self
        weight = min(weight, others.images)
        prior = others.covariance * self.covariance.trace() / others.covariance.trace()
        covariance = self.covariance.lerp(prior, weight / (weight + self.images))
        return replace(self, covariance=covariance, images=self.images + weight)

    def distances(self, ridge: float, worst: int) -> Distances:
        """Returns them in units of the root mean square over the Gaussian's own patches."""
        identity = torch.eye(len(self.covariance)).double()
        added = ridge * self.covariance.trace()
        root = torch.linalg.cholesky(self.covariance + added * identity)
        whitening = torch.linalg.solve_triangular(root, identity, upper=False).T
        usual = math.sqrt(len(identity) - added * whitening.square().sum())
        return Distances(self.mean, (whitening / usual).to(self.mean), worst)


def image_moments(grids: Tensor, weights: Tensor) -> Tensor:
    """Returns the weighted sum over images of the mean of z z' / 2, where z is a patch of length 1
    and then a 1. So an image's term is positive semi-definite, with a trace of at most 1."""
    patches = normalize(grids.where(grids.isfinite(), 0).flatten(1, 2), dim=2)
    rows = torch.nn.functional.pad(patches, (0, 1), value=1.0)
    weighted = rows * weights.to(rows)[:, None, None] / (2 * rows.shape[1])
    return weighted.flatten(0, 1).T @ rows.flatten(0, 1)


def chunks(grids: Sequence[Tensor]) -> Iterator[Tensor]:
    """Stacks a few grids at a time, so that no copy of them all is made."""
    return (torch.stack(list(grids[at : at + AT_ONCE])) for at in range(0, len(grids), AT_ONCE))
