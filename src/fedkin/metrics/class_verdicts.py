"""A classifier's scores in words: the first lines that a user reads, and the warnings."""

from collections.abc import Iterable, Iterator

from fedkin.core.state import Values

UNKNOWN = "(other)"
"""Stands for the labels that are none of the model's classes."""
UNEVEN = 2
"""A class is rare if the commonest has this many times its examples."""
MOST_NAMED = 3
FEWEST_JUDGED = 20
"""Fewer examples than this show no fault that their wide intervals do not."""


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
    if tested < FEWEST_JUDGED:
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
