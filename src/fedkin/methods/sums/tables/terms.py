"""A linear model's coefficients as a statistician reads them, and what stands in their way."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import scipy

from fedkin.core import Values
from fedkin.core.releases import ColumnLayout
from fedkin.errors import InputError
from fedkin.methods.sums.tables.base import as_shares
from fedkin.tasks.base import Array, Task

INTERCEPT = "(intercept)"
COLLINEAR = 1e-6
"""A feature is redundant if the earlier ones leave only this share of its variance."""
LARGEST_EXPONENT = 700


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
    category is compared with the first of its column.
    """

    def __init__(
        self, columns: Sequence[ColumnLayout], task: Task, classes: Sequence[str], width: int
    ) -> None:
        self.columns, self.task, self.classes, self.width = columns, task, classes, width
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
        self.is_dropped = np.zeros_like(self.is_fitted)
        self._never_empty: set[str] = set()

    def drop_redundant(self, hessian: Array, is_penalized: bool) -> list[str]:
        """Leaves out what does not vary, and returns warnings. Refuses what has no one solution."""
        dropped, collinear = [], []
        for feature, sources in self._redundant(hessian[:: self.width, :: self.width]):
            others = [self.owners[at] for at in sources if not self.is_mark[at]]
            names = list(dict.fromkeys([*others, self.owners[feature]]))
            names = [name for name in names if name != INTERCEPT]
            if self._is_the_last_category(feature, sources):
                self.is_fitted[feature] = False
                self._never_empty.add(self.owners[feature])
            elif len(names) > 1 and not self.is_mark[feature]:
                collinear.append(_listed(names))
            elif not (is_penalized and self.is_mark[sources].any()):
                self.is_dropped[feature] = True
                dropped += [term.name for term in self._terms() if term.feature == feature]
        self.is_fitted &= ~self.is_dropped
        warnings = []
        if collinear:
            found = (
                f"The columns {'; and '.join(list(dict.fromkeys(collinear))[:5])} are collinear: "
                "one follows from the others, so their effects cannot be told apart."
            )
            if not is_penalized:
                fix = "List one in data.ignore, or set personalize.penalty = 1."
                raise InputError(f"{found} {fix}")
            warnings.append(f"{found} The penalty divides the effect. List one in data.ignore.")
        if dropped:
            where = "in the labeled rows" if self.task.has_intercept else "within each site"
            warnings.append(
                f"glm has no coefficient for {_listed(dropped)}: {where}, each is constant, or "
                "collinear with the cells that are empty in other columns."
            )
        return warnings

    def about_separation(self, runs_away: Array) -> str:
        names = [term.name for term in self._terms() if runs_away[term.feature] and term.feature]
        return (
            f"There is separation: {_listed(names or [INTERCEPT])} gives the outcome of some rows "
            "without error, so the likelihood has no maximum. Set personalize.penalty = 1 for "
            "finite estimates, or list a column that gives the answer away in data.ignore."
        )

    def results(self, coefficients: Array, covariance: Array, freedom: float) -> Values:
        """Returns the terms with their 95% intervals, and each column's share of Wald's statistic.

        With more than two classes, each is compared with the first.
        """
        freedom = freedom if self.task.has_unit else 1e9
        reach = float(scipy.special.stdtrit(freedom, 0.975))
        sides = np.eye(self.width)[1:] - np.eye(self.width)[0] if self.width > 1 else np.eye(1)
        rows = []
        for number, side in enumerate(sides, 1):
            for term in self._terms():
                if self.is_dropped[term.feature]:
                    continue
                contrast = np.kron(term.contrast, side)
                used = contrast.nonzero()[0]
                value = float(contrast @ coefficients.ravel())
                variance = contrast[used] @ covariance[np.ix_(used, used)] @ contrast[used]
                error = float(np.sqrt(variance))
                row: Values = {"name": term.name, "value": value}
                row |= {"low": value - reach * error, "high": value + reach * error}
                row["standard_error"] = error
                row["p"] = 2 * float(scipy.special.stdtr(freedom, -abs(value) / (error or np.inf)))
                rows.append(row | self._more(term, row, number))
        names = [column.name for column in self.columns]
        wald = [self._wald(name, coefficients.ravel(), covariance) for name in names]
        about = {"ratio": self.task.ratio} if self.task.ratio else {}
        return about | {"coefficients": rows, "importance": as_shares(names, np.array(wald))}

    def _more(self, term: Term, row: Values, number: int) -> Values:
        more: Values = {"reference": term.reference} if term.reference else {}
        if self.task.ratio:
            for name, source in (("ratio", "value"), ("ratio_low", "low"), ("ratio_high", "high")):
                more[name] = float(np.exp(min(row[source], LARGEST_EXPONENT)))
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

    def _redundant(self, products: Array) -> Iterator[tuple[int, Array]]:
        """Yields each feature that earlier ones determine, and those. Marks come last."""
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
            yield int(order[at]), order[earlier[np.abs(slopes) > 1e-3]]


def _reference(column: ColumnLayout) -> int:
    return int(np.argmax(np.array(column.shares) > 0))


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - 10} more" if len(names) > 10 else ""
    return ", ".join(f"'{name}'" for name in names[:10]) + more
