"""Scores as text, for the terminal and the report alike, and how a child run's differ."""

from typing import Any

from fedkin.core.state import Values
from fedkin.core.text import printable
from fedkin.metrics.base import Figure, Metrics
from fedkin.report.text import as_plain
from fedkin.tasks import TASKS

MOST_SITES = 50
MOST_CLASSES = 50

# Each score's title, and the digits that it is shown with.
SCORES = {
    "balanced_accuracy": ("balanced accuracy", 1),
    "accuracy": ("accuracy", 1),
    "log_loss": ("log loss", 3),
    "rmse": ("RMSE", 3),
    "c_index": ("C-index", 3),
}
CAVEAT = "New labels are scored too, and suggested ones are harder than most."


def metrics_in(data: Values) -> Metrics:
    """Returns a run's metrics, given the section "data" of its results."""
    return TASKS[data.get("task", "classes")].metrics(data["classes"])


def first_lines(metrics: Metrics, scores: Values) -> list[str]:
    """States the main scores, and which examples they are from."""
    sentences = metrics.sentences(scores) if scores.get("test") else []
    return [*map(printable, sentences), basis(scores)] if sentences else []


def basis(scores: Values) -> str:
    folded = scores.get("cross_validated", 0)
    tested = scores["test"] - folded
    sources = []
    if tested:
        sources.append(f"{tested:,} test examples")
    if folded:
        sources.append(f"{folded:,} training examples, each scored by a model fitted without it")
    sentences = [f"The scores are from {', and '.join(sources)}."]
    if alike := scores.get("kept_together"):
        sentences.append(f"{alike:,} examples are equal or alike, and were held out together.")
    return " ".join([*sentences, "Brackets give 95% intervals."])


def encoder_verdict(section: Values) -> str | None:
    """Says whether pretraining did better than the published encoder as it was."""
    if not (told := section.get("encoder")):
        return None
    outcome = {
        "pretrained": "the features that pretraining learnt did better than the encoder as it was",
        "as published": "the encoder as it was did better than what pretraining learnt",
        None: "there was too little to set pretraining against the encoder as it was",
    }[told["winner"]]
    share = 100 * told["shares"]["pretrained"]
    return f"On held-out labels, {outcome}. The models blend both, with {share:.0f}% on the learnt."


def kept_at_the_sites(section: Values) -> str:
    """Says what a server knows of the scores when the sites send none of their own models'."""
    kept = "The sites' own scores are in their own run folders."
    if not (told := section.get("shared_scores")):
        return kept
    figures = [
        f"{title} {told[name]:.{digits}f} (noise of deviation {told['noise'][name]:.{digits}f})"
        for name, (title, digits) in SCORES.items()
        if name in told
    ]
    return (
        f"{kept} Before a site adapts it, the shared model has {' and '.join(figures)}. That is on "
        "the training rows, less an estimate of each one's own pull."
    )


def shown(value: float | None, figure: Figure, sign: str = "") -> str | None:
    return None if value is None else format(value, sign + figure.form)


def between(interval: list[float] | None, figure: Figure, sign: str = "") -> str | None:
    if not interval:
        return None
    return f"({shown(interval[0], figure, sign)} to {shown(interval[1], figure, sign)})"


def gain(scores: Values, name: str, baseline: str) -> float | None:
    own, other = scores.get(name), scores.get(baseline)
    return None if own is None or other is None else own - other


def sites_cells(metrics: Metrics, section: Values) -> tuple[list[str], list[list[Any]]]:
    """Lists each site's main score beside its baselines, and then that of all together."""
    main, sites = metrics.main, section["sites"]
    kind = "held-out" if section.get("cross_validated") else "test"

    def cells(name: str, scores: Values) -> Values:
        return {
            f"{kind} {main.title}": name,
            section["method"]: shown(scores[main.name], main),
            "interval": between(scores.get(f"{main.name}_interval"), main),
            "alone": shown(scores["alone"], main),
            "gain": shown(gain(scores, main.name, "alone"), main, "+"),
            "isolated": shown(scores.get("isolated"), main),
            **{each.title: shown(scores.get(each.name), each) for each in metrics.others[:1]},
            "labels": scores["train"],
            "tested": None if scores.get("withheld") else scores["test"],
            "context": scores.get("context"),
        }

    totals = {count: sum(site[count] for site in sites.values()) for count in ("train", "test")}
    rows = [cells(name, site) for name, site in list(sites.items())[:MOST_SITES]]
    rows.append(cells("pooled", totals | section))
    header = [title for title in rows[0] if any(row[title] is not None for row in rows)]
    if len(sites) > MOST_SITES:
        more = dict.fromkeys(header, "") | {header[0]: f"{len(sites) - MOST_SITES} more"}
        rows.insert(-1, more)
    return header, [[row[title] for title in header] for row in rows]


def classes_table(scores: Values) -> str | None:
    """Lists each class's recall and precision. Of many classes, it gives those found least."""
    if cells := labels_cells(scores):
        return as_plain(*cells)
    if not (support := scores.get("support")):
        return None
    recall, precision = scores["recall"], scores["precision"]
    worst = set(sorted(support, key=recall.get)[:MOST_CLASSES])
    figure = Figure("recall", "recall")
    rows = [
        [name, shown(recall[name], figure), shown(precision.get(name), figure), count]
        for name, count in support.items()
        if name in worst
    ]
    return as_plain(["class", "recall, %", "precision, %", "tested"], rows)


def labels_cells(scores: Values) -> tuple[list[str], list[list[Any]]] | None:
    """Lists the AUC of each of several labels, beside that of training alone."""
    if not (scores.get("labels") and scores.get("test")):
        return None
    alone, figure = scores.get("labels_alone", {}), Figure("auc", "AUC", ".3f")
    rows = [
        {
            "label": name,
            figure.title: shown(own["auc"], figure),
            "interval": between(own["auc_interval"], figure),
            "alone": shown(alone.get(name), figure),
            "with it": own["positive"],
            "without": own["negative"],
        }
        for name, own in scores["labels"].items()
    ]
    header = [title for title in rows[0] if any(row[title] is not None for row in rows)]
    return header, [[row[title] for title in header] for row in rows]


def since_parent(results: Values) -> str | None:
    """Says what changed since the parent run. None if there is nothing to compare."""
    before, after = results.get("parent", {}), results.get("personalize")
    if not (after and before.get("sites")):
        return None
    changes = [f"labels {_labels(before):,} to {_labels(after):,}"]
    compared = {"auc": ("mean AUC", 3)} | SCORES if "labels" in after else SCORES
    for name, (title, digits) in compared.items():
        old, new = before.get(name), after.get(name)
        if old is not None and new is not None:
            changes.append(
                f"{title} {old:.{digits}f} to {new:.{digits}f} ({new - old:+.{digits}f})"
            )
    sentence = f"Since the parent run: {', '.join(changes)}."
    return f"{sentence} {CAVEAT}" if _labels(after) > _labels(before) else sentence


def _labels(section: Values) -> int:
    return sum(site["train"] for site in section["sites"].values())
