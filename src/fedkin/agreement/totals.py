"""A column's counts and moments as whole numbers, which a secure sum adds without rounding."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import NamedTuple

LIMB = 200  # bits; with room for 2^39 sites in an integer of a secure sum
FRACTION = 2200  # bits; every float64, and every square of one, is a multiple of 2^-2148
LIMBS = 22
LOG_STEPS = 16
"""To the factor 2, in the logarithm of a site's magnitude."""


class Moments(NamedTuple):
    """Some values of one column, in summary."""

    size: int
    mean: float
    variance: float

    @property
    def magnitude(self) -> float:
        """The root mean square."""
        return math.hypot(self.mean, math.sqrt(self.variance))


@dataclass(frozen=True)
class ColumnTotals:
    """What one site has in one column, or what several have together."""

    filled: int = 0
    """The rows with a value."""
    moments: Moments | None = None
    wild: int = 0
    """The sites that have wild values in it."""
    sized: int = 0
    log_magnitude: int = 0
    """Over ``sized`` values, the sum of the logarithm of their site's magnitude."""
    beyond: int = 0
    """The rows whose category is too rare for any site to have named it."""
    counts: Sequence[int] = field(default_factory=tuple)
    """Those of the named categories."""

    def as_integers(self, is_number: bool) -> list[int]:
        if not is_number:
            return [self.filled, self.beyond, *self.counts]
        size, mean, variance = self.moments or (0, 0.0, 0.0)
        powers = size * Fraction(mean), size * (Fraction(variance) + Fraction(mean) ** 2)
        counts = self.filled, self.wild, self.sized, self.log_magnitude, size
        return [*counts, *(limb for each in powers for limb in _limbs(each))]

    @classmethod
    def from_integers(cls, integers: Sequence[int], is_number: bool) -> "ColumnTotals":
        if not is_number:
            return cls(filled=integers[0], beyond=integers[1], counts=integers[2:])
        filled, wild, sized, log_magnitude, size = integers[:5]
        total, squares = _joined(integers[5 : 5 + LIMBS]), _joined(integers[5 + LIMBS :])
        moments = None
        if size > 0:
            variance = min(max(squares / size - (total / size) ** 2, Fraction(0)), Fraction(1e308))
            moments = Moments(size, float(total / size), float(variance))
        return cls(filled, moments, wild, sized, log_magnitude)

    @staticmethod
    def length(categories: int | None) -> int:
        """That of `as_integers`, for a column of so many categories or of numbers."""
        return 5 + 2 * LIMBS if categories is None else 2 + categories

    @property
    def usual_magnitude(self) -> float:
        """The geometric mean of the sites', which one wild site hardly moves."""
        return 2 ** (self.log_magnitude / self.sized / LOG_STEPS) if self.sized else 0.0


def _limbs(number: Fraction) -> Iterable[int]:
    whole, sign = abs(int(number * 2**FRACTION)), 1 if number >= 0 else -1
    return (sign * ((whole >> LIMB * at) & (2**LIMB - 1)) for at in range(LIMBS))


def _joined(limbs: Sequence[int]) -> Fraction:
    return Fraction(sum(limb << LIMB * at for at, limb in enumerate(limbs)), 2**FRACTION)
