"""Gradient-boosted trees from summed histograms."""

from types import MethodType
from typing import Annotated, Any, ClassVar, NamedTuple

import numpy as np
import torch
from pydantic import Field

from fedkin.core import Count, NonNegative, Positive, Values
from fedkin.core.fixed_point import FOR_MODELS, FOR_RAW_UNITS
from fedkin.core.releases import SiteFunction
from fedkin.methods.sums.glm import add_site_effect
from fedkin.methods.sums.tables import importance, stacking, trees
from fedkin.methods.sums.tables.base import Fitting, Model, TableMethod
from fedkin.methods.sums.tables.examples import Examples, summed
from fedkin.methods.sums.tables.trees import PROBES, agreed_edges, counts_below
from fedkin.models.tabular import Binning, SharedTrees, TableHead
from fedkin.tasks.base import Array

RESOLUTION = 2.0**-16
"""Gradients are rounded to multiples of this, so that their sums are exact in any order."""
INTERCEPT_STEPS = 5
OWN_PENALTY = 10.0
"""The ridge penalty on a site's correction to a leaf."""
FACTOR_FIRMNESS, EFFECT_PENALTY = 10.0, 1.0
"""The precision of the priors on a site's factor on all trees, and on its intercept."""
MOST_SUMS = 1 << 18
"""If the histograms of all columns would hold more, each exchange tries a random few."""


@summed(below=lambda method: (len(method.columns), PROBES + 1))
def probe(method: TableMethod, own: Examples, probes: Array) -> Values:
    """Releases how many of each column's values lie below each probe."""
    return {"below": counts_below(own.features[:, 1:], method.columns, probes)}


@summed(
    FOR_RAW_UNITS,
    gradient=lambda method: (method.width,),
    curvature=lambda method: (method.width,),
    summed_loss=lambda method: (),
    rows=lambda method: (),
)
def moments(method: TableMethod, own: Examples, intercept: Array) -> Values:
    """Releases the loss of giving every example the same scores, and its derivatives."""
    at = own.expand(np.tile(intercept, (len(own), 1)))
    derivatives = {"gradient": at.gradient.sum(0), "curvature": at.curvature.sum(0)}
    return derivatives | {"summed_loss": at.loss, "rows": len(own)}


@summed(FOR_MODELS, histograms=lambda method: method.booster.shape, held_out_loss=lambda method: ())
def histograms(method: Any, own: Examples, step: int, tried: Array, **model: Array) -> Values:
    """Releases the sums of g and h in the newest level of each growing tree, and the loss."""
    booster: Boosting = method.booster
    own_bins = booster.binned(own, model)
    scores = booster.shared_scores(own, model)
    gradients, curvatures = own.derivatives(scores)
    values = np.hstack([gradients / model["deviation"], curvatures])
    values = (values / RESOLUTION).round() * RESOLUTION

    # No two of the growing trees are at one level, so together their nodes fill one tree.
    versions, rows = own.learnt
    nodes = trees.growing_nodes(own_bins, model, step)[versions, :, rows].T
    places = booster.bins * (nodes + versions * booster.nodes)
    weights = np.tile(values.T, booster.depth)
    sums = np.empty((len(weights), len(tried), booster.versions * booster.nodes * booster.bins))
    for at, column in enumerate(tried):
        cells = (places + own_bins[rows, column]).ravel()
        for kind, weight in enumerate(weights):
            sums[kind, at] = np.bincount(cells, weight, sums.shape[2])
    loss = own.expand(own.held_out(scores)).loss / model["deviation"] ** 2
    return {"histograms": sums.reshape(booster.shape), "held_out_loss": loss}


class Splits(NamedTuple):
    """These are the best splits, [versions, nodes]."""

    column: Array
    mask: Array
    gain: Array
    sides: Array
    """G and H to the left and to the right: [2, versions, nodes, 2, scores]."""


class Boosting(TableMethod):
    """This is gradient boosting with Newton steps (Friedman, 2001; Chen and Guestrin, 2016).

    Sites sum the loss's gradients g and curvatures h by node, column and bin. With G and H their
    totals on one side of a split, the server takes the split with the largest sum of
    G^2 / (H + penalty), and a leaf is -lr G / (H + penalty). Categories are tried in the order of
    G / H, and empty cells on either side. So the trees are those of the pooled rows.

    It departs from the textbook to save exchanges. A tree starts in every exchange, while each
    unfinished one grows by a level. So T trees of depth D take T + D exchanges, and not T D. A
    tree's upper splits are chosen before the few trees ahead of it are done, but its leaves after.
    Several classes or labels share the splits, and a leaf has a value for each.

    Leaves a site, for sums only: its targets' moments, the counts of its values below some probes,
    in each exchange its histograms and its held-out loss, and what shuffling each column costs.
    Stays: its corrections to the leaves, and its intercept.
    """

    name: ClassVar[str] = "boosting"
    tunable: ClassVar[tuple[str, ...]] = ("lr", "penalty")

    ignores: ClassVar[frozenset[str]] = TableMethod.ignores - {"lr"}

    lr: Positive = 0.1
    """The share of each tree's Newton step that is taken."""
    trees: Annotated[int, Field(ge=1, le=5000)] = 100
    """The number of trees."""
    depth: Annotated[int, Field(ge=1, le=8)] = 5
    """The levels of splits in a tree."""
    bins: Annotated[int, Field(ge=3, le=63)] = 32
    """The bins of a column, of which one is for empty cells."""
    penalty: Positive = 3.0
    """The ridge penalty on each leaf."""
    least_weight: NonNegative = 1.0
    """The least summed curvature on each side of a split. For a number it counts rows."""
    patience: Count | None = None
    """Stop once this many trees have not lowered the held-out loss, and keep the best number."""

    moments: ClassVar[SiteFunction] = moments
    probe: ClassVar[SiteFunction] = probe
    rises: ClassVar[SiteFunction] = importance.rises
    histograms: ClassVar[SiteFunction] = histograms

    @property
    def booster(self) -> "Boosting":
        return self

    @property
    def nodes(self) -> int:
        return 2**self.depth - 1

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the histograms: [2, scores, tried columns, versions, nodes, bins]."""
        each = 2 * self.width * self.versions * self.nodes * self.bins
        tried = min(len(self.columns), max(3, MOST_SUMS // each))
        return 2, self.width, tried, self.versions, self.nodes, self.bins

    def rounds_needed(self, rounds: int) -> int:
        return self.trees + self.depth

    def head(self) -> TableHead:
        kept = {"shrinkage": torch.zeros(self.by_label)}
        return TableHead(self.inputs, {"trees": self.module()}, kept)

    def module(self) -> SharedTrees:
        return SharedTrees(
            Binning(self.columns, self.bins), self.versions, self.trees, self.depth, self.width
        )

    def advance(self, fitting: Fitting, round: int) -> None:
        if round == 1:
            start_from_a_constant(fitting, self)
            self.begin(fitting, self)
        self.grow(fitting, self, step=round - 1)
        if round == self.rounds_needed(round):
            self.end(fitting)
            importance.measure(fitting, self)

    def adapt(self, own: Examples, model: Model) -> Array:
        shared = self.shared_scores(own, model)
        corrections, change = self.own_corrections(own, model, shared)
        before, after = own.held_out(shared), own.held_out(shared + change)
        # By Akaike's rule, one choice must gain more than 1.
        if own.expand(before).loss - own.expand(after).loss <= model["deviation"] ** 2:
            return _calibrated(own, model, before)
        model["trees.leaves"] += corrections
        return _calibrated(own, model, after)

    def shared_scores(self, own: Examples, model: Model) -> Array:
        """Returns the scores before a site adapts the trees: [versions, examples, scores]."""
        return starting_scores(own, model) + trees.tree_scores(own, self.binned(own, model), model)

    def own_corrections(self, own: Examples, model: Model, scores: Array) -> tuple[Array, Array]:
        """Boosts on the site's rows through the same splits. Returns the leaves and their sum."""
        columns, masks, leaves = trees.finished(model)
        corrections, change = np.zeros_like(model["trees.leaves"]), np.zeros_like(scores)
        count, (versions, rows) = leaves.shape[2], own.learnt
        for tree, reached in enumerate(
            trees.leaves_reached(self.binned(own, model), columns, masks)
        ):
            places = versions * count + reached[versions, rows]
            gradient, curvature = (
                np.stack([np.bincount(places, each, self.versions * count) for each in values.T], 1)
                for values in own.derivatives(scores + change)
            )
            step = -self.lr * gradient / (curvature + OWN_PENALTY)
            corrections[:, tree] = step.reshape(self.versions, count, -1)
            change += corrections[np.arange(self.versions)[:, None], tree, reached]
        return corrections, change

    def begin(self, fitting: Fitting, method: TableMethod) -> None:
        """Agrees on the bins."""

        def count(probes: Array) -> Array:
            return fitting.total(MethodType(probe, method), probes=probes).below

        edges = agreed_edges(count, len(self.columns), self.bins)
        fitting.model["trees.binning.edges"] = edges.astype(float)
        fitting.notes["losses"] = []

    def grow(self, fitting: Fitting, method: TableMethod, step: int) -> None:
        """Grows the tree ``step - level`` by that level, for every level."""
        model, losses = fitting.model, fitting.notes["losses"]
        if self.patience and losses and len(losses) - 1 - np.argmin(losses) >= self.patience:
            return
        tried = np.sort(fitting.key.generator().permutation(len(self.columns))[: self.shape[2]])
        sent = trees.so_far(model, step)
        sums = fitting.total(MethodType(histograms, method), step=step, tried=tried, **sent)
        if step + 1 >= self.depth:
            losses.append(float(sums.held_out_loss))
        splits = self.best_splits(sums.histograms, tried)
        for level in range(max(0, step + 1 - self.trees), min(self.depth, step + 1)):
            tree, nodes = step - level, slice(2**level - 1, 2 ** (level + 1) - 1)
            model["trees.columns"][:, tree, nodes] = splits.column[:, nodes]
            model["trees.masks"][:, tree, nodes] = splits.mask[:, nodes]
            if level == self.depth - 1:
                gradient, curvature = splits.sides[:, :, nodes]
                leaves = -self.lr * model["deviation"] * gradient / (curvature + self.penalty)
                model["trees.leaves"][:, tree] = leaves.reshape(self.versions, -1, self.width)

    def end(self, fitting: Fitting) -> None:
        """With patience, drops the trees that came after the lowest held-out loss."""
        kept = int(np.argmin(fitting.notes["losses"])) if self.patience else self.trees
        fitting.model["trees.leaves"][:, kept:] = 0
        fitting.results["trees"] = kept

    def best_splits(self, sums: Array, tried: Array) -> Splits:
        """Cuts each order of each column's bins in every place, and takes the best of a node."""
        candidates, orders, ordered = self._orders(sums, tried)
        left = ordered.cumsum(-1)
        right = left[..., -1:] - left
        worth = np.add(*((np.square(g) / (h + self.penalty)).sum(0) for g, h in (left, right)))
        gains = worth - worth[..., -1:]
        lighter = np.minimum(left[1].sum(0), right[1].sum(0))
        gains[lighter < max(self.least_weight, RESOLUTION)] = -1
        gains[..., -1] = 0  # all go left, which is no split

        by_node = np.moveaxis(gains, 0, 2).reshape(self.versions, self.nodes, -1)
        best, cut = np.divmod(by_node.argmax(2), self.bins)
        version, node = np.indices(best.shape)
        goes_right = np.arange(self.bins) > cut[..., None]
        mask = (goes_right << orders[best, version, node]).sum(2)
        sides = np.stack([side[:, :, best, version, node, cut] for side in (left, right)], -1)
        return Splits(tried[candidates[best]], mask, by_node.max(2), np.moveaxis(sides, 1, -1))

    def _orders(self, sums: Array, tried: Array) -> tuple[Array, Array, Array]:
        """Returns each candidate's column, its order of the bins, and the sums in that order."""
        columns = [self.columns[at] for at in tried]
        named = [at for at, column in enumerate(columns) if column.categories]
        gapped = [at for at, c in enumerate(columns) if c.has_empty and not c.categories]
        candidates = np.array([*range(len(tried)), *gapped])
        orders = np.tile(np.arange(self.bins), (len(candidates), self.versions, self.nodes, 1))
        orders[len(tried) :] = np.roll(np.arange(self.bins), 1)  # with the empty cells first

        gradient, curvature = sums[:, :, named]
        effects = gradient / (curvature + self.penalty)
        # With several classes, categories are ordered by the one in which they differ most.
        strongest = (gradient * effects).sum(-1, keepdims=True).argmax(0)
        orders[named] = np.take_along_axis(effects, strongest[None], 0)[0].argsort(kind="stable")

        ordered, moved = sums[:, :, candidates], [*named, *range(len(tried), len(candidates))]
        ordered[:, :, moved] = np.take_along_axis(
            ordered[:, :, moved], orders[None, None, moved], -1
        )
        return candidates, orders, ordered

    def binned(self, own: Examples, model: Model) -> Array:
        edges = model["trees.binning.edges"]

        def compute() -> Array:
            return trees.binned(own.features, Binning(self.columns, self.bins), edges)

        return own.once("bins", edges.tobytes(), compute)


def _calibrated(own: Examples, model: Model, scores: Array) -> Array:
    """Fits a factor on the trees and the site's intercept to held-out scores, and returns those.

    Trees are too sure of themselves, and know nothing of how common a class is at one site.
    """
    start, variance = model["linear"][0, 0].copy(), float(model["deviation"]) ** 2
    factors = stacking.fitted(
        lambda at: stacking.derivatives(own, (scores - start)[..., None], start, at, variance),
        np.ones((own.versions, *own.known.shape, 1)),
        np.array([[FACTOR_FIRMNESS]]),
    ).reshape(own.versions, 1, -1)
    model["trees.leaves"] *= factors[:, None]
    by_version = start + factors * (scores - start)
    if own.task.has_intercept:
        effects = own.correction(by_version, 1, EFFECT_PENALTY)
        model["linear"] += effects
        by_version += effects[:, :1]
    return own.held_out(by_version)


def start_from_a_constant(fitting: Fitting, method: TableMethod) -> None:
    """Sets the intercept that fits all sites best and, for a number, the deviation around it."""
    intercept = np.zeros(method.width)
    for _ in range(INTERCEPT_STEPS * method.task.has_intercept):
        sums = fitting.total(MethodType(moments, method), intercept=intercept)
        step = sums.gradient / (sums.curvature + RESOLUTION)
        # Short steps are safe for log odds. Rounding hides the order in which sites were added.
        step = step if method.task.has_unit else step.clip(-1.5, 1.5)
        intercept = (intercept - step).astype(np.float32).astype(float)
    fitting.model["linear"][:, 0] = intercept
    if method.task.has_unit:
        deviation = np.sqrt(2 * sums.summed_loss / sums.rows)
        fitting.model["deviation"] = np.array(float(np.float32(deviation)) or 1.0)


def starting_scores(own: Examples, model: Model) -> Array:
    """Returns the linear part's scores, with the site's effect: [versions, examples, scores]."""

    def compute() -> Array:
        start = {"linear": model["linear"].copy(), "shrinkage": model["shrinkage"]}
        add_site_effect(own, start)
        return own.features @ start["linear"]

    return own.once("start", model["linear"].tobytes() + model["shrinkage"].tobytes(), compute)
