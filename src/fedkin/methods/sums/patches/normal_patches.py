"""Anomalies as distances from the good images' patches."""

import math
from collections.abc import Container
from typing import Annotated, ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor, nn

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
from fedkin.core.settings import Count, NonNegative, Positive
from fedkin.core.state import Values, digest
from fedkin.core.sum_method import CommonPart, SumMethod
from fedkin.methods.sums.patches import thresholds
from fedkin.methods.sums.patches.gaussian import Distances, Gaussian, image_moments
from fedkin.methods.sums.patches.site_fit import Recipe, SiteFit, fit_site
from fedkin.models.patches import PATCHES, Span
from fedkin.objectives import Supervised

SENSITIVITY = math.sqrt(2)
"""Two images' terms are positive semi-definite, each with a norm of at most 1."""
MOMENTS = statistic(
    sized=lambda method, inputs: (1 + inputs.grid[-1],) * 2,
    sensitivity=SENSITIVITY,
    crowd="products",
)
USUAL_VARIANCE = 0.4
"""That of patches of length 1, summed over their width."""


class NormalPatches(SumMethod):
    """fedkin's own method for anomalies, and `auto`'s choice for that task.

    A patch x is the mean of the later half of the encoder's layers, at unit length. Good patches
    are Gaussian, with a mean for each place as in PaDiM (Defard et al., 2021), and one covariance
    C for all places as in SubspaceAD (CVPR 2026). With m the mean at x's place::

        distance(x)^2 = (x - m)' (C + ridge trace(C) I)^-1 (x - m)

    An image's score is the mean distance of its worst patches, over a threshold. One exchange sums
    the patches' moments. The rest is done at each site:

    1. It fits to its good images. With under 30, it adds the least strange of some unlabeled ones,
       without their worst patches. With no label, it does that with all its images.
    2. It takes the other sites' covariance as a prior for its own.
    3. It does both again without each fold, and sets the threshold by the held-out scores.

    Departures: the means of the places are shrunk toward one mean by the evidence, and a ridge
    stands in for cutting off the leading directions.

    Leaves a site: the mean over its good images, or over all if it has no label, of their patches'
    products. With noise, only if there are so many images that the noise is less than the ridge.
    Stays: its means, its covariance, which unlabeled images it trusts, and its threshold.
    """

    name: ClassVar[str] = "normal-patches"
    tasks: ClassVar[Container[str]] = ("anomaly",)
    protected_by: ClassVar[Literal["crowd"]] = "crowd"
    needs_common: ClassVar[bool] = False
    reads_features: ClassVar[bool] = False
    uses_unlabeled: ClassVar[bool] = True
    tunable: ClassVar[tuple[str, ...]] = ("ridge",)

    objective: Supervised = Supervised()
    """It is not used."""
    false_alarms: Annotated[float, Field(gt=0, le=0.5)] = 0.05
    """The share of new good images that the threshold calls anomalies."""
    worst_patches: Count = 10
    """How many patches an image's score is the mean of, and at most 4% of them, rounded up."""
    ridge: Positive = 0.0125
    """What is added to the covariance's diagonal, as a share of its trace."""
    others_weight: NonNegative = 2.0
    """How many of a site's own images the other sites' covariance counts for."""

    @property
    def patch_spans(self) -> tuple[Span, ...]:
        return ((1 / 2, 1),)

    @property
    def recipe(self) -> Recipe:
        worst = min(self.worst_patches, math.ceil(math.prod(self.inputs.grid[:2]) / 25))
        return Recipe(self.false_alarms, self.ridge, worst, self.others_weight)

    def allowances(self) -> dict[str, Allowance]:
        return {ANY_FIELD: Allowance(1.0, PORTIONS)}

    def layers(self, features: int, classes: int) -> dict[str, nn.Module]:
        grid, width = self.inputs.grid, self.inputs.grid[-1]
        unfitted = torch.zeros(grid), torch.zeros(width, width)
        return {
            "common": CommonPart(moments=torch.zeros(width + 1, width + 1)),
            PATCHES: Distances(*unfitted, self.recipe.worst, self.patch_spans),
        }

    def fit(self, state: State, sites: Sites) -> State:
        """Adds this run's total to that of any parent run."""
        model, width = state.model.clone(), self.inputs.grid[-1]
        # The largest eigenvalue of the noise on the covariance, by Wigner's law.
        noise = 2 * math.sqrt(2 * width) * sites.noise(SENSITIVITY, PORTIONS)
        if noise < self.ridge * USUAL_VARIANCE:
            found = sites.mean(self.share, sites.sizes, portions=PORTIONS)
            if len(found.sites):
                total = model.buffers["common.moments"]
                total += int(sites.sizes.sum()) * found.patch_moments.to(total)
        return State(model=model)

    @on_site(releases={"patch_moments": MOMENTS}, batched=False)
    def share(self, site: Site) -> Values:
        """The mean of the images' terms, in which a labeled defect's is zero."""
        total = torch.zeros((1 + self.inputs.grid[-1],) * 2, device=site.sizes.device)
        for batch in site.records():
            is_good = (batch.labels[0] != 1).to(batch.shares)
            total = total + image_moments(batch.patches[0], batch.shares[0] * is_good)
        return {"patch_moments": total[None]}

    def received(self, model: Weights) -> Weights:
        gaussian = Gaussian.from_moments(_moments_of(model), model.buffers["patches.mean"][0])
        if gaussian is None:
            return model
        return self._with(model, gaussian, thresholds.guessed(gaussian.images, self.false_alarms))

    def personal(self, site: Site, model: Weights) -> Weights:
        fit = self._fits(site, model)["own"]
        if doubt := self._doubt(fit):
            site.warn(doubt)
        return self._with(model, fit.gaussian, fit.threshold)

    def alone(self, site: Site, model: Weights) -> Weights:
        fit = site.cache.get("alone") or self._fits(site, model.map(torch.zeros_like))["alone"]
        return self._with(model, fit.gaussian, fit.threshold)

    def out_of_fold(self, site: Site, model: Weights) -> dict[str, Tensor]:
        fits, like = self._fits(site, model), model.buffers["patches.mean"]
        return {name: fits[name].held_out.to(like) for name in ("own", "alone")}

    def _fits(self, site: Site, model: Weights) -> Values:
        """Returns the site's cache, with the fits "own" and "alone"."""
        moments = _moments_of(model)
        name = digest({"moments": moments}, self.model_dump(mode="json"))
        if site.cache.get("fitted_to") != name:
            shared = moments if moments.any() else None
            site.cache.update(fit_site(site, self.recipe, self.inputs.grid, shared), fitted_to=name)
        return site.cache

    def _with(self, model: Weights, gaussian: Gaussian | None, threshold: float) -> Weights:
        """Without a Gaussian, the model is one that `predict` refuses."""
        model = model.clone()
        head = gaussian and self.recipe.distances(gaussian)
        model.buffers["patches.mean"][0] = head.mean if head else 0
        model.buffers["patches.whitening"][0] = head.whitening / threshold if head else 0
        return model

    def _doubt(self, fit: SiteFit) -> str | None:
        fewest = thresholds.fewest_to_vouch(self.false_alarms)
        if fit.gaussian is None:
            return (
                "there is no model, since every image is a labeled defect and the other sites "
                "shared nothing. Add good or unlabeled images."
            )
        if fit.vouching >= fewest:
            return None
        cause = (
            "no image is labeled as good, so the threshold assumes that defects are rare, and no "
            "false alarm could be counted"
            if fit.assumes_rare_defects
            else "too few different good parts are labeled, so the threshold is an estimate"
        )
        return (
            f"{cause}. The rate of {100 * self.false_alarms:g}% cannot be vouched for. Label at "
            f"least {fewest} good parts."
        )


def _moments_of(model: Weights) -> Tensor:
    return model.buffers["common.moments"][0]
