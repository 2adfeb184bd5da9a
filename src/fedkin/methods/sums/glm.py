"""Generalised linear models and Cox regression, exactly as on the pooled rows."""

from dataclasses import dataclass, field
from types import MethodType, SimpleNamespace
from typing import ClassVar, Literal, Self

import numpy as np
import torch

from fedkin.core import Inputs, NonNegative, Values
from fedkin.core.fixed_point import FOR_RAW_UNITS
from fedkin.core.releases import SiteFunction
from fedkin.errors import InputError
from fedkin.methods.sums.tables.base import Fitting, Model, TableMethod, size_of
from fedkin.methods.sums.tables.examples import Examples, summed
from fedkin.methods.sums.tables.newton import hessian, with_effect
from fedkin.methods.sums.tables.scale import RAW
from fedkin.methods.sums.tables.terms import Terms, about, of_labels
from fedkin.methods.sums.tables.uncertainty import (
    Estimate,
    Uncertainty,
    between_groups,
    between_sites,
)
from fedkin.models.tabular import TableHead
from fedkin.tasks import TASKS
from fedkin.tasks.base import Array

MOST_COEFFICIENTS = 2500
MOST_STEPS, MOST_ESTIMATES, TOLERANCE = 40, 8, 1e-8
USUAL_SITE_VARIANCE, USUAL_SQUARED_NORM = 0.25, 0.05
"""What the estimates of the two penalties lean toward, with the weight of one observation."""
LONG_STEP, GROWTH, VAST = 0.003, 1.5, 1e6
"""Under separation a step is long, and multiplies a variance by about e, or leaves it vast."""
SAFE_PENALTY = 1.0
"""That of a model which must predict where the likelihood has no single maximum."""
LEAST_PENALTY = 0.01
"""This keeps finite what no user reads: the folds' fits, and the odds of a class that is absent."""
NEXT_TO_NONE = 1e-12
"""It stands for no penalty, so that a Hessian can be inverted where no row tells anything."""


@summed(
    FOR_RAW_UNITS,
    summed_loss=lambda method: (method.versions,),
    gradient=lambda method: (method.versions, size_of(method.inputs)),
    hessian=lambda method: (method.versions, size_of(method.inputs), size_of(method.inputs)),
    squared_effect=lambda method: (method.versions,),
    freedom=lambda method: (method.versions,),
    rows=lambda method: (method.versions,),
)
def derivatives(method: TableMethod, own: Examples, linear: Array, shrinkage: float) -> Values:
    """Releases the loss and its derivatives, with the site's effect a at its best value.

    The Hessian is then the Schur complement H - H[:, a] (H[a, a] + shrinkage)^-1 H[a, :].
    """
    replies = []
    for coefficients, rows in zip(linear, own.learnt_by, strict=True):
        features, targets = own.features[rows], own.targets[rows]
        effect, expansion = with_effect(own.task, features, targets, coefficients, shrinkage)
        curvature = hessian(expansion, features)
        mixed = curvature[: effect.size]  # the effect's feature is the intercept's
        of_effect = mixed[:, : effect.size] + shrinkage * np.eye(effect.size)
        taken_up = np.linalg.solve(of_effect, mixed)
        replies.append(
            {
                "summed_loss": expansion.loss,
                "gradient": (features.T @ expansion.gradient).ravel(),
                "hessian": curvature - mixed.T @ taken_up,
                "squared_effect": np.square(effect).sum(),
                "freedom": taken_up.trace(),
                "rows": len(rows),
            }
        )
    return {name: np.array([reply[name] for reply in replies]) for name in replies[0]}


class GLM(TableMethod):
    """This is logistic, multinomial, linear or Cox regression, by Newton's method on sums.

    It minimises, over the coefficients b and an effect a for each site,

        sum over sites of [ loss(X b + a) + shrinkage |a|^2 / 2 ] + penalty |b|^2 / 2.

    Gradients and Hessians add over sites, so the steps are those on the pooled rows (GLORE; Wu et
    al., 2012). Each site solves for its own effect, and eliminates it from what it sends. The
    shrinkage is estimated as in a mixed model, by MacKay's (1992) rule. Cox regression is
    stratified by site, which takes the place of that effect. Each of several labels gets a
    logistic regression of its own, on the rows in which it is known.

    Standard errors allow for groups, and for columns that differ mainly between sites. A term that
    the rows do not determine, as under separation, gets no figure.

    Leaves a site, for sums only: at each step its loss, gradient and Hessian, and the square and
    the degrees of freedom of its effect. Then the sums behind the standard errors.
    Stays: its effect.
    """

    name: ClassVar[str] = "glm"
    tunable: ClassVar[tuple[str, ...]] = ("penalty",)
    reads_unclipped: ClassVar[bool] = True

    penalty: NonNegative | None = None
    """A ridge penalty, on columns that are scaled to a deviation of 1. Without one, the fit is by
    maximum likelihood. 0 insists on that: separation or collinear columns then stop the run."""
    site_effects: bool | Literal["auto"] = "auto"
    """Whether each site has an intercept of its own, which is shrunk toward the shared one. With
    "auto" it has if the sites differ, in their intercepts or in a column's mean."""

    derivatives: ClassVar[SiteFunction] = derivatives
    between_sites: ClassVar[SiteFunction] = between_sites
    between_groups: ClassVar[SiteFunction] = between_groups

    def suited_to(self, inputs: Inputs) -> Self:
        require_few_coefficients(self.name, inputs)
        return super().suited_to(inputs)

    def head(self) -> TableHead:
        return TableHead(self.inputs, {}, {"shrinkage": torch.zeros(self.by_label)})

    def advance(self, fitting: Fitting, round: int) -> None:
        if not self.task.is_multilabel:
            self._regress(fitting)
            return
        found, names = {}, self.task.output_names(self.inputs.class_names)
        for label, one in fitting.apart():
            assert label is not None
            try:
                self._regress(one)
            except InputError as error:
                raise InputError(about(names[label], str(error))) from error
            found[names[label]] = one.results
        fitting.results |= of_labels(found)

    def _regress(self, fitting: Fitting) -> None:
        if fitting.is_alone:
            Newton.start(self, fitting, self.penalty or 0.0, site_effects=False).converge(TOLERANCE)
            return
        newton, terms, uncertainty = self._solved(fitting, self.site_effects is True)
        if self.penalty == 0 and terms.faults:
            raise InputError(" ".join(terms.faults))
        if self.site_effects == "auto" and uncertainty.needs_site_effects():
            newton, terms, uncertainty = self._solved(fitting, site_effects=True)
        if self.inputs.columns:
            errors, freedom, has_groups = uncertainty.errors(newton.sums.rows[0])
            fitting.results |= terms.results(newton.estimate, errors, freedom) | newton.results()
            fitting.results |= {"penalty": self.penalty or 0.0, "is_clustered": has_groups}
        warnings = fitting.results["warnings"] = terms.warnings if self.inputs.columns else []
        if terms.faults:
            Newton.start(self, fitting, SAFE_PENALTY, bool(newton.shrinkage)).converge(TOLERANCE)
            warnings.append(
                f"{' '.join(terms.faults)} For now there is no figure for {terms.hidden()}, and "
                f"the model that predicts and is scored has a penalty of {SAFE_PENALTY:g}."
            )

    def _solved(self, fitting: Fitting, site_effects: bool) -> tuple["Newton", Terms, Uncertainty]:
        scale, width = fitting.model.get("scale", RAW), fitting.model["linear"].shape[2]
        terms = Terms(self.columns, self.task, self.inputs.class_names, width, scale)
        newton = Newton.start(self, fitting, self.penalty or 0.0, site_effects)
        terms.drop_redundant(newton.sums.hessian[0], bool(self.penalty))
        newton.is_free &= terms.is_fitted[:, None]
        newton.converge(TOLERANCE)
        if not (self.penalty or self.task.has_unit):
            terms.drop_separated(newton.runs_away(terms.contrasts), newton.last_step)
        given = newton.estimate, terms.contrasts[:, terms.is_shown], terms.is_slope[terms.is_shown]
        return newton, terms, Uncertainty(self, fitting, *given)

    def adapt(self, own: Examples, model: Model) -> Array:
        add_site_effect(own, model)
        return own.held_out(own.features @ model["linear"])

    def for_one_site(self) -> Self:
        # A single site's rows are often separable.
        return self.model_copy(update={"penalty": self.penalty or SAFE_PENALTY})


@dataclass
class Newton:
    """This is the server's side of Newton's method, for all versions of a linear model at once."""

    method: TableMethod
    fitting: Fitting
    linear: Array
    """[versions, 1 + features, scores]."""
    is_free: Array
    """Which coefficients are fitted: [1 + features, scores]. The others stay 0."""
    penalty: float
    estimates_penalty: bool
    shrinkage: float
    """Of the sites' effects; 0 for none."""
    dispersion: float = field(default=1.0, init=False)
    """The variance of a number's errors."""
    residual_freedom: float = field(default=1.0, init=False)
    sums: SimpleNamespace = field(init=False)
    """The totals of `derivatives` at ``linear``."""
    last_step: Array = field(init=False)
    """How far it moved each feature's coefficients in version 0."""

    @classmethod
    def start(
        cls, method: TableMethod, fitting: Fitting, penalty: float | None, site_effects: bool
    ) -> "Newton":
        """Asks for the derivatives at 0. A ``penalty`` of None is estimated too."""
        linear, is_free = np.zeros_like(fitting.model["linear"]), free_coefficients(method, fitting)
        shrinkage = (site_effects and method.task.has_intercept) / USUAL_SITE_VARIANCE
        first = float(len(is_free)) if penalty is None else penalty
        newton = cls(method, fitting, linear, is_free, first, penalty is None, shrinkage)
        newton.sums = newton._asked(linear)
        return newton

    def converge(self, tolerance: float) -> None:
        """Sets the model to what `solve` finds."""
        self.solve(tolerance)
        self.fitting.model["linear"] = self.linear.copy()
        self.fitting.model["shrinkage"] = np.array(self.shrinkage)
        self.fitting.model["deviation"] = np.array(np.sqrt(self.dispersion))

    def solve(self, tolerance: float) -> None:
        """Takes steps until one promises to gain under ``tolerance``."""
        for number in range(MOST_STEPS):
            step, gain = self._step()
            is_settled = number > MOST_ESTIMATES or (number > 0 and self._estimate(step))
            self.last_step = np.abs(step[0]).max(1)
            if is_settled and gain < tolerance:
                self.linear -= step
                break
            self._move(step if is_settled else self._step()[0])

    @property
    def estimate(self) -> Estimate:
        """That of version 0."""
        free = self.is_free.ravel()
        inverse = np.zeros((len(free), len(free)))
        inverse[np.ix_(free, free)] = np.linalg.inv(self._curvature(0))
        freedom = self.residual_freedom if self.method.task.has_unit else np.inf
        return Estimate(self.linear[0], self.shrinkage, inverse, self.dispersion, freedom)

    def runs_away(self, contrasts: Array) -> Array:
        """Says which contrasts grow without end. The variances of the others have settled."""

        def variances() -> Array:
            return (contrasts * (self.estimate.inverse @ contrasts)).sum(0)

        before = variances()
        if self.last_step.max() > LONG_STEP:
            self._move(self._step()[0])
        after = variances()
        return ~((after > 0) & (after < GROWTH * before) & (after < VAST * (contrasts**2).sum(0)))

    def results(self) -> Values:
        if not self.shrinkage:
            return {}
        unit = self.fitting.model.get("scale", RAW)[2]
        return {"site_deviation": float(unit * np.sqrt(self.dispersion / self.shrinkage))}

    def _asked(self, linear: Array) -> SimpleNamespace:
        function = MethodType(derivatives, self.method)
        return self.fitting.total(function, linear=linear, shrinkage=self.shrinkage)

    def _penalties(self, version: int) -> Array:
        """Returns the ridge penalty of each coefficient: [1 + features, 1]."""
        penalty = max(self.penalty, LEAST_PENALTY) if version else self.penalty or NEXT_TO_NONE
        penalties = np.full((len(self.is_free), 1), penalty)
        penalties[0] = NEXT_TO_NONE if self.method.task.has_unit else min(penalty, LEAST_PENALTY)
        return penalties

    def _curvature(self, version: int) -> Array:
        """Returns the objective's Hessian in the free coefficients."""
        (terms, width), free = self.is_free.shape, self.is_free.ravel()
        curvature = self.sums.hessian[version] + np.diag(self._penalties(version).repeat(width))
        if width > 1:  # a change to all classes alike does nothing, so it is ruled out
            curvature += np.kron(np.eye(terms), np.ones((width, width)))
        return curvature[np.ix_(free, free)]

    def _step(self) -> tuple[Array, float]:
        """Returns each version's step, and twice the gain that version 0's promises."""
        steps, gains = np.zeros_like(self.linear), []
        for version, linear in enumerate(self.linear):
            pull = self._penalties(version) * linear
            gradient = (self.sums.gradient[version].reshape(pull.shape) + pull)[self.is_free]
            step = np.linalg.solve(self._curvature(version), gradient)
            steps[version, self.is_free] = step
            gains.append(step @ gradient / self.dispersion)
        return steps, gains[0]

    def _move(self, step: Array) -> None:
        """Takes the step, which is halved for as long as it makes a version's objective worse."""
        before = self._objective(self.sums, self.linear)
        for _ in range(MOST_STEPS):
            sums = self._asked(self.linear - step)
            is_worse = self._objective(sums, self.linear - step) > before + 1e-6 * np.abs(before)
            # Totals over other sites than before cannot be compared.
            is_worse &= (sums.rows == self.sums.rows) & (not self.method.task.has_unit)
            if not is_worse.any():
                break
            step[is_worse] /= 2
        self.linear, self.sums = self.linear - step, sums

    def _objective(self, sums: SimpleNamespace, linear: Array) -> Array:
        ridge = [(self._penalties(v) * np.square(linear[v])).sum() for v in range(len(linear))]
        return sums.summed_loss + (self.shrinkage * sums.squared_effect + ridge) / 2

    def _freedom(self, version: int) -> float:
        """Returns the effective number of coefficients."""
        width, penalties = self.is_free.shape[1], self._penalties(version)
        variances = np.linalg.inv(self._curvature(version)).diagonal()
        freedom = (1 - penalties.repeat(width, axis=1)[self.is_free] * variances).sum()
        if width > 1:
            freedom -= (self.is_free[:, 0] * width / (width + penalties[:, 0])).sum()
        return float(freedom)

    def _estimate(self, step: Array) -> bool:
        """Sets each penalty to its degrees of freedom over its sum of squares.

        Returns whether they have settled.
        """
        sums, freedom = self.sums, self._freedom(0)
        self.residual_freedom = sums.rows[0] - freedom - sums.freedom[0]
        if self.method.task.has_unit:
            self.dispersion = max(2 * sums.summed_loss[0] / max(self.residual_freedom, 1), 1e-30)

        earlier = self.penalty, self.shrinkage
        if self.estimates_penalty:
            squares = np.square(self.linear[0, 1:] - step[0, 1:]).sum() / self.dispersion
            estimate = float(max(freedom, 1) / (squares + USUAL_SQUARED_NORM))
            self.penalty = max(estimate, 1e-6)  # two rows are fitted without error, in many ways
        if self.shrinkage:
            squares = sums.squared_effect[0] / self.dispersion
            self.shrinkage = float((sums.freedom[0] + 1) / (squares + USUAL_SITE_VARIANCE))
        if is_settled := np.allclose((self.penalty, self.shrinkage), earlier, rtol=0.03, atol=0):
            self.penalty, self.shrinkage = earlier
        return is_settled


def free_coefficients(method: TableMethod, fitting: Fitting) -> Array:
    """Returns `Newton.is_free`, before any term is dropped."""
    is_free = np.ones(fitting.model["linear"].shape[1:], dtype=bool)
    is_free[0] = method.task.has_intercept
    return is_free


def add_site_effect(own: Examples, model: Model) -> None:
    """Adds the site's own effect to the intercept of each version."""
    for (at, one), shrinkage in zip(own.apart(), model["shrinkage"].ravel().tolist(), strict=True):
        versions = zip(model["linear"][..., at], own.learnt_by, strict=True)
        for linear, rows in versions if shrinkage else ():
            features, targets = own.features[rows], one.targets[rows]
            linear[0] += with_effect(own.task, features, targets, linear, shrinkage).coefficients[0]


def require_few_coefficients(name: str, inputs: Inputs) -> None:
    """Newton's method takes the cube of their number, once for each of several labels."""
    task = TASKS[inputs.task]
    fits = task.width(inputs.classes) if task.is_multilabel else 1
    if (size := size_of(inputs)) > (most := int(MOST_COEFFICIENTS / np.cbrt(fits))):
        each = f" for each of {fits} labels" * (fits > 1)
        raise InputError(
            f"{name} would have {size:,} coefficients{each}, and its limit is {most:,}. "
            "List some columns in data.ignore, or choose another method."
        )
