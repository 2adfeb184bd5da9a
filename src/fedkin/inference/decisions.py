"""From probabilities to decisions by thresholds, and the flags `unfamiliar` and `unsure`."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fedkin.core.text import printable
from fedkin.data.names import name_key
from fedkin.data.normal import ANOMALY
from fedkin.errors import InputError, suggest
from fedkin.inference.outputs import Outputs
from fedkin.metrics.base import crowding
from fedkin.runs.novelty import FamiliarRows, read_familiar
from fedkin.runs.result import Result
from fedkin.scoring.sums import HeldOut

log = logging.getLogger("fedkin")


@dataclass(frozen=True)
class Decisions:
    """The rule for each example's probabilities, its class, and whether that is unsure."""

    thresholds: dict[int, float]
    """A class with a wanted recall is answered as soon as its probability reaches this."""
    least_sure: float
    """An answer with a lower probability is unsure."""
    offsets: Tensor | None = None
    """As in `HeldOut`. With them, a rare class is the answer before it is the most probable."""

    @classmethod
    def for_site(
        cls,
        result: Result,
        site: str,
        recall: Mapping[str, float] | None = None,
        error_rate: float = 0.05,
    ) -> "Decisions":
        """The rule that a site's held-out examples give. A run may have stored none."""
        nothing = HeldOut(torch.zeros(0, len(result.classes)), torch.zeros(0).long(), "folds")
        held = result._run.held_out.get(site, nothing)
        return cls.fit(held, result.classes, recall or {}, error_rate)

    @classmethod
    def fit(
        cls, held: HeldOut, classes: Sequence[str], recall: Mapping[str, float], error_rate: float
    ) -> "Decisions":
        if not 0 < error_rate < 1:
            raise InputError(f"The error rate is a share between 0 and 1, and not {error_rate:g}.")
        rule = cls({}, 0, held.offsets)
        probabilities = rule.probabilities(held.outputs)
        groups = torch.arange(len(held.labels)) if held.groups is None else held.groups
        for name, wanted in recall.items():
            at = _position(name, classes)
            own = held.labels == at
            threshold = _threshold_for(wanted, probabilities[own, at], groups[own], classes[at])
            rule = replace(rule, thresholds=rule.thresholds | {at: threshold})
        answers, confidences = rule.answers(held.outputs)
        least_sure = _least_sure(confidences, answers != held.labels, groups, error_rate)
        return replace(rule, least_sure=least_sure)

    def probabilities(self, logits: Tensor) -> Tensor:
        return (logits if self.offsets is None else logits + self.offsets.to(logits)).softmax(1)

    def answers(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Each example's class, and that class's probability."""
        probabilities, reached = self.probabilities(logits), torch.zeros_like(logits)
        for at, threshold in self.thresholds.items():
            reached[:, at] = probabilities[:, at] >= threshold
        answers = (logits.softmax(1) + reached).argmax(1)
        return answers, probabilities.gather(1, answers[:, None])[:, 0]

    def is_unsure(self, confidences: Tensor) -> Tensor:
        return confidences.double() < self.least_sure


def offsets_of(result: Result, site: str) -> Tensor | None:
    held = result._run.held_out.get(site)
    return held.offsets if held else None


def _position(name: str, classes: Sequence[str]) -> int:
    keys = list(map(name_key, classes))
    if name_key(name) not in keys:
        raise InputError(f"There is no class named '{name}'. {suggest(name, classes[:100])}")
    return keys.index(name_key(name))


def _threshold_for(recall: float, own: Tensor, groups: Tensor, name: str) -> float:
    """The split conformal threshold, from the probabilities that a class's own examples got."""
    if not 0 < recall < 1:
        raise InputError(f"A recall is a share between 0 and 1, such as 0.9, and not {recall:g}.")
    if not len(own):
        raise InputError(f"No held-out example of this site is '{name}', to set its recall by.")
    new = _worth_of_a_new_one(own.argsort().argsort(), groups)
    rank = 1 + math.floor((len(own) + new) * (1 - recall) - new + 1e-9)
    if rank < 1:
        log.warning(
            "The site has only %d unrelated held-out examples of '%s', so expect a recall of "
            "about %.2f.",
            round(len(own) / new),
            printable(name),
            len(own) / (len(own) + new),
        )
    return float(own.sort().values[max(rank, 1) - 1])


def _least_sure(confidences: Tensor, is_wrong: Tensor, groups: Tensor, error_rate: float) -> float:
    """The lowest confidence above which held-out answers were wrong at no more than that rate."""
    confidences, order = confidences.sort(descending=True)
    errors = is_wrong[order].cumsum(0)
    new = _worth_of_a_new_one(is_wrong, groups)  # the new example is counted as wrong
    is_enough = (errors + new) <= error_rate * (torch.arange(len(errors)) + 1 + new)
    is_enough[:-1] &= confidences[:-1] > confidences[1:]  # a threshold cannot part equals
    if is_enough.any():
        return float(confidences[is_enough].min())
    # Too few examples can show that rate, so the model's own probabilities are believed.
    above_errors = [math.nextafter(each, 2) for each in confidences[is_wrong[order]][:1].tolist()]
    return max([1 - error_rate, *above_errors])


def _worth_of_a_new_one(values: Tensor, groups: Tensor) -> float:
    """Returns how many of these examples one independent example is worth."""
    values = values.double()
    return float(crowding(values - values.mean(), groups).mean()) if len(values) else 1.0


def flags_of(
    result: Result, site: str, found: Outputs, is_unsure: Tensor, error_rate: float, is_asked: bool
) -> list[str]:
    """Returns each example's flag, and logs how many there are of each."""
    is_unfamiliar = _unfamiliar(result, site, found)
    if is_unfamiliar is None:
        is_unfamiliar = torch.zeros_like(is_unsure)
        if is_asked:
            log.warning("This run knows too little of the site's examples to flag unfamiliar ones.")
    flags = [
        "unfamiliar" if unfamiliar else "unsure" if unsure else ""
        for unfamiliar, unsure in zip(is_unfamiliar.tolist(), is_unsure.tolist(), strict=True)
    ]
    hint = "" if is_asked else " --flags marks them."
    # An anomaly is meant to be unlike the training data.
    is_expected = result._run.metadata.spec.options.task == ANOMALY
    if (count := flags.count("unfamiliar")) and not is_expected:
        log.warning(
            "%d of %d examples are unfamiliar: they are unlike the site's training data, so their "
            "answers may mean nothing.%s",
            *(count, len(flags), hint),
        )
    if count := flags.count("unsure"):
        log.info(
            "%d of %d answers are unsure. Of those without a flag, at most %g%% should be wrong.%s",
            *(count, len(flags), 100 * error_rate, hint),
        )
    return flags


def _unfamiliar(result: Result, site: str, found: Outputs) -> Tensor | None:
    familiar, columns = read_familiar(result, site), result._run.metadata.spec.columns
    if isinstance(familiar, FamiliarRows):
        assert found.table is not None and columns
        return familiar.is_unfamiliar(found.table, columns)
    return familiar.is_unfamiliar(found.points) if familiar else None
