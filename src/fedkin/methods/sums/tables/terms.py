"""A linear model's coefficients as a statistician reads them, and what stands in their way."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import scipy

from fedkin.core import Values
from fedkin.core.releases import ColumnLayout
from fedkin.core.text import some
from fedkin.methods.sums.tables.base import as_shares
from fedkin.methods.sums.tables.uncertainty import Estimate
from fedkin.tasks.base import Array, Task

INTERCEPT = "(intercept)"
COLLINEAR = 1e-6
"""A feature is redundant if the earlier ones leave only this share of its variance."""
LARGEST_EXPONENT = 700
LEAST_FREEDOM = 0.8
"""With fewer degrees of freedom, a term gets no interval."""


class Term(NamedTuple):
    """A term is one row of the table of coefficients."""

    name: str
    feature: int
    contrast: Array
    """Gives its value from the fitted coefficients."""
    reference: str | None = None


class Terms:
    """These are the terms of a table's columns. Feature 0 is the intercept's.

    A number has a slope in its own unit, and a mark for an empty cell, which counts as the mean. A
    category is compared with the first of its column. With more than two classes, each is compared
    with the first, and has its own row for each term.

    Args:
        scale: That in which a number was fitted.
    """

    def __init__(
        self,
        columns: Sequence[ColumnLayout],
        task: Task,
        classes: Sequence[str],
        width: int,
        scale: Array,
    ) -> None:
        self.columns, self.task, self.classes, self.width = columns, task, classes, width
        self.scale = scale
        self.warnings: list[str] = []
        self.faults: list[str] = []
        """Why the likelihood has no single maximum, and what can be done."""
        self.owners = [INTERCEPT]
        """The name of each feature's column."""
        is_fitted, is_mark = [task.has_intercept], [False]
        for column in columns:
            count = column.span.stop - column.start
            self.owners += [column.name] * count
            is_mark += [at > 0 and not column.categories for at in range(count)]
            own = [share > 0 for share in column.shares] or [True] * count
            if column.categories and not column.has_empty:  # the intercept stands for the first
                own[_reference(column)] = False
            is_fitted += own
        self.is_fitted, self.is_mark = np.array(is_fitted), np.array(is_mark)
        self._never_empty: set[str] = set()

    def drop_redundant(self, hessian: Array, is_penalized: bool) -> None:
        """Leaves out what does not vary, and lists the rows. Collinear terms get no figure."""
        is_dropped, collinear, nulls = np.zeros_like(self.is_fitted), [], []
        for feature, sources, null in self._redundant(hessian[:: self.width, :: self.width]):
            others = [self.owners[at] for at in sources if not self.is_mark[at]]
            names = list(dict.fromkeys([*others, self.owners[feature]]))
            names = [name for name in names if name != INTERCEPT]
            if self._is_the_last_category(feature, sources):
                self.is_fitted[feature] = False
                self._never_empty.add(self.owners[feature])
            elif len(names) > 1 and not self.is_mark[feature]:
                collinear.append(listed(names))
                if not is_penalized:
                    self.is_fitted[feature] = False
                    nulls.append(null)
            elif not (is_penalized and self.is_mark[sources].any()):
                is_dropped[feature] = True
        self.is_fitted &= ~is_dropped
        terms = list(self._terms())
        self._list([term for term in terms if not is_dropped[term.feature]], nulls)
        if collinear:
            found = (
                f"The columns {'; and '.join(list(dict.fromkeys(collinear))[:5])} are collinear: "
                "one follows from the others, so their effects cannot be told apart."
            )
            if is_penalized:
                self.warnings.append(f"{found} The penalty divides it. List one in data.ignore.")
            else:
                self.faults.append(
                    f"{found} List one in data.ignore, or set personalize.penalty = 1."
                )
        if dropped := [term.name for term in terms if is_dropped[term.feature]]:
            where = "in the labeled rows" if self.task.has_intercept else "within each site"
            self.warnings.append(
                f"glm has no coefficient for {listed(dropped)}: {where}, each is constant, or "
                "collinear with the cells that are empty in other columns."
            )

    def _list(self, terms: list[Term], nulls: list[Array]) -> None:
        """Makes the rows. ``nulls`` are changes to the coefficients that change no score."""
        sides = np.eye(self.width)[1:] - np.eye(self.width)[0] if self.width > 1 else np.eye(1)
        contrasts = np.reshape([term.contrast for term in terms], (-1, len(self.owners)))
        changes = np.reshape(nulls, (-1, len(self.owners))).T
        is_moved = np.abs(contrasts @ changes) > 1e-3 * np.abs(contrasts) @ np.abs(changes)
        self.rows = [(term, number) for number in range(1, 1 + len(sides)) for term in terms]
        self.contrasts = np.hstack([np.kron(contrasts, side).T for side in sides])
        """[coefficients, rows]."""
        self.is_shown = np.tile(~is_moved.any(1), len(sides))
        self.is_slope = np.array([term.feature > 0 for term, _ in self.rows], dtype=bool)

    def drop_separated(self, runs_away: Array, step: Array) -> None:
        """Takes the figures from these rows. Those of the others are their limits, and hold.

        Args:
            step: How far Newton's method still moves each feature.
        """
        terms = [self.rows[at][0] for at in np.flatnonzero(runs_away & self.is_shown)]
        if terms:
            slopes = [term for term in terms if term.feature]
            causes = [term for term in slopes if step[term.feature] > step.max() / 10]
            names = [term.name for term in causes or slopes or terms]
            self.faults.append(
                f"There is separation: {listed(names)} gives "
                "the outcome of some rows without error, so the likelihood has no maximum. List a "
                "column that gives the answer away in data.ignore, join rare categories in "
                "data.recode, or set personalize.penalty = 1 for shrunk estimates."
            )
        self.is_shown &= ~runs_away

    def hidden(self) -> str:
        """Names the terms that get no figure."""
        return listed([self.rows[at][0].name for at in np.flatnonzero(~self.is_shown)])

    def results(self, fit: Estimate, errors: Array, freedom: Array) -> Values:
        """Returns the rows with their 95% intervals, and each column's share of Wald's statistic.

        The standard errors and degrees of freedom are those of the rows that are shown.
        """
        shown, unit, rows = np.flatnonzero(self.is_shown), self.scale[2], []
        values = unit * fit.linear.ravel() @ self.contrasts + ~self.is_slope * self.scale[:2].sum()
        for at, error, degrees in zip(shown, unit * errors, freedom, strict=True):
            term, number = self.rows[at]
            row = {"name": term.name} | _tested(float(values[at]), float(error), float(degrees))
            rows.append(row | self._more(term, row, number))
        if untested := [row["name"] for row in rows if row["p"] is None]:
            self.warnings.append(
                f"There is no interval and no p-value for {listed(untested)}: each rests on too "
                "few sites, groups or rows to tell its effect from their other differences."
            )
        names = [column.name for column in self.columns]
        wald = [self._wald(name, fit.linear.ravel(), fit.inverse) for name in names]
        ratio = {"ratio": self.task.ratio} if self.task.ratio else {}
        return ratio | {"coefficients": rows, "importance": as_shares(names, np.array(wald))}

    def _more(self, term: Term, row: Values, number: int) -> Values:
        more: Values = {"reference": term.reference} if term.reference else {}
        if self.task.ratio:
            for name, source in (("ratio", "value"), ("ratio_low", "low"), ("ratio_high", "high")):
                end = row[source]
                more[name] = None if end is None else float(np.exp(min(end, LARGEST_EXPONENT)))
        if self.task.has_classes and len(self.classes) > 1:
            more |= {"class": self.classes[number], "against": self.classes[0]}
        return more

    def _wald(self, column: str, coefficients: Array, covariance: Array) -> float:
        used = np.flatnonzero((self.is_fitted & np.equal(self.owners, column)).repeat(self.width))
        own = coefficients[used]
        return float(own @ np.linalg.solve(covariance[np.ix_(used, used)], own))

    def _terms(self) -> Iterator[Term]:
        def unit(feature: int) -> Array:
            return np.eye(1, len(self.owners), feature)[0]

        intercept, terms = unit(0), []
        for column in self.columns:
            first, empty = 1 + column.start, f"{column.name} (empty)"
            if not column.categories:
                intercept -= unit(first) * column.mean / column.deviation
                terms.append(Term(column.name, first, unit(first) / column.deviation))
                terms += [Term(empty, first + 1, unit(first + 1))] if column.has_empty else []
                continue
            base, reference = first + _reference(column), column.categories[_reference(column)]
            intercept += unit(base)
            for at, category in enumerate(column.categories, first):
                if at != base and column.shares[at - first]:
                    name = f"{column.name} = {category}"
                    terms.append(Term(name, at, unit(at) - unit(base), reference))
            if column.has_empty and column.name not in self._never_empty:
                terms.append(Term(empty, base, -unit(base), reference))
        yield from [Term(INTERCEPT, 0, intercept)] if self.task.has_intercept else []
        yield from terms

    def _is_the_last_category(self, feature: int, sources: Array) -> bool:
        """Whether its column's others determine it. Small sites cannot say that none is empty."""
        owners = {self.owners[at] for at in sources}
        own = self.owners[feature]
        return not self.is_mark[feature] and own in owners and owners <= {own, INTERCEPT}

    def _redundant(self, products: Array) -> Iterator[tuple[int, Array, Array]]:
        """Yields each feature that earlier ones determine, those, and the coefficients with which
        they cancel. Marks come last."""
        fitted = np.flatnonzero(self.is_fitted)
        order = fitted[self.is_mark[fitted].argsort(kind="stable")]
        products = products[np.ix_(order, order)]
        floor = 1e-3 * np.quantile(products.diagonal(), 0.9) + 1e-9 if len(order) else 0
        scales = np.sqrt(products.diagonal().clip(min=floor))
        scaled = products / np.outer(scales, scales) + COLLINEAR / 1000 * np.eye(len(order))
        is_redundant = np.linalg.cholesky(scaled).diagonal() ** 2 < COLLINEAR
        for at in np.flatnonzero(is_redundant):
            earlier = np.flatnonzero(~is_redundant[:at])
            slopes = np.linalg.solve(scaled[np.ix_(earlier, earlier)], scaled[earlier, at])
            sources, null = earlier[np.abs(slopes) > 1e-3], np.zeros(len(self.owners))
            null[order[sources]] = -slopes[np.abs(slopes) > 1e-3] / scales[sources]
            null[order[at]] = 1 / scales[at]
            yield int(order[at]), order[sources], null


def about(label: str, message: str) -> str:
    return f"The label '{label}': {message}"


def of_labels(found: Mapping[str, Values]) -> Values:
    """Joins the results of each label's regression. A column's importance is its mean share."""
    told = [about(label, each) for label, own in found.items() for each in own.get("warnings", ())]
    results: Values = {"warnings": told}
    if not (tables := {label: own for label, own in found.items() if "coefficients" in own}):
        return results
    first = next(iter(tables.values()))
    names = list(first["importance"])
    shares = np.mean([[own["importance"][name] for name in names] for own in tables.values()], 0)
    rows = [row | {"class": label} for label, own in tables.items() for row in own["coefficients"]]
    results |= {"coefficients": rows, "importance": as_shares(names, shares)}
    results["is_clustered"] = any(own["is_clustered"] for own in tables.values())
    if apart := {n: own["site_deviation"] for n, own in tables.items() if "site_deviation" in own}:
        results["site_deviation"] = apart
    return first | results


def _tested(value: float, error: float, freedom: float) -> Values:
    """Returns a value with its interval and its p-value by Student's t, or with None for each."""
    if not freedom >= LEAST_FREEDOM:
        return {"value": value} | dict.fromkeys(("low", "high", "standard_error", "p"))
    reach = error * float(scipy.special.stdtrit(freedom, 0.975))
    p = 2 * float(scipy.special.stdtr(freedom, -abs(value) / (error or np.inf)))
    ends = {"value": value, "low": value - reach, "high": value + reach}
    return ends | {"standard_error": error, "p": p}


def _reference(column: ColumnLayout) -> int:
    return int(np.argmax(np.array(column.shares) > 0))


def listed(names: Sequence[str]) -> str:
    """Names each column once, though it has a coefficient for each class."""
    return some(dict.fromkeys(names), most=10)
