"""The figures of what a table's model says about its columns."""

from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from fedkin.core.state import Values
from fedkin.report.coefficients import ends, row_name
from fedkin.report.drawing import COLORS, GREY, svg
from fedkin.report.text import short

MOST_COLUMNS, MOST_TERMS = 20, 60
FARTHEST_RATIO = 1000


def importance(section: Values) -> str | None:
    """Draws how much each column matters."""
    shares = dict(list(section.get("importance", {}).items())[:MOST_COLUMNS])

    def draw(axes: Axes) -> None:
        bars = axes.barh(range(len(shares)), list(shares.values()), color=COLORS[0], height=0.6)
        axes.bar_label(bars, fmt="%.0f", padding=3, size=8)
        axes.set_yticks(range(len(shares)), list(map(short, shares)))
        axes.set(xlabel="share of the importance, %", ylim=(len(shares) - 0.5, -0.5))

    return svg(draw, height=0.8 + 0.24 * len(shares)) if any(shares.values()) else None


def forest_plot(section: Values) -> str | None:
    """Draws each coefficient with its interval. Ratios are on a scale of logarithms."""
    rows = [row for row in section.get("coefficients", ()) if row["name"] != "(intercept)"]
    rows = [row for row in rows if row["p"] is not None]
    names, ratio = [short(row_name(row, section)) for row in rows], section.get("ratio")
    rows = rows[:MOST_TERMS]

    def draw(axes: Axes) -> None:
        neutral = 1 if ratio else 0
        axes.axvline(neutral, color=GREY, linewidth=1)
        for place, (value, low, high) in enumerate(map(ends, rows)):
            color = GREY if low <= neutral <= high else COLORS[0]
            axes.hlines(place, low, high, color=color)
            axes.plot(value, place, "s", color=color, markersize=4)
        if ratio:
            axes.set_xscale("log")
            low, high = axes.get_xlim()
            low, high = max(low, 1 / FARTHEST_RATIO), min(high, FARTHEST_RATIO)
            axes.set_xlim(min(low, 0.5), max(high, 2))
            axes.xaxis.set_major_locator(LogLocator(subs=(1,) if high > 500 * low else (1, 2, 5)))
            axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
            axes.xaxis.set_minor_formatter(NullFormatter())
        axes.set_yticks(range(len(rows)), names[:MOST_TERMS])
        shrunk = ", shrunk" * bool(section.get("penalty"))
        axes.set(xlabel=(ratio or "coefficient") + shrunk, ylim=(len(rows) - 0.5, -0.5))

    return svg(draw, 5, 0.8 + 0.22 * len(rows)) if rows else None
