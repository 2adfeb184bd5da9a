"""A run's results as text."""

from collections.abc import Sequence
from typing import Any

from fedkin.core.state import Values

PROBES = {"few_shot": "few-shot probe", "linear": "linear probe", "knn": "kNN"}
MOST_SITES = 50


def probe_rows(section: Values) -> list[Values]:
    return [
        {"score": name, "trained": section[name], "untrained": section["untrained"][name]}
        for name in PROBES
    ]


def text(report: Values) -> str:
    parts = []
    if section := report.get("pretrain"):
        rows = [
            [PROBES[r["score"]], *_compared(r["trained"], r["untrained"])]
            for r in probe_rows(section)
        ]
        table = _table(["test accuracy, %", "trained", "untrained", "gain"], rows)
        parts.append(f"Shared encoder: {_title(section)}\n{table}")
    if section := report.get("personalize"):
        contexts = f", {section['contexts']} contexts" if "contexts" in section else ""
        parts.append(f"A model for each site: {_title(section)}{contexts}\n{_sites_table(section)}")
    return "\n\n".join(parts)


def _sites_table(section: Values) -> str:
    sites = section["sites"]
    counts = ["train", "test", *(["context"] if "contexts" in section else [])]
    rows = [
        [name, *_compared(site["accuracy"], site["alone"]), *(site[count] for count in counts)]
        for name, site in list(sites.items())[:MOST_SITES]
    ]
    if len(sites) > MOST_SITES:
        rows.append([f"{len(sites) - MOST_SITES} more", *[""] * (3 + len(counts))])
    totals = [sum(site[count] for site in sites.values()) for count in ("train", "test")]
    rows.append(
        ["pooled", *_compared(section["accuracy"], section["alone"]), *totals, ""][: len(rows[0])]
    )
    header = ["test accuracy, %", section["method"], "alone", "gain", "labels", "tested", "context"]
    return _table(header[: len(rows[0])], rows)


def _title(section: Values) -> str:
    return f"{section['method']}, {section['rounds']} rounds in {section['train_seconds']:.1f} s"


def _compared(score: float | None, baseline: float | None) -> list[str | None]:
    if score is None or baseline is None:
        return [None] * 3
    return [f"{score:.1f}", f"{baseline:.1f}", f"{score - baseline:+.1f}"]


def _table(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> str:
    cells = [["-" if cell is None else str(cell) for cell in row] for row in (header, *rows)]
    first, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
    lines = (
        "  ".join(["", row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in cells
    )
    return "\n".join(line.rstrip() for line in lines)
