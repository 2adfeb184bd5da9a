"""Telling parts that are unlike the good ones."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from fedkin.metrics.anomalies import THRESHOLD, AnomalyMetrics
from fedkin.metrics.base import Metrics
from fedkin.tasks.base import Array, Naming, Task, rounded


class Anomaly(Task):
    """A target is 0 for the normal class and 1 for any other, which is only ever scored.

    The one output is a score, on a scale where above 1 is an anomaly.
    """

    name = "anomaly"
    description = "anomalies"
    strata = ("normal", "anomaly")
    needs_labels = False
    needs_images = True
    reads_names = True
    answer_columns: ClassVar = {"score": (1,)}

    def targets_of(self, labels: Sequence[str | None], naming: Naming) -> tuple[list[str], Array]:
        codes = {name: float(not naming.is_normal(name)) for name in set(labels) if name}
        targets = np.array([codes[name] if name else np.nan for name in labels], dtype=np.float64)
        return list(self.strata), targets

    def stratum_of(self, targets: Array) -> Array:
        return (targets == 1).astype(int)

    def metrics(self, classes: Sequence[str]) -> Metrics:
        return AnomalyMetrics()

    def uncertainty(self, outputs: Tensor) -> Tensor:
        """Favours the strangest: each is a defect to score on, or a good part that is new."""
        ranks = 1 + outputs[:, 0].argsort(stable=True).argsort()
        return (ranks / len(ranks)) ** 4

    def doubts(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """A score is doubtful from the square root of 2 times beyond the threshold."""
        odds = (outputs[:, 0].clamp(min=0) / THRESHOLD) ** 4
        return (odds / (1 + odds) - targets).abs()

    def answers(self, outputs: Tensor, classes: Sequence[str]) -> dict[str, list[Any]]:
        scores = rounded(outputs[:, 0])
        return {"label": [classes[score > THRESHOLD] for score in scores], "score": scores}

    def of_group(self, outputs: Tensor) -> Tensor:
        """A part is as strange as its strangest image."""
        return outputs.amax(0)

    def target_of_group(self, targets: Tensor) -> Tensor | None:
        return targets.amax(0)
