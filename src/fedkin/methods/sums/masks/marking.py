"""Ridge heads from patches to masks: from sums, and as one site mixes and calibrates them."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import combinations_with_replacement
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import softplus

from fedkin.core import Site
from fedkin.methods.sums.heads import ridge
from fedkin.methods.sums.masks.regions import (
    WINDOW,
    cells_of,
    scores_of,
    unit_rows,
    windows_of,
)

Folds = frozenset[int]
PENALTY = 0.5
MOST_OF_OTHERS = 0.75
"""Of the head of a site that has masks: a single one cannot be judged, and still counts."""
SCORES = torch.linspace(-0.5, 1.5, 401, dtype=torch.float64)
"""The lower edges of the bins in which cells are counted."""
SLOPES = 2 ** torch.arange(0, 8, 0.125, dtype=torch.float64)
USUAL_LOG_ODDS = 4.0
"""Against a cell whose score is 0."""


class Moments(NamedTuple):
    """X'X and X'Y over patches, where Y holds each one's window. They add over folds and sites."""

    products: Tensor
    cross: Tensor

    @classmethod
    def none(cls, width: int) -> "Moments":
        return cls(*(torch.zeros(width + 1, n).double() for n in (width + 1, WINDOW**2)))

    @classmethod
    def of(cls, site: Site, width: int) -> "Moments":
        """Returns those of a site's images that have masks, in float64 on the CPU."""
        products, cross = cls.none(width)
        for rows, cells in _marked(site):
            rows, targets = rows.flatten(0, 2), windows_of(cells).flatten(0, 1)
            products += (rows.T @ rows).cpu()
            cross += (rows.T @ targets).cpu()
        return cls(products, cross)

    @property
    def has_marks(self) -> bool:
        return bool(self.cross[-1].sum() > 0)

    def plus(self, part: "Moments") -> "Moments":
        return Moments(self.products + part.products, self.cross + part.cross)

    def less(self, part: "Moments") -> "Moments":
        return Moments(self.products - part.products, self.cross - part.cross)

    def head(self) -> Tensor:
        """It is all zeros if nothing is marked."""
        if not self.has_marks:
            return torch.zeros_like(self.cross)
        return ridge.solve(self.products, self.cross, PENALTY)

    def marker(self) -> "Marker":
        """Returns the head, for a site that has no mask by which to calibrate it.

        The best cut of calibrated scores is half the Dice that it reaches (Lipton et al., 2014),
        which the marked cells' mean score gives roughly.
        """
        head = self.head()
        if not self.has_marks:
            return Marker(head, head.new_zeros(()), head.new_zeros(()))
        marked = ((head * self.cross).sum() / self.cross[-1].sum()).clamp(min=0.01)
        cut = marked / (1 + marked)
        return Marker(head, cut, USUAL_LOG_ODDS / cut)


class Marker(NamedTuple):
    """The part of `Regions` that gives its map."""

    windows: Tensor
    cut: Tensor
    slope: Tensor


def heads_without_folds(site: Site, width: int) -> dict[Folds, Tensor]:
    """Returns a site's own head without none, any one and any two of the folds that have masks."""
    folds = site.with_masks().folds().unique().tolist()
    by_fold = {fold: Moments.of(site.fold(fold)[1], width) for fold in folds}
    none, heads = Moments.none(width), {}
    for without in map(frozenset[int], [(), *combinations_with_replacement(folds, 2)]):
        rest = [own for fold, own in by_fold.items() if fold not in without]
        heads[without] = reduce(Moments.plus, rest, none).head().float()
    return heads


@dataclass(frozen=True)
class SiteMarker:
    """Mixes a site's own head with the other sites', and does the same without any of its folds."""

    site: Site
    own: dict[Folds, Tensor]
    """See `heads_without_folds`."""
    others: Marker
    """It owes nothing to the site's masks, and is all zeros if no other site's have come."""

    def heads(self, fold: int, outer: list[int | None]) -> Tensor:
        """Returns the heads that judge a fold's images, while each outer fold is held out too."""
        return torch.stack([self._mixed(held, fold) for held in outer])

    @cached_property
    def marker(self) -> Marker:
        """The final head. Its cut gives the site's masks the best Dice.

        Held-out cells score too low, since their head has seen fewer masks, and the cells that it
        was fitted to score too high. So both are counted.
        """
        if not self._own(None).any():
            return self.others
        head, counts = self._mixed(None), SCORES.new_zeros(2, len(SCORES))
        for fold in self._folds:
            both = torch.stack([head, self._mixed(None, fold)])
            for rows, cells in _marked(self.site.fold(fold)[1]):
                counts += _counted(scores_of(rows, both.to(rows)), cells[:, None])
        every, marked = counts.flip(1).cumsum(1).flip(1)
        dice = marked / (every + marked[0])
        cut = SCORES[dice == dice.max()].mean()
        log_odds = SLOPES[:, None] * (SCORES - cut)
        losses = softplus(log_odds) @ counts[0] - log_odds @ counts[1]
        return Marker(head, cut, SLOPES[losses.argmin()])

    def _mixed(self, outer: int | None, inner: int | None = None) -> Tensor:
        own = self._own(outer, inner)
        share = self._shares.get(outer, self._shares[None]) if own.any() else 1.0
        return own.lerp(self.others.windows.to(own), share) if self.others.slope else own

    def _own(self, *without: int | None) -> Tensor:
        return self.own[frozenset(fold for fold in self._folds if fold in without)]

    @cached_property
    def _shares(self) -> dict[int | None, float]:
        """The others' share of the head without each fold, by least squares on the other folds.

        Squared error favours a blurred and cautious head, as the others' is, more than a ranking
        of the cells does. So the share is squared.
        """
        outer = [None, *self._folds]
        gains, spreads = torch.zeros(2, len(outer), dtype=torch.float64)
        for fold in self._folds if self.others.slope else ():
            heads = [self._own(held, fold) for held in outer]
            stacked = torch.stack([self.others.windows.to(heads[0]), *heads])
            is_inner = torch.tensor([held != fold for held in outer])
            for rows, cells in _marked(self.site.fold(fold)[1]):
                others, own = scores_of(rows, stacked.to(rows)).tensor_split([1], 1)
                gains += is_inner * ((others - own) * (cells[:, None] - own)).sum((0, 2, 3)).cpu()
                spreads += is_inner * (others - own).square().sum((0, 2, 3)).cpu()
        shares = (gains / spreads).nan_to_num(0).clamp(0, 1).square().clamp(max=MOST_OF_OTHERS)
        return dict(zip(outer, shares.tolist(), strict=True))

    @cached_property
    def _folds(self) -> list[int]:
        return sorted(frozenset().union(*self.own))


def _marked(site: Site) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields the `unit_rows` and the cells of the images that have masks."""
    for batch in site.with_masks().records():
        rows = unit_rows(batch.patches[0])
        yield rows, cells_of(batch.masks[0], rows.shape[1:3])


def _counted(scores: Tensor, cells: Tensor) -> Tensor:
    """Returns the number of cells in each bin of `SCORES`, and their marked shares: [2, bins]."""
    bins = torch.bucketize(scores.flatten().cpu().double(), SCORES[1:], right=True)
    marked = cells.expand_as(scores).flatten().cpu().double()
    return torch.stack([bins.bincount(each, len(SCORES)) for each in (None, marked)])
