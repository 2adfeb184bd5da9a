"""Ridge regression on one-hot labels, from sums, and a site's two corrections to such a head.

Every row of features ends with a 1, so the last row of a head is its intercept.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from fedkin.methods import priors
from fedkin.methods.sums.heads.base import Labeled

INTERCEPT_PENALTY = 0.1
"""The share of the penalty that the intercept gets: just enough to keep the equations solvable."""
OWN_WEIGHT = 2.0
"""How often a site's labels count in a correction."""
SELF_TRAINING_STEPS = 3
SHARPENING = 2.5
"""A guess is a softmax of the calibrated logits times this."""
TRUST_IN_MIX = 0.7
"""The power to which the estimated mix of classes is raised, as the prior of a guess."""
UNLABELED_WORTH = 30.0
"""The labels that all the unlabeled examples of one class count for, at most."""
UNLABELED_FOR_HALF = 5.0
"""The unlabeled examples of a class that reach half of that."""


def sums(features: Tensor, targets: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Returns X'WX and X'WY, which add over sites. Any leading axes of X are kept."""
    weighted = features.mT * weights
    return weighted @ features, weighted @ targets


def triangle(products: Tensor) -> Tensor:
    """Returns the upper triangle, row by row, which is all that has to travel."""
    return products[torch.ones_like(products, dtype=torch.bool).triu()]


def symmetric(upper: Tensor, side: int) -> Tensor:
    """Returns the products that have that `triangle`."""
    blank = upper.new_zeros(side, side)
    filled = blank.masked_scatter(torch.ones_like(blank, dtype=torch.bool).triu(), upper)
    return filled + filled.triu(1).T


def penalties(products: Tensor, penalty: float) -> Tensor:
    """Returns the penalty of each row of a head."""
    by_row = products.new_full(products.shape[-1:], penalty)
    by_row[-1] *= INTERCEPT_PENALTY
    return by_row


def solve(products: Tensor, cross: Tensor, penalty: float) -> Tensor:
    """Returns the head with the least weighted squared error and penalty."""
    head: Tensor = torch.linalg.solve(products + penalties(products, penalty).diag(), cross)
    return head


def fit(features: Tensor, targets: Tensor, weights: Tensor, penalty: float) -> Tensor:
    """Returns what `solve` makes of the `sums`, by the dual equations if they are fewer."""
    if len(features) >= features.shape[1]:
        return solve(*sums(features, targets, weights), penalty)
    spread = features / penalties(features, penalty)
    equations = weights[:, None] * (spread @ features.T) + torch.eye(len(features)).to(features)
    head: Tensor = spread.T @ torch.linalg.solve(equations, weights[:, None] * targets)
    return head


def without_each(
    products: Tensor, cross: Tensor, penalty: float, folds: Sequence[tuple[Tensor, Tensor, Tensor]]
) -> list[Tensor]:
    """Returns what `solve` makes of the sums less each fold's features, targets and weights.

    Few examples come out of one factorisation, by the Woodbury identity, in their own span.
    """
    if sum(len(features) for features, _, _ in folds) >= len(products):
        taken = (sums(*fold) for fold in folds)
        return [solve(products - own[0], cross - own[1], penalty) for own in taken]
    columns = [cross, *(features.T for features, _, _ in folds)]
    solved = solve(products, torch.cat(columns, 1), penalty)
    head, *spreads = solved.split([each.shape[1] for each in columns], 1)
    heads = []
    for (features, targets, weights), spread in zip(folds, spreads, strict=True):
        equations = (1 / weights).diag() - features @ spread
        heads.append(head + spread @ torch.linalg.solve(equations, features @ head - targets))
    return heads


def centred(targets: Tensor) -> Tensor:
    """Makes each row add up to 0."""
    return targets - targets.mean(-1, keepdim=True)


def unexplained(head: Tensor, own: Labeled) -> Tensor:
    """Returns what a correction is fitted to.

    It only moves score among the classes that the site has labeled. Those labels say nothing of
    the other classes, which would otherwise all be pushed down.
    """
    is_labeled = own.targets.any(0)
    residuals = own.targets - own.features @ head
    residuals[:, is_labeled] = centred(residuals[:, is_labeled])
    residuals[:, ~is_labeled] = 0
    return residuals


def own_correction(head: Tensor, own: Labeled, rows: Tensor, penalty: float) -> Tensor:
    """Fits what the head leaves unexplained of a site's labels, by a change to some ``rows``."""
    residuals = unexplained(head, own)
    return solve(*sums(own.features[:, rows], residuals, OWN_WEIGHT * own.weights), penalty)


def self_training(
    head: Tensor,
    own: Labeled,
    unlabeled: Tensor,
    rows: Tensor,
    penalty: float,
    scale: Tensor,
    sharpening: float = SHARPENING,
) -> Tensor:
    """Fits a change to some ``rows``, to the site's labels and the head's guesses for the rest.

    The guesses are renewed at each step. They allow for the site's mix of classes, so that a rare
    class is not handed the common one's examples. Every class then gets about the same total
    weight, so that a common class cannot swallow a rare one, and an absent one gets almost none.

    Args:
        scale: What turns the head's scores into calibrated logits.
    """
    residuals = centred(own.targets) - own.features @ head
    products, cross = sums(own.features[:, rows], residuals, OWN_WEIGHT * own.weights)
    scores, features = unlabeled @ head, unlabeled[:, rows]
    correction = torch.zeros_like(cross)
    for _ in range(SELF_TRAINING_STEPS):
        logits = scale * (scores + features @ correction)
        mix = priors.class_mix(own.targets.sum(0), logits)
        guesses = (sharpening * (logits + TRUST_IN_MIX * mix.log())).softmax(1)
        guesses = guesses * UNLABELED_WORTH / (guesses.sum(0) + UNLABELED_FOR_HALF)
        weights = guesses.sum(1)
        guessed = sums(features, centred(guesses / weights[:, None]) - scores, weights)
        correction = solve(products + guessed[0], cross + guessed[1], penalty)
    return correction
