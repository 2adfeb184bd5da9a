"""A site's own random forest (Breiman, 2001), grown by scikit-learn."""

import math

import numpy as np
import torch

from fedkin.core import Key
from fedkin.methods.sums.tables.base import Model
from fedkin.methods.sums.tables.examples import Examples
from fedkin.models.tabular import Forest
from fedkin.tasks.base import Array

TREES, LEAVES, DEPTH = 64, 128, 14
FEWEST_GROUPS = 8


def module(classes: int, is_number: bool) -> Forest:
    return Forest(TREES, LEAVES, DEPTH, 1 if is_number else classes, is_number)


def grown(own: Examples, like: Forest) -> tuple[Model, Array]:
    """Returns the forest's tensors, and each example's scores from the trees that never saw it.

    Whole groups are drawn for a tree, so that none is scored by its own kin.
    """
    import sklearn
    from sklearn.tree import DecisionTreeRegressor

    # On one-hot targets, the squared error is Gini's impurity.
    outputs = like.values.shape[2]
    targets = own.targets[:, None] if like.is_number else np.eye(outputs)[own.targets]
    features = np.ascontiguousarray(own.features[:, 1:], dtype=np.float32)
    groups, rng = int(own.groups.max()) + 1, Key("forest").generator()
    tree = DecisionTreeRegressor(
        max_depth=DEPTH,
        max_leaf_nodes=LEAVES,
        max_features=math.ceil(np.count_nonzero(features.std(0)) / 3) or 1,
        min_samples_leaf=5 if like.is_number else 2,
        random_state=np.random.RandomState(0),
    )
    tensors = {name: tensor.numpy().copy() for name, tensor in like.named_buffers()}
    sums, counts = np.zeros(targets.shape), np.zeros((len(own), 1))
    with sklearn.config_context(skip_parameter_validation=True):
        for at in range(TREES):
            weights = np.bincount(rng.integers(groups, size=groups), minlength=groups)[own.groups]
            nodes = tree.fit(features, targets, weights.astype(float), check_input=False).tree_
            used, is_leaf = np.arange(nodes.node_count), nodes.children_left < 0
            children = np.stack([nodes.children_left, nodes.children_right], 1)
            tensors["children_of"][at, used] = np.where(is_leaf[:, None], used[:, None], children)
            tensors["features"][at, used] = nodes.feature.clip(min=0)
            tensors["thresholds"][at, used] = nodes.threshold
            tensors["values"][at, used] = nodes.value[..., 0]
            unseen = weights == 0
            sums[unseen] += nodes.value[nodes.apply(features[unseen]), :, 0]
            counts[unseen] += 1
    means = np.where(counts, sums / counts.clip(min=1), targets.mean(0))
    scores = like.scores(torch.from_numpy(means)).numpy()
    return {f"forest.{name}": tensor for name, tensor in tensors.items()}, scores
