"""Whether a site's labels go with its examples the other way round than the other sites' do.

A *contrast* is the difference between two classes' means, or the covariance with a number. The
others' contrast owes nothing to the site's labels, so its rows can test it.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri, stdtr

from fedkin.tasks.base import Array

LEAST_IN_A_CLASS = 3
MOST_PAIRS = 5
CLEAR, CLEAR_ELSEWHERE, LIKELY = 3.5, 3.0, 1.5
"""In standard errors: of the site's own rows, of the others' totals, and of a mere leaning."""
OPPOSITE = -0.7
"""The correlation between the scores that the two contrasts give the site's rows."""
STRENGTHS = (0.15, 0.35, 0.7)
"""The others' contrast over the site's. It is less where some of the others are on its side."""
MIRRORED = 0.6
"""The difference in the share of events that counts as evidence by itself."""


class Opposition(NamedTuple):
    """This is how a site's contrast stands against the others'."""

    grade: int
    """0 for not opposed, 1 for leaning against, and up to 4 by `STRENGTHS` if that is clear."""
    correlation: float
    """That of the site's labels with the others' scores."""


@dataclass(frozen=True)
class Evidence:
    """This is a site's labeled rows, beside the others' totals of the same terms."""

    terms: Array
    """[rows, terms]."""
    targets: Array
    """Each row's number; or its place in `totals`, or -1."""
    rows_a_unit: float
    """The rows in a group, on average. A group counts as one record."""
    totals: Array
    """The others' sum of the terms in each class, or times their standardised number."""
    counts: Array
    """The records in each of those."""
    noise: float | Array = 0.0
    """The deviation of the noise on each entry of the totals, or on those of each term."""

    def pairs(self) -> list[tuple[int, int]]:
        """Returns the pairs of classes that look most as if they were swapped."""
        known = self._known_classes()
        if len(known) < 2:
            return []
        own = np.array([self.terms[self.targets == each].mean(0) for each in known])
        products = own @ (self.totals[known] / self.counts[known, None]).T
        agreement = np.add.outer(*[products.diagonal()] * 2) - products - products.T
        first, second = np.triu_indices(len(known), 1)
        worst = np.argsort(agreement[first, second], kind="stable")[:MOST_PAIRS]
        return [(int(known[first[at]]), int(known[second[at]])) for at in worst]

    def on_pair(self, first: int, second: int) -> Opposition:
        if not {first, second} <= set(self._known_classes().tolist()):
            return Opposition(0, 0.0)
        rows, counts = np.isin(self.targets, (first, second)), self.counts[[first, second]]
        is_first = self.targets[rows] == first
        weights = np.where(is_first, 1 / is_first.sum(), -1 / (~is_first).sum())
        return self._compared(self.terms[rows], weights, [1, -1] / counts, [first, second])

    def on_number(self) -> Opposition:
        if not self.targets.std() or self.counts[0] < LEAST_IN_A_CLASS:
            return Opposition(0, 0.0)
        weights = (self.targets - self.targets.mean()) / self.targets.std() / len(self.targets)
        return self._compared(self.terms, weights, 1 / self.counts, [0])

    def has_mirrored_events(self) -> bool:
        """Goes by the share of events, since the columns often foretell them only weakly."""
        others = self.counts.clip(min=0)
        rows = min(len(self.targets) / self.rows_a_unit, others.sum())
        if rows < 30 or abs(self.targets.mean() - others[1] / others.sum()) < MIRRORED:
            return False
        return bool(self.on_pair(0, 1).correlation < rows**-0.5)

    def _known_classes(self) -> Array:
        own = np.bincount(self.targets[self.targets >= 0], minlength=len(self.counts))
        return np.flatnonzero(np.minimum(own, self.counts + 0.5) >= LEAST_IN_A_CLASS)

    def _compared(self, terms: Array, weights: Array, factors: Array, at: list[int]) -> Opposition:
        """The site's contrast is by ``weights``, and the others' is by ``factors``."""
        terms, units = terms - terms.mean(0), len(terms) / self.rows_a_unit
        own, others = weights @ terms, factors @ self.totals[at]
        by_own, by_others = terms @ own, terms @ others
        if units < 2 * LEAST_IN_A_CLASS or not (by_own.std() and by_others.std()):
            return Opposition(0, 0.0)
        r = float(np.corrcoef(by_others, weights)[0, 1])
        here = -ndtri(stdtr(units - 2, r * np.sqrt((units - 2) / max(1 - r**2, 1e-12))))

        # The site's own scatter stands in for that of the others' rows.
        left = terms - np.outer(weights, own) / (weights @ weights)
        variance = (left @ own).var() * self.rows_a_unit * np.abs(factors).sum()
        variance += np.square(self.noise * own).sum() * (factors @ factors)
        elsewhere = -(own @ others) / np.sqrt(variance + 1e-30)
        if min(here, elsewhere) < LIKELY:
            return Opposition(0, r)

        by_chance = left.var(0).sum() * (weights @ weights) * self.rows_a_unit
        ratio = -(own @ others) / max(own @ own - by_chance, own @ own / 4)
        is_opposite = np.corrcoef(by_own, by_others)[0, 1] < OPPOSITE
        is_clear = is_opposite and here > CLEAR and elsewhere > CLEAR_ELSEWHERE
        return Opposition(1 + int(np.searchsorted(STRENGTHS, ratio)) if is_clear else 1, r)
