"""Whether a site's numbers are the other sites' in another unit, or in other codes.

Sites may differ a lot: a ward for newborns has ages a twentieth of the others'. But another unit
keeps the shape of a distribution, and so moves all its quantiles by about one factor.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedkin.tasks.base import Array

LEVELS = np.array([0.1, 0.5, 0.9])
LEAST_VALUES = 10
KNOWN, CLEAR = 5, 8
"""The records that show where values lie, and how they spread, in deviations of the noise."""
FACTOR, FACTOR_OF_A_TARGET = 15, 8
"""What every quantile must differ by, where the values overlap."""
EVENNESS = 0.6
"""The logarithm of the least of those factors, over that of the greatest."""
FEW = 4
"""Whole numbers under this are usually counts, which have no unit."""
APART, GAP = 1.1, 5
"""Values lie apart if their deciles do by this factor, and far apart by so many widths."""
SPREADS = ((5.5, 4), (8, 6))
"""Of values that lie apart: a factor, and the most that their last decile may then be over their
first. Children's ages spread further."""
SMALL_FACTORS, SPREAD_OF_SMALL = (2.205, 2.54), 2.3
"""Sites often differ by a smaller factor, so only those of pounds and inches count, above 1."""
WIDER, SAME_SHAPE = 1.4, 1.9
REMOTE, REMOTE_SHARE = 50, 0.4
"""A site is in a camp with another unit if this share of all values is that many times off."""
OUTNUMBERED = 3
"""If the others have this many remote values to each in the site's range, those may be noise."""


@dataclass(frozen=True)
class Magnitudes:
    """These are the absolute values of one column, each with the records that it stands for."""

    values: Array
    counts: Array
    noise: float = 0.0
    """The deviation of a count."""

    @classmethod
    def of(cls, numbers: Array) -> "Magnitudes":
        return cls(*np.unique(np.abs(numbers), return_counts=True))

    @cached_property
    def zeros(self) -> float:
        return float(self.counts[self.values == 0].sum())

    @cached_property
    def size(self) -> float:
        """The records that are not 0."""
        return float(self.counts.sum()) - self.zeros

    @cached_property
    def quantiles(self) -> Array:
        """Those at `LEVELS` of the values that are not 0, which is the same in most units."""
        order = np.argsort(self.values)
        order = order[self.values[order] > 0]
        return self.values[order][self.counts[order].cumsum().searchsorted(LEVELS * self.size)]

    @property
    def width(self) -> float:
        """That between the deciles. Noise blurs a long tail, so then the shorter side counts."""
        sides = np.diff(self.quantiles)
        return float(2 * sides.min() if self.noise else sides.sum())


def is_lone_unit(own: Magnitudes, others: Magnitudes, is_target: bool) -> bool:
    """Tells whether the site's values are some multiple of all the others'."""
    if not _can_be_compared(own, others):
        return False
    small, large = sorted((own, others), key=lambda each: each.quantiles[1])
    factors = large.quantiles / small.quantiles
    factor, blur = factors[1], 1 + KNOWN * others.noise / others.size
    are_counts = not (own.values % 1).any() and small.quantiles[1] < FEW
    if are_counts and factor < REMOTE:
        return False
    if factors.min() >= blur * (FACTOR_OF_A_TARGET if is_target else FACTOR):
        return bool(np.log(factors.min()) >= EVENNESS * np.log(factors.max()))

    top, bottom = small.quantiles[-1], large.quantiles[0]
    if len(own.values) < 5 or others.size < CLEAR * others.noise or bottom < APART * top:
        return False
    if factor > 2 and bottom - top > GAP * (small.width + large.width):  # as kelvins are
        return True
    spread = max(each.quantiles[-1] / each.quantiles[0] for each in (own, others))
    is_usual = small.quantiles[1] > 1 and any(abs(factor / f - 1) < 0.1 for f in SMALL_FACTORS)
    is_narrow = any(factor > least and spread < most for least, most in SPREADS)
    # A site that is merely shifted keeps its width. A unit with another zero may stretch it more.
    is_stretched = large.width > max(WIDER, factor / SAME_SHAPE) * small.width
    is_usual &= spread < SPREAD_OF_SMALL and large.width <= factor * SAME_SHAPE * small.width
    return bool(is_stretched and (is_narrow or is_usual))


def camp_grade(own: Magnitudes, others: Magnitudes) -> int:
    """Returns 1 if much of the column is of quite another size, 2 if also little is near, or 0.

    Noise can move an outer decile of the others' into the site's own range. `is_lone_unit` then
    misses a site that is alone, and grade 2 still tells it from the sound ones.
    """
    if not _can_be_compared(own, others):
        return 0
    low, _, high = own.quantiles
    sides = (others.values > 0) & (others.values < low / REMOTE), others.values > high * REMOTE
    remote = max(others.counts[side].sum() for side in sides)
    near = others.counts[(low <= others.values) & (others.values <= high)].sum()
    if remote > max(others.size / 2, OUTNUMBERED * near):
        return 2
    return int(remote > REMOTE_SHARE * (own.size + others.size))


def has_other_codes(numbers: Array, others: Magnitudes) -> bool:
    """Tells whether the site writes a flag as 1 and 2, or -1 and 1, and the others as 0 and 1.

    The other way round counts too.
    """
    codes, counts = np.unique(numbers, return_counts=True)
    whole = others.size + others.zeros
    if len(codes) != 2 or counts.min() < LEAST_VALUES or others.size < 2 * LEAST_VALUES:
        return False
    low, _, high = others.quantiles
    if codes.tolist() in ([1, 2], [-1, 1]):
        return bool(others.zeros > whole / 10 and 0.9 < low <= high < 1.5)
    is_clear = whole * counts[0] / len(numbers) > CLEAR * others.noise
    return bool(codes.tolist() == [0, 1] and not others.zeros and is_clear and _is_1_or_2(others))


def _is_1_or_2(others: Magnitudes) -> bool:
    low, _, high = others.quantiles
    return bool(0.7 < low < 1.5 < high < 2.8)


def _can_be_compared(own: Magnitudes, others: Magnitudes) -> bool:
    """A column that has one value at a site describes that site, and a flag has no unit."""
    varies = own.counts.sum() - own.counts.max(initial=0) >= LEAST_VALUES / 2
    is_known = min(own.size, others.size) >= LEAST_VALUES and others.size > KNOWN * others.noise
    return bool(varies and is_known and own.values.tolist() != [0, 1])
