"""FedAdam: the server takes the sites' mean update for a gradient, and runs Adam on it."""

from typing import ClassVar

import torch

from fedkin.core import (
    METRIC,
    MODEL,
    BelowOne,
    Objective,
    Positive,
    SGDMethod,
    Site,
    Sites,
    State,
    Values,
    Weights,
    on_site,
)
from fedkin.objectives import Supervised


class FedAdam(SGDMethod):
    """Reddi et al., "Adaptive Federated Optimization" (ICLR 2021), for any objective.

    The sites train as in FedAvg. With delta the mean, by size, of what that added to x::

        m  = first_decay m + (1 - first_decay) delta
        v  = second_decay v + (1 - second_decay) delta^2
        x += server_lr m / (sqrt(v) + adaptivity)

    As in the paper there is no bias correction, and v starts at adaptivity^2. BatchNorm
    statistics are averaged.

    Leaves a site: its model and its loss.
    Stays: what the objective keeps, such as BYOL's target.
    """

    name: ClassVar[str] = "fedadam"
    needs_single_replies: ClassVar[bool] = False
    tunable: ClassVar[tuple[str, ...]] = ("lr", "server_lr")

    objective: Objective = Supervised()
    """What each site minimises."""
    server_lr: Positive = 0.01
    """The server's learning rate (eta). `schedule` applies only to the sites'."""
    first_decay: BelowOne = 0.9
    """The share of itself that the mean update keeps in each round (beta_1)."""
    second_decay: BelowOne = 0.99
    """The same for its square (beta_2)."""
    adaptivity: Positive = 1e-3
    """Updates far smaller than this are not scaled up (tau)."""

    def start(self, model: Weights, sites: Sites) -> State:
        m = Weights(model.params).map(torch.zeros_like)
        return State(model=model, m=m, v=m.map(lambda zeros: zeros + self.adaptivity**2))

    def round(self, state: State, sites: Sites) -> State:
        mean = sites.mean(self.train, sites.sizes, model=state.model).model
        delta = Weights(mean.params).add_(state.model, -1)
        m = state.m.lerp_(delta, 1 - self.first_decay)
        v = state.v.lerp_(delta.map(torch.square), 1 - self.second_decay)
        x = {
            name: old + self.server_lr * m.params[name] / (v.params[name].sqrt() + self.adaptivity)
            for name, old in state.model.params.items()
        }
        return State(model=Weights(x, mean.buffers), m=m, v=v)

    @on_site(releases={"model": MODEL, "loss": METRIC})
    def train(self, site: Site, model: Weights) -> Values:
        return {"model": model, "loss": self.objective.train(site, self.optimizer(model, site))}
