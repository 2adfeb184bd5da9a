"""A blend of a linear model, boosted trees and each site's own models, for a table."""

from typing import Annotated, ClassVar, NamedTuple, Self

import numpy as np
import torch
from pydantic import Field
from torch import nn

from fedkin.core import Inputs, Positive, Values
from fedkin.core.releases import SiteFunction
from fedkin.core.state import digest
from fedkin.methods.sums import boosting, glm
from fedkin.methods.sums.in_contexts import SKETCH, ContextMethod, gradient_sketch
from fedkin.methods.sums.tables import forest, importance, stacking
from fedkin.methods.sums.tables.base import Fitting, Model, TableMethod, shared_part, size_of
from fedkin.methods.sums.tables.departures import Departures
from fedkin.methods.sums.tables.examples import Examples, as_payload, on_examples, summed
from fedkin.methods.sums.tables.scale import in_scale
from fedkin.models.tabular import Forest, TableHead
from fedkin.tasks.base import Array

USUAL = {
    "the shared linear model": 0.35,
    "the shared trees": 0.25,
    "the linear model, adapted to the site": 0.1,
    "the trees, adapted to the site": 0.1,
    "the site's own forest": 0.1,
    "the site's own boosting": 0.1,
}
"""The members, and their weights without any evidence."""
IN_A_CONTEXT = {"the linear model, adapted to the site": "its context's linear model, adapted"}
OWN_TREES = {"forest": forest.grown, "boosted": forest.boosted}
"""The last members: the parts of the head that a site grows by itself, and how."""
SHARED_TREES, FIRST_OWN = 1, len(USUAL) - len(OWN_TREES)
"""Places among the members."""
FIRMNESS, SITE_FIRMNESS, SUM_FIRMNESS = 10.0, 40.0, 30.0
"""The precision of the prior on all sites' weights, on one site's around those, and on a sum."""
OWN_PENALTY = 30.0
"""The ridge penalty on a site's correction to the linear model."""
LEAST_DEVIATION = 0.01
"""Of a number's errors, as a share of what the linear model explains."""
USUAL_RESIDUALS = 3.0
"""In deviations. A larger error of a number counts for no more in a sketch."""
MOST_WITH_TREES = 600
"""With more coefficients the Hessian is costly, and a table's trees start from a constant."""


class Members(NamedTuple):
    """These are one site's members, and what it has fitted for them."""

    scores: Array
    """Held out: [examples, scores, members]."""
    linear: Array
    """The shared coefficients, with the site's effect."""
    linear_change: Array
    leaf_change: Array | None
    own_trees: list[Model | None]
    """The tensors of each of `OWN_TREES` that is a member, or None if the site has no such."""


class TableBlend(TableMethod, ContextMethod):
    """fedkin's own method for a table, a number or survival, and `auto`'s choice there.

    1. `glm` fits a linear model with site effects. Its penalty is estimated too.
    2. `boosting` grows trees on what that leaves unexplained, while the held-out loss falls.
    3. If the sites' gradients fall into contexts, each context gets a linear model of its own.
    4. Each site adapts its context's linear model and the trees to its own rows, and grows a random
       forest and boosted trees.
    5. The scores of these six are added, with weights that minimise the held-out loss of all
       sites. Each site then moves the weights as far as its own rows warrant.

    So the sites' own members count where sites differ, and get no weight where they do not.
    An encoder's features get only the linear members, and survival gets no forest. Each of several
    labels has its own linear model and its own weights, while all share the trees' splits.

    Leaves a site, for sums only: what `glm` and `boosting` send, and the derivatives of its
    held-out loss in the weights. With six sites or more, a sketch of its gradient leaves openly.
    Stays: its effect, its adaptations, its own trees and its weights.
    """

    name: ClassVar[str] = "table-blend"
    tunable: ClassVar[tuple[str, ...]] = ("lr",)

    ignores: ClassVar[frozenset[str]] = TableMethod.ignores - {"lr"}

    lr: Positive = 0.1
    """The share of each tree's Newton step that is taken."""
    trees: Annotated[int, Field(ge=0, le=5000)] = 150
    """The most shared trees."""
    depth: Annotated[int, Field(ge=1, le=8)] = 4
    """The levels of splits in a shared tree."""
    own_forest: bool = True
    """Whether each site grows a forest of its own."""
    own_boosting: bool = True
    """Whether each site boosts trees of its own."""

    derivatives: ClassVar[SiteFunction] = glm.derivatives
    moments: ClassVar[SiteFunction] = boosting.moments
    probe: ClassVar[SiteFunction] = boosting.probe
    histograms: ClassVar[SiteFunction] = boosting.histograms
    rises: ClassVar[SiteFunction] = importance.rises

    def suited_to(self, inputs: Inputs) -> Self:
        if inputs.kind == "table":
            return super().suited_to(inputs)
        glm.require_few_coefficients(self.name, inputs)
        linear = {"trees": 0, "own_forest": False, "own_boosting": False}
        return super().suited_to(inputs).model_copy(update=linear)

    def for_one_site(self) -> Self:
        # At one site its own trees do the shared ones' work, at far less cost.
        return self.model_copy(update={"trees": 0}) if self.own_parts else self

    @property
    def booster(self) -> boosting.Boosting:
        settings: Values = {"lr": self.lr, "trees": self.trees, "depth": self.depth, "patience": 15}
        return boosting.Boosting.model_construct(None, **settings).reading(self.inputs)

    @property
    def own_parts(self) -> dict[str, Forest]:
        """Those of `OWN_TREES` that the head has."""
        parts, task = {}, self.task
        if self.own_forest and not task.compares_examples:
            parts["forest"] = forest.module(self.inputs.classes, task.has_unit, task.is_multilabel)
        if self.own_boosting:
            parts["boosted"] = forest.boosted_module(self.width, task.is_multilabel)
        return parts

    @property
    def usual(self) -> dict[str, float]:
        """Those of `USUAL` that have a weight."""
        return dict(list(USUAL.items())[: None if self.own_boosting else -1])

    @property
    def has_slopes(self) -> bool:
        return self.inputs.kind != "table" or size_of(self.inputs) <= MOST_WITH_TREES

    def rounds_needed(self, rounds: int) -> int:
        return 1 + (self.booster.rounds_needed(rounds) if self.trees else 1)

    def head(self) -> TableHead:
        parts: dict[str, nn.Module] = {"trees": self.booster.module()} if self.trees else {}
        parts |= self.own_parts
        weights = torch.tensor(list(self.usual.values())).repeat(self.versions, *self.by_label, 1)
        kept = {"shrinkage": torch.zeros(self.by_label), "weights": weights}
        if self.contexts != 1:  # what a context's "linear" has more than the shared one
            kept["departure"] = torch.zeros(self.versions, 1 + self.inputs.features, self.width)
        return TableHead(self.inputs, parts, kept | {"centre": torch.zeros(self.width)})

    def advance(self, fitting: Fitting, round: int) -> None:
        if round == 1:
            self.begin(fitting)
        if round == self.rounds_needed(round):
            if self.trees:
                self.booster.end(fitting)
                importance.measure(fitting, self)
            self.fit_contexts(fitting)
            self.stack(fitting)
        elif self.trees:
            self.booster.grow(fitting, self, step=round - 1)

    def begin(self, fitting: Fitting) -> None:
        if self.has_slopes:
            for _, one in fitting.apart():
                newton = glm.Newton.start(self, one, None, site_effects=not fitting.is_alone)
                newton.converge(tolerance=0.01)
            if self.task.has_unit:  # later sums are in units of the deviation, so it cannot be 0
                least = LEAST_DEVIATION * np.linalg.norm(newton.linear[0, 1:])
                fitting.model["deviation"] = np.array(max(np.sqrt(newton.dispersion), least))
        else:
            boosting.start_from_a_constant(fitting, self)
        if self.task.has_unit:  # so that weights which do not add up to 1 shrink toward the mean
            fitting.model["centre"] = fitting.model["linear"][0, 0].copy()
        if self.trees:
            self.booster.begin(fitting, self)

    def fit_contexts(self, fitting: Fitting) -> None:
        model, sites = fitting.model, fitting.sites
        if not (sites and self.has_slopes and self.looks_for_contexts(sites)):
            return
        sent: Model = {
            n: model[n] for n in ("linear", "shrinkage", "deviation", "scale") if n in model
        }
        contexts = self.formed(sites, sites.ask(self.sketch, **as_payload(sent)))
        if contexts.count == 1:
            return
        departures = Departures.fitted(self, fitting, contexts)
        own = contexts.each_its_own(torch.tensor(departures))
        gains = fitting.total(self.judge_context, contexts.members, departure=own, **sent).gain
        if self.keeps(contexts, gains.sum()):
            fitting.contexts = contexts
            fitting.by_context = {"linear": model["linear"] + departures, "departure": departures}

    @summed(gain=lambda method: ())
    def judge_context(
        self, own: Examples, departure: Array, deviation: Array, linear: Array, shrinkage: Array
    ) -> Values:
        """Releases how far the context's linear model lowers the held-out loss."""
        losses = []
        for coefficients in (linear.copy(), linear + departure):
            glm.add_site_effect(own, {"linear": coefficients, "shrinkage": shrinkage})
            losses.append(own.expand(own.held_out(own.features @ coefficients)).loss)
        return {"gain": (losses[0] - losses[1]) / deviation**2}

    @on_examples({"sketch": SKETCH})
    def sketch(self, own: Examples, deviation: Array, linear: Array, shrinkage: Array) -> Values:
        """Releases a sketch of the gradient in the slopes, with the site's effect at its best."""
        glm.add_site_effect(own, {"linear": (linear := linear.copy()), "shrinkage": shrinkage})
        residuals = own.expand(own.features @ linear[0]).gradient
        residuals /= USUAL_RESIDUALS * deviation if self.task.has_unit else 1
        given = own.features[:, 1:], residuals, np.full(len(own), 1 / len(own))
        return {"sketch": gradient_sketch(*map(torch.tensor, given))}

    def stack(self, fitting: Fitting) -> None:
        model = fitting.model
        shared = shared_part(model)

        def derivatives(weights: Array) -> tuple[Array, Array]:
            sums = fitting.total_at_own_models(self.judge, shared | {"weights": weights})
            return sums.gradient, sums.hessian

        weights = stacking.fitted(derivatives, model["weights"], self._prior(FIRMNESS))
        model["weights"] = weights
        names = [
            IN_A_CONTEXT.get(name, name) if fitting.by_context else name for name in self.usual
        ]
        means = weights[0].reshape(-1, len(names)).mean(0)  # over the labels
        fitting.results["members"] = dict(zip(names, means.tolist(), strict=True))

    @summed(
        gradient=lambda method: (method.versions, *method.by_label, len(method.usual)),
        hessian=lambda method: (method.versions, *method.by_label, *[len(method.usual)] * 2),
    )
    def judge(self, own: Examples, **model: Array) -> Values:
        """Releases the derivatives of the held-out loss in the members' weights."""
        gradient, hessian = self._derivatives(own, model)(model["weights"])
        return {"gradient": gradient, "hessian": hessian}

    def adapt(self, own: Examples, model: Model) -> Array:
        members = self.members(own, model)
        by_version = stacking.fitted(
            self._derivatives(own, model), model["weights"], self._prior(SITE_FIRMNESS)
        )
        if (
            self.task.is_multilabel
        ):  # own trees know nothing of a label that the site never recorded
            moved = by_version[..., FIRST_OWN:] * (own.known == 0)[:, None]
            by_version[..., FIRST_OWN:] -= moved
            by_version[..., SHARED_TREES] += moved.sum(-1)
        # All members but the last are sums of the same parts, which so get the summed weights.
        linear, trees, own_linear, own_trees, *last = by_version[0].T
        of_shared = linear + trees + own_linear + own_trees
        model["linear"] = of_shared * members.linear + own_linear * members.linear_change
        if members.leaf_change is not None:
            leaves = (trees + own_trees) * model["trees.leaves"]
            model["trees.leaves"] = leaves + own_trees * members.leaf_change
        for part, tensors, weight in zip(OWN_TREES, members.own_trees, last, strict=False):
            if tensors:
                model |= {f"{part}.{name}": tensor for name, tensor in tensors.items()}
                model[f"{part}.weight"] = np.array(weight)
            else:
                model["linear"] += weight * members.linear
        model["linear"][:, 0] += (1 - by_version[0].sum(-1)) * model["centre"]
        return model["centre"] + stacking.held_out(own, members.scores, by_version)

    def members(self, own: Examples, model: Model) -> Members:
        given = ["linear", "shrinkage", *["trees.leaves"] * bool(self.trees)]
        name = digest({part: torch.tensor(model[part]) for part in given})
        return own.once("members", name, lambda: self._members(own, model))

    def _members(self, own: Examples, model: Model) -> Members:
        departure = model.get("departure", 0.0)
        model = model | {"linear": model["linear"] - departure}
        start = {name: model[name].copy() for name in ("linear", "shrinkage")}
        glm.add_site_effect(own, start)
        linear, terms = own.features @ start["linear"], None if self.has_slopes else 1
        in_context = own.features @ (start["linear"] + departure)
        linear_change = departure + own.correction(in_context, terms, OWN_PENALTY)

        trees, own_trees, leaf_change = linear, linear, None
        if self.trees:
            trees = self.booster.shared_scores(own, model)
            leaf_change, change = self.booster.own_corrections(own, model, trees)
            own_trees = trees + change
        scores = [linear, trees, linear + own.features @ linear_change, own_trees]
        held_out = list(map(own.held_out, scores))

        # A site without trees of its own puts the linear model in their place.
        grown = [self.grown(own, part) for part in OWN_TREES][: len(self.usual) - len(scores)]
        held_out += [each[1] if each else held_out[0] for each in grown]
        stacked = np.stack(held_out, 2) - model["centre"][:, None]
        tensors = [each[0] if each else None for each in grown]
        return Members(stacked, start["linear"], linear_change, leaf_change, tensors)

    def grown(self, own: Examples, part: str) -> tuple[Model, Array] | None:
        """Returns the tensors and the held-out scores of one of `OWN_TREES`, if the site has it."""
        if not (like := self.own_parts.get(part)):
            return None
        # The trees are grown once, for the site alone and for its blend, whose scales differ.
        alone = own.in_own_scale()
        grown = alone.once(part, "", lambda: OWN_TREES[part](alone, like))
        if grown is None or alone is own:
            return grown
        values, scores = (
            in_scale(s, own.scale, alone.scale) for s in (grown[0]["values"], grown[1])
        )
        return grown[0] | {"values": values}, scores

    def _derivatives(self, own: Examples, model: Model) -> stacking.Derivatives:
        scores, variance = self.members(own, model).scores, float(model["deviation"]) ** 2
        return lambda weights: stacking.derivatives(own, scores, model["centre"], weights, variance)

    def _prior(self, firmness: float) -> Array:
        return firmness * np.eye(len(self.usual)) + SUM_FIRMNESS
