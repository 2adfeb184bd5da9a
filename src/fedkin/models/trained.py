"""Finished models, and the standardisation that goes in front of them."""

import copy
from collections import OrderedDict
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from fedkin.core import Weights


class Standardize(nn.Module):
    """Subtracts a mean and divides by a deviation. Reads uint8 inputs as values from 0 to 1."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, mean: Tensor, deviation: Tensor) -> None:
        super().__init__()
        self.register_buffer("mean", mean)
        self.register_buffer("deviation", deviation)

    def forward(self, inputs: Tensor) -> Tensor:
        shift, gain = self._affine(were_bytes=inputs.dtype == torch.uint8)
        return torch.addcmul(shift, inputs.to(self.mean.dtype), gain)

    def in_place(self, floats: Tensor, were_bytes: bool) -> Tensor:
        shift, gain = self._affine(were_bytes)
        return torch.addcmul(shift, floats, gain, out=floats)

    def _affine(self, were_bytes: bool) -> tuple[Tensor, Tensor]:
        return -self.mean / self.deviation, 1 / (self.deviation * (255 if were_bytes else 1))

    @classmethod
    def nothing(cls) -> "Standardize":
        return cls(torch.zeros(1), torch.ones(1))


@dataclass(frozen=True)
class Trained:
    """Models of one architecture: one that all sites share, or one for each site."""

    architecture: nn.Module
    weights: Weights
    standardize: Standardize

    @property
    def is_shared(self) -> bool:
        return self.weights.width == 1

    def network(self, site: int = 0) -> nn.Module:
        """A copy of one site's model, for inputs that are already standardised."""
        network = copy.deepcopy(self.architecture)
        self.weights[torch.tensor([0 if self.is_shared else site])].load_into(network)
        return network.eval()

    def module(self, site: int = 0) -> nn.Module:
        """A copy of one site's model, for raw inputs."""
        layers = OrderedDict(
            standardize=copy.deepcopy(self.standardize), network=self.network(site)
        )
        return nn.Sequential(layers).eval()

    def encoders(self) -> "Trained":
        """Without the objective's heads."""
        architecture = self.architecture.get_submodule("encoder")
        return Trained(architecture, self.weights.inside("encoder"), self.standardize)

    def first(self) -> "Trained":
        return replace(self, weights=self.weights[torch.tensor([0])])

    def to(self, device: torch.device, dtype: torch.dtype) -> "Trained":
        """A copy on that device, with its floats in that type."""
        return Trained(
            copy.deepcopy(self.architecture).to(device, dtype),
            self.weights.map(lambda t: t.to(device, dtype if t.is_floating_point() else t.dtype)),
            copy.deepcopy(self.standardize).to(device, dtype),
        )

    def values(self) -> dict[str, Weights | Tensor]:
        """Every tensor, for storing and digesting."""
        return {"weights": self.weights, **dict(self.standardize.named_buffers())}
