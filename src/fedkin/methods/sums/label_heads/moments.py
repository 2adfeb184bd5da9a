"""A ridge head for each label from summed moments, where sites differ in what they recorded."""

from typing import NamedTuple

import torch
from torch import Tensor

from fedkin.methods.sums.heads.base import with_one
from fedkin.methods.sums.heads.class_means import SITE_VARIANCE
from fedkin.methods.sums.label_heads.offers import with_intercepts
from fedkin.methods.sums.label_heads.site_fit import USUAL_SLOPE


class Moments(NamedTuple):
    """Sums over the examples at which some labels are known. They add over sites.

    Let x be a term with a 1 appended, and y its labels.
    """

    products: Tensor
    """Of x x', `within_site`."""
    cross: Tensor
    """Of x y', `within_site`."""
    total: Tensor
    """Of x."""
    positives: Tensor
    """Of y."""

    @classmethod
    def of(cls, terms: Tensor, targets: Tensor) -> "Moments":
        """Returns one site's."""
        x, y = within_site(with_one(terms)), within_site(targets)
        return cls(x.T @ x, x.T @ y, with_one(terms).sum(0), targets.sum(0))

    @property
    def examples(self) -> int:
        return round(float(self.total[-1]))

    @property
    def rates(self) -> Tensor:
        return self.positives.round() / max(1, self.examples)

    def standardised(self, weights: Tensor) -> Tensor:
        """Turns weights that predict a 1 or a 0 into those of an `Offer`."""
        variances = self.rates * (1 - self.rates)
        return (weights / variances).where(variances > 0, 0)

    def ridge(self, penalty: float) -> Tensor:
        """Returns the `standardised` weights. The penalty is for terms of variance 1."""
        scatter = self._centred(self.products[:, :-1])
        added = penalty * (scatter.trace() / max(1, self.examples)).clamp(min=1e-4)
        equations = scatter + added * torch.eye(len(scatter)).to(scatter)
        return self.standardised(torch.linalg.solve(equations, self._centred(self.cross)))

    def head(self, penalty: float) -> Tensor:
        """Returns the head that gives log odds at a site that has no labels."""
        weights, examples = USUAL_SLOPE * self.ridge(penalty), max(1, self.examples)
        variances = (weights * (self._centred(self.products[:, :-1]) @ weights)).sum(0) / examples
        return with_intercepts(weights, self.total[:-1] / examples, variances, self.rates)

    def _centred(self, sums: Tensor) -> Tensor:
        """Solves for the intercept, which is not penalised, and leaves the other equations."""
        ones = self.products[-1]
        return sums[:-1] - ones[:-1].outer(sums[-1]) / ones[-1].clamp(min=0.5)


def within_site(rows: Tensor) -> Tensor:
    """Takes most of their mean out of one site's rows, and the more, the more rows there are.

    Least squares on such rows gives each site a random intercept (Fuller and Battese, 1973). A
    head then does not learn to know a label by the site at which it is common.
    """
    kept = (1 + SITE_VARIANCE * len(rows)) ** -0.5
    return rows - (1 - kept) * rows.sum(0) / max(1, len(rows))
