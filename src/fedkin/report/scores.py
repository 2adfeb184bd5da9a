"""The scores behind the headline, as text for the terminal and the report alike."""

from typing import Any, NamedTuple

from fedkin.core.state import Values
from fedkin.core.text import printable
from fedkin.metrics.base import Figure, Metrics, Yardstick, written
from fedkin.report.headline import Standing, metrics_in
from fedkin.report.text import as_plain, short

MOST_CLASSES = 50
SIDES = {"better": "better", "worse": "worse", "unclear": "no"}

# What a child run is set against its parent by.
COMPARED = (
    Figure("balanced_accuracy", "balanced accuracy"),
    Figure("accuracy", "accuracy"),
    Figure("log_loss", "log loss", ".3f"),
    Figure("rmse", "RMSE", ".4g"),
    Figure("c_index", "C-index", ".3f"),
)
Cells = tuple[list[str], list[list[Any]]]
"""A table's header, and its rows."""


class Row(NamedTuple):
    """This is one site's line in a table of scores, or that of all sites together."""

    name: str
    scores: Values
    standing: Standing

    @classmethod
    def of_each(cls, metrics: Metrics, yardstick: Yardstick, sites: Values) -> list["Row"]:
        """Leaves out the sites that keep their scores to themselves."""
        return [
            cls(name, own, Standing.of(metrics, own, yardstick))
            for name, own in sites.items()
            if not own.get("withheld")
        ]


def all_scores(metrics: Metrics, scores: Values) -> list[str]:
    """States the scores in the field's terms, and which examples they are from."""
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
    """Says how the models weigh what pretraining learnt against the features as they were."""
    if not (told := section.get("encoder")):
        return None
    learnt, winner = round(100 * told["shares"]["pretrained"]), told["winner"]
    blend = (
        f"The models give {learnt}% of their weight to the features that pretraining learnt, and "
        f"{100 - learnt}% to the features as they were."
    )
    # The shares start from usual ones, which slight evidence moves but does not overturn.
    if winner is None or told["shares"][winner] <= 0.5:
        return f"{blend} Held-out labels did not settle which are better."
    better = "the learnt ones" if winner == "pretrained" else "those as they were"
    return f"{blend} On held-out labels, {better} did better."


def shown(value: float | None, figure: Figure, like: float | None = None) -> str | None:
    return None if value is None else written(value, figure, like=like)


def between(interval: list[float] | None, figure: Figure) -> str | None:
    if not interval or interval[0] == interval[1]:  # a few examples can show no spread
        return None
    return f"({shown(interval[0], figure, interval[1])} to {shown(interval[1], figure)})"


def filled(rows: list[Values]) -> Cells:
    """Makes a table of rows by title, without the columns that are empty."""
    header = [title for title in rows[0] if any(row[title] is not None for row in rows)]
    return header, [[row[title] for title in header] for row in rows]


def joining_cells(metrics: Metrics, rows: list[Row]) -> Cells:
    """Lists each row's score beside that of staying out."""
    has_alone, [beside, *_] = _is_alone_apart(rows), _other_figures(metrics, rows)

    def cells(name: str, scores: Values, own: Standing) -> Values:
        too_few = own.reading and own.reading.too_few
        interval = own.between(own.interval)
        return {
            own.yardstick.figure.title: short(name),
            "joined": own.number(own.score),
            "interval": f"(only {too_few})" if too_few else interval and f"({interval})",
            "staying out": own.number(own.staying_out),
            "difference": own.number(own.gain, "+"),
            "beyond noise": SIDES.get(own.verdict),
            "alone": own.number(scores.get(f"{own.yardstick.prefix}alone")) if has_alone else None,
            beside.title: shown(scores.get(beside.name), beside),
            "labels": scores["train"],
            "tested": scores["test"],
            "context": scores.get("context"),
        }

    return filled([cells(*row) for row in rows])


def other_cells(metrics: Metrics, rows: list[Row]) -> Cells:
    """Lists the other scores, and that of training alone where it is not that of staying out."""
    has_alone, figures = _is_alone_apart(rows), _other_figures(metrics, rows)

    def cells(name: str, scores: Values, own: Standing) -> Values:
        prefix, alone = own.yardstick.prefix, None
        if has_alone and own.score is not None:
            alone = scores.get(f"{prefix}alone")
        gain = None if alone is None or own.score is None else own.number(own.score - alone, "+")
        if interval := gain and own.interval and scores.get(f"{prefix}gain_interval"):
            gain = f"{gain} ({own.between(interval, '+')})"
        return {
            "site": name,
            **{each.title: shown(scores.get(each.name), each) for each in figures},
            "alone": own.number(alone),
            "joined less alone": gain,
            "labels": f"{scores['train']:,}",
        }

    return filled([cells(*row) for row in rows])


def _other_figures(metrics: Metrics, rows: list[Row]) -> list[Figure]:
    leading = rows[0].standing.yardstick.figure.name
    return [each for each in (metrics.main, *metrics.others) if each.name != leading]


def _is_alone_apart(rows: list[Row]) -> bool:
    """Whether a shared encoder makes training alone differ from staying out."""
    return any(row.scores["alone"] != row.scores.get("isolated") for row in rows)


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


def labels_cells(scores: Values) -> Cells | None:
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
    return filled(rows)


def since_parent(results: Values) -> str | None:
    """Says what changed since the parent run. None if there is nothing to compare."""
    before, after = results.get("parent", {}), results.get("personalize")
    if not (after and before.get("sites")):
        return None
    changes = [f"labels {_labels(before):,} to {_labels(after):,}"]
    main = metrics_in(results["data"]).main
    for figure in (main, *COMPARED) if main.name == "auc" else COMPARED:
        old, new = before.get(figure.name), after.get(figure.name)
        if old is not None and new is not None:
            change = written(new - old, figure, "+", new)
            changes.append(
                f"{figure.title} {shown(old, figure, new)} to {shown(new, figure)} ({change})"
            )
    return f"Since the parent run: {', '.join(changes)}."


def _labels(section: Values) -> int:
    return sum(site["train"] for site in section["sites"].values())
