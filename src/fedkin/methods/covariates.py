"""How far a site's covariates should move its model's held-out scores s.

A candidate gives s + d (s - mean s) + b + x B for the centred covariates x. It minimises the task's
own loss plus a ridge penalty, which is either the same for all columns, or lighter on those that
a first fit found to matter, as in Zou's (2006) adaptive weights. The result is the mean of all
candidates and of no change, each weighted by its cross-validated likelihood.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import scipy

from fedkin.tasks.base import Array, Task

PENALTIES = {32.0: 0.25, 8.0: 0.5, 2.0: 0.18, 0.4: 0.06, 0.04: 0.01}
"""Each with its prior probability. A few labels often favour a light one by chance."""
PILOT = 2.0
"""The penalty of the fit that says which columns matter."""
ON_THE_SCORES = 16.0
"""That on d, unless the columns' is under 1."""
ON_THE_PRIOR = 0.1
USELESS = 0.5
"""The prior probability that no column helps."""
MOST_DOUBT = 0.25
"""While no change is more probable than this, nothing changes: a slight one only adds noise."""
TEMPERING = 1.4
"""Losses are divided by this, since folds share their training labels and are not independent."""
TOLERANCE = {"ftol": 1e-10, "gtol": 1e-4, "maxiter": 200}


class Fit(NamedTuple):
    """Corrected scores are ``kept * scores + features @ effects + shift``."""

    kept: Array
    effects: Array
    shift: Array

    def of(self, scores: Array, features: Array) -> Array:
        return self.kept * scores + features @ self.effects + self.shift


@dataclass(frozen=True)
class _Examples:
    task: Task
    targets: Array
    offset: Array
    scores: Array
    """Centred, as is the design but for its first column of ones."""
    design: Array
    worth: float
    """What one example counts for, if several belong together."""

    def only(self, rows: Array) -> "_Examples":
        names = ("targets", "offset", "scores", "design")
        return replace(self, **{name: getattr(self, name)[rows] for name in names})

    def at(self, slopes: Array) -> Array:
        """``slopes`` are d, and then b and B row by row."""
        effects = slopes[1:].reshape(self.design.shape[1], -1)
        return self.offset + slopes[0] * self.scores + self.design @ effects

    def loss(self, slopes: Array) -> float:
        return self.task.expand(self.at(slopes), self.targets).loss

    def fitted(self, of_scores: float, of_design: Array, start: Array | None = None) -> Array:
        """Returns the most probable slopes, given the variances of their normal priors."""
        width = self.scores.shape[1]
        deviations = np.sqrt(np.append(of_scores, of_design.repeat(width)))
        start = np.zeros(len(deviations)) if start is None else start
        curvature = self.worth * self.task.expand(self.at(start), self.targets).curvature
        diagonal = np.append((curvature * self.scores**2).sum(), (self.design**2).T @ curvature)
        # The search runs in steps of about one posterior deviation, in which it is quick.
        shrunk = (1 + diagonal * deviations**2) ** -0.5
        unit = shrunk * deviations

        def objective(steps: Array) -> tuple[float, Array]:
            found = self.task.expand(self.at(unit * steps), self.targets)
            slope = np.append((found.gradient * self.scores).sum(), self.design.T @ found.gradient)
            penalty = np.square(shrunk * steps).sum() / 2
            return self.worth * found.loss + penalty, self.worth * unit * slope + shrunk**2 * steps

        steps = np.divide(start, unit, out=np.zeros(len(unit)), where=unit > 0)
        found = scipy.optimize.minimize(
            objective, steps, jac=True, method="L-BFGS-B", options=TOLERANCE
        )
        return unit * found.x

    def candidates(self, spans: Sequence[range]) -> Array:
        """Returns the slopes of each. The first has no column."""
        even = np.ones(self.design.shape[1])
        found = [self.fitted(1 / ON_THE_SCORES, 0 * even)]
        for shares in (even, self._relevance(spans))[: len(spans)]:
            slopes = found[0]
            for penalty in PENALTIES:
                of_scores = 1 / (ON_THE_SCORES * min(1, penalty))
                found.append(slopes := self.fitted(of_scores, shares / penalty, slopes))
        return np.array(found)

    def _relevance(self, spans: Sequence[range]) -> Array:
        """Returns each term's share of the prior variance, which is 1 for the strongest column."""
        shares = np.ones(self.design.shape[1])
        effects = self.fitted(1 / ON_THE_SCORES, shares / PILOT)[1:].reshape(len(shares), -1)
        terms = [slice(1 + span.start, 1 + span.stop) for span in spans]
        sizes = np.array([np.square(self.design[:, own] @ effects[own]).sum() for own in terms])
        for own, size in zip(terms, sizes / (sizes.max() or 1), strict=True):
            shares[own] = size**2
        return shares


def fits(
    task: Task,
    scores: Array,
    features: Array,
    targets: Array,
    folds: Array,
    spans: Sequence[range],
    worth: float = 1.0,
) -> dict[int | None, Fit]:
    """Returns the fit without each fold, and under None that to all examples.

    Args:
        spans: The features of each column.
        worth: The number of groups over that of the examples.
    """
    width, centre, means = scores.shape[1], scores.mean(0), features.mean(0)
    design = np.column_stack([np.ones(len(scores)), features - means])
    # Scores may hold another prior than the labels' own, on purpose. So the intercepts that would
    # undo that serve in fitting, and are then left out. A number has no such prior.
    plain = _Examples(task, targets, scores, scores - centre, design[:, :1], worth)
    intercepts = plain.fitted(0, np.array([1 / ON_THE_PRIOR]))[1:]
    examples = replace(plain, offset=scores + intercepts, design=design)

    slopes: dict[int | None, Array] = {None: examples.candidates(spans)}
    losses, sizes = {}, {}
    for fold in np.unique(folds).tolist():
        slopes[fold] = examples.only(folds != fold).candidates(spans)
        held = examples.only(folds == fold)
        losses[fold], sizes[fold] = np.array(list(map(held.loss, slopes[fold]))), len(held.targets)

    def mean(without: int | None) -> Fit:
        loss = np.sum([own for fold, own in losses.items() if fold != without], 0)
        if task.has_unit:  # the errors' deviation is not known, so each candidate gets its own
            loss = (len(folds) - sizes.get(without, 0)) / 2 * np.log(loss + 1e-12)
        helping = np.resize(list(PENALTIES.values()), len(loss) - 1)
        prior = np.append(USELESS, (1 - USELESS) * helping / helping.sum())
        weights = scipy.special.softmax(np.log(prior) - worth * loss / TEMPERING)
        if weights[0] > MOST_DOUBT:
            weights = np.eye(len(weights))[0]
        # The first only shows what the others would gain without any column. It changes nothing.
        found = weights[1:] @ slopes[without][1:]
        change, effects = max(found[0], -1), found[1:].reshape(-1, width)
        shift = effects[0] - change * centre - means @ effects[1:]
        if task.has_unit:
            shift += (1 - weights[0]) * intercepts
        return Fit(np.full(width, 1 + change), effects[1:], shift)

    return {without: mean(without) for without in slopes}
