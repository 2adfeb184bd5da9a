"""Training on pooled data: what the sites give up by keeping it apart."""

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


class Central(SGDMethod):
    """One model, trained on every site's data in one place. For simulations only.

    A round takes as many steps as the sites of a federated round take together.

    Leaves a site: everything.
    """

    name: ClassVar[str] = "central"
    needs_single_replies: ClassVar[bool] = True
    pools_data: ClassVar[bool] = True

    objective: Objective = Supervised()
    """What the one model minimises."""

    def round(self, state: State, sites: Sites) -> State:
        return State(model=sites.ask(self.train, model=state.model).model)

    @on_site(releases={"model": MODEL, "loss": METRIC})
    def train(self, site: Site, model: Weights) -> Values:
        return {"model": model, "loss": self.objective.train(site, self.optimizer(model, site))}
