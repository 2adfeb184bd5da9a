"""Predicting the risk of an event, from times that may be censored, and the scores of that."""

import math
from collections.abc import Iterator, Sequence
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from fedkin.core.state import Values
from fedkin.metrics.base import Figure, Metrics, Sums, Z
from fedkin.tasks.base import Array, Expansion, TargetColumns, Task

EVENTS = {"0": 0.0, "1": 1.0, "no": 0.0, "yes": 1.0}
PAIRS_AT_ONCE = 1 << 22
FEWEST_EVENTS = 10


class Survival(Task):
    """The target is a time and whether the event was seen then. The output is a log hazard.

    The loss is Cox's partial likelihood, with Efron's (1977) rule for ties. It compares only the
    examples of one site, so each site has a baseline hazard of its own, and no time has to leave.
    """

    name = "survival"
    description = "survival"
    strata = ("censored", "event")
    ratio = "hazard ratio"
    has_intercept = False
    compares_examples = True
    columns = ("label", "event")
    target = "a time of at least 0, and a 1 or a 0"
    answer_columns: ClassVar = {"risk": (1,)}

    def read(self, columns: TargetColumns) -> Array:
        times, events = columns.numbers("label"), columns.coded("event", EVENTS)
        columns.refuse(
            "event",
            np.isinf(events),
            "is not 1 for an event that was seen, or 0 for none. Map it to one in data.recode",
        )
        columns.refuse("label", times < 0, "is a negative time. Correct the cell")
        fix = "Fill it in, or empty both cells to leave the row unlabeled"
        columns.refuse("label", np.isnan(events) & ~np.isnan(times), f"has no data.event. {fix}")
        columns.refuse("event", np.isnan(times) & ~np.isnan(events), f"has no time. {fix}")
        return np.stack([times, events], 1)

    def are_targets(self, targets: Array) -> bool:
        if targets.shape[1:] != (2,):
            return False
        times, events = np.nan_to_num(targets).T
        return bool((times >= 0).all() and np.isin(events, (0, 1)).all())

    def stratum_of(self, targets: Array) -> Array:
        return (targets[:, 1] == 1).astype(int)

    def metrics(self, classes: Sequence[str]) -> Metrics:
        return SurvivalMetrics()

    def expand(self, scores: Array, targets: Array) -> Expansion:
        risk_sets = _RiskSets(*targets.T)
        # The floor keeps a risk set from summing to 0 beside a wild score.
        shifted = np.maximum(scores - scores.max(initial=-np.inf), -300)
        hazards = np.exp(shifted)
        totals = risk_sets.sums(hazards)
        expected = hazards * risk_sets.spread(1 / totals)

        def hessian_times(directions: Array) -> Array:
            means = risk_sets.sums(hazards * directions[:, 0]) / totals
            product = expected * directions[:, 0] - hazards * risk_sets.spread(means / totals)
            return product[:, None]

        loss = np.log(totals).sum() - shifted[risk_sets.events].sum()
        return Expansion(loss, expected - targets[:, 1:], expected, hessian_times)

    def outputs(self, scores: Tensor, deviation: Tensor) -> Tensor:
        return scores


class _RiskSets:
    """An event's risk set is the examples that lasted as long.

    The k-th of d events at one time, counted from 0, has lost the share k / d of each of them.
    """

    def __init__(self, times: Array, is_seen: Array) -> None:
        distinct, self.time_of = np.unique(times, return_inverse=True)
        self.times = len(distinct)
        events = np.flatnonzero(is_seen)
        self.events = events[self.time_of[events].argsort(kind="stable")]
        self.at = self.time_of[self.events]
        earlier = np.arange(len(events)) - self.at.searchsorted(self.at)
        self.lost = (earlier / np.bincount(self.at)[self.at])[:, None]

    def sums(self, values: Array) -> Array:
        """Adds the examples' values over each event's risk set."""
        lasting = self._by_time(self.time_of, values)[::-1].cumsum(0)[::-1]
        tied = self._by_time(self.at, values[self.events])
        return lasting[self.at] - self.lost * tied[self.at]

    def spread(self, values: Array) -> Array:
        """Adds the events' values for each example, over the risk sets that it is in."""
        totals = self._by_time(self.at, values).cumsum(0)[self.time_of]
        totals[self.events] -= self._by_time(self.at, self.lost * values)[self.at]
        return totals

    def _by_time(self, times: Array, values: Array) -> Array:
        totals = np.zeros((self.times, values.shape[1]))
        np.add.at(totals, times, values)
        return totals


class SurvivalMetrics(Metrics):
    """These metrics score risks by Harrell's C-index, among the pairs within each site.

    A pair counts if one of the two had the event while the other was still followed. Intervals
    take the events as independent, which makes them somewhat too narrow.
    """

    main: ClassVar[Figure] = Figure("c_index", "C-index", ".3f")
    others: ClassVar[tuple[Figure, ...]] = (Figure("events", "events", ".0f"),)

    def nothing(self) -> tuple[Tensor, Tensor]:
        return torch.zeros(0, 1).double(), torch.zeros(0, 2).double()

    def sums(self, outputs: Tensor, targets: Tensor) -> Sums:
        ordered, pairs = _by_event(outputs[:, 0], targets)
        return {"events": targets[:, 1].double().sum(), "ratio": _ratio_sums(ordered, pairs)}

    def summary(self, sums: Sums) -> Values:
        c_index, reach = _ratio(sums["ratio"])
        interval = None if c_index is None else [max(0, c_index - reach), min(1, c_index + reach)]
        return {"c_index": c_index, "c_index_interval": interval, "events": int(sums["events"])}

    def gaps(self, outputs: Tensor, baseline: Tensor, targets: Tensor) -> Tensor:
        own, pairs = _by_event(outputs[:, 0], targets)
        return _ratio_sums(own - _by_event(baseline[:, 0], targets)[0], pairs)

    def gain(self, gaps: Tensor, sums: Sums) -> Values:
        gap, reach = _ratio(gaps)
        return {"gain_interval": None if gap is None else [gap - reach, gap + reach]}

    def distance(self, targets: Tensor, guesses: Tensor) -> Tensor:
        """Counts the wrong guesses of whether the event was seen."""
        return (targets[:, 1] != guesses[:, 1]).double().sum()

    def sentences(self, scores: Values) -> list[str]:
        if scores["c_index"] is None:
            return ["No scored example had the event before another, so there is no C-index."]
        low, high = scores["c_index_interval"]
        return [
            f"The C-index within sites is {scores['c_index']:.3f} ({low:.3f} to {high:.3f}), from "
            f"{scores['events']:,} events. Guessing gives 0.5, and a perfect order 1."
        ]

    def warnings(self, scores: Values) -> Iterator[str]:
        interval = scores["c_index_interval"]
        if interval and scores["events"] >= FEWEST_EVENTS and interval[0] <= 0.5:
            yield "The model's order of risks is not clearly better than guessing."


def _by_event(risks: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Counts, for each event, those that outlasted it with a lower risk, and all that did."""
    times, is_seen = targets[:, 0], targets[:, 1] > 0
    ordered, pairs = [], []
    for events in is_seen.nonzero().split(max(1, PAIRS_AT_ONCE // max(1, len(risks)))):
        outlasts = (times > times[events]) | ((times == times[events]) & ~is_seen)
        is_lower = ((risks[events] - risks).sign() + 1) / 2  # a tie counts half
        ordered.append((outlasts * is_lower).sum(1))
        pairs.append(outlasts.sum(1).double())
    return torch.cat(ordered), torch.cat(pairs)


def _ratio_sums(above: Tensor, below: Tensor) -> Tensor:
    terms = above, below, above * above, above * below, below * below
    return torch.stack([term.sum() for term in terms])


def _ratio(sums: Tensor) -> tuple[float | None, float]:
    """Returns the ratio of two sums, and how far its 95% interval reaches by the delta method."""
    above, below, above_squared, both, below_squared = sums.tolist()
    if below <= 0:
        return None, 0
    ratio = above / below
    residuals = above_squared - 2 * ratio * both + ratio**2 * below_squared
    return ratio, Z * math.sqrt(max(0, residuals)) / below
