"""What a table's model says about its columns, as text."""

from fedkin.core.state import Values
from fedkin.core.text import printable
from fedkin.report.text import as_plain, short

MOST_ROWS, MOST_NAMED = 60, 5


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
        title += f", {short(compared)} against {short(coefficients[0]['against'])}"
    if section.get("penalty"):
        title += f", shrunk by a penalty of {section['penalty']:g}"
    rows = []
    for row in coefficients:
        value, low, high = ends(row)
        reference = f" (against {row['reference']})" if "reference" in row else ""
        tested = ["none", "none"]
        if row["p"] is not None:
            tested = [
                f"{low:.4g} to {high:.4g}",
                f"{row['p']:.3f}" if row["p"] >= 0.001 else "<0.001",
            ]
        rows.append([row_name(row, section) + reference, f"{value:.4g}", *tested])
    interval = "95% interval, by group" if section.get("is_clustered") else "95% interval"
    return ["term", title, interval, "p"], rows


def text(section: Values) -> str | None:
    """Returns the table of coefficients, or else the columns that matter most."""
    if section.get("coefficients"):
        header, rows = coefficients_table(section)
        more = f"\nresults.json has {len(rows) - MOST_ROWS} more." * (len(rows) > MOST_ROWS)
        return as_plain(header, rows[:MOST_ROWS]) + more
    shares = list(section.get("importance", {}).items())[:MOST_NAMED]
    named = ", ".join(f"{name} ({share:.0f}%)" for name, share in shares if share >= 1)
    return printable(f"The columns that matter most: {named}.") if named else None
