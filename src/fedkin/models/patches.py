"""The grid of patches that an encoder computes before it pools them, and heads that read it."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm

from fedkin.errors import InputError
from fedkin.models.adapted import without_adapter
from fedkin.models.pooling import PoolingEncoder, Tokens, as_grid, joined

Span = tuple[float, float]
"""Some layers, from one share of the network's depth to another. (1, 1) is the last layer."""
PATCHES = "patches"
"""Names a network's child that is a `PatchHead`."""


class PatchHead(nn.Module):
    """A network's child that reads the grid. Among the other children it passes its inputs on."""

    spans: Sequence[Span]

    @property
    def has_map(self) -> bool:
        """False if the site had nothing to fit it to."""
        return True

    def forward(self, inputs: Tensor) -> Tensor:
        return inputs

    def map(self, grid: Tensor) -> Tensor:
        """Returns a value for each place: [examples, rows, columns]."""
        raise NotImplementedError

    def outputs(self, grid: Tensor, outputs: Tensor) -> Tensor:
        """Returns the model's outputs, given those of the rest of its network."""
        raise NotImplementedError


class OnPatches(nn.Module):
    """A whole model, from raw images to outputs, whose head has a `PatchHead`."""

    def __init__(self, encoder: nn.Module, head: nn.Sequential) -> None:
        super().__init__()
        self.encoder, self.head = encoder, head

    @property
    def patches(self) -> PatchHead:
        return next(layer for layer in self.head.modules() if isinstance(layer, PatchHead))

    def forward(self, images: Tensor) -> Tensor:
        base, adapter = without_adapter(self.encoder)
        features, grid = features_and_grid(base, images, self.patches.spans)
        return self.outputs(adapter(features), grid)

    def outputs(self, features: Tensor, grid: Tensor) -> Tensor:
        """Takes what the encoder gives. Any temperature comes after the patches' part."""
        for name, layer in self.head.named_children():
            features = layer(features)
            if name == "network":
                features = self.patches.outputs(grid, features)
        return features


def grid_of(tokens: Tokens, spans: Sequence[Span]) -> Tensor:
    """Returns [images, rows, columns, width]: for each span, the mean of its standardised layers.

    A convolutional network's layers differ in shape. A span then has only those like its last,
    and the grids of several are enlarged to the finest.
    """
    count, grids = len(tokens.layers), []
    for span in spans:
        first, last = (max(1, round(share * count)) for share in span)
        patches = [each[:, leading:] for each, leading in tokens.layers[first - 1 : last]]
        alike = [each.float() for each in patches if each.shape[1:] == patches[-1].shape[1:]]
        total = sum(layer_norm(each, each.shape[2:]) for each in alike)
        grids.append(as_grid(torch.as_tensor(total) / len(alike), tokens.size))
    finest = max(grid.shape[1:3] for grid in grids)
    return torch.cat([_enlarged(grid, finest) for grid in grids], 3)


def features_and_grid(
    base: nn.Module, images: Tensor, spans: Sequence[Span]
) -> tuple[Tensor, Tensor]:
    """Gives both from one pass of a base from `without_adapter`, which takes raw images."""
    network = with_patches(base.get_submodule("network"))
    tokens = network.tokens(base.get_submodule("standardize")(images))
    return joined(network.pooled(tokens)), grid_of(tokens, spans)


@torch.no_grad()
def grid_shape(
    encoder: nn.Module, shape: tuple[int, ...], spans: Sequence[Span]
) -> tuple[int, ...]:
    """Returns the rows, columns and width of the grid of one image of that shape."""
    network = with_patches(encoder).eval()
    blank = torch.zeros(1, *shape).to(next(network.parameters()))
    return tuple(grid_of(network.tokens(blank), spans).shape[1:])


def with_patches(encoder: nn.Module) -> PoolingEncoder:
    found = next((each for each in encoder.modules() if isinstance(each, PoolingEncoder)), None)
    if found is None:
        raise InputError(
            "Anomalies and masks need images, and an encoder that keeps its patches. Set "
            'model.weights = "facebook/dinov2-small", or give a ResNet model.pooling = "patches".'
        )
    return found


def _enlarged(grid: Tensor, size: Sequence[int]) -> Tensor:
    if tuple(grid.shape[1:3]) == tuple(size):
        return grid
    maps = nn.functional.interpolate(grid.permute(0, 3, 1, 2), tuple(size), mode="bilinear")
    return maps.permute(0, 2, 3, 1)
