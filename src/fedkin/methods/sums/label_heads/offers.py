"""What the other sites' labels offer a site: for each label, some heads and how common it is.

A label's *contrast* is the mean term of the examples that have it, less that of those that lack it.
Every head here is a contrast over a covariance, as in Fisher's discriminant. So its scores are
about log likelihood ratios, however common the label is where they were learnt.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from fedkin.methods.sums.heads import ridge
from fedkin.methods.sums.heads.base import with_one
from fedkin.methods.sums.heads.class_means import SPREAD, is_known
from fedkin.methods.sums.heads.site_space import LEAST_VARIANCE, SiteSpace

SHRINKAGES = (0.01, 0.1)
"""What the site's covariance gains in every direction, as a share of its whole variance."""
CONTRAST_VARIANCE = 0.3
"""That of a true contrast along any direction, as a share of that of the examples."""
RAREST = 1e-4
FEWEST_GUESSED, MOST_GUESSED = 20, 1024
"""The examples that self-training needs, and that it reads."""
GUESSING_SLOPE, GUESSING_PENALTY = 1.4, 1.0


class Offer(NamedTuple):
    """Owes nothing to the site's own labels, and so serves for each of its folds."""

    heads: Tensor
    """On centred terms, of which they may read only the first: [heads, width, labels]."""
    rates: Tensor
    """The share of the others' examples that have each label, or 0 if none has."""

    @classmethod
    def none(cls, labels: int) -> "Offer":
        rates = torch.zeros(labels, dtype=torch.float64)
        return cls(rates.new_zeros(1, 0, labels), rates)

    def self_trained(self, centred: Tensor, widths: Sequence[int]) -> "Offer":
        """Adds, for each head, the ridge of its guesses for the site's examples.

        That moves it toward the directions in which those examples vary, and carries it over to
        the depths that no sum holds, such as the words of the site's own language.

        Args:
            centred: The terms of the site's examples, labeled or not, less their mean.
            widths: Those of their depths, which get equal shares of the variance.
        """
        if len(centred) < FEWEST_GUESSED or not self.heads.numel():
            return self
        rows = centred[:: 1 + len(centred) // (MOST_GUESSED + 1)]
        sizes = torch.stack([own.square().sum(1).mean() for own in rows.split(list(widths), 1)])
        scales = (len(widths) * sizes).clamp(min=LEAST_VARIANCE).rsqrt()
        scales = scales.repeat_interleave(torch.tensor(widths))
        scores = rows[:, : self.heads.shape[1]] @ self.heads
        guesses = (GUESSING_SLOPE * scores + self.rates.logit(RAREST)).sigmoid()
        guesses -= guesses.mean(1, keepdim=True)
        guesses *= scores.std(1, keepdim=True) / guesses.std(1, keepdim=True).clamp(min=1e-12)
        targets, weights = guesses.transpose(0, 1).flatten(1), rows.new_ones(len(rows))
        fitted = ridge.fit(with_one(rows * scales), targets, weights, GUESSING_PENALTY)[:-1]
        trained = (scales[:, None] * fitted).unflatten(1, (len(self.heads), -1)).transpose(0, 1)
        given = pad(self.heads, (0, 0, 0, len(scales) - self.heads.shape[1]))
        return self._replace(heads=torch.cat([given, trained]))


@dataclass(frozen=True)
class Contrasts:
    """Those of some sites' examples. A label that none of them has gets zeros."""

    contrasts: Tensor
    """[width, labels]."""
    positives: Tensor
    """The examples behind each: [labels]."""
    rates: Tensor
    centre: Tensor
    """The mean term: [width]."""
    noise: float = 0.0
    """The deviation of the noise on each value of a total."""

    @classmethod
    def of_totals(cls, totals: Tensor, noise: float, labels_each: float = 1.0) -> "Contrasts":
        """Reads the totals by principal label, of which the first is that of no label.

        A principal label is a random one of a record's labels. So its total is a sample of the
        examples that have the label, and all totals together give the mean of all examples. That
        takes no label to be absent from a record, where it may only be unknown.

        Args:
            labels_each: The mean number of labels of an example that has any.
        """
        totals = totals * is_known(totals, noise)[:, None]
        everyone, counts = totals[:, -1].sum().clamp(min=1), totals[1:, -1]
        centre = totals[:, :-1].sum(0) / everyone
        rates = 1 - (1 - counts / everyone) ** labels_each
        gaps = (totals[1:, :-1] - counts[:, None] * centre).T / counts.clamp(min=1)
        contrasts = gaps / (1 - rates).clamp(min=1 / everyone)
        return cls(contrasts, counts, rates, centre, noise)

    def heads_at(self, space: SiteSpace) -> Tensor:
        """Returns a head for each of `SHRINKAGES`, with the site's covariance for the others'."""
        variances, axes = space.last.principal
        # A lone example, or copies of one, show no variance at all.
        whole = variances.sum() if variances.sum() > LEAST_VARIANCE else self._variance
        # A few examples show only some of the directions. All others get an even share of the rest.
        unseen = whole * SPREAD / (SPREAD + len(space.centred)) / len(self.centre)
        variances = pad(variances, (0, 1))[:, None] + unseen
        shrinkages = whole * variances.new_tensor(SHRINKAGES)[:, None, None]
        factors = self._gains(variances) / (variances + shrinkages)
        along, across = factors[:, :-1], factors[:, -1:]
        return across * self.contrasts + axes.T @ ((along - across) * (axes @ self.contrasts))

    def without_examples(self) -> Tensor:
        """Returns the head that gives log odds at a site that has nothing but these."""
        variance = self._variance / SPREAD
        weights = self._gains(self._variance / len(self.centre)) * self.contrasts / variance
        return with_intercepts(weights, self.centre, variance * weights.square().sum(0), self.rates)

    @property
    def _variance(self) -> Tensor:
        """Terms have unit length, so their mean tells their variance."""
        return (1 - self.centre.square().sum()).clamp(min=1e-3)

    def _gains(self, variances: Tensor) -> Tensor:
        """Returns the Wiener filter that takes chance and noise out of the contrasts."""
        signal = CONTRAST_VARIANCE * variances * self.positives.square()
        doubt = variances * self.positives + self.noise**2
        return signal / (signal + doubt).clamp(min=1e-30)


def with_intercepts(weights: Tensor, centre: Tensor, variances: Tensor, rates: Tensor) -> Tensor:
    """Appends those under which normal scores have ``rates`` as their mean probabilities.

    It rests on the probit approximation (MacKay, 1992).
    """
    log_odds = rates.logit(RAREST) * (1 + math.pi / 8 * variances).sqrt()
    return torch.cat([weights, (log_odds - centre @ weights)[None]])
