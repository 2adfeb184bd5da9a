"""The metrics of several labels an example: how well each label's examples are ranked."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import softplus

from fedkin.core.state import Values
from fedkin.core.text import some
from fedkin.metrics.base import (
    Figure,
    Metrics,
    Reading,
    Sums,
    Yardstick,
    Z,
    design_effect,
    for_accuracy,
    if_too_few,
)
from fedkin.metrics.ranks import centred_by_kind, pairs_in_order

FEWEST_JUDGED = 10
MOST_LISTED = 8
AT_RANDOM = 1 / 12
"""The variance of the share of others that an example outranks, if it could be anywhere."""


@dataclass(frozen=True)
class LabelMetrics(Metrics):
    """A label's AUC is among the pairs, within each site, of an example with it and one without.

    The main score is their mean. Its variance is that of DeLong, DeLong and Clarke-Pearson (1988),
    with the covariances between labels, which add over sites. An unknown target is in no pair.
    """

    labels: tuple[str, ...]

    main: ClassVar[Figure] = Figure("auc", "mean AUC", ".3f")
    others: ClassVar[tuple[Figure, ...]] = (Figure("log_loss", "log loss", ".3f"),)

    def nothing(self) -> tuple[Tensor, Tensor]:
        return torch.zeros(0, len(self.labels)).double(), torch.zeros(0, len(self.labels)).double()

    def sums(self, outputs: Tensor, targets: Tensor) -> Sums:
        support = torch.stack([targets == 0, targets == 1]).sum(1).double()
        return {
            "support": support,
            "pairs": support.prod(0),
            "fewer": support.amin(0),
            "ordered": _total(_ordered(outputs, targets), targets),
            "loss": softplus(outputs * (1 - 2 * targets)).clamp(max=40).nansum(0),
        }

    def influence(self, outputs: Tensor, targets: Tensor) -> Tensor:
        pairs = (targets == 0).sum(0) * (targets == 1).sum(0)
        return (_centred(_ordered(outputs, targets), targets) / pairs.clamp(min=1)).sum(1)

    def summary(self, sums: Sums) -> Values:
        (without, having), is_ranked = sums["support"], sums["pairs"] > 0
        by_label = {
            name: _auc(sums, is_ranked & (torch.arange(len(self.labels)) == at))
            | {"positive": int(having[at]), "negative": int(without[at])}
            for at, name in enumerate(self.labels)
        }
        known = float(sums["support"].sum())
        log_loss = float(sums["loss"].sum()) / known if known else None
        return _auc(sums, is_ranked) | {"log_loss": log_loss, "labels": by_label}

    def gaps(self, outputs: Tensor, baseline: Tensor, targets: Tensor) -> Tensor:
        return _total(_ordered(outputs, targets) - _ordered(baseline, targets), targets)

    def gain(self, gaps: Tensor, sums: Sums) -> Values:
        if not (is_ranked := sums["pairs"] > 0).any():
            return {"gain_interval": None}
        gap, variance = _mean(gaps, sums, is_ranked)
        return {"gain_interval": [gap + end * Z * math.sqrt(variance) for end in (-1, 1)]}

    def as_baseline(self, name: str, summary: Values) -> Values:
        by_label = {label: own["auc"] for label, own in summary["labels"].items()}
        aucs = {name: summary["auc"], f"labels_{name}": by_label}
        return aucs | {f"{name}_log_loss": summary["log_loss"]}

    def are_possible(self, sums: Sums) -> bool:
        ordered, pairs = sums["ordered"], sums["pairs"]
        is_counted = all((each >= 0).all() for name, each in sums.items() if name != "ordered")
        is_within = (ordered[0] >= 0) & (ordered[0] <= pairs) & (ordered[1:].diagonal() >= 0)
        return is_counted and bool((is_within & ((pairs > 0) == (sums["fewer"] > 0))).all())

    def are_possible_gaps(self, gaps: Tensor, sums: Sums) -> bool:
        return bool(((gaps[0].abs() <= sums["pairs"]) & (gaps[1:].diagonal() >= 0)).all())

    def distance(self, targets: Tensor, guesses: Tensor) -> Tensor:
        return (targets - guesses).double().abs().nansum()

    def sentences(self, scores: Values) -> list[str]:
        unranked = [name for name, own in scores["labels"].items() if own["auc"] is None]
        lacking = "no site has scored examples both with and without"
        if scores["auc"] is None:
            return [f"There is no AUC, since {lacking} a label."]
        (low, high), count = scores["auc_interval"], len(scores["labels"]) - len(unranked)
        said = [
            f"The mean AUC of {count} label{'s' * (count > 1)}, within sites, is "
            f"{scores['auc']:.3f} ({low:.3f} to {high:.3f}). Guessing gives 0.5, and a perfect "
            "order 1."
        ]
        if unranked:
            them = "them" if unranked[1:] else "it"
            said.append(f"That leaves out {some(unranked, MOST_LISTED)}, since {lacking} {them}.")
        return said

    def reading(self, scores: Values, yardstick: Yardstick) -> Reading:
        (first, *left_out), too_few = self.sentences(scores), if_too_few(scores["test"])
        if scores["auc"] is None:
            return Reading(first.removesuffix("."), None, too_few)
        claim = (
            "The model tells an example with a label from one without it "
            f"{scores['auc']:.1%} of the time"
        )
        aucs = {n: own["auc"] for n, own in scores["labels"].items() if own["auc"] is not None}
        worst = min(aucs, key=aucs.__getitem__)
        remarks = [f"It does worst on '{worst}', with {aucs[worst]:.3f}."] * (len(aucs) > 1)
        return Reading(claim, 0.5, too_few, (*remarks, *left_out))

    def warnings(self, scores: Values) -> Iterator[str]:
        guessed = [
            name
            for name, own in scores["labels"].items()
            if own["auc"] is not None
            and min(own["positive"], own["negative"]) >= FEWEST_JUDGED
            and own["auc_interval"][0] <= 0.5
        ]
        if guessed:
            names = some(guessed, MOST_LISTED)
            yield f"For {names}, the model is not clearly better than guessing."


def _ordered(outputs: Tensor, targets: Tensor) -> Tensor:
    ordered = torch.zeros_like(outputs)
    for at in range(targets.shape[1]):
        ordered[:, at] = pairs_in_order(outputs[:, at], targets[:, at])
    return ordered


def _centred(ordered: Tensor, targets: Tensor) -> Tensor:
    centred = torch.zeros_like(ordered)
    for at in range(targets.shape[1]):
        centred[:, at] = centred_by_kind(ordered[:, at], targets[:, at])
    return centred


def _total(ordered: Tensor, targets: Tensor) -> Tensor:
    """Returns each label's total over its pairs, and below that their covariances."""
    support = torch.stack([targets == 0, targets == 1]).sum(1).to(ordered)
    # One example of a kind shows no spread, though it might have fallen anywhere.
    unseen = AT_RANDOM * ((support == 1) * support.flip(0).square()).sum(0)
    centred = _centred(ordered, targets)
    totals = (ordered * (targets == 1)).sum(0)
    return torch.cat([totals[None], centred.T @ centred + unseen.diag()])


def _mean(total: Tensor, sums: Sums, is_counted: Tensor) -> tuple[float, float]:
    """Returns the mean over some labels of a `_total` for each pair, and its variance."""
    shares = is_counted.double() / is_counted.sum()
    weights = shares / sums["pairs"].clamp(min=1)
    # One imagined example with every label, so that a few in perfect order are not called certain.
    imagined = AT_RANDOM * (shares / sums["fewer"].clamp(min=1)).sum().square()
    variance = design_effect(sums) * (weights @ total[1:] @ weights).clamp(min=0) + imagined
    return min(1.0, float(weights @ total[0])), float(variance)


def _auc(sums: Sums, is_counted: Tensor) -> Values:
    """The interval is Wilson's for as many trials as have that variance.

    A label has at least as many as its rarer kind has examples (Birnbaum and Klose, 1957).
    """
    if not is_counted.any():
        return {"auc": None, "auc_interval": None}
    auc, variance = _mean(sums["ordered"], sums, is_counted)
    fewest = float(sums["fewer"][is_counted].rsqrt().mean()) ** -2 / design_effect(sums)
    trials = max(auc * (1 - auc) / variance, fewest)
    ends = for_accuracy(auc * trials, trials) or ()
    return {"auc": auc, "auc_interval": [end / 100 for end in ends]}
