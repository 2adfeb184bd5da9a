"""The parts of the head on masks, each against a slow and obvious version."""

import itertools
import math

import torch

from fedkin.methods.sums.masks.correcting import Shown
from fedkin.methods.sums.masks.regions import corrected, scores_of


def normal(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def test_a_cells_score_is_the_weighted_mean_of_the_windows_that_hold_it():
    rows, head = torch.cat([normal(2, 3, 5), torch.ones(2, 3, 1)], 2), normal(6, 64)
    total, weights = torch.zeros(2, 8, 12, dtype=torch.float64)
    for row, column, down, across in itertools.product(range(2), range(3), range(8), range(8)):
        cell = 4 * row + down - 2, 4 * column + across - 2
        if 0 <= cell[0] < 8 and 0 <= cell[1] < 12:
            weight = math.exp(-((down - 3.5) ** 2 + (across - 3.5) ** 2) / 8)
            total[cell] += weight * rows[row, column] @ head[:, 8 * down + across]
            weights[cell] += weight
    torch.testing.assert_close(scores_of(rows[None], head[None])[0, 0], total / weights)


def test_a_class_that_the_site_has_not_labeled_keeps_its_probability():
    logits, change = normal(5, 4), 3 * normal(5, 4, seed=1)
    logits[:, 3] = -1e6
    found = corrected(logits, change, torch.tensor(0.5), torch.tensor([1.0, 1, 0, 0]))
    torch.testing.assert_close(found.softmax(1)[:, 2:], logits.softmax(1)[:, 2:])
    torch.testing.assert_close(found[:, :2].diff(), (logits / 2 + change)[:, :2].diff())


def accuracies(in_logits, in_region, in_peak):
    """Returns those of 2,000 new images without and with a correction that 60 others fitted."""
    labels = torch.arange(2060) % 3
    classes = torch.eye(3, dtype=torch.float64)[labels]
    regions, logits = normal(2060, 20), in_logits * (normal(2060, 3, seed=1) + in_logits * classes)
    regions[:, :3] += in_region * classes
    regions[:, -1] += in_peak * labels
    shown = Shown(regions, logits, labels, torch.arange(2060) % 5, weighs_classes_alike=True)
    correction = shown.only(torch.arange(60)).correction(torch.zeros(3))
    both = logits[60:], correction.of(regions[60:], logits[60:])
    return [float((own.argmax(1) == labels[60:]).double().mean()) for own in both]


def test_the_region_and_its_peak_each_correct_weak_logits():
    for before, after in (accuracies(0.5, 4, 0), accuracies(0.5, 0, 6)):
        assert before < 0.55 and after > before + 0.15


def test_a_region_that_says_nothing_does_no_harm():
    before, after = accuracies(1.5, 0, 0)
    assert after > before - 0.01
