"""Anomalies as distances from the good images' patches."""

import math
from collections.abc import Container, Sequence
from typing import ClassVar, Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, pad

from fedkin.core import (
    ANY_FIELD,
    PORTIONS,
    Allowance,
    Site,
    Sites,
    State,
    Weights,
    on_site,
    statistic,
)
from fedkin.core.settings import BelowOne
from fedkin.core.state import Values
from fedkin.core.sum_method import CommonPart, SumMethod
from fedkin.models.patches import PATCHES, PatchHead, Span
from fedkin.objectives import Supervised

MOMENTS = statistic(
    sized=lambda method, inputs: (1 + inputs.grid[-1],) * 2,
    sensitivity=math.sqrt(2),
    crowd="products",
)


class Distances(PatchHead):
    """Scores a patch by its Mahalanobis distance, and an image by its worst patches."""

    mean: Tensor
    whitening: Tensor

    def __init__(self, spans: Sequence[Span], width: int) -> None:
        super().__init__()
        self.spans = spans
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("whitening", torch.zeros(width, width))

    def map(self, grid: Tensor) -> Tensor:
        return ((normalize(grid, dim=3) - self.mean) @ self.whitening).norm(dim=3)

    def outputs(self, grid: Tensor, outputs: Tensor) -> Tensor:
        distances = self.map(grid).flatten(1)
        return distances.topk(math.ceil(distances.shape[1] / 20)).values.mean(1, keepdim=True)


class NormalPatches(SumMethod):
    """fedkin's own method for anomalies.

    Leaves a site: the mean over its good images of their patches' products.
    """

    name: ClassVar[str] = "normal-patches"
    tasks: ClassVar[Container[str]] = ("anomaly",)
    protected_by: ClassVar[Literal["crowd"]] = "crowd"
    needs_common: ClassVar[bool] = False
    reads_features: ClassVar[bool] = False
    uses_unlabeled: ClassVar[bool] = True
    tunable: ClassVar[tuple[str, ...]] = ()

    objective: Supervised = Supervised()
    """It is not used."""
    false_alarms: BelowOne = 0.05
    """The share of good images that may be called anomalies."""

    @property
    def patch_spans(self) -> tuple[Span, ...]:
        return ((1 / 2, 3 / 4),)

    def allowances(self) -> dict[str, Allowance]:
        return {ANY_FIELD: Allowance(1.0, PORTIONS)}

    def layers(self, features: int, classes: int) -> dict[str, nn.Module]:
        width = self.inputs.grid[-1]
        common = CommonPart(moments=torch.zeros(width + 1, width + 1))
        return {"common": common, PATCHES: Distances(self.patch_spans, width)}

    def fit(self, state: State, sites: Sites) -> State:
        """Adds this run's total to that of any parent run."""
        model = state.model.clone()
        if not sites.noise(math.sqrt(2), PORTIONS):
            found = sites.mean(self.share, sites.sizes, portions=PORTIONS)
            if len(found.sites):
                total = model.buffers["common.moments"]
                total += int(sites.sizes.sum()) * found.patch_moments.to(total)
        return State(model=model)

    @on_site(releases={"patch_moments": MOMENTS}, batched=False)
    def share(self, site: Site) -> Values:
        total = torch.zeros((1 + self.inputs.grid[-1],) * 2, device=site.sizes.device)
        for batch in site.records():
            total = total + _moments(batch.patches[0], batch.shares[0] * (batch.labels[0] != 1))
        return {"patch_moments": total[None]}

    def received(self, model: Weights) -> Weights:
        return self._with(model, model.buffers["common.moments"][0])

    def personal(self, site: Site, model: Weights) -> Weights:
        return self._fit(site, model)[0]

    def alone(self, site: Site, model: Weights) -> Weights:
        return self._fit(site, model.map(torch.zeros_like))[0]

    def out_of_fold(self, site: Site, model: Weights) -> dict[str, Tensor]:
        return {
            "own": self._fit(site, model)[1],
            "alone": self._fit(site, model.map(torch.zeros_like))[1],
        }

    def _fit(self, site: Site, model: Weights) -> tuple[Weights, Tensor]:
        grids = torch.cat([batch.patches[0] for batch in site.records()])
        targets = torch.cat([batch.labels[0] for batch in site.records()]).to(grids)
        is_good, folds = (targets != 1).to(grids), site.folds().to(grids.device)
        others = model.buffers["common.moments"][0] - _moments(grids, is_good * site.in_totals())
        others = others / 10 * model.buffers["common.moments"].any()
        scores = grids.new_zeros(len(grids), 1)
        for fold in folds.unique():
            fitted = self._with(model, others + _moments(grids, is_good * (folds != fold)))
            head = Distances(self.patch_spans, grids.shape[-1]).to(grids)
            fitted.inside(PATCHES).load_into(head)
            scores[folds == fold] = head.outputs(grids[folds == fold], scores)
        threshold = scores[is_good > 0].quantile(1 - self.false_alarms)
        fitted = self._with(model, others + _moments(grids, is_good))
        fitted.buffers["patches.whitening"] /= threshold
        return fitted, (scores / threshold).masked_fill(targets.isnan()[:, None], math.nan)

    def _with(self, model: Weights, moments: Tensor) -> Weights:
        model = model.clone()
        if moments[-1, -1] > 0:
            moments = moments.cpu().double() / float(moments[-1, -1])
            mean = moments[-1, :-1]
            values, vectors = torch.linalg.eigh(moments[:-1, :-1] - mean[:, None] * mean)
            model.buffers["patches.mean"][0] = mean
            model.buffers["patches.whitening"][0] = vectors / (values + values.mean()).sqrt()
        return model


def _moments(grids: Tensor, weights: Tensor) -> Tensor:
    rows = pad(normalize(grids.flatten(1, 2), dim=2), (0, 1), value=1.0)
    weighted = rows * weights.to(rows)[:, None, None] / (2 * rows.shape[1])
    return weighted.flatten(0, 1).T @ rows.flatten(0, 1)
