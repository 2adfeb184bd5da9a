"""Bins for the columns of a table, from counts that add over sites."""

from collections.abc import Callable, Sequence

import numpy as np

from fedkin.core.releases import ColumnLayout
from fedkin.tasks.base import Array

PROBES = 64
REFINEMENTS = 3
FARTHEST = 30.0  # deviations from the mean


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
