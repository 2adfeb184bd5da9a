"""Stacking (Wolpert, 1992): the weights with which some models' held-out scores are added."""

from collections.abc import Callable

import numpy as np
import scipy

from fedkin.methods.sums.tables.examples import Examples
from fedkin.tasks.base import Array

STEPS, ROUNDING = 4, 1e-10
Derivatives = Callable[[Array], tuple[Array, Array]]
"""Gives the gradient and the Hessian of each version's loss, at its weights."""


def derivatives(
    own: Examples, members: Array, centre: Array, weights: Array, variance: float
) -> tuple[Array, Array]:
    """Returns one site's part of `Derivatives`. A version leaves its fold out here too.

    Args:
        members: The held-out scores minus the ``centre``, [examples, scores, members].
    """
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
        for version, (gradient, hessian) in enumerate(zip(*derivatives(weights), strict=True)):
            # Where all members fit without error, the Hessian is huge and of rank one.
            hessian = hessian + ROUNDING * hessian.trace() * np.eye(len(hessian))
            # Newton's step under the bound is a problem of non-negative least squares.
            root = np.linalg.cholesky(hessian + firmness)
            pull = hessian @ weights[version] - gradient + firmness @ usual[version]
            weights[version] = scipy.optimize.nnls(root.T, np.linalg.solve(root, pull))[0]
    return weights
