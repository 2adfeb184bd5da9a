"""One site's logistic regression, drawn toward a shared head that may be worth much or nothing."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, one_hot

PENALTIES = (100.0, 3.0, 0.3, 0.03)
"""The weights of the change's squared norm to choose from, against the sum of the losses."""
ENOUGH_HELD_OUT, STEPS = 300, 30


class OwnFit(NamedTuple):
    head: Tensor
    held_out: Tensor
    """Each example's logits from a fit without it, or NaN."""


def fit_by_folds(shared: Tensor, features: Tensor, labels: Tensor, folds: Tensor) -> OwnFit:
    """Fits with the penalty that does best on folds. Each row of features ends with a 1."""
    folds = folds.to(labels.device)
    logits = features.new_full((len(PENALTIES), len(labels), shared.shape[1]), math.nan)
    is_scored = torch.zeros_like(folds, dtype=torch.bool)
    for fold in folds.unique():
        held = folds == fold
        if held.all() or is_scored.sum() >= ENOUGH_HELD_OUT:
            break
        is_scored |= held
        for at, penalty in enumerate(PENALTIES):
            logits[at, held] = features[held] @ fit(shared, features[~held], labels[~held], penalty)
    losses = [cross_entropy(own[is_scored], labels[is_scored], reduction="sum") for own in logits]
    best = int(torch.stack(losses).argmin())
    return OwnFit(fit(shared, features, labels, PENALTIES[best]), logits[best])


def fit(shared: Tensor, features: Tensor, labels: Tensor, penalty: float) -> Tensor:
    """Returns ``trust * shared + change``, which minimises the loss and a pull toward ``shared``.

    The trust and the intercept are always free to move, since a few labels settle them.
    """
    trust, change = shared.new_ones(1), shared.new_zeros(shared.shape)
    optimizer = torch.optim.LBFGS([trust, change], max_iter=STEPS, line_search_fn="strong_wolfe")
    shared_logits, targets = features @ shared, one_hot(labels, shared.shape[1])
    penalties = shared.new_full((len(shared), 1), penalty)
    penalties[-1] = 1

    def mean_loss() -> Tensor:
        log_chances = (trust * shared_logits + thin_product(features, change)).log_softmax(1)
        residuals = log_chances.exp() - targets
        trust.grad = ((residuals * shared_logits).sum() + trust - 1) / len(labels)
        change.grad = (thin_product(features.T, residuals) + penalties * change) / len(labels)
        pull = (penalties * change.square()).sum() + (trust[0] - 1).square()
        return (pull / 2 - (log_chances * targets).sum()) / len(labels)

    optimizer.step(mean_loss)
    return trust * shared + change


def thin_product(matrix: Tensor, thin: Tensor) -> Tensor:
    """Returns ``matrix @ thin``. With few columns, some CPUs do the transpose far faster."""
    return (thin.T @ matrix.T).T.contiguous()
