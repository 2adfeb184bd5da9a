"""Momentum contrast, versions 1 and 2."""

from collections import OrderedDict
from typing import Annotated, ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn

from fedkin.core import SGD, Key, Objective, Site, Weights
from fedkin.core.settings import Count, Fraction, Positive
from fedkin.core.state import Values
from fedkin.models.layers import mlp_head
from fedkin.objectives.similarity import unit


class MoCoV1(Objective):
    """He, Fan, Wu, Xie and Girshick (2020). Pick out a view's key from a queue of earlier keys.

    With q the network's unit projection of one view, and k a slow target's of the other::

        loss   = -log( exp(q.k / t) / (exp(q.k / t) + sum over the queue of exp(q.k' / t)) )
        target = target_decay * target + (1 - target_decay) * online      after each step

    The loss is summed over both directions, and both views' keys join the queue. The target and
    the queue stay at the site, as in the FedEMA paper; its code resets both in each round.
    BatchNorm is not shuffled.
    """

    name: ClassVar[str] = "moco-v1"
    defaults: ClassVar[Values] = {
        "lr": 0.1,
        "momentum": 0.9,
        "weight_decay": 5e-4,
        "batch_size": 64,
    }

    embedding: Count = 128
    """The size of the projector's output."""
    hidden: Annotated[int, Field(ge=0)] = 0
    """The width of the projector's hidden layer; 0 makes the projector linear."""
    temperature: Positive = 0.07
    """Cosines are divided by it (t)."""
    queue: Count = 512
    """Keys that a site keeps as negatives (K). The first are random."""
    target_decay: Fraction = 0.99
    """The share of itself that the target keeps at each step (m)."""

    def network(self, encoder: nn.Module, features: int, classes: int) -> nn.Sequential:
        projector = mlp_head(features, self.hidden, self.embedding, batch_norm=True)
        return nn.Sequential(OrderedDict(encoder=encoder, projector=projector))

    def site_state(self, model: Weights) -> Values:
        noise = Key("queue").generator().standard_normal((1, self.queue, self.embedding))
        return {
            "target": model,
            "queue": unit(torch.from_numpy(noise)).to(model.flat()),
            "has_trained": torch.zeros(1, dtype=torch.bool),
        }

    def train(self, site: Site, optimizer: SGD) -> Tensor:
        online = optimizer.weights
        own = site.state
        losses = []
        own.target.copy_(online, where=~own.has_trained)
        with optimizer:
            for batch in site.batches():
                views = batch.views(2).unbind(1)
                q1, q2 = (unit(site.forward(online, view)) for view in views)
                k1, k2 = (unit(site.forward(own.target, view)) for view in views)
                loss = self.info_nce(q1, k2, own.queue) + self.info_nce(q2, k1, own.queue)
                optimizer.minimize(loss)
                own.target.lerp_(online, 1 - self.target_decay)
                own.queue = torch.cat([k1, k2, own.queue], 1)[:, : self.queue]
                losses.append(loss.detach())
        own.has_trained.fill_(True)
        return torch.stack(losses).mean(0)

    def info_nce(self, query: Tensor, key: Tensor, queue: Tensor) -> Tensor:
        logits = torch.cat([(query * key).sum(2, keepdim=True), query @ queue.mT], 2)
        return -(logits / self.temperature).log_softmax(2)[..., 0].mean(1)


class MoCoV2(MoCoV1):
    """Chen, Fan, Girshick and He (2020): a hidden layer in the projector, and a higher t."""

    name: ClassVar[str] = "moco-v2"

    hidden: Annotated[int, Field(ge=0)] = 256
    """The width of the projector's hidden layer; 0 makes the projector linear."""
    temperature: Positive = 0.2
    """Cosines are divided by it (t)."""
