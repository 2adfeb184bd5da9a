"""The layers that encoders share, and the heads that objectives put on top of one."""

import math
from collections import OrderedDict
from typing import Literal, cast

import torch
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool1d, layer_norm

Norm = Literal["batch", "group", "layer", "none"]


class LayerNorm(nn.Module):
    """Standardises each example over all its channels and positions. It learns nothing."""

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim == 4 and x.stride(1) == 1:  # channels last: the same numbers, without a copy
            pixels = x.permute(0, 2, 3, 1)
            return layer_norm(pixels, pixels.shape[1:]).permute(0, 3, 1, 2)
        return layer_norm(x, x.shape[1:])


class AveragePool1d(nn.Module):
    """This is torch's adaptive pooling as a matrix product, which mps and ONNX take at any size."""

    weights: Tensor

    def __init__(self, steps: int, pooled: int) -> None:
        super().__init__()
        starts, at = torch.arange(pooled) * steps, torch.arange(steps)[:, None]
        is_inside = (starts // pooled <= at) & (at * pooled < starts + steps)
        self.register_buffer("weights", is_inside / is_inside.sum(0), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return x @ self.weights


class AveragePool(nn.AdaptiveAvgPool2d):
    """This is torch's adaptive pooling, also on mps for sizes that the output's do not divide."""

    def forward(self, x: Tensor) -> Tensor:
        if x.device.type != "mps":
            return super().forward(x)
        # Pooling is linear and separable, so pooling an identity matrix gives each axis's weights.
        down, across = (
            adaptive_avg_pool1d(torch.eye(side), pooled).to(x)
            for side, pooled in zip(
                x.shape[2:], cast(tuple[int, int], self.output_size), strict=True
            )
        )
        return down.T @ x @ across


def norm_layer(norm: Norm, channels: int, spatial: bool = True) -> nn.Module:
    if norm == "batch":
        return nn.BatchNorm2d(channels) if spatial else nn.BatchNorm1d(channels)
    if norm == "layer":
        return LayerNorm()
    if norm == "group":
        return nn.GroupNorm(math.gcd(8, channels), channels)
    return nn.Identity()


def he_initialize(module: nn.Module, mode: Literal["fan_in", "fan_out"] = "fan_in") -> None:
    """He et al. (2015): unlike torch's default, keeps the signal's size through ReLU layers."""
    for layer in module.modules():
        if isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Linear):
            nn.init.kaiming_normal_(layer.weight, mode=mode, nonlinearity="relu")
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)


def takes_channels_last(module: nn.Module) -> bool:
    """Convolutions are faster in that layout, but a user's own layer may `view` its input."""
    layers = list(module.modules())
    known = all(type(layer).__module__.startswith(("torch.nn.", "fedkin.")) for layer in layers)
    return known and any(isinstance(layer, nn.Conv2d) for layer in layers)


def to_channels_last(images: Tensor) -> Tensor:
    # Unlike `contiguous`, this also marks a single channel as last.
    return images.clone(memory_format=torch.channels_last) if images.ndim == 4 else images


def mlp_head(inputs: int, hidden: int, outputs: int, batch_norm: bool = False) -> nn.Sequential:
    """Linear, optional BatchNorm, ReLU, Linear; or one Linear if ``hidden`` is 0."""
    if not hidden:
        return nn.Sequential(nn.Linear(inputs, outputs))
    norm = nn.BatchNorm1d(hidden) if batch_norm else nn.Identity()
    return nn.Sequential(nn.Linear(inputs, hidden), norm, nn.ReLU(), nn.Linear(hidden, outputs))


def predictive_network(
    encoder: nn.Module, features: int, hidden: int, embedding: int, has_predictor: bool
) -> nn.Sequential:
    """BYOL's and SimSiam's: the encoder, a projector and a predictor."""
    projector = mlp_head(features, hidden, embedding, batch_norm=True)
    predictor = (
        mlp_head(embedding, hidden, embedding, batch_norm=True) if has_predictor else nn.Identity()
    )
    return nn.Sequential(OrderedDict(encoder=encoder, projector=projector, predictor=predictor))
