"""SCAFFOLD: correct each site's gradients by how far they lean from the federation's."""

from typing import ClassVar, Literal

import torch

from fedkin.core import (
    METRIC,
    MODEL,
    Method,
    Positive,
    Site,
    Sites,
    State,
    Values,
    Weights,
    on_site,
)
from fedkin.core.method import Schedule
from fedkin.objectives import Supervised


class Scaffold(Method):
    """Karimireddy, Kale, Mohri, Reddi, Stich and Suresh (ICML 2020), with its option II.

    The control variate c_i estimates a site's gradient, and c is their mean over all N sites.
    Each of the round's S sites starts y from the shared x::

        y   -= lr (grad f(y) + c - c_i)                  on each batch
        c_i  = the mean of the round's grad f(y)

        x   += server_rate mean(y - x)                   at the server
        c   += (S / N) mean(the change in c_i)

    That c_i is the paper's c_i - c + (x - y) / (steps lr), without the loss of digits.

    Leaves a site: y, the change in c_i, and its loss. That is twice FedAvg's traffic.
    Stays: c_i.
    """

    name: ClassVar[str] = "scaffold"
    needs_single_replies: ClassVar[bool] = False

    objective: Supervised = Supervised()
    """Cross-entropy."""
    server_rate: Positive = 1.0
    """How far the shared model moves toward the sites' mean (eta_g)."""
    averaging: Literal["weighted", "plain"] = "plain"
    """Whether a site counts in proportion to its examples, or all count the same."""
    schedule: Schedule = "cosine"
    """How the learning rate changes from round to round: constant or cosine."""

    def start(self, model: Weights, sites: Sites) -> State:
        return State(model=model, c=model.map(torch.zeros_like))

    def site_state(self, model: Weights) -> Values:
        return {"c": model.map(torch.zeros_like)}

    def round(self, state: State, sites: Sites) -> State:
        shares = sites.sizes if self.averaging == "weighted" else sites.sizes.sign()
        mean = sites.mean(self.train, shares, y=state.model, c=state.c)
        x = state.model.lerp_(mean.y, self.server_rate)
        present = int(shares[mean.sites].sum()) / int(shares.sum())
        return State(model=Weights(x.params, mean.y.buffers), c=state.c.add_(mean.change, present))

    @on_site(releases={"y": MODEL, "change": MODEL, "loss": METRIC})
    def train(self, site: Site, y: Weights, c: Weights) -> Values:
        lr = self.lr * self.decay(site.progress)
        correction = c.add_(site.state.c, -1)
        total = y.map(torch.zeros_like)
        losses = []
        for batch in site.batches():
            loss, g = site.gradient(y, batch)
            if self.weight_decay:
                g.add_(y, self.weight_decay)
            total.add_(g)
            y.add_(g, -lr).add_(correction, -lr)
            losses.append(loss)
        new_c = y.map(torch.zeros_like).add_(total, 1 / len(losses))
        change = new_c.clone().add_(site.state.c, -1)
        site.state.c = new_c
        return {"y": y, "change": change, "loss": torch.stack(losses).mean(0)}
