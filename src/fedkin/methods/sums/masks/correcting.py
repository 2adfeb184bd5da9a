"""How a site corrects its logits by what each image's region shows.

Two ridge heads read the region: one its mean patch, and one its peak, which says whether anything
is there. Their weights, and what is kept of the logits, are posterior means given the site's
cross-validated log loss. This runs on the CPU in float64.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from fedkin.methods.sums.heads import ridge
from fedkin.methods.sums.heads.base import class_weights, with_one
from fedkin.methods.sums.heads.mixtures import TEMPERING
from fedkin.methods.sums.masks.regions import corrected

PENALTY = 0.5
SCALES = torch.tensor([0, 1, 2, 4, 6, 8], dtype=torch.float64)
WEIGHTS = torch.cartesian_prod(torch.linspace(0.25, 1, 4, dtype=torch.float64), SCALES, SCALES)
"""Those that are tried: of the logits, and of the two heads' scores."""
UNCORRECTED, DEVIATIONS = torch.tensor([1, 0, 0]), torch.tensor([0.4, 4, 4])
"""The prior of the weights."""


class Correction(NamedTuple):
    """The part of `Regions` that corrects the logits."""

    correction: Tensor
    kept: Tensor
    is_own: Tensor

    def of(self, shown: Tensor, logits: Tensor) -> Tensor:
        return corrected(logits, with_one(shown) @ self.correction, self.kept, self.is_own)


@dataclass(frozen=True)
class Shown:
    """A site's labeled images, each as a head on patches and one on images that never saw it do."""

    regions: Tensor
    """See `described`."""
    logits: Tensor
    """NaN for an image that is in no fold."""
    labels: Tensor
    folds: Tensor
    weighs_classes_alike: bool

    def only(self, rows: Tensor) -> "Shown":
        names = ("regions", "logits", "labels", "folds")
        return replace(self, **{name: getattr(self, name)[rows] for name in names})

    @property
    def counts(self) -> Tensor:
        return self.labels.bincount(minlength=self.logits.shape[1]).to(self.logits)

    def correction(self, prior: Tensor) -> Correction:
        """Fits it. What a stated ``prior`` adds to the logits is kept whole."""
        is_own = (self.counts > 0).to(self.logits)
        log_prior = -((WEIGHTS - UNCORRECTED) / DEVIATIONS).square().sum(1) / 2
        weights = (log_prior - self._losses(is_own, prior) / TEMPERING).softmax(0) @ WEIGHTS
        correction = torch.tensordot(weights[1:], self._heads(), 1)
        correction[-1] += (1 - weights[0]) * prior
        return Correction(correction, weights[0], is_own)

    def _losses(self, is_own: Tensor, prior: Tensor) -> Tensor:
        """Returns the held-out log loss under each of the `WEIGHTS`."""
        losses, counts = WEIGHTS.new_zeros(len(WEIGHTS)), self.counts
        by_class = class_weights(counts) if self.weighs_classes_alike else is_own
        # Uneven weights leave fewer examples' worth of evidence (Kish's effective sample size).
        by_class = by_class * counts.sum() / (counts * by_class.square()).sum()
        for fold in self.folds.unique():
            rest = self.only(self.folds != fold)
            is_known = (rest.counts > 0)[self.labels] & ~self.logits.isnan().any(1)
            held = self.only((self.folds == fold) & is_known)
            if len(held.labels):
                by_region = with_one(held.regions) @ rest._heads()
                scores = torch.cat([held.logits[None] - prior, by_region])
                chances = torch.tensordot(WEIGHTS, scores, 1).where(is_own > 0, -math.inf)
                of_labels = chances.log_softmax(2)[:, torch.arange(len(held.labels)), held.labels]
                losses -= of_labels @ by_class[held.labels]
        return losses

    def _heads(self) -> Tensor:
        """Returns the heads on the mean patch and on the peak: [2, width + 2, classes]."""
        heads = self.regions.new_zeros(2, self.regions.shape[1] + 1, self.logits.shape[1])
        classes, labels = self.labels.unique(return_inverse=True)
        if len(classes) < 2:
            return heads
        targets, weights = ridge.centred(one_hot(labels).to(heads)), class_weights(self.counts)
        for head, columns in zip(heads, (slice(0, -2), slice(-2, -1)), strict=True):
            features = with_one(self.regions)[:, columns]
            centre, spread = features.mean(0), features.var(0, correction=0).sum().sqrt()
            if spread > 1e-6:  # less is rounding
                rows = with_one((features - centre) / spread)
                own = ridge.fit(rows, targets, weights[self.labels], PENALTY)
                head[columns, classes] = own[:-1] / spread
                head[-1, classes] = own[-1] - centre @ own[:-1] / spread
        heads[1] *= _chance_of_differing(self.regions[:, -1], labels)
        return heads


def _chance_of_differing(values: Tensor, labels: Tensor) -> Tensor:
    """Returns the probability that the classes' mean values differ at all, by their BIC."""
    count, sizes = len(values), labels.bincount()
    within = (values - (labels.bincount(values) / sizes)[labels]).square().sum()
    if count == len(sizes):  # one example a class
        return values.new_tensor(0.5)
    ratio = ((values - values.mean()).square().sum() / within).nan_to_num(1)
    return ((count * ratio.log() - (len(sizes) - 1) * math.log(count)) / 2).sigmoid()
