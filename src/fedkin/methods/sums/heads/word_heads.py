"""What an exact run shares of a text's words: the sum of each site's own ridge head on them.

Summed products of words would give the pooled head. But they grow with the square of the width,
and show which words stand in one text. After a site's `correction`, this sum does about as well.
"""

import torch
from torch import Tensor

from fedkin.methods.sums.heads import ridge
from fedkin.methods.sums.heads.base import Labeled, with_one

LEAST_RECORDS = 3
"""A column of words is in a site's head only if this many of its records or groups use it."""
PENALTY = 0.3
SENTENCE_PENALTY = 4.0
"""How many times the usual penalty a sentence vector gets, since the words fit part of a label."""
WORDS_PENALTY = 2.0
"""The same for the words, in a correction."""


def site_head(words: Tensor, targets: Tensor, weights: Tensor, groups: Tensor) -> Tensor:
    """Returns a site's ridge head on the columns that are common there: [width + 1, outputs].

    Args:
        groups: The number of each example's group.
    """
    head = words.new_zeros(words.shape[1] + 1, targets.shape[1])
    if len(groups.unique()) < LEAST_RECORDS:
        return head
    used = words.new_zeros(int(groups.max()) + 1, words.shape[1]).index_add(0, groups, words.abs())
    is_common = (used > 0).sum(0) >= LEAST_RECORDS
    fitted = ridge.fit(with_one(words[:, is_common]), targets, weights, PENALTY)
    head[:-1][is_common], head[-1] = fitted[:-1], fitted[-1]
    return head


def share(labels: Tensor | int, in_all: Tensor) -> Tensor:
    """Returns what a site's head is multiplied by in the sum, given its labels and all sites'.

    The heads of few labels have little in common, so their mean would be far too short. These
    shares have a sum of squares of 1, which keeps the length of heads that are orthogonal.
    """
    return torch.sqrt(labels / in_all)


def correction(head: Tensor, own: Labeled, words: int, penalty: float) -> Tensor:
    """Returns `ridge.own_correction` on all rows, of which the last ``words`` are of words.

    It stays at the site, and so reads the rare words too.
    """
    scales = head.new_full((len(head),), SENTENCE_PENALTY**-0.5)
    scales[-1 - words : -1], scales[-1] = WORDS_PENALTY**-0.5, 1
    residuals, weights = ridge.unexplained(head, own), ridge.OWN_WEIGHT * own.weights
    return scales[:, None] * ridge.fit(own.features * scales, residuals, weights, penalty)
