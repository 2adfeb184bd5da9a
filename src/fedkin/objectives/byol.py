"""Bootstrap your own latent."""

from dataclasses import replace
from typing import ClassVar

import torch
from torch import Tensor, nn

from fedkin.core import SGD, Objective, Site, Weights
from fedkin.core.settings import Count, Fraction
from fedkin.core.state import Values
from fedkin.models.layers import predictive_network
from fedkin.objectives.similarity import mean_cosine


class BYOL(Objective):
    """Grill et al. (2020). Predict, from one view, what a slow copy makes of the other.

    With p the online network's prediction and t the target's projection::

        loss   = (2 - 2 cos(p1, t2)) + (2 - 2 cos(p2, t1))
        target = target_decay * target + (1 - target_decay) * online      after each step

    The target stays at the site. It starts as a copy of the first model that the site trains,
    and builds its own BatchNorm statistics.
    """

    name: ClassVar[str] = "byol"
    defaults: ClassVar[Values] = {
        "lr": 0.4,
        "momentum": 0.9,
        "weight_decay": 5e-4,
        "batch_size": 64,
    }

    embedding: Count = 64
    """The size of the projector's and the predictor's output."""
    hidden: Count = 256
    """The width of their hidden layers."""
    target_decay: Fraction = 0.99
    """The share of itself that the target keeps at each step (m). 1 is the ablation "no EMA"."""
    predictor: bool = True
    """False removes the predictor: an ablation."""
    stop_gradient: bool = True
    """False trains the target by its gradient too: an ablation."""
    update_both: bool = False
    """True restarts the target from the online network in each round: an ablation."""

    def network(self, encoder: nn.Module, features: int, classes: int) -> nn.Sequential:
        return predictive_network(encoder, features, self.hidden, self.embedding, self.predictor)

    def site_state(self, model: Weights) -> Values:
        return {"target": without_predictor(model), "last_round": torch.zeros(1, dtype=torch.long)}

    def train(self, site: Site, optimizer: SGD) -> Tensor:
        online = optimizer.weights
        target = site.state.target
        losses = []
        target.copy_(online, where=None if self.update_both else site.state.last_round == 0)
        of_target = replace(optimizer, weights=Weights({}) if self.stop_gradient else target)
        with optimizer, of_target:
            for batch in site.batches():
                views = batch.views(2).unbind(1)
                p1, p2 = (site.forward(online, view) for view in views)
                t1, t2 = (site.forward(target, view, until="projector") for view in views)
                loss = (2 - 2 * mean_cosine(p1, t2)) + (2 - 2 * mean_cosine(p2, t1))
                optimizer.minimize(loss, of_target)
                target.lerp_(online, 1 - self.target_decay)
                losses.append(loss.detach())
        site.state.last_round.fill_(site.round)
        return torch.stack(losses).mean(0)


def without_predictor(model: Weights) -> Weights:
    """Returns the part that the target copies, which the FedEMA paper calls the encoder."""
    return model.part("encoder", "projector")
