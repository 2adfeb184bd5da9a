"""A head for each of several labels on frozen features, from one total for each."""

from typing import ClassVar

import torch
from torch import Tensor, nn

from fedkin.core import Site, Weights
from fedkin.methods.sums.class_totals import ClassTotals, in_context
from fedkin.methods.sums.heads.base import with_one
from fedkin.methods.sums.label_heads.base import LabelHeads
from fedkin.methods.sums.label_heads.offers import Contrasts, Offer


class LabelTotals(LabelHeads, ClassTotals):
    """fedkin's own method for several labels on frozen features, unless sums are exact.

    The exchanges are those of `ClassTotals`, with each record in the class of its principal label:
    a random one of its labels, or none. A total of every label's records would tell more, but such
    totals overlap, and the difference of two could be a single record.

    A site takes its own part out of the totals. A label's mean less the mean of all, over the
    site's own covariance, is then the others' head for that label. Any context's totals give
    further heads. The rest is in `LabelHeads`.

    Leaves a site: for each common label and for none, the total of the terms of the examples whose
    principal label it is, and their count; and any sketch.
    Stays: which labels go together, all earlier depths and words, its map, its heads, its losses,
    and every label that is not common.
    """

    name: ClassVar[str] = "label-totals"

    def layers(self, features: int, classes: int) -> dict[str, nn.Module]:
        return super().layers(features, max(1, classes - 1))

    def received(self, model: Weights) -> Weights:
        totals, of_others, noise = self._common(model)
        contrasts = Contrasts.of_totals(in_context(totals, of_others), noise)
        return self.with_head(model, contrasts.without_examples())

    def offer(self, site: Site, model: Weights) -> Offer:
        examples, (totals, of_others, noise) = self.examples(site), self._common(model)
        principals = torch.cat([batch.strata[0] for batch in site.records()]).cpu()
        is_common = torch.tensor(self.inputs.positions) >= 0
        weights = site.in_totals().cpu().double() * is_common[principals]
        sent = with_one(examples.labeled[:, : self.shape[1] - 1])
        totals = totals.index_add(0, principals, weights[:, None] * sent, alpha=-1)
        each = [totals, in_context(totals, of_others)] if of_others.any() else [totals]
        found = [Contrasts.of_totals(own, noise, _labels_each(self.targets(site))) for own in each]
        if not found[0].positives.any():
            return Offer.none(self.labels)
        return Offer(torch.cat([own.heads_at(examples.space) for own in found]), found[-1].rates)


def _labels_each(targets: Tensor) -> float:
    """The totals count a record once, so the site's own show how many labels one tends to have."""
    counts = targets.nansum(1)
    return float((counts.sum() + 1) / (counts.count_nonzero() + 1))
