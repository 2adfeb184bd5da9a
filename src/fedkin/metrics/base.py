"""The form that the metrics of every task have, and their 95% intervals."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import ClassVar, NamedTuple

from torch import Tensor

from fedkin.core.state import Values

Sums = dict[str, Tensor]
"""Tensors in float64, whose shapes do not depend on the examples, and which add over sites."""
LOWER_IS_BETTER = frozenset({"log_loss", "calibration_error", "rmse"})

Z = 1.959964
FEWEST_EXAMPLES, FEWEST_OF_A_KIND = 20, 10
"""With fewer examples than these, or fewer events or defects, an interval cannot be trusted."""


class Figure(NamedTuple):
    """A figure is one entry of results.json, as a table shows it."""

    name: str
    title: str
    form: str = ".1f"


class Yardstick(NamedTuple):
    """This is the one score to judge a model by, and how to say it to someone outside the field."""

    figure: Figure
    name: str
    """The score's name within a sentence."""
    unit: str = ""
    prefix: str = ""
    """What the names of its baselines and of its gains start with, in results.json."""
    guessing: str = "Guessing"
    """What scores `Reading.guess`, at the start of a sentence."""


class Reading(NamedTuple):
    """This is what some scores say by a `Yardstick`."""

    claim: str
    """How good the model is, as a sentence without its full stop."""
    guess: float | None
    """The score of a model that has learnt nothing."""
    too_few: str | None
    """What was scored, such as "3 events", if that is too little to judge by."""
    remarks: tuple[str, ...] = ()
    """Sentences without which the claim could mislead."""


class Metrics(ABC):
    """Metrics turn a model's outputs into sums at a site, and any total of sums into scores.

    Outputs are [examples, outputs] in float64, targets are as `Batch.labels` gives them, and both
    are on the CPU. There may be no examples.
    """

    main: ClassVar[Figure]
    """The score that `alone` and `isolated` give too. Its interval is ``NAME_interval``."""
    others: ClassVar[tuple[Figure, ...]] = ()
    """The other scores that are single numbers."""
    has_temperature: ClassVar[bool] = False
    """Whether outputs are logits, which a temperature calibrates."""

    @abstractmethod
    def nothing(self) -> tuple[Tensor, Tensor]:
        """Returns the outputs and the targets of no examples."""

    @abstractmethod
    def sums(self, outputs: Tensor, targets: Tensor) -> Sums:
        """Returns the few sums that `summary` needs."""

    def influence(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Returns each example's centred part in the main score. Zeros say nothing of it."""
        return outputs.new_zeros(len(outputs))

    def dependence(self, outputs: Tensor, targets: Tensor, groups: Tensor) -> Sums:
        """Returns sums of what the examples' `crowding` adds to the variance of the scores."""
        return {"crowding": crowding(self.influence(outputs, targets), groups).sum()}

    def with_offsets(self, offsets: Tensor | None) -> "Metrics":
        """Returns metrics for logits whose probabilities need those offsets, and answers do not."""
        return self

    def details(self, outputs: Tensor, targets: Tensor) -> Sums:
        """Returns long sums, such as histograms, which leave a site only for the total."""
        return {}

    @abstractmethod
    def summary(self, sums: Sums) -> Values:
        """Returns the entries of results.json. The `details` may be among the sums, or not."""

    def curves(self, sums: Sums) -> Values:
        """Returns the entries that follow from the `details`, such as a figure's points."""
        return {}

    @abstractmethod
    def gaps(self, outputs: Tensor, baseline: Tensor, targets: Tensor) -> Tensor:
        """Returns sums of how two models differ on the same examples."""

    @abstractmethod
    def gain(self, gaps: Tensor, sums: Sums) -> Values:
        """Returns ``gain_interval``: for the main score minus the baseline's, or None."""

    def as_baseline(self, name: str, summary: Values) -> Values:
        """Returns what results.json gives of the summary of `alone` or `isolated`."""
        return {name: summary[self.main.name]}

    def are_possible(self, sums: Sums) -> bool:
        """Whether some examples could give these sums, so that `summary` can be taken of them."""
        return True

    def are_possible_gaps(self, gaps: Tensor, sums: Sums) -> bool:
        """Whether the examples behind the sums could give these gaps."""
        return True

    def distance(self, targets: Tensor, guesses: Tensor) -> Tensor:
        """Returns the summed loss of guessing other targets. Equal ones give 0."""
        return (targets - guesses).double().square().sum()

    @abstractmethod
    def sentences(self, scores: Values) -> list[str]:
        """States all the scores, in the field's own terms."""

    def yardstick(self, scores: Values) -> Yardstick:
        """Returns the score that the report leads with."""
        return Yardstick(self.main, self.main.title)

    @abstractmethod
    def reading(self, scores: Values, yardstick: Yardstick) -> Reading:
        """Puts the scores of at least one example in plain words."""

    def warnings(self, scores: Values) -> Iterator[str]:
        """Yields what a user must be told before trusting these scores."""
        yield from ()


def written(value: float, figure: Figure, sign: str = "", like: float | None = None) -> str:
    """Writes a score, with no exponent unless it is tiny.

    Args:
        like: A score that it stands beside, such as the one that it is a change of. In a form with
            significant digits, it then has as many decimals as that.
    """
    form, size = figure.form, abs(value if like is None else like)
    if form.endswith("g") and 1e-4 <= size < 1e12:
        digits = int(form[1:-1]) - 1 - math.floor(math.log10(size))
        form = f",.{max(0, digits)}f"
    return format(value, f"{sign}z{form}")


def if_too_few(count: int, noun: str = "example", fewest: int = FEWEST_EXAMPLES) -> str | None:
    """Returns `Reading.too_few`."""
    return f"{count} {noun}{'s' * (count != 1)}" if count < fewest else None


def crowding(influence: Tensor, groups: Tensor) -> Tensor:
    """Returns each example's design effect (Kish, 1965): 1 + correlation * others in its group.

    The correlation within groups is that which gives the cluster-robust variance. Where no example
    differs from another, nothing shows it to be below 1.
    """
    _, group, sizes = groups.unique(return_inverse=True, return_counts=True)
    others, plain = (sizes[group] - 1).double(), influence.square().sum()
    if not (others.any() and plain and len(sizes) > 1):
        return 1 + others
    totals = influence.new_zeros(len(sizes)).index_add(0, group, influence)
    robust = totals.square().sum() * len(sizes) / (len(sizes) - 1)
    return 1 + ((robust / plain - 1) / others.mean()).clamp(0, 1) * others


def design_effect(sums: Sums) -> float:
    """Returns how many of the examples are worth one that is independent."""
    if "crowding" not in sums:
        return 1.0
    return max(1.0, float(sums["crowding"] / sums["tested"].clamp(min=1)))


def for_accuracy(correct: float, examples: float) -> list[float] | None:
    """Returns Wilson's (1927) interval."""
    if not examples:
        return None
    total = examples + Z**2
    reach = Z * math.sqrt(correct * (examples - correct) / examples + Z**2 / 4) / total
    return _around((correct + Z**2 / 2) / total, reach, least=0)


def for_gain(only_first: float, only_second: float, examples: float) -> list[float] | None:
    """Returns Agresti and Min's (2005) interval.

    It needs only the counts of the examples that one model gets right and the other wrong.
    """
    if not examples:
        return None
    gap = only_first - only_second
    total = examples + 2
    reach = Z * math.sqrt(only_first + only_second + 1 - gap**2 / total) / total
    return _around(gap / total, reach, least=-1)


def for_balanced_accuracy(correct: Tensor, examples: Tensor) -> list[float] | None:
    """Returns Price and Bonett's (2004) interval for a mean of proportions, one for each class."""
    if not (classes := len(examples)):
        return None
    imagined = 2 / classes  # right answers of each class, and as many wrong ones
    totals = examples + 2 * imagined
    shares = (correct + imagined) / totals
    reach = Z * math.sqrt((shares * (1 - shares) / totals).sum()) / classes
    return _around(float(shares.mean()), reach, least=0)


def for_balanced_gain(
    only_first: Tensor, only_second: Tensor, examples: Tensor
) -> list[float] | None:
    """Returns `for_gain` for a mean over classes, which share its two imagined examples."""
    if not (classes := len(examples)):
        return None
    gaps = only_first - only_second
    totals = examples + 2 / classes
    variances = (only_first + only_second + 1 / classes - gaps**2 / totals) / totals**2
    reach = Z * math.sqrt(variances.sum()) / classes
    return _around(float((gaps / totals).mean()), reach, least=-1)


def _around(middle: float, reach: float, least: float) -> list[float]:
    return [100 * max(least, middle - reach), 100 * min(1.0, middle + reach)]
