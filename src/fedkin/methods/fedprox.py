"""FedProx: FedAvg, with each site's copy drawn back toward the model that it received."""

from typing import ClassVar

import torch

from fedkin.core import (
    METRIC,
    MODEL,
    Method,
    NonNegative,
    Site,
    Sites,
    State,
    Values,
    Weights,
    on_site,
)
from fedkin.core.method import Schedule
from fedkin.objectives import Supervised


class FedProx(Method):
    """Li, Sahu, Zaheer, Sanjabi, Talwalkar and Smith (MLSys 2020). With no pull it is FedAvg.

    A site descends f(w) + pull ||w - received||^2 / 2, and the server averages by size::

        w -= lr (grad f(w) + pull (w - received))

    Leaves a site: w and its loss.
    Stays: nothing.

    Departure: every site finishes its steps, where the paper also takes in stragglers' part work.
    """

    name: ClassVar[str] = "fedprox"
    needs_single_replies: ClassVar[bool] = False
    tunable: ClassVar[tuple[str, ...]] = ("lr", "pull")

    objective: Supervised = Supervised()
    """Cross-entropy."""
    pull: NonNegative = 0.1
    """How strongly a site's copy is drawn to the model that it received (mu)."""
    schedule: Schedule = "cosine"
    """How the learning rate changes from round to round: constant or cosine."""

    def round(self, state: State, sites: Sites) -> State:
        return State(model=sites.mean(self.train, sites.sizes, received=state.model).w)

    @on_site(releases={"w": MODEL, "loss": METRIC})
    def train(self, site: Site, received: Weights) -> Values:
        w = received.clone()
        lr = self.lr * self.decay(site.progress)
        losses = [
            site.descend(
                w, batch, lr=lr, toward=received, pull=self.pull, weight_decay=self.weight_decay
            )
            for batch in site.batches()
        ]
        return {"w": w, "loss": torch.stack(losses).mean(0)}
