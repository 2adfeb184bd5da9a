"""The base of the default heads, which also learn from masks if the run has any."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

import torch
from torch import Tensor, nn

from fedkin.core import Site, Sites, Weights, on_site, statistic
from fedkin.core.state import Values, digest
from fedkin.core.sum_method import LoneSite
from fedkin.methods import priors
from fedkin.methods.sums.heads import ridge
from fedkin.methods.sums.heads.base import HeadMethod
from fedkin.methods.sums.masks.correcting import Correction, Shown
from fedkin.methods.sums.masks.marking import Marker, Moments, SiteMarker, heads_without_folds
from fedkin.methods.sums.masks.regions import WINDOW, Regions, described, scores_of, unit_rows
from fedkin.models.patches import PATCHES, Span

HALVES = ((0.0, 1 / 2), (7 / 12, 1.0))
"""Early layers know where in a patch an edge lies, and late ones what it is the edge of."""
MOMENTS = replace(statistic(sized=lambda method, inputs: (method.packed_size,)), is_of_masks=True)
"""The upper triangle of `Moments.products`, and then `Moments.cross`."""


@dataclass(frozen=True)
class SiteRegions:
    """One site's map, and the regions of its labeled images with each fold held out."""

    site: Site
    marker: SiteMarker

    @cached_property
    def outer(self) -> list[int]:
        """The folds that are scored."""
        return [fold for fold in self.site.folds().unique().tolist() if fold >= 0]

    @cached_property
    def regions(self) -> Tensor:
        """Each image's is from a head that saw neither its fold nor the outer one.

        That gives [1 + outer folds, examples, width + 1], first with no outer fold.
        """
        folds, found = self.site.folds(), []
        for fold in folds.unique().tolist():
            heads = self.marker.heads(fold, [None, *self.outer])
            for batch in self.site.fold(fold)[1].records():
                rows = unit_rows(batch.patches[0])
                found.append(described(rows, scores_of(rows, heads.to(rows))).cpu())
        return torch.cat(found)[folds.argsort(stable=True).argsort()].transpose(0, 1)


class MaskMethod(HeadMethod):
    """With `data.masks`, each site also fits a `Regions`, of which nothing leaves it.

    1. A ridge head maps each patch to the marked shares of 8 by 8 cells around it. Where the
       patches' windows overlap they are averaged, which gives a map four times as fine as the grid.
    2. The site's masks give the score at which that map says 0.5, and its slope there.
    3. The region that the map finds corrects the logits, as far as the site's folds warrant.

    Cross-validation is nested, so no image's mask helps to predict that image.
    """

    reads_masks: ClassVar[bool] = True

    @property
    def patch_spans(self) -> tuple[Span, ...]:
        return HALVES if self.inputs.has_masks else ()

    def patch_layers(self, classes: int) -> dict[str, nn.Module]:
        if not self.inputs.grid:
            return {}
        return {PATCHES: Regions(self.patch_spans, self.inputs.grid[-1], classes)}

    def others(self, site: Site, model: Weights) -> Marker:
        """Returns the head from the other sites' masks, given the handout."""
        return Marker(*(model.buffers[f"{PATCHES}.{name}"][0] for name in Marker._fields))

    def with_regions(self, site: Site, model: Weights, logits: Callable[[], Tensor]) -> Weights:
        """Fits the model's `Regions` in place, given the site's out-of-fold logits."""
        if regions := self._regions(site, model):
            correction = self._corrected(self._shown(site, regions.regions[0], logits()))
            _set(model, regions.marker.marker._asdict() | correction._asdict())
        return model

    def out_of_fold_with_regions(self, site: Site, model: Weights, logits: Tensor) -> Tensor:
        """Corrects each fold's logits as the site would without that fold."""
        regions = self._regions(site, model)
        if regions is None:
            return logits
        corrected = logits.cpu().double().clone()
        for fold, own in zip(regions.outer, regions.regions[1:], strict=True):
            shown = self._shown(site, own, logits)
            is_held = shown.folds == fold
            if regions.marker.heads(fold, [fold]).any():
                correction = self._corrected(shown.only(~is_held))
                corrected[is_held] = correction.of(shown.regions[is_held], shown.logits[is_held])
        return corrected.to(logits)

    def _corrected(self, shown: Shown) -> Correction:
        return shown.correction(priors.stated(self.prior, shown.counts))

    def _shown(self, site: Site, regions: Tensor, logits: Tensor) -> Shown:
        labels = torch.cat([batch.labels[0] for batch in site.records()]).cpu()
        is_alike = self.prior not in ("labels", "estimated")
        return Shown(regions.double(), logits.cpu().double(), labels, site.folds(), is_alike)

    def _regions(self, site: Site, model: Weights) -> SiteRegions | None:
        """Returns None if neither the site nor any other that it hears from has marked anything."""
        if not self.inputs.grid:
            return None
        others = Marker(*(each.cpu().clone() for each in self.others(site, model)))
        if "mask heads" not in site.cache:
            site.cache["mask heads"] = heads_without_folds(site, self.inputs.grid[-1])
        own = site.cache["mask heads"]
        if not (others.slope or own[frozenset()].any()):
            return None
        name = f"regions {digest(others._asdict())}"
        return site.cache.setdefault(name, SiteRegions(site, SiteMarker(site, own, others)))


class ExactMaskMethod(MaskMethod):
    """The sites also sum their masks' moments. Each then mixes its head with that of the others.

    A site without masks has only the others' head. For a late site, that is the shared model's.
    """

    @property
    def packed_size(self) -> int:
        rows = 1 + self.inputs.grid[-1]
        return rows * (rows + 1) // 2 + rows * WINDOW**2

    def site_state(self, model: Weights) -> Values:
        if not self.inputs.grid:
            return {}
        blank = {name: model.buffers[f"{PATCHES}.{name}"] for name in Marker._fields}
        state = {f"others_{name}": torch.zeros_like(each) for name, each in blank.items()}
        return state | {"mask_moments": blank["cut"].new_zeros(1, self.packed_size)}

    def sum_masks(self, model: Weights, sites: Sites) -> None:
        """Gives each site the others' head, and sets the model's in place to that of all sites."""
        if self.inputs.grid and not isinstance(sites, LoneSite):
            total = sites.sum(self.mask_moments).mask_moments
            sites.sum(self.learn_from_others, total=total)
            _set(model, self._unpacked(total).marker()._asdict())

    @on_site(releases={"mask_moments": MOMENTS}, batched=False)
    def mask_moments(self, site: Site) -> Values:
        products, cross = Moments.of(site, self.inputs.grid[-1])
        site.state.mask_moments[0] = torch.cat([ridge.triangle(products), cross.flatten()])
        return {"mask_moments": site.state.mask_moments}

    @on_site(releases={}, batched=False)
    def learn_from_others(self, site: Site, total: Tensor) -> Values:
        others = self._unpacked(total[0]).less(self._unpacked(site.state.mask_moments[0]))
        for name, value in others.marker()._asdict().items():
            getattr(site.state, f"others_{name}")[0] = value
        return {}

    def others(self, site: Site, model: Weights) -> Marker:
        if not site.state.mask_moments.any():  # the shared head holds none of the site's masks
            return super().others(site, model)
        return Marker(*(getattr(site.state, f"others_{name}")[0] for name in Marker._fields))

    def _unpacked(self, packed: Tensor) -> Moments:
        rows = 1 + self.inputs.grid[-1]
        triangle, cross = packed.cpu().double().tensor_split([len(packed) - rows * WINDOW**2])
        return Moments(ridge.symmetric(triangle, rows), cross.view(rows, -1))


def _set(model: Weights, values: dict[str, Tensor]) -> None:
    """Sets buffers of the `Regions`, in every one of the models."""
    for name, value in values.items():
        buffer = model.buffers[f"{PATCHES}.{name}"]
        buffer[:] = value.to(buffer)
