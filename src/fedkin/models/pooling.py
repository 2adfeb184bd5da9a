"""From the tokens or feature maps of one forward pass to one vector an image."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm

Pooling = Literal["class", "patches", "depths"]
Depth = list[Tensor]
"""The parts that are pooled from one layer's output, each as [images, width]."""

EARLIER = (3 / 4, 1 / 2, 1 / 4)
"""How far through the network the earlier depths lie."""
LEAST_VARIANCE = 1e-8  # the square root has no gradient at 0


class Layer(NamedTuple):
    """One layer's output. A convolution's maps count as tokens, row by row."""

    tokens: Tensor
    """[images, tokens, width]."""
    leading: int = 0
    """The class, distillation and register tokens, which stand before the patches."""


class Tokens(NamedTuple):
    """What one pass of a network gives."""

    layers: list[Layer]
    """In order, so the last is the network's own output."""
    size: Sequence[int]
    """The images' height and width."""
    summary: Tensor | None = None
    """The network's own pooled output, if it has one."""


class Source(NamedTuple):
    """What one depth is pooled from, as `last_depth` takes it."""

    summary: Tensor | None
    tokens: Tensor
    leading: int


class PoolingEncoder(nn.Module):
    """An encoder whose features are parts, pooled from its last layer and maybe earlier ones."""

    pooling: Pooling

    def tokens(self, images: Tensor, every_layer: bool = True) -> Tokens:
        """Runs the network. Unless ``every_layer``, it may keep only the last."""
        raise NotImplementedError

    def sources(self, tokens: Tokens) -> list[Source]:
        """Returns the last depth's first."""
        layers, _, summary = tokens
        earlier = earlier_layers(len(layers)) if self.pooling == "depths" else []
        return [Source(summary, *layers[-1]), *(_inner(layers[number - 1]) for number in earlier)]

    def pooled(self, tokens: Tokens) -> list[Depth]:
        return [last_depth(self.pooling, *source, tokens.size) for source in self.sources(tokens)]

    def depths(self, images: Tensor) -> list[Depth]:
        return self.pooled(self.tokens(images, every_layer=self.pooling == "depths"))

    def forward(self, images: Tensor) -> Tensor:
        return joined(self.depths(images))


def joined(depths: Sequence[Depth]) -> Tensor:
    return torch.cat([part for depth in depths for part in depth], 1)


def last_depth(
    pooling: Pooling, summary: Tensor | None, tokens: Tensor, leading: int, size: Sequence[int]
) -> Depth:
    """Returns the summary, then any patches' mean and deviation, then any centre's mean.

    Args:
        summary: The network's own pooled output. Without one, it is the class token or the mean.
        tokens: [images, tokens, width], of which the ``leading`` ones are no patches. A network
            that has none of those pools by the mean, which is then not given twice.
        size: The images' height and width.
    """
    patches = tokens[:, leading:]
    mean, deviation = _moments(patches)
    if summary is None:
        summary = tokens[:, 0] if leading else mean
    centre = _centre(patches, size) if pooling == "depths" else None
    return as_parts(pooling, leading, summary, mean, deviation, centre)


def as_parts(
    pooling: Pooling,
    leading: int,
    summary: Tensor,
    mean: Tensor,
    deviation: Tensor,
    centre: Tensor | None,
) -> Depth:
    """Returns those that a pooling keeps, in their order."""
    if pooling == "class":
        return [summary]
    parts = [summary, mean, deviation] if leading else [summary, deviation]
    return [*parts, centre] if pooling == "depths" and centre is not None else parts


def earlier_layers(layers: int) -> list[int]:
    """Returns the numbers, from 1, of the layers whose outputs are the earlier depths."""
    return sorted({round(share * layers) for share in EARLIER} - {0, layers}, reverse=True)


def _inner(layer: Layer) -> Source:
    """Standardises each token, since no norm follows an inner layer, and a few grow very large."""
    return Source(None, layer_norm(layer.tokens, layer.tokens.shape[2:]), layer.leading)


def as_tokens(output: Tensor) -> Tensor:
    """Turns a convolution's maps into [images, places, channels]. Tokens stay as they are."""
    return output.flatten(2).mT if output.ndim == 4 else output


def as_grid(patches: Tensor, size: Sequence[int]) -> Tensor:
    """Lays out patches that come row by row: [images, rows, columns, width]."""
    count, (height, width) = patches.shape[1], size
    short = max(1, round(math.sqrt(count * min(size) / max(size))))
    rows, columns = (short, count // short) if height <= width else (count // short, short)
    return patches[:, count - rows * columns :].unflatten(1, (rows, columns))


def _moments(patches: Tensor) -> tuple[Tensor, Tensor]:
    mean = patches.mean(1)
    return mean, ((patches - mean[:, None]).square().mean(1) + LEAST_VARIANCE).sqrt()


def _centre(patches: Tensor, size: Sequence[int]) -> Tensor:
    """Returns the mean over the middle half of the rows and columns."""
    grid = as_grid(patches, size)
    rows, columns = grid.shape[1:3]
    top, left = (rows + 1) // 4, (columns + 1) // 4
    return grid[:, top : rows - top, left : columns - left].mean((1, 2))
