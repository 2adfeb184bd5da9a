"""A comparison's learning curves, and its sweep."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean

from matplotlib.axes import Axes

from fedkin.comparison.table import FRACTIONS
from fedkin.core.state import Values
from fedkin.report.drawing import COLORS, Curve, plot_curves, svg
from fedkin.store.metrics import MetricsLog

CURVES = {"pretrain": ("knn", "kNN accuracy, %"), "personalize": ("accuracy", "test accuracy, %")}
MOST_CURVES = 27


def mean_curve(folders: Sequence[Path], stage: str) -> Curve:
    """Averages the learning curves of one row's runs."""
    points = defaultdict(list)
    name = CURVES[stage][0]
    for folder in folders:
        for line in MetricsLog(folder / "metrics.jsonl").lines(stage):
            if line.get(name) is not None:
                points[line["round"]].append(line[name])
    return list(points), [fmean(values) for values in points.values()]


def learning_curves(curves: Mapping[str, Curve], stage: str) -> str:
    shown = dict(list(curves.items())[:MOST_CURVES])
    height = max(3.6, 0.2 * len(shown))
    return svg(lambda axes: plot_curves(axes, shown, "round", CURVES[stage][1]), 7.5, height)


def sweep(rows: Sequence[Values], key: str, score: str) -> str | None:
    """Draws the score against a numeric setting. A star marks the contexts that "auto" chose."""
    scored = [row for row in rows if row["mean"] is not None]
    points = defaultdict(list)
    for row in scored:
        if type(row[key]) in (int, float):
            points[row["method"]].append((row[key], row["mean"]))
    curves = {m: ([x for x, _ in sorted(p)], [y for _, y in sorted(p)]) for m, p in points.items()}

    def draw(axes: Axes) -> None:
        plot_curves(axes, curves, key, score if score in FRACTIONS else f"{score}, %")
        for row in scored:
            if key.endswith(".contexts") and row[key] == "auto" and row["contexts"]:
                at = row["contexts"], row["mean"]
                axes.plot(*at, marker="*", markersize=12, color=COLORS[1])
                axes.annotate("auto", at, xytext=(4, -14), textcoords="offset points")

    return svg(draw, 5.5, 3.2) if curves else None
