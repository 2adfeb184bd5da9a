"""How much each depth of an encoder counts at a site, and the images' centre, by its labels.

Each depth counts some fraction as much as the one after it, and the centre has one share of every
depth. So there are two numbers to find, which a few labels can do where they could not settle a
share for each part. Two depths of one part each, such as a text's sentence vector and its words,
have one number: the share of the second.
"""

import torch
from torch import Tensor
from torch.nn.functional import one_hot

USUAL_FRACTION, FRACTION_DEVIATION = 0.5, 0.3
FRACTIONS = torch.linspace(0, 1, 5, dtype=torch.float64)
CENTRE_DEVIATION = 0.2
"""Around 0, since not every kind of image has its subject there."""
CENTRES = torch.linspace(0, 0.45, 4, dtype=torch.float64)
USUAL_SECOND, SECOND_DEVIATION = 0.55, 0.2
SECONDS = torch.linspace(0.1, 0.9, 5, dtype=torch.float64)
NOISES = torch.tensor([0.03, 0.1, 0.3, 1, 3], dtype=torch.float64)
"""The variances of a label's error that are allowed for, over that of the head's scores."""
MOST_LABELS = 200
"""More would add to the cost, and hardly change the result."""


def falling(fraction: Tensor, depths: int) -> Tensor:
    """Returns the shares, last depth first, along a new last axis."""
    weights = fraction[..., None] ** torch.arange(depths)
    return weights / weights.sum(-1, keepdim=True)


def shares(kernels: Tensor, labels: Tensor) -> Tensor:
    """Returns the posterior mean of the shares: [depths, 2], for the whole image and its centre.

    Args:
        kernels: Their products of the labeled examples: [depths, 2, examples, examples].
            Depths of one part have 1 in place of 2, here and in the result.
    """
    if kernels.shape[1] == 1:
        of_second = -((SECONDS - USUAL_SECOND) / SECOND_DEVIATION).square() / 2
        pairs = torch.stack([1 - SECONDS, SECONDS], 1)
        return _posterior(of_second, pairs, kernels[:, 0], labels)[:, None]
    places = torch.stack([1 - CENTRES, CENTRES], 1)
    of_places = -(CENTRES / CENTRE_DEVIATION).square() / 2
    of_depths = -((FRACTIONS - USUAL_FRACTION) / FRACTION_DEVIATION).square() / 2
    as_usual = torch.tensordot(of_places.softmax(0) @ places, kernels, ([0], [1]))
    by_depth = _posterior(of_depths, falling(FRACTIONS, len(kernels)), as_usual, labels)
    by_place = torch.tensordot(by_depth, kernels, 1)
    return by_depth.outer(_posterior(of_places, places, by_place, labels))


def _posterior(log_prior: Tensor, candidates: Tensor, kernels: Tensor, labels: Tensor) -> Tensor:
    if 1 < len(labels.unique()) < len(labels):  # otherwise no pairs are there to tell apart
        log_prior = log_prior + log_evidence(torch.tensordot(candidates, kernels, 1), labels)
    return log_prior.softmax(0) @ candidates


def log_evidence(kernels: Tensor, labels: Tensor) -> Tensor:
    """Returns the log marginal likelihood of ridge regression with each kernel, up to a constant.

    That is a Gaussian process on the centred one-hot labels, with an intercept, at its best scale.
    """
    targets = one_hot(labels.unique(return_inverse=True)[1]).to(kernels)
    targets -= targets.mean(0)
    values, vectors = torch.linalg.eigh(kernels + 1)
    variances = values.clamp(min=0) + NOISES[:, None, None]
    misfit = ((vectors.mT @ targets).square().sum(-1) / variances).sum(-1)
    deviance = len(labels) * misfit.log() + variances.log().sum(-1)
    log_likelihoods: Tensor = -(targets.shape[1] - 1) / 2 * deviance
    return log_likelihoods.logsumexp(0)


def independent(labels: Tensor, groups: Tensor) -> Tensor:
    """Returns the positions of at most `MOST_LABELS` examples, one for each class of a group.

    Early depths know a patient's images by their colour, which says nothing of the next patient.
    """
    pairs = (groups * (1 + labels.max()) + labels).tolist()
    chosen = torch.tensor(sorted({pair: at for at, pair in enumerate(pairs)}.values()))
    return chosen[:: 1 + len(chosen) // (MOST_LABELS + 1)]
