"""The shared trees: the bins of their columns, and a site's way through them."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch

from fedkin.core.releases import ColumnLayout
from fedkin.methods.sums.tables.base import Model
from fedkin.methods.sums.tables.examples import Examples
from fedkin.models.tabular import Binning
from fedkin.tasks.base import Array

PROBES = 64
REFINEMENTS = 3
FARTHEST = 30.0  # deviations from the mean

PARTS = ("trees.columns", "trees.masks", "trees.leaves")
NODES_AT_ONCE = 1 << 16  # more would fall out of a CPU's cache


def counts_below(features: Array, columns: Sequence[ColumnLayout], probes: Array) -> Array:
    """Counts each column's values that are at most each probe, and then all: [columns, 1 more]."""
    counts = np.zeros((len(columns), probes.shape[1] + 1))
    for at, column in enumerate(columns):
        if not column.categories:
            values = features[:, column.start]
            if column.has_empty:
                values = values[features[:, column.start + 1] == 0]
            counts[at] = np.sort(values).searchsorted([*probes[at], np.inf], "right")
    return counts


def agreed_edges(count: Callable[[Array], Array], columns: int, bins: int) -> Array:
    """Finds edges near each column's pooled quantiles, without seeing any site's values.

    Each refinement asks how many values lie below some probes, and puts the next probes where
    those counts suggest that the quantiles are. The last bin is kept for empty cells.

    Args:
        count: Gives the total of `counts_below` over the sites.
    """
    reach = np.arcsinh(4 * FARTHEST)
    known = np.tile(np.sinh(np.linspace(-reach, reach, PROBES)) / 4, (columns, 1))
    below, filled = np.split(count(known), [-1], axis=1)
    shares = np.linspace(0, 1, PROBES + 2)[1:-1]
    for _ in range(REFINEMENTS):
        probes = np.array(list(map(np.interp, shares * filled, below, known)))
        known = np.hstack([known, probes])
        below = np.hstack([below, count(probes)[:, :-1]])
        known.sort(1)
        below.sort(1)
    edges = np.full((columns, bins - 2), np.finfo(np.float32).max)
    for column in range(columns):
        own = _evenly(known[column], below[column], filled[column, 0], bins - 2)
        edges[column, : len(own)] = own
    return edges.astype(np.float32)


def _evenly(probes: Array, below: Array, filled: float, most: int) -> Array:
    """Keeps one edge in each gap between values, and then joins the smallest neighbouring bins."""
    counts, first, repeats = np.unique(below.round(), return_index=True, return_counts=True)
    edges = (probes[first] + probes[first + repeats - 1]) / 2
    divides = (counts > 0) & (counts < round(filled))
    edges, counts = edges[divides], np.array([0, *counts[divides], filled])
    while len(edges) > most:
        least = int((counts[2:] - counts[:-2]).argmin())
        edges, counts = np.delete(edges, least), np.delete(counts, least + 1)
    return edges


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
