"""How much each column matters to the shared trees: permutation importance (Breiman, 2001)."""

from types import MethodType
from typing import Any

import numpy as np

from fedkin.core import Key, Values
from fedkin.methods.sums.tables import trees
from fedkin.methods.sums.tables.base import Fitting, TableMethod, as_shares, shared_part
from fedkin.methods.sums.tables.examples import Examples, summed
from fedkin.tasks.base import Array

MOST_CELLS = 20_000
"""A site shuffles a sample of its rows that has about this many cells."""


@summed(rises=lambda method: (len(method.columns),))
def rises(method: Any, own: Examples, **model: Array) -> Values:
    """Releases how far the held-out loss rises when each column is shuffled within the site."""
    count = len(method.columns)
    rows = np.argsort(own.groups, kind="stable")[: max(100, MOST_CELLS // count)]
    others = Key("shuffle").generator().permutation(rows)
    all_bins = method.booster.binned(own, model)
    # Copy 0 stays as it is, and copy c + 1 has column c from other rows.
    bins = np.tile(all_bins[rows], (1 + count, 1, 1))
    for at in range(count):
        bins[1 + at, :, at] = all_bins[others, at]

    scores = np.zeros((1 + count, len(rows), method.width))
    for version in range(1, own.versions):
        held = own.left_out_of[rows] == version
        linear, features = model["linear"][version], own.features[rows[held]]
        one_version = (part[version, None] for part in trees.finished(model))
        sums = trees.leaf_sums(bins[:, held].reshape(-1, count), *one_version)
        scores[:, held] = sums.reshape(1 + count, -1, method.width) + features @ linear
        change = own.features[others[held], 1:] - features[:, 1:]
        for at, column in enumerate(method.columns):
            scores[1 + at, held] += change[:, column.span] @ linear[1:][column.span]
    losses = np.array([own.task.expand(each, own.targets[rows]).loss for each in scores])
    return {"rises": (losses[1:] - losses[0]) / model["deviation"] ** 2 * len(own) / len(rows)}


def measure(fitting: Fitting, method: TableMethod) -> None:
    """Puts each column's share into the results."""
    if method.inputs.columns and not fitting.is_alone:
        total = fitting.total(MethodType(rises, method), **shared_part(fitting.model)).rises
        fitting.results["importance"] = as_shares([c.name for c in method.columns], total)
