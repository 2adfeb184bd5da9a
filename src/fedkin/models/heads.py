"""Heads that objectives put on top of an encoder."""

from collections import OrderedDict

from torch import nn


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
