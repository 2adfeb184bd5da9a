"""A site's examples as a linear head reads them, and such a head as one matrix."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, one_hot, pad

from fedkin.core import Batch, Site, Weights

MOST_UNLABELED = 4096
"""A site learns from an evenly spaced sample of at most this many unlabeled examples."""


class UnitParts(nn.Module):
    """This layer centres the features, and scales each of their equal parts to unit length."""

    centre: Tensor

    def __init__(self, features: int, parts: int) -> None:
        super().__init__()
        self.parts = parts
        self.register_buffer("centre", torch.zeros(features))

    def forward(self, features: Tensor) -> Tensor:
        parts = (features - self.centre).reshape(-1, self.parts, len(self.centre) // self.parts)
        return normalize(parts, dim=2).flatten(1)


@dataclass(frozen=True)
class Labeled:
    """These are one site's labeled examples."""

    features: Tensor
    """Each row ends with a 1, for the intercept: [examples, features + 1]."""
    targets: Tensor
    """One-hot: [examples, classes]."""
    weights: Tensor
    """What makes every class count alike: [examples]."""

    @classmethod
    def of(cls, site: Site, model: Weights, counts: Tensor | None = None) -> "Labeled":
        """Reads them. The weights even out ``counts`` of each class, or else the site's own."""
        batches = list(site.records())
        features = _features(site, model, batches)
        labels = torch.cat([site.sizes[:0], *(batch.labels[0] for batch in batches)])
        targets = one_hot(labels, model.params["head.bias"].shape[1]).to(features)
        weights = class_weights(targets.sum(0) if counts is None else counts)
        return cls(features, targets, weights[labels])


def unlabeled_features(site: Site, model: Weights) -> Tensor:
    """Returns the site's unlabeled examples, in the form of `Labeled.features`."""
    features = _features(site, model, site.unlabeled())
    return features[:: 1 + len(features) // (MOST_UNLABELED + 1)]


def class_weights(counts: Tensor) -> Tensor:
    """Returns the weight of one example of each class. The mean over all examples is 1."""
    return counts.sum() / counts.count_nonzero().clamp(min=1) / counts.clamp(min=1)


def zero_head(features: int, classes: int) -> nn.Linear:
    head = nn.Linear(features, classes)
    nn.init.zeros_(head.weight)
    nn.init.zeros_(head.bias)
    return head


def head_of(model: Weights) -> Tensor:
    """Returns a copy of the model's head, with the intercept last: [features + 1, classes]."""
    return torch.cat([model.params["head.weight"][0].T, model.params["head.bias"]])


def with_head(model: Weights, head: Tensor) -> Weights:
    """Sets the model's head in place."""
    model.params["head.weight"][0] = head[:-1].T
    model.params["head.bias"][0] = head[-1]
    return model


def _features(site: Site, model: Weights, batches: Iterable[Batch]) -> Tensor:
    chunks = [site.forward(model, b.inputs, until="unit", training=False)[0] for b in batches]
    return pad(torch.cat([model.buffers["unit.centre"][:0], *chunks]), (0, 1), value=1.0)
