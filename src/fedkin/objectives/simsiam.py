"""Simple Siamese representation learning."""

from typing import ClassVar

from torch import Tensor, nn

from fedkin.core import SGD, Batch, Objective, Site
from fedkin.core.settings import Count
from fedkin.core.state import Values
from fedkin.models.layers import predictive_network
from fedkin.objectives.similarity import mean_cosine


class SimSiam(Objective):
    """Chen and He (2021). Predict, from one view, the same network's projection of the other.

    With z a projection, p its prediction, and no gradient through sg::

        loss = -(cos(p1, sg z2) + cos(p2, sg z1)) / 2

    The heads are BYOL's, as in the FedEMA paper.
    """

    name: ClassVar[str] = "simsiam"
    defaults: ClassVar[Values] = {
        "lr": 1.5,
        "momentum": 0.9,
        "weight_decay": 5e-4,
        "batch_size": 64,
    }

    embedding: Count = 64
    """The size of the projector's and the predictor's output."""
    hidden: Count = 256
    """The width of their hidden layers."""
    predictor: bool = True
    """False removes the predictor: an ablation."""
    stop_gradient: bool = True
    """False lets gradients flow through z: an ablation."""

    def network(self, encoder: nn.Module, features: int, classes: int) -> nn.Sequential:
        return predictive_network(encoder, features, self.hidden, self.embedding, self.predictor)

    def train(self, site: Site, optimizer: SGD) -> Tensor:
        model = optimizer.weights

        def loss(batch: Batch) -> Tensor:
            views = batch.views(2).unbind(1)
            z1, z2 = (site.forward(model, view, until="projector") for view in views)
            p1, p2 = (site.forward(model, z, after="projector") for z in (z1, z2))
            if self.stop_gradient:
                z1, z2 = z1.detach(), z2.detach()
            return -(mean_cosine(p1, z2) + mean_cosine(p2, z1)) / 2

        return optimizer.run(loss, site.batches())
