"""A linear probe of a site's examples, which answers for each as if it had no label."""

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor

from fedkin.core import Key
from fedkin.tasks.base import Array, Task

MOST_FEATURES = 512
PENALTIES = torch.logspace(-2, 3, 11, dtype=torch.float64)
"""For points whose mean squared length is 1."""


def left_out_outputs(points: Tensor, targets: Tensor, task: Task, width: int) -> Tensor:
    """Returns a task's outputs for each example, from a fit to the other examples' targets.

    A ridge is fitted to the descent of the task's loss from scores of 0, which for classes is their
    indicators. Its values then get the one slope and the intercepts that minimise that loss.
    """
    centre, unit = (targets.mean(), targets.std(correction=0)) if task.has_unit else (0, 1)
    truth = ((targets - centre) / unit).nan_to_num(0).numpy() if task.has_unit else targets.numpy()
    descent = -task.expand(np.zeros((len(truth), width)), truth).gradient
    values = left_out_ridge(points, torch.from_numpy(descent - descent.mean(0))).numpy()

    def loss(parameters: Array) -> tuple[float, Array]:
        at = task.expand(parameters[0] * values + parameters[1:], truth)
        gradient = np.r_[(at.gradient * values).sum(), at.gradient.sum(0)]
        # A weak prior keeps the slope finite where the classes do not overlap.
        return at.loss + parameters @ parameters / 200, gradient + parameters / 100

    bounds = [(0, None)] + [(None, None)] * width
    fitted = minimize(loss, np.zeros(1 + width), jac=True, bounds=bounds).x
    scores = centre + unit * torch.from_numpy(fitted[0] * values + fitted[1:])
    errors = scores[:, 0] - targets if task.has_unit else scores.new_zeros(1)
    return task.outputs(scores, errors.square().mean().sqrt())


def left_out_ridge(points: Tensor, targets: Tensor) -> Tensor:
    """Returns a ridge's leave-one-out values, in closed form, at their best penalty."""
    if points.shape[1] > MOST_FEATURES:
        mixing = Key("probe").generator().standard_normal((points.shape[1], MOST_FEATURES))
        points = points.float() @ torch.from_numpy(mixing).float()
    points = points.double() - points.double().mean(0)
    points /= points.square().sum(1).mean().sqrt().clamp(min=1e-12)
    spectrum, directions = torch.linalg.eigh(points.T @ points)
    rotated = points @ directions
    squares, cross = rotated.square(), rotated.T @ targets

    def errors(penalty: Tensor) -> Tensor:
        inverse = 1 / (spectrum + penalty)
        fitted = rotated @ (inverse[:, None] * cross)
        leverage = squares @ inverse + 1 / len(points)  # the intercept's part is the second
        return (targets - fitted) / (1 - leverage[:, None]).clamp(min=1e-12)

    return targets - min(map(errors, PENALTIES), key=lambda own: float(own.square().sum()))
