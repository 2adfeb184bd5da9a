"""Vectors whose features hold wild values, or lie so far from 0 that float32 would lose them."""

from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from fedkin.core.state import Values
from fedkin.core.text import some
from fedkin.data.findings import Finding
from fedkin.data.outliers import WILD, is_wild
from fedkin.data.readers.tables.cells import Cells
from fedkin.data.readers.tables.grid import Rows
from fedkin.data.readers.tables.table import Table

FAR_OFFSET = 1e4  # in deviations; float32 then has three digits left for what varies
SAMPLE = 500
LEAST_DENSE, LEAST_SPREAD = 32, 4
LEAST_FILLED = 1 / 3  # over half of a ResNet's features are 0


def are_dense(vectors: Tensor, rows: Rows) -> bool:
    """Tells vectors like an encoder's, of which a total hides each, from the rows of a table.

    A typical one has many different values, and no few of them make up its length.
    """
    if vectors.shape[1] < LEAST_DENSE or not len(rows):
        return vectors.shape[1] >= LEAST_DENSE
    sample = vectors[torch.from_numpy(rows[:: len(rows) // SAMPLE + 1])].cpu().double().numpy()
    distinct = 1 + np.count_nonzero(np.diff(np.sort(sample, 1)), 1)
    squares = np.square(sample / np.abs(sample).max(1, keepdims=True).clip(min=1e-300))
    spread = np.square(squares.sum(1)) / np.square(squares).sum(1).clip(min=1)
    centre = np.median(sample, 0)
    varies = np.median(np.abs(sample - centre)) * FAR_OFFSET >= np.median(np.abs(centre))
    has_values = np.median(distinct) >= min(LEAST_DENSE, vectors.shape[1] / 2)
    is_filled = np.median(np.count_nonzero(sample, 1)) >= vectors.shape[1] * LEAST_FILLED
    is_spread = np.median(spread) >= LEAST_SPREAD
    return bool(has_values and is_filled and is_spread and (varies or len(rows) < 3))


def wild_features(vectors: Tensor, rows: Rows) -> list[int]:
    """Returns the features that need a range, judged by some rows."""
    if not len(rows):
        return []
    values = vectors[torch.from_numpy(rows)].cpu().numpy()
    sample = values[:: len(values) // SAMPLE + 1].astype(np.float64)
    median = np.median(sample, axis=0)
    spread = np.quantile(np.abs(sample - median), 0.25, axis=0)
    farthest = np.maximum(values.max(0) - median, median - values.min(0))
    deviation = sample.std(0)
    is_offset = (deviation > 0) & (np.abs(median) > FAR_OFFSET * deviation)
    # The quick test passes over most features of most data.
    tried = np.flatnonzero(farthest > 4 * WILD * spread)
    wild = (int(at) for at in tried if is_wild(values[:, at].astype(np.float64)).any())
    return sorted({*np.flatnonzero(is_offset).tolist(), *wild})


def cells_of_vectors(vectors: Tensor) -> Tensor:
    """Returns `Batch.cells`, none of which holds a word."""
    numbers = vectors.cpu().double()
    return torch.stack([numbers, torch.full_like(numbers, -1)], 2)


def as_table(vectors: Tensor, features: Collection[str]) -> Table:
    """Returns some features as columns, which are named by their positions."""
    cells = {}
    no_faults = np.zeros(len(vectors), dtype=np.uint8)
    for name in features:
        values = vectors[:, int(name)].double().cpu().numpy()
        cells[name] = Cells(name, pa.array(values), values, no_faults.astype(bool), no_faults)
    names = {name: name for name in cells}
    return Table(names, cells, [Path()], np.array([len(vectors)]), np.arange(len(vectors)))


def range_of(feature: int, scaling: Values) -> Values | None:
    """Turns a column's scaling into an offset to subtract, and limits for what is left."""
    mean, deviation = scaling["mean"], scaling["deviation"]
    offset = mean if abs(mean) > FAR_OFFSET / 2 * deviation else 0.0
    found: Values = {"feature": feature, "offset": offset}
    if "clip" in scaling:
        reach = scaling["clip"] * deviation
        return found | {"low": mean - offset - reach, "high": mean - offset + reach}
    return found if offset else None


def in_range(vectors: Tensor, ranges: Sequence[Values]) -> Tensor:
    """Returns a copy with each feature that has a range shifted and clipped."""
    vectors = vectors.clone() if vectors.is_floating_point() else vectors.float()
    for each in ranges:
        values = vectors[:, each["feature"]].double() - each["offset"]
        if "low" in each:
            values = values.clamp(each["low"], each["high"])
        vectors[:, each["feature"]] = values
    return vectors


def about_ranges(vectors: Tensor, rows: Rows, ranges: Sequence[Values]) -> list[Finding]:
    """Lists the cells of those rows that `in_range` clips, and the features that it shifts."""
    is_far = np.zeros(len(rows), dtype=np.int64)
    for each in ranges:
        values = vectors[:, each["feature"]].double().cpu().numpy()[rows] - each["offset"]
        is_far += (values < each.get("low", -np.inf)) | (values > each.get("high", np.inf))
    findings = []
    if is_far.any():
        reason = "a far value is clipped, unless data.clip = false"
        place = f"examples {some(np.sort(rows[is_far > 0]), 20)}, counted from 0"
        findings.append(Finding("changed", "cell", reason, place, int(is_far.sum())))
    if shifted := [each["feature"] for each in ranges if each["offset"]]:
        reason = "a large offset is subtracted, which float32 could not hold"
        findings.append(Finding("changed", "column", reason, some(shifted, 20), len(shifted)))
    return findings
