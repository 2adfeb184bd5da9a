"""FedBN: FedAvg, in which each site keeps its BatchNorm layers."""

import logging
from typing import ClassVar

from fedkin.core import (
    METRIC,
    MODEL,
    Objective,
    SGDMethod,
    Site,
    Sites,
    State,
    Values,
    Weights,
    on_site,
)
from fedkin.objectives import Supervised

log = logging.getLogger("fedkin")


class FedBN(SGDMethod):
    """Li, Jiang, Zhang, Kamp and Dou (ICLR 2021). For sites whose inputs look different.

    Every layer is averaged, with all sites counting the same, except the BatchNorm layers.

    Leaves a site: its other layers and its loss. The BatchNorm layers go back as they came.
    Stays: the scale, shift and statistics of each BatchNorm layer.
    """

    name: ClassVar[str] = "fedbn"
    needs_single_replies: ClassVar[bool] = False

    objective: Objective = Supervised()
    """What each site minimises."""

    def start(self, model: Weights, sites: Sites) -> State:
        if not batch_norms(model).buffers:
            log.warning(
                "What fedbn trains has no BatchNorm layer, so it is FedAvg. "
                'Set model.norm = "batch", and train the encoder.'
            )
        return State(model=model)

    def site_state(self, model: Weights) -> Values:
        return self.objective.site_state(model) | {"norms": batch_norms(model)}

    def round(self, state: State, sites: Sites) -> State:
        return State(model=sites.mean(self.train, received=state.model).model)

    @on_site(releases={"model": MODEL, "loss": METRIC})
    def train(self, site: Site, received: Weights) -> Values:
        model = self.personal(site, received.clone())
        loss = self.objective.train(site, self.optimizer(model, site))
        site.state.norms = batch_norms(model).clone()
        batch_norms(model).copy_(received)
        return {"model": model, "loss": loss}

    def personal(self, site: Site, model: Weights) -> Weights:
        batch_norms(model).copy_(site.state.norms)
        return model


def batch_norms(model: Weights) -> Weights:
    """Returns the layers that keep running statistics."""
    names = (name.rpartition(".") for name in model.buffers)
    return model.part(*(layer for layer, _, own in names if own == "running_mean"))
