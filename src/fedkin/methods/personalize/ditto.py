"""Ditto: FedAvg, and beside it a personal model that is drawn to the shared one."""

from typing import ClassVar, Literal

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
from fedkin.objectives import Supervised


class Ditto(Method):
    """Li, Hu, Beirami and Smith (ICML 2021). With no pull it is training alone.

    On each batch, with w the site's copy of the shared model and v its own::

        w -= lr grad f(w)
        v -= lr (grad f(v) + pull (v - received))

    v is drawn to the model as it was received, not to the copy in training.

    Leaves a site: w and the loss of v.
    Stays: v.
    """

    name: ClassVar[str] = "ditto"
    needs_single_replies: ClassVar[bool] = False
    tunable: ClassVar[tuple[str, ...]] = ("lr", "pull")

    objective: Supervised = Supervised()
    """Cross-entropy."""
    pull: NonNegative = 0.1
    """How strongly a site's model is drawn to the shared one (lambda)."""
    averaging: Literal["weighted", "plain"] = "weighted"
    """Whether a site counts in proportion to its examples, or all count the same."""

    def site_state(self, model: Weights) -> Values:
        return {"v": model}

    def round(self, state: State, sites: Sites) -> State:
        shares = sites.sizes if self.averaging == "weighted" else None
        return State(model=sites.mean(self.train, shares, received=state.model).w)

    @on_site(releases={"w": MODEL, "loss": METRIC})
    def train(self, site: Site, received: Weights) -> Values:
        w, v, losses = received.clone(), site.state.v, []
        lr, decay = self.lr * self.decay(site.progress), self.weight_decay
        for batch in site.batches():
            site.descend(w, batch, lr=lr, weight_decay=decay)
            losses.append(
                site.descend(v, batch, lr=lr, toward=received, pull=self.pull, weight_decay=decay)
            )
        return {"w": w, "loss": torch.stack(losses).mean(0)}

    def personal(self, site: Site, model: Weights) -> Weights:
        return site.state.v

    @property
    def gradients_per_batch(self) -> int:
        return 2
