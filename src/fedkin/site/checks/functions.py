"""What the server asks for the checks. A site's figures go only to its own log."""

import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, partial
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from fedkin.core import Site, on_site
from fedkin.core.calls import CHECKING
from fedkin.core.releases import PUBLIC, TOTALS, SiteFunction
from fedkin.core.settings import Settings
from fedkin.core.state import Values
from fedkin.core.text import some
from fedkin.data import Federation
from fedkin.data.names import PLAIN_NUMBER, column_key
from fedkin.errors import Refusal
from fedkin.privacy.settings import MIN_COUNT, Policy
from fedkin.runs.stage_plan import StagePlan
from fedkin.site.checks import units
from fedkin.site.checks.evidence import Evidence, Opposition
from fedkin.site.checks.others import ExactOthers, Others, kind_for
from fedkin.site.checks.units import Magnitudes

LEAST_UNITS, LEAST_LABELS = 5, 5
SUSPICION = "suspicion"
"""Names the setup message with the objection that the other sites are asked about."""
log = logging.getLogger("fedkin")


class Objection(Settings):
    """An objection is a site's call to stop. It holds no figure."""

    kind: Literal["codes", "unit", "evidence"]
    column: str | None = None
    """A column's heading, or None for the target."""
    classes: tuple[str, ...] = ()
    """The two that seem swapped."""
    grade: Annotated[int, Field(ge=1, le=4)] = 4
    """It is lower where some of the other sites may be on the site's side."""

    @property
    def key(self) -> str:
        return column_key(self.column or "")


@dataclass(frozen=True)
class Checked:
    """This is one site in the checks. All that it is told comes in setup messages.

    A real site takes each of those once. So a server cannot search for a value by asking again.
    """

    others: Others
    setup: Mapping[str, Values]

    @classmethod
    def of(
        cls,
        federation: Federation,
        number: int,
        stage: StagePlan,
        policy: Policy,
        site: Callable[[int], Site],
        setup: Mapping[str, Values],
    ) -> "Checked":
        if (kind := kind_for(stage, federation)) is None:
            raise Refusal("the run does not compare its sites")
        least, told = policy.min_count or MIN_COUNT, cache(lambda: setup[CHECKING])
        return cls(kind(federation, number, stage, least, partial(site, number), told), setup)

    def objections(self) -> Iterator[tuple[Objection, str]]:
        """Yields each with the figures behind it."""
        others = self.others
        if not len(others.rows) or len(others.rows) / others.rows_a_unit < LEAST_UNITS:
            return
        headings = {column.key: column.name for column in others.stage.inputs.columns}
        for key, numbers, theirs in others.columns():
            own, key = Magnitudes.of(numbers), headings.get(key or "", key)
            if key and units.has_other_codes(numbers, theirs):
                yield Objection(kind="codes", column=key), f"it has {some(np.unique(numbers))}"
            elif units.is_lone_unit(own, theirs, key is None):
                yield Objection(kind="unit", column=key), _sizes(own, theirs)
            elif grade := units.camp_grade(own, theirs):
                yield Objection(kind="unit", column=key, grade=grade), _sizes(own, theirs)
        if others.task.has_classes and (figures := self._other_codes()):
            yield Objection(kind="codes"), figures
        elif (evidence := others.evidence()) is None:
            return
        elif "event" in others.task.columns and evidence.has_mirrored_events():
            yield Objection(kind="codes"), f"{evidence.targets.mean():.0%} of its rows are events"
        else:
            pairs = evidence.pairs() if others.task.names_classes else [()]
            names = [tuple(others.classes[at] for at in pair) for pair in pairs]
            found = {each: self.opposition(evidence, each) for each in names}
            worst = max(found, key=lambda each: found[each].grade, default=())
            if found and (grade := found[worst].grade) > 1:
                r = found[worst].correlation
                figures = f"it has a correlation of {r:.2f} with what the others' rows predict"
                yield Objection(kind="evidence", classes=worst, grade=grade), figures

    def opposition(self, evidence: Evidence, classes: tuple[str, ...]) -> Opposition:
        if self.others.task.names_classes:
            return evidence.on_pair(*map(self.others.classes.index, classes))
        return evidence.on_number() if self.others.task.has_unit else evidence.on_pair(0, 1)

    def _other_codes(self) -> str | None:
        """Finds labels such as yes and no beside 1 and 0, or 1 and 2 beside 0 and 1."""
        others, inputs = self.others, self.others.stage.inputs
        places = inputs.positions if inputs.common else range(inputs.classes)
        own = {
            others.classes[places[at]] if places[at] >= 0 else inputs.class_names[at]
            for at in np.flatnonzero(np.bincount(others.labels) >= LEAST_LABELS)
        }
        theirs = set(others.class_counts())
        if len(own) < 2 or len(own) != len(theirs) or own == theirs:
            return None
        are_numbers = [all(map(PLAIN_NUMBER.fullmatch, each)) for each in (own, theirs)]
        if all(are_numbers):
            usual = [range(len(own)), range(1, len(own) + 1), (-1, 1)]
            codings = [set(map(str, each)) for each in usual]
            differs = own in codings and theirs in codings
        else:  # pictures of other things are nothing unusual
            differs = own.isdisjoint(theirs) and (any(are_numbers) or inputs.kind == "table")
        return f"it has {some(sorted(own))}, and they {some(sorted(theirs))}" if differs else None


@on_site(releases={"check_totals": TOTALS})
def check_totals(site: Checked) -> Values:
    """Releases the site's part of an exact run's sum for the checks."""
    if not isinstance(site.others, ExactOthers):
        raise Refusal("the run is not exact")
    return {"check_totals": site.others.own_part()}


@on_site(releases={"objections": PUBLIC})
def objections(site: Checked) -> Values:
    """Releases any calls to stop."""
    return {"objections": [each.model_dump(mode="json") for each, _ in site.objections()]}


@on_site(releases={"is_opposed": PUBLIC})
def leaning(site: Checked) -> Values:
    """Releases whether the site sides with one that has objected to the others' evidence."""
    evidence = site.others.evidence() if len(site.others.rows) else None
    classes = tuple(site.setup[SUSPICION]["classes"])
    return {"is_opposed": bool(evidence and site.opposition(evidence, classes).grade)}


@on_site(releases={})
def explain(site: Checked, columns: list[tuple[str, str]]) -> Values:
    """Releases nothing: the site logs its figures on some columns, given by key and by name."""
    names, own_name = dict(columns), site.others.federation.names[site.others.number]
    for objection, figures in site.objections():
        if name := names.get(objection.key):
            log.warning("%s: %r is unlike the other sites': %s.", own_name, name[:100], figures)
    return {}


CHECKS: dict[str, SiteFunction] = {
    each.__name__: each for each in (check_totals, objections, leaning, explain)
}


def _sizes(own: Magnitudes, others: Magnitudes) -> str:
    return f"a usual value is {own.quantiles[1]:.3g}, and theirs is about {others.quantiles[1]:.2g}"
