"""Scoring heat maps against masks, from counts whose size does not grow with the images."""

import numpy as np
from numpy.typing import NDArray

from fedkin.core.state import Values

DROPPED = 11
"""The last bits of a float32, which leaves bins of a four-thousandth of their values at most."""
SIGN = 1 << 31


class PixelCounts:
    """Counts the unmarked and the marked pixels by their value in a map, on any scale."""

    def __init__(self) -> None:
        self.images = 0
        self._counts = np.zeros((1 << 32 - DROPPED, 2), dtype=np.int64)

    def add(self, heat: NDArray[np.floating], is_marked: NDArray[np.bool_]) -> None:
        self.images += 1
        np.add.at(self._counts.reshape(-1), (2 * _bins(heat) + is_marked).ravel(), 1)

    def scores(self, cut: float | None) -> Values:
        """Returns percentages over all the pixels together, which are None if none is marked.

        Args:
            cut: From which value the map marks a pixel. Without one, Dice is at the best cut.
        """
        bins = np.flatnonzero(self._counts.any(1))[::-1]
        marked = self._counts[bins, 1]
        found, called, total = marked.cumsum(), self._counts[bins].sum(1).cumsum(), marked.sum()
        scores = dict.fromkeys(("pixel_average_precision", "pixel_chance", "dice"))
        if total:
            dice = np.append(0, 2 * found / (called + total))
            above = dice.argmax() if cut is None else (bins >= _bins(np.array([cut]))).sum()
            shares = (marked @ (found / called)) / total, total / called[-1], dice[above]
            scores = {name: 100 * float(own) for name, own in zip(scores, shares, strict=True)}
        return scores | {"dice_cut": cut, "masks": self.images}


def _bins(values: NDArray[np.floating]) -> NDArray[np.integer]:
    """Numbers them in order. Floats are ordered as their bits are, and negative ones in reverse."""
    bits = (values.astype(np.float32) + 0).view(np.uint32)  # the sum turns -0 into 0
    return np.where(bits < SIGN, bits + SIGN, ~bits) >> DROPPED
