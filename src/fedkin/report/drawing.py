"""What the figures share: one look, and SVG in which text stays text."""

import io
import warnings
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fedkin.report.text import short

# Okabe and Ito's colours, which colour-blind readers can tell apart, and then three more.
COLORS = (
    "#0072b2",
    "#d55e00",
    "#009e73",
    "#cc79a7",
    "#e69f00",
    "#56b4e9",
    "#332288",
    "#999933",
    "#882255",
)
GREY = "#8a9099"
NARROWEST, USUAL_MARGIN = 2.2, 0.7
"""In inches: the least width of the axes, and the height that their labels usually take."""
Curve = tuple[Sequence[float], Sequence[float]]


def svg(draw: Callable[[Axes], object], width: float = 4.6, height: float = 3.0) -> str:
    """Returns what ``draw`` puts on new axes, as SVG. The size is in inches."""
    style = {
        "font.size": 9,
        "text.parse_math": False,  # a name may hold dollar signs
        "svg.fonttype": "none",
        "svg.hashsalt": "fedkin",
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.edgecolor": GREY,
        "legend.frameon": False,
    }
    with rc_context(style), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph")  # the reader's browser supplies the fonts
        figure = Figure((width, height), layout="constrained")
        text = io.StringIO()
        draw(axes := figure.subplots())
        _make_room(figure, axes)
        figure.savefig(text, format="svg", metadata={"Date": None, "Creator": None})
    return text.getvalue()


def _make_room(figure: Figure, axes: Axes) -> None:
    """Enlarges a figure whose long names would leave no room for what is drawn."""
    whole = axes.get_tightbbox() or axes.bbox
    beside, below = np.subtract(whole.size, axes.bbox.size) / figure.dpi
    width, height = figure.get_size_inches()
    figure.set_size_inches(max(width, beside + NARROWEST), height + max(0, below - USUAL_MARGIN))


def plot_curves(
    axes: Axes,
    curves: Mapping[str, Curve],
    x: str,
    y: str,
    bands: Mapping[str, Sequence[float]] | None = None,
) -> None:
    """Plots named curves, with a legend if there are several.

    Args:
        bands: How far a shaded band reaches above and below each point of a curve.
    """
    lines = [
        axes.plot(
            *curve,
            color=GREY if name == "alone" else COLORS[number % len(COLORS)],
            linestyle=("-", "--", ":")[number // len(COLORS) % 3],
            marker="." if len(curve[0]) < 30 else None,
        )[0]
        for number, (name, curve) in enumerate(curves.items())
    ]
    for line, (name, (at, values)) in zip(lines, curves.items(), strict=True):
        if bands and any(bands[name]):
            edges = np.subtract(values, bands[name]), np.add(values, bands[name])
            axes.fill_between(at, *edges, color=line.get_color(), alpha=0.18, linewidth=0)
    axes.set(xlabel=short(x), ylabel=y)
    if all(float(at).is_integer() for curve in curves.values() for at in curve[0]):
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    if len(curves) > 3:
        axes.legend(lines, map(short, curves), loc="upper left", bbox_to_anchor=(1, 1))
    elif len(curves) > 1:
        axes.legend(lines, map(short, curves))
