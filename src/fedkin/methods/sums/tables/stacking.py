"""Stacking (Wolpert, 1992): the weights with which some models' held-out scores are added."""

from collections.abc import Callable

import numpy as np
import scipy

from fedkin.methods.sums.tables.examples import Examples
from fedkin.tasks.base import Array

STEPS, ROUNDING = 4, 1e-10
Derivatives = Callable[[Array], tuple[Array, Array]]
"""Gives the gradient and the Hessian of each version's loss, at its weights.

Those are [versions, members], or [versions, labels, members], since each label has its own.
"""


def derivatives(
    own: Examples, members: Array, centre: Array, weights: Array, variance: float
) -> tuple[Array, Array]:
    """Returns one site's part of `Derivatives`. A version leaves its fold out here too.

    Args:
        members: The held-out scores minus the ``centre``, [examples, scores, members].
    """
    if weights.ndim == 3:
        each = [
            derivatives(one, members[:, at], centre[at], weights[:, at.start], variance)
            for at, one in own.apart()
        ]
        gradient, hessian = (np.stack(part, 1) for part in zip(*each, strict=True))
        return gradient, hessian
    gradients, hessians = [], []
    for own_weights, rows in zip(weights, own.learnt_by, strict=True):
        at, scores = own.expand(centre + members @ own_weights, rows), members[rows]
        gradients.append(np.tensordot(at.gradient, scores, 2))
        hessians.append(np.tensordot(scores, at.hessian_times(scores), ((0, 1), (0, 1))))
    return np.array(gradients) / variance, np.array(hessians) / variance


def fitted(derivatives: Derivatives, usual: Array, firmness: Array) -> Array:
    """Minimises the loss plus (w - usual)' firmness (w - usual) / 2, over weights of at least 0."""
    weights = usual.copy()
    for _ in range(STEPS):
        gradients, hessians = derivatives(weights)
        for at in np.ndindex(weights.shape[:-1]):
            # Where all members fit without error, the Hessian is huge and of rank one.
            hessian = hessians[at] + ROUNDING * hessians[at].trace() * np.eye(len(firmness))
            # Newton's step under the bound is a problem of non-negative least squares.
            root = np.linalg.cholesky(hessian + firmness)
            pull = hessian @ weights[at] - gradients[at] + firmness @ usual[at]
            weights[at] = scipy.optimize.nnls(root.T, np.linalg.solve(root, pull))[0]
    return weights


def held_out(own: Examples, members: Array, weights: Array) -> Array:
    """Adds up each example's members, by the weights of the version without it."""
    by_score = weights.reshape(own.versions, -1, weights.shape[-1])
    return np.einsum("nsm,nsm->ns", members, by_score[own.left_out_of])
