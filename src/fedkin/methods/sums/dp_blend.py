"""A model of a table that is differentially private, and each site's blend of it with its own."""

from collections.abc import Container
from dataclasses import replace
from itertools import compress
from typing import Annotated, ClassVar, Literal, Self

import numpy as np
from pydantic import Field
from scipy.special import logit
from torch import Tensor, nn

from fedkin.core import ANY_FIELD, PORTIONS, Allowance, Inputs, Site, Sites, State, Values, Weights
from fedkin.core.releases import COMMON, Common, Shape, SiteFunction
from fedkin.core.state import digest
from fedkin.core.sum_method import CommonPart
from fedkin.core.text import some
from fedkin.errors import InputError
from fedkin.methods.sums.dp_tables import (
    greedy,
    linear,
    receiving,
    recorded,
    scores,
    shared,
    survey,
)
from fedkin.methods.sums.dp_tables.records import Budget, Records, label_places, units
from fedkin.methods.sums.dp_tables.site_blend import Fitted, Offered, blended
from fedkin.methods.sums.glm import require_few_coefficients
from fedkin.methods.sums.in_contexts import ContextMethod, Contexts
from fedkin.methods.sums.table_blend import TableBlend
from fedkin.methods.sums.tables.base import (
    NEVER,
    Model,
    as_arrays,
    as_shares,
    as_weights,
    columns_of,
    finished,
    require_few_classes,
)
from fedkin.methods.sums.tables.examples import Examples, as_array
from fedkin.methods.sums.tables.intervals import normal_reach
from fedkin.methods.sums.tables.scale import RAW, scale_of
from fedkin.models.tabular import Binning, ClippedLinear, SharedTrees, TableHead
from fedkin.objectives import Supervised
from fedkin.tasks import TASKS, WITH_A_LOSS
from fedkin.tasks.base import Array, Task

ENOUGH = 0.1
"""The linear model takes the budget that makes its noise this share of its sampling variance."""
LEAST_FOR_LINEAR, LEAST_FOR_TREES = 0.15, 0.4
"""Shares of what the survey has left."""
COST_OF_NOISE = 3
"""The noise on the survey and on the moments harms a model too, and so does the clipping."""
TOO_FEW_TO_SHOW = 15
"""A guess at the examples of a label that the noise hid: half of what stands out at epsilon 8."""


class DPBlend(ContextMethod):
    """fedkin's own method for a table, a number or survival, and `auto`'s choice there.

    Every release is a mean of bounded terms, one for each record, with Gaussian noise. Their
    budgets add up in mu squared, even where they follow earlier results (Dong, Roth and Su, 2022).

    1. A survey finds each column's common words, and where its numbers lie.
    2. Newton steps fit a linear model, from clipped gradients and one matrix of second moments.
       Each direction is shrunk by the share of it that is noise. If the sites' gradients fall
       into contexts, each context also gets its departure from that model.
    3. If the budget bears them, greedy trees are boosted on what that leaves (Friedman, 2001).
    4. Each site takes its own records' pull out of the shared scores. It then stacks them with
       what `table-blend` gives it alone, by its held-out loss.

    Nothing is tuned, since that would spend privacy too. Each step's budget follows from the
    number of rows and the noise. An encoder's features get only the linear model. A record's
    term is bounded with all its labels together.

    Leaves a site, with noise: the shares of its cells and classes, those moments and gradients,
    histograms of its residuals, and the shared model's losses. With six sites or more and enough
    rows, also a sketch of its gradient, outside any sum. Where records list their labels, so does
    each label's share, which tells whether the site has recorded it.
    Stays: its classes, categories and scaling, its own models, its blend and that blend's scores.
    """

    name: ClassVar[str] = "dp-blend"
    tasks: ClassVar[Container[str]] = WITH_A_LOSS
    protected_by: ClassVar[Literal["noise"]] = "noise"
    is_calibrated: ClassVar[bool] = True
    usual_folds: ClassVar[int] = 3
    tunable: ClassVar[tuple[str, ...]] = ()

    objective: Supervised = Supervised()
    """The task's loss."""
    trees: Annotated[int, Field(ge=0, le=50)] = 12
    """The most shared trees. Fewer are grown if the noise is large."""
    depth: Annotated[int, Field(ge=1, le=6)] = 4
    """The levels of splits in a shared tree."""
    own_forest: bool = True
    """Whether each site grows a forest of its own."""
    own_boosting: bool = True
    """Whether each site boosts trees of its own."""

    units: ClassVar[SiteFunction] = units
    census: ClassVar[SiteFunction] = survey.census
    zoom: ClassVar[SiteFunction] = survey.zoom
    label_shares: ClassVar[SiteFunction] = recorded.label_shares
    strata: ClassVar[SiteFunction] = linear.strata
    mean_features: ClassVar[SiteFunction] = linear.mean_features
    moments: ClassVar[SiteFunction] = linear.moments
    gradient: ClassVar[SiteFunction] = linear.gradient
    sketch: ClassVar[SiteFunction] = linear.sketch
    histograms: ClassVar[SiteFunction] = greedy.histograms
    leaf_totals: ClassVar[SiteFunction] = greedy.leaf_totals
    losses: ClassVar[SiteFunction] = scores.losses

    def suited_to(self, inputs: Inputs) -> Self:
        if type(self.objective).loss is not Supervised.loss:
            raise InputError(f"{self.name} minimises the task's own loss, and takes no other.")
        require_few_classes(self.name, inputs)
        if inputs.common is None or inputs.common.columns:
            return self.reading(inputs)
        require_few_coefficients(self.name, inputs)
        linear_only = {"trees": 0, "own_forest": False, "own_boosting": False}
        return self.model_copy(update=linear_only).reading(inputs)

    def allowances(self) -> dict[str, Allowance]:
        return {ANY_FIELD: Allowance(1, PORTIONS)}

    @property
    def task(self) -> Task:
        return TASKS[self.inputs.task]

    @property
    def common(self) -> Common:
        assert self.inputs.common
        return self.inputs.common

    @property
    def common_width(self) -> int:
        """The number of the shared model's scores."""
        return self.task.width(max(2, len(self.common.classes)))

    @property
    def terms(self) -> int:
        """The most terms of the shared linear model."""
        columns = len(self.common.columns)
        return min(shared.MOST_TERMS, 32 + 4 * columns) if columns else self.inputs.features

    @property
    def tried(self) -> int:
        """The most columns that a node tries."""
        return min(greedy.MOST_TRIED, len(self.common.columns))

    @property
    def shapes(self) -> dict[str, Shape]:
        """Those of the arrays that a request may hold."""
        shapes = dict(shared.shapes(*self.sizes))
        surveyed = len(self.common.columns) + 1
        shapes |= {"weights": (surveyed,), "cuts": (surveyed, survey.CUTS)}
        return shapes | {"tried": (self.tried, 2**self.depth // 2)}

    @property
    def staying_out(self) -> TableBlend:
        """The method by which a site trains alone."""
        own_trees = {"own_forest": self.own_forest, "own_boosting": self.own_boosting}
        method = TableBlend(trees=0, contexts=1, **own_trees)
        as_rows = replace(self.inputs, kind="table")  # as vectors with cells are
        return method.reading(as_rows if self.common.columns else self.inputs)

    @property
    def sizes(self) -> tuple[int, int, int, int, int]:
        """Those of the shared model."""
        columns = len(self.common.columns) or self.inputs.features
        return columns, self.terms, self.common_width, self.trees, self.depth

    def blank(self) -> dict[str, Tensor]:
        return shared.blank(*self.sizes)

    def head(self) -> TableHead:
        inputs, width = self.inputs, self.task.width(self.inputs.classes)
        clipped = ClippedLinear(inputs.features, width, normalizes=not self.common.columns)
        parts: dict[str, nn.Module] = {"clipped": clipped}
        if self.trees:
            binning = Binning(columns_of(inputs), receiving.OWN_BINS)
            parts["trees"] = SharedTrees(binning, 1, self.trees, self.depth, width)
        return TableHead(inputs, parts | self.staying_out.own_parts, {})

    def layers(self, features: int, classes: int) -> dict[str, nn.Module]:
        return {COMMON: CommonPart(**self.blank()), "head": self.head()}

    def start(self, model: Weights, sites: Sites) -> State:
        return State(model=model, results={}, **self.settled(sites).as_state())

    def fit(self, state: State, sites: Sites) -> State:
        model, budget = shared.as_model(self.blank()), Budget(self, sites)
        results, by_context = self.fit_shared(budget, model, sites.key("fit").generator())
        contexts = budget.contexts or Contexts.none(sites.sizes)
        weights = contexts.copies(state.model)
        for row, own in enumerate([{}, *by_context]):
            for name, tensor in shared.as_tensors(model | own).items():
                weights.buffers[f"{COMMON}.{name}"][row].copy_(tensor)
        return State(model=weights, results=results, totals=budget.totals, **contexts.as_state())

    def fit_shared(
        self, budget: Budget, model: Model, rng: np.random.Generator
    ) -> tuple[Values, list[Model]]:
        """Fits the shared model in place. Returns results, and what `linear.fit` does."""
        task, names = self.task, self.common.columns
        if task.names_classes and len(self.common.classes) < 2:
            return _nothing_shared("any of them" if task.is_multilabel else "two classes"), []
        budget.count_units()
        if task.is_multilabel and self.inputs.infers_unknown:
            budget.unrecorded = recorded.unrecorded(budget)
        known = survey.declared(self.inputs)
        *columns, target = survey.survey(budget, known, has_target=not task.names_classes)
        budget.totals["rows"] = budget.rows
        budget.totals["survey"] = [column.as_json() for column in (*columns, target)]
        if not task.names_classes:
            if not target.varies:
                return _nothing_shared("the scale of the target"), []
            _, _, mean, deviation = target.spread()
            model["target"][:] = mean, deviation if task.has_unit else abs(mean)
            model["is_never_negative"] = np.array(target.lowest > -deviation / 1000)
        variances = shared.lay_out(model, columns) if names else linear.centre(budget, model)
        errors = linear.start(budget, model)

        for_scores = 0 if task.compares_examples else scores.PORTIONS  # a C-index compares records
        budget.left -= for_scores
        noise = linear.noise_over_sampling(budget, variances, errors, budget.left)
        for_trees = _portions_for_trees(budget, errors, noise)
        errors.clip_for(noise)
        by_context = linear.fit(budget, model, variances, errors, budget.left - for_trees)
        squares = variances * np.square(model["coefficients"][1:]).sum(1)
        explained = np.bincount(model["terms"][:, 0], squares, len(names))
        if for_trees:
            explained += greedy.grow(budget, model, errors, explained, rng)
        model["rows"] = np.array(budget.rows)
        model["worth"] = np.array(1 / (1 + COST_OF_NOISE * noise))
        model["deviation"] = np.sqrt(errors.variance[0]) if task.has_unit else np.array(1.0)

        results: Values = {"trees": int(model["leaves"].any((1, 2)).sum())}
        if names:
            results["importance"] = as_shares(list(names), explained)
        if for_scores:
            budget.left += for_scores
            results["shared_scores"] = scores.measured(budget, model)
        return results, by_context

    def summary(self, state: State) -> Values:
        return state.results | super().summary(state)

    def received(self, model: Weights) -> Weights:
        head, common = as_arrays(model), _common(model)
        head = {name: np.zeros_like(array) for name, array in head.items()}
        if self.task.has_unit:
            head["scale"] = scale_of(*common["target"])
            head["reach"] = normal_reach(common["deviation"] or 1.0)
            head["is_never_negative"] = common["is_never_negative"]
        head |= receiving.translated(self.inputs, shared.in_context(common), head.get("scale", RAW))
        intercept = head.pop("intercept")
        head["linear"][:, 0] = intercept + self._for_unheard(None, intercept[None])
        return as_weights(head, model)

    def personal(self, site: Site, model: Weights) -> Weights:
        if self.task.is_multilabel:
            is_unheard = self._is_unheard(self._examples(site))
            if names := list(compress(self.task.output_names(self.inputs.class_names), is_unheard)):
                site.warn(
                    f"No training row tells of {some(names)}, and the others have too few to "
                    "stand out from the noise. So it is never given, and its probability is the "
                    f"same for all examples: a guess of {self._unheard_share:.2g}."
                )
        return self._finished(site, self._blend(site, model), model)[0]

    def alone(self, site: Site, model: Weights) -> Weights:
        return self._finished(site, self._alone(site), model)[0]

    def out_of_fold(self, site: Site, model: Weights) -> dict[str, Tensor]:
        fits = {"own": self._blend(site, model), "alone": self._alone(site)}
        return {name: self._finished(site, fit, model)[1] for name, fit in fits.items()}

    def _alone(self, site: Site) -> Fitted:
        own, method = self._examples(site), self.staying_out

        def fitted() -> Fitted:
            model = method.fitted_alone(site)
            return Fitted(model, method.adapt(own, model))

        return own.once("staying out", "", fitted)

    def _blend(self, site: Site, weights: Weights) -> Fitted:
        own, model = self._examples(site), _common(weights)
        if not model["worth"]:
            return self._alone(site)

        def fitted() -> Fitted:
            in_means = as_array(site.in_totals()) / model["rows"]
            offered = Offered.of(own, Records.of(site, self.inputs), in_means, self.inputs, model)
            return blended(self.staying_out, own, self._alone(site), model, offered)

        return own.once("blend", digest(dict(weights.inside(COMMON).items())), fitted)

    def _finished(self, site: Site, fit: Fitted, like: Weights) -> tuple[Weights, Tensor]:
        """Returns the site's model, and the outputs that its examples get when held out."""
        own = self._examples(site)
        shift = self._for_unheard(own, fit.scores)
        head = {name: np.zeros_like(array) for name, array in as_arrays(like).items()} | fit.head
        head["linear"] = head["linear"].copy()
        head["linear"][:, 0] += shift
        return finished(own, self.inputs, head, fit.scores + shift, like)

    def _examples(self, site: Site) -> Examples:
        return Examples.of(site, self.inputs).in_own_scale()

    def _for_unheard(self, own: Examples | None, scores: Array) -> Array:
        """Returns what to add to ``scores`` for what only other sites of a simulation have.

        Such a class is ruled out. Such a label is unknown and not absent, so it gets a small share.
        """
        if self.task.is_multilabel:
            return self._is_unheard(own) * (logit(self._unheard_share) - scores.mean(0))
        if not self.task.has_classes:
            return np.zeros(1)
        is_known = np.array(self.inputs.positions) >= 0
        is_known[[] if own is None else own.targets] = True
        return receiving.of_logits(NEVER * ~is_known)

    def _is_unheard(self, own: Examples | None) -> Array:
        """Marks the labels of which neither the shared model nor the site's rows tell."""
        return (label_places(self.inputs) < 0) & (own is None or own.known == 0)

    @property
    def _unheard_share(self) -> float:
        return TOO_FEW_TO_SHOW / max(self.common.fitted_to, 2 * TOO_FEW_TO_SHOW)


def _portions_for_trees(budget: Budget, errors: linear.Errors, noise: float) -> int:
    """Returns what the linear model can spare, if that bears a tree."""
    share = 1 - max(noise / ENOUGH, LEAST_FOR_LINEAR)
    portions = int(share * budget.left)
    if share < LEAST_FOR_TREES or not greedy.affordable(budget, errors, portions)[0]:
        return 0
    return portions


def _common(weights: Weights) -> Model:
    return shared.as_model({name: tensor[0] for name, tensor in weights.inside(COMMON).items()})


def _nothing_shared(what: str) -> Values:
    warning = (
        f"The sites have too few labels for {what} to stand out from the noise, so each has only "
        "what it gets alone. Add labels or sites, declare a schema, or raise privacy.epsilon."
    )
    return {"warnings": [warning]}
