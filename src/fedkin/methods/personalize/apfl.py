"""APFL: each site learns how to mix its own model with the shared one."""

from typing import ClassVar

import torch
from torch import Tensor

from fedkin.core import (
    METRIC,
    MODEL,
    Fraction,
    Method,
    Site,
    Sites,
    State,
    Values,
    Weights,
    on_site,
)
from fedkin.objectives import Supervised


class APFL(Method):
    """Deng, Kamani and Mahdavi (2020), arXiv 2003.13461.

    On each batch, with w the site's copy of the shared model, v its own, and g the gradient at
    their mixture alpha v + (1 - alpha) w, all from the values before the step::

        w     -= lr grad f(w)
        v     -= lr alpha g
        alpha -= lr <v - w, g>          kept between 0 and 1

    A site's model is the mixture of v and the newly averaged w. Weights are mixed; the authors'
    code mixes logits, which is the same only for a linear model.

    Leaves a site: w and the mixture's loss.
    Stays: v and alpha.
    """

    name: ClassVar[str] = "apfl"
    needs_single_replies: ClassVar[bool] = False

    objective: Supervised = Supervised()
    """Cross-entropy."""
    own_share: Fraction = 0.5
    """The share of a site's own model in the mixture, at the start (alpha)."""
    adaptive: bool = True
    """Whether each site learns its share."""

    def site_state(self, model: Weights) -> Values:
        return {"v": model, "alpha": model.flat().new_full([1], self.own_share)}

    def round(self, state: State, sites: Sites) -> State:
        return State(model=sites.mean(self.train, w=state.model).w)

    @on_site(releases={"w": MODEL, "loss": METRIC})
    def train(self, site: Site, w: Weights) -> Values:
        own, lr, losses = site.state, self.lr * self.decay(site.progress), []
        for batch in site.batches():
            mixed = mixture(own.v, w, own.alpha)
            loss, g = site.gradient(mixed, batch)
            if self.weight_decay:
                g.add_(mixed, self.weight_decay)
            slope = own.v.dot(g) - w.dot(g) if self.adaptive else 0
            site.descend(w, batch, lr=lr, weight_decay=self.weight_decay)
            own.v.add_(g, -lr * own.alpha)
            own.alpha = (own.alpha - lr * slope).clamp(0, 1)
            losses.append(loss)
        return {"w": w, "loss": torch.stack(losses).mean(0)}

    def personal(self, site: Site, model: Weights) -> Weights:
        return mixture(site.state.v, model, site.state.alpha)

    @property
    def gradients_per_batch(self) -> int:
        return 2


def mixture(v: Weights, w: Weights, alpha: Tensor) -> Weights:
    """v only ever runs inside the mixture, so its BatchNorm statistics are the mixture's."""
    return Weights(Weights(w.params).clone().lerp_(v, alpha).params, v.buffers)
