"""Stopping a run in which one site's data is at odds with the others'.

Each site compares itself with the totals. A wild site is in the totals that the sound ones see, so
they may object too. The server therefore works out whose objection explains the rest.
"""

import json
import re
import shlex
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from fedkin.config.sections import Checks
from fedkin.core import State
from fedkin.core.calls import CHECKING, Call
from fedkin.core.releases import COMMON, is_unnamed
from fedkin.core.state import Values
from fedkin.core.text import some
from fedkin.data import Federation
from fedkin.data.names import column_key
from fedkin.errors import InputError
from fedkin.runs.stage_plan import StagePlan
from fedkin.server.backend import Asking, Backend
from fedkin.site.checks import functions
from fedkin.site.checks.functions import SUSPICION, Objection
from fedkin.site.checks.others import CrowdOthers, ExactOthers, NoisyOthers, kind_for
from fedkin.tasks import TASKS

MOST_AGREEMENT = {1: 0.3, 2: 0.25, 3: 0.1, 4: -0.25}
"""By the grade of a sound site's objection: the most by which its sound peers can outweigh a wild
one, as a share of them all. Sites differ in how much a row tells, so this can be above 0."""
MOST_IF_ALONE, MOST_IN_A_CAMP = -0.1, 0.3
"""The same for an objection to units or codes, from a site that seems alone or one of a camp."""
ALLY = 0.15
"""A site with less than this share of another's rows makes no group with it."""
MOST_LISTED = 5


class Conflict(NamedTuple):
    """In a conflict, one of the sites is at fault, or they share a fault."""

    sites: tuple[str, ...]
    column: str
    objection: Objection

    def is_real(self, checks: Checks) -> bool:
        listed = map(checks.real_at, self.sites)
        return any(column_key(self.column) in map(column_key, each) for each in listed)


class Disagreement(InputError):
    """Some sites' data is at odds with the others'."""

    def __init__(self, sites: Sequence[str], message: str) -> None:
        super().__init__(message)
        self.sites = sites


class SiteChecks:
    """Compares the sites around the first round, so that no checkpoint holds a spoilt model.

    Args:
        sizes: Each site's labeled examples.
    """

    def __init__(
        self,
        settings: Checks,
        stage: StagePlan,
        federation: Federation,
        backend: Backend,
        sizes: Sequence[int],
    ) -> None:
        self._settings, self._federation, self._backend = settings, federation, backend
        self._task = TASKS[stage.inputs.task]
        self._sizes = {name: n for name, n in zip(federation.names, sizes, strict=True) if n}
        self._kind = kind_for(stage, federation) if len(self._sizes) > 1 else None

    def before_training(self) -> None:
        if self._kind is ExactOthers:
            asking = Asking(self._backend, CHECKING, round=1)
            self._check(asking, {"totals": asking.sum(functions.check_totals)["check_totals"]})

    def after_training(self, state: State) -> None:
        """Uses the totals of a protected method, in which every site must have had its part."""
        if self._kind is NoisyOthers:
            totals = state.totals
        elif self._kind is CrowdOthers:
            totals = {name: tensor[0] for name, tensor in state.model.inside(COMMON).items()}
        else:
            return
        self._check(Asking(self._backend, CHECKING, round=1), totals, state.model.width > 1)

    def _check(self, asking: Asking, totals: Values, has_contexts: bool = False) -> None:
        """Where there are contexts, a site is expected to oppose the labels of most others."""
        self._backend.tell(CHECKING, totals)
        by_column: dict[tuple[str, str], dict[str, Objection]] = defaultdict(dict)
        for site, reply in asking.ask(functions.objections).items():
            for objection in (Objection(**each) for each in reply["objections"]):
                if has_contexts and objection.kind == "evidence":
                    continue
                by_column[objection.kind, objection.key][site] = objection
        conflicts = [
            Conflict(sites, self._name_of(objection), objection)
            for objections in by_column.values()
            for sites, objection in self._at_fault(asking, objections)
        ]
        conflicts = [each for each in conflicts if not each.is_real(self._settings)]
        # A column in another unit also bends the evidence.
        conflicts = [each for each in conflicts if each.objection.kind != "evidence"] or conflicts
        if not conflicts:
            return
        names, blamed = self._federation.names, {s for each in conflicts for s in each.sites}
        columns = [[each.objection.key, each.column] for each in conflicts]
        call = Call(CHECKING, 1, functions.explain, {"columns": columns})
        self._backend.ask(call, sorted(map(names.index, blamed)))
        message = "\n".join(self._described(each, conflicts) for each in conflicts[:MOST_LISTED])
        raise Disagreement(sorted(blamed), message)

    def _at_fault(
        self, asking: Asking, objections: Mapping[str, Objection]
    ) -> Iterator[tuple[tuple[str, ...], Objection]]:
        """Yields the sites to name, given all objections of one kind to one column."""
        first = next(iter(objections.values()))
        lone = {site: each for site, each in objections.items() if each.grade > 1}
        if len(self._sizes) == 2 or not lone:
            yield tuple(self._sizes if len(self._sizes) == 2 else objections), first
        elif first.kind != "evidence":
            # A wild site with most of the rows would have made most of the others object.
            are_most = 2 * (len(objections) - 1) > len(self._sizes) - 1
            half = sum(self._sizes.values()) / 2
            likely = [site for site in lone if are_most or self._size_of(site) <= half]
            wild = max(likely or lone, key=self._size_of)
            camp = []
            for site, objection in objections.items():
                is_alone = objection.grade == 4
                most = MOST_IF_ALONE if is_alone else MOST_IN_A_CAMP
                if site != wild and self._agreement(site, wild) <= most:
                    continue
                if is_alone:
                    yield (site,), objection
                else:
                    camp.append(site)
            if camp:  # one conflict, so that one entry in checks.real settles it
                yield tuple(camp), first
        elif dissenter := self._lone_dissenter(asking, lone):
            yield (dissenter,), lone[dissenter]

    def _lone_dissenter(self, asking: Asking, objections: Mapping[str, Objection]) -> str | None:
        """Returns the one site that opposes the rest, or None if a group of sites does."""
        grades = {site: each.grade for site, each in objections.items()}
        for site in sorted(objections, key=lambda site: (-grades[site], -self._size_of(site))):
            if self._explains(site, grades):
                self._backend.tell(SUSPICION, {"classes": list(objections[site].classes)})
                replies = asking.ask(functions.leaning).items()
                leaning = {name: 1 for name, reply in replies if reply["is_opposed"]}
                return site if self._explains(site, leaning) else None
        return None

    def _explains(self, wild: str, grades: Mapping[str, int]) -> bool:
        others = [s for s in grades if s != wild and self._size_of(s) > ALLY * self._size_of(wild)]
        return all(self._agreement(site, wild) <= MOST_AGREEMENT[grades[site]] for site in others)

    def _agreement(self, sound: str, wild: str) -> float:
        """What a sound site sees in the others' totals, from 1 for agreement to -1."""
        others = sum(self._sizes.values()) - self._size_of(sound)
        return 1 - 2 * self._size_of(wild) / others

    def _size_of(self, site: str) -> int:
        return self._sizes.get(site, 0)

    def _name_of(self, objection: Objection) -> str:
        if objection.column:
            return objection.column[:100]
        is_event = objection.kind != "unit" and "event" in self._task.columns
        options = self._federation.spec.options
        return (options.event if is_event else options.label) or "label"

    def _described(self, conflict: Conflict, found_too: Sequence[Conflict]) -> str:
        sites, column, objection = conflict
        is_pair = len(self._sizes) == 2
        where, than = f"At {some(sites, 10)}", "the other sites"
        if is_pair:
            where, than = f"At {some(sites[:1])}", some(sites[1:])
        elif len(sites) == len(self._sizes):  # camps of about one size
            where = f"At some of {some(sites, 10)}"
        found = {
            "unit": f"seems to be in another unit than at {than}. Convert it in the file",
            "codes": f"has other codes than at {than}. Change them in the file, or in data.recode",
            "evidence": f"goes with the examples the other way round than at {than}, as if "
            f"{self._reversal(objection)}. Correct the labels",
        }[objection.kind]
        # The setting replaces the site's list, so it must hold all its columns.
        columns = self._settings.real_at(sites[0])
        columns += [each.column for each in found_too if sites[0] in each.sites]
        key = sites[0] if re.fullmatch(r"[\w-]+", sites[0]) else _quoted(sites[0])
        is_plain = len(columns) == 1 and re.fullmatch(r"[^\W\d]\w*", column)
        setting = f"checks.real.{key}={column if is_plain else _quoted(columns)}"
        return (
            f"{where}, '{column}' {found}, and run again. If the difference is real, run with "
            f"--set {shlex.quote(setting)}"
        )

    def _reversal(self, objection: Objection) -> str:
        if any(map(is_unnamed, objection.classes)):
            return "two classes were swapped"
        if objection.classes:
            return f"{' and '.join(repr(name[:100]) for name in objection.classes)} were swapped"
        return "its sign were reversed" if self._task.has_unit else "it marked the censored rows"


def _quoted(value: str | list[str]) -> str:
    return json.dumps(value, ensure_ascii=False)
