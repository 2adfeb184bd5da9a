"""Encoders without convolutions. Many sites train them at once, on the dense fast path."""

from torch import nn


def linear() -> nn.Module:
    """No encoder at all: with its head, this is softmax regression."""
    return nn.Flatten()


def mlp(inputs: int, width: int) -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(inputs, width), nn.ReLU())
