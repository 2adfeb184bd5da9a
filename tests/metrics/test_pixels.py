"""Pixel scores from counts, against scikit-learn on all the pixels."""

import numpy as np
import pytest
from sklearn.metrics import average_precision_score, f1_score, precision_recall_curve

from fedkin.metrics.pixels import PixelCounts

SCALES = {
    "signed": lambda values: values,
    "tiny": lambda values: 1e-20 * values,
    "huge": lambda values: 1e6 * np.exp(values),
    "probabilities": lambda values: 1 / (1 + np.exp(-values)),
    "tied": lambda values: values.round(),
}


@pytest.mark.parametrize("scale", SCALES.values(), ids=SCALES)
def test_the_scores_are_those_of_all_pixels_together_on_any_scale(scale):
    rng, counts = np.random.default_rng(0), PixelCounts()
    masks = [rng.random(shape) < share for shape, share in [((40, 30), 0.2), ((9, 70), 0)]]
    maps = [scale(rng.normal(size=mask.shape) + 2 * mask - 1) for mask in masks]
    for pair in zip(maps, masks, strict=True):
        counts.add(*pair)
    values, truth = (np.concatenate([each.ravel() for each in own]) for own in (maps, masks))
    precision, recall, _ = precision_recall_curve(truth, values)
    assert counts.scores(None) == {
        "pixel_average_precision": pytest.approx(
            100 * average_precision_score(truth, values), 1e-3
        ),
        "pixel_chance": pytest.approx(100 * truth.mean()),
        "dice": pytest.approx(
            200 * np.max(precision * recall / (precision + recall + 1e-12)), 2e-3
        ),
        "dice_cut": None,
        "masks": 2,
    }
    assert counts.scores(0.5)["dice"] == pytest.approx(100 * f1_score(truth, values >= 0.5))


def test_without_a_marked_pixel_there_is_no_score():
    counts = PixelCounts()
    counts.add(np.ones((2, 2)), np.zeros((2, 2), bool))
    assert counts.scores(0.5)["pixel_average_precision"] is counts.scores(None)["dice"] is None
