"""The metrics of a classifier.

Ranks do not add over sites, but histograms do. Their bins are narrowest around the probability of
a guess, and widen with the log odds, so that a timid model and a sure one both fill many of them.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from fedkin.core.state import Values
from fedkin.metrics import base, class_verdicts
from fedkin.metrics.base import Figure, Metrics, Reading, Sums, Yardstick

ALL_BINS = 10_000
"""The classes share these, though each has at least `FEWEST_BINS`."""
FEWEST_BINS = 250
LARGEST_LOG_ODDS = 40.0
EVEN_WITHIN = 0.05
"""Further than these log odds from a guess, the bins widen."""
CURVE_POINTS = 100

CONFIDENCE_BINS = 10
MOST_UNKNOWN = 32
"""Any further classes that the model lacks count as one."""
MOST_IN_A_MATRIX = 100
MOST_CURVES = 20
LEAST_CHANCE = torch.finfo(torch.float64).eps
"""As in scikit-learn, so that one sure mistake does not make the log loss infinite."""


def histograms(chances: Tensor, is_own: Tensor) -> Tensor:
    """Counts each class's probabilities at other examples and at its own: [2, classes, bins]."""
    classes = chances.shape[1]
    bins = max(FEWEST_BINS, ALL_BINS // classes)
    log_odds = chances.logit() + math.log(max(1, classes - 1))
    position = (log_odds / EVEN_WITHIN).asinh() / math.asinh(LARGEST_LOG_ODDS / EVEN_WITHIN)
    own_bin = ((position + 1) / 2 * bins).clamp(0, bins - 1).long()
    places = (is_own * classes + torch.arange(classes)) * bins + own_bin
    return places.flatten().bincount(minlength=2 * classes * bins).view(2, classes, bins).double()


def ordered_pairs(chances: Tensor, is_own: Tensor) -> Tensor:
    """Counts, for each class, 2 for its example above another class's, and 1 for a tie."""
    by_class = chances.T.contiguous()
    others = by_class.masked_fill(is_own.T, math.inf).sort().values
    below = torch.searchsorted(others, by_class) + torch.searchsorted(others, by_class, right=True)
    return (below * is_own.T).sum(1).double()


def ordered_in_bins(counts: Tensor) -> Tensor:
    """Returns `ordered_pairs` from `histograms`. Examples in one bin are tied."""
    others, own = counts
    return (own * (2 * others.cumsum(1) - others)).sum(1)


def roc_curve(counts: Tensor) -> list[list[float]]:
    """Returns false and true positive rates along the curve, from one class's [2, bins]."""
    above = pad(counts.flip(1).cumsum(1), (1, 0))
    rates = above / above[:, -1:]
    steps = torch.linspace(0, 2, CURVE_POINTS, dtype=rates.dtype)
    kept = torch.searchsorted(rates.sum(0), steps).unique()
    return rates[:, kept].round(decimals=4).tolist()


@dataclass(frozen=True)
class ClassMetrics(Metrics):
    """These metrics score logits. Targets from ``len(classes)`` are classes that the model lacks.

    A site numbers those by itself, so all sites together count as many as the site with the most.
    """

    classes: tuple[str, ...]
    offsets: Tensor | None = field(default=None, compare=False)

    main: ClassVar[Figure] = class_verdicts.ACCURACY.figure
    others: ClassVar[tuple[Figure, ...]] = (
        Figure("balanced_accuracy", "balanced"),
        Figure("majority", "majority"),
        Figure("auc", "AUC", ".3f"),
        Figure("log_loss", "log loss", ".3f"),
        Figure("calibration_error", "calibration error"),
    )
    has_temperature: ClassVar[bool] = True

    def nothing(self) -> tuple[Tensor, Tensor]:
        return torch.zeros(0, len(self.classes)).double(), torch.zeros(0).long()

    def sums(self, outputs: Tensor, targets: Tensor) -> Sums:
        chances, answers = self._chances(outputs), outputs.argmax(1)
        is_own, is_right = self._is_own(targets), answers == targets
        support, count = self._by_class(targets), len(self.classes)
        unknown = (targets[targets >= count] - count).clamp(max=MOST_UNKNOWN - 1)
        unknown = unknown.bincount(minlength=MOST_UNKNOWN).double()
        stated = torch.cat([chances.gather(1, answers[:, None]), chances], 1)
        return {
            "support": support,
            "unknown": unknown,
            "answered": self._by_class(answers),
            "right": self._by_class(targets[is_right]),
            "commonest": torch.cat([support[:-1], unknown]).max(),
            "loss": -(chances * is_own).sum(1).clamp(min=LEAST_CHANCE).log().sum(),
            "binned": _binned(stated, torch.cat([is_right[:, None], is_own], 1)),
            "ordered": ordered_pairs(chances, is_own),
            "sites": support.any().double(),
        }

    def influence(self, outputs: Tensor, targets: Tensor) -> Tensor:
        is_right = (outputs.argmax(1) == targets).double()
        return is_right - is_right.mean()

    def dependence(self, outputs: Tensor, targets: Tensor, groups: Tensor) -> Sums:
        """Adds each class's, since balanced accuracy has a part for each."""
        by_class, classes = self._by_class(targets), targets.clamp(max=len(self.classes))
        for each in classes.unique() if len(groups.unique()) < len(groups) else ():
            own = classes == each
            influence = self.influence(outputs[own], targets[own])
            by_class[each] = base.crowding(influence, groups[own]).sum()
        return super().dependence(outputs, targets, groups) | {"crowding_by_class": by_class}

    def with_offsets(self, offsets: Tensor | None) -> "ClassMetrics":
        return replace(self, offsets=offsets)

    def details(self, outputs: Tensor, targets: Tensor) -> Sums:
        details = {"histograms": histograms(self._chances(outputs), self._is_own(targets))}
        if (count := len(self.classes)) <= MOST_IN_A_MATRIX:
            cells = targets.clamp(max=count) * count + outputs.argmax(1)
            cells = cells.bincount(minlength=(count + 1) * count)
            details["confusion"] = cells.view(count + 1, count).double()
        return details

    def summary(self, sums: Sums) -> Values:
        support, right = sums["support"], sums["right"]
        examples, correct = float(support.sum()), float(right.sum())
        is_tested = support > 0
        effect = base.design_effect(sums)
        per_example = {
            "accuracy": 100 * correct,
            "majority": 100 * float(sums["commonest"]),
            "log_loss": float(sums["loss"]) + 0.0,  # not -0.0
            "calibration_error": 100 * float(_miscalibration(sums).max()),
        }
        scores = {name: total / (examples or 1) for name, total in per_example.items()} | {
            "accuracy_interval": base.for_accuracy(correct / effect, examples / effect),
            "balanced_accuracy": 100 * float(torch.div(*_worth_by_class(sums, right)).mean()),
            "balanced_accuracy_interval": base.for_balanced_accuracy(*_worth_by_class(sums, right)),
            "auc": _auc(sums),
            "recall": self._named(100 * right / support, is_tested),
            "precision": self._named(100 * right / sums["answered"], sums["answered"] > 0),
            "support": self._named(support.long(), is_tested),
        }
        return scores if examples else dict.fromkeys(scores)

    def curves(self, sums: Sums) -> Values:
        confusion = sums.get("confusion")
        if confusion is not None and not confusion[-1].any():
            confusion = confusion[:-1]
        histograms = sums["histograms"]
        drawn = histograms.any(2).all(0).nonzero().flatten()[:MOST_CURVES].tolist()
        worst = int(_miscalibration(sums)[1:].argmax())
        return {
            "confusion": None if confusion is None else confusion.long().tolist(),
            "roc": {self.classes[at]: roc_curve(histograms[:, at]) for at in drawn},
            "reliability": _reliability(sums["binned"][:, 0]),
            "class_reliability": {self.classes[worst]: _reliability(sums["binned"][:, 1 + worst])},
        }

    def gaps(self, outputs: Tensor, baseline: Tensor, targets: Tensor) -> Tensor:
        """Counts, by class, the examples that only the model gets right, and only the baseline."""
        own, other = (each.argmax(1) == targets for each in (outputs, baseline))
        return torch.stack([self._by_class(targets[only]) for only in (own & ~other, other & ~own)])

    def gain(self, gaps: Tensor, sums: Sums) -> Values:
        totals = torch.cat([gaps, sums["support"][None]]).sum(1) / base.design_effect(sums)
        return {
            "gain_interval": base.for_gain(*totals.tolist()),
            "balanced_gain_interval": base.for_balanced_gain(*_worth_by_class(sums, *gaps)),
        }

    def as_baseline(self, name: str, summary: Values) -> Values:
        accuracies = {name: summary["accuracy"], f"balanced_{name}": summary["balanced_accuracy"]}
        return accuracies | {f"{name}_log_loss": summary["log_loss"]}

    def are_possible(self, sums: Sums) -> bool:
        is_counted = all((each >= 0).all() for each in sums.values())
        return is_counted and bool((sums["right"] <= sums["support"]).all())

    def are_possible_gaps(self, gaps: Tensor, sums: Sums) -> bool:
        return bool((gaps >= 0).all() and (gaps.sum(0) <= sums["support"]).all())

    def distance(self, targets: Tensor, guesses: Tensor) -> Tensor:
        return (targets != guesses).double().sum()

    def sentences(self, scores: Values) -> list[str]:
        return class_verdicts.sentences(scores)

    def yardstick(self, scores: Values) -> Yardstick:
        return class_verdicts.BALANCED if class_verdicts.found(scores) else class_verdicts.ACCURACY

    def reading(self, scores: Values, yardstick: Yardstick) -> Reading:
        return class_verdicts.reading(scores, yardstick)

    def warnings(self, scores: Values) -> Iterator[str]:
        return class_verdicts.warnings(scores)

    def _chances(self, outputs: Tensor) -> Tensor:
        return (outputs if self.offsets is None else outputs + self.offsets).softmax(1)

    def _is_own(self, targets: Tensor) -> Tensor:
        return targets[:, None] == torch.arange(len(self.classes))

    def _by_class(self, classes: Tensor) -> Tensor:
        count = len(self.classes)
        return classes.clamp(max=count).bincount(minlength=count + 1).double()

    def _named(self, values: Tensor, is_given: Tensor) -> Values:
        names = *self.classes, class_verdicts.UNKNOWN
        entries = zip(names, values.tolist(), is_given.tolist(), strict=True)
        return {name: value for name, value, given in entries if given}


def _binned(chances: Tensor, came_true: Tensor) -> Tensor:
    """Sums the examples, the outcomes and the chances of each column: [3, columns, bins]."""
    edges = torch.linspace(0, 1, CONFIDENCE_BINS + 1, dtype=torch.float64)[1:-1]
    columns = chances.shape[1]
    places = (torch.bucketize(chances, edges) + CONFIDENCE_BINS * torch.arange(columns)).flatten()
    totals = [
        places.bincount(terms, columns * CONFIDENCE_BINS).double()
        for terms in (None, came_true.flatten().double(), chances.flatten())
    ]
    return torch.stack(totals).view(3, columns, CONFIDENCE_BINS)


def _reliability(bins: Tensor) -> list[Values]:
    return [
        {"confidence": 100 * sure / count, "accuracy": 100 * right / count, "test": int(count)}
        for count, right, sure in bins.T.tolist()
        if count
    ]


def _miscalibration(sums: Sums) -> Tensor:
    """Returns the summed gaps between chance and outcome: of the answer, and then of each class.

    The first alone hides a rare class that is seldom the answer. The others alone fade as the
    classes grow many.
    """
    _, outcomes, chances = sums["binned"]
    return (outcomes - chances).abs().sum(1)


def _worth_by_class(sums: Sums, *counts: Tensor) -> list[Tensor]:
    """Returns those counts and then the support, for each tested class, as independent examples."""
    unknown, support = sums["unknown"], sums["support"]
    effects = (sums.get("crowding_by_class", support) / support.clamp(min=1)).clamp(min=1)
    effects = torch.cat([effects[:-1], effects[-1:].expand_as(unknown)])
    widened = [torch.cat([each[:-1], 0 * unknown]) for each in counts]
    support = torch.cat([support[:-1], unknown])
    return [(each / effects)[support > 0] for each in (*widened, support)]


def _auc(sums: Sums) -> float | None:
    """Returns the mean over the tested classes, each against the rest. One site's is exact."""
    support = sums["support"]
    pairs = (support * (support.sum() - support))[:-1]
    if not pairs.any() or (sums["sites"] > 1 and "histograms" not in sums):
        return None
    ordered = ordered_in_bins(sums["histograms"]) if sums["sites"] > 1 else sums["ordered"]
    return float((ordered / pairs)[pairs > 0].mean() / 2)
