"""Federated averaging, for any objective."""

from typing import ClassVar, Literal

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


class FedAvg(SGDMethod):
    """McMahan et al. (2017). Each site trains the shared model; the server averages the results.

    Leaves a site: its model and its loss.
    Stays: what the objective keeps, such as BYOL's target.
    """

    name: ClassVar[str] = "fedavg"
    needs_single_replies: ClassVar[bool] = False

    objective: Objective = Supervised()
    """What each site minimises."""
    averaging: Literal["weighted", "plain"] = "weighted"
    """Whether a site counts in proportion to its examples, or all count the same."""
    statistics: Literal["averaged", "local"] = "averaged"
    """Whether a site takes the averaged BatchNorm statistics, or keeps its own."""

    def round(self, state: State, sites: Sites) -> State:
        shares = sites.sizes if self.averaging == "weighted" else None
        return State(model=sites.mean(self.train, shares, model=state.model).model)

    @on_site(releases={"model": MODEL, "loss": METRIC})
    def train(self, site: Site, model: Weights) -> Values:
        model = self.personal(site, model)
        loss = self.objective.train(site, self.optimizer(model, site))
        return {"model": model, "loss": loss}

    def site_state(self, model: Weights) -> Values:
        own = {"statistics": Weights({}, model.buffers)} if self.statistics == "local" else {}
        return self.objective.site_state(model) | own

    def personal(self, site: Site, model: Weights) -> Weights:
        if self.statistics == "local":
            return Weights(model.params, site.state.statistics.buffers)
        return model

    @property
    def ends_with_one_model(self) -> bool:
        return self.statistics == "averaged"
