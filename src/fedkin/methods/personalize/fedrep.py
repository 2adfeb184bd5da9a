"""FedRep: the sites share a representation, and each keeps its own last layer."""

import logging
from typing import ClassVar

import torch
from torch import Tensor

from fedkin.core import (
    METRIC,
    MODEL,
    Count,
    SGDMethod,
    Site,
    Sites,
    State,
    Values,
    Weights,
    on_site,
)
from fedkin.objectives import Supervised

log = logging.getLogger("fedkin")


class FedRep(SGDMethod):
    """Collins, Hassani, Mokhtari and Shakkottai (ICML 2021).

    A site fits its head to the shared body, and then trains the body under that head::

        head -= lr grad_head f(head, body)      for head_passes times the round's batches
        body -= lr grad_body f(head, body)      for the round's batches

    The server averages the bodies, with all sites counting the same. A site's model is the shared
    body, with its head fitted to it once more.

    Leaves a site: its body and its loss. The head goes back as it came.
    Stays: its head, which is the network's last layer.
    """

    name: ClassVar[str] = "fedrep"
    needs_single_replies: ClassVar[bool] = False

    objective: Supervised = Supervised()
    """Cross-entropy."""
    head_passes: Count = 5
    """How many times as long as the body the head trains in a round."""

    def start(self, model: Weights, sites: Sites) -> State:
        if not body_of(model).params:
            log.warning(
                "What fedrep trains is only a head, so each site trains alone. "
                "Use a deeper model, or set personalize.train_encoder = true."
            )
        return State(model=model)

    def site_state(self, model: Weights) -> Values:
        return {"head": head_of(model)}

    def round(self, state: State, sites: Sites) -> State:
        return State(model=sites.mean(self.train, received=state.model).model)

    @on_site(releases={"model": MODEL, "loss": METRIC})
    def train(self, site: Site, received: Weights) -> Values:
        model = self.with_own_head(site, received.clone(), "head")
        loss = self.fit(site, model, body_of(model), ["batches"])
        site.state.head = head_of(model).clone()
        head_of(model).copy_(received)
        return {"model": model, "loss": loss}

    def personal(self, site: Site, model: Weights) -> Weights:
        return self.with_own_head(site, model, "personal")

    def with_own_head(self, site: Site, model: Weights, purpose: str) -> Weights:
        head = head_of(model).copy_(site.state.head)
        self.fit(site, model, head, [f"{purpose}-{each}" for each in range(self.head_passes)])
        return model

    def fit(self, site: Site, model: Weights, part: Weights, purposes: list[str]) -> Tensor:
        """Trains one part of the model, on a round's batches for each purpose."""
        optimizer = self.optimizer(part, site)
        losses = []
        for purpose in purposes:
            for batch in site.batches(purpose=purpose):
                loss, gradient = site.gradient(model, batch)
                optimizer.step([gradient.params[name] for name in part.params])
                losses.append(loss)
        return torch.stack(losses).mean(0)

    @property
    def gradients_per_batch(self) -> int:
        return self.head_passes + 1


def head_of(model: Weights) -> Weights:
    """Returns the last layer, which in a user's own classifier may have any name."""
    *_, last = model.params
    return model.part(last.rpartition(".")[0])


def body_of(model: Weights) -> Weights:
    head = head_of(model)
    return Weights({name: each for name, each in model.params.items() if name not in head.params})
