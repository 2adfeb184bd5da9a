"""FedU: a site that has diverged keeps its own predictor."""

from typing import ClassVar

import torch

from fedkin.core import (
    METRIC,
    MODEL,
    SITE_METRIC,
    NonNegative,
    SGDMethod,
    Site,
    Sites,
    State,
    Values,
    Weights,
    on_site,
)
from fedkin.methods.pretrain.fedema import drift
from fedkin.objectives import BYOL


class FedU(SGDMethod):
    """Zhuang, Gan, Wen, Zhang and Yi (ICCV 2021), on BYOL, as in the authors' code.

    A site always takes the shared encoder, and keeps its target. It takes the shared predictor
    only if its last training moved its encoder by less than ``threshold``.

    Leaves a site: its encoder and predictor, its loss, and which predictor it took.
    Stays: its target, and its own predictor.
    """

    name: ClassVar[str] = "fedu"
    needs_single_replies: ClassVar[bool] = False

    objective: BYOL = BYOL()
    """BYOL and its heads."""
    threshold: NonNegative = 0.4
    """The drift from which a site keeps its own predictor. If none reaches it, this is FedAvg."""

    def site_state(self, model: Weights) -> Values:
        own = {"predictor": model.part("predictor"), "diverged": torch.zeros(1, dtype=torch.bool)}
        return self.objective.site_state(model) | own

    def round(self, state: State, sites: Sites) -> State:
        return State(model=sites.mean(self.train, sites.sizes, model=state.model).model)

    @on_site(releases={"model": MODEL, "loss": METRIC, "own_predictor": SITE_METRIC})
    def train(self, site: Site, model: Weights) -> Values:
        own, received, kept = site.state, model.clone(), site.state.diverged
        model.part("predictor").copy_(own.predictor, where=kept)
        loss = self.objective.train(site, self.optimizer(model, site))
        own.predictor = model.part("predictor")
        own.diverged = drift(model, received) >= self.threshold
        return {"model": model, "loss": loss, "own_predictor": kept}
