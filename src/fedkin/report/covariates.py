"""What the sites' covariates changed, as a table."""

from fedkin.core.state import Values
from fedkin.metrics.base import Metrics
from fedkin.report.scores import shown

MOST_COLUMNS = 5


def covariates_table(metrics: Metrics, report: Values) -> tuple[list[str], list[list[str | None]]]:
    """Returns a header, and for each site its scores without them and with, and its effects."""
    section, scores = report["covariates"], report["personalize"]
    figures = [metrics.main, *(f for f in metrics.others if f.name == "balanced_accuracy")]

    def row(name: str, own: Values, corrected: Values) -> list[str | None]:
        pairs = [(each.get(f.name), f) for f in figures for each in (own["without"], corrected)]
        effects = list(own.get("effects", {}).items())[:MOST_COLUMNS]
        cells = [shown(score, figure) for score, figure in pairs]
        return [name, *cells, ", ".join(f"{column} {size:.2f}" for column, size in effects) or None]

    rows = [row(name, own, scores["sites"][name]) for name, own in section["sites"].items()]
    if len(rows) > 1:
        rows.append(row("pooled", section, scores))
    titles = [title for figure in figures for title in (f"{figure.title}: without", "with")]
    return ["site", *titles, "largest effects"], rows
