"""Following a site's examples through the shared trees, in NumPy. `SharedTrees` has the layout."""

from collections.abc import Iterator

import numpy as np
import torch

from fedkin.methods.tables.base import Model
from fedkin.methods.tables.examples import Examples
from fedkin.models.tabular import Binning
from fedkin.tasks.base import Array

PARTS = ("trees.columns", "trees.masks", "trees.leaves")
NODES_AT_ONCE = 1 << 16  # more would fall out of a CPU's cache


def binned(features: Array, binning: Binning, edges: Array) -> Array:
    """Returns the bins that the stored model gives: [examples, columns]."""
    binning.edges = torch.from_numpy(edges)
    chunks = torch.from_numpy(features[:, 1:]).split(max(1, (1 << 22) // edges.size))
    return torch.cat(list(map(binning, chunks))).numpy()


def descended(nodes: Array, bins: Array, columns: Array, masks: Array) -> Array:
    """Moves each example one level down in each tree. ``nodes`` is [..., trees, examples]."""
    firsts = np.arange(0, masks.size, masks.shape[-1]).reshape(*masks.shape[:-1], 1)
    places = firsts + nodes
    own_bins = bins.take(columns.take(places) + np.arange(0, bins.size, bins.shape[1]))
    return 2 * nodes + 1 + (masks.take(places) >> own_bins & 1)


def leaves_reached(bins: Array, columns: Array, masks: Array) -> Iterator[Array]:
    """Yields, tree by tree, each example's leaf: [versions, examples]."""
    versions, count, inner = masks.shape
    at_once = max(1, NODES_AT_ONCE // max(1, versions * len(bins)))
    for first in range(0, count, at_once):
        some = slice(None), slice(first, first + at_once)
        nodes = np.zeros((*masks[some].shape[:2], len(bins)), dtype=np.int64)
        for _ in range(inner.bit_length()):
            nodes = descended(nodes, bins, columns[some], masks[some])
        yield from (nodes - inner).swapaxes(0, 1)


def leaf_sums(bins: Array, columns: Array, masks: Array, leaves: Array) -> Array:
    """Returns the sum over the trees of each example's leaf: [versions, examples, scores]."""
    total = np.zeros((len(leaves), len(bins), leaves.shape[-1]))
    versions = np.arange(len(leaves))[:, None]
    for tree, reached in enumerate(leaves_reached(bins, columns, masks)):
        total += leaves[versions, tree, reached]
    return total


def finished(model: Model) -> tuple[Array, Array, Array]:
    """Returns the columns, masks and leaves of the trees up to the last one that adds anything."""
    columns, masks, leaves = (model[part] for part in PARTS)
    count = 1 + np.flatnonzero(leaves.any((0, 2, 3))).max(initial=-1)
    return columns[:, :count], masks[:, :count], leaves[:, :count]


def tree_scores(own: Examples, bins: Array, model: Model) -> Array:
    """Returns `leaf_sums` for every version. It goes on from the trees of the last call."""
    columns, masks, leaves = finished(model)
    nothing = np.zeros((own.versions, len(own), leaves.shape[-1]))
    known, scores = own.cache.get("trees", (leaves[:, :0], nothing))
    if not np.array_equal(known, leaves[:, : known.shape[1]]):
        known, scores = leaves[:, :0], nothing
    new = slice(known.shape[1], leaves.shape[1])
    scores = scores + leaf_sums(bins, columns[:, new], masks[:, new], leaves[:, new])
    own.cache["trees"] = leaves.copy(), scores
    return scores


def growing_nodes(bins: Array, model: Model, step: int) -> Array:
    """Returns each example's node in tree ``step - level``: [versions, levels, examples]."""
    columns, masks, _ = (model[part] for part in PARTS)
    depth = masks.shape[2].bit_length()
    growing = (step - np.arange(depth)).clip(0, masks.shape[1] - 1)
    nodes = np.zeros((len(model["trees.masks"]), depth, len(bins)), dtype=np.int64)
    for level in range(1, depth):
        deeper = growing[level:]
        nodes[:, level:] = descended(nodes[:, level:], bins, columns[:, deeper], masks[:, deeper])
    return nodes


def so_far(model: Model, step: int) -> Model:
    """Returns what the sites need of the model at a step: no tree that has yet to start."""
    columns, masks, leaves = (model[part] for part in PARTS)
    finished = max(0, step + 1 - masks.shape[2].bit_length())
    begun = columns[:, : step + 1], masks[:, : step + 1], leaves[:, :finished].astype(np.float32)
    settled = {
        name: model[name] for name in ("linear", "shrinkage", "deviation", "trees.binning.edges")
    }
    return settled | dict(zip(PARTS, begun, strict=True))
