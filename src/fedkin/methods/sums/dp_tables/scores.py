"""The shared model's pooled scores, which are the only ones that the server learns."""

from typing import Any

import numpy as np
from scipy.special import log_softmax

from fedkin.core import Values
from fedkin.methods.sums.dp_tables import greedy, linear, shared
from fedkin.methods.sums.dp_tables.records import Budget, Records, finite, noised
from fedkin.methods.sums.tables.base import Model
from fedkin.tasks.base import Array

PORTIONS = 15
LARGEST_LOG_LOSS = 4.0
LARGEST_ERROR = 4.0
"""In deviations of the linear model's errors."""


@noised(2**0.5, shared_losses=lambda method: (2,))
def losses(method: Any, own: Records, **model: Array) -> Array:
    """Releases the means of two losses from 0 to 1, with each record's own pull taken out.

    They are a wrong answer and the log loss, or else the size of the error and its square. Of
    several labels, they are the share that is known and the log loss, over the number of labels.
    """
    weights, apart = np.full(len(own.shares), 1 / model["rows"]), np.arange(len(own.shares))
    pull = linear.pull(own, model, weights, apart) + greedy.pull(own, model, weights, apart)
    scores = finite(shared.own_scores(own, model) - pull)
    if own.task.is_multilabel:
        is_known = ~np.isnan(own.targets)
        log_loss = np.where(is_known, np.logaddexp(0, scores) - own.targets * scores, 0)
        terms = [is_known.mean(1), log_loss.mean(1) / LARGEST_LOG_LOSS]
    elif own.task.has_classes:
        logits = np.hstack([-scores, scores]) / 2 if scores.shape[1] == 1 else scores
        is_true = own.targets[:, None] == np.arange(logits.shape[1])
        log_loss = -np.where(is_true, log_softmax(logits, 1), -np.inf).max(1)
        terms = [logits.argmax(1) != own.targets, log_loss / LARGEST_LOG_LOSS]
    else:
        errors = shared.residuals(own, scores, model["target"])[:, 0] / model["deviation"]
        terms = [np.abs(errors) / LARGEST_ERROR, np.square(errors / LARGEST_ERROR)]
    return finite(np.array(terms)).clip(0, 1) @ own.shares


def measured(budget: Budget, model: Model) -> Values:
    """Returns the scores, and under "noise" the deviation of each. A number's sets its interval."""
    means, noise = budget.mean(losses, budget.left, **model)
    first, second = means.clip(0, 1).tolist()
    if budget.method.task.is_multilabel:
        unit = LARGEST_LOG_LOSS / max(first, noise, 1e-12)
        return {"log_loss": unit * second, "noise": {"log_loss": unit * noise}}
    if budget.method.task.has_classes:
        scores = {"accuracy": 100 * (1 - first), "log_loss": LARGEST_LOG_LOSS * second}
        return scores | {"noise": {"accuracy": 100 * noise, "log_loss": LARGEST_LOG_LOSS * noise}}
    root, largest = max(second, noise, 1e-12) ** 0.5, LARGEST_ERROR * float(model["deviation"])
    if noise < second / 4:
        model["deviation"] = np.array(largest * root)
    unit = largest * float(model["target"][1])
    scores = {"rmse": unit * root, "mae": unit * first}
    return scores | {"noise": {"rmse": unit * noise / (2 * root), "mae": unit * noise}}
