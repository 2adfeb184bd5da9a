"""The metrics of an anomaly score: how well it ranks defects, and what its threshold does."""

import math
from collections.abc import Iterator
from typing import ClassVar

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
    for_accuracy,
    if_too_few,
)
from fedkin.metrics.ranks import centred_by_kind, pairs_in_order

THRESHOLD = 1.0
FEWEST_JUDGED = 5
NO_DEFECTS = "No labeled defect was scored, so nothing shows how many would be found"


class AnomalyMetrics(Metrics):
    """The AUC is among the pairs of a good and a defective example within each site.

    Its variance is that of DeLong, DeLong and Clarke-Pearson (1988), which adds over sites.
    """

    main: ClassVar[Figure] = Figure("auc", "AUC", ".3f")
    others: ClassVar[tuple[Figure, ...]] = (
        Figure("false_alarms", "false alarms, %"),
        Figure("detected", "defects found, %"),
    )

    def nothing(self) -> tuple[Tensor, Tensor]:
        return torch.zeros(0, 1).double(), torch.zeros(0).double()

    def sums(self, outputs: Tensor, targets: Tensor) -> Sums:
        is_kind = torch.stack([targets == 0, targets == 1])
        support = is_kind.sum(1).double()
        return {
            "support": support,
            "alarms": (is_kind & (outputs[:, 0] > THRESHOLD)).sum(1).double(),
            "ordered": _total(_ordered(outputs, targets), targets),
            "pairs": support.prod(),
            "fewer": support.min(),
        }

    def influence(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Without a pair to rank, it is each example's part in the share of alarms."""
        if (targets == 0).any() and (targets == 1).any():
            return centred_by_kind(_ordered(outputs, targets), targets)
        return centred_by_kind((outputs[:, 0] > THRESHOLD).double(), targets)

    def summary(self, sums: Sums) -> Values:
        (good, defects), (false, true) = sums["support"].tolist(), sums["alarms"].tolist()
        effect, pairs = design_effect(sums), float(sums["pairs"])
        scores: Values = {
            "auc": None,
            "auc_interval": None,
            "false_alarms": 100 * false / good if good else None,
            "false_alarms_interval": for_accuracy(false / effect, good / effect),
            "detected": 100 * true / defects if defects else None,
            "detected_interval": for_accuracy(true / effect, defects / effect),
            "good": int(good),
            "defects": int(defects),
        }
        if not pairs:
            return scores
        auc, variance = (sums["ordered"] / sums["ordered"].new_tensor([pairs, pairs**2])).tolist()
        # Wilson's interval for as many trials as have that variance. It stays wide at an AUC of 1.
        trials = min(auc * (1 - auc) / variance, pairs) if variance else float(sums["fewer"])
        ends = for_accuracy(auc * trials / effect, trials / effect) or ()
        return scores | {"auc": auc, "auc_interval": [end / 100 for end in ends]}

    def gaps(self, outputs: Tensor, baseline: Tensor, targets: Tensor) -> Tensor:
        return _total(_ordered(outputs, targets) - _ordered(baseline, targets), targets)

    def gain(self, gaps: Tensor, sums: Sums) -> Values:
        if sums["fewer"] < 2:
            return {"gain_interval": None}
        (gap, variance), pairs = gaps.tolist(), float(sums["pairs"])
        # One imagined pair each way, so that two models that agree on a few are not called equal.
        reach = Z * math.sqrt(design_effect(sums) * variance + 2)
        return {"gain_interval": [(gap - reach) / pairs, (gap + reach) / pairs]}

    def are_possible(self, sums: Sums) -> bool:
        is_counted = all((each >= 0).all() for each in sums.values())
        is_within = (sums["alarms"] <= sums["support"]).all() & (
            sums["ordered"][0] <= sums["pairs"]
        )
        return is_counted and bool(is_within)

    def are_possible_gaps(self, gaps: Tensor, sums: Sums) -> bool:
        return bool(gaps[0].abs() <= sums["pairs"] and gaps[1] >= 0)

    def sentences(self, scores: Values) -> list[str]:
        found = scores["defects"] and f"Found {_share(scores, 'detected', 'defects')}"
        said = [f"{found or NO_DEFECTS}."]
        if scores["good"]:
            said.append(f"False alarms on {_share(scores, 'false_alarms', 'good', ' examples')}.")
        if scores["auc"] is not None:
            low, high = scores["auc_interval"]
            said.append(
                f"The AUC within sites is {scores['auc']:.3f} ({low:.3f} to {high:.3f}). "
                "Guessing gives 0.5, and a perfect order 1."
            )
        return said

    def reading(self, scores: Values, yardstick: Yardstick) -> Reading:
        good, defects = scores["good"], scores["defects"]
        claim, remarks = NO_DEFECTS, []
        if defects:
            claim = f"The model finds {scores['detected']:.1f}% of the defects"
            remarks.append(_in_words("It finds", scores, "detected", "defects", "defects"))
        if good:
            remarks.append(_in_words("It flags", scores, "false_alarms", "good", "good examples"))
        if good and defects:
            claim += f", and wrongly flags {scores['false_alarms']:.1f}% of the good examples"
            remarks.insert(0, "The AUC is the chance that a defect looks stranger than a good one.")
        count, noun = min((defects, "defect"), (good, "good example"))
        return Reading(claim, 0.5, if_too_few(count, noun, FEWEST_OF_A_KIND), tuple(remarks))

    def warnings(self, scores: Values) -> Iterator[str]:
        interval = scores["auc_interval"]
        if interval and scores["defects"] >= FEWEST_JUDGED and interval[0] <= 0.5:
            yield "The scores of defects are not clearly higher than those of good examples."


def _ordered(outputs: Tensor, targets: Tensor) -> Tensor:
    return pairs_in_order(outputs[:, 0], targets)


def _total(ordered: Tensor, targets: Tensor) -> Tensor:
    """Returns the total over all pairs, and its variance."""
    return torch.stack(
        [ordered[targets == 1].sum(), centred_by_kind(ordered, targets).square().sum()]
    )


def _in_words(start: str, scores: Values, name: str, of: str, noun: str) -> str:
    (low, high), count = scores[f"{name}_interval"], round(scores[name] * scores[of] / 100)
    return (
        f"{start} {count:,} of {scores[of]:,} {noun}, so the true share is probably between "
        f"{low:.1f}% and {high:.1f}%."
    )


def _share(scores: Values, name: str, of: str, noun: str = "") -> str:
    low, high = scores[f"{name}_interval"]
    count = round(scores[name] * scores[of] / 100)
    return f"{count:,} of {scores[of]:,} {of}{noun}: {scores[name]:.1f}% ({low:.1f} to {high:.1f})"
