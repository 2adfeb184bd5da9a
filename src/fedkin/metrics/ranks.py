"""Each example's part in an AUC, from which DeLong's variance follows."""

import math

import torch
from torch import Tensor


def pairs_in_order(scores: Tensor, targets: Tensor) -> Tensor:
    """Counts the pairs of each example in which the 1 scores above the 0. A tie counts half."""
    counts = torch.zeros_like(scores)
    for kind, sign in ((1, 1), (0, -1)):
        own = (sign * scores[targets == kind]).contiguous()
        others = (sign * scores[targets == 1 - kind]).sort().values
        below = torch.searchsorted(others, own) + torch.searchsorted(others, own, right=True)
        counts[targets == kind] = below.to(counts) / 2
    return counts


def centred_by_kind(values: Tensor, targets: Tensor) -> Tensor:
    """Subtracts the mean of each kind, so that the squares add up to an unbiased variance."""
    centred = torch.zeros_like(values)
    for own in (targets == 0, targets == 1):
        if (count := int(own.sum())) > 1:
            centred[own] = (values[own] - values[own].mean()) * math.sqrt(count / (count - 1))
    return centred
