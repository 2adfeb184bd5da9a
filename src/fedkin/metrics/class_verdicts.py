"""A classifier's scores in words: in plain ones, in the field's, and the warnings."""

from collections.abc import Iterable, Iterator

from fedkin.core.state import Values
from fedkin.metrics.base import FEWEST_EXAMPLES, Figure, Reading, Yardstick, if_too_few

UNKNOWN = "(other)"
"""Stands for the labels that are none of the model's classes."""
UNEVEN = 2
"""A class is rare if the commonest has this many times its examples."""
MOST_NAMED = 3

ACCURACY = Yardstick(
    Figure("accuracy", "accuracy, %"),
    "accuracy",
    "%",
    guessing="Guessing a site's commonest class",
)
BALANCED = Yardstick(
    Figure("balanced_accuracy", "balanced accuracy, %"), "balanced accuracy", "%", "balanced_"
)
"""The yardstick where a class is rare, since accuracy would hide that it is missed."""


def reading(scores: Values, yardstick: Yardstick) -> Reading:
    support, too_few = scores.get("support") or {}, if_too_few(scores["test"])
    right = f"right {scores[yardstick.figure.name]:.1f}% of the time"
    if yardstick == ACCURACY:
        return Reading(f"The model is {right}", scores.get("majority"), too_few)
    claim, recall = f"Counting each class equally, the model is {right}", scores["recall"]
    if len(support) == 1:
        return Reading(claim, None, too_few or "one class")
    worst = min(support, key=lambda name: (name == UNKNOWN, recall[name], -support[name]))
    remarks = []
    if recall[worst] < 100:
        count = round(recall[worst] * support[worst] / 100)
        remarks.append(f"It does worst on '{worst}', and finds {count:,} of {support[worst]:,}.")
    if not recall[worst] and scores["auc"] is not None:  # it may still rank that class well
        remarks.append(f"Its probabilities have an AUC of {scores['auc']:.3f}; guessing has 0.5.")
    return Reading(claim, 100 / len(support), too_few, tuple(remarks))


def found(scores: Values) -> str | None:
    """Says how many examples of each rare class are found, if any class is rare."""
    support, recall = scores.get("support") or {}, scores.get("recall")
    most = max(support.values(), default=0)
    rare = [name for name, count in support.items() if UNEVEN * count <= most and name != UNKNOWN]
    if not (rare and recall):
        return None
    parts = [
        f"{round(recall[name] * support[name] / 100):,} of {support[name]:,} '{name}' "
        f"({recall[name]:.1f}%)"
        for name in sorted(rare, key=lambda name: recall[name])[:MOST_NAMED]
    ]
    return f"Found {', '.join(parts)}"


def sentences(scores: Values) -> list[str]:
    """States the main figures. With a rare class, those that show how it fares come first."""
    if not scores.get("support"):  # nothing was tested, or the results have no counts by class
        return []
    accuracy = (
        f"Accuracy is {_with_interval(scores, 'accuracy')}. "
        f"Always answering the commonest class gives {scores['majority']:.1f}%."
    )
    balanced = (
        "Balanced accuracy, which counts each class equally, is "
        f"{_with_interval(scores, 'balanced_accuracy')}."
    )
    ranked = "Log" if scores["auc"] is None else f"AUC is {scores['auc']:.3f}, log"
    others = (
        f"{ranked} loss {scores['log_loss']:.3f}, and calibration error "
        f"{scores['calibration_error']:.1f} points."
    )
    if rare := found(scores):
        return [f"{rare}.", balanced, accuracy, others]
    return [accuracy, balanced, others]


def warnings(scores: Values) -> Iterator[str]:
    """Yields the faults that a good accuracy can hide."""
    support = scores.get("support") or {}
    tested = sum(support.values())
    if tested < FEWEST_EXAMPLES:
        return
    if len(support) == 1:
        yield (
            f"All {tested:,} scored examples are {_some(support)}, so the scores say nothing about "
            "any other class."
        )
        return
    if scores["accuracy_interval"][0] <= scores["majority"] < 100:
        yield _no_better(scores)
    if never := [name for name in support if name not in {*scores["precision"], UNKNOWN}]:
        missed = sum(support[name] for name in never)
        yield (
            f"The model never predicts {_some(never)}, and so misses all {missed:,} such examples. "
            "Judge it by balanced accuracy and AUC, and not by accuracy."
        )


def _no_better(scores: Values) -> str:
    accuracy, majority = scores["accuracy"], scores["majority"]
    warning = (
        f"The accuracy, {accuracy:.1f}%, is {'no' if accuracy <= majority else 'not clearly'} "
        f"better than the majority answer: the commonest class alone scores {majority:.1f}%."
    )
    chance = 100 / len(scores["support"])
    if found(scores) and scores["balanced_accuracy_interval"][0] > chance:
        return f"{warning} Unlike that answer, the model does find some of the rarer examples."
    return warning


def _with_interval(scores: Values, name: str) -> str:
    low, high = scores[f"{name}_interval"]
    return f"{scores[name]:.1f}% ({low:.1f} to {high:.1f})"


def _some(names: Iterable[str]) -> str:
    quoted = [f"'{name}'" for name in names]
    more = f" and {len(quoted) - MOST_NAMED} more" if len(quoted) > MOST_NAMED else ""
    return ", ".join(quoted[:MOST_NAMED]) + more
