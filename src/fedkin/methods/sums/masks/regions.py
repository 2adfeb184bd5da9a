"""What a model holds of masks: it marks a region, and corrects the logits by what that shows."""

import copy
import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import (
    adaptive_avg_pool2d,
    avg_pool2d,
    conv_transpose2d,
    normalize,
    pad,
    unfold,
)

from fedkin.methods.sums.heads.base import with_one
from fedkin.models.patches import PatchHead, Span

CELLS = 4
"""Along a patch's side. A map has a value for each."""
MARGIN = 2
"""A patch also predicts this many cells beyond each edge, so four patches judge every cell."""
WINDOW = CELLS + 2 * MARGIN
PEAK = 0.02
"""The share of the cells whose mean is a map's peak."""
LEAST_WEIGHT = 1e-4
"""That of an unmarked patch, so that an image without a region is described by all its patches."""
RULED_OUT = 1e9


class Regions(PatchHead):
    """Gives each cell's probability of being marked, and corrects the logits of a site's classes.

    Before it is fitted, it has no map and leaves the logits as they are.
    """

    windows: Tensor
    """The ridge head, from a patch and a 1 to the cells of its window."""
    cut: Tensor
    slope: Tensor
    """A score at the cut has probability 0.5, and its log odds rise at this slope."""
    correction: Tensor
    """From `described` and a 1 to the classes."""
    kept: Tensor
    is_own: Tensor
    """See `corrected` for both."""

    def __init__(self, spans: Sequence[Span], width: int, classes: int) -> None:
        super().__init__()
        self.spans = spans
        self.register_buffer("windows", torch.zeros(width + 1, WINDOW**2))
        self.register_buffer("cut", torch.zeros(()))
        self.register_buffer("slope", torch.zeros(()))
        self.register_buffer("correction", torch.zeros(width + 2, classes))
        self.register_buffer("kept", torch.ones(()))
        self.register_buffer("is_own", torch.zeros(classes))

    @property
    def has_map(self) -> bool:
        return bool(self.slope > 0)

    def map(self, grid: Tensor) -> Tensor:
        scores = scores_of(unit_rows(grid), self.windows[None])[:, 0]
        return (self.slope * (scores - self.cut)).sigmoid()

    def outputs(self, grid: Tensor, outputs: Tensor) -> Tensor:
        rows = unit_rows(grid)
        shown = described(rows, scores_of(rows, self.windows[None]))[:, 0]
        return corrected(outputs, with_one(shown) @ self.correction, self.kept, self.is_own)

    def with_classes(self, classes: int) -> "Regions":
        """Returns a copy with room for a late site's new classes."""
        wider, added = copy.deepcopy(self), (0, classes - len(self.is_own))
        wider.correction, wider.is_own = pad(self.correction, added), pad(self.is_own, added)
        return wider


def unit_rows(grid: Tensor) -> Tensor:
    """Returns each patch at unit length, and a 1: [images, rows, columns, width + 1]."""
    return with_one(normalize(grid, dim=3))


def cells_of(masks: Tensor, grid: Sequence[int]) -> Tensor:
    """Returns each cell's marked share, given each pixel's: [images, rows, columns]."""
    return adaptive_avg_pool2d(masks, (CELLS * grid[0], CELLS * grid[1]))


def windows_of(cells: Tensor) -> Tensor:
    """Returns the cells around each patch, which are its targets: [images, patches, window]."""
    return unfold(pad(cells[:, None], (MARGIN,) * 4, "replicate"), WINDOW, stride=CELLS).mT


def scores_of(rows: Tensor, heads: Tensor) -> Tensor:
    """Returns what each of some ridge heads makes of each cell: [images, heads, rows, columns].

    That is the mean over the windows that hold the cell, each weighted by a bell around its patch.
    """
    distances = (torch.arange(WINDOW).to(rows) - (WINDOW - 1) / 2) / (CELLS / 2)
    bell = (-(distances[:, None].square() + distances.square()) / 2).exp()
    kernels = heads.transpose(0, 1).unflatten(2, (WINDOW, WINDOW)) * bell
    maps = rows.permute(0, 3, 1, 2)
    total = conv_transpose2d(maps, kernels, stride=CELLS, padding=MARGIN)
    return total / conv_transpose2d(maps[:, -1:], bell[None, None], stride=CELLS, padding=MARGIN)


def described(rows: Tensor, scores: Tensor) -> Tensor:
    """Returns each region's mean patch, and last its map's peak: [images, heads, width + 1]."""
    weights = avg_pool2d(scores, CELLS).flatten(2).clamp(0, 1).square() + LEAST_WEIGHT
    means = weights / weights.sum(2, keepdim=True) @ rows.flatten(1, 2)[..., :-1]
    cells = scores.flatten(2)
    peaks = cells.topk(math.ceil(PEAK * int(cells.shape[2]))).values.mean(2, keepdim=True)
    return torch.cat([means, peaks], 2)


def corrected(logits: Tensor, change: Tensor, kept: Tensor, is_own: Tensor) -> Tensor:
    """Returns ``kept * logits + change`` for the classes that a site has labeled.

    Together they keep their probability, since its labels say nothing of the other classes.
    """
    new, others = kept * logits + change, RULED_OUT * (1 - is_own)
    lost = (logits - others).logsumexp(-1, True) - (new - others).logsumexp(-1, True)
    return (new + lost).where(is_own > 0, logits)
