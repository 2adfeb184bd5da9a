"""L2SGD: train alone, and now and then take a step toward the sites' mean."""

from statistics import fmean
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
from fedkin.objectives import Supervised


class L2SGD(Method):
    """Hanzely and Richtarik (2020), arXiv 2002.05516.

    It minimises the mean of f(x) + pull ||x - mean x||^2 / 2 over the sites' models x. At each
    step one coin, shared by all sites, decides::

        with chance 1 - p:  x -= lr grad f(x)
        with chance p:      x += s (mean x - x),     s = lr pull (1 - p) / p

    A round is the steps up to and with one of the second kind. p is 1 / (local_steps + 1), so
    that a round has ``local_steps`` gradients on average. s is capped at 1.

    Leaves a site: its model and its loss, in a round with at least one gradient.
    Stays: its model.
    """

    name: ClassVar[str] = "l2sgd"
    needs_single_replies: ClassVar[bool] = False
    tunable: ClassVar[tuple[str, ...]] = ("lr", "pull")

    objective: Supervised = Supervised()
    """Cross-entropy."""
    pull: NonNegative = 0.1
    """The weight of the distance from the sites' mean (lambda)."""

    def site_state(self, model: Weights) -> Values:
        return {"x": model}

    def round(self, state: State, sites: Sites) -> State:
        p = 1 / (1 + fmean(self.workload(size)[0] for size in sites.sizes.tolist() if size))
        lr = self.lr * self.decay(sites.progress)
        mean = state.model  # steps toward the mean leave it where it is
        if steps := int(sites.key("coin").generator().geometric(p)) - 1:
            mean = sites.mean(self.train, steps=steps, lr=lr).x
        sites.sum(self.approach, mean=mean, s=min(1.0, lr * self.pull * (1 - p) / p))
        return State(model=mean)

    @on_site(releases={"x": MODEL, "loss": METRIC})
    def train(self, site: Site, steps: int, lr: float) -> Values:
        x, batches = site.state.x, site.batches(steps)
        losses = [site.descend(x, b, lr=lr, weight_decay=self.weight_decay) for b in batches]
        return {"x": x, "loss": torch.stack(losses).mean(0)}

    @on_site(releases={})
    def approach(self, site: Site, mean: Weights, s: float) -> Values:
        site.state.x.lerp_(mean, s)
        return {}

    def personal(self, site: Site, model: Weights) -> Weights:
        return site.state.x
