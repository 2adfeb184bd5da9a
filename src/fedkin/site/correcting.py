"""Fitting one model's `Correction` to its held-out outputs, whatever the task."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from fedkin.core import Key
from fedkin.data.dataset import Rows, numbered
from fedkin.data.readers.tables.columns import Columns
from fedkin.data.splits.holdout import scoring_folds
from fedkin.methods.covariates import Fit, fits
from fedkin.methods.sums.tables.intervals import reach
from fedkin.methods.sums.tables.scale import scale_of
from fedkin.metrics.temperature import is_lone
from fedkin.scoring.correction import Correction, in_scale
from fedkin.scoring.sums import Predictions
from fedkin.tasks.base import Array, Task

FOLDS = 5
FEWEST = 5
"""With fewer labeled examples or groups, nothing is corrected."""
MOST = 10_000
"""The examples that a fit reads. More would change it little."""
LEAST_LOG_CHANCE = -20.0
"""A fold's model may rule out a class, which must not decide the fit."""

Fits = dict[int | None, Fit]


@dataclass(frozen=True)
class Correcting:
    """One model's outputs on labels that it did not train on, and those examples' covariates."""

    task: Task
    held: Predictions
    features: Tensor
    columns: Columns
    strata: Rows
    key: Key

    def fitted(self) -> tuple[Correction, Tensor] | None:
        """Returns the correction, and the outputs as that without each one's fold makes them.

        Too few labels give None.
        """
        if not self._parts:
            return None
        by_fold = {fold: self._folds == fold for fold in np.unique(self._folds).tolist()}
        corrections = {fold: self._correction(fold) for fold in (None, *by_fold)}
        if self.task.has_unit:
            self._set_intervals(corrections, by_fold)
        return corrections[None], self._cross_validated(corrections, by_fold)

    @cached_property
    def _parts(self) -> list[tuple[Rows, Fits]]:
        """The fits, each with the outputs that it corrects."""
        outputs, targets = self.held.outputs, self.held.targets.numpy()
        if len(set(self._groups)) < FEWEST:
            return []
        if self.task.has_classes:
            is_judged = ~is_lone(self.held.targets, self.held.groups).numpy()
            if len(own := np.unique(targets[is_judged])) < 2:
                return []
            logits = outputs[:, own].log_softmax(1).clamp(min=LEAST_LOG_CHANCE)
            return self._part(own, logits, own.searchsorted(targets), is_judged)
        scores = in_scale(outputs, self._scale) if self.task.has_unit else outputs
        if self.task.has_unit:
            targets = in_scale(self.held.targets[:, None], self._scale)[:, 0].numpy()
        if not self.task.is_multilabel:
            return self._part(np.arange(1), scores, targets, np.ones(len(targets), dtype=bool))
        # A column may decide one label, and say nothing of the next.
        return [
            part
            for at, own in enumerate(targets.T)
            if (own == 0).any() and (own == 1).any()
            for part in self._part(np.array([at]), scores[:, [at]], own[:, None], ~np.isnan(own))
        ]

    def _part(
        self, outputs: Rows, scores: Tensor, targets: Array, is_known: Array
    ) -> list[tuple[Rows, Fits]]:
        rows = np.sort((self.key / "read").generator().permutation(is_known.nonzero()[0])[:MOST])
        groups, folds = len(set(self._groups[rows])), self._folds[rows]
        if groups < FEWEST or len(set(folds)) < 3:
            return []
        given = scores.numpy()[rows], self.features[rows].double().numpy(), targets[rows]
        return [(outputs, fits(self.task, *given, folds, self.columns.spans, groups / len(rows)))]

    def _correction(self, without: int | None) -> Correction:
        width = 1 if self.task.has_unit else self.held.outputs.shape[1]
        whole = Fit(np.ones(width), np.zeros((self.columns.features, width)), np.zeros(width))
        for outputs, by_fold in self._parts:
            for array, own in zip(whole, by_fold.get(without, by_fold[None]), strict=True):
                array[..., outputs] = own
        tensors = {name: torch.from_numpy(array) for name, array in whole._asdict().items()}
        if self.task.has_classes:
            tensors["is_own"] = torch.from_numpy(np.isin(np.arange(width), self._parts[0][0]))
        if self.task.has_unit:
            lowest = min(self.held.targets.min(), self.held.outputs[:, :4].min())
            tensors |= {"scale": self._scale, "is_never_negative": lowest >= 0}
            tensors["reach"] = torch.zeros(2).double()
        return Correction(self.columns, **tensors)

    def _set_intervals(
        self, corrections: dict[int | None, Correction], by_fold: dict[int, Array]
    ) -> None:
        values = in_scale(self._cross_validated(corrections, by_fold), self._scale)
        errors = (in_scale(self.held.targets[:, None], self._scale) - values)[:, 0].numpy()
        for fold, correction in corrections.items():
            rows = self._folds != fold
            deviation = float(np.sqrt(np.square(errors[rows]).mean()))
            own = reach(errors[rows], len(set(self._groups[rows])), deviation)
            correction.reach = torch.from_numpy(own)

    def _cross_validated(
        self, corrections: dict[int | None, Correction], by_fold: dict[int, Array]
    ) -> Tensor:
        outputs = corrections[None](self.held.outputs, self.features)
        for fold, rows in by_fold.items():
            outputs[rows] = corrections[fold](self.held.outputs[rows], self.features[rows])
        return outputs

    @cached_property
    def _scale(self) -> Tensor:
        """That of a number, in which the model's errors have a deviation of 1."""
        targets = self.held.targets
        errors = in_scale(self.held.outputs, targets.new_tensor([0, 0, 1]))[:, 0] - targets
        return torch.from_numpy(scale_of(float(targets.mean()), float(errors.std())))

    @cached_property
    def _groups(self) -> Rows:
        return numbered(self.held.groups.tolist())

    @cached_property
    def _folds(self) -> Rows:
        """They are dealt anew, since a costly method may have held out only one of its own."""
        return scoring_folds(self.strata, self._groups, FOLDS, self.key)
