"""Per-FedAvg: learn a shared model that is one step away from every site's."""

from typing import ClassVar, Literal

import torch

from fedkin.core import (
    METRIC,
    MODEL,
    Batch,
    Method,
    Positive,
    Site,
    Sites,
    State,
    Values,
    Weights,
    on_site,
)
from fedkin.objectives import Supervised


class PerFedAvg(Method):
    """Fallah, Mokhtari and Ozdaglar (NeurIPS 2020).

    Each step draws independent batches D1, D2 and D3, and descends f(w - a grad f(w))::

        g  = grad f(w - a grad f(w; D1); D2)
        w -= lr (g - a H(w; D3) g)

    The first-order variant drops H g; the Hessian-free one takes it from two gradients. A site's
    model is the shared one after one step of size a on a batch of its training data.

    Leaves a site: w and the loss after adapting.
    Stays: nothing.
    """

    name: ClassVar[str] = "per-fedavg"
    needs_single_replies: ClassVar[bool] = False
    tunable: ClassVar[tuple[str, ...]] = ("lr", "adapt_lr")

    objective: Supervised = Supervised()
    """Cross-entropy."""
    adapt_lr: Positive = 0.01
    """The size of the step that adapts the model to a site (alpha)."""
    variant: Literal["hessian-free", "first-order"] = "hessian-free"
    """hessian-free or first-order."""
    nudge: Positive = 1e-3
    """The step of the finite difference (delta)."""

    def round(self, state: State, sites: Sites) -> State:
        return State(model=sites.mean(self.train, w=state.model).w)

    @on_site(releases={"w": MODEL, "loss": METRIC})
    def train(self, site: Site, w: Weights) -> Values:
        lr, losses = self.lr * self.decay(site.progress), []
        draws = (site.batches(purpose=purpose) for purpose in ("adapt", "batches", "curvature"))
        for d1, d2, d3 in zip(*draws, strict=True):
            adapted = Weights(w.clone().params, w.buffers)
            site.descend(adapted, d1, lr=self.adapt_lr)
            loss, g = site.gradient(adapted, d2)
            if self.variant == "hessian-free":
                g.add_(self.hessian_times(site, w, g, d3), -self.adapt_lr)
            if self.weight_decay:
                g.add_(w, self.weight_decay)
            w.add_(g, -lr)
            losses.append(loss)
        return {"w": w, "loss": torch.stack(losses).mean(0)}

    def hessian_times(self, site: Site, w: Weights, g: Weights, batch: Batch) -> Weights:
        """Takes a central difference around w, with the same batch and dropout on both sides.

        The nudge is smaller than the rounding of bfloat16 and TF32, so neither is used.
        """
        nudged = w.clone()
        _, ahead = site.gradient(nudged.add_(g, self.nudge), batch, precise=True)
        _, behind = site.gradient(nudged.add_(g, -2 * self.nudge), batch, precise=True)
        return ahead.add_(behind, -1).map(lambda change: change.div_(2 * self.nudge))

    def personal(self, site: Site, model: Weights) -> Weights:
        for batch in site.batches(1, "personal"):
            site.descend(model, batch, lr=self.adapt_lr)
        return model

    @property
    def gradients_per_batch(self) -> int:
        return 4 if self.variant == "hessian-free" else 2
