"""Finding the examples of one site that belong together, from their values alone.

Each function numbers the examples, with equal numbers for those that it puts together. Putting a
few together by mistake costs a little of the score. Leaving copies apart makes it worthless.
"""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
import scipy
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from fedkin.core import Key
from fedkin.core.releases import ColumnLayout
from fedkin.data.dataset import Rows
from fedkin.data.splits.holdout import linked

NO_CLASS = -1
"""In place of a class, for an example that is only there to show how close examples usually lie."""

NEIGHBOUR = 5
"""A set is compared with its fifth nearest outsider, so that a few stray copies do not hide it."""
FEW = 6
"""A larger set needs `CLEAR`, since a kind of example also lies somewhat apart from the rest."""
CLEAR = 0.5
MOST_OF_A_CLASS, MOST_OF_A_SITE = 2 / 3, 1 / 8
FEWEST_COMPARED, BLOCK = 8, 2000
TEXTURE_SIDE = 32

RUN, MARKS, LEAST_SHARED = 4, 128, 0.08
"""Windows are compared by some of their runs of values, of which two must have this share alike."""
TURNS = 100 * np.pi  # no ratio of whole numbers then lies where rounding could go either way
VALUES_AT_ONCE = 1 << 22
MIXER = np.uint64(0x9E3779B97F4A7C15)


def equal_rows(values: NDArray[np.floating], columns: Sequence[ColumnLayout]) -> Rows:
    """Puts equal rows together, unless rows with such columns would often be equal by chance.

    Args:
        columns: A table's, since a category has several values. Without any, each value is one.
    """
    count = len(values)
    rows, chance = np.zeros(count, dtype=np.int64), 1.0
    for codes in _codes_by_column(values, columns):
        chance *= _pairs(codes) / max(1, count * (count - 1))
        rows = np.unique(rows * count + codes, return_inverse=True)[1]
    by_chance = chance * count * (count - 1)
    is_copied = by_chance <= count and _pairs(rows) > 3 * by_chance + 6 * by_chance**0.5
    is_small = np.bincount(rows)[rows] <= max(FEW, MOST_OF_A_SITE * count)
    return np.where(is_copied & is_small, rows, count + np.arange(count))


def chance_of_equal_rows(values: NDArray[np.floating], columns: Sequence[ColumnLayout]) -> float:
    """That of two unrelated rows. Each column counts one equal pair more, since few rows may show
    none."""
    pairs = len(values) * (len(values) - 1)
    each = _codes_by_column(values, columns)
    return float(np.prod([(_pairs(codes) + 1) / (pairs + 1) for codes in each]))


def near_copies(points: Tensor, classes: Rows, ratio: float, may_be_large: bool) -> Rows:
    """Puts sets of any size together that lie far closer to each other than to the rest.

    They are the largest clusters of single linkage whose longest link is within ``ratio`` of their
    distance from outsiders. A cluster that is most of a class is an easy class, and no such set.

    Args:
        may_be_large: Whether a set of one class may be a large part of the site, as one patient's
            images can. Among rows of numbers, that would be a kind of example.
    """
    sets = np.arange(len(points))
    totals = np.bincount(classes[classes != NO_CLASS])
    small = max(FEW, MOST_OF_A_SITE * totals.sum())

    def may_be_a_set(members: Rows) -> bool:
        own, counts = np.unique(classes[members], return_counts=True)
        own, counts = own[own != NO_CLASS], counts[own != NO_CLASS]
        if len(totals) > 1 and (counts > np.maximum(1, MOST_OF_A_CLASS * totals[own])).any():
            return False
        return counts.sum() <= small or (may_be_large and len(totals) > 1 and len(own) == 1)

    for block in blocks(points):
        own = classes[block]
        for members, link, reach in _clusters(_distances(points[block])):
            needed = link / (ratio if len(members) <= FEW else min(ratio, CLEAR))
            nth = min(NEIGHBOUR - 1, (len(block) - len(members)) // 4)
            if np.partition(reach, nth)[nth] <= needed or not may_be_a_set(block[members]):
                continue
            # In a small and easy class, the fifth neighbour is of another class.
            kin = reach[np.isin(own, own[members]) & (own != NO_CLASS) & np.isfinite(reach)]
            if not len(kin) or np.median(kin) > needed:
                sets[block[members]] = block[members[0]]
    return sets


def texture(images: Tensor) -> Tensor:
    """Returns each image's fine marks at unit length, which another exposure leaves as they are."""

    def smooth(maps: Tensor, reach: int) -> Tensor:
        return functional.avg_pool2d(maps, 2 * reach + 1, 1, reach, count_include_pad=False)

    size = [min(side, TEXTURE_SIDE) for side in images.shape[2:]]
    grey = functional.adaptive_avg_pool2d(images.float().mean(1, keepdim=True), (size[0], size[1]))
    grey = functional.pad(grey, (0, max(0, 7 - size[1]), 0, max(0, 7 - size[0])), "replicate")
    marks = grey - smooth(grey, 2)
    usual = marks.square().mean((2, 3), keepdim=True).sqrt()
    contrast = smooth(marks.square(), 3).sqrt() + usual / 10
    return functional.normalize((marks / contrast.clamp(min=1e-12)).flatten(1))


def blocks(points: Tensor) -> Iterator[Rows]:
    """Halves the points along random lines until few remain, so that the work grows linearly."""
    rng, waiting = Key("blocks").generator(), [np.arange(len(points))]
    while waiting:
        rows = waiting.pop()
        if len(rows) > BLOCK:
            first, second = points[rng.choice(rows, 2, replace=False)]
            order = (points[rows] @ (first - second)).argsort(stable=True).numpy()
            waiting += np.array_split(rows[order], 2)
        elif len(rows) >= FEWEST_COMPARED:
            yield rows


def _distances(points: Tensor) -> NDArray[np.float64]:
    points = points.double() - points.double().mean(0)
    return torch.cdist(points, points).numpy()


def _clusters(apart: NDArray[np.float64]) -> Iterator[tuple[Rows, float, NDArray[np.float64]]]:
    """Yields each cluster after its parts, with its longest link and each outsider's distance."""
    count = len(apart)
    tree = scipy.cluster.hierarchy.linkage(apart[np.triu_indices(count, 1)], "single")
    members = {at: np.array([at]) for at in range(count)}
    reach = dict(enumerate(apart))
    for at, (first, second, link, _) in enumerate(tree[:-1].tolist(), count):
        parts = int(first), int(second)
        members[at] = np.concatenate([members.pop(part) for part in parts])
        reach[at] = np.minimum(*(reach.pop(part) for part in parts))
        reach[at][members[at]] = np.inf
        yield members[at], link, reach[at]


def overlapping(values: NDArray[np.floating], classes: Rows) -> Rows:
    """Puts windows of one class together that hold the same stretch of values at different places.

    Args:
        values: Each window, flattened in any order of channels and time: [windows, values].
    """
    count, width = values.shape
    alone = np.arange(count)
    if width < 4 * RUN or count < 2:
        return alone
    windows, places, marks = _marks(values)
    order = np.lexsort((places, marks))
    windows, places, marks = windows[order], places[order], marks[order]
    is_pair = (marks[1:] == marks[:-1]) & (places[1:] != places[:-1])
    pairs = np.stack([windows[1:], windows[:-1], np.diff(places)], 1)[is_pair]
    pairs, shared = np.unique(pairs, axis=0, return_counts=True)
    first, second, _ = pairs.T
    least = np.maximum(3, LEAST_SHARED * np.bincount(windows, minlength=count)[first])
    is_linked = (shared >= least) & (classes[first] == classes[second])
    ends = first[is_linked], second[is_linked]
    edges = scipy.sparse.coo_array((np.ones(len(ends[0])), ends), shape=(count, count))
    return scipy.sparse.csgraph.connected_components(edges, directed=False)[1].astype(np.int64)


def overlapping_signals(windows: Tensor, classes: Rows) -> Rows:
    """Does what `overlapping` does, also for windows that were each scaled or centred."""
    readings = windows.flatten(1).numpy(), _turns(windows)
    return joined(len(windows), *(overlapping(values, classes) for values in readings))


def mostly_the_same(windows: Tensor) -> Rows:
    """Puts each window with any earlier one that holds over half of it, and is with none itself.

    So the sets make no chains, and each has at least half a window that no other set's first has.
    """
    sets, holders = np.arange(len(windows)), dict[int, int]()
    if not len(windows):
        return sets
    rows, _, marks = _marks(_turns(windows))
    for row, own in enumerate(np.split(marks, np.searchsorted(rows, sets[1:]))):
        distinct = set(own.tolist())
        shared = Counter(holders[mark] for mark in distinct if mark in holders).most_common(1)
        if shared and shared[0][1] > len(distinct) / 2:
            sets[row] = shared[0][0]
        else:
            holders |= dict.fromkeys(distinct, row)
    return sets


def _turns(windows: Tensor) -> NDArray[np.floating]:
    """Returns each step's share of two in a row, which no scaling of a window changes.

    They are rounded, so that `overlapping` finds them equal: [windows, values].
    """
    steps = windows.diff()
    both = steps[..., 1:].abs() + steps[..., :-1].abs()
    shares = steps[..., 1:] / both.clamp(min=1e-30)
    return (TURNS * shares).round().flatten(1).numpy() + 0.0  # never -0.0


def _marks(values: NDArray[np.floating]) -> tuple[Rows, Rows, NDArray[np.uint64]]:
    """Returns the window, the place and the hash of some runs. Their hashes alone choose them."""
    count, width = values.shape
    every, found = np.uint64(max(1, width // MARKS)), []
    for rows in np.array_split(np.arange(count), 1 + count * width // VALUES_AT_ONCE):
        words = np.ascontiguousarray(values[rows], np.float32).view(np.uint32).astype(np.uint64)
        runs = [words[:, at : width - RUN + 1 + at] for at in range(RUN)]
        hashes, is_varied = np.zeros_like(runs[0]), np.ones(runs[0].shape, dtype=bool)
        for at, run in enumerate(runs):
            hashes = (hashes ^ (hashes >> np.uint64(29)) ^ run) * MIXER
            for earlier in runs[:at]:  # flat stretches and rows of flags are alike anyway
                is_varied &= run != earlier
        window, place = np.nonzero(is_varied & ((hashes >> np.uint64(40)) % every == 0))
        found.append((rows[window], place, hashes[window, place]))
    windows, places, marks = map(np.concatenate, zip(*found, strict=True))
    return windows, places, marks


def joined(count: int, *numberings: Rows | None) -> Rows:
    """Returns `linked`, or numbers that are all different."""
    units = linked(*numberings)
    return np.arange(count) if units is None else units


def _codes_by_column(
    values: NDArray[np.floating], columns: Sequence[ColumnLayout]
) -> Iterator[Rows]:
    spans = [each.span for each in columns] or [slice(at, at + 1) for at in range(len(values.T))]
    return (_numbered(values[:, span]) for span in spans)


def _numbered(values: NDArray[np.floating]) -> Rows:
    rows = np.ascontiguousarray(values + 0.0)  # never -0.0
    return np.unique(rows.view(f"V{rows[0].nbytes}")[:, 0], return_inverse=True)[1]


def _pairs(codes: Rows) -> float:
    """Counts the ordered pairs of examples with equal codes."""
    sizes = np.bincount(codes).astype(float)
    return float(sizes @ (sizes - 1))
