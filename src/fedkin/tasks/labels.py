"""Predicting which of several labels apply to an example."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedkin.metrics.base import Metrics
from fedkin.metrics.labels import LabelMetrics
from fedkin.tasks.base import FLAGS, Array, Expansion, Naming, TargetColumns, Task, doubts_by_chance

NO_LABELS = "(none)"
"""The stratum of the examples to which no label applies. It is the first class, and no output."""
JOINER = "|"


def label_names(classes: Iterable[str]) -> tuple[str, ...]:
    """Returns the classes that are labels, and so a model's outputs."""
    return tuple(name for name in classes if name != NO_LABELS)


def joined(applies: Tensor, classes: Sequence[str]) -> list[str]:
    """Writes each example's labels as one cell, which is empty if none applies.

    >>> joined(torch.tensor([[True, True], [False, False]]), ["anger", "fear"])
    ['anger|fear', '']
    """
    names = np.array(label_names(classes), dtype=object)
    return [JOINER.join(names[own]) for own in applies.numpy(force=True)]


class Labels(Task):
    """A target has 1, 0 or NaN for each label: it applies, it does not, or that is unknown.

    The loss is the binary cross-entropy of the known ones, and the outputs are log odds. The
    classes are `NO_LABELS` and then the labels. An example's class is its *principal* label: one
    of its own, so that it is counted, held out and summed once.
    """

    name = "labels"
    description = "several labels"
    target = "a row of 1, 0 or NaN, or names joined by |"
    strata = (NO_LABELS,)
    ratio = "odds ratio"
    names_classes = True
    is_multilabel = True
    reads_names = True

    def read(self, columns: TargetColumns) -> Array:
        each = [columns.coded(name, FLAGS.get) for name in columns.names]
        for name, flags in zip(columns.names, each, strict=True):
            fix = 'Correct the cell, or map it to 1, to 0, or to "" for unknown in data.recode'
            columns.refuse(name, np.isinf(flags), f"is not 1 or 0, yes or no, true or false. {fix}")
        return np.stack(each, 1)

    def targets_of(self, labels: Sequence[str | None], naming: Naming) -> tuple[list[str], Array]:
        """A label that a cell leaves out does not apply, if any cell has it."""
        cells = {cell: at for at, cell in enumerate(dict.fromkeys(labels))}
        names, sets = naming.label_sets([cell or "" for cell in cells])
        targets = np.zeros((len(cells), len(names)))
        for row, cell, own in zip(targets, cells, sets, strict=True):
            row[own if cell else slice(None)] = 1 if cell else np.nan
        return [NO_LABELS, *names], targets[[cells[cell] for cell in labels]]

    def are_targets(self, targets: Array) -> bool:
        return targets.ndim == 2 and bool(np.isin(np.nan_to_num(targets), (0, 1)).all())

    def metrics(self, classes: Sequence[str]) -> Metrics:
        return LabelMetrics(label_names(classes))

    def width(self, classes: int) -> int:
        return max(0, classes - 1)

    def target_shape(self, classes: int) -> tuple[int, ...]:
        return (self.width(classes),)

    def output_names(self, classes: Sequence[str]) -> tuple[str, ...]:
        return label_names(classes)

    def expand(self, scores: Array, targets: Array) -> Expansion:
        is_known, truth = ~np.isnan(targets), targets == 1
        normalizer = np.logaddexp(0, scores)
        chances = np.exp(scores - normalizer)
        curvature = is_known * chances * (1 - chances)
        loss = (normalizer - truth * scores)[is_known].sum()
        return Expansion(
            loss, is_known * (chances - truth), curvature, lambda d: curvature[..., None] * d
        )

    def outputs(self, scores: Tensor, deviation: Tensor) -> Tensor:
        return scores

    def uncertainty(self, outputs: Tensor) -> Tensor:
        """One minus the margin between yes and no, for the label that is most in doubt."""
        return 2 * (-outputs.abs().amin(1)).sigmoid()

    def doubts(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """That of the known label which is most in doubt."""
        yes, no = doubts_by_chance(outputs.sigmoid()), doubts_by_chance((-outputs).sigmoid())
        return (yes * (targets == 1) + no * (targets == 0)).amax(1)

    def answers(self, outputs: Tensor, classes: Sequence[str]) -> dict[str, list[Any]]:
        """Those that are likelier than not. A site's `Decisions` has thresholds of its own."""
        return {"label": joined(outputs > 0, classes)}

    def of_group(self, outputs: Tensor) -> Tensor:
        """A finding may show in only one of a group's examples."""
        return outputs.amax(0)

    def target_of_group(self, targets: Tensor) -> Tensor | None:
        """A label applies to a group if it does to any of its examples."""
        return targets.nan_to_num(0).amax(0).masked_fill(targets.isnan().all(0), torch.nan)
