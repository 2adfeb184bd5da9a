"""A simple framework for contrastive learning."""

from collections import OrderedDict
from typing import Annotated, ClassVar

from pydantic import Field
from torch import Tensor, nn

from fedkin.core import SGD, Batch, Objective, Site, Weights
from fedkin.core.settings import Count, Positive
from fedkin.core.state import Values
from fedkin.models.layers import mlp_head
from fedkin.objectives.similarity import nt_xent


class SimCLR(Objective):
    """Chen, Kornblith, Norouzi and Hinton (2020). Pick out the other view of the same example.

    With z the projections of the batch's 2B views, and z+ the partner of z::

        loss = mean -log( exp(cos(z, z+) / t) / sum over z' != z of exp(cos(z, z') / t) )
    """

    name: ClassVar[str] = "simclr"
    defaults: ClassVar[Values] = {
        "lr": 0.3,
        "momentum": 0.9,
        "weight_decay": 5e-4,
        "batch_size": 64,
    }

    embedding: Count = 64
    """The size of the projector's output."""
    hidden: Annotated[int, Field(ge=0)] = 256
    """The width of the projector's hidden layer; 0 makes the projector linear."""
    temperature: Positive = 0.2
    """Cosines are divided by it (t)."""

    def network(self, encoder: nn.Module, features: int, classes: int) -> nn.Sequential:
        projector = mlp_head(features, self.hidden, self.embedding)
        return nn.Sequential(OrderedDict(encoder=encoder, projector=projector))

    def project(self, site: Site, model: Weights, batch: Batch) -> tuple[Tensor, ...]:
        """Returns the projections of two views, from one forward pass."""
        return site.forward(model, batch.views(2).flatten(1, 2)).chunk(2, dim=1)

    def train(self, site: Site, optimizer: SGD) -> Tensor:
        def loss(batch: Batch) -> Tensor:
            z1, z2 = self.project(site, optimizer.weights, batch)
            return nt_xent(z1, z2, self.temperature)

        return optimizer.run(loss, site.batches())
