"""The figures of a run's report. Each is SVG, or None where the run has nothing to show."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.ticker import MaxNLocator

from fedkin.core.state import Values
from fedkin.metrics.class_verdicts import UNKNOWN
from fedkin.report.drawing import COLORS, GREY, plot_curves, svg
from fedkin.report.scores import Row
from fedkin.report.text import short

MOST_SITES = 50
MOST_CLASSES = 60
MOST_NAMED = 20

MOST_CURVES, MOST_IN_A_MATRIX = 9, 20


def gains(rows: Sequence[Row]) -> str | None:
    """Draws each site's score and its interval, beside its score if it stays out."""
    shown = [row for row in rows if row.standing.interval]

    def draw(axes: Axes) -> None:
        places, own = range(len(shown)), [row.standing for row in shown]
        low, high = np.array([each.interval for each in own]).T
        scores, out = np.array([(each.score, each.staying_out) for each in own], float).T
        axes.hlines(places, low, high, color=COLORS[0], alpha=0.25, linewidth=6)
        axes.plot(scores, places, "o", color=COLORS[0], label="joined", clip_on=False)
        if not np.isnan(out).all():
            style = {"color": GREY, "fillstyle": "none", "markersize": 9, "clip_on": False}
            axes.plot(out, places, "o", label="staying out", **style)  # type: ignore[arg-type]
        axes.set_yticks(places, [short(row.name) for row in shown])
        axes.set(xlabel=own[0].yardstick.figure.title, ylim=(len(shown) - 0.5, -0.5))
        if own[0].yardstick.unit:
            axes.set_xlim(right=min(100, axes.get_xlim()[1]))
        axes.figure.legend(ncols=2, loc="outside upper right")

    height = 1 + max(0.17 * len(shown), min(0.3 * len(shown), 2.4))
    return svg(draw, height=height) if len(shown) > 1 else None


def classes(data: Values) -> str | None:
    """Draws how many labels of each class each site has."""
    names = data["classes"][:MOST_CLASSES]
    sites = dict(list(data["sites"].items())[:MOST_SITES])
    counts = np.array([[site["classes"].get(name, 0) for name in names] for site in sites.values()])

    def draw(axes: Axes) -> None:
        shown = np.ma.masked_equal(counts, 0)
        mesh = axes.pcolormesh(shown, cmap="Blues", vmin=-counts.max() / 4, edgecolors="white")
        labels = list(map(short, names))
        is_long = len(names) * max(map(len, labels)) > 70
        axes.set_xticks(np.arange(len(names)) + 0.5, labels, rotation=90 if is_long else 0)
        axes.set_yticks(np.arange(len(sites)) + 0.5, list(map(short, sites)))
        axes.invert_yaxis()
        if np.count_nonzero(counts) > 300 or len(names) > MOST_NAMED:
            axes.figure.colorbar(mesh, boundaries=np.linspace(0, counts.max(), 11), format="%.0f")
            return
        for row, column in zip(*counts.nonzero(), strict=True):
            color = "white" if counts[row, column] > counts.max() / 2 else "black"
            axes.text(
                column + 0.5,
                row + 0.5,
                str(counts[row, column]),
                color=color,
                size=8,
                ha="center",
                va="center",
                in_layout=False,
            )

    width = min(9, max(3.6, 2 + 0.35 * len(names)))
    return svg(draw, width, 1.1 + 0.21 * len(sites)) if counts.any() else None


def curve(lines: Mapping[str, Sequence[Values]], name: str, label: str) -> str | None:
    """Draws the metric ``name`` by round, with one curve for each entry of ``lines``."""
    curves = {}
    for title, own in lines.items():
        if points := [(line["round"], line[name]) for line in own if line.get(name) is not None]:
            curves[title] = [at for at, _ in points], [value for _, value in points]
    return svg(lambda axes: plot_curves(axes, curves, "round", label)) if curves else None


def contexts(lines: Sequence[Values], section: Values) -> str | None:
    """Draws which context each site was in, round by round."""
    history = [line["context"] for line in lines if "context" in line]
    sites = [
        (at, name) for at, name in enumerate(section["sites"]) if name not in section["left_out"]
    ]
    if not history:
        return None
    # Sites that end together stand together.
    sites = sorted(sites[:MOST_SITES], key=lambda site: history[-1][site[0]])

    def draw(axes: Axes) -> None:
        grid = np.array(history).T[[at for at, _ in sites]]
        palette = [*COLORS, *(f"{color}70" for color in COLORS)]
        extent = (0.5, len(history) + 0.5, len(sites) - 0.5, -0.5)
        style = {"cmap": ListedColormap(palette), "vmin": 0, "vmax": len(palette), "aspect": "auto"}
        axes.imshow(grid % len(palette), extent=extent, interpolation="nearest", **style)  # type: ignore[arg-type]
        axes.set_yticks(range(len(sites)), [short(name) for _, name in sites])
        axes.tick_params(axis="y", labelsize=9 if len(sites) <= MOST_NAMED else 6)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        axes.set_xlabel("round")

    return svg(draw, height=max(3, 0.6 + 0.1 * len(sites)))


def context_error(errors: Sequence[float] | None) -> str | None:
    """Draws the error for each number of contexts, with a star at the least."""

    def draw(axes: Axes) -> None:
        assert errors
        plot_curves(axes, {"e(K)": (range(1, len(errors) + 1), errors)}, "contexts, K", "e(K)")
        axes.plot(1 + np.argmin(errors), min(errors), "*", markersize=13, color=COLORS[1])

    return svg(draw) if errors and len(errors) > 1 else None


def spectrum(shares: Sequence[float]) -> str:
    """Draws the share of the features' variance in each principal direction."""

    def draw(axes: Axes) -> None:
        own = range(1, len(shares) + 1), [100 * share for share in shares]
        plot_curves(axes, {"spectrum": own}, "direction", "share of the variance, %")

    return svg(draw)


def feature_map(embedding: Values, data: Values) -> str:
    """Draws a sample of features, coloured by class if enough have labels and else by site."""
    (x, y) = np.array(embedding["points"]).T
    labels = np.array(embedding["labels"])
    by_class = (labels >= 0).sum() >= 20
    names, group = (
        (data["classes"], labels)
        if by_class
        else (list(data["sites"]), np.array(embedding["sites"]))
    )

    def draw(axes: Axes) -> None:
        axes.scatter(x[group < 0], y[group < 0], s=5, color=GREY, alpha=0.3, linewidths=0)
        present = np.unique(group[group >= 0])
        markers = [
            axes.scatter(
                x[group == each],
                y[group == each],
                s=13,
                linewidths=0,
                color=COLORS[at % len(COLORS)],
                marker="o^sD"[at // len(COLORS) % 4],
            )
            for at, each in enumerate(present)
        ]
        axes.set(xticks=[], yticks=[], xlabel="first direction", ylabel="second direction")
        if len(present) <= 12:
            titles = [short(names[each]) for each in present]
            title = "class" if by_class else "site"
            axes.legend(
                markers, titles, title=title, loc="upper left", bbox_to_anchor=(1, 1), fontsize=8
            )

    return svg(draw)


def roc(scores: Values) -> str | None:
    """Draws each class against the rest. Of two classes, it draws the rarer."""
    curves = scores.get("roc") or {}
    names = sorted(curves, key=lambda name: scores["support"][name])
    names = names[: 1 if len(names) == 2 else MOST_CURVES]

    def draw(axes: Axes) -> None:
        axes.plot([0, 100], [0, 100], ":", color=GREY)
        in_percent = {name: tuple(100 * np.array(curves[name])) for name in names}
        found = f"'{short(names[0])}' found, %" if len(names) == 1 else "found, %"
        plot_curves(axes, in_percent, "false alarms, % of the other examples", found)

    return svg(draw) if names else None


def reliability(scores: Values) -> str | None:
    """Draws outcomes against probabilities. A point's area follows its examples."""
    curves = {"the answer": scores.get("reliability")}
    curves |= {f"'{short(n)}'": own for n, own in (scores.get("class_reliability") or {}).items()}

    def draw(axes: Axes) -> None:
        axes.plot([0, 100], [0, 100], ":", color=GREY)
        for (name, bins), color in zip(curves.items(), COLORS, strict=False):
            sure, right, counts = (
                [own[key] for own in bins or ()] for key in ("confidence", "accuracy", "test")
            )
            axes.plot(sure, right, color=color, label=name)
            axes.scatter(sure, right, 10 + 150 * np.array(counts) / max(counts), color)
        axes.set(xlabel="probability, %", ylabel="came true, %")
        axes.legend()

    return svg(draw) if curves["the answer"] else None


def confusion(scores: Values, classes: Sequence[str]) -> str | None:
    """Draws the confusion matrix, shaded by the share of each true class."""
    counts = np.array(scores.get("confusion") or [[]])
    names = list(map(short, [*classes, UNKNOWN]))

    def draw(axes: Axes) -> None:
        shares = counts / counts.sum(1, keepdims=True).clip(min=1)
        axes.pcolormesh(shares, cmap="Blues", vmin=0, vmax=1, edgecolors="white")
        for row, column in zip(*counts.nonzero(), strict=True):
            color = "white" if shares[row, column] > 0.5 else "black"
            place = column + 0.5, row + 0.5
            axes.text(*place, str(counts[row, column]), c=color, size=8, ha="center", va="center")
        rotation = 90 if len(classes) * max(map(len, names[:-1])) > 40 else 0
        axes.set_xticks(np.arange(len(classes)) + 0.5, names[:-1], rotation=rotation)
        axes.set_yticks(np.arange(len(counts)) + 0.5, names[: len(counts)])
        axes.set(xlabel="answer", ylabel="truth", ylim=(len(counts), 0))

    return svg(draw) if counts.any() and len(classes) <= MOST_IN_A_MATRIX else None
