"""Predicting one of some classes."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from fedkin.metrics.base import Metrics
from fedkin.metrics.classes import ClassMetrics
from fedkin.tasks.base import Array, Expansion, Task, doubts_by_chance


class Classification(Task):
    """The target is a class's index, and the loss is cross-entropy. The outputs are logits."""

    name = "classes"
    description = "a class"
    ratio = "odds ratio"
    has_classes = True
    names_classes = True
    reads_names = True

    def metrics(self, classes: Sequence[str]) -> Metrics:
        return ClassMetrics(tuple(classes))

    def width(self, classes: int) -> int:
        return 1 if classes == 2 else classes

    def expand(self, scores: Array, targets: Array) -> Expansion:
        width = scores.shape[1]
        if width == 1:  # the log odds of the second class
            normalizer = np.logaddexp(0, scores)
            is_true = targets[:, None] == 1
        else:
            largest = scores.max(1, keepdims=True)
            normalizer = largest + np.log(np.exp(scores - largest).sum(1, keepdims=True))
            is_true = targets[:, None] == np.arange(width)
        chances = np.exp(scores - normalizer)

        def hessian_times(directions: Array) -> Array:
            weighted = chances[..., None] * directions
            return weighted - chances[..., None] * weighted.sum(1, keepdims=True)

        loss = normalizer.sum() - scores[is_true].sum()
        return Expansion(loss, chances - is_true, chances * (1 - chances), hessian_times, chances)

    def outputs(self, scores: Tensor, deviation: Tensor) -> Tensor:
        return torch.cat([-scores, scores], 1) / 2 if scores.shape[1] == 1 else scores

    def uncertainty(self, outputs: Tensor) -> Tensor:
        """One minus the margin between the two likeliest classes."""
        first, second = pad(outputs.softmax(1), (0, 1)).topk(2).values.T
        return 1 - (first - second)

    def doubts(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return doubts_by_chance(outputs.softmax(1)).gather(1, targets[:, None])[:, 0]

    def answers(self, outputs: Tensor, classes: Sequence[str]) -> dict[str, list[Any]]:
        return {"label": [classes[label] for label in outputs.argmax(1).tolist()]}

    def of_group(self, outputs: Tensor) -> Tensor:
        """The logarithm of the mean probability."""
        return outputs.log_softmax(1).logsumexp(0) - math.log(len(outputs))
