"""Predicting a number, with an interval, and the scores of that."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from fedkin.core.state import Values
from fedkin.metrics.base import (
    FEWEST_EXAMPLES,
    Figure,
    Metrics,
    Reading,
    Sums,
    Yardstick,
    Z,
    design_effect,
    if_too_few,
    written,
)
from fedkin.tasks.base import Array, Expansion, Task

REACH_OF_90 = 1.6448536269514722
"""A 90% interval reaches this many deviations to either side."""
ANSWERS = {
    "value": (1, 0, 0, 0, 1, 0, 0),
    "low": (0, 0, 1, 0, 0, 1, 0),
    "high": (0, 0, 0, 1, 0, 0, 1),
}
"""Each as a sum of the outputs that `restored` gives."""
DIGITS_OF_A_DEVIATION = 5
WIDEST = 50  # keeps the exponential finite, whatever sums a site sends


class Regression(Task):
    """The loss is half the squared error, in a scale that the run measures. See `restored`."""

    name = "number"
    description = "a number"
    strata = ("value",)
    has_unit = True
    target = "one finite number"
    answer_columns: ClassVar = ANSWERS

    def metrics(self, classes: Sequence[str]) -> Metrics:
        return NumberMetrics()

    def expand(self, scores: Array, targets: Array) -> Expansion:
        errors = scores - targets[:, None]
        return Expansion(np.square(errors).sum() / 2, errors, np.ones_like(errors), lambda d: d)

    def outputs(self, scores: Tensor, deviation: Tensor) -> Tensor:
        return torch.cat([scores, deviation.expand_as(scores)], 1)

    def doubts(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """A target is doubtful from three of the model's deviations away."""
        squares = _squares(outputs, targets)
        return (squares / (squares + (1.5 * outputs[:, 1]).square())).nan_to_num(0)

    def answers(self, outputs: Tensor, classes: Sequence[str]) -> dict[str, list[Any]]:
        """A number that is large beside its deviation gets more digits than float32 holds."""
        answers = _answers(outputs.double())
        apart = (answers.abs().amax(1) / outputs[:, 1]).log10().nan_to_num(0)
        digits = (apart + DIGITS_OF_A_DEVIATION).clamp(7, 15).int().tolist()
        return {
            name: [float(f"{value:.{count}g}") for value, count in zip(own, digits, strict=True)]
            for name, own in zip(ANSWERS, answers.T.tolist(), strict=True)
        }


def restored(scores: Tensor, reach: Tensor, scale: Tensor, is_never_negative: Tensor) -> Tensor:
    """Returns a model's outputs, in the target's own unit.

    They are a mean, a deviation and the two ends of a 90% interval. Three more hold what float32
    rounded off the mean and the ends, since 1e9 + 0.5 would otherwise be 1e9.

    Args:
        reach: Where the interval begins and ends, from the score.
        scale: The origin of the scores, in a large and a small part, and their unit.
    """
    large, small, unit = scale[0], scale[1], scale[2]
    answers = small + unit * torch.cat([scores, scores + reach], 1)
    rounded = large + answers
    rests = answers - (rounded - large)  # Dekker (1971)
    is_cut = is_never_negative & (rounded + rests <= 0)
    rounded, rests = rounded.masked_fill(is_cut, 0), rests.masked_fill(is_cut, 0)
    deviation = unit * (reach[..., 1:] - reach[..., :1]) / (2 * REACH_OF_90)
    return torch.cat([rounded[:, :1], deviation.expand_as(scores), rounded[:, 1:], rests], 1)


def _answers(outputs: Tensor) -> Tensor:
    """Returns the value and its interval's ends. A mean and a deviation alone give normal ones."""
    if outputs.shape[-1] == len(ANSWERS["value"]):
        return outputs @ outputs.new_tensor(list(ANSWERS.values())).T
    return outputs.reshape(-1, 2) @ outputs.new_tensor([[1, 1, 1], [0, -REACH_OF_90, REACH_OF_90]])


def _squares(outputs: Tensor, targets: Tensor) -> Tensor:
    return (_answers(outputs)[:, 0] - targets).square()


class NumberMetrics(Metrics):
    """These metrics score a value and an interval for each example."""

    main: ClassVar[Figure] = Figure("rmse", "RMSE", ".4g")
    others: ClassVar[tuple[Figure, ...]] = (
        Figure("mae", "mean error", ".4g"),
        Figure("site_mean_rmse", "RMSE of the site's mean", ".4g"),
        Figure("coverage", "within the 90% interval, %"),
    )

    def nothing(self) -> tuple[Tensor, Tensor]:
        return torch.zeros(0).double(), torch.zeros(0).double()  # these join outputs of any width

    def sums(self, outputs: Tensor, targets: Tensor) -> Sums:
        values, lows, highs = _answers(outputs).T
        errors = (values - targets).abs()
        return {
            "examples": errors.new_tensor(len(errors)),
            "errors": errors.sum(),
            "squares": errors.square().sum(),
            "fourths": errors.pow(4).sum(),
            "covered": ((lows <= targets) & (targets <= highs)).double().sum(),
            "around_mean": (targets - targets.mean()).double().square().sum(),
        }

    def influence(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Returns each example's squared error, less their mean."""
        squares = _squares(outputs, targets)
        return squares - squares.mean()

    def summary(self, sums: Sums) -> Values:
        examples = float(sums["examples"])
        mean = {name: float(total) / (examples or 1) for name, total in sums.items()}
        variance = design_effect(sums) * max(0, mean["fourths"] - mean["squares"] ** 2)
        reach = Z * math.sqrt(variance / (examples or 1))
        # A mean of squares is skewed, so the interval is even around its logarithm.
        error, factor = (
            math.sqrt(mean["squares"]),
            math.exp(min(WIDEST, reach / (2 * mean["squares"] or 1))),
        )
        scores = {
            "rmse": error,
            "rmse_interval": [error / factor, error * factor],
            "mae": mean["errors"],
            "site_mean_rmse": math.sqrt(mean["around_mean"]),
            "coverage": 100 * mean["covered"],
        }
        return scores if examples else dict.fromkeys(scores)

    def gaps(self, outputs: Tensor, baseline: Tensor, targets: Tensor) -> Tensor:
        """Sums the differences of the squared errors, and their squares."""
        gaps = _squares(outputs, targets) - _squares(baseline, targets)
        return torch.stack([gaps.sum(), gaps.square().sum()])

    def gain(self, gaps: Tensor, sums: Sums) -> Values:
        if (examples := float(sums["examples"])) < 2:
            return {"gain_interval": None}
        own = float(sums["squares"]) / examples
        gap, square = (gaps / examples).tolist()
        reach = Z * math.sqrt(design_effect(sums) * max(0, square - gap**2) / (examples - 1))
        both = math.sqrt(own) + math.sqrt(max(0, own - gap)) or 1  # a - b = (a^2 - b^2) / (a + b)
        return {"gain_interval": [(gap - reach) / both, (gap + reach) / both]}

    def are_possible(self, sums: Sums) -> bool:
        return all(bool(each >= 0) for each in sums.values())

    def sentences(self, scores: Values) -> list[str]:
        values = scores["rmse"], *scores["rmse_interval"], scores["site_mean_rmse"]
        error, low, high, guess = (written(value, self.main) for value in values)
        return [
            f"The root mean squared error is {error} ({low} to {high}). "
            f"Always answering the site's mean gives {guess}.",
            f"The 90% intervals hold {scores['coverage']:.1f}% of the true values.",
        ]

    def yardstick(self, scores: Values) -> Yardstick:
        figure = self.main._replace(form=".3g")
        return Yardstick(figure, "root mean squared error", guessing="Guessing a site's mean")

    def reading(self, scores: Values, yardstick: Yardstick) -> Reading:
        error = written(scores["rmse"], yardstick.figure)
        claim = f"The model's answers are typically off by {error}"
        remark = "These are in the unit of the number predicted."
        return Reading(claim, scores["site_mean_rmse"], if_too_few(scores["test"]), (remark,))

    def warnings(self, scores: Values) -> Iterator[str]:
        if scores["test"] >= FEWEST_EXAMPLES and scores["rmse"] >= scores["site_mean_rmse"]:
            yield "The model does no better than always answering the site's mean."
