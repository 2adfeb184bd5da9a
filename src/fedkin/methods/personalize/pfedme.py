"""pFedMe: each site's model is the proximal point of one shared model."""

from typing import ClassVar, Literal

import torch

from fedkin.core import (
    METRIC,
    MODEL,
    Count,
    Fraction,
    Method,
    NonNegative,
    Positive,
    Site,
    Sites,
    State,
    Values,
    Weights,
    on_site,
)
from fedkin.objectives import Supervised


class PFedMe(Method):
    """Dinh, Tran and Nguyen (NeurIPS 2020).

    A site keeps its own model theta, and gets the shared w. On each of ``local_steps`` batches::

        repeat inner_steps times:  theta -= lr (grad f(theta) + pull (theta - w))
        w += follow_rate (theta - w)

    The server moves the shared model by ``server_rate`` toward the mean of the returned w.

    Leaves a site: w and its loss.
    Stays: theta, with its BatchNorm statistics. It is theta that is scored.
    """

    name: ClassVar[str] = "pfedme"
    needs_single_replies: ClassVar[bool] = False
    tunable: ClassVar[tuple[str, ...]] = ("lr", "pull")

    objective: Supervised = Supervised()
    """Cross-entropy."""
    lr: Positive = 0.005
    """The learning rate of a site's own model."""
    inner_steps: Count = 5
    """Steps on each batch."""
    pull: NonNegative = 12.0
    """How strongly a site's model is drawn to the shared one (lambda)."""
    follow_rate: Fraction | None = None
    """How far w follows theta after a batch: the paper's eta x lambda. Default: lr x pull."""
    server_rate: Positive = 1.0
    """How far the shared model moves toward the sites' mean (beta)."""
    own_model: Literal["kept", "restarted"] = "kept"
    """Whether theta carries over between rounds, or starts from w as in the authors' code."""
    averaging: Literal["weighted", "plain"] = "plain"
    """Whether a site counts in proportion to its examples, or all count the same."""

    def site_state(self, model: Weights) -> Values:
        return {"theta": model}

    def round(self, state: State, sites: Sites) -> State:
        shares = sites.sizes if self.averaging == "weighted" else None
        mean = sites.mean(self.train, shares, w=state.model).w
        return State(model=state.model.lerp_(mean, self.server_rate))

    @on_site(releases={"w": MODEL, "loss": METRIC})
    def train(self, site: Site, w: Weights) -> Values:
        theta, losses = site.state.theta, []
        lr = self.lr * self.decay(site.progress)
        if self.own_model == "restarted":
            theta.lerp_(w, 1)
        for batch in site.batches():
            loss = site.descend(
                theta,
                batch,
                lr=lr,
                steps=self.inner_steps,
                toward=w,
                pull=self.pull,
                weight_decay=self.weight_decay,
            )
            w.lerp_(theta, lr * self.pull if self.follow_rate is None else self.follow_rate)
            losses.append(loss)
        return {"w": w, "loss": torch.stack(losses).mean(0)}

    def personal(self, site: Site, model: Weights) -> Weights:
        return site.state.theta

    @property
    def gradients_per_batch(self) -> int:
        return self.inner_steps
