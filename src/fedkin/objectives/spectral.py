"""The spectral contrastive loss, in the form that FedSC builds on."""

import math
from collections import OrderedDict
from typing import Annotated, ClassVar

from pydantic import Field
from torch import Tensor, nn

from fedkin.core import SGD, Batch, Objective, Site, Weights
from fedkin.core.settings import Count, Positive
from fedkin.core.state import Values
from fedkin.models.layers import mlp_head


class Spectral(Objective):
    """HaoChen, Wei, Gaidon and Ma (2021), as written by Jing, Yu, Zhang and Zhang (2024).

    With z the embedding of a view, R = mean z z' over all views, and Tr R+ the mean product of
    two views of one example::

        loss = -Tr R+ + ||R||^2 / 2

    This is the FedSC paper's scale. Its code minimises twice as much, and HaoChen's about
    2 / mu times as much, so learning rates do not carry over between the three.
    """

    name: ClassVar[str] = "spectral"
    defaults: ClassVar[Values] = {
        "lr": 0.1,
        "momentum": 0.9,
        "weight_decay": 5e-4,
        "clip_norm": 3.0,
        "batch_size": 64,
    }

    embedding: Count = 32
    """The size of the projector's output (H)."""
    hidden: Annotated[int, Field(ge=0)] = 128
    """The width of the projector's hidden layer; 0 makes the projector linear."""
    max_squared_norm: Positive = 10.0
    """Embeddings are clipped to this squared norm (mu)."""
    view_pairs: Count = 1
    """Pairs of views of each example in a training step (V)."""

    def network(self, encoder: nn.Module, features: int, classes: int) -> nn.Sequential:
        projector = mlp_head(features, self.hidden, self.embedding)
        return nn.Sequential(OrderedDict(encoder=encoder, projector=projector))

    def embed(self, site: Site, model: Weights, views: Tensor) -> Tensor:
        """Clipped embeddings: [sites, views, examples, embedding]."""
        z = site.forward(model, views.flatten(1, 2))
        return clip(z, self.max_squared_norm).unflatten(1, views.shape[1:3])

    def train(self, site: Site, optimizer: SGD) -> Tensor:
        def loss(batch: Batch) -> Tensor:
            z = self.embed(site, optimizer.weights, batch.views(2 * self.view_pairs))
            return -agreement(z) + correlation(z).square().sum((1, 2)) / 2

        return optimizer.run(loss, site.batches())


def clip(z: Tensor, max_squared_norm: float) -> Tensor:
    """Projects onto a ball. Unlike normalising, it leaves short vectors as they are."""
    radius = math.sqrt(max_squared_norm)
    return z * (radius / z.norm(dim=-1, keepdim=True).clamp(min=radius))


def agreement(z: Tensor) -> Tensor:
    """Tr R+: view v is paired with view v + V."""
    first, second = z.chunk(2, dim=1)
    return (first * second).sum(-1).mean((1, 2))


def correlation(z: Tensor) -> Tensor:
    """R: [sites, embedding, embedding]."""
    rows = z.flatten(1, 2)
    return rows.mT @ rows / rows.shape[1]
