"""Predicting the risk of an event, from times that may be censored, and the scores of that."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from fedkin.core.state import Values
from fedkin.metrics.base import (
    FEWEST_OF_A_KIND,
    Figure,
    Metrics,
    Reading,
    Sums,
    Yardstick,
    Z,
    design_effect,
    if_too_few,
)
from fedkin.tasks.base import FLAGS, Array, Expansion, TargetColumns, Task

SEEN = re.compile(
    r"dead|died|death|deceased|expired|event|observed|uncensored|not censored|fail(ed|ure)"
    r"|relapsed?|recurred|recurrence|progressed|progression|recurred/progressed"
    r"|(dead|died) (of|with|from) (disease|tumou?r|cancer)"
)
NOT_SEEN = re.compile(
    r"alive|living|survived|(right.)?censor(ed)?|lost( to follow.?up)?"
    r"|(disease|event|progression|relapse|recurrence).?free"
    r"|no (event|failure|relapse|recurrence|progression)"
)
FEWEST_GAPS = 5  # cells; fewer can all fall on the censored rows by chance


def event_in_words(name: str) -> float | None:
    """Reads a word that says by itself whether the event was seen, after any number for it."""
    word = re.sub(r"^\d+ ?[-:=_.] ?", "", name)
    return 1.0 if SEEN.fullmatch(word) else 0.0 if NOT_SEEN.fullmatch(word) else None


def event_code(name: str) -> float | None:
    """Returns 1 for an event that was seen, 0 for none, and None for an unknown coding.

    >>> [event_code(name) for name in ("yes", "alive", "2 = dead", "0:tumor free", "2")]
    [1.0, 0.0, 1.0, 0.0, None]
    """
    in_words = event_in_words(name)
    return FLAGS.get(re.sub(r"(?<=^\d) ?[:=_].+", "", name)) if in_words is None else in_words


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
        """A row that lacks its time or its event is unlabeled, unless the gap says something."""
        times, events = columns.numbers("label"), columns.coded("event", event_code)
        columns.refuse(
            "event",
            np.isinf(events),
            "does not say whether the event was seen. In data.recode, map each of the column's "
            "values to 1 for an event, or to 0 for none",
        )
        fix = 'Correct the cell, or map it to "" in data.recode'
        columns.refuse("label", times < 0, f"is a negative time. {fix}")
        for status, rows in zip(self.strata, (events == 0, events == 1), strict=True):
            if (gaps := rows & np.isnan(times)).sum() >= max(FEWEST_GAPS, rows.sum() / 2):
                fix = "Give each the time of its event, or else of its last follow-up"
                columns.refuse("event", gaps, f"has no time, like most {status} rows. {fix}")
        if (gaps := np.isnan(events) & ~np.isnan(times)).sum() >= FEWEST_GAPS and 0 not in events:
            fix = "If an empty cell means that the event was not seen, map it to 0 in data.recode"
            columns.refuse("event", gaps, f"is empty, and no row is censored. {fix}")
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

        def score_residuals(features: Array) -> Array:
            means = risk_sets.sums(hazards * features) / totals
            residuals = hessian_times(features[:, None])[:, 0]
            residuals[risk_sets.events] -= features[risk_sets.events] - means
            return residuals

        loss = np.log(totals).sum() - shifted[risk_sets.events].sum()
        return Expansion(
            loss,
            expected - targets[:, 1:],
            expected,
            hessian_times,
            score_residuals=score_residuals,
        )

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
        reach *= math.sqrt(design_effect(sums))
        interval = None if c_index is None else [max(0, c_index - reach), min(1, c_index + reach)]
        return {"c_index": c_index, "c_index_interval": interval, "events": int(sums["events"])}

    def influence(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Returns the derivative of one site's C-index by each example's weight.

        These add up to 0. The squares of their totals over independent groups add up to the
        C-index's variance, which is the infinitesimal jackknife.
        """
        is_seen = targets[:, 1] > 0
        exits, risks, seen = _exits(targets), outputs[:, 0].numpy(force=True), is_seen.numpy()
        ordered, pairs = _later_and_lower(-exits[seen], -risks[seen], -exits, -risks)
        if not (total := pairs.sum()):
            return pairs
        c_index = ordered.sum() / total
        as_first = _by_event(outputs[:, 0], targets)
        ordered[is_seen] += as_first[0]
        pairs[is_seen] += as_first[1]
        return (ordered - c_index * pairs) / total

    def gaps(self, outputs: Tensor, baseline: Tensor, targets: Tensor) -> Tensor:
        own, pairs = _by_event(outputs[:, 0], targets)
        return _ratio_sums(own - _by_event(baseline[:, 0], targets)[0], pairs)

    def gain(self, gaps: Tensor, sums: Sums) -> Values:
        gap, reach = _ratio(gaps)
        reach *= math.sqrt(design_effect(sums))
        return {"gain_interval": None if gap is None else [gap - reach, gap + reach]}

    def distance(self, targets: Tensor, guesses: Tensor) -> Tensor:
        """Counts the wrong guesses of whether the event was seen."""
        return (targets[:, 1] != guesses[:, 1]).double().sum()

    def sentences(self, scores: Values) -> list[str]:
        if scores["c_index"] is None:
            return ["No scored example had the event before another, so there is no C-index."]
        low, high = scores["c_index_interval"]
        interval = f" ({low:.3f} to {high:.3f})" * (scores["events"] >= FEWEST_OF_A_KIND)
        return [
            f"The C-index within sites is {scores['c_index']:.3f}{interval}, from "
            f"{scores['events']:,} events. Guessing gives 0.5, and a perfect order 1."
        ]

    def reading(self, scores: Values, yardstick: Yardstick) -> Reading:
        too_few = if_too_few(scores["events"], "event", FEWEST_OF_A_KIND)
        if scores["c_index"] is None:
            return Reading(self.sentences(scores)[0].removesuffix("."), None, too_few)
        claim = (
            "Of two cases, the model picks the one that has the event first "
            f"{scores['c_index']:.1%} of the time"
        )
        remark = f"{scores['events']:,} had the event. Only cases of the same site are compared."
        return Reading(claim, 0.5, too_few, (remark,))

    def warnings(self, scores: Values) -> Iterator[str]:
        interval = scores["c_index_interval"]
        if interval and scores["events"] >= FEWEST_OF_A_KIND and interval[0] <= 0.5:
            yield "The model's order of risks is not clearly better than guessing."


def _by_event(risks: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Counts, for each event, those that outlasted it with a lower risk, and all that did."""
    is_seen = targets[:, 1].numpy() > 0
    exits, own = _exits(targets), risks.numpy(force=True)
    return _later_and_lower(exits, own, exits[is_seen], own[is_seen])


def _exits(targets: Tensor) -> Array:
    """Ranks the times. One who is censored at the time of an event has outlasted it."""
    times, is_seen = targets.numpy().T
    return 2 * np.unique(times, return_inverse=True)[1] + (is_seen == 0)


def _later_and_lower(
    times: Array, risks: Array, at_times: Array, at_risks: Array
) -> tuple[Tensor, Tensor]:
    """Counts, for some points, the examples that are later and of lower risk, and all later ones.

    A tie in risk counts half.
    """
    order, distinct = times.argsort(), np.unique(risks)
    ranks, starts = (
        distinct.searchsorted(risks[order]),
        times[order].searchsorted(at_times, "right"),
    )
    below, up_to = (
        _count_below(ranks, starts, distinct.searchsorted(at_risks, side))
        for side in ("left", "right")
    )
    return torch.from_numpy((below + up_to) / 2), torch.from_numpy(len(times) - starts).double()


def _count_below(ranks: Array, starts: Array, limits: Array) -> Array:
    """Counts ``ranks[start:] < limit`` for each start and limit, in n log n.

    The ranks are sorted one bit at a time, and each range follows those that share its limit's
    bits so far: the wavelet matrix of Claude and Navarro (2012).
    """
    counts, ends = np.zeros_like(starts), np.full_like(starts, len(ranks))
    for bit in reversed(range(len(ranks).bit_length())):
        is_zero, is_limit_one = (ranks >> bit) & 1 == 0, (limits >> bit) & 1 == 1
        zeros = np.concatenate([[0], is_zero.cumsum()])
        counts += is_limit_one * (zeros[ends] - zeros[starts])
        starts, ends = (
            np.where(is_limit_one, zeros[-1] + at - zeros[at], zeros[at]) for at in (starts, ends)
        )
        ranks = np.concatenate([ranks[is_zero], ranks[~is_zero]])
    return counts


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
