"""The shared model: its tensors, and what it makes of cells. It knows no site's own features.

Each column has bins: for its numbers, for its common words, and a last one for anything else. A
*term* of the linear part is the slope of a column's number, or the flag of one bin. The trees read
the bins. Scores are log odds, a log hazard, or a number in deviations from its mean.
"""

import functools
from collections.abc import Mapping

import numpy as np
import torch
from scipy.special import expit, softmax
from torch import Tensor

from fedkin.core.releases import Shape
from fedkin.methods.sums.dp_tables.records import BUCKETS, Cells, Records, finite
from fedkin.methods.sums.dp_tables.survey import Column
from fedkin.methods.sums.tables import trees
from fedkin.methods.sums.tables.base import Model
from fedkin.methods.sums.tables.examples import as_array
from fedkin.tasks.base import Array

BINS, NUMBER_BINS = 32, 14
OTHER = BINS - 1
SLOPE = -1
MOST_TERMS, RANK = 600, 96
FLAG_GAIN = 1.4
"""It gives an even split into two words the variance of a number's term."""
IN_RAW_UNITS = ("edges", "ranges", "target")
"""These are stored as the bits of float64, since a network's floats may be cast to float32."""
OF_BINS = ("edges", "number_bins", "buckets")
OF_TERMS = (*OF_BINS, "ranges", "terms", "centres", "gains")
SPLITS = ("columns", "masks")
OF_SCORES = (*OF_TERMS, "target", "coefficients", *SPLITS, "leaves")


def blank(columns: int, terms: int, width: int, count: int, depth: int) -> dict[str, Tensor]:
    """Returns the tensors of a model with ``count`` trees that has learnt nothing."""
    rank, leaves = min(1 + terms, RANK), (count, 2**depth, width)
    return {
        "edges": torch.zeros(columns, NUMBER_BINS - 1, dtype=torch.int64),
        "number_bins": torch.zeros(columns, dtype=torch.int32),
        "buckets": torch.full((columns, BINS), -1, dtype=torch.int16),
        "ranges": torch.zeros(columns, 2, dtype=torch.int64),
        "terms": torch.zeros(terms, 2, dtype=torch.int32),
        "centres": torch.zeros(terms),
        "gains": torch.zeros(terms),
        "target": torch.zeros(2, dtype=torch.int64),
        "coefficients": torch.zeros(1 + terms, width),
        "columns": torch.zeros(count, 2**depth - 1, dtype=torch.int32),
        "masks": torch.zeros(count, 2**depth - 1, dtype=torch.int64),
        "leaves": torch.zeros(leaves),
        "deviation": torch.zeros(()),
        "is_never_negative": torch.tensor(False),
        # From these a site works out how far each of its own records has pulled the model.
        "directions": torch.zeros(1 + terms, rank),
        "leverages": torch.zeros(rank + 1, width),
        "gradient_bound": torch.zeros(()),
        "leaf_steps": torch.zeros(leaves),
        "residual_bound": torch.zeros(()),
        "rows": torch.zeros(()),
        # What a context's coefficients have more than the shared ones, and the leverages of that.
        "departure": torch.zeros(1 + terms, width),
        "departure_leverages": torch.zeros(rank + 1, width),
        # What a record is worth to the model, beside one without noise. 0 if nothing was fitted.
        "worth": torch.zeros(()),
    }


@functools.cache
def shapes(*sizes: int) -> Mapping[str, Shape]:
    """Returns those of `blank`."""
    return {name: tuple(tensor.shape) for name, tensor in blank(*sizes).items()}


def as_model(tensors: dict[str, Tensor]) -> Model:
    model = {name: as_array(tensor).copy() for name, tensor in tensors.items()}
    return model | {name: model[name].view(np.float64) for name in IN_RAW_UNITS}


def as_tensors(model: Model) -> dict[str, Tensor]:
    bits = {name: model[name].astype(np.float64).view(np.int64) for name in IN_RAW_UNITS}
    return {name: torch.tensor(array) for name, array in (model | bits).items()}


def part(model: Model, names: tuple[str, ...]) -> Model:
    return {name: model[name] for name in names}


def in_context(model: Model) -> Model:
    """Returns the model with the coefficients of the site's context."""
    return model | {"coefficients": model["coefficients"] + model["departure"]}


def lay_out(model: Model, columns: list[Column]) -> Array:
    """Sets the bins and the terms from a survey. Returns each term's variance."""
    model["edges"][:] = np.finfo(float).max
    terms: list[tuple[float, int, int, float, float]] = []
    for at, column in enumerate(columns):
        first = 0
        if column.varies:
            edges, (low, high, mean, deviation) = column.edges(NUMBER_BINS), column.spread()
            model["edges"][at, : len(edges)], model["ranges"][at] = edges, (low, high)
            model["number_bins"][at] = first = len(edges) + 1
            # A rare flag would otherwise make its few records very long.
            scale = max(deviation, (high - mean) / 4, (mean - low) / 4)
            variance = min(1, column.masses.sum()) * (deviation / scale) ** 2
            terms.append((variance, at, SLOPE, (mean - low) / (high - low), (high - low) / scale))
        words = list(column.words.items())[: OTHER - first]
        model["buckets"][at, first : first + len(words)] = [bucket for bucket, _ in words]
        flags = [(first + place, share) for place, (_, share) in enumerate(words)]
        flags += [(OTHER, column.others)] * bool(column.others)
        gain = FLAG_GAIN
        if len(flags) == 2 and not first:  # one flag says all
            flags, gain = flags[1:], FLAG_GAIN * 2**0.5
        for bin, share in flags:
            share = min(share, 1)
            terms.append((gain**2 * share * (1 - share), at, bin, share, gain))
    terms = sorted(terms, reverse=True)[: len(model["terms"])]
    variances = np.zeros(len(model["terms"]))
    for at, (variance, *term, centre, gain) in enumerate(terms):
        model["terms"][at], model["centres"][at], model["gains"][at] = term, centre, gain
        variances[at] = variance
    return variances


def binned(cells: Cells, model: Model) -> Array:
    """Returns each cell's bin: [rows, columns]."""
    count = cells.numbers.shape[1]
    columns = np.arange(count)
    of_bucket = np.full((count, BUCKETS + 1), OTHER)
    of_bucket[columns[:, None], model["buckets"]] = np.arange(BINS)
    of_bucket[:, -1] = OTHER
    below = sum(cells.numbers > edge for edge in model["edges"].T)
    is_number = ~np.isnan(cells.numbers) & (model["number_bins"] > 0)
    return np.where(is_number, below, of_bucket[columns, cells.buckets])


def design(cells: Cells, model: Model) -> Array:
    """Returns a 1 and each term, in which no number counts as the mean: [rows, 1 + terms]."""
    columns, bins = model["terms"].T
    low, high = model["ranges"][columns].T
    with np.errstate(all="ignore"):  # an unused term has no range
        values = ((cells.numbers[:, columns] - low) / (high - low)).clip(0, 1)
    if (is_flag := bins != SLOPE).any():
        values[:, is_flag] = binned(cells, model)[:, columns[is_flag]] == bins[is_flag]
    terms = finite((values - model["centres"]) * model["gains"])
    return np.pad(terms, ((0, 0), (1, 0)), constant_values=1)


def _contents(model: Model, names: tuple[str, ...]) -> list[tuple[Shape, bytes]]:
    return [(model[name].shape, model[name].tobytes()) for name in names]


def own_bins(own: Records, model: Model) -> Array:
    return own.once("bins", _contents(model, OF_BINS), lambda: binned(own.cells, model))


def own_design(own: Records, model: Model) -> Array:
    return own.once("design", _contents(model, OF_TERMS), lambda: design(own.cells, model))


def leaves_reached(own: Records, model: Model) -> list[Array]:
    """Returns each record's leaf in each tree, up to the last one that adds anything."""
    count = 1 + np.flatnonzero(model["leaves"].any((1, 2))).max(initial=-1)
    if not count:
        return []
    bins, (columns, masks) = own_bins(own, model), (model[name][None, :count] for name in SPLITS)
    return [leaf[0] for leaf in trees.leaves_reached(bins, columns % bins.shape[1], masks)]


def own_scores(own: Records, model: Model) -> Array:
    """Returns the scores of a site's records: [rows, scores]."""

    def compute() -> Array:
        scores = own_design(own, model) @ model["coefficients"]
        for values, leaf in zip(model["leaves"], leaves_reached(own, model), strict=False):
            scores += values[leaf]
        return finite(scores)

    return own.once("scores", _contents(model, OF_SCORES), compute)


def residuals(own: Records, scores: Array, target: Array) -> Array:
    """Returns minus the gradient of each record's own loss: [rows, scores].

    Cox's likelihood compares records, so survival is fitted with a constant hazard instead. A
    record of a class that is not common has no loss, and nor has a label that is unknown.
    """
    centre, unit = target
    if own.task.is_multilabel:
        return finite(own.targets - expit(scores))
    if own.task.has_classes:
        width = scores.shape[1]
        chances = expit(scores) if width == 1 else softmax(scores, 1)
        is_true = own.targets[:, None] == (np.arange(width) if width > 1 else 1)
        return finite((is_true - chances) * (own.targets[:, None] >= 0))
    if own.task.has_unit:
        return finite((own.targets[:, None] - centre) / unit - scores)
    times, events = np.hsplit(own.targets, 2)
    return finite(events - times / unit * np.exp(scores.clip(max=50)))
