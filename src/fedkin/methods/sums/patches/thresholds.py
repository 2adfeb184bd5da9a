"""The score that a stated share of new good images will exceed, from held-out scores."""

import math

import numpy as np
import scipy
from numpy.typing import NDArray
from torch import Tensor

SPREAD, SPREAD_WEIGHT = 0.07, 3
"""The prior for the deviation of good images' log scores, and its degrees of freedom."""
TAKING_OVER = (0.5, 2.5)
"""How many scores are expected above a quantile when it starts to count, and when it alone does."""
PLAINLY_ODD = 2.5
"""Unlabeled images that lie this many deviations above the median are taken for defects."""
LEAST_SCORE = 0.5
"""Copies of a blank image score 0. Other good images score about 1."""


def fewest_to_vouch(false_alarms: float) -> int:
    """Returns how many good images can show that rate, whatever their scores' distribution."""
    return math.ceil(1 / false_alarms) - 1


def from_good(scores: Tensor, groups: int, false_alarms: float) -> float:
    """Takes the scores of good images, of which ``groups`` are independent.

    A new score exceeds the k-th of n with probability 1 - k / (n + 1), as in conformal prediction.
    With few scores that is the largest or near it, and one odd image decides it. So it takes over
    by degrees from the quantile of a predictive distribution of the log scores.
    """
    logs = _logs(scores)
    predicted = logs.mean() + _reach(logs.std(), groups, false_alarms)
    rank = (1 - false_alarms) * (groups + 1) / groups * len(logs)
    seen = np.interp(rank, 1 + np.arange(len(logs)), np.sort(logs))
    return math.exp(np.interp(groups * false_alarms, TAKING_OVER, (predicted, seen)))


def from_unlabeled(scores: Tensor, groups: int, false_alarms: float) -> float:
    """Takes the scores of images of which most are good, by their median and absolute deviation.

    Defects can only raise the threshold `from_good`, so that is an upper bound.
    """
    logs = _logs(scores)
    logs = logs[logs <= np.median(logs) + PLAINLY_ODD * _spread(logs)]
    predicted = math.exp(np.median(logs) + _reach(_spread(logs), groups, false_alarms))
    return min(predicted, from_good(scores, groups, false_alarms))


def guessed(images: float, false_alarms: float) -> float:
    """Serves a Gaussian of that many images, where none can be held out.

    New good images' scores were about this high on photographs of roads, tiles and solar cells.
    """
    return (1.3 + 0.55 / images) * math.exp(SPREAD * scipy.stats.norm.isf(false_alarms))


def rise_for_a_group(good: Tensor, groups: int, false_alarms: float, images: int) -> float:
    """Returns the factor on the threshold that keeps the rate for the highest of several scores.

    It takes the images to be independent (Sidak). Ones that are alike give fewer false alarms.

    Args:
        good: Held-out scores, of which ``groups`` are independent. There may be none.
    """
    raised, usual = (
        from_good(good, groups, rate) if len(good) else guessed(1, rate)
        for rate in (1 - (1 - false_alarms) ** (1 / images), false_alarms)
    )
    return max(1.0, raised / usual)


def _reach(deviation: float, count: int, false_alarms: float) -> float:
    """Returns how far above a normal sample's mean the quantile of a new value's Student's t is."""
    freedom = SPREAD_WEIGHT + count - 1
    variance = (SPREAD_WEIGHT * SPREAD**2 + count * deviation**2) / freedom
    return float(scipy.stats.t.isf(false_alarms, freedom)) * math.sqrt(variance * (1 + 1 / count))


def _spread(logs: NDArray[np.float64]) -> float:
    return float(scipy.stats.median_abs_deviation(logs, scale="normal"))


def _logs(scores: Tensor) -> NDArray[np.float64]:
    return scores.cpu().double().clamp(min=LEAST_SCORE).log().numpy()
