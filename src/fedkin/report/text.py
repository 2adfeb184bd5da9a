"""Tables as CSV, Markdown, LaTeX and plain text. Users' text stays text in each."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from typing import Any

from fedkin.core.text import printable

LONGEST_LABEL = 40
Rows = Sequence[Sequence[Any]]
LATEX = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
    **{character: f"\\{character}" for character in "&%$#_{}"},
    # After a row's closing \\, LaTeX would read these as its arguments.
    **{character: f"{{{character}}}" for character in "[*"},
}


def as_csv(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """Writes CSV, with an apostrophe before any text that a spreadsheet would run."""

    def cell(value: Any) -> Any:
        is_formula = isinstance(value, str) and re.match(r"\s*[=+\-@]|[\t\r]", value)
        return f"'{value}" if is_formula and not re.fullmatch(r"[+-]\d+(\.\d+)?", value) else value

    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(cell, header))
    writer.writerows(map(cell, row) for row in rows)
    return text.getvalue()


def as_markdown(header: Sequence[str], rows: Rows) -> str:
    def line(row: Sequence[str]) -> str:
        cells = (re.sub(r"([\\`*\[\]<>|&$~]|\b_|_\b)", r"\\\1", cell) for cell in row)
        return f"| {' | '.join(cells)} |\n"

    first, *rest = _cells(header, rows)
    return "".join([line(first), "|---" + "|---:" * (len(header) - 1) + "|\n", *map(line, rest)])


def as_latex(header: Sequence[str], rows: Rows) -> str:
    """Writes a tabular with the rules of the package booktabs."""
    first, *rest = (
        " & ".join(cell.translate(str.maketrans(LATEX)) for cell in row) + r" \\"
        for row in _cells(header, rows)
    )
    begin = rf"\begin{{tabular}}{{l{'r' * (len(header) - 1)}}}"
    lines = [begin, r"\toprule", first, r"\midrule", *rest, r"\bottomrule", r"\end{tabular}"]
    return "\n".join(lines) + "\n"


def as_plain(header: Sequence[str], rows: Rows) -> str:
    cells = _cells(header, rows)
    first, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
    lines = (
        "  ".join(["", row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in cells
    )
    return "\n".join(line.rstrip() for line in lines)


def in_bytes(count: float) -> str:
    for power, unit in ((12, "TB"), (9, "GB"), (6, "MB"), (3, "kB")):
        if count >= 10**power:
            return f"{count / 10**power:.1f} {unit}"
    return f"{count:.0f} B"


def short(name: str) -> str:
    """Makes a name fit to be a label. Its end stays, since long names often differ only there."""
    name, half = printable(name), LONGEST_LABEL // 2
    return name if len(name) <= LONGEST_LABEL else f"{name[:half]}…{name[1 - half :]}"


def _cells(header: Sequence[str], rows: Rows) -> list[list[str]]:
    return [["-" if c is None else printable(str(c)) for c in row] for row in (header, *rows)]
