"""A site's own trees, which scikit-learn grows: a random forest, and gradient boosting."""

import math
from typing import Any

import numpy as np
import torch

from fedkin.core import Key
from fedkin.methods.sums.tables.base import Model
from fedkin.methods.sums.tables.examples import Examples
from fedkin.models.tabular import Forest
from fedkin.tasks.base import Array

TREES, LEAVES, DEPTH = 64, 128, 14
FEWEST_GROUPS = 8

BOOSTED_TREES, BOOSTED_LEAVES, BOOSTED_DEPTH = 128, 64, 14
FEWEST_GROUPS_TO_BOOST = 60
RATE, PENALTY, PATIENCE = 0.1, 2.0, 10
LEAST_CURVATURE = 0.01
"""A row that the trees are sure of, and wrong about, must not decide a split by itself."""


def module(classes: int, is_number: bool, is_multilabel: bool = False) -> Forest:
    outputs = 1 if is_number else classes - is_multilabel  # the class of no labels has no output
    return Forest(TREES, LEAVES, DEPTH, outputs, is_number, is_multilabel)


def boosted_module(width: int, is_multilabel: bool = False) -> Forest:
    sizes = BOOSTED_TREES, BOOSTED_LEAVES, BOOSTED_DEPTH, width
    return Forest(*sizes, holds_scores=True, is_multilabel=is_multilabel)


def grown(own: Examples, like: Forest) -> tuple[Model, Array] | None:
    """Grows a random forest (Breiman, 2001), unless the site is too small.

    Returns its tensors, and each example's scores from the trees that never saw it. Whole groups
    are drawn for a tree, so that none is scored by its own kin.
    """
    import sklearn

    groups, rng = int(own.groups.max()) + 1, Key("forest").generator()
    if groups < FEWEST_GROUPS:
        return None
    targets, is_known = _targets(own, like)
    features, tensors = _features(own), _empty(like)
    tree = _tree(features, DEPTH, LEAVES, share=1 / 3, least=5 if like.holds_scores else 2)
    sums, counts = np.zeros(targets.shape), np.zeros((len(own), 1))
    with sklearn.config_context(skip_parameter_validation=True):
        for at in range(TREES):
            weights = np.bincount(rng.integers(groups, size=groups), minlength=groups)[own.groups]
            nodes = tree.fit(features, targets, weights.astype(float), check_input=False).tree_
            values, reached, unseen = nodes.value[..., 0], nodes.apply(features), weights == 0
            if not is_known.all():
                values = _known_means(nodes, reached, targets, weights[:, None] * is_known)
            _store(tensors, at, nodes, values)
            sums[unseen] += values[reached[unseen]]
            counts[unseen] += 1
    means = np.where(counts, sums / counts.clip(min=1), targets.mean(0))
    return tensors, like.scores(torch.from_numpy(means)).numpy()


def _targets(own: Examples, like: Forest) -> tuple[Array, Array]:
    """Returns what a forest's leaves are means of, and which are known: [examples, outputs].

    On targets of 0 and 1, the squared error is Gini's impurity. An unknown label counts as its
    mean, which favours no split.
    """
    if not own.task.is_multilabel:
        outputs = like.values.shape[2]
        targets = own.targets[:, None] if like.holds_scores else np.eye(outputs)[own.targets]
        return targets, np.ones(targets.shape, dtype=bool)
    is_known, means = ~np.isnan(own.targets), np.nansum(own.targets, 0) / own.known.clip(min=1)
    return np.where(is_known, own.targets, means), is_known


def _known_means(nodes: Any, reached: Array, targets: Array, weights: Array) -> Array:
    """Returns each leaf's weighted means. One without any weight gets the mean of all rows."""
    sums, counts = (_by_node(nodes, reached, each) for each in (weights * targets, weights))
    return np.where(counts, sums / counts.clip(min=1), targets.mean(0))


def _by_node(nodes: Any, reached: Array, values: Array) -> Array:
    return np.stack([np.bincount(reached, each, nodes.node_count) for each in values.T], 1)


def boosted(own: Examples, like: Forest) -> tuple[Model, Array] | None:
    """Boosts by Newton steps (Friedman, 2001) while the held-out loss falls, unless too small.

    Returns the trees' tensors, and each example's scores from the version without it. Each feature
    offers one random cut (Geurts, Ernst and Wehenkel, 2006), which is quicker and smoother than
    the best one.
    """
    import sklearn

    if own.groups.max() + 1 < FEWEST_GROUPS_TO_BOOST:
        return None
    features, tensors = _features(own), _empty(like)
    tree = _tree(features, BOOSTED_DEPTH, BOOSTED_LEAVES, share=1, least=3, splitter="random")
    constants = _constants(own, like.values.shape[2])
    scores = constants.repeat(len(own), 1)

    def step(version: int) -> tuple[Any, Array]:
        rows = own.learnt_by[version]
        at = own.expand(scores[version], rows)
        weights = at.curvature.sum(1) + LEAST_CURVATURE
        # scikit-learn takes a tiny variance for none, and a number may have any unit.
        targets = at.gradient / weights[:, None] / (np.abs(at.gradient).max() or 1)
        nodes = tree.fit(features[rows], targets, weights, check_input=False).tree_
        reached = nodes.apply(features)
        gradient, curvature = (
            _by_node(nodes, reached[rows], part) for part in (at.gradient, at.curvature)
        )
        values = -RATE * gradient / (curvature + PENALTY)
        scores[version] += values[reached]
        return nodes, values

    best = own.held_out(scores)
    least, count = own.expand(best).loss, 0
    with sklearn.config_context(skip_parameter_validation=True):
        for trees in range(1, BOOSTED_TREES + 1):
            for version in range(1, own.versions):
                step(version)
            if (loss := own.expand(own.held_out(scores)).loss) < least:
                best, least, count = own.held_out(scores), loss, trees
            elif trees - count >= PATIENCE:
                break
        for at in range(count):
            nodes, values = step(0)
            _store(tensors, at, nodes, BOOSTED_TREES * values)  # since a `Forest` takes the mean
    tensors["values"] += constants[0]
    return tensors, best


def _constants(own: Examples, width: int) -> Array:
    """Returns each version's best constant, [versions, 1, scores]."""
    if not own.task.has_intercept:
        return np.zeros((own.versions, 1, width))
    penalty = 1e-12 if own.task.has_unit else 0.1  # log odds must stay finite
    return own.correction(np.zeros((own.versions, len(own), width)), 1, penalty)[:, :1]


def _features(own: Examples) -> Array:
    return np.ascontiguousarray(own.features[:, 1:], dtype=np.float32)


def _tree(
    features: Array, depth: int, leaves: int, share: float, least: int, splitter: str = "best"
) -> Any:
    """Returns a tree that tries a ``share`` of the features that vary at each split."""
    from sklearn.tree import DecisionTreeRegressor

    return DecisionTreeRegressor(
        splitter=splitter,
        max_depth=depth,
        max_leaf_nodes=leaves,
        max_features=math.ceil(np.count_nonzero(features.std(0)) * share) or 1,
        min_samples_leaf=least,
        random_state=np.random.RandomState(0),
    )


def _empty(like: Forest) -> Model:
    return {name: tensor.numpy().copy() for name, tensor in like.named_buffers()}


def _store(tensors: Model, at: int, nodes: Any, values: Array) -> None:
    used, is_leaf = np.arange(nodes.node_count), nodes.children_left < 0
    children = np.stack([nodes.children_left, nodes.children_right], 1)
    tensors["children_of"][at, used] = np.where(is_leaf[:, None], used[:, None], children)
    tensors["features"][at, used] = nodes.feature.clip(min=0)
    tensors["thresholds"][at, used] = nodes.threshold
    tensors["values"][at, used] = values
