"""One site's model of its good patches, with a threshold from its folds.

Reading an image's patches may run the encoder, so each is read at most once. Only as many are held
as improve the fit, and the rest are scored as they pass.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fedkin.core import Batch, Site
from fedkin.methods.sums.patches import thresholds
from fedkin.methods.sums.patches.gaussian import Distances, Gaussian, chunks, image_moments

MOST_FITTED, MOST_VALUES = 128, 1 << 26
"""The images whose grids are held, and the values in them."""
ENOUGH_GOOD = 30
"""Unlabeled images add nothing to this many good ones."""
UNLABELED_FOR_EACH = 4
"""How many are read for each good image that is lacking."""
TRUSTED, TRUSTED_WITHOUT_LABELS = 3 / 4, 1 / 2
"""The share of them that is fitted to. Fewer would leave out the good parts that teach most. But a
first fit that holds the defects ranks them less surely."""
WORST_LEFT_OUT = 0.25
"""The share of an unlabeled image's patches that is not fitted to."""
ALARMS_TO_SEE = 10
"""More good images are scored than are fitted to, until this many false alarms are expected."""
FOLDS = 5
"""Of the images beside a site's records, which the run's folds do not cover."""


@dataclass(frozen=True)
class Recipe:
    """The settings of `NormalPatches`, for grids of one shape."""

    false_alarms: float
    ridge: float
    worst: int
    others_weight: float

    def gaussian(self, good: Sequence[Tensor], unlabeled: Sequence[Tensor]) -> Gaussian | None:
        """Fits to the good images, and to the better of the unlabeled ones without their worst
        patches. A first fit to the good images, or else to all, says which those are."""
        first = good or unlabeled
        if not first:
            return None
        is_used = first[0].new_ones(len(first), *first[0].shape[:2], dtype=torch.bool)
        gaussian = Gaussian.of(first, is_used)
        if len(unlabeled) < 2:
            return gaussian
        head = self.distances(gaussian)
        maps = torch.cat([head.map(chunk) for chunk in chunks(unlabeled)])
        trusted = math.ceil(len(maps) * (TRUSTED if good else TRUSTED_WITHOUT_LABELS))
        better = head.of_worst(maps).argsort(stable=True)[:trusted]
        limits = maps[better].flatten(1).quantile(1 - WORST_LEFT_OUT, 1)
        is_used = torch.cat([is_used[: len(good)], maps[better] <= limits[:, None, None]])
        return Gaussian.of([*good, *(unlabeled[at] for at in better.tolist())], is_used)

    def distances(self, gaussian: Gaussian) -> Distances:
        return gaussian.distances(self.ridge, self.worst)

    def helped(self, own: Gaussian | None, others: Gaussian | None) -> Gaussian | None:
        return own.helped_by(others, self.others_weight) if own else others


@dataclass(frozen=True)
class SiteFit:
    """A model, and what its folds gave."""

    gaussian: Gaussian | None
    """None if there was nothing to learn from."""
    threshold: float
    held_out: Tensor
    """Each record's score over a threshold from the other folds, or NaN: [records, 1]."""
    vouching: int
    """How many independent good images the threshold rests on."""
    assumes_rare_defects: bool
    """Whether it rests on unlabeled images instead."""


@dataclass(frozen=True)
class Images:
    """A site's records, and after them the unlabeled images that it reads."""

    records: int
    targets: Tensor
    folds: Tensor
    groups: Tensor
    held: dict[int, Tensor]
    """The grids that are fitted to, by their place."""
    passing: Tensor
    """The places of the records that are only scored."""

    @classmethod
    def of(cls, site: Site, grid: Sequence[int], false_alarms: float) -> "Images":
        targets = torch.cat([batch.labels[0] for batch in site.records()]).cpu()
        folds, groups = site.folds().cpu(), site.groups().cpu()
        order = _across(groups)
        usable = order[targets[order] != 1]
        most = max(2 * FOLDS, min(MOST_FITTED, MOST_VALUES // math.prod(grid)))
        fitted = usable[:most]
        held = dict(zip(fitted.tolist(), _grids(site.only(fitted).records()), strict=True))

        lacking = max(0, ENOUGH_GOOD - len(groups[targets == 0].unique()))
        unlabeled = _grids(site.unlabeled(min(UNLABELED_FOR_EACH * lacking, most - len(held))))
        held |= dict(enumerate(unlabeled, len(targets)))
        added = torch.arange(len(unlabeled))
        scored = usable[most : math.ceil(ALARMS_TO_SEE / false_alarms)]
        return cls(
            len(targets),
            torch.cat([targets, targets.new_full(added.shape, math.nan)]),
            # Neighbouring files are often of one part, so they share a fold.
            torch.cat([folds, added * FOLDS // max(1, len(added))]),
            torch.cat([groups, len(groups) + added]),
            held,
            torch.cat([scored, order[targets[order] == 1]]),
        )

    def grids(self, is_chosen: Tensor) -> list[Tensor]:
        return [self.held[at] for at in self.places(is_chosen)]

    def places(self, is_chosen: Tensor) -> list[int]:
        """Returns those of the chosen images that are held."""
        return [at for at in is_chosen.nonzero()[:, 0].tolist() if at in self.held]


def fit_site(
    site: Site, recipe: Recipe, grid: Sequence[int], moments: Tensor | None
) -> dict[str, SiteFit]:
    """Returns the fits "alone" and "own". The second is also helped by any shared ``moments``."""
    images = Images.of(site, grid, recipe.false_alarms)
    is_good, is_unlabeled = images.targets == 0, images.targets.isnan()
    others = None if moments is None else _of_others(site, images, moments, grid)

    def gaussians(is_kept: Tensor) -> dict[str, Gaussian | None]:
        own = recipe.gaussian(images.grids(is_good & is_kept), images.grids(is_unlabeled & is_kept))
        return {"alone": own} | ({"own": recipe.helped(own, others)} if others else {})

    finals = gaussians(torch.ones_like(is_good))
    # Unlabeled images' scores are needed only if there is no good image to set the threshold.
    is_scored = ~is_unlabeled | ~is_good.any()
    heads = {
        fold: {
            name: g and recipe.distances(g) for name, g in gaussians(images.folds != fold).items()
        }
        for fold in images.folds[is_scored].unique().tolist()
    }
    scores = {name: torch.full(is_good.shape, math.nan).double() for name in finals}

    def score(places: Tensor, grids: Tensor) -> None:
        for fold in images.folds[places].unique().tolist():
            is_own = images.folds[places] == fold
            for name, head in heads[fold].items():
                if head:
                    maps = head.map(grids[is_own.to(grids.device)])
                    scores[name][places[is_own]] = head.of_worst(maps).cpu().double()

    done = 0
    places = torch.cat([torch.tensor(images.places(is_scored)).long(), images.passing])
    passing = (batch.patches[0] for batch in site.only(images.passing).records())
    for source in (chunks(images.grids(is_scored)), passing):
        for grids in source:
            score(places[done : done + len(grids)], grids)
            done += len(grids)

    fits = {name: _calibrated(finals[name], scores[name], images, recipe) for name in finals}
    if others and not finals["alone"]:  # staying out finds none, and NaN would hide "own" too
        fits["alone"].held_out.zero_()
    return {"own": fits["alone"]} | fits


def _calibrated(
    gaussian: Gaussian | None, scores: Tensor, images: Images, recipe: Recipe
) -> SiteFit:
    if gaussian is None:
        return SiteFit(None, 1.0, scores[: images.records, None], 0, False)
    is_good, is_known = (
        kind & scores.isfinite() for kind in (images.targets == 0, images.targets != 1)
    )
    rule = thresholds.from_good if is_good.any() else thresholds.from_unlabeled

    def threshold(is_used: Tensor) -> float:
        if not is_used.any():
            return thresholds.guessed(gaussian.images, recipe.false_alarms)
        return rule(scores[is_used], len(images.groups[is_used].unique()), recipe.false_alarms)

    held_out = scores.masked_fill(images.targets.isnan(), math.nan)
    for fold in images.folds.unique():
        held_out[images.folds == fold] /= threshold(is_known & (images.folds != fold))
    vouching, held_out = len(images.groups[is_good].unique()), held_out[: images.records, None]
    is_unlabeled = bool(is_known.any()) and not vouching
    return SiteFit(gaussian, threshold(is_known), held_out, vouching, is_unlabeled)


def _of_others(site: Site, images: Images, moments: Tensor, grid: Sequence[int]) -> Gaussian | None:
    """Takes the held images out of the total, so that no fold is fitted to what it scores.

    A site with more images leaves the rest in. Beside so many, the total weighs next to nothing.
    """
    weights = site.in_totals().cpu()
    places, moments = images.places(weights > 0), moments.cpu().double()
    for at in places:
        moments = moments - image_moments(images.held[at][None], weights[[at]]).cpu()
    return Gaussian.from_moments(moments, moments.new_zeros(*grid).to(site.in_totals()))


def _across(groups: Tensor) -> Tensor:
    """Orders images so that each group has one before any has two. Their numbers are random."""
    ordered, order = groups.sort(stable=True)
    ranks = torch.arange(len(groups)) - torch.searchsorted(ordered, ordered)
    return order[ranks.argsort(stable=True)]


def _grids(batches: Iterable[Batch]) -> list[Tensor]:
    return [grid for batch in batches for grid in batch.patches[0]]
