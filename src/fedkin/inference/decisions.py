"""From probabilities to decisions by thresholds, and which of those are unsure."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import starmap
from typing import Any

import torch
from torch import Tensor

from fedkin.core.text import printable, some
from fedkin.data.names import name_key
from fedkin.errors import InputError, suggest
from fedkin.methods.sums.patches.thresholds import rise_for_a_group
from fedkin.metrics.base import crowding
from fedkin.runs.result import Result
from fedkin.scoring.sums import HeldOut
from fedkin.tasks import TASKS
from fedkin.tasks.labels import joined

NONE = "none"
FEW_POSITIVES = 5
ABOVE_USUAL, ABOVE_EVEN = 1.1, 0.501
"""A model that has learnt nothing of a label gives all examples its share, or even odds."""
LEAST_THRESHOLD = 0.1
"""Only a wanted recall gives a label that is less probable than this."""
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
        task = TASKS[result._run.metadata.spec.options.task]
        nothing = HeldOut(*task.metrics(result.classes).nothing(), "folds")
        held = result._run.held_out.get(site, nothing)
        kind = LabelDecisions if task.is_multilabel else Decisions
        return kind.fit(held, result.classes, recall or {}, error_rate)

    @classmethod
    def fit(
        cls, held: HeldOut, classes: Sequence[str], recall: Mapping[str, float], error_rate: float
    ) -> "Decisions":
        if not 0 < error_rate < 1:
            raise InputError(f"The error rate is a share between 0 and 1, and not {error_rate:g}.")
        rule = cls._usual(held)
        probabilities = rule.probabilities(held.outputs)
        groups = torch.arange(len(held.labels)) if held.groups is None else held.groups
        for name, wanted in recall.items():
            at = _position(name, classes)
            own = rule._have(held.labels, at)
            threshold = _threshold_for(wanted, probabilities[own, at], groups[own], classes[at])
            rule = replace(rule, thresholds=rule.thresholds | {at: threshold})
        answers, confidences = rule.answers(held.outputs)
        least_sure = _least_sure(
            confidences, rule._are_wrong(answers, held.labels), groups, error_rate
        )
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

    def named(self, answers: Tensor, classes: Sequence[str]) -> list[str]:
        """Returns the `answers` as the column "label" has them."""
        return [classes[answer] for answer in answers.tolist()]

    def announce(self, classes: Sequence[str]) -> None:
        """Logs what a user would not expect of the rule."""

    @classmethod
    def _usual(cls, held: HeldOut) -> "Decisions":
        return cls({}, 0, held.offsets)

    def _have(self, targets: Tensor, at: int) -> Tensor:
        return targets == at

    def _are_wrong(self, answers: Tensor, targets: Tensor) -> Tensor:
        return answers != targets


@dataclass(frozen=True)
class LabelDecisions(Decisions):
    """Each of several labels is answered once its probability reaches its own threshold.

    The confidence is the probability that all of an example's answers are right, were the labels
    independent. An example is wrong if any of its known labels is.
    """

    unchecked: tuple[int, ...] = ()
    """The labels that no held-out example has, so that nothing here bears out the model."""

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def answers(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Whether each label applies, [examples, labels], and each example's confidence."""
        probabilities = self.probabilities(logits)
        applies = probabilities >= probabilities.new_tensor(list(self.thresholds.values()))
        return applies, probabilities.where(applies, 1 - probabilities).prod(1)

    def named(self, answers: Tensor, classes: Sequence[str]) -> list[str]:
        return joined(answers, classes)

    def announce(self, classes: Sequence[str]) -> None:
        each = (f"{classes[at]} {threshold:.2f}" for at, threshold in self.thresholds.items())
        log.info("A label is given from these probabilities: %s.", printable(", ".join(each)))
        if self.unchecked:
            log.warning(
                "No held-out example of this site has %s, so those answers are untested here.",
                printable(some(classes[at] for at in self.unchecked)),
            )

    @classmethod
    def _usual(cls, held: HeldOut) -> "Decisions":
        columns = zip(held.outputs.double().sigmoid().T, held.labels.T, strict=True)
        thresholds = dict(enumerate(starmap(_threshold_for_f1, columns)))
        unchecked = (~(held.labels == 1).any(0)).nonzero()[:, 0].tolist()
        return cls(thresholds, 0, unchecked=tuple(unchecked))

    def _have(self, targets: Tensor, at: int) -> Tensor:
        return targets[:, at] == 1

    def _are_wrong(self, answers: Tensor, targets: Tensor) -> Tensor:
        return (targets == 1 - answers.double()).any(1)


def guesses(result: Result, site: str, outputs: Tensor) -> dict[str, list[Any]]:
    """Returns the model's answers as columns for a person who labels. The first is the guess."""
    task = TASKS[result._run.metadata.spec.options.task]
    columns = task.answers(outputs, result.classes)
    if task.names_classes:
        decisions = Decisions.for_site(result, site)
        answers, confidences = decisions.answers(outputs)
        # An empty cell would leave the example unlabeled.
        columns["label"] = [own or NONE for own in decisions.named(answers, result.classes)]
        columns["confidence"] = [round(each, 6) for each in confidences.tolist()]
    return {"guess" if name == "label" else name: column for name, column in columns.items()}


def require_a_choice(result: Result, site: str) -> None:
    """Refuses a model of one class. A run may end with one, since no site knows what others have.

    Such a run still serves to choose examples to label.
    """
    if TASKS[result._run.metadata.spec.options.task].has_classes and len(result.classes) == 1:
        raise InputError(
            f"The model of {site} knows only the class '{printable(result.classes[0])}', and would "
            "give it to every example. Label examples of another class, and train again. For "
            'images that are all good, set data.task = "anomaly".'
        )


def offsets_of(result: Result, site: str) -> Tensor | None:
    held = result._run.held_out.get(site)
    return held.offsets if held else None


def of_groups(result: Result, site: str, outputs: Tensor, groups: Sequence[list[int]]) -> Tensor:
    """Returns one row of outputs for each group, from the rows of its examples."""
    task, offsets = TASKS[result._run.metadata.spec.options.task], offsets_of(result, site)
    shift = 0 if offsets is None else offsets.to(outputs)
    pooled = torch.stack([task.of_group(outputs[rows] + shift) for rows in groups]) - shift
    return pooled / pooled.new_tensor(_rises(result, site, list(map(len, groups))))[:, None]


def _rises(result: Result, site: str, sizes: Sequence[int]) -> list[float]:
    """Where a run has set a rate of false alarms, a larger group needs a higher threshold."""
    method = result._run.metadata.method
    if not (rate := method and method["settings"].get("false_alarms")):
        return [1.0] * len(sizes)
    good, count = torch.zeros(0), 0
    if held := result._run.held_out.get(site):
        is_good = held.labels == 0
        good = held.outputs[is_good, 0]
        count = len(good if held.groups is None else held.groups[is_good].unique())
    rises = {size: rise_for_a_group(good, count, rate, size) for size in set(sizes)}
    return [rises[size] for size in sizes]


def _position(name: str, classes: Sequence[str]) -> int:
    keys = list(map(name_key, classes))
    if name_key(name) not in keys:
        raise InputError(f"There is no class named '{name}'. {suggest(name, classes[:100])}")
    return keys.index(name_key(name))


def _threshold_for_f1(probabilities: Tensor, targets: Tensor) -> float:
    """Half of the best F1, at which a calibrated model reaches it (Lipton and others, 2014).

    That varies far less than the best cut of the examples themselves. The probabilities stand in
    for unknown targets, and partly for those of a label with few examples. F1 rewards giving a
    label to all when nothing tells them apart, so an example must also be likelier than usual.
    """
    if not len(targets):
        return ABOVE_EVEN
    found = (targets == 1).sum()
    expected = probabilities.lerp(targets.double(), found.double() / (found + FEW_POSITIVES))
    expected = probabilities.where(targets.isnan(), expected)
    hits = expected[probabilities.argsort(descending=True)].cumsum(0)
    best = (2 * hits / (hits[-1] + 1 + torch.arange(len(hits)))).max()
    unusual = ABOVE_USUAL * float(probabilities.mean())
    return min(ABOVE_EVEN, max(float(best) / 2, unusual, LEAST_THRESHOLD))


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
