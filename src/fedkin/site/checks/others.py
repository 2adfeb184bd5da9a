"""What the other sites hold: the run's totals, less the site's own part.

There is one class for each way in which totals are protected.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import ndtri

from fedkin.core import Site
from fedkin.core.releases import SiteFunction
from fedkin.core.state import Values
from fedkin.data import Federation
from fedkin.data.names import column_key
from fedkin.data.readers.tables.table import Table
from fedkin.methods.sums.class_totals import ClassTotals
from fedkin.methods.sums.dp_blend import DPBlend
from fedkin.methods.sums.dp_tables import linear, shared, survey
from fedkin.methods.sums.dp_tables.records import Records
from fedkin.methods.sums.tables.base import TableMethod
from fedkin.methods.sums.tables.examples import as_array
from fedkin.runs.stage_plan import StagePlan
from fedkin.site.checks.evidence import Evidence
from fedkin.site.checks.units import Magnitudes
from fedkin.tasks import TASKS
from fedkin.tasks.base import Array, Task

ONE = 2**40
"""An exact total travels as integers, in which this stands for 1."""
MOST_PRODUCTS = 20_000
NORMAL = ndtri((np.arange(50) + 0.5) / 50)
CLIPPED_DEVIATION = 0.82
"""That of a standard normal variable which is clipped at its first and last decile."""
DOUBT = 0.5
"""The error of taking the site's rows for the others', as a share of the result."""
OFF_CENTRE = 4
"""The error of a term's centre, over the noise on a share in the survey."""
STANDS_OUT, SURE = 2, 5
"""In deviations of the noise."""


class Compared(NamedTuple):
    """This is one column of numbers, at the site and elsewhere."""

    key: str | None
    """None for the target."""
    own: Array
    others: Magnitudes


@dataclass(frozen=True)
class Others:
    """This is one site's view of the totals.

    Args:
        number: The site's place in the federation.
        site: Gives the site as the stage's method sees it.
        told: Gives the totals, once the server has sent them.
    """

    federation: Federation
    number: int
    stage: StagePlan
    min_count: int
    site: Callable[[], Site]
    told: Callable[[], Values]

    def columns(self) -> Iterator[Compared]:
        return iter(())

    def evidence(self) -> Evidence | None:
        raise NotImplementedError

    def class_counts(self) -> dict[str, float]:
        """Returns the others' labels of each class that they surely have."""
        raise NotImplementedError

    @property
    def task(self) -> Task:
        return TASKS[self.stage.inputs.task]

    @property
    def classes(self) -> tuple[str, ...]:
        """Those that the totals are of."""
        common = self.stage.inputs.common
        return common.classes if common else self.stage.inputs.class_names

    @property
    def rows(self) -> Array:
        return self.federation.sites[self.number].labeled

    @cached_property
    def labels(self) -> Array:
        """Each labeled row's class among the site's own, or its stratum."""
        return self.federation.labels.numpy()[self.rows]

    @property
    def rows_a_unit(self) -> float:
        groups = self.federation.groups
        return 1.0 if groups is None else len(self.rows) / len(np.unique(groups[self.rows]))


class ExactOthers(Others):
    """In an exact run on a table, the checks have a sum of their own, before any training.

    Nothing in it rests on fewer records than `policy.min_count`.
    """

    def own_part(self) -> list[int]:
        return [int(each) for each in np.rint(ONE * np.concatenate(self._own_part)).tolist()]

    def columns(self) -> Iterator[Compared]:
        for (key, own), totals in zip(self._numbers, self._others[0].reshape(-1, 4), strict=True):
            zeros, size, logs, squares = totals
            if size > 0.5:
                spread = np.sqrt(max(squares / size - (logs / size) ** 2, 0))
                with np.errstate(over="ignore"):
                    values = np.append(0, np.exp(logs / size + spread * NORMAL))
                counts = np.append(round(zeros), np.full(len(NORMAL), size / len(NORMAL)))
                yield Compared(key, own, Magnitudes(values, counts))

    def class_counts(self) -> dict[str, float]:
        return {n: c for n, c in zip(self.classes, self._others[1], strict=True) if c > 0.5}

    def evidence(self) -> Evidence | None:
        _, counts, totals = self._others
        if not len(totals):
            return None
        totals = totals.reshape(len(counts), -1)
        return Evidence(self._terms, self._targets, self.rows_a_unit, totals, counts)

    @cached_property
    def _others(self) -> list[Array]:
        pairs = zip(self.told()["totals"], self.own_part(), strict=True)
        ends = np.cumsum([len(each) for each in self._own_part])
        return np.split(np.array([(whole - own) / ONE for whole, own in pairs]), ends[:-1])

    @cached_property
    def _own_part(self) -> tuple[Array, Array, Array]:
        """The moments of each column's logarithms, the counts, and the totals of `Evidence`."""
        moments = np.ravel([_log_moments(own, self.min_count) for _, own in self._numbers])
        targets, inputs = self._targets, self.stage.inputs
        if self.task.has_unit:
            is_told = len(targets) >= self.min_count and targets.std() > 0
            counts = np.array([len(targets) * is_told])
        else:
            counts = np.bincount(targets, minlength=inputs.classes)
            counts = counts * (counts >= self.min_count)
        # Methods that take gradient steps are meant for sites that disagree.
        is_fitted_as_one = isinstance(self.stage.method, TableMethod) and inputs.kind == "table"
        if not is_fitted_as_one or len(counts) * inputs.features > MOST_PRODUCTS:
            return moments, counts, np.zeros(0)
        totals, terms = np.zeros((len(counts), inputs.features)), self._terms
        if counts.any() and self.task.has_unit:
            totals[0] = (targets - targets.mean()) / targets.std() @ terms
        elif counts.any():
            is_told = counts[targets] > 0
            np.add.at(totals, targets[is_told], terms[is_told] - terms[is_told].mean(0))
        return moments, counts, totals.ravel()

    @cached_property
    def _terms(self) -> Array:
        return as_array(self.federation.inputs[torch.from_numpy(self.rows)])

    @property
    def _targets(self) -> Array:
        return self._numbers[-1][1] if self.task.has_unit else self.labels

    @cached_property
    def _numbers(self) -> list[tuple[str | None, Array]]:
        """The cells as they were read, since a far value's feature may be clipped."""
        federation, found = self.federation, []
        records, rows = federation.load_info.files[self.number]
        table, columns = records.store, federation.load_info.columns
        assert columns and isinstance(table, Table)
        features = federation.inputs[torch.from_numpy(federation.sites[self.number].train)]
        for column in columns.layout():
            if not column.categories:
                # A column that the site withholds has features of 0.
                is_used = column.key in table.cells and features[:, column.start].any()
                own = table.cells[column.key].numbers[records.rows[rows.train]] if is_used else []
                found.append((column_key(column.name), _filled(np.array(own))))
        if self.task.names_classes:
            return [*found]
        assert federation.targets is not None
        targets = federation.targets.numpy()[self.rows]
        return [*found, (None, targets[:, 0] if targets.ndim > 1 else targets)]


def _log_moments(numbers: Array, least: int) -> tuple[float, float, float, float]:
    """Returns the zeros, the other values, and the sums of those values' logarithms and squares."""
    logs = np.sort(np.log(np.abs(numbers[numbers != 0])))
    if len(logs) < 4 * least:
        return 0, 0, 0, 0
    tail, zeros = max(least - 1, len(logs) // 10), len(numbers) - len(logs)
    logs = logs.clip(logs[tail], logs[-1 - tail])
    square = logs.mean() ** 2 + logs.var() / CLIPPED_DEVIATION**2
    return zeros * (zeros >= least), len(logs), logs.sum(), len(logs) * square


class Answer(NamedTuple):
    """This is one noisy sum, with the site's part taken out."""

    sent: Values
    others: Array
    noise: float


class NoisyOthers(Others):
    """Under `dp-blend`, the checks read its survey, its classes' shares and its gradients."""

    def columns(self) -> Iterator[Compared]:
        assert self.stage.inputs.common
        keys = (*self.stage.inputs.common.columns, None)
        numbers = survey.surveyed(self.stage.method, self._records).numbers
        for key, own, told in zip(keys, numbers.T, self.told().get("survey", ()), strict=False):
            # A schema's range has no noise, and says nothing of the others.
            if told["masses"] and told["noise"] and not np.isnan(own).all():
                yield Compared(key, _filled(own), self._without(own, **told))

    def class_counts(self) -> dict[str, float]:
        if "strata" not in self.told() or self.task.is_multilabel:
            return {}
        [(_, counts, noise)] = self._answers(linear.strata)
        bar = max(SURE * noise, 0.5)
        return {n: c for n, c in zip(self.classes, counts, strict=False) if c > bar}

    def evidence(self) -> Evidence | None:
        if "gradient" not in self.told() or self.task.is_multilabel:  # whose sums are not by class
            return None
        own, rows = self._records, max(self.told()["rows"] - self._weights.sum(), 1)
        steps = list(self._answers(linear.gradient))
        design = shared.own_design(own, steps[0].sent)
        terms, presence = design[:, 1:], self._presence(design[:, 1:], steps[0].sent)

        def own_gradient(sent: Values) -> Array:
            sent = sent | {"coefficients": presence * sent["coefficients"]}
            return presence * sent["bound"] * self._own(linear.gradient, sent)[:-1]

        # The first gradient is the total that is wanted, but it has the most noise. From it to any
        # other, the others' changes about as the site's own does, in the columns that they have.
        first, estimates, noises, doubts = own_gradient(steps[0].sent), [], [], []
        for sent, others, noise in steps:
            change = rows * (own_gradient(sent) - first)
            estimates.append(sent["bound"] * others[:-1] - change)
            noises.append([sent["bound"] * noise])
            # By term, since a site may be far from the rest in one. Doubts do not average out.
            doubts.append(len(steps) * np.square(DOUBT * change).mean(1))
        weights = 1 / (np.square(noises) + doubts)
        weights /= weights.sum(0)
        totals = np.einsum("st,stc->ct", weights, estimates)
        noise = np.linalg.norm(weights * noises, axis=0)[1:]
        # The terms add up to about 0 over all sites, which gives the others' mean.
        off_centre = OFF_CENTRE * max(each["noise"] for each in self.told()["survey"])
        noise = np.hypot(
            noise, np.abs(totals[:, 0]).max() * off_centre * self.told()["rows"] / rows
        )
        totals = totals[:, 1:] + totals[:, :1] * (self._weights @ terms) / rows
        terms = terms * presence[1:].T
        if self.task.has_unit:
            return Evidence(terms, own.targets, self.rows_a_unit, totals, np.array([rows]), noise)
        if len(totals) == 1:  # both classes then have the same noise
            totals, noise = np.vstack([-totals, totals]), noise * 2**0.5
        targets = own.targets if self.task.has_classes else self.task.stratum_of(own.targets)
        counts = next(self._answers(linear.strata)).others
        return Evidence(terms, targets, self.rows_a_unit, totals, counts, noise)

    @property
    def _records(self) -> Records:
        return Records.of(self.site(), self.stage.inputs)

    @cached_property
    def _weights(self) -> Array:
        return as_array(self.site().in_totals())

    def _answers(self, function: SiteFunction) -> Iterator[Answer]:
        method, kept, rows = self.stage.method, self.told()[function.__name__], self.told()["rows"]
        assert isinstance(method, DPBlend)
        for told in kept:
            given = (kept[0]["sent"] | told["sent"]).items()
            sent = {name: np.reshape(value, method.shapes.get(name, ())) for name, value in given}
            own = self._weights.sum() * self._own(function, sent)
            yield Answer(sent, rows * np.array(told["mean"]) - own, rows * told["noise"])

    def _own(self, function: SiteFunction, sent: Values) -> Array:
        [mean] = function(self.stage.method, self.site(), **sent).values()
        return as_array(mean[0])

    def _presence(self, terms: Array, model: Values) -> Array:
        """How often the others fill each term's column, beside the site: [1 + terms, 1]."""
        columns, bins = model["terms"].T
        presence, share = np.ones(len(columns)), self._weights.sum() / self.told()["rows"]
        for at in np.flatnonzero((bins == shared.OTHER) & (model["gains"] > 0)):
            here = (terms[:, at] > 0).mean()
            elsewhere = (model["centres"][at] - share * here) / max(1 - share, 0.01)
            presence[columns == columns[at]] = np.clip((1 - elsewhere) / max(1 - here, 0.01), 0, 1)
        return np.append(1, presence)[:, None]

    def _without(
        self, own: Array, lows: list[float], highs: list[float], masses: list[float], noise: float
    ) -> Magnitudes:
        """Takes the site's numbers out of the stretches that the survey found."""
        rows, order = self.told()["rows"], np.argsort(own)
        below = np.append(0, self._weights[order].cumsum())
        here = np.diff(below[own[order].searchsorted([lows, highs], "right")], axis=0)[0]
        left, noise = rows * np.array(masses) - here, rows * noise
        is_kept, is_here = left > STANDS_OUT * noise, here > noise / 2
        if left[is_here].sum() > STANDS_OUT * noise * np.sqrt(is_here.sum()):
            is_kept |= is_here & (left > 0)  # together, they show that others are here too
        counts = np.where(is_kept, left, 0)
        if counts.sum() < left.sum() / 2:  # the site's own numbers hide the others'
            counts[:] = 0
        values = np.abs(np.linspace(lows, highs, 9)[1::2])
        values[:, np.multiply(lows, highs) <= 0] = 0
        return Magnitudes(values.ravel(), np.tile(counts / len(values), len(values)), noise)


class CrowdOthers(Others):
    """Under `class-totals`, the checks read those totals."""

    def class_counts(self) -> dict[str, float]:
        evidence = self.evidence()
        bar = max(SURE * evidence.noise, 0.5)
        return {n: c for n, c in zip(self.classes, evidence.counts, strict=True) if c > bar}

    def evidence(self) -> Evidence:
        method, site, told = self.stage.method, self.site(), self.told()
        assert isinstance(method, ClassTotals)
        terms = as_array(torch.cat([method.terms(batch.inputs[0]) for batch in site.records()]))
        places = np.array(self.stage.inputs.positions)[self.labels]
        own = as_array(site.in_totals())[:, None] * np.pad(
            terms, ((0, 0), (0, 1)), constant_values=1
        )
        totals = as_array(told["totals"]).copy()
        np.subtract.at(totals, places[places >= 0], own[places >= 0])
        noise = float(told["noise"])
        return Evidence(terms, places, self.rows_a_unit, totals[:, :-1], totals[:, -1], noise)


def kind_for(stage: StagePlan, federation: Federation) -> type[Others] | None:
    """Returns the view that the sites have in such a stage, if they are compared in it."""
    method, common = stage.method, stage.inputs.common
    if stage.is_joined or method.pools_data or method.name == "local":
        return None
    if isinstance(method, DPBlend | ClassTotals):
        return NoisyOthers if isinstance(method, DPBlend) else CrowdOthers
    return ExactOthers if federation.load_info.columns and not common else None


def _filled(numbers: Array) -> Array:
    return numbers[np.isfinite(numbers)]
