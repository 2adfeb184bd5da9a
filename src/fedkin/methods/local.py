"""Training alone: the baseline that federating has to beat."""

from typing import ClassVar

from fedkin.core import METRIC, Objective, SGDMethod, Site, Sites, State, Values, Weights, on_site
from fedkin.objectives import Supervised


class Local(SGDMethod):
    """Each site trains its own model from the common starting point.

    Leaves a site: its loss.
    Stays: its model.
    """

    name: ClassVar[str] = "local"
    needs_single_replies: ClassVar[bool] = False

    objective: Objective = Supervised()
    """What each site minimises."""

    def site_state(self, model: Weights) -> Values:
        return self.objective.site_state(model) | {"model": model}

    def round(self, state: State, sites: Sites) -> State:
        sites.mean(self.train)
        return state

    @on_site(releases={"loss": METRIC})
    def train(self, site: Site) -> Values:
        return {"loss": self.objective.train(site, self.optimizer(site.state.model, site))}

    def personal(self, site: Site, model: Weights) -> Weights:
        return site.state.model
