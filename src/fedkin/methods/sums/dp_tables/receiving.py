"""Turning the shared model, which reads raw cells, into parts that read one site's own features."""

import numpy as np
import torch

from fedkin.core import Inputs
from fedkin.core.releases import ColumnLayout
from fedkin.methods.sums.dp_tables import shared
from fedkin.methods.sums.dp_tables.records import Cells, label_places
from fedkin.methods.sums.tables import trees
from fedkin.methods.sums.tables.base import Model, columns_of
from fedkin.methods.sums.tables.scale import RAW, in_scale
from fedkin.models.tabular import Binning
from fedkin.tasks import TASKS
from fedkin.tasks.base import Array

OWN_BINS = 63
"""As many as a mask holds, so that a site seldom has to join categories."""
FAR, NARROWEST = 1e30, 1e-4
Matched = list[tuple[int | None, ColumnLayout]]
"""Each of the site's columns, after its place among the common ones."""


def to_own_scores(inputs: Inputs, model: Model, scale: Array) -> tuple[Array, Array]:
    """Returns the matrix and the offset that turn the shared scores into the site's.

    A class that is not common gets the mean of the others' logits, and such a label gets 0. A
    number gets that ``scale``.
    """
    task, width = TASKS[inputs.task], model["coefficients"].shape[1]
    if task.is_multilabel:
        places = label_places(inputs)
        return (np.arange(width)[:, None] == places).astype(float), np.zeros(len(places))
    if not task.has_classes:
        centre, unit = model["target"] if task.has_unit else (0.0, 1.0)
        return np.array([[unit / scale[2]]]), in_scale(np.array([centre]), scale)
    logits = np.array([[-0.5, 0.5]]) if width == 1 else np.eye(width) - 1 / width
    logits = np.pad(logits, ((0, 0), (0, 1)))[:, list(inputs.positions)]
    matrix = of_logits(logits)
    return matrix, np.zeros(matrix.shape[1])


def of_logits(logits: Array) -> Array:
    """Returns the scores that give these logits, which are along the last axis."""
    return logits[..., 1:] - logits[..., :1] if logits.shape[-1] == 2 else logits


def translated(inputs: Inputs, model: Model, scale: Array = RAW) -> Model:
    """Returns the tensors of the head's "clipped" and "trees", and an "intercept"."""
    matrix, offset = to_own_scores(inputs, model, scale)
    coefficients = model["coefficients"] @ matrix
    assert inputs.common
    if not inputs.common.columns:
        slopes, ends = model["gains"][:, None] * coefficients[1:], np.ones(inputs.features)
        intercept = offset + coefficients[0] + (0.5 - model["centres"]) @ slopes
        clipped = {"clipped.low": -ends, "clipped.high": ends, "clipped.slopes": slopes / 2}
        return clipped | {"intercept": intercept}
    places = {key: at for at, key in enumerate(inputs.common.columns)}
    matched: Matched = [(places.get(each.key), each) for each in inputs.columns]
    matched = matched or list(enumerate(columns_of(inputs)))
    own = _linear(inputs, model, coefficients, matched)
    own["intercept"] += offset
    if len(model["leaves"]):
        own |= _trees(inputs, model, matched) | {"trees.leaves": (model["leaves"] @ matrix)[None]}
    return own


def scaled(parts: Model, of_linear: Array, of_trees: Array) -> Model:
    """Returns the `translated` parts with their scores multiplied."""
    factors = {"intercept": of_linear, "clipped.slopes": of_linear, "trees.leaves": of_trees}
    return parts | {name: factors[name] * parts[name] for name in factors.keys() & parts.keys()}


def _categories(model: Model, place: int, column: ColumnLayout) -> Cells:
    """In a column that is listed as categorical, numbers were counted as words."""
    return Cells.of_categories(column, are_words=not model["number_bins"][place])


def _rows(model: Model, place: int, cells: Cells) -> Cells:
    """Returns rows that have these cells in one column, and are otherwise empty."""
    rows = Cells.of(np.full((len(cells.numbers), len(model["edges"])), np.nan))
    rows.numbers[:, place], rows.buckets[:, place] = cells.numbers, cells.buckets
    return rows


def _linear(inputs: Inputs, model: Model, coefficients: Array, matched: Matched) -> Model:
    """Reads each feature's slope off the scores of rows that have only that feature."""
    low, high = np.zeros(inputs.features), np.ones(inputs.features)
    slopes = np.zeros((inputs.features, coefficients.shape[1]))
    of_empty = shared.design(_rows(model, 0, Cells.of(np.array([np.nan]))), model)[0] @ coefficients
    intercept = of_empty.copy()

    def effects(place: int, cells: Cells) -> Array:
        return shared.design(_rows(model, place, cells), model) @ coefficients - of_empty

    for place, column in matched:
        if place is None:
            continue
        if column.categories:
            slopes[column.span] = effects(place, _categories(model, place, column))
        elif model["number_bins"][place]:
            at, ends = column.start, model["ranges"][place]
            probes = Cells.of(np.array([*ends, column.mean]))
            at_low, at_high, at_mean = effects(place, probes)
            low[at], high[at] = ((ends - column.mean) / column.deviation).clip(-FAR, FAR)
            # float32 cannot follow a slope over a range that is far narrower than it is remote.
            if high[at] - low[at] > NARROWEST * max(abs(low[at]), abs(high[at]), NARROWEST):
                slopes[at] = (at_high - at_low) / (high[at] - low[at])
                intercept += at_low - slopes[at] * low[at]
            else:
                intercept += at_mean
            if column.has_empty:  # its number then counts as the site's mean
                slopes[at + 1] = -at_mean
    clipped = {"clipped.low": low, "clipped.high": high, "clipped.slopes": slopes}
    return clipped | {"intercept": intercept}


def _trees(inputs: Inputs, model: Model, matched: Matched) -> Model:
    """Gives the site's bins the shared edges, and rewrites each mask for those bins."""
    edges = np.full((len(matched), OWN_BINS - 2), FAR)
    # A column that the site lacks is empty, whatever bin its stand-in has.
    stand_in = np.zeros(len(model["edges"]), dtype=int)
    common_bins = np.full((len(model["edges"]), OWN_BINS), shared.OTHER)
    of_features = _bins_of_categories(inputs)
    for at, (place, column) in enumerate(matched):
        if place is None:
            continue
        stand_in[place] = at
        if column.categories:
            bins = shared.binned(_rows(model, place, _categories(model, place, column)), model)[
                :, place
            ]
            own = of_features[column.span]
            is_apart = np.bincount(own)[own] == 1
            common_bins[place, own[is_apart]] = bins[is_apart]
        elif count := model["number_bins"][place]:
            in_raw_units = model["edges"][place, : count - 1]
            edges[at, : count - 1] = (in_raw_units - column.mean) / column.deviation
            common_bins[place, :count] = np.arange(count)
    goes_right = model["masks"][..., None] >> common_bins[model["columns"]] & 1
    return {
        "trees.binning.edges": edges.clip(-FAR, FAR),
        "trees.columns": stand_in[model["columns"]][None],
        "trees.masks": (goes_right << np.arange(OWN_BINS)).sum(-1)[None],
    }


def _bins_of_categories(inputs: Inputs) -> Array:
    """Returns the site's own bin of each feature that is a category."""
    binning, bins = Binning(columns_of(inputs), OWN_BINS), np.zeros(inputs.features, dtype=int)
    bins[binning.flags.numpy()] = binning.empty + binning.bin_of_flag.numpy()
    return bins


def scores_of(features: Array, inputs: Inputs, own: Model) -> tuple[Array, Array]:
    """Returns what the `translated` linear part and trees give: each [examples, scores].

    Args:
        features: With a 1 in front, as in `Examples`.
    """
    read = features[:, 1:]
    if inputs.common and not inputs.common.columns:
        read = torch.nn.functional.normalize(torch.from_numpy(read), dim=1).numpy()
    read = read.clip(own["clipped.low"], own["clipped.high"])
    linear = own["intercept"] + read @ own["clipped.slopes"]
    if "trees.leaves" not in own:
        return linear, np.zeros_like(linear)
    bins = trees.binned(features, Binning(columns_of(inputs), OWN_BINS), own["trees.binning.edges"])
    return linear, trees.leaf_sums(bins, *trees.finished(own))[0]
