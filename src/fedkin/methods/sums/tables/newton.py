"""Newton's method for a linear model at one site."""

from typing import NamedTuple

import numpy as np

from fedkin.tasks.base import Array, Expansion, Task

MOST_STEPS = 60


class OwnFit(NamedTuple):
    coefficients: Array
    """[terms, scores]."""
    expansion: Expansion
    """The loss there, without the penalty."""


def hessian(expansion: Expansion, design: Array) -> Array:
    """Returns the loss's Hessian in the coefficients, which are flattened from [terms, scores]."""
    (examples, width), terms = expansion.gradient.shape, design.shape[1]
    blocks = np.empty((terms, width, terms, width))
    for score in range(width):
        directions = np.zeros((examples, width, terms))
        directions[:, score] = design
        product = expansion.hessian_times(directions).reshape(examples, width * terms)
        blocks[:, score] = (design.T @ product).reshape(terms, width, terms).swapaxes(1, 2)
    return blocks.reshape(terms * width, terms * width)


def ridge_fit(task: Task, design: Array, targets: Array, offset: Array, penalty: float) -> OwnFit:
    """Minimises the loss at ``offset + design @ b``, plus ``penalty |b|^2 / 2``."""
    coefficients = np.zeros((design.shape[1], offset.shape[1]))
    ridge = penalty * np.eye(coefficients.size)
    step, least = coefficients, np.inf
    for _ in range(MOST_STEPS):
        expansion = task.expand(offset + design @ coefficients, targets)
        objective = expansion.loss + penalty * np.square(coefficients).sum() / 2
        if objective > least:  # the step went too far
            step = step / 2
            coefficients = coefficients + step
            continue
        least = objective
        gradient = (design.T @ expansion.gradient + penalty * coefficients).ravel()
        step = np.linalg.solve(hessian(expansion, design) + ridge, gradient)
        if step @ gradient <= 1e-11 * objective:
            break
        step = step.reshape(coefficients.shape)
        coefficients = coefficients - step
    return OwnFit(coefficients, expansion)
