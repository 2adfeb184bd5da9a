"""A noisy survey of the columns: which words are common, and where the numbers lie.

The first exchange counts each cell once: in a grid of powers of 4, in its word's bucket, or as
empty. Later ones cut up the stretches that stood out from the noise, until each column's spread
can be seen. So no unit has to be known, and nothing is learnt of a value that few records have.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy.special import ndtri

from fedkin.core import Inputs
from fedkin.methods.sums.dp_tables.records import BUCKETS, Budget, Cells, Records, at_most, noised
from fedkin.tasks.base import Array

POWERS = 2.0 ** (np.arange(-100, 101, 2) - 1 / 16)
"""They lie just below the powers of 4, so that no round number is on an edge."""
GRID = np.concatenate([-POWERS[::-1], POWERS])
ZERO, NEXT_TO_0 = len(POWERS), 64 * POWERS[0]
CUTS = 96
FALSE_ALARMS = 0.03
"""The chance that noise alone stands out somewhere in one column."""
RESOLUTION = 1 / 70
"""The noise on a share that the survey aims at."""
LEAST_SHARE = 1 / 500
MOST_FOR_CENSUS, MOST_FOR_ZOOMS = 140, (60, 30, 12, 12, 12)
"""The most portions of each exchange. It takes a third of them even if less would reach that aim,
since a large table can then also tell its rare words."""
MOST_CLOSE_UPS, FOR_A_CLOSE_UP = 12, 8
"""Further exchanges and their portions, for a target whose spread is tiny beside its size."""
TARGET_WEIGHT = 2.0
"""Nothing can be fitted without the target's scale, so its counts get less noise."""


def surveyed(method: Any, own: Records) -> Cells:
    """Returns the common columns, and as a last one the target if it is a number or a time."""
    target, count = np.full(len(own.shares), np.nan), len(method.common.columns)
    if not own.task.names_classes:
        target = own.targets.reshape(len(target), -1)[:, 0]
    codes = np.pad(own.cells.buckets[:, :count], ((0, 0), (0, 1)), constant_values=-1)
    return Cells.of(np.column_stack([own.cells.numbers[:, :count], target]), codes)


@noised(2**0.5, survey=lambda method: (len(method.common.columns) + 1, len(GRID) + BUCKETS + 2))
def census(method: Any, own: Records, weights: Array) -> Array:
    """Releases each column's shares of the grid's stretches, of the buckets, and of empty cells."""
    cells = surveyed(method, own)
    size = len(GRID) + BUCKETS + 2
    others = np.where(cells.buckets < 0, size - 1, len(GRID) + 1 + cells.buckets)
    places = np.where(np.isnan(cells.numbers), others, GRID.searchsorted(cells.numbers))
    return _shares(places, own.shares, size, weights)


@noised(2**0.5, zoom=lambda method: (len(method.common.columns) + 1, CUTS + 2))
def zoom(method: Any, own: Records, weights: Array, cuts: Array) -> Array:
    """Releases each column's shares between its cuts, and of cells that hold no number."""
    numbers = surveyed(method, own).numbers
    # A search in unsorted cuts would start from where the row before had ended.
    cuts = np.sort(cuts, 1)
    places = np.column_stack(list(map(np.searchsorted, cuts, numbers.T)))
    return _shares(np.where(np.isnan(numbers), CUTS + 1, places), own.shares, CUTS + 2, weights)


def _shares(places: Array, shares: Array, size: int, weights: Array) -> Array:
    """A record adds its column's weight in one place of each column, which is a unit vector."""
    counts = np.array([np.bincount(column, shares, size) for column in places.T])
    return counts * at_most(np.abs(weights), 1)[:, None]


@dataclass
class Column:
    """This is what the noisy counts say of one column. Its numbers lie evenly in some stretches."""

    lows: Array = field(default_factory=lambda: np.zeros(0))
    highs: Array = field(default_factory=lambda: np.zeros(0))
    masses: Array = field(default_factory=lambda: np.zeros(0))
    """The share of all records in each stretch."""
    words: dict[int, float] = field(default_factory=dict)
    """The share in each bucket that stood out, from the largest down."""
    others: float = 0.0
    """The share of empty cells, if it stood out."""
    noise: float = 0.0
    lowest: float = 0.0
    """Where the first stretch of the census began that stood out, if below 0."""

    @classmethod
    def counted(cls, counts: Array, noise: float) -> "Column":
        """Reads one row of the `census`."""
        numbers, words, empty = np.split(counts, [len(GRID) + 1, -1])
        is_sure = numbers > _bar(noise, len(counts))
        likely = [ZERO, int(GRID.searchsorted(1))]  # flags are written as 0 and 1
        is_sure[likely] = numbers[likely] > max(2.5 * noise, LEAST_SHARE)
        column = cls(others=float(empty[0]) if empty[0] > max(2.5 * noise, LEAST_SHARE) else 0.0)
        column.keep(GRID, numbers, is_sure, noise)
        column.lowest = float(GRID[is_sure[1:]].min(initial=0))
        buckets = np.argsort(-words)[: np.count_nonzero(words > _bar(noise, len(counts)))]
        column.words = {int(bucket): float(words[bucket]) for bucket in buckets}
        return column

    @property
    def varies(self) -> bool:
        """False if no number but 0 was found."""
        return len(self.masses) > 0 and self.highs[-1] - self.lows[0] > NEXT_TO_0

    @property
    def is_blurred(self) -> bool:
        """Whether most numbers lie in so few stretches that their spread cannot be told."""
        low, high = self.quantiles(np.array([0.1, 0.9]))
        widest = (self.highs - self.lows)[self.masses > self.masses.sum() / 5].max(initial=0)
        return bool(high - low < 3 * widest and widest > NEXT_TO_0)

    @property
    def is_remote(self) -> bool:
        """Whether all numbers lie in one narrow range far from 0, which float64 can still cut."""
        width, size = self.highs[-1] - self.lows[0], abs(self.lows[0])
        return bool(1e-14 * size < width < 1e-2 * size)

    def keep(self, cuts: Array, counts: Array, is_sure: Array, noise: float) -> None:
        """Keeps the stretches that are sure, and runs of likely ones beside them."""
        counts, is_kept = counts[1 : len(cuts)], is_sure[1 : len(cuts)].copy()
        is_likely = counts > max(noise, LEAST_SHARE / 4)
        for _ in range(8):
            is_kept |= is_likely & (np.convolve(is_kept, [1, 0, 1])[1:-1] > 0)
        if is_kept.any():
            self.lows, self.highs = cuts[:-1][is_kept], cuts[1:][is_kept]
            self.masses, self.noise = counts[is_kept], noise

    def cuts(self, noise: float) -> Array:
        """Cuts each stretch into parts that should stand out from such noise."""
        part = max(4 * noise, self.masses.sum() / 32)
        beyond = self.highs - self.lows
        cuts = [self.lows[:1] - beyond[0], self.highs[-1:] + beyond[-1]]
        for low, high, mass in zip(self.lows, self.highs, self.masses, strict=True):
            parts = 1 if high == -low == POWERS[0] else max(1, round(mass / part))
            cuts.append(np.linspace(low, high, parts + 1))
        distinct = np.unique(np.concatenate(cuts))
        return distinct[np.unique(np.linspace(0, len(distinct) - 1, CUTS).round().astype(int))]

    def zoomed(self, cuts: Array, counts: Array, noise: float) -> None:
        """Reads one row of a `zoom`."""
        self.keep(cuts, counts, counts > _bar(noise, len(cuts)), noise)
        if not self.words and counts[-1] > max(2.5 * noise, LEAST_SHARE):
            self.others = float(counts[-1])

    def quantiles(self, shares: Array) -> Array:
        ends = self.masses.cumsum() / self.masses.sum()
        below = np.column_stack([np.append(0, ends[:-1]), ends]).ravel()
        return np.interp(shares, below, np.column_stack([self.lows, self.highs]).ravel())

    def spread(self) -> tuple[float, float, float, float]:
        """Returns the range to clip the numbers to, and their mean and deviation within it."""
        tail = np.clip(2 * self.noise / self.masses.sum(), 0.02, 0.2)
        low, high = self.quantiles(np.array([tail, 1 - tail]))
        # A rare flag is all tail.
        reach = (high - low) / 2 if high - low > NEXT_TO_0 else np.inf
        low, high = max(low - reach, self.lows[0]), min(high + reach, self.highs[-1])
        values = self.quantiles(np.linspace(0, 1, 402)[1:-1]).clip(low, high)
        return low, high, values.mean(), values.std()

    def as_json(self) -> dict[str, Any]:
        """Returns its stretches, with which a site compares its own numbers."""
        names = "lows", "highs", "masses", "noise"
        return {name: np.asarray(getattr(self, name)).tolist() for name in names}

    def edges(self, bins: int) -> Array:
        """Returns edges for so many bins of about one size, of which none cuts a stretch."""
        edges, below = (self.highs[:-1] + self.lows[1:]) / 2, np.append(0, self.masses.cumsum())
        while len(edges) >= bins:
            least = int((below[2:] - below[:-2]).argmin())
            edges, below = np.delete(edges, least), np.delete(below, least + 1)
        # In a site's float32 features, an edge right beside 0 would be the same as 0.
        apart = self.spread()[3] / 1000
        return np.unique(np.where(np.abs(edges) < apart, np.sign(edges) * apart, edges))


def declared(inputs: Inputs) -> list[Column | None]:
    """Returns what a schema says of each common column. Its words count as equally common."""
    assert inputs.common
    found: dict[str, Column] = {}
    for column in inputs.columns:
        told = inputs.common.schema.get(column.key, {})
        if told.get("low") is not None:
            margin = (told["high"] - told["low"]) / 1000  # the ends belong to the range
            low, high = np.array([[told["low"] - margin], [told["high"] + margin]])
            found[column.key] = Column(low, high, np.ones(1))
        elif told and (buckets := Cells.of_categories(column).buckets).min() >= 0:
            found[column.key] = Column(words=dict.fromkeys(buckets.tolist(), 1 / len(buckets)))
    return [found.get(key) for key in inputs.common.columns]


def survey(budget: Budget, known: list[Column | None], has_target: bool) -> list[Column]:
    """Returns each common column, and last the target. Those ``known`` need no census."""
    columns = [column or Column() for column in [*known, None]]
    weights = np.array([*(column is None for column in known), TARGET_WEIGHT * has_target])
    if weights.any():
        for at, counts, noise in _asked(budget, census, weights, MOST_FOR_CENSUS):
            columns[at] = Column.counted(counts, noise)

    is_asked = np.array([column.varies for column in columns])
    for number, most in enumerate(MOST_FOR_ZOOMS):
        weights = is_asked * np.append(np.ones(len(known)), TARGET_WEIGHT)
        if not weights.any():
            break
        length, asked = float(np.linalg.norm(weights)), np.flatnonzero(weights).tolist()
        expected = length * budget.noise(zoom, _portions(budget, length, most))
        cuts = {at: columns[at].cuts(expected / weights[at]) for at in asked}
        sent = np.full((len(columns), CUTS), np.inf)
        for at, own in cuts.items():
            sent[at, : len(own)] = own
        for at, counts, noise in _asked(budget, zoom, weights, most, cuts=np.nan_to_num(sent)):
            columns[at].zoomed(cuts[at], counts, noise)
            is_cheap = number == 0 and noise < 1.2 * RESOLUTION
            is_asked[at] = columns[at].varies and (is_cheap or columns[at].is_blurred)
    if is_asked[-1]:
        _close_in(budget, columns)
    return columns


def _close_in(budget: Budget, columns: list[Column]) -> None:
    """Goes on cutting up the target's stretches, finely for as long as one part stands out."""
    target, weights, noise = columns[-1], np.eye(len(columns))[-1], 0.0
    for _ in range(MOST_CLOSE_UPS):
        if not (target.is_remote and target.is_blurred):
            break
        before, cuts = target.masses, target.cuts(noise)
        sent = np.zeros((len(columns), CUTS))
        sent[-1] = np.pad(cuts, (0, CUTS - len(cuts)), constant_values=np.finfo(float).max)
        [(_, counts, noise)] = _asked(budget, zoom, weights, FOR_A_CLOSE_UP, cuts=sent)
        target.zoomed(cuts, counts, noise)
        noise *= target.masses is before


def _asked(
    budget: Budget, function: Any, weights: Array, most: int, **payload: Array
) -> list[tuple[int, Array, float]]:
    """Returns each column that has a weight, with its shares and their noise."""
    length = float(np.linalg.norm(weights))
    portions, unit = _portions(budget, length, most), weights / length
    counts, noise = budget.mean(function, portions, weights=unit, **payload)
    return [(int(at), counts[at] / unit[at], noise / unit[at]) for at in np.flatnonzero(weights)]


def _portions(budget: Budget, length: float, most: int) -> int:
    return max(budget.portions_for(zoom, RESOLUTION / length, most), most // 3)


def _bar(noise: float, places: int) -> float:
    """Returns the share that noise alone seldom reaches in any of so many places."""
    return max(-float(ndtri(FALSE_ALARMS / places)) * noise, LEAST_SHARE)
