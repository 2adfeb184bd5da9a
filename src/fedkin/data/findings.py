"""The account of a site's files: all that reading them left out, changed or doubted.

Whatever is not in the account was used as it stands. The account never leaves a real site.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

Action = Literal["left out", "changed", "warning"]
Unit = Literal["file", "row", "column", "cell", "array"]

ALL_SITES = "."
"""The name of the account of the folder that holds the sites. No site's folder can have it."""


@dataclass(frozen=True)
class Finding:
    """Some files, rows, columns or cells that were left out, changed or doubted, for one reason.

    >>> print(Finding("left out", "row", "a repeat of the header", "north.csv, rows 9, 17", 2))
    Left out 2 rows (north.csv, rows 9, 17): a repeat of the header.
    """

    action: Action
    unit: Unit
    reason: str
    """It is stored in run folders, so it may name a column, but no file and no cell's value."""
    place: str
    """The file, and the rows or cells. It can identify people, so it is shown and never stored."""
    count: int = 1
    others: Sequence[str] = ()
    """The files that ``place`` only counts. `fedkin check` names them too."""

    def __str__(self) -> str:
        things = f"{self.count:,} {self.unit}{'' if self.count == 1 else 's'}"
        start = "Check" if self.action == "warning" else self.action.capitalize()
        place = f" ({self.place})" if self.place else ""
        return f"{start} {things}{place}: {self.reason}."


def without_places(findings: Iterable[Finding]) -> list[str]:
    """Returns the account as a run folder may keep it: one sentence for each reason."""
    counts: Counter[tuple[Action, Unit, str]] = Counter()
    for finding in findings:
        counts[finding.action, finding.unit, finding.reason] += finding.count
    return [str(Finding(*kind, place="", count=count)) for kind, count in counts.items()]


def with_places(accounts: Mapping[str, Iterable[Finding]]) -> list[tuple[Finding, str]]:
    """Returns each finding of some sites with its line, which starts with the site's name."""
    return [
        (finding, str(finding) if site == ALL_SITES else f"{site}: {finding}")
        for site, findings in accounts.items()
        for finding in findings
    ]
