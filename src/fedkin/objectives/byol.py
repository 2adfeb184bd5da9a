"""Bootstrap your own latent."""

from collections import OrderedDict
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from fedkin.core import SGD, Objective, Site, Weights
from fedkin.core.settings import Count, Fraction
from fedkin.core.state import Values
from fedkin.models.heads import mlp_head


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
        "lr": 0.1,
        "momentum": 0.9,
        "weight_decay": 5e-4,
        "batch_size": 64,
    }

    embedding: Count = 64
    """The size of the projector's and the predictor's output."""
    hidden: Count = 256
    """The width of their hidden layers."""
    target_decay: Fraction = 0.99
    """The share of itself that the target keeps at each step (m)."""

    def network(self, encoder: nn.Module, features: int, classes: int) -> nn.Sequential:
        projector = mlp_head(features, self.hidden, self.embedding, batch_norm=True)
        predictor = mlp_head(self.embedding, self.hidden, self.embedding, batch_norm=True)
        return nn.Sequential(OrderedDict(encoder=encoder, projector=projector, predictor=predictor))

    def site_state(self, model: Weights) -> Values:
        return {"target": without_predictor(model), "last_round": torch.zeros(1, dtype=torch.long)}

    def train(self, site: Site, optimizer: SGD) -> Tensor:
        online, target, losses = optimizer.weights, site.state.target, []
        target.copy_(online, where=site.state.last_round == 0)
        with optimizer:
            for batch in site.batches():
                views = batch.views(2).unbind(1)
                p1, p2 = (site.forward(online, view) for view in views)
                t1, t2 = (site.forward(target, view, until="projector") for view in views)
                loss = mismatch(p1, t2) + mismatch(p2, t1)
                optimizer.minimize(loss)
                target.lerp_(online, 1 - self.target_decay)
                losses.append(loss.detach())
        site.state.last_round.fill_(site.round)
        return torch.stack(losses).mean(0)


def without_predictor(model: Weights) -> Weights:
    """The part that the target copies, and that the FedEMA paper calls the encoder."""
    return model.part("encoder", "projector")


def mismatch(prediction: Tensor, target: Tensor) -> Tensor:
    """The mean of 2 - 2 cos over each site's examples."""
    cosine = (normalize(prediction, dim=-1, eps=1e-6) * normalize(target, dim=-1, eps=1e-6)).sum(-1)
    return 2 - 2 * cosine.mean(1)
