"""Telling parts that are unlike the good ones."""

from collections.abc import Sequence
from typing import Any, ClassVar

from torch import Tensor

from fedkin.metrics.anomalies import THRESHOLD, AnomalyMetrics
from fedkin.metrics.base import Metrics
from fedkin.tasks.base import Array, Task, rounded


class Anomaly(Task):
    """A target is 0 for the normal class and 1 for any other, which is only ever scored.

    The one output is a score, on a scale where above 1 is an anomaly.
    """

    name = "anomaly"
    description = "anomalies"
    strata = ("normal", "anomaly")
    needs_labels = False
    answer_columns: ClassVar = {"score": (1,)}

    def stratum_of(self, targets: Array) -> Array:
        return (targets == 1).astype(int)

    def metrics(self, classes: Sequence[str]) -> Metrics:
        return AnomalyMetrics()

    def uncertainty(self, outputs: Tensor) -> Tensor:
        """Favours the strangest: each is a defect to score on, or a good part that is new."""
        ranks = 1 + outputs[:, 0].argsort(stable=True).argsort()
        return (ranks / len(ranks)) ** 4

    def answers(self, outputs: Tensor, classes: Sequence[str]) -> dict[str, list[Any]]:
        scores = rounded(outputs[:, 0])
        return {"label": [classes[score > THRESHOLD] for score in scores], "score": scores}
