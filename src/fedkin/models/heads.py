"""Heads that objectives put on top of an encoder."""

from torch import nn


def mlp_head(inputs: int, hidden: int, outputs: int, batch_norm: bool = False) -> nn.Sequential:
    """Linear, optional BatchNorm, ReLU, Linear; or one Linear if ``hidden`` is 0."""
    if not hidden:
        return nn.Sequential(nn.Linear(inputs, outputs))
    norm = nn.BatchNorm1d(hidden) if batch_norm else nn.Identity()
    return nn.Sequential(nn.Linear(inputs, hidden), norm, nn.ReLU(), nn.Linear(hidden, outputs))
