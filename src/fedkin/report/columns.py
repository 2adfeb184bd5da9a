"""What a table's model says about its columns, as text and as figures."""

from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from fedkin.core.state import Values
from fedkin.core.text import printable
from fedkin.report.drawing import COLORS, GREY, short, svg
from fedkin.report.text import as_plain

MOST_ROWS, MOST_NAMED = 60, 5

MOST_COLUMNS, MOST_TERMS = 20, 60
FARTHEST_RATIO = 1000


def ends(row: Values) -> tuple[float, float, float]:
    """Returns a coefficient and its interval, as ratios if it has them."""
    value, low, high = (
        ("ratio", "ratio_low", "ratio_high") if "ratio" in row else ("value", "low", "high")
    )
    return row[value], row[low], row[high]


def row_name(row: Values, section: Values) -> str:
    """Names a coefficient, with its class if several are compared with the first."""
    is_multinomial = section["coefficients"][0].get("class") != section["coefficients"][-1].get(
        "class"
    )
    return f"{row['class']}: {row['name']}" if is_multinomial else row["name"]


def coefficients_table(section: Values) -> tuple[list[str], list[list[str]]]:
    """Returns the header and the rows of the table of coefficients."""
    coefficients = section["coefficients"]
    title = section.get("ratio", "coefficient")
    if "against" in coefficients[0]:
        classes = {row["class"] for row in coefficients}
        compared = classes.pop() if len(classes) == 1 else "each"
        title += f", {compared} against {coefficients[0]['against']}"
    rows = []
    for row in coefficients:
        value, low, high = ends(row)
        reference = f" (against {row['reference']})" if "reference" in row else ""
        p = f"{row['p']:.3f}" if row["p"] >= 0.001 else "<0.001"
        rows.append(
            [row_name(row, section) + reference, f"{value:.4g}", f"{low:.4g} to {high:.4g}", p]
        )
    return ["term", title, "95% interval", "p"], rows


def text(section: Values) -> str | None:
    """Returns the table of coefficients, or else the columns that matter most."""
    if section.get("coefficients"):
        header, rows = coefficients_table(section)
        more = f"\nresults.json has {len(rows) - MOST_ROWS} more." * (len(rows) > MOST_ROWS)
        return as_plain(header, rows[:MOST_ROWS]) + more
    shares = list(section.get("importance", {}).items())[:MOST_NAMED]
    named = ", ".join(f"{name} ({share:.0f}%)" for name, share in shares if share >= 1)
    return printable(f"The columns that matter most: {named}.") if named else None


def importance(section: Values) -> str | None:
    """Draws how much each column matters."""
    shares = dict(list(section.get("importance", {}).items())[:MOST_COLUMNS])

    def draw(axes: Axes) -> None:
        bars = axes.barh(range(len(shares)), list(shares.values()), color=COLORS[0], height=0.6)
        axes.bar_label(bars, fmt="%.0f", padding=3, size=8)
        axes.set_yticks(range(len(shares)), list(map(short, shares)))
        axes.set(xlabel="share of the importance, %", ylim=(len(shares) - 0.5, -0.5))

    return svg(draw, 6, 0.8 + 0.24 * len(shares)) if any(shares.values()) else None


def forest_plot(section: Values) -> str | None:
    """Draws each coefficient with its interval. Ratios are on a scale of logarithms."""
    rows = [row for row in section.get("coefficients", ()) if row["name"] != "(intercept)"]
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
        axes.set(xlabel=ratio or "coefficient", ylim=(len(rows) - 0.5, -0.5))

    return svg(draw, 7, 0.8 + 0.22 * len(rows)) if rows else None
